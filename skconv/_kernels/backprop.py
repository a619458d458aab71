"""The elementwise steps of training an autoencoder, each in one pass over its arrays.

Scalars must come in the arrays' dtype: a float64 among float32 would halve the vector width.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from skconv._kernels.compiler import compile_helper, compile_loop

type Array = NDArray[Any]
type Real = np.floating[Any]

ONE, ADAM_EPSILON = np.float32(1), np.float32(1e-8)

# These apply to scalars in the loops below, and to whole arrays on a GPU.
jit_inline = compile_helper(forceinline=True, error_model="numpy")
sigmoid_from_exp = jit_inline(lambda exponential: ONE / (ONE + exponential))
backpropagate_sigmoid = jit_inline(
    lambda delta, activation: delta * activation * (activation - ONE)
)


@jit_inline
def compute_adam_update(
    state: Any, gradient: Any, decay: Any, moment_rates: Any, step_size: Any
) -> Any:
    """Return the updated weight, and the updated running mean and mean square of its gradient."""
    theta, mean, square = state
    gradient = gradient + decay * theta
    mean = mean + moment_rates[0] * (gradient - mean)
    square = square + moment_rates[1] * (gradient * gradient - square)
    return theta - step_size * mean / (np.sqrt(square) + ADAM_EPSILON), mean, square


def apply_sigmoid(hidden: Array, center: Real) -> Array:
    """Overwrite exp(-z) with sigmoid(z) - `center`, and return each unit's sum of sigmoids."""
    totals = np.zeros(hidden.shape[1], hidden.dtype)
    _activate_rows(hidden, center, totals)
    return totals


@compile_loop
def _activate_rows(hidden: Array, center: Real, totals: Array) -> None:
    for row in range(hidden.shape[0]):
        for unit in range(hidden.shape[1]):
            activation = sigmoid_from_exp(hidden[row, unit])
            totals[unit] += activation
            hidden[row, unit] = activation - center


@compile_loop
def backpropagate_delta(
    delta: Array, hidden: Array, center: Real, sparsity_gradient: Array
) -> None:
    """Add each unit's `sparsity_gradient` to `delta`, and backpropagate it to -z in place."""
    for row in range(hidden.shape[0]):
        for unit in range(hidden.shape[1]):
            activation = hidden[row, unit] + center
            delta[row, unit] = backpropagate_sigmoid(
                delta[row, unit] + sparsity_gradient[unit], activation
            )


@compile_loop
def apply_adam_step(
    theta: Array,
    total: Array,
    n_rows: Real,
    decay: Array,
    moments: Array,
    moment_rates: Any,
    step_size: Real,
) -> None:
    """Update `theta` in place, for the gradient `total / n_rows + decay * theta`.

    `moments` holds the gradient's running mean and mean square. `moment_rates` are their update
    rates, 1 - beta1 and 1 - beta2.
    """
    mean, square = moments[0], moments[1]
    for i in range(len(theta)):
        state, gradient = (theta[i], mean[i], square[i]), total[i] / n_rows
        theta[i], mean[i], square[i] = compute_adam_update(
            state, gradient, decay[i], moment_rates, step_size
        )
