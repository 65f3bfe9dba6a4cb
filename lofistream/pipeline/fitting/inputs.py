"""What each stage of a job depends on."""

from dataclasses import asdict, replace
from typing import Any

from lofistream.data.schema import Schema
from lofistream.lofi.settings import CONVOLUTION_KEYS, POSITION_KEYS
from lofistream.naming import digest
from lofistream.pipeline.job import Job
from lofistream.user_code import UserFunction


def stage_inputs(job: Job, fingerprint: str) -> dict[str, dict[str, Any]]:
    """For each stage in order, what it depends on besides the stage before it."""
    pipeline = job.pipeline
    data = pipeline.data.model_dump(include={"x", "y", "rows", "task", "positive", "standardize"})
    stages = {
        "intake": {
            "the training data": fingerprint,
            "precision": pipeline.precision,
            **_under("data", data),
        }
    }
    if (schema := replace(job.schema, task="auto")) != Schema():
        stages["intake"]["the columns of the data"] = digest(asdict(schema))
    if job.asked_precision == "float32":  # so that nothing fitted with TF32 is kept
        stages["intake"]["the use of tensor cores"] = False
    if estimator := job.estimator:
        assert pipeline.estimator
        stages["estimator"] = {
            **_under("estimator", pipeline.estimator.model_dump(mode="json")),
            **_under("seeds", pipeline.seeds.model_dump(exclude={"teacher"})),
            **_under("solver", pipeline.solver.model_dump()),
            **_under("readout", pipeline.readout.model_dump() if job.estimator_readout else {}),
            **{f"the code {each.reference}": each.source for each in estimator.functions()},
        }
    for task in job.layers:
        settings = task.settings.model_dump(exclude={"name", "store"})
        if not (task.settings.spatial_keys or task.settings.flatten):
            for key in (*CONVOLUTION_KEYS, *POSITION_KEYS, "flatten"):
                del settings[key]
        for key, function in (("weights", task.weights), ("activation", task.activation)):
            if isinstance(function, UserFunction):
                settings[key] = f"{function.reference} (source {function.source})"
        inputs = _under(f"layers.{task.index}", settings)
        if task.settings.width:
            inputs["seeds.lift"] = pipeline.seeds.lift
        if task.settings.rank is not None or task.settings.positions:
            inputs |= {
                "seeds.solver": pipeline.seeds.solver,
                **_under("solver", task.solver.model_dump()),
            }
        fitted = pipeline.estimator or any(
            a.rank is not None for a in pipeline.layers[: task.index]
        )
        asked = task.settings
        if (
            asked.refine
            or isinstance(asked.rank, str)
            or (asked.null_draws and (fitted or asked.weights == "learned"))
        ):
            inputs["seeds.rows"] = pipeline.seeds.rows
        stages[f"layer{task.index}"] = inputs
    if job.correction:  # the layers before it have named the seeds of lifts and solvers
        stages["correction"] = {
            "seeds.rows": pipeline.seeds.rows,
            **_under("correction", pipeline.correction.model_dump()),
            **_under("readout", pipeline.readout.model_dump()),
        }
    if job.readout:
        stages["readout"] = {
            "seeds.solver": pipeline.seeds.solver,
            **_under("readout", pipeline.readout.model_dump()),
        }
    return stages


def _under(table: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{table}.{key}": value for key, value in values.items()}
