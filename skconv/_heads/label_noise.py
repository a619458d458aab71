"""The posterior probability that a label is wrong, given its held-out prediction.

A label follows its prediction with probability 1 - rate, and is otherwise independent of its image.
The rate is estimated from the data.
"""

from collections.abc import Callable

import numpy as np
import scipy.optimize
import scipy.stats
from scipy.special import expit, log_softmax

from skconv._heads.calibration import count_groups_per_class
from skconv._utils.base import Array

PRIOR_ERROR_COUNT, PRIOR_CORRECT_COUNT = 1, 19  # pseudo-observations for the rate
MAX_INVERSE_TEMPERATURE = 30  # the scores of a class range from about 0 to 1
RESIDUAL_DEGREES = 4  # of Student's t distribution, since real residuals have heavy tails
ERROR_SCALE_RATIO = 2  # the spread of wrong targets, relative to that of all targets


def infer_class_errors(classes: Array, scores: Array, group: Array) -> Array:
    """Return error probabilities from held-out `scores`, (rows, classes).

    A class within one group has no held-out evidence, so its rows get probability 0.
    """
    counts = np.bincount(classes, minlength=scores.shape[1])
    log_prior = np.log(counts.clip(1) / len(classes))
    testable = count_groups_per_class(classes, group)[classes] > 1
    labels, scores = classes[testable], scores[testable]

    def compute_log_likelihoods(parameters: Array) -> tuple[Array, Array]:
        logits = parameters[0] * scores + parameters[1] * log_prior
        return log_softmax(logits, axis=1)[np.arange(len(labels)), labels], log_prior[labels]

    independence, log_agreement = _fit_mixture(
        compute_log_likelihoods, [(5, 0, MAX_INVERSE_TEMPERATURE), (0, -1, 1)]
    )
    probabilities = np.zeros(len(classes))
    # An independent label is still correct if it happens to name the true class.
    probabilities[testable] = independence * -np.expm1(log_agreement)
    return probabilities


def infer_target_errors(targets: Array, predicted: Array) -> Array:
    """Return error probabilities for one standardised target, from its held-out predictions."""
    log_marginal = scipy.stats.cauchy.logpdf(targets, scale=ERROR_SCALE_RATIO)

    def compute_log_likelihoods(parameters: Array) -> tuple[Array, Array]:
        scale = np.exp(parameters[0])
        return scipy.stats.t.logpdf(targets, RESIDUAL_DEGREES, predicted, scale), log_marginal

    return _fit_mixture(compute_log_likelihoods, [(0, -5, 5)])[0]


def _fit_mixture(
    compute_log_likelihoods: Callable[[Array], tuple[Array, Array]],
    parameter_ranges: list[tuple[float, float, float]],
) -> tuple[Array, Array]:
    """Return the posterior probability of the independent component, and the other's log density.

    `parameter_ranges` holds each parameter's initial value and bounds. The log odds of the rate are
    fitted with them, to the maximum of the posterior density.
    """

    def compute_loss(parameters: Array) -> float:
        log_rate, log_complement = log_softmax([parameters[0], 0])
        dependent, independent = compute_log_likelihoods(parameters[1:])
        log_likelihood = np.logaddexp(log_complement + dependent, log_rate + independent).sum()
        log_prior = PRIOR_ERROR_COUNT * log_rate + PRIOR_CORRECT_COUNT * log_complement
        return -(log_likelihood + log_prior) / max(1, len(dependent))

    ranges = np.array([(-3, -15, 0), *parameter_ranges], float)
    fitted = scipy.optimize.minimize(compute_loss, ranges[:, 0], bounds=ranges[:, 1:]).x
    dependent, independent = compute_log_likelihoods(fitted[1:])
    return expit(fitted[0] + independent - dependent), dependent
