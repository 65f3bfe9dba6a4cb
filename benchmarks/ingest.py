"""Measure ingest against reading with pandas or Pillow and writing with Zarr.

--gigabytes is the size of each table, and --data needs twice that. --images is the folder of
CIFAR-10's training images, with a subfolder for each class.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import PROGRAMS, ROOT, choose, compare, measure, report, warm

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


def csv(options, folder):
    table("csv", 2, options, folder)


def parquet(options, folder):
    table("parquet", 1, options, folder)


def images(options, folder):
    if options.images == Path():
        print("Skipping the images: give their folder with --images.", file=sys.stderr)
        return
    baselines = {"images_loop": "Pillow", "images_pool": "Pillow on a process a core"}
    judge("CIFAR-10's images", 1, options.repeats, warm(options.images), folder, baselines)


if __name__ == "__main__":
    defaults = {"gigabytes": 2.0, "images": Path(), "data": ROOT / "data", "repeats": 3}
    chosen, options = choose(__doc__, [csv, parquet, images], **defaults)
    for benchmark in chosen:
        with tempfile.TemporaryDirectory(dir=options.data) as folder:
            benchmark(options, Path(folder))
