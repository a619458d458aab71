"""Render patches and images as RGB arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from skconv._normalizer import PatchNormalizer
from skconv._threshold import ThresholdEncoder
from skconv._utils.base import Array
from skconv._utils.composition import flatten_steps
from skconv._utils.validation import check_number
from skconv._whitening import ZCAWhitener
from skconv.plot._inspection import get_convolution

type Channels = Sequence[int] | None

TILE_PIXELS = 32  # tiles are enlarged to about this size, so that the gaps look thin
GAP_PIXELS = 2
MAX_GAIN = 4  # of a weak tile relative to the strongest; more would amplify noise


def filter_grid(
    model: Any, *, layer: int = 0, n_filters: int = 400, channels: Channels = None
) -> Array:
    """Return a picture of the filters of one of a model's convolutions.

    A `ThresholdEncoder` behind a `ZCAWhitener` is drawn as the patch that each filter looks for,
    and any other encoder as its weights. Mid-grey is zero. The strongest filters come first, each
    scaled by its largest value. Far weaker ones, such as an autoencoder's unused units, stay faint.

    Parameters
    ----------
    model : fitted estimator
        A `ConvolutionalFeatures`, or any pipeline that holds one. If its encoder does not fold,
        the picture shows the encoder's ``components_``.
    layer : int, default=0
        The index of the convolution, in the order in which the model prints them.
    n_filters : int, default=400
        The maximum number of filters to show.
    channels : sequence of int, default=None
        One channel to show in grey, or three as red, green and blue. None shows all: more than
        three are averaged in three groups of neighbours, and two are red and cyan.

    Returns
    -------
    ndarray of shape (height, width, 3) and dtype uint8

    Examples
    --------
    >>> import numpy as np
    >>> from skconv import ConvolutionalFeatures, ThresholdEncoder
    >>> from skconv.plot import filter_grid
    >>> images = np.random.default_rng(0).random((20, 16, 16, 5))
    >>> model = ConvolutionalFeatures(ThresholdEncoder(6), n_patches=500).fit(images)
    >>> filter_grid(model).shape
    (70, 104, 3)
    """
    check_number(n_filters, "n_filters", 1, integer=True)
    tiles = as_rgb(_get_filter_images(get_convolution(model, layer).step), channels)
    order = np.argsort(-np.square(tiles).sum(axis=(1, 2, 3)), kind="stable")
    return arrange_signed_tiles(tiles[order[:n_filters]])


def _get_filter_images(step: Any) -> Array:
    shape, steps = (*step.patch_size_, len(step.center_)), flatten_steps(step.encoder_)
    match [encoder_step for encoder_step in steps if not isinstance(encoder_step, PatchNormalizer)]:
        case [ZCAWhitener() as whitener, ThresholdEncoder() as encoder]:
            # Undo the whitening, which amplifies high frequencies in the weights.
            return np.reshape(encoder.components_ @ whitener.coloring_, (-1, *shape))
    if hasattr(step, "filters_"):
        return step.filters_
    for encoder_step in reversed(steps):
        components = getattr(
            encoder_step, "components_", getattr(encoder_step, "cluster_centers_", ())
        )
        if np.shape(components)[1:] == (math.prod(shape),):
            return np.reshape(np.asarray(components), (-1, *shape))
    raise ValueError(
        f"The encoder {step.encoder_!r} has no filters to show: it does not fold, and it has no "
        "components_ of the size of a patch."
    )


def as_rgb(pixels: Array, channels: Channels) -> Array:
    """Convert the last axis to three channels."""
    if channels is not None:
        if np.shape(channels) not in ((1,), (3,)):
            raise ValueError(f"channels must list one channel or three; got {channels!r}.")
        for channel in channels:
            check_number(channel, "Each of channels", 0, pixels.shape[-1], integer=True)
        pixels = pixels[..., list(channels)]
    pixels = pixels.astype(np.float64)
    if pixels.shape[-1] < 3:
        return pixels[..., [0, -1, -1]]
    return np.stack([group.mean(axis=-1) for group in np.array_split(pixels, 3, axis=-1)], axis=-1)


def compute_grid_shape(count: int) -> tuple[int, int]:
    """Return the rows and columns of a nearly square grid of `count` tiles."""
    columns = math.ceil(math.sqrt(count))
    return math.ceil(count / columns), columns


def arrange_signed_tiles(tiles: Array) -> Array:
    """Arrange signed RGB tiles in a grid, each scaled by its largest magnitude."""
    peaks = np.abs(tiles).max(axis=(1, 2, 3), keepdims=True)
    return arrange_tiles(0.5 + 0.5 * tiles / np.maximum(peaks, peaks.max() / MAX_GAIN or 1))


def arrange_tiles(tiles: Array) -> Array:
    """Arrange RGB tiles with values in [0, 1] in a uint8 grid with a white background."""
    pixels = np.rint(255 * tiles).astype(np.uint8)
    zoom = max(1, round(TILE_PIXELS / max(tiles.shape[1:3])))
    pixels = pixels.repeat(zoom, axis=1).repeat(zoom, axis=2)
    rows, columns = compute_grid_shape(len(tiles))
    empty_count = rows * columns - len(tiles)
    cells = np.pad(
        pixels, [(0, empty_count), (GAP_PIXELS, 0), (GAP_PIXELS, 0), (0, 0)], constant_values=255
    )
    grid_rows = [np.hstack(list(row_cells)) for row_cells in np.split(cells, rows)]
    return np.pad(
        np.vstack(grid_rows), [(0, GAP_PIXELS), (0, GAP_PIXELS), (0, 0)], constant_values=255
    )


def to_display_rgb(image: Array, channels: Channels) -> Array:
    """Return an image as RGB in [0, 1], with masked pixels black.

    uint8 is divided by 255. Other dtypes have no fixed white level, so their range is stretched.
    """
    rgb = as_rgb(np.ma.filled(image.astype(np.float64), np.nan), channels)
    if image.dtype == np.uint8:
        return np.nan_to_num(rgb / 255)
    finite_values = rgb[np.isfinite(rgb)]
    low, high = np.percentile(finite_values, [0.5, 99.5]) if finite_values.size else (0, 1)
    return np.nan_to_num((rgb - low) / ((high - low) or 1)).clip(0, 1)
