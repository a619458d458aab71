"""A range and an orientation of the images in an array or an `ImageSource`."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from skconv._images.axes import CHANNELS_LAST
from skconv._images.source import ImageSource
from skconv._images.spec import ImageMetadata
from skconv._utils.base import Array

type Window = tuple[range, range]  # rows and columns


@dataclasses.dataclass(frozen=True, eq=False)
class ImageView:
    """Images of one shape, (n, height, width, channels), that are read on demand.

    `ranges` selects the images, rows and columns in the coordinates of the user's input, with a
    negative step where the view is flipped. `data` may hold only a part of that input, which starts
    at `origin`.
    """

    data: Array | ImageSource  # four axes, with the channels last
    ranges: tuple[range, range, range]
    origin: tuple[int, ...] = (0, 0, 0)
    transposed: bool = False
    names: Any = None  # of the images in `data`, if that is an array
    metadata: ImageMetadata | None = None  # of the images in `data`, if that is an array
    input_ndim: int = 4  # of the user's input: 2 for flat rows, 3 for grey images
    input_axes: tuple[int, ...] = CHANNELS_LAST  # the indices of the axes of `shape` in that input
    has_stated_axes: bool = False  # by a file, by axis names or by a parameter
    is_validated: bool = False  # apart from `pending_check`
    pending_check: Callable[[ImageView, Array], None] | None = None  # runs on each read
    shape: tuple[int, int, int, int] = dataclasses.field(init=False)

    ndim = 4

    def __post_init__(self) -> None:
        n, height, width = map(len, self.ranges)
        height, width = (width, height) if self.transposed else (height, width)
        object.__setattr__(self, "shape", (n, height, width, self.data.shape[3]))

    @classmethod
    def from_data(cls, data: Array | ImageSource, **fields: Any) -> Self:
        """Return a view of all of `data`."""
        n, height, width, _ = data.shape
        return cls(data, (range(n), range(height), range(width)), **fields)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape in the user's layout, before any transposition."""
        shape = *map(len, self.ranges), self.shape[3]
        if self.input_ndim == 2:
            return shape[0], math.prod(shape[1:])
        return tuple(shape[self.input_axes.index(axis)] for axis in range(self.input_ndim))

    @property
    def whole(self) -> Window:
        return range(self.shape[1]), range(self.shape[2])

    @property
    def image_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def in_memory(self) -> bool:
        return not isinstance(self.data, ImageSource | np.memmap)

    @property
    def reads_windows(self) -> bool:
        """Whether a window costs less to read than its whole image."""
        return getattr(self.data, "reads_windows", True)

    @property
    def images_per_chunk(self) -> int:
        """The number of images that the source decompresses to read one."""
        return getattr(self.data, "images_per_chunk", 1)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: slice) -> Self:
        ranges = self.ranges[0][key], *self.ranges[1:]
        return self if ranges == self.ranges else dataclasses.replace(self, ranges=ranges)

    def with_orientation(self, *, flip_rows: bool, flip_columns: bool, transpose: bool) -> Self:
        """Return the view that is flipped, and then transposed."""
        flips = (flip_columns, flip_rows) if self.transposed else (flip_rows, flip_columns)
        rows, columns = (r[::-1] if f else r for r, f in zip(self.ranges[1:], flips, strict=True))
        return dataclasses.replace(
            self, ranges=(self.ranges[0], rows, columns), transposed=self.transposed != transpose
        )

    def with_nodata(self, nodata: float | None) -> Self:
        """Return a view whose source treats `nodata` as missing when it resizes or converts."""
        if nodata is None or not isinstance(self.data, ImageSource):
            return self
        return dataclasses.replace(self, data=self.data.with_nodata(nodata))

    def get_name(self, index: int) -> str:
        """Return the path of an image, or its index in the user's input, for messages."""
        data_index = self.ranges[0][index] - self.origin[0]
        name = self.names and self.names[data_index]
        if isinstance(self.data, ImageSource):
            name = self.data.get_name(data_index)
        return name or f"Image {self.ranges[0][index]}"

    def get_metadata(self, index: int) -> ImageMetadata:
        """Return what an image declares."""
        if isinstance(self.data, ImageSource):
            return self.data.get_metadata(self.ranges[0][index] - self.origin[0])
        return self.metadata or ImageMetadata(size=self.shape[1:3])

    def iter_paths(self) -> Iterator[Any]:
        """Yield the paths of the files that hold the pixels."""
        if isinstance(self.data, ImageSource):
            yield from self.data.iter_paths()
        elif isinstance(self.data, np.memmap) and self.data.filename:
            yield self.data.filename

    def prepare_for_worker(self, window: Window, worker_type: str) -> Self:
        """Return a view from which a "thread", a "process" or a "cluster" can read `window`."""
        if isinstance(self.data, ImageSource):
            indices = self._to_data_slices(self.ranges)[0]
            source = self.data.prepare_for_worker(indices, worker_type)
            if source is None:
                return (
                    self.load_window(window) if self.reads_windows else self._load_unchecked(window)
                )
            if source is self.data:
                return self
            origin = self.origin[0] + indices.start, *self.origin[1:]
            return dataclasses.replace(self, data=source, origin=origin)
        if worker_type == "thread":
            return self
        # joblib sends a view of a memmap by name, which loses its strides and private changes.
        loaded = self.load_window(window)
        return dataclasses.replace(loaded, data=np.asanyarray(loaded.data).copy())

    def load_window(self, window: Window | None = None) -> Self:
        """Return the same view, with `window` or the whole images in memory and checked."""
        loaded = self._load_unchecked(window or self.whole)
        if self.pending_check is None:
            return loaded
        self.pending_check(self, np.asanyarray(loaded.data))
        return dataclasses.replace(loaded, pending_check=None)

    def read(self, window: Window | None = None) -> Array:
        """Return the pixels in `window`, or all pixels."""
        window = window or self.whole
        loaded = self if self.in_memory and not self.pending_check else self.load_window(window)
        ranges = self._to_input_ranges(window)
        pixels = np.asanyarray(loaded.data)[loaded._to_data_slices(ranges)]
        pixels = pixels[tuple(slice(None, None, r.step) for r in ranges)]
        return pixels.swapaxes(1, 2) if self.transposed else pixels

    def _load_unchecked(self, window: Window) -> Self:
        """Return the same view with at least `window` in memory, without running the check."""
        indices, rows, columns = self._to_data_slices(self._to_input_ranges(window))
        names = self.names and self.names[indices]
        if isinstance(self.data, ImageSource):
            if not self.reads_windows:
                rows, columns = (slice(0, length) for length in self.data.shape[1:3])
            data = self.data.read(indices, (rows, columns))
            names = list(map(self.data.get_name, range(indices.start, indices.stop)))
        else:
            data = self.data[indices, rows, columns]
            data = data if isinstance(data, np.ma.MaskedArray) else np.asarray(data)
        origin = tuple(np.add(self.origin, [indices.start, rows.start, columns.start]).tolist())
        return dataclasses.replace(self, data=data, origin=origin, names=names)

    def _to_input_ranges(self, window: Window) -> tuple[range, ...]:
        rows, columns = window[::-1] if self.transposed else window
        indices, all_rows, all_columns = self.ranges
        return indices, all_rows[rows.start : rows.stop], all_columns[columns.start : columns.stop]

    def _to_data_slices(self, ranges: tuple[range, ...]) -> tuple[slice, ...]:
        return tuple(
            slice(min(r[0], r[-1]) - start, max(r[0], r[-1]) + 1 - start)
            for r, start in zip(ranges, self.origin, strict=True)
        )


type ImageGroups = tuple[ImageView, ...]  # the input in order, split where the image shape changes


def wrap_array(array: Array, *image_groups: ImageView) -> ImageView:
    """Return a view of `array`, which holds one or more transformed copies of `image_groups`.

    The copies count as validated, and an error about a copy names its original.
    """
    names = [images.get_name(index) for images in image_groups for index in range(len(images))]
    names *= math.ceil(len(array) / max(1, len(names)))
    return ImageView.from_data(array, names=names, has_stated_axes=True, is_validated=True)
