"""AMP between its passes: a frozen state, and the step that the sums of a pass make of it."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lofistream.multiindex.message_passing.row_state import RowState

# A fixed random field of this size keeps a direction that cannot be learned yet from decaying to
# nothing, so that it is found soon after another direction unlocks it.
_SEEDING = 1e-2
# Without noise, V would fall for ever while rounding and the finite size keep the errors up.
_EXACT, _FLOORS = 2e-3, {True: 1e-3, False: 1e-9}
_LONGEST_MOVE, _SWING = 1.2, 0.7


@dataclass(frozen=True)
class Iterate:
    estimate: np.ndarray  # Ŵ [feature, coordinate]
    variance: np.ndarray  # V
    mixing: np.ndarray | None = None  # c ← (c, g) @ mixing = (1 − β) c + β J g
    move: np.ndarray | None = None  # the last step, before damping
    caution: float = 1.0  # a factor on the damping
    passes: int = 0
    changes: tuple[float, ...] = (1.0,)  # of Ŵ's directions in the last step, beside their sizes
    evidence: float = 0.0  # Ê log Z of the last pass, whose scores had not seen their own rows
    baseline: float = 0.0  # and the same with no scores
    history: tuple[np.ndarray, ...] = ()  # a row for each iteration, of each quantity kept
    rows: RowState | None = None  # (c, g) of the last pass

    def recorded(self, *rows: np.ndarray | float) -> "Iterate":
        new = [np.asarray(row, np.float64)[None] for row in rows]
        if self.history:
            new = [np.concatenate(pair) for pair in zip(self.history, new, strict=True)]
        return replace(self, history=tuple(new))

    def strengths(self) -> tuple[np.ndarray, np.ndarray]:
        """Ŵ's orthonormal directions, strongest first, and the overlap that it claims for each.

        ŴᵀŴ/d and I − V are both M if the link is right; this is the less of the two.
        """
        left, sizes, right = np.linalg.svd(self.estimate, full_matrices=False)
        known = 1 - ((right @ self.variance) * right).sum(axis=1)
        return left, np.minimum(sizes**2 / len(left), known).clip(0)


@dataclass(frozen=True)
class Update:
    """Ŵ ← (R + Ŵ D + field) J with J = (precision·I + D₊)⁻¹, damped. `field` and `precision` are
    those of the prior: 0 and 1, unless there is side information."""

    alpha: float
    damping: float
    tolerance: float
    noiseless: bool  # whether the labels can give z exactly
    field: np.ndarray
    precision: float

    @staticmethod
    def prior(side: np.ndarray | None, share: float, noise: np.ndarray) -> tuple[np.ndarray, float]:
        """For S = √share·W + √(1 − share)·ξ."""
        field = 0 if side is None else math.sqrt(share) / (1 - share) * side
        return field + _SEEDING * noise, 1 / (1 - share)

    def __call__(self, state: Iterate, linear: np.ndarray, terms: np.ndarray) -> Iterate:
        """`linear` is Ê[g xᵀ], and `terms` the means of ∂g, log Z and any baseline."""
        dimension, rank = state.estimate.shape
        curvature = -self.alpha * terms[: rank**2].reshape(rank, rank)  # D
        values, axes = np.linalg.eigh((curvature + curvature.T) / 2)
        gain = axes / (self.precision + values.clip(0)) @ axes.T
        pulled = self.alpha * math.sqrt(dimension) * linear.T + state.estimate @ curvature
        move = (pulled + self.field) @ gain - state.estimate
        caution, beta = self._damped(state, move)
        values, axes = np.linalg.eigh((1 - beta) * state.variance + beta * gain)
        variance = axes * values.clip(_FLOORS[self.noiseless]) @ axes.T
        estimate = state.estimate + beta * move
        _, sizes, right = np.linalg.svd(estimate, full_matrices=False)
        changes = np.linalg.norm(move @ right.T, axis=0) / sizes.clip(np.finfo(float).tiny)
        evidence, baseline = (*terms[rank**2 :].tolist(), state.baseline)[:2]
        mixing = np.concatenate([(1 - beta) * np.eye(rank), beta * gain])
        facts = (state.passes + 1, tuple((self.damping * changes).tolist()), evidence, baseline)
        return Iterate(estimate, variance, mixing, move, caution, *facts, state.history)

    def _damped(self, state: Iterate, move: np.ndarray) -> tuple[float, float]:
        """The caution, and the share β of the move to take. It is `damping` as d → ∞, but where n
        is far above d the sums' own noise can throw Ŵ far off, or make it swing."""
        caution = state.caution
        if state.move is not None:
            turned = -np.vdot(move, state.move) > _SWING * np.vdot(state.move, state.move)
            caution = 0.7 * caution if turned else min(1.05 * caution, 1)
        # A posterior mean moves by no more than its own deviation.
        scaled = np.linalg.solve(np.linalg.cholesky(state.variance), move.T)
        length = np.linalg.norm(scaled, 2) / math.sqrt(len(move))
        return caution, self.damping * caution / max(float(length) / _LONGEST_MOVE, 1)

    def settled(self, state: Iterate) -> bool:
        exact = self.noiseless and np.linalg.eigvalsh(state.variance)[-1] < _EXACT
        return bool(state.passes and (exact or max(state.changes) < self.tolerance))
