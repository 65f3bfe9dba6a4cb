"""The estimators that a pipeline can name. Each is imported only when it is asked for."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from lofistream.multiindex.estimator import EstimatorSettings
from lofistream.settings import choose

KINDS: dict[str, str] = {
    "amp": "message_passing.task:AmpSettings",
    "spectral": "eigenvectors.spectral_task:SpectralSettings",
    "learned": "eigenvectors.learned_task:LearnedSettings",
    "sir": "classical.task:ClassicalSettings",
    "save": "classical.task:ClassicalSettings",
    "phd": "classical.task:ClassicalSettings",
    "random-features": "networks.settings:NetworkSettings",
    "giant-step": "networks.settings:GiantStepSettings",
    "sgd": "networks.settings:SgdSettings",
}


def settings_type(kind: Any) -> type[EstimatorSettings]:
    module, _, name = KINDS[choose(kind, KINDS)].partition(":")
    return getattr(import_module(f"lofistream.multiindex.{module}"), name)


def estimator_settings(values: Any) -> EstimatorSettings:
    """From an [estimator] table. Raises what pydantic turns into one message."""
    if isinstance(values, EstimatorSettings):
        return values
    if not (isinstance(values, Mapping) and "kind" in values):
        raise ValueError(f"needs a table with a kind: one of {', '.join(KINDS)}.")
    kind = choose(values["kind"], KINDS)
    return settings_type(kind).model_validate({**values, "kind": kind})
