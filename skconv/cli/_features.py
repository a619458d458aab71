"""The command that writes features, with a saved model or with filters that it learns."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from sklearn.pipeline import Pipeline

from skconv._io.formats import UnreadableImageError
from skconv._prediction import collect_features, find_valid_rows, iter_features, split_recipe
from skconv._streaming import write_rows
from skconv._utils.atomic_writes import open_atomic
from skconv._utils.base import Array
from skconv._utils.text import encode_csv
from skconv.cli._arguments import RECIPE_OPTIONS
from skconv.cli._models import build_recipe, load_model, save_model
from skconv.cli._output import (
    check_outputs,
    is_interactive,
    print_message,
    reject_options,
    show_progress,
)
from skconv.cli._reading import (
    FailureLog,
    describe_images,
    find_unreadable,
    get_band_tags,
    open_model_images,
    open_training_images,
)
from skconv.datasets import ImageFiles, find_images
from skconv.datasets._band_files import BandPaths, join_bands
from skconv.model_selection._candidates import limit_image_size

_BATCH_ROWS = 256  # written at a time, since the features may be memory-mapped
_LEARNING_OPTIONS = (*RECIPE_OPTIONS, "save_model", "band_files", "z", "bits")


def run_features(args: Namespace) -> None:
    """Write a row of features for each image, with a saved model or without labels."""
    first, *others = args.sources
    if learns_filters := first.is_dir():
        paths, tags = find_images(*args.sources), args.band_files
    elif others:
        reject_options(args, _LEARNING_OPTIONS, "is for learning filters, but a model is given")
        args.model = first
        model = load_model(args, needs_head=False)
        paths, tags = find_images(*others), get_band_tags(model)
    else:
        raise ValueError(
            f"{first} is not a directory. Give one to learn filters from, or a model and images."
        )
    files = join_bands(paths, tags)
    index_path = args.output.parent / f"{args.output.name.removesuffix('.npy')}.paths.csv"
    outputs = {".npy": args.output, ".csv": index_path, ".skops": args.save_model}
    check_outputs(outputs, [None if learns_filters else first, *paths])

    failures, image_count = FailureLog(), len(files)
    if learns_filters:
        model, images, files = learn_filters(files, failures, args)
        batches = _compute_scaled_features(model, images, failures, args)
    else:
        images = open_model_images(model, files, args)
        extractor = model[:-1] if hasattr(model, "predict") else model
        batches = iter_features(extractor, images, failures.add_failure, is_interactive())
    _write_features(_report_missing(batches, images, failures), files, args.output, index_path)
    failures.raise_if_any(image_count)


def learn_filters(
    files: list[BandPaths], failures: FailureLog, args: Namespace
) -> tuple[Pipeline, ImageFiles, list[BandPaths]]:
    """Return a recipe with fitted filters, its images, and their files without those that fail."""
    try:
        return *_fit_extractor(files, args), files
    except UnreadableImageError, OSError:
        errors = find_unreadable(files, args)
        if len(errors) in (0, len(files)):
            raise
    for (path, *_), error in errors.items():
        failures.add_failure(str(path.absolute()), error)
    files = [paths for paths in files if paths not in errors]
    return *_fit_extractor(files, args), files


def _fit_extractor(files: list[BandPaths], args: Namespace) -> tuple[Pipeline, ImageFiles]:
    name, images = args.recipe or "tiles", open_training_images(files, args)
    model, file_size = build_recipe(name, args), images.shape[1:3]
    size = args.image_size
    images = images.with_size(size) if size else limit_image_size(model, images)
    with show_progress("Learning the filters", 1, "step"):
        split_recipe(model)[0].fit(images)
    print_message(f"{len(files):,} images, recipe {name}\n{describe_images(images, file_size)}")
    return model, images


def _compute_scaled_features(
    model: Pipeline, images: ImageFiles, failures: FailureLog, args: Namespace
) -> Iterable[Array]:
    """Fit the scaler of a recipe, and return the features of `images` in batches."""
    extractor, head_pipeline = split_recipe(model)
    batches = iter_features(extractor, images, failures.add_failure, is_interactive())
    X, valid_mask = collect_features(batches, len(images))
    for _, scaler in head_pipeline.steps[:-1]:
        X = scaler.fit(X, sample_weight=valid_mask).transform(X, copy=False)
    X[~valid_mask] = np.nan
    if args.save_model:
        save_model(model[:-1], args.save_model, args)
    return np.array_split(X, -(-len(X) // _BATCH_ROWS))


def _report_missing(
    batches: Iterable[Array], images: ImageFiles, failures: FailureLog
) -> Iterator[Array]:
    """Yield `batches`, and then warn of the images that have no features."""
    valid_masks = []
    for rows in batches:
        valid_masks.append(find_valid_rows(rows))
        yield rows
    valid_mask = np.concatenate(valid_masks)
    if len(failures.names) >= len(images) and not valid_mask.any():
        failures.raise_if_any(len(images))  # before the rows of NaN replace an existing file
    failures.warn_of_missing(images, valid_mask, "their rows are NaN")


def _write_features(
    batches: Iterable[Array], files: list[BandPaths], output: Path, index_path: Path
) -> None:
    with open_atomic(index_path) as file:
        file.write(encode_csv([("row", "path"), *enumerate(first for first, *_ in files)]))
        file.flush()  # detect a full disk before the features replace the existing ones
        write_rows(batches, len(files), output)
    print_message(f"Saved {len(files):,} rows in {output}, and each row's image in {index_path}")
