"""The scaler and the ridge heads, against scikit-learn's own."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.datasets import make_classification
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from skconv import FeatureScaler, NoveltyDetector, RidgeHeadClassifier, RidgeHeadRegressor
from skconv._heads import iterative
from skconv._heads import solver as ridge_solver
from skconv._heads.exact import PENALTIES


def make_regression_data(n, columns, noise=1.0):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, columns)) * np.geomspace(3, 0.1, columns) + 2
    return X, X @ rng.normal(size=(columns, 2)) + noise * rng.normal(size=(n, 2)) + 5


@parametrize_with_checks(
    [
        FeatureScaler(),
        NoveltyDetector(significance=0.1),  # the checks need a flagged training row
        RidgeHeadClassifier(),
        RidgeHeadRegressor(),
        RidgeHeadClassifier(kernel="rbf"),
    ]
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("estimator_class", "method"), [(FeatureScaler, "transform"), (RidgeHeadRegressor, "predict")]
)
def test_rows_of_float32_are_checked_like_any_others(estimator_class, method):
    X, y = (array.astype(np.float32) for array in make_regression_data(20, 3))
    apply = getattr(estimator_class().fit(X, y), method)
    for invalid, message in (X[:, :2], "2 features"), (X[:0], "0 sample"), (X + np.inf, "infinity"):
        with pytest.raises(ValueError, match=message):
            apply(invalid)
    with pytest.warns(UserWarning, match="feature names"):
        getattr(estimator_class().fit(pd.DataFrame(X, columns=list("abc")), y), method)(X)


@pytest.mark.parametrize("estimator_class", [RidgeHeadClassifier, RidgeHeadRegressor])
def test_a_masked_label_is_not_learned(estimator_class):
    X, y = make_regression_data(20, 3)[0], np.ma.array(np.arange(20) % 2)
    assert_allclose(
        estimator_class(kernel="linear").fit(X, y).coef_,
        estimator_class(kernel="linear").fit(X, y.data).coef_,
    )
    y[3] = np.ma.masked
    with pytest.raises(ValueError, match="y has a missing value: row 3 is masked"):
        estimator_class(kernel="linear").fit(X, y)


def compute_relative_error(coef, expected):
    return np.linalg.norm(coef - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("alpha", ["auto", 30.0])
@pytest.mark.parametrize(("columns", "dtype"), [(10, "f8"), (500, "f8"), (600, "f4")])
def test_the_weights_are_ridges_at_the_same_penalty(solver, columns, dtype, alpha, weighted):
    X, Y = make_regression_data(400, columns, noise=10 + columns / 20)
    X = X.astype(dtype)
    weight = np.arange(400) % 4 / 2 if weighted else None
    head = RidgeHeadRegressor(kernel="linear", alpha=alpha).fit(X, Y, sample_weight=weight)
    assert alpha == "auto" or (head.alpha_ == alpha).all()
    expected, doubled = (Ridge(k * head.alpha_).fit(X.astype(float), Y, weight) for k in (1, 2))
    tolerance = {"exact": 1e-9, "primal": 1e-8, "iterative": 5e-3 if columns == 10 else 2e-2}[
        solver
    ]
    assert (
        compute_relative_error(head.coef_, expected.coef_)
        < tolerance
        < compute_relative_error(doubled.coef_, head.coef_)
    )
    assert_allclose(head.predict(X), expected.predict(X), atol=(tolerance + 1e-5) * Y.std())


@pytest.mark.parametrize("n_classes", [3, 40])
def test_the_logits_are_a_multiple_of_ridges_scores(solver, n_classes, monkeypatch):
    monkeypatch.setattr(iterative, "MAX_DIRECTIONS", 1)  # forces restarts
    X, _ = make_regression_data(400, 600)
    y = np.arange(400) % n_classes
    coef = RidgeHeadClassifier(alpha=200).fit(X.astype("f4"), y).coef_
    expected = Ridge(200).fit(X, np.eye(n_classes)[y]).coef_
    inverse_temperature = np.linalg.norm(coef) / np.linalg.norm(expected)
    assert (
        compute_relative_error(coef / inverse_temperature, expected)
        < {"exact": 1e-5, "primal": 1e-5, "iterative": 5e-3}[solver]
    )


def test_regions_are_ridge_on_columns_shrunk_to_their_mean(solver):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4, 50))
    y = X.sum(axis=1) @ rng.normal(size=50) + rng.normal(size=300)
    head = RidgeHeadRegressor(4, alpha=5).fit(X.reshape(300, -1), y)
    assert head.locality_ < 1
    mean = X.mean(axis=1, keepdims=True)
    shrunk = (mean + head.locality_ * (X - mean)).reshape(300, -1)
    expected = Ridge(5).fit(shrunk, y).predict(shrunk)
    tolerance = 1e-9 if solver == "exact" else 1e-3
    assert compute_relative_error(head.predict(X.reshape(300, -1)), expected) < tolerance


def test_regions_that_do_not_divide_the_columns_give_a_warning():
    X, Y = make_regression_data(30, 8)
    with pytest.warns(UserWarning, match="n_regions=9 does not divide the 8 columns"):
        head = RidgeHeadRegressor(9).fit(X, Y)
    assert_allclose(head.coef_, RidgeHeadRegressor(kernel="linear").fit(X, Y).coef_)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"kernel": "poly"}, {}, "kernel"),
        ({"alpha": 0}, {}, "alpha"),
        ({"alpha": "best"}, {}, "alpha"),
        ({"class_weight": "equal"}, {}, "class_weight"),
        ({"class_weight": {0: -1}}, {}, "class_weight"),
        ({}, {"sample_weight": [1, 1, 1, -1]}, "sample_weight"),
        ({}, {"sample_weight": [1, 1, 1, np.nan]}, "sample_weight"),
        ({}, {"groups": [1, 2, 3, "a"]}, "groups must be all strings or all numbers"),
        ({}, {"groups": [1, 2, 3]}, "groups must have one value for each of 4"),
        ({}, {"groups": [1, 2, 3, np.nan]}, "groups has a missing value: row 3"),
        ({}, {"groups": ["a", "b", "c", np.nan]}, "groups has a missing value: row 3"),
        ({}, {"groups": ["a", "b", "c", None]}, "groups has a missing value: row 3"),
        ({}, {"groups": pd.array([1, 2, 3, None])}, "groups has a missing value: row 3"),
    ],
)
def test_invalid_arguments_raise_with_their_name(settings, arguments, message):
    with pytest.raises(ValueError, match=message):
        RidgeHeadClassifier(**settings).fit(np.eye(4), [0, 1, 0, 1], **arguments)


def test_the_penalty_is_the_best_by_leave_one_out():
    X, Y = make_regression_data(80, 60, noise=5)
    alphas = PENALTIES * X.var(axis=0).sum()
    expected = RidgeCV(alphas, alpha_per_target=True).fit(X, Y)
    head = RidgeHeadRegressor(kernel="linear").fit(X, Y)
    assert head.alpha_ == pytest.approx(expected.alpha_)
    assert_allclose(head.coef_, expected.coef_, atol=1e-8)


def test_a_large_offset_in_float32_costs_no_accuracy(solver):
    X, Y = make_regression_data(400, 30)
    shifted = (X + 1e4).astype(np.float32)
    assert RidgeHeadRegressor().fit(shifted, Y).score(shifted, Y) > 0.97


def test_constant_features_predict_the_mean(solver):
    y = np.arange(300.0)
    assert_allclose(RidgeHeadRegressor().fit(np.ones((300, 4)), y).predict(np.ones((1, 4))), 149.5)


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [2, 5])
def test_probabilities_match_the_accuracy_on_new_rows(solver, n_classes):
    X, y = make_classification(
        4000, 300, n_informative=20, n_classes=n_classes, n_clusters_per_class=1, random_state=0
    )
    head = RidgeHeadClassifier().fit(X[:1500], y[:1500])
    confidence = head.predict_proba(X[1500:]).max(axis=1).mean()
    assert confidence == pytest.approx(head.score(X[1500:], y[1500:]), abs=0.07)


@pytest.mark.slow
def test_regions_share_weights_for_textures_and_not_for_objects(solver):
    rng = np.random.default_rng(0)
    y, noise = np.arange(1200) % 2, rng.normal(size=(1200, 9, 100))

    def fit_head(signal, n_regions):
        X = (noise + 0.1 * y[:, None, None] * signal).reshape(1200, -1)
        head = RidgeHeadClassifier(n_regions).fit(X[:200], y[:200])
        return head.locality_, head.score(X[200:], y[200:])

    global_signal, local_signal = rng.normal(size=100), rng.normal(size=(9, 100)) * 1.5
    locality, accuracy = fit_head(global_signal, 9)
    assert locality <= 0.2
    assert accuracy > fit_head(global_signal, 1)[1] + 0.03
    assert fit_head(local_signal, 9)[1] > fit_head(local_signal, 1)[1] - 0.02


def test_the_scaler_floors_the_variance_and_leaves_its_input():
    X = np.random.default_rng(0).normal(3, [2, 2, 1e-9], (1_500_000, 3)).astype(np.float32)
    frame = pd.DataFrame(X, columns=list("abc"))
    scaler = FeatureScaler().fit(frame).fit(frame)
    variance = X.var(axis=0, dtype=np.float64)
    expected = (X[:9] - X.mean(axis=0, dtype=float)) / np.sqrt(variance + 1e-3 * variance.mean())
    assert_allclose(scaler.transform(frame[:9]), expected, atol=1e-4)
    assert list(scaler.get_feature_names_out()) == list("abc")
    assert frame["a"].mean() == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize(("floor", "expected"), [(0, [2, 1]), (1, [6**0.5, 2**0.5])])
def test_the_floor_is_a_fraction_of_the_mean_variance(floor, expected):
    assert_allclose(FeatureScaler(floor=floor).fit([[0, 0.1], [4, 0.1]]).scale_, expected)


def test_the_scalers_weights_count_as_repeated_rows():
    X, _ = make_regression_data(30, 4)
    counts = np.arange(30) % 3
    weighted = FeatureScaler().fit(X, sample_weight=counts)
    assert_allclose(weighted.transform(X), FeatureScaler().fit(X.repeat(counts, 0)).transform(X))


@pytest.mark.slow
def test_a_rare_class_is_predicted_where_it_is_the_likeliest(solver):
    rng = np.random.default_rng(0)
    y = np.arange(6000) % 50 == 0
    X = rng.normal(size=(6000, 10)) + 1.3 * y[:, None]
    head = RidgeHeadClassifier().fit(X[:2000], y[:2000])
    assert head.predict(X[2000:])[y[2000:]].mean() > 0.6
    assert head.score(X[2000:], y[2000:]) > 0.99


def test_a_target_in_large_units_does_not_set_the_penalty():
    X, Y = make_regression_data(250, 18, noise=0)
    Y[:, 1] = 1000 * np.random.default_rng(1).normal(size=250)
    assert_allclose(
        RidgeHeadRegressor().fit(X, Y).predict(X)[:, 0], Y[:, 0], atol=Y[:, 0].std() / 2
    )


def test_the_scaler_skips_missing_values_as_its_parent_does():
    X, _ = make_regression_data(9000, 4)
    X[::7, 0], X[:5000, 1] = np.nan, np.nan
    scaler, expected = FeatureScaler().fit(X[:8000]).partial_fit(X[8000:]), StandardScaler().fit(X)
    for name in ("mean_", "var_", "n_samples_seen_"):
        assert_allclose(getattr(scaler, name), getattr(expected, name))


def test_masked_features_and_a_nan_among_strings_are_rejected():
    X, y = np.ma.masked_equal(np.eye(4), 1), [0, 1, 0, 1]
    for estimator in FeatureScaler(), RidgeHeadClassifier(), RidgeHeadRegressor():
        with pytest.raises(ValueError, match="X has masked values"):
            estimator.fit(X, y)
    with pytest.raises(ValueError, match="X has masked values"):
        RidgeHeadRegressor().fit(X.data, y).predict(X)
    with pytest.raises(ValueError, match="y has a missing value: row 2 is nan"):
        RidgeHeadClassifier().fit(X.data, ["a", "b", np.nan, "a"])


@pytest.mark.parametrize("head", [RidgeHeadClassifier(), RidgeHeadRegressor()])
@pytest.mark.parametrize("invalid_arguments", [{"y": [0, 1]}, {"groups": [0, 1]}])
def test_a_failed_refit_leaves_the_head_unfitted(head, invalid_arguments):
    X, y = make_classification(40, random_state=0)
    head.fit(X, y)
    with pytest.raises(ValueError, match="40"):
        head.fit(X, **{"y": y + 5} | invalid_arguments)
    with pytest.raises(NotFittedError):
        head.predict(X)


@pytest.mark.parametrize(
    ("estimator_class", "y", "message"),
    [
        (RidgeHeadRegressor, [1.5, None, 2.5, 3.0], "row 1 is None"),
        (RidgeHeadRegressor, np.array([1, "NaT", 2, 3], "m8[D]"), "row 1 is NaT"),
        (RidgeHeadRegressor, np.array([1, np.inf, 2, 3], object), "y contains inf"),
        (RidgeHeadClassifier, pd.Series(["a", None, "b", "a"], dtype="string"), "row 1 is <NA>"),
    ],
)
def test_a_missing_label_raises_with_its_row_index(estimator_class, y, message):
    with pytest.raises(ValueError, match=message):
        estimator_class().fit(np.eye(4), y)


def test_sparse_labels_get_scikit_learns_message():
    with pytest.raises(TypeError, match="Sparse data"):
        RidgeHeadClassifier().fit(np.eye(4), scipy.sparse.csr_array(np.eye(4)))


def test_a_column_in_far_larger_units_leaves_the_others_scaled_as_they_were():
    X, _ = make_regression_data(50, 30)
    dates = np.linspace(1.6e9, 1.7e9, 50)
    scaled = FeatureScaler(floor=1.0).fit_transform(np.column_stack([X, dates]))
    assert_allclose(scaled[:, :-1], (X - X.mean(0)) / np.sqrt(X.var(0) + X.var(0).mean()))
    assert_allclose(scaled[:, -1].std(), 1)


def test_the_primal_solver_selects_the_penalty_by_leaving_groups_out(monkeypatch):
    X, Y = make_regression_data(120, 60, noise=5)
    arguments = {"sample_weight": np.arange(120) % 3 + 1, "groups": np.arange(120) % 40}
    expected = RidgeHeadRegressor(kernel="linear").fit(X, Y, **arguments)
    monkeypatch.setattr(ridge_solver, "EXACT_ROWS", 100)
    monkeypatch.setattr(ridge_solver, "solve_exactly", None)
    head = RidgeHeadRegressor(kernel="linear").fit(X, Y, **arguments)
    assert_allclose(head.alpha_, expected.alpha_)
    assert_allclose(head.coef_, expected.coef_, atol=1e-9)


def test_easy_ill_conditioned_float32_features_converge_just_above_the_exact_limit(monkeypatch):
    monkeypatch.setattr(ridge_solver, "EXACT_ROWS", 300)
    rng, y = np.random.default_rng(0), np.arange(400) % 3
    latent = rng.normal(size=(400, 100)) + 3 * rng.normal(size=(3, 100))[y]
    X = (latent * np.geomspace(1, 1e-3, 100) @ rng.normal(size=(100, 600))).astype(np.float32)
    assert RidgeHeadClassifier().fit(X, y).score(X, y) == 1  # a ConvergenceWarning would raise


def test_the_primal_solver_holds_out_a_sample_of_many_rows(monkeypatch):
    monkeypatch.setattr(ridge_solver, "EXACT_ROWS", 100)
    monkeypatch.setattr(ridge_solver, "solve_exactly", None)
    X, Y = make_regression_data(1400, 60, noise=5)
    head = RidgeHeadRegressor(kernel="linear").fit(X[:600], Y[:600], groups=np.arange(600) // 2)
    assert_allclose(head.coef_, Ridge(head.alpha_).fit(X[:600], Y[:600]).coef_, atol=1e-9)
    best = RidgeCV(np.geomspace(0.1, 1e4, 20)).fit(X[:600], Y[:600])
    assert head.score(X[600:], Y[600:]) > best.score(X[600:], Y[600:]) - 0.02


@pytest.mark.parametrize(("target_count", "is_exact"), [(80, False), (160, True)])
def test_more_rows_are_solved_exactly_for_many_targets(monkeypatch, target_count, is_exact):
    monkeypatch.setattr(ridge_solver, "EXACT_ROWS", 50)
    monkeypatch.setattr(ridge_solver, "MAX_PRIMAL_COLUMNS", 0)
    monkeypatch.setattr(ridge_solver, "Subspace", subspace := Mock(wraps=iterative.Subspace))
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(100, 150)), rng.normal(size=(100, target_count))
    head = RidgeHeadRegressor(alpha=50.0).fit(X, Y)
    assert subspace.called != is_exact
    assert_allclose(head.coef_, Ridge(50).fit(X, Y).coef_, atol=1e-9 if is_exact else 1e-3)
