"""Elementwise steps and short sums as one kernel each, written as C++ expressions.

Operands are named by keyword. Arrays of up to three axes [a, i, b] broadcast, and may have any
strides. In the expression, T is the type of the output and of Python numbers, and b is the index
along the last axis, which should be the contiguous one. `helpers` may define functions for it.
"""

import math
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from lofistream.arrays.device import Array

_THREADS = 256
_BATCH = 8  # loads that a thread has in flight, which is what fills the memory bus
_C_TYPES = {
    "b1": "bool",
    "f4": "float",
    "f8": "double",
    **{
        f"{kind}{size}": f"{sign} {name}"
        for kind, sign in (("i", "signed"), ("u", "unsigned"))
        for size, name in ((1, "char"), (2, "short"), (4, "int"), (8, "long long"))
    },
}
_SOURCE = """
typedef long long Index;
typedef {type} T;
{helpers}
extern "C" __global__ void fused(Index outer, Index middle, Index inner, Index slabs, {operands}) {{
    const Index thread = (Index)blockIdx.x * blockDim.x + threadIdx.x;
    const Index b = thread % inner, slab = thread / inner % slabs, a = thread / inner / slabs;
    if (a >= outer) return;
    auto value = [&](Index i) -> T {{ {loads} return {expression}; }};
    auto place = [&](Index i) -> T& {{ return out_[a * out_a + i * out_i + b * out_b]; }};
    {body}
}}
"""
# All loads come before the first store, since the output may be an operand.
_STORE = f"""T values[{_BATCH}];
    #pragma unroll
    for (int k = 0; k < {_BATCH}; k++) {{
        const Index i = slab + k * slabs;
        values[k] = value(i < middle ? i : slab);
    }}
    #pragma unroll
    for (int k = 0; k < {_BATCH}; k++)
        if (slab + k * slabs < middle) place(slab + k * slabs) = values[k];"""
_ADD = f"""T total = 0;
    #pragma unroll {_BATCH}
    for (Index i = slab; i < middle; i += slabs) total += value(i);
    place(slab) += total;"""


def fused(expression: str, out: Array, *, helpers: str = "", **operands: Any) -> Array:
    """out[...] = expression."""
    shape = _three_axes(out.shape, 1)
    _launch(_STORE, expression, helpers, shape, math.ceil(shape[1] / _BATCH), out, operands)
    return out


def fused_sums(expression: str, out: Array, terms: int, **operands: Any) -> Array:
    """out[a, slab, b] += the expression's sum over every i < `terms` with i % slabs = slab."""
    outer, slabs, inner = _three_axes(out.shape, 1)
    _launch(_ADD, expression, "", (outer, terms, inner), slabs, out, operands)
    return out


def row_sums(expression: str, x: Array, dtype: np.dtype | type) -> Array:
    """For each row of x [row, column], the sum of an expression in x."""
    cupy, (rows, width) = import_module("cupy"), x.shape
    shares = cupy.zeros((rows, min(32, math.ceil(width / _BATCH)), 1), dtype)
    fused_sums(expression, shares, width, x=x[:, :, None])
    return fused_sums("x", cupy.zeros((rows, 1, 1), dtype), shares.shape[1], x=shares).ravel()


def column_sums(expression: str, x: Array, **operands: Any) -> Array:
    """For each column of x [row, column], the float64 sum of an expression in x."""
    cupy, (rows, width) = import_module("cupy"), x.shape
    shares = cupy.zeros((min(math.ceil(2**18 / width), math.isqrt(16 * rows)), width))
    fused_sums(expression, shares, rows, x=x, **operands)
    return fused_sums("x", cupy.zeros(width), len(shares), x=shares)


def _launch(
    body: str,
    expression: str,
    helpers: str,
    shape: tuple[int, ...],
    slabs: int,
    out: Array,
    operands: dict[str, Any],
) -> None:
    arguments: list[Any] = [*map(np.int64, (*shape, slabs))]
    signature = []
    for name, value in {"out": out, **operands}.items():
        if not isinstance(value, np.generic) and isinstance(value, int | float):
            value = out.dtype.type(value)
        if value.dtype == np.float16:  # its header is not part of the runtime compiler
            value = value.astype(np.float32)
        arguments.append(value)
        if is_array := not isinstance(value, np.generic):
            sizes = _three_axes(value.shape, 1)
            if name != "out" and any(n not in (1, m) for n, m in zip(sizes, shape, strict=True)):
                raise ValueError(f"{name} of shape {value.shape} does not broadcast to {shape}")
            steps = zip(sizes, _three_axes(value.strides, 0), strict=True)
            arguments += [np.int64(step // value.itemsize * (size > 1)) for size, step in steps]
        signature.append((name, _C_TYPES[value.dtype.str[1:]], is_array))
    if blocks := math.ceil(shape[0] * slabs * shape[2] / _THREADS):
        kernel = _kernel(body, expression, helpers, tuple(signature))
        kernel((blocks,), (_THREADS,), tuple(arguments))


@cache
def _kernel(
    body: str, expression: str, helpers: str, signature: tuple[tuple[str, str, bool], ...]
) -> Any:
    operands = (
        f"{kind}* {n}_, Index {n}_a, Index {n}_i, Index {n}_b" if is_array else f"{kind} {n}"
        for n, kind, is_array in signature
    )
    loads = (
        f"const {kind} {n} = {n}_[a * {n}_a + i * {n}_i + b * {n}_b];"
        for n, kind, is_array in signature[1:]
        if is_array
    )
    source = _SOURCE.format(
        type=signature[0][1],
        helpers=helpers,
        operands=", ".join(operands),
        loads=" ".join(loads),
        expression=expression,
        body=body,
    )
    return import_module("cupy").RawKernel(source, "fused")


def _three_axes(values: tuple[int, ...], fill: int) -> tuple[int, ...]:
    return (fill,) * (3 - len(values)) + values
