"""Random changes to an image that usually leave its label unchanged."""

from collections.abc import Collection

import numpy as np

from skconv._utils.base import Array

PERTURBATIONS = "shift", "zoom", "rotation", "blur", "brightness"

MAX_SHIFT = 1 / 8  # of the image's size; a larger shift or a crop can remove a small defect
MAX_LOG_ZOOM = 0.2
MAX_BLUR = 0.6  # weight of the four neighbours' mean; a negative weight sharpens
MAX_LOG_CONTRAST = 0.25
MAX_BRIGHTNESS, MAX_BAND_OFFSET = 0.3, 0.15  # in standard deviations of the training pixels
# Resampling and blurring hide the effect of the others, so each is applied to only some copies.
WARP_PROBABILITY = BLUR_PROBABILITY = 0.4


def perturb_image(
    image: Array, perturbations: Collection[str], band_std: Array, rng: np.random.RandomState
) -> Array:
    """Return a randomly perturbed float copy of a masked (height, width, bands) image.

    The mask moves with the pixels. `band_std` is the standard deviation of each band in training.
    """
    warp, blur = rng.random_sample(2) < [WARP_PROBABILITY, BLUR_PROBABILITY]
    source_indices = _sample_source_indices(
        image.shape[:2],
        MAX_SHIFT * ("shift" in perturbations),
        MAX_LOG_ZOOM * (warp and "zoom" in perturbations),
        np.pi * (warp and "rotation" in perturbations),
        rng,
    )
    moved = image.reshape(-1, image.shape[2]).take(source_indices, axis=0)
    pixels = np.asarray(moved).astype(np.result_type(image.dtype, np.float32))
    missing_mask = np.ma.getmask(moved)
    if np.ma.is_masked(moved):
        mean = np.ma.filled(moved.reshape(source_indices.size, -1).mean(axis=0), 0)
        np.copyto(pixels, mean, where=missing_mask)
    else:
        mean = pixels.mean(axis=0).mean(axis=0)
    if blur and "blur" in perturbations:
        padded = np.pad(pixels, ((1, 1), (1, 1), (0, 0)), "reflect")
        neighbours = padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]
        pixels += rng.uniform(-MAX_BLUR, MAX_BLUR) * (neighbours / 4 - pixels)
    if "brightness" in perturbations:
        contrast = float(np.exp(rng.uniform(-MAX_LOG_CONTRAST, MAX_LOG_CONTRAST)))
        offset = rng.uniform(-MAX_BAND_OFFSET, MAX_BAND_OFFSET, len(band_std))
        offset += rng.uniform(-MAX_BRIGHTNESS, MAX_BRIGHTNESS)
        pixels *= contrast
        pixels += np.tile((1 - contrast) * mean + offset * band_std, (pixels.shape[1], 1))
    return np.ma.masked_array(pixels, missing_mask) if np.ma.is_masked(moved) else pixels


def _sample_source_indices(
    size: tuple[int, ...],
    max_shift: float,
    max_log_zoom: float,
    max_angle: float,
    rng: np.random.RandomState,
) -> Array:
    """Return the flat index of the nearest source pixel under a random similarity transform.

    Coordinates outside the image are reflected.
    """
    zoom = np.exp(rng.uniform(-max_log_zoom, max_log_zoom))
    angle = rng.uniform(-max_angle, max_angle)
    matrix = zoom * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    rows, columns = (np.arange(length) - (length - 1) / 2 for length in size)
    indices = []
    for length, (row_weight, column_weight) in zip(size, matrix, strict=True):
        origin = (length - 1) / 2 + rng.uniform(-max_shift, max_shift) * length
        coordinates = np.add.outer(row_weight * rows + origin, column_weight * columns)
        reflected = np.concatenate([np.arange(length), np.arange(length)[::-1]])
        indices.append(reflected.take(np.rint(coordinates).astype(np.intp), mode="wrap"))
    return indices[0] * size[1] + indices[1]
