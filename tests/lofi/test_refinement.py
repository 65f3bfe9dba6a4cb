from dataclasses import replace

import numpy as np
import pytest
import twin
from samples import fit, quadratic_rows

from lofistream import LofiWarning
from lofistream.arrays.device import to_device, to_host
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.stream import single_pass
from lofistream.features.draws import HoldOut
from lofistream.features.hermite import HermiteLift
from lofistream.features.link import LearnedLink
from lofistream.features.views import View
from lofistream.features.weights import Weigh
from lofistream.linalg.lbfgs import Descent
from lofistream.lofi.layers.single_index import SingleIndex
from lofistream.sums.operators import StreamedMoment
from lofistream.sums.rows import Collect
from lofistream.sums.spread import Columns

pytestmark = pytest.mark.filterwarnings("ignore:The best ridge penalty")


@pytest.mark.usefixtures("_many_lanes")
@pytest.mark.parametrize("view", [View(), HermiteLift(5, 2), HermiteLift(5, 3)])
def test_the_objective_and_its_gradient_match_a_twin_without_the_held_rows(view, device):
    rng, (x, y) = np.random.default_rng(1), quadratic_rows(400, 5)
    z = twin.hermite(x, view.degree) if isinstance(view, HermiteLift) else x
    signs, link = np.array([0.0, 1, -1]), LearnedLink(0.2, 1.5, rng.standard_normal(11))
    position, hold_out = 0.2 * rng.standard_normal(3 * z.shape[1] + 1), HoldOut(0, 0.25)
    labels, listing = (
        Columns(400, np.array([0.5]), np.array([4.0])),
        Pass((Collect("held"),), (hold_out,)),
    )
    features = Features(open_data((x, y)), (Weigh(),))
    with Execution().runner() as runner, single_pass(features, listing, runner) as stream:
        (held,) = stream.run(listing)
        problem = SingleIndex(signs, labels, 0.9, link, penalty=0.1)
        moment = StreamedMoment(stream, view, (hold_out,))
        sums = problem.sums(moment, placed := to_device(position, device))
    value, gradient = to_host(problem.objective(placed, sums))

    def objective(position):
        block = position[:-1].reshape(-1, 3)
        p = z[~held] @ block
        s = p[:, 0] + (p**2 - 0.9 * (block**2).sum(0)) @ signs - position[-1]
        t = (s - 0.2) / 1.5
        terms = np.column_stack([t**0, t, np.tanh(t[:, None] - np.linspace(-2, 2, 9))])
        residuals = terms @ link.coefficients - (y[~held] - 0.5) / 2
        return (residuals**2).mean() / 2 + 0.05 * (block**2).sum()

    steps = 1e-6 * np.eye(len(position))
    slopes = [(objective(position + h) - objective(position - h)) / 2e-6 for h in steps]
    assert sums.held[0, 0] == held.sum() == pytest.approx(100, abs=25)
    assert value == pytest.approx(objective(position))
    np.testing.assert_allclose(gradient, slopes, atol=1e-6)


def test_a_refitted_link_follows_the_labels_when_its_knots_move():
    scores = 3 + 0.7 * np.random.default_rng(0).standard_normal(5000)
    link, y = LearnedLink(2.8, 1.0), np.tanh(scores - 3)
    both = np.vstack([link.terms(scores), y])
    moved = link.refitted(both @ both.T)
    assert (moved.centre, moved.spread) == pytest.approx((scores.mean(), scores.std()))
    np.testing.assert_allclose(moved.coefficients @ moved.terms(scores), y, atol=0.01)


def test_lbfgs_crosses_the_rosenbrock_valley_and_survives_an_overflow():
    def evaluate(p):
        bend = p[1] - p[0] ** 2
        slope = np.array([2 * (p[0] - 1) - 400 * p[0] * bend, 200 * bend])
        return (p[0] - 1) ** 2 + 100 * bend**2, slope

    descent = Descent(start := np.array([-1.2, 1.0]), *evaluate(start))
    assert descent.advance(start + 1, np.nan, start) == replace(descent, length=0.1)
    for _ in range(100):
        before, trial = descent.value, descent.trial(list)
        descent = descent.advance(trial, *evaluate(trial))
        assert descent.value <= before
    np.testing.assert_allclose(descent.position, 1, atol=1e-5)


@pytest.mark.usefixtures("_many_lanes")
def test_refinement_sharpens_plain_features_on_threads_and_workers(tmp_path, client, device):
    x = np.random.default_rng(0).standard_normal((4000, 100)).astype(np.float32)
    y = np.tanh(0.5 * x[:, 0] + 0.6 * x[:, 1] ** 2 - 0.4 * x[:, 2] ** 2)
    for name, where in [("threads", {})] + [("workers", {"client": client})] * (device == "cpu"):
        (tmp_path / name).mkdir()
        model = fit(tmp_path / name, (x, y), layers=[{"rank": 2, "refine": 60}], where=where)
        layer, axes = model.layers[0], np.eye(100)
        assert twin.overlap(layer.filter.pairs.vectors, axes[:, 1:3]) < 0.95
        assert twin.overlap(layer.basis, axes[:, :3]) > 0.995
        assert layer.refinement.passes <= 60


def test_on_labels_of_pure_noise_the_spectral_filter_is_returned(tmp_path):
    x, y = quadratic_rows(3000, 30)[0], np.random.default_rng(5).standard_normal(3000)
    refined = fit(tmp_path, (x, y), layers=[{"rank": 3, "refine": 100}]).layers[0]
    spectral = fit(tmp_path, (x, y), layers=[{"rank": 3}]).layers[0]
    assert not refined.refinement.kept
    np.testing.assert_allclose(refined.basis, spectral.basis, atol=1e-9)


def test_held_out_rows_of_one_class_keep_no_refinement(tmp_path):
    x, y = quadratic_rows(2000)[0], np.arange(2000) == 0
    refinement = fit(tmp_path, (x, y), layers=[{"rank": 2, "refine": 30}]).layers[0].refinement
    assert (refinement.kept, refinement.refined_mse) == (False, 1)


def test_too_few_rows_to_hold_out_are_not_refined(tmp_path):
    with pytest.warns(LofiWarning, match="No filter was refined"):
        model = fit(tmp_path, quadratic_rows(200), layers=[{"rank": 2, "refine": 50}])
    assert model.layers[0].refinement is None
