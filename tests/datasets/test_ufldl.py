"""The MATLAB exercise's saved features give the exercise's maps."""

import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_allclose
from scipy.special import expit

from skconv import ConvolutionalFeatures
from skconv.datasets import load_ufldl_features

N_HIDDEN, PATCH_SIZE = 5, 4


def write_features(path, channels=3, **changes):
    """Save random weights as the exercise does; return them, with samples in columns."""
    rng, visible = np.random.default_rng(0), PATCH_SIZE * PATCH_SIZE * channels
    shapes = (N_HIDDEN, visible), (visible, N_HIDDEN), (N_HIDDEN, 1), (visible, 1)
    weights = [rng.normal(0, 0.2, shape) for shape in shapes]
    whitening, mean = rng.normal(0, 0.3, (visible, visible)), rng.random((visible, 1))
    theta = np.concatenate([part.ravel(order="F") for part in weights])[:, None]
    saved = {"optTheta": theta, "ZCAWhite": whitening, "meanPatch": mean, **changes}
    scipy.io.savemat(path, {name: value for name, value in saved.items() if value is not None})
    return *weights, whitening, mean


@pytest.mark.parametrize("channels", [1, 3])
def test_the_encoder_folds_and_its_maps_follow_the_exercise(tmp_path, channels):
    w1, _, b1, _, whitening, mean = write_features(tmp_path / "f.mat", channels)
    images = np.random.default_rng(1).integers(0, 256, (2, 7, 9, channels), np.uint8)
    encoder = load_ufldl_features(tmp_path / "f.mat")
    conv = ConvolutionalFeatures(encoder, patch_size=PATCH_SIZE, n_patches=50, rescale=1 / 255)
    maps = np.asarray(conv.fit_transform(images))
    assert conv.filters_.shape == (N_HIDDEN, PATCH_SIZE, PATCH_SIZE, channels)
    for n, r, c in np.ndindex(maps.shape[:3]):
        patch = images[n, r : r + PATCH_SIZE, c : c + PATCH_SIZE].reshape(-1, 1, order="F") / 255
        assert_allclose(maps[n, r, c], expit(w1 @ whitening @ (patch - mean) + b1)[:, 0], atol=1e-5)


def test_decoding_follows_the_exercise(tmp_path):
    _, w2, _, b2, whitening, mean = write_features(tmp_path / "f.mat")
    codes = np.random.default_rng(1).random((1, N_HIDDEN))
    patch = np.linalg.solve(whitening, w2 @ codes.T + b2) + mean
    decoded = load_ufldl_features(tmp_path / "f.mat").inverse_transform(codes)
    assert_allclose(
        decoded.reshape(PATCH_SIZE, PATCH_SIZE, 3),
        patch.reshape(PATCH_SIZE, PATCH_SIZE, 3, order="F"),
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ZCAWhite": None}, "named ZCAWhite"),
        ({"meanPatch": "text"}, "named meanPatch"),
        ({"optTheta": np.full(533, np.nan)}, "finite numbers named optTheta"),
        ({"optTheta": np.zeros(500)}, "optTheta has 500"),
        ({"ZCAWhite": np.eye(3)}, r"ZCAWhite has shape \(3, 3\)"),
    ],
)
def test_a_file_with_other_contents_is_rejected(tmp_path, changes, message):
    write_features(tmp_path / "f.mat", **changes)
    with pytest.raises(ValueError, match=message):
        load_ufldl_features(tmp_path / "f.mat")


def test_a_file_in_another_format_is_rejected(tmp_path):
    (tmp_path / "f.mat").write_text("# Created by Octave\n" * 20)
    with pytest.raises(ValueError, match="-v7"):
        load_ufldl_features(tmp_path / "f.mat")
