"""PixelClassifier: groups, held-out scores, class weights and warm starts."""

import pickle

import numpy as np
import pytest
from scipy import ndimage
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import adjusted_rand_score, recall_score
from sklearn.neighbors import KNeighborsClassifier

import skconv
from skconv import ConvolutionalFeatures, PixelClassifier, ThresholdEncoder
from skconv._engine.tiling import split_into_images
from skconv._images.inputs import as_image_groups
from skconv._segmentation import cache, ensemble, groups
from skconv._segmentation.masks import LabelledPixels


def make_classifier(**options):
    features = ConvolutionalFeatures(ThresholdEncoder(4), patch_size=3, n_patches=200)
    return PixelClassifier(features, **{"n_scales": 2, "random_state": 0, **options})


def make_scene(seed, channels=3, noise_std=10):
    """Return an image of three vertical bands that differ in colour, and its mask."""
    true_mask = np.indices((80, 90))[1] // 30 + 1
    colours = np.random.default_rng(0).uniform(50, 200, (4, channels))
    return np.random.default_rng(seed).normal(colours[true_mask], noise_std), true_mask


def draw_strokes(stroke_counts):
    """Return strokes of 20 pixels in each band of `make_scene`."""
    strokes = np.full((80, 90), -1)
    for band, count in enumerate(stroke_counts):
        strokes[5 : 12 * count : 12, 30 * band + 5 : 30 * band + 25] = band + 1
    return strokes


IMAGE, MASK = make_scene(1)
TEST_IMAGE, _ = make_scene(2)


def find_groups(masks):
    """Return the default groups of all labelled pixels, and their coordinates."""
    classes, labels = np.unique(masks[masks >= 0], return_inverse=True)
    sample = LabelledPixels(np.argwhere(masks >= 0).T, labels)
    views = split_into_images(as_image_groups(masks))
    return groups.find_default_groups(views, None, classes, sample), sample.coordinates


def test_default_groups_are_the_connected_regions_of_each_class(monkeypatch):
    monkeypatch.setattr("skconv._segmentation.masks.TILE_SIZE", 32)
    cells = np.random.default_rng(0).choice([-1, 1, 2], (2, 20, 25), p=[0.8, 0.1, 0.1])
    masks = np.kron(cells, np.ones((groups.CELL_SIZE,) * 2, int))
    in_plane = np.pad(np.ones((1, 3, 3)), [(1, 1), (0, 0), (0, 0)])
    expected = ndimage.label(masks == 1, in_plane)[0] - ndimage.label(masks == 2, in_plane)[0]
    assert adjusted_rand_score(expected[masks >= 0], find_groups(masks)[0]) == 1


def test_a_stroke_with_small_gaps_is_one_group():
    strokes = draw_strokes([2, 1, 1])
    strokes[:, ::3] = -1
    assert len(np.unique(find_groups(strokes[None])[0])) == 4


@pytest.mark.parametrize(("image_count", "side"), [(1, 3), (2, 2), (6, 1)])
def test_dense_masks_are_split_into_blocks(image_count, side):
    actual, (indices, rows, columns) = find_groups(np.stack([MASK[:60]] * image_count))
    expected = 100 * indices + 10 * (rows // (60 // side)) + columns // (90 // side)
    assert adjusted_rand_score(expected, actual) == 1


@pytest.mark.parametrize("head", [None, RidgeClassifier()])
def test_a_class_with_one_stroke_is_learned_but_not_tested(head):
    model = make_classifier(head=head).fit([IMAGE], [draw_strokes([4, 1, 2])])
    assert model.group_counts_.tolist() == [4, 1, 2]
    np.testing.assert_allclose(model.held_out_confusion_, np.diag([80, 0, 40]))
    assert recall_score(MASK.ravel(), model.predict([TEST_IMAGE]).ravel(), average=None).min() > 0.9


def test_one_stroke_of_every_class_is_enough():
    model = make_classifier().fit([IMAGE], [draw_strokes([1, 1, 1])])
    assert not model.held_out_confusion_.any()
    assert model.score([TEST_IMAGE], [MASK]) > 0.95


@pytest.mark.slow
def test_strokes_with_arbitrary_labels_get_a_low_score_and_confidence():
    rng = np.random.default_rng(0)
    image = ndimage.gaussian_filter(rng.normal(size=(200, 200, 6)), 5, axes=(0, 1))
    strokes = np.full((200, 200), -1)
    strokes[10::20] = np.kron(rng.integers(1, 3, (10, 10)), np.arange(20) < 6) * 2 - 1
    model = make_classifier().fit([image], [strokes])
    assert model.score([image], [strokes]) > 0.75
    assert model.held_out_confusion_.trace() / model.class_counts_.sum() < 0.62
    assert model.predict_proba([image]).max(axis=3).mean() < 0.65


def test_the_mixture_weights_are_recovered_from_held_out_labels():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([0.3] * 4, (3, 20_000)).transpose(0, 2, 1)
    true_weights = [0.1, 0.7, 0.2]
    mixture = np.tensordot(true_weights, probabilities, 1)
    labels = rng.multinomial(1, mixture.T).argmax(axis=1)
    weights = ensemble._fit_weights(probabilities, labels, evidence=1000)
    np.testing.assert_allclose(weights, true_weights, atol=0.02)
    exponent = ensemble._fit_inverse_temperature(mixture**2, labels, np.full(4, 0.25), 1000)
    assert exponent == pytest.approx(0.5, abs=0.02)


def test_held_out_groups_favour_context_where_only_texture_differs():
    rng = np.random.default_rng(0)
    true_mask = np.indices((256, 256))[1] // 128
    stripes = np.sin(np.where(true_mask, *np.indices((256, 256))) + rng.uniform(0, 6))
    strokes = np.where(rng.random((256, 256)) < 0.005, true_mask, -1)
    model = make_classifier().fit([stripes + rng.normal(0, 0.1, stripes.shape)], [strokes])
    assert model.build_segmenter().head.weights[-1] > 1.2 * ensemble.PRIOR_WEIGHTS[-1]
    assert model.score([stripes + rng.normal(0, 0.1, stripes.shape)], [true_mask]) > 0.95


def test_given_groups_span_images():
    """The labels of the second image contradict those of the first."""
    strokes = draw_strokes([3, 3, 0])
    masks = [strokes, np.where(strokes > 0, 3 - strokes, -1)] * 2
    model = make_classifier(head=RidgeClassifier())
    model.fit([IMAGE] * 4, masks, groups=[np.full_like(MASK, group) for group in (0, -7, 0, -7)])
    assert model.group_counts_.tolist() == [2, 2]
    np.testing.assert_allclose(model.held_out_confusion_, [[0, 240], [240, 0]])


@pytest.mark.parametrize(
    ("group_masks", "message"),
    [
        ([1], "groups must have an integer mask"),
        ([MASK.T], "groups must have an integer mask"),
        ([MASK / 2], "none at row 5, column 5 of image 0"),
        ([np.ma.masked_equal(MASK, 2)], "none at row 5, column 35 of image 0"),
    ],
)
def test_invalid_groups_are_rejected(group_masks, message):
    with pytest.raises(ValueError, match=message):
        make_classifier().fit([IMAGE], [draw_strokes([2, 2, 2])], groups=group_masks)


def test_the_confusion_matrix_counts_all_labelled_pixels(monkeypatch):
    monkeypatch.setattr("skconv._segmentation.MAX_TRAINING_PIXELS", 300)
    head = DummyClassifier(strategy="constant", constant=1)
    model = make_classifier(head=head).fit([IMAGE], [np.minimum(MASK.T[:80, :1] + MASK, 3)])
    np.testing.assert_allclose(model.held_out_confusion_[:, 1], model.class_counts_)


def test_a_head_that_needs_all_pixels_is_fitted_but_not_tested(caplog):
    model = make_classifier(head=KNeighborsClassifier(70)).fit([IMAGE], [draw_strokes([2, 2, 0])])
    assert "n_neighbors" in caplog.text
    assert model.held_out_confusion_.trace() < model.class_counts_.sum()


@pytest.mark.parametrize("head", [None, LogisticRegression()])
@pytest.mark.parametrize(("class_weight", "expected"), [(None, 0.1), ("balanced", 0.5)])
def test_class_weight_sets_the_prior_of_dense_masks(head, class_weight, expected):
    rare = np.random.default_rng(0).random((1, 60, 60)) < 0.1
    constant_image = np.full((1, 60, 60), 7)
    model = make_classifier(head=head, class_weight=class_weight).fit(constant_image, rare)
    assert model.predict_proba(constant_image)[..., 1] == pytest.approx(expected, abs=0.03)


def test_a_thin_class_with_few_labels_is_found():
    is_line = np.indices(MASK.shape)[0] % 12 == 11
    strokes = draw_strokes([6, 6, 6])
    strokes[11, 10:16] = strokes[35, 40:46] = strokes[59, 70:76] = 4
    train, test = (image + 40 * is_line[..., None] for image in (IMAGE, TEST_IMAGE))
    is_found = make_classifier().fit([train], [strokes]).predict([test])[0] == 4
    assert is_found[is_line].mean() > 0.85
    assert is_found[~is_line].mean() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("channels", [3, 20])
def test_a_saturated_spot_does_not_change_the_scale(channels):
    (image, _), (test_image, _) = (make_scene(seed, channels) for seed in (1, 2))
    saturated_image = image.copy()
    saturated_image[64:76, 40:52] = 65535
    clean, saturated = (
        make_classifier().fit([x], [draw_strokes([3, 3, 3])]) for x in (image, saturated_image)
    )
    norms = (np.linalg.norm(model._normalization["projection"]) for model in (clean, saturated))
    assert next(norms) == pytest.approx(next(norms), rel=0.05)
    assert saturated.score([test_image], [MASK]) > 0.95


def test_class_names_are_stored(tmp_path, short_training):
    model = make_classifier(class_names={1: "water", 3: "forest", 9: "unused"})
    skconv.save(model.fit([IMAGE], [draw_strokes([2, 2, 2])]), tmp_path / "model.skops")
    assert skconv.load(tmp_path / "model.skops").class_names_ == ["water", "2", "forest"]


def test_a_warm_start_keeps_the_filters_and_learns_a_new_class(short_training, monkeypatch):
    model = make_classifier(warm_start=True).fit([IMAGE], [draw_strokes([3, 3, 0])])
    filters, extract, pixel_counts = model.features_, cache.extract_labelled_features, []

    def record_extraction(extractor, images, coordinates, *arguments):
        pixel_counts.append(coordinates.shape[1])
        return extract(extractor, images, coordinates, *arguments)

    monkeypatch.setattr(cache, "extract_labelled_features", record_extraction)
    model.fit([IMAGE], [draw_strokes([3, 3, 1])])
    assert model.features_ is filters
    assert pixel_counts == [20]
    assert model.score([TEST_IMAGE], [MASK]) > 0.95
    assert model.set_params(warm_start=False).fit([IMAGE], [MASK]).features_ is not filters


@pytest.mark.parametrize("change", ["none", "pixels", "order"])
def test_a_warm_start_gives_the_same_model_without_its_cache(change):
    images, masks = [IMAGE.copy(), TEST_IMAGE], [draw_strokes([3, 2, 1]), draw_strokes([1, 2, 3])]
    model = make_classifier(head=LogisticRegression(), warm_start=True).fit(images, masks)
    restored = pickle.loads(pickle.dumps(model))
    assert restored._feature_cache is None
    if change == "pixels":
        images[0][6:10] = 0  # beside a stroke
    if change == "order":
        images.reverse()
    actual, expected = (m.fit(images, masks).head_["scale"] for m in (model, restored))
    np.testing.assert_allclose(actual.mean_, expected.mean_, atol=1e-5)


def test_a_warm_start_rejects_other_channels_and_scales():
    model = make_classifier(head=RidgeClassifier(), warm_start=True).fit([IMAGE], [MASK])
    with pytest.raises(ValueError, match="channels"):
        model.fit([IMAGE[..., :2]], [MASK])
    with pytest.raises(ValueError, match="warm_start=False"):
        model.set_params(n_scales=3).fit([IMAGE], [MASK])
