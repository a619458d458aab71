"""Fit the features on sampled windows, and compute them at the labelled pixels."""

import dataclasses
import functools
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from skconv._convolution import ConvolutionalFeatures
from skconv._engine.tiling import (
    ImageTile,
    find_bounding_range,
    preload_tiles,
    prepare_worker_tiles,
)
from skconv._engine.workers import Workers
from skconv._images.view import ImageView
from skconv._normalizer import PatchNormalizer
from skconv._patches.units import OUTLIER_DISTANCE, compute_channel_statistics
from skconv._pooling import MeanPooler
from skconv._segmentation import pyramid
from skconv._segmentation.features import MultiscaleExtractor, compute_feature_geometry
from skconv._segmentation.masks import LabelledPixels
from skconv._threshold import ThresholdEncoder
from skconv._utils.base import Array
from skconv._utils.composition import clone_with_seeds, flatten_steps
from skconv._whitening import ZCAWhitener

N_SAMPLING_TILES = 16  # around labelled pixels, plus as many at random positions
SAMPLING_TILE_SIZE = 128
MAX_PLANES = 32  # principal components that are kept of a hyperspectral image
MIN_MAGNITUDE = 1e-4  # in standard deviations; smaller values are rounding errors
N_QUANTILES = 16
MAX_OUTLIER_FRACTION = 0.5  # of the pixels; more are the image's content
LABEL_TILE_SIZE = 256  # labelled pixels in one square of this size share a task


def make_default_features() -> Pipeline:
    """Return 32 two-sided k-means filters, followed by the square root of their local means."""
    encoder = Pipeline(
        [
            ("normalize", PatchNormalizer(epsilon=1)),
            ("zca", ZCAWhitener(0.5)),
            ("threshold", ThresholdEncoder(32, threshold=0)),
        ]
    )
    conv = ConvolutionalFeatures(encoder, patch_size=7, n_patches=10_000)
    return Pipeline([("conv", conv), ("pool", MeanPooler(5, stride=2, power=0.5, flatten=False))])


def fit_extractor(
    features: Any,
    n_scales: int,
    nodata: float | None,
    images: list[ImageView],
    sample: LabelledPixels,
    values: Array,
    random_state: np.random.RandomState,
) -> tuple[dict[str, Any], list[Any]]:
    """Return the normalisation fields of a `MultiscaleExtractor`, and each scale's features.

    `values` has the pixels of `sample`, as (pixels, channels).
    """
    rng = np.random.default_rng(random_state.randint(2**31 - 1))
    tiles = sample_tiles(images, sample.coordinates, rng)
    pixels = drop_outlier_pixels(read_valid_pixels(tiles, nodata), values, sample.labels)
    center, std = compute_channel_statistics(pixels)
    projection = compute_projection(pixels, center, std)
    quantiles = compute_balanced_quantiles((values - center) @ projection.T, sample.labels)
    normalization: dict[str, Any]
    normalization = {"center": center, "projection": projection, "quantiles": quantiles}
    extractor = MultiscaleExtractor(
        n_scales, *compute_feature_geometry(features), nodata, **normalization
    )
    magnitudes, fitted_features = fit_scales(extractor, features, tiles, random_state)
    return {**normalization, "median_magnitudes": magnitudes}, fitted_features


def build_extractor(
    normalization: dict[str, Any], fitted_features: list[Any], nodata: float | None
) -> MultiscaleExtractor:
    """Return the extractor with the layers of each scale's fitted features."""
    geometry = compute_feature_geometry(fitted_features[0])
    extractor = MultiscaleExtractor(len(fitted_features), *geometry, nodata, **normalization)
    size, depth = 2 * extractor.border, min(len(extractor.projection), pyramid.MAX_TEXTURE_PLANES)
    dummy_image = np.zeros((1, size, size, depth), np.float32)
    return dataclasses.replace(
        extractor, layers=tuple(f.transform(dummy_image).layers for f in fitted_features)
    )


def drop_outlier_pixels(pixels: Array, labelled_values: Array, labels: Array) -> Array:
    """Return the `pixels` that are not far beyond the typical values of every class.

    A saturated spot would otherwise set the scale, and take the first principal component.
    """
    class_ranges = [
        np.quantile(labelled_values[labels == k], [0.1, 0.9], axis=0, method="nearest")
        for k in np.unique(labels)
    ]
    low, high = np.min(class_ranges, axis=(0, 1)), np.max(class_ranges, axis=(0, 1))
    margin = np.where(high > low, OUTLIER_DISTANCE * (high - low), np.inf)
    is_inlier = ((pixels >= low - margin) & (pixels <= high + margin)).all(axis=1)
    return pixels[is_inlier] if is_inlier.mean() > 1 - MAX_OUTLIER_FRACTION else pixels


def sample_tiles(
    images: list[ImageView], labelled_coordinates: Array, rng: np.random.Generator
) -> list[ImageTile]:
    """Return tiles around labelled pixels, which have valid data, and tiles at random."""
    sizes = np.array([image.shape[1:3] for image in images])
    image_indices = rng.choice(
        len(images), N_SAMPLING_TILES, p=sizes.prod(axis=1) / sizes.prod(axis=1).sum()
    )
    random_coordinates = np.vstack([image_indices, rng.integers(sizes[image_indices]).T])
    coordinates = np.hstack(
        [rng.choice(labelled_coordinates, N_SAMPLING_TILES, axis=1), random_coordinates]
    )
    tile_indices = np.unique(
        coordinates // [[1], [SAMPLING_TILE_SIZE], [SAMPLING_TILE_SIZE]], axis=1
    )
    tiles = []
    for image_index, *corner in tile_indices.T.tolist():
        rows, columns = (
            span[tile_index * SAMPLING_TILE_SIZE :][:SAMPLING_TILE_SIZE]
            for span, tile_index in zip(images[image_index].whole, corner, strict=True)
        )
        tiles.append(ImageTile(image_index, images[image_index], (rows, columns)))
    return tiles


def read_labelled_pixels(
    images: list[ImageView], coordinates: Array, nodata: float | None
) -> tuple[Array, Array]:
    """Return the pixels at `coordinates`, as (pixels, channels), and their missing mask."""
    tiles, index_groups = group_by_tile(images, coordinates)
    values = np.empty((coordinates.shape[1], images[0].shape[3]))
    missing_mask = np.zeros(len(values), bool)
    for tile, indices in zip(preload_tiles(tiles), index_groups, strict=True):
        pixels, tile_missing = tile.read(nodata)
        local_indices = tuple(coordinates[1:, indices] - [[span.start] for span in tile.window])
        values[indices], missing_mask[indices] = (
            pixels[local_indices],
            False if tile_missing is None else tile_missing[local_indices],
        )
    return values, missing_mask


def read_valid_sample(
    images: list[ImageView], sample: LabelledPixels, classes: Array, nodata: float | None
) -> tuple[LabelledPixels, Array]:
    """Return the part of `sample` that is not missing in `images`, and its pixel values."""
    values, missing = read_labelled_pixels(images, sample.coordinates, nodata)
    sample = LabelledPixels(sample.coordinates[:, ~missing], sample.labels[~missing])
    if len(missing_classes := np.setdiff1d(np.arange(len(classes)), sample.labels)):
        raise ValueError(
            f"Every pixel of class {classes[missing_classes[0]]} is missing in the images. "
            "Label it elsewhere, or check nodata and drop any channel that is always missing."
        )
    return sample, values[~missing]


def read_valid_pixels(tiles: list[ImageTile], nodata: float | None) -> Array:
    """Return the pixels of `tiles` that are not missing, as (pixels, channels)."""
    valid_pixels = []
    for tile in preload_tiles(tiles):
        pixels, missing = tile.read(nodata)
        valid_pixels.append(
            pixels.reshape(-1, pixels.shape[2]) if missing is None else pixels[~missing]
        )
    return np.concatenate(valid_pixels)


def compute_balanced_quantiles(planes: Array, labels: Array) -> Array:
    """Return `N_QUANTILES` of each column of `planes`, with the same weight on every class."""
    weights, probabilities = (
        1 / np.bincount(labels)[labels],
        (np.arange(N_QUANTILES) + 0.5) / N_QUANTILES,
    )
    quantiles = np.quantile(planes, probabilities, axis=0, weights=weights, method="inverted_cdf")
    return quantiles.T.astype(np.float32)


def compute_projection(pixels: Array, mean: Array, std: Array) -> Array:
    """Return the matrix that standardises centred pixels, with PCA if there are many bands."""
    scale = 1 / np.where(std > 0, std, np.inf)  # ignore constant channels
    if len(scale) <= pyramid.MAX_TEXTURE_PLANES:
        return np.diag(scale)
    sample = (pixels[:: len(pixels) // 2**15 + 1] - mean) * scale
    variances, axes = np.linalg.eigh(sample.T @ sample / len(sample))
    # Partial whitening: weak components contribute, but noise does not dominate.
    axes *= np.maximum(variances, MIN_MAGNITUDE) ** -0.25
    return axes.T[::-1][:MAX_PLANES] * scale


def fit_scales(
    extractor: MultiscaleExtractor,
    features: Any,
    tiles: list[ImageTile],
    rng: np.random.RandomState,
) -> tuple[Array, list[Any]]:
    """Return each scale's median derivative magnitudes and fitted clone of `features`."""
    details: list[list[Array]] = [[] for _ in range(extractor.n_scales)]
    magnitudes: list[list[Array]] = [[] for _ in range(extractor.n_scales)]
    for tile in preload_tiles(tiles):
        levels, missing = extractor.build_pyramid(tile)
        for level, (pixels, detail) in enumerate([] if missing.all() else levels):
            derivatives = pyramid.compute_derivative_features(pixels, detail, extractor.border)
            magnitudes[level].append(np.abs(derivatives[:, ::2, ::2]).reshape(len(derivatives), -1))
            details[level].append(detail)
    median_magnitudes = np.array(
        [[_compute_median_magnitude(row) for row in np.hstack(level)] for level in magnitudes],
        np.float32,
    )
    extractor = dataclasses.replace(extractor, median_magnitudes=median_magnitudes)
    fitted_features = [clone_with_seeds(features, rng) for _ in details]
    for level, (clone, level_details) in enumerate(zip(fitted_features, details, strict=True)):
        flatten_steps(clone)[0].set_params(channel_axis=-1, check_values=False)
        clone.fit([extractor.normalize_detail(level, detail) for detail in level_details])
    return median_magnitudes, fitted_features


def _compute_median_magnitude(magnitudes: Array) -> float:
    """Return the median of `magnitudes`, ignoring flat and missing areas."""
    magnitudes = magnitudes[magnitudes > MIN_MAGNITUDE]
    return float(np.median(magnitudes)) if len(magnitudes) else 1.0


def extract_labelled_features(
    extractor: MultiscaleExtractor,
    images: list[ImageView],
    coordinates: Array,
    n_orientations: int,
    workers: Workers,
) -> list[Array]:
    """Return the feature blocks at `coordinates`, computing only the tiles that contain them."""
    if not coordinates.size:
        return []
    tiles, index_groups = group_by_tile(images, coordinates)
    tile_coordinates = (coordinates[1:, indices] for indices in index_groups)
    tasks = zip(
        prepare_worker_tiles(workers, tiles, extractor.get_input_window),
        tile_coordinates,
        strict=True,
    )
    blocks: list[Array] = []
    with workers.map(
        functools.partial(_extract_tile_samples, extractor, n_orientations), tasks, len(tiles)
    ) as results:
        for indices, tile_blocks in zip(index_groups, results, strict=False):
            blocks = blocks or [
                np.empty(
                    (len(tile_block), coordinates.shape[1], tile_block.shape[2]), tile_block.dtype
                )
                for tile_block in tile_blocks
            ]
            for block, tile_block in zip(blocks, tile_blocks, strict=True):
                block[:, indices] = tile_block
    return blocks


def _extract_tile_samples(
    extractor: MultiscaleExtractor, n_orientations: int, task: tuple[ImageTile, Array]
) -> list[Array]:
    return extractor.extract_samples(*task, n_orientations)


def group_by_tile(
    images: list[ImageView], coordinates: Array
) -> tuple[list[ImageTile], list[Array]]:
    """Return small tiles that cover `coordinates`, and the indices of the pixels in each."""
    _, tile_ids = np.unique(
        coordinates // [[1], [LABEL_TILE_SIZE], [LABEL_TILE_SIZE]], axis=1, return_inverse=True
    )
    order = np.argsort(tile_ids, kind="stable")
    index_groups = np.split(order, np.flatnonzero(np.diff(tile_ids[order])) + 1)
    tiles = [
        ImageTile(
            int(image_indices[0]),
            images[image_indices[0]],
            (find_bounding_range(rows), find_bounding_range(columns)),
        )
        for image_indices, rows, columns in (coordinates[:, indices] for indices in index_groups)
    ]
    return tiles, index_groups
