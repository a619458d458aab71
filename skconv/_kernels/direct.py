"""Direct convolution: a matrix product that reads the image in place. Best for small patches."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skconv._kernels import compiler, dihedral, products
from skconv._kernels.bank import FilterBank, Pair
from skconv._kernels.cells import Cells, pool_responses
from skconv._kernels.packing import FilterBlocks
from skconv._kernels.planning import Plan
from skconv._kernels.simd import call_codelet, fetch_and_increment, get_address

TILE_FLOATS = 4096  # responses computed before they are pooled: half of the L1 cache
BATCH_FLOATS = 2**14  # pixels that all filter blocks read while they are in the L2 cache
LARGE_PATCH_FLOATS = 128  # floats; from here, partly filled groups cost more than cache misses


def prepare_convolution(
    images: NDArray[np.float32], bank: FilterBank, stride: Pair, map_size: Pair, plan: Plan
) -> Callable[[FilterBlocks, Cells, NDArray[np.float32]], None]:
    """Return a function that convolves `images` with filter blocks and pools the responses."""
    patch_shape, codelet = bank.filters.shape[1:], products.convolve_patches
    corners, offsets = _compute_patch_offsets(
        images.shape[1:], patch_shape[:2], stride, map_size, plan
    )
    buffer_rows = corners.size + plan.group
    if plan.uses_group_spectra and (spectra := bank.group_spectra):
        codelet, offsets = dihedral.convolve_orbits, offsets[:, 0].take(spectra.patch_indices)
        buffer_rows += plan.group * (2 + offsets.size // plan.lanes)  # the codelet's spectra
    correlate = codelet(plan.lanes, group=plan.group)

    def convolve_blocks(blocks: FilterBlocks, cells: Cells, totals: NDArray[np.float32]) -> None:
        responses = compiler.allocate_aligned(buffer_rows, plan.lanes)
        patches = images, stride, corners, offsets, plan.group
        _convolve_blocks(patches, blocks, responses, correlate, cells, totals)

    return convolve_blocks


@functools.lru_cache(maxsize=64)
def _compute_patch_offsets(
    shape: Any, patch: Pair, stride: Pair, map_size: Pair, plan: Plan
) -> tuple[Any, Any]:
    """Return the start offsets of a tile's patches, (images, rows, columns), and offsets in them.

    A tile is whole maps, whole rows, or part of a row. A smaller tile at an edge therefore uses a
    prefix of the same start offsets, and an image's sums round identically in any batch.
    """
    (height, width, channels), length = shape, patch[1] * shape[2]
    max_positions = TILE_FLOATS // plan.lanes * (1 if patch[0] * length < LARGE_PATCH_FLOATS else 4)
    max_positions -= max_positions % plan.group
    columns = min(map_size[1], max_positions)
    rows = min(map_size[0], max_positions // columns)
    images = max_positions // (rows * columns) if (rows, columns) == map_size else 1
    steps = channels * np.array([height * width, stride[0] * width, stride[1]])
    row, k = np.indices((patch[0], length))
    offsets = np.stack([k, length + k * plan.group], -1) + (row * width * channels)[..., None]
    return np.tensordot(steps, np.indices((images, rows, columns)), 1), offsets.reshape(-1, 2)


@compiler.compile_loop
def _convolve_blocks(
    patches: Any, blocks: FilterBlocks, buffer: Any, correlate: int, cells: Cells, totals: Any
) -> None:
    (images, stride, corners, offsets, group), lanes = patches, buffer.shape[1]
    n_rows, n_columns = len(cells.rows), len(cells.columns)
    batch_size = len(corners) * -(-BATCH_FLOATS * len(images) // (images.size * len(corners)))
    while True:
        batch, block = divmod(
            fetch_and_increment(get_address(blocks.counter, (0,))), len(blocks.first)
        )
        if batch * batch_size >= len(images):
            return
        filters = get_address(blocks.weights, (block,)), len(offsets)
        for image in range(
            batch * batch_size, min((batch + 1) * batch_size, len(images)), len(corners)
        ):
            count = min(len(corners), len(images) - image)
            for top in range(0, n_rows, corners.shape[1]):
                height = min(corners.shape[1], n_rows - top)
                for left in range(0, n_columns, corners.shape[2]):
                    width = min(corners.shape[2], n_columns - left)
                    n = count * height * width
                    pixels = get_address(images, (image, top * stride[0], left * stride[1]))
                    patch_arguments = (
                        pixels,
                        get_address(corners, (0,)),
                        n - 1,
                        get_address(offsets, (0,)),
                    )
                    call_codelet(
                        correlate,
                        (-(-n // group), *patch_arguments, *filters, get_address(buffer, (0,))),
                    )
                    for i in range(count):
                        responses = get_address(buffer, (i * height * width,)), width * lanes
                        tile = image + i, top, left, height, width
                        pool_responses(cells, totals, blocks, block, tile, responses)
