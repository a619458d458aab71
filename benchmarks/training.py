"""Time SparseAutoencoder against the exercise's solver, or check that it finds as low a minimum.

    python benchmarks/training.py DATA               # speed, in about 30 s
    python benchmarks/training.py DATA --soundness   # other problems, in about 3 minutes

DATA is a directory that contains ufldl.npz. The baseline is full-batch L-BFGS in vectorised float32
NumPy. Its iterations all cost the same, so the time of 400 is scaled up from a few;
`--iterations 400` runs them all.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import scipy.optimize
from common import print_machine_info, time_call
from scipy.special import expit, rel_entr
from sklearn.exceptions import ConvergenceWarning

from skconv import SparseAutoencoder

EXERCISE_ITERATIONS = 400
EXERCISE_OBJECTIVE = 3.3419  # what the baseline reaches in those iterations
REFERENCE_ITERATIONS = 1500  # iterations of the baseline that approximate the true minimum


def sample_patches(images, size, n):
    rng = np.random.RandomState(0)
    windows = np.lib.stride_tricks.sliding_window_view(images, (size, size), axis=(1, 2))
    indices = tuple(rng.randint(length, size=n) for length in windows.shape[:3])
    return windows[indices].transpose(0, 2, 3, 1).reshape(n, -1) / 255


def whiten_patches(patches, epsilon=0.1):
    patches = patches - patches.mean(0)
    variances, axes = np.linalg.eigh(patches.T @ patches / len(patches))
    return (patches @ (axes / np.sqrt(variances + epsilon)) @ axes.T).astype(np.float32)


def rescale_for_sigmoid(patches):
    """Prepare patches for the sigmoid decoder, as the exercise on grey images does."""
    patches = patches - patches.mean(1, keepdims=True)
    return (0.5 + 0.4 * np.clip(patches / (3 * patches.std()), -1, 1)).astype(np.float32)


def compute_objective(theta, X, model):
    """Return the objective with the settings of `model`, and its gradient."""
    n_hidden, target = model.n_components, model.sparsity
    n_weights = 2 * X.shape[1] * n_hidden
    split_indices = [n_weights // 2, n_weights, n_weights + n_hidden]
    encoder, decoder, encoder_bias, decoder_bias = np.split(theta.astype(X.dtype), split_indices)
    encoder, decoder = encoder.reshape(-1, n_hidden), decoder.reshape(n_hidden, -1)
    hidden = X @ -encoder
    hidden -= encoder_bias
    with np.errstate(over="ignore"):
        np.exp(hidden, out=hidden)
    hidden += 1
    np.reciprocal(hidden, out=hidden)
    residual = hidden @ decoder
    residual += decoder_bias
    if model.decoder == "sigmoid":
        slope = expit(residual, out=residual) * (1 - residual)
    residual -= X
    rate = hidden.mean(0, dtype=float).clip(1e-9, 1 - 1e-9)
    value = (
        np.einsum("ij,ij->i", residual, residual).mean(dtype=float) / 2
        + model.weight_decay / 2 * np.square(theta[:n_weights]).sum()
        + model.sparsity_weight * (rel_entr(target, rate) + rel_entr(1 - target, 1 - rate)).sum()
    )
    if model.decoder == "sigmoid":
        residual *= slope
    delta = residual @ decoder.T
    delta += (model.sparsity_weight * ((1 - target) / (1 - rate) - target / rate)).astype(X.dtype)
    delta *= hidden
    delta *= 1 - hidden
    gradients = X.T @ delta, hidden.T @ residual, delta.sum(0, float), residual.sum(0, float)
    gradient = np.concatenate([part.ravel() for part in gradients], dtype=float) / len(X)
    gradient[:n_weights] += model.weight_decay * theta[:n_weights]
    return value, gradient


def fit_baseline(X, model, iterations):
    n_visible, n_hidden = X.shape[1], model.n_components
    limit = np.sqrt(6 / (n_visible + n_hidden + 1))
    weights = np.random.RandomState(0).uniform(-limit, limit, 2 * n_visible * n_hidden)
    theta = np.concatenate([weights, np.zeros(n_hidden + n_visible)])
    options = {"maxiter": iterations, "ftol": 0, "gtol": 0}
    return scipy.optimize.minimize(
        compute_objective, theta, (X, model), "L-BFGS-B", jac=True, options=options
    )


def compute_final_objective(model, X):
    """Return the objective of a fitted model, by the baseline's code."""
    weights = model.components_.T.ravel(), model.decoder_components_.ravel()
    theta = np.concatenate([*weights, model.intercept_, model.decoder_intercept_])
    return compute_objective(theta, X, model)[0]


def measure_speed(images, iterations):
    X = whiten_patches(sample_patches(images, 8, 100_000))
    model = SparseAutoencoder(random_state=0)
    SparseAutoencoder(4).fit(X[:20])  # load the compiled loops

    # Early line searches need several evaluations and later ones need one, so extrapolating the
    # time per evaluation favours the baseline.
    runs = []
    iteration_time = time_call(lambda: runs.append(fit_baseline(X, model, iterations)))
    iteration_time /= runs[0].nit if iterations >= EXERCISE_ITERATIONS else runs[0].nfev
    total = iteration_time * EXERCISE_ITERATIONS
    print(f"baseline: {iteration_time:.3f} s an iteration, {total:.0f} s for {EXERCISE_ITERATIONS}")

    elapsed = time_call(model.fit, X)
    value = compute_final_objective(model, X)
    print(
        f"default:  {elapsed:.2f} s, {total / elapsed:.0f} times sooner; "
        f"objective {value:.4f}, {value / EXERCISE_OBJECTIVE - 1:+.3%} from {EXERCISE_OBJECTIVE}"
    )

    model.set_params(solver="lbfgs", max_iter=3 * iterations)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        elapsed = time_call(model.fit, X) / model.n_iter_
    speedup = iteration_time / elapsed
    print(f"lbfgs:    {elapsed:.3f} s an iteration with set-up, {speedup:.1f} times as fast")


def generate_problems(images, n=6000):
    """Yield a name, the rows and the settings of each problem."""
    patches = sample_patches(images, 5, n)
    X, grey = (
        whiten_patches(patches),
        rescale_for_sigmoid(sample_patches(images.mean(3, keepdims=True), 8, n)),
    )
    for width in (16, 64, 200):
        yield f"5x5, {width} units", X, {"n_components": width}
    defaults = {"n_components": 64}
    for size in (3, 10):
        yield f"{size}x{size}", whiten_patches(sample_patches(images, size, n)), defaults
    for scale in (0.4, 10, 100):
        yield f"input times {scale}", X * np.float32(scale), defaults
    yield "not whitened", patches.astype(np.float32), defaults
    yield "sparsity 0.2", X, {**defaults, "sparsity": 0.2}
    yield "no sparsity penalty", X, {**defaults, "sparsity_weight": 0}
    exercise = {"decoder": "sigmoid", "weight_decay": 1e-4, "sparsity_weight": 3}
    yield "sigmoid, grey", grey, {**exercise, "n_components": 25, "sparsity": 0.01}
    yield "sigmoid, colour", patches.astype(np.float32), {**exercise, **defaults, "sparsity": 0.1}


def compare_minima(images):
    print(f"{'problem':22}{'baseline':>12}{'adam':>9}{'lbfgs':>9}   (* warned)")
    for name, X, parameters in generate_problems(images):
        best = fit_baseline(X, SparseAutoencoder(**parameters), REFERENCE_ITERATIONS).fun
        line = f"{name:22}{best:12.4f}"
        for solver in ("adam", "lbfgs"):
            with warnings.catch_warnings(record=True, action="always") as caught_warnings:
                model = SparseAutoencoder(**parameters, solver=solver, random_state=0).fit(X)
            excess = compute_final_objective(model, X) / best - 1
            line += f"{excess:+8.2%}{'*' if caught_warnings else ' '}"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--soundness", action="store_true")
    parser.add_argument("--iterations", type=int, default=12, help="of the baseline")
    arguments = parser.parse_args()
    print_machine_info("scipy")
    images = np.load(arguments.data / "ufldl.npz")["X_train"]
    if arguments.soundness:
        compare_minima(images)
    else:
        measure_speed(images, arguments.iterations)


if __name__ == "__main__":
    main()
