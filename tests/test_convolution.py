"""What a fit learns: patches, units, seeds, folding and missing pixels."""

import pickle

import numpy as np
import pytest
from models import make_convolution, make_images, make_model
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_close, compute_expected_features
from sklearn.base import clone
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, KBinsDiscretizer, StandardScaler
from stores import SOURCES

import skconv
from skconv import MeanPooler, ThresholdEncoder, ZCAWhitener, sample_patches
from skconv._patches.sampling import count_patches

IMAGES = make_images()


def test_patches_are_ordered_as_scikit_learn_extracts_them():
    image = IMAGES[0, :6, :7]
    windows = extract_patches_2d(image, (2, 3)).reshape(25, -1)
    patches = sample_patches(image[None], patch_size=(2, 3), n_patches=999, random_state=0)
    assert patches.dtype == image.dtype
    assert_array_equal(np.unique(patches, axis=0), np.unique(windows, axis=0))
    convolution = make_convolution(FunctionTransformer(), patch_size=(2, 3), rescale=None)
    assert_array_equal(convolution.fit_transform(image[None])[0].reshape(25, -1), windows)


def test_same_padding_reflects_more_after_than_before():
    convolution = make_convolution(
        FunctionTransformer(), patch_size=(1, 4), padding="same", rescale=None
    )
    maps = convolution.fit_transform(np.arange(5).reshape(1, 1, 5))[0, 0]
    assert maps[[0, -1]].tolist() == [[1, 0, 1, 2], [3, 4, 3, 2]]


def test_auto_gives_each_channel_a_spread_of_a_quarter_despite_outliers():
    images = np.random.default_rng(0).normal(size=(4, 50, 50, 3)) * [1, 100, 0] + [5, -50, 7]
    images[0, 25, 25, :2] = 1e9
    convolution = make_convolution(n_patches=20_000).fit(images)
    assert_allclose(convolution.scale_, [0.25, 0.0025, 0.0025], rtol=0.05)
    assert_allclose((convolution.center_ - [5, -50, 7]) * convolution.scale_, 0, atol=0.02)


def test_a_blank_band_does_not_magnify_later_noise_in_any_units():
    images = make_images() * np.uint8([1, 1, 0])
    noisy = images + np.uint8([0, 0, 1])
    features = [
        make_model().fit(images / unit).transform(np.vstack([images, noisy]) / unit)
        for unit in (1, 255)
    ]
    assert_allclose(*features, atol=1e-4)
    assert_allclose(*np.split(features[0], 2), atol=0.05 * features[0].max())


def test_rare_spots_on_a_blank_ground_set_the_scale():
    images = np.zeros((1, 80, 80))
    images[0, 40, 40] = 1
    fits = [make_convolution(n_patches=30_000).fit(images * unit) for unit in (1, 1000)]
    assert_allclose(fits[0].scale_, 1000 * fits[1].scale_)


@pytest.mark.parametrize(("rescale", "scale"), [(None, 1), (1 / 255, 1 / 255)])
def test_a_number_multiplies_the_pixels_and_none_leaves_them(rescale, scale):
    convolution = make_convolution(rescale=rescale).fit(IMAGES)
    assert_array_equal([convolution.center_, convolution.scale_], [[0] * 3, [scale] * 3])
    convolution.transform(IMAGES / 255)  # the user has taken charge of the units


def test_auto_leaves_the_maps_of_an_earlier_layer_alone():
    second = make_pipeline(make_convolution(), make_convolution()).fit(IMAGES)[1]
    assert_array_equal([second.center_, second.scale_], [[0] * 10, [1] * 10])


def test_filters_and_bias_act_on_rescaled_pixels():
    convolution = make_convolution(make_pipeline(StandardScaler(), ZCAWhitener())).fit(IMAGES)
    patch = (IMAGES[1, 2:5, 4:7] - convolution.center_) * convolution.scale_
    expected = np.tensordot(convolution.filters_, patch, 3) + convolution.bias_
    assert_close(convolution.transform(IMAGES)[1, 2, 4], expected)


def test_the_default_encoder_is_a_whitener_and_an_autoencoder():
    convolution = make_convolution(patch_size=1, n_patches=20).set_params(encoder=None).fit(IMAGES)
    assert list(convolution.encoder_.named_steps) == ["zca", "autoencoder"]
    assert convolution.filters_.shape == (400, 1, 1, 3)


def test_an_encoder_may_give_sparse_codes():
    convolution = make_convolution(KBinsDiscretizer(2, strategy="uniform"), rescale=None)
    maps = np.asarray(convolution.fit_transform(IMAGES))
    assert_array_equal(maps.sum(axis=3), np.full((6, 10, 10), 27))


def test_a_frozen_encoder_keeps_its_filters():
    fitted = make_convolution(rescale=1 / 255).fit(IMAGES)
    reused = make_convolution(FrozenEstimator(fitted.encoder_), rescale=1 / 255)
    assert_array_equal(clone(reused).fit(IMAGES[:2] // 2).filters_, fitted.filters_)


def test_a_frozen_convolution_keeps_its_units():
    model = make_model().fit(IMAGES)
    reused = clone(make_pipeline(FrozenEstimator(model[0]), MeanPooler(grid=2)))
    assert_array_equal(reused.fit(IMAGES // 2, [0] * 6).transform(IMAGES), model.transform(IMAGES))


def test_random_state_seeds_only_the_nested_seeds_that_are_none():
    encoder = make_pipeline(ThresholdEncoder(4, random_state=7), ThresholdEncoder(3))
    first, again, other = (make_convolution(encoder, random_state=s).fit(IMAGES) for s in (0, 0, 1))
    assert_array_equal(first.encoder_[1].components_, again.encoder_[1].components_)
    assert first.encoder_[1].random_state != other.encoder_[1].random_state
    assert first.encoder_[0].random_state == 7
    assert encoder[1].random_state is None


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("nodata", [np.nan, -9999, np.finfo(np.float32).min, np.inf])
def test_missing_pixels_stay_out_of_the_fit_and_of_the_pools(nodata, dtype):
    images = IMAGES.astype(np.float32)
    images[0], images[1, :5], images[2, 6, 6, 1] = nodata, nodata, nodata
    patches = sample_patches(images, patch_size=3, n_patches=500, nodata=nodata, random_state=0)
    assert 0 <= patches.min() <= patches.max() <= 255
    model = make_model(nodata=nodata, padding="same", dtype=dtype)
    assert_close(
        model.fit(images).transform(images[1:]), compute_expected_features(model, images[1:])
    )
    assert_allclose(model[0].center_, 127, atol=15)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("fill", "named"), [(np.finfo("f4").min, -3.40282e38), (-999.9, -999.9)])
def test_a_fill_value_is_found_despite_rounding(fill, named, dtype):
    images = IMAGES.astype(np.float32)
    images[1, :5] = np.nan
    expected = make_model(nodata=np.nan).fit_transform(images)
    images[1, :5] = fill
    assert_array_equal(make_model(nodata=named).fit_transform(images.astype(dtype)), expected)


def test_masked_pixels_are_missing_without_nodata():
    images = np.ma.array(IMAGES)
    images[1, :5] = np.ma.masked
    model, named = make_model(), make_model(nodata=-1)
    features = model.fit_transform(images)
    assert_array_equal(features, named.fit_transform(images.astype(int).filled(-1)))


def test_a_second_layer_does_not_see_the_first_ones_missing_pixels():
    images = np.where(IMAGES > 250, np.nan, IMAGES)
    model = make_pipeline(make_convolution(nodata=np.nan), *make_model(patch_size=2))
    assert_close(model.fit_transform(images), compute_expected_features(model, images))


def test_mostly_missing_images_still_give_all_patches():
    images = np.zeros((3, 40, 40))
    images[1, 9:12, 20:23] = 1
    patches = sample_patches(images, patch_size=3, n_patches=50, nodata=0, random_state=0)
    assert_array_equal(patches, np.ones((50, 9)))
    with pytest.raises(ValueError, match="no 4x4 patch that is free of nodata=0"):
        sample_patches(images, patch_size=4, n_patches=50, nodata=0)


def test_verbose_shows_a_progress_bar(capsys):
    make_model().fit_transform(IMAGES)
    assert not capsys.readouterr().err
    make_model(verbose=True, n_jobs=2).fit_transform(IMAGES)
    assert "2/2" in capsys.readouterr().err


def test_the_filters_are_packed_once_and_no_change_to_them_goes_unnoticed():
    model = make_model().fit(IMAGES)
    saved = pickle.dumps(model)
    for each in (model, pickle.loads(saved)):
        convolution = each[0]
        assert convolution.transform(IMAGES).layers == convolution.transform(IMAGES[:1]).layers
        with pytest.raises(ValueError, match="read-only"):
            convolution.filters_[0] = 0
    assert pickle.dumps(model) == saved
    model[0].filters_ = model[0].filters_ * 2
    for _ in range(2):
        expected = np.tensordot(
            model[0].filters_, (IMAGES[0, :3, :3] - model[0].center_) * model[0].scale_, 3
        )
        response = model[0].transform(IMAGES)[0, 0, 0]
        assert_close(
            response[:5], np.maximum(expected + model[0].bias_ - model[0].encoder_[1].threshold_, 0)
        )
        model[0].filters_[0] *= -1


def test_fit_records_the_form_of_the_images(tmp_path):
    model = make_pipeline(make_convolution(), make_convolution()).fit(IMAGES[:, :9])
    assert model[0].image_form_ == {"size": (9, 12), "channels": 3, "dtype": "uint8"}
    assert not hasattr(model[1], "image_form_")
    assert model[0].fit([IMAGES[0], IMAGES[1, :9]]).image_form_["size"] is None
    files = skconv.datasets.ImageFiles(SOURCES["files"](IMAGES, tmp_path).paths, bands=[2, 0])
    assert model[0].fit(files).image_form_ == files.form


@pytest.mark.parametrize(("channels", "count"), [(3, 100_000), (60, 11_111), (400, 5_000)])
def test_larger_patches_come_in_smaller_numbers_unless_a_number_is_given(channels, count):
    assert count_patches("auto", 36 * channels) == count
    assert count_patches(200_000, 36 * channels) == 200_000


def test_the_one_image_that_is_too_small_is_named():
    images = [IMAGES[0], IMAGES[1], IMAGES[2, :2], IMAGES[3]]
    with pytest.raises(ValueError, match=r"Image 2 is 2x\d+\. patch_size"):
        make_convolution(channel_axis=-1).fit(images)
    with pytest.raises(ValueError, match=r"Image 2 is 2x\d+\. patch_size"):
        make_convolution(channel_axis=-1).fit(IMAGES).transform(images)
