"""The statistics and the whitening of `TileFeatures`, as nodes of a graph."""

from typing import Any

import numpy as np

from skconv._export.graph import Tensor, concatenate_channels
from skconv._export.regions import pool_regions
from skconv._tiles import TileFeatures
from skconv._tiles.metric import attenuate_components
from skconv._tiles.statistics import get_center_span


def convert_layer_statistics(
    planes: Tensor, missing: Any, shape: tuple[int, ...], orbit_size: int
) -> list[Tensor]:
    """Return the column blocks of `compute_layer_statistics` for one layer's maps."""
    size, _, channel_count = shape
    whole, center = (0, size), get_center_span(size)
    blocks = []
    for statistic, span in ("mean", whole), ("mean", center), ("max", whole):
        spans = np.array([span]), np.array([span])
        pooled, empty_mask = pool_regions(planes, missing, (statistic,), spans, (size, size))
        blocks.append(pooled if empty_mask is None else pooled.replace(empty_mask, np.nan))
    orbit_count = len(blocks) * channel_count // orbit_size
    orbits = concatenate_channels(blocks).reshape_items(orbit_count, orbit_size)
    reductions = [orbits.apply_operator("ReduceMean", [2])]
    if orbit_size > 1:
        deviations = orbits - reductions[0]
        reductions.append(np.sqrt((deviations * deviations).apply_operator("ReduceMean", [2])))
    return [reduction.reshape_items(orbit_count) for reduction in reductions]


def convert_whitening(step: TileFeatures, blocks: list[Tensor]) -> Tensor:
    """Return the features, given the statistics of all layers; NaN for a wholly missing image."""
    rows: Any = (concatenate_channels(blocks) - step.mean_) * step.scale_
    zero_or_nan = 0 * rows.apply_operator("Gather", [0], axis=1)
    return attenuate_components(rows.replace(np.isnan(rows), 0) + zero_or_nan, step.components_)
