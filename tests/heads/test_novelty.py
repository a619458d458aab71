"""`score_samples`, `NoveltyDetector`, and the probabilities of unusual rows."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.metrics import log_loss
from sklearn.neighbors import NearestNeighbors

import skconv
from skconv import NoveltyDetector, RidgeHeadClassifier, RidgeHeadRegressor
from skconv._heads import reference


def make_rows(row_count, seed=0, column_count=20):
    """Return features and labels of three classes, with the proportions 2:1:1."""
    y = np.array([0, 0, 1, 2])[np.arange(row_count) % 4]
    noise = np.random.default_rng(seed).normal(size=(row_count, column_count))
    return noise + 3 * np.eye(column_count)[y], y


@pytest.mark.parametrize("head", [NoveltyDetector(), RidgeHeadClassifier(), RidgeHeadRegressor()])
def test_the_score_is_the_conformal_p_value_of_the_neighbor_distance(head):
    (X, y), (X_test, _) = make_rows(100), make_rows(200, seed=1)
    neighbors = NearestNeighbors(n_neighbors=3).fit(X)
    calibration, distances = (neighbors.kneighbors(rows)[0].mean(1) for rows in (None, X_test))
    expected = (1 + (calibration >= distances[:, None]).sum(axis=1)) / 101
    scores, within_range = head.fit(X, y).score_samples(X_test), distances <= calibration.max()
    assert_allclose(scores[within_range], expected[within_range])
    assert (scores[~within_range] < 1 / 101).all()


@pytest.mark.parametrize(("row_count", "column_count"), [(20, 20), (200, 700)])
def test_about_one_percent_of_new_rows_is_flagged_and_all_shifted_rows(row_count, column_count):
    X_test, _ = make_rows(300, 99, column_count)
    detectors = [NoveltyDetector().fit(make_rows(row_count, s, column_count)[0]) for s in range(20)]
    assert 0.003 < np.mean([detector.predict(X_test) == -1 for detector in detectors]) < 0.02
    assert (detectors[0].predict(X_test + 2) == -1).all()


def test_groups_calibrate_the_score_for_new_groups():
    groups = np.arange(200).repeat(5)
    X = make_rows(200)[0][groups] + make_rows(1000, seed=1)[0]
    by_row, by_group = (
        np.mean(NoveltyDetector(significance=0.1).fit(X[:500], groups=g).predict(X[500:]) == -1)
        for g in (None, groups[:500])
    )
    assert by_group < 0.15 < by_row


def test_the_reference_set_is_bounded_and_includes_a_rare_class(monkeypatch):
    monkeypatch.setattr(reference, "MAX_REFERENCE_ROWS", 40)
    X, y = make_rows(400)[0], np.arange(400) < 10
    X[y] += 10
    head = RidgeHeadClassifier(kernel="linear").fit(X[5:], y[5:])
    assert head.get_reference_set().rows.shape == (40, 20)
    assert np.median(head.score_samples(X[:5])) > 0.1


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_probabilities_fall_to_the_priors_only_for_unusual_rows(kernel):
    head = RidgeHeadClassifier(kernel=kernel).fit(*make_rows(200))
    X_test, y_test = make_rows(2000, seed=1)
    uncorrected_loss = log_loss(y_test, softmax(head.decision_function(X_test), axis=1))
    assert log_loss(y_test, head.predict_proba(X_test)) < uncorrected_loss + 1e-3
    extreme_rows = 1e12 * np.eye(20)[:2]
    # An extreme example of class 1 keeps its class, tied with the most common one.
    expected = [[0.5, 0.25, 0.25], [0.4, 0.4, 0.2]]
    assert_allclose(head.predict_proba(extreme_rows), expected, atol=1e-5)
    rows = np.r_[extreme_rows, X_test * np.geomspace(1, 100, 2000)[:, None]]
    assert_array_equal(head.predict(rows), head.predict_proba(rows).argmax(axis=1))


def test_identical_training_rows_make_any_other_row_novel():
    detector = NoveltyDetector().fit(np.ones((5, 3)))
    assert detector.predict([[1, 1, 1], [1, 1, 2]]).tolist() == [1, -1]


def test_a_head_of_format_2_has_no_score_and_keeps_its_probabilities():
    state = {"n_regions": 1, "alpha": "auto", "class_weight": None, "_format_version": 2}
    state |= {"coef_": np.array([[2.0]]), "intercept_": np.zeros(1), "classes_": np.arange(2)}
    head = RidgeHeadClassifier()
    head.__setstate__(state)
    head = pickle.loads(pickle.dumps(head))
    assert_allclose(head.predict_proba([[9.0]]), softmax([[0, 18.0]], axis=1))
    with pytest.raises(ValueError, match="Fit it again"):
        head.score_samples([[9.0]])


def test_a_recipe_with_a_detector_fits_without_labels_and_is_saved(tmp_path):
    images = np.random.default_rng(0).integers(100, 140, (41, 12, 12), np.uint8)
    images[-1, :, ::2] = 0
    model = skconv.recipes.random_features(8, head=NoveltyDetector(), random_state=0)
    skconv.save(model.fit(images[:30]), tmp_path / "model.skops")
    scores = skconv.load(tmp_path / "model.skops").score_samples(images[30:])
    assert_array_equal(scores, model.score_samples(images[30:]))
    assert scores[-1] < 0.01 < np.median(scores)
