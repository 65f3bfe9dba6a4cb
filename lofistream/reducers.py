"""SIR, SAVE and pHd as scikit-learn transformers."""

from typing import Any, ClassVar, Self

from lofistream.estimators.base import Transformer
from lofistream.multiindex.without_folder import estimate


class _Reducer(Transformer):
    """A supervised reduction of dimension. docs/methods/multi-index.md explains each parameter.

    Once fitted, `transform` is (X − mean_) @ components_.T, which with `whiten` has uncorrelated
    columns of variance 1. The first `recovered_rank_` of them stand out from noise, by
    `eigenvalues_`. `model_` is the `RecoveredModel`.
    """

    kind: ClassVar[str]
    n_components: int
    n_slices: int
    whiten: bool
    task: str

    def __init__(
        self,
        n_components: int = 1,
        *,
        n_slices: int = 10,
        whiten: bool = True,
        task: str = "auto",
        precision: str = "auto",
        random_state: Any = 0,
        client: Any = None,
        cluster: str | None = None,
        device: str = "auto",
        memory: str | int | None = None,
        scratch: str | None = None,
    ) -> None:
        self._remember(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        source, _ = self._training_rows(X, y)
        table = {"kind": self.kind, "rank": self.n_components, "whiten": self.whiten}
        table |= {"slices": self.n_slices} if self.kind != "phd" else {}
        task = "regression" if self.kind == "phd" and self._numbers(source) else self.task
        how = {"task": task, "precision": self.precision, "seed": self._seed(), **self._where()}
        self.model_ = model = estimate(source, table, type(self).__name__, **how)
        centring, projection = model.recovery.maps
        self.mean_, self.components_ = centring.mean, projection.matrix.T  # type: ignore[attr-defined]
        self.eigenvalues_ = model.facts["eigenvalues"]
        self.recovered_rank_ = model.facts["recovered_rank"]
        self._n_features_out = len(self.components_)
        return self

    def _numbers(self, source: Any) -> bool:
        return self.task == "auto" and source.fields["y"].dtype.kind in "iuf"


class SIR(_Reducer):
    """Sliced inverse regression: the directions along which the mean of X moves with y."""

    kind = "sir"


class SAVE(_Reducer):
    """Sliced average variance estimation: those along which the variance of X changes with y."""

    kind = "save"


class PHD(_Reducer):
    """Principal Hessian directions: those along which E[y | X] curves. It takes no slices."""

    kind = "phd"
