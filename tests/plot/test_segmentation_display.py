"""The picture of a segmentation shows each pixel's class in its legend's colour."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.linear_model import RidgeClassifier

from skconv import ConvolutionalFeatures, PixelClassifier, ThresholdEncoder
from skconv.datasets import ImageFiles
from skconv.plot import SegmentationDisplay

MASK = np.where(np.indices((20, 30))[1] < 12, 7, 3)
IMAGE = np.random.default_rng(0).normal(20 * MASK[..., None], 3, (20, 30, 3)).astype(np.uint8)
STROKES = np.where(np.arange(20)[:, None] % 8 == 2, MASK, 0)


def fit_classifier(image=IMAGE, **options):
    features = ConvolutionalFeatures(ThresholdEncoder(4), patch_size=3, n_patches=200)
    model = PixelClassifier(features, head=RidgeClassifier(), unlabelled=0, n_scales=1, **options)
    return model.set_params(random_state=0).fit([image], [STROKES])


def draw_segmentation(model, image, **options):
    """Return the picture, and the colour of each entry of the legend."""
    display = SegmentationDisplay.from_estimator(model, image, ax=Figure().subplots(), **options)
    display.figure_.draw_without_rendering()
    legend = display.ax_.get_legend()
    entries = zip(legend.get_texts(), legend.get_patches(), strict=True)
    colours = {text.get_text(): patch.get_facecolor()[:3] for text, patch in entries}
    return display.ax_.images[0].get_array(), colours


def test_classes_tint_the_image_strokes_are_solid_and_missing_pixels_are_black():
    masked_image = np.ma.masked_array(IMAGE)
    masked_image[4:8, 20:25, 1] = np.ma.masked
    name = r"$\cell$"  # not a formula
    picture, colours = draw_segmentation(
        fit_classifier(), masked_image, mask=STROKES, names={7: name}, alpha=0.25
    )
    assert list(colours) == ["3", name]
    solid = np.where(MASK[..., None] == 7, colours[name], colours["3"])
    expected = np.where(STROKES[..., None], solid, 0.25 * solid + 0.75 * IMAGE / 255)
    expected[4:8, 20:25] = 0
    assert_allclose(picture, expected, atol=1e-6)


def test_channels_may_come_first():
    channels_first = np.moveaxis(IMAGE, 2, 0)
    assert_allclose(
        draw_segmentation(fit_classifier(channels_first, channel_axis=1), channels_first)[0],
        draw_segmentation(fit_classifier(), IMAGE)[0],
    )


def test_many_classes_each_get_a_colour():
    classes = np.arange(30)[None]
    display = SegmentationDisplay(np.zeros((1, 30, 3)), classes, [*map(str, classes[0])], alpha=1)
    picture = display.plot(Figure().subplots()).ax_.images[0].get_array()
    assert len(np.unique(picture[0], axis=0)) == 30


def test_invalid_arguments_are_rejected_with_their_cause():
    model = fit_classifier()
    for estimator, image, options, message in [
        (RidgeClassifier(), IMAGE, {}, "Expected a PixelClassifier"),
        (model, IMAGE[None], {}, "one image"),
        (model, IMAGE, {"mask": 2 * STROKES}, r"contains 6, but the classes are \[3, 7\]"),
        (model, IMAGE, {"alpha": 2}, "alpha"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw_segmentation(estimator, image, **options)


def test_an_image_files_of_length_one_is_accepted(tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    model = fit_classifier(image := ImageFiles([tmp_path / "a.png"]))
    assert_allclose(draw_segmentation(model, image)[0], draw_segmentation(model, IMAGE)[0])
