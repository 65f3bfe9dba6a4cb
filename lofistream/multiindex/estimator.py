"""What every multi-index estimator is: settings that make a task, and a task that fits a record."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lofistream.arrays.device import to_host
from lofistream.arrays.tile import Field
from lofistream.data.generators.gaussian import Truth
from lofistream.data.generators.link import Link
from lofistream.data.labels import Labels
from lofistream.engine.passes import Features
from lofistream.engine.plan import Plan
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.errors import InputError
from lofistream.features.base import FeatureMap
from lofistream.lofi.layers.routes import check_rank
from lofistream.lofi.readouts.readout import Readout
from lofistream.lofi.readouts.task import ReadoutTask
from lofistream.lofi.settings import SolverSettings
from lofistream.settings import Settings
from lofistream.user_code import UserFunction

Steps = dict[str, tuple[str, Plan]]  # by name: the route, if any, and the plan


@dataclass(frozen=True)
class Recovery:
    """A fitted estimator. `facts` and `history` hold numbers and arrays, and go to result.json."""

    kind: str
    maps: tuple[FeatureMap, ...]  # from x to what layers and the readout see
    basis: np.ndarray | None  # [feature, direction], orthonormal
    facts: dict[str, Any] = field(default_factory=dict)
    history: dict[str, np.ndarray] = field(default_factory=dict)  # each [iteration, ...]
    doubts: tuple[str, ...] = ()
    readout: Readout | None = None  # if the estimator fits its own


@dataclass(frozen=True)
class Setup:
    """What an estimator is told besides its own settings."""

    labels: Labels
    seed: Callable[..., int]  # of a stream ("solver", "lift" or "rows"), and any further names
    solver: SolverSettings
    readout: ReadoutTask | None = None  # for an estimator that fits its own
    folder: Path = Path()  # where the user's own code is looked for
    link: Link | None = None  # that made the labels, if it is known
    teacher: Callable[[], np.ndarray | None] = lambda: None  # U [feature, direction], likewise
    copies: int = 1  # consecutive rows that are one example
    generated: bool = False  # whether the rows are known to be in random order
    gaussian: bool = False  # whether `link` is known to have made them, from standard normal x
    assumed: Link | None = None  # the link that a Python call was given


class EstimatorTask(ABC):
    """Planned from shapes, then fitted from rows. Their features hold x and the encoded y."""

    @abstractmethod
    def planned(self, x: Field) -> tuple[FeatureMap, ...]:
        """Maps with the costs and shapes of the fitted ones, and no parameters."""

    @abstractmethod
    def plan(self, features: Features, resources: Resources) -> Steps: ...

    @abstractmethod
    def fit(self, features: Features, runner: Runner, scratch: Path | None) -> Recovery:
        """`scratch` is a folder for per-row state, which workers see and a resumed run finds."""

    def theory(self, dimension: int, rows: int) -> dict[str, Any]:
        """Limits for large d, by the dotted key in result.json of the number that each predicts."""
        return {}

    def functions(self) -> list[UserFunction]:
        """The user's own code that it runs."""
        return []


class EstimatorSettings(Settings):
    kind: str
    """Which estimator it is."""
    default_readout: ClassVar[str] = "polynomial"  # where no layer follows
    own_readout: ClassVar[bool] = False  # whether it then fits the readout itself

    @abstractmethod
    def task(self, setup: Setup) -> EstimatorTask: ...


def check_sizes(features: Features, setup: Setup, rank: int, *, whiten: bool) -> None:
    width, rows = features.fields["x"].width, features.rows
    if (labels := setup.labels.encoded.width) > 1:
        raise InputError(
            f"A multi-index estimator needs one label a row, but y has {labels}. Choose one."
        )
    check_rank(rank, width, rows, "estimator.rank")
    if whiten and rows <= width + 1:
        raise InputError(
            f"Whitening {width:,} features needs more rows than that, but there are {rows:,}. "
            "Set whiten = false, which takes x to be white already."
        )


def hidden_basis(truth: Any) -> np.ndarray | None:
    """U, if a generator's `truth` begins with a few directions of x itself."""
    if not (isinstance(truth, Truth) and truth.levels[0].degree == 1):
        return None
    return truth.levels[0].directions.astype(np.float64)


def overlap(basis: np.ndarray, directions: np.ndarray) -> float:
    """‖VᵀU‖²/r for orthonormal V and U [feature, r]: a mean squared cosine."""
    return float(np.linalg.norm(basis.T @ directions) ** 2 / directions.shape[1])


def nearest_basis(columns: np.ndarray) -> np.ndarray:
    """The orthonormal columns that are nearest to these."""
    left, _, right = np.linalg.svd(columns, full_matrices=False)
    return left @ right


def as_columns(given: Any, width: int, name: str) -> np.ndarray:
    """The user's directions, as a float64 [feature, direction] on the host."""
    array = np.asarray(to_host(given))
    numeric = array.dtype.kind in "iuf" and array.size and np.isfinite(array).all()
    if not (numeric and array.ndim in (1, 2) and len(array) == width):
        raise InputError(
            f"{name} needs finite numbers of shape ({width}, rank), one row for each feature, "
            f"not {array.dtype} of shape {array.shape}."
        )
    return array.reshape(width, -1).astype(np.float64)
