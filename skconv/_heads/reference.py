"""How typical a row is, from its distance to a bounded set of training rows.

A row's distance is the mean distance to its nearest reference rows, in a random projection. Each
reference row's distance to the other groups calibrates it, as in conformal prediction.
"""

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import assert_all_finite

from skconv._heads.batches import map_batches
from skconv._heads.groups import make_projection_signs, project_rows
from skconv._heads.problem import Problem, sample_classes
from skconv._utils.base import Array

MAX_REFERENCE_ROWS = 1000  # 2 MB at most, and enough to calibrate p-values down to 0.001
NEIGHBOR_COUNT = 3
TAIL_FRACTION = 0.1  # of the calibration distances, to which the exponential tail is fitted
MIN_TAIL_ROWS = 5
MIN_DISTANCE = 1e-6  # relative to the rows' spread; a smaller distance is float32 rounding error
CONFIDENT_P_VALUE = 0.01  # rows with a higher p-value keep their probabilities
HALVING_EXCESS = 1 / 3  # the confidence is halved this fraction beyond that p-value's distance
MIN_CONFIDENCE = 1e-6  # keeps the predicted class strictly the most probable


class ReferenceSet(NamedTuple):
    """Projected training rows, and the distances to expect from new rows."""

    mean: Array  # of the columns
    factors: Array  # for `project_rows`
    rows: Array  # projected
    neighbor_count: int
    calibration_distances: Array  # ascending
    tail_scale: float  # the p-value falls by a factor e per this distance beyond the largest

    def compute_distances(self, X: Array) -> Array:
        """Return each row's mean distance to its nearest reference rows."""
        reference_rows = self.rows.astype(np.float64)

        def compute_batch(batch: Array, _: slice) -> Array:
            assert_all_finite(batch, input_name="X")
            projected = project_rows(batch, self.mean, self.factors)
            squares = _compute_squared_distances(projected.astype(np.float64), reference_rows)
            return _average_nearest(squares, self.neighbor_count)

        return np.concatenate(list(map_batches(compute_batch, X)))

    def compute_p_values(self, distances: Array) -> Array:
        """Return conformal p-values, extrapolated below their minimum of 1 / (rows + 1)."""
        calibration = self.calibration_distances
        larger_counts = len(calibration) - np.searchsorted(calibration, distances)
        excess = np.maximum(distances - calibration[-1], 0)
        return (larger_counts + 1) / (len(calibration) + 1) * np.exp(-excess / self.tail_scale)

    def compute_threshold(self, p_value: float) -> float:
        """Return the distance beyond which the p-value is below `p_value`."""
        calibration = self.calibration_distances
        rank = p_value * (len(calibration) + 1)
        if rank > 1:
            return calibration[1 - int(np.ceil(rank))]
        return calibration[-1] - self.tail_scale * np.log(rank)

    def compute_confidence(self, distances: Any) -> Any:
        """Return 1 for typical rows, falling smoothly to 0. `distances` may be an ONNX tensor."""
        threshold = self.compute_threshold(CONFIDENT_P_VALUE)
        excess = np.maximum(distances / threshold - 1, 0) / HALVING_EXCESS
        return np.maximum(1 / (1 + excess * excess), MIN_CONFIDENCE)


def build_reference_set(problem: Problem) -> ReferenceSet:
    """Sample distinct rows of every class, and calibrate on their leave-group-out distances."""
    candidates = problem.list_distinct_rows()
    index = candidates[sample_classes(problem.classes[candidates], MAX_REFERENCE_ROWS)[0]]
    factors = make_projection_signs(len(problem.mean)) / np.sqrt(problem.variance.sum() or 1)
    batches = map_batches(
        lambda batch, _: project_rows(batch, problem.mean, factors), problem.X, index
    )
    rows = np.vstack(list(batches), dtype=np.float32)

    group = problem.group[index]
    if not np.ptp(group):
        group = np.arange(len(index))
    neighbor_count = int(np.clip(len(index) - np.bincount(group).max(), 1, NEIGHBOR_COUNT))
    exact_rows = rows.astype(np.float64)
    squares = _compute_squared_distances(exact_rows, exact_rows)
    if len(index) > 1:
        squares[group[:, None] == group] = np.inf
    distances = np.sort(_average_nearest(squares, neighbor_count)).clip(MIN_DISTANCE)
    tail = distances[-max(MIN_TAIL_ROWS, int(TAIL_FRACTION * len(distances))) :]
    # The maximum-likelihood scale of an exponential tail. With equal distances, as between two
    # rows, the second term keeps it positive.
    tail_scale = (tail - tail[0]).sum() / max(1, len(tail) - 1) + tail[0] / len(distances) ** 2
    return ReferenceSet(problem.mean, factors, rows, neighbor_count, distances, float(tail_scale))


def build_fallback_probabilities(class_prior: Array) -> Array:
    """Return the probabilities at zero confidence, with one row for each predicted class.

    They are the priors, except that the predicted class is raised to the largest prior. An extreme
    example of a rare defect therefore becomes uncertain, but is not assigned to the common class.
    """
    table = np.tile(class_prior, (len(class_prior), 1))
    np.fill_diagonal(table, class_prior.max())
    return table / table.sum(axis=1, keepdims=True)


def _compute_squared_distances(rows: Array, reference_rows: Array) -> Array:
    squares = rows @ reference_rows.T
    squares *= -2
    squares += np.einsum("ij,ij->i", rows, rows)[:, None]
    squares += np.einsum("ij,ij->i", reference_rows, reference_rows)
    return squares


def _average_nearest(squared_distances: Array, count: int) -> Array:
    squared_distances.partition(count - 1, axis=1)
    return np.sqrt(squared_distances[:, :count].clip(0)).mean(axis=1)
