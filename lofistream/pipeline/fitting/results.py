"""What result.json says about a fitted model."""

from dataclasses import asdict
from typing import Any

import numpy as np

from lofistream.data.labels import Labels
from lofistream.errors import some_of
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.layers.refinement import LEAST_ROWS
from lofistream.lofi.models.model import Model
from lofistream.pipeline.job import Job

_READOUT_FACTS = ("penalty", "precision", "route", "passes", "converged")
_NAMED_DIRECTIONS, _TOP_FEATURES = 10, 5


def describe_task(labels: Labels) -> str:
    if not labels.classes:
        return "regression"
    if labels.positive:
        return f"classification of {some_of(map(str, labels.positive))} against the rest"
    return f"classification into {len(labels.classes)} classes"


def describe_model(job: Job, rows: int, model: Model) -> dict[str, Any]:
    result: dict[str, Any] = {
        "settings": job.pipeline.model_dump(mode="json"),
        "task": job.labels.task,
        "classes": list(job.labels.classes),
        "features": job.schema.features,
        "labels": list(job.schema.labels),
        "notes": list(job.notes),
        "train": {"rows": rows},
        "dropped_rows": {role: job.stored_rows[role] - s.rows for role, s in job.sources.items()},
        "layers": [describe_layer(layer) for layer in model.layers],
    }
    if model.layers and (found := model.layers[0].filter) and (names := result["features"]):
        result["top_features"] = {
            "linear": _top_features(found.linear, names),
            "directions": _top_features(found.pairs.vectors, names),
        }
    doubts = [
        layer.doubt(f"Layer {task.index}", task.settings.null_draws)
        for task, layer in zip(job.layers, model.layers, strict=True)
    ]
    if rows < LEAST_ROWS and any(task.settings.refine for task in job.layers):
        doubts.append(
            f"No filter was refined: holding rows out needs at least {LEAST_ROWS} of them."
        )
    if correction := model.correction:
        rounds = [asdict(each) for each in correction.rounds]
        result["correction"] = {"held_rows": correction.held_rows, "rounds": rounds}
        doubts.append(correction.doubt())
    if readout := model.readout:
        result["train"]["mse"] = readout.train_mse
        result["readout"] = {key: getattr(readout, key) for key in _READOUT_FACTS}
        doubts.append(readout.doubt())
    return {**result, "warnings": [*job.doubts, *filter(None, doubts)]}


def _top_features(directions: np.ndarray, names: list[str]) -> list[dict[str, float]]:
    """For each of the first directions, its largest entries by name."""
    return [
        {names[i]: float(direction[i]) for i in np.argsort(-abs(direction))[:_TOP_FEATURES]}
        for direction in directions.T[:_NAMED_DIRECTIONS]
    ]


def describe_layer(layer: Layer) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "scale": layer.scale,
        "width": layer.lift and layer.lift.width,
    }
    if found := layer.filter:
        facts |= {
            "rank": len(found.pairs.values),
            "linear": found.linear.shape[1],
            "eigenvalues": found.pairs.values.tolist(),
            "residuals": found.pairs.residuals.tolist(),
            "route": found.route,
            "tensor_cores": found.tensor_cores,
            "passes": found.passes,
            "converged": found.pairs.converged,
            "resolved": found.pairs.resolved,
            "numerical_rank": found.pairs.numerical_rank,
        }
        if found.noise_edge is not None:
            facts |= {"noise_edge": found.noise_edge, "significant": found.significant}
        if test := found.significance:
            facts |= {"p_values": test.p_values.tolist(), "edges": test.edges.tolist()}
    if table := layer.table:
        facts["learned"] = {"edges": table.edges.tolist(), "weights": table.values.tolist()}
    if layer.rank_losses is not None:
        ranks, losses = layer.rank_losses
        facts["rank_losses"] = {"ranks": ranks.astype(int).tolist(), "losses": losses.tolist()}
    if layer.relevance is not None and layer.complexity is not None:
        facts |= {"relevance": layer.relevance.tolist(), "complexity": layer.complexity.tolist()}
    if refinement := layer.refinement:
        scalars = {k: v for k, v in vars(refinement).items() if isinstance(v, int | float)}
        facts["refinement"] = {**scalars, "strengths": refinement.strengths.tolist()}
    return facts
