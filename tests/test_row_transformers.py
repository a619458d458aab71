"""The whitener, the normaliser and the threshold encoder against their formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_close
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator

from skconv import ChannelReducer, PatchNormalizer, ThresholdEncoder, ZCAWhitener


def make_rows(n=200, width=6):
    rng = np.random.default_rng(0)
    return rng.normal(size=(n, width)) @ rng.normal(size=(width, width)) + 1


@pytest.mark.parametrize(("max_components", "expected_count"), [(2, 2), (6, 6), (128, 6)])
def test_the_reducer_equals_pca_and_keeps_no_more_axes_than_there_are(
    max_components, expected_count
):
    X, other = make_rows(), make_rows(7)
    assert_close(
        ChannelReducer(max_components).fit(X).transform(other),
        PCA(expected_count).fit(X).transform(other),
    )


@pytest.mark.parametrize("n_rows", [1, 4, 5000])
def test_whitening_equals_the_covariance_formula(n_rows):
    X, other = make_rows(n_rows), make_rows(7)
    axes, variances, _ = np.linalg.svd(np.cov(X.T, bias=True) if n_rows > 1 else np.zeros((6, 6)))
    expected = (other - X.mean(axis=0)) @ axes @ np.diag((variances + 0.1) ** -0.5) @ axes.T
    whitener = ZCAWhitener().fit(X)
    assert_close(whitener.transform(other), expected, 1e-9)
    assert_close(whitener.inverse_transform(expected), other, 1e-9)


def test_noise_raises_epsilon_by_a_multiple_of_the_noises_variance():
    rng = np.random.default_rng(0)
    X = make_rows(20_000, 2) @ rng.normal(size=(2, 12)) + 0.5 * rng.normal(size=(20_000, 12))
    expected = ZCAWhitener(0.1 + 2 * 0.5**2).fit(X).whitening_
    assert_close(ZCAWhitener(0.1, noise=2).fit(X).whitening_, expected, 0.02)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_null_directions_whiten_to_zero_without_epsilon(dtype):
    X = make_rows().astype(dtype)
    X -= X.mean(axis=1, keepdims=True)
    whitener = ZCAWhitener(epsilon=0).fit(X)
    assert_close(np.ones(6) @ whitener.whitening_, np.zeros(6), 1e-4, scale=1)
    assert_close(np.cov(whitener.transform(X).T, bias=True), np.eye(6) - 1 / 6, 1e-4)


@pytest.mark.parametrize("estimator", [ZCAWhitener(), PatchNormalizer()])
def test_a_large_offset_costs_float32_no_accuracy(estimator):
    X = (16 * make_rows()).round() / 16
    shifted = estimator.fit_transform((X + 2**18).astype(np.float32))
    assert shifted.dtype == np.float32
    assert_close(shifted, estimator.fit_transform(X))


@pytest.mark.parametrize("center", [True, False])
def test_the_normalizers_floor_is_a_share_of_the_training_contrast(center):
    X = make_rows()
    rows = X - center * X.mean(axis=1, keepdims=True)
    expected = rows / np.sqrt(np.mean(rows**2, axis=1, keepdims=True) + 0.2 * np.mean(rows**2))
    normalizer = PatchNormalizer(center, epsilon=0.2).fit(X)
    assert_close(normalizer.transform(X[:5]), expected[:5], 1e-12)


@pytest.mark.parametrize("dictionary", ["kmeans", "patches", "gaussian"])
def test_positive_outputs_precede_negative_ones_at_a_threshold_in_deviations(dictionary):
    X = make_rows(1500)
    encoder = ThresholdEncoder(4, dictionary=dictionary, threshold=0.5, random_state=0).fit(X)
    z = X @ encoder.components_.T
    expected = (np.hstack([z, -z]) - 0.5 * z.std()).clip(0)
    assert_close(encoder.transform(X), expected, 1e-12)
    assert_allclose(np.linalg.norm(encoder.components_, axis=1), 1)


def test_kmeans_finds_the_direction_of_the_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 1)) * [0.6, 0.8, 0] + 0.2 * rng.normal(size=(2000, 3))
    components = ThresholdEncoder(1, random_state=0).fit(X).components_
    assert_allclose(np.abs(components), [[0.6, 0.8, 0]], atol=0.02)


@pytest.mark.parametrize("dictionary", ["kmeans", "patches"])
@pytest.mark.parametrize("X", [np.zeros((5, 3)), np.ones((5, 3)), np.eye(3)[:2]])
def test_too_few_distinct_rows_still_give_distinct_unit_components(X, dictionary):
    components = ThresholdEncoder(8, dictionary=dictionary, random_state=0).fit(X).components_
    assert_allclose(np.linalg.norm(components, axis=1), 1)
    assert len(np.unique(components, axis=0)) == 8


def test_a_dictionary_estimator_is_cloned_and_fitted_unless_frozen():
    X, pca = make_rows(), PCA(2).fit(make_rows(9))
    before = pca.components_.copy()
    refitted = ThresholdEncoder(dictionary=pca).fit(X)
    assert_allclose(refitted.components_, PCA(2).fit(X).components_)
    assert_array_equal(ThresholdEncoder(dictionary=FrozenEstimator(pca)).fit(X).components_, before)
    assert_array_equal(pca.components_, before)
