"""Base classes and type aliases for all estimators."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

type Array = NDArray[Any]
type Seed = int | np.random.RandomState | None

FORMAT_VERSION = 3  # increment it and extend `_migrate` when fitted attributes change


class Estimator(BaseEstimator):
    """An estimator that records the format in which it is saved."""

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop("_format_version")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"This {type(self).__name__} was saved in format {version}, but this skconv reads "
                f"formats up to {FORMAT_VERSION}. Upgrade skconv."
            )
        self._migrate(state, version)
        super().__setstate__(state)

    def _migrate(self, state: dict[str, Any], version: int) -> None:
        """Convert a state that was saved in format `version` to the current format, in place."""


class RowTransformer(TransformerMixin, Estimator):
    """A transformer of patches, one per row, that preserves float32 and float64."""

    def _check_rows(self, X: ArrayLike, *, reset: bool) -> Array:
        """Return `X` as a matrix of floats; `reset` is true in `fit`."""
        if not reset:
            check_is_fitted(self)
        if len(getattr(X, "shape", ())) > 2:
            raise ValueError(
                f"{type(self).__name__} takes patches, one a row, but got shape {np.shape(X)}. "
                "For images, make it the encoder of a convolution: make_pipeline("
                "ConvolutionalFeatures(make_pipeline(ZCAWhitener(), SparseAutoencoder())), "
                "MeanPooler(19), classifier)."
            )
        if np.ma.is_masked(X):
            raise ValueError(f"{type(self).__name__} got masked values. Drop or fill those rows.")
        if isinstance(X, np.ndarray):  # a big-endian float32 is still a float32
            X = X.astype(X.dtype.newbyteorder("="), copy=False)
        return validate_data(self, X, reset=reset, dtype=[np.float64, np.float32], order="C")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
