"""Pack filters into blocks, with one filter per SIMD lane."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skconv._kernels import compiler
from skconv._kernels.bank import FilterBank, Pair
from skconv._kernels.planning import Plan
from skconv._kernels.symmetry import GROUP_ORDER


class FilterBlocks(NamedTuple):
    """Blocks of filters. The last overlaps the previous one, so that it has no unused lanes."""

    weights: NDArray[np.float32]  # (blocks, height, width, channels, lanes)
    bias: NDArray[np.float32]  # (blocks, lanes), minus the threshold
    first: NDArray[np.int64]  # (blocks,): the filter in the first lane
    counter: NDArray[np.int64]  # (1,): atomic counter from which threads take blocks


def pack_filter_blocks(bank: FilterBank, plan: Plan, stride: Pair) -> FilterBlocks:
    """Return the bank's filter blocks. A tiled `plan` moves each `stride` into the channels.

    They are cached on the bank, since packing takes as long as convolving a small image.
    """
    lanes, stride, count = plan.lanes, stride if plan.schemes else (1, 1), len(bank.filters)
    if (key := (lanes, stride, plan.uses_group_spectra)) not in bank.packed:
        first = np.arange(0, count, lanes).clip(max=max(0, count - lanes))
        indices = np.add.outer(first, range(lanes)).clip(max=count - 1)
        bias = (bank.bias[indices] - bank.threshold).astype(np.float32)
        filters = _move_stride_to_channels(bank.filters, stride)
        if plan.uses_group_spectra and (spectra := bank.group_spectra):  # one orbit per lane
            filters, indices = spectra.weights[:, None], indices[:, ::GROUP_ORDER] // GROUP_ORDER
        weights = compiler.allocate_aligned(len(first), *filters.shape[1:], indices.shape[1])
        for block, members in zip(weights, indices, strict=True):
            block[:] = filters[members].transpose(1, 2, 3, 0)
        bank.packed[key] = weights, bias, first
    return FilterBlocks._make([*bank.packed[key], np.zeros(1, np.int64)])


def _move_stride_to_channels(x: NDArray[np.float32], stride: Pair) -> NDArray[np.float32]:
    if stride == (1, 1):
        return x
    n, height, width, channels = x.shape
    shape = n, -(-height // stride[0]), -(-width // stride[1])
    moved = np.zeros((*shape, *stride, channels), x.dtype)
    for row, column in np.ndindex(stride):
        phase = x[:, row :: stride[0], column :: stride[1]]
        moved[:, : phase.shape[1], : phase.shape[2], row, column] = phase
    return moved.reshape(*shape, -1)
