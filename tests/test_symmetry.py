"""Filter banks that are closed under flips and quarter turns."""

from unittest import mock

import numpy as np
import pytest
from models import make_convolution, make_images
from numpy.testing import assert_allclose
from oracle import assert_close
from scipy.special import expit
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline

from skconv import (
    MaxPooler,
    MeanPooler,
    PatchNormalizer,
    SparseAutoencoder,
    ThresholdEncoder,
    ZCAWhitener,
)
from skconv._kernels import dihedral

IMAGES = make_images(6, 12, 15) // np.arange(1, 16, dtype=np.uint8)[:, None]  # darker on the right
REVERSAL = np.array([np.arange(6), np.arange(6)[::-1]])
ENCODERS = {
    "k-means": make_pipeline(PatchNormalizer(), ZCAWhitener(), ThresholdEncoder(13)),
    "patches": ThresholdEncoder(16, dictionary="patches", two_sided=False),
    "adam": make_pipeline(ZCAWhitener(1e-5), SparseAutoencoder(16, solver="adam", max_iter=21)),
    "lbfgs": make_pipeline(ZCAWhitener(1e-5), SparseAutoencoder(9, solver="lbfgs", max_iter=20)),
}
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def flip_columns(images):
    return images[:, :, ::-1]


def rotate_images(images):
    return np.rot90(images, axes=(1, 2))


def assert_equivariant(model, move_images, orbit_size):
    """Check that moved images give moved maps, with one permutation within all orbits."""
    expected = move_images(np.asarray(model.transform(IMAGES))).reshape(-1, orbit_size)
    actual = np.asarray(model.transform(move_images(IMAGES))).reshape(-1, orbit_size)
    permutation = np.abs(actual[:, :, None] - expected[:, None]).sum(axis=0).argmin(axis=1)
    assert sorted(permutation) == list(range(orbit_size)) != list(permutation)
    assert_close(actual, expected[:, permutation], 1e-4)


@pytest.mark.parametrize("encoder", ENCODERS.values(), ids=ENCODERS)
@pytest.mark.parametrize(
    ("lower", "upper"), [("dihedral", "dihedral"), ("dihedral", "mirror"), ("mirror", "mirror")]
)
def test_stacked_layers_are_equivariant(encoder, lower, upper):
    model = make_pipeline(
        make_convolution(encoder, symmetry=lower),
        MaxPooler(grid=6, overlap=0.3, flatten=False),
        make_convolution(encoder, patch_size=2, symmetry=upper),
        MeanPooler(grid=3, flatten=False),
    ).fit(IMAGES)
    assert_equivariant(model, flip_columns, 8 if upper == "dihedral" else 2)
    if upper == "dihedral":
        assert_equivariant(model, rotate_images, 8)


def test_filter_count_is_rounded_up_to_whole_orbits():
    convolution = make_convolution(ENCODERS["k-means"], symmetry="dihedral").fit(IMAGES)
    assert convolution.filters_.shape == (16, 3, 3, 3)
    assert len(np.unique(convolution.filters_.round(4), axis=0)) == 16


def test_whitening_equals_that_of_all_permuted_rows():
    X = np.random.default_rng(0).normal(np.arange(6), np.arange(1, 7), (50, 6))
    actual = ZCAWhitener().fit(X, permutations=REVERSAL)
    assert_allclose(actual.transform(X), ZCAWhitener().fit([*X, *X[:, ::-1]]).transform(X))


def test_kmeans_aligns_the_rows_of_an_orbit():
    rng, pattern = np.random.default_rng(0), np.array([3, 1, 0, 0, -2, 0]) / 14**0.5
    X = np.vstack([pattern, pattern[::-1]]).repeat(300, axis=0) + rng.normal(0, 0.2, (600, 6))
    encoder = ThresholdEncoder(2, two_sided=False, random_state=0).fit(X, permutations=REVERSAL)
    assert (encoder.components_ @ pattern).max() > 0.995


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_tied_autoencoder_reaches_the_loss_of_a_free_one(solver):
    X = np.random.default_rng(0).laplace(size=(600, 6))
    free, tied = (
        SparseAutoencoder(24, sparsity=0.1, solver=solver, random_state=0).fit(X, **options)
        for options in ({}, {"permutations": REVERSAL})
    )
    assert tied.loss_curve_[-1] < 1.1 * free.loss_curve_[-1]
    expected = expit(X[:, ::-1] @ tied.components_[::2].T + tied.intercept_[::2])
    assert_allclose(tied.transform(X)[:, 1::2], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"symmetry": "flip"}, "symmetry must be one of"),
        ({"patch_size": (2, 3)}, "square patch_size"),
        ({"encoder": PCA(2)}, "ends in a ThresholdEncoder"),
        ({"encoder": make_pipeline(PCA(2), ThresholdEncoder(8))}, "ends in a ThresholdEncoder"),
        ({"encoder": FrozenEstimator(ThresholdEncoder(8)), "rescale": None}, "unfrozen"),
    ],
)
def test_unsupported_settings_raise(parameters, message):
    with pytest.raises(ValueError, match=message):
        make_convolution(**{"symmetry": "dihedral", **parameters}).fit(IMAGES)


def test_dihedral_layer_cannot_follow_a_mirror_layer():
    layers = make_convolution(symmetry="mirror"), make_convolution(symmetry="dihedral")
    with pytest.raises(ValueError, match="cannot follow"):
        make_pipeline(*layers).fit(IMAGES)


@pytest.mark.parametrize("permutations", [[[0, 1]], [[0, 1, 1]], [0, 1, 2]])
def test_invalid_permutations_raise(permutations):
    with pytest.raises(ValueError, match=r"permutation of range\(3\)"):
        ZCAWhitener().fit(np.eye(3), permutations=permutations)


@pytest.mark.parametrize(
    ("lower", "is_edited", "uses_spectra"),
    [("dihedral", False, True), ("dihedral", True, False), (None, False, False)],
)
def test_only_filters_with_both_symmetries_use_the_group_spectra(lower, is_edited, uses_spectra):
    maps = make_convolution(ThresholdEncoder(16), symmetry=lower).fit_transform(IMAGES)
    encoder = make_pipeline(ZCAWhitener(), ThresholdEncoder(128, threshold=0, two_sided=False))
    upper = make_convolution(encoder, patch_size=2, symmetry="dihedral").fit(maps)
    if is_edited:
        upper.filters_ = upper.filters_ * np.linspace(1, 1.001, 128)[:, None, None, None]
    patches = np.lib.stride_tricks.sliding_window_view(np.asarray(maps, float), (2, 2), (1, 2))
    expected = np.einsum("nyxcij,kijc->nyxk", patches, upper.filters_, optimize=True) + upper.bias_
    with mock.patch.object(dihedral, "convolve_orbits", wraps=dihedral.convolve_orbits) as codelet:
        assert_close(np.asarray(upper.transform(maps)), expected.clip(0))
    assert codelet.called == uses_spectra
