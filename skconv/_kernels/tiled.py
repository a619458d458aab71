"""Winograd and FFT convolution: transform tiles, multiply pointwise, and transform back.

The tiles' spectra are computed once and shared by all filters. The filters' spectra are computed
one block at a time, which costs no more than fetching them from memory would.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skconv._kernels import codelets, compiler, products, spectra
from skconv._kernels.bank import Pair
from skconv._kernels.cells import Cells, pool_responses
from skconv._kernels.packing import FilterBlocks
from skconv._kernels.planning import UNROLLED_CHANNELS, Plan
from skconv._kernels.schemes import Scheme
from skconv._kernels.simd import call_codelet, fetch_and_increment, get_address
from skconv._kernels.spectra import ForwardTransform, pad_depth, transform_filters

STRIP_FLOATS = 2048  # responses computed before they are pooled: a quarter of the L1 cache


class InverseTransform(NamedTuple):
    """The buffers and codelets that transform a group of spectra to responses."""

    products: NDArray[np.float32]  # (parts, points down, group capacity, lanes): one column
    intermediate: NDArray[np.float32]  # (group, points across, parts, rows, lanes)
    responses: NDArray[np.float32]  # (a band of rows, tiles side by side, columns, lanes)
    steps: NDArray[np.int64]  # (columns, 3): product codelet, count, transform codelet or 0
    across: int


def prepare_convolution(
    images: NDArray[np.float32], stride: Pair, map_size: Pair, plan: Plan
) -> Callable[[FilterBlocks, Cells, NDArray[np.float32]], None]:
    """Return a function that convolves `images` with filter blocks and pools the responses."""
    assert plan.schemes is not None
    channels = stride[0] * stride[1] * images.shape[3]  # with the strides moved into channels
    corners = _list_tile_corners(
        len(images), map_size, (plan.schemes[0].step, plan.schemes[1].step)
    )
    n_groups = -(-len(corners) // plan.group)
    group = -(-len(corners) // n_groups)  # balanced, so that a small image has no padded groups
    pixels = spectra.compute_tile_spectra(images, stride, corners, plan, group)
    shapes, steps, across = _compile_inverse(plan, group, channels)

    def convolve_blocks(blocks: FilterBlocks, cells: Cells, totals: NDArray[np.float32]) -> None:
        filter_transform = ForwardTransform.from_plan(
            "transform_weights", plan, channels * plan.lanes
        )
        weights = compiler.allocate_aligned(
            1, *pixels.shape[1:4], filter_transform.intermediate.shape[3]
        )
        inverse = InverseTransform._make(
            [*(compiler.allocate_aligned(*shape) for shape in shapes), steps, across]
        )
        _convolve_blocks(
            (pixels, corners), blocks, (filter_transform, weights), inverse, cells, totals
        )

    return convolve_blocks


@functools.lru_cache(maxsize=256)
def _compile_inverse(
    plan: Plan, group: int, channels: int
) -> tuple[list[tuple[int, ...]], Any, int]:
    """Return the buffer shapes of an `InverseTransform`, and then its other fields."""
    assert plan.schemes is not None
    (down, across), lanes, parts = plan.schemes, plan.lanes, plan.parts
    group_capacity = plan.group  # fixed, so that a smaller group needs no new transform codelet
    line, common = across.step * lanes, {"group": group, "parts": parts}
    shapes: list[tuple[int, ...]] = [
        (parts, down.points, group_capacity, lanes),
        (group, across.points, parts, down.step, lanes),
        (
            min(down.step, max(1, STRIP_FLOATS // line)),
            max(1, STRIP_FLOATS // (down.step * line)),
            across.step,
            lanes,
        ),
    ]

    def compile_inverse(scheme: Scheme, stride: int, stage: str = "transform_products") -> int:
        length, strides = parts * scheme.points, (stride * lanes, lanes)
        return codelets.transform_lines(
            lanes, scheme=scheme, stage=stage, length=length, known_strides=strides
        )

    def compile_product() -> int:
        known_depth = channels if channels <= UNROLLED_CHANNELS else 0
        return products.multiply_spectra(
            lanes, group_capacity=group_capacity, known_depth=known_depth, **common
        )

    def compile_fused_product(*strides: int) -> int:
        depths = (
            pad_depth("transform_pixels", plan, group * channels),
            pad_depth("transform_weights", plan, channels * lanes),
        )
        return products.multiply_with_first_pass(
            lanes, scheme=down, depth=channels, steps=depths, strides=strides, **common
        )

    if not plan.fuses_first_pass:
        step = compile_product(), down.points, compile_inverse(down, group_capacity)
        steps = [step] * across.points
    elif parts == 1:  # the first pass is the whole transform, so one call does all columns
        product = compile_fused_product(lanes, across.points * down.step * lanes)
        steps = [(product, across.points, 0)]
    else:
        n_lines = down.points // len(down.get_line_points(0))
        second_pass = compile_inverse(down, group_capacity, "apply_second_pass")
        product = compile_fused_product(group_capacity * lanes, lanes)
        steps = [(product, n_lines, second_pass)] * across.points
    if parts == 2:  # the first and last columns of a real tile's spectrum are Hermitian
        steps[0] = steps[-1] = (
            compile_product(),
            down.size // 2 + 1,
            compile_inverse(down, group_capacity, "transform_real_products"),
        )
    return shapes, np.array(steps), compile_inverse(across, down.step)


def _list_tile_corners(n: int, map_size: Pair, steps: Pair) -> NDArray[np.int64]:
    """Return each tile's image, top row and left column."""
    tops, lefts = np.arange(0, map_size[0], steps[0]), np.arange(0, map_size[1], steps[1])
    corners = np.empty((n, len(tops), len(lefts), 3), np.int64)
    corners[..., 0] = np.arange(n)[:, None, None]
    corners[..., 1], corners[..., 2] = tops[:, None], lefts
    return corners.reshape(-1, 3)


@compiler.compile_loop
def _convolve_blocks(
    tiles: Any,
    blocks: FilterBlocks,
    filters: Any,
    inverse: InverseTransform,
    cells: Cells,
    totals: Any,
) -> None:
    pixels, corners = tiles
    forward, weights = filters
    channels, lanes = blocks.weights.shape[3:]
    group = len(inverse.intermediate)
    rows = inverse.intermediate.shape[3]
    band, strip, columns, _ = inverse.responses.shape
    products = get_address(inverse.products, (0,))
    source = (get_address(inverse.responses, (0,)), strip * columns * lanes)
    sizes = pixels.shape[3], pixels.shape[4], weights.shape[4], channels
    n_buffered = 0  # tiles in the strip
    while True:
        block = fetch_and_increment(get_address(blocks.counter, (0,)))
        if block >= len(blocks.first):
            return
        transform_filters(forward, blocks.weights, block, weights)
        for index in range(len(pixels)):
            members = min(group, len(corners) - index * group)
            for v in range(len(inverse.steps)):
                multiply = inverse.steps[v, 0]
                count = inverse.steps[v, 1]
                down = inverse.steps[v, 2]
                x = get_address(pixels, (index, v))
                w = get_address(weights, (0, v))
                intermediate = get_address(inverse.intermediate, (0, v))
                call_codelet(multiply, (count, x, w, products if down else intermediate, *sizes))
                if down:
                    step = inverse.intermediate.strides[0] // 4
                    call_codelet(down, (members, products, 0, intermediate, 0, step))
            for member in range(members):
                k = index * group + member
                image, top, left = corners[k, 0], corners[k, 1], corners[k, 2]
                is_full = n_buffered + 1 == strip or left + columns >= len(cells.columns)
                start, bottom = left - n_buffered * columns, min(rows, len(cells.rows) - top)
                for y in range(0, bottom, band):
                    intermediate = get_address(inverse.intermediate, (member, 0, 0, y))
                    height = min(band, bottom - y)
                    target = get_address(inverse.responses, (0, n_buffered))
                    call_codelet(inverse.across, (height, intermediate, 0, target, 0, source[1]))
                    if is_full:
                        tile = image, top + y, start, height, (n_buffered + 1) * columns
                        pool_responses(cells, totals, blocks, block, tile, source)
                n_buffered = 0 if is_full else n_buffered + 1
