"""Results as text."""

import re
from collections import Counter
from typing import Any

from lofistream.errors import some_of
from lofistream.lofi.models.describing import correction_summary
from lofistream.multiindex.model import estimator_summary

_SHOWN_EIGENVALUES, _NAMED_DIRECTIONS = 6, 3


def summarize_result(result: dict[str, Any], out: str) -> str:
    lines = [note for note in result["notes"] if "Dropped" not in note]
    lines += [f"Label: {some_of(result['labels'])}"] * bool(result["labels"])
    if classes := result["classes"]:
        lines.append(f"Classes: {some_of(map(str, classes), 12)}")
    if estimator := result.get("estimator"):
        lines.append(f"Estimator: {estimator_summary(estimator['kind'], estimator)}")
    if limits := _limits(result.get("theory", {})):
        lines.append(f"Theory, for large d: {limits}")
    lines += [f"Layer {index}: {_layer(layer)}" for index, layer in enumerate(result["layers"])]
    for kind, tops in result.get("top_features", {}).items():
        for number, top in enumerate(tops[:_NAMED_DIRECTIONS], 1):
            entries = ", ".join(f"{name} {value:+.2f}" for name, value in top.items())
            lines.append(f"Layer 0, {kind.removesuffix('s')} {number}: {entries}")
    lines += [
        f"Dropped {count:,} {role} rows with NaN or infinity."
        for role, count in result["dropped_rows"].items()
        if count
    ]
    if correction := result.get("correction"):
        lines.append(correction_summary(correction))
    if readout := result.get("readout"):
        unexplained = f"training MSE {result['train']['mse']:.3g} of the label's variance"
        kind = result["settings"]["readout"]["kind"]
        lines.append(f"Readout: {kind}, penalty {readout['penalty']:.3g}; {unexplained}")
    if test := result.get("test"):
        error = f"error {test['error']:.2%}, " if "error" in test else ""
        error += f"log loss {test['log_loss']:.3g}, " if "log_loss" in test else ""
        lines.append(
            f"Test: {error}MSE {test['mse']:.3g} of the label's variance, on {test['rows']:,} rows"
        )
    return "\n".join(
        [*lines, f"Done in {result['seconds']:.1f} s. The model and result.json are in {out}"]
    )


def _limits(theory: dict[str, Any]) -> str:
    named = {
        "overlap": theory.get("estimator", {}).get("overlap"),
        "test MSE": theory.get("test", {}).get("mse"),
        "threshold n/d": theory.get("threshold"),
    }
    return ", ".join(f"{name} {value:.3g}" for name, value in named.items() if value is not None)


def _layer(layer: dict[str, Any]) -> str:
    parts = []
    if "rank" in layer:
        kept = [f"rank {layer['rank']}"] * bool(layer["rank"])
        if linear := layer["linear"]:
            kept.append(f"{linear} linear" if linear > 1 else "linear")
        passes = f"{layer['passes']} pass" + "es" * (layer["passes"] > 1)
        parts.append(
            f"{' + '.join(kept)} in {passes}" + ", NOT CONVERGED" * (not layer["converged"])
        )
    if values := layer.get("eigenvalues"):
        shown = " ".join(f"{value:+.3g}" for value in values[:_SHOWN_EIGENVALUES])
        parts.append(f"eigenvalues {shown}" + " ..." * (len(values) > _SHOWN_EIGENVALUES))
    if layer["width"]:
        parts.append(f"lifted to {layer['width']:,}")
    lines = ["; ".join(parts)]
    if "noise_edge" in layer:
        lines.append(f"{layer['significant']} significant; noise edge {layer['noise_edge']:.3g}")
    if refinement := layer.get("refinement"):
        lines.append(
            f"refinement {'kept' if refinement['kept'] else 'discarded'} "
            f"after {refinement['passes']} passes: "
            f"held-out MSE {refinement['spectral_mse']:.3g} -> {refinement['refined_mse']:.3g}"
        )
    overlaps = {"spectral": layer.get("spectral_overlap")}
    if refinement and refinement["kept"]:
        overlaps["refined"] = layer.get("overlap")
    for name, overlap in overlaps.items():
        if known := [
            f"{kind} {value:.3f}" for kind, value in (overlap or {}).items() if value is not None
        ]:
            lines.append(f"{name} overlap with the truth: {', '.join(known)}")
    return "\n  ".join(lines)


def summarize_sweep(results: Any, out: str) -> str:
    """The range of each main quantity over the points."""
    from lofistream.pipeline.sweeps.quantities import default_quantities

    converged = results["converged"]
    lines = [
        f"{converged.size} points: "
        + " x ".join(f"{n} {axis}" for axis, n in converged.sizes.items())
    ]
    for name in default_quantities(results):
        if (values := results[name]).dims == converged.dims:
            lines.append(f"{name}: {float(values.min()):.3g} to {float(values.max()):.3g}")
    # A warning's kind is its opening, without the figures.
    kinds = Counter(
        re.sub(r"(?<!Layer )\b\d[\d.e+-]*", "…", text.partition(":")[0])
        for texts in results["warnings"].values.flat
        for text in texts.splitlines()
    )
    lines += [
        f"Warning, at {count} of the points: {kind.rstrip('.')}." for kind, count in kinds.items()
    ]
    return "\n".join([*lines, f"results.zarr, results.csv and plot.png are in {out}"])
