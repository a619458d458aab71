"""Split images into tiles, and read each tile with its margin."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from skconv._engine.workers import Workers
from skconv._images.missing import check_finite, find_missing
from skconv._images.view import ImageGroups, ImageView, Window
from skconv._utils.base import Array
from skconv._utils.validation import Pair


class ImageTile(NamedTuple):
    """A window of one image."""

    image_index: int  # the index of the image in the whole input
    image: ImageView
    window: Window

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(part.start, part.stop) for part in self.window)

    def read(self, nodata: float | None) -> tuple[Array, Array | None]:
        """Return the pixels, (rows, columns, channels), and the mask of those missing any channel.

        The image is reflected beyond its edges.
        """
        rows, columns = map(reflect_indices, self.window, self.image.shape[1:3], strict=True)
        window = find_bounding_range(rows), find_bounding_range(columns)
        pixels, missing = find_missing(self.image.read(window), nodata)
        check_finite(pixels, missing, self.image)

        def pad_edges(values: Array) -> Array:
            if window == self.window:
                return values
            return values.take(rows - window[0].start, 0).take(columns - window[1].start, 1)

        return pad_edges(pixels[0]), None if missing is None else pad_edges(missing[0].any(axis=2))


def find_bounding_range(indices: Array) -> range:
    """Return the shortest range that contains `indices`, which is empty if they are."""
    return range(indices.min(), indices.max() + 1) if indices.size else range(0)


def reflect_indices(span: range, length: int) -> Array:
    """Return the indices in `span`, reflected at both ends of an axis of `length`."""
    indices = np.arange(span.start, span.stop) % (2 * length)
    return np.minimum(indices, 2 * length - 1 - indices)


def split_into_images(image_groups: ImageGroups) -> list[ImageView]:
    """Return a view of each image."""
    return [images[i : i + 1] for images in image_groups for i in range(len(images))]


def split_into_tiles(shape: Pair, side: int) -> list[Window]:
    """Cover an image with square windows, in row-major order.

    A fixed `side` matches the blocks of a tiled file, so only the last windows are smaller.
    """
    rows, columns = ([range(n)[i : i + side] for i in range(0, n, side)] for n in shape)
    return list(itertools.product(rows, columns))


def preload_tiles(tiles: Iterable[ImageTile]) -> Iterator[ImageTile]:
    """Yield `tiles`. A file without windowed reads is decoded once for all its tiles."""
    for _, group in itertools.groupby(tiles, lambda tile: tile.image_index):
        parts = list(group)
        image = parts[0].image
        if len(parts) > 1 and not image.reads_windows:
            image = image.load_window()
        yield from (tile._replace(image=image) for tile in parts)


def prepare_worker_tiles(
    workers: Workers, tiles: Iterable[ImageTile], find_input_window: Callable[[Window], Window]
) -> Iterator[ImageTile]:
    """Yield `tiles` for sending to `workers`, each with only the pixels of its input window."""
    for tile in preload_tiles(tiles):
        if workers.backend is not None:
            window, size = find_input_window(tile.window), tile.image.shape[1:3]
            rows, columns = map(reflect_indices, window, size, strict=True)
            worker_view = workers.prepare_view(
                tile.image, (find_bounding_range(rows), find_bounding_range(columns))
            )
            tile = tile._replace(image=worker_view)
        yield tile
