"""The verdict of AMP and of the spectral estimator, on data that breaks what they assume."""

import numpy as np
import pytest
import twin_estimators as twin

from lofistream import LofiWarning
from lofistream.multiindex import Link, amp, spectral

pytestmark = pytest.mark.usefixtures("_no_limits")


@pytest.mark.parametrize(
    ("estimator", "link", "options"),
    [(spectral, "phase-retrieval", {}), (amp, "parity", {"max_passes": 12, "tolerance": 0.9})],
)
def test_a_wrong_scale_does_not_make_noise_a_direction(estimator, link, options):
    (x, y), _ = twin.rows_of(link, 60, 3)
    with pytest.warns(LofiWarning, match="Not recovered: x is not quite white.* no direction held"):
        facts = estimator((2 * x, y[::-1]), link, **options).facts
    assert not facts["recovered"]
    assert "estimated_overlap" not in facts


def test_a_real_direction_holds_on_rows_that_are_not_quite_white():
    (x, y), basis = twin.rows_of("phase-retrieval", 20, 40)
    with pytest.warns(LofiWarning, match="^x is not quite white"):
        facts = spectral((1.2 * x, y), "phase-retrieval", truth=basis).facts
    assert facts["recovered"]
    assert facts["overlap"] > 0.95


def test_amp_with_a_wrong_link_is_judged_by_held_out_rows():
    (x, y), basis = twin.rows_of("linear", 20, 40)
    link = Link("linear", noise=0.3)
    facts = amp((x, y / 2), link, truth=basis).facts
    assert "labels are not distributed" in facts["broken_assumption"]
    assert facts["recovered"]
    assert facts["overlap"] > 0.95
    with pytest.warns(LofiWarning, match="Not recovered: the labels are not distributed"):
        assert not amp((x, y[::-1] / 2), link).facts["recovered"]


def test_white_rows_of_the_right_link_need_no_second_fit():
    (x, y), _ = twin.rows_of("perceptron", 20, 10)
    facts = amp((x.astype(np.float32), y), "perceptron").facts
    assert facts["recovered"]
    assert "broken_assumption" not in facts
