"""Standardisation of pooled features, in batches."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags, assert_all_finite
from sklearn.utils.validation import check_is_fitted

from skconv._heads.batches import (
    compute_column_moments,
    compute_mean_variance,
    get_float_dtype,
    map_batches,
)
from skconv._heads.checks import check_features, check_weights
from skconv._heads.groups import VARIANCE_FLOOR
from skconv._utils.base import Array, Estimator
from skconv._utils.memory import store_rows
from skconv._utils.validation import check_number, check_option

FILE_BYTES = 2**27  # a larger scaled matrix is memory-mapped from a temporary file


class FeatureScaler(Estimator, StandardScaler):
    """A ``StandardScaler`` for pooled features, which are many and share their units.

    It reads a batch of rows at a time, so the features may be a memory-mapped file. A result of
    more than 128 MB is an array that is mapped from a temporary file, so that a pipeline does not
    hold its features twice.

    Parameters
    ----------
    floor : float, default=0.001
        The fraction of the mean column variance that is added to each variance, so that a filter
        that was rarely active in training cannot dominate a new image. A few columns with a far
        larger variance, such as timestamps, are excluded from that mean.
    copy, with_mean, with_std : bool, default=True
        As for ``StandardScaler``.
    """

    __module__ = "skconv._heads"  # the path that stored models name

    # Request metadata by default, so that routing needs no `set_fit_request`.
    __metadata_request__fit: ClassVar = {"sample_weight": True}

    def __init__(
        self,
        *,
        floor: float = VARIANCE_FLOOR,
        copy: bool = True,
        with_mean: bool = True,
        with_std: bool = True,
    ) -> None:
        super().__init__(copy=copy, with_mean=with_mean, with_std=with_std)
        self.floor = floor

    def fit(self, X: Any, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Learn each column's mean and standard deviation."""
        self._check_parameters()
        rows = check_features(self, X, reset=True)
        weight = check_weights(sample_weight, len(rows))
        total, mean, variance = compute_column_moments(rows, weight, allow_nan=True)
        total = total.astype(np.int64) if sample_weight is None else total
        self.n_samples_seen_ = total if np.ptp(total) else total[0]
        self.mean_ = mean if self.with_mean or self.with_std else None
        self.var_ = variance if self.with_std else None
        return self._set_scale()

    def partial_fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        """Add a batch of rows to the statistics."""
        self._check_parameters()
        super().partial_fit(X, sample_weight=sample_weight)
        return self._set_scale()

    def transform(self, X: Any, copy: bool | None = None) -> Array:
        """Return the standardised features."""
        check_is_fitted(self)
        rows = check_features(self, X, reset=False)
        dtype = get_float_dtype(rows)
        mean = np.asarray(self.mean_ if self.with_mean else 0, dtype)
        scale = np.asarray(self.scale_ if self.with_std else 1, dtype)
        copy = self.copy if copy is None else copy
        overwrite = not copy and rows.flags.writeable and rows.dtype == dtype

        def standardize_batch(batch: Array, _: slice) -> Array:
            assert_all_finite(batch, allow_nan=True, input_name="X")
            scaled = np.subtract(batch, mean, out=batch if overwrite else None)
            return np.divide(scaled, scale, out=scaled)

        batches = map_batches(standardize_batch, rows)
        if overwrite:
            list(batches)
            return rows
        return store_rows(batches, len(rows), "Use fewer filters.", FILE_BYTES)

    def _check_parameters(self) -> None:
        check_number(self.floor, "floor", 0)
        for name in ("copy", "with_mean", "with_std"):
            check_option(getattr(self, name), name, (True, False))

    def _set_scale(self) -> Self:
        self.scale_ = None
        if self.var_ is not None:
            floor = self.floor * compute_mean_variance(self.var_)
            self.scale_ = np.sqrt(np.where(self.var_ + floor == 0, 1, self.var_ + floor))
        return self

    def _migrate(self, state: dict[str, Any], version: int) -> None:
        if version < 2:
            state["floor"] = VARIANCE_FLOOR

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.array_api_support = False
        return tags
