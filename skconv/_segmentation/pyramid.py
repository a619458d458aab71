"""An image pyramid, and the fixed (not learned) features of each level.

Arrays here are (channels, rows, columns), so that arithmetic runs along contiguous rows.
"""

from collections.abc import Iterator

import numpy as np

from skconv._utils.base import Array

DETAIL_SIGMA = 3.0  # of the Gaussian blur that is subtracted to give the detail
BLUR_RADIUS = 8
DERIVATIVE_SIGMAS = (0.6, 1.0, 1.5)  # of the Gaussian blurs that precede the derivatives
DERIVATIVE_BLUR_RADIUS = 4
DERIVATIVE_MARGIN = DERIVATIVE_BLUR_RADIUS + 3  # two for second differences, one for interpolation
MAX_TEXTURE_PLANES = 8  # planes with texture features; the cost is quadratic in this


def crop_border(planes: Array, border: int) -> Array:
    """Drop `border` rows and columns on every side."""
    return planes[..., border : planes.shape[-2] - border, border : planes.shape[-1] - border]


def iter_levels(
    planes: Array, missing_mask: Array | None, n_scales: int, border: int
) -> Iterator[tuple[Array, Array]]:
    """Yield each level's pixels and detail (pixels minus their blur), finest level first.

    `planes` is zero at `missing_mask`, and has a margin of ``border + BLUR_RADIUS`` pixels of the
    coarsest level. Each result keeps a margin of `border` pixels of its own level.
    """
    weights = None if missing_mask is None else (~missing_mask[None]).astype(np.float32)
    for level in range(n_scales):
        if level:
            planes, weights = (
                _downsample_by_two(planes),
                None if weights is None else _downsample_by_two(weights),
            )
        excess_margin = (border + BLUR_RADIUS) * (2 ** (n_scales - 1 - level) - 1)
        pixels = crop_border(planes, excess_margin)
        if weights is None:
            blurred = _blur_and_crop(pixels[:MAX_TEXTURE_PLANES], DETAIL_SIGMA, BLUR_RADIUS)
            pixels = crop_border(pixels, BLUR_RADIUS)
        else:  # blur only the valid pixels, and fill the missing ones with that blur
            valid_weights = crop_border(weights, excess_margin)
            weighted_sum, total_weight = (
                _blur_and_crop(array, DETAIL_SIGMA, BLUR_RADIUS)
                for array in (pixels, valid_weights)
            )
            blurred = np.divide(
                weighted_sum, total_weight, out=np.zeros_like(weighted_sum), where=total_weight > 0
            )
            pixels, valid_weights = (
                crop_border(pixels, BLUR_RADIUS),
                crop_border(valid_weights, BLUR_RADIUS),
            )
            pixels = np.divide(pixels, valid_weights, out=blurred.copy(), where=valid_weights > 0)
        yield pixels, pixels[:MAX_TEXTURE_PLANES] - blurred[:MAX_TEXTURE_PLANES]


def _downsample_by_two(planes: Array) -> Array:
    pairs = planes[:, ::2] + planes[:, 1::2]
    return (pairs[:, :, ::2] + pairs[:, :, 1::2]) / 4


def _blur_and_crop(planes: Array, sigma: float, radius: int) -> Array:
    """Return the Gaussian blur of `planes`, without `radius` pixels on every side."""
    from skconv._kernels.stencils import convolve_separable

    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    kernel = (kernel / kernel.sum()).astype(planes.dtype)
    out, line = (
        np.empty(crop_border(planes, radius).shape, planes.dtype),
        np.empty(planes.shape[2], planes.dtype),
    )
    convolve_separable(np.ascontiguousarray(planes), kernel, line, out)
    return out


def compute_derivative_features(pixels: Array, detail: Array, border: int) -> Array:
    """Return the detail, then the gradient norm and Hessian eigenvalues at each scale.

    The scales are `DERIVATIVE_SIGMAS`. All features are invariant to rotation, so few labels cover
    all directions. The input has a margin of `border` pixels, and the result has a margin of one.
    """
    from skconv._kernels.stencils import write_invariants

    pixels = crop_border(pixels[:MAX_TEXTURE_PLANES], border - DERIVATIVE_MARGIN).copy()
    detail = crop_border(detail, border - 1)
    features = np.empty((1 + 3 * len(DERIVATIVE_SIGMAS), *detail.shape), detail.dtype)
    features[0] = detail
    for sigma, out in zip(
        DERIVATIVE_SIGMAS, features[1:].reshape(-1, 3, *detail.shape), strict=True
    ):
        write_invariants(_blur_and_crop(pixels, sigma, DERIVATIVE_BLUR_RADIUS), *out)
    return features.reshape(-1, *detail.shape[1:])


def apply_signed_log(values: Array, out: Array | None = None) -> Array:
    """Return ``sign(x) * log(1 + abs(x))``, so that one strong edge does not dominate."""
    magnitudes = np.abs(values)
    magnitudes += 1
    return np.copysign(np.log(magnitudes, out=magnitudes), values, out=out)


def compute_quantile_ranks(planes: Array, quantiles: Array) -> Array:
    """Return each value's interpolated rank among its plane's `quantiles`, from 0 to 1.

    This separates two dark classes as well as it separates a dark class from a very bright one.
    """
    from skconv._kernels.stencils import add_ramps

    ranks = np.zeros(planes.shape, planes.dtype)
    for plane, knots, out in zip(planes, map(np.unique, quantiles), ranks, strict=True):
        add_ramps(plane.copy(), knots, 1 / (np.diff(knots) * (len(knots) - 1)), out)
    return ranks
