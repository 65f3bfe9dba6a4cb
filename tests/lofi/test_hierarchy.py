"""Hermite lifts, the noise edge and overlaps, through the whole engine."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import twin
import xarray
from samples import fit, quadratic_rows, write_store

import lofistream
from lofistream import InputError, LofiWarning

PIPELINE = Path(__file__).parents[2] / "pipelines/hierarchy.toml"
SMALL = {"data.train.dimension": 16, "data.train.rows_exponent": 3.4, "data.test_rows": 3000}
pytestmark = pytest.mark.filterwarnings("ignore:The best ridge penalty")


@pytest.mark.usefixtures("_many_lanes")
@pytest.mark.parametrize(
    ("degree", "route"), [(2, "matrix-free"), (3, "matrix-free"), (3, "dense")]
)
@pytest.mark.usefixtures("device")
def test_directions_of_hermite_features_match_the_formed_ones(degree, route, client):
    x, y = quadratic_rows(1500, 7)
    values, vectors = twin.top_pairs(twin.moments(twin.hermite(x, degree), y)[1], 3)
    for where in ({}, {"client": client}):
        lift = {"lift": "hermite", "degree": degree}
        found = lofistream.directions((x, y), 3, lift=lift, route=route, tolerance=1e-9, **where)
        np.testing.assert_allclose(found.eigenvalues, values, rtol=1e-9)
        np.testing.assert_allclose(found.vectors, vectors, atol=1e-6)


@pytest.mark.parametrize("route", ["dense", "matrix-free"])
@pytest.mark.usefixtures("device")
def test_a_network_of_hermite_layers_matches_its_twin(route, tmp_path):
    (x, y), (x_test, _) = quadratic_rows(2000, 6), quadratic_rows(50, 6, seed=1)
    layers = [
        {"lift": "hermite"},
        {"rank": 2, "whiten": "full", "lift": "hermite", "degree": 3},
        {"rank": 0},
    ]
    solver, data = {"route": route, "tolerance": 1e-10}, {"standardize": False}
    readout = {"kind": "polynomial", "degree": 3, "penalty": 1e-9}
    fit(tmp_path, (x, y), layers=layers, data=data, solver=solver, readout=readout)

    w = np.tanh((y - y.mean()) / y.std())
    z, z_test = twin.hermite(x, 2), twin.hermite(x_test, 2)
    basis = twin.filter_basis(z, w - w.mean(), 2)[1]
    whiten = twin.whitener(z @ basis, "full")
    z, z_test = (twin.hermite(whiten(a @ basis), 3) for a in (z, z_test))
    u = (w - w.mean()) @ z
    expected = np.polynomial.Polynomial.fit(z @ u, y, 3)(z_test @ u)
    model = lofistream.load(tmp_path / "out")
    np.testing.assert_allclose(model.transform(x_test, 1), z_test, atol=1e-6)
    np.testing.assert_allclose(model.predict(x_test), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("lift", "rows", "width"), [("hermite", 6000, 200), ({"width": 50_000}, 2400, 10)]
)
def test_wide_features_and_their_operator_are_never_formed(lift, rows, width):
    x, y = quadratic_rows(rows, width, dtype=np.float32)  # at least 480 MB of features
    tracemalloc.start()
    with pytest.warns(LofiWarning, match="did not converge"):
        found = lofistream.directions((x, y), 2, lift=lift, max_passes=2, memory="350MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.sizes["feature"] > 20_000
    assert peak < 220e6


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hierarchy")
    recipe = {"generator": "hierarchy", "dimension": 16, "rows_exponent": 3.4}
    lofistream.generate(recipe, folder / "train.zarr")
    lofistream.generate(recipe, folder / "test.zarr", test_rows=3000)
    return folder, lofistream.run(PIPELINE, folder / "out", set=SMALL)


def test_the_pipeline_recovers_the_hierarchy_and_refinement_is_what_does_it(learned):
    result = learned[1].result
    layer = result["layers"][1]
    assert layer["overlap"]["canonical"] > 0.99 > 0.9 > layer["spectral_overlap"]["canonical"]
    assert layer["refinement"]["kept"]
    assert result["test"]["mse"] < 0.01


def test_the_three_overlaps_match_their_definitions(learned):
    folder, model = learned
    truth = lofistream.truth(folder / "test.zarr")
    x = xarray.open_zarr(folder / "test.zarr", consolidated=False).x.values
    directions = truth.levels[0].directions
    true, layer = twin.hermite(x, 2) @ directions, model.layers[1]
    for name, basis in (
        ("overlap", layer.vectors),
        ("spectral_overlap", layer.filter.pairs.vectors),
    ):
        found = twin.hermite(x, 2) @ basis
        expected = {
            "subspace": twin.overlap(basis, directions),
            "pearson": (np.corrcoef(found.T, true.T)[:4, 4:] ** 2).sum() / 4,
            "canonical": twin.canonical_overlap(found, true),
        }
        assert model.result["layers"][1][name] == pytest.approx(expected, abs=1e-4)


def test_a_plain_store_without_the_truth_gives_the_same_model(learned, tmp_path):
    folder, generated = learned
    settings = {"layers.1.rank": 4}
    for role in ("train", "test"):
        stored = xarray.open_zarr(folder / f"{role}.zarr", consolidated=False)
        settings[f"data.{role}"] = write_store(tmp_path / role, stored.x.values, stored.y.values)
    plain = lofistream.run(PIPELINE, tmp_path / "out", set=settings)
    assert "overlap" not in plain.result["layers"][1]
    np.testing.assert_allclose(
        plain.layers[1].eigenvalues, generated.layers[1].eigenvalues, rtol=1e-4
    )
    assert plain.result["test"]["mse"] < 0.01


@pytest.mark.parametrize("seed", range(2))
def test_below_the_threshold_it_finds_nothing_and_says_so(seed, tmp_path):
    below = {
        "seed": seed,
        "data.train.dimension": 40,
        "data.train.rows_exponent": 2,
        "data.test_rows": 3000,
    }
    with pytest.warns(LofiWarning, match="Layer 1 found nothing"):
        result = lofistream.run(PIPELINE, tmp_path, set=below).result
    assert result["layers"][1]["significant"] == 0
    assert result["layers"][1]["overlap"]["canonical"] < 0.1
    assert result["test"]["mse"] > 0.9


def test_refinement_recovers_degree_3_from_inside_the_noise_edge(tmp_path):
    cubic = {"degree": 3, "dimension": 12, "rows_exponent": 3.7}
    settings = {f"data.train.{key}": value for key, value in cubic.items()}
    settings |= {"layers.0.degree": 3, "data.test_rows": 3000}
    result = lofistream.run(PIPELINE, tmp_path, set=settings).result
    assert result["layers"][1]["significant"] == 0
    assert result["layers"][1]["overlap"]["canonical"] > 0.9
    assert not result["warnings"]


@pytest.mark.filterwarnings("ignore:Layer 0 found nothing")
@pytest.mark.parametrize(("width", "gain", "significant"), [(200, 0.6, 0), (1, 5, 1)])
@pytest.mark.usefixtures("device")
def test_a_bulk_that_the_norms_have_moved_is_still_noise(width, gain, significant, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4000, width))
    y = gain * ((x**2).sum(1) - width) / np.sqrt(2 * width) + rng.standard_normal(len(x))
    layer = {"rank": 1, "linear": False, "null_draws": 19, "weights": "raw"}
    result = fit(tmp_path, (x, y), layers=[layer], data={"standardize": False}).result["layers"][0]
    assert result["significant"] == significant


def test_planning_for_d_1024_draws_no_teacher_and_no_row(monkeypatch):
    monkeypatch.delattr("lofistream.data.generators.hierarchy.Hierarchy._draw_truth")
    large = {"data.train.dimension": 1024, "data.train.rows_exponent": 2.5}
    route, plan = lofistream.plan(PIPELINE, set=large, memory="32GB").steps["layer 1"]
    one_column = 2 * 1024**2 * 1024**2.5
    assert route == "matrix-free"
    assert 300 * 64 < plan.estimate.operations / one_column < 450 * 64


def test_a_changed_refinement_keeps_nothing_stale(tmp_path):
    small = SMALL | {"data.train.rows_exponent": 3}
    results = [
        lofistream.run(PIPELINE, tmp_path, set=small | {"layers.1.refine": passes}).result
        for passes in (20, 0)
    ]
    assert results[0]["layers"][1]["refinement"]["passes"] <= 20
    assert results[1]["layers"][1]["overlap"] == pytest.approx(
        results[0]["layers"][1]["spectral_overlap"], abs=1e-3
    )
    assert {p.stem for p in (tmp_path / "model").iterdir()} == set(results[1]["stages"])
    assert json.loads((tmp_path / "result.json").read_text()) == results[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers.0.width": 10}, "Remove width"),
        ({"layers.0.degree": 4}, "less than or equal to 3"),
        ({"layers.1.refine": 3}, "at least 10"),
        ({"layers.1.rank": "= dd"}, "Did you mean 'd"),
        ({"layers.1.rank": "= d ^ d ^ d ^ d"}, "cannot compute"),
        ({"layers.1.rank": "= d.real.foo"}, "cannot compute"),
        ({"layers.1.rank": "= sqrt(d + 1)"}, "integer"),
        ({"readout.kind": "polynomial"}, "use ridge"),
    ],
)
def test_bad_settings_name_their_fix(settings, message):
    with pytest.raises(InputError, match=message):
        lofistream.plan(PIPELINE, set=settings)
