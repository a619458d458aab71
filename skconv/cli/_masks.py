"""`fit` and `score` for a pixel classifier, with masks or with vector labels."""

from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from skconv._images.inputs import as_image_groups
from skconv._io.formats import apply_to_all
from skconv._io.masks import ClassColors, merge_class_names, read_mask
from skconv._segmentation import PixelClassifier
from skconv._segmentation.mask_validation import check_nodata_is_not_class
from skconv._segmentation.masks import as_mask_views, count_classes
from skconv._utils.base import Array
from skconv.cli._arguments import WHOLE_IMAGE_OPTIONS
from skconv.cli._output import check_outputs, print_message, reject_options, show_progress
from skconv.cli._pixel_arguments import VECTOR_OPTIONS
from skconv.cli._pixel_scores import report_pixel_scores
from skconv.cli._planes import open_training_planes
from skconv.cli._reading import (
    FailureLog,
    get_band_tags,
    list_all_unreadable,
    open_training_images,
    open_unresized,
)
from skconv.cli._vectors import find_scene, read_scene_labels
from skconv.datasets._mask_pairing import pair_masks
from skconv.datasets._planes import pair_planes


def fit_pixels(args: Namespace) -> PixelClassifier:
    """Fit on the images that have a mask. The others help to learn the filters."""
    _check_options(args)
    if args.device == "cuda":
        raise ValueError("--device cuda is not for a pixel classifier: it runs on the CPU alone.")
    if args.masks is None:
        return _fit_vector_labels(args)
    pairs = pair_masks(args.directory, args.masks, args.band_files)
    inputs = [path for files, mask in pairs.items() for path in (*files, mask)]
    check_outputs({".skops": args.output, ".html": args.report}, inputs)
    with list_all_unreadable(list(pairs), args):
        masks = _read_masks(list(pairs.values()))
        if any(mask is not None and mask.ndim == 3 for mask in masks):
            return _fit_classifier(*open_training_planes(list(pairs), masks, args), args)
        training_images = open_training_images(list(pairs), args)
        images = [
            training_images[[i]].with_size(training_images.get_metadata(i).size)
            for i in range(len(training_images))
        ]
        return _fit_classifier(images, masks, args)


def _fit_classifier(images: list[Any], masks: list[Any], args: Namespace) -> PixelClassifier:
    training_images = images[0]
    # Only the user's own masks can show what 0 means.
    indices = [index for index, mask in enumerate(masks) if mask is not None]
    image_views = as_image_groups([images[index] for index in indices])
    views = as_mask_views([masks[index] for index in indices], list(image_views))
    check_nodata_is_not_class(views, [0] * (args.unlabelled == "none"))
    class_names: dict[int, str] = {}
    for index in indices:
        merge_class_names(masks[index], class_names)
    unlabelled = _get_unlabelled_value(args, None if 0 in class_names else "auto")
    classes, counts, unlabelled_value = count_classes(views, unlabelled)
    print_message(
        f"{len(views):,} image(s) with a mask, {training_images.shape[3]} channel(s), "
        f"{training_images.dtype}"
    )
    if unmasked_count := len(masks) - len(views):
        print_message(f"{unmasked_count:,} more have no mask and help only to learn the filters")
    for label, count in zip(classes, counts, strict=True):
        print_message(_describe_class(int(label), count, class_names))

    y = [
        np.full(image.shape[1:3], -1, np.int8) if mask is None else mask
        for image, mask in zip(images, masks, strict=True)
    ]
    return _fit_with_parameters(
        images, y, None, args, unlabelled=unlabelled_value, class_names=class_names or None
    )


def _fit_vector_labels(args: Namespace) -> PixelClassifier:
    files = find_scene(args, args.band_files)
    check_outputs({".skops": args.output, ".html": args.report}, [args.labels, *files])
    scene = open_training_images([files], args)
    labels = read_scene_labels(args, scene)
    groups = labels.compute_groups(args.block_size)
    model = _fit_with_parameters(
        scene,
        labels.to_mask(),
        labels.to_mask(groups),
        args,
        unlabelled=None if 0 in labels.labels else 0,
        class_names=labels.class_names or None,
    )
    rows = model.classes_, model.class_counts_, model.group_counts_
    for label, pixel_count, group_count in zip(*rows, strict=True):
        description = _describe_class(label, pixel_count, labels.class_names)
        print_message(f"{description} in {group_count:,} group(s)")
    return model


def _describe_class(label: int, pixel_count: int, class_names: Mapping[int, str]) -> str:
    name = f" ({class_names[label]})" if label in class_names else ""
    return f"Class {label}{name}: {pixel_count:,} labelled pixels"


def _fit_with_parameters(
    X: Any, y: Any, groups: Any, args: Namespace, **parameters: Any
) -> PixelClassifier:
    model: Any = PixelClassifier(
        **parameters,
        class_weight="balanced" if args.balanced else None,
        nodata=args.nodata,
        check_values=not args.no_check,
        random_state=0,
    )
    with show_progress("Fitting", 1, "step"):
        model.fit(X, y, groups)
    return model


def score_pixels(model: PixelClassifier, args: Namespace) -> None:
    """Print the scores on the labelled pixels, and write them to --report."""
    _check_options(args)
    reject_options(args, ["block_size"], "has no effect on the scores of a pixel classifier")
    class_names = dict(model.class_names or {})
    if args.masks is None:
        counts, notes = _compare_vector_labels(model, class_names, args)
    else:
        counts, notes = _compare_masks(model, class_names, args)
    if not counts:
        raise ValueError(f"{args.masks or args.labels} holds no labelled pixel to score.")
    if unknown := sorted({label for label, _ in counts} - set(model.classes_)):
        names = ", ".join(str(class_names.get(label, label)) for label in unknown)
        notes.append(f"Unknown to the model, and counted as mistakes: {names}")
    report_pixel_scores(counts, class_names, notes, f"{args.model.name} on {args.directory}", args)


def _compare_vector_labels(
    model: PixelClassifier, class_names: dict[int, str], args: Namespace
) -> tuple[Counter[tuple[int, int]], list[str]]:
    """Count the pixels by label and prediction. Unknown names are added to `class_names`."""
    files = find_scene(args, get_band_tags(model))
    check_outputs({".html": args.report}, [args.model, args.labels, *files])
    scene = open_unresized(model, files, args)
    labels = read_scene_labels(args, scene)
    values = labels.labels
    if labels.class_names:
        numbers = dict(zip(model.class_names_, model.classes_.tolist(), strict=True))
        for name in labels.class_names.values():
            class_names[numbers.setdefault(name, max(numbers.values()) + 1)] = name
        values = np.array([numbers[labels.class_names[label]] for label in values])
    counts = model.count_predictions(scene, labels.to_mask(values), unlabelled=None)
    return counts, [f"Scored on {counts.total():,} labelled pixels of {len(values):,} feature(s)"]


def _compare_masks(
    model: PixelClassifier, class_names: dict[int, str], args: Namespace
) -> tuple[Counter[tuple[int, int]], list[str]]:
    """Count the pixels by label and prediction, and return the counts with notes on them."""
    all_pairs = pair_masks(args.directory, args.masks, get_band_tags(model))
    pairs = {files: mask for files, mask in all_pairs.items() if mask}
    inputs = [path for files, mask in all_pairs.items() for path in (*files, mask)]
    check_outputs({".html": args.report}, [args.model, *inputs])
    unlabelled_value, failures = _get_unlabelled_value(args, model.unlabelled_), FailureLog()
    counts: Counter[tuple[int, int]] = Counter()
    class_colors: ClassColors = {}
    with show_progress("Scoring", len(pairs)) as bar:
        for files, mask_path in pairs.items():
            try:
                image = open_unresized(model, files, args)
                mask = read_mask(str(mask_path), class_colors)
                merge_class_names(mask, class_names)
                for plane, plane_mask in pair_planes(image, mask):
                    counts += model.count_predictions(
                        plane, [plane_mask], unlabelled=unlabelled_value
                    )
            except (ValueError, OSError) as error:
                failures.add_failure(str(files[0]), error)
                continue
            bar.update()
    failures.raise_if_any(len(pairs))
    notes = [f"Scored on {counts.total():,} labelled pixels of {len(pairs):,} image(s)"]
    if unlabelled_value is not None:
        notes.append(f"Left out, as not labelled: the pixels where a mask holds {unlabelled_value}")
    return counts, notes


def _check_options(args: Namespace) -> None:
    if args.masks is None:
        reject_options(args, WHOLE_IMAGE_OPTIONS, "is not for a pixel classifier")
    else:
        options = "labels", "column", *VECTOR_OPTIONS, *WHOLE_IMAGE_OPTIONS
        reject_options(args, options, "does not go with --masks")


def _get_unlabelled_value(args: Namespace, default: Any) -> Any:
    return {None: default, "none": None}.get(args.unlabelled, args.unlabelled)


def _read_masks(paths: list[Path | None]) -> list[Array | None]:
    """Return the labels in each file, or None where there is no path."""
    class_colors: ClassColors = {}
    return apply_to_all(lambda path: path and read_mask(str(path), class_colors), paths)
