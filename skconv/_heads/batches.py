"""Batched passes over a feature matrix, which may be memory-mapped."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn.utils import assert_all_finite

from skconv._utils.base import Array
from skconv._utils.threads import count_free_cores, limit_blas_threads, map_in_threads

BATCH_VALUES = 2**21  # per batch, so that it stays in the CPU cache between operations
BATCH_ROWS = 2**12  # longer float32 sums lose precision
MAX_VARIANCE_RATIO = 1e4  # relative to the 90th percentile of the column variances


def get_float_dtype(X: Array) -> type[np.floating]:
    """Return the floating-point dtype used to compute on `X`."""
    return np.float32 if X.dtype.kind == "f" and X.itemsize <= 4 else np.float64


def map_batches(
    function: Callable[[Array, Any], Any],
    X: Array,
    index: Array | None = None,
    batch_values: int = BATCH_VALUES,
) -> Iterator[Any]:
    """Yield ``function(X[row_index], row_index)`` for each batch of `X`, or of `X[index]`."""
    batch_size = min(BATCH_ROWS, max(1, batch_values // X.shape[1]))
    row_count = len(X if index is None else index)
    # scikit-learn's `gen_batches` validates its arguments, which dominates the time for one row.
    batches = [
        slice(start, min(start + batch_size, row_count))
        for start in range(0, row_count, batch_size)
    ]

    def process_batch(batch: slice) -> Any:
        row_index = batch if index is None else index[batch]
        return function(np.asarray(X[row_index], get_float_dtype(X)), row_index)

    if len(batches) == 1:
        yield process_batch(batches[0])
        return
    # Multithreaded BLAS scales poorly on thin matrices, so parallelise over batches instead.
    with limit_blas_threads():
        yield from map_in_threads(process_batch, batches, count_free_cores())


def compute_column_moments(
    X: Array, weight: Array, *, allow_nan: bool = False
) -> tuple[Array, ...]:
    """Return each column's total weight, mean and variance, from one pass. NaN is ignored."""

    def compute_batch_moments(rows: Array, row_index: slice) -> tuple[Any, Array, Array]:
        weight_fraction = weight[row_index] / (weight[row_index].sum() or 1)
        with np.errstate(all="ignore"):
            approximate_mean = weight_fraction.astype(rows.dtype) @ rows
            centered = rows - approximate_mean
            mean_error = weight_fraction.astype(rows.dtype) @ centered
            variance = (
                weight_fraction.astype(rows.dtype) @ np.square(centered, out=centered)
                - mean_error**2
            )
        if np.isfinite(variance).all():
            return (
                weight[row_index].sum(),
                approximate_mean + mean_error.astype(np.float64),
                variance.clip(0),
            )
        # The batch has missing values, or squares that overflow float32.
        assert_all_finite(rows, allow_nan=allow_nan, input_name="X")
        valid_weight = weight[row_index, None] * ~np.isnan(rows)
        weight_fraction, rows = (
            _divide_by_nonzero(valid_weight, valid_weight.sum(axis=0)),
            np.nan_to_num(rows),
        )
        mean = (weight_fraction * rows).sum(axis=0)
        return valid_weight.sum(axis=0), mean, (weight_fraction * (rows - mean) ** 2).sum(axis=0)

    total, mean, squared_deviations = np.zeros((3, X.shape[1]))
    for batch_weight, batch_mean, variance in map_batches(compute_batch_moments, X):
        mean_difference, weight_fraction = (
            batch_mean - mean,
            _divide_by_nonzero(batch_weight, total + batch_weight),
        )
        squared_deviations += batch_weight * variance + total * weight_fraction * mean_difference**2
        mean += weight_fraction * mean_difference
        total += batch_weight
    return total, *np.where(
        total > 0, [mean, _divide_by_nonzero(squared_deviations, total)], np.nan
    )


def compute_mean_variance(variances: Array) -> float:
    """Return the mean column variance, excluding outliers above `MAX_VARIANCE_RATIO`."""
    if not (positive_variances := variances[variances > 0]).size:
        return 0
    limit = MAX_VARIANCE_RATIO * np.quantile(positive_variances, 0.9, method="higher")
    return variances[variances <= limit].mean()


def _divide_by_nonzero(numerator: Array, denominator: Array) -> Array:
    return numerator / np.where(denominator > 0, denominator, 1)
