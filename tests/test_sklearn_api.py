"""The estimators as scikit-learn expects them, alone and inside its meta-estimators."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from models import make_convolution, make_images, make_model
from numpy.testing import assert_array_equal
from oracle import assert_close
from PIL import Image
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline, make_union

from skconv import (
    ConvolutionalFeatures,
    FeatureMaps,
    InvariantFeatures,
    MaxPooler,
    MeanPooler,
    PixelClassifier,
    ThresholdEncoder,
    ZCAWhitener,
)
from skconv._utils import base
from skconv.datasets import ImageFiles


def make_row_convolution(cls):
    encoder = ThresholdEncoder(2, dictionary="gaussian")
    return cls(encoder, patch_size=1, image_shape=(1, -1, 1), n_patches=50, random_state=0)


@pytest.fixture
def stripes():
    images, labels = make_images(24) // 4, np.arange(24) % 2
    images[labels == 0, ::2] += 150
    images[labels == 1, :, ::2] += 150
    return images, labels


def make_classifier(**options):
    steps = ("conv", make_convolution()), ("pool", MeanPooler(grid=2)), ("head", RidgeClassifier())
    return Pipeline(list(steps), **options)


def test_a_caching_pipeline_fits_the_convolution_once(stripes, tmp_path, monkeypatch):
    expected = make_classifier().fit(*stripes).decision_function(stripes[0])
    make_classifier(memory=str(tmp_path)).fit(*stripes)
    monkeypatch.setattr(ConvolutionalFeatures, "fit", None)
    cached = make_classifier(memory=str(tmp_path)).fit(*stripes)
    assert_array_equal(cached.decision_function(stripes[0]), expected)


@pytest.mark.slow
def test_a_parallel_search_reaches_the_encoder(stripes):
    grid = {"conv__encoder__zcawhitener__epsilon": [0.1, 1.0]}
    search = GridSearchCV(make_classifier(), grid, cv=2, n_jobs=2, error_score="raise").fit(
        *stripes
    )
    assert search.best_score_ == 1
    assert search.best_estimator_["conv"].encoder_[0].epsilon == 0.1


def test_a_ragged_list_cross_validates(stripes):
    images = [image[: 10 + i % 3] for i, image in enumerate(stripes[0])]
    assert (
        cross_val_score(make_classifier(), images, stripes[1], cv=2, error_score="raise").min() == 1
    )


def test_a_union_joins_its_branches():
    images, branches = make_images(), [make_model(), make_model(pooler=MaxPooler())]
    expected = np.hstack([clone(branch).fit_transform(images) for branch in branches])
    assert_array_equal(make_union(*branches).fit_transform(images), expected)


def make_stacked_model():
    last = make_union(MaxPooler(), make_model(patch_size=2))
    return make_pipeline(make_convolution(), MeanPooler(2, flatten=False), last)


@pytest.mark.parametrize(
    "build", [make_model, make_stacked_model, lambda: InvariantFeatures(make_stacked_model())]
)
def test_pandas_output_has_the_feature_names(build):
    images = make_images()
    expected = build().fit_transform(images)
    model = clone(build().set_output(transform="pandas"))
    frames = [model.fit_transform(images), model.transform(images)]
    with config_context(transform_output="pandas"):
        frames += [build().fit_transform(images), build().fit(images).transform(images)]
    for frame in frames:
        assert list(frame.columns) == list(model.get_feature_names_out())
        assert frame.columns.is_unique
        assert_array_equal(frame, expected)


def test_a_subclasss_maps_stay_lazy_under_pandas_output():
    class Subclass(ConvolutionalFeatures):
        pass

    with config_context(transform_output="pandas"):
        assert isinstance(make_row_convolution(Subclass).fit_transform(np.eye(3)), FeatureMaps)


def test_feature_names_follow_the_order_of_the_features():
    maps = np.arange(2 * 3 * 4.0).reshape(1, 2, 3, 4)
    frame = MeanPooler(1).set_output(transform="pandas").fit_transform(maps)
    assert frame["meanpooler_r1_c2_f0"].item() == maps[0, 1, 2, 0]
    with pytest.raises(NotFittedError):
        MeanPooler().get_feature_names_out()


@pytest.mark.parametrize("wrap", [clone, InvariantFeatures])
def test_a_data_frame_of_flat_rows_works_and_its_columns_are_checked(wrap):
    images = make_images()
    frame = pd.DataFrame(images.reshape(len(images), -1)).add_prefix("pixel")
    model = wrap(make_model(image_shape=images.shape[1:])).fit(frame)
    assert_close(model.transform(frame), wrap(make_model()).fit_transform(images))
    with pytest.raises(ValueError, match="same order"):
        model.transform(frame.iloc[:, ::-1])


def test_a_second_fit_forgets_the_first():
    images = make_images()
    convolution = make_convolution(image_shape=images.shape[1:]).fit(images.reshape(6, -1))
    convolution.set_params(encoder=make_union(ZCAWhitener()), image_shape=None).fit(images)
    assert not {"filters_", "bias_", "n_features_in_"} & vars(convolution).keys()


@pytest.mark.slow
def test_a_pickle_gives_the_same_features_in_a_new_process():
    images = make_images()
    model = InvariantFeatures(make_stacked_model()).fit(images)
    script = (
        "import pickle, sys; model, images = pickle.load(sys.stdin.buffer); "
        "pickle.dump(model.transform(images), sys.stdout.buffer)"
    )
    command = [sys.executable, "-W", "error", "-c", script]
    output = subprocess.check_output(command, input=pickle.dumps((model, images)))
    assert_array_equal(pickle.loads(output), model.transform(images))


@pytest.mark.parametrize("cls", [ConvolutionalFeatures, MeanPooler, PixelClassifier, ZCAWhitener])
def test_a_newer_format_is_rejected(cls, monkeypatch):
    estimator, version = cls(), base.FORMAT_VERSION
    with monkeypatch.context() as future:
        future.setattr(base, "FORMAT_VERSION", version + 1)
        saved = pickle.dumps(estimator)
    with pytest.raises(ValueError, match=f"format {version + 1}.*up to {version}"):
        pickle.loads(saved)


def test_pandas_output_keeps_the_index_of_flat_rows():
    frame = pd.DataFrame(np.random.default_rng(0).random((3, 6)), index=[7, 3, 5])
    model = make_pipeline(make_row_convolution(ConvolutionalFeatures), MeanPooler())
    assert list(model.set_output(transform="pandas").fit_transform(frame).index) == [7, 3, 5]


@pytest.mark.parametrize(
    "build", [make_model, make_stacked_model, lambda: InvariantFeatures(make_stacked_model())]
)
def test_a_column_of_image_files_joins_its_own_rows(build, tmp_path):
    images = make_images()
    table = pd.DataFrame({"path": [tmp_path / f"{i}.png" for i in range(6)], "number": range(6)})
    for path, image in zip(table.path, images, strict=True):
        Image.fromarray(image).save(path)
    table["image"] = table.path.map(lambda path: ImageFiles([path]))
    model = make_column_transformer((build(), "image"), ("passthrough", ["number"]))
    expected = model.fit_transform(table)
    order = [3, 0, 5, 1, 4, 2]
    joined = model.set_output(transform="pandas").transform(table.iloc[order])
    assert_close(joined.loc[order].to_numpy(), expected[order])
