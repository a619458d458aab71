"""Apply a fitted `PixelClassifier` to images, one tile at a time."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from skconv._engine.tiling import ImageTile, prepare_worker_tiles, split_into_tiles
from skconv._engine.workers import Workers
from skconv._images.view import ImageView
from skconv._segmentation.ensemble import Ensemble
from skconv._segmentation.features import FeatureGrid, MultiscaleExtractor
from skconv._segmentation.network import Network
from skconv._utils.base import Array
from skconv._utils.threads import limit_blas_threads

TILE_SIZE = 256  # small enough that a small image uses several cores
LARGE_IMAGE_PIXELS = 2**22  # from this size, tiles are twice as large to read fewer margins
STRIP_PIXELS = 2**13  # pixels per call of the head, so that they fit in the CPU cache


class TilePrediction(NamedTuple):
    """The head's output for the pixels of one tile."""

    scores: Array  # (rows, columns, classes): probabilities, or one-hot without predict_proba
    missing: Array  # (rows, columns)


@dataclasses.dataclass(frozen=True, eq=False)
class Segmenter:
    """An immutable snapshot of the fitted model, which is sent to the workers."""

    extractor: MultiscaleExtractor
    head: Any  # an `Ensemble`, or a classifier of rows that predicts indices of classes
    class_weights: Array  # (classes,): factors on the head's scores

    @contextlib.contextmanager
    def predict_tiles(
        self, tiles: list[ImageTile], workers: Workers
    ) -> Iterator[Iterator[tuple[ImageTile, TilePrediction]]]:
        """Provide an iterator over each of `tiles` with its prediction, in order."""
        tasks = prepare_worker_tiles(workers, tiles, self.extractor.get_input_window)
        # BLAS rounding depends on its thread count, which would otherwise vary with n_jobs.
        with limit_blas_threads(), workers.map(self, tasks, len(tiles)) as results:
            yield zip(tiles, results, strict=False)

    def __call__(self, tile: ImageTile) -> TilePrediction:
        blocks, missing = self.extractor.compute_grids(tile)
        grids = [grid for (grid,) in blocks]
        rows, columns = (np.arange(span.start, span.stop) for span in tile.window)
        scores = np.empty((len(rows), len(columns), len(self.class_weights)), np.float32)
        strip_height = max(1, STRIP_PIXELS // len(columns))
        for top in range(0, len(rows), strip_height):
            strip_scores = (
                self._compute_scores(grids, rows[top : top + strip_height], columns)
                * self.class_weights[:, None]
            )
            strip_scores /= strip_scores.sum(axis=0)
            scores[top : top + strip_height] = strip_scores.T.reshape(-1, *scores.shape[1:])
        return TilePrediction(scores, missing)

    def _compute_scores(self, grids: list[FeatureGrid], rows: Array, columns: Array) -> Array:
        """Return unnormalised class probabilities, (classes, pixels)."""
        shape = len(rows), len(columns)
        grids = [grid.crop_rows(rows) for grid in grids]
        if isinstance(self.head, Ensemble):
            return self.head.combine_probabilities(
                _apply_network(network, grids, rows, columns) for network in self.head.networks
            )
        blocks = [np.zeros((*shape, grid.values.shape[2]), np.float32) for grid in grids]
        for block, grid in zip(blocks, grids, strict=True):
            _add_grid_features(block, grid, rows, columns)
        features = np.concatenate(blocks, axis=2).reshape(shape[0] * shape[1], -1)
        return compute_head_scores(self.head, features, len(self.class_weights))


def list_tiles(images: list[ImageView]) -> list[ImageTile]:
    """Return the tiles in which `images` are predicted."""
    tiles = []
    for index, image in enumerate(images):
        _, height, width, channels = image.shape
        side = TILE_SIZE * (2 if height * width >= LARGE_IMAGE_PIXELS and channels <= 8 else 1)
        tiles += [ImageTile(index, image, each) for each in split_into_tiles((height, width), side)]
    return tiles


def compute_head_scores(head: Any, samples: Array, n_classes: int) -> Array:
    """Return a classifier's probabilities, or else its one-hot classes, as (classes, pixels)."""
    if hasattr(head, "predict_proba"):
        return np.asarray(head.predict_proba(samples)).T
    return np.equal.outer(np.arange(n_classes), head.predict(samples))


def _apply_network(
    network: Network, grids: list[FeatureGrid], rows: Array, columns: Array
) -> Array:
    """Return the probabilities of a window, (classes, pixels)."""
    hidden = np.empty((len(rows), len(columns), len(network.hidden_bias)), np.float32)
    hidden[:] = network.hidden_bias
    remaining_weights = network.hidden_weights
    for grid in grids:
        depth = grid.values.shape[2]
        weights, remaining_weights = remaining_weights[:depth], remaining_weights[depth:]
        if weights.any():
            _add_grid_features(hidden, grid, rows, columns, weights)
    return network.compute_probabilities(hidden.reshape(-1, hidden.shape[2]))


def _add_grid_features(
    out: Array, grid: FeatureGrid, rows: Array, columns: Array, weights: Any = None
) -> None:
    """Add the interpolated features of a window to `out`, multiplied by `weights` if given."""
    from skconv._kernels.interpolation import add_interpolated

    values = grid.values
    if weights is not None:
        values = (values.reshape(-1, len(weights)) @ weights).reshape(*values.shape[:2], -1)
    add_interpolated(out, values, grid.find_neighbours(0, rows), grid.find_neighbours(1, columns))
