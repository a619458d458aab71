"""Suggestions and label checks, against scikit-learn's Gaussian process and planted errors."""

import numpy as np
import pytest
from sklearn.datasets import load_digits, make_blobs
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut
from sklearn.preprocessing import normalize

from skconv import labelling
from skconv._heads.kernel import GAMMA
from skconv.labelling import estimate_error_probabilities, find_label_errors, suggest_samples

KERNEL = RBF((2 * GAMMA) ** -0.5)
DIGITS, DIGIT_LABELS = (array[:400] for array in load_digits(return_X_y=True))


def fit_process(rows, targets, kernel=KERNEL):
    return GaussianProcessRegressor(kernel, alpha=0.03, optimizer=None).fit(rows, targets)


def make_regression(noise):
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(150, 6))
    return latent @ rng.normal(size=(6, 40)), 20 + 4 * latent[:, 0] + noise * rng.normal(size=150)


@pytest.mark.parametrize("labelled", [[], [3, 17]])
def test_each_suggestion_minimizes_the_posterior_variance(labelled):
    features = DIGITS[:25]
    rows, expected = normalize(features - features.mean(axis=0)), list(labelled)

    def compute_variance(index):
        process = fit_process(rows[[*expected, index]], np.zeros(len(expected) + 1))
        return np.square(process.predict(rows, return_std=True)[1])[:, None][candidates].sum()

    candidates = np.setdiff1d(np.arange(25), labelled)
    for _ in range(4):
        expected.append(min(np.setdiff1d(candidates, expected), key=compute_variance))
    assert [*labelled, *suggest_samples(features, 4, labelled_indices=labelled)] == expected


def test_suggestions_train_a_better_model_than_random_rows():
    def compute_accuracy(index):
        model = LogisticRegression().fit(DIGITS[index] / 16, DIGIT_LABELS[index])
        return model.score(DIGITS / 16, DIGIT_LABELS)

    draws = [np.random.default_rng(seed).permutation(400)[:25] for seed in range(5)]
    assert compute_accuracy(suggest_samples(DIGITS, 25)) > max(map(compute_accuracy, draws))


def test_later_rounds_suggest_rows_near_the_class_boundary():
    features = np.random.default_rng(0).normal(size=(1000, 3))
    labelled = np.arange(60)
    labels = features[labelled, 0] > 0
    suggested = suggest_samples(features, 20, labelled_indices=labelled, labels=labels)
    assert np.abs(features[suggested, 0]).mean() < np.abs(features[:, 0]).mean() / 2


@pytest.mark.parametrize("labels", [["a", "a", "a"], [0.5, 1.5, 7.0], np.ones((3, 2))])
def test_labels_without_two_classes_select_by_variance(labels):
    expected = suggest_samples(DIGITS, 5, labelled_indices=[0, 1, 2])
    actual = suggest_samples(DIGITS, 5, labelled_indices=[0, 1, 2], labels=labels)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("labels", [None, ["a", "b"]])
def test_every_distinct_row_is_suggested_once(labels, monkeypatch):
    monkeypatch.setattr(labelling, "_POOL_ROWS", 8)
    monkeypatch.setattr(labelling, "_MAX_POOL_SAMPLES", 3)
    features = np.tile(DIGITS[:20], (3, 1))
    suggested = suggest_samples(features, 50, labelled_indices=[20, 41], labels=labels)
    assert sorted(suggested % 20) == list(range(2, 20))


def test_near_duplicates_are_not_suggested_twice():
    features = np.tile(DIGITS[:60], (4, 1)) + np.random.default_rng(0).normal(0, 0.2, (240, 64))
    assert len(set(suggest_samples(features, 30) % 60)) == 30


def test_suggestions_ignore_row_order_and_storage(tmp_path, monkeypatch):
    monkeypatch.setattr(labelling, "_POOL_ROWS", 100)
    order = np.random.default_rng(0).permutation(400)
    np.save(tmp_path / "features.npy", DIGITS[order].astype(np.float32))
    suggested = suggest_samples(np.load(tmp_path / "features.npy", mmap_mode="r"), 10)
    np.testing.assert_array_equal(order[suggested], suggest_samples(DIGITS, 10))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_samples": -1}, "n_samples"),
        ({"labelled_indices": [400]}, "from 0 to 399"),
        ({"labelled_indices": [True, False]}, "integers"),
        ({"labels": [1, 2]}, "each of 0 labelled rows"),
        ({"labelled_indices": [0, 1], "labels": ["a", None]}, "missing value"),
        ({"features": np.full((3, 2), np.nan)}, "NaN"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        suggest_samples(**{"features": DIGITS, "n_samples": 2, **arguments})


def test_scores_equal_those_of_refitting_without_the_group(monkeypatch):
    captured = []
    monkeypatch.setattr(labelling, "infer_class_errors", lambda *data: captured.append(data[1]))
    features, labels, groups = DIGITS[:60], DIGIT_LABELS[:60], np.arange(60) // 7
    estimate_error_probabilities(features, labels, groups=groups)
    rows = normalize(features - features.mean(axis=0))
    for train, test in LeaveOneGroupOut().split(rows, groups=groups):
        process = fit_process(rows[train], np.eye(10)[labels[train]], KERNEL + ConstantKernel())
        np.testing.assert_allclose(captured[0][test], process.predict(rows[test]), atol=1e-4)


@pytest.mark.parametrize("training_rows", [1500, 200])
def test_wrong_classes_rank_first_and_pass_the_cutoff(training_rows, monkeypatch):
    monkeypatch.setattr(labelling, "_MAX_TRAINING_ROWS", training_rows)
    wrong = np.arange(400) % 21 == 0
    labels = np.where(wrong, (DIGIT_LABELS + 3) % 10, DIGIT_LABELS).astype(str)
    assert wrong[find_label_errors(DIGITS, labels)[:40]].sum() == 20
    flagged = estimate_error_probabilities(DIGITS, labels) > 0.5
    assert flagged[wrong].sum() >= 18
    assert flagged[~wrong].sum() <= 6


@pytest.mark.parametrize("frequencies", [(0.5, 0.5), (0.95, 0.05)])
def test_unpredictable_classes_are_not_label_errors(frequencies):
    rng = np.random.default_rng(0)
    labels = rng.choice(2, 200, p=frequencies)
    assert estimate_error_probabilities(rng.normal(size=(200, 30)), labels).max() < 0.5


def test_groups_and_copies_do_not_confirm_their_own_label():
    features, labels = make_blobs(60, 20, centers=2, cluster_std=4, random_state=0)
    labels[0] = 1 - labels[0]
    features, labels, groups = (array.repeat(3, 0) for array in (features, labels, np.arange(60)))
    assert set(find_label_errors(features, labels)[:3]) == {0, 1, 2}
    features += np.random.default_rng(0).normal(0, 0.1, features.shape)
    assert estimate_error_probabilities(features, labels)[:3].max() < 0.5
    assert estimate_error_probabilities(features, labels, groups=groups)[:3].min() > 0.5


def test_class_with_one_row_is_not_flagged():
    labels = np.r_[10, DIGIT_LABELS[1:]]
    assert estimate_error_probabilities(DIGITS, labels)[0] == 0


@pytest.mark.parametrize("noise", [0.5, 50])
def test_correct_numeric_targets_are_not_flagged(noise):
    assert estimate_error_probabilities(*make_regression(noise)).max() < 0.5


def test_wrong_numeric_targets_are_flagged():
    features, targets = make_regression(0.5)
    low, high = targets.argsort()[[10, -10]]
    targets[[low, high]] = targets[[high, low]]
    targets[0] *= 1000
    for labels in targets, np.c_[np.ones(150), targets]:
        assert set(find_label_errors(features, labels)[:3]) == {0, low, high}
        flagged = np.flatnonzero(estimate_error_probabilities(features, labels) > 0.5)
        assert {0, low, high} <= set(flagged)
        assert len(flagged) <= 5


def test_single_class_flags_distant_rows():
    features = np.random.default_rng(0).normal(size=(80, 50))
    features[7] *= 3
    probabilities = estimate_error_probabilities(features, ["good"] * 80)
    assert np.flatnonzero(probabilities > 0.5).tolist() == [7]


@pytest.mark.parametrize("labels", [["a"], ["a", "a"], ["a", "b"], [1.0, 2.0], [0, 0, 1]])
def test_few_rows_give_no_errors(labels):
    assert estimate_error_probabilities(DIGITS[: len(labels)], labels).max() < 0.5
