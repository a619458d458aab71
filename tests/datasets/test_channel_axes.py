"""Images that declare different meanings for their channels do not mix."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image
from rasters import make_counts, write_raster

import skconv
from skconv.datasets import ImageFiles, read_planes

PLANES = make_counts(6, 12, 12, dtype="u1")


def write_stack(path, axes, *lengths, **options):
    pixels = PLANES[: np.prod(lengths)].reshape(*lengths, 12, 12)
    tifffile.imwrite(path, pixels, metadata={"axes": axes}, photometric="minisblack", **options)
    return path


def write_picture(path, mode):
    Image.fromarray(np.dstack(PLANES[:3])).convert(mode).save(path)
    return path


def fit_features(images):
    return skconv.recipes.random_features(4, random_state=0)[:-2].fit(images)


def assert_rejected(first, second, **options):
    with pytest.raises(ValueError, match="its channel axes are"):
        ImageFiles([first, second], **options)
    model = fit_features(ImageFiles([first], **options))
    with pytest.raises(ValueError, match="its channel axes are"):
        model.transform(ImageFiles([second], **model.image_form_))
    skconv.set_check_values(model, False)
    assert len(model.transform(ImageFiles([second], **model.image_form_))) == 1


@pytest.mark.parametrize("bands", [None, [0, 1]])
@pytest.mark.parametrize("axes", ["ZC", "CZ", "TZ", "CT"])
def test_stacks_of_different_axes_are_rejected(tmp_path, axes, bands):
    first = write_stack(tmp_path / "a.ome.tif", axes[0] + "YX", 3)
    second = write_stack(tmp_path / "b.tif", axes[1] + "YX", 3, imagej=True)
    assert_rejected(first, second, bands=bands)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("name", ["b.png", "b.tif", "b.jp2"])
def test_a_picture_is_not_three_focal_planes(tmp_path, name, mode):
    stack = write_stack(tmp_path / "a.ome.tif", "ZYX", 3)
    assert_rejected(stack, write_picture(tmp_path / name, mode))


def test_planes_of_two_stains_are_neither_six_stains_nor_a_file_for_each_stain(tmp_path):
    stack = write_stack(tmp_path / "a.ome.tif", "ZCYX", 3, 2)
    assert_rejected(stack, write_stack(tmp_path / "b.ome.tif", "CYX", 6))
    assert_rejected(stack, [write_stack(tmp_path / f"{n}.ome.tif", "ZYX", 3) for n in range(2)])


def test_a_model_of_single_planes_rejects_focal_planes_as_its_stains(tmp_path):
    model = fit_features(read_planes(write_stack(tmp_path / "a.ome.tif", "ZCYX", 2, 3)))
    with pytest.raises(ValueError, match="its channel axes are 'Z', but 'C'"):
        model.transform(ImageFiles([write_stack(tmp_path / "b.ome.tif", "ZYX", 3)]))


def test_stains_mix_with_colours_and_any_axis_with_unnamed_bands(tmp_path):
    tifffile.imwrite(unnamed := tmp_path / "a.tif", PLANES[:3], photometric="rgb")
    raster = write_raster(tmp_path / "b.tif", PLANES[:3], photometric="minisblack")
    stains, planes = (write_stack(tmp_path / f"{a}.ome.tif", a, 3) for a in ("CYX", "ZYX"))
    for paths in [stains, write_picture(tmp_path / "c.png", "RGB")], [planes]:
        for image in ImageFiles([*paths, unnamed, raster]):
            assert_array_equal(image, np.dstack(PLANES[:3]))


@pytest.mark.parametrize(
    ("axes", "lengths", "training_bands", "bands"),
    [("ZCYX", (3, 2), [0, 1], [2, 3]), ("ZYX", (5,), [1], [3]), ("CYX", (5,), [0, 1], [3, 4])],
)
def test_bands_may_select_the_stains_of_a_model(tmp_path, axes, lengths, training_bands, bands):
    stains = write_stack(tmp_path / "a.ome.tif", "CYX", 2)
    model = fit_features(ImageFiles([stains], bands=training_bands))
    images = ImageFiles([write_stack(tmp_path / "b.ome.tif", axes, *lengths)], bands=bands)
    assert_array_equal(model.transform(images), model.transform(np.dstack(PLANES[bands])[None]))
