"""A fitted layer."""

from dataclasses import dataclass, replace

import numpy as np

from lofistream.display import Display
from lofistream.features.affine import Project
from lofistream.features.base import FeatureMap
from lofistream.features.convolution import ConvLift
from lofistream.features.hermite import HermiteLift
from lofistream.features.lift import RandomLift
from lofistream.features.nystrom import KernelLift
from lofistream.features.positions import Normalize, PerPosition, Pool
from lofistream.features.structured import StructuredLift
from lofistream.features.weights import Table
from lofistream.lofi.layers.describing import HEADER, lift_row, spectrum_text
from lofistream.lofi.layers.filter import Filter
from lofistream.lofi.layers.refinement import Refinement

Lift = RandomLift | HermiteLift | StructuredLift | KernelLift | ConvLift


@dataclass(frozen=True, repr=False)
class Layer:
    """A fitted layer. The filter's attributes are None where it has no filter."""

    filter: Filter | None
    projection: Project | None
    whitening: tuple[FeatureMap, ...]
    scale: float  # c, the root mean square norm of what enters the lift
    lift: Lift | None
    refinement: Refinement | None = None
    # Pooling and normalising. None, unless the filter and whitening act on each position.
    after_filter: tuple[Pool | Normalize, ...] | None = None
    mean_squares: np.ndarray | None = None  # Ê[φ²] of each eigenvector's feature, after a kernel
    rank_losses: np.ndarray | None = None  # of "auto": [each rank tried, its held-out loss]
    table: Table | None = None  # the filter's weights, if they were learned

    def __repr__(self) -> str:
        arrays = ("vectors", "eigenvalues", "linear", "basis", "relevance", "complexity")
        known = ", ".join(name for name in arrays if getattr(self, name) is not None)
        notes = [f"Arrays: {known}."] * bool(known)
        return Display("A fitted layer", [HEADER, *self.described()], notes, left=2).text()

    def described(self) -> list[list[str]]:
        """A row of text for the filter, and one for the lift."""
        rows = []
        if (found := self.filter) and self.basis is not None:
            values, linear = found.pairs.values.tolist(), found.linear.shape[1]
            text = spectrum_text(values, linear, found.significant, refined=bool(self.refined))
            each = " a position" * (self.after_filter is not None)
            rows.append(["filter", text, f"{self.basis.shape[1]:,}{each}"])
        return [*rows, lift_row(self.lift)] if self.lift else rows

    @property
    def refined(self) -> Refinement | None:
        """The refinement, if its directions replaced the spectral ones."""
        return self.refinement if self.refinement and self.refinement.kept else None

    def doubt(self, subject: str, null_draws: int) -> str | None:
        """A count of 0 is a doubt only if a full test was asked for, with `null_draws`."""
        found, refined = self.filter, self.refined
        # Refinement can find what C's noise hides.
        rescued = refined and refined.refined_mse < 0.75 * refined.spectral_mse
        if found and (rescued or not null_draws):
            found = replace(found, significant=None)
        return found.doubt(subject, "solver.max_passes") if found else None

    @property
    def vectors(self) -> np.ndarray | None:
        """C's eigenvectors, or their refined form, as [feature, direction]."""
        if self.refined:
            return self.refined.vectors
        return self.filter.pairs.vectors if self.filter else None

    @property
    def eigenvalues(self) -> np.ndarray | None:
        """C's own, whether or not the filter was refined; for vector labels, the roots of M's."""
        return self.filter.pairs.values if self.filter else None

    @property
    def complexity(self) -> np.ndarray | None:
        """‖φ‖²/Ê[φ²] in the kernel's norm, which is 1 for every feature that a filter selects."""
        if (squares := self.mean_squares) is None:
            return None
        return 1 / squares.clip(np.finfo(np.float32).tiny)

    @property
    def relevance(self) -> np.ndarray | None:
        """|Ê[w φ²]|/Ê[φ²]."""
        values, complexity = self.eigenvalues, self.complexity
        return None if values is None or complexity is None else np.abs(values) * complexity

    @property
    def linear(self) -> np.ndarray | None:
        """The first-order directions as [feature, direction]: u/‖u‖ for one label."""
        if self.refined:
            return self.refined.linear
        return self.filter.linear if self.filter else None

    @property
    def basis(self) -> np.ndarray | None:
        """V, the orthonormal columns that the filter projects on."""
        return self.projection.matrix if self.projection else None

    @property
    def maps(self) -> tuple[FeatureMap, ...]:
        return sum(self.stages().values(), ())

    def stages(self) -> dict[str, tuple[FeatureMap, ...]]:
        """The maps that lead to each stage of the features from the one before."""
        projecting = (self.projection,) if self.projection else ()
        lifting = (self.lift,) if self.lift else ()
        if self.after_filter is None:
            return {"projected": projecting, "filtered": self.whitening, "lifted": lifting}
        return {
            "unpooled": tuple(map(PerPosition, projecting)),
            "projected": self.after_filter,
            "filtered": tuple(map(PerPosition, self.whitening)),
            "lifted": lifting,
        }
