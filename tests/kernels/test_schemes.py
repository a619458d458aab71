"""The fast correlations, on plain floats."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skconv._kernels.planning import FOURIER_SIZES, WINOGRAD_SIZES
from skconv._kernels.schemes import Fourier, RealFourier, Winograd


@pytest.mark.parametrize("size", WINOGRAD_SIZES)
def test_winograd_equals_correlation(size):
    rng = np.random.default_rng(size)
    for patch in range(1, size):
        scheme, x, w = Winograd(size, patch), rng.normal(size=size), rng.normal(size=patch)
        products = np.multiply(
            scheme.transform_pixels(x.tolist()), scheme.transform_weights(w.tolist())
        )
        assert_allclose(scheme.transform_products(products.tolist()), np.correlate(x, w), atol=1e-9)


@pytest.mark.parametrize("size", FOURIER_SIZES)
def test_the_real_fft_equals_correlation(size):
    rng = np.random.default_rng(size)
    for patch in (1, 2, 7, size):
        scheme, x, w = RealFourier(size, patch), rng.normal(size=size), rng.normal(size=patch)
        spectra = scheme.transform_pixels(x.tolist()), scheme.transform_weights(w.tolist())
        products = np.multiply(*(np.array(parts, float).view(complex) for parts in spectra))
        assert len(products) == scheme.points
        outputs = scheme.transform_products(products.view(float).tolist())
        assert_allclose(outputs, np.correlate(x, w), atol=1e-9)


@pytest.mark.parametrize("size", FOURIER_SIZES)
def test_the_complex_fft_equals_correlation(size):
    def apply(stage, line):
        return [1, 1j] @ np.reshape(stage([*line.real, *line.imag]), (2, -1))

    rng = np.random.default_rng(size)
    for patch in (1, 2, 7, size):
        scheme = Fourier(size, patch)
        x, w = ([1, 1j] @ rng.normal(size=(2, length)) for length in (size, patch))
        products = apply(scheme.transform_pixels, x) * apply(scheme.transform_weights, w)
        expected = np.correlate(x, w.conj())  # NumPy conjugates the weights
        assert_allclose(apply(scheme.transform_products, products), expected, atol=1e-9)


@pytest.mark.parametrize("size", FOURIER_SIZES)
def test_two_passes_make_the_whole_inverse(size):
    scheme, rng = Fourier(size, 3), np.random.default_rng(size)
    products = rng.normal(size=(2, size))
    lines = [scheme.get_line_points(k) for k in range(size // len(scheme.get_line_points(0)))]
    first_passes = [scheme.apply_first_pass(products[:, line].ravel().tolist()) for line in lines]
    outputs = scheme.apply_second_pass(
        np.hstack(np.reshape(first_passes, (len(lines), 2, -1))).ravel().tolist()
    )
    expected = size * np.fft.ifft([1, 1j] @ products)[: scheme.step]
    assert_allclose([1, 1j] @ np.reshape(outputs, (2, -1)), expected, atol=1e-9)


@pytest.mark.parametrize("size", FOURIER_SIZES)
def test_real_outputs_need_only_half_of_the_products(size):
    rng = np.random.default_rng(size)
    scheme, x, w = Fourier(size, 3), rng.normal(size=size), rng.normal(size=3)
    products = np.fft.fft(x) * np.fft.ifft(w, size)
    products[size // 2 + 1 :] = complex(np.nan, np.nan)
    outputs = scheme.transform_real_products([*products.real, *products.imag])
    assert_allclose(outputs, np.correlate(x, w), atol=1e-9)
