"""The product of a Gram matrix and a few vectors, in one pass over the rows.

BLAS would first copy the rows into its own layout, twice, which takes longer than the products.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from skconv._kernels import compiler
from skconv._kernels.simd import Emitter, Index, call_codelet, compile_codelet, get_address

type Array = NDArray[Any]

MAX_VECTORS = 16  # one per lane; with more, BLAS amortises its copies
N_ACCUMULATORS = 12  # registers that hold scores


def compute_gram_product(rows: Array, weight: Array, vectors: Array, offset: Array) -> Array:
    """Return ``rows.T @ (weight * (rows @ vectors - offset))`` in float32, one `weight` per row.

    `vectors` and `offset` must be padded by `pad_to_lanes`, and the result has their width.
    """
    width = vectors.shape[1]
    group = N_ACCUMULATORS * compiler.LANES // width
    padded = np.zeros(len(rows) + group, np.float32)  # the last group repeats a row with weight 0
    padded[: len(rows)] = weight
    out = compiler.allocate_zeros(*vectors.shape)
    product = _accumulate_gram_product(width, group=group)
    _multiply_row_groups(product, group, np.ascontiguousarray(rows), padded, vectors, offset, out)
    return out


def pad_to_lanes(matrix: Array) -> Array:
    """Return `matrix` in float32, with zero columns up to a whole number of registers."""
    padded = compiler.allocate_zeros(
        len(matrix), -(-matrix.shape[1] // compiler.LANES) * compiler.LANES
    )
    padded[:, : matrix.shape[1]] = matrix
    return padded


@compile_codelet
def _accumulate_gram_product(
    e: Emitter,
    rows: Index,
    last: Index,
    n_columns: Index,
    weight: Index,
    vectors: Index,
    offset: Index,
    out: Index,
    *,
    group: int,
) -> None:
    starts = [Index(e.builder, row).select_if("<", last) * n_columns for row in range(group)]
    scores: list[Any] = [0] * group
    with e.emit_loop(n_columns, scores) as column:
        vector = e.load_vector(vectors, column * e.width)
        for row, start in enumerate(starts):
            scores[row] += e.broadcast_scalar(rows, start + column) * vector
    scores = [
        (z - e.load_vector(offset, 0)) * e.broadcast_scalar(weight, row)
        for row, z in enumerate(scores)
    ]
    for score in scores:
        score.parts  # noqa: B018  (vectors are lazy, and these belong before the loop)
    with e.emit_loop(n_columns) as column:
        total = e.load_vector(out, column * e.width)
        for score, start in zip(scores, starts, strict=True):
            total += e.broadcast_scalar(rows, start + column) * score
        e.store_vector(out, column * e.width, total)


@compiler.compile_loop
def _multiply_row_groups(
    product: int, group: int, rows: Any, weight: Any, vectors: Any, offset: Any, out: Any
) -> None:
    shared_arguments = get_address(vectors, (0,)), get_address(offset, (0,)), get_address(out, (0,))
    for first in range(0, len(rows), group):
        group_arguments = (
            get_address(rows, (first,)),
            len(rows) - first - 1,
            rows.shape[1],
            get_address(weight, (first,)),
        )
        call_codelet(product, (*group_arguments, *shared_arguments))
