"""Compare the metadata of an image with an `ImageSpec`, and convert its declared units."""

import math
import re
import warnings
from typing import Any

import numpy as np

from skconv._images.geometry import compute_pixel_size
from skconv._images.spec import IDENTITY_SCALING, ImageMetadata, ImageSpec
from skconv._utils.base import Array
from skconv._utils.errors import InputError, Parameter
from skconv._utils.validation import Pair

# Reprojection changes a pixel's side by less, and the next sensor or objective by more.
MAX_SIZE_RATIO = 1.5

SKIP_CHECK = Parameter("check_values", False)

_UNIT_METRES = {"km": 1e3, "m": 1.0, "cm": 1e-2, "mm": 1e-3, "um": 1e-6, "nm": 1e-9}


def check_compatible(spec: ImageSpec, metadata: ImageMetadata, size: Pair) -> None:
    """Reject an image whose bands, axes or pixel size differ from `spec` when read at `size`.

    The caller puts the name of the image before the message.
    """
    _check_bands(spec, metadata)
    _check_channel_axes(spec, metadata)
    _check_resizing(spec, metadata, size)
    _check_pixel_size(spec, metadata, size)


def _check_channel_axes(spec: ImageSpec, metadata: ImageMetadata) -> None:
    expected, actual = spec.channel_axes, metadata.channel_axes
    if not (expected and actual) or expected == actual:
        return
    if "," not in expected and "," not in actual:
        is_valid = spec.options.get("channels") == 1  # one channel extends along no axis
    else:  # `bands` may select one axis of a stack that has several
        selects_bands = "bands" in spec.options or not metadata.has_file_band_order
        is_valid = selects_bands and ("," in expected) != ("," in actual)
    if not is_valid:
        raise InputError(
            f"its channel axes are {actual!r}, but {expected!r} is expected (Z is depth, T is time "
            "and C is stains or colours). Give all stacks the same planes and stains, or correct "
            "the axis names in the file."
        )


def _check_bands(spec: ImageSpec, metadata: ImageMetadata) -> None:
    expected, count = spec.options.get("band_names"), spec.options.get("channels", 0)
    if metadata.band_names and expected:
        _check_band_order(metadata.band_names, expected, count)
    elif metadata.has_file_band_order:  # `bands` counts from 0, and rioxarray's labels from 1
        _check_band_order(list(range(count)), spec.options.get("bands"), count)
        _check_band_order(list(range(1, count + 1)), expected, count)


def _check_band_order(names: list[Any], expected: list[Any] | None, channel_count: int) -> None:
    """Reject `names` if they hold one of the first `channel_count` names at another index."""
    if not expected or names == expected:
        return
    actual_keys, expected_keys = (list(map(_normalize_band_name, n)) for n in (names, expected))
    # Numbers and parts of file names may be frame numbers, so only a permutation is an error.
    are_indices = all(key.isdigit() or key.startswith("*") for key in expected_keys)
    if are_indices and sorted(actual_keys) != sorted(expected_keys):
        return
    pairs = zip(actual_keys, expected_keys[:channel_count], strict=False)
    mismatches = [expected_key for key, expected_key in pairs if key != expected_key]
    if set(mismatches) & set(actual_keys):
        raise InputError(
            f"it has its bands in the order {names}, where {expected} is expected. Reorder "
            "them with ",
            Parameter("bands"),
            ". If only the names are wrong, set ",
            Parameter("band_names", []),
            ".",
        )
    if 0 < len(mismatches) < channel_count:  # the other name may be a synonym
        name = expected[expected_keys.index(mismatches[0])]
        message = f"Some images have another band name where {name!r} is expected. Check the bands."
        warnings.warn(message, stacklevel=1)


def _normalize_band_name(name: Any) -> str:
    return re.sub(r"(?<=b)0+(?=\d)", "", str(name).casefold())  # B08 equals B8


def _check_resizing(spec: ImageSpec, metadata: ImageMetadata, size: Pair) -> None:
    """Reject a file that is resized neither to the training size nor by the training factor."""
    if not (spec.file_size and metadata.bits and (expected := spec.options.get("size"))):
        return
    area_ratio = math.prod(size) / np.prod(np.broadcast_to(expected, 2))
    factor_ratio = area_ratio * math.prod(spec.file_size) / math.prod(metadata.size)
    if not (_is_in_range(area_ratio, (1, 1)) or _is_in_range(factor_ratio, (1, 1))):
        raise InputError(
            f"it is read at size={size}, but the training files were read with size={expected}, "
            "so its objects have another scale. Use the same size, or set ",
            SKIP_CHECK,
            ".",
        )


def _check_pixel_size(spec: ImageSpec, metadata: ImageMetadata, size: Pair) -> None:
    if not spec.pixel_size or not (stored_size := compute_pixel_size(metadata)):
        return
    downsampling = math.sqrt(math.prod(metadata.size) / math.prod(size))
    candidates: Any = [stored_size]
    if spec.has_nominal_pixel_size:
        candidates.append(compute_pixel_size(metadata, nominal=True))
    for candidate in candidates:
        # Crops of different sizes from one sensor agree only before they are resized.
        if _is_in_range(candidate * downsampling, spec.pixel_size) or (
            spec.file_pixel_size and _is_in_range(candidate, spec.file_pixel_size)
        ):
            return
    expected = dict.fromkeys(_format_length(each / downsampling) for each in spec.pixel_size)
    raise InputError(
        f"it has pixels of {_format_length(stored_size)}, where the model expects "
        f"{' to '.join(expected)}. Resample it. If it declares a wrong pixel size, set ",
        SKIP_CHECK,
        ".",
    )


def _is_in_range(value: float, bounds: tuple[float, float]) -> bool:
    return bounds[0] / MAX_SIZE_RATIO < value < bounds[1] * MAX_SIZE_RATIO


def _format_length(metres: float) -> str:
    unit = next((name for name, length in _UNIT_METRES.items() if metres >= length / 10), "nm")
    return f"{metres / _UNIT_METRES[unit]:.3g} {unit}"


def compute_unit_conversion(
    spec: ImageSpec, metadata: ImageMetadata, dtype: np.dtype[Any]
) -> tuple[Array, Array] | None:
    """Return the gain and the bias from stored values of `dtype` to the units of `spec`.

    None means that the values stay as they are stored.
    """
    target_scaling = spec.options.get("scaling")
    if not metadata.scaling or target_scaling in (metadata.scaling, []):
        return None
    target_scaling = target_scaling or [IDENTITY_SCALING] * len(metadata.scaling)
    if target_scaling == metadata.scaling or len(target_scaling) != len(metadata.scaling):
        return None  # another band count has its own error
    scale, offset = np.transpose(metadata.scaling)
    target_scale, target_offset = np.transpose(target_scaling)
    # Integers that declare nothing cannot be fractions, so they share the other side's scale.
    is_plain = (scale == 1) & (offset == 0)
    is_target_plain = (target_scale == 1) & (target_offset == 0)
    if dtype.kind != "f":
        scale = np.where(is_plain, np.abs(target_scale).clip(max=1), scale)
    if np.dtype(spec.options.get("dtype") or dtype).kind != "f":
        target_scale = np.where(is_target_plain, np.abs(scale).clip(max=1), target_scale)
    gain, bias = scale / target_scale, (offset - target_offset) / target_scale
    if np.allclose([scale, offset], [target_scale, target_offset], rtol=1e-5, atol=0):
        return None
    if not spec.options.get("scaling") and spec.file_size is None:
        warnings.warn(
            "The images declare a scale or an offset, but the model was fitted on arrays that "
            "declare none, so it gets the stored values. Check that they are in the same units.",
            stacklevel=1,
        )
        return None
    if (is_plain != is_target_plain).any():
        warnings.warn(
            "Some images declare a scale or an offset and others do not. Those others are taken to "
            "have the offset 0. If all store the same units, declare that in each file, or give "
            "ImageFiles scaling=[].",
            stacklevel=1,
        )
    return gain, bias
