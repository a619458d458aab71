"""Ridge regression with a Gaussian kernel, and the choice between it and the linear kernel.

The kernel is ``exp(-GAMMA * |u - v|**2)``, where u and v are centred rows of unit length. Nyström's
method turns it into one feature per landmark row, so the linear solvers apply and their cost stays
linear in the number of rows. With every row as a landmark, this is kernel ridge regression.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.linalg
from sklearn.utils import gen_batches

from skconv._heads.batches import compute_column_moments, get_float_dtype, map_batches
from skconv._heads.problem import Loss, Problem, Solution
from skconv._heads.solver import solve_ridge
from skconv._utils.base import Array
from skconv._utils.memory import store_rows
from skconv._utils.threads import limit_blas_threads

GAMMA = 0.6  # on unit rows the best value hardly depends on the data set or on the row count
MAX_LANDMARKS = 3000  # bounds the model's size, and the time to predict a row
MAX_AUTO_COLUMNS = 8192  # with more, the landmarks would take over 100 MB
JITTER = 1e-4  # added to the landmarks' kernel matrix, so that its factor is stable in float32
BATCH_ROWS = 2048  # large, so that BLAS can use all threads
# In a smaller fit, the BLAS threads of NumPy and of SciPy mostly spin on each other's cores.
MIN_THREADED_OPERATIONS = 1e10
MAX_FEATURE_BYTES = 2**29  # larger Nyström features are memory-mapped from a temporary file


class Model(NamedTuple):
    """The fitted function ``features @ solution.coef + intercept``.

    The features are the rows themselves if `landmarks` is None, and else their kernel values.
    """

    solution: Solution
    intercept: Array
    landmarks: Array | None = None


def fit_model(problem: Problem, loss: Loss, kernel: str) -> Model:
    """Fit with the given `kernel`. "auto" selects the one with the lower held-out `loss`."""
    row_count, column_count = problem.X.shape
    operations = row_count**2 * (column_count + 10 * row_count)  # a kernel and its eigenvectors
    with limit_blas_threads() if operations < MIN_THREADED_OPERATIONS else contextlib.nullcontext():
        return _select_model(problem, loss, kernel)


def _select_model(problem: Problem, loss: Loss, kernel: str) -> Model:
    solution = solve_ridge(problem, loss)
    linear = Model(solution, _compute_intercept(problem, solution))
    # A numeric alpha has a different scale for each kernel, and regions are a linear prior.
    can_select = (
        problem.alpha is None
        and problem.n_regions == 1
        and problem.X.shape[1] <= MAX_AUTO_COLUMNS
        and problem.group.any()
    )
    if kernel == "linear" or (kernel == "auto" and not can_select):
        return linear
    gaussian = _fit_gaussian_model(problem, loss, _select_landmarks(problem, linear))
    return gaussian if kernel == "rbf" or gaussian.solution.is_better_than(solution) else linear


def normalize_rows(rows: Array, center: Array) -> Array:
    """Return `rows` minus `center`, scaled to unit length. A zero row stays zero."""
    centered = rows - center.astype(rows.dtype)
    norms = np.sqrt(np.einsum("ij,ij->i", centered, centered, dtype=np.float64))
    centered /= np.where(norms > 0, norms, 1).astype(rows.dtype)[:, None]
    return centered


def compute_gaussian_kernel(unit_rows: Array, landmarks: Array) -> Array:
    """Return the kernel values, (rows, landmarks)."""
    exponents = unit_rows @ landmarks.T - 1
    exponents *= 2 * GAMMA
    return np.exp(exponents, out=exponents)


def _compute_intercept(problem: Problem, solution: Solution) -> Array:
    return np.average(problem.Y, 0, problem.weight) - problem.mean @ solution.coef


def _select_landmarks(problem: Problem, linear: Model) -> Array:
    """Return the indices of at most `MAX_LANDMARKS` distinct rows.

    Half are the rows that the `linear` model fits worst, which lie near the decision boundaries.
    The others are evenly spaced, so that noisy labels cannot take every landmark.
    """
    candidates = problem.list_distinct_rows()
    if len(candidates) <= MAX_LANDMARKS:
        return candidates
    coef = linear.solution.coef
    fitted = np.vstack(list(map_batches(lambda rows, _: rows @ coef, problem.X, candidates)))
    residuals = problem.Y[candidates] - fitted - linear.intercept
    squares = np.square(residuals)
    errors = (squares / np.maximum(squares.mean(axis=0), np.finfo(float).tiny)).sum(axis=1)
    worst = np.argsort(-errors, kind="stable")[: MAX_LANDMARKS // 2]
    remaining = np.delete(candidates, worst)
    spaced = np.linspace(0, len(remaining) - 1, MAX_LANDMARKS - len(worst)).astype(int)
    return np.r_[candidates[worst], remaining[spaced]]


def _fit_gaussian_model(problem: Problem, loss: Loss, landmark_index: Array) -> Model:
    X, dtype = problem.X, get_float_dtype(problem.X)
    landmarks = normalize_rows(np.asarray(X[landmark_index], dtype), problem.mean)
    factor = _factorize_kernel(landmarks.astype(np.float64)).astype(dtype)

    def iter_feature_batches() -> Iterator[Array]:
        for batch in gen_batches(len(X), BATCH_ROWS):
            unit_rows = normalize_rows(np.asarray(X[batch], dtype), problem.mean)
            values = compute_gaussian_kernel(unit_rows, landmarks)
            yield scipy.linalg.solve_triangular(factor, values.T, lower=True, overwrite_b=True).T

    features = store_rows(iter_feature_batches(), len(X), 'Set kernel="linear".', MAX_FEATURE_BYTES)
    _, mean, variance = compute_column_moments(features, problem.weight)
    problem = problem._replace(X=features, mean=mean, variance=variance, n_regions=1)
    solution = solve_ridge(problem, loss)
    dual_coef = scipy.linalg.solve_triangular(factor, solution.coef, lower=True, trans="T")
    intercept = _compute_intercept(problem, solution)
    return Model(solution._replace(coef=dual_coef), intercept, landmarks)


def _factorize_kernel(landmarks: Array) -> Array:
    """Return the lower Cholesky factor of the landmarks' kernel matrix."""
    matrix = compute_gaussian_kernel(landmarks, landmarks)
    matrix[np.diag_indices_from(matrix)] += JITTER
    return scipy.linalg.cholesky(matrix.T, lower=True, overwrite_a=True)
