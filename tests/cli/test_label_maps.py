"""Maps of labels that serve as masks, and stacks that are fitted and mapped plane by plane."""

import warnings
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from shell import get_error, get_output, make_image, write_image

import skconv
from skconv.cli._pixel_scores import report_held_out_scores
from skconv.datasets import ImageFiles, read_masks, read_planes

NAMES = {0: "water", 1: "forêt & <bois>", 2: "town"}
GRID = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)}
LABELS = np.tile(np.arange(48) // 16, (32, 1))
STROKES = np.where(np.arange(48) % 16 == 8, LABELS, -1)


def make_pixels(seed=0, labels=LABELS):
    return (60 * labels + np.random.default_rng(seed).integers(10, 30, labels.shape)).astype("u1")


def fit_model(mask=STROKES, **parameters):
    return skconv.PixelClassifier(n_scales=1, random_state=0, **parameters).fit(
        [make_pixels()], [mask]
    )


def write_stack(path, pixels, axes, **metadata):
    Path(path).parent.mkdir(exist_ok=True)
    metadata["axes"] = axes
    tifffile.imwrite(path, pixels, imagej=True, resolution=(4, 4), metadata=metadata)


def test_a_corrected_map_of_labels_is_a_mask():
    pixels = make_pixels()
    pixels[:2] = 0
    with rasterio.open(
        "scene.tif", "w", "GTiff", 48, 32, 1, dtype="uint8", nodata=0, **GRID
    ) as file:
        file.write(pixels, 1)
    skconv.save(model := fit_model(class_names=NAMES), "first.skops")
    command = "map", "first.skops", "scene.tif", "-o", "labels.tif", "--labels-only"
    assert "0 = water" in get_output(*command)
    with rasterio.open("labels.tif", "r+") as file:
        assert (file.dtypes, file.nodata) == (("uint8",), 255)
        assert (file.crs, file.transform) == (GRID["crs"], GRID["transform"])
        assert {label: file.tags()[f"class_{label}"] for label in NAMES} == NAMES
        assert len({file.colormap(1)[label] for label in NAMES}) == 3
        assert (
            file.read(1, masked=True).tolist()
            == model.predict(ImageFiles(["scene.tif"]))[0].tolist()
        )
        file.write(np.where(pixels, LABELS, 255).astype("u1"), 1)
    assert read_masks(["labels.tif"])[0].tolist() == np.ma.array(LABELS, mask=pixels == 0).tolist()
    assert "may have been corrected" in get_error(*command)

    stdout = get_output("fit", "scene.tif", "--masks", "labels.tif", "-o", "second.skops")
    assert f"Class 0 ({NAMES[0]}): 480 labelled pixels" in stdout
    refitted = skconv.load("second.skops")
    assert dict(zip(refitted.classes_, refitted.class_names_, strict=True)) == NAMES
    assert refitted.class_counts_.tolist() == [30 * 16] * 3
    score = "score", "first.skops", "scene.tif", "--masks", "labels.tif"
    assert "1,440 labelled pixels" in get_output(*score)
    with rasterio.open("labels.tif", "r+") as file:
        file.update_tags(class_0="town")
    assert "Class 0 is 'town'" in get_error(*score)

    skconv.write_map(refitted, "scene.tif", "map.tif", all_classes=True)
    with rasterio.open("map.tif") as file:
        assert file.descriptions[2:] == tuple(f"probability of {name}" for name in NAMES.values())
        assert file.tags()["class_2"] == "town"


@pytest.mark.parametrize(
    ("label", "dtype", "nodata"), [(255, "u1", 254), (311, "u2", 65535), (70_000, "i4", -1)]
)
def test_labels_keep_their_numbers_and_the_pixel_size(label, dtype, nodata):
    model = fit_model(np.where(STROKES == 2, label, STROKES))
    write_stack("cells.tif", make_pixels(), "YX", unit="um")
    skconv.write_map(model, "cells.tif", "labels.tif", labels_only=True)
    with tifffile.TiffFile("labels.tif") as file:
        assert (file.pages[0].dtype, file.pages[0].nodata) == (dtype, nodata)
        assert (file.pages[0].resolution, file.imagej_metadata["unit"]) == ((4, 4), "micron")
    assert_array_equal(read_masks(["labels.tif"]), model.predict([make_pixels()]))


def test_a_map_of_labels_is_read_beyond_pillows_limit(monkeypatch):
    skconv.write_map(model := fit_model(), make_pixels(), "labels.tif", labels_only=True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", LABELS.size - 1)
    with warnings.catch_warnings(action="error"):
        assert_array_equal(read_masks(["labels.tif"]), model.predict([make_pixels()]))


def test_a_model_of_whole_images_writes_labels(model):
    tiles = [make_image(10), make_image(70), np.full_like(make_image(10), 255)]
    write_image(Path("scene.png"), np.hstack(tiles))
    command = "map", model, "scene.png", "-o", "labels.tif", "--labels-only", "--nodata", 255
    assert "--all-classes" in get_error(*command, "--all-classes")
    get_output(*command)
    assert read_masks(["labels.tif"])[0].tolist() == [[0, 1, None]]


def test_stacks_are_fitted_scored_and_mapped_plane_by_plane():
    labels = np.stack([np.roll(LABELS, 16 * index, axis=1) for index in range(6)])
    pixels = np.stack([make_pixels(0, labels), make_pixels(1, labels)], axis=1)
    mask = np.where(STROKES >= 0, labels + 1, 0).astype("u1")
    mask[1] = 0
    write_stack("images/a.tif", pixels.reshape(2, 3, 2, 32, 48), "TZCYX", unit="um")
    write_stack("masks/a.tif", mask.reshape(2, 3, 32, 48), "TZYX")
    write_stack("images/b.tif", pixels[:2], "ZCYX", unit="um")
    fit = "fit", "images", "--masks", "masks", "--unlabelled", 0, "-o", "m.skops"
    assert "2 more have no mask" in get_output(*fit)
    model = skconv.load("m.skops")
    assert model.class_counts_.tolist() == [5 * 32] * 3
    assert "480 labelled pixels" in get_output("score", "m.skops", "images", "--masks", "masks")

    planes = list(np.moveaxis(pixels, 1, 3))
    get_output("map", "m.skops", "images", "-o", "labels", "--labels-only")
    with tifffile.TiffFile("labels/a.tif") as file:
        assert (file.series[0].axes, file.series[0].shape) == ("TZYX", (2, 3, 32, 48))
        predicted = file.asarray().reshape(labels.shape)
    assert_array_equal(predicted, model.predict(planes))
    assert np.mean(predicted == labels + 1) > 0.85
    assert ImageFiles(["labels/a.tif"]).get_metadata(0).calibrated_pixel_size == pytest.approx(
        2.5e-7
    )
    for _ in range(2):  # a map replaces an older one
        get_output("map", "m.skops", "images/b.tif", "-o", "map.tif", "--all-classes")
    probabilities = np.moveaxis(tifffile.imread("map.tif")[:, 2:], 1, 3)
    assert_allclose(probabilities, model.predict_proba(planes[:2]), atol=1e-5)

    assert "--z" in get_error(*fit, "--z", "max")
    write_stack("masks/b.tif", mask, "ZYX")
    assert "has 6 planes" in get_error(*fit)


def test_a_stack_of_labels_keeps_its_names_and_missing_pixels():
    pixels = np.stack([make_pixels(seed) for seed in range(5)])
    pixels[2, :4] = 0
    tifffile.imwrite("stack.tif", pixels)
    tifffile.imwrite("mask.tif", np.stack([STROKES] * 5).astype("i1"))
    model = skconv.PixelClassifier(n_scales=1, class_names=NAMES, nodata=0, random_state=0)
    model.fit(read_planes("stack.tif"), read_masks(["mask.tif"])[0])
    skconv.write_map(model, "stack.tif", "labels.tif", labels_only=True)
    assert_array_equal(read_masks(["labels.tif"])[0].mask, pixels == 0)
    get_output("fit", "stack.tif", "--masks", "labels.tif", "-o", "m.skops")
    assert skconv.load("m.skops").class_names_ == list(NAMES.values())


def test_a_stack_with_one_mask_has_its_planes_as_channels():
    write_stack("stack.tif", np.stack([make_pixels(0), make_pixels(1)]), "ZYX")
    tifffile.imwrite("mask.tif", STROKES.astype("i1"))
    assert "2 channel(s)" in get_output("fit", "stack.tif", "--masks", "mask.tif", "-o", "m.skops")
    get_output("map", "m.skops", "stack.tif", "-o", "labels.tif", "--labels-only")
    assert tifffile.imread("labels.tif").shape == LABELS.shape


def test_rounding_keeps_the_total_of_the_held_out_counts(capsys):
    model = skconv.PixelClassifier()
    model.classes_, model.held_out_confusion_ = np.arange(3), np.full((3, 3), 10 / 3)
    report_held_out_scores(model, Namespace(report=None, output=Path("m.skops"), directory="set"))
    assert "with 30 labelled pixels" in capsys.readouterr().out
