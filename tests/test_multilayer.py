"""Features from every layer of a stack, each of which is computed once."""

import collections
import tracemalloc

import joblib
import numpy as np
import pytest
from models import RecordingSource, make_convolution, make_images
from numpy.testing import assert_array_equal
from oracle import assert_close, compute_expected_features
from sklearn.pipeline import make_pipeline

from skconv import LayerFeatures, MaxPooler, MeanPooler, StatisticsPooler, ZCAWhitener
from skconv._engine import layers, sharing

IMAGES = make_images(9, 18, 21)


def make_layers(**first):
    return make_pipeline(
        make_convolution(**first),
        MeanPooler(2, flatten=False),
        make_convolution(patch_size=2),
        MaxPooler(grid=4, flatten=False),
        make_convolution(patch_size=1),
    )


def compute_expected(model, images):
    pairs = zip((2, 4, 5), model.poolers_, strict=True)
    return np.hstack(
        [compute_expected_features(make_pipeline(model.layers_[:n], p), images) for n, p in pairs]
    )


@pytest.mark.parametrize("max_cached_floats", [0, 2**26], ids=["too large to keep", "kept"])
@pytest.mark.parametrize("pooler", [None, MeanPooler(grid=2)], ids=["statistics", "quadrants"])
def test_features_are_those_of_each_layer_in_turn(pooler, max_cached_floats, monkeypatch):
    monkeypatch.setattr(sharing, "MAX_CACHED_FLOATS", max_cached_floats)
    images = np.ma.array(IMAGES)
    images[3, :11] = np.ma.masked
    model = LayerFeatures(make_layers(), pooler=pooler).fit(images)
    assert_close(model.transform(images), compute_expected(model, images))
    assert len(set(model.get_feature_names_out())) == model.transform(images).shape[1]


def test_each_layer_sees_each_image_once(monkeypatch):
    model, calls, apply = (
        LayerFeatures(make_layers()).fit(IMAGES),
        [],
        layers.FusedConvolution.apply,
    )

    def record_call(layer, pixels, *others):
        calls.extend([layer.patch] * len(pixels))
        return apply(layer, pixels, *others)

    monkeypatch.setattr(layers.FusedConvolution, "apply", record_call)
    model.transform(RecordingSource(IMAGES))
    assert collections.Counter(calls) == {(3, 3): 9, (2, 2): 9, (1, 1): 9}


def test_images_of_many_sizes_pass_the_later_layers_together(monkeypatch):
    model = LayerFeatures(
        make_layers(n_jobs=1).set_params(meanpooler=MeanPooler(grid=6, flatten=False))
    )
    images = [np.ma.array(image[i:]) for i, image in enumerate(IMAGES)]
    images[2][:8] = np.ma.masked
    model.fit(IMAGES)
    expected = np.vstack([model.transform([image]) for image in images])
    calls, apply = [], layers.FusedConvolution.apply

    def record_call(layer, pixels, *others):
        calls.append((layer.patch, len(pixels)))
        return apply(layer, pixels, *others)

    monkeypatch.setattr(layers.FusedConvolution, "apply", record_call)
    assert_array_equal(model.transform(images), expected)
    assert ((2, 2), 9) in calls
    images[5][:] = np.ma.masked
    with pytest.raises(ValueError, match="Image 5 has no features"):
        model.transform(images)


@pytest.mark.parametrize("backend", ["threading", pytest.param("loky", marks=pytest.mark.slow)])
def test_workers_and_neighbours_of_other_sizes_change_no_bit(backend):
    images = [*IMAGES[:5], IMAGES[5, :12], *IMAGES[6:]]
    model = LayerFeatures(make_layers()).fit(images)
    expected = np.vstack([model.transform(image[None]) for image in images])
    with joblib.parallel_config(backend, n_jobs=2):
        assert_array_equal(model.transform(images), expected)


def test_no_map_is_kept_for_the_whole_set(monkeypatch):
    monkeypatch.setattr(sharing, "CHUNK_FLOATS", 50_000)
    model = LayerFeatures(make_layers(n_jobs=1)).fit(IMAGES)
    images = np.broadcast_to(IMAGES[0], (2000, *IMAGES.shape[1:]))
    model.transform(images[:100])
    tracemalloc.start()
    features = model.transform(images)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    first_maps = 4 * np.prod(model.layers_[:2].transform(images).shape)
    assert peak - features.nbytes < first_maps / 3


def test_a_wholly_missing_image_is_named():
    images = np.ma.array(IMAGES)
    images[7] = np.ma.masked
    with pytest.raises(ValueError, match="Image 7 has no features"):
        LayerFeatures(make_layers()).fit_transform(images)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (LayerFeatures(make_pipeline(make_convolution(), MeanPooler())), "flatten=False"),
        (LayerFeatures(ZCAWhitener()), "begins with a ConvolutionalFeatures"),
        (LayerFeatures(make_layers(), pooler=StatisticsPooler(flatten=False)), "flatten=True"),
    ],
)
def test_layers_that_are_not_lazy_raise(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(IMAGES)
