"""A filter with weights = "learned"."""

import numpy as np
import pytest
import twin
from samples import fit

import lofistream
from lofistream import InputError
from lofistream.lofi.settings import LayerSettings

X = np.random.default_rng(0).standard_normal((500, 60))
ROWS = X, X[:, 0] ** 2


def test_the_filter_is_that_of_its_table_and_beats_raw_labels(tmp_path):
    layer = {"rank": 2, "linear": False, "weights": "learned", "null_draws": 19}
    fit(tmp_path, ROWS, None, [layer], {"standardize": False}, readout={"kind": "none"})
    model = lofistream.load(tmp_path / "out")
    (facts,), (fitted,) = model.result["layers"], model.layers
    table = facts["learned"]
    w = np.array(table["weights"])[np.searchsorted(table["edges"], ROWS[1], side="right")]
    values = np.linalg.eigvalsh(twin.moments(X, w)[1])[::-1]
    np.testing.assert_allclose(fitted.eigenvalues, values[:2], atol=1e-8)
    assert facts["significant"] == 1
    raw = lofistream.directions(ROWS, 1).vectors[0, 0].item()
    assert 1 - fitted.vectors[0, 0] ** 2 < 0.5 * (1 - raw**2)


def test_directions_learn_them_too_but_moments_cannot():
    assert lofistream.directions(ROWS, 1, weights="learned").vectors[0, 0] ** 2 > 0.9
    with pytest.raises(InputError, match="Only a filter can learn"):
        lofistream.moments(ROWS, weights="learned")


@pytest.mark.parametrize(
    "keys", [{"order": "magnitude"}, {"center": True}, {"refine": 20}], ids=str
)
def test_settings_that_clash_are_refused_by_name(keys):
    with pytest.raises(InputError, match=f"{next(iter(keys))} does not go with"):
        LayerSettings.parse({"rank": 1, "weights": "learned", **keys}, "layer")
