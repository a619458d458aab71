"""A network with one hidden layer, trained with noise and dropout.

Its first layer is linear in the features, so `Segmenter` applies it before interpolation.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from skconv._segmentation.features import ORIENTATIONS
from skconv._utils.base import Array

MIN_BATCH_SIZE, MAX_BATCH_SIZE = 48, 128  # within this range, the number of pixels
LEARNING_RATE = 0.3  # the initial rate for one step; it falls with this power of the step count
LEARNING_RATE_POWER = -0.6
MEAN_DECAY, SQUARE_DECAY = 0.9, 0.99  # of Adam's moment estimates
MIN_STD_RATIO = 0.1  # lower bound of the within-class std, relative to the total std
N_NOISE_BATCHES = 8  # shared by all steps, because sampling would dominate the time
# Inputs that follow the features: the orientation of the sample, and a constant for the bias.
EXTRA_INPUTS = np.c_[np.where(ORIENTATIONS, 1, -1), np.ones(len(ORIENTATIONS))].astype(np.float32)


class Network(NamedTuple):
    """``softmax(relu(x @ hidden_weights + hidden_bias) @ output_weights + output_bias)``"""

    hidden_weights: Array  # (features, hidden); the network reads only that many leading features
    hidden_bias: Array
    output_weights: Array  # (hidden, classes)
    output_bias: Array

    def compute_preactivations(self, samples: Array) -> Array:
        """Return the input of the hidden units, (pixels, hidden), for rows of features."""
        return samples[:, : len(self.hidden_weights)] @ self.hidden_weights + self.hidden_bias

    def compute_probabilities(self, preactivations: Array) -> Array:
        """Return (classes, pixels) probabilities, and apply the ReLU to the input in place."""
        hidden = np.maximum(preactivations, 0, out=preactivations)
        logits = self.output_weights.T @ hidden.T
        logits += self.output_bias[:, None]
        logits -= logits.max(axis=0)
        probabilities = np.exp(logits, out=logits)
        probabilities /= probabilities.sum(axis=0)
        return probabilities


class Hyperparameters(NamedTuple):
    """The inputs, the size and the regularisation of one network."""

    gains: list[Array]  # of the standardised features in each leading block; 0 drops a feature
    n_hidden: int
    n_steps: int
    weight_decay: float  # decoupled, per unit of learning rate
    dropout_rate: float
    noise_std: float  # of independent noise, in within-class standard deviations
    residual_std: float  # of noise with the within-class covariance


def train_network(
    blocks: list[Array],
    labels: Array,
    indices: Array,
    settings: Hyperparameters,
    rng: np.random.Generator,
) -> Network:
    """Fit on the pixels at `indices`, with the same weight on every class.

    Each feature block is (1 or 8 orientations, pixels, depth). The orientation of each sample is
    an additional input, so the network can ignore direction where it is irrelevant and still
    distinguish horizontal from vertical fibres.
    """
    from skconv._kernels.backprop import apply_adam_step

    used = [index for index, gains in enumerate(settings.gains) if gains.any()]
    blocks, y = [blocks[index] for index in used], labels[indices]
    n_classes, n_hidden, n_steps = y.max() + 1, settings.n_hidden, settings.n_steps
    residuals = np.hstack([block[0, indices] for block in blocks])
    mean, total_std = residuals.mean(axis=0), residuals.std(axis=0)
    residuals -= np.array([residuals[y == k].mean(axis=0) for k in range(n_classes)])[y]
    within_class_std = np.hypot(residuals.std(axis=0), MIN_STD_RATIO * total_std)
    gains = np.concatenate([settings.gains[index] for index in used])
    scale = (gains / (within_class_std + 1e-3)).astype(np.float32)

    sampling_weights = 1 / np.bincount(y)[y] / n_classes
    batch_size = min(max(len(y), MIN_BATCH_SIZE), MAX_BATCH_SIZE)
    residuals = rng.choice(residuals, N_NOISE_BATCHES * batch_size, p=sampling_weights)
    batch_indices = rng.choice(indices, (n_steps, batch_size), p=sampling_weights)
    batches = _iter_batches(blocks, batch_indices, mean, scale, residuals, settings, rng)

    shapes = (len(mean) + EXTRA_INPUTS.shape[1], n_hidden), (n_hidden, n_classes), (n_classes,)
    parameters, gradient, no_decay = np.zeros((3, sum(map(math.prod, shapes))), np.float32)
    moments = np.zeros((2, len(parameters)), np.float32)
    input_weights, output_weights, output_bias = _split_parameters(parameters, shapes)
    input_gradient, output_gradient, bias_gradient = _split_parameters(gradient, shapes)
    for weights in input_weights, output_weights:
        weights[:] = rng.normal(size=weights.shape) / (2 * len(weights) ** 0.5)
    hidden_weights = input_weights[: len(mean)]
    network = Network(hidden_weights, input_weights[-1], output_weights, output_bias)

    moment_rates = np.float32(1 - MEAN_DECAY), np.float32(1 - SQUARE_DECAY)
    for step, (x, batch_labels) in enumerate(zip(batches, labels[batch_indices], strict=True), 1):
        hidden = x @ input_weights
        errors = network.compute_probabilities(hidden).T
        errors[np.arange(batch_size), batch_labels] -= 1
        np.matmul(x.T, (errors @ output_weights.T) * (hidden > 0), out=input_gradient)
        np.matmul(hidden.T, errors, out=output_gradient)
        errors.sum(axis=0, out=bias_gradient)

        learning_rate = LEARNING_RATE * n_steps**LEARNING_RATE_POWER * (1 - step / n_steps)
        step_size = learning_rate * (1 - SQUARE_DECAY**step) ** 0.5 / (1 - MEAN_DECAY**step)
        parameters *= 1 - learning_rate * settings.weight_decay
        apply_adam_step(
            parameters,
            gradient,
            np.float32(batch_size),
            no_decay,
            moments,
            moment_rates,
            np.float32(step_size),
        )

    hidden_weights = hidden_weights * scale[:, None]
    hidden_bias = EXTRA_INPUTS[0] @ input_weights[len(mean) :] - mean @ hidden_weights
    is_used = np.concatenate([np.full(len(gains), gains.any()) for gains in settings.gains])
    all_weights = np.zeros((len(is_used), n_hidden), np.float32)
    all_weights[is_used] = hidden_weights
    return Network(all_weights, hidden_bias, output_weights.copy(), output_bias.copy())


def _split_parameters(values: Array, shapes: tuple[tuple[int, ...], ...]) -> list[Array]:
    """Return consecutive views of the flat array `values` with the given `shapes`."""
    parts = np.split(values, np.cumsum([math.prod(shape) for shape in shapes[:-1]]))
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _iter_batches(
    blocks: list[Array],
    batch_indices: Array,
    mean: Array,
    scale: Array,
    residuals: Array,
    settings: Hyperparameters,
    rng: np.random.Generator,
) -> Iterator[Array]:
    """Yield standardised samples in random orientations, with dropout, noise and `EXTRA_INPUTS`.

    A few strokes show little of how a class varies. Adding the `residuals` of other pixels, of
    any class, applies the variation of every class to each of them.
    """
    shape = len(residuals), len(mean) + EXTRA_INPUTS.shape[1]
    factors, offsets = np.ones(shape, np.float32), np.zeros(shape, np.float32)
    is_kept = rng.random(residuals.shape, np.float32) >= settings.dropout_rate
    factors[:, : len(mean)] = is_kept * scale / (1 - settings.dropout_rate)
    noise = offsets[:, : len(mean)]
    noise += rng.standard_normal(noise.shape, np.float32) * (settings.noise_std * (scale > 0))
    noise += residuals * scale * rng.normal(0, settings.residual_std, (len(noise), 1))
    center = np.pad(mean, (0, EXTRA_INPUTS.shape[1]))

    tables = [block.reshape(-1, block.shape[2]) for block in blocks]
    batch_orientations = rng.integers(len(ORIENTATIONS), size=batch_indices.shape)
    starts = rng.integers(
        len(noise) - batch_indices.shape[1], size=(len(batch_indices), 2)
    ).tolist()
    for indices, orientations, (factor_start, offset_start) in zip(
        batch_indices, batch_orientations, starts, strict=True
    ):
        rows = orientations * blocks[0].shape[1] + indices  # an invariant block wraps around
        parts = [table.take(rows, axis=0, mode="wrap") for table in tables]
        x = np.concatenate([*parts, EXTRA_INPUTS.take(orientations, axis=0)], axis=1)
        x -= center
        x *= factors[factor_start : factor_start + len(x)]
        x += offsets[offset_start : offset_start + len(x)]
        yield x
