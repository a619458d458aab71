"""Reject an image that is in other units than the training images, or has an undeclared nodata.

There is one rule: values are out of range if they exceed the training range by
`MAX_MAGNITUDE_RATIO`. If the median of an image does, the image is in other units. If one isolated
value does, that value is a nodata marker. The result depends only on the image and the model.
"""

import dataclasses
import itertools
import logging
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from skconv._images.compatibility import SKIP_CHECK
from skconv._images.inputs import pop_images
from skconv._images.missing import check_finite, find_missing
from skconv._images.spec import ValueRange
from skconv._images.view import ImageGroups, ImageView
from skconv._utils.base import Array
from skconv._utils.errors import InputError, Parameter
from skconv._utils.threads import count_free_cores, map_in_threads

MAX_MAGNITUDE_RATIO = 8  # a cloud or a bright cell stays below it, and four more bits exceed it
OUTLIER_FRACTION = 0.01  # of the values of a training image, such as hot pixels

BATCH_VALUES = 2**20  # checked by one task
SAMPLE_BLOCKS = 8  # along each side of an image; the sample has 2x2 pixels of each block

logger = logging.getLogger("skconv")


def get_dtype_max(dtype: np.dtype[Any]) -> float:
    """Return the largest value of `dtype`, or infinity for floats."""
    return {"b": 1, "f": math.inf}.get(dtype.kind) or np.iinfo(dtype).max


def measure_value_range(image_groups: ImageGroups, nodata: float | None, dtype: str) -> ValueRange:
    """Return a range for which no image of `image_groups`, stored as `dtype`, is in other units."""
    rows, queue = [], deque(image_groups)
    while queue:
        for images in pop_images(queue, BATCH_VALUES, 4 * BATCH_VALUES):
            rows.append(_summarize_images(_sample_pixels(images, nodata), images))
    lows, highs, medians, are_integers = np.hstack(rows)
    low, high = float(lows.min()), float(highs.max())
    # Measurements such as rainfall are fractions in some images and large in others.
    min_median = 1 if are_integers.all() else MAX_MAGNITUDE_RATIO
    has_counts = max(-low, high) > MAX_MAGNITUDE_RATIO and not (medians < min_median).any()
    if np.mean(are_integers * medians > MAX_MAGNITUDE_RATIO) > 0.5 and (medians < 1).any():
        logger.warning(
            "%d training image(s) hold fractions below 1, but most hold counts. Check that all are "
            "in the same units.",
            np.sum(medians < 1),
        )
    return ValueRange(low, high, get_dtype_max(np.dtype(dtype)), bool(has_counts))


def _summarize_images(sample: Array, images: ImageView) -> Array:
    """Return each image's low and high value, median magnitude, and whether it holds integers."""
    check_finite(sample, None, images)
    # A negative minimum may be an undeclared nodata value, which resizing blends with valid ones.
    minima = sample.min(axis=(1, 2), keepdims=True)
    is_suspect = (sample < 0) & ((sample == minima) | _is_negative_marker(minima))
    is_excluded = _is_saturated(sample) | _is_positive_marker(sample) | is_suspect
    values = np.where(is_excluded, 0, sample).reshape(len(sample), -1)
    values.sort()
    trimmed = (OUTLIER_FRACTION * np.count_nonzero(values, axis=1)).astype(int)
    rows, medians = np.arange(len(values)), _compute_median_magnitudes(sample)
    lows, highs = values[rows, trimmed].clip(max=0), values[rows, -1 - trimmed].clip(min=0)
    return np.array([lows, highs, medians, ~(values % 1).any(axis=1)])


def _is_saturated(values: Array) -> Array:
    """Return where `values` are the largest value of a sensor of 10 to 16 bits."""
    return np.isin(values, 2.0 ** np.arange(10, 17) - 1)


def _is_positive_marker(values: Any) -> Any:
    """Return where `values` are one of the conventional positive nodata values."""
    return (values == 9999) | (values == 99999) | (values > 1e30)


def _is_negative_marker(values: Any) -> Any:
    """Return where `values` are a conventional negative nodata value, before or after resizing."""
    return np.isin(np.rint(values), (-999, -9999, -32767, -32768, -99999)) | (values < -1e30)


def _compute_median_magnitudes(sample: Array) -> Array:
    """Return each image's median magnitude without zeros and saturated values, or NaN."""
    magnitudes = np.where(_is_saturated(sample) | (sample == 0), np.nan, np.abs(sample))
    magnitudes = np.sort(magnitudes.reshape(len(sample), -1))  # NaN comes last
    counts = np.count_nonzero(~np.isnan(magnitudes), axis=1)
    return magnitudes[np.arange(len(sample)), np.maximum(counts - 1, 0) // 2]


def _get_sample_indices(length: int) -> list[range]:
    if length <= 2 * SAMPLE_BLOCKS:
        return [range(length)]
    starts = ((2 * block + 1) * length // (2 * SAMPLE_BLOCKS) - 1 for block in range(SAMPLE_BLOCKS))
    return [range(start, start + 2) for start in starts]


def _sample_pixels(images: ImageView, nodata: float | None, pixels: Any = None) -> Array:
    """Return the same grid of pixels of each image as floats, with 0 for missing pixels.

    `pixels` are the whole images in their stored orientation, if they have been read.
    """
    upright_ranges: Any = tuple(r if r.step > 0 else r[::-1] for r in images.ranges)
    images = dataclasses.replace(
        images, ranges=upright_ranges, transposed=False, pending_check=None
    )
    rows, columns = map(_get_sample_indices, images.shape[1:3])
    if pixels is None and images.reads_windows and math.prod(images.shape[1:]) > BATCH_VALUES:
        blocks = [[_fill_missing(images.read((r, c)), nodata) for c in columns] for r in rows]
        sample = np.concatenate([np.concatenate(row, axis=2) for row in blocks], axis=1)
    else:
        pixels = images.read() if pixels is None else pixels
        grid = np.ix_(np.concatenate(rows), np.concatenate(columns))
        sample = _fill_missing(pixels[:, *grid], nodata)
    return sample.astype(np.result_type(sample, np.float32))


def _fill_missing(pixels: Array, nodata: float | None) -> Array:
    """Return `pixels` with 0, which no rule counts, in place of the missing ones."""
    pixels, missing = find_missing(pixels, nodata or None)
    return pixels if missing is None else np.where(missing, pixels.dtype.type(0), pixels)


@dataclasses.dataclass(frozen=True, eq=False)
class ValueCheck:
    """Rejects NaN. Given `value_range`, it also rejects undeclared nodata and other units."""

    nodata: float | None
    value_range: ValueRange | None
    checks_units: bool
    _accepted_indices: set[int] = dataclasses.field(default_factory=set)  # of windowed images

    def apply_to(self, images: ImageView) -> ImageView:
        """Check `images` now if they are in memory, and else whenever they are read."""
        if self._can_fail(images.dtype):
            if not images.in_memory:
                return dataclasses.replace(images, is_validated=True, pending_check=self)
            n_threads = count_free_cores() if math.prod(images.shape) > 4 * BATCH_VALUES else 1
            list(map_in_threads(lambda batch: self(*batch), _iter_batches(images), n_threads))
        return dataclasses.replace(images, is_validated=True)

    def _can_fail(self, dtype: np.dtype[Any]) -> bool:
        if self.value_range is None or dtype.kind in "if":
            return dtype.kind == "f" or self.value_range is not None
        return self.checks_units and (
            get_dtype_max(dtype) > self._max_median or exceeds_dtype(self.value_range, dtype)
        )

    @property
    def _max_median(self) -> float:
        assert self.value_range is not None
        magnitude, dtype_max = self.value_range.max_magnitude, self.value_range.dtype_max
        if dtype_max == 255 and magnitude > 1:  # dark bytes do not exclude bright ones
            return dtype_max
        return min(MAX_MAGNITUDE_RATIO * magnitude, dtype_max)

    def __call__(self, images: ImageView, pixels: Array) -> None:
        """Check the `pixels` that were read from `images`: all of each, or the same window."""
        pixels = _fill_missing(pixels, self.nodata)
        low, high = float(pixels.min()) if pixels.dtype.kind in "if" else 0, float(pixels.max())
        if not math.isfinite(high - low):
            check_finite(pixels, None, images)
        if (value_range := self.value_range) is None:
            return
        if self._is_nodata_candidate(low) or high > self._max_median:
            for index, image in enumerate(pixels):
                if (nodata := self._find_nodata(image)) is not None:
                    hint: Any = (
                        f"If {nodata:g} marks missing pixels, set ",
                        Parameter("nodata", nodata),
                    )
                    raise self._build_error(images.get_name(index), image, *hint, ".")
        if not self.checks_units:
            return
        is_too_narrow = exceeds_dtype(value_range, pixels.dtype)
        may_be_fractions = value_range.has_counts and pixels.dtype.kind == "f" and low < 1
        if not (is_too_narrow or may_be_fractions or max(-low, high) > self._max_median):
            return
        is_whole = pixels.size >= math.prod(images.shape)
        if not is_whole and self._accepted_indices.issuperset(images.ranges[0]):
            return
        sample = _sample_pixels(images, self.nodata, pixels if is_whole else None)
        medians = _compute_median_magnitudes(sample)
        min_median = math.inf if is_too_narrow else 1 if value_range.has_counts else 0
        for index in np.flatnonzero((medians < min_median) | (medians > self._max_median)).tolist():
            hint = "Scale it as the training images were."
            raise self._build_error(
                images.get_name(index), (pixels if is_whole else sample)[index], hint
            )
        if not is_whole:
            self._accepted_indices.update(images.ranges[0])

    def _is_nodata_candidate(self, value: float) -> bool:
        """Return whether `value` is far outside the training range, and is no saturated value."""
        assert self.value_range is not None
        magnitude = self.value_range.max_magnitude
        if value > 0:  # a hot pixel can have any other value
            return _is_positive_marker(value) and value > MAX_MAGNITUDE_RATIO * magnitude
        is_large = -value > magnitude or value <= -999
        return is_large and value < MAX_MAGNITUDE_RATIO * self.value_range.low

    def _find_nodata(self, image: Array) -> float | None:
        """Return an extreme value of `image` that is a candidate, and repeated or isolated."""
        for index in image.argmin(), image.argmax():
            if not self._is_nodata_candidate(value := float(image.flat[index])):
                continue
            channel = image[..., index % image.shape[2]]
            ratios = channel / np.float64(value)
            count = np.count_nonzero(ratios > 1 - 1e-6)  # resizing rounds a repeated value
            is_isolated = np.count_nonzero(ratios > 1 / MAX_MAGNITUDE_RATIO) == count
            if _is_negative_marker(value) or value > 0:
                is_nodata = is_isolated or (value < 0 and count > 1)
            else:  # one pixel may be dead, and a channel may be constant
                is_nodata = is_isolated and 1 < count < channel.size
            if is_nodata:
                return (
                    float(f"{value:g}")
                    if not value.is_integer() or abs(value) > 2**53
                    else int(value)
                )
        return None

    def _build_error(self, name: str, image: Array, *hint: Any) -> InputError:
        assert self.value_range is not None
        return InputError(
            f"The model was fitted on values from about {self.value_range.low:g} to "
            f"{self.value_range.high:g}, but {name} holds values from {image.min():g} to "
            f"{image.max():g}. ",
            *hint,
            " If its values are right, set ",
            SKIP_CHECK,
            ".",
        )


def exceeds_dtype(value_range: ValueRange, dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` cannot hold half of the training range."""
    return 2 * get_dtype_max(dtype) < value_range.max_magnitude < math.inf


def _iter_batches(images: ImageView) -> Iterator[tuple[ImageView, Array]]:
    """Yield views of a few images or of a strip of one, each with its pixels."""
    n, height, width, channels = images.shape
    row_count = min(height, max(1, BATCH_VALUES // (width * channels)))
    image_count = max(1, BATCH_VALUES // (height * width * channels))
    for start, top in itertools.product(range(0, n, image_count), range(0, height, row_count)):
        batch = images[start : start + image_count]
        yield batch, batch.read((range(top, min(height, top + row_count)), range(width)))
