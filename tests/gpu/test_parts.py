"""Every feature map, statistic and generator gives on the device what it gives on the host."""

import inspect
import pkgutil
from importlib import import_module

import numpy as np
import pytest

import lofistream
from lofistream.arrays.device import map_arrays, on_gpu, to_device, to_host
from lofistream.arrays.tile import Tile
from lofistream.data.generators.base import Draw
from lofistream.data.generators.recipes import RECIPES, parse_recipe
from lofistream.data.labels import Labels
from lofistream.data.trees import content_digest
from lofistream.engine.passes import Statistic
from lofistream.engine.snapshots import load_snapshot, save_snapshot
from lofistream.engine.table_scan import _Summed
from lofistream.features.activations import ACTIVATIONS
from lofistream.features.affine import Cast, Project, Standardize
from lofistream.features.backward import Align, Backward, Reread
from lofistream.features.base import FeatureMap
from lofistream.features.convolution import ConvLift, Patches, SamplePositions
from lofistream.features.draws import HoldOut, NullWeights
from lofistream.features.hermite import HermiteLift
from lofistream.features.lift import RandomLift
from lofistream.features.link import Link
from lofistream.features.logistic import CurvatureWeights
from lofistream.features.nystrom import KernelLift, Landmarks
from lofistream.features.polynomial import Polynomial
from lofistream.features.positions import InSlabs, Normalize, PerPosition, Pool
from lofistream.features.reversible import DenseLift, Weights
from lofistream.features.reversible_positions import Convolving, Flattening
from lofistream.features.structured import StructuredLift
from lofistream.features.views import View
from lofistream.features.weights import ClassWeights, Weigh
from lofistream.lofi.outputs import Losses, Predictions, Probabilities, Pull, Scores, Targets
from lofistream.pipeline.overlaps import _Beside
from lofistream.sums.classes import ClassFanIn, ClassFanOut, ClassMoments, ClassQuadratics
from lofistream.sums.crosses import Cross, Squares
from lofistream.sums.fans import FanIn, FanOut
from lofistream.sums.gradients import Gradient
from lofistream.sums.moments import Linear, MeanSquare, Product, Quadratic, Trace
from lofistream.sums.positions import OverPositions, OverSlabs
from lofistream.sums.residuals import Residuals
from lofistream.sums.rows import BadRows, Collect, Distinct
from lofistream.sums.spread import Covariance, Spread
from lofistream.user_code import UserFunction

pytestmark = pytest.mark.gpu
ROWS, WIDTH = 203, 7
_RNG = np.random.default_rng(0)


def normal(*shape):
    return _RNG.standard_normal(shape, np.float32)


TILE = Tile(
    40,
    {
        "x": normal(ROWS, WIDTH),
        "y": _RNG.integers(0, WIDTH, ROWS).astype(float),
        "w": normal(ROWS, 1).astype(float),
        "target": normal(ROWS, WIDTH).astype(float),
        "input0": normal(ROWS, WIDTH),
        "filtered0": normal(ROWS, 4),
        "held": normal(ROWS) > 1,
        "spoilt": np.array([0, np.nan, 1, -np.inf, 1e38], np.float32)[np.arange(ROWS) % 5],
    },
)
LABELS = Labels((), tuple("abcdefg"))
VIEWS = {View(): WIDTH, HermiteLift(WIDTH, 2): 28, HermiteLift(WIDTH, 3): 84}
KERNELS = [KernelLift(Landmarks.of(normal(5, WIDTH), a, 3.0, 0.5)).extended() for a in ACTIVATIONS]
WEIGHTS = Weights(normal(WIDTH, 4), normal(4, WIDTH) / 5, 1.0, np.ones(4, bool))
DENSE = DenseLift(None, "relu", 1.0), DenseLift(normal(WIDTH), "square", 0.5)
PULLS = [
    Pull(LABELS, np.ones(WIDTH)),
    Pull(LABELS, Scores(normal(WIDTH), normal(WIDTH, WIDTH), np.ones(WIDTH)), logistic=True),
]
MAPS = [
    Cast("float64"),
    Standardize(normal(WIDTH).astype(float), normal(WIDTH).astype(float), "float32"),
    *(view.projection(normal(width, 3)) for view, width in VIEWS.items()),
    *(RandomLift(normal(WIDTH, 9), normal(9), name, 0.5) for name in ACTIVATIONS),
    RandomLift(normal(WIDTH, 9), None, UserFunction("numpy:cos"), 0.5),
    HermiteLift(WIDTH, 2),
    HermiteLift(WIDTH, 3),
    *PULLS,
    Backward(DENSE, (WEIGHTS, WEIGHTS), PULLS[0], normal(WIDTH, WIDTH)),
    Reread(0, DENSE[0], WEIGHTS, np.array([3, 1])),
    *KERNELS,
    KERNELS[0].projection(normal(5, 2)),
    StructuredLift(normal(3, 2, 128) / 12, WIDTH, 200, normal(200), "tanh", 0.5),
    Polynomial(3),
    Weigh("tanh", 1.0, 2.0, 0.1),
    Weigh(UserFunction("numpy:sinc")),
    Weigh("tanh", np.ones(1), np.ones(1), np.ones(1), normal(1, 2).astype(float)),
    ClassWeights(*normal(2, WIDTH).astype(float)),
    *(HoldOut(3, 0.3, copies) for copies in (1, 2)),
    NullWeights(3, normal(50).astype(float), 0.1, np.arange(4.0)),
    Targets(LABELS),
    Scores(normal(WIDTH), normal(WIDTH, 2), np.ones(2)),
    Predictions(LABELS),
    Losses(LABELS),
    Losses(LABELS, logistic=True),
    Probabilities(),
    *(CurvatureWeights(normal(WIDTH, n), np.ones(n)) for n in (1, 3)),
    _Beside("beside", (Project(normal(WIDTH, 2)),)),
]
SIGNS, LINK = np.array([0.0, 1, -1]), Link(0.1, 2.0, normal(11).astype(float))
STATISTICS = [
    *(kind(view=view) for kind in (Linear, Trace) for view in VIEWS),
    *(MeanSquare("x", view) for view in VIEWS),
    *(Product(normal(width, 3), view) for view, width in VIEWS.items()),
    *(Residuals(normal(n, 3) / n, SIGNS, 0.2, LINK, 3, 2, view) for view, n in VIEWS.items()),
    *(FanOut(normal(width, 3), 1, view) for view, width in VIEWS.items()),
    *(FanIn(normal(1, width, 3), view) for view, width in VIEWS.items()),
    *(ClassFanOut(normal(width, 3), WIDTH, view) for view, width in VIEWS.items()),
    *(ClassFanIn(normal(WIDTH, width, 3), view) for view, width in VIEWS.items()),
    ClassQuadratics(WIDTH, WIDTH),
    *(Gradient(normal(WIDTH, WIDTH), np.ones(WIDTH), logistic) for logistic in (False, True)),
    *(Cross("x", "filtered0", block) for block in (None, normal(4, 2))),
    Squares("x", normal(WIDTH, 2)),
    Quadratic(),
    Spread(),
    Covariance(("x", "target"), "float32"),
    Covariance(("x",), "float64"),
    Collect("x"),
    BadRows("spoilt"),
    Distinct(5),
]
# These see x as maps [row, height, width, channel].
IMAGES = TILE.updated(x=normal(ROWS, 5, 6, 2))
CONVOLUTIONS = [
    ConvLift(
        RandomLift(normal(12, 4), normal(4), name, 0.5),
        Patches((5, 6), (3, 2), (1, 2), padding),
        Pool((2, 1), kind),
    )
    for name, padding, kind in (("relu", "same", "max"), ("gelu", "valid", "mean"))
]
PATCHES, POOL = Patches((2, 3), (3, 2), (1, 1), "same"), Pool((2, 1), "max")
AFTER_FILTER = Pool((2, 2), "max"), Normalize()
LAYERS = (
    Convolving(DENSE[0], (5, 6), AFTER_FILTER, PATCHES, POOL, PATCHES.table(POOL.window)),
    Flattening(DENSE[0], (1, 3), ()),
)
LAYER_WEIGHTS = tuple(
    Weights(normal(inputs, 4), normal(4 * taps, WIDTH) / 5, 1.0, np.ones(4, bool))
    for inputs, taps in ((2, 6), (WIDTH, 3))
)
SPATIAL = [
    Backward(LAYERS, LAYER_WEIGHTS, PULLS[0], normal(WIDTH, WIDTH), lowest=0),
    Align("x", LAYERS[0]),
    Align("x", LAYERS[1], LAYERS[0]),
    *CONVOLUTIONS,
    *(Pool((2, 4), kind) for kind in ("max", "mean")),
    *(SamplePositions(3, 1, lift) for lift in (None, CONVOLUTIONS[0])),
    Normalize(),
    PerPosition(Project(normal(2, 3))),
    InSlabs((CONVOLUTIONS[0], Normalize())),
]
MAPS += SPATIAL
STATISTICS.append(OverPositions((Linear(), Quadratic(), Spread()), (CONVOLUTIONS[0],), 6))
STATISTICS.append(OverSlabs((Cross("x", "x"), Squares("x", normal(4, 2))), (CONVOLUTIONS[0],)))
GENERATORS = [
    {"generator": "planted", "dimension": 9, "strengths": [1, -0.5], "noise": 0.1},
    {"generator": "planted", "dimension": 300, "strengths": [1], "link": "numpy:sinc"},
    {"generator": "hierarchy", "dimension": 20, "link": "relu"},
    {"generator": "hierarchy", "dimension": 9, "degree": 3, "widths": [4, 2]},
    {"generator": "random-hierarchy", "vocabulary": 5, "synonyms": 3, "depth": 3},
]


def name_of(part):
    return type(part).__name__


def tile_for(part):
    spatial = isinstance(part, OverSlabs) or any(part is each for each in SPATIAL)
    return IMAGES if spatial else TILE


def arrays_in(value):
    found = []
    map_arrays(lambda array: found.append(array) or array, value)
    return found


def assert_same(on_device, on_host):
    for found, expected in zip(arrays_in(to_host(on_device)), arrays_in(on_host), strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if found.dtype.kind == "f":
            size = np.abs(expected[np.isfinite(expected)]).max()
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * size)
        else:
            np.testing.assert_array_equal(found, expected)


def test_no_map_statistic_or_generator_is_missing_here():
    for module in pkgutil.walk_packages(lofistream.__path__, "lofistream."):
        if not module.name.endswith("__main__"):
            import_module(module.name)
    kinds = [FeatureMap, Statistic]
    for kind in kinds:
        kinds += kind.__subclasses__()
    ours = {k for k in kinds if k.__module__.startswith("lofistream") and not inspect.isabstract(k)}
    ours.remove(_Summed)  # of a table's text, which never leaves the host
    assert ours == set(map(type, MAPS + STATISTICS))
    assert set(RECIPES) == {recipe["generator"] for recipe in GENERATORS}


@pytest.mark.parametrize("feature_map", MAPS, ids=name_of)
def test_a_map_agrees_with_the_host_and_leaves_its_tile_alone(feature_map):
    given = tile_for(feature_map)
    placed, tile = to_device((feature_map, given), "cuda")
    mapped = placed(tile)
    assert all(on_gpu(array) for name, array in mapped.arrays.items() if name != "prediction")
    assert_same(mapped, feature_map(given))
    assert_same(tile, given)


@pytest.mark.parametrize("statistic", STATISTICS, ids=name_of)
def test_a_statistic_agrees_with_the_host(statistic):
    def total(statistic, tile):
        first, second, third = tile.split(70)
        lanes = statistic.add(statistic.add(None, first), second), statistic.add(None, third)
        result = statistic.finish(statistic.merge(*map(statistic.seal, lanes)), ROWS)
        # Below their diagonals, triangles hold whatever the device's product left there.
        return (result.moment(3), result.pooled()) if isinstance(result, ClassMoments) else result

    given = statistic, tile_for(statistic)
    with np.errstate(all="ignore"):
        found, expected = total(*to_device(given, "cuda")), total(*given)
    assert_same(found, expected)
    assert arrays_in(expected) or found == expected


@pytest.mark.parametrize("statistic", STATISTICS, ids=name_of)
def test_a_partial_sum_comes_back_from_a_checkpoint_unchanged(statistic, tmp_path):
    placed, tile = to_device((statistic, tile_for(statistic)), "cuda")
    with np.errstate(all="ignore"):
        saved = placed.seal(placed.add(None, tile))
    save_snapshot(tmp_path, [saved])
    (loaded,) = load_snapshot(tmp_path)
    assert type(loaded) is type(saved)
    assert [on_gpu(array) for array in arrays_in(loaded)] == list(map(on_gpu, arrays_in(saved)))
    assert content_digest(loaded) == content_digest(saved)


def test_every_map_and_statistic_names_its_checkpoints_differently():
    assert len(set(map(content_digest, MAPS + STATISTICS))) == len(MAPS + STATISTICS)


@pytest.mark.parametrize("role", ["train", "test"])
@pytest.mark.parametrize("recipe", GENERATORS, ids=lambda recipe: recipe["generator"])
def test_a_generator_makes_the_hosts_rows_on_the_device(recipe, role):
    source = parse_recipe({**recipe, "rows": 2000}, "").source(Draw(1, 2**63 - 5, 2000, role))
    rows = source.near("cuda").reader()(17, 1200)
    assert all(map(on_gpu, rows.values()))
    assert_same(rows, source.reader()(17, 1200))
    assert_same(source.only("y").near("cuda").reader()(17, 1200), to_host({"y": rows["y"]}))
