import tracemalloc

import numpy as np
import pytest
import twin
from diagnosed import fitted, uneven_rows
from samples import fit

from lofistream import Execution, InputError, diagnostics
from lofistream.data.labels import Encoded
from lofistream.data.selection import Subset
from lofistream.diagnostics.emerging.refits import _Refits
from lofistream.diagnostics.emerging.single_rows import SingleRows
from lofistream.diagnostics.emerging.spiked import Spiked, half_point
from lofistream.diagnostics.subject import Subject
from lofistream.diagnostics.survey import survey
from lofistream.engine.checkpoints import Checkpoints
from lofistream.engine.inputs import open_data
from lofistream.naming import split_seed
from lofistream.pipeline.folders.folder import CHECKPOINTS
from lofistream.pipeline.studies.opened import opened

PLAIN = {"rank": 4, "linear": False}


def directions(z, y, count):
    rows = z.reshape(-1, z.shape[-1])
    y = np.repeat(y, len(rows) // len(y), axis=0)
    if y.ndim > 1:
        return twin.vector_filter(rows, y, count)[2]
    return twin.top_pairs(twin.moments(rows, y - y.mean())[1], count)[1]


def resampled_overlap(z, y, rows, count, draws=40):
    """With replacement, so that the reference is the population."""
    rng, reference = np.random.default_rng(0), directions(z, y, count)
    found = [directions(z[i], y[i], count) for i in rng.integers(0, len(y), (draws, rows))]
    return ((np.array(found) * reference).sum(axis=1) ** 2).mean(axis=0)


def test_the_published_size_and_ours_on_the_isotropic_oracle():
    x = np.random.default_rng(0).standard_normal((30_000, 100), np.float32)
    y = np.sign(abs(x[:, 0]) - 0.6745)
    model = fitted(x, y, PLAIN)
    found = diagnostics.emergence(model, (x, y), directions=2, draws=16)
    assert found.eigenvalue[0] == pytest.approx(0.857, abs=0.02)
    # The sample's λ₁ is a little above 1, which the published formula squares.
    assert found.effective_dimension[0] == pytest.approx(50, rel=0.1)
    assert found.published_rows[0] == pytest.approx(68, rel=0.2)
    assert found.predicted_rows[0] == pytest.approx(388, rel=0.1)  # where 0.28 and 0.71 cross ½
    assert found.trusted.values.tolist() == [True, False]
    sizes = 68 * np.array([2, 4, 8, 16])
    measured = diagnostics.measured_emergence(model, (x, y), directions=1, sizes=sizes, draws=6)
    np.testing.assert_allclose(measured.overlap[0], [0.03, 0.28, 0.71, 0.86], atol=0.13)
    assert measured.overlap_rows[0] == pytest.approx(388, rel=0.25)


def test_a_lone_spike_follows_the_bbp_curve():
    one = np.ones((1, 1))
    spiked = Spiked(2 * one, np.zeros((1, 1, 1, 1)), 400 * one[None], 400, one, 1)
    found = [spiked.agreement(n, 1)[:, 0] for n in (50, 100, 200, 400)]
    np.testing.assert_allclose(found, np.repeat([[0], [0], [0.5], [0.75]], 3, axis=1))


def test_a_lone_spike_of_several_contrasts_follows_the_rectangular_curve():
    """With p × Kp noise of variance 1/K per entry and side, and the singular value x."""
    one, count = np.ones((1, 1)), 4
    moments, coupling = np.ones((count, 1, 1)), np.full((count, 1, 1), 100)
    spiked = Spiked(4 * one, 0 * moments[None], coupling, 400, one, 1, "magnitude", moments, count)
    squares = np.array([40, 100, 200, 400]) / 100  # x², in units of the noise
    expected = (1 - (1 + squares) / (squares * (squares * count + 1))) * (squares**2 > 1 / count)
    found = [spiked.agreement(round(100 * each), 1)[0, 0] for each in squares]
    np.testing.assert_allclose(found, expected)


def test_single_rows_give_the_closed_form_for_weights_of_one_size():
    """For w = ±1, γ = d/n and eigenvalue a, the root solves u a = γ (1 − u²)."""
    value, rows, ratio = 0.8, 500, 0.2
    squares = np.array([[1 - value, 1 + value]]) / 2
    single = SingleRows(np.array([-1, 1]), np.full(2, 0.5), squares, 1, ratio * rows, "magnitude")
    u = max(np.roots([ratio, value, -ratio]))
    falling = ratio / u**2 - (1 + u**2) / (1 - u**2) ** 2
    overlap = falling / (falling + (1 + u**2 + 2 * value * u) / (1 - u**2) ** 2)
    assert single.overlaps(np.array([value]), rows) == pytest.approx(overlap, rel=0.01)
    assert single.overlaps(np.array([value]), rows / 3) == 0


def test_a_direction_that_few_rows_carry_waits_for_them():
    x, y = uneven_rows(2000, 6)
    x[:, 5] = 0
    x[np.flatnonzero(y > 0)[:4], 5] = 40
    found = diagnostics.emergence(fitted(x, y, PLAIN), (x, y), directions=1, draws=64)
    assert found.predicted_rows.item() == pytest.approx(np.log(2) * 2000 / 4, rel=0.4)


def test_heavy_tailed_weights_delay_a_direction_as_predicted():
    x = np.random.default_rng(0).standard_normal((8000, 30))
    y = x[:, 0] ** 2
    model = fitted(x, y, PLAIN | {"weights": "raw"})
    rows = diagnostics.emergence(model, (x, y), directions=1, draws=16).predicted_rows.item()
    assert resampled_overlap(x, y, round(rows), 1) == pytest.approx(0.5, abs=0.1)


def test_many_classes_delay_a_direction_as_predicted():
    """Each class has about as few rows as there are features, so its noise is far from Gaussian."""
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((8000, 70), np.float32), rng.integers(0, 6, 8000)
    x[:, 0] *= np.where(y % 2, 1.38, 0.3)
    found = diagnostics.emergence(fitted(x, y, PLAIN), (x, y), directions=1, draws=4)
    overlap = resampled_overlap(x, np.eye(6)[y], round(found.predicted_rows.item()), 1, draws=20)
    assert overlap == pytest.approx(0.5, abs=0.12)


def test_a_tie_delays_each_direction_but_not_their_span():
    noise = np.random.default_rng(0).standard_normal((200, 1, 3, 3))
    noise += noise.transpose(0, 1, 3, 2)
    spiked = Spiked(np.diag([1, -1, 0.0]), noise, np.zeros((1, 3, 3)), 0, np.eye(3), 0)
    overlap, _, captured = spiked.agreement(1e4, 2)
    np.testing.assert_allclose([overlap, captured], [[0.5, 0.5], [1, 1]], atol=0.02)


@pytest.mark.parametrize("width", [12, 70])
def test_the_published_size_is_its_formula_in_any_unit_of_y(width):
    x, y = uneven_rows(3000, width)
    y = 5 * y + x[:, 0]
    found = diagnostics.emergence(
        fitted(x, y, PLAIN | {"weights": "raw"}), (x, y), directions=2, draws=2
    )
    values, vectors = twin.top_pairs(twin.moments(x, y - y.mean())[1], 2)
    for k in range(2):
        residual = x - x @ vectors[:, :k] @ vectors[:, :k].T
        sizes = np.linalg.eigvalsh(residual.T @ residual / len(x))
        dimension = (sizes / (sizes + sizes[-1])).sum()
        expected = dimension, y.var() * (sizes[-1] / values[k]) ** 2 * dimension
        ours = found.effective_dimension[k], found.published_rows[k]
        np.testing.assert_allclose(ours, expected, rtol=1e-9 if width == 12 else 0.02)


@pytest.mark.parametrize("kind", ["dense", "maps", "classes"])
def test_the_predicted_curve_is_what_resampling_gives(kind):
    x, y = uneven_rows(4000, 50 if kind == "dense" else 10)
    labels, layer = y, PLAIN
    if kind == "maps":  # positions that are nearly copies are worth no more than one
        x = x[:, None] + 0.1 * np.random.default_rng(1).standard_normal((4000, 3, 10))
        layer = PLAIN | {"filter_pool": 3}
    if kind == "classes":
        y = np.where(abs(x[:, 2]) > 0.8, 2, y > 0)
        labels = np.eye(3)[y]
    found = diagnostics.emergence(fitted(x, y, layer), (x, y), directions=2, draws=32)
    for rows in (64, 512):
        expected = resampled_overlap(x, labels, rows, 2)
        np.testing.assert_allclose(found.overlap.interp(n=rows), expected, atol=0.15)


def test_few_rows_lack_most_of_many_classes():
    x = np.random.default_rng(0).standard_normal((1500, 4))
    y = np.round(4 * x[:, 0]).astype(int)
    z = np.hstack([x, abs(x[:, :1] - [-1, 0, 1])])
    found = diagnostics.emergence(fitted(z, y.astype(str), PLAIN), (z, y.astype(str)), draws=16)
    expected = resampled_overlap(z, (y[:, None] == np.unique(y)) * 1.0, 16, 3, draws=30)
    np.testing.assert_allclose(found.overlap.sel(n=16)[:3], expected, atol=0.2)


@pytest.mark.parametrize("earlier", ["fixed", "refit"])
def test_measured_agreement_is_that_of_plain_refits(earlier):
    x, y = uneven_rows(400, 8)
    layers = {"rank": 2, "width": 12}, {"rank": 2}
    model = fitted(x, y, *layers)
    how = {"directions": 2, "sizes": [50, 200], "draws": 2, "earlier": earlier}
    found = diagnostics.measured_emergence(model, (x, y), layer=1, **how)
    reference, own = model.layers[1].vectors, model.transform(x, layer=0)
    overlaps, correlations, captured = np.zeros((3, 2, 2, 2))  # [direction, size, draw]
    for size, draw in np.ndindex(2, 2):
        seed, source = split_seed(0, "subset", draw), open_data((x, y))
        rows = Subset(source, how["sizes"][size], seed).holds(0, 400)
        held = ~Subset(source, 300, seed).holds(0, 400)
        z = own if earlier == "fixed" else fitted(x[rows], y[rows], *layers).transform(x, layer=0)
        vectors = directions(z[rows], y[rows], 2)
        overlaps[:, size, draw] = (vectors * reference).sum(axis=0) ** 2
        captured[:, size, draw] = ((vectors.T @ reference) ** 2).sum(axis=0)
        pairs = np.corrcoef(z[held] @ vectors, own[held] @ reference, rowvar=False)
        correlations[:, size, draw] = pairs.diagonal(2) ** 2
    np.testing.assert_allclose(found.overlap, overlaps.mean(axis=2), atol=1e-6)
    np.testing.assert_allclose(found.correlation, correlations.mean(axis=2), atol=1e-6)
    np.testing.assert_allclose(found.captured, captured.mean(axis=2), atol=1e-6)
    np.testing.assert_allclose(found.overlap_error, np.ptp(overlaps, axis=2) / 2, atol=1e-6)
    ordered = np.sort(overlaps, axis=0)[::-1].mean(axis=2)
    np.testing.assert_allclose(found.sorted_overlap, ordered, atol=1e-6)


def test_a_subset_is_worth_more_rows_against_the_whole_that_holds_it():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3000, 30))
    y = np.sign(abs(x[:, 0]) - 0.6745)
    found = diagnostics.measured_emergence(
        fitted(x, y, PLAIN), (x, y), directions=1, sizes=[1500], draws=8
    )
    assert found.n[0] == 3000
    assert 1 - found.overlap.item() == pytest.approx(29 / 0.857**2 / 3000, rel=0.25)


def test_a_convolutional_network_is_refitted_and_predicted(device):
    x = np.random.default_rng(0).standard_normal((400, 4, 4, 2))
    x[:200, ..., 0] *= 2
    y = np.arange(400) < 200
    first = {"rank": 1, "linear": False, "lift": "conv", "width": 48}
    model = fitted(x, y, first, {"rank": 3, "positions": 6})
    predicted = diagnostics.emergence(model, (x, y), layer=1, directions=1, draws=4)
    how = {"directions": 1, "sizes": [64], "draws": 2, "earlier": "refit"}
    measured = diagnostics.measured_emergence(model, (x, y), layer=1, **how)
    assert predicted.predicted_rows[0] < 16
    assert measured.correlation.item() > 0.9


def test_workers_give_what_threads_give(client):
    x, y = uneven_rows(300, 45)
    model = fitted(x, y, PLAIN)
    for call, name, how in [
        (diagnostics.emergence, "overlap", {"directions": 1, "draws": 4}),
        (diagnostics.measured_emergence, "correlation", {"sizes": [99], "draws": 2}),
        (diagnostics.spectrum, "eigenvalue", {"method": "quadrature", "steps": 2}),
        (diagnostics.decay, "mean", {"draws": 2}),
    ]:
        here, there = (call(model, (x, y), **how, **where) for where in ({}, {"client": client}))
        np.testing.assert_allclose(there[name], here[name], atol=1e-8)


def test_an_interrupted_call_on_a_run_resumes(tmp_path, monkeypatch):
    layers = [{"rank": 2, "width": 12}, {"rank": 2, "width": 12}, {"rank": 1}]
    fit(tmp_path, uneven_rows(200, 8), layers=layers, readout={"kind": "none"})
    how = {"layer": 2, "directions": 2, "sizes": [50], "draws": 2, "earlier": "refit"}
    calls, correlate, keep = [], _Refits._values, Checkpoints.keep

    def saving(self, value, passes, **more):
        keep(self, value, passes, **more)
        if self.scope.name in ("filter-cpu", "refits"):
            self.save()

    def failing(*given):
        calls.append(given)
        if len(calls) == 3:  # in the second subset
            raise KeyboardInterrupt
        return correlate(*given)

    straight = diagnostics.measured_emergence(tmp_path / "out", **how)
    monkeypatch.setattr(Checkpoints, "keep", saving)
    monkeypatch.setattr(_Refits, "_values", failing)
    with pytest.raises(KeyboardInterrupt):
        diagnostics.measured_emergence(tmp_path / "out", **how)
    assert diagnostics.measured_emergence(tmp_path / "out", **how).identical(straight)
    assert len(calls) == 5
    assert not (tmp_path / "out" / CHECKPOINTS).exists()


def test_a_survey_takes_fewer_rows_to_keep_its_budget():
    x, y = uneven_rows(3000, 10)
    model = fitted(x, y, {"rank": 2, "width": 30}, {"rank": 1})
    with Execution().runner() as runner:
        subject = Subject(model, Encoded(open_data((x, y)), model.intake.labels), runner, True)
        whole, hurried = survey(subject), survey(subject, 1e-6)
    np.testing.assert_allclose(whole.spectra[1]["leading"][:1], model.layers[1].eigenvalues)
    assert [each.spectra[0].attrs["rows"] for each in (whole, hurried)] == [3000, 256]
    assert [each.decay.attrs["rows"] for each in (whole, hurried)] == [3000, 256]
    sizes = [each.emergence[0]["predicted_rows"] for each in (whole, hurried)]
    np.testing.assert_allclose(*np.log2(sizes), atol=1)


@pytest.mark.parametrize("generated", [False, True])
def test_a_survey_of_a_run_draws_its_samples_from_one_reading(generated, tmp_path, monkeypatch):
    monkeypatch.setattr("lofistream.diagnostics.subject._POOL_BYTES", 2500 * 88)
    recipe = {"train": {"generator": "planted", "dimension": 10, "rows": 4000, "strengths": [1]}}
    rows, data = (None, recipe) if generated else (uneven_rows(4000, 10), {})
    model = fit(tmp_path, rows, layers=[{"rank": 1}], data=data, readout={"kind": "none"})
    with opened(tmp_path / "out", None, {}) as given, given.subject().pooled() as pooled:
        assert pooled.sample(2000, "rows").locations() == []
        assert [pooled.sample(n, "rows").rows for n in (2000, 3999)] == [2000, 3999]
        found = survey(pooled)
    np.testing.assert_allclose(found.spectra[0]["leading"][0], model.layers[0].eigenvalues, 1e-5)


def test_half_is_found_on_a_log_axis_and_never_outside_the_sizes():
    sizes = np.array([10, 100, 1000])
    assert half_point(sizes, np.array([0, 0.25, 0.75])) == pytest.approx(10**2.5)
    assert np.isnan([half_point(sizes, np.full(3, level)) for level in (0.4, 0.6)]).all()


def test_subsets_must_leave_rows_to_hold_out():
    x, y = uneven_rows(100, 5)
    with pytest.raises(InputError, match="only 75 are left"):
        diagnostics.measured_emergence(fitted(x, y, PLAIN), (x, y), sizes=[90])


def test_the_curves_for_many_classes_take_less_room_than_their_noise():
    noise = np.random.default_rng(0).standard_normal((128, 16, 12, 12))
    eye, classes = np.eye(12), np.tile(np.eye(12), (16, 1, 1))
    spiked = Spiked(16 * eye, noise, classes, 1.0, eye, 1.0, "magnitude", classes, 15)
    tracemalloc.start()
    spiked.agreement(100, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < noise.nbytes
