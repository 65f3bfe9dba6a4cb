"""The fault harness: SIGKILL a run's client or a worker at random moments, and resume it."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from measure import PROGRAMS, ROOT

from lofistream.engine.effort import Effort

JOB = ROOT / "benchmarks/every-solver.toml"
PLACES = {"threads": [], "workers": ["--cluster=local"]}


def start(out, options):
    """Returns once the run holds its folder, or has ended."""
    command = [sys.executable, PROGRAMS / "short_rounds.py", "run", JOB, "--out", out, *options]
    with open(f"{out}.log", "w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT)
    while process.poll() is None and "training rows" not in Path(f"{out}.log").read_text():
        time.sleep(0.01)
    return process


def ends(process, seconds=300):
    try:
        return process.wait(seconds) is not None
    except subprocess.TimeoutExpired:
        return False


def outcome(process, out):
    """Every byte of the model and of result.json, but for the time and work that it took."""
    if not ends(process) or process.returncode:
        process.kill()
        raise RuntimeError(f"the run failed:\n{Path(f'{out}.log').read_text()}")
    result = json.loads((out / "result.json").read_text())
    for key in ("seconds", "lofistream", *Effort._fields):  # a resumed run has less to do
        del result[key]
    files = (f for f in out.rglob("*") if f.is_file() and f.parent != out)
    return result, {file.relative_to(out): file.read_bytes() for file in files}


def workers_of(process):
    with suppress(psutil.Error):
        children = psutil.Process(process.pid).children()
        return [child for child in children if "spawn_main" in " ".join(child.cmdline())]
    return []


def broken_run(out, options, rng, span, kills, most):
    """Kills are counted in `kills`, up to `most` in all."""
    process = start(out, options)
    while kills.total() < most and not ends(process, rng.uniform(0, span)):
        if (workers := workers_of(process)) and rng.random() < 0.5:
            rng.choice(workers).kill()
            kills["worker"] += 1
            # Its replacement takes a while, and three deaths in one round end a run.
            ends(process, 1.5)
        else:
            process.kill()
            process.wait()
            kills["client"] += 1
            process = start(out, options)
    return outcome(process, out)


def trial(place, count, seed, *settings):
    """The kills by victim, and whether each broken run gave the bits of the unbroken one."""
    rng, kills, same, options = random.Random(seed), Counter(), [], [*PLACES[place], *settings]
    with tempfile.TemporaryDirectory() as folder:
        process, started = start(out := Path(folder, "unbroken"), options), time.monotonic()
        unbroken, span = outcome(process, out), (time.monotonic() - started) / 3
        while kills.total() < count:
            out = Path(folder, str(len(same)))
            same.append(broken_run(out, options, rng, span, kills, count) == unbroken)
    return kills, same
