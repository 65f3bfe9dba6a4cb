"""The sweep of pipelines/random-hierarchy.toml, beside n_c·m^L.  Arguments: SWEEP PNG"""

import sys
import tomllib

import xarray
from matplotlib.figure import Figure
from measure import ROOT

recipe = tomllib.loads((ROOT / "pipelines/random-hierarchy.toml").read_text())["data"]["train"]
classes, depth = recipe["class_count"], recipe["depth"]
errors = xarray.open_zarr(f"{sys.argv[1]}/results.zarr", consolidated=False)["test.error"].load()
errors = errors.rename({"data.train.synonyms": "m", "data.train.rows": "n"})

figure = Figure(figsize=(9, 3), layout="constrained")
for ax, m in zip(figure.subplots(1, len(errors.m), sharey=True), errors.m.values, strict=True):
    for method in errors.method.values:
        curve = errors.sel({"m": m, "method": method})
        spread = curve.std("seed", ddof=1) / curve.sizes["seed"] ** 0.5
        ax.errorbar(curve.n, curve.mean("seed"), spread, marker="o", markersize=3.5, label=method)
    ax.axvline(classes * m**depth, color="black", linestyle="--", label="$n_c m^L$")
    ax.axhline(1 - 1 / classes, color="grey", linestyle=":", label="chance")
    ax.set(xscale="log", xlabel="training rows n", title=f"m = {m} synonyms", ylim=(0, 0.92))
    ax.spines[["top", "right"]].set_visible(False)
figure.axes[0].set_ylabel("test error")
figure.legend(*ax.get_legend_handles_labels(), loc="outside right upper", frameon=False)
figure.savefig(sys.argv[2], dpi=110)
print(errors.mean("seed").to_series().unstack("n").round(3).to_string())
