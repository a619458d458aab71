"""One-pass invariant features, and their whitening against perturbed copies."""

import tracemalloc

import joblib
import numpy as np
import pytest
from models import RecordingSource, make_convolution, make_images
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_close
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cdist

import skconv
from skconv import TileFeatures, _tiles
from skconv._engine import sharing
from skconv._tiles.metric import attenuate_components, learn_nuisance_components
from skconv._tiles.perturbations import PERTURBATIONS, perturb_image
from skconv._utils.composition import iter_steps

IMAGES = gaussian_filter(make_images(24, 25, 30).astype(np.float32), 1, axes=(1, 2))


def make_features(**parameters):
    return TileFeatures(**{"n_filters": 16, "n_patches": 400, "random_state": 0, **parameters})


@pytest.fixture(scope="module")
def model():
    return make_features().fit(IMAGES)


@pytest.mark.parametrize("shape", [(25, 30), (8, 8), (9, 67), (64, 64)])
def test_features_are_invariant_at_any_image_size(model, shape):
    images = np.tile(IMAGES[:3], (1, 3, 3, 1))[:, : shape[0], : shape[1]]
    expected = model.transform(images)
    for turn_count in range(4):
        rotated = np.rot90(images, turn_count, axes=(1, 2))
        assert_close(model.transform(rotated), expected, 1e-4)
        assert_close(model.transform(rotated[:, ::-1]), expected, 1e-4)


@pytest.mark.parametrize("symmetry", ["mirror", None])
def test_smaller_symmetries_keep_the_other_orientations_apart(symmetry):
    model = make_features(symmetry=symmetry).fit(IMAGES)
    features = model.transform(IMAGES)
    assert np.abs(model.transform(IMAGES[:, ::-1]) - features).max() > 0.1
    mirror_error = np.abs(model.transform(IMAGES[:, :, ::-1]) - features).max()
    assert mirror_error < 1e-3 if symmetry else mirror_error > 0.1


def test_features_equal_the_documented_formula_on_stored_maps():
    images = np.ma.array(IMAGES)
    images[1, :, :24], images[2, 5:20, 5:25] = np.ma.masked, np.ma.masked
    model, blocks = make_features().fit(images), []
    for context in iter_steps(model):
        if getattr(context.step, "power", None) != 0.5:
            continue
        maps = images
        for step in *context.before, context.step:
            maps = step.transform(maps)
        maps = np.ma.array(maps.compute())
        margin = int(maps.shape[1] / 4 + 0.5)
        center = maps[:, margin:-margin, margin:-margin]
        statistics = [maps.mean(axis=(1, 2)), center.mean(axis=(1, 2)), maps.max(axis=(1, 2))]
        block = np.ma.hstack(statistics).filled(np.nan)
        orbits = block.reshape(len(images), -1, 8)
        blocks += [orbits.mean(2), orbits.std(2)] if context.before[-1].symmetry else [block]
    assert np.isnan(np.hstack(blocks)).any(axis=1).tolist()[:4] == [False, True, True, False]
    z = np.nan_to_num((np.hstack(blocks) - model.mean_) * model.scale_)
    assert_close(model.transform(images), z - z @ model.components_.T @ model.components_, 1e-4)


@pytest.mark.parametrize("row_count", [12, 40])
def test_whitening_is_the_inverse_root_of_the_regularised_covariance(row_count):
    differences = np.random.default_rng(0).normal(size=(row_count, 8)) * np.arange(8)
    variances, axes = np.linalg.eigh(np.cov(differences.T))
    floor = variances[-4] if row_count == 12 else 0  # 12 rows support three axes
    regularised = np.maximum(variances, floor) + 0.01 * variances.sum()
    expected = axes * np.sqrt(regularised[0] / regularised) @ axes.T
    components = learn_nuisance_components(differences, 0.01)
    assert_allclose(attenuate_components(np.eye(8), components), expected, atol=1e-6)


def test_training_images_are_no_closer_to_each_other_than_new_images():
    images = gaussian_filter(make_images(120, 16, 16).astype(np.float32), 1, axes=(1, 2))
    features = make_features().fit(images[:60]).transform(images)
    distances = np.sort(cdist(features, features[:60]))
    assert distances[60:, 0].mean() < 1.1 * distances[:60, 1].mean()


def test_a_perturbation_makes_the_features_less_sensitive_to_it():
    def measure_sensitivity(perturbations):
        model = make_features(perturbations=perturbations).fit(IMAGES[:20])
        features = model.transform(IMAGES[20:])
        return (model.transform(IMAGES[20:] + 5) - features).std() / features.std(axis=0).mean()

    assert measure_sensitivity(["brightness"]) < 0.7 * measure_sensitivity(["shift"])


def test_perturbations_move_the_mask_with_the_pixels_and_ignore_masked_values():
    image = np.ma.masked_greater(np.where(make_images(1)[0] > 200, 1e9, 1.0), 2)
    rng = np.random.RandomState(0)
    assert_array_equal(perturb_image(IMAGES[0], (), np.ones(3), rng), IMAGES[0])
    for _ in range(10):
        copy = perturb_image(image, PERTURBATIONS, np.ones(3), rng)
        assert copy.mask.any()
        assert np.abs(copy - 1).max() <= 0.45


def test_features_do_not_depend_on_the_units(model):
    rescaled = IMAGES.astype(np.float64) * [1e-3, 64, 1] + [0, 5000, -100]
    assert_close(make_features().fit_transform(rescaled), model.transform(IMAGES), 1e-2)


@pytest.mark.parametrize("backend", ["threading", pytest.param("loky", marks=pytest.mark.slow)])
def test_result_does_not_depend_on_batch_or_workers(model, backend):
    images = [np.ma.array(image[index:]) for index, image in enumerate(IMAGES[:6])]
    images[2][:9] = np.ma.masked
    expected = np.vstack([model.transform([image]) for image in images])
    with joblib.parallel_config(backend, n_jobs=2):
        assert_array_equal(model.transform(images), expected)


def test_fit_does_not_depend_on_the_perturbation_batches(model, monkeypatch):
    monkeypatch.setattr(_tiles, "PERTURBATION_BATCH_BYTES", 5 * IMAGES[0].nbytes)
    assert_array_equal(make_features().fit_transform(IMAGES), model.transform(IMAGES))


def test_each_image_is_read_once(model):
    source = RecordingSource(IMAGES)
    model.transform(source)
    assert sum(map(len, source.reads)) <= len(IMAGES) + 1  # one more read finds the shape


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_images(model, monkeypatch):
    monkeypatch.setattr(sharing, "CHUNK_FLOATS", 200_000)

    def measure_working_bytes(image_count):
        tracemalloc.start()
        features = model.transform(np.broadcast_to(IMAGES[0], (image_count, *IMAGES.shape[1:])))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - features.nbytes

    with joblib.parallel_config(n_jobs=1):
        assert measure_working_bytes(100) * 1.5 > measure_working_bytes(600)


def test_a_wholly_missing_image_is_skipped_in_fit_and_named_in_transform():
    images = IMAGES.copy()
    images[7] = np.nan
    model = make_features(nodata=np.nan).fit(images)
    assert np.isfinite(model.transform(images[:7])).all()
    with pytest.raises(ValueError, match="Image 7 has no features"):
        model.transform(images)


@pytest.mark.slow
@pytest.mark.parametrize(
    "images",
    [IMAGES[:1], np.ones((3, 8, 8)), make_images(6, 8, 9, 40), [IMAGES[0], IMAGES[1, :9]]],
    ids=["one image", "constant", "40 bands", "two sizes"],
)
def test_unusual_training_sets_give_finite_invariant_features(images):
    model = make_features(channel_axis=-1 if np.ndim(images[0]) == 3 else None).fit(images)
    features = model.transform(images)
    assert features.shape == (len(images), len(model.get_feature_names_out()))
    assert np.isfinite(features).all()
    assert_allclose(model.transform([image[::-1] for image in images]), features, atol=1e-2)


def test_check_values_can_be_disabled_without_a_refit():
    model = make_features().fit(IMAGES)
    with pytest.raises(ValueError, match="check_values"):
        model.transform(IMAGES / 255)
    assert np.isfinite(model.set_params(check_values=False).transform(IMAGES / 255)).all()


def test_lazy_maps_are_rejected():
    with pytest.raises(ValueError, match="takes images"):
        make_features().fit(make_convolution().fit_transform(IMAGES))


def test_saved_model_gives_the_same_features_and_describes_its_input(model, tmp_path):
    skconv.save(model, tmp_path / "model")
    loaded = skconv.load(tmp_path / "model")
    assert_array_equal(loaded.transform(IMAGES), model.transform(IMAGES))
    assert next(iter_steps(loaded)).step.image_form_["size"] == (25, 30)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_filters", 0),
        ("patch_size", 1),
        ("shrinkage", 0),
        ("symmetry", "flip"),
        ("perturbations", "zoom"),
        ("perturbations", ["noise"]),
    ],
)
def test_invalid_parameters_are_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        make_features(**{name: value}).fit(IMAGES)
