"""Pooling on the GPU: positions are merged in groups, and the groups into regions.

The region boundaries split a map into disjoint cells, whose positions fill the slots of groups.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.lib.stride_tricks import sliding_window_view

from skconv._cuda import copies
from skconv._cuda.arrays import DeviceArray
from skconv._cuda.formulas import build_merge_functions
from skconv._kernels.rules import RULES, Regions

GROUP_SIZES = (1, 4, 16, 64)
COLUMNS = 128  # of the totals
MIN_BLOCKED_GROUPS = 64  # per region; from here, a program reads several groups at once


class Groups(NamedTuple):
    """The layout of one image's groups."""

    size: int  # slots per group
    slots: torch.Tensor  # the position in each slot, as row * columns + column, or -1
    # The first group of each cell, (cell rows, cell columns + 1). Then the start and stop cell of
    # each row of regions, and of each column of regions.
    tables: list[torch.Tensor]


def choose_groups(regions: Regions, store_cost: float) -> Groups:
    """Return the cheapest groups, if storing one costs as much as computing `store_cost` slots."""
    return _build_groups(regions.rows.tobytes(), regions.columns.tobytes(), store_cost)


@functools.lru_cache(maxsize=32)
def _build_groups(row_bytes: bytes, column_bytes: bytes, store_cost: float) -> Groups:
    spans = [np.frombuffer(each, np.int64).reshape(-1, 2) for each in (row_bytes, column_bytes)]
    edges = [np.union1d(each, 0) for each in spans]
    heights, widths = map(np.diff, edges)
    areas = np.outer(heights, widths)
    size = min(GROUP_SIZES, key=lambda size: (-(-areas // size)).sum() * (size + store_cost))
    first_groups = np.append(0, np.cumsum(-(-areas // size)))
    first_groups = sliding_window_view(first_groups, len(widths) + 1)[:: len(widths)]

    # Column-major within a cell, since the patches of a column overlap in memory.
    i, j = (np.repeat(np.arange(len(lengths)), lengths) for lengths in (heights, widths))
    y, x = np.arange(len(i)) - edges[0][i], np.arange(len(j)) - edges[1][j]
    slots = np.full(first_groups[-1, -1] * size, -1, np.int32)
    offsets = first_groups[i][:, j] * size + heights[i, None] * x + y[:, None]
    slots[offsets.ravel()] = np.arange(offsets.size)
    return Groups(
        size,
        copies.upload(slots),
        _upload_tables(first_groups, *map(np.searchsorted, edges, spans, strict=True)),
    )


def _upload_tables(*tables: Any) -> list[torch.Tensor]:
    return [copies.upload(table.astype(np.int32)) for table in tables]


def merge_groups(totals: torch.Tensor, tables: Sequence[torch.Tensor], regions: Regions) -> Any:
    """Merge the `totals` of groups, (n, groups, totals, depth), into those of the regions."""
    (n, n_groups, count, depth), rule = totals.shape, RULES[regions.rule]
    pooled: Any = regions.output_buffer
    if not isinstance(pooled, DeviceArray):
        pooled = DeviceArray.empty((n, *regions.areas.shape, count * depth), np.float32)
    block_size = 16 if n_groups >= MIN_BLOCKED_GROUPS * regions.areas.size else 1
    _merge_kernel[n * regions.areas.size, triton.cdiv(depth, COLUMNS)](
        totals,
        *tables,
        _upload_weights(regions.weights.astype(np.float32).tobytes()),
        pooled.tensor,
        n_groups,
        tables[0].shape[1],
        *regions.areas.shape,
        depth,
        rule.neutral,
        *build_merge_functions(regions.rule),
        block_size,
        COLUMNS,
        num_warps=1 if block_size == 1 else 4,
        enable_fp_fusion=True,
    )
    return pooled


@functools.lru_cache(maxsize=32)
def _upload_weights(values: bytes) -> torch.Tensor:
    return copies.upload(np.frombuffer(values, np.float32))


def pool_regions(values: Any, regions: Regions) -> Any:
    """Pool float32 `values` on the GPU, like `_kernels.regions.pool_regions`."""
    (n, height, width, depth), rule = values.shape, RULES[regions.rule]
    parts: Any = [np.zeros_like(values) + total for total in rule.start(values)]
    if regions.missing is not None:
        missing_mask = DeviceArray.from_array(regions.missing[..., None])
        parts = [
            np.where(missing_mask, neutral, x)
            for neutral, x in zip(rule.neutral, parts, strict=True)
        ]
    totals = torch.cat([part.tensor for part in parts], -1).view(n, height * width, -1, depth)
    # Each position is its own group.
    first_groups = width * np.arange(height)[:, None] + np.arange(width + 1)
    tables = _upload_tables(first_groups, regions.rows, regions.columns)
    with copies.lock_gpu():
        return merge_groups(totals, tables, regions)


@triton.jit(do_not_specialize=["n_groups", "table_width", "height", "width"])
def _merge_kernel(
    totals: tl.tensor,
    first_groups: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    weights: tl.tensor,
    pooled: tl.tensor,
    n_groups: tl.tensor,
    table_width: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    NEUTRAL: tl.constexpr,
    MERGE: tl.constexpr,
    MERGE_ALONG: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    COUNT: tl.constexpr = len(NEUTRAL)
    index = tl.program_id(0).to(tl.int64)
    image, region = index // (height * width), index % (height * width)
    outputs = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row, last_row = tl.load(rows + region // width * 2), tl.load(rows + region // width * 2 + 1)
    left, right = tl.load(columns + region % width * 2), tl.load(columns + region % width * 2 + 1)
    merged: tl.tuple = ()
    for i in tl.static_range(COUNT):
        merged += (tl.full((BLOCK_SIZE, COLUMNS), NEUTRAL[i], tl.float32),)
    while row < last_row:
        first = tl.load(first_groups + row * table_width + left)
        stop = tl.load(first_groups + row * table_width + right)
        while first < stop:
            groups = first + tl.arange(0, BLOCK_SIZE)[:, None]
            source = totals + (image * n_groups + groups) * (COUNT * depth) + outputs
            loaded: tl.tuple = ()
            for i in tl.static_range(COUNT):
                in_bounds = (groups < stop) & (outputs < depth)
                loaded += (tl.load(source + i * depth, in_bounds, NEUTRAL[i]),)
            merged = MERGE(*merged, *loaded)
            first += BLOCK_SIZE
        row += 1
    final = MERGE_ALONG(merged, 0)
    for i in tl.static_range(COUNT):
        target = pooled + (index * COUNT + i) * depth + outputs
        tl.store(target, final[i] * tl.load(weights + region), outputs < depth)
