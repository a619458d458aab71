"""The geometry of patches and pooling regions."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from skconv._kernels.rules import RULES, STATISTICS, Spans
from skconv._utils.base import Array
from skconv._utils.validation import Pair


class Values(NamedTuple):
    """Computed maps, and the mask of positions whose patch contains a missing pixel."""

    values: Array  # (n, rows, columns, depth)
    missing: Array | None = None  # (n, rows, columns)

    @property
    def array(self) -> Array:
        """The values, as a masked array if any are missing."""
        if self.missing is None or not self.missing.any():
            return self.values
        mask = self.missing[..., None].repeat(self.values.shape[-1], axis=-1)
        return np.ma.masked_array(self.values, mask)


class ReceptiveField(NamedTuple):
    """The input pixels of a range of map positions, along one axis."""

    pixels: range  # the pixels to read
    reflected: Pair  # the reflection padding at each end
    crop: slice  # the part of the padded pixels to keep


class Sliding(NamedTuple):
    """The patch size, stride and padding of a convolution along one axis."""

    patch: int = 1
    stride: int = 1
    same: bool = False  # true for padding="same", which reflects the edges

    def count_positions(self, length: int) -> int:
        """Return the length of the map for an input of `length` pixels."""
        return (length - (1 if self.same else self.patch)) // self.stride + 1

    def find_receptive_field(self, positions: range, length: int) -> ReceptiveField:
        """Return the pixels that `positions` depend on, in an input of `length` pixels."""
        start = positions[0] * self.stride - self.same * ((self.patch - 1) // 2)
        stop = start + (len(positions) - 1) * self.stride + self.patch
        before, after = max(0, -start), max(0, stop - length)
        # Reflection can copy pixels that lie outside the patches themselves.
        low = max(0, min(start, length - 1 - after))
        high = min(length, max(stop, before + 1))
        first = start - (low - before)
        return ReceptiveField(range(low, high), (before, after), slice(first, first + stop - start))


def compute_region_centers(pixels: Array, sliding: Sliding, spans: Spans) -> Array:
    """Return the center coordinate of each region, given the coordinates of the input `pixels`."""
    middle = (sliding.patch - 1) / 2 - sliding.same * ((sliding.patch - 1) // 2)
    indices = (spans.sum(axis=1) - 1) / 2 * sliding.stride + middle
    # With padding, the last patch center can be half a pixel beyond the last pixel.
    extended = np.append(pixels, 2 * pixels[-1] - pixels[-2] if len(pixels) > 1 else pixels + 1)
    return np.interp(indices, np.arange(len(extended)), extended)


def find_masked_positions(missing: Array, patch: Pair, stride: Pair) -> Array:
    """Return the mask of positions whose patch contains a `missing` value in any channel."""
    mask: Any = missing.any(axis=3)
    for size, step in zip(patch, stride, strict=True):  # rows, then columns
        count = mask.shape[1] - size + 1
        shifted = (mask[:, start : start + count : step] for start in range(size))
        mask = functools.reduce(np.logical_or, shifted).swapaxes(1, 2)
    return mask


class Pooling(NamedTuple):
    """A pooler's validated parameters. The default is the identity."""

    statistics: tuple[str, ...] = ("mean",)
    size: Pair | None = (1, 1)  # None for a grid
    stride: Pair = (1, 1)
    grid: Pair = (1, 1)
    overlap: float = 0.0
    power: float = 1.0
    skips_missing: bool = False

    @property
    def has_single_total(self) -> bool:
        """Whether the kernels' result is the statistic itself, with no conversion from moments."""
        return self.statistics in (("mean",), ("max",))

    @property
    def rule(self) -> str:
        """The name of the kernels' rule that gives the statistics."""
        return self.statistics[0] if self.has_single_total else "moments"

    @functools.lru_cache(maxsize=4096)  # noqa: B019 - called often for each map size
    def compute_spans(self, map_size: Pair) -> tuple[Spans, Spans]:
        """Return the row spans and column spans of the regions on a map of `map_size`."""
        if self.size and (self.size[0] > map_size[0] or self.size[1] > map_size[1]):
            raise ValueError(
                f"pool_size is {self.size[0]}x{self.size[1]}, but the maps are only "
                f"{map_size[0]}x{map_size[1]}. Use a smaller pool_size, or a grid."
            )
        return self._compute_axis_spans(0, map_size[0]), self._compute_axis_spans(1, map_size[1])

    def _compute_axis_spans(self, axis: int, length: int) -> Spans:
        if self.size:
            starts = np.arange(0, length - self.size[axis] + 1, self.stride[axis])
            return np.column_stack([starts, starts + self.size[axis]]).astype(np.int64)
        width = length / (1 + (self.grid[axis] - 1) * (1 - self.overlap))
        starts = np.arange(self.grid[axis]) * width * (1 - self.overlap)
        tolerance = 1e-9  # an integer edge must not move by rounding error
        edges = np.floor(starts + tolerance), np.ceil(starts + width - tolerance)
        return np.column_stack(edges).astype(np.int64)

    def finalize_totals(self, totals: Array, missing_counts: Array | None, areas: Array) -> Values:
        """Convert the `totals` of complete regions to statistics, in place where possible.

        `missing_counts` is the number of missing positions in each region. A region with no valid
        position gets zeros.
        """
        if self.rule == "moments":
            moments = np.split(totals, len(RULES["moments"].neutral), axis=-1)
            totals = np.concatenate([STATISTICS[name](*moments) for name in self.statistics], -1)
        empty = None if missing_counts is None else missing_counts == areas
        if missing_counts is not None and self.skips_missing:
            if self.rule == "mean":
                totals *= (areas / np.maximum(areas - missing_counts, 1))[..., None]
            totals[empty] = 0
        self._apply_power(totals)
        return Values(totals, empty)

    def _apply_power(self, pooled: Array) -> None:
        """Raise `pooled` to the power in place, keeping signs."""
        if self.power == 1:
            return
        signed = not pooled.min(initial=0) >= 0  # nonnegative values save two passes
        values = np.abs(pooled) if signed else pooled
        if self.power == 0.5:
            np.sqrt(values, out=values)
        else:  # NumPy vectorises log and exp on every CPU, but power only on some
            with np.errstate(divide="ignore"):
                np.log(values, out=values)
            np.exp(np.multiply(values, self.power, out=values), out=values)
        if signed:
            np.copysign(values, pooled, out=pooled)


def split_range(indices: range, count: int) -> list[range]:
    """Split a range into `count` nearly equal ranges, or into single items if it is shorter."""
    if count == 1:
        return [indices]
    count = min(count, len(indices))
    edges = [len(indices) * i // count for i in range(count + 1)]
    return [indices[start:stop] for start, stop in itertools.pairwise(edges)]


class Segment(NamedTuple):
    """A range of positions along one axis of a map, and the regions that overlap it."""

    positions: range
    regions: slice
    overlaps: Spans  # of each region, relative to `positions.start`
    lengths: Array  # of the complete regions


@functools.lru_cache(maxsize=256)
def split_into_segments(
    pooling: Pooling, map_size: Pair, axis: int, region_range: range, count: int
) -> list[Segment]:
    """Split the positions that `region_range` covers along `axis` into about `count` segments."""
    spans, segments = (
        pooling.compute_spans(map_size)[axis][region_range.start : region_range.stop],
        [],
    )
    for part in split_range(range(spans[0, 0], spans[-1, 1]), count):
        first = int(np.searchsorted(spans[:, 1], part.start, "right"))
        regions = slice(first, int(np.searchsorted(spans[:, 0], part.stop)))
        overlaps = np.minimum(np.maximum(spans[regions], part.start), part.stop)
        if len(overlaps):
            positions = range(overlaps[0, 0], overlaps[-1, 1])
            lengths = spans[regions, 1] - spans[regions, 0]
            segments.append(Segment(positions, regions, overlaps - positions.start, lengths))
    return segments
