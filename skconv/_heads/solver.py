"""Ridge regression with penalty selection, on any number of rows.

Few rows are solved exactly in the dual, and few columns in the primal. Otherwise an exact solution
for a sample of the rows provides the locality, an initial penalty and a preconditioner for the
iterative solver, and cross-validation on all rows refines the penalty.
"""

import numpy as np

from skconv._heads.exact import BATCH_COLUMNS, PENALTIES, Eigendecomposition, Sample, solve_exactly
from skconv._heads.groups import SKETCH_COLUMNS, rank_rarest_classes
from skconv._heads.iterative import MAX_DIRECTIONS, Preconditioner, Subspace, get_product_dtype
from skconv._heads.primal import solve_primal
from skconv._heads.problem import Loss, Problem, Solution, apply_locality, sample_classes
from skconv._utils.base import Array

EXACT_ROWS = 2000  # an eigendecomposition of this size takes a second
# Beyond this many targets, the iterative solver's time is quadratic in them, so proportionally more
# rows are solved exactly, up to a ratio to `EXACT_ROWS` that bounds the memory.
MANY_TARGETS, MAX_EXACT_RATIO = MAX_DIRECTIONS // 4, 2.25
# The primal solver's time is cubic in the columns, and the iterative one's grows with the targets.
MAX_PRIMAL_COLUMNS = 3000
PRIMAL_BASE_COLUMNS, PRIMAL_COLUMNS_PER_TARGET = 1024, 20
MAX_HELD_OUT_RATIO = 3  # of the primal solver's held-out rows to `EXACT_ROWS`; bounds its memory
FOLD_COUNT = 5
MIN_HELD_OUT_GROUPS = 2000  # folds are added until they contain this many groups
MIN_HELD_OUT_RARE_ROWS = 100  # and this many rows of rare classes
RARE_CLASS_RATIO = 1 / 3  # relative to the mean class size
PRECONDITIONER_RANK = 512
PENALTY_STEP = 2.0
MIN_LOSS_IMPROVEMENT = 1e-3  # relative, for another step of the penalty
TOLERANCE = 0.03  # relative to the held-out error; a lower value does not change the accuracy
FOLD_TOLERANCE_FACTOR = 2.0  # folds are solved less precisely than the final model
LARGE_MATRIX_VALUES = 2**28  # a smaller matrix is solved more precisely, since passes are cheap


def estimate_working_bytes(n_rows: int, n_columns: int, n_targets: int) -> int:
    """Return an upper bound on the memory of `solve_ridge`, excluding the features."""
    sample_size = _choose_sample_size(n_rows, n_targets)
    values = (
        14 * sample_size * sample_size
        + 2 * sample_size * min(n_columns, BATCH_COLUMNS)
        + 8 * (n_rows + n_columns) * n_targets
    )
    values += n_rows * min(n_columns, SKETCH_COLUMNS)
    if n_rows > sample_size:
        directions = min(n_columns, max(MAX_DIRECTIONS, 4 * n_targets))
        values += n_columns * (
            min(n_columns, PRECONDITIONER_RANK) + (2 * FOLD_COUNT + 2) * directions
        )
    if n_rows > EXACT_ROWS and n_columns <= MAX_PRIMAL_COLUMNS:
        values += 3 * n_columns * (n_columns + MAX_HELD_OUT_RATIO * EXACT_ROWS)
    return 8 * values


def solve_ridge(problem: Problem, loss: Loss) -> Solution:
    """Fit all rows, with the penalty and the locality that minimise the loss on held-out groups."""
    sample = _draw_sample(problem)
    held_out_index = problem.order
    if len(held_out_index) > MAX_HELD_OUT_RATIO * EXACT_ROWS:
        sampled_groups = problem.group[sample.index]
        held_out_index = held_out_index[np.isin(problem.group[held_out_index], sampled_groups)]
    if _can_solve_primal(problem, held_out_index):
        return solve_primal(problem, loss, held_out_index)
    solution, decomposition = solve_exactly(sample, loss)
    if len(sample.index) == len(problem.order):
        return solution
    preconditioner = _build_preconditioner(sample, decomposition, solution.locality)
    del decomposition
    # If the sample is larger than the training set of a fold, its penalty is the better estimate.
    if len(sample.index) < (1 - 1 / FOLD_COUNT) * len(problem.order) and problem.group.any():
        solution = _tune_penalty(problem, loss, solution, preconditioner)
    subspace = Subspace(problem, problem.weight, solution.locality, preconditioner)
    subspace.add_initial_guess(solution.coef)
    return solution._replace(
        coef=subspace.solve(solution.alpha, _compute_tolerance(problem, solution))
    )


def _can_solve_primal(problem: Problem, held_out_index: Array) -> bool:
    """Return whether `solve_primal` is faster, and the groups are small enough to leave out."""
    max_columns = PRIMAL_BASE_COLUMNS + PRIMAL_COLUMNS_PER_TARGET * problem.Y.shape[1]
    return (
        len(problem.order) > EXACT_ROWS
        and problem.X.shape[1] <= min(max_columns, MAX_PRIMAL_COLUMNS)
        and problem.n_regions == 1
        and len(held_out_index) <= MAX_HELD_OUT_RATIO * EXACT_ROWS
        and np.square(np.bincount(problem.group[held_out_index])).sum() <= EXACT_ROWS**2
    )


def _compute_tolerance(problem: Problem, reference: Solution) -> Array:
    """Return the relative tolerance for each target, proportional to its held-out error."""
    Y = problem.Y[reference.held_out_index]
    error, deviation = (reference.predicted - Y).std(axis=0), Y.std(axis=0)
    noise = np.divide(error, deviation, out=np.ones_like(error), where=deviation > 0)
    return TOLERANCE * noise.clip(1e-3, 1) * np.clip(problem.X.size / LARGE_MATRIX_VALUES, 0.03, 1)


def _choose_sample_size(n_rows: int, n_targets: int) -> int:
    """Return the number of rows to solve exactly."""
    ratio = np.clip(n_targets / MANY_TARGETS, 1, MAX_EXACT_RATIO)
    return n_rows if n_rows <= ratio * EXACT_ROWS else EXACT_ROWS


def _draw_sample(problem: Problem) -> Sample:
    """Take evenly spaced rows of each class, weighted to keep the class proportions."""
    order, size = problem.order, _choose_sample_size(len(problem.order), problem.Y.shape[1])
    sampled_mask, sampling_rate = sample_classes(problem.classes[order], size)
    weight = problem.weight[order] / sampling_rate * (size / len(order))
    return Sample(problem, order[sampled_mask], weight[sampled_mask])


def _build_preconditioner(
    sample: Sample, decomposition: Eigendecomposition, locality: float
) -> Preconditioner:
    """Estimate the Gram matrix of all rows from the sample."""
    problem, values = sample.problem, decomposition.values
    leading = np.flatnonzero(values > 1e-10 * values[-1])[-PRECONDITIONER_RANK:]
    eigenvectors = sample.multiply_transposed(
        decomposition.eigenvectors[:, leading] / np.sqrt(values[leading]),
        get_product_dtype(problem.X),
    )
    values = values[leading] * problem.weight.sum() / sample.weight.sum()
    remaining_eigenvalue = values[0] if len(values) else 0
    return Preconditioner(
        apply_locality(eigenvectors, problem.n_regions, locality), values, remaining_eigenvalue
    )


def _assign_held_out_folds(problem: Problem) -> list[Array]:
    """Assign the groups of each class to folds in rotation, and return the folds to use."""
    order = problem.order
    group, classes = problem.group[order], problem.classes[order]
    sizes = np.bincount(classes)
    fold = (
        np.argsort(np.argsort(rank_rarest_classes(group, classes), kind="stable"))[group]
        % FOLD_COUNT
    )
    rare_mask = sizes[classes] < RARE_CLASS_RATIO * sizes.mean()
    for count in range(1, fold.max() + 2):
        held_out = fold < count
        has_min_rare_rows = rare_mask[held_out].sum() >= min(
            MIN_HELD_OUT_RARE_ROWS, int(rare_mask.sum())
        )
        if has_min_rare_rows and len(np.unique(group[held_out])) >= MIN_HELD_OUT_GROUPS:
            break
    return [np.sort(order[fold == number]) for number in range(count)]


def _tune_penalty(
    problem: Problem, loss: Loss, initial: Solution, preconditioner: Preconditioner
) -> Solution:
    """Step each penalty away from `initial.alpha` while its held-out loss decreases."""
    folds = _assign_held_out_folds(problem)
    held_out, subspaces = np.concatenate(folds), []
    for fold in folds:
        weight = problem.weight.copy()
        weight[fold] = 0
        subspaces.append(Subspace(problem, weight, initial.locality, preconditioner))

    def evaluate_penalty(alpha: Array, reference: Solution) -> Solution:
        tolerance = FOLD_TOLERANCE_FACTOR * _compute_tolerance(problem, reference)
        coefs = [subspace.solve(alpha, tolerance) for subspace in subspaces]
        predicted = np.vstack(list(map(Subspace.predict, subspaces, coefs, folds, strict=True)))
        losses = loss(predicted, held_out)
        return Solution(np.mean(coefs, 0), alpha, initial.locality, predicted, held_out, losses)

    best = evaluate_penalty(initial.alpha, initial)
    for factor in (1 / PENALTY_STEP, PENALTY_STEP) if problem.alpha is None else ():
        active = best.alpha == initial.alpha
        for _ in PENALTIES:
            if not active.any():
                break
            alpha = np.where(active, factor * best.alpha, best.alpha)
            best = best.merge_improvements(evaluate_penalty(alpha, best), MIN_LOSS_IMPROVEMENT)
            active &= best.alpha == alpha
    return best
