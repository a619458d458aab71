"""Cross-validate candidates on the same folds, and select the best."""

import logging
from typing import NamedTuple

import numpy as np
from sklearn.base import is_outlier_detector
from sklearn.utils.class_weight import compute_sample_weight

from skconv._duplicates import find_duplicate_groups
from skconv._heads.groups import find_groups, merge_groups
from skconv._utils.base import Array
from skconv.model_selection._candidates import Candidate, get_image_name
from skconv.model_selection._folds import UNTESTED, HeldOut, Targets, assign_folds, predict_folds

MAX_PILOT_Z_SCORE = 2  # of its excess loss; beyond it, the full recipe is not tried

logger = logging.getLogger("skconv")


class Trial(NamedTuple):
    """The best candidate on a set of images."""

    best: Candidate
    X: Array
    valid_mask: Array  # whether each image has features
    targets: Targets  # in which the other images have zero weight
    groups: Array
    folds: Array
    held_out: HeldOut
    comparison: dict[str, tuple[Array, Array]]


def check_labels(labels: Array, weights: Array, is_detector: bool) -> None:
    """Raise an error unless the images of positive weight suffice to fit the head."""
    distinct = np.unique(labels[weights > 0])
    if not len(distinct):
        raise ValueError("Every labelled image is missing or has the weight 0.")
    if is_detector and (len(distinct) > 1 or np.count_nonzero(weights) < 2):
        raise ValueError("A novelty detector needs at least two images, all of one class.")
    if len(distinct) == 1 and not is_detector:
        subject = "image" if weights.all() else "image that has pixels and weight"
        raise ValueError(f"Every {subject} has the label {distinct[0]}. At least two are needed.")


def run_trial(
    candidates: list[Candidate], indices: Array, targets: Targets, size: int, *, is_sample: bool
) -> Trial:
    """Cross-validate the candidates on the same folds of `size` of the images at `indices`."""
    first, *others = candidates
    trial = _validate_candidate(first, indices, targets, size, is_sample)
    tested_mask = trial.folds >= 0
    if not (others and tested_mask.any()):
        return trial
    y, weights = targets.y[tested_mask], trial.targets.weights[tested_mask]
    if class_weight := getattr(first.model[-1], "class_weight", None):
        weights = weights * compute_sample_weight(class_weight, y)

    def try_candidate(candidate: Candidate) -> Trial:
        X, valid_mask = candidate.compute_features(indices)
        held_out = predict_folds(
            candidate.head_pipeline, X, trial.targets, trial.folds, first.verbose
        )
        return trial._replace(best=candidate, X=X, valid_mask=valid_mask, held_out=held_out)

    trials, comparison = [trial], {first.name: (y, trial.held_out.predictions)}
    for candidate in others:
        # The comparison on a sample is a small part of the work, and gets no pilot.
        result = try_candidate(candidate if is_sample else candidate.build_pilot())
        excess_losses = (result.held_out.losses - trial.held_out.losses) * weights
        if result.best is candidate:
            trials.append(result)
        elif excess_losses.mean() <= MAX_PILOT_Z_SCORE * excess_losses.std() / len(y) ** 0.5:
            trials.append(result := try_candidate(candidate))
        comparison[result.best.name] = y, result.held_out.predictions
    losses = np.array([each.held_out.losses * weights for each in trials])
    best, choices = select_by_loss(losses, trial.folds[tested_mask], prefer_last=is_sample)
    if not is_sample and (trials[best].valid_mask != trial.valid_mask).any():
        trial = _validate_candidate(trials[best].best, indices, targets, size, is_sample)
        return trial._replace(comparison=comparison)
    fields = zip(*(each.held_out for each in trials), strict=True)
    held_out = HeldOut(*(np.choose(choices, field) for field in fields))
    return trials[best]._replace(held_out=held_out, comparison=comparison)


def _validate_candidate(
    candidate: Candidate, indices: Array, targets: Targets, size: int, is_sample: bool
) -> Trial:
    """Find the groups, assign the folds and cross-validate one candidate."""
    X, valid_mask = candidate.compute_features(indices)
    targets = targets._replace(weights=targets.weights * valid_mask)
    is_detector, classes = is_outlier_detector(candidate.model), targets.class_indices
    if not is_sample:  # numeric targets may be constant in a sample only
        check_labels(targets.y, targets.weights, is_detector)
    duplicates = find_duplicate_groups(candidate.get_views(indices))
    groups = merge_groups(
        find_groups(X, labels=classes, groups=targets.groups), duplicates, classes
    )
    folds = np.full(len(groups), UNTESTED) if is_detector else assign_folds(targets, groups, size)
    # The head compares only features, so pass it the duplicates, if they can be held out.
    if duplicates.max() + 1 < len(duplicates) and (is_detector or (folds >= 0).any()):
        targets = targets._replace(groups=groups)
    held_out = predict_folds(candidate.head_pipeline, X, targets, folds, candidate.verbose)
    return Trial(candidate, X, valid_mask, targets, groups, folds, held_out, {})


def select_by_loss(losses: Array, folds: Array, prefer_last: bool = False) -> tuple[int, Array]:
    """Return the candidate with the lowest `losses` (candidates, rows), and one for each row.

    The winner's own score is biased by the selection, so each row gets the candidate that wins on
    the other folds. With `prefer_last`, the others must beat the last by a standard error.
    """
    if prefer_last:
        losses = losses + (losses - losses[-1]).std(axis=1, keepdims=True) / len(folds) ** 0.5
    fold_losses = np.array([np.bincount(folds, each) for each in losses])
    totals = fold_losses.sum(axis=1, keepdims=True)
    return int(totals.argmin()), (totals - fold_losses).argmin(axis=0)[folds]


def log_unusable_images(trial: Trial, indices: Array) -> None:
    """Log the images without features, and those with equal features but different labels."""
    images, y = trial.best.images, trial.targets.y
    if len(missing := indices[~trial.valid_mask]):
        logger.warning(
            f"{len(missing):,} image(s) have too many missing pixels, and are left out. The first "
            f"is {get_image_name(images, missing[0])}."
        )
    first_rows: dict[int, int] = {}
    pairs = (
        [first_rows.setdefault(hash(trial.X[row].tobytes()), row), row]
        for row in np.flatnonzero(trial.targets.weights).tolist()
    )
    if conflicts := [pair for pair in pairs if y[pair[0]] != y[pair[1]]]:
        first, second = (get_image_name(images, index) for index in indices[conflicts[0]])
        logger.warning(
            f"{len(conflicts):,} image(s) look just like another that has a different label, as "
            f"{second} looks like {first}."
        )
