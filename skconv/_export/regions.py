"""Pooling as nodes of a graph, on planes of shape (n, channels, rows, columns)."""

from typing import Any

import numpy as np

from skconv._export.graph import Tensor, concatenate_channels
from skconv._kernels.rules import Spans

FLOAT32_MIN = np.finfo(np.float32).min  # replaces missing values in max pooling


def compute_region_means(planes: Any, spans: Any, lengths: Any) -> Any:
    """Average over regions with matrix products, which support uneven regions and float64."""
    row_weights, column_weights = map(_make_averaging_matrix, spans, lengths, strict=True)
    return row_weights @ (planes @ column_weights.T)


def _make_averaging_matrix(spans: Spans, length: int) -> Any:
    starts, stops, position = spans[:, :1], spans[:, 1:], np.arange(length)
    return ((starts <= position) & (position < stops)) / (stops - starts)


def _compute_region_maxima(planes: Tensor, spans: tuple[Spans, Spans]) -> Tensor:
    for axis, axis_spans in enumerate(spans, 2):
        starts, stops = axis_spans[:, :1], axis_spans[:, 1:]
        # Pad a shorter region with its last position, which does not change its maximum.
        index = np.minimum(starts + np.arange((stops - starts).max()), stops - 1)
        planes = planes.apply_operator("Gather", index, axis=axis).apply_operator(
            "ReduceMax", [axis + 1], keepdims=0
        )
    return planes


def pool_regions(
    planes: Tensor, missing: Any, statistics: tuple[str, ...], spans: Any, lengths: Any
) -> tuple[Any, Any]:
    """Return each region's statistics without `missing` positions, and the empty regions' mask."""
    valid_fraction: Any = (
        None
        if missing is None
        else compute_region_means(1 - missing.astype(np.float64), spans, lengths)
    )

    def compute_mean(values: Any) -> Any:
        if missing is None:
            return compute_region_means(values, spans, lengths)
        return compute_region_means(
            values.replace(missing, 0), spans, lengths
        ) / valid_fraction.astype(values.dtype)

    def compute_max(values: Tensor) -> Tensor:
        return _compute_region_maxima(
            values if missing is None else values.replace(missing, FLOAT32_MIN), spans
        )

    def compute_std(values: Tensor) -> Tensor:
        values64: Any = values.astype(np.float64)  # float32 would cancel in E[x^2] - E[x]^2
        mean = compute_mean(values64)
        return np.sqrt(np.maximum(compute_mean(values64 * values64) - mean * mean, 0)).astype(
            np.float32
        )

    reducers = {"mean": compute_mean, "max": compute_max, "std": compute_std}
    pooled = concatenate_channels(reducers[name](planes) for name in statistics)
    if missing is None:
        return pooled, None
    empty_mask: Any = np.equal(valid_fraction, 0)
    return pooled.replace(empty_mask, 0), empty_mask
