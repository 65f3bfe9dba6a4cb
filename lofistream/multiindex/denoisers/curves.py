"""Any link of rank 1. It is cut into smooth monotone pieces, and each piece is inverted."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from lofistream.arrays.device import Array, Device, beside, device_of, namespace, to_device
from lofistream.data.generators.link import Link
from lofistream.errors import InputError
from lofistream.multiindex.denoisers.posterior import (
    Posterior,
    Split,
    interval,
    log_normal,
    only_where,
    point,
    union,
)
from lofistream.multiindex.denoisers.rules import REACH, legendre, window

MOST_PIECES = 512
_STEP = 2.0**-13
_SPAN = 12.0  # of z, for the user's links and for the sine; polynomials are followed further
_WIDE_SPAN = 40.0


@dataclass(frozen=True)
class Piece:
    """A table of the link, in order of its values."""

    values: Array
    z: Array
    steepest: float

    def between(self, y: Array, spread: Array) -> tuple[Array, Array]:
        """The z at which the link is within `spread` of y, as an interval that may be empty."""
        xp = namespace(y)
        a, b = (xp.interp(end, self.values, self.z) for end in (y - spread, y + spread))
        return xp.minimum(a, b), xp.maximum(a, b)


def rounding(y: Array) -> Array:
    """How far a noiseless label may be from the link's value, having been stored as float32."""
    return 2e-7 * abs(y) + 1e-10


def curve(link: Link, y: Array, omega: Array, covariance: np.ndarray, count: int) -> Posterior:
    cut = pieces(link, device_of(y))
    spread, variance = rounding(y), float(covariance[0, 0])
    if link.noise:
        return _noisy(link, cut, y, omega, covariance, count)
    whole = union(_preimage(piece, y, spread, omega, variance) for piece in cut)
    return whole if link.levels else whole.times(-namespace(y).log(2 * spread))


def mirrored(root: Array, omega: Array, variance: float) -> Posterior:
    """z = ±root."""
    return union(point(side * root - omega[0], variance) for side in (-1, 1))


@lru_cache(maxsize=8)
def pieces(link: Link, device: Device = "cpu") -> tuple[Piece, ...]:
    wide = link.catalogued and link.name.startswith(("hermite", "phase", "abs", "norm"))
    last = round(math.asinh((_WIDE_SPAN if wide else _SPAN) / 4) * 4 / _STEP)
    z = 4 * np.sinh((np.arange(-last, last) + 0.5) * _STEP / 4)
    values = link(z[:, None]).copy()
    rises, dust = np.diff(values), 1e-13 * np.maximum(abs(values[1:]), abs(values[:-1]))
    moving = np.flatnonzero(abs(rises) > dust)
    turns = moving[1:][np.diff(np.sign(rises[moving])) != 0]
    bends = np.pad(abs(np.diff(rises)), 1)
    usual = np.maximum(np.roll(bends, 2), np.roll(bends, -2)) + 1e3 * np.pad(dust, (0, 1)) + 1e-14
    cuts = np.unique([0, *turns, *np.flatnonzero(bends > 20 * usual), len(z) - 1])
    if len(cuts) > MOST_PIECES:
        raise InputError(
            f"The link {link.name!r} turns or jumps more than {MOST_PIECES} times for "
            f"|z| < {_SPAN:g}. If it draws random numbers, give them as `noise` or a `sampler`."
        )
    # A true extreme lies between the nodes, and its labels must not fall off the table.
    turns = turns[(turns > 1) & (turns < len(rises) - 1)]
    beyond = np.minimum(abs(rises[turns - 2]), abs(rises[turns + 1]))
    values[turns] -= np.sign(rises[turns]) * beyond
    # With noise the tables only place windows, and short ones are searched much faster.
    tables, stride = [], int(np.clip(math.sqrt(link.noise) / (30 * _STEP), 1, 64))
    for low, high in pairwise(cuts):
        order = slice(None, None, 1 if values[high] >= values[low] else -1)
        rising = np.maximum.accumulate(values[low : high + 1][order])
        places = z[low : high + 1][order]
        steepest = float(abs(np.diff(rising) / np.diff(places)).max())
        kept = np.append(np.arange(0, high - low, stride), high - low)
        tables.append(Piece(rising[kept], places[kept], steepest))
    return to_device(tuple(tables), device)


def _preimage(piece: Piece, y: Array, spread: Array, omega: Array, variance: float) -> Posterior:
    """Thanks to the rounding, a root, an extreme and a flat stretch are all just intervals."""
    xp = namespace(y)

    def solve(rows: Array) -> Posterior:
        low, high = piece.between(y[rows], spread[rows])
        widths, centres = high - low, omega[0, rows]
        whole = point((low + high) / 2 - centres, variance).times(xp.log(widths))
        if len(wide := xp.flatnonzero(widths > 1e-4 * math.sqrt(variance))):
            whole.put(wide, interval((low - centres)[wide], (high - centres)[wide], variance))
        return whole

    reached = (y + spread > piece.values[0]) & (y - spread < piece.values[-1])
    return only_where(reached, omega, solve)


def _noisy(
    link: Link, cut: tuple[Piece, ...], y: Array, omega: Array, covariance: np.ndarray, count: int
) -> Posterior:
    xp, split, centres = namespace(y), Split(covariance, 0), omega[0]
    rule = beside(y, legendre(count))

    def misfit(z: Array) -> Array:
        return (z - centres) ** 2 / split.variance + ((y - link(z[:, None])) / link.noise) ** 2

    # No z matters if the prior alone, or the noise alone, finds it much worse than the best guess.
    best = misfit(centres)
    for piece in cut:
        best = xp.minimum(best, misfit(xp.interp(y, piece.values, piece.z)))
    reach = xp.sqrt(best + REACH**2)
    half = reach * math.sqrt(split.variance)

    def part(piece: Piece) -> Posterior:
        low, high = piece.between(y, reach * link.noise)
        low, high = xp.maximum(low, centres - half), xp.minimum(high, centres + half)

        def solve(rows: Array) -> Posterior:
            z, factors = window(rule, low[rows], high[rows])
            misses = y[rows, None] - link(z.reshape(-1, 1)).reshape(z.shape)
            factors += log_normal(misses, link.noise**2)
            return split.join(z - centres[rows, None], factors, rule.probes, None, (False, False))

        return only_where(high > low, omega, solve)

    return union(map(part, cut))
