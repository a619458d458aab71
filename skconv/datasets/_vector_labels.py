"""Labels from the polygons, lines and points of a vector file."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from skconv._images.source import ImageSource
from skconv._io.vectors import read_features
from skconv._utils.atomic_writes import PathLike
from skconv._utils.base import Array
from skconv._utils.errors import import_optional
from skconv._utils.validation import Pair, as_pair
from skconv.datasets._rasterization import FeatureRaster, Rasterizer
from skconv.datasets._scenes import open_scene

MAX_LISTED_FEATURES = 10

logger = logging.getLogger("skconv")


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class VectorLabels:
    """The result of `read_vector_labels`. The arrays have one item for each usable feature.

    Attributes
    ----------
    ids : ndarray of int
        The feature IDs of the file.
    geometries : ndarray of shapely geometries
        In pixel coordinates: x is the column, and y the row.
    labels : ndarray of int
        The class numbers. Non-negative integers are kept. Any other values are names, and are
        numbered from 1 in sorted order.
    class_names : dict of int to str
        The name of each class number; empty if the file's numbers are kept.
    size : (int, int)
        The height and width of the scene.
    skipped : dict of str to ndarray
        The IDs of the features that are left out, by reason.
    """

    ids: Array
    geometries: Array
    labels: Array
    class_names: dict[int, str]
    size: Pair
    skipped: dict[str, Array]

    def to_mask(self, values: Array | None = None) -> Any:
        """Return a lazy mask, (1, height, width, 1), for `skconv.PixelClassifier`.

        It holds each feature's integer in `values`, by default its label. It holds -1 where there
        is no feature, and where classes overlap. A polygon covers the pixels whose centres it
        contains, and a line is one pixel wide.
        """
        values = np.asarray(self.labels if values is None else values)
        if values.shape != self.labels.shape or values.dtype.kind not in "iu":
            raise ValueError(
                f"values must be integers of shape {self.labels.shape}; got {values.dtype} of "
                f"shape {values.shape}."
            )
        return FeatureRaster(Rasterizer(self.geometries, self.labels), values, self.size)

    def compute_groups(self, block_size: int | Pair | None = None) -> Array:
        """Return a group for each feature: its own, or its block of `block_size` pixels.

        A feature belongs to the block of one of its interior points, so it is never split.
        """
        if block_size is None:
            return np.arange(len(self.ids))
        import shapely

        points = shapely.get_coordinates(shapely.point_on_surface(self.geometries))[:, ::-1]
        blocks = points // as_pair(block_size, "block_size")
        return np.unique(blocks, axis=0, return_inverse=True)[1]

    def locate_points(self) -> tuple[Array, Array]:
        """Return the (row, column) of each point in the scene, for `Windows`, and its feature.

        The features are indices into `labels`. All must be points or multipoints.
        """
        import shapely

        if len(other_ids := self.ids[shapely.get_dimensions(self.geometries) > 0]):
            raise ValueError(
                f"Windows need points, but {len(other_ids):,} feature(s) are lines or polygons: "
                f"{_format_list(other_ids.tolist())}."
            )
        points, indices = shapely.get_coordinates(self.geometries, return_index=True)
        pixels = np.floor(points[:, ::-1]).astype(np.intp)
        is_inside = ((pixels >= 0) & (pixels < self.size)).all(axis=1)
        return pixels[is_inside], indices[is_inside]


def read_vector_labels(
    path: PathLike, scene: Any, *, column: str | None = None, layer: str | None = None
) -> VectorLabels:
    """Read labelled polygons, lines and points, and reproject them to the pixels of a scene.

    Features that label no pixel are left out, and so are pixels where classes overlap. A logged
    warning counts and names the features. Needs ``pip install 'skconv[vector]'``.

    Parameters
    ----------
    path : path-like
        A GeoPackage, a GeoJSON file or a shapefile, which declares its CRS.
    scene : path-like, sequence of path-like, ImageFiles or xarray.DataArray
        One image with a CRS, as for `Windows`.
    column : str, default=None
        The attribute that holds the classes. None takes the only one.
    layer : str, default=None
        The layer to read. None takes the only one that has geometries.

    Returns
    -------
    VectorLabels
        The usable features.
    """
    shapely, source = import_optional("shapely", "vector"), open_scene(scene)
    height, width = size = source.shape[1:3]
    metadata = source.get_metadata(0).with_size(size)
    if not (metadata.crs and metadata.transform):
        raise ValueError(
            f"{source.get_name(0) or 'The scene'} declares no CRS or no geotransform, so {path} "
            "cannot be aligned with it. Assign them, as with 'gdal_edit -a_srs', or use a mask."
        )
    ids, geometries, values = read_features(Path(path), layer, column, metadata)
    names = np.array([_format_value(value) for value in values.tolist()], str)
    reasons = {
        "without a label": names == "",
        "without a geometry": shapely.get_num_coordinates(geometries) == 0,
        "outside the scene": ~shapely.intersects(shapely.box(0, 0, width, height), geometries),
    }
    geometries[np.any(list(reasons.values()), axis=0)] = None
    reasons |= _check_coverage(geometries, names, ids, source, path)
    is_usable, skipped = np.ones(len(ids), bool), {}
    for reason, is_skipped in reasons.items():
        if len(skipped_ids := ids[is_usable & is_skipped]):
            skipped[reason] = skipped_ids
        is_usable &= ~is_skipped
    summaries = [
        f"{len(each):,} feature(s) {reason} (ID {_format_list(each.tolist())})"
        for reason, each in skipped.items()
    ]
    if not is_usable.any():
        raise ValueError(f"{path} labels no pixel: it has {'; '.join(summaries) or 'no features'}.")
    for summary in summaries:
        logger.warning(f"{path}: left out {summary}.")
    if skipped_classes := np.setdiff1d(names[names != ""], names[is_usable]).tolist():
        logger.warning(f"{path}: no feature is left of class {_format_list(skipped_classes)}.")
    labels, class_names = _encode_classes(values[is_usable], names[is_usable], path)
    return VectorLabels(ids[is_usable], geometries[is_usable], labels, class_names, size, skipped)


def _check_coverage(
    geometries: Array, names: Array, ids: Array, scene: ImageSource, path: PathLike
) -> dict[str, Array]:
    """Warn of overlapping classes, and return which features cover no valid pixel, by reason."""
    rasterizer = Rasterizer(geometries, np.unique(names, return_inverse=True)[1])
    coverage = rasterizer.compute_coverage(scene)
    if coverage.conflicts:
        pairs = [
            " and ".join(f"{ids[index]} ({names[index]})" for index in pair)
            for pair in coverage.conflicts
        ]
        logger.warning(
            f"{path}: features of different classes overlap, and their shared pixels are left out "
            f"of masks (ID {_format_list(pairs)})."
        )
    return {
        "covering no pixel centre": ~coverage.has_pixel,
        "on nodata": ~coverage.has_valid_pixel,
    }


def _format_value(value: Any) -> str:
    """Return an attribute as text, which is empty for null. Integers with nulls are floats."""
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _encode_classes(values: Array, names: Array, path: PathLike) -> tuple[Array, dict[int, str]]:
    """Return the class number of each feature, and the names of the numbers."""
    if values.dtype.kind == "f" and len(fractions := values[values != np.rint(values)]):
        raise ValueError(
            f"The column of {path} contains {fractions[0]:g}, but classes must be integers or text."
        )
    if values.dtype.kind in "iuf" and values.min() >= 0:
        return values.astype(np.int64), {}
    classes, indices = np.unique(names, return_inverse=True)
    return indices + 1, dict(enumerate(classes.tolist(), start=1))


def _format_list(items: Sequence[Any]) -> str:
    text = ", ".join(map(str, items[:MAX_LISTED_FEATURES]))
    other_count = len(items) - MAX_LISTED_FEATURES
    return f"{text} and {other_count:,} more" if other_count > 0 else text
