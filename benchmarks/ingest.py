"""Measure ingest against reading with pandas or Pillow and writing with Zarr."""

import argparse
import compileall
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import PROGRAMS, ROOT, compare, measure, report, warm

MOST_MEMORY = 10**9


def contenders(source, folder, *baselines):
    """Ours first. Each starts with no store, and ends by having its rows summed for comparison."""
    store = folder / "out.zarr"

    def writing(*arguments):
        def run():
            measured = measure(*arguments)
            measured.output = measure(PROGRAMS / "ingest_sums.py", store).output
            shutil.rmtree(store)
            return measured

        return run

    theirs = (writing(PROGRAMS / "ingest_baselines.py", name, source, store) for name in baselines)
    return writing("-m", "lofistream", "ingest", source, store), *theirs


def judge(work, target, repeats, source, folder, baselines):
    ours, *others = compare(repeats, *contenders(source, folder, *baselines))
    for description, other in zip(baselines.values(), others, strict=True):
        gain = other.seconds / ours.seconds
        met = gain >= target and ours.peak <= MOST_MEMORY and ours.output == other.output
        measured = f"{ours}; {description} {other}: {gain:.2f}x"
        measured += "" if ours.output == other.output else ", but the rows differ"
        report(work, measured, f"{target}x, 1,000 MB", met)


def table(suffix, target, options, folder):
    path = folder / f"table.{suffix}"
    # In a process of its own: a child's peak memory starts from its parent's.
    maker = [sys.executable, PROGRAMS / "ingest_tables.py", path, str(options.gigabytes)]
    subprocess.run(maker, check=True)
    baselines = {f"{suffix}_pieces": "pandas in pieces", f"{suffix}_whole": "pandas all at once"}
    work = f"{path.stat().st_size / 1e9:.1f} GB of {'CSV' if suffix == 'csv' else 'Parquet'}"
    judge(work, target, options.repeats, path, folder, baselines)
    path.unlink()


def images(options, folder):
    if not options.images:
        print("Skipping the images: give their folder with --images.", file=sys.stderr)
        return
    baselines = {"images_loop": "Pillow", "images_pool": "Pillow on a process a core"}
    judge("CIFAR-10's images", 1, options.repeats, warm(options.images), folder, baselines)


if __name__ == "__main__":
    benchmarks = {
        "csv": lambda *given: table("csv", 2, *given),
        "parquet": lambda *given: table("parquet", 1, *given),
        "images": images,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"from {', '.join(benchmarks)}; all by default")
    parser.add_argument("--gigabytes", type=float, default=2, help="the size of each table")
    parser.add_argument("--images", type=Path, help="CIFAR-10's training images, a folder a class")
    parser.add_argument("--data", type=Path, default=ROOT / "data", help="needs twice that size")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.names) - set(benchmarks):
        parser.error(f"no benchmark named {unknown.pop()}")
    options.data.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(ROOT / "lofistream", quiet=1)  # as installing does for any library
    print("| Work | Measured | Target | |\n|---|---|---|---|")
    for name in options.names or benchmarks:
        with tempfile.TemporaryDirectory(dir=options.data) as folder:
            benchmarks[name](options, Path(folder).absolute())
