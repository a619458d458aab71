"""Two ways to minimise the autoencoder's objective: L-BFGS on all rows, and Adam on batches.

Each calls `report_loss` with the loss of every iteration or epoch, and returns its parameters and
whether they converged.
"""

import math
from collections.abc import Callable

import numpy as np
import scipy.optimize

from skconv._autoencoder.objective import Objective, split_rows
from skconv._utils.base import Array

type Report = Callable[[float], None]

CONVERGENCE_WINDOW = 10  # updates over which progress is judged; a single one can stall by chance
LBFGS_ITERATIONS = 2000
LBFGS_TOL = 1e-5
ADAM_TOL = 1e-4  # Adam's loss also falls because its shrinking steps make less noise

BATCH_ROWS = 512
STEP_SIZE = 0.02
WARM_UP = 50  # updates, while Adam learns the size of the gradient
MEAN_DECAY, SQUARE_DECAY = 0.8, 0.99  # more momentum makes the firing rates swing
RATE_DECAY = 0.85  # one batch is too few rows to estimate the rate of a unit that rarely fires
MIN_UPDATES, MAX_UPDATES = 1500, 4000
TYING_INTERVAL = 8  # updates; Adam's per-weight step sizes let tied units drift apart
UPDATE_BUDGET = 8e7  # updates times parameters: a small model can afford more of them
MIN_THREADED_SIZE = 15_000  # parameters; with fewer, half a batch is too little work for a thread


def has_converged(losses: list[float], updates_per_loss: int, tol: float) -> bool:
    """Return whether the recent relative decrease of the loss is below `tol` per update."""
    span = math.ceil(CONVERGENCE_WINDOW / updates_per_loss)
    if len(losses) <= span:
        return False
    return losses[-1 - span] - losses[-1] <= tol * span * updates_per_loss * losses[-1]


def run_lbfgs(
    objective: Objective, theta: Array, iterations: int, tol: float, report_loss: Report
) -> tuple[Array, bool]:
    """Iterate on all rows until the loss converges."""
    losses: list[float] = []

    def check_convergence(intermediate_result: scipy.optimize.OptimizeResult) -> None:
        losses.append(float(intermediate_result.fun))
        report_loss(losses[-1])
        if has_converged(losses, 1, tol):
            raise StopIteration

    options = {"maxiter": iterations, "maxfun": math.inf, "ftol": 0, "gtol": 0}
    result = scipy.optimize.minimize(
        objective,
        theta.astype(float),
        (),
        "L-BFGS-B",
        jac=True,
        callback=check_convergence,
        options=options,
    )
    if not losses:  # the start was a minimum
        report_loss(objective(result.x)[0])
    # SciPy stops early by itself only when rounding hides any further descent.
    return result.x, len(losses) < iterations or has_converged(losses, 1, tol)


def compute_default_epochs(objective: Objective) -> int:
    """Return enough epochs for the usual number of updates, and to judge convergence."""
    updates = np.clip(UPDATE_BUDGET / objective.size, MIN_UPDATES, MAX_UPDATES)
    return max(3, math.ceil(updates / math.ceil(len(objective.X) / BATCH_ROWS)))


def run_adam(
    objective: Objective,
    theta: Array,
    epochs: int,
    tol: float,
    report_loss: Report,
    rng: np.random.RandomState,
) -> tuple[Array, bool]:
    """Update `theta` on shuffled batches, with steps that shrink to zero at the end."""
    n_rows, real, to_device = len(objective.X), theta.dtype.type, objective.to_device
    n_batches = math.ceil(n_rows / BATCH_ROWS)
    threaded = objective.size >= MIN_THREADED_SIZE and not objective.on_gpu
    task_rows = BATCH_ROWS // 2 if threaded else BATCH_ROWS
    theta, decay, moments = map(
        to_device, (theta, objective.decay, np.zeros((2, len(theta)), real))
    )
    moment_weights = real(1 - MEAN_DECAY), real(1 - SQUARE_DECAY)
    adam_step = objective.kernels.apply_adam_step
    rates = to_device(np.full(objective.n_units, objective.baseline_rate, np.float64))

    def smooth_rates(totals: Array, row_count: int) -> Array:
        return RATE_DECAY * rates + (1 - RATE_DECAY) / row_count * totals

    def compute_gradient(rows: Array) -> tuple[Array, float, Array]:
        inputs, targets = objective.inputs.take(rows, 0), objective.targets.take(rows, 0)
        hidden, totals = objective.forward(theta, inputs)
        return totals, *objective.backward(
            theta, inputs, targets, hidden, smooth_rates(totals, len(rows))
        )

    losses: list[float] = []
    for epoch in range(epochs):
        epoch_error, epoch_totals = 0.0, np.zeros_like(rates)
        batches = np.array_split(to_device(rng.permutation(n_rows)), n_batches)
        for step, batch in enumerate(batches, epoch * n_batches + 1):
            tasks = [batch[rows] for rows in split_rows(len(batch), task_rows)]
            results = zip(*objective.mapper(compute_gradient, tasks), strict=True)
            totals, error, gradient = (sum(terms[1:], terms[0]) for terms in results)
            epoch_error += error
            epoch_totals += totals
            rates = smooth_rates(totals, len(batch))

            schedule = min(step / WARM_UP, 1 - (step - 1) / (epochs * n_batches))
            bias_correction = math.sqrt(1 - SQUARE_DECAY**step) / (1 - MEAN_DECAY**step)
            size = real(STEP_SIZE * schedule * bias_correction)
            adam_step(theta, gradient, real(len(batch)), decay, moments, moment_weights, size)
            is_due = (epochs * n_batches - step) % TYING_INTERVAL == 0  # includes the last step
            if is_due and objective.group_matrices is not None:
                theta[:] = to_device(objective.tie_weights(np.asarray(theta)))
        losses.append(objective.compute_loss(theta, epoch_error / n_rows, epoch_totals / n_rows))
        report_loss(losses[-1])
    return np.asarray(theta), has_converged(losses, n_batches, tol)
