"""Pooling of stored values over rectangles."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from skconv._kernels.compiler import compile_helper, compile_loop
from skconv._kernels.rules import RULES, Regions, merge_moments

type FlatView = tuple[NDArray[Any], int, int]  # a flat view, its image stride and its row stride

MAX_FLOAT32_TERMS = 32  # terms; up to here, the error of a float32 sum is below 1e-6


def pool_regions(values: NDArray[Any], regions: Regions) -> NDArray[Any]:
    """Pool (n, height, width, depth) to (n, region rows, region columns, totals * depth).

    Raise ValueError if a NaN or an infinity that is not missing affects the result.
    """
    n, height, width, depth = values.shape
    rows, columns, name, _, missing, output_buffer = regions
    if rows.max() > height or columns.max() > width:  # the loops have no bounds checks
        raise ValueError(f"The regions extend beyond maps of size {height}x{width}.")
    rule = RULES[name]
    shape = n, len(rows), len(columns), len(rule.neutral) * depth
    pooled = (
        np.empty(shape, values.dtype) if output_buffer is None else output_buffer.reshape(shape)
    )
    if name == "moments":
        missing_mask = np.zeros((n, height, width), bool) if missing is None else missing.copy()
        neutral, totals = np.array(rule.neutral), np.empty((len(rule.neutral), depth))
        _pool_moments(get_flat_view(values), missing_mask, rows, columns, neutral, totals, pooled)
        return _check_finite(pooled, regions)
    if missing is not None:
        values = np.where(missing[..., None], values.dtype.type(rule.neutral[0]), values)
    longest = max((spans[:, 1] - spans[:, 0]).max() for spans in (rows, columns))
    dtype = np.float64 if rule.averages and longest > MAX_FLOAT32_TERMS else values.dtype
    scratch = np.empty(width * depth, dtype), np.empty(depth, dtype)
    weights = regions.weights.astype(dtype)
    finite = compile_pooling_loop(name)(
        get_flat_view(values), rows, columns, weights, scratch, pooled
    )
    return pooled if finite else _check_finite(pooled, regions)


def _check_finite(pooled: NDArray[Any], regions: Regions) -> NDArray[Any]:
    finite = np.isfinite(pooled)
    if regions.missing is not None:  # the maximum of a fully missing region is -inf
        finite |= pooled == -np.inf
    if not finite.all():
        raise ValueError("The maps to pool contain a NaN, an infinity or too large a value.")
    return pooled


def get_flat_view(values: NDArray[Any]) -> FlatView:
    """Return a flat view of `values` and its strides. A copy would be slower than pooling."""
    if not (values[0, 0].flags.c_contiguous and values.flags.aligned) or min(values.strides) < 0:
        values = values.copy()
    image, row = (stride // values.itemsize for stride in values.strides[:2])
    size = (len(values) - 1) * image + (values.shape[1] - 1) * row + values[0, 0].size
    return as_strided(values, (size,), (values.itemsize,), writeable=False), image, row


@compile_helper()
def combine_lines(combine: Any, flat: Any, start: int, step: int, count: int, out: Any) -> None:
    """Combine `count` lines of `flat` that lie `step` apart: one direction of a box sum."""
    # Unsigned indices vectorise.
    a, s, length = np.uint64(start), np.uint64(step), np.uint64(len(out))
    if count == 1:
        for k in range(length):
            out[k] = flat[a + k]
        return
    for k in range(length):
        out[k] = combine(flat[a + k], flat[a + s + k])
    a += s + s
    for _ in range((count - 2) // 4):  # reading four lines at once uses more memory bandwidth
        b, c, d = a + s, a + s + s, a + s + s + s
        for k in range(length):
            upper = combine(flat[a + k], flat[b + k])
            out[k] = combine(out[k], combine(upper, combine(flat[c + k], flat[d + k])))
        a = d + s
    for _ in range((count - 2) % 4):
        for k in range(length):
            out[k] = combine(out[k], flat[a + k])
        a += s


@functools.cache
def compile_pooling_loop(rule: str) -> Callable[..., bool]:
    combine = RULES[rule].combine

    def pool_flat(
        values: FlatView, rows: Any, columns: Any, weights: Any, scratch: Any, out: Any
    ) -> bool:
        """Return whether all of `out` is finite, which saves a pass over it."""
        (flat, image_step, row_step), (line, total) = values, scratch
        depth, finite = len(total), True
        for n in range(len(out)):
            for i in range(len(rows)):
                # Combine rows first, which is one long loop at any depth.
                top, height = n * image_step + rows[i, 0] * row_step, rows[i, 1] - rows[i, 0]
                combine_lines(combine, flat, top, row_step, height, line)
                for j in range(len(columns)):
                    left, width = columns[j, 0] * depth, columns[j, 1] - columns[j, 0]
                    combine_lines(combine, line, left, depth, width, total)
                    weight = weights[i, j]
                    for k in range(np.uint64(depth)):
                        out[n, i, j, k] = weight * total[k]
                        finite &= np.isfinite(out[n, i, j, k])
        return finite

    return compile_loop(pool_flat)


_merge_moments = compile_helper(forceinline=True, error_model="numpy")(merge_moments)


@compile_loop
def _pool_moments(
    values: FlatView, missing: Any, rows: Any, columns: Any, neutral: Any, totals: Any, out: Any
) -> None:
    (flat, image_step, row_step), depth = values, np.uint64(totals.shape[1])
    means, squares, maxima = totals[1], totals[2], totals[3]
    for n, i, j in np.ndindex(out.shape[:3]):
        count = 0.0
        for total in range(len(totals)):
            totals[total] = neutral[total]
        for y in range(rows[i, 0], rows[i, 1]):
            for x in range(columns[j, 0], columns[j, 1]):
                if not missing[n, y, x]:
                    start = np.uint64(n * image_step + y * row_step + x * totals.shape[1])
                    for k in range(depth):
                        value, current = flat[start + k], (count, means[k], squares[k], maxima[k])
                        merged = _merge_moments(current, (1.0, value, 0.0, value))
                        _, means[k], squares[k], maxima[k] = merged
                    count += 1
        totals[0] = count
        for k in range(np.uint64(totals.size)):
            out[n, i, j, k] = totals.flat[k]
