"""The covariance of patches, for the whitener and the autoencoder."""

import contextlib

import numpy as np
from sklearn.utils import gen_batches

from skconv._utils.base import Array
from skconv._utils.threads import count_free_cores, limit_blas_threads, map_in_threads

BATCH_ROWS = 2048  # fixed, so that the sum does not depend on the thread count


def compute_mean_and_covariance(X: Array) -> tuple[Array, Array]:
    """Return the mean row and the covariance in float64, divided by the number of rows."""
    mean = X.mean(axis=0, dtype=np.float64)

    def compute_scatter(rows: slice) -> Array:
        centered = X[rows] - mean
        return centered.T @ centered

    # Each thread holds a few full results, so a very wide product uses BLAS's threads instead.
    threads = count_free_cores() if X.shape[1] <= BATCH_ROWS else 1
    covariance = np.zeros((len(mean), len(mean)))
    with limit_blas_threads() if threads > 1 else contextlib.nullcontext():
        for part in map_in_threads(compute_scatter, gen_batches(len(X), BATCH_ROWS), threads):
            covariance += part
    return mean, covariance / len(X)
