"""The command that scores a model on labelled images."""

from argparse import Namespace

import numpy as np
from sklearn.base import is_classifier, is_outlier_detector, is_regressor
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import Pipeline

from skconv._heads.groups import as_codes, merge_groups
from skconv._prediction import NORMAL_LABEL, UNUSUAL_LABEL, Predictions, iter_predictions
from skconv._segmentation import PixelClassifier
from skconv._utils.base import Array
from skconv._utils.validation import as_pair
from skconv.cli._labels import (
    LabelledImages,
    describe_selection,
    match_class_spelling,
    read_labelled_images,
)
from skconv.cli._masks import score_pixels
from skconv.cli._models import load_model
from skconv.cli._output import check_outputs, is_interactive, print_message, reject_options
from skconv.cli._pixel_arguments import PIXEL_OPTIONS, has_pixel_labels, has_vector_labels
from skconv.cli._reading import (
    FailureLog,
    get_band_tags,
    get_sized_spec,
    open_model_images,
    open_unresized,
)
from skconv.cli._vectors import find_scene, read_point_windows
from skconv.datasets._band_files import BandPaths
from skconv.datasets._image_files import cache_images
from skconv.model_selection import compute_training_image_mask, find_duplicate_groups
from skconv.model_selection._record import get_training_record
from skconv.reporting import compute_scores, write_report


def run_score(args: Namespace) -> None:
    """Score a model on labelled images that it was not fitted on."""
    model = load_model(args, accepts_pixel_model=has_pixel_labels(args))
    if isinstance(model, PixelClassifier):
        score_pixels(model, args)
        return
    reject_options(args, PIXEL_OPTIONS, "is for a model from 'skconv fit --masks'")
    kind = "numbers" if is_regressor(model) else "classes"
    if has_vector_labels(args):
        files = [find_scene(args, get_band_tags(model))]
        data = _read_model_windows(model, files[0], args)
    else:
        data = read_labelled_images(args, kind, get_band_tags(model))
        files = data.files + data.unlabelled
    paths = (path for each in files for path in each)
    check_outputs({".html": args.report}, [args.model, args.labels, *paths])
    images = data.windows or cache_images(open_model_images(model, data.files, args))
    failures = FailureLog()
    batches = iter_predictions(model, images, failures.add_failure, is_interactive())
    predictions = Predictions.from_batches(batches)
    failures.raise_if_any(len(images))
    if not len(indices := np.flatnonzero(predictions.valid_mask)):
        raise ValueError("Every image has too many missing pixels to be scored.")

    images = images[indices]
    labels, notes = _convert_labels(model, data.labels[indices], predictions)
    if data.unlabelled:
        notes.append(f"Left out, with no label: {len(data.unlabelled):,} image(s)")
    if missing_count := len(data.files) - len(indices):
        notes.append(f"Left out, with too many missing pixels: {missing_count:,} image(s)")
    if len(training_indices := indices[compute_training_image_mask(model, images)]):
        notes.append(
            f"These scores are too high, since {len(training_indices):,} of the {len(images):,} "
            f"images are the model's training images, such as {data.files[training_indices[0]][0]}"
        )
    notes += describe_selection(data)
    groups = find_duplicate_groups(images)
    if data.groups is not None:
        user_groups = as_codes(data.groups[indices], "groups", len(indices))
        groups = merge_groups(user_groups, groups, np.zeros(len(indices), int))
    if (group_count := len(np.unique(groups))) < len(groups):
        notes.append(f"The intervals count {group_count:,} group(s) of related images")
    scores = compute_scores(labels, predictions.values, groups=groups)
    print_message(f"Scored on {len(labels):,} images:", scores, *notes, sep="\n")
    if args.report:
        write_report(
            args.report,
            images,
            labels,
            predictions.values,
            scores=scores,
            probabilities=predictions.probabilities,
            model=model,
            names=data.list_names(args.directory, indices),
            title=f"{args.model.name} on {args.directory}",
            notes=notes,
        )
        print_message(f"Saved {args.report}")


def _read_model_windows(model: Pipeline, files: BandPaths, args: Namespace) -> LabelledImages:
    """Return the windows around the labelled points, of the size that `model` takes."""
    spec = get_sized_spec(model)
    size = as_pair(spec.options["size"], "size")
    if is_regressor(model) or spec.file_size not in (None, size):
        raise ValueError(
            f"{args.model} is a regressor or resizes its images. Vector labels need a classifier "
            "of pixels or of windows, as from 'skconv fit --labels FILE.gpkg'."
        )
    return read_point_windows(args, open_unresized(model, files, args), size)


def _convert_labels(
    model: Pipeline, labels: Array, predictions: Predictions
) -> tuple[Array, list[str]]:
    """Return `labels` in the terms of the model's predictions, and notes on the conversion."""
    notes = []
    if is_classifier(model):
        labels = match_class_spelling(labels, model.classes_.astype(str))
        if len(unknown := np.setdiff1d(labels, model.classes_.astype(str))):
            notes.append(f"Unknown to the model, and counted as mistakes: {', '.join(unknown)}")
    elif is_outlier_detector(model):
        normal_class = get_training_record(model).normal_class
        normal_mask = match_class_spelling(labels, np.array([normal_class])) == normal_class
        labels = np.where(normal_mask, NORMAL_LABEL, UNUSUAL_LABEL)
        notes.append(f"The class {normal_class} counts as normal, and all others as unusual")
        if 0 < normal_mask.mean() < 1 and np.isfinite(predictions.typicalities).all():
            notes.append(f"AUROC: {roc_auc_score(normal_mask, predictions.typicalities):.3f}")
    return labels, notes
