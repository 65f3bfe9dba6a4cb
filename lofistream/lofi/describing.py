"""A fitted model, and its results, for people to read."""

from collections.abc import Sequence
from typing import Any

from lofistream.data.labels import Labels
from lofistream.display import Display
from lofistream.errors import some_of
from lofistream.features.convolution import ConvLift
from lofistream.features.lift import RandomLift
from lofistream.lofi.geometry import shape_text
from lofistream.lofi.layer import Layer
from lofistream.lofi.readout import Readout

_SHOWN_EIGENVALUES = 4


def model_display(
    shape: tuple[int, ...],
    labels: Labels,
    layers: Sequence[Layer],
    readout: Readout | None,
    result: dict[str, Any],
) -> Display:
    table = [["step", "is", "outputs"], ["input", "", shape_text(shape)]]
    for index, layer in enumerate(layers):
        if layer.basis is not None:
            each = " a position" * (layer.after_filter is not None)
            outputs = f"{layer.basis.shape[1]:,}{each}"
            table.append([f"layer {index} filter", _filter(layer), outputs])
        if isinstance(lift := layer.lift, ConvLift):
            outputs = shape_text((*lift.sides, lift.width))
            table.append([f"layer {index} lift", _convolution(lift), outputs])
        elif lift:
            named = lift.activation if isinstance(lift, RandomLift) else "hermite"
            name = named if isinstance(named, str) else named.reference
            table.append([f"layer {index} lift", name, f"{lift.width:,}"])
    if readout:
        kind = "logistic" if readout.logistic else "polynomial" if readout.expansion else "ridge"
        table.append(["readout", f"{kind}, penalty {readout.penalty:.3g}", f"{labels.outputs:,}"])
    title = f"lofistream.Model: {labels.task}"
    if labels.classes:
        names = some_of(map(repr, labels.positive or labels.classes))
        title += f" of {names}" + " against the rest" * bool(labels.positive)
    notes = [_scores(role, result[role]) for role in ("train", "test") if role in result]
    notes += [f"Warning: {text}" for text in result.get("warnings", ())]
    return Display(title, table, notes, left=2)


def _filter(layer: Layer) -> str:
    assert layer.filter
    values, linear = layer.filter.pairs.values, layer.filter.linear.shape[1]
    text = f"rank {len(values)}" + f" + {linear} linear" * bool(linear)
    text += ", refined" * bool(layer.refined)
    shown = " ".join(f"{value:+.3g}" for value in values[:_SHOWN_EIGENVALUES])
    more = " ..." * (len(values) > _SHOWN_EIGENVALUES)
    return f"{text}; eigenvalues {shown}{more}" if shown else text


def _convolution(lift: ConvLift) -> str:
    named, pool = lift.lift.activation, lift.pool
    name = named if isinstance(named, str) else named.reference
    pooled = f", {pool.kind} of {shape_text(pool.window)}" * (max(pool.window) > 1)
    return f"{name} of {shape_text(lift.patches.kernel)} patches{pooled}"


def _scores(role: str, scores: dict[str, Any]) -> str:
    forms = {
        "rows": "{:,} rows",
        "error": "error {:.2%}",
        "log_loss": "log loss {:.3g}",
        "mse": "MSE {:.3g} of the label's variance",
    }
    known = [form.format(scores[key]) for key, form in forms.items() if key in scores]
    return f"{role.capitalize()}: {', '.join(known)}"
