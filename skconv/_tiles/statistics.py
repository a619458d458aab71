"""Compute the layers of `TileFeatures`, and reduce their maps to invariant statistics."""

from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from skconv._engine.engine import compute_layers
from skconv._engine.maps import FeatureMaps
from skconv._engine.schedule import READ_BYTES
from skconv._engine.workers import Workers
from skconv._images.view import ImageGroups, wrap_array
from skconv._pooling import Pooler
from skconv._tiles.network import iter_layer_maps
from skconv._utils.base import Array


def get_center_span(length: int) -> tuple[int, int]:
    """Return the start and stop of the central half of an axis."""
    margin = (length + 2) // 4
    return margin, length - margin


def compute_layer_statistics(
    network: Pipeline, workers: Workers, image_groups: ImageGroups
) -> list[Array]:
    """Return each layer's statistics, as (images, features); NaN where no position is valid."""

    def apply_step(step: Any, maps: FeatureMaps) -> FeatureMaps:
        maps = step.transform(maps)
        if not isinstance(step, Pooler):
            return maps
        values = compute_layers(maps.layers, maps.image_groups, workers)
        return FeatureMaps((wrap_array(values.array, *image_groups),))

    # Decode each file once for all branches.
    loaded_groups = tuple(
        images if images.image_bytes > READ_BYTES and images.reads_windows else images.load_window()
        for images in image_groups
    )
    layer_maps = iter_layer_maps(network, FeatureMaps(loaded_groups), apply_step)
    return [
        _reduce_orbits(_reduce_positions(maps.image_groups[0].read()), orbit_size)
        for maps, orbit_size in layer_maps
    ]


def _reduce_positions(maps: Array) -> Array:
    """Return each channel's mean, its mean over the centre and its maximum, (images, 3, channels).

    The maps are not negative, and are zero where they are masked.
    """
    image_count, size, _, channel_count = maps.shape
    center = slice(*get_center_span(size))
    weights: Array = np.zeros((image_count, 2, size, size), np.float32)
    weights[:, 0] = weights[:, 1, center, center] = 1
    if np.ma.is_masked(maps):
        weights *= ~np.ma.getmaskarray(maps)[:, None, :, :, 0]
    weights = weights.reshape(image_count, 2, -1)
    values = np.asarray(maps).reshape(image_count, -1, channel_count)
    with np.errstate(invalid="ignore"):
        means = weights @ values / weights.sum(axis=2, keepdims=True)
    # Reducing rows first gives NumPy long inner loops.
    maxima = np.asarray(maps).max(axis=1).max(axis=1, keepdims=True)
    return np.hstack([means, np.where(np.isnan(means[:, :1]), np.nan, maxima)])


def _reduce_orbits(statistics: Array, orbit_size: int) -> Array:
    """Return the mean and the standard deviation over each orbit of channels."""
    if orbit_size == 1:
        return statistics.reshape(len(statistics), -1)
    orbits = statistics.reshape(len(statistics), -1, orbit_size).mT.copy()
    return np.hstack([orbits.mean(axis=1), orbits.std(axis=1)])
