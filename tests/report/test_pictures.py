"""The pictures against plain NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from samples import fit

from lofistream import Execution, InputError
from lofistream.diagnostics.pictures import activation_maps, input_importance, patch_filters
from lofistream.lofi.labelling import fit_contrasts
from lofistream.pipeline.folders.folder import existing_folder
from lofistream.pipeline.studies.reopened_job import reopen_job

CONVOLUTION = [
    {"lift": "conv", "width": 6, "kernel_size": [3, 2]},
    {"rank": 2, "filter_pool": 2, "width": 8},
]


def images(classes, rows=60):
    rng = np.random.default_rng(classes)
    x, y = rng.standard_normal((rows, 5, 6, 2)), np.arange(rows) % classes
    x[:, 1::2] *= 1 + y[:, None, None, None]
    return x, y


def standardized(x):
    return (x - x.mean((0, 1, 2))) / x.std((0, 1, 2))


def opened(tmp_path, runner):
    return reopen_job(existing_folder(tmp_path / "out"), runner)


@pytest.mark.parametrize("classes", [2, 3])
def test_patch_filters_are_the_eigenvectors_of_each_colours_patches(classes, tmp_path, device):
    x, y = images(classes)
    model = fit(tmp_path, (x, y), layers=CONVOLUTION[:1], readout={"kind": "none"})
    with Execution().runner() as runner:
        job = opened(tmp_path, runner)
        weighing = fit_contrasts(job.train(), job.labels, "raw", True, runner)
        found = patch_filters(model, job.train(), weighing, runner)
    assert found.filters.shape == (2, 6, 3, 2)
    whitened = (np.eye(classes)[y] - 1 / classes) * np.sqrt(classes)
    for colour in range(2):
        patches = sliding_window_view(standardized(x)[..., colour], (3, 2), axis=(1, 2))
        patches = patches.reshape(len(x), -1, 6)
        moments = np.einsum("na,nsi,nsj->aij", whitened, patches, patches) / patches[..., 0].size
        values, vectors = np.linalg.eigh((moments @ moments).sum(0))
        np.testing.assert_allclose(abs(found.eigenvalues[colour]), np.sqrt(values[::-1]))
        cosines = found.filters[colour].reshape(6, 6) @ vectors[:, ::-1]
        np.testing.assert_allclose(abs(cosines), np.eye(6), atol=1e-6)


def test_activation_maps_are_one_channel_of_the_unpooled_features(tmp_path):
    x, y = images(2)
    model = fit(tmp_path, (x, y), layers=CONVOLUTION)
    with Execution().runner() as runner:
        rows = opened(tmp_path, runner).sources["train"]
        first, last = (activation_maps(model, rows, runner, feature) for feature in (None, 99))
        with pytest.raises(InputError, match="dense filter"):
            input_importance(model, rows, runner)
    places = [np.flatnonzero((x == image).all((1, 2, 3)))[0] for image in first.images]
    assert first.labels == tuple(map(str, y[places]))
    assert (first.layers, first.features, last.features) == ((1,), (1,), (2,))
    np.testing.assert_allclose(first.maps[0], model.transform(x[places], 1, "unpooled")[..., 1])


def test_input_importance_is_the_mean_size_of_the_derivatives(tmp_path, client):
    x, y = images(2, rows=30)
    layers = [
        {"rank": 3, "whiten": "full", "width": 12, "activation": "tanh", "bias": 0.5},
        {"rank": 2, "width": 10},
        {"rank": 2},
    ]
    model = fit(tmp_path, (x, y), layers=layers, readout={"kind": "none"})
    with Execution(client=client).runner() as runner:
        found = input_importance(model, opened(tmp_path, runner).train(), runner)
    steps = 1e-6 * np.eye(60).reshape(60, 1, 5, 6, 2) * x.std((0, 1, 2))
    ends = [(x + side * steps).reshape(-1, 5, 6, 2) for side in (1, -1)]
    for index, layer in enumerate(model.layers):
        up, down = (model.transform(end, index, "projected") for end in ends)
        slopes = (up - down).reshape(60, 30, -1) @ layer.basis.T @ layer.vectors / 2e-6
        weights = abs(layer.eigenvalues) / abs(layer.eigenvalues).sum()
        expected = (abs(slopes).mean(1) @ weights).reshape(5, 6, 2)
        np.testing.assert_allclose(found.maps[index], expected, rtol=1e-4)
    assert np.ptp(found.smoothed(), axis=(1, 2)).tolist() == [1, 1, 1]
