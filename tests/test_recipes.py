"""The recipes, untuned, on small sets."""

import numpy as np
import pytest
from oracle import assert_close
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline

from skconv import RidgeHeadRegressor, recipes, set_check_values
from skconv._images.estimator import find_input_step

RECIPES = [recipes.ufldl, recipes.random_features, recipes.single_layer, recipes.two_layer]
barely_trained = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def make_small_model(recipe, **options):
    model = recipe((32, 32) if recipe is recipes.two_layer else 32, random_state=0, **options)
    return model.set_params(**{p: 3000 for p in model.get_params() if p.endswith("n_patches")})


def make_fast_extractor(recipe, **options):
    """Return a recipe's feature steps, barely trained, for tests that need no accuracy."""
    model = make_small_model(recipe, **options)[:-1]
    return model.set_params(**{p: 1 for p in model.get_params() if p.endswith("max_iter")})


def make_stripes(n, side=28, channels=1):
    """Return noisy stripes that lean one way or its mirror image, and which."""
    rng = np.random.default_rng(0)
    labels, (rows, columns) = np.arange(n) % 2, np.mgrid[:side, :side]
    phase = rows + (2 * labels - 1)[:, None, None] * columns + rng.uniform(0, 9, (n, 1, 1))
    noise = rng.normal(size=(n, side, side, channels))
    return (2000 + 500 * np.sin(phase)[..., None] + 200 * noise).astype(np.uint16), labels


@pytest.mark.parametrize("channels", [1, pytest.param(13, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "recipe", [pytest.param(recipes.ufldl, marks=pytest.mark.slow), *RECIPES[1:]]
)
def test_a_recipe_tells_mirror_images_apart(recipe, channels):
    X, y = make_stripes(100, channels=channels)
    model = make_small_model(recipe).fit(X[:60], y[:60])
    assert isinstance(model, Pipeline)
    assert model.score(X[60:], y[60:]) > 0.9
    assert_close(model.predict_proba(X[60:]).sum(axis=1), np.ones(40))


@pytest.mark.parametrize("recipe", RECIPES)
@barely_trained
def test_mirror_symmetry_gives_a_mirror_image_the_same_features(recipe):
    X, _ = make_stripes(12)
    features = make_fast_extractor(recipe, symmetry="mirror").fit(X)
    assert_close(features.transform(X[:, :, ::-1]), features.transform(X))


def test_labels_do_not_reach_the_filters():
    X, y = make_stripes(12)
    with_labels = make_small_model(recipes.two_layer).fit(X, y)[:-1].transform(X)
    np.testing.assert_array_equal(
        with_labels, make_small_model(recipes.two_layer)[:-1].fit_transform(X)
    )


@pytest.mark.parametrize("recipe", [recipes.random_features, recipes.tiles])
def test_a_regressor_as_head_predicts_a_bands_brightness(recipe):
    X, _ = make_stripes(80, channels=4)
    y = np.linspace(0, 1000, 80)[np.random.default_rng(0).permutation(80)]
    X[..., 2] += y.astype(np.uint16)[:, None, None]
    model = make_small_model(recipe, head=RidgeHeadRegressor()).fit(X[:60], y[:60])
    assert model.score(X[60:], y[60:]) > 0.95


def test_grid_search_reaches_the_documented_steps():
    grid = {"conv__encoder__zca__epsilon": [0.1, 1], "pool__grid": [2], "head__n_regions": [4]}
    search = GridSearchCV(make_small_model(recipes.single_layer), grid, cv=2, error_score="raise")
    assert search.fit(*make_stripes(40)).best_score_ > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("side", "channels"), [(12, 13), (40, 1)])
def test_tiles_tell_textures_apart_however_they_are_turned(side, channels):
    X, y = make_stripes(60, side, channels)
    X[y == 1] = np.random.default_rng(0).permuted(X[y == 1], axis=1)
    model = make_small_model(recipes.tiles).fit(X[:30], y[:30])
    turned = np.rot90(X[30:, ::-1], axes=(1, 2))
    assert model.score(turned, y[30:]) > 0.9
    assert_close(model[:-2].transform(turned), model[:-2].transform(X[30:]))


@pytest.mark.slow
def test_grid_search_reaches_the_settings_of_tiles():
    grid = {"features__n_filters": [8], "features__patch_size": [3, 4]}
    search = GridSearchCV(make_small_model(recipes.tiles), grid, cv=2, error_score="raise")
    convolution = find_input_step(search.fit(*make_stripes(12, 16)))
    patch_size = search.best_params_["features__patch_size"]
    assert convolution.filters_.shape == (8, patch_size, patch_size, 1)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [*RECIPES, recipes.tiles])
@barely_trained
def test_a_recipe_takes_channels_first_when_told(recipe):
    X, _ = make_stripes(6, 16, 5)
    first = make_fast_extractor(recipe, channel_axis=1).fit_transform(X.transpose(0, 3, 1, 2))
    assert_close(first, make_fast_extractor(recipe).fit_transform(X))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [*RECIPES, recipes.tiles])
@barely_trained
def test_a_recipes_nodata_is_the_same_as_a_mask(recipe):
    X, _ = make_stripes(6, 24)
    X[0, :3] = 0
    named = make_fast_extractor(recipe, nodata=0).fit_transform(X)
    assert_close(named, make_fast_extractor(recipe).fit_transform(np.ma.masked_equal(X, 0)))


@pytest.mark.parametrize("recipe", [*RECIPES, recipes.tiles])
@barely_trained
def test_a_recipe_can_take_other_units_unchecked(recipe):
    X, _ = make_stripes(6, 24)
    model = make_fast_extractor(recipe).fit(X)
    with pytest.raises(ValueError, match="check_values"):
        model.transform(X / 1e4)
    set_check_values(model, False)
    unchecked = make_fast_extractor(recipe, check_values=False).fit(X)
    assert_close(model.transform(X / 1e4), unchecked.transform(X / 1e4))


def test_an_unknown_symmetry_is_refused():
    with pytest.raises(ValueError, match="symmetry must be one of None, 'mirror', 'dihedral'"):
        recipes.two_layer(symmetry="flip")
