"""The steps of `_kernels.backprop`, for arrays on the GPU."""

from typing import Any

import numpy as np

from skconv._cuda.arrays import DeviceArray as DeviceArray  # used by the objective
from skconv._kernels.backprop import backpropagate_sigmoid, compute_adam_update, sigmoid_from_exp


def apply_sigmoid(hidden: Any, center: Any) -> Any:
    """Overwrite exp(-z) with sigmoid(z) - `center`, and return each unit's sum of sigmoids."""
    activations = sigmoid_from_exp(hidden)
    np.subtract(activations, center, out=hidden)
    return np.einsum("ij->j", activations)


def backpropagate_delta(delta: Any, hidden: Any, center: Any, sparsity_gradient: Any) -> None:
    """Add each unit's `sparsity_gradient` to `delta`, and backpropagate it to -z in place."""
    delta[:] = backpropagate_sigmoid(delta + sparsity_gradient, hidden + center)


def apply_adam_step(
    theta: Any, total: Any, n_rows: Any, decay: Any, moments: Any, moment_rates: Any, step_size: Any
) -> None:
    """Update `theta` and `moments` in place by one Adam step."""
    state = theta, moments[0], moments[1]
    theta[:], moments[0], moments[1] = compute_adam_update(
        state, total / n_rows, decay, moment_rates, step_size
    )
