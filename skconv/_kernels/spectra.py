"""Forward transforms of pixel tiles and filter blocks."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skconv._kernels import codelets, compiler
from skconv._kernels.bank import Pair
from skconv._kernels.planning import Plan
from skconv._kernels.simd import call_codelet, get_address


class ForwardTransform(NamedTuple):
    """The buffer and the codelets that transform a tile of vectors to its spectrum."""

    intermediate: NDArray[np.float32]  # (points across, parts, rows, depth)
    across: int
    down: int
    lanes: int

    @classmethod
    def from_plan(cls, stage: str, plan: Plan, floats: int) -> ForwardTransform:
        """Allocate and compile for `stage`, "transform_pixels" or "transform_weights"."""
        shape, *rest = _compile_stages(stage, plan)
        return cls(compiler.allocate_aligned(*shape, pad_depth(stage, plan, floats)), *rest)


def _count_lanes(stage: str, plan: Plan) -> int:
    return (
        compiler.LANES if stage == "transform_pixels" and plan.fuses_first_pass else plan.lanes
    )  # less padding


@functools.cache
def _compile_stages(stage: str, plan: Plan) -> tuple[tuple[int, ...], int, int, int]:
    assert plan.schemes is not None
    (down, across), lanes = plan.schemes, _count_lanes(stage, plan)
    rows, columns = (s.size if stage == "transform_pixels" else s.patch for s in plan.schemes)
    return (
        (across.points, plan.parts, rows),
        codelets.transform_lines(lanes, scheme=across, stage=stage, length=columns),
        codelets.transform_lines(lanes, scheme=down, stage=stage, length=plan.parts * rows),
        lanes,
    )


def pad_depth(stage: str, plan: Plan, floats: int) -> int:
    """Pad `floats` to whole vectors, and a large count to an odd one to avoid cache aliasing."""
    lanes = _count_lanes(stage, plan)
    unit = (
        lanes if lanes > compiler.CACHE_LINE_FLOATS else math.lcm(lanes, compiler.CACHE_LINE_FLOATS)
    )
    if floats < 4 * unit:
        return -(-floats // lanes) * lanes
    return (-(-floats // unit) | 1) * unit


@compiler.compile_helper()
def _transform_row(forward: ForwardTransform, row: int, floats: int, y: int) -> None:
    """Transform row `y` of a tile, which is the (columns, floats) at the address `row`."""
    target = get_address(forward.intermediate, (0, 0, y))
    stride = forward.intermediate.strides[1] // 4
    call_codelet(
        forward.across, (floats // forward.lanes, row, floats, target, stride, forward.lanes)
    )


@compiler.compile_helper()
def _transform_columns(forward: ForwardTransform, floats: int, spectra: Any, index: int) -> None:
    count, depth = floats // forward.lanes, forward.intermediate.shape[3]
    for v in range(len(forward.intermediate)):
        call_codelet(
            forward.down,
            (
                count,
                get_address(forward.intermediate, (v,)),
                depth,
                get_address(spectra, (index, v)),
                depth,
                forward.lanes,
            ),
        )


@compiler.compile_helper()
def transform_filters(forward: ForwardTransform, blocks: Any, block: int, spectra: Any) -> None:
    """Write the spectrum of one of `blocks`, (blocks, rows, columns, channels, lanes)."""
    floats = blocks.shape[3] * blocks.shape[4]
    for y in range(blocks.shape[1]):
        _transform_row(forward, get_address(blocks, (block, y)), floats, y)
    _transform_columns(forward, floats, spectra, np.int64(0))  # a literal would compile again


def compute_tile_spectra(
    images: NDArray[np.float32], stride: Pair, corners: NDArray[np.int64], plan: Plan, group: int
) -> NDArray[np.float32]:
    """Return the tiles' spectra: (groups, points across, parts, points down, depth)."""
    assert plan.schemes is not None
    (down, across), channels = plan.schemes, images.shape[3]
    forward = ForwardTransform.from_plan(
        "transform_pixels", plan, group * math.prod(stride) * channels
    )
    depth, n_groups = forward.intermediate.shape[3], -(-len(corners) // group)
    spectra = compiler.allocate_aligned(n_groups, across.points, plan.parts, down.points, depth)
    rows = compiler.allocate_zeros(across.size + 1, depth)  # the last column stays zero
    gather = codelets.gather_tile_row(1, stride=stride, channels=channels)
    _transform_tiles(images, corners, gather, group, rows, forward, spectra)
    return spectra


@compiler.compile_loop
def _transform_tiles(
    images: Any,
    corners: Any,
    gather: int,
    group: int,
    rows: Any,
    forward: ForwardTransform,
    spectra: Any,
) -> None:
    (_, height, width, _), columns, depth = images.shape, len(rows) - 1, rows.shape[1]
    row = get_address(rows, (0,))
    source = (get_address(images, (0,)), height, width, get_address(rows, (columns,)))
    for index in range(len(spectra)):
        count = min(group, len(corners) - index * group)
        group_corners = get_address(corners, (index * group,))
        for y in range(forward.intermediate.shape[2]):
            call_codelet(gather, (count, group_corners, y, *source, row, columns, depth))
            _transform_row(forward, row, depth, y)
        _transform_columns(forward, depth, spectra, index)
