"""The targets on surviving faults, and the counts behind the scaling model."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import kills
import numpy as np
import zarr
from hierarchy import PIPELINE, sized
from measure import PROGRAMS, choose, program, report

WIDTH, CHUNK_ROWS = 256, 4


def killed(options):
    for place, count in (("threads", 100), ("workers", 100)):
        victims, same = kills.trial(place, count, options.seed)
        told = " and ".join(f"{n} of a {victim}" for victim, n in sorted(victims.items()))
        report(
            f"SIGKILL, on {place}",
            f"{told}; {sum(same)} of {len(same)} runs bit-identical",
            "all",
            all(same),
        )


def cut_off(options):
    """Needs root. Dask's own time-outs decide how long the loss takes to show."""
    command = ["unshare", "--net", sys.executable, PROGRAMS / "cut_off.py"]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    verdict = "bit-identical" if found["same"] else "different"
    met = found["same"] and found["left"] == 2
    report("One of 3 hosts cut off", f"{verdict}, after {found['seconds']:.0f} s", "the same", met)


def overhead(options):
    with tempfile.TemporaryDirectory() as out:
        run = program("saving", PIPELINE, "--out", out, *sized(160, 2.5))()
    share, gap = run.output["saving"] / run.seconds, run.output["gap"]
    measured = f"{share:.1%} of {run.seconds:.0f} s; at most {gap:.0f} s between saves"
    report("Checkpoints, hierarchy at d = 160", measured, "5%; 60 s", share <= 0.05 and gap <= 60)


def many_chunks(path, count):
    """One chunk under many names."""
    group, rng = zarr.open_group(path, mode="w"), np.random.default_rng(0)
    shape = (CHUNK_ROWS, WIDTH)
    x = group.create_array("x", shape=(count * CHUNK_ROWS, WIDTH), dtype="f4", chunks=shape)
    x[:CHUNK_ROWS] = rng.standard_normal(shape)
    chunk = (path / "x/c/0/0").read_bytes()
    for index in range(1, count):
        (path / f"x/c/{index}").mkdir()
        (path / f"x/c/{index}/0").write_bytes(chunk)
    group.create_array("y", data=rng.standard_normal(count * CHUNK_ROWS), chunks=(2**14,))
    return path


def traffic(options):
    with tempfile.TemporaryDirectory() as folder:
        stores = {count: many_chunks(Path(folder, str(count)), count) for count in (10**3, 10**5)}
        for chunks, workers in [(10**3, 2), (10**3, 16), *((10**5, w) for w in (1, 2, 4, 8, 16))]:
            found = program("traffic", stores[chunks], workers)().output
            sizes = {
                k: f"{found[k] / 1e6:.2f}" for k in ("client", "scheduler", "workers", "busiest")
            }
            report(
                f"A pass over {chunks:,} chunks on {workers} workers",
                f"{found['tasks']:.0f} tasks; MB into the client {sizes['client']}, the scheduler "
                f"{sizes['scheduler']}, all workers {sizes['workers']}; out of the busiest worker "
                f"{sizes['busiest']}; the scheduler's processor {1e3 * found['seconds']:.0f} ms",
                "two sums into the client",
                found["client"] < 2.1 * found["sum"],
            )


if __name__ == "__main__":
    chosen, options = choose(__doc__, [killed, cut_off, overhead, traffic], seed=0)
    for benchmark in chosen:
        benchmark(options)
