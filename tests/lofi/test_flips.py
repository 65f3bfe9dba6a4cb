"""An image and its mirror image are one example. These images are their own mirror images, and
their labels are noise, so whatever is learnt from one about the other is a leak."""

import numpy as np
import pytest
from samples import fit

from lofistream import LofiWarning

pytestmark = pytest.mark.filterwarnings("ignore::lofistream.LofiWarning")
FLIP = {"flip": True}


def noise(rows, channels):
    rng = np.random.default_rng(0)
    return rng.standard_normal((rows, 1, channels)), rng.permutation(rows) % 2


@pytest.mark.parametrize("kind", ["ridge", "logistic"])
def test_a_readout_does_not_choose_to_memorise(kind, tmp_path):
    model = fit(tmp_path, noise(100, 150), None, [], FLIP, readout={"kind": kind})
    assert model.readout.train_mse > 0.3


def test_refinement_finds_nothing(tmp_path):
    (layer,) = fit(tmp_path, noise(250, 150), None, [{"rank": 2, "refine": 20}], FLIP).layers
    assert layer.refinement.refined_mse > 0.7


def test_no_eigenvalue_clears_the_noise_edge(tmp_path):
    with pytest.warns(LofiWarning, match="noise"):
        model = fit(tmp_path, noise(300, 40), None, [{"rank": 2, "null_draws": 19}], FLIP)
    assert model.layers[0].filter.significant == 0


def test_correction_is_judged_on_unseen_images(tmp_path):
    job = {"correction": {"rounds": 1, "held_fraction": 0.2}, "readout": {"penalty": 1e-4}}
    layers = [{"rank": 4, "linear": False, "width": 200}] * 2
    correction = fit(tmp_path, noise(100, 8), None, layers, FLIP, **job).correction
    assert correction.held_rows == 40
    assert min(each.held_loss for each in correction.rounds) > 1
