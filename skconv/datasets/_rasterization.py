"""Rasterise labelled geometries, one window at a time."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from skconv._engine.tiling import split_into_tiles
from skconv._images.source import ImageSource, Slices
from skconv._images.spec import ImageMetadata, ImageSpec
from skconv._images.view import ImageView, Window
from skconv._utils.base import Array
from skconv._utils.threads import make_fork_safe_lock
from skconv._utils.validation import Pair
from skconv.datasets._indexing import IndexableSource

NO_FEATURE = -1  # a negative value is also unlabelled for `PixelClassifier`
TILE_SIZE = 512

_RASTERIZE_LOCK = make_fork_safe_lock()  # rasterio changes the warning filters of the process


class Coverage(NamedTuple):
    """Which features cover which kinds of pixels."""

    has_pixel: Array  # bool, for each feature
    has_valid_pixel: Array  # a pixel that is not missing in the scene
    conflicts: list[list[int]]  # pairs of features of different classes that share a pixel


class Rasterizer:
    """Finds the features at each pixel. `geometries` are in pixel coordinates."""

    def __init__(self, geometries: Array, labels: Array) -> None:
        import shapely

        self._tree, self._labels = shapely.STRtree(geometries), labels

    def read_indices(self, window: Slices) -> Array:
        """Return the feature at each pixel, or `NO_FEATURE` if there is none or classes overlap."""
        lowest, highest = self._rasterize_extremes(self._query_features(window), window)
        highest[self._labels[lowest] != self._labels[highest]] = NO_FEATURE
        return highest

    def compute_coverage(self, scene: ImageSource) -> Coverage:
        """Compare the features with `scene`, of which only tiles with features are read."""
        has_pixel, has_valid_pixel = np.zeros((2, len(self._labels)), bool)
        conflicts = [np.empty((0, 2), np.int32)]
        image = ImageView.from_data(scene if scene.reads_windows else scene.read(slice(0, 1)))
        for window in split_into_tiles(scene.shape[1:3], TILE_SIZE):
            if not len(indices := self._query_features(window)):
                continue
            valid_mask = ~np.ma.getmaskarray(image.read(window))[0].any(axis=2)
            lowest, highest = self._rasterize_extremes(indices, window)
            # A feature may be hidden by others in both rasters.
            hidden = np.setdiff1d(indices, [lowest, highest])
            hidden_rasters = (self._rasterize(np.array([index]), window) for index in hidden)
            for raster in itertools.chain([lowest, highest], hidden_rasters):
                is_covered = raster != NO_FEATURE
                has_pixel[raster[is_covered]] = True
                has_valid_pixel[raster[is_covered & valid_mask]] = True
                pairs = np.column_stack([raster[is_covered], highest[is_covered]])
                conflicts.append(np.unique(pairs[np.not_equal(*self._labels[pairs.T])], axis=0))
        pairs = np.unique(np.sort(np.concatenate(conflicts)), axis=0)
        return Coverage(has_pixel, has_valid_pixel, pairs.tolist())

    def _query_features(self, window: Slices | Window) -> Array:
        """Return the features that may cover a pixel of `window`, sorted by label and index."""
        import shapely

        rows, columns = window
        # The margin is for lines, whose pixels deviate from the geometry.
        box = shapely.box(columns.start - 2, rows.start - 2, columns.stop + 2, rows.stop + 2)
        indices = self._tree.query(box, predicate="intersects")
        return indices[np.lexsort((indices, self._labels[indices]))]

    def _rasterize_extremes(self, indices: Array, window: Slices | Window) -> tuple[Array, Array]:
        """Return the features with the lowest and with the highest label at each pixel."""
        return self._rasterize(indices[::-1], window), self._rasterize(indices, window)

    def _rasterize(self, indices: Array, window: Slices | Window) -> Array:
        from rasterio import Affine, features

        rows, columns = window
        raster = np.full(
            (rows.stop - rows.start, columns.stop - columns.start), NO_FEATURE, np.int32
        )
        if len(indices):
            shapes = zip(self._tree.geometries[indices], indices.tolist(), strict=True)
            transform = Affine.translation(columns.start, rows.start)
            with _RASTERIZE_LOCK:
                features.rasterize(shapes, out=raster, transform=transform)
        return raster


@dataclasses.dataclass(repr=False, eq=False)
class FeatureRaster(IndexableSource):
    """A lazy mask, (1, height, width, 1), with one of `values` at the pixels of each feature."""

    rasterizer: Rasterizer
    values: Array
    size: Pair

    reads_windows = True

    def __post_init__(self) -> None:
        # The smallest signed dtype, since a classifier allocates its predictions in it too.
        self.dtype = np.min_scalar_type(-int(np.abs(self.values).max()) - 1)
        self.values = self.values.astype(self.dtype)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return 1, *self.size, 1

    def get_metadata(self, index: int) -> ImageMetadata:
        return ImageMetadata(size=self.size)

    def iter_paths(self) -> Iterator[Any]:
        return iter(())

    def with_spec(self, spec: ImageSpec) -> Self:
        return self

    def _select_images(self, key: Any) -> Self:
        if np.arange(1)[key].size != 1:
            raise IndexError(f"A rasterised mask has exactly one image; got the index {key}.")
        return self

    def _read_image(self, index: int, window: Slices | None) -> Array:
        window = window or (slice(0, self.size[0]), slice(0, self.size[1]))
        indices = self.rasterizer.read_indices(window)
        return np.where(indices == NO_FEATURE, NO_FEATURE, self.values[indices])[..., None]
