"""The GPU against the oracle and the CPU. `test_differential.py` adds random models."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from models import make_convolution, make_images, make_model
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_close, compute_expected_features
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import skconv
from skconv import (
    MaxPooler,
    MeanPooler,
    PatchNormalizer,
    SparseAutoencoder,
    StatisticsPooler,
    ThresholdEncoder,
    ZCAWhitener,
    recipes,
)
from skconv._autoencoder.objective import Objective
from skconv._engine import schedule

pytestmark = pytest.mark.usefixtures("gpu")

IMAGES = make_images()
POOLERS = [MeanPooler(grid=2, power=0.5), MaxPooler(3, stride=2), StatisticsPooler(grid=(1, 2))]


def make_normalized_encoder(n_filters=5, **options):
    return make_pipeline(PatchNormalizer(**options), ZCAWhitener(), ThresholdEncoder(n_filters))


def make_stack(**options):
    return make_pipeline(
        make_convolution(make_normalized_encoder(), padding="same", device="cuda", **options),
        MeanPooler(3, stride=2, power=0.6, flatten=False),
        make_convolution(make_normalized_encoder(center=False), padding="same", device="cuda"),
        StatisticsPooler(pool_size=2, stride=1, flatten=False),
        MeanPooler(grid=2),
    )


@pytest.fixture
def transfers(monkeypatch):
    """Record the dtype and shape of each upload ("up") and download ("down")."""
    from skconv._cuda import copies

    records, upload, download = {"up": [], "down": []}, copies.upload, copies.download

    def wrap_copy(direction, copy):
        def record_copy(*arguments):
            records[direction].append((arguments[-1].dtype, arguments[-1].shape))
            return copy(*arguments)

        return record_copy

    monkeypatch.setattr(copies, "upload", wrap_copy("up", upload))
    monkeypatch.setattr(copies, "download", wrap_copy("down", download))
    return records


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i4", "u8", "f4", "f8"])
def test_images_are_uploaded_in_their_own_dtype(dtype, transfers):
    images = (IMAGES > 127 if dtype == "?" else IMAGES).astype(dtype)
    model = make_model(make_normalized_encoder(), device="cuda").fit(images)
    assert_close(model.transform(images), compute_expected_features(model, images))
    assert (images.dtype, images.shape) in transfers["up"]


@pytest.mark.parametrize("partition_size", [9, 2**16])
@pytest.mark.parametrize("has_missing", [False, True])
def test_stacked_layers_stay_on_the_gpu(has_missing, partition_size, transfers, set_partition_size):
    images = make_images(2, 20, 15).clip(1)
    images[0, :9, :6, 1] *= not has_missing
    model = make_stack(nodata=0).fit(images)
    set_partition_size(partition_size)
    transfers["down"].clear()
    features = model.transform(images)
    assert {shape[3] for _, shape in transfers["down"] if len(shape) == 4} == {30}  # the last depth
    assert_close(features, compute_expected_features(model, images))


@pytest.mark.parametrize("pooler", POOLERS)
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_missing_pixels_are_excluded_from_every_pool(dtype, pooler):
    images = np.ma.masked_array(IMAGES.astype(dtype), make_images(seed=1) < 3)
    model = make_model(make_normalized_encoder(), pooler, device="cuda").fit(images)
    assert_close(model.transform(images), compute_expected_features(model, images))


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_an_image_gives_the_same_bits_in_any_batch(dtype, small_chunks):
    images = np.ma.masked_array(IMAGES.astype(dtype))
    model = make_stack(check_values=False, n_jobs=3).fit(images)
    images[1, 3, 3], images[2, 4, 4] = np.ma.masked, 255 if dtype == "u1" else 1e12
    assert_array_equal(model.transform(images), [model.transform(x[None])[0] for x in images])


@pytest.mark.parametrize("outlier", [1e4, 1e6, 1e8, 1e15])
def test_an_outlier_pixel_leaves_the_rest_of_its_image_accurate(outlier):
    images = IMAGES.astype(np.float32)
    model = make_model(make_normalized_encoder(), device="cuda", check_values=False).fit(images)
    images[2, 0, 0, 0] = outlier
    assert_close(model.transform(images), compute_expected_features(model, images))


@pytest.mark.parametrize(("level", "contrast"), [(1e-12, 1e-13), (3e4, 2), (1e12, 1e9)])
@pytest.mark.parametrize("rescale", ["auto", None])
def test_any_units_keep_their_accuracy(level, contrast, rescale):
    images = level + contrast * np.random.default_rng(0).normal(size=IMAGES.shape)
    model = make_model(make_normalized_encoder(), rescale=rescale, device="cuda").fit(images)
    assert_close(model.transform(images), compute_expected_features(model, images))


@pytest.mark.parametrize(("patch", "channels"), [(3, 384), (16, 128)])
def test_a_long_product_keeps_its_accuracy(patch, channels):
    images = make_images(2, 17, 17, channels).astype(np.float32)
    images += np.linspace(0, 2000, len(images[0]))[:, None, None]  # terms of one sign add up
    encoder = ThresholdEncoder(5, dictionary="patches")
    model = make_model(encoder, patch_size=patch, device="cuda").fit(images)
    assert_close(model.transform(images), compute_expected_features(model, images), 2e-5)


def test_invalid_pixels_are_rejected_as_on_the_cpu():
    images = IMAGES.astype(np.float32)
    model = make_model(device="cuda", check_values=False).fit(images)
    images[3, 1, 1] = 1e30
    with pytest.raises(ValueError, match=r"to 1e\+30, too far"):
        model.transform(images)
    images[3, 1, 1] = np.nan
    with pytest.raises(ValueError, match="Image 3 has a NaN"):
        model.transform(images)


def test_chunks_shrink_with_free_gpu_memory(transfers, monkeypatch):
    monkeypatch.setattr(schedule, "CHUNK_POSITIONS", 100)
    model = make_model(device="cuda", n_jobs=1).fit(IMAGES)
    for free, expected in ((2**40, 6), (2**20, 1)):
        monkeypatch.setattr("skconv._cuda.copies.get_free_bytes", lambda free=free: free)
        transfers["up"].clear()
        model.transform(IMAGES)
        assert {shape[0] for _, shape in transfers["up"] if len(shape) == 4} == {expected}


def test_a_copy_larger_than_the_staging_buffer_is_complete(monkeypatch):
    from skconv._cuda.arrays import DeviceArray

    monkeypatch.setattr("skconv._cuda.copies.STAGING_BYTES", 1000)
    array = np.random.default_rng(0).random((50, 70))[::-1, ::2]
    assert_array_equal(np.asarray(DeviceArray.from_array(array).T), array.T)


@pytest.mark.parametrize("name", recipes.__all__)
def test_a_recipe_gives_the_same_features_on_gpu_and_cpu(name, transfers):
    images, labels = make_images(4, 16, 16), [0, 1, 0, 1]
    model = getattr(recipes, name)(8, symmetry="mirror", device="cuda", random_state=0)
    model.set_params(**{key: 300 for key in model.get_params() if key.endswith("n_patches")})
    extractor = model.fit(images, labels)["features"]
    transfers["up"].clear()
    features = extractor.transform(images)
    assert transfers["up"]
    transfers["up"].clear()
    skconv.set_device(model, "cpu")
    assert_close(features, extractor.transform(images), 1e-4)
    assert not transfers["up"]


def test_a_model_on_the_gpu_is_exported():
    onnxruntime = pytest.importorskip("onnxruntime")
    model = make_stack().fit(IMAGES)
    session = onnxruntime.InferenceSession(skconv.to_onnx(model, IMAGES).SerializeToString())
    assert_close(session.run(None, {"images": IMAGES})[0], model.transform(IMAGES), 1e-4)


def test_a_search_shares_the_gpu_among_processes():
    model = make_pipeline(*make_model(device="cuda"), skconv.RidgeHeadClassifier())
    images, labels = make_images(12), np.arange(12) % 2
    images[labels == 1] //= 2
    grid = {"convolutionalfeatures__device": ["cpu", "cuda"]}
    search = GridSearchCV(model, grid, scoring="neg_log_loss", cv=2, n_jobs=2, error_score="raise")
    assert_allclose(*search.fit(images, labels).cv_results_["mean_test_score"], atol=1e-3)


def test_a_gpu_model_runs_without_a_gpu(tmp_path, monkeypatch):
    encoder = make_pipeline(ZCAWhitener(), SparseAutoencoder(5, device="cuda", tol=1e-2))
    model = make_model(encoder, device="cuda").fit(IMAGES)
    features = model.transform(IMAGES)
    skconv.save(model, tmp_path / "model.skops")
    (tmp_path / "all.pickle").write_bytes(pickle.dumps((model, IMAGES, features)))
    script = """if True:
        import pickle, sys, numpy, skconv
        model, images, features = pickle.load(open("all.pickle", "rb"))
        for each in (model, skconv.load("model.skops")):
            assert numpy.allclose(each.transform(images), features, atol=1e-5)
        assert "skconv._cuda.copies" not in sys.modules
    """
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("linear", [True, False])
def test_objective_and_gradient_match_on_gpu_and_cpu(linear):
    X = np.random.default_rng(0).random((1500, 7))
    settings = {"sparsity": 0.1, "sparsity_weight": 3, "weight_decay": 1e-3, "dtype": np.float64}
    on_cpu, on_gpu = (Objective(X, 4, **settings, linear=linear, on_gpu=x) for x in (False, True))
    theta = on_cpu.initialize_parameters(np.random.RandomState(0))
    for actual, expected in zip(on_gpu(theta), on_cpu(theta), strict=True):
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize("decoder", ["linear", "sigmoid"])
def test_autoencoder_training_matches_on_gpu_and_cpu(decoder, solver):
    X = np.random.default_rng(0).beta(0.3, 0.3, (1500, 7))
    on_cpu, on_gpu = (
        SparseAutoencoder(4, decoder=decoder, solver=solver, max_iter=12, tol=1, device=device)
        .set_params(random_state=0)
        .fit(X)
        for device in ("cpu", "cuda")
    )
    for name in ("components_", "intercept_", "decoder_components_", "loss_curve_"):
        assert type(getattr(on_gpu, name)) is np.ndarray
        assert_close(getattr(on_gpu, name), getattr(on_cpu, name), 1e-3)
