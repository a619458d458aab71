"""Select a recipe, estimate its quality and fit it, from features that are computed once."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone, is_classifier, is_outlier_detector, is_regressor
from sklearn.pipeline import Pipeline

from skconv._duplicates import compute_fingerprints
from skconv._heads.checks import check_weights
from skconv._heads.groups import as_codes
from skconv._intervals import compute_effective_confusion
from skconv._prediction import copy_rows, rank_doubtful_labels
from skconv._utils.base import Array
from skconv._utils.progress import create_progress_bar
from skconv._utils.validation import check_number
from skconv.datasets import ImageFiles
from skconv.datasets._image_files import cache_images
from skconv.labelling import estimate_error_probabilities
from skconv.model_selection._candidates import Candidate, limit_image_size
from skconv.model_selection._folds import (
    UNTESTED,
    Targets,
    fit_head,
    sample_rows,
)
from skconv.model_selection._record import TrainingRecord
from skconv.model_selection._trial import Trial, check_labels, log_unusable_images, run_trial

MAX_COMPARED_IMAGES = 600  # enough to detect a difference of three points between recipes
MAX_VALIDATED_IMAGES = 5000  # enough for a standard error of under one point


@dataclasses.dataclass(frozen=True, repr=False)
class CrossValidation:
    """The result of `cross_validate_recipe` and `select_recipe`.

    Attributes
    ----------
    name : str
        The key of the selected model.
    model : Pipeline
        A clone of that model, fitted on all images.
    images : images
        All images, at the size at which `model` was fitted.
    indices : ndarray of int
        The images that were held out. A class with only one group cannot be.
    labels, predictions, probabilities, groups : ndarray
        For each of `indices`: its label, its held-out prediction, the probability of that
        prediction or NaN, and its group, which includes its near duplicates.
    training_indices, untested_indices : ndarray of int
        The images on which the head was fitted, and those that were in every fold's training set.
    group_count : int
        The number of groups among `training_indices`.
    error_probabilities : ndarray of shape (n_images,)
        The probability that each image's label is wrong; NaN outside `training_indices`.
    comparison : dict of str to (ndarray, ndarray)
        For each of several models, the labels and held-out predictions that they were compared on.
        The name of a model that was dropped early ends in " (reduced)".
    """

    name: str
    model: Pipeline
    images: Any
    indices: Array
    labels: Array
    predictions: Array
    probabilities: Array
    groups: Array
    training_indices: Array
    untested_indices: Array
    group_count: int
    error_probabilities: Array
    comparison: dict[str, tuple[Array, Array]]

    @property
    def doubtful_indices(self) -> Array:
        """The images whose label is more likely wrong than right, the most doubtful first."""
        return rank_doubtful_labels(self.error_probabilities)


def cross_validate_recipe(
    model: Pipeline,
    images: Any,
    labels: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    verbose: bool = False,
) -> CrossValidation:
    """Predict each fifth of the images from the others, and fit the model on all of them.

    The filters use no labels, so they are learned once and each image's features are computed
    once. Near duplicates are held out together.

    Parameters
    ----------
    model : Pipeline
        A recipe. Its steps from "scale" on, or else its last step, are fitted in each fold. With a
        `NoveltyDetector` as its head, no image is held out.
    images : images
        An array, a list of arrays, `ImageFiles` or `Windows`.
    labels : array-like of shape (n,)
        Classes, or numeric targets for a regressor. An image whose label is None, NaN, masked or
        "" trains only the filters.
    groups : array-like of shape (n,), default=None
        Each image's source, such as its patient. A group is never split between folds.
    sample_weight : array-like of shape (n,), default=None
        The weight of each image in the fit of the head.
    verbose : bool, default=False
        Whether to show progress bars.

    Returns
    -------
    CrossValidation
        The held-out predictions and the fitted model.
    """
    options: Any = {"groups": groups, "sample_weight": sample_weight, "verbose": verbose}
    models = {"the recipe": model}
    return select_recipe(models, images, labels, shrink=False, max_held_out=None, **options)


def select_recipe(
    models: Mapping[str, Pipeline],
    images: Any,
    labels: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    shrink: bool = True,
    max_held_out: int | None = MAX_VALIDATED_IMAGES,
    verbose: bool = False,
) -> CrossValidation:
    """Cross-validate several recipes on the same folds, and fit the best, as ``skconv fit`` does.

    The best has the lowest squared error of its targets or probabilities, on up to 600 images.
    Each fold is scored with the recipe that is best on the other folds, so the selection does not
    bias the scores. With up to 600 images, each recipe after the first is tried with an eighth of
    its filters and patches, and dropped if its error exceeds the first's by two standard errors.

    Parameters
    ----------
    models : dict of str to Pipeline
        The recipes, by name. With over 600 images, the others must beat the last one by a
        standard error, so put the one with the most features last.
    images, labels, groups, sample_weight, verbose
        As for `cross_validate_recipe`.
    shrink : bool, default=True
        Whether to shrink `ImageFiles` to the area of 256x256 for `tiles`, and of 96x96 otherwise.
    max_held_out : int or None, default=5000
        With more labelled images, only a sample of this size is cross-validated.

    Returns
    -------
    CrossValidation
        The held-out predictions and the fitted model.
    """
    kinds = {(is_regressor(model), is_outlier_detector(model)) for model in models.values()}
    if len(kinds) != 1:
        raise ValueError("models must hold at least one recipe, and all heads must be of one type.")
    is_numeric, is_detector = kinds.pop()
    if max_held_out is not None:
        check_number(max_held_out, "max_held_out", 1, integer=True)
    indices, targets = _parse_targets(len(images), labels, groups, sample_weight, is_numeric)
    check_labels(targets.y, targets.weights, is_detector)
    shrink = shrink and isinstance(images, ImageFiles)
    sized_images = {
        name: limit_image_size(model, images) if shrink else images
        for name, model in models.items()
    }
    candidates = [
        Candidate(name, clone(model), cache_images(sized_images[name]), verbose)
        for name, model in models.items()
    ]
    comparison = {}
    if len(candidates) > 1 and len(indices) > MAX_COMPARED_IMAGES:
        rows = sample_rows(targets, MAX_COMPARED_IMAGES)
        sample = targets.select_rows(rows)
        trial = run_trial(candidates, indices[rows], sample, len(rows), is_sample=True)
        candidates, comparison = [trial.best], trial.comparison
        del trial
    trial = run_trial(candidates, indices, targets, max_held_out or len(indices), is_sample=False)
    log_unusable_images(trial, indices)
    with create_progress_bar("Fitting on all images", 1, "step", verbose):
        fit_head(trial.best.head_pipeline, trial.X, trial.targets)

    tested_mask, used_mask = trial.folds >= 0, trial.targets.weights > 0
    _record_training_set(trial, indices[used_mask])
    error_probabilities = np.full(len(images), np.nan)
    error_probabilities[indices[used_mask]] = _estimate_label_errors(trial)
    return CrossValidation(
        name=trial.best.name,
        model=trial.best.model,
        images=sized_images[trial.best.name],
        indices=indices[tested_mask],
        labels=targets.y[tested_mask],
        predictions=trial.held_out.predictions,
        probabilities=trial.held_out.probabilities,
        groups=trial.groups[tested_mask],
        training_indices=indices[used_mask],
        untested_indices=indices[trial.folds == UNTESTED],
        group_count=len(np.unique(trial.groups[used_mask])),
        error_probabilities=error_probabilities,
        comparison=comparison or trial.comparison,
    )


def _record_training_set(trial: Trial, training_indices: Array) -> None:
    model, y, tested_mask = trial.best.model, trial.targets.y, trial.folds >= 0
    record = TrainingRecord(compute_fingerprints(trial.best.get_views(training_indices)))
    if is_outlier_detector(model):
        record = record._replace(normal_class=str(y[trial.targets.weights.argmax()]))
    elif is_classifier(model) and tested_mask.any():
        confusion = compute_effective_confusion(
            y[tested_mask], trial.held_out.predictions, model.classes_, trial.groups[tested_mask]
        )
        record = record._replace(confusion=confusion)
    record.attach_to(model)


def _estimate_label_errors(trial: Trial) -> Array:
    """Return a probability for each row of positive weight. `fit_head` has scaled ``trial.X``."""
    targets, rows = trial.targets, np.flatnonzero(trial.targets.weights)
    X = trial.X if len(rows) == len(trial.X) else copy_rows(trial.X, rows)
    labels = targets.y if targets.is_numeric else targets.class_indices
    return estimate_error_probabilities(X, labels[rows], groups=trial.groups[rows])


def _parse_targets(
    image_count: int, labels: Any, groups: Any, sample_weight: Any, is_numeric: bool
) -> tuple[Array, Targets]:
    """Return the indices of the labelled images, and their targets."""
    for name, values in {"labels": labels, "groups": groups}.items():
        if values is not None and np.shape(values) != (image_count,):
            raise ValueError(f"{name} must have shape ({image_count},); got {np.shape(values)}.")
    values = np.ma.asarray(labels, object).tolist()  # a masked label becomes None
    indices = np.flatnonzero([each is not None and each == each and each != "" for each in values])
    y = np.array([values[index] for index in indices], float if is_numeric else None)
    if groups is not None:
        groups = as_codes(np.asarray(groups, object)[indices], "groups", len(indices))
    weights = check_weights(sample_weight, image_count)[indices]
    return indices, Targets(y, groups, weights, is_numeric)
