"""The input and output of the ridge solvers."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from skconv._heads.batches import compute_column_moments
from skconv._heads.calibration import count_groups_per_class
from skconv._heads.groups import as_codes, compute_sketch, group_rows
from skconv._utils.base import Array

# Maps predictions and their row indices to positive losses: one per target, or one for all
# targets. Each loss gets its own penalty.
type Loss = Callable[[Array, Array], Array]

MIN_SAMPLED_PER_CLASS = 50  # so that a sample represents rare classes
TIE_TOLERANCE = 1e-6  # a smaller relative difference between losses is rounding error
SINGLE_GROUP_SPLITS = 3  # subgroups for a class in one group; more would bias its held-out loss


class Problem(NamedTuple):
    """Minimise the weighted squared errors of `Y`, plus a penalty on the coefficients."""

    X: Array  # (rows, columns), possibly memory-mapped
    Y: Array  # (rows, targets)
    weight: Array
    mean: Array  # of the columns, weighted
    variance: Array
    group: Array  # rows of one group are held out together
    duplicate_group: Array  # shared by near duplicates
    distinct_index: Array  # shared by equal rows
    classes: Array  # all zero for regression
    order: Array  # indices of rows with positive weight, sorted by class, group and value
    n_regions: int
    alpha: float | None  # None selects it by held-out loss, if there are several groups

    def list_distinct_rows(self) -> Array:
        """Return `order` with only the first of any equal rows."""
        _, first = np.unique(self.distinct_index[self.order], return_index=True)
        return self.order[np.sort(first)]


class Solution(NamedTuple):
    """A fitted model, and its held-out predictions."""

    coef: Array  # (columns, targets)
    alpha: Array  # one for each loss
    locality: float
    predicted: Array
    held_out_index: Array  # the indices of the predicted rows
    loss: Array

    def is_better_than(self, other: Solution) -> bool:
        """Compare the geometric means of the losses, so that a noisy target does not dominate."""
        return bool(np.log(self.loss / other.loss).mean() < -TIE_TOLERANCE)

    def merge_improvements(self, trial: Solution, tolerance: float = TIE_TOLERANCE) -> Solution:
        """Take from `trial` the targets whose loss it lowers by the fraction `tolerance`."""
        improved = trial.loss < (1 - tolerance) * self.loss
        return self._replace(
            coef=np.where(improved, trial.coef, self.coef),
            alpha=np.where(improved, trial.alpha, self.alpha),
            predicted=np.where(improved, trial.predicted, self.predicted),
            loss=np.where(improved, trial.loss, self.loss),
        )


def build_problem(
    X: Array,
    Y: Array,
    weight: Array,
    classes: Array,
    groups: ArrayLike | None,
    n_regions: int,
    alpha: float | None,
) -> Problem:
    """Compute column moments, groups, and a row order independent of the input order."""
    used_index = np.flatnonzero(weight)
    user_groups = None if groups is None else as_codes(groups, "groups", len(X))[used_index]
    _, mean, variance = compute_column_moments(X, weight)
    sketch = compute_sketch(X, mean, variance)
    if len(used_index) < len(X):
        sketch = sketch[used_index]
    if user_groups is not None:
        user_groups = _make_groups_testable(user_groups, classes[used_index], sketch)
    grouping = group_rows(sketch, classes[used_index], user_groups)
    codes = np.zeros((3, len(X)), int)
    codes[:, used_index] = grouping
    group, duplicate_group, distinct_index = codes
    order = np.lexsort((weight, Y[:, 0], distinct_index, group, classes))
    order = order[weight[order] > 0]
    row_codes = group, duplicate_group, distinct_index, classes
    return Problem(X, Y, weight, mean, variance, *row_codes, order, n_regions, alpha)


def _make_groups_testable(user_groups: Array, classes: Array, sketch: Array) -> Array | None:
    """Return several groups for each class, or None if too few classes span two groups."""
    has_several_groups = count_groups_per_class(classes, user_groups) > 1
    if has_several_groups.sum() < min(2, len(has_several_groups)):
        warnings.warn(
            "The head cannot hold out these groups: it needs 2 groups, and a classifier needs 2 "
            "classes that each occur in 2 groups. It holds out rows instead, so it may be "
            "overconfident on a new group. Pass more or smaller groups.",
            stacklevel=5,
        )
        return None
    # Split a class with one group, or the penalty ignores it and it may never be predicted.
    split_index = np.unique(sketch.sum(axis=1), return_inverse=True)[1] % SINGLE_GROUP_SPLITS
    return np.where(
        has_several_groups[classes],
        user_groups,
        user_groups.max() + 1 + SINGLE_GROUP_SPLITS * classes + split_index,
    )


def sample_classes(sorted_classes: Array, count: int) -> tuple[Array, Array]:
    """Return a mask of up to `count` evenly spaced rows, and each row's sampling rate."""
    if len(sorted_classes) <= count:
        return np.ones(len(sorted_classes), bool), np.ones(len(sorted_classes))
    _, sizes = np.unique(sorted_classes, return_counts=True)
    minimums = np.minimum(sizes, min(MIN_SAMPLED_PER_CLASS, count // (2 * len(sizes))))
    surplus = sizes - minimums
    quotas = minimums + surplus * (count - minimums.sum()) / surplus.sum()
    sampling_rate = (quotas / sizes).repeat(sizes)
    return np.diff(np.floor(sampling_rate.cumsum() + 0.5), prepend=0) > 0, sampling_rate


def disable_tuning(problem: Problem) -> Problem:
    """Return the problem as a single group, which the solvers fit with a default penalty."""
    return problem._replace(group=np.zeros_like(problem.group))


def apply_locality(coef: Array, n_regions: int, locality: float) -> Array:
    """Scale the coefficients' differences between regions by `locality`, and keep their mean."""
    if locality == 1:
        return coef
    regions = coef.reshape(n_regions, -1)
    mean = regions.mean(axis=0)
    return (mean + locality * (regions - mean)).reshape(coef.shape)
