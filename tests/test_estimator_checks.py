"""scikit-learn's estimator checks on the shipped classes. tests/heads has those of the heads."""

import pytest
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import estimator_checks_generator

import skconv
from skconv._images import inputs
from skconv._tiles import network

ROW_SHAPE = (1, -1, 1)  # the checks pass tables, so each row becomes an image of one line

NO_COLUMNS = "A pooler takes maps, which have no columns to count."
POOLER_FAILURES = {
    "check_transformers_unfitted": "A pooler works unfitted. Its tags do not declare that, "
    "because check_is_fitted would then accept any pipeline that ends in one.",
    "check_estimators_nan_inf": "A pooler's fit reads no values; its transform rejects NaN.",
    "check_n_features_in": NO_COLUMNS,
    "check_n_features_in_after_fitting": NO_COLUMNS,
    "check_transformer_general": "A grid pools maps of any width, so a missing column is valid.",
}
CONVOLUTION_FAILURES = {
    "check_methods_sample_order_invariance": "The check indexes the lazy maps as a table, which "
    "they reject so that no step computes them by accident."
}


def make_row_convolution():
    encoder = skconv.ThresholdEncoder(2, dictionary="gaussian")
    options = {"patch_size": 1, "image_shape": ROW_SHAPE, "n_patches": 50, "random_state": 0}
    return skconv.ConvolutionalFeatures(encoder, **options)


def run_checks(estimator):
    """Return the error of each check that fails, by the name of the check."""
    checks, errors = list(estimator_checks_generator(estimator)), {}
    assert len(checks) >= 45
    for instance, check in checks:
        name = getattr(check, "func", check).__name__
        if name != "check_array_api_input":  # it needs an environment variable set before SciPy
            try:
                check(instance)
            except Exception as error:
                errors[name] = error
    return errors


@pytest.mark.parametrize(
    "estimator",
    [
        skconv.ZCAWhitener(),
        skconv.ChannelReducer(2),
        skconv.PatchNormalizer(),
        skconv.ThresholdEncoder(3, max_iter=2),
        skconv.SparseAutoencoder(3, tol=0.1),
        skconv.LayerFeatures(make_pipeline(make_row_convolution())),
        skconv.InvariantFeatures(make_pipeline(make_row_convolution(), skconv.MeanPooler())),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_all_checks_pass(estimator):
    assert not run_checks(estimator)


@pytest.mark.slow
def test_tile_features_pass_all_checks(monkeypatch):
    # The other full-resolution branches have patches that do not fit in an image of one line.
    branches = {"colour": network.FULL_RESOLUTION_BRANCHES["colour"][:1]}
    monkeypatch.setattr(network, "FULL_RESOLUTION_BRANCHES", branches)
    assert not run_checks(skconv.TileFeatures(1, n_patches=20, max_iter=1, image_shape=ROW_SHAPE))


def test_the_convolution_fails_only_the_listed_checks():
    errors = run_checks(make_row_convolution())
    assert errors.keys() == CONVOLUTION_FAILURES.keys(), errors


@pytest.mark.parametrize("cls", [skconv.MeanPooler, skconv.MaxPooler, skconv.StatisticsPooler])
def test_a_pooler_fails_only_the_listed_checks(cls, monkeypatch):
    # A pooler has no image_shape parameter, so the input layer gets that argument here.
    def as_row_view(X, image_shape, *args, as_view=inputs.as_image_view, **options):
        return as_view(X, ROW_SHAPE, *args, **options)

    monkeypatch.setattr(inputs, "as_image_view", as_row_view)
    errors = run_checks(cls(grid=(1, 2)))
    assert errors.keys() == POOLER_FAILURES.keys(), errors


def test_the_pixel_classifier_fails_only_the_checks_that_fit_on_a_table(monkeypatch):
    # Its tags exclude tables, for which scikit-learn would skip even the checks that use no data.
    tags = skconv.PixelClassifier().__sklearn_tags__()
    tags.input_tags.two_d_array = True
    monkeypatch.setattr(skconv.PixelClassifier, "__sklearn_tags__", lambda self: tags)
    errors = run_checks(skconv.PixelClassifier())
    for name, error in errors.items():
        assert "Expected images of shape" in f"{error} {error.__cause__}", (name, error)
    parameter_checks = {
        "check_no_attributes_set_in_init",
        "check_parameters_default_constructible",
        "check_set_params",
        "check_get_params_invariance",
        "check_estimators_unfitted",
    }
    assert not parameter_checks & errors.keys()
