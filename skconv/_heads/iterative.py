"""Iterative ridge regression for many rows, with few passes over the features.

Each pass multiplies new search directions by the Gram matrix, and the problem is solved within the
span of all directions. This converges like block conjugate gradients, and the subspace is reused
for the next penalty.
"""

import warnings
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from skconv._heads.batches import get_float_dtype, map_batches
from skconv._heads.problem import Problem, apply_locality
from skconv._utils.base import Array

MAX_PASSES = 300
PRODUCT_BATCH_VALUES = 2**23  # large, because each batch returns a full-size partial product
MAX_DIRECTIONS = 320  # before a restart, or four per target if that is more
MAX_SQUARED_MEAN_RATIO = 100  # to the variance; above it, uncentred float32 products lose precision
MAX_FLOAT64_COLUMNS = 512  # narrow matrices are cheap in float64, and may be ill-conditioned


class Preconditioner(NamedTuple):
    """An approximate Gram matrix: leading eigenpairs, and one eigenvalue for the rest."""

    eigenvectors: Array  # (columns, rank)
    values: Array
    remaining_eigenvalue: float

    def solve(self, residual: Array, alpha: Array) -> Array:
        """Return ``inv(approximate_gram + alpha * I) @ residual``."""
        eigenvectors, inverse = self.eigenvectors, 1 / (self.remaining_eigenvalue + alpha)
        coordinates = eigenvectors.T @ residual.astype(eigenvectors.dtype)
        coordinates *= 1 / (self.values[:, None] + alpha) - inverse
        return inverse * residual + eigenvectors @ coordinates


def get_product_dtype(X: Array) -> type[np.floating]:
    """Return the dtype for products with `X`."""
    return np.float64 if X.shape[1] <= MAX_FLOAT64_COLUMNS else get_float_dtype(X)


class Subspace:
    """Solves a problem with the row weights `weight`, for any penalty."""

    def __init__(
        self, problem: Problem, weight: Array, locality: float, preconditioner: Preconditioner
    ) -> None:
        self.problem, self.locality, self.preconditioner = problem, locality, preconditioner
        self.dtype = get_product_dtype(problem.X)
        self.weight = weight
        self.is_shifted = (
            np.square(problem.mean).sum() > MAX_SQUARED_MEAN_RATIO * problem.variance.sum()
        )
        self.target_mean = weight @ problem.Y / weight.sum()
        factors = weight[:, None] * np.c_[problem.Y - self.target_mean, np.ones(len(weight))]
        sums = np.zeros((factors.shape[1], problem.X.shape[1]))
        for partial_sum in map_batches(
            lambda rows, row_index: (
                factors[row_index].T.astype(self.dtype) @ self._shift_rows(rows)
            ),
            problem.X,
        ):
            sums += partial_sum
        self.mean = sums[-1] / weight.sum()  # of the shifted rows
        self.right_hand_side = self._apply_locality(sums[:-1].T)
        # Orthonormal directions, one per row, and their products with the Gram matrix.
        self.basis = self.gram_products = np.empty((0, len(self.mean)))
        self.projected = np.empty((0, 0))  # basis @ gram_products.T

    def solve(self, alpha: Array, tolerance: Array) -> Array:
        """Return the coefficients, once each target's residual has shrunk to `tolerance`."""
        rhs = self.right_hand_side
        threshold = tolerance**2 * (rhs * self.preconditioner.solve(rhs, alpha)).sum(axis=0)
        max_basis_size = max(MAX_DIRECTIONS - rhs.shape[1], 3 * rhs.shape[1])
        previous = np.empty((0, 0))
        for _ in range(MAX_PASSES):
            eigenvalues, eigenvectors = np.linalg.eigh(self.projected)
            rotated = eigenvectors.T @ (self.basis @ rhs)
            coordinates = eigenvectors @ (rotated / (eigenvalues.clip(0)[:, None] + alpha))
            coef = (coordinates.T @ self.basis).T
            residual = rhs - (coordinates.T @ self.gram_products).T - alpha * coef
            # The part within the subspace is float32 rounding error, which no step can remove.
            residual -= ((self.basis @ residual).T @ self.basis).T
            directions = self.preconditioner.solve(residual, alpha)
            unsolved = (residual * directions).sum(axis=0) > threshold
            if not unsolved.any():
                return self._apply_locality(coef)
            if len(self.basis) > max_basis_size and previous.size:
                coordinates = self._restart_basis(coordinates, previous)
            previous = coordinates
            if not self._extend_basis(directions.T[unsolved]):  # residual is rounding error
                return self._apply_locality(coef)
        warnings.warn(
            f"The ridge solver did not converge in {MAX_PASSES} steps at alpha={alpha.min():.3g}. "
            "Set a larger alpha, or standardise the features if their scales differ.",
            ConvergenceWarning,
            stacklevel=2,
        )
        return self._apply_locality(coef)

    def add_initial_guess(self, coef: Array) -> None:
        """Add the directions of coefficients that solve a similar problem."""
        self._extend_basis(apply_locality(coef, self.problem.n_regions, 1 / self.locality).T)

    def predict(self, coef: Array, index: Array) -> Array:
        """Return the predictions of `coef` for the rows `index`."""
        rounded = coef.astype(self.dtype)
        parts = map_batches(lambda rows, _: self._shift_rows(rows) @ rounded, self.problem.X, index)
        return np.vstack(list(parts)) + (self.target_mean - self.mean @ coef)

    def _restart_basis(self, coordinates: Array, previous: Array) -> Array:
        """Keep the span of the last two solutions, and return `coordinates` in the new basis.

        That span is the whole state of conjugate gradients.
        """
        previous = np.pad(previous, ((0, len(coordinates) - len(previous)), (0, 0)))
        projection = np.linalg.qr(np.hstack([coordinates, previous]))[0].T
        self.basis = projection @ self.basis
        self.gram_products = projection @ self.gram_products
        self.projected = projection @ self.projected @ projection.T
        return projection @ coordinates

    def _extend_basis(self, directions: Array) -> bool:
        """Orthogonalise and add `directions`; return whether the basis grew."""
        norms = np.linalg.norm(directions, axis=1, keepdims=True)
        new_basis = directions / np.where(norms > 0, norms, 1)
        for _ in range(2):  # the second iteration removes the rounding error of the first
            new_basis = new_basis - new_basis @ self.basis.T @ self.basis
            eigenvalues, eigenvectors = np.linalg.eigh(new_basis @ new_basis.T)
            independent = eigenvalues > 1e-12
            whitening = eigenvectors[:, independent] / np.sqrt(eigenvalues[independent])
            new_basis = whitening.T @ new_basis
        if not len(new_basis):
            return False
        gram_products = self._multiply_gram(new_basis)
        self.basis = np.vstack([self.basis, new_basis])
        self.gram_products = np.vstack([self.gram_products, gram_products])
        border = gram_products @ self.basis.T
        self.projected = np.pad(self.projected, (0, len(new_basis)))
        self.projected[-len(new_basis) :], self.projected[:, -len(new_basis) :] = border, border.T
        return True

    def _multiply_gram(self, directions: Array) -> Array:
        """Return `directions` times the Gram matrix of the centred rows, which are read once."""
        from skconv._kernels import gram  # here, to keep Numba out of `import skconv`

        coef = self._apply_locality(directions.T)
        offset = self.mean[None] @ coef
        if self.dtype == np.float32 and 1 < len(directions) <= gram.MAX_VECTORS:
            product, operands = (
                gram.compute_gram_product,
                (gram.pad_to_lanes(coef), gram.pad_to_lanes(offset)),
            )
        else:
            product, operands = _compute_gram_product, (coef.astype(self.dtype), offset)
        total = np.zeros(operands[0].shape)
        for partial_sum in map_batches(
            lambda rows, row_index: product(
                self._shift_rows(rows), self.weight[row_index], *operands
            ),
            self.problem.X,
            batch_values=PRODUCT_BATCH_VALUES,
        ):
            total += partial_sum
        return self._apply_locality(total[:, : len(directions)]).T

    def _shift_rows(self, rows: Array) -> Array:
        rows = rows.astype(self.dtype, copy=False)
        return rows - self.problem.mean.astype(self.dtype) if self.is_shifted else rows

    def _apply_locality(self, coef: Array) -> Array:
        return apply_locality(coef, self.problem.n_regions, self.locality)


def _compute_gram_product(rows: Array, weight: Array, vectors: Array, offset: Array) -> Array:
    """Compute `gram.compute_gram_product` with BLAS, for any dtype and any number of vectors."""
    return ((weight * (rows @ vectors - offset).T).astype(rows.dtype) @ rows).T
