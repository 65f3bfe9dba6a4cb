"""What the estimators that are told the link share."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from pydantic import model_validator

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import Array
from lofistream.arrays.tile import Fields, Tile
from lofistream.data.generators.link import Link
from lofistream.data.generators.multi_index import LinkSettings
from lofistream.data.labels import Labels
from lofistream.data.trees import content_digest
from lofistream.errors import InputError
from lofistream.features.base import FeatureMap
from lofistream.multiindex.estimator import EstimatorSettings, Setup
from lofistream.user_code import UserFunction

NOT_RECOVERED = "Not recovered"


class AssumedLinkSettings(EstimatorSettings, LinkSettings):
    """Without a link of its own, it takes the one that generated the data."""

    whiten: bool = False
    """Centre and whiten x first. That needs n > d and a d×d matrix."""

    @model_validator(mode="after")
    def _check_link(self) -> Self:
        given = self.model_dump(include=set(LinkSettings.model_fields), exclude_defaults=True)
        if given.keys() - {"noise"}:
            LinkSettings.model_validate(given)
        return self

    def assumed_link(self, setup: Setup) -> Link:
        if self.link or self.sampler:
            return self.build(setup.folder)
        if not (link := setup.assumed or setup.link):
            raise InputError(
                f'The estimator "{self.kind}" needs the link, and the data does not name one of '
                'ours. Give it as link, or use "learned", which needs none.'
            )
        return replace(link, noise=self.noise) if self.noise else link


def is_true_link(link: Link, setup: Setup) -> bool:
    """As far as is known."""
    return setup.link is None or content_digest(link) == content_digest(setup.link)


def too_few_rows(alpha: float, threshold: float) -> str:
    if math.isinf(threshold):
        return "this link cannot be learned from any fixed number of rows a dimension"
    return f"n/d is {alpha:.3g}, and this link needs more than {threshold:.3g}"


def link_functions(link: Link) -> list[UserFunction]:
    return [each for each in vars(link).values() if isinstance(each, UserFunction)]


@dataclass(frozen=True)
class Decoded(FeatureMap):
    """Numbers that were taken as classes get their own `values` back."""

    values: Array

    def __call__(self, tile: Tile) -> Tile:
        return tile.updated(y=self.values[tile["y"].clip(0).astype(np.int64)])

    def fields(self, before: Fields) -> Fields:
        return before

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=48, scratch=24)


def decoding(labels: Labels) -> tuple[FeatureMap, ...]:
    """From encoded labels to the link's. Two classes that are not numbers stay −1 and 1."""
    named = labels.classes and isinstance(labels.classes[0], str | bool)
    if named and not labels.binary:
        raise InputError(
            f"A link gives numbers, but the labels are {len(labels.classes)} named classes. "
            'List some in data.positive, or use "learned", "sir" or "save".'
        )
    if named or labels.positive or labels.classes in ((), (-1, 1)):
        return ()
    return (Decoded(np.array(labels.classes, np.float64)),)
