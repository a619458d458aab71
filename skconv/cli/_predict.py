"""The command that prints a prediction for each image, or the count of each class."""

import sys
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_outlier_detector
from sklearn.pipeline import Pipeline

from skconv._prediction import Predictions, has_typicality, iter_predictions
from skconv._utils.base import Array
from skconv._utils.text import encode_csv, format_probabilities
from skconv.cli._models import load_model
from skconv.cli._output import is_interactive, print_warning
from skconv.cli._reading import FailureLog, get_band_tags, open_model_images
from skconv.datasets import find_images
from skconv.datasets._band_files import join_bands
from skconv.reporting import estimate_class_counts

UNUSUAL_P_VALUE = 0.01


def run_predict(args: Namespace) -> None:
    """Print each image's label and its probability, or its value, as CSV."""
    model = load_model(args)
    header = _get_header(model, args)
    if args.counts:
        estimate_class_counts(model, [])  # reject an unsuitable model before the work starts
    files = join_bands(find_images(*args.sources), get_band_tags(model))
    images, failures = open_model_images(model, files, args), FailureLog()
    batches, start, has_header = [], 0, False
    for batch in iter_predictions(model, images, failures.add_failure, is_interactive()):
        batches.append(batch)
        indices = slice(start, start := start + len(batch.valid_mask))
        rows = _format_rows(batch, [first for first, *_ in files[indices]], header)
        rows = rows[[path not in failures.names for path in images.paths[indices]]]
        if len(rows) and not args.counts:
            _print_csv([header] * (not has_header) + rows.tolist())
            has_header = True

    predictions = Predictions.from_batches(batches)
    if args.counts:
        _print_counts(model, predictions.values)
    outcome = "are not counted" if args.counts else "their cells are empty"
    failures.warn_of_missing(images, predictions.valid_mask, outcome)
    _warn_of_unusual(model, predictions.typicalities, images.paths[predictions.valid_mask])
    failures.raise_if_any(len(images))


def _get_header(model: Pipeline, args: Namespace) -> list[str]:
    if args.typicality and not has_typicality(model):
        raise ValueError(
            f"--typicality needs a head of this skconv version, which {args.model} lacks. Fit it "
            "again, with any recipe but ufldl."
        )
    if is_outlier_detector(model):
        return ["path", "label", "typicality"]
    header = ["path", "label", "probability"] if is_classifier(model) else ["path", "value"]
    return header + ["typicality"] * args.typicality


def _format_rows(batch: Predictions, paths: list[Any], header: list[str]) -> Array:
    columns = {
        "label": batch.values,
        "value": batch.values,
        "probability": format_probabilities(batch.probabilities),
        "typicality": format_probabilities(batch.typicalities, ".4g"),
    }
    rows = np.full((len(paths), len(header)), "", object)
    rows[:, 0] = paths
    for index, heading in enumerate(header[1:], 1):
        rows[batch.valid_mask, index] = columns[heading]
    return rows


def _print_counts(model: Pipeline, labels: Array) -> None:
    rows: list[Any] = [("label", "predicted", "count", "low", "high")]
    for label, (count, low, high) in estimate_class_counts(model, labels).items():
        bounds = int(np.floor(low)), min(len(labels), int(np.ceil(high)))
        rows.append((label, np.sum(labels == str(label)), round(count), *bounds))
    _print_csv(rows)


def _warn_of_unusual(model: Pipeline, typicalities: Array, paths: Array) -> None:
    level = getattr(model[-1], "significance", UNUSUAL_P_VALUE)
    if count := np.sum(typicalities < level):
        print_warning(
            f"{count:,} of {len(paths):,} image(s) are unlike the training images, where about "
            f"{100 * level:g}% are expected by chance. The most unusual is "
            f"{paths[typicalities.argmin()]}. --typicality gives each image's score."
        )


def _print_csv(rows: Iterable[Iterable[object]]) -> None:
    sys.stdout.buffer.write(encode_csv(rows))
    sys.stdout.buffer.flush()
