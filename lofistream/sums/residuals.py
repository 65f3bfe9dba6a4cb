"""What one evaluation of refinement sums."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, product_cost, sum_cost
from lofistream.arrays.device import Array, namespace, to_host
from lofistream.arrays.tile import Fields, Tile
from lofistream.engine.passes import Statistic
from lofistream.features.link import TERMS, LearnedLink
from lofistream.features.views import PacksBlock, View


@dataclass(frozen=True)
class ResidualSums:
    """With the residual weight w = (φ(s) − y)·φ′(s), and g = ∂s/∂(Vᵀz), over the fitted rows."""

    gradient: Array  # Σ w z gᵀ
    weights: Array  # Σ w and Σ w²
    curvature: Array  # Σ φ′² (g, 1)(g, 1)ᵀ
    fitted: Array  # the Gram matrix of the link's terms and y
    held: Array  # the same over the held-out rows

    def __add__(self, other: "ResidualSums") -> "ResidualSums":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return ResidualSums(*(mine + theirs for mine, theirs in pairs))


@dataclass(frozen=True)
class Residuals(PacksBlock, Statistic[ResidualSums]):
    """For y ≈ φ(s), where s = Σ_j signs_j (v_jᵀz)² − offset, and a column of sign 0 adds v_jᵀz.

    y is standardised by `mean` and `deviation`. Rows that are "held" add to no gradient.
    """

    block: Array
    signs: Array
    offset: float
    link: LearnedLink
    mean: float
    deviation: float
    view: View

    def add(self, accumulator: ResidualSums | None, tile: Tile) -> ResidualSums:
        xp, dtype, held = namespace(self.block), self.block.dtype, tile["held"]
        rows = self.view.prepare(tile.flat())
        projected = self.view.times(rows, self._packed).T  # [column, row]
        halves = projected * self.signs[:, None].astype(dtype)
        factors = halves + (self.signs == 0)[:, None].astype(dtype)
        terms = self.link.terms(xp.einsum("cr,cr->r", factors, projected) - self.offset)
        both = xp.empty((TERMS + 1, len(tile)), np.float64)
        both[:-1], both[-1] = terms, (tile["y"] - self.mean) / self.deviation
        slopes = self.link.slopes(terms) * ~held
        residuals = self.link.coefficients @ both[:-1] - both[-1]
        w = residuals * slopes

        steepness = xp.empty((len(projected) + 1, len(tile)), dtype)
        xp.add(factors, halves, out=steepness[:-1])
        steepness[-1] = 1
        steepness *= slopes.astype(dtype)
        gradient = self.view.transposed(rows, (steepness[:-1] * residuals.astype(dtype)).T)
        apart = both[:, held]
        held_gram = apart @ apart.T
        sums = ResidualSums(
            gradient.astype(np.float64),
            xp.stack([w.sum(), w @ w]),
            (steepness @ steepness.T).astype(np.float64),
            both @ both.T - held_gram,
            held_gram,
        )
        return sums if accumulator is None else accumulator + sums

    def seal(self, accumulator: ResidualSums) -> ResidualSums:
        gradient, *small = vars(accumulator).values()
        return ResidualSums(self.view.unpack(gradient, self.block.shape[1]), *small)

    def finish(self, total: ResidualSums, rows: int) -> ResidualSums:
        """Only the gradient is large enough to be worth a device."""
        gradient, *small = vars(total).values()
        return ResidualSums(gradient, *to_host(small))

    def cost(self, fields: Fields) -> Cost:
        x, columns = fields["x"], self.block.shape[1]
        product, small = self.view.product_cost(x, columns), 40 * columns + 24 * TERMS
        beside = Cost(traffic=3 * small, scratch=small, accumulator=16 * self.block.size)
        curvature = product_cost(columns**2, x.dtype) + sum_cost(columns**2)
        return product + product + sum_cost(self.block.size) + curvature + beside
