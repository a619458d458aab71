"""ZCA whitening."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from skconv._kernels.symmetry import check_permutations
from skconv._utils.base import Array, RowTransformer
from skconv._utils.covariance import compute_mean_and_covariance
from skconv._utils.validation import check_memory, check_number


class ZCAWhitener(OneToOneFeatureMixin, RowTransformer):
    """Decorrelate the columns while staying as close as possible to the input.

    With the covariance ``U diag(s) U.T``, divided by the number of rows, a row ``x`` becomes
    ``(x - mean) @ U diag(1 / sqrt(s + epsilon)) U.T``.

    Parameters
    ----------
    epsilon : float, default=0.1
        Added to each variance, so that low-variance directions are not amplified. With 0,
        directions without variance map to zero.
    noise : float, default=0.0
        Raises `epsilon` by this many times the lower quartile of the variances. Noise in the
        pixels dominates those variances, so noisy images are whitened less than clean ones.

    Attributes
    ----------
    mean_ : ndarray of shape (n_features,)
        The mean row.
    whitening_ : ndarray of shape (n_features, n_features)
        The symmetric matrix that multiplies centred rows.
    coloring_ : ndarray of shape (n_features, n_features)
        Its inverse.

    Examples
    --------
    >>> import numpy as np
    >>> from skconv import ZCAWhitener
    >>> X = np.random.default_rng(0).normal(size=(500, 2)) @ [[3, 1], [0, 1]]
    >>> white = ZCAWhitener(epsilon=0).fit_transform(X)
    >>> np.allclose(white.T @ white / 500, np.eye(2))
    True
    """

    def __init__(self, epsilon: float = 0.1, *, noise: float = 0.0) -> None:
        self.epsilon = epsilon
        self.noise = noise

    def fit(self, X: ArrayLike, y: object = None, *, permutations: ArrayLike | None = None) -> Self:
        """Learn the mean and the covariance of the rows of `X`.

        `permutations` is a group of column permutations, one per row. The result is then the same
        as for all permuted copies of `X` together, and commutes with each permutation.
        """
        check_number(self.epsilon, "epsilon", 0)
        check_number(self.noise, "noise", 0)
        X = self._check_rows(X, reset=True)
        n_columns = X.shape[1]
        check_memory(
            (5, n_columns, n_columns),  # the covariance, its eigenvectors and the results
            np.float64,
            f"Whitening {n_columns:,} columns, with matrices",
            "Whiten small patches, as the encoder of ConvolutionalFeatures, and not whole images.",
        )
        self.mean_, covariance = compute_mean_and_covariance(X)
        if permutations is not None:
            group = check_permutations(permutations, n_columns)
            symmetric_mean = self.mean_[group].mean(axis=0)
            covariance += np.outer(self.mean_ - symmetric_mean, self.mean_ - symmetric_mean)
            total: Any = sum(covariance[order].take(order, 1) for order in group)
            covariance = total / len(group)
            self.mean_ = symmetric_mean
        variances, axes = np.linalg.eigh(covariance)

        # Variance that rounding alone explains: that of the input, and that of the solver.
        resolution = float(np.finfo(X.dtype).eps) ** 2
        rounding_variance = resolution * np.square(self.mean_).max()
        rounding_variance += (
            n_columns * variances[-1] * max(100 * resolution, np.finfo(np.float64).eps)
        )
        variances = variances.clip(0)
        deviation = np.sqrt(variances + self.epsilon + self.noise * np.quantile(variances, 0.25))
        gain = np.divide(
            1,
            deviation,
            out=np.zeros(n_columns),
            where=deviation**2 > (self.epsilon == 0) * rounding_variance,
        )
        self.whitening_, self.coloring_ = (axes * gain) @ axes.T, (axes * deviation) @ axes.T
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Whiten the rows of `X`."""
        X = self._check_rows(X, reset=False)
        centered = np.subtract(X, self.mean_, out=np.empty_like(X))
        return centered @ self.whitening_.astype(X.dtype)

    def inverse_transform(self, X: ArrayLike) -> Array:
        """Return the rows whose whitened form is `X`."""
        check_is_fitted(self)
        whitened = check_array(X, dtype=[np.float64, np.float32])
        if whitened.shape[1] != len(self.mean_):
            raise ValueError(f"Expected {len(self.mean_)} columns, got {whitened.shape[1]}.")
        return (whitened @ self.coloring_ + self.mean_).astype(whitened.dtype)

    def _migrate(self, state: dict[str, Any], version: int) -> None:
        if version < 2:
            state["noise"] = 0.0
