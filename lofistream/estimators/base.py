"""What every estimator shares: where it runs, its seed, and how it takes its rows."""

import copy
import os
from numbers import Integral
from typing import Any, Self

import numpy as np
from array_api_compat import is_cupy_array, is_dask_array
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from lofistream.data.source import Source
from lofistream.engine.inputs import check_names, is_frame, named_columns, needs_encoding, open_data
from lofistream.errors import InputError

_WHERE = ("client", "cluster", "device", "memory", "scratch")


class Estimator(BaseEstimator):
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

    def _where(self) -> dict[str, Any]:
        given = {key: getattr(self, key) for key in _WHERE}
        return {key: value for key, value in given.items() if value not in (None, "auto")}

    def _training_rows(self, X: Any, y: Any, **checks: Any) -> tuple[Source, Any]:
        """Checked as scikit-learn does, unless that would read them all into memory. Also y."""
        y = y if _stays_put(y) else readable_labels(y)
        if _holds_labels(X):
            if y is not None:
                raise InputError("A store or a Dataset holds its own labels, as y. Give no other.")
            source = open_data(X)
            self.__dict__.pop("feature_names_in_", None)
        elif needs_encoding(X):  # the model keeps the columns' names and values, and matches them
            y = validate_data(self, y=y, **checks)
            source = open_data((X, y))
            validate_data(self, X, y, skip_check_array=True)  # only notes the columns
            return source, y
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
        unnamed = schema.columns and not hasattr(self, "feature_names_in_")
        if is_frame(X) and (unnamed or any(column.values for column in schema.columns)):
            return X
        if _stays_put(X):
            validate_data(self, _named(X), reset=False, skip_check_array=True)
            rows = _unframed(X)
        else:
            rows = validate_data(self, X, reset=False, allow_nd=True)
        check_names(named_columns(X), schema, "X")
        return rows


class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def transform(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.model_.transform(rows, **self._where())


def readable_labels(y: Any) -> Any:
    """scikit-learn cannot read NumPy's text of variable length, which is what stores hold."""
    text = isinstance(getattr(y, "dtype", None), np.dtypes.StringDType)
    return np.asarray(y).astype(object) if text else y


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
