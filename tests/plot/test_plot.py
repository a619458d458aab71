"""The displays draw the data that they document."""

import sys

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import Normalizer

from skconv import (
    ChannelReducer,
    ConvolutionalFeatures,
    InvariantFeatures,
    MeanPooler,
    PixelClassifier,
    SparseAutoencoder,
    ThresholdEncoder,
    ZCAWhitener,
    recipes,
)
from skconv.plot import (
    EvidenceDisplay,
    FeatureMapDisplay,
    FilterDisplay,
    TrainingCurveDisplay,
    WhiteningDisplay,
    filter_grid,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

IMAGES = np.random.default_rng(0).integers(120, 136, (20, 20, 24, 3), np.uint8)
LABELS = np.array(["plain", "striped"])[np.arange(20) % 2]
IMAGES[1::2, 2:8:2, 15:22] += 100  # the stripes lie at the top right


@pytest.fixture
def ax():
    return Figure().subplots()


def make_convolution(encoder=None, **parameters):
    encoder = encoder or make_pipeline(ZCAWhitener(1e-4), ThresholdEncoder(4))
    parameters = {"patch_size": 4, "n_patches": 500, "random_state": 0, **parameters}
    return ConvolutionalFeatures(encoder, **parameters)


def make_small_recipe(name, **parameters):
    # With eight filters per layer, an occluded spot is indistinguishable from the stripes.
    n_filters = (32, 32) if name == "two_layer" else 8
    model = getattr(recipes, name)(n_filters, random_state=0, **parameters)
    overrides = {"n_patches": 500, "autoencoder__max_iter": 20}
    return model.set_params(
        **{
            key: overrides[suffix]
            for key in model.get_params()
            for suffix in overrides
            if key.endswith(suffix)
        }
    )


def make_model_with_filters(filters):
    encoder = ThresholdEncoder(dictionary=np.reshape(filters, (len(filters), -1)))
    model = make_convolution(encoder, patch_size=np.shape(filters)[1:3])
    return model.fit(np.random.default_rng(0).random((2, 12, 12, np.shape(filters)[3])))


def test_the_grid_shows_the_strongest_filter_first_with_zero_as_grey():
    filters = np.zeros((3, 1, 2, 3))
    filters[0, 0, 0, 0], filters[2, 0, 1, 2] = 1, -2
    grid = filter_grid(make_model_with_filters(filters))
    assert grid.dtype == np.uint8
    assert grid[10, [10, 26, 44, 60]].tolist() == [
        [128, 128, 128],
        [128, 128, 0],
        [255, 128, 128],
        [128, 128, 128],
    ]
    assert grid[28, [10, 44]].tolist() == [[128] * 3, [255] * 3]  # a zero filter, an empty cell


def test_a_near_zero_filter_has_low_contrast():
    grid = filter_grid(make_model_with_filters(np.reshape([1, 0.01], (2, 1, 1, 1))))
    assert grid[10, [10, 44], 0].tolist() == [255, 133]


@pytest.mark.parametrize(
    ("weights", "channels", "colour"),
    [
        ([1], None, [255, 255, 255]),
        ([1, -1], None, [255, 0, 0]),
        ([1, 1, 1, -1, -1, -1], None, [255, 128, 0]),
        ([1, 0, 0, -1], [3, 1, 0], [0, 128, 255]),
        ([1, 0, 0, -1], [3], [0, 0, 0]),
    ],
)
def test_any_channels_become_three_colours(weights, channels, colour):
    model = make_model_with_filters(np.reshape(weights, (1, 1, 1, -1)))
    assert filter_grid(model, channels=channels)[10, 10].tolist() == colour


def test_the_first_convolution_is_found_in_any_model():
    first = make_convolution().fit(IMAGES)
    inner = make_union(
        make_pipeline(FrozenEstimator(first), make_convolution(), MeanPooler()), MeanPooler()
    )
    model = make_pipeline("passthrough", InvariantFeatures(inner), GaussianNB()).fit(IMAGES, LABELS)
    assert_array_equal(filter_grid(model), filter_grid(first))


def test_filters_of_whitened_patches_are_drawn_unwhitened():
    model = make_convolution().fit(IMAGES)
    whitener, encoder = model.encoder_
    patches = whitener.inverse_transform(encoder.components_) - whitener.mean_
    reference = make_model_with_filters(patches.reshape(4, 4, 4, 3))
    assert_allclose(filter_grid(model).astype(int), filter_grid(reference), atol=1)


def test_the_grid_shows_the_chosen_layer():
    model = make_pipeline(make_convolution(), MeanPooler(2, flatten=False), make_convolution()).fit(
        IMAGES
    )
    assert_array_equal(filter_grid(model, layer=1), filter_grid(model[2]))


def test_a_reduction_of_channels_is_not_counted_as_a_layer():
    reduction = ConvolutionalFeatures(ChannelReducer(3), patch_size=1, n_patches=100)
    model = make_pipeline(make_convolution(), reduction, make_convolution()).fit(IMAGES)
    assert_array_equal(filter_grid(model, layer=1), filter_grid(model[2]))


def test_an_encoder_that_does_not_fold_shows_its_components():
    model = make_convolution(KMeans(4)).fit(IMAGES)
    reference = make_model_with_filters(model.encoder_.cluster_centers_.reshape(4, 4, 4, 3))
    assert_array_equal(filter_grid(model), filter_grid(reference))


def test_whitened_patches_match_the_whitener(ax):
    model = make_convolution().fit(IMAGES)
    display = WhiteningDisplay.from_estimator(model, IMAGES, n_patches=9, random_state=0, ax=ax)
    rescaled = (display.before - model.center_) * model.scale_
    expected = model.encoder_[0].transform(rescaled.reshape(9, -1))
    assert_allclose(display.after.reshape(9, -1), expected)


def test_patches_are_drawn_in_their_own_colours(ax):
    stained = IMAGES // 2 + np.array([100, 0, 60], np.uint8)
    display = WhiteningDisplay.from_estimator(
        make_convolution().fit(stained), stained, n_patches=4, ax=ax
    )
    assert_array_equal(ax.images[0].get_array()[2:34:8, 2:34:8], display.before[0])
    assert display.before[..., 0].min() >= 160 > display.before[..., 1].max()


@pytest.mark.parametrize("layer", [0, 1])
def test_the_maps_are_those_of_the_chosen_layer(ax, layer):
    model = make_pipeline(make_convolution(), MeanPooler(2, flatten=False), make_convolution()).fit(
        IMAGES
    )
    display = FeatureMapDisplay.from_estimator(model, IMAGES[1], layer=layer, n_maps=3, ax=ax)
    maps = model[: 2 * layer + 1].transform(IMAGES)[1]
    assert_allclose(display.maps, maps[..., display.indices], atol=1e-5)
    assert len(ax.images) == 4
    assert [int(text.get_text()) for text in ax.texts] == list(display.indices)


def test_the_training_curve_is_the_autoencoders(ax):
    model = make_convolution(make_pipeline(ZCAWhitener(), SparseAutoencoder(4, max_iter=5))).fit(
        IMAGES
    )
    for estimator in model, model.encoder_, model.encoder_[1]:
        TrainingCurveDisplay.from_estimator(estimator, ax=ax)
        assert_array_equal(ax.lines[-1].get_ydata(), model.encoder_[1].loss_curve_)


def find_peak(evidence):
    """Return the pixel coordinates of the centre of the peak, which may be a plateau."""
    cell = np.argwhere(evidence > evidence.max() - np.ptp(evidence) / 4).mean(axis=0)
    return np.add(cell, 0.5) / evidence.shape * IMAGES.shape[1:3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "symmetry"),
    [
        *((name, None) for name in recipes.__all__),
        ("two_layer", "mirror"),
        ("ufldl", "dihedral"),
    ],
)
def test_evidence_peaks_on_the_object_for_every_recipe(ax, name, symmetry):
    model = make_small_recipe(name, symmetry=symmetry).fit(IMAGES, LABELS)
    display = EvidenceDisplay.from_estimator(model, IMAGES[1], spot=0.4, ax=ax)
    assert display.label == "Evidence for striped"
    assert_allclose(find_peak(display.evidence), (4.5, 18.5), atol=4)
    opposite_display = EvidenceDisplay.from_estimator(
        model, IMAGES[1], target="plain", spot=0.4, ax=ax
    )
    assert_allclose(opposite_display.evidence, -display.evidence)


def test_a_stain_that_fills_the_tile_is_evidence_everywhere_and_keeps_its_colour(ax):
    stains = np.array([[60, 0, 0], [0, 60, 0], [0, 0, 60]], np.uint8)
    labels = np.arange(18) % 3
    tiles = IMAGES[::2][np.arange(18) // 3] + stains[labels, None, None]
    model = make_small_recipe("tiles").fit(tiles, labels)
    display = EvidenceDisplay.from_estimator(model, tiles[0], spot=0.6, ax=ax)
    assert display.evidence.min() > 0
    assert_allclose(ax.images[0].get_array(), tiles[0] / 255)
    mixed = np.hstack([tiles[0, :, :12], tiles[1, :, 12:]])
    evidence = EvidenceDisplay.from_estimator(model, mixed, target=0, spot=0.5, ax=ax).evidence
    assert evidence[:, 0].min() > 0 > evidence[:, -1].max()


def test_an_isolated_spot_gets_the_prediction_of_its_mirrored_copy(ax):
    model = make_pipeline(make_convolution(), MeanPooler(), LinearRegression()).fit(
        IMAGES, np.arange(20)
    )
    evidence = EvidenceDisplay.from_estimator(model, IMAGES[1], spot=0.45, ax=ax).evidence
    copy = np.pad(IMAGES[1, :10, -10:], [(0, 10), (14, 0), (0, 0)], "symmetric")
    spot_prediction, image_prediction = model.predict(np.stack([copy, IMAGES[1]]))
    assert evidence[0, -1] == pytest.approx(spot_prediction - image_prediction, rel=1e-3)


def test_a_model_with_grid_pooling_defaults_to_occlusion(ax):
    model = make_pipeline(make_convolution(), MeanPooler(grid=2), GaussianNB()).fit(IMAGES, LABELS)
    auto, wipe = (
        EvidenceDisplay.from_estimator(model, IMAGES[1], method=method, ax=ax).evidence
        for method in ("auto", "wipe")
    )
    assert_array_equal(auto, wipe)


@pytest.mark.parametrize("name", ["tiles", "single_layer"])
def test_channels_first_gives_the_same_pictures(name):
    def render_displays(X, **parameters):
        model, axes = make_small_recipe(name, **parameters).fit(X, LABELS), Figure().subplots(4)
        FilterDisplay.from_estimator(model, ax=axes[0])
        WhiteningDisplay.from_estimator(model, X, random_state=0, ax=axes[1])
        FeatureMapDisplay.from_estimator(model, X[1], ax=axes[2])
        EvidenceDisplay.from_estimator(model, X[1], spot=0.8, ax=axes[3])
        return [image.get_array() for ax in axes for image in ax.images]

    first = render_displays(IMAGES.transpose(0, 3, 1, 2), channel_axis=1)
    for actual, expected in zip(first, render_displays(IMAGES), strict=True):
        assert_allclose(actual, expected, atol=1e-4)


def test_a_regressors_evidence_follows_the_chosen_output(ax):
    targets = np.outer(LABELS == "striped", [1, -2])
    model = make_pipeline(make_convolution(), MeanPooler(), LinearRegression()).fit(IMAGES, targets)
    first, second = (
        EvidenceDisplay.from_estimator(model, IMAGES[1], target=target, ax=ax).evidence
        for target in (None, 1)
    )
    assert_allclose(second, -2 * first, atol=1e-3)
    assert np.abs(first).max() > 0.01


@pytest.mark.parametrize("method", ["alone", "wipe"])
def test_missing_pixels_in_flat_rows_have_zero_evidence(ax, method):
    X = IMAGES.astype(np.float32)
    X[:, 10:, :12] = np.nan
    X = X.reshape(20, -1)
    first = make_convolution(nodata=np.nan, image_shape=IMAGES.shape[1:])
    model = make_pipeline(first, MeanPooler(), LinearRegression()).fit(X, LABELS == "striped")
    FeatureMapDisplay.from_estimator(model, X[1], ax=ax)
    display = EvidenceDisplay.from_estimator(model, X[1], method=method, ax=ax)
    assert_allclose(display.evidence[-2:, :2], 0, atol=1e-4)
    assert not display.image[10:, :12].any()


def test_a_display_makes_its_own_figure_and_draws_again_on_other_axes(ax):
    matplotlib.use("agg")
    display = FilterDisplay.from_estimator(make_convolution().fit(IMAGES))
    assert display.ax_.figure is display.figure_
    plt.close(display.figure_)
    assert display.plot(ax).ax_ is ax
    assert_array_equal(ax.images[0].get_array(), display.picture)


def test_a_class_name_is_drawn_as_plain_text(ax):
    names = np.array([r"$\nonsense$", "b", "c"])[np.arange(20) % 3]
    model = make_pipeline(MeanPooler(grid=2), GaussianNB()).fit(IMAGES, names)
    EvidenceDisplay.from_estimator(model, IMAGES[0], target=names[0], ax=ax)
    ax.figure.draw_without_rendering()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda m: filter_grid(m[-1]), "ConvolutionalFeatures step"),
        (lambda m: filter_grid(m, channels=[0, 1]), "one channel or three"),
        (lambda m: filter_grid(make_convolution(Normalizer()).fit(IMAGES)), "no filters"),
        (lambda m: WhiteningDisplay.from_estimator(m, IMAGES), "no ZCAWhitener"),
        (lambda m: TrainingCurveDisplay.from_estimator(m), "no loss_curve_"),
        (lambda m: FeatureMapDisplay.from_estimator(m, IMAGES), "one image"),
        (lambda m: FeatureMapDisplay.from_estimator(m, IMAGES[0], layer=1), "layer must"),
        (lambda m: EvidenceDisplay.from_estimator(m, IMAGES[0], target="cat"), "the classes"),
        (lambda m: EvidenceDisplay.from_estimator(PixelClassifier(), IMAGES[0]), "each pixel"),
        (lambda m: EvidenceDisplay.from_estimator(m[:-1], IMAGES[0]), "ends in a classifier"),
    ],
)
def test_unsupported_arguments_are_rejected(draw, message):
    model = make_pipeline(make_convolution(ThresholdEncoder(2)), MeanPooler(), GaussianNB())
    with pytest.raises(ValueError, match=message):
        draw(model.fit(IMAGES, LABELS))


def test_an_unfitted_model_is_rejected():
    with pytest.raises(NotFittedError):
        filter_grid(recipes.ufldl())


def test_without_matplotlib_the_grid_works_and_drawing_names_the_extra(monkeypatch):
    for name in "matplotlib", "matplotlib.pyplot":
        monkeypatch.setitem(sys.modules, name, None)
    display = FilterDisplay(filter_grid(make_convolution().fit(IMAGES)))
    with pytest.raises(ImportError, match=r"skconv\[plot\]"):
        display.plot()
