"""What can be found from no overlap at all: the three subspaces, and the threshold α_c."""

import math
import warnings
from dataclasses import dataclass

import numpy as np

from lofistream.data.generators.link import Link, as_link
from lofistream.errors import LofiWarning
from lofistream.multiindex.theory.laws import SLICES, exact_rule, noiseless_slices, slices_of
from lofistream.multiindex.theory.slices import Slices

_GOOD_ERROR = 0.004
_POOR_ERROR = 0.01


@dataclass(frozen=True)
class Subspaces:
    """Orthonormal bases [rank, direction] that together span the hidden coordinates."""

    trivial: np.ndarray  # the range of K₁: found at any α > 0
    easy: np.ndarray  # what else G acts on
    hard: np.ndarray  # invisible until other directions are known
    first: np.ndarray  # K₁ = E[e eᵀ]
    second: np.ndarray  # K₂ = E[G²]


def subspaces(link: Link | str) -> Subspaces:
    """The trivial, easy and hard directions, from e = E[z | y] and G = E[zzᵀ | y] − I."""
    slices = slices_of(as_link(link))
    trivial, rest = slices.first_range()
    easy, hard = slices.second_range(within=rest)
    return Subspaces(trivial, easy, hard, slices.first(), slices.second())


def threshold(link: Link | str) -> float:
    """α_c, the ratio n/d above which AMP and the best spectral estimator beat chance.

    1/α_c is the top eigenvalue of E[G ⊗ G]. It is 0 if the link has a trivial direction, and
    infinite if all are hard.
    """
    link = as_link(link)
    found = subspaces(link)
    if found.trivial.size or not found.easy.size:
        return 0.0 if found.trivial.size else math.inf
    slices = SLICES * (8 if _missed(link, SLICES, 1) > _GOOD_ERROR else 1)
    effort = 4 if slices > SLICES or _gain_and_error(slices_of(link))[1] > _GOOD_ERROR else 1
    gain, error = _gain_and_error(slices_of(link, slices, effort))
    if (error := max(error, _missed(link, slices, effort))) > _POOR_ERROR:
        warnings.warn(
            f"The label of {link.name!r} says so little of z, or in such fine detail, that its "
            f"threshold may be off by {error:.0%} or more.",
            LofiWarning,
            stacklevel=2,
        )
    return 1 / gain


def _gain_and_error(slices: Slices) -> tuple[float, float]:
    """The top eigenvalue of E[G ⊗ G], and its relative standard error."""
    values, vectors = np.linalg.eigh(slices.feedback())
    mode = vectors[:, -1].reshape(slices.rank, slices.rank)
    terms = ((slices.excesses @ mode @ slices.excesses) * mode).sum(axis=(2, 3))
    error = math.sqrt(slices.alike * (slices.shares**2 @ (terms[0] - terms[1]) ** 2)) / 2
    return float(values[-1]), error / values[-1]


def _missed(link: Link, count: int, effort: int) -> float:
    """The share of the gain that slices twice as wide lose, and so about what these lose."""
    if exact_rule(link) or len((plain := noiseless_slices(link, count, effort)).shares) < count / 8:
        return 0.0
    coarse, fine = (_gain_and_error(s.blurred(link.noise))[0] for s in (plain.merged(2), plain))
    return 1 - coarse / fine
