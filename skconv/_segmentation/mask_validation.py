"""Check that the values in masks are usable as class labels."""

import logging
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from skconv._images.view import ImageView
from skconv._segmentation.masks import get_mask_name, iter_mask_tiles
from skconv._utils.base import Array
from skconv._utils.errors import InputError, Parameter

MIN_EDGE_CLASSES = 4  # one may be a real boundary class; interpolation creates more
MIN_EDGE_FRACTION = 0.8  # of a class's pixels, for it to count as an edge class

logger = logging.getLogger("skconv")


def check_nodata_is_not_class(masks: list[ImageView], classes: Container[Any]) -> None:
    """Reject masks whose declared nodata value is one of `classes`."""
    for mask in masks:
        for nodata in filter(classes.__contains__, mask.get_metadata(0).nodata):
            raise InputError(
                f"{get_mask_name(mask)} declares {nodata:g} as missing, so it hides every pixel of "
                f"that class. Remove that, as with 'gdal_edit -unsetnodata'. If {nodata:g} marks "
                "the pixels without a label, set ",
                Parameter("unlabelled", int(nodata)),
                ".",
            )


def warn_suspicious_labels(masks: list[ImageView], classes: Array) -> None:
    """Log a warning if one class seems to have two labels, or labels seem to be interpolated."""
    if set(classes.tolist()) - {0} == {1, 255} and not any(
        np.isin([1, 255], values).all() for values in _iter_float_tiles(masks)
    ):
        logger.warning(
            "Some masks contain 1 and others 255. They are fitted as two classes; if they are "
            "one class, give it the same label in all masks."
        )
    if len(classes) < MIN_EDGE_CLASSES + 2:
        return
    counts = [_count_edge_pixels(values, classes) for values in _iter_float_tiles(masks)]
    pixel_counts, edge_counts = np.sum(counts, axis=0)
    if np.sum(edge_counts > MIN_EDGE_FRACTION * pixel_counts) >= MIN_EDGE_CLASSES:
        logger.warning(
            f"The masks contain {len(classes)} values, and several occur only on edges between "
            "others. Each is fitted as a class. If they come from interpolation, paint with a "
            "hard brush and resize masks with nearest-neighbour resampling."
        )


def _iter_float_tiles(masks: list[ImageView]) -> Iterator[Array]:
    """Yield each tile of each mask as floats, with NaN for masked pixels."""
    for _, mask, window in iter_mask_tiles(masks):
        yield np.ma.filled(mask.read(window)[0, :, :, 0].astype(float), np.nan)


def _count_edge_pixels(labels: Array, classes: Array) -> list[Array]:
    """Count each class's pixels, and those that lie between a lower and a higher label."""
    edge_mask = np.zeros(labels.shape, bool)
    for values, edges in (labels, edge_mask), (labels.T, edge_mask.T):
        differences = np.diff(values, axis=0)
        edges[1:-1] |= differences[1:] * differences[:-1] > 0
    labelled_mask = np.isin(labels, classes)
    return [
        np.bincount(np.searchsorted(classes, labels[selected]), minlength=len(classes))
        for selected in (labelled_mask, labelled_mask & edge_mask)
    ]
