"""L-BFGS as a state -> state step that needs one evaluation each, since an evaluation is a pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from lofistream.arrays.device import Array

History = tuple[tuple[Array, Array], ...]  # steps, and their changes of the gradient
# A rough inverse of the Hessian. It takes a few vectors, which cost little more than one.
Precondition = Callable[[list[Array]], list[Array]]
HISTORY = 8
_SUFFICIENT = 1e-4  # Armijo's share of the predicted decrease


@dataclass(frozen=True)
class Descent:
    """The best point so far. Vectors are flat."""

    position: Array
    value: float
    gradient: Array
    history: History = ()
    length: float = 1.0  # of the next trial, as a share of the quasi-Newton step

    def trial(self, precondition: Precondition) -> Array:
        """The next point to evaluate."""
        direction, shares = self.gradient.copy(), []
        curvatures = [step @ change for step, change in self.history]
        for (step, change), curvature in zip(self.history[::-1], curvatures[::-1], strict=True):
            shares.append(step @ direction / curvature)
            direction -= shares[-1] * change
        if self.history:
            change = self.history[-1][1]
            direction, answer = precondition([direction, change])
            direction *= curvatures[-1] / (change @ answer)
        else:
            (direction,) = precondition([direction])
        for (step, change), curvature in zip(self.history, curvatures, strict=True):
            direction += (shares.pop() - change @ direction / curvature) * step
        return self.position - self.length * direction

    def advance(self, position: Array, value: float, gradient: Array) -> "Descent":
        """Move to the trial `position` if it is low enough; otherwise shorten the next trial."""
        step = position - self.position
        slope = float(self.gradient @ step)
        if not value <= self.value + _SUFFICIENT * slope:
            # The least of the parabola through both values and the first slope.
            least = -slope / max(2 * (value - self.value - slope), 1e-300)
            return replace(self, length=self.length * min(max(0.1, least), 0.5))
        change, history = gradient - self.gradient, self.history
        if step @ change > 1e-3 * -slope > 0:
            history = (*history[1 - HISTORY :], (step, change))
        return Descent(position, value, gradient, history)
