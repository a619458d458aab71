"""Read the axis names and the metadata that xarray, netCDF, Zarr and masked arrays declare.

None of those libraries is imported here before one of its arrays is passed.
"""

import contextlib
import functools
import math
import sys
from typing import Any

import numpy as np

from skconv._images.geometry import MAX_GRID_SHIFT
from skconv._images.missing import matches_nodata
from skconv._images.spec import ImageMetadata, Scaling
from skconv._utils.base import Array


class FileMask(np.ma.MaskedArray):
    """A mask with the `metadata` of its file. A slice or a copy of it has none."""

    metadata: ImageMetadata | None = None

    @classmethod
    def from_array(cls, values: Array, metadata: ImageMetadata | None) -> FileMask:
        mask = cls(values)
        mask.metadata = metadata
        return mask

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_array, (self.view(np.ma.MaskedArray), self.metadata)


def is_instance_of(value: Any, module_name: str, class_name: str) -> bool:
    """Return `isinstance` for a class of an optional library, without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def get_axis_names(array: Any) -> tuple[str, ...] | None:
    """Return the names that xarray, netCDF or Zarr gives the axes of `array`."""
    names = None
    if is_instance_of(array, "xarray", "DataArray"):
        names = array.dims
    elif is_instance_of(array, "netCDF4", "Variable"):
        names = array.dimensions
    elif is_instance_of(array, "zarr", "Array") and hasattr(array, "metadata"):
        names = getattr(array.metadata, "dimension_names", None)
        names = names or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(map(str, names)) if names else None


def find_masked_nodata(array: Any) -> tuple[float, ...]:
    """Return the value under the mask of a masked array, if that value marks its missing pixels."""
    if not np.ma.is_masked(array):
        return ()
    # The fill value alone may be NumPy's default, so the masked pixels must hold it.
    value = float(array.data.flat[array.mask.argmax()])
    is_declared = math.isnan(value) or value == array.fill_value
    is_marker = is_declared and array.mask[matches_nodata(array.data, value, array.dtype)].all()
    return (value,) if is_marker else ()


def read_array_metadata(array: Any, axes: tuple[int, ...], shape: tuple[int, ...]) -> ImageMetadata:
    """Return the metadata of images of `shape`, whose (row, column, channel) axes are `axes`."""
    size = shape[0], shape[1]
    if isinstance(array, FileMask) and array.metadata:
        return array.metadata
    if is_instance_of(array, "zarr", "Array"):
        return ImageMetadata(size=size, scaling=_read_scaling(array, shape[2]))
    if not is_instance_of(array, "xarray", "DataArray") or len(axes) < 2:
        return ImageMetadata(size=size, nodata=find_masked_nodata(array))
    attributes, coordinates = array.attrs, dict(array.coords.variables)
    names = (array.dims[axis] for axis in axes)
    labels: Any = [np.asarray(coordinates[name]) if name in coordinates else None for name in names]
    band_names = None
    if len(labels) == 3 and labels[2] is not None:
        # rioxarray numbers the bands of a file from 1, and keeps their names in an attribute.
        long_name = attributes.get("long_name")
        name_by_number = dict(enumerate(long_name, 1)) if type(long_name) in (tuple, list) else {}
        band_names = [str(name_by_number.get(label, label)) for label in labels[2].tolist()]
    markers = (np.ravel(attributes.get(name)) for name in ("_FillValue", "missing_value", "nodata"))
    nodata = [float(value) for each in markers for value in each if isinstance(value, np.number)]
    spatial = {k: v for each in coordinates.values() for k, v in each.attrs.items()} | attributes
    crs = next(filter(None, map(spatial.get, ("crs_wkt", "spatial_ref", "crs"))), None)
    return ImageMetadata(
        size=size,
        band_names=band_names,
        scaling=_read_scaling(array, shape[2]),
        nodata=(*nodata, *[math.nan] * (array.dtype.kind == "f")),
        crs=_parse_crs(str(crs)) if crs else None,
        transform=_find_transform(spatial, *labels[:2]),
    )


def _read_scaling(array: Any, channel_count: int) -> Scaling | None:
    """Return the packing of integers. Floats keep its attributes after they are unpacked."""
    get_attribute = array.attrs.get
    scale = get_attribute("scale_factor", get_attribute("scales"))
    offset = get_attribute("add_offset", get_attribute("offsets"))
    if array.dtype.kind not in "iu" or (scale is None and offset is None):
        return None
    columns = np.ravel(1 if scale is None else scale), np.ravel(0 if offset is None else offset)
    if any(len(each) != channel_count and np.ptp(each) for each in columns):
        return None  # they describe the bands before some were selected
    return np.array([np.resize(each, channel_count) for each in columns], float).T.tolist()


@functools.lru_cache(maxsize=64)
def _parse_crs(text: str) -> Any:
    from rasterio import CRS

    with contextlib.suppress(ValueError):  # the attribute may be free text, such as "unknown"
        return CRS.from_user_input(text)
    return None


def _read_declared_transform(attributes: dict[str, Any]) -> Any:
    from affine import Affine

    if (value := attributes.get("GeoTransform")) is not None:
        return Affine.from_gdal(*map(float, value.split() if isinstance(value, str) else value))
    if np.size(value := attributes.get("transform", ())) not in (6, 9):
        return None
    coefficients = np.ravel(value)[:6].tolist()
    is_gdal_order = coefficients[2] == coefficients[4] == 0 and coefficients[0] != 0
    return (Affine.from_gdal if is_gdal_order else Affine)(*coefficients)


def _find_transform(attributes: dict[str, Any], rows: Any, columns: Any) -> Any:
    """Return the declared transform, moved to the part of its grid that the labels select.

    Slicing leaves the declared transform unchanged. Without one, the labels are pixel centres.
    """
    from affine import Affine

    declared = _read_declared_transform(attributes)
    base = Affine.identity() if declared is None else declared
    grid: list[Any] = []
    for labels, origin, pixel_step in (columns, base.c, base.a), (rows, base.f, base.e):
        if labels is None or labels.dtype.kind not in "iuf" or len(labels) < 2:
            if declared is None:
                return None
            grid.append((1, 0))
            continue
        positions, indices = labels.astype(float), np.arange(len(labels))  # in pixels of `base`
        # Pixel indices start at 0, or else lie nearer to 0 than to the origin of the map.
        are_indices = np.array_equal(np.floor(positions), indices) or (
            0 <= positions[0] < abs(positions[0] - origin) and not (2 * positions % 1).any()
        )
        rounding = float(np.spacing(np.abs(labels).max()))  # large for float32 map coordinates
        if not are_indices:
            pixel_step = pixel_step or math.nan  # rotated by 90 degrees, so no label is regular
            positions, rounding = (positions - origin) / pixel_step, rounding / abs(pixel_step)
        step = (positions[-1] - positions[0]) / indices[-1]
        tolerance = MAX_GRID_SHIFT * abs(step) + rounding
        if not np.abs(positions - positions[0] - step * indices).max() < tolerance:
            return None
        if declared is not None and abs(abs(step) - 1) * len(labels) < tolerance:
            # A pixel's corner lies at 0 and its centre at 0.5, and both give the same index.
            first = np.mean(positions - np.sign(step) * indices)
            grid.append((np.sign(step), math.floor(first + 0.25) + (step < 0)))
        elif declared is not None and positions.max() < 0:  # in other units than the transform
            return declared
        else:
            grid.append((step, positions[0] - step / 2))
    (column_step, left), (row_step, top) = grid
    return base @ Affine(column_step, 0, left, 0, row_step, top)
