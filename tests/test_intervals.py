"""Intervals against SciPy's exact ones, and their coverage in simulations with a known truth."""

import numpy as np
import pytest
import scipy.stats
from sklearn import metrics

from skconv import _intervals as intervals

NUMERIC_SCORES = [
    (intervals.estimate_mean_absolute_error, metrics.mean_absolute_error, 0.5 * (2 / np.pi) ** 0.5),
    (intervals.estimate_root_mean_squared_error, metrics.root_mean_squared_error, 0.5),
    (intervals.estimate_r2, metrics.r2_score, 0.75),
]


def measure_coverage(draw_interval, expected, trial_count=150):
    rng = np.random.default_rng(0)
    _, low, high = np.transpose([draw_interval(rng) for _ in range(trial_count)])
    return np.mean((low <= expected) & (expected <= high)), np.median(high - low)


@pytest.mark.parametrize(("correct", "total"), [(0, 1), (1, 1), (2, 2), (0, 9), (58, 60), (60, 60)])
def test_accuracy_of_independent_rows_has_the_exact_interval(correct, total):
    actual = intervals.estimate_accuracy(["a"] * total, ["a"] * correct + ["b"] * (total - correct))
    expected = scipy.stats.binomtest(correct, total).proportion_ci()
    assert actual == pytest.approx((correct / total, *expected))


@pytest.mark.parametrize("correct", [5, 10])
def test_groups_of_identical_rows_count_once(correct):
    groups = np.arange(10).repeat(20)
    actual = intervals.estimate_accuracy(np.ones(200, bool), groups < correct, groups)
    assert actual[1:] == pytest.approx(scipy.stats.binomtest(correct, 10).proportion_ci())


@pytest.mark.parametrize(("concentration", "max_width"), [(3, 0.45), (1000, 0.2)])
def test_accuracy_covers_with_unequal_groups(concentration, max_width):
    def draw_interval(rng):
        groups = np.arange(12).repeat(rng.integers(5, 40, 12))
        rates = rng.beta(0.85 * concentration, 0.15 * concentration, 12)
        correct = rng.random(len(groups)) < rates[groups]
        return intervals.estimate_accuracy(np.ones(len(groups), bool), correct, groups)

    coverage, width = measure_coverage(draw_interval, 0.85)
    assert coverage > 0.92
    assert width < max_width


def test_balanced_accuracy_covers_with_a_rare_class():
    labels = np.arange(200) < 8

    def draw_interval(rng):
        predictions = labels ^ (rng.random(200) < np.where(labels, 0.4, 0.02))
        interval = intervals.estimate_balanced_accuracy(labels, predictions)
        assert interval[0] == pytest.approx(metrics.balanced_accuracy_score(labels, predictions))
        return interval

    coverage, width = measure_coverage(draw_interval, 0.79)
    assert coverage > 0.9
    assert width < 0.4


@pytest.mark.slow
@pytest.mark.parametrize(("estimate", "compute_score", "expected"), NUMERIC_SCORES)
@pytest.mark.parametrize(("group_count", "group_size"), [(12, 1), (20, 10)])
def test_numeric_scores_cover(estimate, compute_score, expected, group_count, group_size):
    groups = np.arange(group_count).repeat(group_size)

    def draw_interval(rng):
        shared, own = (
            rng.normal(size=(2, group_count))[:, groups],
            rng.normal(size=(2, len(groups))),
        )
        targets, errors = 0.8 * shared + 0.6 * own
        interval = estimate(targets, targets + 0.5 * errors, groups)
        assert interval.estimate == pytest.approx(compute_score(targets, targets + 0.5 * errors))
        return interval

    coverage, width = measure_coverage(draw_interval, expected)
    assert coverage > 0.9
    assert width < 5 / group_count**0.5


def test_numeric_scores_without_variation():
    targets = np.arange(6.0)
    assert intervals.estimate_r2(targets, targets) == (1, 1, 1)
    assert intervals.estimate_mean_absolute_error(targets, targets + 2) == (2, 2, 2)
    assert intervals.estimate_mean_absolute_error(targets, targets + 2, [0] * 6) == (2, 0, np.inf)
    assert intervals.estimate_r2(np.ones(6), targets) == (0, -np.inf, 1)


def test_cross_validation_doubles_the_variance():
    actual = intervals.estimate_accuracy([True] * 40, np.arange(40) < 30, cross_validated=True)
    assert actual[1:] == pytest.approx(scipy.stats.binomtest(15, 20).proportion_ci())
    errors = np.arange(20.0), np.zeros(20)
    mean, _, high = intervals.estimate_mean_absolute_error(*errors)
    wider = intervals.estimate_mean_absolute_error(*errors, cross_validated=True).high
    assert np.log(wider / mean) == pytest.approx(np.sqrt(2) * np.log(high / mean))


def test_few_labels_correct_the_counts_only_partly():
    estimate, low, _ = intervals.estimate_class_counts([800, 200], [[9, 1], [0, 10]])[1]
    assert low < 1000 * (0.2 - 0.1) / 0.9 < estimate < 200


def test_effective_confusion_discounts_groups():
    labels, predictions = list("aaaabbbb"), list("aabbbbbb")
    actual = intervals.compute_effective_confusion(labels, predictions, list("bac"))
    np.testing.assert_allclose(actual, [[4, 0, 0], [2, 2, 0], [0, 0, 0]])
    actual = intervals.compute_effective_confusion(
        labels, predictions, list("ab"), np.arange(8) // 2
    )
    np.testing.assert_allclose(actual, [[1, 1], [0, 2]])


def test_two_class_counts_equal_the_rogan_gladen_estimate():
    negative, positive = intervals.estimate_class_counts([700, 300], [[9e8, 1e8], [2e8, 8e8]])
    assert positive.estimate == pytest.approx(1000 * (0.3 + 0.9 - 1) / (0.8 + 0.9 - 1))
    assert negative == pytest.approx(1000 - np.array(positive)[[0, 2, 1]])


@pytest.mark.slow
@pytest.mark.parametrize(("held_out_count", "max_width"), [(25, 250), (100_000, 50)])
def test_counts_cover_under_changed_class_frequencies(held_out_count, max_width, monkeypatch):
    monkeypatch.setattr(intervals, "DRAW_COUNT", 120)
    rates = np.array([[0.9, 0.08, 0.02], [0.15, 0.8, 0.05], [0.1, 0.1, 0.8]])

    def draw_interval(rng):
        predicted = rng.multinomial([800, 150, 50], rates).sum(axis=0)
        return intervals.estimate_class_counts(predicted, rng.multinomial(held_out_count, rates))[1]

    coverage, width = measure_coverage(draw_interval, 150, 50)
    assert coverage >= 0.88
    assert width < max_width


def test_counts_of_an_uninformative_model_are_unbounded():
    assert intervals.estimate_class_counts([50, 50], [[9, 9], [9, 9]])[0][1:] == pytest.approx(
        (0, 100)
    )
    assert intervals.estimate_class_counts([0, 0], np.eye(2)) == [(0, 0, 0)] * 2
    with pytest.raises(ValueError, match="each of the 3 predicted_counts"):
        intervals.estimate_class_counts([1, 2, 3], np.eye(2))
