"""Ridge regression from centred sums, with the penalty chosen by generalised cross-validation.

With G = ZᵀZ, t = Zᵀy and T = ‖y‖² for centred Z and y, the fit a = (G + α)⁻¹t minimises
‖y − Z a‖² + α‖a‖², and GCV(α) = n·RSS/(n − df)², where df = tr G(G + α)⁻¹.
"""

from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.device import Array, Device, namespace, to_host
from lofistream.arrays.factorizations import eigh
from lofistream.arrays.kernels import matmul
from lofistream.linalg.inverses import Inverse, cholesky_inverse
from lofistream.linalg.operator import BelowRounding
from lofistream.linalg.orthogonal import gaussian_like
from lofistream.linalg.quadrature import gauss_rules

_EXACT_WIDTH = 1024
_PROBES = 15
_STEPS = 12
_REACH = 20.0  # the quadrature holds for penalties within this factor of its anchor


@dataclass(frozen=True)
class RidgeFit:
    coefficients: Array  # [feature, output]
    penalty: float
    residual: float  # RSS


@dataclass(frozen=True)
class Eigenbasis:
    """The problem along G's eigenvectors, where every penalty is solved at once."""

    values: Array
    cross: Array  # t, [eigenvector, output]
    total: float

    def curve(self, penalties: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """RSS and df for each penalty."""
        s, squares = to_host((self.values, (self.cross.astype(np.float64) ** 2).sum(axis=1)))
        s, alpha = s.astype(np.float64).clip(0), penalties[:, None]
        explained = (squares * (s + 2 * alpha) / (s + alpha) ** 2).sum(axis=1)
        return self.total - explained, (s / (s + alpha)).sum(axis=1)

    def solve(self, penalty: float) -> RidgeFit:
        """Its coefficients are along the eigenvectors too."""
        coefficients = self.cross / (self.values.clip(0)[:, None] + penalty)
        explained = _dot(coefficients, self.cross + penalty * coefficients)
        return RidgeFit(coefficients, penalty, max(self.total - explained, 0.0))

    def fit(self, penalties: np.ndarray, examples: int) -> RidgeFit:
        """The fit at the best of the ascending `penalties`."""
        return self.solve(float(penalties[_least(_gcv(examples, *self.curve(penalties)))]))


@dataclass(frozen=True)
class Ridge:
    gram: Array  # G, float64
    cross: Array  # t, [feature, output]
    total: float  # T
    rows: int
    dtype: np.dtype  # of the products that made G
    rounding: float  # a bound on the norm of G's error
    copies: int = 1  # rows that are one example. GCV's n counts examples, or it would interpolate.

    @staticmethod
    def nbytes(
        width: int, rows: int, dtype: np.dtype, device: Device, *, exact: bool = False
    ) -> int:
        """Work space beside G: one Cholesky factor, or an eigendecomposition. CuPy's copy."""
        copies = 2 * (device == "cuda")
        if width <= _EXACT_WIDTH or exact:
            return (5 + copies) * 8 * width**2
        matrices = 1 + copies if _is_tall(width, rows) else 4 + 2 * copies
        return matrices * dtype.itemsize * width**2 + 2000 * width

    @staticmethod
    def work(width: int, rows: int, dtype: np.dtype, *, choosing: bool) -> float:
        """Roughly, in float32 operations at the speed of a matrix product."""
        if choosing and (width <= _EXACT_WIDTH or not _is_tall(width, rows)):
            return eigh_work(width, dtype if width > _EXACT_WIDTH else np.dtype(np.float64))
        return (1 + choosing) * width**3 * dtype.itemsize / 8

    def fit(self, penalties: np.ndarray, seed: int) -> RidgeFit:
        """The fit at the best of the ascending `penalties`."""
        single = self.dtype != np.float64
        usable = penalties[penalties >= self.rounding] if self.rounding else penalties[:0]
        if not len(usable):
            if single and self.rounding:
                raise BelowRounding
            return self._least_norm(float(penalties[-1]))
        best = 0 if len(usable) == 1 else _least(self._scores(usable, seed))
        if single and best == 0 and len(usable) < len(penalties):
            raise BelowRounding
        fit = self._solve(float(usable[best]))
        # G's entries err independently, each in proportion to √(G_ii G_jj).
        weighted = _dot(fit.coefficients**2, self.gram.diagonal()[:, None])
        blur = 8 * float(np.finfo(self.dtype).eps) * (weighted + self.total)
        if single and len(penalties) > 1 and fit.residual < 10 * blur:
            raise BelowRounding
        return fit

    def _scores(self, penalties: np.ndarray, seed: int) -> np.ndarray:
        """GCV for each penalty; infinite where it was not looked at or nearly interpolates."""
        width, examples = len(self.gram), self.rows // self.copies
        if width <= _EXACT_WIDTH or not _is_tall(width, self.rows):
            return _gcv(examples, *self._eigenbasis().curve(penalties))
        # Slide a window of penalties until the least score is not at its edge.
        scores = np.full(len(penalties), np.inf)
        seen = np.zeros(len(penalties), bool)
        guess = 0.03 * float(self.gram.trace()) / width
        anchor = float(penalties[np.abs(np.log(penalties / guess)).argmin()])
        while True:
            window = (penalties >= anchor / _REACH) & (penalties <= anchor * _REACH)
            scores[window] = _gcv(examples, *self._local_curve(anchor, penalties[window], seed))
            seen |= window
            best = _least(scores)
            unseen = [i for i in (best - 1, best + 1) if 0 <= i < len(seen) and not seen[i]]
            if not unseen:
                return scores
            edge = float(penalties[unseen[0]])
            anchor = max(edge * (_REACH / 2) ** (unseen[0] - best), float(penalties[0]))

    def _eigenbasis(self) -> Eigenbasis:
        dtype = self.dtype if len(self.gram) > _EXACT_WIDTH else np.dtype(np.float64)
        values, vectors = eigh(self.gram.astype(dtype, copy=False))
        return Eigenbasis(values, vectors.T @ self.cross.astype(dtype), self.total)

    def _local_curve(
        self, anchor: float, penalties: np.ndarray, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """RSS and df near `anchor`, by quadrature on (G + anchor)⁻¹: one Cholesky factor for all.

        With d = α − anchor and h = 1/(s + α) at each eigenvalue s of G, df = Σ (1 − α h), and
        RSS(α) − RSS(anchor) = d Σ a² h (α + anchor − α d h) for the anchor's coefficients a.
        """
        xp = namespace(self.gram)
        inverse = self._inverse(anchor)
        fit = self._solve(anchor, inverse)
        probes = xp.sign(gaussian_like(self.gram, (len(self.gram), _PROBES), seed))
        nodes, weights = gauss_rules(inverse, xp.concatenate([probes, fit.coefficients], 1), _STEPS)
        alpha = penalties[:, None, None]
        shift = alpha - anchor
        nodes = nodes.clip(0, 1 / anchor)
        h = nodes / (1 + shift * nodes)
        freedom = (weights * (1 - alpha * h))[:, :_PROBES].sum(axis=(1, 2)) / _PROBES
        change = (weights * shift * h * (alpha + anchor - alpha * shift * h))[:, _PROBES:]
        return fit.residual + change.sum(axis=(1, 2)), freedom

    def _inverse(self, penalty: float) -> Inverse:
        """V -> (G + penalty)⁻¹ V, to the precision of G's products."""
        dtype = self.dtype if len(self.gram) > _EXACT_WIDTH else np.dtype(np.float64)
        return cholesky_inverse(self.gram, penalty, dtype)

    def _solve(self, penalty: float, inverse: Inverse | None = None) -> RidgeFit:
        """Iterative refinement against the float64 G removes the factor's own rounding."""
        inverse = inverse or self._inverse(penalty)
        coefficients, defect = namespace(self.cross).zeros_like(self.cross), self.cross
        for _ in range(10):
            step = inverse(defect)
            coefficients += step
            defect = self.cross - matmul(self.gram, coefficients) - penalty * coefficients
            if _dot(step, step) <= 1e-8 * _dot(coefficients, coefficients):
                break
        explained = _dot(coefficients, self.cross + defect + penalty * coefficients)
        return RidgeFit(coefficients, penalty, max(self.total - explained, 0.0))

    def _least_norm(self, penalty: float) -> RidgeFit:
        """For a penalty under even float64's rounding: leave out the directions lost in it."""
        values, vectors = eigh(self.gram)
        kept = values > self.rounding
        vectors = vectors[:, kept]
        fit = Eigenbasis(values[kept], vectors.T @ self.cross, self.total).solve(penalty)
        return replace(fit, coefficients=vectors @ fit.coefficients)


def eigh_work(width: int, dtype: np.dtype) -> float:
    """The float32 operations of a matrix product that takes as long as an eigendecomposition."""
    return 2.5 * width**3 * dtype.itemsize


def _gcv(examples: int, residual: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    left = examples - freedom
    allowed = left >= max(1, 0.05 * examples)
    return np.where(allowed, examples * residual.clip(0) / left.clip(1) ** 2, np.inf)


def _is_tall(width: int, rows: int) -> bool:
    """Whether n − df is so large that the noise in an estimate of df cannot move the choice."""
    return rows >= 1.5 * width


def _least(scores: np.ndarray) -> int:
    """Where the scores are least; the largest penalty if none is allowed."""
    return int(scores.argmin()) if np.isfinite(scores).any() else len(scores) - 1


def _dot(a: Array, b: Array) -> float:
    return float((a * b).sum())
