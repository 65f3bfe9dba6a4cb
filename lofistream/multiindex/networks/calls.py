"""The network estimators as plain calls.

`data` is a store, an xarray Dataset, a pair (x, y) or `synthetic` rows, and is used as it is given.
Further keywords are those of the [estimator] table, `truth=` and `link=` to measure against,
`seed=`, `readout=`, and where to run; see `Execution`. `start` is a first layer [feature, neuron]
to train from, in place of a random one.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from lofistream.errors import InputError
from lofistream.multiindex.model import RecoveredModel
from lofistream.multiindex.without_folder import estimate


def random_features(
    data: Any, width: int, *, penalty: Any = None, **options: Any
) -> RecoveredModel:
    """Ridge regression on σ(Fx)/√width, for a fixed Gaussian F, in one pass.

    `penalty` is α in Σ(y − aᵀz − b)² + α‖a‖²: a number, a list, or by default "gcv".
    """
    table = {"kind": "random-features", "width": width}
    return estimate(data, table, "random_features", **_with_penalty(options, penalty))


def giant_step(
    data: Any, width: int, rate: float, *, penalty: Any = None, start: Any = None, **options: Any
) -> RecoveredModel:
    """One step w_j ← w_j + rate·a_j·Ê[y σ′(w_jᵀx) x] on `rows` of the rows, by default half,
    and then ridge regression on the rest."""
    table = {"kind": "giant-step", "width": width, "rate": rate}
    starting = partial(replace, start=start)
    return estimate(data, table, "giant_step", adapt=starting, **_with_penalty(options, penalty))


def sgd(
    data: Any, width: int, rate: float, *, penalty: Any = None, start: Any = None, **options: Any
) -> RecoveredModel:
    """Such steps on batches of `batch` rows, each taken `repeats` times, and then
    ridge regression on the rows that are left. The model's `history` follows the steps."""
    table = {"kind": "sgd", "width": width, "rate": rate}
    starting = partial(replace, start=start)
    return estimate(data, table, "sgd", adapt=starting, **_with_penalty(options, penalty))


def _with_penalty(options: dict[str, Any], penalty: Any) -> dict[str, Any]:
    if penalty is None:
        return options
    if "readout" in options:
        raise InputError('Give penalty= or readout=, not both: readout={"penalty": ...} has both.')
    return {**options, "readout": {"penalty": penalty}}
