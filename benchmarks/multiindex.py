"""The targets of the multi-index estimators. `reduction` needs statsmodels, and 17 GB of memory."""

import itertools
import statistics

import numpy as np
from measure import ROOT, choose, pipeline, program, report, warm

from lofistream import generate, multiindex

SEEDS = range(100, 108)  # none was used in development
BUDGET = 300 * 10**6


def stored(path, recipe, **changes):
    if not path.exists():
        generate(ROOT / f"datasets/{recipe}.toml", path, seed=SEEDS[0], set=changes, progress=False)
    return warm(path)


def amp(options):
    """About a minute. The store is 800 MB."""
    store = stored(options.data / "monomial-10000.zarr", "monomial", dimension=10_000)
    changes = [f"--set=data.train={store}", "--set=data.test_rows=", "--set=readout.kind=none"]
    run = pipeline(ROOT / "pipelines/monomial.toml", *changes, f"--memory={BUDGET}")()
    found, limit = run.output["estimator"], run.output["theory"]["estimator"]["overlap"]
    iterations = len(found["history"]["overlap"]) - 1
    report(
        "AMP on z₁z₂, d = 10,000, α = 2, from 800 MB",
        f"overlap {found['overlap']:.3f} (state evolution {limit:.3f}); {found['passes']} passes "
        f"for {iterations} iterations; {run}",
        "within 0.02, one pass an iteration, 300 MB",
        abs(found["overlap"] - limit) <= 0.02
        and found["passes"] == iterations
        and run.peak <= BUDGET,
    )


def staircase(options):
    """About a minute."""
    for alpha, stages in ((1.8, 1), (4, 3)):
        model = multiindex.amp(
            multiindex.synthetic("grand-staircase", 2000, int(2000 * alpha), seed=SEEDS[0]),
            progress=False,
        )
        found, limits = model.facts["overlaps"], model.result["theory"]["estimator"]["overlaps"]
        halfway = [str(np.argmax(o > o[-1] / 2)) for o in model.history["overlaps"].T[:stages]]
        report(
            f"AMP on the grand staircase, d = 2,000, α = {alpha}",
            f"overlaps {np.round(found, 2)} (state evolution {np.round(limits, 2)}), half reached "
            f"at iteration {', '.join(halfway)}",
            f"{stages} recovered, within 0.06",
            model.facts["recovered_rank"] == stages and np.allclose(found, limits, atol=0.06),
        )


def reduction(options):
    """About two minutes for each repeat. The store is 2 GB."""
    for rows, kind in itertools.product((20_000, options.rows), ("sir", "save")):
        changes = {"link": "staircase", "rank": 2, "dimension": 500, "rows": rows}
        store = stored(options.data / f"staircase-{rows}.zarr", "monomial", **changes)
        ways = [
            program("reduction", store, kind, way) for way in ("statsmodels", "memory", "store")
        ]
        turns = list(zip(*([way() for way in ways] for _ in range(options.repeats)), strict=True))
        seconds, cpu = (
            [statistics.median(run.output[key] for run in runs) for runs in turns]
            for key in ("seconds", "cpu")
        )
        theirs, *ours = (np.linalg.qr(runs[0].output["directions"])[0] for runs in turns)
        same = min(np.linalg.norm(theirs.T @ each) ** 2 / 2 for each in ours)
        each = [
            f"{s:.1f} s ({c:.1f} s of CPU, {runs[0].peak / 1e6:,.0f} MB)"
            for s, c, runs in zip(seconds, cpu, turns, strict=True)
        ]
        report(
            f"{kind.upper()} on {rows:,} × 500",
            f"in memory {each[1]}, from a store {each[2]}; statsmodels {each[0]}: "
            f"{seconds[0] / seconds[1]:.1f}x and {seconds[0] / seconds[2]:.1f}x; "
            f"overlap {same:.6f}",
            "2x, the same subspace",
            seconds[0] >= 2 * max(seconds[1:]) and same > 0.9999,
        )


def learned(options):
    """About a minute."""
    overlaps = []
    for seed in SEEDS:
        rows = multiindex.synthetic("phase-retrieval", 1000, 4000, seed=seed)
        blind = multiindex.learned(rows.arrays(), progress=False).basis  # no link, and no truth
        told = multiindex.spectral(rows, progress=False).basis
        overlaps.append([((basis.T @ rows.basis) ** 2).sum() for basis in (blind, told)])
    (blind, told), worst = np.mean(overlaps, axis=0), min(a / b for a, b in overlaps)
    report(
        "Learned weights on z², d = 1,000, α = 4",
        f"overlap {blind:.3f}, optimal {told:.3f}: {blind / told:.1%}; "
        f"worst of 8 seeds {worst:.1%}",
        "90%",
        blind >= 0.9 * told,
    )


if __name__ == "__main__":
    folder = ROOT / "data"
    chosen, options = choose(
        __doc__, [amp, staircase, reduction, learned], data=folder, rows=10**6, repeats=3
    )
    for benchmark in chosen:
        benchmark(options)
