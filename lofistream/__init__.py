"""Distributed, out-of-core Neural Low-Degree Filtering."""

from importlib import import_module
from typing import Any

from lofistream.lazy import imported
from lofistream.version import VERSION as __version__

# Imported on first use, so that `lofistream --help` does not wait for Dask and Zarr.
_HOMES = {
    "directions": "api",
    "moments": "api",
    "plan": "pipeline.run",
    "run": "pipeline.run",
    "sweep": "pipeline.sweeps.running",
    "report": "pipeline.reporting.writing",
    "train": "pipeline.studies.training",
    "baselines": "pipeline.studies.training",
    "generate": "pipeline.generate",
    "ingest": "pipeline.ingest",
    "truth": "pipeline.generate",
    "load": "pipeline.folders.loading",
    "Pipeline": "pipeline.settings",
    "Model": "lofi.models.model",
    "LoFiClassifier": "estimators",
    "LoFiRegressor": "estimators",
    "LoFiTransformer": "estimators",
    "SIR": "reducers",
    "SAVE": "reducers",
    "PHD": "reducers",
    "Execution": "engine.execution",
    "InputError": "errors",
    "LofiWarning": "errors",
}
_MODULES = ("diagnostics", "multiindex", "plots")
__all__ = ["__version__", *_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"lofistream.{name}")
    return imported(__name__, _HOMES, name)


def __dir__() -> list[str]:
    return sorted(__all__)
