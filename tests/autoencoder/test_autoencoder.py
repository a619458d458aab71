import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import approx_fprime
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_info

from skconv import SparseAutoencoder, _autoencoder
from skconv._autoencoder.objective import Objective

both_solvers = pytest.mark.parametrize("solver", ["adam", "lbfgs"])
both_decoders = pytest.mark.parametrize("decoder", ["linear", "sigmoid"])
may_not_converge = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def make_rows(n=300, decoder="linear", spreads=(1, 1, 0.9, 0.8, 0.7, 0.6)):
    """Return sparse sources with the given spreads, rotated and off centre."""
    rng = np.random.RandomState(0)
    rotation = np.linalg.qr(rng.normal(size=(len(spreads), len(spreads))))[0]
    X = rng.laplace(scale=0.7, size=(n, len(spreads))) * spreads @ rotation + 0.5
    return X if decoder == "linear" else expit(2 * X - 1)


def make_autoencoder(**settings):
    return SparseAutoencoder(**{"n_components": 8, "sparsity": 0.1, "random_state": 0, **settings})


def get_weights(model):
    return model.components_, model.intercept_, model.decoder_components_, model.decoder_intercept_


def compute_objective(model, X, weights=None):
    """Return the exercise's objective, written as it is published."""
    W1, b1, W2, b2 = weights or get_weights(model)
    hidden = expit(X @ W1.T + b1)
    output = hidden @ W2 + b2 if model.decoder == "linear" else expit(hidden @ W2 + b2)
    p, q = model.sparsity, hidden.mean(axis=0)
    return (
        np.sum((output - X) ** 2) / (2 * len(X))
        + model.weight_decay * (np.sum(W1**2) + np.sum(W2**2)) / 2
        + model.sparsity_weight * np.sum(p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q)))
    )


@both_decoders
def test_gradient_matches_finite_differences(decoder):
    X = make_rows(1100, decoder, spreads=(3, 1, 0.5, 0.001))  # two blocks, and a faint axis
    settings = {"sparsity": 0.1, "sparsity_weight": 3.0, "weight_decay": 1e-3}
    objective = Objective(X, 3, **settings, linear=decoder == "linear", dtype=np.float64)
    theta = np.random.RandomState(0).normal(size=objective.size)
    expected = approx_fprime(theta, lambda point: objective(point)[0])
    assert_allclose(objective(theta)[1], expected, atol=1e-6)


@both_decoders
def test_lbfgs_ends_where_the_published_objective_is_flat(decoder):
    X = make_rows(decoder=decoder)
    model = make_autoencoder(n_components=3, decoder=decoder, weight_decay=5e-4, tol=1e-12).fit(X)
    assert model.loss_curve_[-1] == pytest.approx(compute_objective(model, X), rel=1e-7)
    assert np.all(np.diff(model.loss_curve_) <= 0)
    assert np.abs(model.components_).max() > 0.1
    weights = get_weights(model)
    for i, array in enumerate(weights):

        def compute_varied_objective(flat, i=i, shape=array.shape):
            return compute_objective(
                model, X, (*weights[:i], flat.reshape(shape), *weights[i + 1 :])
            )

        assert_allclose(approx_fprime(array.ravel(), compute_varied_objective), 0, atol=1e-4)


@pytest.mark.slow
@both_decoders
def test_adam_reaches_the_minimum_of_lbfgs(decoder):
    X = make_rows(600, decoder)
    adam, lbfgs = (
        make_autoencoder(decoder=decoder, solver=solver, weight_decay=1e-3).fit(X)
        for solver in ("adam", "lbfgs")
    )
    assert compute_objective(adam, X) < 1.03 * compute_objective(
        lbfgs, X
    )  # local minima of 8 units differ by 2%
    assert adam.loss_curve_[-1] == pytest.approx(compute_objective(adam, X), rel=0.005)


def test_faint_axes_get_no_filter_but_count_in_the_loss():
    X = make_rows(spreads=(1, 1, 0.05, 0.05))
    weakest_axis = np.linalg.eigh(np.cov(X.T))[1][:, 0]
    model = make_autoencoder().fit(X)
    assert_allclose(model.components_ @ weakest_axis, 0, atol=1e-12)
    assert model.loss_curve_[-1] == pytest.approx(compute_objective(model, X), rel=1e-3)
    with pytest.warns(ConvergenceWarning):
        model.set_params(weight_decay=0, max_iter=5).fit(X)
    assert np.abs(model.components_ @ weakest_axis).max() > 1e-3


@may_not_converge
def test_linear_decoder_is_the_best_for_its_encoder():
    X = make_rows(1100)
    model = make_autoencoder(solver="adam", max_iter=30).fit(X)
    codes = model.transform(X)
    residual = model.inverse_transform(codes) - X
    gradient = codes.T @ residual / len(X) + model.weight_decay * model.decoder_components_
    assert_allclose(gradient, 0, atol=1e-5)
    assert_allclose(residual.mean(axis=0), 0, atol=1e-5)


@may_not_converge
@both_decoders
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_methods_follow_the_attributes(decoder, dtype):
    X = make_rows(1100, decoder).astype(dtype)
    model = make_autoencoder(decoder=decoder, max_iter=10).fit(X)
    W1, b1, W2, b2 = get_weights(model)
    codes = model.transform(X)
    output = model.inverse_transform(codes)
    assert codes.dtype == output.dtype == W1.dtype == dtype
    assert_allclose(codes, expit(X @ W1.T + b1), atol=1e-6)
    assert_allclose(
        output, codes @ W2 + b2 if decoder == "linear" else expit(codes @ W2 + b2), 1e-5
    )
    assert model.score(X) == pytest.approx(-np.sum((output - X) ** 2) / (2 * len(X)), rel=1e-5)
    assert model.n_iter_ == len(model.loss_curve_) == 10
    assert list(model.get_feature_names_out()) == [f"sparseautoencoder{i}" for i in range(8)]
    fitted = [value for name, value in vars(model).items() if name not in model.get_params()]
    assert all(isinstance(value, np.ndarray | int) for value in fitted)


def test_grid_search_prefers_the_better_reconstruction():
    search = GridSearchCV(make_autoencoder(tol=1e-3), {"n_components": [1, 8]}, cv=2).fit(
        make_rows()
    )
    assert search.best_params_ == {"n_components": 8}


@may_not_converge
@pytest.mark.parametrize(("n_rows", "solver"), [(2000, "lbfgs"), (2001, "adam")])
def test_auto_picks_adam_for_many_rows(n_rows, solver):
    auto, chosen = (
        make_autoencoder(solver=s, max_iter=2).fit(make_rows(n_rows)) for s in ("auto", solver)
    )
    assert_array_equal(auto.components_, chosen.components_)


@may_not_converge
@both_solvers
def test_model_depends_on_the_seed_and_not_on_the_threads(solver, two_blas_threads, monkeypatch):
    def fit(n_threads, seed):
        monkeypatch.setattr(_autoencoder, "count_free_cores", lambda: n_threads)
        model = make_autoencoder(n_components=200, solver=solver, max_iter=2, random_state=seed)
        return np.concatenate(get_weights(model.fit(make_rows(3100, spreads=[1] * 40))), axis=None)

    assert_array_equal(fit(1, 0), fit(3, 0))
    assert not np.allclose(fit(1, 0), fit(1, 1))


@both_solvers
def test_warns_when_stopped_early(solver):
    with pytest.warns(ConvergenceWarning, match="max_iter=12"):
        make_autoencoder(solver=solver, max_iter=12).fit(make_rows(2000))


@may_not_converge
@both_solvers
@pytest.mark.parametrize(
    ("X", "settings"),
    [
        pytest.param(make_rows() * 1e4, {}, id="times 10,000"),
        pytest.param(make_rows() * 1e15, {}, id="times 1e15"),
        pytest.param(make_rows() * 1e-20, {"weight_decay": 0}, id="times 1e-20"),
        pytest.param(make_rows(), {"weight_decay": 0, "sparsity_weight": 0}, id="no penalty"),
        pytest.param(make_rows(), {"sparsity": 1e-12}, id="never firing"),
        pytest.param(make_rows(), {"sparsity": 1 - 1e-12}, id="always firing"),
        pytest.param(make_rows() > 0, {"decoder": "sigmoid", "weight_decay": 0}, id="binary"),
        pytest.param(np.ones((20, 3)), {"weight_decay": 0}, id="constant"),
        pytest.param(make_rows(1), {}, id="one row"),
        pytest.param(make_rows(4), {}, id="fewer rows than columns"),
    ],
)
def test_extreme_problems_stay_finite(solver, X, settings):
    X = X.astype(np.float32)
    model = make_autoencoder(solver=solver, max_iter=60, **settings).fit(X)
    for array in (*get_weights(model), model.loss_curve_, model.transform(X), model.score(X)):
        assert np.isfinite(array).all()


@pytest.mark.parametrize("bias", [-1e4, 1e4])
def test_objective_is_finite_on_saturated_units(bias):
    settings = {"sparsity": 0.1, "sparsity_weight": 3.0, "weight_decay": 1e-3}
    objective = Objective(make_rows(), 3, **settings, linear=True, dtype=np.float32)
    value, gradient = objective(np.full(objective.size, bias) * (objective.decay == 0))
    assert np.isfinite(np.append(gradient, value)).all()


@may_not_converge
@both_solvers
def test_a_large_offset_costs_float32_no_accuracy(solver):
    X = np.round(make_rows() * 64).astype(np.float32) / 64  # exact after the shift as well
    centered, shifted = (
        make_autoencoder(solver=solver, max_iter=15).fit_transform(rows)
        for rows in (X, X + 100_000)
    )
    assert_allclose(shifted, centered, atol=1e-5)


@both_solvers
def test_an_interrupt_leaves_no_thread_and_no_limit(solver, two_blas_threads, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Objective, "backward", raise_interrupt)
    before = threadpool_info(), set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        make_autoencoder(solver=solver).fit(make_rows(5000))
    started = set(threading.enumerate()) - before[1]
    assert threadpool_info() == before[0]
    assert all(thread.daemon for thread in started)  # tqdm keeps a monitor


@may_not_converge
@pytest.mark.parametrize("verbose", [False, True])
def test_progress_bar_only_when_verbose(verbose, capsys):
    make_autoencoder(max_iter=3, verbose=verbose).fit(make_rows())
    assert ("3/3" in capsys.readouterr().err) == verbose


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_components", 0),
        ("sparsity", 0),
        ("sparsity", 1),
        ("sparsity_weight", -1),
        ("weight_decay", np.nan),
        ("decoder", "relu"),
        ("solver", "sgd"),
        ("max_iter", 0),
        ("tol", -1),
    ],
)
def test_bad_parameters_are_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        make_autoencoder(**{name: value}).fit(make_rows())


def test_sigmoid_decoder_refuses_what_it_cannot_reconstruct():
    with pytest.raises(ValueError, match=r"\[0, 1\], but X runs from 0 to 255"):
        make_autoencoder(decoder="sigmoid").fit([[0, 255], [3, 4]])


def test_inverse_transform_refuses_another_width():
    with pytest.raises(ValueError, match=r"6 columns.*8 components"):
        make_autoencoder(tol=0.1).fit(make_rows()).inverse_transform(make_rows())


def test_absurd_width_is_refused_before_allocating():
    with pytest.raises(ValueError, match=r"GB.*fewer components"):
        make_autoencoder(n_components=10**10).fit(make_rows())


@pytest.mark.slow
def test_numba_loads_only_for_training():
    code = "import sys, skconv._autoencoder; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
