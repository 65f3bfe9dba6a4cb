"""Arrow's columns as cells, by the few ways that do not make Arrow import pandas."""

from collections.abc import Sequence

import numpy as np
import pyarrow

from lofistream.data.tables.table import Text


def as_numbers(columns: Sequence[pyarrow.Array], rows: int) -> np.ndarray:
    """float64 [column, row], with NaN for nulls. In memory it lies row by row, as x will."""
    if not (columns and rows):
        return np.empty((len(columns), rows))
    double = pyarrow.float64()
    doubles = [c if c.type == double else c.cast(double, safe=False) for c in columns]
    batch = pyarrow.RecordBatch.from_arrays(doubles, [""] * len(doubles))
    return batch.to_tensor(null_to_nan=True).to_numpy().T


def as_text(column: pyarrow.Array, missing: frozenset[str]) -> Text:
    coded = column if pyarrow.types.is_dictionary(column.type) else column.dictionary_encode()
    codes = np.nan_to_num(as_numbers([coded.indices], len(coded))[0], nan=-1).astype(np.intp)
    values = [v.decode() if isinstance(v, bytes) else v for v in coded.dictionary.to_pylist()]
    return Text.of(codes, ["" if v is None or v != v else v for v in values], missing)
