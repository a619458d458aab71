"""The labels in mask files."""

import os
from collections.abc import Iterable

import numpy as np

from skconv._io.formats import apply_to_all
from skconv._io.masks import ClassColors, read_mask
from skconv._utils.atomic_writes import PathLike
from skconv._utils.base import Array


def read_masks(paths: Iterable[PathLike]) -> list[Array]:
    """Read the class numbers in mask files, for `skconv.PixelClassifier`.

    Parameters
    ----------
    paths : iterable of path-like
        Files of one band, which is grey or has a palette, or TIFF stacks of such planes. The class
        is the stored number, whatever its colour. A picture of one bit gives 0 and 255.

    Returns
    -------
    list of ndarray of shape (height, width), or (planes, height, width) for a stack
        A mask is a masked array if any of its pixels is transparent or missing, or if it has
        coordinates, which `PixelClassifier` compares with its image's. A palette's transparent
        index 0 stays 0.
    """
    if isinstance(paths, str | os.PathLike):
        raise ValueError(f"paths must be a list of files; for one, read_masks([{paths!r}]).")
    class_colors: ClassColors = {}
    masks = apply_to_all(lambda path: read_mask(str(path), class_colors), paths)
    return [m if np.ma.is_masked(m) or m.metadata.transform else np.asarray(m) for m in masks]
