"""scikit-learn estimators: a pipeline of one layer, or of your own, fitted to arrays."""

import copy
import os
import warnings
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
from array_api_compat import is_cupy_array, is_dask_array
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_random_state, column_or_1d
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from lofistream.data.source import Source
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import check_names, named_columns, open_data
from lofistream.engine.runner import Runner
from lofistream.errors import InputError, LofiWarning, suggest
from lofistream.features.base import trace_maps
from lofistream.lofi.settings import LayerSettings
from lofistream.pipeline import sizing
from lofistream.pipeline.fitting.unsaved import UNSTORED, fit_arrays
from lofistream.pipeline.job import Job, make_job
from lofistream.pipeline.settings import Pipeline

_WHERE = ("client", "cluster", "device", "memory", "scratch")


class _LoFi(BaseEstimator):
    """The parameters that all three share. docs/estimators.md explains each."""

    rank: int | str | None
    width: int | str | None
    activation: str
    bias: float
    layers: list[dict[str, Any]] | None
    standardize: bool
    precision: str
    random_state: Any
    client: Any

    def _remember(self, parameters: dict[str, Any]) -> None:
        for key in parameters.keys() - {"self"}:
            setattr(self, key, parameters[key])

    def __sklearn_clone__(self) -> Self:
        """A client is a connection, which clones share, and copies and pickles leave behind."""
        twin = BaseEstimator.__sklearn_clone__(copy.copy(self))
        twin.client = self.client
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "client": None}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.three_d_array = True
        return tags

    def _seed(self) -> int:
        seed = self.random_state
        return int(seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31))

    def _fit(self, source: Source, task: str, readout: dict[str, Any]) -> None:
        seed, name = self._seed(), type(self).__name__
        data = {"train": UNSTORED, "task": task, "standardize": self.standardize}
        common = {"seed": seed, "precision": self.precision, "data": data, "readout": readout}
        choices = self._choices(source)
        pipelines = [Pipeline.parse({**common, "layers": layers}, name) for layers in choices]
        execution = Execution(**self._where())
        with execution.runner(source.device) as runner:
            runner.resources = sizing.suited_resources(source, runner.resources)
            job = make_job(pipelines[-1], Path(), {"train": source}, runner)
            if task == "classification":
                _refuse_fractions(job.labels.classes)
            job = job.with_settings(pipelines[self._best(job, pipelines, runner)])
            self.model_ = fit_arrays(job, execution, runner)
        self.layers_ = [layer.model_dump(exclude_defaults=True) for layer in job.pipeline.layers]
        for text in self.model_.result["warnings"]:
            warnings.warn(text, LofiWarning, stacklevel=3)

    def _choices(self, source: Source) -> list[list[dict[str, Any]]]:
        """The networks that the parameters leave open, the simplest first."""
        rank, width, rows, features = self.rank, self.width, source.rows, source.fields["x"].width
        if self.layers is not None:
            if (rank, width) != ("auto", "auto"):
                raise InputError("Give either layers, or rank and width, but not both.")
            return [self.layers]
        lift = {"activation": self.activation, "bias": self.bias}
        lift["width"] = sizing.suited_width(rows) if width == "auto" else width
        if rank != "auto":
            return [[{"rank": rank, **lift}] if (rank, width) != (None, None) else []]
        ranks: list[int | None] = [*sizing.suited_ranks(rows, features)]
        ranks.append(None if width else min(features, rows))
        if rows < sizing.LEAST_ROWS:
            return [[{"rank": ranks[-1], **lift}]]
        linear = width == "auto" and not isinstance(self, TransformerMixin)
        return [[]] * linear + [[{"rank": each, **lift}] for each in ranks]

    def _best(self, job: Job, pipelines: list[Pipeline], runner: Runner) -> int:
        if len(pipelines) == 1:
            return 0
        width = sizing.trial_width(job.sources["train"].rows)

        def trial(layer: LayerSettings) -> LayerSettings:
            # A transformer's filtered features are judged by what a lift can make of them.
            lifts = layer.width or isinstance(self, TransformerMixin)
            return layer.model_copy(update={"width": lifts and min(layer.width or width, width)})

        layers = [trial(each.layers[0]) if each.layers else None for each in pipelines]
        return sizing.best_candidate(job, layers, runner)

    def _where(self) -> dict[str, Any]:
        given = {key: getattr(self, key) for key in _WHERE}
        return {key: value for key, value in given.items() if value not in (None, "auto")}

    def _training_rows(self, X: Any, y: Any, **checks: Any) -> tuple[Source, Any]:
        """Checked as scikit-learn does, unless that would read them all into memory. Also y."""
        if _holds_labels(X):
            if y is not None:
                raise InputError("A store or a Dataset holds its own labels, as y. Give no other.")
            source = open_data(X)
            self.__dict__.pop("feature_names_in_", None)
        else:
            X, y = _as_array(X), _as_array(y)
            schema = named_columns(X)
            if _stays_put(X) or _stays_put(y):
                validate_data(self, _named(X), y, skip_check_array=True)
                y = y if _stays_put(y) or checks.get("multi_output") else column_or_1d(y, warn=True)
            else:
                X, y = validate_data(self, X, y, allow_nd=True, ensure_min_samples=2, **checks)
            source = open_data((_unframed(X), _unframed(y)))
            source.schema = schema
        self.n_features_in_ = (source.fields["x"].shape or (1,))[0]
        return source, y

    def _rows(self, X: Any) -> Any:
        check_is_fitted(self)
        if _holds_labels(X):
            return X
        schema, X = self.model_.intake.schema, _as_array(X)
        # scikit-learn has seen no names in a file or an xarray; the model matches those itself.
        unseen = schema.columns and not hasattr(self, "feature_names_in_")
        if unseen and _library(X) == "pandas" and X.ndim == 2:
            return X
        if _stays_put(X):
            validate_data(self, _named(X), reset=False, skip_check_array=True)
            rows = _unframed(X)
        else:
            rows = validate_data(self, X, reset=False, allow_nd=True)
        check_names(named_columns(X), schema, "X")
        return rows


class LoFiClassifier(ClassifierMixin, _LoFi):
    """A Neural LoFi layer under a logistic readout, for any number of classes.

    rank, width: of the filter and the lift; None leaves that step out. With "auto", the width
        grows as √n, and held-out training rows choose among ranks, no filter, and no layer.
    activation, bias: of the lift.
    layers: in place of those four, a list of tables as in a pipeline file.
    readout, penalty: "logistic", or "ridge", which is faster but gives no probabilities; its α.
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


class _Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _LoFi):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def transform(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.model_.transform(rows, **self._where())


class LoFiTransformer(_Transformer):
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


def _library(data: Any) -> str:
    return type(data).__module__.partition(".")[0]


def _holds_labels(data: Any) -> bool:
    dataset = _library(data) == "xarray" and hasattr(data, "data_vars")
    return dataset or isinstance(data, str | os.PathLike)


def _as_array(data: Any) -> Any:
    """An xarray's rows are along its dimension `sample`, if it has one."""
    if _library(data) == "xarray":
        return data.transpose("sample", ..., missing_dims="ignore")
    return data


def _stays_put(data: Any) -> bool:
    """Whether it may be larger than memory, or is on a GPU."""
    if _library(data) == "xarray":
        return not (data.variable._in_memory and isinstance(data.data, np.ndarray))
    lazy = is_dask_array(data) or _library(data) in ("dask", "zarr")
    return lazy or is_cupy_array(data) or isinstance(data, np.memmap)


def _named(data: Any) -> Any:
    """scikit-learn does not see a Dask DataFrame's column names, but does those of its template."""
    return data._meta if hasattr(data, "to_dask_array") else data


def _unframed(data: Any) -> Any:
    return data.to_dask_array(lengths=True) if hasattr(data, "to_dask_array") else data
