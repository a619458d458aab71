"""Read the labelled pixels and the classes of label masks."""

import collections
import dataclasses
import math
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from skconv._engine.tiling import ImageTile, preload_tiles, split_into_images, split_into_tiles
from skconv._images.geometry import MAX_GRID_SHIFT, compute_grid_shift
from skconv._images.inputs import as_image_groups
from skconv._images.view import ImageView
from skconv._utils.base import Array
from skconv._utils.errors import InputError, Parameter
from skconv.datasets._image_files import ImageFiles

TILE_SIZE = 1024  # masks are read in tiles of this size
MAX_ZERO_FRACTION = 0.9  # of the labelled pixels; with more, 0 may mean unlabelled
MAX_CLASSES = 200  # more than a land-cover legend, fewer than the grey levels of a soft brush
MAX_LABEL = 2**53  # the largest integer that float64 represents exactly


class LabelledPixels(NamedTuple):
    """The coordinates and labels of a set of pixels."""

    coordinates: Array  # (3, pixels): image index, row and column
    labels: Array


def as_mask_views(masks: Any, images: list[ImageView]) -> list[ImageView]:
    """Return a view of each mask, after checking that it has the shape of its image."""
    if masks is None:
        raise ValueError("PixelClassifier needs masks: y must have one label mask for each image.")
    for files in masks if isinstance(masks, list | tuple) else [masks]:
        if isinstance(files, ImageFiles):
            _check_unconverted(files)
    try:
        views = split_into_images(as_image_groups(masks))
    except ValueError as error:
        is_single = getattr(masks, "ndim", None) == 2
        hint = "Put one image and its mask in lists: [image], [mask]." if is_single else error
        raise ValueError(
            f"Cannot read the masks, which must be integer arrays, (n, height, width). {hint}"
        ) from error
    if len(views) != len(images):
        raise ValueError(f"Got {len(images)} images but {len(views)} masks. Give one for each.")
    for mask, image in zip(views, images, strict=True):
        if mask.shape[1:] != (*image.shape[1:3], 1):
            raise ValueError(
                f"{image.get_name(0)} has shape {image.shape[1:]}, but its mask, "
                f"{get_mask_name(mask)}, has {mask.shape[1:]}. A mask needs its image's height and "
                "width, and one channel of class numbers."
            )
        _check_same_extent(image, mask)
    return views


def get_mask_name(mask: ImageView) -> str:
    """Return the path of a mask, or its index in the input, for messages."""
    return getattr(mask.get_metadata(0), "path", None) or f"Mask {mask.ranges[0][0]}"


def _check_same_extent(image: ImageView, mask: ImageView) -> None:
    """Reject a mask on another grid. Its CRS is ignored, because editors rewrite that."""
    image_grid, mask_grid = (view.get_metadata(0) for view in (image, mask))
    # A file with no CRS and pixels of size 1 has some program's default transform.
    for grid in image_grid, mask_grid:
        if grid.bits and not grid.crs and grid.transform and abs(grid.transform.a) == 1:
            return
    image_grid = image_grid.with_size(image.shape[1:3])
    shift = compute_grid_shift(image_grid, dataclasses.replace(mask_grid, crs=None))
    if shift > MAX_GRID_SHIFT:
        raise ValueError(
            f"{image.get_name(0)} and {get_mask_name(mask)} have different extents: their corners "
            f"are up to {shift:,.1f} pixels apart. Warp or reindex the mask to the image's grid."
        )


def _check_unconverted(masks: ImageFiles) -> None:
    """Reject mask files that would be resized, rescaled or inverted, which changes labels."""
    for index, path in enumerate(masks.paths):
        header = masks.get_metadata(index)
        if header.is_inverted or (header.size, header.dtype) != (masks.shape[1:3], masks.dtype):
            raise ValueError(
                f"ImageFiles would invert the mask {path}, or convert it to another size or dtype, "
                "which changes its class numbers. Use skconv.datasets.read_masks(paths)."
            )


def iter_mask_tiles(masks: list[ImageView]) -> Iterator[ImageTile]:
    """Yield each tile of each mask."""
    return preload_tiles(
        ImageTile(i, mask, window)
        for i, mask in enumerate(masks)
        for window in split_into_tiles(mask.shape[1:3], TILE_SIZE)
    )


def iter_labelled_pixels(
    masks: list[ImageView], unlabelled: int | None
) -> Iterator[LabelledPixels]:
    """Yield the labelled pixels of each tile of each mask."""
    return (read_tile_labels(tile, unlabelled) for tile in iter_mask_tiles(masks))


def read_tile_labels(tile: ImageTile, unlabelled: int | None) -> LabelledPixels:
    """Return the labelled pixels in one tile of a mask."""
    tile_values = tile.image.read(tile.window)[0, :, :, 0]
    values = np.ma.getdata(tile_values)
    labelled_mask = (values >= 0) & ~np.ma.getmaskarray(tile_values)  # false for NaN too
    if unlabelled is not None:
        labelled_mask &= values != unlabelled
    labels = values[labelled_mask]
    if labels.dtype.kind == "f":
        if (invalid_labels := labels[(labels != np.rint(labels)) | (labels > MAX_LABEL)]).size:
            raise ValueError(
                f"Mask {tile.image_index} contains {invalid_labels[0]}, but classes must be "
                "integers. If it was resized, use nearest-neighbour resampling."
            )
        labels = labels.astype(np.int64)
    origin = np.c_[[tile.image_index, *(span.start for span in tile.window)]]
    return LabelledPixels(origin + np.nonzero(labelled_mask[None]), labels)


def count_classes(masks: list[ImageView], unlabelled: Any) -> tuple[Array, Array, int | None]:
    """Return the classes, their pixel counts, and the value that marks unlabelled pixels."""
    is_auto = isinstance(unlabelled, str) and unlabelled == "auto"
    if not (is_auto or unlabelled is None or isinstance(unlabelled, numbers.Integral)):
        raise ValueError(f"unlabelled must be 'auto', None or an integer; got {unlabelled!r}.")
    unlabelled_value = None if is_auto or unlabelled is None else int(unlabelled)
    counts: collections.Counter[int] = collections.Counter()
    dtypes, annotated_indices = set(), set()
    for coordinates, labels in iter_labelled_pixels(masks, unlabelled_value):
        counts.update(dict(zip(*np.unique(labels, return_counts=True), strict=True)))
        dtypes.add(labels.dtype)
        annotated_indices.update(coordinates[0, :1].tolist())
        if len(counts) > MAX_CLASSES:
            raise ValueError(
                f"The masks hold over {MAX_CLASSES} different values. Give each class one number, "
                "not each object, and paint with a hard brush into a lossless format such as PNG."
            )
    classes = np.array(sorted(counts), np.result_type(*dtypes))
    if len(classes) < 2:
        raise ValueError(
            f"At least 2 classes are needed, but the labelled pixels hold {classes.tolist()}. "
            "Paint some of the background too, as a class of its own."
        )
    # Zero is unambiguously a class if only one other class exists, or if it is as sparse as the
    # other labels and another value marks unlabelled pixels. Masks with no labels are ignored.
    unlabelled_count = (
        sum(math.prod(masks[mask_index].shape) for mask_index in annotated_indices) - counts.total()
    )
    is_zero_ambiguous = counts[0] > min(unlabelled_count, MAX_ZERO_FRACTION * counts.total())
    if is_auto and is_zero_ambiguous and len(classes) > 2:
        raise InputError(
            f"The masks hold the values {classes.tolist()}, and 0 may mean 'not labelled' or a "
            "class such as the background. Pass ",
            Parameter("unlabelled", 0),
            " if 0 is not labelled, or ",
            Parameter("unlabelled", None),
            " if it is a class.",
        )
    return classes, np.array([counts[label] for label in classes]), unlabelled_value


def sample_labelled_pixels(
    masks: list[ImageView],
    unlabelled_value: int | None,
    classes: Array,
    sampling_rates: Array,
    rng: np.random.Generator,
) -> LabelledPixels:
    """Sample each class's pixels at its rate. The returned labels are indices into `classes`."""
    coordinates, indices = [], []
    for pixels in iter_labelled_pixels(masks, unlabelled_value):
        index = np.searchsorted(classes, pixels.labels)
        selected = rng.random(len(index)) < sampling_rates[index]
        coordinates.append(pixels.coordinates[:, selected])
        indices.append(index[selected])
    return LabelledPixels(np.hstack(coordinates), np.concatenate(indices))
