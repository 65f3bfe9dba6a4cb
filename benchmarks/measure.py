"""Timing whole processes, and watching their memory."""

import argparse
import compileall
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
PROGRAMS = Path(__file__).parent / "programs"


@dataclass
class Measurement:
    seconds: float
    peak: int  # resident bytes of the process and its children together
    output: dict

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.peak / 1e6:,.0f} MB"


def measure(*arguments):
    """Run Python with `arguments`. `output` is the JSON that ends what it prints, if any."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        started, ended, sums = time.perf_counter(), threading.Event(), [0]
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=out, stderr=log)

        def watch():
            while not ended.wait(0.1):
                with suppress(psutil.Error):
                    family = [process, *process.children(recursive=True)]
                    sums.append(sum(member.memory_info().rss for member in family))

        watcher = threading.Thread(target=watch)
        watcher.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        ended.set()
        watcher.join()
        out.seek(0), log.seek(0)
        if status:
            raise subprocess.SubprocessError(f"{arguments} failed:\n{log.read()}")
        printed = re.search(r"^\{.*\}\s*\Z", out.read(), re.MULTILINE | re.DOTALL)
    # The kernel's own peak is exact for one process; samples add up a family of them.
    peak = max(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), *sums)
    return Measurement(seconds, peak, json.loads(printed[0]) if printed else {})


def program(name, *arguments):
    return lambda: measure(PROGRAMS / f"{name}.py", *arguments)


def pipeline(file, *options):
    def run():
        with tempfile.TemporaryDirectory() as out:
            measured = measure("-m", "lofistream", "run", file, "--out", out, *options)
            measured.output = json.loads(Path(out, "result.json").read_text())
        return measured

    return run


def setting(key, value):
    """The option that sets `key`, with `value` written as TOML."""

    def written(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{k}={written(v)}" for k, v in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ", ".join(map(written, value)) + "]"
        return json.dumps(value)

    return f"--set={key}={written(value)}"


def compare(repeats, *contenders):
    """Take turns, so that all meet the same machine. Each gets its median time and highest peak."""
    turns = [[contender() for contender in contenders] for _ in range(repeats)]
    return [
        Measurement(
            statistics.median(m.seconds for m in runs), max(m.peak for m in runs), runs[-1].output
        )
        for runs in zip(*turns, strict=True)
    ]


def warm(store):
    """Into the page cache, so that the first contender does not pay for the disk."""
    for file in filter(Path.is_file, store.rglob("*")):
        file.read_bytes()
    return store


def gaussian(data, rows, width, kind="float32"):
    path = data / f"gaussian-{rows}x{width}{'' if kind == 'float32' else f'-{kind}'}.zarr"
    if not path.exists():
        # In a process of its own: a child's peak memory starts from its parent's.
        measure(Path(__file__).with_name("stores.py"), path, rows, width, kind)
    return warm(path)


def ingested(data, name):
    """The training and test stores, or nothing if they have not been ingested."""
    paths = [data / name / f"{part}.zarr" for part in ("train", "test")]
    if all(path.exists() for path in paths):
        return list(map(warm, paths))
    print(f"Skipping {name}: ingest it to {paths[0]} and {paths[1]} first.", file=sys.stderr)
    return []


def on_stores(paths):
    """The options that give a pipeline its training and test stores."""
    return [f"--set=data.train={paths[0]}", f"--set=data.test={paths[1]}"]


def report(work, measured, target, met):
    print(f"| {work} | {measured} | {target} | {'met' if met else 'MISSED'} |", flush=True)


def choose(description, benchmarks, head=True, **defaults):
    """The benchmarks that the command line names, and its options. Prints the table's head."""
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help=f"from {', '.join(by_name)}; all by default")
    for name, value in defaults.items():
        parser.add_argument(f"--{name}", type=type(value), default=value)
    options = parser.parse_args()
    if unknown := set(options.names) - set(by_name):
        parser.error(f"no benchmark named {unknown.pop()}")
    if "data" in defaults:
        options.data = options.data.absolute()
        options.data.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(ROOT / "lofistream", quiet=1)  # as installing does for any library
    if head:
        print("| Work | Measured | Target | |\n|---|---|---|---|")
    return [by_name[name] for name in options.names or by_name], options
