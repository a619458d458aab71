"""PixelClassifier: predictions, input validation and scikit-learn compatibility."""

import copy
import pickle
from collections import Counter

import joblib
import numpy as np
import pytest
from PIL import Image
from scipy.interpolate import RegularGridInterpolator
from scipy.ndimage import gaussian_filter, zoom
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import skconv
from skconv import ConvolutionalFeatures, MaxPooler, MeanPooler, PixelClassifier, ThresholdEncoder
from skconv._engine.tiling import ImageTile
from skconv._segmentation import pyramid, segmenter
from skconv.datasets import ImageFiles


def make_textures(seed, shape=(70, 90), channels=3):
    """Return an image of fine and coarse noise with equal mean and variance, and its mask."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(shape)
    coarse = np.sin(rows / 14 + seed) * np.sin(columns / 17 + 2 * seed + 1) > 0
    fine, smooth = rng.normal(size=(2, *shape, channels))
    smooth = gaussian_filter(smooth, 1.5, axes=(0, 1))
    image = 120 + 20 * np.where(coarse[..., None], smooth / smooth.std(), fine)
    return image.clip(1, 255).astype(np.uint8), coarse.astype(int)


def make_strokes(true_mask):
    return np.where(np.arange(len(true_mask))[:, None] % 9 == 4, true_mask, -1)


def make_filters(**options):
    return ConvolutionalFeatures(
        ThresholdEncoder(4), **{"patch_size": 3, "n_patches": 200, **options}
    )


def make_small_classifier(**options):
    defaults = {
        "features": make_filters(),
        "head": RidgeClassifier(),
        "n_scales": 2,
        "random_state": 0,
    }
    return PixelClassifier(**{**defaults, **options})


IMAGE, MASK = make_textures(0)
TEST_IMAGE, TEST_MASK = make_textures(1, (83, 61))


@pytest.fixture(scope="module")
def model():
    return PixelClassifier(random_state=0).fit([IMAGE], [make_strokes(MASK)])


def test_sparse_labels_generalize_to_an_image_of_another_size(model):
    predicted, probabilities = model.predict([TEST_IMAGE]), model.predict_proba([TEST_IMAGE])
    assert probabilities.shape == (1, 83, 61, 2)
    assert (predicted == TEST_MASK).mean() > 0.93
    np.testing.assert_array_equal(predicted, probabilities.argmax(axis=3))
    np.testing.assert_allclose(probabilities.sum(axis=3), 1, atol=1e-6)
    labelled = make_strokes(TEST_MASK) >= 0
    expected = (predicted[0] == TEST_MASK)[labelled].mean()
    assert model.score([TEST_IMAGE], [make_strokes(TEST_MASK)]) == pytest.approx(expected)


def test_the_fast_path_equals_the_networks_on_interpolated_features(model):
    (image,) = model._validate_images([TEST_IMAGE])
    groups, _ = model.build_segmenter().extractor.compute_grids(ImageTile(0, image, image.whole))
    pixels = np.moveaxis(np.indices(TEST_IMAGE.shape[:2]), 0, 2)
    parts = [RegularGridInterpolator((g.rows, g.columns), g.values)(pixels) for (g,) in groups]
    networks, mixture_weights, exponent = model.build_segmenter().head
    assert len(networks) > 1
    mixture = 0
    for (weights, bias, output, intercept), weight in zip(networks, mixture_weights, strict=True):
        hidden = np.maximum(np.dstack(parts)[..., : len(weights)] @ weights + bias, 0)
        mixture += weight * softmax(hidden @ output + intercept, 2)
    logits = exponent * np.log(mixture) + np.log(model.class_counts_) / 2
    np.testing.assert_allclose(model.predict_proba([TEST_IMAGE])[0], softmax(logits, 2), atol=1e-5)


def test_feature_grids_are_aligned_with_the_image(model):
    """A spot's features are centred on the spot, at every scale and in every orientation."""
    spot = np.zeros((160, 192, 3)) + model._normalization["center"]
    spot[72:88, 88:104] += 60
    model = make_small_classifier(features=make_filters(patch_size=4), n_scales=4).fit(
        [IMAGE], [MASK]
    )
    (image,) = model._validate_images([spot])
    groups, _ = model.build_segmenter().extractor.compute_grids(ImageTile(0, image, image.whole), 8)
    for level, (fixed_grids, maps) in enumerate(zip(groups[::2], groups[1::2], strict=True)):
        for group in (fixed_grids, maps):
            centres = []
            for values, rows, columns in group:
                energy = np.square(values - values[0, 0]).sum(axis=2)
                centres.append([energy.sum(1) @ rows, energy.sum(0) @ columns] / energy.sum())
            np.testing.assert_allclose(np.mean(centres, axis=0), [79.5, 95.5], atol=0.05)
            np.testing.assert_allclose(centres, [[79.5, 95.5]] * len(group), atol=2**level)


def test_detail_and_ranks_match_scipy_and_numpy():
    planes = np.random.default_rng(0).normal(size=(2, 40, 50)).astype(np.float32)
    ((_, detail),) = pyramid.iter_levels(planes, None, 1, 0)
    blurred = gaussian_filter(planes, pyramid.DETAIL_SIGMA, radius=8, axes=(1, 2))
    np.testing.assert_allclose(detail, (planes - blurred)[:, 8:-8, 8:-8], atol=1e-5)
    ranks = pyramid.compute_quantile_ranks(planes, np.float32([[-1, 0, 0, 2], [1, 1, 1, 1]]))
    np.testing.assert_allclose(ranks[0], np.interp(planes[0], [-1, 0, 2], [0, 0.5, 1]), atol=1e-6)
    assert not ranks[1].any()


def test_derivative_features_of_a_quadratic_match_its_gradient_and_hessian():
    rows, columns = np.mgrid[-10:11, -10:11].astype(float)
    surface = (3 * rows + 4 * columns + rows**2 + 3 * rows * columns - columns**2 / 2)[None]
    derivatives = pyramid.compute_derivative_features(surface, surface, 10)[1:, 1, 1].reshape(3, 3)
    low, high = np.linalg.eigvalsh([[2, 3], [3, -1]])
    # The differences span two pixels.
    np.testing.assert_allclose(derivatives, [[2 * 5, 4 * high, 4 * low]] * 3, atol=1e-9)


@pytest.mark.parametrize(
    "features",
    [
        None,
        make_pipeline(
            make_filters(patch_size=(4, 3), stride=(1, 3), padding="same"),
            MaxPooler(2, flatten=False),
            make_filters(padding="same"),
        ),
    ],
    ids=["default", "two layers"],
)
def test_predictions_do_not_depend_on_the_tile_size(model, features, monkeypatch):
    if features:
        model = make_small_classifier(features=features, head=LogisticRegression()).fit(
            [IMAGE], [make_strokes(MASK)]
        )
    image = np.ma.masked_array(make_textures(2, (150, 310))[0])
    image[60:90, 30:70] = np.ma.masked  # only some tiles contain missing pixels
    monkeypatch.setattr(segmenter, "TILE_SIZE", 1000)
    untiled = model.predict_proba([image])
    monkeypatch.setattr(segmenter, "TILE_SIZE", 71)
    np.testing.assert_allclose(model.predict_proba([image]), untiled, atol=1e-4)


def test_direction_can_be_a_class():
    rng = np.random.default_rng(0)
    horizontal, vertical = (
        gaussian_filter(rng.normal(size=(2, 60, 60)), s) for s in ((0, 0, 3), (0, 3, 0))
    )
    true_mask = np.indices((60, 120))[1] // 60
    train, test = np.dstack([horizontal, vertical])
    model = PixelClassifier(n_scales=2, random_state=0).fit([train], [make_strokes(true_mask)])
    assert model.score([test[:, ::-1]], [1 - true_mask]) > 0.9


def test_a_bright_class_does_not_prevent_separating_two_dark_classes():
    true_mask = np.indices((60, 90)).sum(axis=0) // 15 % 3
    train, test = np.array([100, 130, 3000])[true_mask] + np.random.default_rng(0).normal(
        0, 3, (2, 60, 90)
    )
    model = PixelClassifier(n_scales=2, unlabelled=None, random_state=0).fit([train], [true_mask])
    assert model.score([test[::-1]], [true_mask[::-1]]) > 0.95


def test_subsampling_a_common_class_preserves_its_probability(monkeypatch):
    monkeypatch.setattr("skconv._segmentation.MAX_TRAINING_PIXELS", 1000)
    rare = np.random.default_rng(0).random((1, 100, 100)) < 0.1
    constant_image = np.full((1, 100, 100), 7)
    model = make_small_classifier(head=LogisticRegression()).fit(constant_image, rare)
    assert model.head_["scale"].n_samples_seen_ < 1200
    assert model.predict_proba(constant_image)[..., 1] == pytest.approx(0.1, abs=0.02)
    assert model.predict(constant_image).dtype == bool


def test_predictions_do_not_depend_on_the_batch_or_n_jobs(model):
    images = [TEST_IMAGE, IMAGE, IMAGE[:6, :1], IMAGE[:5]]
    batch_results = model.predict_proba(images)
    assert [labels.shape[:2] for labels in model.predict(images)] == [x.shape[:2] for x in images]
    serial_model = copy.copy(model).set_params(n_jobs=1)
    for image, actual in zip(images, batch_results, strict=True):
        np.testing.assert_allclose(serial_model.predict_proba([image])[0], actual, atol=1e-6)


@pytest.mark.slow
def test_processes_and_threads_give_the_same_result(model):
    image = np.tile(IMAGE, (1, 7, 1))
    with joblib.parallel_config("loky", n_jobs=2):
        actual = model.predict_proba([image])
    np.testing.assert_allclose(actual, model.predict_proba([image]), atol=1e-6)


@pytest.mark.slow
def test_fit_is_reproducible_and_survives_serialization(model, tmp_path, two_blas_threads):
    skconv.save(model, tmp_path / "model.skops")
    refitted = clone(model).set_params(n_jobs=1).fit([IMAGE], [make_strokes(MASK)])
    for equivalent in (
        refitted,
        skconv.load(tmp_path / "model.skops"),
        pickle.loads(pickle.dumps(model)),
    ):
        np.testing.assert_array_equal(
            equivalent.predict_proba([TEST_IMAGE]), model.predict_proba([TEST_IMAGE])
        )


def test_onnx_export_is_rejected(model):
    with pytest.raises(ValueError, match="PixelClassifier cannot be exported"):
        skconv.to_onnx(model, IMAGE.shape)


def test_image_form_is_recorded(model):
    assert model.image_form_ == {"size": (70, 90), "channels": 3, "dtype": "uint8"}


@pytest.mark.slow
def test_a_search_takes_images_of_different_sizes():
    search = GridSearchCV(
        make_small_classifier(), {"head__alpha": [1e9, 1], "features__patch_size": [5]}, cv=2
    )
    search.fit([IMAGE, TEST_IMAGE], [make_strokes(MASK), make_strokes(TEST_MASK)])
    assert search.best_params_["head__alpha"] == 1
    assert search.best_score_ > 0.9
    assert not hasattr(search, "predict_proba")


@pytest.mark.parametrize(
    "convert",
    [lambda x: x / 255, lambda x: x.astype(">i2") * 16 - 2000, lambda x: x.astype("f4") + 1e6],
)
def test_units_do_not_matter(convert):
    baseline = make_small_classifier(head=LogisticRegression()).fit([IMAGE], [make_strokes(MASK)])
    other = clone(baseline).fit([convert(IMAGE)], [make_strokes(MASK)])
    np.testing.assert_allclose(
        other.predict_proba([convert(TEST_IMAGE)]), baseline.predict_proba([TEST_IMAGE]), atol=0.02
    )


@pytest.mark.parametrize("channels", [1, 2, 13, 50])
def test_any_band_count_works_including_a_constant_band(channels):
    (train, true_mask), (test, expected) = (
        make_textures(seed, channels=channels) for seed in (0, 1)
    )
    train[..., 1:2] = test[..., 1:2] = 255
    assert (
        make_small_classifier().fit([train], [make_strokes(true_mask)]).score([test], [expected])
        > 0.85
    )


def test_channels_may_come_first():
    first = make_small_classifier(channel_axis=1).fit(np.moveaxis(IMAGE, 2, 0)[None], [MASK])
    expected = make_small_classifier().fit([IMAGE], [MASK]).predict([TEST_IMAGE])
    np.testing.assert_array_equal(first.predict(np.moveaxis(TEST_IMAGE, 2, 0)[None]), expected)


def test_missing_pixels_get_no_class_and_their_values_do_not_count(model):
    missing_mask = np.zeros(TEST_IMAGE.shape, bool)
    missing_mask[20:45, 10:40, 1] = True
    masked = np.ma.masked_array(TEST_IMAGE, missing_mask)
    expected = model.predict_proba([masked])
    np.testing.assert_array_equal(np.isnan(expected[0, ..., 0]), missing_mask[..., 1])
    np.testing.assert_array_equal(model.predict([masked]).mask[0], missing_mask[..., 1])
    assert model.score([masked], [TEST_MASK]) > 0.9
    for fill in (np.nan, -9999):
        nodata_model = copy.copy(model).set_params(nodata=fill)
        actual = nodata_model.predict_proba(
            [np.where(missing_mask, fill, TEST_IMAGE.astype(float))]
        )
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_labels_on_missing_pixels_are_left_out():
    incomplete_image = np.where(np.arange(90)[:, None] < 30, np.nan, IMAGE)
    wrong = np.where(np.arange(90) < 30, 1 - MASK, MASK)
    model = make_small_classifier(nodata=np.nan).fit(
        [incomplete_image, np.full((9, 9, 3), np.nan)], [wrong, MASK[:9, :9]]
    )
    assert model.head_["scale"].n_samples_seen_ == 70 * 60
    assert model.score([TEST_IMAGE], [TEST_MASK]) > 0.9
    with pytest.raises(ValueError, match="Every pixel of class 5 is missing"):
        model.fit([incomplete_image], [np.where(np.arange(90) < 30, 5, MASK + 1)])


def test_fit_and_score_read_little_of_a_large_scene(monkeypatch):
    scene, mask = np.tile(IMAGE, (1, 40, 40, 1)), np.full((1, 2800, 3600), -1, np.int8)
    mask[0, :70, :90] = mask[0, -70:, -90:] = make_strokes(MASK)
    read, areas = ImageTile.read, []

    def record_read(tile, nodata):
        areas.append(len(tile.window[0]) * len(tile.window[1]))
        return read(tile, nodata)

    monkeypatch.setattr(ImageTile, "read", record_read)
    model = make_small_classifier(n_scales=1).fit(scene, mask)
    assert 0 < sum(areas) < mask.size / 8
    areas.clear()
    counts = model.count_predictions(scene, mask, unlabelled=None)
    assert 0 < sum(areas) < mask.size / 8
    expected = Counter()
    for corner in np.s_[:, :400, :400], np.s_[:, -400:, -400:]:
        labels = mask[corner]
        expected.update(
            zip(labels[labels >= 0], model.predict(scene[corner])[labels >= 0], strict=True)
        )
    assert counts == expected
    assert model.score([TEST_IMAGE], [TEST_MASK]) > 0.85


LABELLED_MASK = make_strokes(MASK) >= 0


@pytest.mark.parametrize(
    ("mask", "unlabelled", "classes"),
    [
        (np.where(LABELLED_MASK, MASK + 1, 0), 0, [1, 2]),
        (np.where(LABELLED_MASK, MASK, 255).astype(np.uint8), 255, [0, 1]),
        (np.where(LABELLED_MASK, 7.0 * MASK, np.nan), "auto", [0, 7]),
        (np.ma.masked_array(MASK + 3, ~LABELLED_MASK), "auto", [3, 4]),
    ],
)
def test_each_way_to_leave_pixels_unlabelled_gives_the_same_model(mask, unlabelled, classes):
    model = make_small_classifier(unlabelled=unlabelled).fit([IMAGE], [mask])
    assert model.classes_.tolist() == classes
    assert model.class_counts_.tolist() == np.bincount(MASK[LABELLED_MASK]).tolist()
    expected = make_small_classifier().fit([IMAGE], [make_strokes(MASK)]).predict([TEST_IMAGE])
    np.testing.assert_array_equal(model.predict([TEST_IMAGE]), np.take(classes, expected))


def test_zero_is_a_class_only_where_that_is_clear():
    sparse_mask = np.where(LABELLED_MASK, MASK + 1, 0)
    with pytest.raises(ValueError, match=r"unlabelled=0 .* unlabelled=None"):
        make_small_classifier().fit([IMAGE], [sparse_mask])
    with pytest.raises(ValueError, match="unlabelled=0"):
        make_small_classifier().fit([IMAGE, IMAGE], [sparse_mask, np.full_like(sparse_mask, -1)])
    assert make_small_classifier(unlabelled=None).fit([IMAGE], [sparse_mask]).classes_.tolist() == [
        0,
        1,
        2,
    ]
    assert make_small_classifier().fit([IMAGE], [255 * MASK]).classes_.tolist() == [0, 255]


@pytest.mark.parametrize(
    ("options", "images", "masks", "message"),
    [
        ({}, [IMAGE], None, "needs masks"),
        ({}, [IMAGE], [MASK, MASK], "1 images but 2 masks"),
        ({}, [IMAGE], [MASK.T], r"\(70, 90, 3\), but its mask, Mask 0, has \(90, 70, 1\)"),
        ({}, [IMAGE], [IMAGE], "one channel of class numbers"),
        ({}, [IMAGE], [MASK.astype(str)], "integer arrays"),
        ({}, IMAGE[None], MASK, r"in lists: \[image\], \[mask\]"),
        ({}, [IMAGE], [MASK / 2], "Mask 0 contains 0.5"),
        ({}, [IMAGE], [np.arange(6300).reshape(70, 90)], "not each object"),
        ({}, [IMAGE], [MASK - 5], "At least 2 classes"),
        ({"unlabelled": 0}, [IMAGE], [MASK], "background too"),
        ({"unlabelled": "zero"}, [IMAGE], [MASK], "unlabelled must be"),
        ({}, IMAGE, MASK, r"X\[None\]"),
        ({}, [np.where(IMAGE > 150, np.nan, IMAGE)], [MASK], "nodata"),
        ({"nodata": 0}, [0 * IMAGE], [MASK], "Every pixel"),
        ({"class_weight": {0: 2}}, [IMAGE], [MASK], "class_weight must be"),
        ({"class_names": ["a", "b"]}, [IMAGE], [MASK], "class_names must be a dict"),
        ({"n_scales": 0}, [IMAGE], [MASK], "n_scales"),
        ({"head": Ridge()}, [IMAGE], [MASK], "head must be a classifier"),
        ({"features": ThresholdEncoder()}, [IMAGE], [MASK], "features must be"),
        ({"features": FrozenEstimator(make_filters())}, [IMAGE], [MASK], "frozen"),
        ({"features": make_filters(nodata=0)}, [IMAGE], [MASK], "takes nodata"),
        ({"features": make_pipeline(make_filters(), MeanPooler())}, [IMAGE], [MASK], "give a map"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(options, images, masks, message):
    with pytest.raises(ValueError, match=message):
        make_small_classifier(**options).fit(images, masks)


def test_mask_files_must_not_be_converted(tmp_path):
    for name, pixels in (("image", IMAGE), ("mask", 2 * MASK.astype(np.uint8))):
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")

    def open_files(**read_options):
        return (
            ImageFiles([tmp_path / f"{name}.png"], **read_options) for name in ("image", "mask")
        )

    expected = make_small_classifier().fit([IMAGE], [2 * MASK]).predict([TEST_IMAGE])
    np.testing.assert_array_equal(
        make_small_classifier().fit(*open_files()).predict([TEST_IMAGE]), expected
    )
    for read_options in ({"size": 50}, {"dtype": "uint16"}):
        with pytest.raises(ValueError, match="changes its class numbers"):
            make_small_classifier().fit(*open_files(**read_options))


def test_incompatible_images_are_rejected(model):
    with pytest.raises(NotFittedError):
        PixelClassifier().predict([IMAGE])
    with pytest.raises(ValueError, match="same channels"):
        model.predict([IMAGE[..., 0]])
    with pytest.raises(ValueError, match="Scale it as the training images were"):
        model.predict([IMAGE / 255])
    unchecked = copy.copy(model).set_params(check_values=False)
    assert unchecked.predict([IMAGE / 255]).shape == (1, 70, 90)
    with pytest.raises(ValueError, match="nodata"):
        unchecked.predict([np.where(IMAGE > 150, -3e38, IMAGE)])
    with pytest.raises(ValueError, match="nodata"):
        model.predict([np.where(IMAGE > 150, -9999.0, IMAGE)])
    with pytest.raises(ValueError, match="write_map"):
        model.predict(np.broadcast_to(IMAGE[0, 0], (1, 10**6, 10**6, 3)))


def make_field_mask(count, repeats):
    """Return a mask of squares, in which each of `count` labels occurs `repeats` times."""
    numbers = np.zeros(7 * 9, int)
    numbers[: count * repeats] = np.tile(np.arange(1, count + 1), repeats)
    return np.kron(numbers.reshape(7, 9), np.pad(np.ones((8, 8), int), 1))


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([zoom(np.uint8(255 * MASK[::2, ::2]), 2, order=1)] * 2, "only on edges"),
        ([MASK, 255 * MASK], "1 and others 255"),
    ],
)
def test_suspicious_labels_log_a_warning(masks, message, caplog):
    make_small_classifier(unlabelled=None, check_values=False).fit([IMAGE] * 2, masks)
    assert not caplog.text
    model = make_small_classifier(unlabelled=None).fit([IMAGE] * 2, masks)
    assert message in caplog.text
    assert model.classes_.tolist() == np.unique(masks).tolist()


@pytest.mark.parametrize(
    "mask",
    [
        make_field_mask(25, 2),
        make_field_mask(25, 1),
        np.indices(MASK.shape)[1] // 10,
        np.where(np.indices(MASK.shape)[0] < 9, 255, MASK),
    ],
    ids=["many crops", "one field of each", "ordered bands", "1 beside 255"],
)
def test_unusual_classes_are_accepted_without_a_warning(mask, caplog):
    assert len(make_small_classifier(unlabelled=None).fit([IMAGE], [mask]).classes_) == len(
        np.unique(mask)
    )
    assert not caplog.text


def test_masks_with_one_region_for_each_class_are_accepted(caplog):
    rows, columns = np.mgrid[:30, :30]
    mask = rows // 6 * 5 + columns // 6 + 1
    images = [np.random.default_rng(seed).normal(mask) for seed in range(3)]
    assert make_small_classifier(unlabelled=None).fit(images, [mask] * 3).classes_.tolist() == list(
        range(1, 26)
    )
    assert not caplog.text


@pytest.mark.parametrize(("class_weight", "probability"), [(None, 0.05), ("balanced", 0.5)])
def test_subsampling_preserves_balanced_class_weights(class_weight, probability, monkeypatch):
    monkeypatch.setattr("skconv._segmentation.MAX_TRAINING_PIXELS", 600)
    rare = np.random.default_rng(0).random(MASK.shape) < 0.05
    head = LogisticRegression(alpha=1e6, class_weight=class_weight)
    model = make_small_classifier(head=head).fit([IMAGE], [rare])
    assert model.predict_proba([IMAGE])[..., 1].mean() == pytest.approx(probability, abs=0.02)


def test_many_classes_with_one_object_in_each_image_pass():
    masks = [number * make_field_mask(1, 1)[:20, :20] for number in range(1, 23)]
    assert (
        len(make_small_classifier(unlabelled=None).fit([IMAGE[:20, :20]] * 22, masks).classes_)
        == 23
    )
