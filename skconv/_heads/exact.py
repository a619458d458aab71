"""Exact ridge regression on a few thousand rows, by eigendecomposition of their kernel matrix.

With the hat matrix H and the residuals r, a model that is fitted without the group g has the
residuals ``inv(I - H[g, g]) @ r[g]`` on that group, so one decomposition serves every penalty.
"""

import contextlib
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np
from sklearn.utils import gen_batches

from skconv._heads.problem import Loss, Problem, Solution, apply_locality
from skconv._utils.base import Array
from skconv._utils.threads import count_free_cores, limit_blas_threads, map_in_threads

PENALTIES = np.logspace(3, -6, 28)  # relative to the mean sum of squared norms per group
COARSE_STEP = 3  # every third penalty is evaluated, and then the neighbours of the best
LOCALITIES = (1.0, 0.5, 0.2, 0.05)
EIGENVALUE_TOLERANCE = 1e-14  # relative to the largest; smaller ones are rounding errors
BATCH_COLUMNS = 2048  # converted to float64 at a time


class Eigendecomposition(NamedTuple):
    """The eigenvalues of a kernel, in ascending order, and its eigenvectors."""

    values: Array
    eigenvectors: Array


class Sample:
    """A subset of rows, centred and multiplied by the square roots of their weights."""

    def __init__(self, problem: Problem, index: Array, weight: Array) -> None:
        self.problem, self.index, self.weight = problem, index, weight
        self.sqrt_weight = np.sqrt(weight)[:, None]

    def center_and_weight(self, values: Array) -> Array:
        """Return a float64 copy of `values`, which has a row for each row of the sample."""
        values = values - values[0].astype(np.float64)  # a constant column becomes exactly zero
        values -= self.weight @ values / self.weight.sum()
        values *= self.sqrt_weight
        return values

    def compute_kernels(self) -> tuple[Array, Array]:
        """Return the linear kernel matrix, and its component from the means over regions."""
        X, row_count, n_regions = self.problem.X, len(self.index), self.problem.n_regions
        regions = X.reshape(len(X), n_regions, -1)
        full_kernel, shared_kernel = np.zeros((2, row_count, row_count))
        for columns in gen_batches(regions.shape[2], max(1, BATCH_COLUMNS // n_regions)):
            rows = self.center_and_weight(regions[self.index, :, columns].reshape(row_count, -1))
            full_kernel += rows @ rows.T
            if n_regions > 1:
                sums = rows.reshape(row_count, n_regions, -1).sum(axis=1)
                shared_kernel += sums @ sums.T / n_regions
        return full_kernel, shared_kernel

    def multiply_transposed(self, factors: Array, dtype: type = np.float64) -> Array:
        """Return ``rows.T @ factors``."""
        X = self.problem.X
        result: Array = np.empty((X.shape[1], factors.shape[1]), dtype)
        for columns in gen_batches(X.shape[1], BATCH_COLUMNS):
            result[columns] = self.center_and_weight(X[self.index, columns]).T @ factors
        return result


def solve_exactly(sample: Sample, loss: Loss) -> tuple[Solution, Eigendecomposition]:
    """Fit the sample with the penalties and locality of the lowest leave-group-out loss."""
    n_regions = sample.problem.n_regions
    full_kernel, shared_kernel = sample.compute_kernels()

    def decompose_kernel(locality: float) -> Eigendecomposition:
        kernel = shared_kernel + locality**2 * (full_kernel - shared_kernel)
        values, eigenvectors = np.linalg.eigh(kernel)
        values[values < EIGENVALUE_TOLERANCE * values[-1]] = 0
        return Eigendecomposition(values, eigenvectors)

    localities = LOCALITIES if n_regions > 1 else LOCALITIES[:1]
    # LAPACK gains little from threads, so two kernels are decomposed at once, on one thread each.
    thread_count = min(2, len(localities), count_free_cores())
    decompositions = map_in_threads(decompose_kernel, localities, thread_count)
    limit = limit_blas_threads() if thread_count > 1 else contextlib.nullcontext()
    with limit, contextlib.closing(decompositions):
        decomposition = next(decompositions)
        dual = _solve_dual(sample, loss, decomposition, localities[0])
        for locality, trial_decomposition in zip(localities[1:], decompositions, strict=True):
            trial = _solve_dual(sample, loss, trial_decomposition, locality)
            if not trial.is_better_than(dual):
                break
            dual, decomposition = trial, trial_decomposition
    coef = apply_locality(sample.multiply_transposed(dual.coef), n_regions, dual.locality**2)
    return dual._replace(coef=coef), decomposition


def _solve_dual(
    sample: Sample, loss: Loss, decomposition: Eigendecomposition, locality: float
) -> Solution:
    """Return the dual coefficients at the best of `PENALTIES` for each loss."""
    problem, (values, eigenvectors) = sample.problem, decomposition
    Y = problem.Y[sample.index]
    projected = eigenvectors.T @ sample.center_and_weight(Y)
    constant = sample.sqrt_weight / np.linalg.norm(sample.sqrt_weight)
    leave_out = LeaveGroupOut(problem.group[sample.index], eigenvectors, constant)

    def evaluate_penalty(alpha: float) -> Solution:
        shrinkage = alpha / (values + alpha)
        residual = eigenvectors @ (shrinkage[:, None] * projected)
        predicted = Y - leave_out(residual, shrinkage, 0) / sample.sqrt_weight
        losses = loss(predicted, sample.index)
        alphas = np.full(len(losses), alpha)
        return Solution(residual / alpha, alphas, locality, predicted, sample.index, losses)

    return search_penalties(problem, sample.index, values.sum(), evaluate_penalty)


def search_penalties(
    problem: Problem, index: Array, trace: float, evaluate_penalty: Callable[[float], Solution]
) -> Solution:
    """Return the best solution for each loss. `trace` is that of the kernel of the rows `index`."""
    if problem.alpha is not None:
        return evaluate_penalty(problem.alpha)
    if (group_count := len(np.unique(problem.group[index]))) == 1:
        # With one image per class, the squared norm per image did best on three sets of tiles.
        return evaluate_penalty(trace / len(np.unique(problem.duplicate_group[index])) or 1)
    alphas = PENALTIES * (trace / group_count or 1)
    best = reduce(Solution.merge_improvements, map(evaluate_penalty, alphas[::COARSE_STEP]))
    distances = abs(np.arange(len(alphas))[:, None] - np.flatnonzero(np.isin(alphas, best.alpha)))
    neighbours = alphas[((distances > 0) & (distances < COARSE_STEP)).any(axis=1)]
    return reduce(Solution.merge_improvements, map(evaluate_penalty, neighbours), best)


def _list_groups_by_size(group: Array) -> list[Array]:
    """Return one array of row indices, (groups, size), for each distinct group size."""
    sizes = np.bincount(group)[group]
    order = np.argsort(group, kind="stable")
    return [order[sizes[order] == size].reshape(-1, size) for size in np.unique(sizes)]


class LeaveGroupOut:
    """Converts training residuals to leave-one-group-out residuals.

    ``I - H = diagonal * I + basis @ diag(factors) @ basis.T - constant @ constant.T``, where the
    last term accounts for the intercept.
    """

    def __init__(self, group: Array, basis: Array, constant: Array) -> None:
        group_rows = _list_groups_by_size(group)
        # A single group cannot be left out, so it keeps its training residuals.
        self.parts = [(rows, basis[rows], constant[rows]) for rows in group_rows if np.ptp(group)]

    def __call__(self, residual: Array, factors: Array, diagonal: float) -> Array:
        result = residual.copy()
        for rows, basis, constant in self.parts:
            operator = diagonal * np.eye(rows.shape[1]) - constant * constant.mT
            if rows.shape[1] == 1:  # the usual case, which needs no temporary copy and no solver
                operator[:, 0] += np.einsum("gik,k,gik->gi", basis, factors, basis)
                result[rows] /= operator
            else:
                operator += basis * factors @ basis.mT
                result[rows] = np.linalg.solve(operator, residual[rows])
        return result
