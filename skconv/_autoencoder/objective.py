"""The sparse autoencoder's objective and gradient, in coordinates that suit a solver."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit, logit, rel_entr

from skconv._utils.base import Array
from skconv._utils.covariance import compute_mean_and_covariance

type Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]

TASK_ROWS = 1024  # a batch's activations stay in cache, and outweigh the cost of a task
GPU_BATCH_ROWS = 2**16  # with fewer rows per batch, Python overhead leaves the GPU idle
RATE_MARGIN = 1e-7  # the divergence is infinite at firing rates of 0 and 1
RATE_PULL = 0.02  # of the top variance: how hard reconstruction pulls a firing rate towards 1/2
# Encoding an axis lowers the objective only if variance * sigmoid's slope > weight_decay.
# Weaker axes still help a little, as they are not independent of the rest, so keep a margin.
MIN_VARIANCE_FACTOR = 0.35

# These three only change the solver's coordinates, and so its speed.
WHITENING_FLOOR = 0.1  # of the top variance; full whitening would magnify the weight decay
OUTPUT_SCALE = 2.0  # in top standard deviations; the decoder allows longer steps than the encoder
BIAS_INPUT = 0.4  # a bias moves its unit's firing rate, the stiffest direction, so slow it down


class Weights(NamedTuple):
    """The model in the data's own coordinates."""

    encoder: Array  # (units, features)
    encoder_bias: Array
    decoder: Array  # (units, features)
    decoder_bias: Array


def split_rows(n_rows: int, size: int = TASK_ROWS) -> list[slice]:
    """Split rows into batches of a fixed size, so that sums do not depend on the thread count."""
    return [slice(start, start + size) for start in range(0, n_rows, size)]


def sum_results(results: Iterator[tuple[Any, ...]]) -> list[Any]:
    """Return the sums of the batches' results, term by term, in float64."""
    sums = [np.array(term, np.float64) for term in next(results)]
    for result in results:
        for total, term in zip(sums, result, strict=True):
            total += np.asarray(term)
    return sums


def compute_principal_axes(X: Array) -> tuple[Array, Array, Array]:
    """Return the mean row, the variances in decreasing order, and their axes as columns."""
    if len(X) < X.shape[1]:
        mean = X.mean(axis=0, dtype=np.float64)
        _, singular_values, axes = np.linalg.svd(X - mean, full_matrices=False)
        return mean, singular_values**2 / len(X), axes.T
    mean, covariance = compute_mean_and_covariance(X)
    variances, axes = np.linalg.eigh(covariance)
    return mean, variances[::-1].clip(0), axes[:, ::-1]


def _clip_rates(rates: Any) -> Array:
    return np.clip(rates, RATE_MARGIN, 1 - RATE_MARGIN)


class Objective:
    """The objective of `SparseAutoencoder` on the rows `X`, as a function of one flat vector.

    The objective is the same in any rotated frame, so the rows are centred and projected on their
    principal axes. Low-variance axes, whose weights would be zero, are dropped. The rest are
    rescaled so that one step size suits data in any units; `decay` undoes that in the penalty, and
    the loss is in multiples of `unit`. The encoder is stored negated, for exp(-z), and the decoder
    gets the activations minus `baseline_rate`. `extract_weights` converts back.

    `mapper` is a `map` that may use threads. If the objective is `on_gpu`, `forward` and
    `backward` take arrays on the GPU, where `to_device` puts them. With `permutations`, which must
    leave the set of rows unchanged, `tie_weights` constrains the encoder's units to form orbits.
    """

    def __init__(
        self,
        X: Array,
        n_units: int,
        *,
        sparsity: float,
        sparsity_weight: float,
        weight_decay: float,
        linear: bool,
        dtype: type[np.floating[Any]],
        mapper: Map = map,
        on_gpu: bool = False,
        permutations: Array | None = None,
    ) -> None:
        self.X, self.n_units, self.linear, self.mapper = X, n_units, linear, mapper
        self.sparsity, self.weight_decay, self.dtype = sparsity, weight_decay, dtype
        self.mean, variances, axes = compute_principal_axes(X)
        max_variance = variances[0] + max(weight_decay, 1e-8)  # positive even for constant rows

        pull = RATE_PULL * max_variance
        rate = _clip_rates((sparsity_weight * sparsity + pull / 2) / (sparsity_weight + pull))
        self.baseline_rate = dtype(rate)
        min_variance = max(
            MIN_VARIANCE_FACTOR * weight_decay / (rate * (1 - rate)), 1e-12 * variances[0]
        )
        n_axes = max(1, int(np.count_nonzero(variances > min_variance)))

        self.input_scales = np.sqrt(variances[:n_axes] + WHITENING_FLOOR * max_variance)
        self.projection = axes[:, :n_axes] / self.input_scales
        self.group_matrices = None  # (elements, inputs, inputs): how each acts on a unit's weights
        if permutations is not None:
            basis = axes[:, :n_axes]
            self.group_matrices = np.array(
                [block_diag(basis.T @ basis[order], 1) for order in permutations], dtype
            )
        self.output_scale = OUTPUT_SCALE * np.sqrt(max_variance) if linear else 1.0
        self.unit = self.output_scale**2
        self.dropped_error = variances[n_axes:].sum() / 2 / self.unit if linear else 0.0
        self.sparsity_weight = sparsity_weight / self.unit

        self.inputs = np.full((len(X), n_axes + 1), BIAS_INPUT, dtype)
        self.targets = np.empty((len(X), n_axes), dtype) if linear else X.astype(dtype, copy=False)
        list(mapper(self._whiten_rows, split_rows(len(X))))

        self.size = (n_axes + 1) * n_units + (n_units + 1) * self.targets.shape[1]
        self.decay = np.zeros(self.size, dtype)
        encoder, decoder, _ = self.split(self.decay)
        encoder[:-1] = weight_decay / self.unit / self.input_scales[:, None] ** 2
        decoder[:] = weight_decay

        self.on_gpu = on_gpu
        self.batches = split_rows(len(X), GPU_BATCH_ROWS if on_gpu else TASK_ROWS)
        self.kernels = importlib.import_module(
            f"skconv.{'_cuda' if on_gpu else '_kernels'}.backprop"
        )
        self.inputs, self.targets = self.to_device(self.inputs), self.to_device(self.targets)
        self.mapper = map if on_gpu else mapper

    def to_device(self, array: Array) -> Any:
        """Return `array` on the device that computes."""
        return self.kernels.DeviceArray.from_array(array) if self.on_gpu else array

    def _whiten_rows(self, rows: slice) -> None:
        self.inputs[rows, :-1] = inputs = (self.X[rows] - self.mean) @ self.projection
        if self.linear:
            self.targets[rows] = inputs * (self.input_scales / self.output_scale)

    def split(self, theta: Array) -> tuple[Array, Array, Array]:
        """Return views: encoder (axes and bias, units), decoder (units, outputs) and its bias."""
        start, stop = self.inputs.shape[1] * self.n_units, -self.targets.shape[1]
        encoder, decoder = theta[:start], theta[start:stop]
        return encoder.reshape(-1, self.n_units), decoder.reshape(self.n_units, -1), theta[stop:]

    def initialize_parameters(self, rng: np.random.RandomState) -> Array:
        """Return small random weights, with biases that give the baseline rate and the mean row."""
        limit = np.sqrt(0.5 / (self.n_units + len(self.mean) + 1))
        theta = rng.uniform(-limit, limit, self.size).astype(self.dtype)
        encoder, _, bias = self.split(theta)
        encoder[-1] = -logit(self.baseline_rate) / BIAS_INPUT
        bias[:] = 0 if self.linear else logit(self.mean.clip(0.01, 0.99))
        return self.tie_weights(theta)

    def tie_weights(self, theta: Array) -> Array:
        """Project `theta` in place on the encoders that are closed under the permutations."""
        if (matrices := self.group_matrices) is not None:
            encoder = self.split(theta)[0]
            orbits = encoder.reshape(len(encoder), -1, len(matrices)).transpose(2, 0, 1)
            orbits[:] = matrices @ (matrices.mT @ orbits.copy()).mean(axis=0)
        return theta

    def forward(self, theta: Array, inputs: Array) -> tuple[Array, Array]:
        """Return the activations less the baseline rate, and each unit's sum of activations."""
        hidden = inputs @ self.split(theta)[0]
        with np.errstate(over="ignore", under="ignore"):  # either gives the right activation
            np.exp(hidden, out=hidden)
        return hidden, self.kernels.apply_sigmoid(hidden, self.baseline_rate).astype(np.float64)

    def backward(
        self, theta: Array, inputs: Array, targets: Array, hidden: Array, rates: Array
    ) -> tuple[float, Array]:
        """Return the rows' summed error, and their summed gradient at the given firing `rates`."""
        _, decoder, bias = self.split(theta)
        outputs = hidden @ decoder
        outputs += bias
        if not self.linear:
            expit(outputs, out=outputs)
        residual = outputs - targets
        error = np.einsum("ij,ij->i", residual, residual).sum(dtype=np.float64) / 2
        if not self.linear:
            residual *= outputs * (1 - outputs)
        rates = _clip_rates(rates)
        sparsity_gradient = self.sparsity_weight * (rates - self.sparsity) / (rates * (1 - rates))
        delta = residual @ decoder.T
        self.kernels.backpropagate_delta(
            delta, hidden, self.baseline_rate, sparsity_gradient.astype(self.dtype)
        )

        gradient = np.empty_like(theta)
        to_encoder, to_decoder, to_bias = self.split(gradient)
        np.matmul(inputs.T, delta, out=to_encoder)
        np.matmul(hidden.T, residual, out=to_decoder)
        to_bias[:] = np.einsum("ij->j", residual)
        return error, gradient

    def compute_loss(self, theta: Array, error: float, rates: Array) -> float:
        """Return the objective, given the mean reconstruction `error` and the firing `rates`."""
        theta, error, rates = np.asarray(theta), float(error), _clip_rates(np.asarray(rates))
        divergence = rel_entr(self.sparsity, rates) + rel_entr(1 - self.sparsity, 1 - rates)
        decay = self.decay @ np.square(theta, dtype=np.float64) / 2
        return float(error + self.dropped_error + decay + self.sparsity_weight * divergence.sum())

    def __call__(self, theta: Array) -> tuple[float, Array]:
        """Return the objective over all rows, and its gradient."""
        n_rows, rounded, batches = (
            len(self.X),
            self.to_device(theta.astype(self.dtype)),
            self.batches,
        )
        # The gradient needs the rates over all rows, so store activations for a second pass.
        passes = list(self.mapper(lambda rows: self.forward(rounded, self.inputs[rows]), batches))
        rates = np.sum([totals for _, totals in passes], axis=0) / n_rows

        def backpropagate_batch(batch: int) -> tuple[float, Array]:
            rows, hidden = batches[batch], passes[batch][0]
            return self.backward(rounded, self.inputs[rows], self.targets[rows], hidden, rates)

        error, gradient = sum_results(self.mapper(backpropagate_batch, range(len(batches))))
        gradient = self.tie_weights(gradient / n_rows + self.decay * theta)
        return self.compute_loss(theta, error / n_rows, rates), gradient

    def extract_weights(self, theta: Array) -> Weights:
        """Return the encoder that `theta` represents, and a decoder at least as good as its own."""
        encoder, decoder, bias = self.split(theta.astype(np.float64))
        if self.linear:
            decoder, bias = self._solve_linear_decoder(self.to_device(theta.astype(self.dtype)))
        filters = -encoder[:-1].T @ self.projection.T
        intercept = -BIAS_INPUT * encoder[-1] - filters @ self.mean
        return Weights(filters, intercept, decoder, bias - self.baseline_rate * decoder.sum(axis=0))

    def _solve_linear_decoder(self, theta: Array) -> tuple[Array, Array]:
        """Return the ridge regression of the rows on their activations, dropped axes included."""

        def compute_moments(rows: slice) -> tuple[Array, Array, Array]:
            hidden, totals = self.forward(theta, self.inputs[rows])
            targets = ((self.X[rows] - self.mean) / self.output_scale).astype(self.dtype)
            return hidden.T @ hidden, hidden.T @ targets, totals

        sums = sum_results(self.mapper(compute_moments, self.batches))
        gram, cross, rates = (total / len(self.X) for total in sums)
        mean = rates - self.baseline_rate
        rounding = 10 * np.finfo(self.dtype).eps * gram.trace()  # would be inverted without decay
        gram -= np.outer(mean, mean)
        gram.flat[:: self.n_units + 1] += max(self.weight_decay, rounding) or 1.0
        decoder = self.output_scale * np.linalg.solve(gram, cross)
        return decoder, self.mean - mean @ decoder
