"""Select the images to label, and find the labels to check.

Both model the features as a Gaussian process with the heads' Gaussian kernel. `features` are what
a recipe's head receives: ``model[:-1].fit_transform(images)``, which needs no labels. They may be
memory-mapped.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
import scipy.stats
from numpy.typing import ArrayLike
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.utils import check_array

from skconv._heads.batches import compute_column_moments, map_batches
from skconv._heads.checks import check_no_missing
from skconv._heads.groups import as_codes, merge_groups
from skconv._heads.kernel import compute_gaussian_kernel, normalize_rows
from skconv._heads.label_noise import infer_class_errors, infer_target_errors
from skconv._heads.problem import sample_classes
from skconv._heads.reference import NEIGHBOR_COUNT
from skconv._utils.base import Array
from skconv._utils.validation import check_number

__all__ = ["estimate_error_probabilities", "find_label_errors", "suggest_samples"]

_NOISE_VARIANCE = 0.03  # of a label, relative to the kernel's diagonal
_MAX_TRAINING_ROWS = 1500  # bounds the cost of predicting a row
_POOL_ROWS = 3000  # candidates whose kernel matrix is computed
_MAX_POOL_SAMPLES = 500  # suggestions from one pool
_UNCERTAIN_FRACTION = 0.1  # a row's weight falls by a factor e per this fraction of the ranking
_LINEAR_RANGE = 2  # in standard deviations; targets are compressed logarithmically beyond it


class _FeatureMatrix:
    """Features that are read in batches, with their mean and the identity of equal rows."""

    def __init__(self, features: ArrayLike) -> None:
        if np.ma.is_masked(features):
            raise ValueError("features has masked values. Remove or fill those rows.")
        self.rows = check_array(features, ensure_all_finite=False, input_name="features")
        self.mean = compute_column_moments(self.rows, np.ones(len(self.rows)))[1]
        direction = np.random.default_rng(0).normal(size=len(self.mean))
        # Avoid BLAS: its rounding depends on the row index, and equal rows need equal keys.
        keys = map_batches(lambda batch, _: (batch * direction).sum(axis=1), self.rows)
        _, self.first_index, self.distinct_index = np.unique(
            np.concatenate(list(keys)), return_index=True, return_inverse=True
        )

    def read_unit_rows(self, index: Array) -> Array:
        return normalize_rows(np.asarray(self.rows[index], float), self.mean).astype(np.float32)

    def map_kernel(self, function: Callable[[Array, slice], Array], landmarks: Array) -> Array:
        """Concatenate ``function(kernel_values, row_index)`` over batches of all rows."""

        def process_batch(batch: Array, row_index: slice) -> Array:
            unit_rows = normalize_rows(batch, self.mean).astype(np.float32, copy=False)
            return function(compute_gaussian_kernel(unit_rows, landmarks), row_index)

        return np.concatenate(list(map_batches(process_batch, self.rows)))

    def sample_rows(self, index: Array, classes: Array, count: int) -> Array:
        """Return up to `count` positions in `index`, from every class, regardless of row order."""
        order = np.lexsort((self.distinct_index[index], classes))
        return order[sample_classes(classes[order], count)[0]]


def suggest_samples(
    features: ArrayLike,
    n_samples: int,
    *,
    labelled_indices: ArrayLike | None = None,
    labels: ArrayLike | None = None,
) -> Array:
    """Return the indices of the rows to label next, best first.

    Each suggestion is the row whose label removes the most variance from all rows. Once `labels`
    has two classes, rows count more the smaller the margin between their two best classes is.
    The suggestions are not a random sample, so a score on them does not hold for other rows.

    Parameters
    ----------
    features : array of shape (n_rows, n_features)
        The features of all images, labelled or not.
    n_samples : int
        The number of suggestions. There are fewer if the distinct unlabelled rows run out.
    labelled_indices : array of int or None, default=None
        The rows that have a label. Neither they nor their exact copies are suggested.
    labels : array or None, default=None
        The label of each of `labelled_indices`. Floats are numeric targets, and others are classes.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skconv.labelling import suggest_samples
    >>> X, y = load_digits(return_X_y=True)
    >>> len(set(y[suggest_samples(X, 20)]))
    10
    """
    check_number(n_samples, "n_samples", 0, integer=True)
    matrix = _FeatureMatrix(features)
    labelled = _check_indices(labelled_indices, len(matrix.rows))
    candidates = np.delete(matrix.first_index, matrix.distinct_index[labelled])
    weight = np.ones(len(matrix.rows))
    classes = (
        np.zeros_like(labelled) if labels is None else _encode_labels(labels, len(labelled))[1]
    )
    if has_margins := classes.any():
        margins = _compute_margins(matrix, labelled, classes)
        candidates = candidates[np.argsort(margins[candidates], kind="stable")]
        weight[candidates] = np.exp(-np.linspace(0, 1 / _UNCERTAIN_FRACTION, len(candidates)))

    suggested = np.empty(0, np.intp)
    while count := min(n_samples - len(suggested), len(candidates), _MAX_POOL_SAMPLES):
        pool = candidates[:_POOL_ROWS] if has_margins else _subsample(candidates, _POOL_ROWS)
        known = _subsample(np.r_[labelled, suggested], _MAX_TRAINING_ROWS)
        selected = pool[_select_by_variance(matrix, pool, known, weight[pool], count)]
        suggested = np.r_[suggested, selected]
        candidates = candidates[~np.isin(candidates, selected)]
    return suggested


def find_label_errors(
    features: ArrayLike, labels: ArrayLike, *, groups: ArrayLike | None = None
) -> Array:
    """Return the indices of all rows, the most doubtful label first.

    The parameters are those of `estimate_error_probabilities`, which tells how many to check.
    """
    probabilities = estimate_error_probabilities(features, labels, groups=groups)
    return np.argsort(-probabilities, kind="stable")


def estimate_error_probabilities(
    features: ArrayLike, labels: ArrayLike, *, groups: ArrayLike | None = None
) -> Array:
    """Return the probability that each label is wrong. Check those above 0.5.

    Each label is compared with its prediction from the other groups. The frequency of errors is
    estimated along with the predictions' reliability, so that classes which are hard to separate
    do not count as mislabelled. With a single class, an error is a row far from the others.

    Parameters
    ----------
    features : array of shape (n_rows, n_features)
        The features of the labelled images.
    labels : array of shape (n_rows,) or (n_rows, n_targets)
        Floats are numeric targets, and others are classes.
    groups : array of shape (n_rows,) or None, default=None
        Rows of one group are held out together, as exact copies always are.
    """
    matrix = _FeatureMatrix(features)
    row_count = len(matrix.rows)
    targets, classes = _encode_labels(labels, row_count)
    group = matrix.distinct_index
    if groups is not None and (user_groups := as_codes(groups, "groups", row_count)).any():
        group = merge_groups(user_groups, group, classes)
    training = matrix.sample_rows(np.arange(row_count), classes, _MAX_TRAINING_ROWS)
    if not np.ptp(group[training]):
        return np.zeros(row_count)
    if classes.any():
        return infer_class_errors(
            classes, _predict_held_out(matrix, training, targets, group), group
        )
    targets = targets[:, np.ptp(targets, axis=0) > 0]
    if not targets.size:
        distances = _standardize(_compute_neighbor_distances(matrix, training, group))
        return infer_target_errors(distances, np.zeros(row_count)) * (distances > 0)
    # The compression keeps one extreme value from distorting the predictions of other rows.
    targets = _LINEAR_RANGE * np.arcsinh(
        np.apply_along_axis(_standardize, 0, targets) / _LINEAR_RANGE
    )
    probabilities: Array = np.zeros(row_count)
    for _ in range(2):  # the second pass clears the rows that were predicted from a wrong target
        trusted = training[probabilities[training] <= max(0.5, np.median(probabilities[training]))]
        predicted = _predict_held_out(matrix, trusted, targets, group)
        columns = map(infer_target_errors, targets.T, predicted.T, strict=True)
        probabilities = np.max(list(columns), axis=0)
    return probabilities


def _standardize(values: Array) -> Array:
    """Subtract the median, and divide by a robust standard deviation that ignores ties with it."""
    deviations = values - np.median(values)
    if not deviations.any():
        return deviations
    return deviations * scipy.stats.norm.ppf(0.75) / np.median(np.abs(deviations[deviations != 0]))


def _check_indices(indices: ArrayLike | None, row_count: int) -> Array:
    array = np.asarray([] if indices is None else indices)
    is_integer = array.dtype.kind in "iu" or not array.size
    if array.ndim != 1 or not is_integer or ((array < 0) | (array >= row_count)).any():
        raise ValueError(
            f"labelled_indices must be a list of integers from 0 to {row_count - 1}; got {array}."
        )
    return array.astype(np.intp)


def _encode_labels(labels: Any, row_count: int) -> tuple[Array, Array]:
    """Return the regression targets, (rows, targets), and class codes, which are 0 for floats."""
    check_no_missing(labels, "labels")
    array = np.asarray(labels)
    if array.shape[:1] != (row_count,):
        raise ValueError(
            f"labels must have one value for each of {row_count} labelled rows; got {array.shape}."
        )
    if array.size and (array.dtype.kind == "f" or array.ndim == 2):
        targets = check_array(array.reshape(row_count, -1), dtype=float, input_name="labels")
        return targets, np.zeros(row_count, int)
    classes = as_codes(labels, "labels", row_count)
    return (classes[:, None] == np.unique(classes)).astype(float), classes


def _subsample(index: Array, count: int) -> Array:
    return index[np.linspace(0, len(index) - 1, min(count, len(index))).astype(int)]


def _invert_covariance(unit_rows: Array) -> Array:
    """Return the inverse covariance of these rows' labels. The constant 1 models their mean."""
    covariance = compute_gaussian_kernel(unit_rows, unit_rows).astype(float) + 1
    covariance[np.diag_indices_from(covariance)] += _NOISE_VARIANCE
    return np.linalg.inv(covariance)


def _compute_margins(matrix: _FeatureMatrix, labelled: Array, classes: Array) -> Array:
    """Return the difference between the two highest class scores of every row."""
    sample = matrix.sample_rows(labelled, classes, _MAX_TRAINING_ROWS)
    landmarks = matrix.read_unit_rows(labelled[sample])
    coef = _invert_covariance(landmarks) @ (classes[sample, None] == np.unique(classes))

    def compute_batch(values: Array, _: slice) -> Array:
        return np.ptp(np.sort((values + 1) @ coef, axis=1)[:, -2:], axis=1)

    return matrix.map_kernel(compute_batch, landmarks)


def _select_by_variance(
    matrix: _FeatureMatrix, pool: Array, known: Array, weight: Array, count: int
) -> list[int]:
    """Return `count` positions in `pool`, each of which removes the most weighted variance."""
    unit_rows = matrix.read_unit_rows(pool)
    covariance = compute_gaussian_kernel(unit_rows, unit_rows)
    if len(known):
        known_rows = matrix.read_unit_rows(known)
        known_covariance = compute_gaussian_kernel(known_rows, known_rows)
        known_covariance[np.diag_indices(len(known))] += _NOISE_VARIANCE
        cross = compute_gaussian_kernel(known_rows, unit_rows)
        covariance -= cross.T @ np.linalg.solve(known_covariance, cross)
    weight = (weight / weight.max()).astype(np.float32)
    selected: list[int] = []
    for _ in range(count):
        reductions = np.einsum("ij,ij,j->i", covariance, covariance, weight)
        gains = reductions / (covariance.diagonal() + _NOISE_VARIANCE)
        gains[selected] = -np.inf
        selected.append(best := int(gains.argmax()))
        factor = covariance[best] / np.sqrt(covariance[best, best] + _NOISE_VARIANCE)
        covariance = scipy.linalg.blas.sger(-1, factor, factor, a=covariance.T, overwrite_a=True).T
    return selected


def _predict_held_out(
    matrix: _FeatureMatrix, training: Array, targets: Array, group: Array
) -> Array:
    """Predict the `targets` of every row from the `training` rows outside its group."""
    landmarks, training_group = matrix.read_unit_rows(training), group[training]
    inverse = _invert_covariance(landmarks)
    coef = inverse @ targets[training]
    residuals = np.empty_like(coef)  # of each group, when it is held out
    for value in np.unique(training_group):
        members = np.flatnonzero(training_group == value)
        residuals[members] = np.linalg.solve(inverse[np.ix_(members, members)], coef[members])

    def predict_batch(values: Array, index: slice) -> Array:
        covariances = values.astype(float) + 1
        predicted = covariances @ coef
        # Replacing a group's targets with their held-out predictions removes its influence.
        is_known = np.isin(group[index], training_group)
        influence = (
            covariances[is_known] @ inverse * (group[index][is_known, None] == training_group)
        )
        predicted[is_known] -= influence @ residuals
        return predicted

    return matrix.map_kernel(predict_batch, landmarks)


def _compute_neighbor_distances(matrix: _FeatureMatrix, training: Array, group: Array) -> Array:
    """Return each row's mean distance to its nearest `training` rows in other groups."""
    reference = matrix.rows[training] - matrix.mean
    count = min(NEIGHBOR_COUNT, len(training) - int(np.bincount(group[training]).max()))

    def compute_batch(batch: Array, index: slice) -> Array:
        distances = euclidean_distances(batch - matrix.mean, reference)
        distances[group[index, None] == group[training]] = np.inf
        return np.partition(distances, count - 1, axis=1)[:, :count].mean(axis=1)

    return np.concatenate(list(map_batches(compute_batch, matrix.rows)))
