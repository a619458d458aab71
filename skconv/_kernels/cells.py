"""The last stage of every algorithm: activate responses, sum them in cells, merge into regions."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skconv._kernels import codelets, compiler
from skconv._kernels.bank import FilterBank
from skconv._kernels.packing import FilterBlocks
from skconv._kernels.rules import RULES, Regions, Spans, count_signs
from skconv._kernels.simd import call_codelet, get_address

MAX_CELL_SIDE = 64  # short float32 sums have less rounding error
NARROW_CELL_WIDTH = 7  # columns; for smaller cells, loop overhead dominates


class Cells(NamedTuple):
    """The tables, buffers and codelets that accumulate responses and merge them into regions."""

    rows: Spans  # the cells that contain each row of the map
    columns: Spans
    row_spans: Spans  # the positions in each cell
    column_spans: Spans
    region_rows: Spans  # the cells in each row of regions
    region_columns: Spans
    gains: NDArray[np.float32]  # (images, map rows, map columns), or empty if they are all 1
    missing: NDArray[np.bool_]  # same shape, or empty if no position is missing
    threshold: NDArray[np.float32]  # (1,)
    weights: NDArray[np.float32]  # (region rows, region columns)
    out: NDArray[np.float32]  # flat, with padding for unused lanes
    shape: tuple[int, ...]  # of `out`: (images, region rows, region columns, vectors, filters)
    accumulate: int  # the addresses of the two codelets
    merge: int


def build_cells(
    n: int, bank: FilterBank, gains: NDArray[np.float32], regions: Regions, lanes: int
) -> Cells:
    """Return the cells of `n` images, with an output buffer for their features."""
    narrow, spans = compute_cell_spans(regions.rows.tobytes(), regions.columns.tobytes())
    missing = np.empty((0, 0, 0), bool) if regions.missing is None else regions.missing.copy()
    constants = {"activation": bank.activation, "rule": regions.rule, "narrow": narrow}
    vectors = len(RULES[regions.rule].neutral) * count_signs(bank.activation)
    shape = n, *regions.areas.shape, vectors, len(bank.bias)
    # With fewer filters than lanes, each store overruns into the next, so `out` needs padding.
    buffer, size = regions.output_buffer if len(bank.bias) >= lanes else None, math.prod(shape)
    out = compiler.allocate_aligned(size + lanes) if buffer is None else buffer.reshape(size)
    add = codelets.accumulate_cells(
        lanes, has_gains=gains.size > 0, has_missing=missing.size > 0, **constants
    )
    threshold, weights = np.array([bank.threshold], np.float32), regions.weights.astype(np.float32)
    merge = codelets.merge_cells(lanes, **constants)
    return Cells._make([*spans, gains, missing, threshold, weights, out, shape, add, merge])


def allocate_totals(cells: Cells, rule: str, lanes: int) -> NDArray[np.float32]:
    """Return a thread's empty totals, (cell rows, cell columns, vectors, lanes)."""
    shape = len(cells.row_spans), len(cells.column_spans), cells.shape[3], lanes
    totals, neutral = compiler.allocate_aligned(*shape), RULES[rule].neutral
    totals.reshape(*shape[:2], len(neutral), -1)[:] = np.array(neutral, np.float32)[:, None]
    return totals


@functools.lru_cache(maxsize=64)
def compute_cell_spans(*span_bytes: bytes) -> tuple[bool, Any]:
    """Split a map at every region boundary, so that overlapping regions share their cells.

    If those cells would be narrow, a cell is instead one column of a row of regions. Return whether
    that is the case, and the first six fields of `Cells`.
    """
    regions = [np.frombuffer(each, np.int64).reshape(-1, 2) for each in span_bytes]
    edges = [np.union1d(each, np.arange(0, each[-1, 1], MAX_CELL_SIDE)) for each in regions]
    short = all(np.diff(each).max() <= MAX_CELL_SIDE for each in regions)
    if narrow := bool(short and np.diff(edges[1]).mean() < NARROW_CELL_WIDTH):
        edges[1] = np.arange(edges[1][-1] + 1)
    spans = [np.column_stack([each[:-1], each[1:]]) for each in edges]
    in_regions = list(map(np.searchsorted, edges, regions, strict=True))
    if narrow:
        spans[0], in_regions[0] = regions[0].copy(), np.add.outer(range(len(regions[0])), [0, 1])
    containing_cells = [
        np.column_stack(
            [np.searchsorted(ends, range(each[-1, 1]), "right") for ends in each.T[::-1]]
        )
        for each in spans
    ]
    return narrow, (*containing_cells, *spans, *in_regions)


@compiler.compile_helper(forceinline=True)
def pool_responses(
    cells: Cells, totals: Any, blocks: FilterBlocks, block: int, tile: Any, source: Any
) -> None:
    """Add a `tile` of the map, (image, top, left, height, width), to the `totals` of its cells.

    `source` is the responses' address and their row stride in floats. An image's tiles must arrive
    in order. After the last one, its features are written.
    """
    (image, top, left, height, width), (address, stride) = tile, source
    bottom, right = min(top + height, len(cells.rows)), min(left + width, len(cells.columns))
    row, column, cell_stride = cells.rows[top, 0], cells.columns[left, 0], totals.strides[0] // 4
    down = cells.rows[bottom - 1, 1] - row, get_address(cells.row_spans, (row,)), top, bottom
    across = (
        cells.columns[right - 1, 1] - column,
        get_address(cells.column_spans, (column,)),
        left,
        right,
    )
    responses = address - 4 * (top * stride + left * totals.shape[3]), stride
    maps = (
        get_address(cells.gains, (image,)),
        get_address(cells.missing, (image,)),
        len(cells.columns),
    )
    shifts = (get_address(blocks.bias, (block,)), get_address(cells.threshold, (0,)))
    first_cell = get_address(totals, (row, column))
    if down[0] > 0:  # else the tile lies between two rows of regions
        call_codelet(
            cells.accumulate, (first_cell, cell_stride, *down, *across, *responses, *maps, *shifts)
        )
    if bottom == len(cells.rows) and right == len(cells.columns):
        all_cells = get_address(totals, (0,)), cell_stride, totals.shape[0] * totals.shape[1]
        regions = (
            cells.shape[1],
            get_address(cells.region_rows, (0,)),
            cells.shape[2],
            get_address(cells.region_columns, (0,)),
        )
        out = get_address(
            cells.out,
            (image * cells.weights.size * cells.shape[3] * cells.shape[4] + blocks.first[block],),
        )
        weights = get_address(cells.weights, (0,))
        call_codelet(cells.merge, (*all_cells, *regions, weights, shifts[1], out, cells.shape[4]))
