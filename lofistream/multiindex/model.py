"""A model that begins with a multi-index estimator, and what result.json says of it."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from lofistream.arrays.tile import Field
from lofistream.display import Display
from lofistream.errors import InputError
from lofistream.features.affine import Standardize
from lofistream.features.base import FeatureMap, trace_maps
from lofistream.lofi.models.model import Model
from lofistream.multiindex.estimator import EstimatorTask, Recovery, overlap
from lofistream.multiindex.whitening import ordered_basis


@dataclass(frozen=True, repr=False)
class RecoveredModel(Model):
    """With no layers, `transform` gives the estimator's own features: for most, x on its basis."""

    recovery: Recovery = field(kw_only=True)

    @property
    def basis(self) -> np.ndarray | None:
        """Orthonormal [feature, direction], among the columns of x as they were given."""
        basis, first = self.recovery.basis, self.intake.first_map
        if basis is None or not isinstance(first, Standardize):
            return basis
        return ordered_basis(first.gain[:, None] * basis)

    @property
    def facts(self) -> dict[str, Any]:
        """The estimator's numbers, with its `overlap` if the truth was known."""
        known = self.result.get("estimator", {})
        return self.recovery.facts | {
            key: known[key] for key in ("overlap", "overlaps") if key in known
        }

    @property
    def history(self) -> dict[str, np.ndarray]:
        return self.recovery.history

    def maps_before(self, layer: int) -> tuple[FeatureMap, ...]:
        first, *rest = super().maps_before(layer)
        return first, *self.recovery.maps, *rest

    def feature_maps(self, layer: int, stage: str) -> tuple[FeatureMap, ...]:
        if not self.layers and layer == -1:
            return self.maps_before(0)
        return super().feature_maps(layer, stage)

    def _display(self) -> Display:
        shown, x = super()._display(), Field(self.intake.shape, np.dtype(np.float64))
        width = trace_maps(self.maps_before(0), {"x": x})[0]["x"].width
        row = ["estimator", estimator_summary(self.recovery.kind, self.facts), f"{width:,}"]
        return replace(shown, table=[*shown.table[:2], row, *shown.table[2:]])


def with_recovery(model: Model, recovery: Recovery | None) -> Model:
    if recovery is None:
        return model
    parts = {each.name: getattr(model, each.name) for each in fields(model)}
    parts["readout"] = model.readout or recovery.readout
    return RecoveredModel(**parts, recovery=recovery)


def describe_recovery(
    model: RecoveredModel, task: EstimatorTask, teacher: np.ndarray | None, rows: int
) -> dict[str, Any]:
    """The entries "estimator" and "theory" of result.json."""
    recovery, basis = model.recovery, model.basis
    facts = {"kind": recovery.kind, **recovery.facts}
    if teacher is not None and basis is not None:
        facts.setdefault("overlap", overlap(basis, teacher))
        facts.setdefault("overlaps", ((basis.T @ teacher) ** 2).sum(axis=0))
    if recovery.history:
        facts["history"] = recovery.history
    limits: dict[str, Any] = {}
    try:
        predicted = task.theory(int(np.prod(model.intake.shape)), rows)
    except InputError as refusal:  # such as a rank too high for quadrature; the fit still stands
        predicted = {"refused": str(refusal)}
    for key, value in predicted.items():
        *path, last = key.split(".")
        table = limits
        for name in path:
            table = table.setdefault(name, {})
        table[last] = value
    return _as_json({"estimator": facts} | ({"theory": limits} if limits else {}))


def estimator_summary(kind: str, facts: dict[str, Any]) -> str:
    parts = [kind]
    if "recovered" in facts:
        found = f"recovered {facts.get('recovered_rank', 'some')} direction(s)"
        parts.append(found if facts["recovered"] else "not recovered")
    if "passes" in facts:
        parts.append(f"{facts['passes']} pass" + "es" * (facts["passes"] != 1))
    if not facts.get("converged", True):
        parts.append("NOT CONVERGED")
    names = {"estimated_overlap": "estimated overlap", "overlap": "overlap with the truth"}
    parts += [f"{name} {facts[key]:.3f}" for key, name in names.items() if facts.get(key)]
    return ", ".join(parts)


def _as_json(value: Any) -> Any:
    """JSON has no infinity, such as the threshold of a hard link: it becomes null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value
