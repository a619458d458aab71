"""95% confidence intervals for scores and for class counts.

They assume that the groups, or the rows if there are no groups, are a random sample. A score on
rows that were selected by `suggest_samples` does not estimate the score on other rows.

Pass ``cross_validated=True`` if the predictions come from cross-validation, and the interval is to
hold for the model that is fitted on all rows.
"""

from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.stats
from numpy.typing import ArrayLike
from sklearn.metrics import confusion_matrix, r2_score

from skconv._heads.groups import as_codes
from skconv._utils.base import Array

TAIL_PROBABILITY = 0.025  # on each side
DRAW_COUNT = 1000  # of confusion matrices; leaves 25 in each tail
# Folds share their training rows, so their errors are correlated. Nadeau and Bengio (2003) correct
# the variance by 1 + k / (k - 1) for k folds.
CROSS_VALIDATION_VARIANCE_RATIO = 2
# Added to each class for the estimated counts. With few labels, a full correction adds more error
# than it removes.
PRIOR_CORRECT_COUNT = 8


class Interval(NamedTuple):
    """An estimate, and the bounds of its 95% confidence interval."""

    estimate: float
    low: float
    high: float


def estimate_accuracy(
    labels: ArrayLike,
    predictions: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    cross_validated: bool = False,
) -> Interval:
    """Return the accuracy, with the Clopper-Pearson interval for the effective sample size."""
    correct_mask = np.equal(labels, predictions)
    return _estimate_proportion(correct_mask, np.ones(len(correct_mask)), groups, cross_validated)


def estimate_balanced_accuracy(
    labels: ArrayLike,
    predictions: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    cross_validated: bool = False,
) -> Interval:
    """Return the mean recall of the classes in `labels`."""
    correct_mask = np.equal(labels, predictions)
    classes = as_codes(labels, "labels", len(correct_mask))
    return _estimate_proportion(
        correct_mask, 1 / np.bincount(classes)[classes], groups, cross_validated
    )


def estimate_mean_absolute_error(
    targets: ArrayLike,
    predictions: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    cross_validated: bool = False,
) -> Interval:
    """Return the mean absolute error of one target."""
    return _estimate_mean(
        np.abs(np.subtract(targets, predictions, dtype=float)), groups, cross_validated
    )


def estimate_root_mean_squared_error(
    targets: ArrayLike,
    predictions: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    cross_validated: bool = False,
) -> Interval:
    """Return the root mean squared error of one target."""
    squares = np.subtract(targets, predictions, dtype=float) ** 2
    return Interval(*np.sqrt(_estimate_mean(squares, groups, cross_validated)).tolist())


def estimate_r2(
    targets: ArrayLike,
    predictions: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    cross_validated: bool = False,
) -> Interval:
    """Return the coefficient of determination of one target."""
    values = np.asarray(targets, float)
    group, deviations = _encode_groups(groups, len(values)), values - values.mean()
    residual_squares = _sum_other_groups((values - np.asarray(predictions)) ** 2, group)
    with np.errstate(all="ignore"):
        row_counts = _sum_other_groups(np.ones(len(values)), group)
        total_squares = _sum_other_groups(deviations**2, group)
        total_squares -= _sum_other_groups(deviations, group) ** 2 / row_counts
        replicates = residual_squares / total_squares
    r2 = float(r2_score(values, predictions))
    unexplained = _compute_jackknife_interval(1 - r2, replicates, cross_validated)
    return Interval(r2, 1 - unexplained.high, 1 - unexplained.low)


def compute_effective_confusion(
    labels: ArrayLike, predictions: ArrayLike, classes: ArrayLike, groups: ArrayLike | None = None
) -> Array:
    """Return the confusion matrix, with each row scaled to its class's effective sample size."""
    labels, predictions = np.asarray(labels), np.asarray(predictions)
    confusion = confusion_matrix(labels, predictions, labels=classes).astype(float)
    group = _encode_groups(groups, len(labels))
    for row, label in zip(confusion, np.asarray(classes), strict=True):
        if size := np.count_nonzero(mask := labels == label):
            weight = np.full(size, 1 / size)
            row *= _estimate_effective_size(predictions[mask] == label, weight, group[mask]) / size
    return confusion


def estimate_class_counts(predicted_counts: ArrayLike, confusion: ArrayLike) -> list[Interval]:
    """Return the number of images in each class, corrected for the model's errors.

    The counts solve ``counts @ rates = predicted_counts``, where `rates` is the row-normalised
    `confusion` matrix of held-out predictions. The class frequencies may differ from those in
    training, but each class's error rates must not. The interval covers both the uncertainty of
    the rates and the random errors on these images.
    """
    observed, confusion = np.asarray(predicted_counts, float), np.asarray(confusion, float)
    class_count = len(observed)
    if confusion.shape != (class_count, class_count):
        raise ValueError(
            f"confusion must have a row and a column for each of the {class_count} "
            f"predicted_counts; got shape {confusion.shape}."
        )

    def solve_counts(rates: Array, totals: Array) -> Array:
        solution = scipy.optimize.nnls(rates.T, totals)[0]
        return solution * observed.sum() / (solution.sum() or 1)

    smoothed = confusion + PRIOR_CORRECT_COUNT * np.eye(class_count)
    counts = solve_counts(smoothed / smoothed.sum(axis=1, keepdims=True), observed)
    rng, draws = np.random.default_rng(0), []
    whole_counts = np.ceil(counts).astype(int)
    for _ in range(DRAW_COUNT):
        # The Dirichlet posterior, with one pseudo-observation for each class.
        rates = rng.gamma(confusion + 1 / class_count) + np.finfo(float).tiny
        rates /= rates.sum(axis=1, keepdims=True)
        noise = rng.multinomial(whole_counts, rates).sum(axis=0) - whole_counts @ rates
        draws.append(solve_counts(rates, observed - noise))
    low, high = np.quantile(draws, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY], axis=0)
    table = np.c_[counts, np.minimum(low, counts), np.maximum(high, counts)]
    return [Interval(*row) for row in table.tolist()]


def _encode_groups(groups: ArrayLike | None, row_count: int) -> Array:
    return np.arange(row_count) if groups is None else as_codes(groups, "groups", row_count)


def _estimate_proportion(
    correct_mask: Array, weight: Array, groups: ArrayLike | None, cross_validated: bool
) -> Interval:
    proportion = float(np.average(correct_mask, weights=weight))
    group = _encode_groups(groups, len(weight))
    size = _estimate_effective_size(correct_mask, weight / weight.sum(), group)
    size /= CROSS_VALIDATION_VARIANCE_RATIO if cross_validated else 1
    successes, failures = size * proportion, size * (1 - proportion)
    low = scipy.stats.beta.ppf(TAIL_PROBABILITY, successes, failures + 1) if successes else 0
    high = scipy.stats.beta.isf(TAIL_PROBABILITY, successes + 1, failures) if failures else 1
    return Interval(proportion, float(low), float(high))


def _estimate_effective_size(correct_mask: Array, weight: Array, group: Array) -> float:
    """Return the number of independent rows whose mean has the same variance.

    This follows Korn and Graubard (1998). `weight` sums to 1. The result lies between the effective
    numbers of groups and of rows.
    """
    row_count = 1 / np.square(weight).sum()
    group_count = 1 / np.square(np.bincount(group, weight)).sum()
    if np.ptp(group) == 0:
        return 1
    proportion = weight @ correct_mask
    variance = np.square(np.bincount(group, weight * (correct_mask - proportion))).sum()
    variance *= group_count / (group_count - 1)
    # A pseudo-error that is fully correlated within its group decides when errors are few.
    size = (proportion * (1 - proportion) + 1 / row_count) / (
        variance + 1 / (row_count * group_count)
    )
    quantiles = scipy.stats.t.isf(TAIL_PROBABILITY, [row_count - 1, group_count - 1])
    return float(np.clip(size * (quantiles[0] / quantiles[1]) ** 2, group_count, row_count))


def _sum_other_groups(values: Array, group: Array) -> Array:
    """Return, for each group, the sum of the `values` outside it."""
    sums = np.bincount(group, values)
    return sums.sum() - sums


def _estimate_mean(errors: Array, groups: ArrayLike | None, cross_validated: bool) -> Interval:
    group = _encode_groups(groups, len(errors))
    row_counts = _sum_other_groups(np.ones(len(errors)), group)
    with np.errstate(invalid="ignore"):
        replicates = _sum_other_groups(errors, group) / row_counts
    return _compute_jackknife_interval(float(errors.mean()), replicates, cross_validated)


def _compute_jackknife_interval(
    estimate: float, replicates: Array, cross_validated: bool
) -> Interval:
    """Return a t interval on the log scale, from the estimates that leave out one group each."""
    if len(replicates) > 1 and not replicates.any():
        return Interval(estimate, estimate, estimate)
    if len(replicates) < 2 or not (np.isfinite(replicates) & (replicates > 0)).all():
        return Interval(estimate, 0, np.inf)
    squares = (np.log(replicates) - np.log(replicates).mean()) ** 2
    variance = (len(squares) - 1) * squares.mean()
    variance *= CROSS_VALIDATION_VARIANCE_RATIO if cross_validated else 1
    # Satterthwaite's approximation: a variance that few groups dominate has few degrees of freedom.
    degrees = 2 * squares.sum() ** 2 / (np.square(squares).sum() or 1)
    quantile = scipy.stats.t.isf(TAIL_PROBABILITY, np.clip(degrees, 1, len(squares) - 1))
    with np.errstate(over="ignore"):
        factor = float(np.exp(quantile * np.sqrt(variance)))
    return Interval(estimate, estimate / factor, estimate * factor)
