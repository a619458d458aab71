"""Class priors, fitting and cross-validation of a given head, and the held-out confusion matrix."""

import logging
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from skconv._images.view import ImageView
from skconv._segmentation.groups import MIN_DENSE_FRACTION, NO_FOLD, iter_splits
from skconv._segmentation.masks import LabelledPixels
from skconv._segmentation.segmenter import compute_head_scores
from skconv._utils.base import Array

STROKE_PRIOR_EXPONENT = 0.5  # of the class counts: strokes say little about the classes' areas

logger = logging.getLogger("skconv")


def compute_class_prior(
    masks: list[ImageView], sample: LabelledPixels, class_counts: Array, is_balanced: bool
) -> Array:
    """Return how common the default head assumes each class to be."""
    sizes = np.array([masks[index].shape[1:3] for index in np.unique(sample.coordinates[0])])
    is_dense = class_counts.sum() > MIN_DENSE_FRACTION * sizes.prod(axis=1).sum()
    exponent = 1 if is_dense else STROKE_PRIOR_EXPONENT
    frequencies = class_counts ** (0 if is_balanced else exponent)
    return frequencies / frequencies.sum()


def has_balanced_class_weight(head: Any) -> bool:
    """Return whether `head`, or a step of it, weights the classes equally by itself."""
    parameters = head.get_params().items()
    return any(key.endswith("class_weight") and isinstance(value, str) for key, value in parameters)


def fit_classifier(head: Any, samples: Array, labels: Array, is_balanced: bool) -> Pipeline:
    """Return a scaler and a clone of `head`, fitted on rows of features.

    If `is_balanced`, rows of the rarer classes are repeated, because not every head takes weights.
    """
    if is_balanced:
        counts = np.bincount(labels)
        indices = np.concatenate(
            [np.resize(np.flatnonzero(labels == k), counts.max()) for k in range(len(counts))]
        )
        samples, labels = samples[indices], labels[indices]
    return Pipeline([("scale", StandardScaler()), ("head", clone(head))]).fit(samples, labels)


def cross_validate_classifier(
    head: Any, samples: Array, labels: Array, folds: Array, is_balanced: bool
) -> Array:
    """Return held-out scores for the pixels that have a fold, as (classes, pixels).

    They are zero for a fold that has too few pixels for `head`.
    """
    scores = np.zeros((labels.max() + 1, len(labels)))
    for train_indices, test_indices in iter_splits(folds):
        try:
            model = fit_classifier(head, samples[train_indices], labels[train_indices], is_balanced)
            scores[:, test_indices] = compute_head_scores(model, samples[test_indices], len(scores))
        except ValueError as error:
            logger.warning(f"A fold is left out of the held-out score, since head failed: {error}")
    return scores[:, folds != NO_FOLD]


def compute_confusion(scores: Array, labels: Array, class_counts: Array) -> Array:
    """Return the confusion matrix of the scored pixels, with rows scaled to `class_counts`."""
    confusion = np.zeros((len(class_counts), len(class_counts)))
    np.add.at(confusion, (labels, scores.argmax(axis=0)), scores.any(axis=0))
    return confusion * (class_counts / np.maximum(confusion.sum(axis=1), 1))[:, None]
