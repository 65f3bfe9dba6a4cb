from dataclasses import replace

import numpy as np
import pytest
import xarray
import zarr
from samples import quadratic_rows, write_store

from lofistream import InputError
from lofistream.data.sink import Layout
from lofistream.data.writing import new_store
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import plan_passes
from lofistream.engine.stream import Stream


def test_25_row_chunks_into_200_row_shards_on_four_threads(tmp_path, client):
    x, y = quadratic_rows(1555)
    x[200:400] = 0  # an all-zero shard must be written too
    features = Features(open_data(write_store(tmp_path / "in.zarr", x, y, (25, 12))))
    work, shape = Pass(writes=("x", "y")), {"lane_rows": 400, "round_rows": 200, "read_rows": 25}
    with Execution(client=client).runner() as runner:
        plan = plan_passes(features, [(work, 1)], runner.resources)
        with Stream(features, replace(plan, layout=Layout(50, 200), **shape), runner) as stream:
            stream.write(work, tmp_path / "out.zarr", "features")
    written = xarray.open_zarr(tmp_path / "out.zarr", consolidated=False)
    np.testing.assert_array_equal(written.x.transpose("sample", "feature"), x)
    np.testing.assert_array_equal(open_data(tmp_path / "out.zarr").reader()(0, 1555)["y"], y)


def test_a_store_is_unusable_until_committed_and_a_failure_keeps_the_old_one(tmp_path):
    with new_store(tmp_path / "s.zarr", "data") as draft:
        draft.group.create_array("x", data=np.ones((2, 2)))
        with pytest.raises(InputError, match="never finished"):
            open_data(next(tmp_path.glob("*.partial")), y=None)
        assert not (tmp_path / "s.zarr").exists()
    with pytest.raises(KeyboardInterrupt), new_store(tmp_path / "s.zarr", "data"):
        raise KeyboardInterrupt
    assert zarr.open_array(tmp_path / "s.zarr/x", mode="r").shape == (2, 2)
    assert [entry.name for entry in tmp_path.iterdir()] == ["s.zarr"]
