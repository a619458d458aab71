"""The HTML report on a model's predictions."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from skconv._prediction import rank_doubtful_labels
from skconv._utils.atomic_writes import PathLike
from skconv._utils.base import Array
from skconv.plot._rendering import filter_grid
from skconv.reporting._html import encode_data_uri, encode_thumbnail, write_page
from skconv.reporting._scores import Scores, compute_scores

MAX_FIGURES = 48
MAX_MATRIX_CLASSES = 40  # a larger confusion matrix is illegible


def write_report(
    path: PathLike,
    images: Any,
    labels: ArrayLike,
    predictions: ArrayLike,
    *,
    scores: Scores | None = None,
    pixel_counts: ArrayLike | None = None,
    probabilities: ArrayLike | None = None,
    error_probabilities: ArrayLike | None = None,
    model: Any = None,
    names: Sequence[str] | None = None,
    title: str = "Scores",
    notes: Sequence[str] = (),
) -> None:
    """Write one HTML page with the scores, the confusion matrix and the worst mistakes.

    Parameters
    ----------
    path : path-like
        The file to write. It needs no other file.
    images : images
        An array with its channels last, a list of such images, `ImageFiles` or `Windows`. It is
        not used with `pixel_counts`.
    labels, predictions : array-like of shape (n,)
        As for `compute_scores`.
    scores : Scores, default=None
        The scores to show. None takes ``compute_scores(labels, predictions)``.
    pixel_counts : array-like of shape (n,), default=None
        As for `compute_scores`. The page then shows only the scores and the confusion matrix.
    probabilities : array-like of shape (n,), default=None
        The probability of each predicted class, by which the mistakes are ordered.
    error_probabilities : array-like of shape (n,), default=None
        The probability that each label is wrong. The images above 0.5 are shown.
    model : estimator, default=None
        A fitted model, whose first layer's filters are shown.
    names : list of str, default=None
        The caption of each image. None takes its path, or else its index.
    title : str, default="Scores"
        The heading.
    notes : list of str, default=()
        Sentences to show above the scores.
    """
    labels, predictions = np.asarray(labels), np.asarray(predictions)
    if pixel_counts is None and len(images) != len(labels):
        raise ValueError(f"Got {len(images):,} images, but {len(labels):,} labels.")
    scores = scores or compute_scores(labels, predictions, pixel_counts=pixel_counts)
    if pixel_counts is not None:
        matrix = _build_confusion_matrix(labels, predictions, np.asarray(pixel_counts))
        empty = dict.fromkeys(["doubtful", "filters", "has_false_colors"])
        write_page(
            path, "report.html", title=title, notes=notes, scores=scores, matrix=matrix, **empty
        )
        return
    confidences = np.broadcast_to(np.asarray(probabilities, float), len(labels))  # None is NaN
    captions = getattr(images, "paths", range(len(labels))) if names is None else names
    severity = confidences if scores.classes else np.abs(labels - predictions)
    error_indices = np.flatnonzero(labels != predictions)
    worst = error_indices[np.argsort(-severity[error_indices], kind="stable")[:MAX_FIGURES]]

    def build_figure(index: int) -> dict[str, Any]:
        label, prediction = labels[index], predictions[index]
        if not scores.classes:
            label, prediction = (format_target(y, severity[index]) for y in (label, prediction))
        confidence = confidences[index]
        return {
            "source": encode_thumbnail(np.asanyarray(images[index])),
            "name": captions[index],
            "label": label,
            "prediction": prediction,
            "probability": "" if np.isnan(confidence) else f" ({confidence:.0%})",
        }

    doubtful = rank_doubtful_labels(np.atleast_1d(np.asarray(error_probabilities, float)))
    filters = None
    if model is not None:
        with contextlib.suppress(ValueError):  # not every encoder has filters
            filters = encode_data_uri(Image.fromarray(filter_grid(model)))
    write_page(
        path,
        "report.html",
        title=title,
        notes=[f"Scored on {len(labels):,} images", *notes],
        scores=scores,
        matrix=scores.classes and _build_confusion_matrix(labels, predictions, 1),
        errors=list(map(build_figure, worst.tolist())),
        error_count=len(error_indices),
        doubtful=list(map(build_figure, doubtful[:MAX_FIGURES].tolist())),
        doubtful_count=len(doubtful),
        filters=filters,
        has_false_colors=np.atleast_3d(images[0]).shape[2] > 3,
    )


def _build_confusion_matrix(
    labels: Array, predictions: Array, weights: ArrayLike
) -> dict[str, Any]:
    """Return the counts for the template, with the classes that have the most mistakes."""
    counts: Counter[Any] = Counter()
    totals: Counter[Any] = Counter()
    error_counts: Counter[Any] = Counter()
    for label, prediction, weight in np.broadcast(labels, predictions, weights):
        counts[label, prediction] += weight
        totals[label] += weight
        if label != prediction:
            error_counts.update({label: weight, prediction: weight})
    classes = sorted(np.union1d(labels, predictions), key=lambda name: -error_counts[name])
    return {
        "classes": sorted(classes[:MAX_MATRIX_CLASSES]),
        "is_partial": len(classes) > MAX_MATRIX_CLASSES,
        "counts": counts,
        "totals": totals,
    }


def format_target(value: float, error: float) -> str:
    """Format `value` with six digits, or with enough to show two digits of its `error`."""
    digit_count = 3 + int(np.log10(1 + abs(value) / error)) if error else 0
    return f"{value:.{max(6, digit_count)}g}"
