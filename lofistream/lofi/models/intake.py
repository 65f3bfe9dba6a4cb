"""What a model expects of its data."""

import math
from dataclasses import dataclass, field
from typing import Any

from lofistream.data.labels import Labels
from lofistream.data.schema import Schema
from lofistream.data.source import Source
from lofistream.engine.inputs import open_like
from lofistream.engine.progress import logger
from lofistream.errors import InputError
from lofistream.features.base import FeatureMap


@dataclass(frozen=True)
class Intake:
    """The rows that it was trained on, and the map that x goes through first."""

    name: str  # of x in a store
    shape: tuple[int, ...]
    first_map: FeatureMap
    labels: Labels
    label_variance: float  # of the training targets, averaged over outputs
    schema: Schema = field(default_factory=Schema)

    def open(self, data: Any, x: str | None, absent: str, identifier: str | None = None) -> Source:
        """Rows without labels, read as the training rows were."""
        if getattr(data, "shape", None) == self.shape and math.prod(self.shape[1:]) != math.prod(
            self.shape
        ):
            raise InputError(f"The data has the shape of one row, {self.shape}. Give x[None].")
        source = open_like(data, self.schema, self.shape, x or self.name, absent, identifier)
        for note in source.notes:
            logger.info("%s", note)
        return source
