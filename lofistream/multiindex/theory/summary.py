"""All that the theory says of one link, as numbers and as text."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lofistream.data.generators.link import Link, as_link
from lofistream.display import Display
from lofistream.multiindex.theory.evolution import bayes_error, state_evolution
from lofistream.multiindex.theory.hermite import Exponents, exponents
from lofistream.multiindex.theory.nodes import check_alpha
from lofistream.multiindex.theory.random_features import plateau_errors
from lofistream.multiindex.theory.recovery import Subspaces, subspaces, threshold
from lofistream.multiindex.theory.spectrum import spectral_limit
from lofistream.multiindex.theory.staircase import Step, grand_staircase

_KINDS = ("trivial", "easy", "hard")


@dataclass(frozen=True)
class Limits:
    """As d → ∞ with n = α·d."""

    alpha: float
    amp_overlap: float  # from a random start
    amp_error: float  # its mean squared test error
    converged: bool
    spectral_overlap: float


@dataclass(frozen=True)
class Summary:
    link: Link
    threshold: float
    subspaces: Subspaces
    exponents: Exponents
    staircase: tuple[Step, ...]
    polynomial_errors: np.ndarray  # of the best polynomial of each degree from 0
    limits: tuple[Limits, ...]

    def as_json(self) -> dict[str, Any]:
        """Directions are rows. JSON has no infinity, so such a threshold is null."""
        return {
            "link": self.link.name,
            "rank": self.link.rank,
            "noise": self.link.noise,
            "threshold": self.threshold if self.threshold < math.inf else None,
            "subspaces": {kind: getattr(self.subspaces, kind).T.tolist() for kind in _KINDS},
            "exponents": asdict(self.exponents),
            "staircase": [
                {"alpha": step.alpha, "directions": step.directions.T.tolist()}
                for step in self.staircase
            ],
            "polynomial_errors": self.polynomial_errors.tolist(),
            "limits": [asdict(limits) for limits in self.limits],
        }

    def __str__(self) -> str:
        link, found = self.link, asdict(self.exponents)
        beyond = f"above {found.pop('searched')}"
        facts = [("Threshold", _threshold_text(self.threshold))]
        facts += [(k.title(), _span(getattr(self.subspaces, k))) for k in _KINDS]
        facts += [("Exponents", ", ".join(f"{name} {k or beyond}" for name, k in found.items()))]
        for number, step in enumerate(self.staircase, 1):
            when = f"from α = {step.alpha:.3g}" if step.alpha else "at any α"
            facts += [(f"Step {number}", f"{_span(step.directions)}, {when}")]
        errors = ", ".join(f"{error:.3f}" for error in self.polynomial_errors)
        facts += [("Polynomials", f"errors {errors} at degrees 0 to 3, as for random features")]
        noise = f"noise {link.noise:g}" if link.noise else "no added noise"
        title = f"{link.name}, of rank {link.rank}, with {noise}"
        rows = [
            (
                f"{at.alpha:.3g}",
                _overlap_text(at.amp_overlap) + " (still moving)" * (not at.converged),
                f"{at.amp_error:.3f}",
                _overlap_text(at.spectral_overlap),
            )
            for at in self.limits
        ]
        head = ("α = n/d", "AMP overlap", "AMP test error", "spectral overlap")
        tables = [Display(title, facts, left=2), Display("", [head, *rows], left=0)]
        return "\n\n".join(table.text() for table in tables[: 1 + bool(rows)])


def summarize(link: Link | str, alphas: Sequence[float] | None = None) -> Summary:
    """All that `lofistream theory` prints of a link. Print it, or call its `as_json`.

    Overlaps are given at the ratios n/d in `alphas`: by default, two above the threshold.
    """
    link = as_link(link)
    for alpha in alphas or ():
        check_alpha(alpha)
    critical = threshold(link)
    if alphas is None:
        alphas = (
            [] if critical == math.inf else [float(f"{k * (critical or 0.5):.2g}") for k in (2, 4)]
        )
    return Summary(
        link,
        critical,
        subspaces(link),
        exponents(link),
        grand_staircase(link),
        plateau_errors(link, 3),
        tuple(_limits(link, alpha) for alpha in alphas),
    )


def _limits(link: Link, alpha: float) -> Limits:
    evolution = state_evolution(link, alpha)
    error, spectral = bayes_error(link, evolution.matrix), spectral_limit(link, alpha)
    return Limits(alpha, evolution.overlap, error, evolution.converged, spectral.overlap)


def _threshold_text(alpha: float) -> str:
    if alpha == math.inf:
        return "none: no fixed n/d is enough"
    return f"α_c = {alpha:.5g}" if alpha else "α_c = 0: any n/d finds the trivial directions"


def _overlap_text(overlap: float) -> str:
    return f"{overlap:.3f}" if overlap else "not recovered"


def _span(directions: np.ndarray) -> str:
    """Coordinates by name where they span the same space."""
    reach = (directions**2).sum(axis=1)
    if np.allclose(reach, reach.round(), atol=1e-3):
        return ", ".join(f"z{k + 1}" for k in np.flatnonzero(reach.round())) or "none"
    rounded = directions.T.round(2) + 0.0
    return ", ".join(f"({', '.join(f'{entry:.2f}' for entry in row)})" for row in rounded)
