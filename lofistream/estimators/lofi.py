"""The LoFi estimators: a pipeline of one layer, or of your own, fitted to arrays."""

import warnings
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import (
    ClassifierMixin,
    RegressorMixin,
)
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from lofistream.data.source import Source
from lofistream.engine.execution import Execution
from lofistream.errors import InputError, LofiWarning, suggest
from lofistream.estimators.base import Estimator, Transformer, readable_labels
from lofistream.estimators.choosing import best_pipeline, open_networks, suited_resources
from lofistream.features.base import trace_maps
from lofistream.pipeline.fitting.unsaved import UNSTORED, fit_arrays
from lofistream.pipeline.job import make_job
from lofistream.pipeline.settings import Pipeline


class _LoFi(Estimator):
    """The parameters that all three share."""

    rank: int | str | None
    width: int | str | None
    activation: str
    bias: float
    layers: list[dict[str, Any]] | None
    standardize: bool

    def _fit(self, source: Source, task: str, readout: dict[str, Any]) -> None:
        seed, name = self._seed(), type(self).__name__
        data = {"train": UNSTORED, "task": task, "standardize": self.standardize}
        common = {"seed": seed, "precision": self.precision, "data": data, "readout": readout}
        networks = self._networks(source, reads_out=readout["kind"] != "none")
        pipelines = [Pipeline.parse({**common, "layers": layers}, name) for layers in networks]
        execution = Execution(**self._where())
        with execution.runner(source.device) as runner:
            runner.resources = suited_resources(source, runner.resources)
            job = make_job(pipelines[-1], Path(), {"train": source}, runner)
            if task == "classification":
                _refuse_fractions(job.labels.classes)
            job = job.with_settings(best_pipeline(job, pipelines, runner))
            self.model_ = fit_arrays(job, execution, runner)
        self.layers_ = [layer.model_dump(exclude_defaults=True) for layer in job.pipeline.layers]
        for text in self.model_.result["warnings"]:
            warnings.warn(text, LofiWarning, stacklevel=3)

    def _networks(self, source: Source, *, reads_out: bool) -> list[list[dict[str, Any]]]:
        if self.layers is None:
            lift = {"activation": self.activation, "bias": self.bias}
            return open_networks(source, self.rank, self.width, lift, reads_out=reads_out)
        if (self.rank, self.width) != ("auto", "auto"):
            raise InputError("Give either layers, or rank and width, but not both.")
        return [self.layers]


class LoFiClassifier(ClassifierMixin, _LoFi):
    """A Neural LoFi layer under a logistic readout, for any number of classes.

    rank, width: of the filter and the lift; None leaves that step out. With "auto", the width is
        a third of the rows, from 256 to 4,096, and held-out training rows choose among ranks, no
        filter, and no layer.
    activation, bias: of the lift.
    layers: in place of those four, a list of tables as in a pipeline file.
    readout: "logistic", or "ridge", which takes one pass but has no `predict_proba`.
    penalty: the readout's α, or a list to choose from.
    standardize, precision: as in a pipeline.
    random_state: an integer is the pipeline's `seed`.
    client, cluster, device, memory, scratch: where to run; see `Execution`.

    Once fitted, `model_` is the `lofistream.Model`, and `layers_` the layers that were chosen.
    """

    readout: str
    penalty: Any

    def __init__(
        self,
        rank: int | str | None = "auto",
        width: int | str | None = "auto",
        *,
        activation: str = "relu",
        bias: float = 0.5,
        layers: list[dict[str, Any]] | None = None,
        readout: str = "logistic",
        penalty: Any = "auto",
        standardize: bool = True,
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
        source, y = self._training_rows(X, y)
        known = isinstance(y, np.ndarray)
        if known:
            check_classification_targets(y)
            if len(classes := np.unique(y)) == 1:
                raise InputError(
                    f"y has only one class, {classes.tolist()[0]!r}. Give two or more."
                )
        self._fit(source, "classification", _readout(self.readout, self.penalty))
        self.classes_ = classes if known else np.array(self.model_.intake.labels.classes)
        return self

    def predict(self, X: Any) -> np.ndarray:
        scores = self.decision_function(X)
        return self.classes_[scores.argmax(axis=1) if scores.ndim > 1 else 1 * (scores > 0)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows whose class is predicted."""
        return super().score(X, readable_labels(y), sample_weight)

    @available_if(lambda self: self.readout == "logistic")
    def predict_proba(self, X: Any) -> np.ndarray:
        """[row, class], in the order of `classes_`."""
        rows = self._rows(X)
        return self.model_.predict_proba(rows, **self._where())

    def decision_function(self, X: Any) -> np.ndarray:
        """The readout's scores [row, class]; for two classes, that of the second."""
        rows = self._rows(X)
        scores = self.model_.scores(rows, **self._where())
        return scores[:, 0] if scores.shape[1] == 1 else scores


class LoFiRegressor(RegressorMixin, _LoFi):
    """A Neural LoFi layer under a ridge readout, for one label or several.

    Its parameters and attributes are those of `LoFiClassifier`, without `readout`.
    """

    penalty: Any

    def __init__(
        self,
        rank: int | str | None = "auto",
        width: int | str | None = "auto",
        *,
        activation: str = "relu",
        bias: float = 0.5,
        layers: list[dict[str, Any]] | None = None,
        penalty: Any = "auto",
        standardize: bool = True,
        precision: str = "auto",
        random_state: Any = 0,
        client: Any = None,
        cluster: str | None = None,
        device: str = "auto",
        memory: str | int | None = None,
        scratch: str | None = None,
    ) -> None:
        self._remember(locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        source, _ = self._training_rows(X, y, multi_output=True, y_numeric=True)
        self._fit(source, "regression", _readout("ridge", self.penalty))
        return self

    def predict(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.model_.predict(rows, **self._where())


class LoFiTransformer(Transformer, _LoFi):
    """The features of a Neural LoFi layer, learned from the labels.

    With width=None they are the filtered ones: a supervised reduction of dimension.

    task: "classification" or "regression"; by default decided from y, as in a pipeline.

    Its other parameters and attributes are those of `LoFiClassifier`, without the readout's.
    """

    task: str

    def __init__(
        self,
        rank: int | str | None = "auto",
        width: int | str | None = "auto",
        *,
        activation: str = "relu",
        bias: float = 0.5,
        layers: list[dict[str, Any]] | None = None,
        task: str = "auto",
        standardize: bool = True,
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
        source, _ = self._training_rows(X, y, multi_output=True)
        self._fit(source, self.task, {"kind": "none"})
        maps = self.model_.maps_before(len(self.model_.layers))
        self._n_features_out = trace_maps(maps, source.fields)[0]["x"].width
        return self


def _readout(kind: str, penalty: Any) -> dict[str, Any]:
    if kind not in (kinds := ("logistic", "ridge")):
        raise InputError(f"There is no readout {kind!r}. {suggest(kind, kinds)}")
    penalty = np.asarray(penalty).tolist()  # a grid search hands over NumPy's numbers
    return {"kind": kind} if penalty == "auto" else {"kind": kind, "penalty": penalty}


def _refuse_fractions(classes: tuple[Any, ...]) -> None:
    """As scikit-learn does, for labels that were too large to show to it."""
    for value in classes:
        if isinstance(value, float) and not value.is_integer():
            raise InputError(f"y holds {value}, which is no class. Use LoFiRegressor for numbers.")
