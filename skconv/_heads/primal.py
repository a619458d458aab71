"""Exact ridge regression on many rows of a few thousand columns, from their Gram matrix.

One eigendecomposition serves every penalty and every target, whatever the conditioning.
"""

import numpy as np
from sklearn.utils import gen_batches

from skconv._heads.exact import EIGENVALUE_TOLERANCE, LeaveGroupOut, search_penalties
from skconv._heads.problem import Loss, Problem, Solution
from skconv._utils.base import Array

BATCH_ROWS = 2048  # converted to float64 at a time


def solve_primal(problem: Problem, loss: Loss, held_out_index: Array) -> Solution:
    """Fit all rows, with the penalties of the lowest leave-group-out loss on `held_out_index`.

    Those rows must be whole groups.
    """
    X, Y, weight = problem.X, problem.Y, problem.weight
    sqrt_weight = np.sqrt(weight)[:, None]
    targets = (Y - np.average(Y, 0, weight)) * sqrt_weight

    def center_rows(index: Array | slice) -> Array:
        rows = X[index] - problem.mean
        rows *= sqrt_weight[index]
        return rows

    gram, moments = np.zeros((X.shape[1], X.shape[1])), np.zeros((X.shape[1], Y.shape[1]))
    for batch in gen_batches(len(X), BATCH_ROWS):
        rows = center_rows(batch)
        gram += rows.T @ rows
        moments += rows.T @ targets[batch]
    values, eigenvectors = np.linalg.eigh(gram)
    values[values < EIGENVALUE_TOLERANCE * values[-1]] = 0
    projected = (values > 0)[:, None] * (eigenvectors.T @ moments)
    basis, root = center_rows(held_out_index) @ eigenvectors, sqrt_weight[held_out_index]
    leave_out = LeaveGroupOut(problem.group[held_out_index], basis, root / np.sqrt(weight.sum()))

    def evaluate_penalty(alpha: float) -> Solution:
        coef = projected / (values + alpha)[:, None]  # in the eigenbasis
        residual = leave_out(targets[held_out_index] - basis @ coef, -1 / (values + alpha), 1)
        predicted = Y[held_out_index] - residual / root
        losses = loss(predicted, held_out_index)
        return Solution(coef, np.full(len(losses), alpha), 1.0, predicted, held_out_index, losses)

    solution = search_penalties(problem, problem.order, values.sum(), evaluate_penalty)
    return solution._replace(coef=eigenvectors @ solution.coef)
