"""Input validation for the scaler and the heads."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from skconv._utils.base import Array


def check_features(estimator: Any, X: Any, *, reset: bool, min_rows: int = 1) -> Array:
    """Return `X` as a matrix, without reading or converting a memory-mapped file.

    The caller checks that the values are finite, as it reads them.
    """
    if not reset and _matches_fitted_input(estimator, X):
        return X
    if np.ma.is_masked(X):
        raise ValueError("X has masked values. Remove or fill those rows.")
    return validate_data(
        estimator,
        X,
        reset=reset,
        dtype="numeric" if isinstance(X, np.memmap) else [np.float64, np.float32],
        ensure_all_finite=False,
        ensure_min_samples=min_rows,
    )


def check_no_missing(values: Any, name: str) -> None:
    """Reject masked values, None, NaN, NaT and pandas' NA in per-row `values`, such as labels.

    scikit-learn ignores masks, and converts some of the others to numbers or to the string "nan".
    """
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if not array.ndim:  # None, a scalar or a sparse matrix, which the caller validates
        return
    if np.ma.is_masked(values):
        missing_mask = np.ma.getmaskarray(values)
    elif array.dtype == object:
        # NaN and NaT differ from themselves, and any comparison with NA gives NA.
        flags = [x is None or str(x == x) in ("False", "<NA>") for x in array.flat]
        missing_mask = np.reshape(flags, array.shape)
    else:
        missing_mask = array != array
    if missing_mask.any():
        index = tuple(np.argwhere(missing_mask)[0])
        value = "masked" if np.ma.is_masked(values) else array[index]
        raise ValueError(f"{name} has a missing value: row {index[0]} is {value}. Remove that row.")


def _matches_fitted_input(estimator: Any, X: Any) -> bool:
    """Return whether `X` can skip `validate_data`, which is slower than scoring one row."""
    return (
        type(X) is np.ndarray
        and X.dtype == np.float32
        and X.shape[1:] == (getattr(estimator, "n_features_in_", None),)
        and len(X) > 0
        and not hasattr(estimator, "feature_names_in_")
    )


def check_weights(weights: ArrayLike | None, row_count: int, name: str = "sample_weight") -> Array:
    """Return a weight for each of `row_count` rows."""
    if weights is None or np.isscalar(weights):
        weights = np.full(row_count, 1 if weights is None else weights)
    array = check_array(weights, ensure_2d=False, dtype=np.float64, input_name=name)
    if array.shape != (row_count,):
        raise ValueError(
            f"{name} must have one value for each of {row_count} rows; got {array.shape}."
        )
    if array.min() < 0:
        raise ValueError(f"Negative values in {name} are not allowed; got {array.min()}.")
    if not array.any():
        raise ValueError(f"{name} is zero for all rows. At least one weight must be positive.")
    return array
