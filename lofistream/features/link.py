"""The learned link φ of refinement: a smooth function of one score."""

from dataclasses import dataclass, field, replace

import numpy as np

from lofistream.arrays.device import Array, namespace

KNOTS = 9
TERMS = KNOTS + 2
_REACH = 2.0  # of the knots, in deviations of the score
_RIDGE = 1e-6


@dataclass(frozen=True)
class LearnedLink:
    """φ(s) = coefficients · (1, t, tanh(t − knot), ...), for t = (s − centre)/spread."""

    centre: float
    spread: float
    coefficients: Array = field(default_factory=lambda: np.eye(TERMS)[1])

    def terms(self, scores: Array) -> Array:
        """[term, row], in the type of `scores`."""
        xp = namespace(scores)
        terms = xp.empty((TERMS, len(scores)), scores.dtype)
        terms[0], terms[1] = 1, (scores - self.centre) / self.spread
        knots = xp.linspace(-_REACH, _REACH, KNOTS, dtype=scores.dtype)
        xp.tanh(terms[1] - knots[:, None], out=terms[2:])
        return terms

    def slopes(self, terms: Array) -> Array:
        """φ′(s) for each row."""
        steps = self.coefficients[2:].astype(terms.dtype)
        return (self.coefficients[1] + steps @ (1 - terms[2:] ** 2)) / self.spread

    def refitted(self, gram: np.ndarray) -> "LearnedLink":
        """The best link for the rows whose (terms, y) have the Gram matrix `gram`, with its knots
        moved to where their scores lie."""
        mean, square = gram[1, :2] / gram[0, 0]
        spread = self.spread * float(np.sqrt(max(square - mean**2, 1e-12)))
        fitted = replace(self, coefficients=best_coefficients(gram))
        moved = LearnedLink(self.centre + self.spread * float(mean), spread)
        t = np.linspace(-5, 5, 101)
        scores, weights = moved.centre + spread * t, np.exp(-np.abs(t) / 2)
        both = (
            np.vstack([moved.terms(scores), fitted.coefficients @ fitted.terms(scores)]) * weights
        )
        return replace(moved, coefficients=best_coefficients(both @ both.T))


def best_coefficients(gram: np.ndarray) -> np.ndarray:
    penalty = _RIDGE * max(gram[0, 0], 1) * np.eye(TERMS)
    return np.linalg.solve(gram[:-1, :-1] + penalty, gram[:-1, -1])


def mean_square_error(gram: np.ndarray, coefficients: np.ndarray) -> float:
    both = np.append(coefficients, -1)
    return max(float(both @ gram @ both), 0.0) / max(float(gram[0, 0]), 1)
