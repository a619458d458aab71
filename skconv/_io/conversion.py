"""Convert decoded pixels to another size, channel count or dtype."""

from typing import Any

import numpy as np
from PIL import Image

from skconv._images.missing import apply_mask
from skconv._utils.base import Array
from skconv._utils.validation import Pair

RESAMPLING = Image.Resampling.BILINEAR  # antialiases, and never overshoots

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])  # ITU-R 601, as Pillow converts to grey
_STRIP_ROWS = 256  # blended at a time, because the products take 32 bits


def resize_image(pixels: Array, size: Pair) -> Array:
    """Resize from the valid pixels alone. The result is masked where they are the minority."""
    if pixels.shape[:2] == size:
        return pixels
    if not np.ma.is_masked(pixels):
        return _resample_pixels(np.asarray(pixels), size)
    valid_fraction = _resample_pixels((~np.ma.getmaskarray(pixels)).astype(np.float32), size)
    total = _resample_pixels(np.ma.filled(pixels, 0).astype(np.float32), size)
    return apply_mask(total / valid_fraction.clip(0.5), valid_fraction < 0.5)


def _resample_pixels(pixels: Array, size: Pair) -> Array:
    is_rgb = pixels.dtype == np.uint8 and pixels.shape[2] == 3
    planes = [pixels] if is_rgb else (band.astype(np.float32) for band in np.moveaxis(pixels, 2, 0))
    resized: Any = [Image.fromarray(plane).resize(size[::-1], RESAMPLING) for plane in planes]
    return np.dstack(resized)


def cast_pixels(pixels: Array, dtype: np.dtype[Any]) -> Array:
    """Convert `pixels` to `dtype`, with rounding and within its range."""
    if pixels.dtype.kind == "f" and dtype.kind != "f":
        limits = np.iinfo(dtype)  # float32 would round the largest int32 out of its range
        pixels = np.rint(pixels, dtype=np.float64).clip(limits.min, limits.max)
    return pixels.astype(dtype, copy=False)


def convert_pixels(pixels: Array, shape: Any, dtype: np.dtype[Any], gain: Any, bias: Any) -> Array:
    """Return ``pixels * gain + bias`` in `shape` and `dtype`. Missing pixels keep their value."""
    is_identity = np.ndim(gain) == 0 and gain == 1
    if pixels.shape == shape and pixels.dtype == dtype and is_identity:
        return pixels
    resized = resize_image(pixels, shape[:2])
    values = np.ma.filled(resized, 0)
    if values.shape[2] == 3 and shape[2] == 1:
        values = (values @ _LUMA_WEIGHTS)[..., None]
    values = cast_pixels(values if is_identity else values * gain + bias, dtype)
    if values.shape != shape:
        values = values.repeat(shape[2], axis=2)
    if not np.ma.is_masked(resized):
        return values
    missing = np.ma.getmaskarray(resized)
    if missing.shape != shape:
        missing = missing.any(axis=2, keepdims=True).repeat(shape[2], axis=2)
    nodata = np.asarray(pixels).flat[np.ma.getmaskarray(pixels).argmax()]
    with np.errstate(over="ignore"):  # the lowest float64 is a common nodata value
        return apply_mask(np.where(missing, cast_pixels(np.array(nodata), dtype), values), missing)


def flatten_alpha(pixels: Array, is_premultiplied: bool = False) -> Array:
    """Blend `pixels` with white by their last channel, and drop that channel."""
    white = np.iinfo(pixels.dtype).max
    blended = np.empty_like(pixels[..., :-1])
    for top in range(0, len(pixels), _STRIP_ROWS):
        strip = pixels[top : top + _STRIP_ROWS].astype(np.uint32)
        color, opacity = strip[..., :-1], strip[..., -1:]
        if not is_premultiplied:
            color = (color * opacity + white // 2) // white
        blended[top : top + _STRIP_ROWS] = np.minimum(color + (white - opacity), white)
    return blended
