"""A fitted readout."""

from dataclasses import dataclass

from lofistream.features.base import FeatureMap
from lofistream.lofi.outputs import Scores


@dataclass(frozen=True)
class Readout:
    scores: Scores
    penalty: float  # α in Σ (y − aᵀz − b)² + α‖a‖²
    grid_end: str | None  # "lowest" or "highest", if the best penalty was at an end of the choice
    precision: str  # of the Gram product
    train_mse: float  # relative to the label's variance
    expansion: tuple[FeatureMap, ...] = ()  # from the last layer's features to those of `scores`
    logistic: bool = False  # whether the scores are log odds, and α goes with their loss
    route: str = "dense"
    passes: int = 1
    converged: bool = True

    def doubt(self) -> str | None:
        """A warning, if the fit or the choice of penalty was cut short."""
        if not self.converged:
            return (
                f"The readout did not converge in {self.passes} passes. "
                "Raise readout.max_passes, or readout.penalty."
            )
        meanings = {
            "lowest": "a smaller one may fit better",
            "highest": "the features may say nothing about the label",
        }
        kind = "logistic" if self.logistic else "ridge"
        return self.grid_end and (
            f"The best {kind} penalty, {self.penalty:.3g}, is the {self.grid_end} one tried: "
            f"{meanings[self.grid_end]}. Set readout.penalty to try others."
        )
