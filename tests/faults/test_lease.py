"""One writer for a folder, and what `status` tells the others."""

import json
import os
import re
import signal
import threading

import kills
import pytest
from click.testing import CliRunner
from samples import fit, quadratic_rows, write_store

from lofistream import InputError
from lofistream.cli.main import main
from lofistream.data.lease import LEASES, Lease
from lofistream.errors import Stopped
from lofistream.pipeline.sweeps.running import sweep, sweep_part

TRAIN = quadratic_rows(3000, 40)


@pytest.fixture(autouse=True)
def _quick_leases(monkeypatch):
    monkeypatch.setattr("lofistream.data.lease.RENEW_SECONDS", 0.05)
    monkeypatch.setattr("lofistream.data.lease.EXPIRY_SECONDS", 1.0)


def status(folder):
    shown = CliRunner().invoke(main, ["status", str(folder)])
    assert shown.exit_code == 0, shown.output
    return shown.output


def test_of_many_runs_that_start_at_once_one_gets_the_folder(tmp_path):
    holders, together, refused = [], threading.Barrier(8), threading.Semaphore(0)

    def contend():
        together.wait()
        try:
            with Lease(tmp_path, dict).held(print, print):
                holders.append(all(refused.acquire(timeout=20) for _ in range(7)))
        except InputError:
            refused.release()

    threads = [threading.Thread(target=contend) for _ in range(8)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert holders == [True]
    assert not any(tmp_path.iterdir())


def test_a_second_run_is_refused_and_changes_nothing(tmp_path):
    fit(tmp_path, TRAIN)
    with (
        Lease(tmp_path / "out", dict).held(print, print),
        pytest.raises(InputError, match="Another run"),
    ):
        fit(tmp_path, TRAIN, seed=1)
    assert "finished" in status(tmp_path / "out")


def test_the_lease_of_a_run_that_died_on_another_host_expires(tmp_path, caplog):
    caplog.set_level("INFO", "lofistream")
    (tmp_path / "out" / LEASES).mkdir(parents=True)
    facts = {"host": "node7", "machine": "other", "pid": 1, "time": 0}
    (tmp_path / "out" / LEASES / "4").write_text(json.dumps(facts))
    assert "killed or cut off on node7" in status(tmp_path / "out")
    fit(tmp_path, TRAIN)
    assert "whether the run on node7 is alive" in caplog.text


def test_a_run_whose_lease_was_taken_over_stops_without_a_result(tmp_path, rounds):
    rounds.after = (taken := tmp_path / "out" / LEASES / "2").touch
    with pytest.raises(Stopped, match="lost its lease"):
        fit(tmp_path, TRAIN)
    assert taken.exists()
    assert not (tmp_path / "out/result.json").exists()


def test_a_sweep_that_runs_in_parts_shows_it_and_is_not_started_again(tmp_path):
    write_store(tmp_path / "train.zarr", *TRAIN)
    (tmp_path / "p.toml").write_text(
        'data.train = "train.zarr"\n[[layers]]\nrank = 1\n[sweep.grid]\n"layers.0.rank" = [1, 2]'
    )
    sweep_part(tmp_path / "p.toml", out := tmp_path / "out", "1/2")
    with Lease(out / "points" / ("0" * 16), dict).held(print, print):
        assert re.search(r"running in parts\n.*1 of 2 done, 1 running", status(out))
        with pytest.raises(InputError, match="Another run"):
            sweep(tmp_path / "p.toml", out)


def test_status_of_a_run_that_is_going_warned_killed_and_finished(tmp_path):
    out, long = tmp_path / "out", ["--set=data.train.rows=400000"]
    process = kills.start(out, long)
    try:
        for _ in range(100):
            if "layer 0" in (shown := status(out)) or kills.ends(process, 0.3):
                break
        assert re.search(
            r"running on.*\n.*1 of 4 done: intake\n.*layer 0.*pass \d+, round \d+ of \d+\n.*about",
            shown,
        )
        os.kill(process.pid, signal.SIGUSR1)
        assert process.wait(60) == 1
        assert "stopped: Stopped on the warning signal" in status(out)
        process = kills.start(out, long)
        kills.ends(process, 0.5)
    finally:
        process.kill()
        process.wait()
    assert "killed or cut off" in status(out)
    assert (
        CliRunner()
        .invoke(main, ["run", str(kills.JOB), "--out", str(out), "--set=data.train.rows=2000"])
        .exit_code
        == 0
    )
    assert re.fullmatch(r"state +finished\nstages +4 of 4 done.*\n", status(out))
