"""Bilinear interpolation of maps."""

import numpy as np
from numpy.typing import NDArray

from skconv._kernels.compiler import compile_loop

type Floats = NDArray[np.float32]
# For each pixel: the index of the preceding position, and the weight of the next one.
type Neighbours = tuple[NDArray[np.intp], Floats]


def add_interpolated(out: Floats, values: Floats, rows: Neighbours, columns: Neighbours) -> None:
    """Add interpolated `values`, (rows, columns, depth), to `out`, (height, width, depth)."""
    _add_interpolated(out, values, rows, columns, np.empty_like(values[0]))


@compile_loop
def _add_interpolated(
    out: Floats, values: Floats, rows: Neighbours, columns: Neighbours, line: Floats
) -> None:
    for row in range(out.shape[0]):
        upper, lower, weight = values[rows[0][row]], values[rows[0][row] + 1], rows[1][row]
        for column in range(len(line)):
            for k in range(len(line[0])):
                line[column, k] = upper[column, k] + weight * (lower[column, k] - upper[column, k])
        for column in range(out.shape[1]):
            left, right = line[columns[0][column]], line[columns[0][column] + 1]
            target, weight = out[row, column], columns[1][column]
            for k in range(len(target)):
                target[k] += left[k] + weight * (right[k] - left[k])
