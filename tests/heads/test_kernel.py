"""The Gaussian kernel, its selection, and the penalty per target."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import normalize

from skconv import RidgeHeadClassifier, RidgeHeadRegressor
from skconv._heads import kernel


def make_xor_data(row_count, seed=0):
    """Return features, and labels that no linear model can predict."""
    X = np.random.default_rng(seed).normal(size=(row_count, 6))
    return X + 3, (X[:, 0] * X[:, 1] > 0).astype(int)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_rbf_equals_ridge_on_a_square_root_of_the_kernel_matrix(solver, dtype):
    rng = np.random.default_rng(0)
    X, weight = rng.normal(2, 1, size=(200, 30)), np.arange(150) % 3
    Y = np.sin(X[:150, :2])
    unit_rows = normalize(X - np.average(X[:150], 0, weight))
    values, vectors = np.linalg.eigh(rbf_kernel(unit_rows, gamma=0.6))
    features = vectors * np.sqrt(values)
    expected = Ridge(0.1).fit(features[:150], Y, weight).predict(features[150:])
    head = RidgeHeadRegressor(kernel="rbf", alpha=0.1).fit(X[:150].astype(dtype), Y, weight)
    assert_allclose(head.predict(X[150:].astype(dtype)), expected, atol=5e-3)


def test_auto_selects_the_kernel_that_suits_the_labels(solver):
    (X, y), (X_test, y_test) = make_xor_data(300), make_xor_data(1000, seed=1)
    head = RidgeHeadClassifier().fit(X, y)
    assert head.kernel_ == "rbf"
    accuracy = head.score(X_test, y_test)
    assert accuracy > 0.85
    assert head.predict_proba(X_test).max(axis=1).mean() == pytest.approx(accuracy, abs=0.05)
    with pytest.raises(AttributeError, match="kernel='linear'"):
        _ = head.coef_
    assert_allclose(RidgeHeadRegressor().fit(X, X[:, 0]).coef_, np.eye(6)[0], atol=1e-5)


@pytest.mark.parametrize("parameters", [{"kernel": "linear"}, {"n_regions": 2}, {"alpha": 1.0}])
def test_regions_and_a_numeric_alpha_keep_the_head_linear(parameters):
    assert RidgeHeadClassifier(**parameters).fit(*make_xor_data(100)).coef_.shape == (1, 6)


def test_the_landmarks_are_bounded_and_independent_of_the_row_order(solver, monkeypatch):
    monkeypatch.setattr(kernel, "MAX_LANDMARKS", 60)
    (X, y), (X_test, y_test) = make_xor_data(400), make_xor_data(1000, seed=1)
    head, reversed_head = (RidgeHeadClassifier().fit(X[::step], y[::step]) for step in (1, -1))
    assert head.landmarks_.shape == (60, 6)
    assert head.score(X_test, y_test) > 0.8
    assert_allclose(head.predict_proba(X_test), reversed_head.predict_proba(X_test), atol=1e-3)


def test_groups_calibrate_the_gaussian_kernel_for_new_groups():
    rng = np.random.default_rng(0)
    groups = np.arange(60).repeat(10)
    X = rng.normal(size=(60, 40))[groups] + rng.normal(size=(600, 40))
    y, train_mask = groups % 2, groups < 30  # the labels are unrelated to the features
    head = RidgeHeadClassifier(kernel="rbf")
    by_row, by_group = (
        head.fit(X[:300], y[:300], groups=g).predict_proba(X[~train_mask]).max(axis=1).mean()
        for g in (None, groups[:300])
    )
    assert by_group < 0.6 < by_row


def test_noisy_targets_do_not_change_the_penalty_of_a_clean_one(solver):
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(600, 40))
    X = latent @ rng.normal(size=(40, 100)) + 0.05 * rng.normal(size=(600, 100))
    Y = np.c_[latent[:, 0], rng.normal(size=(600, 3))]
    head = RidgeHeadRegressor().fit(X[:200], Y[:200])
    assert (head.alpha_[1:] > 1000 * head.alpha_[0]).all()
    assert_allclose(head.predict(X[200:])[:, 0], Y[200:, 0], atol=0.05)
