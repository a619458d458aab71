"""Keep the features of labelled pixels between the fits of a warm start."""

from typing import NamedTuple

import joblib
import numpy as np

from skconv._engine.tiling import preload_tiles
from skconv._engine.workers import Workers
from skconv._images.view import ImageView
from skconv._segmentation.features import MultiscaleExtractor
from skconv._segmentation.learning import LABEL_TILE_SIZE, extract_labelled_features, group_by_tile
from skconv._utils.base import Array


class FeatureCache(NamedTuple):
    """The feature blocks of labelled pixels, which a refit reuses where the image is unchanged."""

    keys: Array  # (pixels,): a hash of the surrounding pixels, plus the position among them
    blocks: list[Array]


def update_feature_cache(
    cache: FeatureCache | None,
    extractor: MultiscaleExtractor,
    images: list[ImageView],
    coordinates: Array,
    n_orientations: int,
    workers: Workers,
) -> FeatureCache:
    """Return the features at `coordinates`, computing only those that `cache` lacks."""
    keys = _compute_cache_keys(extractor, images, coordinates, n_orientations)
    is_new = np.ones(len(keys), bool) if cache is None else ~np.isin(keys, cache.keys)
    new_blocks = extract_labelled_features(
        extractor, images, coordinates[:, is_new], n_orientations, workers
    )
    if cache is None or is_new.all():
        return FeatureCache(keys, new_blocks)
    order = np.argsort(cache.keys)
    indices = order[np.searchsorted(cache.keys, keys, sorter=order) % len(order)]
    blocks = [block.take(indices, axis=1) for block in cache.blocks]
    for block, new_block in zip(blocks, new_blocks, strict=False):
        block[:, is_new] = new_block
    return FeatureCache(keys, blocks)


def _compute_cache_keys(
    extractor: MultiscaleExtractor, images: list[ImageView], coordinates: Array, n_orientations: int
) -> Array:
    """Return a 64-bit key for each pixel, which depends on all input of its features."""
    keys = np.empty(coordinates.shape[1], np.uint64)
    tiles, index_groups = group_by_tile(images, coordinates)
    for tile, indices in zip(preload_tiles(tiles), index_groups, strict=True):
        top, left = (span.start // LABEL_TILE_SIZE * LABEL_TILE_SIZE for span in tile.window)
        square = range(top, top + LABEL_TILE_SIZE), range(left, left + LABEL_TILE_SIZE)
        spans = zip(extractor.get_input_window(square), tile.image.whole, strict=True)
        rows, columns = (whole[max(span.start, 0) : span.stop] for span, whole in spans)
        content = tile._replace(window=(rows, columns)).read(extractor.nodata)
        digest = joblib.hash((top, left, n_orientations, content), hash_name="sha1")
        offsets = (coordinates[1:, indices] % LABEL_TILE_SIZE).T @ [LABEL_TILE_SIZE, 1]
        keys[indices] = np.uint64(int(digest[:16], 16)) ^ offsets.astype(np.uint64)
    return keys
