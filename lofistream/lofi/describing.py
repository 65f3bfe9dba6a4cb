"""A fitted model, and its results, for people to read."""

from collections.abc import Sequence
from typing import Any

from lofistream.data.labels import Labels
from lofistream.display import Display
from lofistream.errors import some_of
from lofistream.features.hermite import HermiteLift
from lofistream.features.nystrom import KernelLift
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
    table = [["step", "is", "outputs"], ["input", "", " × ".join(f"{n:,}" for n in shape) or "1"]]
    for index, layer in enumerate(layers):
        if layer.basis is not None:
            table.append([f"layer {index} filter", _filter(layer), f"{layer.basis.shape[1]:,}"])
        if lift := layer.lift:
            named = "hermite" if isinstance(lift, HermiteLift) else lift.activation
            name = named if isinstance(named, str) else named.reference
            name += " kernel" * isinstance(lift, KernelLift)
            table.append([f"layer {index} lift", name, f"{lift.width:,}"])
    if readout:
        kind = "logistic" if readout.logistic else "polynomial" if readout.expansion else "ridge"
        table.append(["readout", f"{kind}, penalty {readout.penalty:.3g}", f"{labels.outputs:,}"])
    title = f"lofistream.Model: {labels.task}"
    if labels.classes:
        names = some_of(map(repr, labels.positive or labels.classes))
        title += f" of {names}" + " against the rest" * bool(labels.positive)
    notes = [_scores(role, result[role]) for role in ("train", "test") if role in result]
    if rounds := result.get("correction", {}).get("rounds", ())[1:]:
        kept = sum(each["kept"] for each in rounds)
        notes.insert(0, f"Backward correction: {kept} of {len(rounds)} rounds kept")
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


def _scores(role: str, scores: dict[str, Any]) -> str:
    forms = {
        "rows": "{:,} rows",
        "error": "error {:.2%}",
        "log_loss": "log loss {:.3g}",
        "mse": "MSE {:.3g} of the label's variance",
    }
    known = [form.format(scores[key]) for key, form in forms.items() if key in scores]
    return f"{role.capitalize()}: {', '.join(known)}"
