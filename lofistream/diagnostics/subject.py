"""What is examined: a fitted model, labelled rows, and somewhere to run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from lofistream.arrays.tile import row_bytes
from lofistream.data.selection import Window
from lofistream.data.source import Source
from lofistream.diagnostics.operators import LayerOperator
from lofistream.diagnostics.samples import gathered, room, some_rows
from lofistream.engine.passes import Features
from lofistream.engine.runner import Runner
from lofistream.errors import InputError, some_of
from lofistream.lofi.layers.task import LayerTask
from lofistream.lofi.models.model import Model
from lofistream.lofi.settings import LayerSettings, SolverSettings
from lofistream.naming import split_seed
from lofistream.user_code import UserFunction, named_function

_POOL_BYTES, _GENERATED_POOL = 2**28, 2**14


@dataclass(frozen=True)
class Subject:
    model: Model
    source: Source  # with encoded labels
    runner: Runner
    trained: bool = False  # whether these are known to be the very rows of the fit
    code_folder: Path | None = None  # of the user's label transforms, if they may be imported
    seed: int = 0
    pool: Source | None = None  # a random sample in memory, from which smaller ones are drawn

    @property
    def filtering(self) -> list[int]:
        """The layers that have eigenvectors."""
        values = [layer.eigenvalues for layer in self.model.layers]
        return [index for index, each in enumerate(values) if each is not None and len(each)]

    @property
    def copies(self) -> int:
        """Consecutive rows that are one example."""
        return _copies(self.model) if self.trained else 1

    def sample(self, rows: int | None, purpose: str) -> Source:
        """At most `rows` of the rows. Those of one purpose are nested."""
        if rows is None or rows >= self.source.rows:
            return self.source
        base = self.pool if self.pool and rows <= self.pool.rows else self.source
        if base is self.source and self._generated:
            return Window(base, 0, max(rows // self.copies, 1) * self.copies)
        return some_rows(base, rows, split_seed(self.seed, purpose), self.copies)

    @contextmanager
    def pooled(self) -> Iterator["Subject"]:
        """With a pool, since a sample of a store takes nearly as long to read as all of it."""
        source, runner = self.source, self.runner
        rows = min(_POOL_BYTES, room(runner)) // row_bytes(source.fields)
        if self._generated:
            rows = min(rows, _GENERATED_POOL)
        if self.pool or not (rows and source.only("x").read_cost(rows).seconds):
            yield self
            return
        with gathered(Features(self.sample(rows, "pool")), runner) as pool:
            # Workers read a store faster than they are sent it.
            whole = pool.rows == source.rows and runner.resources.in_process
            yield replace(self, source=pool if whole else source, pool=pool)

    @property
    def _generated(self) -> bool:
        """Then the first rows are a random sample, and no others need be made."""
        train = settings_of(self.model)["data"]["train"]
        return self.trained and isinstance(train, dict) and "generator" in train

    def was_fitted(self, last: int) -> bool:
        """Whether the filters up to the layer `last` were fitted on these very rows."""
        layers = self.model.layers[: last + 1]
        first = next((index for index, each in enumerate(layers) if each.filter), None)
        return first is not None and (self.trained or self.operator(first).was_fitted())

    def layer_index(self, layer: int | None) -> int:
        """By default, the first that filters."""
        layers = self.model.layers
        filters = [index for index, each in enumerate(layers) if each.filter]
        if not filters:
            raise InputError("No layer of this model has a filter. Give one of them a rank.")
        if layer is None:
            return filters[0]
        if not (isinstance(layer, Integral) and -len(layers) <= layer < len(layers)):
            raise InputError(
                f"There is no layer {layer!r}: the model has {len(layers)}, counted from 0."
            )
        if not layers[layer].filter:
            raise InputError(
                f"Layer {layer} has no filter. Choose from {some_of(map(str, filters))}."
            )
        return int(layer) % len(layers)

    def operator(self, layer: int | None, rows: int | None = None) -> LayerOperator:
        """Of one layer on at most `rows` rows, with the layers before it as they were fitted."""
        model, index = self.model, self.layer_index(layer)
        source = self.sample(rows, "rows")
        whole = source is self.source
        return LayerOperator(
            layer_task(model, index, self.code_folder),
            Features(source, model.maps_before(index)),
            self.runner,
            model.layers[index].filter if whole else None,
            # A correction changes what enters a layer, after its filter was found.
            vouched=self.trained and not model.correction,
        )


def layer_task(model: Model, index: int, code_folder: Path | None = None) -> LayerTask:
    """The task that would fit one of the model's layers again, at its rank and with its lift."""
    pipeline, layer = settings_of(model), model.layers[index]
    settings = pipeline["layers"][index]
    if ":" in (weights := settings["weights"]) and code_folder is None:
        raise InputError(
            f"Layer {index} weighs its rows with your own code, {weights!r}. Pass allow_code=True "
            "if you trust it."
        )
    lift = getattr(layer.lift, "lift", layer.lift)  # a convolution holds a dense one
    activation: str | UserFunction = getattr(lift, "activation", "relu")
    seeds = pipeline["seeds"]
    return LayerTask(
        index,
        LayerSettings.parse(settings, f"layers.{index}"),
        SolverSettings.parse(pipeline["solver"], "solver"),
        named_function(weights, code_folder or "."),
        activation,
        split_seed(seeds["lift"], "lift", index),
        split_seed(seeds["solver"], "solver", index),
        split_seed(seeds["rows"], "rows", "held out"),
        labels=model.intake.labels,
        after_kernel=index > 0 and pipeline["layers"][index - 1]["lift"] == "kernel",
        copies=_copies(model),
    ).like(layer)


def _copies(model: Model) -> int:
    return 1 + settings_of(model)["data"].get("flip", False)


def settings_of(model: Model) -> dict[str, Any]:
    if "settings" not in model.result:
        raise InputError("This model does not hold its settings. Give one from run or load.")
    return model.result["settings"]
