"""The default head: a mixture of networks that see a pixel with no, little and much context.

From a few strokes, a network with much context learns the strokes' surroundings, and one without
misses texture. They correct each other. Held-out groups set their weights and the temperature.

The constants were chosen on images and strokes that the benchmark does not use.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from skconv._segmentation.groups import NO_FOLD, iter_splits
from skconv._segmentation.network import Hyperparameters, Network, train_network
from skconv._segmentation.pyramid import MAX_TEXTURE_PLANES
from skconv._utils.base import Array

PRIOR_WEIGHTS = np.array([0.3, 0.3, 0.4])  # of the networks, in order of increasing context
# The numbers of held-out sites that count as much as the prior.
WEIGHT_PRIOR_SITES, TEMPERATURE_PRIOR_SITES = 75, 25
MIN_WEIGHT_RANGE = 0.3, 0.1  # for many sites and for few; a network with less is dropped
N_EM_STEPS = 100
INVERSE_TEMPERATURE_RANGE = 0.2, 3.0
MIN_PROBABILITY = 1e-30  # keeps logarithms finite

SCARCE_SITE_COUNT = 100  # up to this many labelled sites, regularisation is at its maximum
REFERENCE_LABEL_COUNT = 3000  # with fewer labelled pixels, the independent noise grows
N_STEPS = 150
MIN_WIDE_STEPS, MAX_WIDE_STEPS = 250, 900  # of the final wide network, from few sites to many
N_LEADING_COMPONENTS = 4  # later principal components are mostly noise, and get smaller gains
# For each level. Coarse levels overfit the locations of sparse labels.
LEVEL_GAINS = np.array([1, 1, 0.6, 0.3, 0.3, 0.3])
SCARCE_COLOUR_GAINS = np.array([2, 2, 1.5, 1, 1, 1])
SCARCE_FILTER_GAINS = np.array([0.7, 0.7, 0.4, 0.3, 0.3, 0.3])


class Ensemble(NamedTuple):
    """Scores are ``(weights @ probabilities of the networks) ** inverse_temperature``."""

    networks: list[Network]
    weights: Array
    inverse_temperature: float

    def combine_probabilities(self, probabilities: Any) -> Array:
        """Return unnormalised scores, given the (classes, pixels) output of each network."""
        mixture: Any = sum(
            weight * values for weight, values in zip(self.weights, probabilities, strict=True)
        )
        return np.maximum(mixture, MIN_PROBABILITY) ** self.inverse_temperature

    def to_state(self) -> dict[str, Any]:
        """Return the ensemble as plain containers and arrays, for storage."""
        return {**self._asdict(), "networks": [network._asdict() for network in self.networks]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Ensemble:
        return cls(**{**state, "networks": [Network(**values) for values in state["networks"]]})


def fit_ensemble(
    blocks: list[Array],
    labels: Array,
    folds: Array,
    class_prior: Array,
    site_count: float,
    plane_count: int,
    rng: np.random.Generator,
) -> tuple[Ensemble, Array]:
    """Return the ensemble, and its (classes, pixels) scores for the pixels that have a fold.

    `blocks` has two feature blocks for each level. The first starts with two colour features for
    each of `plane_count` planes. The scores assume equally common classes.
    """
    scarcity = min(1, SCARCE_SITE_COUNT / site_count)
    wide_steps = min(round(MIN_WIDE_STEPS / scarcity), MAX_WIDE_STEPS)
    candidates = _list_hyperparameters(blocks, plane_count, scarcity, max(N_STEPS, wide_steps // 3))
    probabilities = np.zeros((len(candidates), len(class_prior), len(labels)), np.float32)
    for train_indices, test_indices in iter_splits(folds):
        test_samples = np.hstack([block[0, test_indices] for block in blocks])
        for settings, out in zip(candidates, probabilities, strict=True):
            network = train_network(blocks, labels, train_indices, settings, rng)
            preactivations = network.compute_preactivations(test_samples)
            out[:, test_indices] = network.compute_probabilities(preactivations)

    is_tested = folds != NO_FOLD
    probabilities, tested_labels = probabilities[:, :, is_tested], labels[is_tested]
    tested_sites = site_count * is_tested.mean()
    # With many sites, the held-out pixels represent new images, and the prior would only dilute.
    weights = _fit_weights(
        probabilities, tested_labels, tested_sites / scarcity / WEIGHT_PRIOR_SITES
    )
    selected = np.flatnonzero(weights >= np.interp(scarcity, [0, 1], MIN_WEIGHT_RANGE))
    weights = (weights[selected] / weights[selected].sum()).astype(np.float32)

    candidates[-1] = candidates[-1]._replace(n_steps=wide_steps)
    all_indices = np.arange(len(labels))
    networks = [train_network(blocks, labels, all_indices, candidates[i], rng) for i in selected]
    scores = Ensemble(networks, weights, 1.0).combine_probabilities(probabilities[selected])
    inverse_temperature = _fit_inverse_temperature(
        scores, tested_labels, class_prior, tested_sites / TEMPERATURE_PRIOR_SITES
    )
    return Ensemble(networks, weights, inverse_temperature), scores**inverse_temperature


def _list_hyperparameters(
    blocks: list[Array], plane_count: int, scarcity: float, wide_steps: int
) -> list[Hyperparameters]:
    """Return the settings for a pixel's own values, for two levels, and for all features.

    `scarcity` runs from 0 for many labelled sites to 1 for few, where colour is more reliable
    than texture.
    """
    plane_gains = np.ones(plane_count)
    if plane_count > MAX_TEXTURE_PLANES:  # the planes are principal components
        plane_gains = np.minimum(1, N_LEADING_COMPONENTS / np.arange(1, plane_count + 1))
    colour_gains = np.tile(plane_gains, 2)
    derivative_count, filter_count = blocks[0].shape[2] - len(colour_gains), blocks[1].shape[2]

    def expand_gains(colours: Any, derivatives: Any, filters: Any) -> list[Array]:
        gains = []
        for colour, derivative, learned in zip(colours, derivatives, filters, strict=True):
            gains.append(np.r_[colour * colour_gains, np.full(derivative_count, derivative)])
            gains.append(np.full(filter_count, learned))
        return gains[: len(blocks)]

    pixel_gains = expand_gains([1], [0], [0])[:-1]
    local_gains = expand_gains([2, 2], [0.7, 0.7], [0, 0])[:-1]
    wide_gains = expand_gains(
        LEVEL_GAINS + scarcity * (SCARCE_COLOUR_GAINS - LEVEL_GAINS),
        LEVEL_GAINS,
        LEVEL_GAINS + scarcity * (SCARCE_FILTER_GAINS - LEVEL_GAINS),
    )
    noise_std = 0.6 * max(1, REFERENCE_LABEL_COUNT / blocks[0].shape[1]) ** 0.4
    return [  # gains, hidden units, steps, weight decay, dropout, independent and residual noise
        Hyperparameters(pixel_gains, 16, N_STEPS, 0.1, 0.0, 0.5, 1.5 * scarcity),
        Hyperparameters(local_gains, 16, N_STEPS, 0.5, 0.2, noise_std, 0.7 * scarcity),
        Hyperparameters(wide_gains, 48, wide_steps, 1.0, 0.4, noise_std, 1.5 * scarcity),
    ]


def _fit_weights(probabilities: Array, labels: Array, evidence: float) -> Array:
    """Return the mixture weights by expectation maximisation, with a Dirichlet prior.

    Every class has the same weight, and all pixels together have `evidence` times the prior's.
    """
    likelihoods = probabilities[:, labels, np.arange(len(labels))].astype(float) + MIN_PROBABILITY
    pixel_weights = evidence / (np.bincount(labels)[labels] * len(np.unique(labels)))
    weights = PRIOR_WEIGHTS
    for _ in range(N_EM_STEPS):
        responsibilities = weights[:, None] * likelihoods / (weights @ likelihoods)
        weights = (responsibilities @ pixel_weights + PRIOR_WEIGHTS) / (evidence + 1)
    return weights


def _fit_inverse_temperature(
    scores: Array, labels: Array, class_prior: Array, evidence: float
) -> float:
    """Return the exponent of `scores` with the lowest log loss, with a log-normal prior at 1."""
    if not len(labels):
        return 1.0
    log_scores, log_prior = np.log(scores, dtype=float), np.log(class_prior)[:, None]
    pixel_weights = class_prior[labels] / np.bincount(labels)[labels]

    def compute_loss(exponent: float) -> float:
        log_probabilities = log_softmax(exponent * log_scores + log_prior, axis=0)
        losses = -log_probabilities[labels, np.arange(len(labels))]
        return evidence * np.average(losses, weights=pixel_weights) + np.log(exponent) ** 2

    return float(minimize_scalar(compute_loss, bounds=INVERSE_TEMPERATURE_RANGE).x)
