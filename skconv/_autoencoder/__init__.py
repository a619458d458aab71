"""The sparse autoencoder of the UFLDL exercises."""

import functools
import math
import warnings
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted
from tqdm import tqdm

from skconv._autoencoder.objective import Objective, split_rows
from skconv._autoencoder.solvers import (
    ADAM_TOL,
    LBFGS_ITERATIONS,
    LBFGS_TOL,
    compute_default_epochs,
    run_adam,
    run_lbfgs,
)
from skconv._cuda import check_device
from skconv._kernels.symmetry import check_permutations, expand_orbits
from skconv._utils.base import Array, RowTransformer, Seed
from skconv._utils.threads import count_free_cores, limit_blas_threads, map_in_threads
from skconv._utils.validation import check_memory, check_number, check_option

LBFGS_MAX_ROWS = 2000  # from here on, a few hundred passes over all rows cost more than Adam


class SparseAutoencoder(ClassNamePrefixFeaturesOutMixin, RowTransformer):
    """Learn features that reconstruct their input while each is rarely active.

    Over the m rows x of `X`, with activations ``a = sigmoid(x W1.T + b1)`` and reconstructions
    ``r = a W2 + b2``, it minimises::

        sum(|r - x|^2) / (2 m)
        + weight_decay * (|W1|^2 + |W2|^2) / 2
        + sparsity_weight * sum(KL(sparsity || q))

    where q is a unit's mean activation, and KL the divergence between two Bernoulli distributions.
    The defaults suit whitened patches, whose strong directions have a variance near 1.

    Parameters
    ----------
    n_components : int, default=400
        Number of hidden units.
    sparsity : float in (0, 1), default=0.035
        Target for each unit's mean activation.
    sparsity_weight : float, default=5.0
        Weight of the penalty for missing that target.
    weight_decay : float, default=3e-3
        Weight of the penalty on the squared weights. Biases are free.
    decoder : {"linear", "sigmoid"}, default="linear"
        ``"sigmoid"`` applies a sigmoid to the reconstruction, and is fitted on values in [0, 1].
    solver : {"auto", "adam", "lbfgs"}, default="auto"
        ``"lbfgs"`` uses all rows in each iteration, and holds all their activations in memory.
        ``"adam"`` uses batches of 512 rows, in float32. ``"auto"`` picks Adam above 2,000 rows.
    max_iter : int, default=None
        Epochs of Adam, which always runs them all, or the most iterations of L-BFGS. ``None``
        gives Adam enough epochs for 1,500 updates (up to 4,000 for a small model), and L-BFGS
        2,000 iterations.
    tol : float, default=None
        The fit has converged when the objective falls by less than this fraction per
        update: by default 1e-4 for Adam, and 1e-5 for L-BFGS, which then stops. A fit that ends
        sooner gives a ``ConvergenceWarning``.
    device : {"cpu", "cuda"}, default="cpu"
        "cuda" trains on an NVIDIA GPU. The fitted model needs none.
    random_state : int, RandomState instance or None, default=None
        Seeds the first weights and the batches.
    verbose : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The encoder's weights, W1.
    intercept_ : ndarray of shape (n_components,)
        The encoder's biases, b1.
    decoder_components_ : ndarray of shape (n_components, n_features)
        The decoder's weights, W2.
    decoder_intercept_ : ndarray of shape (n_features,)
        The decoder's biases, b2.
    loss_curve_ : ndarray of shape (n_iter_,)
        The objective after each iteration of L-BFGS, or its estimate during each epoch of Adam.
    n_iter_ : int
        Number of iterations or epochs run.
    n_features_in_ : int
        Number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if `X` had any.

    Notes
    -----
    The encoder ignores principal axes of `X` whose variance is too small to offset their weight
    decay; with ``weight_decay=0`` it keeps them all. A linear decoder is solved exactly once the
    solver ends, so the model's objective is a little below the end of `loss_curve_`.

    Examples
    --------
    >>> import numpy as np
    >>> from skconv import SparseAutoencoder
    >>> X = np.random.RandomState(0).laplace(size=(500, 6))
    >>> autoencoder = SparseAutoencoder(12, sparsity=0.1, random_state=0).fit(X)
    >>> codes = autoencoder.transform(X)
    >>> codes.shape
    (500, 12)
    >>> print(f"{codes.mean():.1f}")
    0.1
    >>> autoencoder.inverse_transform(codes).shape
    (500, 6)
    """

    def __init__(
        self,
        n_components: int = 400,
        *,
        sparsity: float = 0.035,
        sparsity_weight: float = 5.0,
        weight_decay: float = 3e-3,
        decoder: Literal["linear", "sigmoid"] = "linear",
        solver: Literal["auto", "adam", "lbfgs"] = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        device: str = "cpu",
        random_state: Seed = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.sparsity = sparsity
        self.sparsity_weight = sparsity_weight
        self.weight_decay = weight_decay
        self.decoder = decoder
        self.solver = solver
        self.max_iter = max_iter
        self.tol = tol
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: object = None, *, permutations: ArrayLike | None = None) -> Self:
        """Learn the weights from the rows of `X`; `y` is ignored.

        `permutations` is a group of column permutations, one per row. The encoder's units then
        form orbits that share their weights, and `n_components` is rounded up to whole orbits.
        """
        self._check_parameters()
        X = self._check_rows(X, reset=True)
        group = check_permutations(permutations, X.shape[1])
        if len(group) > 1:  # as many rows as before, with an exactly symmetric covariance
            X = expand_orbits(X[:: len(group)], group)
        use_adam = self.solver == "adam" or (self.solver == "auto" and len(X) > LBFGS_MAX_ROWS)
        self._check_problem(X, use_adam)
        with limit_blas_threads():
            objective = Objective(
                X,
                math.ceil(self.n_components / len(group)) * len(group),
                sparsity=float(self.sparsity),
                sparsity_weight=float(self.sparsity_weight),
                weight_decay=float(self.weight_decay),
                linear=self.decoder == "linear",
                dtype=np.float32 if use_adam else X.dtype.type,  # batch noise hides rounding
                mapper=functools.partial(map_in_threads, n_threads=count_free_cores()),
                on_gpu=self.device == "cuda",
                permutations=group if len(group) > 1 else None,
            )
            theta, losses, converged = self._minimize_objective(objective, use_adam)
            weights = objective.extract_weights(theta)

        self.components_ = weights.encoder.astype(X.dtype)
        # The bias cancels the data's offset, so it follows the rounded weights, in float64.
        rounding = weights.encoder - self.components_
        self.intercept_ = weights.encoder_bias + rounding @ objective.mean
        self.decoder_components_ = weights.decoder.astype(X.dtype)
        self.decoder_intercept_ = weights.decoder_bias
        self.loss_curve_, self.n_iter_ = np.array(losses), len(losses)
        if not converged:
            warnings.warn(
                f"SparseAutoencoder had not converged at max_iter={self.n_iter_}. Raise max_iter, "
                "and whiten the input with ZCAWhitener if it is not white.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _minimize_objective(
        self, objective: Objective, use_adam: bool
    ) -> tuple[Array, list[float], bool]:
        rng = check_random_state(self.random_state)
        if use_adam:
            unit, max_iter, tol = "epoch", compute_default_epochs(objective), ADAM_TOL
        else:
            unit, max_iter, tol = "iteration", LBFGS_ITERATIONS, LBFGS_TOL
        max_iter = max_iter if self.max_iter is None else int(self.max_iter)
        tol = tol if self.tol is None else self.tol
        losses = []
        with tqdm(desc="Autoencoder", total=max_iter, unit=unit, disable=not self.verbose) as bar:

            def report_loss(loss: float) -> None:
                losses.append(loss * objective.unit)
                bar.set_postfix(objective=losses[-1], refresh=False)
                bar.update()

            problem = objective, objective.initialize_parameters(rng), max_iter, tol, report_loss
            theta, converged = run_adam(*problem, rng) if use_adam else run_lbfgs(*problem)
        return theta, losses, converged

    def transform(self, X: ArrayLike) -> Array:
        """Return the activations, ``sigmoid(X @ components_.T + intercept_)``."""
        X = self._check_rows(X, reset=False)
        shape = len(X), len(self.components_)
        check_memory(shape, X.dtype, "Activations", "Transform fewer rows at a time.")
        codes = np.empty(shape, X.dtype)
        for rows in split_rows(len(X)):
            codes[rows] = self._encode_rows(X[rows])
        return codes

    def inverse_transform(self, X: ArrayLike) -> Array:
        """Return the rows that the activations `X` decode to."""
        check_is_fitted(self)
        codes = check_array(X, dtype=[np.float64, np.float32])
        if codes.shape[1] != len(self.components_):
            raise ValueError(
                f"X has {codes.shape[1]} columns, but this autoencoder has "
                f"{len(self.components_)} components. Pass what transform returns."
            )
        return self._decode_rows(codes).astype(codes.dtype, copy=False)

    def score(self, X: ArrayLike, y: object = None) -> float:
        """Return minus the reconstruction error: the objective's first term, on the rows `X`."""
        X = self._check_rows(X, reset=False)
        residuals = (
            self._decode_rows(self._encode_rows(X[rows])) - X[rows] for rows in split_rows(len(X))
        )
        return -float(sum(np.vdot(residual, residual) for residual in residuals)) / (2 * len(X))

    def _encode_rows(self, X: Array) -> Array:
        # In float32, a large offset in X would cancel against the bias and leave only rounding.
        logits = X.astype(np.float64, copy=False) @ self.components_.T + self.intercept_
        with np.errstate(over="ignore", under="ignore"):  # several times as fast as expit
            return 1 / (1 + np.exp(-logits.astype(X.dtype, copy=False)))

    def _decode_rows(self, codes: Array) -> Array:
        outputs = codes @ self.decoder_components_ + self.decoder_intercept_
        return outputs if self.decoder == "linear" else expit(outputs)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _check_parameters(self) -> None:
        check_number(self.n_components, "n_components", 1, integer=True)
        check_number(self.sparsity, "sparsity", 0, 1, ends="()")
        check_number(self.sparsity_weight, "sparsity_weight", 0)
        check_number(self.weight_decay, "weight_decay", 0)
        check_option(self.decoder, "decoder", ("linear", "sigmoid"))
        check_option(self.solver, "solver", ("auto", "adam", "lbfgs"))
        if self.max_iter is not None:
            check_number(self.max_iter, "max_iter", 1, integer=True)
        if self.tol is not None:
            check_number(self.tol, "tol", 0)
        check_device(self.device)

    def _migrate(self, state: dict[str, Any], version: int) -> None:
        state.setdefault("device", "cpu")

    def _check_problem(self, X: Array, use_adam: bool) -> None:
        if self.decoder == "sigmoid" and not 0 <= X.min() <= X.max() <= 1:
            raise ValueError(
                f'decoder="sigmoid" can only reconstruct values in [0, 1], but X runs from '
                f'{X.min():.6g} to {X.max():.6g}. Rescale X, or use decoder="linear".'
            )
        (n_rows, n_features), n_units = X.shape, self.n_components
        copies = 12 if use_adam else 64  # two layers, times the solver's gradients and history
        hint = "Use fewer components or smaller patches."
        check_memory((copies, n_units, n_features), np.float64, "The solver's weights", hint)
        check_memory((4, min(X.shape), n_features), np.float64, "The principal axes", hint)
        if self.decoder == "linear":
            check_memory((4, n_units, n_units), np.float64, "The decoder's equations", hint)
        if not use_adam:
            check_memory((n_rows, n_units), X.dtype, "Activations", 'Use solver="adam".')
