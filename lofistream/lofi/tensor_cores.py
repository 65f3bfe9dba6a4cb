"""When a fit may use TF32. Whatever does is checked in float32, and redone if it is off."""

from typing import Literal

import numpy as np

from lofistream.engine.resources import Resources

Precision = Literal["auto", "tf32", "float32", "float64"]
Rule = Literal["never", "if faster", "always"]
_LEAST_TOLERANCE = 1e-3


def tensor_core_rule(precision: Precision, tolerance: float | None) -> Rule:
    if precision in ("float32", "float64") or (tolerance or 1) < _LEAST_TOLERANCE:
        return "never"
    return "always" if precision == "tf32" else "if faster"


def tensor_core_choices(rule: Rule, dtype: np.dtype, resources: Resources) -> tuple[bool, ...]:
    if rule == "never" or dtype != np.float32 or resources.device != "cuda":
        return (False,)
    return (True,) if rule == "always" else (False, True)
