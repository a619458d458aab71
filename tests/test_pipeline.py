"""A recipe is whole or unfitted, and its `image_form_` follows its fits."""

import numpy as np
import pytest
from models import make_images, make_model
from numpy.testing import assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import skconv

IMAGES, LABELS = make_images(12, 16, 16), np.arange(12) % 2


def interrupt_fit(*args, **kwargs):
    raise KeyboardInterrupt


def save_and_load(model, directory):
    skconv.save(model, directory / "model.skops")
    return skconv.load(directory / "model.skops")


@pytest.mark.parametrize("recipe", [skconv.recipes.random_features, skconv.recipes.tiles])
def test_an_interrupted_fit_leaves_the_previous_state(recipe, monkeypatch):
    model, unfitted = recipe(8, random_state=0).fit(IMAGES, LABELS), recipe(8)
    expected = model.predict_proba(IMAGES)
    monkeypatch.setattr(skconv.RidgeHeadClassifier, "fit", interrupt_fit)
    for each in model, unfitted:
        with pytest.raises(KeyboardInterrupt):
            each.fit(IMAGES[:, 2:] // 2, LABELS)
    assert_array_equal(model.predict_proba(IMAGES), expected)
    assert model.image_form_["size"] == (16, 16)
    with pytest.raises(NotFittedError):
        unfitted[0].transform(IMAGES)


def test_a_failed_refit_of_a_slice_leaves_the_whole_recipe_intact():
    model = skconv.recipes.random_features(8, random_state=0).fit(IMAGES, LABELS)
    expected, images = model.predict_proba(IMAGES), np.ma.masked_array(IMAGES // 2)
    images[5] = np.ma.masked
    with pytest.raises(ValueError, match="Image 5 has no features"):
        model[:-1].fit_transform(images)
    assert_array_equal(model.predict_proba(IMAGES), expected)


def test_methods_are_available_only_if_the_last_step_has_them():
    model = skconv.recipes.random_features(8)
    assert not hasattr(model, "fit_transform")
    assert not hasattr(model, "image_form_")
    assert hasattr(model[:-1], "fit_transform")


@pytest.mark.parametrize("is_search", [False, True])
def test_the_image_form_of_a_loaded_model_follows_a_refit(is_search, tmp_path):
    model = make_pipeline(*make_model(), skconv.RidgeHeadClassifier())
    model = GridSearchCV(model, {}, cv=2) if is_search else model
    model = save_and_load(model.fit(IMAGES, LABELS), tmp_path)
    assert model.image_form_ == {"size": (16, 16), "channels": 3, "dtype": "uint8"}
    model.fit(IMAGES[:, 2:], LABELS)
    assert model.image_form_["size"] == (14, 16)
    assert save_and_load(model, tmp_path).image_form_["size"] == (14, 16)
    model.image_form_ = {"size": (20, 20)}
    assert save_and_load(model, tmp_path).image_form_["size"] == (20, 20)


def test_a_fit_replaces_a_form_that_was_assigned_before_it():
    model = skconv.recipes.random_features(4, random_state=0)
    model.image_form_ = {"size": (8, 8)}
    model.fit(np.random.default_rng(0).random((6, 16, 18, 1)), [0, 1] * 3)
    assert model.image_form_["size"] == (16, 18)


def test_a_class_as_a_step_is_named():
    with pytest.raises(TypeError, match=r"'head' is a class.*RidgeHeadRegressor\(\)"):
        skconv.recipes.tiles(head=skconv.RidgeHeadRegressor).fit(IMAGES, LABELS)
