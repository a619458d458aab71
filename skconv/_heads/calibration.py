"""Convert the scores of a ridge regression on class indicators to logits.

The logits are the scores times an inverse temperature, plus an offset for each class. Least squares
gives a rare class low scores even where it is the most probable, and nearly ignores class weights
when it can interpolate. So the offsets are a linear combination of each class's log rarity and
log weight per group.
"""

from typing import NamedTuple

import numpy as np

from skconv._utils.base import Array

INVERSE_TEMPERATURE_BOUNDS = (1.0, 400.0)
OFFSET_PRIOR_STD = 2.0  # of the offset coefficients, which few rare rows determine poorly
MAX_NEWTON_STEPS = 100  # including those that are halved; about five are typical
LOSS_TOLERANCE = 1e-12


class Calibration(NamedTuple):
    """The map from scores to logits that has the lowest log loss, and that loss."""

    inverse_temperature: float
    offsets: Array
    loss: float


def count_groups_per_class(classes: Array, group: Array) -> Array:
    """Return the number of groups in which each class occurs."""
    return np.bincount(np.unique(classes * (group.max() + 1) + group) // (group.max() + 1))


class Calibrator:
    """Calibrates held-out scores for rows with the given classes, groups and weights."""

    def __init__(self, classes: Array, group: Array, duplicate_group: Array, weight: Array) -> None:
        self.classes, self.weight = classes, weight
        self.group, self.duplicate_group = group, duplicate_group
        self.class_totals = np.bincount(classes, weight)
        counts = count_groups_per_class(classes[weight > 0], group[weight > 0])
        offset_basis = np.log([1 / self.class_totals, self.class_totals / counts])
        self.offset_basis = offset_basis - offset_basis.mean(axis=1, keepdims=True)
        # A class with one group is absent from the fit that holds it out, so it is not scored.
        self.can_hold_out = (counts > 1).sum() > 1
        self.testable_mask = counts > (1 if self.can_hold_out else 0)
        self.parameters = np.array([7.0, 0, 0])  # each call starts from the previous optimum

    def __call__(self, scores: Array, index: Array) -> Calibration:
        """Calibrate the `scores` of the rows `index`."""
        if (tested_mask := self.testable_mask[self.classes[index]]).any():
            scores, index = scores[tested_mask], index[tested_mask]
        classes, basis = self.classes[index], self.offset_basis[:, self.testable_mask]
        group_count, distinct_count = (
            np.count_nonzero(np.bincount(codes[index]))
            for codes in (self.group, self.duplicate_group)
        )
        # Each class keeps its total weight, however many of its rows were held out.
        weight = self.weight[index] / np.bincount(classes, self.weight[index])[classes]
        weight *= self.class_totals[classes]
        weight /= weight.sum()
        testable_scores = scores.T[self.testable_mask]
        labelled = np.vstack(
            [scores[np.arange(len(index)), classes], self.offset_basis[:, classes]]
        )
        uniform = np.append(testable_scores.mean(axis=0) @ weight, basis.mean(axis=1))
        # One uniform pseudo-observation keeps the logits finite if there are no errors.
        target_means = (distinct_count * labelled @ weight + uniform) / (distinct_count + 1)
        precisions = np.array([0, 1, 1]) / (OFFSET_PRIOR_STD**2 * group_count)
        objective = _LogLoss(testable_scores, weight, basis, target_means, precisions)
        self.parameters, loss = _minimize_loss(objective, self.parameters)
        return Calibration(self.parameters[0], self.parameters[1:] @ self.offset_basis, loss)


class _LogLoss(NamedTuple):
    """A convex function of the inverse temperature and the two offset coefficients.

    A logit is their product with the statistics (score, basis) of a class in a row.
    """

    scores: Array  # (classes, rows), since NumPy reduces over the first axis fastest
    weight: Array  # of the rows; sums to 1
    offset_basis: Array  # (2, classes)
    target_means: Array  # of the statistics, under the rows' target probabilities
    prior_precisions: Array  # of the parameters

    def compute_derivatives(self, parameters: Array) -> tuple[float, Array, Array]:
        """Return the loss, its gradient and its Hessian."""
        scores, weight, basis, target_means, precisions = self
        # One buffer holds the logits, then the odds, and then the odds times the scores.
        buffer = parameters[0] * scores
        buffer += (parameters[1:] @ basis)[:, None]
        buffer -= (max_logits := buffer.max(axis=0))
        totals = np.exp(buffer, out=buffer).sum(axis=0)
        row_factors = weight / totals
        # The Hessian is the mean covariance of the statistics under each row's probabilities.
        means, moments = np.empty((3, len(weight))), np.empty((3, 3))
        means[1:] = basis @ buffer / totals
        moments[1:, 1:] = basis * (buffer @ row_factors) @ basis.T
        buffer *= scores
        means[0] = buffer.sum(axis=0) / totals
        moments[0, 0] = np.einsum("ij,ij->j", buffer, scores) @ row_factors
        moments[0, 1:] = moments[1:, 0] = basis @ (buffer @ row_factors)
        penalty = precisions * parameters
        loss = (np.log(totals) + max_logits) @ weight + (penalty / 2 - target_means) @ parameters
        hessian = moments - means * weight @ means.T + np.diag(precisions)
        return loss, means @ weight - target_means + penalty, hessian


def _minimize_loss(objective: _LogLoss, parameters: Array) -> tuple[Array, float]:
    """Return the optimum and its loss, by Newton's method with backtracking.

    SciPy's bounded optimisers take several times as long, and this runs for every penalty.
    """
    loss, gradient, hessian = objective.compute_derivatives(parameters)
    step_size = 1.0
    for _ in range(MAX_NEWTON_STEPS):
        # The damping covers constant scores, for which the Hessian is singular.
        step = -np.linalg.solve(hessian + 1e-14 * np.eye(3), gradient)
        step[0] = np.clip(parameters[0] + step[0], *INVERSE_TEMPERATURE_BOUNDS) - parameters[0]
        step[1:] = -np.linalg.solve(hessian[1:, 1:], gradient[1:] + hessian[1:, 0] * step[0])
        step *= step_size
        if -gradient @ step < LOSS_TOLERANCE:
            break
        trial = objective.compute_derivatives(parameters + step)
        if trial[0] < loss:
            parameters, step_size = parameters + step, 1.0
            loss, gradient, hessian = trial
        else:
            step_size /= 2
    return parameters, loss
