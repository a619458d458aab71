"""Collapse a fitted encoder into one bank of filters."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from skconv._autoencoder import SparseAutoencoder
from skconv._kernels.bank import FilterBank
from skconv._normalizer import PatchNormalizer
from skconv._reduction import ChannelReducer
from skconv._threshold import ThresholdEncoder
from skconv._utils.base import Array
from skconv._utils.composition import flatten_steps
from skconv._whitening import ZCAWhitener

# Below this, a centring normaliser amplifies the filters' float32 rounding in flat patches past
# 1e-5. Explicit patches are centred before any product, so they stay exact.
MIN_EPSILON = 1e-3
SAFE_RANGE = 256  # in multiples of the signal scale; bounds the relative FFT error by 1e-5


def _get_pca_map(step: PCA) -> tuple[Any, Any]:
    variances = step.explained_variance_
    deviation = np.maximum(np.sqrt(variances), np.finfo(variances.dtype).eps) if step.whiten else 1
    return step.mean_, step.components_.T.astype(np.float64) / deviation


def _get_scaler_map(step: StandardScaler) -> tuple[Any, Any]:
    ones = np.ones(step.n_features_in_)
    return step.mean_ if step.with_mean else 0 * ones, 1 / step.scale_ if step.with_std else ones


# Each gives (mean, matrix) of x -> (x - mean) @ matrix; a vector stands for a diagonal matrix.
# The keys are exact types, since a subclass may override `transform`.
AFFINE: dict[type, Callable[[Any], tuple[Any, Any]]] = {
    ZCAWhitener: lambda step: (step.mean_, step.whitening_),
    ChannelReducer: lambda step: (step.mean_, step.components_.T),
    PCA: _get_pca_map,
    StandardScaler: _get_scaler_map,
}


def fold_encoder(
    encoder: Any, patch_shape: tuple[int, int, int], offset: Array
) -> FilterBank | None:
    """Return the bank that computes `encoder.transform` of patches, or None if there is none.

    The encoder must be a `PatchNormalizer`, affine steps and an activation, each optional. The
    filters are rounded to float32, and the bias absorbs that rounding at the pixel `offset`.
    """
    steps = flatten_steps(encoder)
    normalizer = steps.pop(0) if steps and type(steps[0]) is PatchNormalizer else None
    last = steps.pop() if steps and type(steps[-1]) not in AFFINE else None
    if any(type(step) not in AFFINE for step in steps):
        return None
    centers = normalizer is not None and bool(normalizer.center)
    if normalizer and centers and (normalizer.epsilon < MIN_EPSILON or not normalizer.floor_):
        return None

    if type(last) is SparseAutoencoder:
        bank = FilterBank(last.components_, last.intercept_, "sigmoid")
    elif type(last) is ThresholdEncoder:
        zeros = np.zeros(len(last.components_))
        bank = FilterBank(last.components_, zeros, last.activation, float(last.threshold_))
    elif last is None:
        width = len(steps[-1].get_feature_names_out()) if steps else math.prod(patch_shape)
        bank = FilterBank(np.eye(width, dtype=np.float32), np.zeros(width))
    else:
        return None

    filters, bias = bank.filters.astype(np.float64), bank.bias.astype(np.float64)
    for step in reversed(steps):
        mean, matrix = AFFINE[type(step)](step)
        filters = filters * matrix if matrix.ndim == 1 else filters @ matrix.T
        bias -= filters @ mean
    if normalizer:
        bank = dataclasses.replace(bank, floor=normalizer.floor_, centers=centers)
    if centers:
        filters -= filters.mean(axis=1, keepdims=True)
    filters = filters.reshape(-1, *patch_shape)
    rounded = np.ascontiguousarray(filters, np.float32)
    if not normalizer:
        bias += (filters - rounded).sum(axis=(1, 2)) @ offset
    return dataclasses.replace(bank, filters=rounded, bias=bias)


def build_shifted_bank(
    filters: Array, bias: Array, offset: Array, response: dict[str, Any]
) -> FilterBank:
    """Return a bank with a copy of the filters, for pixels with `offset` subtracted."""
    filters, bias = np.array(filters, np.float32, order="C"), np.array(bias, np.float64)
    if (filters.shape[3:], filters.shape[:1]) != (offset.shape, bias.shape):
        raise ValueError(
            f"This model is damaged: filters_ has shape {filters.shape}, bias_ has "
            f"{bias.shape} and the filters' offset has {offset.shape}."
        )
    if response["floor"] is None:  # a normaliser removes the offset by itself
        bias += filters.sum(axis=(1, 2), dtype=np.float64) @ offset
    return FilterBank(filters, bias, **response)


def compute_working_range(bank: FilterBank, mean: Array, deviation: float) -> tuple[Array, float]:
    """Return the offset to subtract from pixels, and the peak up to which transforms are accurate.

    Centred pixels reduce rounding error. `mean` and `deviation` are the rescaled pixels'.
    """
    if bank.floor is not None:
        # A normaliser allows only an offset that it would remove itself, and its floor is the
        # smallest contrast that matters.
        offset = np.full_like(mean, mean.mean() if bank.centers else 0)
        return offset, SAFE_RANGE * math.sqrt(bank.floor)
    if bank.activation == "sigmoid" and bank.filters.any():
        # The sigmoid's scale is a response of 1, and rounding errors add coherently on flat areas.
        norms = np.linalg.norm(bank.filters.reshape(len(bank.bias), -1), axis=1)
        deviation = min(deviation, float(0.25 / norms.max()))
    return mean, SAFE_RANGE * deviation
