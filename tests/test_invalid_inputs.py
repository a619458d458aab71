"""Bad input raises an error that names the cause and the fix."""

import numpy as np
import pytest
import scipy.sparse
from models import RecordingSource, make_convolution, make_images, make_model
from PIL import Image
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skconv import (
    InvariantFeatures,
    MaxPooler,
    MeanPooler,
    PatchNormalizer,
    SparseAutoencoder,
    ThresholdEncoder,
    ZCAWhitener,
    sample_patches,
)
from skconv._engine import layers
from skconv._utils.base import RowTransformer

IMAGES = make_images()


@pytest.fixture(scope="module")
def model():
    return make_model(pooler=MeanPooler(5)).fit(IMAGES)


@pytest.mark.parametrize("as_input", [lambda x: x, list, RecordingSource])
@pytest.mark.parametrize("bad", [np.nan, np.inf], ids=str)
def test_a_bad_pixel_is_named_with_its_image(bad, as_input, model):
    images = IMAGES.astype(np.float32)
    images[4, 11, 0, 2] = bad
    for call in (make_model().fit_transform, model.transform, MaxPooler().transform):
        with pytest.raises(ValueError, match=r"Image 4 .*nodata"):
            call(as_input(images))


def test_a_nan_in_memory_is_rejected_before_any_map_is_computed(model):
    with pytest.raises(ValueError, match="Image 2 "):
        model[0].transform([IMAGES[0], IMAGES[1, :9], np.full((8, 8, 3), np.nan)])


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (IMAGES.transpose(0, 3, 1, 2), r"transpose\(0, 2, 3, 1\)"),
        (list(IMAGES.transpose(0, 3, 1, 2)), r"transpose\(0, 2, 3, 1\)"),
        (RecordingSource(IMAGES.transpose(0, 3, 1, 2)), r"transpose\(0, 2, 3, 1\)"),
        (IMAGES[0], r"X\[None\]"),
        (IMAGES[0, ..., 0], r"X\[None\].*image_shape"),
        (IMAGES[None], r"\(1, 6, 12, 12, 3\)"),
        (IMAGES[:0], "0 sample"),
        ([], "0 sample"),
        (None, "NoneType"),
        ({"images": IMAGES}, "dict"),
        (IMAGES + 1j, "Complex"),
        (IMAGES.astype(str), "real numbers"),
        (["a.png"], "load_image_folder"),
        ("photos", "load_image_folder"),
        ([IMAGES[0], IMAGES[1, ..., :2]], r"Image 1 .*\(12, 12, 2\).*\(12, 12, 3\)"),
        (IMAGES[:, :, :2], "3x3.*12x2"),
    ],
)
def test_misshapen_input_is_rejected_everywhere(X, message, model):
    for call in (make_model().fit, model.transform, lambda X: sample_patches(X, patch_size=3)):
        with pytest.raises(ValueError, match=message):
            call(X)


def test_a_sparse_matrix_is_rejected():
    with pytest.raises(TypeError, match="toarray"):
        make_model(image_shape=(3, 3)).fit(scipy.sparse.csr_array(np.eye(9)))


def test_image_shape_overrules_the_guesses_about_layout():
    assert make_convolution(image_shape=(12, 3)).fit_transform(IMAGES[0]).shape == (12, 10, 1, 10)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (IMAGES[..., :2], r"width, 3\).*\(12, 12, 2\)"),
        (IMAGES[:, :9], r"\(10, 10, 10\).*\(7, 10, 10\)"),
        (IMAGES[:, :6], "5x5.*4x10"),
    ],
)
def test_another_shape_is_rejected_with_both_shapes(X, message, model):
    with pytest.raises(ValueError, match=message):
        model.transform(X)


def test_ragged_images_need_a_grid():
    with pytest.raises(ValueError, match="grid"):
        make_model(pooler=MeanPooler(2)).fit_transform([IMAGES[0], IMAGES[1, :8]])


@pytest.mark.parametrize(
    "steps",
    [
        [ZCAWhitener(), SparseAutoencoder(), make_convolution(), MeanPooler()],
        [make_convolution(), ZCAWhitener(), MeanPooler()],
        [make_convolution(), StandardScaler(), MeanPooler()],
        [make_convolution(), LogisticRegression()],
    ],
)
def test_a_misspelled_pipeline_is_shown_the_right_one(steps):
    with pytest.raises(ValueError, match=r"make_pipeline\(ConvolutionalFeatures\(.*MeanPooler"):
        make_pipeline(*steps).fit(IMAGES, np.arange(6) % 2)


@pytest.mark.parametrize(
    ("estimator", "name", "values"),
    [
        (make_convolution(), "patch_size", [0, -1, 2.5, (1, 2, 3), "3", None, True]),
        (make_convolution(), "stride", [0, (1, -1), np.array(1.5)]),
        (make_convolution(), "padding", ["full", 1, ["same"]]),
        (make_convolution(), "n_patches", [0, 1.5, "many"]),
        (make_convolution(), "rescale", [0, -1, np.nan, "yes", [1, 2, 3], np.ones(3)]),
        (make_convolution(), "channel_axis", [0, 4, "first", True, 1.0]),
        (make_convolution(), "check_values", ["no"]),
        (make_convolution(), "nodata", ["nan", [0]]),
        (make_convolution(), "image_shape", [12, (5, 5), (-1, -1, 3), (12, 3, 12)]),
        (make_convolution(), "dtype", ["float16", "half a float", None]),
        (make_convolution(), "n_jobs", [0, 1.5]),
        (make_convolution(), "encoder", ["zca", LogisticRegression(), ZCAWhitener]),
        (MeanPooler(), "pool_size", [0, 1.5, 13]),
        (MeanPooler(), "stride", [2]),
        (MeanPooler(2), "grid", [2]),
        (MeanPooler(), "grid", [0]),
        (MeanPooler(), "overlap", [1, -0.1]),
        (MeanPooler(), "power", [0, np.inf]),
        (MeanPooler(), "flatten", ["no"]),
        (InvariantFeatures(MeanPooler()), "symmetry", ["flip", None]),
        (ZCAWhitener(), "epsilon", [-1, np.nan]),
        (PatchNormalizer(), "epsilon", [-1]),
        (PatchNormalizer(), "center", ["yes"]),
        (ThresholdEncoder(), "n_components", [0]),
        (ThresholdEncoder(), "threshold", [-1]),
        (ThresholdEncoder(), "dictionary", ["pca", np.ones((2, 5)), StandardScaler()]),
        (SparseAutoencoder(), "sparsity", [0, 1]),
    ],
)
def test_a_bad_parameter_is_named(estimator, name, values):
    X = IMAGES[0, 0] if isinstance(estimator, RowTransformer) else IMAGES
    for value in values:
        with pytest.raises(ValueError, match=name):
            clone(estimator).set_params(**{name: value}).fit(X)


def test_a_frozen_encoder_needs_its_units():
    encoder = FrozenEstimator(ZCAWhitener().fit(sample_patches(IMAGES, patch_size=3, n_patches=50)))
    for nested in (encoder, make_pipeline(encoder, ThresholdEncoder(3))):
        with pytest.raises(ValueError, match="rescale to a number"):
            make_convolution(nested).fit(IMAGES)


def test_what_cannot_fit_in_memory_is_rejected_with_its_size(model):
    with pytest.raises(ValueError, match=r"187,500 columns.* GB"):
        ZCAWhitener().fit(np.zeros((2, 187_500)))
    with pytest.raises(ValueError, match=r" GB.*n_patches"):
        make_convolution(n_patches=10**12).fit(IMAGES)
    countless = RecordingSource(np.broadcast_to(IMAGES[0], (10**10, 12, 12, 3)))
    with pytest.raises(ValueError, match=r"40,000.0 GB"):
        np.asarray(model[0].transform(countless))


@pytest.mark.parametrize(
    ("attribute", "damage"),
    [
        ("filters_", lambda x: x[1:]),
        ("filters_", lambda x: x[:, 1:]),
        ("filters_", lambda x: x[..., 1:]),
        ("filters_", np.ravel),
        ("bias_", lambda x: x[1:]),
        ("center_", lambda x: x[1:]),
        ("scale_", lambda x: x[:1]),
        ("patch_size_", lambda x: (4, 3)),
        ("_pixel_offset", lambda x: np.zeros((2, 3))),
        ("_n_features_out", lambda x: x + 2),
        ("_n_features_out", lambda x: x + 1),
    ],
)
def test_inconsistent_shapes_are_rejected_before_any_kernel(attribute, damage, monkeypatch):
    model = make_model().fit(IMAGES)
    setattr(model[0], attribute, damage(getattr(model[0], attribute)))
    monkeypatch.setattr(layers.FusedConvolution, "apply", None)
    with pytest.raises(ValueError, match="damaged"):
        model.transform(IMAGES)


def test_a_palettes_indices_are_no_pixels():
    with pytest.raises(ValueError, match="convert"):
        make_model().fit([Image.fromarray(image).quantize() for image in IMAGES])
