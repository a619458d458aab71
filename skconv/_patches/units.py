"""Measure the units of the training pixels, so that a fit does not depend on them."""

import functools

import numpy as np

from skconv._utils.base import Array

TARGET_DEVIATION = 0.25  # of an ordinary photograph in [0, 1], which the defaults assume
SAMPLE_SIZE = 2**20  # values from which the statistics of all channels are computed
MIN_SAMPLE_SIZE_PER_CHANNEL = 2**13
TAIL_FRACTION = 0.001  # of a channel's values at each end, which are clipped

OUTLIER_IMAGE_FRACTION = 0.1  # of the images, whose extremes do not define the typical range
OUTLIER_DISTANCE = 2  # widths of the typical range, beyond which a value is an outlier
SATURATED_VALUES = 32767, 65535  # which never define that range, as a stuck pixel is in every image


def replace_outlier_patches(patches: Array, window_ids: Array) -> None:
    """Overwrite the patches that hold values far beyond those of most images with other patches.

    A saturated spot in one image would otherwise dominate the scale and the whitening. Bright
    objects that occur in many images are kept. `window_ids` has each patch's sampling window.
    """
    sample = _sample_channels(patches)
    low, high = sample[:, [sample.shape[1] // 20, -1 - sample.shape[1] // 20]].T
    margin = OUTLIER_DISTANCE * (high - low)
    if ((sample[:, 0] >= low - margin) & (sample[:, -1] <= high + margin)).all():
        return
    order = np.argsort(window_ids, kind="stable")
    starts = np.flatnonzero(np.diff(window_ids[order], prepend=-1))
    # With the pixel axis first, each reduction runs over whole arrays of (patches, channels).
    pixels = np.moveaxis(patches.reshape(len(patches), -1, patches.shape[-1]), 1, 0)
    minima, maxima = (functools.reduce(f, pixels).astype(float) for f in (np.minimum, np.maximum))
    window_minima = np.minimum.reduceat(minima[order], starts)
    unsaturated = np.where(np.isin(maxima, SATURATED_VALUES), low, maxima)
    window_maxima = np.maximum.reduceat(unsaturated[order], starts)
    low = np.quantile(window_minima, OUTLIER_IMAGE_FRACTION, axis=0, method="higher")
    high = np.quantile(window_maxima, 1 - OUTLIER_IMAGE_FRACTION, axis=0, method="lower")
    margin = np.where(high > low, OUTLIER_DISTANCE * (high - low), np.inf)
    is_outlier = ((minima < low - margin) | (maxima > high + margin)).any(axis=1)
    if not is_outlier.all():  # the patches are in random order
        patches[is_outlier] = patches[np.resize(np.flatnonzero(~is_outlier), is_outlier.sum())]


def _sample_channels(patches: Array) -> Array:
    """Return some values of `patches` as (channels, values), with each channel sorted."""
    channel_count = patches.shape[-1]
    step = -(-patches.size // max(SAMPLE_SIZE, MIN_SAMPLE_SIZE_PER_CHANNEL * channel_count))
    # NumPy sorts floats with vector instructions, in less time than it finds two percentiles.
    dtype = np.result_type(patches.dtype, np.float32)
    sample = np.array(patches[::step].reshape(-1, channel_count).T, dtype, order="C")
    sample.sort()
    return sample


def compute_channel_statistics(patches: Array) -> tuple[Array, Array]:
    """Return each channel's mean and standard deviation, with its tails clipped."""
    sample = _sample_channels(patches)
    mean, deviation = np.empty(len(sample)), np.empty(len(sample))
    positions = np.array([TAIL_FRACTION, 1 - TAIL_FRACTION]) * (sample.shape[1] - 1)
    for channel, values in enumerate(sample):
        below, above = (values[f(positions).astype(int)].astype(float) for f in (np.floor, np.ceil))
        low, high = below + positions % 1 * (above - below)
        if low == high:  # rare spots on a blank background, which only all patches show
            values = patches[..., channel]
            low, high = float(values.min()), float(values.max())
        span = high - low or 1  # in units of the span, no square overflows
        values = (values.astype(np.float64).clip(low, high) - low) / span
        mean[channel], deviation[channel] = low + span * values.mean(), span * values.std()
    return mean, deviation
