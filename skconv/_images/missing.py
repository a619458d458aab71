"""Find the missing pixels of an array."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from skconv._utils.base import Array
from skconv._utils.errors import InputError, Parameter


def find_missing(pixels: Array, nodata: float | None) -> tuple[Array, Array | None]:
    """Return `pixels` in a dtype that Numba compiles, and where they are masked or `nodata`."""
    pixels = pixels if nodata is None else mask_nodata(pixels, [nodata])
    missing: Any = np.ma.getmask(pixels) if np.ma.is_masked(pixels) else None
    return np.asarray(pixels, get_compilable_dtype(pixels.dtype)), missing


def matches_nodata(pixels: Any, nodata: float, dtype: np.dtype[Any]) -> Any:
    """Return where `pixels`, which were stored as `dtype`, equal `nodata`."""
    if math.isnan(nodata):
        return np.isnan(pixels)
    if dtype.kind != "f":
        return pixels == np.asarray(nodata).item()
    # A value such as -3.40282e38 or -999.9 has been rounded to six digits, or to float32.
    tolerance = 0 if abs(nodata) < 2**24 and nodata % 1 == 0 else 2e-6
    with np.errstate(over="ignore"):  # `nodata` may be outside the range of `dtype`
        bounds = np.multiply(float(nodata), [1 - tolerance, 1 + tolerance])
        low, high = np.sort(bounds).astype(dtype)
    return pixels == low if low == high else (pixels >= low) & (pixels <= high)


def apply_mask(pixels: Array, missing: Array | None) -> Array:
    """Return `pixels` with `missing` added to their mask. No mask is created if none is missing."""
    return pixels if missing is None or not missing.any() else np.ma.masked_array(pixels, missing)


def mask_nodata(pixels: Array, nodata_values: Iterable[float]) -> Array:
    """Return `pixels`, also masked where they equal any of `nodata_values`."""
    for nodata in nodata_values:
        pixels = apply_mask(pixels, matches_nodata(np.asarray(pixels), nodata, pixels.dtype))
    return pixels


def concatenate_masked(arrays: Sequence[Array], axis: int = 0) -> Array:
    """Concatenate `arrays`, with a mask only if a value is missing."""
    module: Any = np.ma if any(map(np.ma.is_masked, arrays)) else np
    return module.concatenate(arrays if module is np.ma else list(map(np.asarray, arrays)), axis)


def check_finite(pixels: Array, missing: Array | None, images: Any) -> None:
    """Reject a NaN or an infinity that is not `missing`. The view `images` names the image."""
    if pixels.dtype.kind == "f" and not np.isfinite([pixels.min(), pixels.max()]).all():
        is_valid = np.isfinite(pixels) if missing is None else np.isfinite(pixels) | missing
        if not is_valid.all():
            name = images.get_name(int(is_valid.all(axis=(1, 2, 3)).argmin()))
            raise InputError(
                f"{name} has a NaN or an infinity. If it marks missing data, set ",
                Parameter("nodata", math.nan),
                ".",
            )


def get_compilable_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the nearest dtype that Numba supports: native byte order, float32 or float64."""
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return dtype.newbyteorder("=")
