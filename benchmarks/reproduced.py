"""The paper's CIFAR-10 figures at the small sizes of docs/reproduced.md, and that page's images."""

from measure import ROOT, choose, measure

from lofistream import plots

FOLDER = ROOT / "runs" / "figures"


def run(command, name, images, **settings):
    """`settings` are for --set, with __ for a dot. `images` make plots from the run's folder."""
    options = [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]
    file, out = ROOT / "pipelines" / "figures" / f"{name}.toml", FOLDER / name
    took = measure("-m", "lofistream", command, file, "--out", out, *options)
    for image, plot in images.items():
        plot(out).savefig(ROOT / "docs" / "figures" / f"{image}.png", dpi=80)
    print(f"| {name} | {took}; see {out / 'report.html'} | none | |", flush=True)


def against_n():
    twins = {"methods": ["ridge", "random features", "SGD"], "sgd": {"steps": 200}}
    images = {"error-against-n": lambda out: plots.baselines(out, **twins)}
    sizes = {"sweep__seeds": 1, "sweep__grid__data__rows": [500, 1000, 10_000]}
    run("sweep", "error-against-n", images, variables__p=500, report__sgd__steps=200, **sizes)


def against_rank():
    sizes = {"sweep__seeds": 1, "sweep__grid__data__rows": [1000, 10_000]}
    sizes["sweep__grid__layers__1__rank"] = [4, 8, 16, 32, 64, 128, 256, 512]
    images = {"error-against-rank": lambda out: plots.curves(out, "test.error")}
    run("sweep", "error-against-rank", images, variables__p=1000, **sizes)


def two_ranks():
    sizes = {"variables__p": 1000, "data__rows": 10_000}
    sizes["sweep__grid__layers__1__rank"] = [8, 32, 64, 128, 512]
    sizes["sweep__grid__layers__2__rank"] = [8, 32, 128, 512]
    run("sweep", "two-ranks", {"two-ranks": plots.heat_map}, **sizes)


def spectra():
    images = {
        "spectrum-200": lambda out: plots.spectrum(out, 1, rows=200),
        "spectrum": lambda out: plots.spectrum(out, 1),
        "filters": plots.filters,
        "activation-maps": lambda out: plots.activation_maps(out, feature=6),
    }
    run("run", "spectra", images, variables__p=128, data__rows=5000, report__all_rows="false")


def overlap():
    images = {
        "overlap": lambda out: plots.overlap(out, 1, all_rows=True),
        "decay": lambda out: plots.decay(out, all_rows=True),
    }
    run("run", "overlap", images, variables__p=500, data__rows=10_000)


def overlap_conv():
    run("run", "overlap-conv", {}, variables__p=128, data__rows=3000)


def alignment():
    sgd = {"batch": 512, "rate": 0.06, "schedule": "constant", "steps": 200}
    images = {
        "alignment": lambda out: plots.alignment(out, "SGD", sgd=sgd),
        "staircase": plots.alignment,
    }
    run("run", "alignment", images, variables__p=250, data__rows=10_000)


if __name__ == "__main__":
    figures = [against_n, against_rank, two_ranks, spectra, overlap, overlap_conv, alignment]
    for figure in choose(__doc__, figures)[0]:
        figure()
