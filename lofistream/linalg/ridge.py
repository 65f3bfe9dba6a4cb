"""Ridge regression from centred sums, with the penalty chosen by generalised cross-validation.

With G = ZᵀZ, t = Zᵀy and T = ‖y‖² for centred Z and y, the fit a = (G + α)⁻¹t minimises
‖y − Z a‖² + α‖a‖², and GCV(α) = n·RSS/(n − df)², where df = tr G(G + α)⁻¹.
"""

from dataclasses import dataclass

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
        return (
            1 + copies if _is_tall(width, rows) else 4 + 2 * copies
        ) * dtype.itemsize * width**2 + 2000 * width

    @staticmethod
    def work(width: int, rows: int, dtype: np.dtype) -> float:
        """Roughly, in float32 operations at the speed of a matrix product."""
        size = width if _is_tall(width, rows) or 2 * rows > width else 1.5 * rows
        return (width**3 + (0 if _is_tall(width, rows) else 8 * size**3)) * dtype.itemsize / 4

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
        width = len(self.gram)
        if width <= _EXACT_WIDTH or not _is_tall(width, self.rows):
            return self._gcv(*self._exact_curve(penalties, seed))
        # Slide a window of penalties until the least score is not at its edge.
        scores = np.full(len(penalties), np.inf)
        seen = np.zeros(len(penalties), bool)
        guess = 0.03 * float(self.gram.trace()) / width
        anchor = float(penalties[np.abs(np.log(penalties / guess)).argmin()])
        while True:
            window = (penalties >= anchor / _REACH) & (penalties <= anchor * _REACH)
            scores[window] = self._gcv(*self._local_curve(anchor, penalties[window], seed))
            seen |= window
            best = _least(scores)
            unseen = [i for i in (best - 1, best + 1) if 0 <= i < len(seen) and not seen[i]]
            if not unseen:
                return scores
            edge = float(penalties[unseen[0]])
            anchor = max(edge * (_REACH / 2) ** (unseen[0] - best), float(penalties[0]))

    def _gcv(self, residual: np.ndarray, freedom: np.ndarray) -> np.ndarray:
        examples = self.rows // self.copies
        left = examples - freedom
        allowed = left >= max(1, 0.05 * examples)
        return np.where(allowed, examples * residual.clip(0) / left.clip(1) ** 2, np.inf)

    def _exact_curve(self, penalties: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """RSS and df from G's eigenvalues."""
        xp, width = namespace(self.gram), len(self.gram)
        gram, cross = self.gram, self.cross
        if width > _EXACT_WIDTH and 2 * self.rows <= width:
            # G has rank below n, so a sketch of n columns holds all of its range.
            span = xp.linalg.qr(matmul(gram, gaussian_like(gram, (width, self.rows), seed)))[0]
            gram, cross = span.T @ matmul(gram, span), span.T @ cross
        if len(gram) > _EXACT_WIDTH:
            gram, cross = gram.astype(self.dtype), cross.astype(self.dtype)
        values, vectors = eigh(gram)
        s, squares = to_host((values, ((vectors.T @ cross).astype(np.float64) ** 2).sum(axis=1)))
        s, alpha = s.astype(np.float64).clip(0), penalties[:, None]
        explained = (squares * (s + 2 * alpha) / (s + alpha) ** 2).sum(axis=1)
        return self.total - explained, (s / (s + alpha)).sum(axis=1)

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
        projected = vectors.T @ self.cross
        coefficients = vectors[:, kept] @ (projected[kept] / (values[kept, None] + penalty))
        explained = _dot(coefficients, self.cross + penalty * coefficients)
        return RidgeFit(coefficients, penalty, max(self.total - explained, 0.0))


def _is_tall(width: int, rows: int) -> bool:
    """Whether n − df is so large that the noise in an estimate of df cannot move the choice."""
    return rows >= 1.5 * width


def _least(scores: np.ndarray) -> int:
    """Where the scores are least; the largest penalty if none is allowed."""
    return int(scores.argmin()) if np.isfinite(scores).any() else len(scores) - 1


def _dot(a: Array, b: Array) -> float:
    return float((a * b).sum())
