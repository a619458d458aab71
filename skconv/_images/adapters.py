"""Image sources for NumPy, Zarr, Dask, xarray, HDF5 and netCDF arrays."""

import contextlib
import dataclasses
import importlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from skconv._images.array_metadata import is_instance_of
from skconv._images.axes import CHANNELS_LAST
from skconv._images.compatibility import check_compatible, compute_unit_conversion
from skconv._images.missing import mask_nodata
from skconv._images.source import ImageSource, Slices
from skconv._images.spec import ImageMetadata, ImageSpec
from skconv._utils.base import Array
from skconv._utils.threads import make_fork_safe_lock

MAX_CHANNEL_CHUNKS = 16  # of an image that is read whole; bounds its memory

_NETCDF_LOCK = make_fork_safe_lock()  # the library crashes if two threads enter it


class ArrayReader:
    """Reads slices of an array of any library."""

    def __init__(self, array: Any) -> None:
        dependencies = [array]
        if is_instance_of(array, "xarray", "DataArray"):
            dependencies = [array.variable]
            array = array.variable if array.chunks is None else array.data
        if is_instance_of(array, "dask.array", "Array"):
            layers = array.dask.layers.items()  # `from_array` keeps its argument in such a layer
            originals = (layer for name, layer in layers if str(name).startswith("original-"))
            dependencies += [each for layer in originals for each in layer.values()]
        root = getattr(array.store, "root", None) if _is_zarr(array) else None
        if isinstance(root, Path) and not root.is_absolute():  # a worker may run elsewhere
            array = sys.modules["zarr"].open_array(root.absolute(), path=array.path, mode="r")
            dependencies = [array]
        self.array = array
        self.paths = [path for path in map(_find_path, dependencies) if path]
        self.zarr_arrays = [each for each in map(_find_zarr, dependencies) if each is not None]
        self.needs_lock = any(is_instance_of(d, "netCDF4", "Variable") for d in dependencies)
        self.supports_windows = isinstance(array, np.ndarray) or any(
            hasattr(array, name) for name in ("chunks", "chunking")
        )

    def get_shape_and_dtype(self) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """Return the shape of the array, and the dtype of the values that `read` returns."""
        shape = tuple(getattr(self.array, "shape", ()))
        if shape and not np.min(shape) > 0:  # empty, or of a length that Dask does not know
            return shape, np.dtype(np.float32)
        if _is_zarr(self.array):
            return shape, self.array.dtype
        # A netCDF variable declares the dtype of its packed integers, but returns floats.
        first = self.read((slice(1),) * (len(shape) if self.supports_windows else 1))
        return shape or (len(self.array), *first.shape[1:]), first.dtype

    def read(self, key: tuple[slice, ...]) -> Array:
        """Return `array[key]` as a NumPy array, with its mask."""
        with _NETCDF_LOCK if self.needs_lock else contextlib.nullcontext():
            values = self.array[key[0] if len(key) == 1 else key]
            if is_instance_of(values, "dask.array", "Array"):
                # A worker that waited for the cluster to compute its input could deadlock.
                values = values.compute(scheduler="sync")
            values = np.asanyarray(values)
        for zarr_array in self.zarr_arrays:  # a deleted array reads as its fill value
            first = values.flat[0] if zarr_array is self.array else math.nan
            if np.isnan(first) or first == (zarr_array.fill_value or 0):
                _check_zarr_exists(zarr_array)
        return values


class ArraySource(ImageSource):
    """An array whose (image, row, column, channel) axes are `axes`.

    An array of one image has None for its image axis. Grey images have no channel axis, and flat
    rows have only one axis after the image axis.
    """

    reads_windows = True

    def __init__(
        self,
        reader: ArrayReader,
        axes: tuple[Any, ...],
        shape: tuple[int, int, int, int],
        dtype: np.dtype[Any],
        metadata: ImageMetadata,
    ) -> None:
        self._reader, self._axes, self._shape, self._metadata = reader, axes, shape, metadata
        self.dtype = dtype
        self._nodata = () if isinstance(reader.array, np.ndarray) else metadata.nodata
        self._unit_conversion: tuple[Array, Array] | None = None
        self.reads_windows = reader.supports_windows and len(axes) > 2
        if chunks := getattr(reader.array, "chunks", None):
            lengths = [1 if axis is None else int(np.max(chunks[axis])) for axis in axes]
            self.images_per_chunk = lengths[0]
            # Each window of an image that no chunk boundary crosses would decompress all of it.
            counts = np.ceil(np.divide(shape[1:], [*lengths[1:], 1, 1][:3]))
            self.reads_windows &= bool(counts[:2].max() > 1 or counts[2] > MAX_CHANNEL_CHUNKS)

    @classmethod
    def from_array(cls, array: Array, metadata: ImageMetadata) -> Self:
        """Return a source of a NumPy array, (n, height, width, channels), that has its own mask."""
        shape: Any = array.shape
        return cls(ArrayReader(array), CHANNELS_LAST, shape, array.dtype, metadata)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self._shape

    def get_metadata(self, index: int) -> ImageMetadata:
        return self._metadata

    def iter_paths(self) -> Iterator[Any]:
        return iter(self._reader.paths)

    def read(self, indices: slice, window: Slices | None = None) -> Array:
        slices = window if window and self.reads_windows else ()
        pixels = self._reader.read(self._build_key(indices, *slices))
        pixels = pixels.transpose([axis for axis in self._axes if axis is not None])
        size = [part.stop - part.start for part in slices] or self._shape[1:3]
        pixels = mask_nodata(pixels.reshape(-1, *size, self._shape[3]), self._nodata)
        if self._unit_conversion:
            gain, bias = self._unit_conversion
            pixels = (pixels * gain + bias).astype(self.dtype)
        return pixels[:, *window] if window and not slices else pixels

    def with_nodata(self, nodata: float) -> Self:
        return self._copy_with(_nodata=(*self._nodata, nodata)) if self._metadata.scaling else self

    def with_spec(self, spec: ImageSpec) -> Self:
        check_compatible(spec, self._metadata, self._shape[1:3])
        if (conversion := compute_unit_conversion(spec, self._metadata, self.dtype)) is None:
            return self
        metadata = dataclasses.replace(self._metadata, scaling=spec.options.get("scaling"))
        dtype = np.result_type(self.dtype, np.float32)
        return self._copy_with(_unit_conversion=conversion, _metadata=metadata, dtype=dtype)

    def prepare_for_worker(self, indices: slice, worker_type: str) -> Self | None:
        array = self._reader.array
        if _is_zarr(array):  # any worker can open it by its path
            return self
        is_dask = is_instance_of(array, "dask.array", "Array")
        if worker_type == "thread" and (is_dask or isinstance(array, np.ndarray)):
            return self
        # Other arrays may not be thread-safe, and a Dask graph may hold open files.
        if not is_dask or worker_type == "process":
            return None
        (subset,) = importlib.import_module("dask").optimize(array[self._build_key(indices)])
        reader = ArrayReader(subset)
        reader.needs_lock, reader.zarr_arrays = self._reader.needs_lock, self._reader.zarr_arrays
        return self._copy_with(
            _reader=reader, _shape=(indices.stop - indices.start, *self.shape[1:])
        )

    def _build_key(self, *slices: slice) -> tuple[slice, ...]:
        """Return the index of the array that selects images, and optionally rows and columns."""
        by_axis = {a: part for a, part in zip(self._axes, slices, strict=False) if a is not None}
        return tuple(by_axis.get(a, slice(None)) for a in range(max(by_axis, default=0) + 1))


def _is_zarr(array: Any) -> bool:
    return is_instance_of(array, "zarr", "Array") and hasattr(array, "store_path")


def _find_path(array: Any) -> Any:
    """Return the path of the file that holds `array`, or None."""
    if is_instance_of(array, "h5py", "Dataset"):
        return array.file.filename
    if is_instance_of(array, "netCDF4", "Variable"):
        return array.group().filepath()
    if is_instance_of(array, "xarray", "Variable"):
        return array.encoding.get("source")
    return array.filename if isinstance(array, np.memmap) else None


def _find_zarr(array: Any) -> Any:
    """Return the Zarr array that `array` is, or that xarray's lazy wrappers read, or None."""
    while type(array).__module__.startswith("xarray."):
        names = (name for name in ("_data", "array", "_array") if hasattr(array, name))
        array = getattr(array, next(names, ""), None)
    return array if _is_zarr(array) else None


def _check_zarr_exists(array: Any) -> None:
    header = array.store_path / (".zarray" if array.metadata.zarr_format == 2 else "zarr.json")
    if not importlib.import_module("zarr.core.sync").sync(header.exists()):
        raise FileNotFoundError(
            f"No Zarr array is at {array.store_path}, where every worker needs it."
        )
