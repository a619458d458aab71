"""Cross-validate the final steps of a recipe on features, with each group held out whole."""

import warnings
from typing import NamedTuple, Self

import numpy as np
from sklearn.base import clone, is_outlier_detector
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import has_fit_parameter

from skconv._heads.groups import rank_rarest_classes
from skconv._prediction import copy_rows
from skconv._utils.base import Array
from skconv._utils.progress import create_progress_bar

FOLD_COUNT = 5
UNTESTED, UNUSED = -1, -2  # instead of a fold index: in every training set, and in none


class Targets(NamedTuple):
    """The label, the group and the weight of each labelled image."""

    y: Array
    groups: Array | None
    weights: Array
    is_numeric: bool = False

    @property
    def class_indices(self) -> Array:
        """The index of each image's class, or zeros for numeric targets."""
        if self.is_numeric:
            return np.zeros(len(self.y), int)
        return np.unique(self.y, return_inverse=True)[1]

    def select_rows(self, rows: Array) -> Self:
        """Return the targets of `rows`."""
        groups = None if self.groups is None else self.groups[rows]
        return self._replace(y=self.y[rows], groups=groups, weights=self.weights[rows])


class HeldOut(NamedTuple):
    """For each tested row, the output of a head that was fitted without its group."""

    predictions: Array
    probabilities: Array  # of the predicted class, or NaN
    losses: Array  # the squared error of the target, or of the probabilities


def sample_rows(targets: Targets, size: int) -> Array:
    """Return about `size` sorted rows of positive weight, with at least two of each class."""
    classes = targets.class_indices
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(targets.weights))
    order = shuffled[np.argsort(classes[shuffled], kind="stable")]
    _, starts, counts = np.unique(classes[order], return_index=True, return_counts=True)
    rank, count = np.arange(len(order)) - starts.repeat(counts), counts.repeat(counts)
    return np.sort(order[rank < np.maximum(2, count * size // len(order))])


def assign_folds(targets: Targets, groups: Array, size: int) -> Array:
    """Return each row's fold, for a sample of `size` rows. Every training set has every class.

    ``StratifiedGroupKFold`` does not guarantee that, and rejects classes with few rows.
    """
    rows = sample_rows(targets, size)
    classes = targets.class_indices[rows]
    _, group, sizes = np.unique(groups[rows], return_inverse=True, return_counts=True)
    # Assign the groups round-robin, by class and then by decreasing size.
    rarest = rank_rarest_classes(group, classes)
    order = np.lexsort((np.random.default_rng(0).random(len(sizes)), -sizes, rarest))
    fold = np.argsort(order)[group] % FOLD_COUNT
    for class_mask in (classes == each for each in np.unique(classes)):
        if np.ptp(fold[class_mask]) == 0:
            fold[class_mask] = UNTESTED
    fold[np.isin(fold, np.flatnonzero(np.bincount(fold[fold >= 0]) > len(rows) - 2))] = UNTESTED
    folds = np.full(len(groups), UNUSED)
    folds[rows] = fold
    return folds


def predict_folds(
    head_pipeline: Pipeline, X: Array, targets: Targets, folds: Array, verbose: bool
) -> HeldOut:
    """Predict each fold from the others."""
    y, used_rows = targets.y, np.flatnonzero(folds != UNUSED)
    predictions, probabilities = np.empty_like(y), np.full(len(y), np.nan)
    losses = np.zeros(len(y))
    splitter = PredefinedSplit(folds[used_rows])
    bar = create_progress_bar("Cross-validating", splitter.get_n_splits(), "fold", verbose)
    with bar, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The head cannot hold out")  # a fold has few groups
        for split in splitter.split():
            train, test = (used_rows[indices] for indices in split)
            model = fit_head(clone(head_pipeline), copy_rows(X, train), targets.select_rows(train))
            rows = copy_rows(X, test)
            predictions[test] = model.predict(rows)
            if targets.is_numeric:
                losses[test] = (predictions[test] - y[test]) ** 2
            elif hasattr(model, "predict_proba"):
                table = model.predict_proba(rows)
                probabilities[test] = table.max(axis=1)
                losses[test] = np.square(table - (y[test, None] == model.classes_)).sum(axis=1)
            else:  # the same loss, for probabilities of 0 and 1
                losses[test] = 2 * (predictions[test] != y[test])
            bar.update()
    return HeldOut(predictions[folds >= 0], probabilities[folds >= 0], losses[folds >= 0])


def fit_head(head_pipeline: Pipeline, X: Array, targets: Targets) -> Pipeline:
    """Fit the steps after the features. A scaler overwrites `X`, to avoid a copy."""
    *transformers, head = (step for _, step in head_pipeline.steps)
    options = {} if (targets.weights == 1).all() else {"sample_weight": targets.weights}
    for step in transformers:
        if isinstance(step, StandardScaler):
            X = step.fit(X, **options).transform(X, copy=False)
        elif step not in (None, "passthrough"):
            X = step.fit_transform(X, targets.y)
    if options and is_outlier_detector(head):  # it takes no weights
        rows = np.flatnonzero(targets.weights)
        X, targets, options = copy_rows(X, rows), targets.select_rows(rows), {}
    groups = {"groups": targets.groups} if has_fit_parameter(head, "groups") else {}
    head.fit(X, targets.y, **options, **groups)
    return head_pipeline
