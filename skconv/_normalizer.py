"""Contrast normalisation of patches."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OneToOneFeatureMixin

from skconv._utils.base import Array, RowTransformer
from skconv._utils.validation import check_number, check_option


class PatchNormalizer(OneToOneFeatureMixin, RowTransformer):
    """Give every patch the same brightness and contrast.

    Each row is centred on its own mean, and divided by ``sqrt(its mean square + floor_)``.

    Parameters
    ----------
    center : bool, default=True
        Whether to remove each row's mean. Turn it off for the outputs of an earlier layer.
    epsilon : float, default=0.01
        The floor, as a fraction of the training rows' average mean square. It keeps the noise in
        nearly flat patches from being amplified.

    Attributes
    ----------
    floor_ : float
        `epsilon` times the training rows' average mean square.

    Examples
    --------
    >>> from skconv import PatchNormalizer
    >>> PatchNormalizer(epsilon=0).fit_transform([[0, 2], [100, 300], [5, 5]]).tolist()
    [[-1.0, 1.0], [-1.0, 1.0], [0.0, 0.0]]
    """

    def __init__(self, center: bool = True, *, epsilon: float = 0.01) -> None:
        self.center = center
        self.epsilon = epsilon

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Learn the average contrast of the rows of `X`."""
        check_option(self.center, "center", (True, False))
        check_number(self.epsilon, "epsilon", 0)
        _, energy = self._compute_energy(self._check_rows(X, reset=True))
        self.floor_ = float(self.epsilon * energy.mean())
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Normalise each row of `X`."""
        rows, energy = self._compute_energy(self._check_rows(X, reset=False))
        deviation = np.sqrt(energy + self.floor_)
        rows /= np.where(deviation > 0, deviation, 1).astype(rows.dtype)[:, None]
        return rows

    def _compute_energy(self, X: Array) -> tuple[Array, Array]:
        """Return a copy of the rows, centred if `center` is true, and their mean squares."""
        # Subtracting the first value makes a constant row exactly zero, and avoids cancellation.
        rows = X - X[:, :1] if self.center else X.copy()
        if self.center:
            rows -= rows.mean(axis=1, keepdims=True)
        return rows, np.einsum("ij,ij->i", rows, rows, dtype=np.float64) / X.shape[1]
