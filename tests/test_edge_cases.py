"""Inputs that must give the right result."""

import tracemalloc

import numpy as np
import pytest
from models import make_convolution, make_images, make_model
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_close, compute_expected_features, compute_expected_maps
from sklearn.pipeline import make_pipeline

from skconv import (
    MaxPooler,
    MeanPooler,
    PatchNormalizer,
    SparseAutoencoder,
    ThresholdEncoder,
    ZCAWhitener,
    sample_patches,
)
from skconv._engine import schedule


def make_normalizing_encoder(center=True, epsilon=0.01):
    threshold = ThresholdEncoder(5, dictionary="gaussian")
    return make_pipeline(PatchNormalizer(center, epsilon=epsilon), ZCAWhitener(), threshold)


def make_sigmoid_encoder():
    return make_pipeline(ZCAWhitener(), SparseAutoencoder(5, tol=0.1))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x / 255,
        lambda x: x.astype(np.float32),
        lambda x: x.astype(np.float16),
        lambda x: x.astype(np.longdouble),
        lambda x: x.astype(np.uint16) * 16,
        lambda x: x.astype(np.int16) * 100 - 10_000,
        lambda x: x.astype(np.float32) + 2**23,
        lambda x: x * [1e-200, 1, 1e200],
    ],
)
@pytest.mark.parametrize("encoder", [None, make_normalizing_encoder()], ids=["plain", "normalized"])
def test_units_and_dtype_do_not_change_the_features(convert, encoder):
    images = make_images()
    expected = make_model(encoder).fit_transform(images)
    assert_close(make_model(encoder).fit_transform(convert(images)), expected)


@pytest.mark.parametrize(
    "convert",
    [
        np.copy,
        np.asfortranarray,
        lambda x: x[::-1, :, ::-1].copy()[::-1, :, ::-1],
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: x.astype(">f4"),
        lambda x: x.astype(bool),
        lambda x: x.astype(object),
        np.ma.masked_invalid,
        np.ndarray.tolist,
    ],
)
def test_any_layout_equals_a_plain_copy_and_is_left_unchanged(convert):
    images = (make_images() > 127).astype(np.float32)
    given = convert(images)
    assert_array_equal(make_model().fit_transform(given), make_model().fit_transform(images))
    assert_array_equal(given, images)


@pytest.mark.parametrize(
    ("shape", "encoder", "patch_size", "pooler"),
    [
        ((2, 20, 31, 3), None, (3, 5), MaxPooler((2, 4))),
        ((1, 12, 12, 3), None, 3, MeanPooler(3)),
        ((4, 12, 12), ThresholdEncoder(1, two_sided=False), 3, MeanPooler(3)),
        ((4, 6, 5, 3), None, (6, 5), MeanPooler(grid=2)),
        ((2, 5, 5, 200), ThresholdEncoder(3), 2, MeanPooler(2)),
    ],
    ids=["oblong", "one image", "one filter", "one position", "200 channels"],
)
def test_extreme_shapes_equal_the_oracle(shape, encoder, patch_size, pooler):
    images = np.random.default_rng(0).random(shape)
    model = make_model(encoder, pooler, patch_size=patch_size)
    assert_close(model.fit_transform(images), compute_expected_features(model, images))


@pytest.mark.parametrize(
    "encoder",
    [None, make_normalizing_encoder(), make_normalizing_encoder(False, 0), make_sigmoid_encoder()],
)
@pytest.mark.parametrize("blank", [np.s_[0], np.s_[..., 2], np.s_[...]], ids=str)
def test_blank_images_and_channels_give_finite_features(blank, encoder):
    images = make_images()
    images[blank] = 255
    model = make_model(encoder)
    assert_close(model.fit_transform(images), compute_expected_features(model, images), scale=1)


@pytest.mark.slow
@pytest.mark.usefixtures("algorithm")
@pytest.mark.parametrize("epsilon", [0, 1e-6, 1e-3, 0.01])
@pytest.mark.parametrize("center", [True, False])
def test_flat_regions_beside_bright_ones_are_normalized_accurately(center, epsilon):
    images = make_images(4, 20, 20, 1)
    convolution = make_convolution(make_normalizing_encoder(center, epsilon)).fit(images)
    images[:, :10, :10], images[:, 10:, :10], images[:, :10, 10:] = 0, 255, 128
    images[:, 4, 4] = 1
    assert_close(convolution.transform(images), compute_expected_maps(convolution, images))


@pytest.mark.usefixtures("algorithm")
@pytest.mark.parametrize("encoder", [None, make_normalizing_encoder(), make_sigmoid_encoder()])
@pytest.mark.parametrize("hot", [2e3, 1e4, 65535, 1e9])
def test_a_hot_pixel_does_not_disturb_the_positions_around_it(hot, encoder):
    images = make_images(2, 20, 20).astype(np.float32)
    convolution = make_convolution(encoder).fit(images)
    images[0, 9, 9, 1] = hot
    actual, expected = (
        np.asarray(convolution.transform(images)),
        compute_expected_maps(convolution, images),
    )
    actual[0, 7:10, 7:10] = expected[0, 7:10, 7:10] = 0
    assert_close(actual, expected)


@pytest.mark.usefixtures("algorithm")
@pytest.mark.parametrize("encoder", [None, make_normalizing_encoder(), make_sigmoid_encoder()])
def test_a_large_offset_costs_no_accuracy_without_rescaling(encoder):
    images = (make_images() / 256 + 4096).astype(np.float32)
    convolution = make_convolution(encoder, rescale=None).fit(images)
    assert_close(convolution.transform(images), compute_expected_maps(convolution, images))


def measure_peak_memory(function, *arguments, **options):
    function(*arguments, **options)  # compiles
    tracemalloc.start()
    try:
        function(*arguments, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_sampling_a_huge_image_takes_memory_for_the_patches_only():
    image = np.broadcast_to(np.arange(8000, dtype=np.uint16), (1, 8000, 8000))
    assert measure_peak_memory(sample_patches, image, n_patches=1000) < 4e6


def test_working_memory_stays_flat_with_ten_times_the_images(monkeypatch):
    monkeypatch.setattr(schedule, "CHUNK_POSITIONS", 9500)
    images = np.broadcast_to(make_images(1, 32, 32), (200, 32, 32, 3))
    model = make_model(pooler=MeanPooler(), n_jobs=1).fit(images)
    few, many = (measure_peak_memory(model.transform, part) for part in (images[:20], images))
    assert many < 1.5 * few


@pytest.mark.slow
def test_the_mean_of_a_large_map_does_not_drift():
    maps = np.broadcast_to(np.float32(0.1), (1, 1500, 1500))
    assert_allclose(MeanPooler().fit_transform(maps), 0.1, rtol=1e-6)
