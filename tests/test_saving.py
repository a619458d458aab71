import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import sklearn
from sklearn.base import BaseEstimator, clone
from sklearn.decomposition import PCA
from sklearn.exceptions import InconsistentVersionWarning
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, ShuffleSplit
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer

import skconv
from skconv import recipes
from skconv._images.estimator import find_input_step
from skconv._saving import KNOWN_TYPES, _find_estimator_classes

IMAGES = np.random.default_rng(0).integers(256, size=(12, 16, 16, 3), dtype=np.uint8)
LABELS = np.array(["a", "b", "c"] * 4)
OLD_VERSION = "1.9.99"  # never the installed one


class UntrustedEncoder:
    was_restored = False

    def __getstate__(self):
        return {"value": 1}

    def __setstate__(self, state):
        UntrustedEncoder.was_restored = True


class CustomPooler(skconv.MeanPooler):
    pass


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.skops"


def make_small_model(recipe, **options):
    model = recipe(8, random_state=0, **options)
    return model.set_params(**{k: 400 for k in model.get_params() if k.endswith("n_patches")})


def set_old_sklearn_version(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    old, new = (json.dumps(f'"{v}"').encode() for v in (sklearn.__version__, OLD_VERSION))
    assert old in members["schema.json"]
    members["schema.json"] = members["schema.json"].replace(old, new)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", recipes.__all__)
def test_recipe_predicts_the_same_after_loading(name, path):
    model = make_small_model(getattr(recipes, name), symmetry="mirror").fit(IMAGES, LABELS)
    skconv.save(model, path)
    np.testing.assert_array_equal(
        skconv.load(path).predict_proba(IMAGES), model.predict_proba(IMAGES)
    )


def test_frozen_parts_unions_and_numpy_parameters_need_no_trust(path):
    conv = skconv.ConvolutionalFeatures(
        PCA(4),
        n_patches=200,
        nodata=np.float32("nan"),
        dtype=np.dtype("float32"),
        random_state=np.random.RandomState(0),
    )
    pools = make_union(skconv.MeanPooler(), skconv.MaxPooler())
    model = make_pipeline(FrozenEstimator(conv.fit(IMAGES)), pools, skconv.RidgeHeadRegressor())
    skconv.save(model.fit(IMAGES, np.arange(12.0)), path)
    set_old_sklearn_version(path)
    np.testing.assert_array_equal(skconv.load(path).predict(IMAGES), model.predict(IMAGES))


def test_every_public_estimator_is_a_known_type():
    classes = [value for value in vars(skconv).values() if isinstance(value, type)]
    assert {cls for cls in classes if issubclass(cls, BaseEstimator)} <= {
        *_find_estimator_classes(),
        *KNOWN_TYPES,
    }


@pytest.mark.parametrize("trusted", [UntrustedEncoder, f"{__name__}.UntrustedEncoder"])
def test_unknown_type_loads_only_when_named(trusted, path):
    UntrustedEncoder.was_restored = False
    skconv.save(make_pipeline(skconv.ConvolutionalFeatures(UntrustedEncoder())), path)
    with pytest.raises(ValueError, match=r"trusted=\[.*UntrustedEncoder"):
        skconv.load(path)
    assert not UntrustedEncoder.was_restored
    skconv.load(path, trusted=[trusted])
    assert UntrustedEncoder.was_restored


def test_a_users_subclass_is_not_trusted(path):
    skconv.save(CustomPooler(), path)
    with pytest.raises(ValueError, match="CustomPooler"):
        skconv.load(path)


@pytest.mark.parametrize(
    "weights", [{False: 1, True: 5}, {np.False_: 2, np.True_: 5}, {False: 3}, {"false": 1, "": 2}]
)
def test_class_weights_keep_their_keys(weights, path):
    skconv.save(make_pipeline(LogisticRegression(class_weight=weights)), path)
    assert skconv.load(path)[0].class_weight == weights


@pytest.mark.parametrize(
    ("name", "size"),
    [("single_layer", (14, 14)), ("two_layer", (14, 14)), ("max_pooled_pca", None)],
)
def test_a_model_of_format_1_gains_its_images_form_and_the_check_of_values(name, size):
    directory = Path(__file__).parent / "stored" / "format-1"
    model, images = (
        skconv.load(directory / f"{name}.skops"),
        np.load(directory / "outputs.npz")["images"],
    )
    assert find_input_step(model).image_form_ == {
        "size": size,
        "channels": 2,
        "dtype": "uint8",
    }
    if find_input_step(model).rescale == "auto":
        with pytest.raises(ValueError, match="Scale it"):
            model.predict(images / 255)
        with pytest.raises(ValueError, match="nodata=-9999"):
            model.predict(np.where(images > 0, images.astype(int), -9999))


def test_failed_save_leaves_the_existing_file_unchanged(path):
    skconv.save(skconv.MeanPooler(3), path)
    with pytest.raises(TypeError):
        skconv.save(skconv.MeanPooler(n for n in ()), path)
    assert skconv.load(path).pool_size == 3
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b"pool_size", b"pool_sise"),
        lambda data: data.replace(b"schema.json", b"others.json"),
        lambda data: pickle.dumps(skconv.MeanPooler()),
    ],
)
def test_error_names_a_damaged_file(damage, path):
    skconv.save(skconv.MeanPooler(), path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"model\.skops: it was not written by .* truncated"):
        skconv.load(path)


def test_newer_format_names_both_versions(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("skconv._utils.base.FORMAT_VERSION", 99)
        skconv.save(skconv.MeanPooler(), path)
    with pytest.raises(ValueError, match=rf"format 99.* up to {skconv._utils.base.FORMAT_VERSION}"):
        skconv.load(path)


def test_logistic_regression_of_the_older_scikit_learn_can_be_refitted(path):
    X = IMAGES[:, 0, 0] / 255
    head = recipes.ufldl()["head"].fit(X, LABELS)
    expected = head.predict_proba(X)
    del head.alpha, head.solver_
    vars(head).update(C=5, dual=False, intercept_scaling=1, solver="lbfgs", n_jobs=None)
    skconv.save(make_pipeline(head), path)
    set_old_sklearn_version(path)
    loaded = skconv.load(path)
    assert "alpha=0.2" in repr(loaded)
    np.testing.assert_array_equal(loaded.predict_proba(X), expected)
    np.testing.assert_allclose(clone(loaded).fit(X, LABELS).predict_proba(X), expected, atol=1e-3)


def test_other_estimators_keep_the_version_warning(path):
    skconv.save(Ridge(), path)
    set_old_sklearn_version(path)
    with pytest.warns(InconsistentVersionWarning, match="Ridge"):
        skconv.load(path)


def test_import_does_not_load_optional_libraries():
    heavy = {"numba", "skops", "matplotlib", "onnx", "torch", "triton"}
    code = f"import sys, skconv; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.slow
def test_saving_does_not_import_the_libraries_that_scikit_learn_wraps(path):
    code = f"""
import sys, skconv
skconv.save(skconv.MeanPooler(2), {str(path)!r})
print({{"torch", "dask", "pytest"}} & set(sys.modules))
import sklearn.externals.array_api_compat.dask, pytest
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("cv", [2, GroupKFold(2), ShuffleSplit(2)])
def test_a_fitted_search_loads_without_naming_types(cv, tmp_path):
    X, y = np.random.default_rng(0).random((20, 4)), np.arange(20) % 2
    search = GridSearchCV(skconv.RidgeHeadClassifier(), {"n_regions": [1, 2]}, cv=cv)
    search.fit(X, y, **{"groups": np.arange(20) // 5} if isinstance(cv, GroupKFold) else {})
    skconv.save(search, tmp_path / "search")
    assert (skconv.load(tmp_path / "search").predict_proba(X) == search.predict_proba(X)).all()


def test_a_model_that_could_not_be_loaded_leaves_the_older_file(tmp_path):
    def local(rows):
        return rows

    skconv.save(FunctionTransformer(np.tanh), path := tmp_path / "model")
    for function in (lambda rows: rows, local):
        with pytest.raises(ValueError, match=f"{function.__name__}.*top level"):
            skconv.save(FunctionTransformer(function), path)
    assert skconv.load(path).func is np.tanh


def test_a_loaded_search_shows_the_form_of_its_images(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(8, 12, 14, 3), dtype=np.uint8)
    model = skconv.recipes.random_features(4).set_params(conv__n_patches=100)
    search = GridSearchCV(model, {"head__alpha": [1.0]}, cv=2).fit(images, np.arange(8) % 2)
    skconv.save(search, tmp_path / "search")
    form = skconv.load(tmp_path / "search").image_form_
    assert form == {"size": (12, 14), "channels": 3, "dtype": "uint8"}


def test_a_model_that_refers_to_itself_is_refused_with_the_cause(tmp_path):
    model = Ridge()
    model.owner = model
    with pytest.raises(ValueError, match="refers to itself"):
        skconv.save(model, tmp_path / "model.skops")


def test_swapped_arguments_of_save_are_named(tmp_path):
    with pytest.raises(TypeError, match=r"save\(model, path\)"):
        skconv.save(tmp_path / "model.skops", Ridge())
