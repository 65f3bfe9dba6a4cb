"""The outcome of testing a filter's directions."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Significance:
    """Which of a filter's directions are real. The arrays have one entry a direction."""

    strengths: np.ndarray  # what was tested: the eigenvalue's size, less any part from the mean
    edges: np.ndarray  # what each had to exceed
    p_values: np.ndarray  # that it, or a stronger one, is noise
    level: float
    rows: int  # under the nulls
    note: str = ""

    @property
    def count(self) -> int:
        """How many leading directions are significant."""
        return int((self.p_values <= self.level).sum())

    @property
    def edge(self) -> float:
        """That of the first direction to fail, or else of the last."""
        return float(self.edges[min(self.count, len(self.edges) - 1)])

    def raised(self, edges: np.ndarray) -> "Significance":
        """With higher edges. A direction that passed, and is now inside its own, has p = 1."""
        lost = (self.p_values <= self.level) & (self.strengths <= edges)
        p_values = np.maximum.accumulate(np.where(lost, 1.0, self.p_values))
        return replace(self, edges=edges, p_values=p_values)

    def confirmed(self, p_values: np.ndarray, note: str) -> "Significance":
        """With a second test of the leading directions, which each must pass too."""
        second = np.ones(len(self.p_values))
        second[: len(p_values)] = p_values[: len(second)]
        both = np.maximum.accumulate(np.maximum(self.p_values, second))
        return replace(self, p_values=both, note=f"{self.note} {note}")
