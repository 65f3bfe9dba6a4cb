"""A layer's operator on some rows: C = Ê[w z zᵀ], or M = Σ_a C_a² for vector labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lofistream.arrays.device import to_device
from lofistream.arrays.tile import Field, placeholder
from lofistream.data.source import Source
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.features.affine import Project
from lofistream.features.positions import PerPosition
from lofistream.features.views import View
from lofistream.features.weights import Weigh
from lofistream.linalg.operator import Deflated, SymmetricOperator
from lofistream.lofi.layers.filter import Filter, find_filter
from lofistream.lofi.layers.routes import Route, choose_route
from lofistream.lofi.layers.task import LayerTask
from lofistream.lofi.settings import LayerSettings
from lofistream.sums.contrasts import Contrasts, StreamedSquares
from lofistream.sums.moments import Product
from lofistream.sums.operators import StreamedMoment
from lofistream.sums.positions import Positions, PositionStream

_CHECKED = 4  # eigenpairs


@dataclass(frozen=True)
class LayerOperator:
    task: LayerTask
    features: Features  # z
    runner: Runner
    fitted: Filter | None = None  # a filter that may have been found on these very rows
    vouched: bool = False  # that it was

    @cached_property
    def _weighing(self) -> tuple[Weigh, Contrasts | None]:
        return self.task.weighing(self.features, self.runner)

    @cached_property
    def _streamed(self) -> tuple[Features, Positions | None]:
        return self.task.streamed(self.features)

    @property
    def contrasts(self) -> Contrasts | None:
        return self._weighing[1] if self.task.labels.outputs > 1 else None

    @property
    def positions(self) -> Positions | None:
        return self._streamed[1]

    @property
    def z(self) -> Field:
        """One row, or one position, as the operator sees it."""
        return self.positions.row if self.positions else self.features.fields["x"]

    @property
    def terms(self) -> int:
        """How many rows or positions are summed."""
        return self.features.rows * (self.positions.count if self.positions else 1)

    @property
    def view(self) -> View:
        return self._streamed[0].viewed()[1]

    def on(self, source: Source) -> "LayerOperator":
        return LayerOperator(self.task, Features(source, self.features.maps), self.runner)

    def weighted(self, block: np.ndarray | None = None) -> Features:
        """z, or z @ block, at the positions that are summed, beside a column of w for each C."""
        (features, positions), (weigh, contrasts) = self._streamed, self._weighing
        maps = positions.sampling if positions else ()
        if block is not None:
            projection = Project(block.astype(self.z.dtype, order="C"))
            maps += (PerPosition(projection) if positions else projection,)
        return features.weighted(weigh).then(*maps, *(contrasts.maps if contrasts else ()))

    def plan(self, passes: Sequence[tuple[Pass, int]], client: Client, *, formed: bool) -> Plan:
        """Unless z is `formed`, the passes must multiply by it through `view`."""
        over = self.positions.over if self.positions else lambda work: work
        passes = [(over(work), count) for work, count in passes]
        # One label's weights cost the same before they are fitted, which takes a pass.
        features = self._features(formed, self._weighing[0] if self.contrasts else Weigh())
        return plan_passes(features, passes, self.runner.resources, client)

    def stream(self, plan: Plan, *, formed: bool) -> Stream:
        features = self._features(formed, self._weighing[0])
        if self.positions:
            return PositionStream(features, plan, self.runner, self.positions)
        return Stream(features, plan, self.runner)

    def plan_products(self, columns: int, count: int, held: int = 0) -> Plan:
        """For `count` products with a block, by a solver that has `held` more vectors."""
        width, dtype, contrasts = self.z.width, self.z.dtype, self.contrasts
        block = placeholder(width, columns, dtype=dtype)
        passes = [(Pass((Product(block, self.view),)), count)]
        if contrasts:
            blocks = placeholder(contrasts.count, width, columns, dtype=dtype)
            fans = contrasts.fan_out(block, self.view), contrasts.fan_in(blocks, self.view)
            passes, held = [(Pass((fan,)), count) for fan in fans], held + 3 * len(blocks) * columns
        return self.plan(passes, Client(held=8 * width * (held + 6 * columns)), formed=False)

    def products(self, stream: Stream, removed: np.ndarray) -> SymmetricOperator:
        """As the filter has it, with the linear directions `removed`."""
        removed = to_device(removed, stream.device)
        if self.contrasts:
            return Deflated(StreamedSquares(stream, self.view, self.contrasts, removed), removed)
        return Deflated(StreamedMoment(stream, self.view), removed)

    def removed(self, found: Filter | None = None) -> np.ndarray:
        """The linear directions, if the layer deflates them."""
        if not (self.task.settings.deflate and self.task.settings.linear):
            return np.zeros((self.z.width, 0))
        return (found or self.leading(1)).linear

    def leading(self, rank: int, tolerance: float | None = None) -> Filter:
        """At least `rank` eigenpairs, if there are so many; with a `tolerance`, resolved ones."""
        rank, found = min(rank, self.z.width), self.own_filter
        if found and rank <= (found.pairs.resolved if tolerance else len(found.pairs.values)):
            return found
        return self._solved(rank, tolerance)

    def route(self, rank: int, tolerance: float | None = None) -> Route:
        task, (features, positions) = self.task, self._streamed
        asked = {"route": "auto", "tolerance": tolerance, "max_passes": 200, "block": None}
        how = (task.solver.model_copy(update=asked), task.solver_seed, self.runner.resources)
        shape = {"contrasts": self.contrasts, "positions": positions}
        return choose_route(features, self._settings(rank), *how, "never", **shape)  # type: ignore[arg-type]

    @cached_property
    def own_filter(self) -> Filter | None:
        """`fitted`, if it belongs to these rows. Converged or not, its values are vᵀCv there."""
        found = self.fitted
        if not (found and len(found.pairs.values)):
            return None
        if self.vouched:
            return found
        vectors, values = found.pairs.vectors[:, :_CHECKED], found.pairs.values[:_CHECKED]
        values = values**2 if self.contrasts else values
        with self.stream(self.plan_products(len(values), 1), formed=False) as stream:
            block = to_device(vectors, stream.device)
            products = self.products(stream, self.removed(found)) @ block
            errors = (block * products).sum(axis=0) - to_device(values, stream.device)
        rounding = 1e-3 if found.tensor_cores else 100 * np.finfo(self.z.dtype).eps
        return found if float(abs(errors).max()) < rounding * abs(values).max() else None

    def was_fitted(self) -> bool:
        """On these very rows. A filter of rank 0 is known by its linear directions."""
        if not (found := self.fitted) or len(found.pairs.values):
            return self.own_filter is not None
        again = replace(self, task=self.task.changed(deflate=True))._solved(0, None).linear
        apart = again - found.linear @ (found.linear.T @ again)
        return bool(abs(apart).max(initial=0) < 100 * np.finfo(self.z.dtype).eps)

    def _solved(self, rank: int, tolerance: float | None) -> Filter:
        route, settings, runner = self.route(rank, tolerance), self._settings(rank), self.runner
        index, rows = self.task.index, self.features.rows
        with (
            runner.checkpoints.within(f"layer{index}-rows{rows}-rank{rank}-{tolerance}"),
            self.stream(route.plan, formed=route.name == "dense") as stream,
        ):
            subject = f"layer {index}, {rows:,} rows"
            return find_filter(stream, route, settings, runner.progress, subject)

    def _settings(self, rank: int) -> LayerSettings:
        settings = self.task.settings
        linear = settings.linear and settings.deflate
        return settings.model_copy(update={"rank": rank, "solve_rank": None, "linear": linear})

    def _features(self, formed: bool, weigh: Weigh) -> Features:
        features = self._streamed[0]
        return (features if formed else features.viewed()[0]).weighted(weigh)
