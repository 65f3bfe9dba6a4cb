"""Counter-based random numbers: pure functions of a seed and an index, on either device."""

import math

import numpy as np

from lofistream.arrays.device import Array, namespace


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
    xp = namespace(rows)
    pairs = (width + 1) // 2
    index = rows.astype(np.uint64)[:, None] * np.uint64(pairs) + xp.arange(pairs, dtype=np.uint64)
    halves = random_bits(seed, index).view(np.uint32).astype(np.float32)
    radius = xp.sqrt(-2 * xp.log((halves[:, :pairs] + 0.5) * 2.0**-32))
    angle = halves[:, pairs:] * (2 * math.pi * 2.0**-32)
    return xp.concatenate([radius * xp.cos(angle), radius * xp.sin(angle)], axis=1)[:, :width]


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
