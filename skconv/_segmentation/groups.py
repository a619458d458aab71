"""Group correlated labels, such as the pixels of one stroke, and assign the groups to folds."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from skconv._heads.calibration import count_groups_per_class
from skconv._heads.groups import find_components, rank_rarest_classes
from skconv._images.view import ImageView
from skconv._segmentation.learning import read_labelled_pixels
from skconv._segmentation.masks import LabelledPixels, as_mask_views, iter_labelled_pixels
from skconv._utils.base import Array

N_FOLDS = 3
NO_FOLD = -1  # the fold of a pixel that is never held out
CELL_SIZE = 4  # labels in adjacent cells are connected, which joins the parts of a broken stroke
MIN_DENSE_FRACTION = 0.25  # of a mask's pixels; with more labels, regions adjoin each other
MIN_BLOCK_COUNT = 2 * N_FOLDS  # into which all dense masks together are split
SITE_SIZE = 32  # labels of one class in a square of this size are nearly redundant
MIN_SITES_PER_GROUP = 2.5  # those of a short stroke; a separate point is worth as much


def read_groups(groups: Any, images: list[ImageView], coordinates: Array) -> Array:
    """Return the values of the masks `groups` at `coordinates`."""
    try:
        values, missing = read_labelled_pixels(as_mask_views(groups, images), coordinates, np.nan)
    except ValueError as error:
        raise ValueError(f"groups must have an integer mask for each image. {error}") from error
    if (is_invalid := missing | (values != np.rint(values))[:, 0]).any():
        index, row, column = coordinates[:, is_invalid.argmax()]
        raise ValueError(
            f"groups must have an integer at every labelled pixel, but has none at row {row}, "
            f"column {column} of image {index}."
        )
    return values[:, 0]


def find_default_groups(
    masks: list[ImageView], unlabelled: int | None, classes: Array, sample: LabelledPixels
) -> Array:
    """Return a group for each pixel of `sample`: its stroke, or its block of a dense mask."""
    sizes = np.array([mask.shape[1:3] for mask in masks])
    # The extra row and column are empty, so no cell is adjacent to the next row or image.
    grid_shape = (len(classes), len(masks), *(sizes.max(axis=0) // CELL_SIZE + 2))

    def find_cells(coordinates: Array, class_indices: Array) -> Array:
        cell_coordinates = class_indices, coordinates[0], *(coordinates[1:] // CELL_SIZE)
        return np.ravel_multi_index(cell_coordinates, grid_shape)

    sparse_cells, is_dense = [np.empty(0, np.intp)], np.zeros(len(masks), bool)
    for index, mask in enumerate(masks):
        mask_cells, label_count = [], 0
        for coordinates, labels in iter_labelled_pixels([mask], unlabelled):
            label_count += len(labels)
            if label_count > MIN_DENSE_FRACTION * sizes[index].prod():
                is_dense[index] = True
                break
            coordinates[0] = index
            mask_cells.append(np.unique(find_cells(coordinates, np.searchsorted(classes, labels))))
        else:
            sparse_cells += mask_cells

    cells = np.sort(np.concatenate(sparse_cells))
    groups = len(cells) + _find_blocks(sample.coordinates, sizes, is_dense.sum())
    in_stroke = ~is_dense[sample.coordinates[0]]
    cell_indices = np.searchsorted(cells, find_cells(*sample)[in_stroke])
    groups[in_stroke] = _label_components(cells, grid_shape[-1])[cell_indices]
    return groups


def _find_blocks(coordinates: Array, sizes: Array, dense_count: int) -> Array:
    """Return each pixel's block, in a grid that gives `dense_count` images enough blocks."""
    side = math.ceil(math.sqrt(MIN_BLOCK_COUNT / max(dense_count, 1)))
    rows, columns = coordinates[1:] * side // sizes[coordinates[0]].T
    return (coordinates[0] * side + rows) * side + columns


def _label_components(cells: Array, width: int) -> Array:
    """Return the 8-connected component of each of the sorted flat indices `cells`."""
    neighbours = cells[:, None] + [1, width - 1, width, width + 1]
    sources, directions = np.nonzero(np.isin(neighbours, cells))
    targets = np.searchsorted(cells, neighbours[sources, directions])
    return find_components(np.stack([sources, targets]), len(cells))


def assign_folds(groups: Array, labels: Array) -> Array:
    """Return each pixel's fold. The groups of each class are distributed evenly among the folds.

    A class that lies in one fold gets `NO_FOLD`, so that every fold is trained on every class.
    """
    order = np.lexsort((-np.bincount(groups), rank_rarest_classes(groups, labels)))
    folds = np.argsort(order)[groups] % N_FOLDS
    return np.where(count_groups_per_class(labels, folds)[labels] > 1, folds, NO_FOLD)


def iter_splits(folds: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the indices of the training pixels and of the held-out pixels of each fold."""
    for fold in np.unique(folds[folds != NO_FOLD]):
        yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)


def count_sites(sample: LabelledPixels, groups: Array) -> float:
    """Return the effective sample size: the number of squares that hold each class, summed."""
    sites = np.vstack([sample.labels, sample.coordinates // [[1], [SITE_SIZE], [SITE_SIZE]]])
    site_count = len(np.unique(np.ravel_multi_index(tuple(sites), sites.max(axis=1) + 1)))
    return max(site_count, MIN_SITES_PER_GROUP * len(np.unique(groups)))
