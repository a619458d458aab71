"""ONNX Runtime agrees with the fitted model, or the export names the unsupported step."""

import sys

import numpy as np
import onnx
import pandas as pd
import pytest
import tifffile
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import PoissonRegressor, RidgeClassifier, SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import FeatureUnion, make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer, StandardScaler

from skconv import (
    ConvolutionalFeatures,
    InvariantFeatures,
    LayerFeatures,
    MaxPooler,
    MeanPooler,
    PatchNormalizer,
    RidgeHeadClassifier,
    RidgeHeadRegressor,
    StatisticsPooler,
    ThresholdEncoder,
    TileFeatures,
    ZCAWhitener,
    recipes,
    to_onnx,
)
from skconv._export.heads import CLASSIFIERS, REGRESSORS
from skconv.datasets import ImageFiles, Windows

IMAGES = np.random.default_rng(0).integers(0, 256, (24, 18, 21, 3), np.uint8)
CLASS_NAMES = np.array(["cat", "dog", "æble"])[np.arange(24) % 3]
TEST_IMAGES = np.random.default_rng(1).integers(0, 256, (5, 18, 21, 3), np.uint8)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def make_convolution(*encoder, **parameters):
    encoder = make_pipeline(*encoder or [PatchNormalizer(), ZCAWhitener(), ThresholdEncoder(4)])
    parameters = {"patch_size": 3, "n_patches": 300, "random_state": 0, **parameters}
    return ConvolutionalFeatures(encoder, **parameters)


def run_onnx(exported, X):
    onnx.checker.check_model(exported, full_check=True)
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {"images": X}), strict=True))


def assert_same_features(model, X):
    actual, expected = (
        run_onnx(to_onnx(model, X[:1]), X)["features"],
        np.asarray(model.transform(X)),
    )
    assert actual.shape == expected.shape
    assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "symmetry"),
    [
        *((name, None) for name in recipes.__all__),
        ("two_layer", "mirror"),
        ("tiles", "mirror"),
        ("tiles", "dihedral"),
        ("ufldl", "dihedral"),
    ],
)
def test_recipes_give_the_same_labels_and_probabilities(name, symmetry):
    model = getattr(recipes, name)(6, symmetry=symmetry, random_state=0)
    overrides = {"n_patches": 300, "autoencoder__max_iter": 10}
    model.set_params(
        **{
            key: overrides[suffix]
            for key in model.get_params()
            for suffix in overrides
            if key.endswith(suffix)
        }
    )
    model.fit(IMAGES, CLASS_NAMES)
    X = np.concatenate([IMAGES[:3], TEST_IMAGES])
    actual = run_onnx(to_onnx(model, IMAGES), X)
    assert_array_equal(actual["label"], model.predict(X))
    assert_allclose(actual["probabilities"], model.predict_proba(X), atol=1e-4)


def test_tile_features_impute_the_same_statistics_for_missing_pixels():
    X = np.random.default_rng(0).normal(size=(8, 24, 30, 3)).astype(np.float32)
    X[1, :, :26], X[2, 3:21, 3:27], X[3, 5, 5, 0] = np.nan, np.nan, np.nan
    model = TileFeatures(8, patch_size=3, n_patches=300, nodata=np.nan, random_state=0).fit(X)
    assert_same_features(model, X)
    assert np.isnan(run_onnx(to_onnx(model, X), X[:1] * np.nan)["features"]).all()


FEATURE_PIPELINES = {
    "maps": [make_convolution()],
    "stride": [make_convolution(patch_size=(4, 3), stride=(2, 5)), MeanPooler(2)],
    "same": [
        make_convolution(patch_size=(4, 5), stride=(1, 2), padding="same"),
        MaxPooler(3, stride=2),
    ],
    "uneven maxima": [make_convolution(), MaxPooler(grid=(3, 4), overlap=0.3)],
    "signed power": [
        make_convolution(PCA(3, whiten=True)),
        MeanPooler(grid=3, overlap=0.5, power=0.3),
    ],
    "one sign": [
        make_convolution(PatchNormalizer(False), ThresholdEncoder(3, two_sided=False)),
        MaxPooler(),
    ],
    "two in a row": [make_convolution(), make_convolution(stride=2), MeanPooler(2, flatten=False)],
    "pooling first": [
        MeanPooler(2, flatten=False),
        make_convolution(rescale=1 / 255),
        MeanPooler(),
    ],
    "scalers": [
        make_convolution(),
        MeanPooler(grid=2),
        StandardScaler(with_mean=False),
        "passthrough",
        PCA(3),
    ],
    "union": [
        make_convolution(),
        MeanPooler(2, flatten=False),
        FeatureUnion(
            [
                ("a", MaxPooler()),
                ("b", "drop"),
                ("c", make_pipeline(make_convolution(), MeanPooler(grid=2))),
            ],
            transformer_weights={"a": 3},
        ),
        FeatureUnion([("as they are", "passthrough"), ("scaled", StandardScaler())]),
    ],
    "nodata is for pixels": [
        make_convolution(nodata=0),
        make_convolution(nodata=0),
        MeanPooler(grid=2),
    ],
}


@pytest.mark.parametrize("steps", FEATURE_PIPELINES.values(), ids=FEATURE_PIPELINES)
def test_features_without_a_head_are_the_same(steps):
    assert_same_features(make_pipeline(*steps).fit(IMAGES), TEST_IMAGES)


@pytest.mark.parametrize("layout", ["grey", "flat"])
def test_graph_input_has_the_layout_of_the_example(layout):
    X, shape = (IMAGES[..., 0], None) if layout == "grey" else (IMAGES.reshape(24, -1), (18, 21, 3))
    features = make_pipeline(make_convolution(image_shape=shape), MeanPooler(grid=2))
    assert_same_features(InvariantFeatures(features, symmetry="dihedral").fit(X), X)


@pytest.mark.parametrize(("nodata", "dtype"), [(np.nan, "f4"), (-9999.9, "f4"), (65535, "u2")])
@pytest.mark.parametrize("estimator_type", [MeanPooler, MaxPooler, StatisticsPooler])
def test_missing_positions_are_excluded_in_every_layer(estimator_type, nodata, dtype):
    X = IMAGES.astype(dtype)
    X[::2, :9, :10, 1] = nodata
    first = make_convolution(nodata=nodata, padding="same", stride=(1, 2))
    layers = make_pipeline(
        first, estimator_type(pool_size=2, stride=1, flatten=False), make_convolution(patch_size=2)
    )
    assert_same_features(LayerFeatures(layers, pooler=estimator_type(grid=3, power=2)).fit(X), X)


@pytest.mark.parametrize(
    ("classes", "missing_label"), [(["a", "b"], ""), (np.int32([0, 1, 2]), -(2**31))]
)
def test_a_fully_missing_image_gets_no_label(classes, missing_label):
    model = make_pipeline(make_convolution(nodata=-1), MeanPooler(grid=2), RidgeHeadClassifier())
    X = IMAGES.astype(np.float32)
    model.fit(X, np.resize(classes, len(X)))
    X[0] = -1
    actual = run_onnx(to_onnx(model, X), X)
    assert actual["label"].tolist() == [missing_label, *model.predict(X[1:])]
    assert np.isnan(actual["probabilities"][0]).all()


@pytest.mark.parametrize("example", ["images", "shape"])
def test_the_graph_takes_channels_first_if_the_model_does(example):
    X = IMAGES.transpose(0, 3, 1, 2).astype(np.float32)
    model = InvariantFeatures(
        make_pipeline(make_convolution(channel_axis=1), MeanPooler(grid=2))
    ).fit(X)
    actual = run_onnx(to_onnx(model, X if example == "images" else X.shape[1:]), X)["features"]
    assert_allclose(actual, model.transform(X), atol=1e-4)


def test_low_contrast_texture_on_a_bright_background_is_preserved():
    model = make_convolution(PatchNormalizer(epsilon=1e-3), ThresholdEncoder(4), patch_size=6).fit(
        IMAGES
    )
    model.set_params(check_values=False)
    assert_same_features(model, (2000 + TEST_IMAGES / 4).astype(np.float32))


def test_frozen_steps_and_searches_are_unwrapped():
    features = FrozenEstimator(make_pipeline(make_convolution(), MeanPooler(grid=2)).fit(IMAGES))
    search = GridSearchCV(RidgeHeadClassifier(), {"n_regions": [1, 4]}, cv=2)
    model = make_pipeline(features, search).fit(IMAGES, CLASS_NAMES)
    actual = run_onnx(to_onnx(model, IMAGES), TEST_IMAGES)
    assert_allclose(actual["probabilities"], model.predict_proba(TEST_IMAGES), atol=1e-4)


def test_a_model_of_data_frames_exports_without_warnings():
    table = pd.DataFrame(IMAGES.reshape(24, -1)).add_prefix("pixel")
    model = make_pipeline(
        make_convolution(image_shape=(18, 21, 3)), MeanPooler(), RidgeHeadClassifier()
    )
    model.set_output(transform="pandas").fit(table, CLASS_NAMES)
    actual = run_onnx(to_onnx(model, table), table.to_numpy())
    assert_allclose(actual["probabilities"], model.predict_proba(table), atol=1e-4)


ROWS = np.random.default_rng(2).normal(size=(30, 1, 4)).astype(np.float32)
LABELS = [np.arange(30) % 2 == 0, np.arange(30) % 3 * 5, np.resize(CLASS_NAMES, 30).astype(object)]


@pytest.mark.filterwarnings("ignore::FutureWarning")  # scikit-learn's own changing defaults
@pytest.mark.parametrize(
    "head",
    [*(estimator_type() for estimator_type in CLASSIFIERS), SGDClassifier("log_loss", alpha=1)],
    ids=repr,
)
def test_linear_classifiers_agree_for_any_labels(head):
    if "Cs" in head.get_params():
        head.set_params(Cs=1, cv=2)
    for y in LABELS:
        model = make_pipeline(MeanPooler(1), head).fit(ROWS, y)
        actual = run_onnx(to_onnx(model, ROWS), ROWS)
        assert actual["label"].tolist() == model.predict(ROWS).tolist()
        if hasattr(model, "predict_proba"):
            assert_allclose(actual["probabilities"], model.predict_proba(ROWS), atol=1e-5)
        else:
            assert_allclose(actual["scores"], model.decision_function(ROWS), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("estimator_type", "shape"),
    [
        *((estimator_type, ()) for estimator_type in REGRESSORS),
        (RidgeHeadRegressor, (1,)),
        (RidgeHeadRegressor, (2,)),
    ],
)
def test_regressors_agree_in_value_and_shape(estimator_type, shape):
    y = 7 + 5 * ROWS[:, 0, : np.prod(shape, dtype=int)].reshape(30, *shape)
    model = make_pipeline(MeanPooler(1), estimator_type()).fit(ROWS, y)
    actual = run_onnx(to_onnx(model, ROWS), ROWS)["value"]
    assert actual.shape == y.shape
    assert_allclose(actual, model.predict(ROWS), atol=1e-4)


def test_a_shape_and_a_dtype_can_replace_an_example(tmp_path):
    model = make_pipeline(make_convolution(), MeanPooler(grid=2)).fit(IMAGES)
    to_onnx(model, (12, 10, 3), tmp_path / "model.onnx", dtype="uint8")
    X = TEST_IMAGES[:, :12, :10].copy()
    actual = run_onnx(onnx.load(tmp_path / "model.onnx"), X)["features"]
    assert_allclose(actual, model.transform(X), atol=1e-4)


def test_views_share_one_copy_of_the_filters():
    features = make_pipeline(make_convolution(), MeanPooler())
    exported = to_onnx(InvariantFeatures(features, symmetry="dihedral").fit(IMAGES), IMAGES)
    assert len({node.input[1] for node in exported.graph.node if node.op_type == "Conv"}) == 1


class ShiftedScaler(StandardScaler):
    def transform(self, X):
        return super().transform(X) + 1


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([make_convolution(Normalizer()), MeanPooler()], r"ConvolutionalFeatures .*\(Normalizer\)"),
        ([make_convolution(dtype="float64"), MeanPooler()], "ConvolutionalFeatures .*float32"),
        ([MeanPooler(), FunctionTransformer(np.sqrt)], "step FunctionTransformer"),
        ([MeanPooler(), ShiftedScaler()], "step ShiftedScaler"),
        ([MeanPooler(), KNeighborsClassifier()], "step KNeighborsClassifier"),
        ([MeanPooler(), PoissonRegressor()], "step PoissonRegressor"),
        ([MeanPooler(), SGDClassifier("modified_huber")], "SGDClassifier .*modified_huber"),
    ],
)
def test_a_step_that_cannot_be_exported_is_named(steps, message):
    model = make_pipeline(*steps).fit(IMAGES, np.arange(24) % 2)
    with pytest.raises(ValueError, match=message):
        to_onnx(model, IMAGES)


def test_multilabel_classifiers_are_rejected():
    model = make_pipeline(MeanPooler(), RidgeClassifier()).fit(IMAGES, np.eye(3)[np.arange(24) % 3])
    with pytest.raises(ValueError, match="several labels"):
        to_onnx(model, IMAGES)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ((30, 30, 3), "MeanPooler .* training shape"),
        ((18, 21), "same channels"),
        ((1, 18, 21, 3), "shape of one image"),
        ((None, 21, 3), "must be an integer"),
        ([IMAGES[0], IMAGES[0, :9]], "one shape"),
    ],
)
def test_an_example_that_the_model_rejects_is_rejected(example, message):
    with pytest.raises(ValueError, match=message):
        to_onnx(make_pipeline(make_convolution(), MeanPooler(4)).fit(IMAGES), example)


def test_an_unfitted_model_is_rejected():
    with pytest.raises(NotFittedError):
        to_onnx(recipes.single_layer(), IMAGES)


def test_without_onnx_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"skconv\[onnx\]"):
        to_onnx(MeanPooler().fit(IMAGES), IMAGES)


@pytest.mark.parametrize("source", ["declared", "named", "windows", "decoded", "masked", "xarray"])
def test_the_training_fill_value_is_treated_as_missing(source, tmp_path):
    images = IMAGES[:4].copy()
    images[:, :7] = 0
    paths = [tmp_path / f"{i}.tif" for i in range(4)]
    for path, image in zip(paths, images, strict=True):
        tifffile.imwrite(path, image, extratags=[(42113, "s", 0, "0")] * (source != "named"))
    X = {
        "declared": lambda: ImageFiles(paths),
        "named": lambda: ImageFiles(paths, nodata=0),
        "windows": lambda: Windows(paths[0], [(9, 10)], size=(18, 21)),
        "decoded": lambda: np.asanyarray(ImageFiles(paths)),
        "masked": lambda: list(np.ma.masked_equal(images, 0)),
        "xarray": lambda: xarray.DataArray(images, attrs={"nodata": 0}),
    }[source]()
    model = InvariantFeatures(make_pipeline(make_convolution(nodata=255), MeanPooler())).fit(X)
    actual = run_onnx(to_onnx(model, images), images)["features"]
    assert_allclose(actual, model.transform(np.ma.masked_equal(images, 0)), atol=1e-4)
    assert not np.allclose(actual, model.transform(images), atol=1e-2)


def test_a_fill_value_that_also_occurs_in_valid_pixels_is_not_missing():
    images = IMAGES[:4].copy()
    images[:, :7] = 0
    cloud_mask = np.indices(images.shape)[1] < 3
    model = make_pipeline(make_convolution(), MeanPooler()).fit(
        np.ma.array(images, mask=cloud_mask, fill_value=0)
    )
    assert_same_features(model, images)
