"""Finding x, y and the sample axis among named arrays, whatever format holds them."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lofistream.arrays.tile import Field
from lofistream.data.reading import LABEL_NAMES, Request, option
from lofistream.data.schema import Column, Schema, name_key
from lofistream.data.source import LIBRARY_BYTES, ReadCost, Source, Zip
from lofistream.data.wrappers import Converted
from lofistream.errors import InputError, suggest

ARRAY_OPTIONS = ("sample_axis", "labels")
PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
_PART = re.compile(r"train|test|val(id(ation)?)?(?![a-z])")
_TEXT = np.dtypes.StringDType()


@dataclass(frozen=True)
class Stored:
    """An array as its file describes it."""

    where: str
    shape: tuple[int, ...]
    rows_along: Callable[[str, int], Source]  # our name for it, and its sample axis
    dimensions: tuple[str | None, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def source(self, name: str, axis: int = 0) -> Source:
        if not self.shape:
            raise InputError(f"{self.where} is a single value, but needs one entry for each row.")
        source = self.rows_along(name, axis)
        packing = {key: self.attributes[key] for key in PACKING if key in self.attributes}
        kind = source.fields[name].dtype.kind
        if kind == "f" and np.isnan(packing.get("_FillValue", 0)).all():
            del packing["_FillValue"]
        if kind == "S":
            return Decoded(source, name, Field(source.fields[name].shape, _TEXT), "text")
        return Unpacked(source, name, packing) if packing and kind in "iuf" else source


@dataclass(frozen=True)
class Container:
    where: str
    names: Callable[[], list[str]]
    get: Callable[[str], Stored | None]
    schema: Schema = field(default_factory=Schema)

    @classmethod
    def of(cls, where: str, arrays: Mapping[str, Stored]) -> "Container":
        return cls(where, lambda: sorted(arrays), arrays.get)

    def need(self, stored: str, key: str) -> Stored:
        if array := self.get(stored):
            return array
        hint = suggest(stored, held) if (held := self.names()) else "It holds no arrays."
        raise InputError(f"{self.where} has no array {stored!r}; see {option(key)}. {hint}")


class Unpacked(Converted):
    """Scaled, offset and with NaN for fill values, by the CF conventions as xarray applies them."""

    def __init__(self, base: Source, name: str, packing: dict[str, Any]) -> None:
        self._packing, stored = packing, base.fields[name]
        dtype = self.convert(np.zeros(1, stored.dtype)).dtype
        super().__init__(base, name, Field(stored.shape, dtype), repr(sorted(packing.items())))
        self.whole_labels = name == "y" and dtype.kind == "f" and is_whole(stored.dtype, packing)

    def read_cost(self, rows: int) -> ReadCost:
        cost = super().read_cost(rows)
        return replace(cost, memory=cost.memory + LIBRARY_BYTES)

    def convert(self, rows: np.ndarray) -> np.ndarray:
        import xarray

        packed = xarray.Dataset({"values": ("value", rows.ravel(), copy.copy(self._packing))})
        return xarray.decode_cf(packed)["values"].to_numpy().reshape(rows.shape)


def is_whole(stored: Any, packing: Mapping[str, Any]) -> bool:
    return np.dtype(stored).kind in "iu" and not {"scale_factor", "add_offset"} & packing.keys()


class Decoded(Converted):
    def convert(self, rows: np.ndarray) -> np.ndarray:
        return np.strings.decode(rows, errors="backslashreplace").astype(_TEXT)


def open_named(container: Container, request: Request, labels: Source | None = None) -> Source:
    """`labels` are from another file."""
    files, notes = request.files, []
    whole, container = container, _without_grid(container)
    x_name = files.x if files.x != "x" else _usual(container, ("x",), request, matrix=True)
    x = container.need(x_name, "x")
    if request.part not in x_name.lower():
        request.refuse_parts()
    y_name = "y" if labels else _label_name(container, request, x_name)
    # Labels that are not asked for may still tell which axis the rows are on.
    y = None if labels or y_name == x_name else container.get(y_name)
    if not (labels or y) and request.labelled is not False:
        if set(container.names()) - {x_name, *x.dimensions}:
            y = container.need(y_name, "y")
        elif request.labelled or files.label_names:
            raise InputError(
                f"{container.where} holds no labels. Name their file with {option('labels')}."
            )
    axis = _sample_axis(x, y, labels.rows if labels else None, request)
    dimension = x.dimensions[axis] if x.dimensions else None
    sources = [x.source("x", axis), *([labels] if labels else [])]
    if y and request.labelled is not False:
        sources.append(y.source("y", _label_axis(y, dimension, x.shape[axis])))
        if (x_name, y_name) != (files.x, files.y) and y_name != "y":
            notes.append(f"Took {x_name!r} as the rows and {y_name!r} as the labels.")
    if axis:
        notes.append(f"Took axis {dimension or axis} of {x.where} as the one that counts rows.")
    opened = Zip(*sources)
    schema = container.schema if x_name == "x" else Schema()
    names = _feature_names(whole, x, axis) or schema.features
    if len(names) != opened.fields["x"].width:  # a subset of our store keeps its attributes
        names = []
    if names != schema.features:
        schema = replace(schema, columns=tuple(map(Column, names)), imputes=False)
    if labels:
        schema = replace(schema, labels=labels.schema.labels, text_label=labels.schema.text_label)
    opened.schema = replace(schema, dimension=dimension if axis else None)
    opened.notes, opened.whole_labels = tuple(notes), sources[-1].whole_labels
    return opened


def _without_grid(container: Container) -> Container:
    """Images and maps have coordinates called x and y, which are neither rows nor labels."""

    def get(name: str) -> Stored | None:
        array = container.get(name)
        return None if name in ("x", "y") and array and array.dimensions == (name,) else array

    def names() -> list[str]:
        return [name for name in container.names() if name not in ("x", "y") or get(name)]

    return replace(container, get=get, names=names)


def _label_name(container: Container, request: Request, x_name: str) -> str:
    given = request.files.label_names
    # Our store calls its labels y, whatever columns they came from.
    if given and list(map(name_key, given)) == list(map(name_key, container.schema.labels)):
        return "y"
    if len(given) > 1:
        raise InputError(f"{container.where} has arrays, not columns. Name one with {option('y')}.")
    if given:
        return given[0]
    return _usual(container, LABEL_NAMES, request, matrix=False, taken=x_name)


def _usual(
    container: Container, names: tuple[str, ...], request: Request, *, matrix: bool, taken: str = ""
) -> str:
    """The array with one of the usual names, or else the only one that could be meant. Labels are
    of the same part as the rows that were `taken`."""
    named_part = _PART.search(taken.lower())
    first, part = names[0], named_part[0] if named_part else request.part
    beside = named_part or (matrix and part != "train")  # as x_test lies beside x
    spellings = [f"{first}_{part}", f"{first.upper()}_{part}", f"{part}_{first}"] if beside else []
    if usual := next(filter(container.get, [*spellings, first]), None):
        return usual
    held = [name for name in container.names() if name != taken]
    keys = {key for name in names for key in (name, name + part, part + name)}
    found = [name for name in held if name_key(name.replace("/", "")) in keys]
    if not found:
        arrays = {name: array for name in held if (array := container.get(name))}
        found = [
            name
            for name, array in arrays.items()
            if array.shape and (len(array.shape) > 1) == matrix and name not in array.dimensions
        ]
        # Any lone vector could be an index or a weight, unless NumPy gave it its name.
        found = found if matrix else [name for name in found if name.startswith("arr_")]
        found = [name for name in found if name not in (*LABEL_NAMES, *request.files.label_names)]
    return found[0] if len(found) == 1 else names[0]


def _sample_axis(x: Stored, y: Stored | None, rows: int | None, request: Request) -> int:
    if (given := request.files.sample_axis) is not None:
        if given in x.dimensions:
            return x.dimensions.index(given)
        if str(given) in map(str, range(-len(x.shape), len(x.shape))):
            return int(given) % len(x.shape)
        axes = suggest(given, [*filter(None, x.dimensions), *range(len(x.shape))])
        raise InputError(f"{x.where} has no axis {given!r}; see {option('sample_axis')}. {axes}")
    remembered = request.like.dimension if request.like else None
    for name in (remembered, "sample", *(y.dimensions if y else ())):
        if name and name in x.dimensions:
            return x.dimensions.index(name)
    rows = max(y.shape, default=None) if y else rows
    if rows is not None and x.shape.count(rows) == 1 and not (y and x.shape[0] in y.shape):
        return x.shape.index(rows)
    return 0


def _label_axis(y: Stored, dimension: str | None, rows: int) -> int:
    if dimension and dimension in y.dimensions:
        return y.dimensions.index(dimension)
    return y.shape.index(rows) if rows in y.shape else 0


def _feature_names(container: Container, x: Stored, axis: int) -> list[str]:
    """From a coordinate of text along the other axis of a matrix."""
    other = x.dimensions[1 - axis] if len(x.dimensions) == 2 else None
    if not (other and (coordinate := container.get(other)) and len(coordinate.shape) == 1):
        return []
    source = coordinate.source("names")
    if source.fields["names"].dtype.kind not in "UT" or not source.rows:
        return []
    return source.reader()(0, source.rows)["names"].tolist()
