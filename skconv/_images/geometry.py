"""The ground size of a pixel, and the comparison of two pixel grids."""

import functools
import math
from typing import Any

import numpy as np

from skconv._images.spec import ImageMetadata

EARTH_RADIUS = 6.371e6  # metres
MAX_GRID_SHIFT = 0.5  # pixels by which the corners of two equal grids may differ
SCALE_FACTOR_STEP = 10_000  # metres over which the scale factor of a projection is constant


def compute_pixel_size(metadata: ImageMetadata, *, nominal: bool = False) -> float | None:
    """Return the side in metres of a square with the area of the central pixel, if it is known.

    The `nominal` size ignores the distortion of a map projection.
    """
    crs, transform = metadata.crs, metadata.transform
    if transform is None or not (crs and (crs.is_projected or crs.is_geographic)):
        return metadata.calibrated_pixel_size
    unit = crs.units_factor[1]  # metres, or radians
    side = math.sqrt(abs(transform.determinant)) * unit
    x, y = transform @ (metadata.size[1] / 2, metadata.size[0] / 2)
    if crs.is_geographic:
        return side * EARTH_RADIUS * math.sqrt(abs(math.cos(y * unit)))
    step = SCALE_FACTOR_STEP / unit
    return (
        side if nominal else side * _compute_scale_factor(crs, x // step * step, y // step * step)
    )


@functools.lru_cache(maxsize=4096)
def _compute_scale_factor(crs: Any, x: float, y: float) -> float:
    """Return the ground distance for one unit of map distance at (x, y), to two decimals."""
    points = _reproject_points(crs, "EPSG:4978", [[x, x + 1, x], [y, y, y + 1]])  # geocentric
    if points is None:
        return 1
    area = np.linalg.norm(np.cross(*(points[:, 1:] - points[:, :1]).T))
    return round(math.sqrt(area) / crs.units_factor[1], 2)


def _reproject_points(crs: Any, target_crs: Any, points: Any) -> Any:
    """Return the (x, y, z) of `points`, or None if PROJ has no such transformation."""
    from rasterio.warp import transform

    try:
        result = np.array(transform(crs, target_crs, *points, np.zeros(len(points[0]))))
    except Exception:  # the base class of GDAL's errors is not public
        return None
    return result if np.isfinite(result).all() else None


def compute_grid_shift(first: ImageMetadata, second: ImageMetadata) -> float:
    """Return the largest distance between the corners of two images, in pixels of `first`."""
    if first.transform is None or second.transform is None:
        return 0
    unit_corners = np.array([[0, 1, 0], [0, 0, 1]])  # (column, row) of three corners
    expected, corners = (unit_corners * np.c_[each.size[::-1]].T for each in (first, second))
    points = second.transform @ tuple(corners)
    if first.crs and second.crs and first.crs is not second.crs and first.crs != second.crs:
        reprojected = _reproject_points(second.crs, first.crs, points)
        points = points if reprojected is None else tuple(reprojected[:2])
    return float(np.abs(np.subtract(~first.transform @ points, expected)).max())
