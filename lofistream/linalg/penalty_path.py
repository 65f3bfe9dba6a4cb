"""The least of Σ loss(aᵀz + b) + ½α‖a‖², with α chosen on held-out rows, one pass a step.

L-BFGS walks from one α to the next while the held-out loss falls, each fit starting from the last,
and then fits all rows at the best. It is preconditioned with (G ⊗ W + α)⁻¹, for the Gram matrix G
and the loss's mean curvature W in the scores. A position is a [feature, output] and then b, flat.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.device import Array, beside, namespace
from lofistream.linalg.inverses import Inverse
from lofistream.linalg.lbfgs import Descent

# Shares of the loss: what may be left to gain in a fit that is only compared with its neighbours,
# and what the held-out loss must gain for the walk to go on down, where fits take ever more passes.
_ROUGH, _WORTHWHILE = 2e-3, 1e-3
_SHORTEST = 1e-4  # of a quasi-Newton step; where even this fails, rounding hides the slope
_DRIFT = 2.5  # how far α/h may move before G is factorised again
_FLATTEST = 0.03  # the least eigenvalue of W that is trusted, as a share of their mean h
_LEAST_CURVATURE = 1e-12


@dataclass(frozen=True)
class Losses:
    """Sums over the fitted rows, without the penalty, apart from `held`."""

    curvature: np.ndarray  # the loss's Hessian in the scores, [output, output]
    rows: float
    loss: float
    squared_error: float
    held: float  # the loss of the held-out rows


@dataclass(frozen=True)
class Gram:
    """G = Σ w (z − mean)(z − mean)ᵀ, for weights w of mean 1."""

    mean: Array  # weighted, and measured from the origin of the positions
    inverse: Callable[[float], Inverse]  # shift -> (G + shift)⁻¹, roughly


@dataclass(frozen=True)
class Fit:
    index: int  # of its penalty
    descent: Descent
    losses: Losses


@dataclass(frozen=True)
class Walk:
    """`trial` is waiting for its evaluation, unless it is None. Then `fit` is the answer, or, when
    `reweighted` has just been set, the point at which G is to be summed again."""

    trial: Array | None
    heading: int = 0  # along the penalties; 0 once one is chosen, and no row is held out
    fit: Fit | None = None
    best: Fit | None = None
    fresh: bool = True  # whether `trial` is the first point to be evaluated on its rows
    reweighted: bool = False  # whether G weighs each row by its curvature
    shift: float = 0.0  # the preconditioner's α/h
    steps: int = 0
    hurried: bool = False  # whether the steps ran out before the penalty was settled

    @property
    def holds_out(self) -> bool:
        return bool(self.heading)


@dataclass(frozen=True)
class PenaltyPath:
    penalties: np.ndarray  # ascending
    first: int  # where the walk starts
    outputs: int
    logistic: bool  # otherwise the loss is quadratic
    tolerance: float  # the share of the objective that may be left to gain
    choosing_steps: int  # the most that rows are held out for
    gram: Gram

    def entered(self, walk: Walk) -> Walk:
        """A new walk with its heading, or one that has waited for this G with its next trial."""
        if walk.fit:
            return self._proposed(walk, walk.fit)[0]
        return replace(walk, heading=0 if len(self.penalties) == 1 else -1 if self.first else 1)

    def advance(self, walk: Walk, gradient: Array, losses: Losses) -> Walk:
        """The state after `walk.trial` was found to have `losses`, and `gradient` for their sum."""
        fit = self._moved(walk, gradient, losses)
        walk = replace(walk, fit=fit, fresh=False, steps=walk.steps + 1)
        walk, gain = self._proposed(walk, fit)
        left = gain / (fit.descent.value or 1.0) if fit.descent.length > _SHORTEST else 0
        if walk.holds_out:
            if left <= max(self.tolerance, _ROUGH):
                walk = self._next_penalty(walk, fit)
            if walk.holds_out and walk.steps >= self.choosing_steps:
                return self._settled(replace(walk, hurried=True), fit)
            return walk
        if left <= self.tolerance:
            return replace(walk, trial=None)
        # Near the answer, only rows near a boundary bend the loss. Weigh G by that, once.
        if self.logistic and not walk.reweighted and (left <= _ROUGH or len(self.penalties) > 1):
            return replace(walk, trial=None, reweighted=True)
        return walk

    def _moved(self, walk: Walk, gradient: Array, losses: Losses) -> Fit:
        fit, trial = walk.fit, walk.trial
        index = fit.index if fit else self.first
        value, gradient = self._penalized(trial, losses.loss, gradient, self.penalties[index])
        if fit is None or walk.fresh:
            history = fit.descent.history if fit else ()
            return Fit(index, Descent(trial, value, gradient, history), losses)
        descent = fit.descent.advance(trial, value, gradient)
        return Fit(index, descent, losses if descent.position is trial else fit.losses)

    def _next_penalty(self, walk: Walk, fit: Fit) -> Walk:
        best, heading = walk.best, walk.heading
        needed = _WORTHWHILE if heading < 0 else 0
        gained = best is None or fit.losses.held < (1 - needed) * best.losses.held
        if best is None or gained:
            best = replace(fit, descent=replace(fit.descent, history=()))
        elif (best.index, heading) == (self.first, -1):  # the first step down was no better
            fit, heading, gained = best, 1, True
        walk = replace(walk, best=best, heading=heading)
        if not (gained and 0 <= fit.index + heading < len(self.penalties)):
            return self._settled(walk, fit)
        fit = self._at(fit, fit.index + heading)
        return self._proposed(replace(walk, fit=fit), fit)[0]

    def _settled(self, walk: Walk, last: Fit) -> Walk:
        """All rows are next, at the best penalty so far."""
        best = walk.best or last
        descent = replace(best.descent, history=self._at(last, best.index).descent.history)
        fit = replace(best, descent=descent)
        return replace(walk, trial=descent.position, heading=0, fit=fit, best=None, fresh=True)

    def _proposed(self, walk: Walk, fit: Fit) -> tuple[Walk, float]:
        """With its next trial; and the decrease that the full step predicts."""
        descent, rows = fit.descent, fit.losses.rows
        values, axes = np.linalg.eigh(fit.losses.curvature / rows)
        values = values.clip(_LEAST_CURVATURE)
        if self.logistic and self.outputs > 1:
            values[0] = values[1:].mean()  # adding one number to all scores changes nothing
        h = float(values.mean())
        shift = float(self.penalties[fit.index]) / h
        if walk.shift / _DRIFT < shift < walk.shift * _DRIFT:
            shift = walk.shift
        gram, uneven = self.gram, values.min() < 0.9 * h
        inverse = gram.inverse(shift)
        axes, gains, totals = beside(
            gram.mean, (axes, 1 / (values / h).clip(_FLATTEST), rows * values)
        )

        def precondition(vectors: list[Array]) -> list[Array]:
            xp, outputs = namespace(vectors[0]), self.outputs
            block = xp.concatenate([each.reshape(-1, outputs) @ axes for each in vectors], axis=1)
            gain, total = (xp.concatenate([each] * len(vectors)) for each in (gains, totals))
            a = inverse(block[:-1] - gram.mean[:, None] * block[-1])
            if uneven:
                # Each axis of W needs its own shift. This is exact where G or α dominates.
                a = gain * a + (1 - gain) * shift * inverse(a)
            block[-1] = block[-1] / total - gram.mean @ a / h
            block[:-1] = a / h
            lefts = range(0, block.shape[1], outputs)
            return [(block[:, left : left + outputs] @ axes.T).ravel() for left in lefts]

        trial = descent.trial(precondition)
        gain = float(descent.gradient @ (descent.position - trial)) / (2 * descent.length)
        return replace(walk, trial=trial, shift=shift), gain

    def _at(self, fit: Fit, index: int) -> Fit:
        """The same point under another penalty, which needs no pass."""
        descent, more = fit.descent, self.penalties[index] - self.penalties[fit.index]
        value, gradient = self._penalized(descent.position, descent.value, descent.gradient, more)
        pairs = [(s, self._penalized(s, 0, change, more)[1]) for s, change in descent.history]
        history = tuple((step, change) for step, change in pairs if float(step @ change) > 0)
        return Fit(index, Descent(descent.position, value, gradient, history), fit.losses)

    def _penalized(
        self, position: Array, value: float, gradient: Array, penalty: float
    ) -> tuple[float, Array]:
        coefficients, gradient = position[: -self.outputs], gradient.ravel().copy()
        gradient[: -self.outputs] += float(penalty) * coefficients
        return value + float(penalty) * float(coefficients @ coefficients) / 2, gradient
