"""Pack a filter bank in half precision for tensor cores, with nearly float32 accuracy.

A float32 is split into a high and a low float16, which together keep 22 of its 24 bits. A byte
minus an integer is exact in one float16, so bytes need two products and other pixels three.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from skconv._cuda import copies
from skconv._kernels.bank import FilterBank

ALIGNMENT = 8  # values, so that the GPU loads 16 bytes at a time
FILTER_PADDING, DEPTH_PADDING = 256, 64  # a multiple of any tile
MAX_HALF_MAGNITUDE = 2.0**14  # of scaled filters and pixels; float16 overflows at 2**16
MAX_ORIGIN = 1024  # float16 is exact for integers up to twice this


class Rescaling(NamedTuple):
    """The conversion of pixels to the bank's input, `(pixel - zero) * scale`."""

    zero: NDArray[np.float64]  # (channels,)
    scale: NDArray[np.float64]
    peak: float  # the largest rescaled value that may be split into two float16


class PackedFilters(NamedTuple):
    """The filters, which apply to `(pixel - origin) * factor`, and the terms of the responses."""

    filters: torch.Tensor  # (parts, filters, patch rows * line), padded with zeros
    terms: torch.Tensor  # (3, filters): response = (product * first + second) * gain + third
    levels: torch.Tensor  # (4, line): zero, scale, origin and factor along a row of a patch
    pixel_parts: int


def get_packed_filters(bank: FilterBank, rescaling: Rescaling, pixel_format: str) -> PackedFilters:
    """Return the bank packed for "bytes", "halves" or "floats". The result is cached on it."""
    if pixel_format not in bank.packed:
        bank.packed[pixel_format] = _pack_filters(bank, rescaling, pixel_format)
    return bank.packed[pixel_format]


def get_line_length(bank: FilterBank) -> int:
    """Return the number of values in one row of a patch, including padding."""
    return ALIGNMENT * math.ceil(math.prod(bank.filters.shape[2:]) / ALIGNMENT)


def _pack_filters(bank: FilterBank, rescaling: Rescaling, pixel_format: str) -> PackedFilters:
    (count, rows, columns, _), line = bank.filters.shape, get_line_length(bank)
    origin, factor = rescaling.zero, rescaling.scale
    if pixel_format == "bytes":
        origin, factor = origin.round().clip(-MAX_ORIGIN, MAX_ORIGIN), 1 + 0 * factor
    elif pixel_format == "halves":
        factor = factor * _round_to_power_of_two(MAX_HALF_MAGNITUDE / rescaling.peak)
    shift = bank.filters.sum(axis=(1, 2), dtype=np.float64) @ (
        (origin - rescaling.zero) * rescaling.scale
    )
    lines = (bank.filters * (rescaling.scale / factor)).reshape(count, rows, -1)
    weights = _pad_to_multiples(lines, (1, 1, line)).reshape(count, -1)
    unit = _round_to_power_of_two(np.abs(weights).max(axis=1, keepdims=True) / MAX_HALF_MAGNITUDE)
    high = (weights / unit).astype(np.float32 if pixel_format == "floats" else np.float16)
    parts = (
        [high] if pixel_format == "floats" else [high, (weights / unit - high).astype(np.float16)]
    )

    bias = bank.bias - bank.threshold
    if bank.floor is None:
        shift, bias = 0 * shift, bias + shift
    terms = np.array([unit[:, 0], shift, bias], np.float32)
    levels = np.tile([rescaling.zero, rescaling.scale, origin, factor], columns)
    return PackedFilters(
        copies.upload(_pad_to_multiples(np.stack(parts), (1, FILTER_PADDING, DEPTH_PADDING))),
        copies.upload(_pad_to_multiples(terms, (1, FILTER_PADDING))),
        copies.upload(_pad_to_multiples(levels, (1, line))),
        2 if pixel_format == "halves" else 1,
    )


def _round_to_power_of_two(value: Any) -> Any:
    """Return a power of two that is at most twice `value`, or 1 for 0. Scaling by it is exact."""
    return np.ldexp(1.0, np.frexp(value)[1])


def _pad_to_multiples(array: NDArray[Any], multiples: tuple[int, ...]) -> NDArray[Any]:
    return np.pad(array, [(0, -n % each) for n, each in zip(array.shape, multiples, strict=True)])
