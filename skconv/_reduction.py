"""Channel reduction between two layers."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin

from skconv._utils.base import Array, RowTransformer
from skconv._utils.covariance import compute_mean_and_covariance
from skconv._utils.validation import check_memory, check_number


class ChannelReducer(ClassNamePrefixFeaturesOutMixin, RowTransformer):
    """Project centred rows on their leading principal axes.

    As the encoder of a convolution with ``patch_size=1``, it gives the next layer fewer channels,
    and so less work. Unlike ``PCA`` it also accepts fewer columns than `max_components`, so a
    search can vary the size of the preceding layer.

    Parameters
    ----------
    max_components : int, default=96
        The maximum number of axes.

    Attributes
    ----------
    mean_ : ndarray of shape (n_features,)
        The mean row.
    components_ : ndarray of shape (n_components, n_features)
        The axes, as unit rows, by decreasing variance. Each one's largest entry is positive.

    Examples
    --------
    >>> from skconv import ChannelReducer
    >>> ChannelReducer(1).fit_transform([[0, 0], [6, 8]]).round(3).tolist()
    [[-5.0], [5.0]]
    """

    def __init__(self, max_components: int = 96) -> None:
        self.max_components = max_components

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Learn the mean and the axes of the rows of `X`."""
        check_number(self.max_components, "max_components", 1, integer=True)
        X = self._check_rows(X, reset=True)
        check_memory((3, X.shape[1], X.shape[1]), np.float64, "Matrices", "Use fewer channels.")
        self.mean_, covariance = compute_mean_and_covariance(X)
        axes = np.linalg.eigh(covariance)[1].T[::-1][: self.max_components]
        largest = np.take_along_axis(axes, np.abs(axes).argmax(axis=1, keepdims=True), 1)
        self.components_ = axes * np.sign(largest)
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Return the coordinates of the rows of `X` along the axes."""
        X = self._check_rows(X, reset=False)
        centered = np.subtract(X, self.mean_, out=np.empty_like(X))
        return centered @ self.components_.T.astype(X.dtype)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)
