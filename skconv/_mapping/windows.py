"""Apply a model of whole images to each window of a scene."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from skconv._engine.tiling import ImageTile, preload_tiles, split_into_tiles
from skconv._engine.workers import Workers
from skconv._images.estimator import find_input_step
from skconv._images.missing import concatenate_masked, find_missing, mask_nodata
from skconv._images.view import ImageView, Window, wrap_array
from skconv._io.conversion import cast_pixels, resize_image
from skconv._mapping.bands import MapBands
from skconv._mapping.raster import MapTiles
from skconv._streaming import supports_views, transform_or_fill_nan
from skconv._utils.base import Array
from skconv._utils.errors import InputError, Parameter
from skconv._utils.validation import Pair, as_pair

TILE_VALUES = 2**22  # of the windows that are predicted together, or of the pixels under them


class WindowGrid(NamedTuple):
    """The windows of a scene, each of which gives one cell of the map."""

    size: Pair
    stride: Pair

    def count_cells(self, scene_size: Pair) -> Pair:
        """Return the height and the width of the map."""
        height, width = (np.subtract(scene_size, self.size) // self.stride + 1).tolist()
        return height, width

    def find_pixels(self, cells: Window) -> Window:
        """Return the pixels under the windows of `cells`."""
        rows, columns = (
            range(indices[0] * step, indices[-1] * step + length)
            for indices, length, step in zip(cells, self.size, self.stride, strict=True)
        )
        return rows, columns

    def extract_windows(self, pixels: Array) -> Array:
        """Return the windows of `pixels`, (height, width, channels), as a batch of images."""
        views = sliding_window_view(pixels, self.size, axis=(0, 1))
        views = views[:: self.stride[0], :: self.stride[1]]
        return np.moveaxis(views, 2, 4).reshape(-1, *self.size, pixels.shape[2])


class WindowModel:
    """A transformer from the windows of `image` to map bands, which resizes them to `size`."""

    def __init__(self, steps: list[Any], bands: MapBands, image: ImageView, size: Any) -> None:
        self.steps, self.bands, self.image, self.size = steps, bands, image, size
        first_step = steps[0] if steps else bands.head
        self.supports_views = supports_views(first_step)
        self.nodata = getattr(find_input_step(first_step), "nodata", None)

    def transform(self, windows: Array) -> Array:
        if self.size not in (None, windows.shape[1:3]):
            windows = self._resize_windows(windows)
        X: Any = wrap_array(windows, self.image)
        if not self.supports_views:  # an array, with no channel axis if it is grey
            X = windows[..., 0] if windows.shape[3] == 1 else windows
        for step in self.steps:  # once, for both the prediction and its probability
            X = step.transform(X)
        return self.bands.predict_bands(X)

    def _resize_windows(self, windows: Array) -> Array:
        """Resize each window as a file of it would be resized."""
        windows = mask_nodata(windows, () if self.nodata is None else (self.nodata,))
        resized = [resize_image(window, self.size)[None] for window in windows]
        return cast_pixels(concatenate_masked(resized), windows.dtype)

    def get_feature_names_out(self) -> list[str]:
        return self.bands.names


def resolve_window_grid(window: Any, stride: Any, image: ImageView) -> WindowGrid:
    """Return the grid for the arguments of `write_map`, if a window fits into `image`."""
    if window is None:
        raise InputError(
            "This model gives one prediction for a whole image. Pass the size of its training "
            "images, as in ",
            Parameter("window", 64),
            ".",
        )
    size, (height, width) = as_pair(window, "window"), image.shape[1:3]
    if size[0] > height or size[1] > width:
        raise ValueError(
            f"window is {size[0]}x{size[1]}, but {image.get_name(0)} is only {height}x{width}. Use "
            "a larger scene, or a model that was trained on smaller images."
        )
    return WindowGrid(size, size if stride is None else as_pair(stride, "stride"))


def predict_windows(model: WindowModel, grid: WindowGrid, verbose: bool) -> MapTiles:
    """Predict the windows of one square of cells at a time, on the model's own workers."""
    image, bands, (height, width) = model.image, model.bands, grid.size
    values_per_cell = math.prod(map(max, *grid, strict=True)) * image.shape[3]
    tile_side = max(1, math.isqrt(TILE_VALUES // values_per_cell))
    cell_tiles = split_into_tiles(grid.count_cells(image.shape[1:3]), tile_side)
    top, left = np.subtract(*grid).clip(0) // 2  # from the edge of a window to that of its cell

    def predict_tile(tile: ImageTile) -> list[tuple[Array, Array]]:
        pixels = tile.image.read(tile.window)[0]
        windows = grid.extract_windows(np.ma.getdata(pixels))
        if np.ma.is_masked(pixels):
            windows = np.ma.masked_array(windows, grid.extract_windows(np.ma.getmaskarray(pixels)))
        indices, missing_counts = np.arange(len(windows)), np.zeros(len(windows), int)
        if (missing := find_missing(pixels, model.nodata)[1]) is not None:
            masks = grid.extract_windows(missing.any(axis=2, keepdims=True))
            indices = indices[~masks[:, top : height - top, left : width - left].all((1, 2, 3))]
            missing_counts = masks.sum(axis=(1, 2, 3))
        # A window without a valid patch fails its batch, which is then bisected. So the complete
        # windows form one batch, and the others are sorted to make the failures adjacent.
        indices = indices[np.argsort(missing_counts[indices], kind="stable")]
        batches = filter(len, np.split(indices, [np.count_nonzero(missing_counts == 0)]))
        return [(i, transform_or_fill_nan(model, wrap_array(windows[i], image))) for i in batches]

    tiles = preload_tiles(ImageTile(0, image, grid.find_pixels(cells)) for cells in cell_tiles)
    with Workers(verbose=verbose).map(predict_tile, tiles, len(cell_tiles)) as results:
        for cells, batches in zip(cell_tiles, results, strict=False):
            if batches := [(i, rows) for i, rows in batches if not np.isnan(rows).all()]:
                shape = *map(len, cells), batches[0][1].shape[1]
                values = np.full((shape[0] * shape[1], shape[2]), bands.nodata, bands.dtype)
                for indices, rows in batches:
                    values[indices] = np.where(np.isnan(rows), bands.nodata, rows)
                yield cells, values.reshape(shape)
