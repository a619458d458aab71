"""Preprocessing passes before a convolution on the GPU.

A line is one row of a patch. The lines of each map column are stored consecutively, so every patch
is contiguous and aligned, and an image grows only by a factor of the patch width.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from skconv._cuda import copies
from skconv._cuda.packing import PackedFilters
from skconv._cuda.regions import Groups
from skconv._kernels.bank import FilterBank, Pair
from skconv._kernels.rules import Regions

VALUES_PER_PROGRAM = 2048
SLOTS_PER_PROGRAM = 256  # a multiple of any tile's slots


class Patches(NamedTuple):
    """The patches of a batch, in the order of the groups' slots."""

    lines: torch.Tensor  # (parts, images * map columns * image rows, line)
    starts: torch.Tensor  # each patch's first line, or -1 for an empty slot or a missing position
    gains: torch.Tensor | None
    peaks: torch.Tensor  # (images,): the largest rescaled magnitude; a NaN counts as infinite


def extract_patches(
    images: torch.Tensor,
    bank: FilterBank,
    weights: PackedFilters,
    stride: Pair,
    regions: Regions,
    groups: Groups,
) -> Patches:
    """Rescale contiguous `images` of any real dtype, and split them into lines."""
    (n, height, width, channels), (_, rows, columns, _) = images.shape, bank.filters.shape
    map_size, line, normalizes = regions.extent, weights.levels.shape[1], bank.floor is not None
    n_lines, block_size = n * map_size[1] * height, min(triton.next_power_of_2(line), 128)
    lines = weights.filters.new_empty(weights.pixel_parts, n_lines, line)
    peaks = weights.terms.new_empty(n_lines)
    sums = weights.levels.new_empty(n_lines, 2) if normalizes else None
    _extract_lines[(triton.cdiv(n_lines * block_size, VALUES_PER_PROGRAM),)](
        images,
        weights.levels,
        lines[0],
        lines[1] if weights.pixel_parts > 1 else None,
        peaks,
        sums,
        n_lines,
        height,
        map_size[1],
        width * channels,
        stride[1] * channels,
        columns * channels,
        line,
        VALUES_PER_PROGRAM // block_size,
        block_size,
        enable_fp_fusion=True,
    )

    programs = triton.cdiv(n * len(groups.slots), SLOTS_PER_PROGRAM)
    starts = groups.slots.new_empty(programs * SLOTS_PER_PROGRAM)
    gains = peaks.new_empty(programs * SLOTS_PER_PROGRAM) if normalizes else None
    _fill_slots[(programs,)](
        groups.slots,
        None if regions.missing is None else copies.upload(regions.missing),
        sums,
        starts,
        gains,
        n,
        len(groups.slots),
        height,
        *map_size,
        stride[0],
        rows,
        bank.filters[0].size,
        float(bank.floor or 0),
        bank.centers,
        SLOTS_PER_PROGRAM,
        enable_fp_fusion=True,
    )
    return Patches(lines, starts, gains, peaks.view(n, -1).amax(1))


@triton.jit(do_not_specialize=["n_lines", "height", "map_columns", "row_size", "step"])
def _extract_lines(
    images: tl.tensor,
    levels: tl.tensor,
    high: tl.tensor,
    low: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    n_lines: tl.tensor,
    height: tl.tensor,
    map_columns: tl.tensor,
    row_size: tl.tensor,
    step: tl.tensor,
    length: tl.tensor,
    LINE: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    lines = tl.program_id(0) * LINES + tl.arange(0, LINES)
    y, column = lines % height, lines // height
    image, x = column // map_columns, column % map_columns
    sources = images + (image * height + y).to(tl.int64) * row_size + x * step
    peak = tl.zeros((LINES,), tl.float32)
    total, squares = tl.zeros((LINES,), tl.float64), tl.zeros((LINES,), tl.float64)
    for start in range(0, LINE, BLOCK_SIZE):
        k = start + tl.arange(0, BLOCK_SIZE)[None, :]
        in_bounds = lines[:, None] < n_lines
        pixels = tl.load(sources[:, None] + k, in_bounds & (k < length), 0).to(tl.float64)
        zero, scale = tl.load(levels + k, k < LINE, 0), tl.load(levels + LINE + k, k < LINE, 0)
        origin = tl.load(levels + 2 * LINE + k, k < LINE, 0)
        factor = tl.load(levels + 3 * LINE + k, k < LINE, 0)

        values = (pixels - zero) * scale
        sizes = tl.abs(values.to(tl.float32))
        peak = tl.maximum(peak, tl.max(tl.where(sizes == sizes, sizes, float("inf")), 1))
        total, squares = total + tl.sum(values, 1), squares + tl.sum(values * values, 1)

        stored = ((pixels - origin) * factor).to(tl.float32)
        first = stored.to(high.dtype.element_ty)
        offsets = lines[:, None].to(tl.int64) * LINE + k
        tl.store(high + offsets, first, in_bounds & (k < LINE))
        if low is not None:
            tl.store(low + offsets, stored - first.to(tl.float32), in_bounds & (k < LINE))
    tl.store(peaks + lines, peak, lines < n_lines)
    if sums is not None:  # in float64, since a variance is their small difference
        tl.store(sums + 2 * lines, total, lines < n_lines)
        tl.store(sums + 2 * lines + 1, squares, lines < n_lines)


@triton.jit(do_not_specialize=["n", "n_slots", "height", "map_rows", "map_columns", "size"])
def _fill_slots(
    positions: tl.tensor,
    missing: tl.tensor,
    sums: tl.tensor,
    starts: tl.tensor,
    gains: tl.tensor,
    n: tl.tensor,
    n_slots: tl.tensor,
    height: tl.tensor,
    map_rows: tl.tensor,
    map_columns: tl.tensor,
    step: tl.tensor,
    PATCH_ROWS: tl.constexpr,
    size: tl.tensor,
    floor: tl.float64,
    CENTERS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    slots = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    image = slots // n_slots
    position = tl.load(positions + slots % n_slots, image < n, -1)
    is_valid = position >= 0
    if missing is not None:
        is_valid &= tl.load(missing + image * (map_rows * map_columns) + position, is_valid, 0) == 0
    y, x = position // map_columns, position % map_columns
    start = (image * map_columns + x) * height + y * step
    tl.store(starts + slots, tl.where(is_valid, start, -1))
    if gains is not None:
        total, squares = tl.zeros((SLOTS,), tl.float64), tl.zeros((SLOTS,), tl.float64)
        for row in range(PATCH_ROWS):
            total += tl.load(sums + 2 * (start + row), is_valid, 0)
            squares += tl.load(sums + 2 * (start + row) + 1, is_valid, 0)
        mean = total / size
        energy = squares / size + floor - (mean * mean if CENTERS else 0)
        tl.store(gains + slots, tl.where(energy > 0, 1 / tl.sqrt(energy), 0))
