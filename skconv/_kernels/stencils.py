"""Compiled loops for the fixed features of a pyramid level.

Arrays are contiguous (planes, rows, columns), so that the loops over columns are vectorised.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from skconv._kernels.backprop import jit_inline
from skconv._kernels.compiler import compile_loop

type Array = NDArray[Any]

HALF = np.float32(0.5)


@compile_loop
def convolve_separable(planes: Array, kernel: Array, line: Array, out: Array) -> None:
    """Write the valid convolution with a symmetric `kernel` of odd length on both axes.

    `line` is a buffer for one row.
    """
    radius = len(kernel) // 2
    for plane in range(len(out)):
        for row in range(out.shape[1]):
            source, target = planes[plane, row:], out[plane, row]
            _write_scaled(source[radius], kernel[radius], line)
            for tap in range(radius):
                _add_pair(source[tap], source[2 * radius - tap], kernel[tap], line)
            _write_scaled(line[radius:], kernel[radius], target)
            for tap in range(radius):
                _add_pair(line[tap:], line[2 * radius - tap :], kernel[tap], target)


@jit_inline
def _write_scaled(values: Array, weight: Any, out: Array) -> None:
    for index in range(len(out)):
        out[index] = weight * values[index]


@jit_inline
def _add_pair(first: Array, second: Array, weight: Any, out: Array) -> None:
    for index in range(len(out)):
        out[index] += weight * (first[index] + second[index])


@compile_loop
def write_invariants(planes: Array, gradient_norm: Array, larger: Array, smaller: Array) -> None:
    """Write the gradient norm and the Hessian eigenvalues, without two pixels on every side.

    Each difference spans two pixels.
    """
    for plane in range(len(planes)):
        for row in range(larger.shape[1]):
            x = planes[plane, row:]
            for column in range(larger.shape[2]):
                dy, dx = x[3, column + 2] - x[1, column + 2], x[2, column + 3] - x[2, column + 1]
                gradient_norm[plane, row, column] = np.sqrt(dy * dy + dx * dx)
            for column in range(larger.shape[2]):
                center = x[2, column + 2]
                dyy = (x[4, column + 2] - center) - (center - x[0, column + 2])
                dxx = (x[2, column + 4] - center) - (center - x[2, column])
                dxy = (x[3, column + 3] - x[1, column + 3]) - (x[3, column + 1] - x[1, column + 1])
                mean = (dyy + dxx) * HALF
                half_gap = np.sqrt((dyy - mean) * (dyy - mean) + dxy * dxy)
                larger[plane, row, column] = mean + half_gap
                smaller[plane, row, column] = mean - half_gap


@compile_loop
def add_ramps(plane: Array, knots: Array, slopes: Array, out: Array) -> None:
    """Add the piecewise linear function of `plane` that has `slopes` between ascending `knots`."""
    for row in range(len(plane)):
        source, target = plane[row], out[row]
        for index in range(len(slopes)):
            low, high, slope = knots[index], knots[index + 1], slopes[index]
            for column in range(len(target)):
                target[column] += (min(max(source[column], low), high) - low) * slope
