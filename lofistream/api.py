"""Moments and directions of data exactly as given: nothing is centred or scaled unless asked."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any, Literal

import numpy as np
import xarray

from lofistream.data.labels import Encoded, Labels
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream, run_once
from lofistream.errors import InputError, LofiWarning, suggest
from lofistream.features.affine import Cast, working_dtype
from lofistream.features.weights import Table, Weigh
from lofistream.lofi.labelling import fit_weights
from lofistream.lofi.layers.filter import Filter, find_filter
from lofistream.lofi.layers.routes import check_rank, choose_route
from lofistream.lofi.layers.task import LayerTask
from lofistream.lofi.rank.noise import NoiseTask
from lofistream.lofi.settings import LayerSettings, SolverSettings, WeightsName
from lofistream.lofi.tensor_cores import Precision, tensor_core_rule
from lofistream.naming import split_seed
from lofistream.settings import Natural, Settings
from lofistream.sums.contrasts import Contrasts
from lofistream.sums.moments import Linear, Quadratic
from lofistream.user_code import named_function

_WHERE = [field.name for field in fields(Execution)]


class _Options(Settings):
    """The keywords of `moments`, apart from those of `Execution`."""

    x: str = "x"
    y: str = "y"
    absent: Literal["error", "fill"] = "error"
    precision: Precision = "auto"
    weights: WeightsName = "raw"
    center: bool = False
    lift: dict[str, Any] | str | None = None
    seed: Natural = 0


def moments(data: Any, **options: Any) -> xarray.Dataset:
    """linear[feature] = Ê[y x] and quadratic[feature, feature2] = Ê[y x xᵀ], in one pass.

    `data` is a store's path, an xarray Dataset, or a pair (x, y) of NumPy, CuPy or Dask arrays.
    Rows are flattened. With y[sample, label], both gain a leading axis `label`.

    x, y: the arrays' names in a store or Dataset.
    weights, center: put "tanh" of y, or "module:function" of it, in its place; subtract the mean.
    lift, seed: first lift x, with a layer's keys: lift={"width": 2000}, lift="hermite" or
        lift={"lift": "hermite", "degree": 3}.
    precision: of the products; float32 by default, unless x needs float64. On a GPU, "tf32"
        is several times faster and keeps about three digits of each term.
    absent: "fill" reads a store's absent chunks as its fill value.
    client, cluster, memory, ...: where to run; see `Execution`.
    """
    with _weighted(data, options, "moments") as (features, weigh, runner, asked):
        features = features.weighted(weigh)
        labels = features.fields["w"].width
        rounded = asked.precision == "tf32" and runner.resources.device == "cuda"
        work = Pass((Linear(), *map(Quadratic, range(labels))), tensor_cores=rounded)
        linear, *quadratic = run_once(features, work, runner, "summing the moments")
    axes: tuple[str, ...] = ("label",) if features.fields["y"].shape else ()
    matrices = np.stack(quadratic) if labels > 1 else quadratic[0][None]
    return xarray.Dataset(
        {
            "linear": ((*axes, "feature"), linear if axes else linear[0]),
            "quadratic": ((*axes, "feature", "feature2"), matrices if axes else matrices[0]),
        },
        attrs={"rows": features.rows, **runner.progress.effort.since()},
    )


def directions(
    data: Any,
    rank: int,
    *,
    order: str | None = None,
    route: str = "auto",
    tolerance: float | None = None,
    max_passes: int = 200,
    block: int | None = None,
    null_draws: int = 0,
    **options: Any,
) -> xarray.Dataset:
    """The leading eigenpairs of C = Ê[y x xᵀ], by "magnitude" or the "largest" algebraic value.

    Returns vectors[feature, direction], eigenvalues and residuals ‖C v − λ v‖, with the attributes
    converged, resolved, numerical_rank, passes, route and tensor_cores. By default directions
    inside the noise bulk are not resolved from each other; a `tolerance` resolves every one to that
    share of its eigenvalue. `route` is "dense", "matrix-free" or "auto". On a GPU, TF32 is used
    and checked unless precision="float32". Other keywords are as for `moments`.

    With y[sample, label], the vectors are those of M = Σ_a C_a², and the eigenvalues M's roots.

    weights="learned" estimates the best weights from the rows, and takes the "largest" values.
    null_draws=19 tests each direction against null labels, at 5%. It adds p_values and edges, and
    the attributes significant (how many leading directions are real) and noise_edge.
    """
    learned = str(options.get("weights")).strip().lower() == "learned"
    keys: dict[str, Any] = {"rank": rank, "linear": False, "null_draws": null_draws}
    keys |= {"order": order} if order else {}
    keys |= {"weights": "learned", "center": options.get("center", False)} if learned else {}
    if learned and null_draws:
        raise InputError(
            "Learned weights have seen the labels, so null_draws needs rows that are held out. "
            "Use a pipeline's layer, which does that."
        )
    if (layer := LayerSettings.parse(keys, "directions")).rank == "auto":
        raise InputError(
            'directions has no prediction for rank="auto" to serve. Give a generous rank, and '
            "null_draws=19 to count the significant directions."
        )
    solver = SolverSettings.parse(
        {"route": route, "tolerance": tolerance, "max_passes": max_passes, "block": block},
        "directions",
    )
    with _weighted(data, options, "directions") as (features, weigh, runner, asked):
        check_rank(layer.given_rank, features.fields["x"].width, features.rows, "rank")
        seed, rule = (
            split_seed(asked.seed, "solver", 0),
            tensor_core_rule(asked.precision, solver.tolerance),
        )
        labels = features.fields["y"].width
        if labels > 1 and layer.order != "magnitude":
            key = 'weights="learned"' if learned else "order"
            raise InputError(f"{key} needs one label a row, but y has {labels}. Remove it.")
        contrasts = Contrasts(labels) if labels > 1 else None
        if learned:
            weigh = _learned(features, layer.given_rank, solver, seed, runner)
        chosen = choose_route(
            features, layer, solver, seed, runner.resources, rule, contrasts=contrasts
        )
        runner.progress.expect(chosen.plan.estimate.seconds)

        def solve(driver: Runner) -> Filter:
            with Stream(chosen.features.weighted(weigh), chosen.plan, driver) as stream:
                found = find_filter(stream, chosen, layer, driver.progress, "directions")
            if not layer.null_draws:
                return found
            driver.progress.step("directions: finding the noise edge from null labels")
            how = (layer.null_draws, layer.order, split_seed(seed, "null"))
            noise, pairs = NoiseTask(*how, tensor_cores=found.tensor_cores), found.pairs
            test = noise.test(features, weigh, pairs.values, pairs.vectors, driver, contrasts)
            return found.tested(test)

        found = runner.drive(solve)
    if doubt := found.doubt("The solver", "max_passes"):
        warnings.warn(doubt, LofiWarning, stacklevel=2)
    pairs = found.pairs
    dataset = xarray.Dataset(
        {
            "vectors": (("feature", "direction"), pairs.vectors),
            "eigenvalues": ("direction", pairs.values),
            "residuals": ("direction", pairs.residuals),
        },
        attrs={
            "rows": features.rows,
            "converged": pairs.converged,
            "resolved": pairs.resolved,
            "numerical_rank": pairs.numerical_rank,
            "passes": found.passes,
            "route": found.route,
            "tensor_cores": found.tensor_cores,
            **runner.progress.effort.since(),
        },
    )
    if test := found.significance:
        dataset.update({key: ("direction", getattr(test, key)) for key in ("p_values", "edges")})
        dataset.attrs |= {"significant": test.count, "noise_edge": test.edge}
    return dataset


def _learned(
    features: Features, rank: int, solver: SolverSettings, seed: int, runner: Runner
) -> Weigh:
    from lofistream.multiindex.eigenvectors.weight_learning import (
        Learning,
    )  # SciPy's solvers are slow to import

    labels = Labels(features.fields["y"].shape)
    encoded = Features(Encoded(features.source, labels), features.maps)
    learning = Learning.for_filter(rank, labels, solver, seed)
    return Weigh(Table(*runner.drive(partial(learning.table, encoded))))


@contextmanager
def _weighted(
    data: Any, options: dict[str, Any], caller: str
) -> Iterator[tuple[Features, Weigh, Runner, _Options]]:
    """The features, their weights, a runner, and the other keywords."""
    execution = Execution(**{key: options.pop(key) for key in _WHERE if key in options})
    for key in options.keys() - _Options.model_fields.keys():
        known = [
            *_Options.model_fields,
            *_WHERE,
            *SolverSettings.model_fields,
            "order",
            "null_draws",
        ]
        raise InputError(f"{caller} has no keyword {key!r}. {suggest(key, set(known) - {key})}")
    asked = _Options.parse(options, caller)
    source = open_data(data, asked.x, asked.y, absent=asked.absent)
    y = source.fields["y"]
    if y.dtype.kind not in "biuf":
        raise InputError(f"{caller} multiplies by y, but y holds text. Give numbers, such as ±1.")
    if asked.weights == "auto":
        raise InputError(f'{caller} does not guess the task. Give weights="raw" or "tanh".')
    features = Features(
        source, (Cast(working_dtype(source.fields["x"].dtype, asked.precision).name),)
    )
    with execution.runner(source.device) as runner:
        if asked.lift is not None:
            keys = {"lift": asked.lift} if isinstance(asked.lift, str) else asked.lift
            settings = LayerSettings.parse({**keys, "rank": None}, f"{caller}: lift")
            activation, seed = (
                named_function(settings.activation),
                split_seed(asked.seed, "lift", 0),
            )
            task = LayerTask(0, settings, SolverSettings(), "raw", activation, seed, 0)
            features = features.then(*task.fit(features, runner).maps)
        later = (caller, asked.weights) == ("directions", "learned")
        weights = "raw" if later else named_function(asked.weights)
        weigh = fit_weights(source, weights, asked.center, runner)
        yield features, weigh, runner, asked
