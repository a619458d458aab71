"""The command that fits a model."""

from argparse import Namespace
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from skconv._cuda import check_device
from skconv._heads import NoveltyDetector, RidgeHeadRegressor
from skconv._utils.atomic_writes import open_atomic
from skconv._utils.text import encode_csv, format_probabilities
from skconv.cli._labels import LabelledImages, describe_selection, read_labelled_images
from skconv.cli._masks import fit_pixels
from skconv.cli._models import build_recipe, save_model
from skconv.cli._output import check_outputs, is_interactive, print_message, reject_options
from skconv.cli._pixel_arguments import PIXEL_OPTIONS, has_pixel_labels, has_vector_labels
from skconv.cli._pixel_scores import report_held_out_scores
from skconv.cli._reading import describe_images, list_all_unreadable, open_training_images
from skconv.cli._vectors import find_scene, read_point_windows
from skconv.datasets._band_files import BandPaths
from skconv.model_selection import CrossValidation, select_recipe
from skconv.model_selection._candidates import list_default_recipes
from skconv.model_selection._selection import MAX_VALIDATED_IMAGES
from skconv.model_selection._trial import check_labels
from skconv.reporting import Scores, compute_scores, write_report

MAX_PRINTED_LABELS = 10
PREDICTION_HEADER = "path", "label", "prediction", "probability", "error_probability"


def run_fit(args: Namespace) -> None:
    """Fit a model on labelled images, print its held-out scores, and save it."""
    if has_pixel_labels(args):
        model = fit_pixels(args)
        save_model(model, args.output, args)
        report_held_out_scores(model, args)
        return
    reject_options(args, PIXEL_OPTIONS, "needs --masks DIR")
    check_device(args.device)
    if has_vector_labels(args):
        files = [find_scene(args, args.band_files)]
        data = read_point_windows(args, open_training_images(files, args), args.window)
    else:
        data = read_labelled_images(args, args.kind or "auto", args.band_files)
        files = data.files + data.unlabelled
    _check_arguments(data, files, args)
    with list_all_unreadable(files, args):
        result = _select_recipe(data, args)
    _print_groups(result, data)
    if len(result.indices):
        scores = compute_scores(
            result.labels, result.predictions, groups=result.groups, cross_validated=True
        )
        _print_scores(result, scores, data)
    elif not data.has_one_class:
        has_groups = result.group_count < len(result.training_indices)
        print_message(f"Too few {'groups' if has_groups else 'images'} to cross-validate.")
    _print_doubtful_labels(result, data)
    save_model(result.model, args.output, args)
    if args.predictions:
        _write_predictions(result, data, args)
    if args.report and not len(result.indices):
        raise ValueError(f"{args.report} was not written, since no image could be held out.")
    if args.report:
        write_report(
            args.report,
            result.images[result.indices],
            result.labels,
            result.predictions,
            scores=scores,
            probabilities=result.probabilities,
            error_probabilities=result.error_probabilities[result.indices],
            model=result.model,
            names=data.list_names(args.directory, result.indices),
            title=f"{args.output.name}, cross-validated on {args.directory}",
            notes=describe_selection(data),
        )
        print_message(f"Saved {args.report}")


def _check_arguments(data: LabelledImages, files: list[BandPaths], args: Namespace) -> None:
    if data.is_numeric:
        reject_options(args, ["balanced"], "needs classes, but the labels are numbers")
    if data.has_one_class:
        reject_options(args, ["balanced", "report", "predictions"], "needs at least two classes")
    check_labels(data.labels, data.weights, data.has_one_class)
    inputs = [args.labels, *(path for each in files for path in each)]
    check_outputs({".skops": args.output, ".html": args.report, ".csv": args.predictions}, inputs)


def _select_recipe(data: LabelledImages, args: Namespace) -> CrossValidation:
    images = data.windows or open_training_images(data.files + data.unlabelled, args)
    file_size = images.shape[1:3]
    size = args.image_size or file_size
    names = list_default_recipes(size, data.is_numeric, data.has_one_class)
    names = [args.recipe] if args.recipe else names
    kind = f"in {len(np.unique(data.labels))} classes"
    if data.is_numeric:
        kind = "with numeric targets"
    elif data.has_one_class:
        kind = f"of one class, {data.labels[0]}, for a detector of unusual images"
    print_message(f"{len(data.labels):,} images {kind}, recipe {' or '.join(names)}")
    if data.unlabelled:
        print_message(
            f"{len(data.unlabelled):,} more have no label and help only to learn the filters, "
            f"such as {data.unlabelled[0][0]}"
        )
    if images.nodata is not None:
        print_message(f"Missing pixels: {images.nodata:g}")
    padding: list[Any] = [None] * len(data.unlabelled)
    result = select_recipe(
        {name: _build_model(name, data, args) for name in names},
        data.windows or images.with_size(size),
        [*data.labels, *padding],
        groups=None if data.groups is None else [*data.groups, *padding],
        sample_weight=np.r_[data.weights, np.ones(len(padding))],
        shrink=not args.image_size,
        max_held_out=None if args.report or args.predictions else MAX_VALIDATED_IMAGES,
        verbose=is_interactive(),
    )
    _print_comparison(result, args.balanced)
    if len(names) > 1:
        print_message(f"Took the recipe {result.name}")
    print_message(describe_images(result.images, file_size))
    return result


def _build_model(name: str, data: LabelledImages, args: Namespace) -> Pipeline:
    model = build_recipe(name, args)
    if data.is_numeric:
        return model.set_params(head=RidgeHeadRegressor(getattr(model["head"], "n_regions", 1)))
    if data.has_one_class:
        return model.set_params(head=NoveltyDetector())
    return model.set_params(head__class_weight="balanced") if args.balanced else model


def _print_comparison(result: CrossValidation, is_balanced: bool) -> None:
    entries = []
    for name, (labels, predictions) in result.comparison.items():
        scores = compute_scores(labels, predictions)
        if not scores.classes:
            entries.append(f"{name} R2 {scores.format_value('r2')}")
        elif is_balanced:
            entries.append(f"{name} {scores.format_value('balanced_accuracy')} balanced")
        else:
            entries.append(f"{name} {scores.format_value('accuracy')}")
    if entries:
        print_message(f"Compared on {len(labels):,} images: {', '.join(entries)}")


def _print_groups(result: CrossValidation, data: LabelledImages) -> None:
    count, image_count = result.group_count, len(result.training_indices)
    if data.groups is not None:
        given_count = len(np.unique(data.groups[result.training_indices]))
        note = f" (near copies joined some of the {given_count:,} given)" * (count < given_count)
        print_message(f"Groups: {count:,}{note}; each is held out whole")
    elif count < image_count:
        print_message(
            f"Groups: {count:,} among {image_count:,} images; near copies are held out together"
        )
    else:
        print_message(f"Groups: {count:,}; no near copies were found")


def _print_scores(result: CrossValidation, scores: Scores, data: LabelledImages) -> None:
    image_count, tested_count = len(result.training_indices), len(result.indices)
    has_groups = result.group_count < image_count
    is_sample = tested_count + len(result.untested_indices) < image_count
    note = f" (a sample; all {image_count:,} should do better)" * is_sample
    print_message(f"Cross-validated on {tested_count:,} images{note}:")
    print_message(scores, *describe_selection(data), sep="\n")
    untested = np.setdiff1d(data.labels[result.untested_indices], result.labels)
    if len(untested) and scores.classes:
        reason = "too few groups" if has_groups else "only one image"
        print_message(f"Not tested, with {reason}: {', '.join(untested)}")


def _print_doubtful_labels(result: CrossValidation, data: LabelledImages) -> None:
    if not len(doubtful := result.doubtful_indices):
        return
    is_partial = len(doubtful) > MAX_PRINTED_LABELS
    note = f" (the first {MAX_PRINTED_LABELS}; --predictions lists all)" * is_partial
    print_message(f"Check {len(doubtful):,} doubtful label(s){note}:")
    predictions = dict(zip(result.indices, result.predictions, strict=True))
    spec = ".6g" if data.is_numeric else ""
    for index in doubtful[:MAX_PRINTED_LABELS]:
        text = f"  {data.files[index][0]}: labelled {data.labels[index]:{spec}}"
        print_message(
            text + (f", predicted {predictions[index]:{spec}}" if index in predictions else "")
        )


def _write_predictions(result: CrossValidation, data: LabelledImages, args: Namespace) -> None:
    """Write a row for each labelled image, with empty cells for the results that it lacks."""
    rows = np.full((len(data.files), len(PREDICTION_HEADER)), "", object)
    rows[:, 0], rows[:, 1] = [first for first, *_ in data.files], data.labels
    rows[result.indices, 2] = result.predictions
    rows[result.indices, 3] = format_probabilities(result.probabilities)
    rows[:, 4] = format_probabilities(result.error_probabilities[: len(rows)])
    with open_atomic(args.predictions) as file:
        file.write(encode_csv([PREDICTION_HEADER, *rows]))
    print_message(f"Saved {args.predictions}")
