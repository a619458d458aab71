"""Features and predictions in batches, in which a missing or unreadable image has no result."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import is_classifier, is_outlier_detector
from sklearn.pipeline import Pipeline

from skconv._heads.batches import map_batches
from skconv._heads.novelty import Head
from skconv._streaming import stream_rows, transform_or_fill_nan, validate_model_input
from skconv._utils.base import Array
from skconv._utils.errors import InputError
from skconv._utils.memory import get_available_memory, store_rows
from skconv._utils.progress import create_progress_bar

type ErrorHandler = Callable[[str, Exception], None]  # takes an image's name and its error

NORMAL_LABEL, UNUSUAL_LABEL = "normal", "unusual"  # the classes of a novelty detector
MAX_MEMORY_FRACTION = 0.25  # of the available memory; a fold and the head need the rest


class Predictions(NamedTuple):
    """A model's outputs. The fields after `valid_mask` omit the images that have no features."""

    valid_mask: Array
    values: Array  # strings for classes, and floats for numeric targets
    probabilities: Array  # of the predicted class, or NaN
    typicalities: Array  # the p-values of `score_samples`, or NaN

    @classmethod
    def from_batches(cls, batches: Iterable[Self]) -> Self:
        """Concatenate the predictions of several batches."""
        return cls(*map(np.concatenate, zip(*batches, strict=True)))


def has_typicality(model: Pipeline) -> bool:
    """Return whether the last step of `model` has a `score_samples` that returns p-values."""
    return isinstance(head := model[-1], Head) and head.get_reference_set() is not None


def rank_doubtful_labels(error_probabilities: Array) -> Array:
    """Return the indices of the labels that are more likely wrong than right, the worst first."""
    indices = np.flatnonzero(error_probabilities > 0.5)
    return indices[np.argsort(-error_probabilities[indices], kind="stable")]


def split_recipe(model: Pipeline) -> tuple[Pipeline, Pipeline]:
    """Return the steps that need no labels, and those from "scale" on, or else the last one."""
    names = list(model.named_steps)
    index = names.index("scale") if "scale" in names else -1
    return model[:index], model[index:]


def add_name_to_error(name: str, error: Exception) -> Exception:
    """Return `error` if its message has the image's `name`, or else an error that has both."""
    return error if name in str(error) else InputError(f"{name}: ", error)


def iter_features(
    extractor: Any, images: Any, on_error: ErrorHandler, verbose: bool
) -> Iterator[Array]:
    """Yield the features in batches. An image that is missing or fails has a row of NaN."""
    compute = functools.partial(transform_or_fill_nan, on_error=on_error)
    image_groups = validate_model_input(extractor, images)
    with create_progress_bar("Features", sum(map(len, image_groups)), "image", verbose) as bar:
        for image_group in image_groups:
            for rows in stream_rows(extractor, (image_group,), compute):
                bar.clear()  # the caller may print to the same terminal
                yield rows
                bar.update(len(rows))
                bar.refresh()


def find_valid_rows(rows: Array) -> Array:
    """Return a mask of the rows that hold features, as opposed to only NaN."""
    return np.logical_not(np.isnan(rows).all(axis=1))


def collect_features(batches: Iterable[Array], row_count: int) -> tuple[Array, Array]:
    """Return the concatenated `batches`, with zeros in rows of NaN, and a mask of the others."""
    valid_masks = []

    def fill_missing(batch: Array) -> Array:
        valid_masks.append(find_valid_rows(batch))
        batch[~valid_masks[-1]] = 0
        return batch

    return store_features(map(fill_missing, batches), row_count), np.concatenate(valid_masks)


def store_features(batches: Iterable[Array], row_count: int) -> Array:
    """Concatenate `batches`, in a temporary file if the head would have too little memory."""
    max_bytes = MAX_MEMORY_FRACTION * get_available_memory()
    return store_rows(batches, row_count, "Use fewer filters.", max_bytes)


def copy_rows(X: Array, rows: Array) -> Array:
    """Return ``X[rows]``, in a temporary file if it is large."""
    return store_features(map_batches(lambda batch, _: batch, X, rows), len(rows))


def iter_predictions(
    model: Pipeline, images: Any, on_error: ErrorHandler, verbose: bool
) -> Iterator[Predictions]:
    """Yield the predictions for one batch of images at a time."""
    head = model[-1]
    for rows in iter_features(model[:-1], images, on_error, verbose):
        valid_mask = find_valid_rows(rows)
        rows = rows[valid_mask]
        values = head.predict(rows) if len(rows) else np.empty(0)
        if values.size != len(rows):
            raise ValueError("The model predicts several targets. Use it from Python.")
        probabilities = typicalities = np.full(len(rows), np.nan)
        if len(rows) and hasattr(head, "predict_proba"):
            probabilities = head.predict_proba(rows).max(axis=1)
        if len(rows) and has_typicality(model):
            typicalities = head.score_samples(rows)
        if is_outlier_detector(head):
            values = np.where(values < 0, UNUSUAL_LABEL, NORMAL_LABEL)
        else:
            values = values.ravel().astype(str if is_classifier(head) else float)
        yield Predictions(valid_mask, values, probabilities, typicalities)
