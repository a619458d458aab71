"""The windows around some points of a scene, as one lazy array."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skconv._images.adapters import ArraySource
from skconv._images.missing import apply_mask
from skconv._images.source import Slices
from skconv._images.spec import ImageMetadata, ImageSpec, ReadOptions
from skconv._images.validation import find_declared_options
from skconv._utils.base import Array
from skconv._utils.validation import Pair, as_pair, check_option
from skconv.datasets._indexing import IndexableSource
from skconv.datasets._scenes import open_scene


class Windows(IndexableSource):
    """The windows around points of a scene, as a lazy array (n, height, width, channels).

    Use it as you would an `ImageFiles`: pass it to an estimator, a split or a search. Pixels
    beyond the scene's edge are masked, like the scene's own missing pixels.

    Parameters
    ----------
    scene : array, path-like, sequence of path-like or ImageFiles
        An array of shape (height, width[, channels]), a file, or one file for each band. To
        choose bands or name a fill value, pass an `ImageFiles` of one image. A large TIFF is read
        one window at a time; any other file is decoded whole when the `Windows` are made.
    points : array-like of shape (n, 2)
        Each must lie inside the scene.
    size : int or (int, int)
        The height and width of a window. The point lies at its pixel (height // 2, width // 2).
    coordinates : {"pixels", "scene"}, default="pixels"
        Whether a point is (row, column), or (x, y) in the scene's own coordinate system.

    Attributes
    ----------
    pixels : ndarray of int, of shape (n, 2)
        The row and column of each point.
    shape : tuple of int
        (n, height, width, channels).
    dtype : numpy.dtype
        The type of the pixels.
    nodata : float or None
        The fill value that the scene states.
    form : dict or None
        As for `ImageFiles`, with the size of a window. For an array, None or what it states:
        "band_names" and "scaling".

    Examples
    --------
    >>> scene = np.arange(10_000).reshape(100, 100)
    >>> windows = Windows(scene, [(20, 30), (0, 99)], size=3)
    >>> windows[0][..., 0]
    array([[1929, 1930, 1931],
           [2029, 2030, 2031],
           [2129, 2130, 2131]])
    >>> int(windows[1].count())  # the others lie beyond the corner
    4
    """

    reads_windows = False

    def __init__(
        self, scene: Any, points: ArrayLike, *, size: int | Pair, coordinates: str = "pixels"
    ) -> None:
        check_option(coordinates, "coordinates", ("pixels", "scene"))
        self._size = as_pair(size, "size")
        self._scene = source = open_scene(scene)
        self._metadata = source.get_metadata(0).with_size(source.shape[1:3])
        self._paths, self._file_options = tuple(source.iter_paths()), source.form
        if not source.reads_windows:
            self._scene = ArraySource.from_array(source.read(slice(0, 1)), self._metadata)
        self.dtype, self.nodata = source.dtype, next(iter(self._metadata.nodata), None)
        self.pixels = _locate_points(points, coordinates, self._metadata)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.pixels), *self._size, self._scene.shape[3]

    @property
    def form(self) -> ReadOptions | None:
        """The form of the scene's files with the size of a window, or what its array declares."""
        if self._file_options:
            return self._file_options | {"size": self._size}
        return find_declared_options([self._metadata]) or None

    def get_metadata(self, index: int) -> ImageMetadata:
        """Return the metadata of the scene, on the grid of one window."""
        top, left = self._get_corner(index).tolist()
        transform = self._metadata.transform
        transform = transform and transform @ transform.translation(left, top)
        return dataclasses.replace(self._metadata, size=self._size, transform=transform, gcps=())

    def iter_paths(self) -> Iterator[Any]:
        """Yield the paths of the scene's files."""
        return iter(self._paths)

    def with_nodata(self, nodata: float) -> Self:
        """Return the same windows, whose scene treats `nodata` as missing when it is converted."""
        return self._copy_with(_scene=self._scene.with_nodata(nodata))

    def with_spec(self, spec: ImageSpec) -> Self:
        """Return the same windows in the units of a model, if the scene is compatible with it."""
        scene = self._scene.with_spec(spec.to_scene_spec())
        return self._copy_with(_scene=scene, dtype=scene.dtype)

    def _get_corner(self, index: int) -> Array:
        return self.pixels[index] - np.floor_divide(self._size, 2)

    def _select_images(self, key: Any) -> Self:
        return self._copy_with(pixels=self.pixels[key])

    def _read_image(self, index: int, window: Slices | None) -> Array:
        corner = self._get_corner(index)
        start, stop = np.maximum(corner, 0), np.minimum(corner + self._size, self._scene.shape[1:3])
        rows, columns = map(slice, start.tolist(), stop.tolist(), strict=True)
        pixels = self._scene.read(slice(0, 1), (rows, columns))[0]
        if pixels.shape[:2] != self._size:
            margins = [*zip(start - corner, corner + self._size - stop, strict=True), (0, 0)]
            missing = np.pad(np.ma.getmaskarray(pixels), margins, constant_values=True)
            pixels = apply_mask(np.pad(np.asarray(pixels), margins), missing)
        return pixels[window or ...]


def _locate_points(points: ArrayLike, coordinates: str, scene: ImageMetadata) -> Array:
    """Return the row and the column of each point, or name one that is not in the scene."""
    pixels = positions = np.asarray(points, float)
    if positions.ndim != 2 or positions.shape[1] != 2:
        raise ValueError(f"points must have shape (n, 2); got {positions.shape}.")
    (height, width), transform = scene.size, scene.transform
    if coordinates == "pixels":
        extent = (
            f"has {height:,} rows and {width:,} columns. A point is (row, column) in integers; if "
            "these are map coordinates, pass coordinates='scene'"
        )
    elif transform is None:
        raise ValueError(
            "The scene has no coordinates of its own. Give a GeoTIFF, or points as (row, column) "
            "with coordinates='pixels'."
        )
    else:
        with np.errstate(invalid="ignore"):
            # Rounding makes a point on the edge between two pixels fall into the same one always.
            pixels = np.floor(np.round(~transform @ tuple(positions.T), 6))[::-1].T
        x, y = transform @ (np.array([0, width, 0, width]), np.array([0, 0, height, height]))
        extent = (
            f"spans x from {x.min():.10g} to {x.max():.10g} and y from {y.min():.10g} to "
            f"{y.max():.10g}. A point is (x, y) in the scene's coordinate system"
        )
    conditions = {
        "outside": (pixels >= 0) & (pixels < scene.size),
        "no pixel of": pixels == np.floor(pixels),
    }
    for problem, condition in conditions.items():
        if len(invalid := np.flatnonzero(~condition.all(axis=1))):
            first, second = positions[invalid[0]]
            raise ValueError(
                f"Point {invalid[0]}, ({first:.10g}, {second:.10g}), is {problem} the scene, which "
                f"{extent}. Correct or remove {len(invalid):,} such point(s)."
            )
    return pixels.astype(np.intp)
