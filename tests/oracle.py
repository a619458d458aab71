"""Reference implementations of the method, patch by patch and region by region, in float64."""

import math
from fractions import Fraction

import numpy as np


def as_pair(value):
    return tuple(value) if isinstance(value, tuple) else (value, value)


def compute_expected_maps(convolution, images, dtype=np.float64):
    """Apply the fitted encoder to each patch, and mask the patches with missing pixels."""
    images = np.ma.array(images, np.float64).filled(np.nan)
    images = images[..., None] if images.ndim == 3 else images
    images = np.where(images == convolution.nodata, np.nan, images)
    images = (images - convolution.center_) * convolution.scale_
    (height, width), (row_stride, column_stride) = (
        as_pair(convolution.patch_size),
        as_pair(convolution.stride),
    )
    if convolution.padding == "same":
        pads = [((size - 1) // 2, size // 2) for size in (height, width)]
        images = np.pad(images, [(0, 0), *pads, (0, 0)], mode="reflect")
    tops = range(0, images.shape[1] - height + 1, row_stride)
    lefts = range(0, images.shape[2] - width + 1, column_stride)
    patches = [
        image[top : top + height, left : left + width].ravel()
        for image in images
        for top in tops
        for left in lefts
    ]
    missing_mask = np.isnan(patches)
    codes = convolution.encoder_.transform(np.where(missing_mask, 0, patches).astype(dtype))
    if missing_mask.any():
        codes = np.ma.array(
            codes, mask=np.broadcast_to(missing_mask.any(1, keepdims=True), codes.shape)
        )
    return codes.reshape(len(images), len(tops), len(lefts), -1)


def compute_region_slices(pooler, axis, length):
    """Return the slice of each pooling region along `axis`."""
    if pooler.pool_size is not None:
        size = as_pair(pooler.pool_size)[axis]
        step = as_pair(pooler.stride or pooler.pool_size)[axis]
        return [slice(start, start + size) for start in range(0, length - size + 1, step)]
    count, relative_stride = as_pair(pooler.grid or 1)[axis], 1 - Fraction(str(pooler.overlap))
    width = length / (1 + (count - 1) * relative_stride)
    starts = [i * width * relative_stride for i in range(count)]
    return [slice(math.floor(start), math.ceil(start + width)) for start in starts]


def compute_expected_pooling(pooler, maps):
    """Pool each region's unmasked positions; a region without any is masked."""
    names = [pooler.statistics] if isinstance(pooler.statistics, str) else pooler.statistics
    maps = np.ma.array(maps, np.float64)
    maps = np.ma.array(
        maps, mask=np.ma.getmaskarray(maps).any(3)[..., None].repeat(maps.shape[3], 3)
    )

    def compute_statistics(region):
        region = region.reshape(len(maps), -1, maps.shape[3])
        region = region if region.mask.any() else region.data
        return np.ma.hstack([getattr(np, name)(region, axis=1) for name in names])

    rows, columns = (
        compute_region_slices(pooler, 0, maps.shape[1]),
        compute_region_slices(pooler, 1, maps.shape[2]),
    )
    values = np.ma.stack([compute_statistics(maps[:, r, c]) for r in rows for c in columns], axis=1)
    values = np.ma.array(
        np.sign(values.data) * np.abs(values.data) ** pooler.power, mask=values.mask
    )
    if pooler.flatten:
        fill_values = values.mean(axis=1, keepdims=True).filled(np.nan)
        return np.where(np.ma.getmaskarray(values), fill_values, values).reshape(len(maps), -1)
    values = values.reshape(len(maps), len(rows), len(columns), -1)
    return np.ma.array(values.filled(0), mask=values.mask) if values.mask.any() else values.data


def compute_expected_features(model, images):
    """Run a convolution, a pooler, or a pipeline or a union of them."""
    if hasattr(model, "transformer_list"):
        return np.hstack(
            [compute_expected_features(branch, images) for _, branch in model.transformer_list]
        )
    if not hasattr(model, "steps"):
        return (
            compute_expected_maps(model, images)
            if hasattr(model, "encoder_")
            else compute_expected_pooling(model, images)
        )
    for _, step in model.steps:
        images = compute_expected_features(step, images)
    return images


def assert_close(actual, expected, tolerance=1e-5, scale=None):
    """Compare within `tolerance` of the features' scale."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected).max() if scale is None else scale
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)
