"""The inner loops that multiply pixels by filters, and sum over channels.

With one register of real filters, a loop is bound by its loads, so it does not prefetch.
"""

import itertools
from typing import Any

from skconv._kernels.compiler import CACHE_LINE_FLOATS, LANES
from skconv._kernels.schemes import Fourier, Winograd
from skconv._kernels.simd import Emitter, Index, compile_codelet

ACCUMULATOR_FLOATS = 24 * 16  # three quarters of AVX-512's registers
PREFETCH_DISTANCE = 12  # channels; covers the latency of the L2 cache


@compile_codelet
def multiply_spectra(
    e: Emitter,
    count: Index,
    pixels: Index,
    weights: Index,
    products: Index,
    points: Index,
    pixel_step: Index,
    weight_step: Index,
    depth: Index,
    *,
    group: int,
    group_capacity: int,
    parts: int,
    known_depth: int,
) -> None:
    """At the first `count` points, multiply `group` tiles by the filters and sum over channels.

    pixels (parts, points, group, depth), weights (parts, points, depth, lanes) and products (parts,
    points, group_capacity, lanes) have two parts if they are complex. A known depth is unrolled.
    """
    with e.emit_loop(count) as point:
        sums: list[Any] = [0] * (parts * group)
        planes = [point + part * points for part in range(parts)]
        for plane, line in itertools.product(
            planes, range(0, group * known_depth, CACHE_LINE_FLOATS)
        ):
            e.prefetch_line(
                pixels, (plane + points * parts) * pixel_step + line
            )  # for the next call
        for channel in e.iter_loop(known_depth or depth, sums):
            w = [
                e.load_vector(weights, plane * weight_step + channel * e.width) for plane in planes
            ]
            if not known_depth and parts * e.width > LANES:  # the next point's pixels
                for plane in planes:
                    e.prefetch_line(pixels, (plane + 1) * pixel_step + channel * group)
                for line in (
                    range(0, e.width, CACHE_LINE_FLOATS) if LANES == 16 else ()
                ):  # not timed on AVX2
                    e.prefetch_line(
                        weights,
                        point * weight_step + (channel + PREFETCH_DISTANCE) * e.width + line,
                    )
            for tile in range(group):
                offset = tile * (known_depth or depth) + channel
                x = [e.broadcast_scalar(pixels, plane * pixel_step + offset) for plane in planes]
                sums[tile::group] = _add_product(sums[tile::group], x, w)
        for i, total in enumerate(sums):
            e.store_vector(
                products, (planes[i // group] * group_capacity + i % group) * e.width, total
            )


@compile_codelet
def multiply_with_first_pass(
    e: Emitter,
    count: Index,
    pixels: Index,
    weights: Index,
    out: Index,
    *,
    scheme: Fourier | Winograd,
    group: int,
    parts: int,
    depth: int,
    steps: tuple[int, int],
    strides: tuple[int, int],
) -> None:
    """Apply `multiply_spectra` and then the scheme's `apply_first_pass` to `count` lines of points.

    `steps` are the distances between points in `pixels` and in `weights`. `strides` are the
    distances between results and between tiles in `out`.
    """
    with e.emit_loop(count) as k:
        line = scheme.get_line_points(k)
        n = parts * len(line)
        for distance in range(
            0, n * steps[0], CACHE_LINE_FLOATS
        ):  # prefetch the same part of the next column
            e.prefetch_line(pixels, (k * n + parts * scheme.points) * steps[0] + distance)
        tiles_per_pass = max(1, ACCUMULATOR_FLOATS // (n * e.width))
        for first in range(0, group, tiles_per_pass):
            sums = {tile: [0] * n for tile in range(group)[first : first + tiles_per_pass]}
            for (i, point), channel in itertools.product(enumerate(line), range(depth)):
                planes = [point + part * scheme.points for part in range(parts)]
                w = [
                    e.load_vector(weights, plane * steps[1] + channel * e.width) for plane in planes
                ]
                for tile, total in sums.items():
                    offset = tile * depth + channel
                    x = [e.broadcast_scalar(pixels, plane * steps[0] + offset) for plane in planes]
                    total[i :: len(line)] = _add_product(total[i :: len(line)], x, w)
            for tile, total in sums.items():
                results = scheme.apply_first_pass(total)
                length = len(results) // parts
                for i, result in enumerate(results):
                    index = k * length + (i // length * scheme.points + i % length)
                    e.store_vector(out, index * strides[0] + tile * strides[1], result)


def _add_product(total: list[Any], x: list[Any], w: list[Any]) -> list[Any]:
    """Return total + x * w. Each is a real number, or the two parts of a complex one."""
    if len(total) == 1:
        return [total[0] + x[0] * w[0]]
    return [total[0] + x[0] * w[0] - x[1] * w[1], total[1] + x[0] * w[1] + x[1] * w[0]]


def load_patch_starts(
    e: Emitter, pixels: Index, corners: Index, last: Index, batch: Index, group: int
) -> list[Index]:
    """Return the addresses of the `group` patches of a batch. No index exceeds `last`."""
    patches = [(batch * group + i).select_if("<", last) for i in range(group)]
    return [pixels + 4 * e.load_index(corners, patch) for patch in patches]


@compile_codelet
def convolve_patches(
    e: Emitter,
    count: Index,
    pixels: Index,
    corners: Index,
    last: Index,
    offsets: Index,
    weights: Index,
    depth: Index,
    responses: Index,
    *,
    group: int,
) -> None:
    """Multiply `count` groups of patches by the filters, which are (depth, lanes).

    The patches start at the offsets `corners`, whose index is clamped to `last`. `offsets`, (depth,
    2), holds the offset of each value in a patch, and an offset to prefetch for the next group.
    """
    with e.emit_loop(count) as batch:
        starts = load_patch_starts(e, pixels, corners, last, batch, group)
        sums: list[Any] = [0] * group
        with e.emit_loop(depth, sums) as k:
            w, offset = e.load_vector(weights, k * e.width), e.load_index(offsets, 2 * k)
            if e.width > LANES:
                e.prefetch_line(starts[-1], e.load_index(offsets, 2 * k + 1))
            for i, start in enumerate(starts):
                sums[i] += e.broadcast_scalar(start, offset) * w
        first = responses + batch * (4 * group * e.width)
        for i, total in enumerate(sums):
            e.store_vector(first, i * e.width, total)
