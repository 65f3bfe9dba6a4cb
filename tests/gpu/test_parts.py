"""Every feature map, statistic and generator gives on the device what it gives on the host."""

import inspect
import pkgutil
from importlib import import_module

import numpy as np
import parts
import pytest

import lofistream
from lofistream.arrays.device import arrays_in, on_gpu, to_device, to_host
from lofistream.data.generators.base import Draw
from lofistream.data.generators.recipes import RECIPES, parse_recipe
from lofistream.data.trees import content_digest
from lofistream.engine.passes import Statistic
from lofistream.engine.snapshots import load_snapshot, save_snapshot
from lofistream.engine.table_scan import _Summed
from lofistream.features.base import FeatureMap
from lofistream.sums.classes import ClassMoments

pytestmark = pytest.mark.gpu
AREAS = [import_module(f"parts.{module.name}") for module in pkgutil.iter_modules(parts.__path__)]
MAPS, STATISTICS, GENERATORS = (
    [part for area in AREAS for part in getattr(area, kind, ())]
    for kind in ("MAPS", "STATISTICS", "GENERATORS")
)


def name_of(part):
    return type(part).__name__


def tile_for(part):
    for area in AREAS:
        if any(part is own for own in getattr(area, "MAPS", []) + getattr(area, "STATISTICS", [])):
            return area.TILE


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
        result = statistic.finish(statistic.merge(*map(statistic.seal, lanes)), parts.ROWS)
        # Below their diagonals, triangles hold whatever the device's product left there.
        return (result.moment(3), result.pooled()) if isinstance(result, ClassMoments) else result

    given = statistic, tile_for(statistic)
    with np.errstate(all="ignore"):
        found, expected = total(*to_device(given, "cuda")), total(*given)
    assert_same(found, expected)
    assert list(arrays_in(expected)) or found == expected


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
