"""Convolution, activation and pooling in one pass that stores no map."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skconv._kernels import direct, tiled
from skconv._kernels.bank import FilterBank, Pair
from skconv._kernels.cells import allocate_totals, build_cells
from skconv._kernels.packing import pack_filter_blocks
from skconv._kernels.pixels import compute_patch_gains
from skconv._kernels.planning import Plan
from skconv._kernels.rules import Regions

# Calls a function concurrently on one or more threads, up to the given maximum.
type ParallelRunner = Callable[[Callable[[], None], int], Any]


def convolve_and_pool(
    images: NDArray[np.float32],
    bank: FilterBank,
    stride: Pair,
    regions: Regions,
    plan: Plan,
    run_parallel: ParallelRunner = lambda function, max_threads: function(),
) -> NDArray[np.float32]:
    """Return the bank's maps of `images`, pooled: (n, region rows, columns, totals * outputs).

    Each thread of `run_parallel` takes filter blocks from a shared counter, which balances the
    load.
    """
    (_, *patch, channels), map_size = bank.filters.shape, regions.extent
    height, width = ((map_size[axis] - 1) * stride[axis] + patch[axis] for axis in (0, 1))
    if images.shape[1:] != (height, width, channels):  # the loops have no bounds checks
        raise ValueError(f"Expected images of {(height, width, channels)}, got {images.shape[1:]}.")

    gains = compute_patch_gains(images, bank, stride, map_size)
    cells = build_cells(len(images), bank, gains, regions, plan.lanes)
    blocks = pack_filter_blocks(bank, plan, stride)
    if plan.schemes:
        convolve_blocks = tiled.prepare_convolution(images, stride, map_size, plan)
    else:
        convolve_blocks = direct.prepare_convolution(images, bank, stride, map_size, plan)
    n_blocks = len(blocks.first)
    run_parallel(
        lambda: convolve_blocks(blocks, cells, allocate_totals(cells, regions.rule, plan.lanes)),
        n_blocks,
    )
    return cells.out[: math.prod(cells.shape)].reshape(*cells.shape[:3], -1)
