"""Recipe selection and cross-validation from Python."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.svm import LinearSVC

import skconv
from skconv.model_selection import compute_training_image_mask, cross_validate_recipe, select_recipe
from skconv.model_selection._folds import Targets, assign_folds
from skconv.model_selection._trial import select_by_loss
from skconv.reporting import estimate_class_counts


def make_images(count, seed=0):
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    fields = [gaussian_filter(rng.normal(size=(16, 16)), 0.8 + label) for label in labels]
    return np.array([128 + 30 * field / field.std() for field in fields], np.float32), labels


def make_model(**options):
    model = skconv.recipes.random_features(8, random_state=0, **options)
    return model.set_params(conv__n_patches=500)


def test_predictions_equal_those_of_heads_fitted_without_each_group():
    images, labels = make_images(30)
    targets, groups = labels + np.random.default_rng(0).normal(0, 0.3, 30), np.arange(30) // 6
    model = make_model(head=skconv.RidgeHeadRegressor())
    result = cross_validate_recipe(model, images, targets, groups=groups)
    X = clone(model)[:-2].fit_transform(images)
    for group in range(5):
        mask = groups != group
        head = clone(model)[-2:].fit(X[mask], targets[mask], head__groups=groups[mask])
        np.testing.assert_allclose(result.predictions[~mask], head.predict(X[~mask]), atol=1e-3)
    assert not hasattr(model["conv"], "encoder_")


@pytest.mark.parametrize("missing", [None, np.nan, ""])
def test_images_without_a_label_train_only_the_filters(missing):
    images, labels = make_images(20)
    result = cross_validate_recipe(make_model(), list(images), [missing] * 8 + labels[8:].tolist())
    assert result.indices.tolist() == list(range(8, 20))
    assert result.model.classes_.tolist() == [0, 1]
    assert result.model["conv"].center_ == pytest.approx(make_model()[0].fit(images).center_)
    assert compute_training_image_mask(result.model, images).tolist() == [False] * 8 + [True] * 12


def test_a_wrong_label_is_doubtful_and_any_classifier_serves():
    images, labels = make_images(40)
    labels[7] = 0
    result = cross_validate_recipe(make_model(head=LinearSVC()), images, labels)
    assert result.doubtful_indices.tolist() == [7]
    assert np.isnan(result.probabilities).all()


def test_a_refit_discards_the_record_of_the_training_set():
    images, labels = make_images(20)
    model = cross_validate_recipe(make_model(), images, labels).model
    assert estimate_class_counts(model, [0] * 30 + [1] * 10)[0].estimate == pytest.approx(30)
    model.fit(*make_images(20, seed=1))
    assert not compute_training_image_mask(model, images).any()
    with pytest.raises(ValueError, match="no held-out predictions"):
        estimate_class_counts(model, labels)


def test_invalid_arguments_are_named():
    images, labels = make_images(6)
    with pytest.raises(ValueError, match=r"groups must have shape \(6,\)"):
        cross_validate_recipe(make_model(), images, labels, groups=[1, 2])
    models = {"a": make_model(), "b": make_model(head=skconv.RidgeHeadRegressor())}
    with pytest.raises(ValueError, match="of one type"):
        select_recipe(models, images, labels)


def test_on_a_sample_the_first_candidate_must_win_by_more_than_chance():
    folds, noise = np.arange(100) % 5, np.resize([-1.0, 1.0], 100)  # its standard error is 0.1
    for lead, prefer_last, winner in [(0.05, False, 0), (0.05, True, 1), (0.15, True, 0)]:
        losses = np.stack([2 + noise - lead, np.full(100, 2)])
        assert select_by_loss(losses, folds, prefer_last)[0] == winner


def test_choice_among_useless_candidates_does_not_flatter_the_score():
    rng, folds = np.random.default_rng(0), np.arange(50) % 5
    winners, reported = [], []
    for losses in rng.normal(size=(500, 2, 50)):
        best, picks = select_by_loss(losses, folds)
        winners.append(losses[best].mean())
        reported.append(np.choose(picks, losses).mean())
    assert np.mean(winners) < -0.06
    assert abs(np.mean(reported)) < 0.02


def test_cross_validation_of_a_large_set_is_bounded_and_keeps_rare_classes():
    y = np.repeat([0, 1, 2], [40_000, 20_000, 3])
    folds = assign_folds(Targets(y, None, np.ones(len(y))), np.arange(len(y)), 5000)
    assert np.bincount(y[folds >= 0]).tolist() == [3333, 1666, 2]
    assert all(set(y[(folds >= 0) & (folds != fold)]) == {0, 1, 2} for fold in range(5))


def test_no_fold_tests_a_group_that_another_tests_and_every_fit_sees_every_class():
    rng = np.random.default_rng(0)
    for _ in range(50):
        y, groups = rng.integers(6, size=20), rng.integers(8, size=20)
        folds = assign_folds(Targets(y, None, np.ones(20)), groups, 5000)
        assert all(len(set(folds[(groups == g) & (folds >= 0)])) <= 1 for g in groups)
        assert all(set(y[folds != fold]) == set(y) for fold in range(5))


@pytest.mark.parametrize(("is_blind", "expected"), [(True, "large (reduced)"), (False, "large")])
def test_a_recipe_is_dropped_only_if_its_reduced_version_is_clearly_worse(is_blind, expected):
    images, labels = make_images(40)
    blind = make_model(head=DummyClassifier())
    large = (blind if is_blind else make_model()).set_params(conv__n_patches=2000)
    models = {"small": make_model() if is_blind else blind, "large": large}
    result = select_recipe(models, images, labels)
    assert list(result.comparison) == ["small", expected]
    assert result.name == ("small" if is_blind else "large")
    assert result.model["conv"].n_patches == models[result.name]["conv"].n_patches
