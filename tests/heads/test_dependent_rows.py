"""The heads generalise with duplicates, groups, weights and rare classes."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV, GroupKFold, LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import Pipeline

from skconv import FeatureScaler, RidgeHeadClassifier, RidgeHeadRegressor
from skconv._heads import groups as grouping
from skconv._heads import solver as ridge_solver
from skconv._heads.exact import PENALTIES
from skconv._heads.groups import find_groups


def make_objects(n, n_classes=4, columns=200, signal=0.12, seed=0):
    """Return features whose classes overlap, and the classes."""
    spectrum = np.geomspace(1.5, 0.5, columns)
    centers = signal * np.random.default_rng(99).normal(size=(n_classes, columns))
    y = np.arange(n) % n_classes
    return (np.random.default_rng(seed).normal(size=(n, columns)) + centers[y]) * spectrum, y


def make_noisy_copies(X, counts, noise):
    """Return noisy copies of each row, and the row that each came from."""
    source = np.arange(len(X)).repeat(counts)
    return X[source] + noise * np.random.default_rng(1).normal(size=X[source].shape), source


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 0.1])
def test_copies_cost_neither_accuracy_nor_calibration(solver, noise):
    (X, y), (X_test, y_test) = make_objects(200), make_objects(4000, seed=2)
    copies, source = make_noisy_copies(X, 2, noise)
    head = RidgeHeadClassifier().fit(copies, y[source])
    accuracy = head.score(X_test, y_test)
    assert head.n_groups_ == 200
    assert accuracy > RidgeHeadClassifier().fit(X, y).score(X_test, y_test) - 0.01
    assert head.predict_proba(X_test).max(axis=1).mean() == pytest.approx(accuracy, abs=0.07)


def test_a_regression_with_each_row_twice_does_as_well_as_the_clean_one(solver):
    X, _ = make_objects(2200)
    y = X[:, :20].sum(axis=1) + 4 * np.random.default_rng(3).normal(size=2200)
    clean, twice = (
        RidgeHeadRegressor().fit(X[:200].repeat(k, 0), y[:200].repeat(k)).score(X[200:], y[200:])
        for k in (1, 2)
    )
    assert twice == pytest.approx(clean, abs=0.03)
    assert clean > 0.2


@pytest.mark.slow
def test_a_score_across_found_groups_generalises_to_new_objects():
    (X, y), (X_test, y_test) = make_objects(200), make_objects(2000, seed=2)
    copies, source = make_noisy_copies(X, np.arange(200) // 4 % 6 + 1, 0.2)
    groups, head = find_groups(copies, labels=y[source]), RidgeHeadClassifier()
    predicted = cross_val_predict(
        head, copies, y[source], cv=GroupKFold().split(copies, None, groups)
    )
    expected = head.fit(copies, y[source]).score(X_test, y_test)
    assert np.mean(predicted == y[source]) == pytest.approx(expected, abs=0.08)


@pytest.mark.parametrize("counts", [2, 6, 40, np.arange(24) + 1])
@pytest.mark.parametrize("labelled", [False, True])
def test_any_number_of_near_copies_is_found(counts, labelled):
    X, y = make_objects(24, columns=700)
    copies, source = make_noisy_copies(X, counts, 0.1)
    detected = find_groups(copies, labels=y[source] if labelled else None)
    assert adjusted_rand_score(detected, source) == 1


@pytest.mark.parametrize(("n", "count"), [(10, 8), (30, 3)])
def test_noisy_copies_of_a_few_objects_are_found(n, count):
    X, y = make_objects(n, n_classes=2, columns=700)
    copies, source = make_noisy_copies(X, count, 0.4)
    assert adjusted_rand_score(find_groups(copies, labels=y[source]), source) == 1


def test_copies_are_found_where_not_all_rows_are_compared(monkeypatch):
    monkeypatch.setattr(grouping, "LEAF_ROWS", 128)
    X, y = make_objects(600, n_classes=2)
    copies, source = make_noisy_copies(X, 2, 0.1)
    detected = find_groups(copies, labels=y[source])
    assert np.mean(detected[::2] == detected[1::2]) > 0.95
    assert len(set(detected[::2])) == 600


@pytest.mark.parametrize("per_class", [2, 3, 8, 50])
@pytest.mark.parametrize("signal", [0.12, 10])
def test_a_clean_set_has_no_copies_even_if_its_classes_are_tight(per_class, signal):
    X, y = make_objects(6 * per_class, n_classes=6, signal=signal)
    assert RidgeHeadClassifier().fit(X, y).n_groups_ == len(X)


def test_copies_within_a_tight_class_are_found():
    X, y = make_objects(24, signal=10)
    copies, source = make_noisy_copies(X, 2, 0.1)
    assert adjusted_rand_score(find_groups(copies, labels=y[source]), source) == 1


def test_copies_join_given_groups_but_a_blank_in_each_does_not_join_them_all():
    X, _ = make_objects(100)
    slides = np.array(list("abcdefghij")).repeat(10)
    X[10] = X[0]
    assert (
        adjusted_rand_score(find_groups(X, groups=slides), np.char.replace(slides, "b", "a")) == 1
    )
    X[::10] = 0
    assert adjusted_rand_score(find_groups(X, groups=slides), slides) == 1


def test_rows_that_are_only_similar_do_not_join_given_groups():
    X, _ = make_objects(100)
    slides = np.arange(100) // 10
    X[10] = X[0] + 0.6 * X[10]
    assert len(set(find_groups(X)[[0, 10]])) == 1
    assert adjusted_rand_score(find_groups(X, groups=slides), slides) == 1


def test_the_penalty_is_the_best_by_leaving_each_weighted_group_out():
    X, _ = make_objects(60, columns=40)
    rng = np.random.default_rng(4)
    groups, weight = rng.integers(8, size=60), rng.uniform(0.5, 2, 60)
    y = X[:, :9].sum(axis=1) + 2 * rng.normal(size=8)[groups]
    alphas = PENALTIES * np.trace(np.cov(X.T, aweights=weight, ddof=0)) * weight.sum() / 8
    settings = {"groups": groups, "cv": LeaveOneGroupOut(), "params": {"sample_weight": weight}}
    errors = [weight @ (cross_val_predict(Ridge(a), X, y, **settings) - y) ** 2 for a in alphas]
    head = RidgeHeadRegressor(kernel="linear").fit(X, y, weight, groups)
    assert head.alpha_ == pytest.approx(alphas[np.argmin(errors)])


def make_polygon_pixels(n, seed):
    """Return pixels that are correlated within a polygon, but too noisy to be near duplicates."""
    X, y = make_objects(n, columns=60, signal=0.45, seed=seed)
    pixels, polygon = make_noisy_copies(X, 20, 1)
    spectrum = np.geomspace(1, 0.01, 60) * np.random.default_rng(5).normal(size=(60, 60))
    return pixels @ spectrum, y[polygon], polygon


@pytest.mark.slow
def test_given_groups_set_the_penalty_and_the_confidence_for_new_groups(solver):
    (X, y, groups), (X_test, y_test, _) = make_polygon_pixels(40, 0), make_polygon_pixels(200, 2)
    by_row, by_group = (
        RidgeHeadClassifier(kernel="linear").fit(X, y, groups=g) for g in (None, groups)
    )
    assert by_group.alpha_ > 10 * by_row.alpha_
    gaps = [
        h.predict_proba(X_test).max(axis=1).mean() - h.score(X_test, y_test)
        for h in (by_row, by_group)
    ]
    assert abs(gaps[1]) < 0.1 < gaps[0]


def test_groups_that_cannot_be_held_out_give_a_warning():
    X, y = make_objects(40)
    with pytest.warns(UserWarning, match="cannot hold out these groups"):
        head = RidgeHeadClassifier(kernel="linear").fit(X, y, groups=y)
    assert_allclose(head.coef_, RidgeHeadClassifier(kernel="linear").fit(X, y).coef_)


def test_a_class_within_one_group_is_still_predicted(solver):
    (X, y), (X_test, y_test) = make_objects(200, signal=0.5), make_objects(400, signal=0.5, seed=2)
    head = RidgeHeadClassifier().fit(X, y, groups=np.where(y == 0, -1, np.arange(200) // 8))
    assert head.score(X_test, y_test) > 0.95
    assert head.predict_proba(X_test).max(axis=1).mean() > 0.9


def make_rare_class_data(n, n_rare=10):
    X, y = make_objects(2 * n, n_classes=2, columns=60, signal=0.5)
    return np.r_[X[y == 1][:n_rare], X[y == 0][: n - n_rare]], (np.arange(n) < n_rare).astype(int)


@pytest.mark.slow
def test_the_order_of_the_rows_and_the_names_of_the_groups_do_not_matter(solver):
    X, y = make_rare_class_data(400)
    order = np.random.default_rng(0).permutation(400)
    for groups in None, np.arange(400) % 37:
        first = RidgeHeadClassifier().fit(X, y, groups=groups)
        renamed = None if groups is None else (-groups[order]).astype(str)
        second = RidgeHeadClassifier().fit(X[order], y[order], groups=renamed)
        assert_allclose(first.decision_function(X), second.decision_function(X), atol=1e-4)


def test_a_rare_class_has_one_recall_whichever_solver_runs(monkeypatch):
    monkeypatch.setattr(ridge_solver, "EXACT_ROWS", 400)
    X_test, y_test = make_objects(2000, n_classes=2, columns=60, signal=0.5, seed=2)
    heads = [
        RidgeHeadClassifier(kernel="linear").fit(*make_rare_class_data(n))
        for n in (400, 402, 499, 502)
    ]
    recalls = [head.predict(X_test[y_test == 1]).mean() for head in heads]
    assert min(recalls) > 0.5
    assert np.ptp(recalls) < 0.1


@pytest.mark.slow
def test_balanced_classes_are_weighted_rows_and_even_out_the_recalls(solver):
    X, y = make_objects(1600, n_classes=2, signal=0.1)
    X, y = (part[(y == 0) | (np.arange(1600) < 160)] for part in (X, y))
    X_test, y_test = make_objects(2000, n_classes=2, signal=0.1, seed=2)
    head = RidgeHeadClassifier(kernel="linear", class_weight="balanced").fit(X, y)
    weighted = RidgeHeadClassifier(kernel="linear").fit(X, y, len(y) / 2 / np.bincount(y)[y])
    assert_allclose(head.coef_, weighted.coef_, atol=1e-6)
    assert head.predict(X_test).mean() == pytest.approx(0.5, abs=0.08)
    assert RidgeHeadClassifier(kernel="linear").fit(X, y).predict(X_test).mean() < 0.25
    assert head.score(X_test, y_test) > 0.7


def test_the_weights_unit_changes_only_the_penalty(solver):
    X, y = make_objects(200)
    weight = np.arange(200) % 3
    first, second = (
        RidgeHeadClassifier(kernel="linear").fit(X, y, scale * weight) for scale in (1, 1e-3)
    )
    assert second.alpha_ == pytest.approx(1e-3 * first.alpha_)
    assert_allclose(first.predict_proba(X), second.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("head", [RidgeHeadClassifier, RidgeHeadRegressor])
def test_groups_and_weights_arrive_through_a_pipeline_and_a_search(head, routing):
    X, y = make_objects(72, columns=20)
    groups, weight = np.arange(72) // 8, np.arange(72) % 3 + 1.0
    model = Pipeline([("scale", FeatureScaler()), ("head", head(kernel="linear"))])
    prefixed_params = {
        "head__groups": groups,
        "head__sample_weight": weight,
        "scale__sample_weight": weight,
    }
    with sklearn.config_context(enable_metadata_routing=routing):
        search = GridSearchCV(model, {"head__alpha": ["auto"]}, cv=GroupKFold(3))
        search.fit(
            X, y, groups=groups, **({"sample_weight": weight} if routing else prefixed_params)
        )
    scaled = FeatureScaler().fit_transform(X, sample_weight=weight)
    assert search.best_estimator_["head"].n_groups_ == 9
    assert_array_equal(
        search.best_estimator_["head"].coef_,
        head(kernel="linear").fit(scaled, y, weight, groups).coef_,
    )


def test_uninformative_groups_do_not_lower_the_confidence():
    X, y = make_objects(2400, columns=30, signal=1)
    plain, grouped = (
        RidgeHeadClassifier().fit(X[:400], y[:400], groups=groups).predict_proba(X[400:])
        for groups in (None, np.arange(400) // 134)
    )
    assert grouped.max(axis=1).mean() == pytest.approx(plain.max(axis=1).mean(), abs=0.02)


@pytest.mark.parametrize("counts", [(1, 1, 1, 1), (30, 1, 0, 0)])
def test_classes_of_one_example_are_learned_as_a_ridge_would(counts):
    X, y = make_objects(400, signal=0.5)
    rows = np.arange(400) // 4 < np.take(counts, y)
    head = RidgeHeadClassifier(class_weight="balanced").fit(X[rows], y[rows])
    X_test = ~rows & np.isin(y, head.classes_)
    ridge = RidgeClassifier(200, class_weight="balanced").fit(X[rows], y[rows])
    assert head.score(X[X_test], y[X_test]) > ridge.score(X[X_test], y[X_test]) - 0.03
    assert head.predict_proba(X[X_test]).max() > 0.5


def test_a_missing_string_label_raises():
    with pytest.raises(ValueError, match="row 2 is None"):
        RidgeHeadClassifier().fit(np.eye(4), ["a", "b", None, "a"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("count", [12, 100])
def test_a_class_within_one_group_is_still_learned(count, seed):
    rng = np.random.default_rng(seed)
    y = np.r_[np.arange(400 - count) % 2, [2] * count]
    groups = np.where(y == 2, -1, np.arange(400) // 30)
    X, X_test = rng.normal(size=(2, 400, 40)) + 4 * np.eye(40)[y]
    head = RidgeHeadClassifier().fit(X, y, groups=groups)
    assert np.mean(head.predict(X_test[y == 2]) == 2) > 0.8
