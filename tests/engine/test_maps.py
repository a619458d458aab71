"""Lazy maps: their indexing, their snapshots, and images of different sizes."""

import gc
import weakref
from copy import deepcopy

import numpy as np
import pytest
from models import RecordingSource, make_convolution, make_images, make_model
from numpy.testing import assert_array_equal
from oracle import assert_close, compute_expected_features, compute_expected_maps
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skconv import FeatureMaps, MeanPooler
from skconv._engine import engine
from skconv._images import inputs

IMAGES = make_images()


@pytest.fixture(scope="module")
def convolution():
    return make_convolution().fit(IMAGES)


@pytest.mark.parametrize(
    "key",
    [
        np.s_[2],
        np.s_[-1],
        np.s_[np.int64(1), 3],
        np.s_[1:5:2],
        np.s_[::-2, 1:, ..., 0],
        np.s_[4:2],
        np.s_[[]],
        np.s_[[5, 0, 0, -2]],
        np.s_[np.array([[0, 1], [4, 1]])],
        np.s_[[0, 3], :, :, [1, 2]],
        np.s_[1, :, :, [1, 2]],
        np.s_[:, [1, 2], [3, 4]],
        np.s_[np.arange(6) % 2 == 0],
        np.s_[np.eye(6, 10, dtype=bool)],
        np.s_[..., 3],
        np.s_[None, 1],
        np.s_[()],
        np.s_[1, 2, 3, 4],
        np.s_[0, 7:1:-3, 2::4],
        np.s_[2, 4:4],
        np.s_[1:3, -2, [9, 0, 9]],
        np.s_[::-2, [[1], [8]], [0, -1, 5], 2:4],
        np.s_[[4, 0, 4], [1, 9, 1], [3, 0, 3]],
        np.s_[3, [1, 2], [3, 4], 5],
        np.s_[:, [1, 2], [3, 4], 5],
        np.s_[3, [1, 2], [3, 4], [5, 6]],
        np.s_[3, np.eye(10, dtype=bool)],
        np.s_[3, [], []],
        np.s_[:2, None, 3:5, ..., None],
    ],
)
def test_maps_index_as_an_array_does(key, convolution):
    maps = convolution.transform(IMAGES)
    actual, expected = maps[key], np.asarray(maps)[key]
    assert actual.dtype == expected.dtype
    assert_close(actual, expected, scale=1)


def test_indexing_a_large_scene_computes_only_the_selection(convolution):
    scene = np.broadcast_to(make_images(1, 1, 10**5), (1, 10**5, 10**5, 3))
    maps = FeatureMaps.from_input(scene).with_layer(convolution.get_layer())
    expected = compute_expected_maps(convolution, scene[:, :12, :12])[0]
    assert_close(maps[0, :8, :8], expected[:8, :8])
    assert_close(maps[0, [0, 50_000, -1], [4, 2, 9]], expected[0, [4, 2, 9]])


def test_scattered_positions_equal_those_of_the_whole_map_and_keep_their_mask():
    images = np.ma.array(make_images(2, 150, 130))
    images[1, 50:90, 20:70] = np.ma.masked
    maps = make_convolution(padding="same").fit_transform(images)
    key = tuple(np.random.default_rng(0).integers(length, size=9) for length in maps.shape[:3])
    key[0][:2], key[1][:2], key[2][:2] = 1, [49, 48], 30
    assert_close(maps[key], maps.compute()[key])
    assert maps[key].mask[:2, 0].tolist() == [True, False]


@pytest.mark.parametrize("padding", ["valid", "same"])
def test_centers_are_the_pixel_coordinates_of_positions(padding):
    def make_patch_averager(size, stride):
        mean = FunctionTransformer(lambda x: x.reshape(len(x), -1, 2).mean(axis=1))
        return make_convolution(mean, patch_size=size, stride=stride, padding=padding, rescale=None)

    coordinates = np.moveaxis(np.indices((60, 50)), 0, 2)[None].astype(float)
    pooler = MeanPooler(2, flatten=False)
    maps = make_pipeline(make_patch_averager(4, (1, 2)), pooler, make_patch_averager(3, 2))
    maps = maps.fit_transform(coordinates)
    down, across = maps.centers()
    assert_close(down[1:-1], maps[0, 1:-1, 3, 0])  # padding moves the mean of the outer patches
    assert_close(across[1:-1], maps[0, 3, 1:-1, 1])


def test_iteration_stops_after_the_last_map(convolution):
    maps = convolution.transform(IMAGES)
    assert_array_equal(list(maps), maps)
    with pytest.raises(IndexError):
        maps[6]


def test_nothing_is_computed_until_features_are_requested(convolution, monkeypatch):
    monkeypatch.setattr(engine, "_run_task", None)
    maps = MeanPooler(2, flatten=False).fit_transform(convolution.transform(IMAGES))
    assert isinstance(maps, FeatureMaps)
    assert (maps.shape, maps.dtype, len(maps), maps.ndim) == ((6, 5, 5, 10), np.float32, 6, 4)


def test_an_index_reads_only_its_image(convolution):
    source = RecordingSource(IMAGES)
    maps = convolution.transform(source)
    source.reads.clear()
    maps[4]
    assert source.reads == [range(4, 5)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("convert", [lambda x: x, list])
def test_maps_do_not_change_after_transform(convert, dtype):
    images = IMAGES.copy()
    convolution = make_convolution(dtype=dtype).fit(images)
    maps = convolution.transform(convert(images))
    before = np.asarray(maps)
    images[:] = 0
    for name in ("filters_", "bias_", "center_"):
        setattr(convolution, name, 0 * getattr(convolution, name))
    convolution.encoder_[1].components_[:] = 0
    convolution.set_params(stride=2, random_state=1).fit(IMAGES)
    assert_array_equal(maps, before)


def test_only_writeable_input_is_copied_and_in_its_own_dtype(convolution):
    read_only = np.broadcast_to(IMAGES, IMAGES.shape)
    assert np.shares_memory(convolution.transform(read_only).image_groups[0].data, IMAGES)
    assert convolution.transform(IMAGES).image_groups[0].data.dtype == np.uint8


def test_images_of_different_sizes_pool_on_a_grid():
    images = [IMAGES[0], IMAGES[1], IMAGES[2, :8], IMAGES[3, :5] / 1, IMAGES[4]]
    model = make_pipeline(
        make_convolution(), MeanPooler(1, flatten=False), *make_model(patch_size=2)
    )
    expected = model.fit_transform(images)
    assert_close(
        expected, np.vstack([compute_expected_features(model, image[None]) for image in images])
    )
    maps = model[0].transform(images)
    assert maps.shape == (5, None, 10, 10)
    assert_close(maps[2], compute_expected_maps(model[0], images[2][None])[0])
    assert_close(maps[[4, 0]], compute_expected_maps(model[0], IMAGES[[4, 0]]))
    with pytest.raises(ValueError, match="differ in size"):
        np.asarray(maps)


def test_a_transform_sees_each_change_to_the_fitted_model():
    convolution = make_convolution().fit(IMAGES)

    def check_transform():
        assert_array_equal(convolution.transform(IMAGES), deepcopy(convolution).transform(IMAGES))
        return np.asarray(convolution.transform(IMAGES)).sum()

    sums = [check_transform()]
    convolution.filters_ = convolution.filters_ + 1
    sums.append(check_transform())
    convolution.bias_ = convolution.bias_ + 1
    sums.append(check_transform())
    for threshold in (1, 2):  # the second fit gives the filters of the first
        convolution.set_params(encoder__thresholdencoder__threshold=threshold).fit(IMAGES)
        sums.append(check_transform())
    assert len(set(sums)) == len(sums)


def test_a_dropped_model_frees_its_packed_filters():
    model = make_model().fit(IMAGES)
    model.transform(IMAGES)
    bank = weakref.ref(model[0].get_layer().bank)
    assert bank()
    del model
    gc.collect()
    assert bank() is None


@pytest.mark.parametrize("n", [1, 6])
def test_threads_copy_a_large_input_whole(n, convolution, monkeypatch):
    monkeypatch.setattr(inputs, "COPY_BYTES", 100)
    images = np.asfortranarray(IMAGES[:n])
    copy = convolution.transform(images).image_groups[0].data
    assert_array_equal(copy, images, strict=True)
    assert not np.shares_memory(copy, images)
