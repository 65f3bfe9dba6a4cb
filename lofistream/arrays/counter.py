"""Counter-based random numbers: pure functions of a seed and an index, on either device."""

import math

import numpy as np

from lofistream.arrays.cuda.fused import fused
from lofistream.arrays.device import Array, namespace, on_gpu
from lofistream.arrays.tile import even_ranges

# `random_bits` and `normal_rows` again, for one value. The tests hold the two forms equal.
_NORMAL = """
typedef unsigned long long Bits;
__device__ float half_word(Bits seed, Bits first, Index half) {
    Bits bits = (first + half / 2) * 0x9E3779B97F4A7C15ull + seed;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
    return (unsigned)((bits ^ bits >> 31) >> 32 * (half & 1));
}
__device__ float normal(Bits seed, Bits row, Index pairs, Index column) {
    const Index pair = column < pairs ? column : column - pairs;
    const float share = (half_word(seed, row * pairs, pair) + 0.5f) / 4294967296.0f;
    const float turns = half_word(seed, row * pairs, pairs + pair) / 2147483648.0f;
    return sqrtf(-2 * logf(share)) * (column < pairs ? cospif(turns) : sinpif(turns));
}"""
_CACHED_VALUES = 2**16


def random_bits(seed: int, index: Array) -> Array:
    """Output `index` (uint64) of the SplitMix64 sequence. Distinct indexes never collide."""
    bits = index * np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def normal_rows(seed: int, rows: Array, width: int) -> Array:
    """Standard normal float32 values [row, width] for the row numbers `rows`, by Box–Muller."""
    pairs, out = (width + 1) // 2, namespace(rows).empty((len(rows), width), np.float32)
    if on_gpu(rows):
        sizes = {"seed": np.uint64(seed), "pairs": np.int64(pairs)}
        return fused(
            "normal(seed, row, pairs, b)", out, helpers=_NORMAL, row=rows[:, None], **sizes
        )
    for start, stop in even_ranges(len(rows), max(1, _CACHED_VALUES // width)):
        firsts = rows[start:stop, None].astype(np.uint64) * np.uint64(pairs)
        bits = random_bits(seed, firsts + np.arange(pairs, dtype=np.uint64))
        halves = bits.view(np.uint32).astype(np.float32)
        radius = np.sqrt(-2 * np.log((halves[:, :pairs] + 0.5) * 2.0**-32))
        angle = halves[:, pairs:] * (2 * math.pi * 2.0**-32)
        np.multiply(radius, np.cos(angle), out=out[start:stop, :pairs])
        sines = np.sin(angle)[:, : width - pairs]
        np.multiply(radius[:, : width - pairs], sines, out=out[start:stop, pairs:])
    return out


def random_choices(seed: int, rows: Array, width: int, count: int) -> Array:
    """Uniform integers [row, width] below `count`, at most 2³², for the row numbers `rows`."""
    index = rows.astype(np.uint64)[:, None] * np.uint64(width)
    bits = random_bits(seed, index + namespace(rows).arange(width, dtype=np.uint64))
    return ((bits >> np.uint64(32)) * np.uint64(count) >> np.uint64(32)).astype(np.int64)


def permuted(seed: int, index: Array, count: int) -> Array:
    """Where a random permutation of range(count), for a count up to 2⁶², sends each `index`."""
    half = np.uint64(max((count - 1).bit_length() + 1, 8) // 2)
    mask = np.uint64(2 ** int(half) - 1)
    values = index.astype(np.uint64)
    outside = namespace(index).ones(len(index), bool)
    # A Feistel network permutes a power of two; repeating it until it lands inside keeps it exact.
    while outside.any():
        left, right = values[outside] >> half, values[outside] & mask
        for step in range(6):
            left, right = right, left ^ random_bits(seed, right + np.uint64(step << 32)) & mask
        values[outside] = left << half | right
        outside = values >= count
    return values
