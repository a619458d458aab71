"""Recognise copies and repeated exposures of an image by its pixels.

Each image is reduced to a small map of its fine detail. The magnitudes of that map's spectrum do
not depend on a shift, so they select each image's neighbours. The nearest ones are duplicates if
the maps correlate at their best shift, and clearly more than with distant neighbours. Those are the
baseline for what different objects share, such as the outline of a centred cell.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.fft
from scipy.ndimage import gaussian_filter
from sklearn.preprocessing import normalize
from sklearn.utils import gen_batches

from skconv._heads.groups import find_components
from skconv._images.inputs import as_image_groups
from skconv._images.missing import mask_nodata
from skconv._images.view import ImageGroups
from skconv._utils.base import Array
from skconv._utils.threads import count_free_cores, limit_blas_threads, map_in_threads

BATCH_VALUES = 2**20
MAX_SIDE = 48  # of a detail map, which takes one byte per pixel
DETAIL_SIGMAS = 0.6, 1.5  # of the band-pass filter, in pixels of the map
CONTRAST_SIGMA = 2
CONTRAST_FLOOR = 0.1  # of the mean squared detail, so that noise in flat areas stays small
QUANTIZATION_SCALE = 32  # int8 then spans four standard deviations
MAX_FREQUENCY = 0.3  # in cycles per pixel; noise and aliasing dominate above it
BLOCK_ROWS = 2048  # images whose descriptors are all compared with each other
PARTITION_COUNT = 8
NEIGHBOR_COUNT = 32  # a larger group of exposures would be its own baseline
CANDIDATE_RANKS = 0, 1, 3, 7, 15  # enough to connect a group whose members form subclusters
BASELINE_COUNT = 4  # farthest neighbours
MAX_SHIFT_FRACTION = 0.25
MIN_CORRELATION = 0.5  # on a scale from the baseline to 1; unrelated textures reach 0.35
MIN_Z_SCORE = 12  # a few matching edges or spots are not evidence of a copy


def compute_fingerprints(
    images: Any, *, channel_axis: int | None = None, round_values: bool = False
) -> Array:
    """Return a 64-bit hash of each image's shape and pixel values, regardless of their dtype."""

    def hash_batch(pixels: Array) -> Array:
        return _hash_images(np.rint(pixels) + 0 if round_values else pixels)  # + 0 replaces -0.0

    image_groups = as_image_groups(images, channel_axis=channel_axis)
    return np.concatenate(list(_map_images(hash_batch, image_groups)))


def find_duplicate_groups(
    images: Any, *, nodata: float | None = None, channel_axis: int | None = None
) -> Array:
    """Return a group number for each image, which its copies and repeated exposures share.

    Copies may differ in brightness, contrast, noise, compression, size and position. Flipped and
    rotated copies are not found, nor are more than about 28 inexact copies of one image, which
    look like a common pattern. Groups are numbered from 0 in order of their first image.

    Parameters
    ----------
    images : array, list of arrays or ImageFiles
        As for a recipe. Each image is read once.
    nodata : float or None, default=None
        A value that marks missing pixels, as masks and NaN do.
    channel_axis : int or None, default=None
        As for a recipe.
    """
    image_groups = as_image_groups(images, channel_axis=channel_axis)
    sides = [min(view.shape[1:3]) for view in image_groups]
    side = min(MAX_SIDE, int(np.median(np.repeat(sides, list(map(len, image_groups))))))

    def describe_batch(pixels: Array) -> tuple[Array, ...]:
        masked = mask_nodata(pixels, [] if nodata is None else [nodata])
        detail = _extract_detail(masked, side)
        return _hash_images(pixels), detail, _compute_descriptors(detail)

    views = tuple(view.with_nodata(nodata) for view in image_groups)
    fingerprints, detail, descriptors = map(
        np.concatenate, zip(*_map_images(describe_batch, views), strict=True)
    )
    _, first, inverse = np.unique(fingerprints, return_index=True, return_inverse=True)
    distinct = np.sort(first)
    descriptors, detail = descriptors[distinct], detail[distinct]
    pairs = distinct[_confirm_neighbors(detail, _find_neighbors(descriptors))]
    exact_pairs = np.c_[np.arange(len(inverse)), first[inverse]]
    return find_components(np.r_[exact_pairs, pairs].T, len(inverse))


def _map_images(function: Callable[[Array], Any], image_groups: ImageGroups) -> Iterator[Any]:
    """Yield `function(pixels)` for each batch of images."""
    batches = (
        view[batch]
        for view in image_groups
        for batch in gen_batches(len(view), max(1, BATCH_VALUES // int(np.prod(view.shape[1:]))))
    )
    with limit_blas_threads():
        yield from map_in_threads(lambda view: function(view.read()), batches, count_free_cores())


def _hash_images(pixels: Array) -> Array:
    digests = []
    for image in pixels:
        digest = hashlib.sha256(repr(image.shape).encode())
        digest.update(np.ascontiguousarray(np.ma.filled(image.astype("<f4"), np.nan)).data)
        digests.append(digest.digest()[:8])
    return np.frombuffer(b"".join(digests), "<u8")


def _make_resampling_matrix(length: int, side: int, sigma: float) -> Array:
    """Return the matrix, (side, length), that resizes an axis and applies a Gaussian filter."""
    positions = (np.arange(length) + 0.5) * side / length - 0.5
    width = sigma * max(1, side / length)
    weights = np.exp(-0.5 * ((np.arange(side)[:, None] - positions) / width) ** 2)
    return np.where(weights > 1e-6, weights, 0).astype(np.float32)  # subnormal numbers are slow


def _extract_detail(pixels: Array, side: int) -> Array:
    """Return band-pass maps with normalised local contrast, (n, side, side); 0 where missing."""
    values = np.ma.filled(pixels.astype(np.float32), np.nan)
    grey = np.einsum("nhwc->nhw", values)
    valid = np.isfinite(grey).astype(np.float32)
    grey = np.where(valid, grey, 0)
    # Subtracting the maximum makes a constant image exactly 0, and the division avoids overflow.
    grey -= grey.max(axis=(1, 2), where=valid > 0, initial=grey.min(), keepdims=True)
    grey *= valid
    grey /= np.abs(grey).max(axis=(1, 2), keepdims=True).clip(1e-30)

    def smooth_maps(maps: Array, sigma: float) -> Array:
        rows, columns = (_make_resampling_matrix(size, side, sigma) for size in maps.shape[1:])
        return rows @ maps @ columns.T

    weights = [smooth_maps(valid, sigma) for sigma in DETAIL_SIGMAS]
    fine, coarse = (
        smooth_maps(grey, sigma) / weight.clip(1e-6)
        for sigma, weight in zip(DETAIL_SIGMAS, weights, strict=True)
    )
    detail = (fine - coarse) * weights[0] / weights[0].max(axis=(1, 2), keepdims=True).clip(1e-6)
    energy = smooth_maps(detail**2, CONTRAST_SIGMA) / (2 * np.pi * CONTRAST_SIGMA**2)
    energy += CONTRAST_FLOOR * energy.mean(axis=(1, 2), keepdims=True) + 1e-12
    return np.rint(QUANTIZATION_SCALE * detail / np.sqrt(energy)).clip(-127, 127).astype(np.int8)


def _compute_descriptors(detail: Array) -> Array:
    """Return unit vectors that hold the fine structure of the spectra's magnitudes.

    The smooth part of a spectrum is removed, because all images of one texture share it.
    """
    side = detail.shape[1]
    magnitudes = np.abs(scipy.fft.rfft2(detail.astype(np.float32)))
    envelope = gaussian_filter(magnitudes, 1.5, mode=("wrap", "mirror"), axes=(1, 2))
    frequencies = np.hypot(scipy.fft.fftfreq(side)[:, None], scipy.fft.rfftfreq(side))
    return normalize((magnitudes / (envelope + 1) - 1)[:, frequencies < MAX_FREQUENCY])


def _iter_blocks(descriptors: Array) -> Iterator[Array]:
    """Yield sorted subsets of the row indices, in which similar rows are likely to meet.

    The first partition follows the input order, in which exposures are often adjacent. The others
    sort the rows by a locality-sensitive hash, so the time is linear in the number of rows.
    """
    row_count, column_count = descriptors.shape
    block_count = -(-row_count // BLOCK_ROWS)
    yield from np.array_split(np.arange(row_count), block_count)
    rng = np.random.default_rng(0)
    for _ in range(PARTITION_COUNT if block_count > 1 else 0):
        projections = descriptors @ rng.standard_normal((column_count, block_count), np.float32)
        buckets = (projections - projections.mean(axis=0)).argmax(axis=1)
        yield from map(np.sort, np.array_split(np.argsort(buckets, kind="stable"), block_count))


def _find_neighbors(descriptors: Array) -> Array:
    """Return the indices of each row's most similar other rows, the nearest first."""
    count = min(NEIGHBOR_COUNT, len(descriptors) - 1)
    neighbors = np.arange(len(descriptors))[:, None].repeat(count, axis=1)
    similarities = np.full(neighbors.shape, -np.inf, np.float32)
    for block in _iter_blocks(descriptors):
        rows = descriptors[block]
        products = rows @ rows.T
        np.fill_diagonal(products, -np.inf)
        # Exclude the neighbours that an earlier block has found.
        known = neighbors[block]
        positions = np.searchsorted(block, known).clip(max=len(block) - 1)
        is_known = block[positions] == known
        products[is_known.nonzero()[0], positions[is_known]] = -np.inf
        nearest = np.argpartition(products, -count, axis=1)[:, len(block) - count :]
        merged = np.c_[similarities[block], np.take_along_axis(products, nearest, axis=1)]
        order = np.argsort(-merged, axis=1)[:, :count]
        similarities[block] = np.take_along_axis(merged, order, axis=1)
        neighbors[block] = np.take_along_axis(np.c_[known, block[nearest]], order, axis=1)
    return neighbors


def _confirm_neighbors(detail: Array, neighbors: Array) -> Array:
    """Return the pairs, (n, 2), of an image and a neighbour that is its duplicate."""

    def correlate_pairs(pairs: Array) -> Array:
        batches = np.array_split(pairs, len(pairs) * detail[0].size * 8 // BATCH_VALUES + 1)
        results = map_in_threads(
            lambda batch: _correlate_maps(detail[batch]), batches, count_free_cores()
        )
        return np.hstack(list(results))

    def list_pairs(rows: Array, table: Array) -> Array:
        return np.c_[rows.repeat(table.shape[1]), table[rows].ravel()]

    ranks = [rank for rank in CANDIDATE_RANKS if rank < neighbors.shape[1]]
    candidates = list_pairs(np.arange(len(detail)), neighbors[:, ranks])
    pairs = np.unique(np.sort(candidates, axis=1), axis=0)
    correlations, z_scores = correlate_pairs(pairs)
    is_match = (correlations > MIN_CORRELATION) & (z_scores > MIN_Z_SCORE)
    pairs, correlations = pairs[is_match], correlations[is_match]
    matched_rows = np.unique(pairs)
    baseline_pairs = list_pairs(matched_rows, neighbors[:, BASELINE_COUNT:][:, -BASELINE_COUNT:])
    baselines = np.zeros(len(detail))
    np.maximum.at(baselines, baseline_pairs[:, 0], correlate_pairs(baseline_pairs)[0])
    baseline = baselines[pairs].max(axis=1)
    return pairs[correlations - baseline > MIN_CORRELATION * (1 - baseline)]


def _correlate_maps(detail: Array) -> Array:
    """Return the correlations and z-scores of pairs of maps, (n, 2, side, side), once aligned."""
    count, _, side, _ = detail.shape
    maps = detail.astype(np.float32)
    spectra = scipy.fft.rfft2(maps)
    surface = scipy.fft.irfft2(spectra[:, 0] * spectra[:, 1].conj(), (side, side))
    max_shift = int(MAX_SHIFT_FRACTION * side)
    shifts = np.arange(-max_shift, max_shift + 1)
    peaks = surface[:, shifts][:, :, shifts].reshape(count, len(shifts) ** 2).argmax(axis=1)
    row_shifts, column_shifts = (max_shift - shifts[index] for index in divmod(peaks, len(shifts)))
    padded = np.pad(maps[:, 1], [(0, 0), *[(max_shift, max_shift)] * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side), axis=(1, 2))
    second = windows[np.arange(count), row_shifts, column_shifts]
    inside = np.pad(np.ones(side, np.float32), max_shift)
    inside = np.lib.stride_tricks.sliding_window_view(inside, side)
    first = maps[:, 0] * inside[row_shifts, :, None] * inside[column_shifts, None]
    products = first * second
    first_norm, second_norm, product_norm = (
        np.sqrt(np.einsum("nij,nij->n", each, each)).clip(1) for each in (first, second, products)
    )
    totals = products.sum(axis=(1, 2))
    return np.stack([totals / (first_norm * second_norm), totals / product_norm])
