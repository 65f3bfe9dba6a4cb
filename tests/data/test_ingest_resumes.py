import signal

import numpy as np
import pandas
import pytest
import xarray
from PIL import Image
from samples import python

import lofistream
from lofistream.data.sink import Sink
from lofistream.data.tables.delimited import DelimitedText
from lofistream.data.tables.summary import SectionSummaries
from lofistream.engine.inputs import open_data

X = np.arange(24 * 6, dtype=np.uint8).reshape(24, 6)
Y = ["a"] * 12 + ["b"] * 12
KILLED = """
import os, signal, sys
import lofistream
from lofistream.data.sink import Sink
from lofistream.engine import checkpoints, planner, rates

planner.ROUND_SECONDS, checkpoints.SAVE_SECONDS, checkpoints.MOST_SHARE = {seconds}, 0, 1e9
rates.TASK_SECONDS["threads"] = 0
write = Sink.write
def dying(sink, start, arrays):
    write(sink, start, arrays)
    if start + len(arrays["x"]) == 24:
        os.kill(os.getpid(), signal.SIGKILL)
Sink.write = dying
lofistream.ingest(*sys.argv[1:])
"""


def save(path, x=X):
    """Returns a length of round that holds a few of these rows."""
    frame = pandas.DataFrame(x).add_prefix("c").assign(y=Y)
    if path.suffix == ".gz":
        frame.to_csv(path, index=False)
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".npz":
        np.savez(path, x=x.reshape(24, 1, 1, 2, 3), y=np.array(Y, "S"))
    else:
        for index, (row, label) in enumerate(zip(x, Y, strict=True)):
            (path / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(row[None]).save(path / label / f"{index:02}.png")
    return 5 * open_data(path).read_cost(24).seconds


def rows_written(monkeypatch, source, seconds, stop=False):
    """By one ingest, which with `stop` is interrupted at its last rows."""
    counts, write = [], Sink.write

    def counting(sink, start, arrays):
        if stop and start + len(arrays["x"]) == 24:
            raise KeyboardInterrupt
        counts.append(len(arrays["x"]))
        write(sink, start, arrays)

    with monkeypatch.context() as patch:
        patch.setattr("lofistream.engine.planner.ROUND_SECONDS", seconds)
        patch.setattr("lofistream.engine.rates.TASK_SECONDS", {"threads": 0})
        patch.setenv("SLURM_CPUS_PER_TASK", "1")
        patch.setattr(Sink, "write", counting)
        lofistream.ingest(source, source.parent / "out.zarr")
    return sum(counts)


def assert_whole(folder, x=X):
    store = xarray.open_zarr(folder / "out.zarr", consolidated=False, chunks=None)
    np.testing.assert_array_equal(store.x.values.reshape(24, 6), x)
    assert store.y.values.tolist() == Y
    assert not list(folder.rglob("*.partial"))


def test_a_killed_ingest_writes_only_the_rest(tmp_path, monkeypatch):
    seconds = save(source := tmp_path / "t.csv.gz")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    script = KILLED.format(seconds=seconds)
    assert python("-c", script, source, tmp_path / "out.zarr").returncode == -signal.SIGKILL
    assert not (tmp_path / "out.zarr").exists()
    assert 0 < rows_written(monkeypatch, source, seconds) <= 6
    assert_whole(tmp_path)


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("name", ["t.parquet", "t.npz", "images"])
def test_an_interrupted_ingest_resumes_unless_the_files_changed(
    name, changed, tmp_path, monkeypatch
):
    seconds = save(source := tmp_path / name)
    with pytest.raises(KeyboardInterrupt):
        rows_written(monkeypatch, source, seconds, stop=True)
    if changed:
        save(source, X + 1)
    assert (rows_written(monkeypatch, source, seconds) == 24) == changed
    assert_whole(tmp_path, X + changed)


def test_an_interrupted_scan_resumes_and_a_finished_one_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("lofistream.data.tables.delimited.SECTION_BYTES", 64)
    monkeypatch.setattr("lofistream.data.tables.delimited._COLUMN_BYTES", 1)
    frame = pandas.DataFrame({"n": X[:, 0], "c": [f"colour {i % 5}" for i in range(24)], "y": Y})
    frame.to_csv(source := tmp_path / "t.csv", index=False)
    scanned, summary = [], SectionSummaries.summary

    def counting(sections, index):
        scanned.append(index)
        if scanned == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return summary(sections, index)

    monkeypatch.setattr(SectionSummaries, "summary", counting)
    monkeypatch.setattr("lofistream.engine.checkpoints.SAVE_SECONDS", 0)
    monkeypatch.setattr("lofistream.engine.checkpoints.MOST_SHARE", 1e9)
    with pytest.raises(KeyboardInterrupt):
        rows_written(monkeypatch, source, 3e-7)
    monkeypatch.setattr(DelimitedText, "_index", None)
    with pytest.raises(KeyboardInterrupt):
        rows_written(monkeypatch, source, 1, stop=True)
    assert rows_written(monkeypatch, source, 1) == 24
    assert scanned[4:] == list(range(3, max(scanned) + 1))
    stored = open_data(tmp_path / "out.zarr").reader()(0, 24)["x"]
    np.testing.assert_array_equal(stored, pandas.get_dummies(frame[["n", "c"]]).to_numpy(float))
    assert not list(tmp_path.rglob("*.partial"))
