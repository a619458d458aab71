"""Preprocessing passes before a convolution: rescaling, and the gains of patch normalisation."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skconv._kernels import compiler
from skconv._kernels.bank import FilterBank, Pair
from skconv._kernels.regions import combine_lines

RESCALE_BLOCK_SIZE = 512  # values rescaled at a time: their centres and scales fit in the L1 cache
MAX_UNROLLED_CHANNELS = 7  # too few to fill a register, so their sum is unrolled


def rescale_images(
    images: NDArray[Any], center: NDArray[Any], scale: NDArray[Any], dtype: str
) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """Return (images - center) * scale, rounded to `dtype` only at the end.

    Also return the largest magnitude in each image, which is NaN if any value is.
    """
    flat = np.ascontiguousarray(images).reshape(len(images), -1)
    out = compiler.allocate_aligned(*flat.shape) if dtype == "float32" else np.empty(flat.shape)
    pixels = 32 * -(
        -RESCALE_BLOCK_SIZE // (32 * len(center))
    )  # a multiple of 32 needs no remainder loop
    centers, scales = (x[None].repeat(pixels, 0).ravel() for x in (center, scale))
    peaks = np.empty(len(flat), np.int32)
    rescale_rows(flat, centers, scales, out, peaks)
    return out.reshape(images.shape), peaks.view(np.float32)


@compiler.compile_loop
def rescale_rows(flat: Any, centers: Any, scales: Any, out: Any, peaks: Any) -> None:
    for i in range(len(flat)):
        peak = np.int32(0)  # as integers, magnitudes keep their order, and NaN is the largest
        for start in range(0, flat.shape[1], len(centers)):
            for k in range(np.uint64(min(len(centers), flat.shape[1] - start))):
                value = (flat[i, np.uint64(start) + k] - centers[k]) * scales[k]
                out[i, np.uint64(start) + k] = value
                peak = max(peak, np.int32(np.float32(value).view(np.int32) & 0x7FFFFFFF))
        peaks[i] = peak


def compute_patch_gains(
    images: NDArray[np.float32], bank: FilterBank, stride: Pair, map_size: Pair
) -> NDArray[np.float32]:
    """Return the bank's gain at each position of each image, or an empty array if it is 1."""
    if bank.floor is None:
        return np.empty((0, 0, 0), np.float32)
    (n, height, width, channels), (_, rows, columns, _) = images.shape, bank.filters.shape
    gains = compiler.allocate_aligned(n, *map_size)
    # Sums of values and of squares, in float64, since a variance is their small difference. Each
    # buffer row holds the sums of values for all columns, and then the sums of squares.
    row_sums, column_sums, patch_sums = (np.empty(2 * width * count) for count in (rows, 1, 1))
    loop = compile_gain_loop(channels if channels <= MAX_UNROLLED_CHANNELS else 0)
    lines, contrast = images.reshape(n, height, -1), (float(bank.centers), float(bank.floor))
    loop(
        lines,
        columns,
        stride,
        contrast,
        row_sums,
        column_sums,
        patch_sums[: 1 - columns or None],
        gains,
    )
    return gains


@functools.cache
def compile_gain_loop(known_channels: int) -> Callable[..., None]:
    def fill_gains(
        lines: Any,
        patch_columns: int,
        stride: Pair,
        contrast: tuple[float, float],
        row_sums: Any,
        column_sums: Any,
        patch_sums: Any,
        gains: Any,
    ) -> None:
        patch_rows = len(row_sums) // len(column_sums)
        width = len(column_sums) // 2
        centers, floor = contrast
        channels = known_channels or lines.shape[2] // width
        inverse_size = 1 / (patch_rows * patch_columns * channels)
        for image in range(len(lines)):
            for i in range(gains.shape[1]):
                top = i * stride[0]
                cached_rows = (
                    max(0, patch_rows - stride[0]) if i else 0
                )  # summed for the previous row
                for y in range(top + cached_rows, top + patch_rows):
                    oldest = row_sums[y % patch_rows * len(column_sums) :][: len(column_sums)]
                    _sum_channels(lines[image, y], np.uint64(channels), oldest)
                combine_lines(np.add, row_sums, 0, len(column_sums), patch_rows, column_sums)
                combine_lines(np.add, column_sums, 0, np.int64(1), patch_columns, patch_sums)
                for j in range(np.uint64(gains.shape[2])):
                    x = j * np.uint64(stride[1])
                    mean = inverse_size * patch_sums[x]
                    square = inverse_size * patch_sums[x + np.uint64(width)]
                    energy = square - centers * mean**2 + floor
                    gains[image, i, j] = 1 / np.sqrt(energy) if energy > 0 else 0

    return compiler.compile_loop(fill_gains)


@compiler.compile_helper(fastmath={"reassoc"}, forceinline=True)
def _sum_channels(line: Any, channels: Any, sums: Any) -> None:
    width = np.uint64(len(sums) // 2)
    for x in range(width):
        total = squares = 0.0
        for c in range(channels):
            value = np.float64(line[x * channels + c])
            total, squares = total + value, squares + value * value
        sums[x], sums[width + x] = total, squares
