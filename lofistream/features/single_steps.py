"""A block of one-row gradient steps at once, for a first layer under a frozen linear output.

A step moves each unit's w along its row x alone: w ← kept·w + added·x. So the products h of a
block's rows with the weights that they meet solve a triangular system, in XW and XXᵀ. Each sweep of
it over the block is exact for one more row, and at usual rates a few sweeps settle them all.
"""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.device import Array, namespace
from lofistream.arrays.kernels import matmul
from lofistream.features.lift import activated
from lofistream.features.network import Network
from lofistream.features.slopes import slope
from lofistream.features.updates import UpdateRule, normalize

_MOST_UNITS = 1024  # beyond this, a step's own arithmetic outweighs its calls
_MOST_SWEEPS = 24
_TOLERANCE = 100  # on h, in units of rounding


@dataclass(frozen=True)
class SingleSteps:
    """Each row is a batch, and is stepped on `repeats` times. `take` changes `network` in place."""

    network: Network
    rule: UpdateRule
    repeats: int

    @staticmethod
    def suit(network: Network, rule: UpdateRule) -> bool:
        if not len(network.steps) == len(network.layers) == 2:
            return False
        first, last = network.layers
        linear = last.activation == "identity" and last.width == 1 and rule.frozen == (1,)
        plain = rule.schedule == "constant" and rule.loss != "logistic"
        unbiased = first.bias is None and last.bias is None
        extras = rule.warmup or rule.momentum or rule.weight_decay
        return linear and plain and unbiased and not extras and first.width <= _MOST_UNITS

    def take(self, x: Array, targets: Array) -> Array | None:
        """The output [step, 1] before each step. None, with nothing changed, if the steps disturb
        each other so much that they are better taken in turn."""
        xp, matrix = namespace(x), self.network.layers[0].matrix
        h = base = matmul(x, matrix)  # [row, unit]
        gram = matmul(x, x.T)
        earlier, squares = xp.tril(gram, -1), gram.diagonal()[:, None]
        size = 1.0 if self.rule.sphere else max(float(xp.abs(base).max()), 1.0)
        for _ in range(_MOST_SWEEPS):
            kept, added, met = self._own_steps(h, squares, targets)
            if self.rule.sphere:  # after row i, w = scales_i·(w₀ + Σ_{j≤i} added_j·x_j)
                scales = xp.cumprod(kept, axis=0)
                added = added / scales
            before, h = h, matmul(earlier, added)
            h += base
            if self.rule.sphere:
                h[1:] *= scales[:-1]
            change = float(xp.abs(h - before).max())
            if not change > _TOLERANCE * np.finfo(x.dtype).eps * size:
                break
        else:
            return None
        if not (np.isfinite(change) and xp.isfinite(added[-1]).all()):
            return None
        matrix += matmul(x.T, added)
        if self.rule.sphere:
            matrix *= scales[-1]
            normalize(matrix)
        return xp.concatenate([self._output(each) for each in met], axis=1).reshape(-1, 1)

    def _own_steps(
        self, h: Array, squares: Array, targets: Array
    ) -> tuple[Array, Array, list[Array]]:
        """What all the steps on each row make of a w with the product h, and their own products."""
        (first, last), rule = self.network.layers, self.rule
        sizes = last.matrix.T * (rule.rate * first.gain * last.gain)
        kept, added, met = 1.0, 0.0, []
        for repeat in range(self.repeats):
            met.append(h)
            residuals = targets - self._output(h) if rule.loss == "squared" else targets
            move = residuals * sizes
            move *= slope(h, first.activation)
            if rule.sphere:
                along = move * h
                gains = 1 / namespace(h).sqrt(1 + move * move * squares - along * along)
                keeps = (1 - along) * gains
                move *= gains
                kept, added = (keeps * kept, keeps * added + move) if repeat else (keeps, move)
            else:
                keeps, added = 1.0, added + move if repeat else move
            if repeat + 1 < self.repeats:
                h = keeps * h + move * squares
        return kept, added, met

    def _output(self, h: Array) -> Array:
        first, last = self.network.layers
        return (
            matmul(activated(h.copy(), None, first.activation, first.gain), last.matrix) * last.gain
        )
