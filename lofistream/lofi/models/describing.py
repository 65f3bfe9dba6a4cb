"""A fitted model, and its results, for people to read."""

from collections.abc import Sequence
from typing import Any

from lofistream.display import Display
from lofistream.errors import some_of
from lofistream.lofi.layers.describing import HEADER, shape_text, spectrum_text
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.models.folding import PLAIN
from lofistream.lofi.models.intake import Intake
from lofistream.lofi.readouts.readout import Readout

_SHOWN_NAMES, _SHOWN_DIRECTIONS = 8, 2


class Result(dict[str, Any]):
    """The contents of result.json: a dict that prints as a summary."""

    def __repr__(self) -> str:
        return _result_display(self).text()

    def _repr_html_(self) -> str:
        return _result_display(self).html()


def _result_display(result: dict[str, Any]) -> Display:
    """A model of an earlier version, or of an estimator, lacks some of the keys."""
    lists = (key for key in ("labels", "classes", "features") if result.get(key))
    rows = [[key, some_of(map(repr, result[key]), _SHOWN_NAMES)] for key in lists]
    rows += [[f"layers[{i}]", _layer(layer)] for i, layer in enumerate(result.get("layers", ()))]
    for kind, tops in result.get("top_features", {}).items():
        for index, top in enumerate(tops[:_SHOWN_DIRECTIONS]):
            entries = ", ".join(f"{name} {value:+.2f}" for name, value in top.items())
            rows.append([f"top_features.{kind}[{index}]", entries])
    if readout := result.get("readout"):
        rows.append(["readout", f"penalty {readout['penalty']:.3g}"])
    rows += [[role, _scores(result[role])] for role in ("train", "test") if role in result]
    notes = [*result.get("notes", ()), *_warnings(result), f"Keys: {', '.join(result)}."]
    title = f"Result: {result.get('task', 'none yet')}"
    return Display(title, [["key", "holds"], *rows], notes, left=2)


def model_display(
    intake: Intake, layers: Sequence[Layer], readout: Readout | None, result: dict[str, Any]
) -> Display:
    table, labels = [[*HEADER], ["input", "", shape_text(intake.shape)]], intake.labels
    for index, layer in enumerate(layers):
        table += [[f"layer {index} {step}", *rest] for step, *rest in layer.described()]
    if readout:
        table.append(["readout", _readout(readout), f"{labels.outputs:,}"])
    title = f"lofistream.Model: {labels.task}"
    if labels.classes:
        names = some_of(map(repr, labels.positive or labels.classes))
        title += f" of {names}" + " against the rest" * bool(labels.positive)
    notes = [f"{r.capitalize()}: {_scores(result[r])}" for r in ("train", "test") if r in result]
    if correction := result.get("correction"):
        notes.insert(0, correction_summary(correction))
    return Display(title, table, notes + _warnings(result), left=2)


def correction_summary(facts: dict[str, Any]) -> str:
    losses = [each["held_loss"] for each in facts["rounds"] if each["kept"]]
    text = f"Backward correction: {len(losses) - 1} of {len(facts['rounds']) - 1} rounds kept"
    if not facts["held_rows"]:
        return f"{text}, unchecked"
    return f"{text}; held-out loss {losses[0]:.3g} -> {losses[-1]:.3g}"


def _readout(readout: Readout) -> str:
    if readout.route == PLAIN:  # it has no penalty to show
        return "logistic" if readout.logistic else "linear"
    kind = "logistic" if readout.logistic else "polynomial" if readout.expansion else "ridge"
    return f"{kind}, penalty {readout.penalty:.3g}"


def _layer(facts: dict[str, Any]) -> str:
    parts = [f"lifted to {facts['width']:,}"] if facts["width"] else []
    if "rank" in facts:
        refined = facts.get("refinement", {}).get("kept", False)
        values, linear = facts["eigenvalues"], facts["linear"]
        parts.insert(0, spectrum_text(values, linear, facts.get("significant"), refined=refined))
    return "; ".join(parts)


def _warnings(result: dict[str, Any]) -> list[str]:
    return [f"Warning: {text}" for text in result.get("warnings", ())]


def _scores(scores: dict[str, Any]) -> str:
    forms = {
        "rows": "{:,} rows",
        "error": "error {:.2%}",
        "log_loss": "log loss {:.3g}",
        "mse": "MSE {:.3g} of the label's variance",
    }
    return ", ".join(form.format(scores[key]) for key, form in forms.items() if key in scores)
