"""A mask gives the numbers that were saved, in the place of its image's pixels."""

import itertools
import pickle

import numpy as np
import pytest
import tifffile
import xarray
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image
from rasterio import Affine
from rasters import make_counts, write_raster

from skconv import PixelClassifier
from skconv.datasets import ImageFiles, read_masks

MASK = make_counts(12, 14, high=3, dtype="u1")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["m.png", "m.tif", "m.bmp"])
def test_a_palette_mask_gives_its_numbers(name):
    image = Image.fromarray(MASK)
    image.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
    image.save(name)
    assert_array_equal(read_masks([name]), [MASK])


@pytest.mark.parametrize("name", ["m.png", "m.tif"])
def test_transparent_pixels_have_no_label(name):
    Image.fromarray(np.dstack([MASK, MASK, MASK, 255 * (MASK > 0)]).astype("u1")).save(name)
    assert read_masks([name])[0].tolist() == np.ma.masked_equal(MASK, 0).tolist()


def test_a_mask_that_shows_0_as_white_keeps_its_numbers():
    tifffile.imwrite("grey.tif", MASK, photometric="miniswhite")
    tifffile.imwrite("bool.tif", MASK > 0)
    assert_array_equal(read_masks(["grey.tif", "bool.tif"]), [MASK, 255 * (MASK > 0)])
    with pytest.raises(ValueError, match="read_masks"):
        PixelClassifier().fit([MASK], ImageFiles(["grey.tif"]))


@pytest.mark.parametrize("name", ["m.png", "m.tif"])
@pytest.mark.parametrize("orientation", [3, 6])
def test_a_mask_is_turned_upright_as_its_image_is(name, orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Image.fromarray(MASK).save(name, exif=exif)
    assert_array_equal(read_masks([name]), [np.rot90(MASK, 2 if orientation == 3 else -1)])


@pytest.mark.parametrize("count", [2, 3, 5])
def test_several_pages_or_bands_are_refused(count):
    planes = np.stack([MASK] * count)
    tifffile.imwrite("pages.tif", planes, imagej=True, metadata={"axes": "CYX"})
    write_raster("bands.tif", planes, photometric="minisblack")
    for name in "pages.tif", "bands.tif":
        with pytest.raises(ValueError, match=f"{name}: it has {count} bands or pages"):
            read_masks([name])


def test_a_mask_on_another_grid_is_refused():
    write_raster("image.tif", MASK[None])
    write_raster("mask.tif", MASK[None], transform=Affine(30, 0, 500_000, 0, -30, 4_000_000))
    image, mask = ImageFiles(["image.tif"]), ImageFiles(["mask.tif"])
    read = read_masks(["mask.tif"])
    in_a_worker = pickle.loads(pickle.dumps(read))
    assert_array_equal(in_a_worker, [MASK])
    for X, y in itertools.product([image, [image]], [mask, [mask], read, in_a_worker]):
        with pytest.raises(ValueError, match="different extents"):
            PixelClassifier().fit(X, y)
    image = xarray.DataArray(MASK, {"y": -np.arange(12), "x": np.arange(14)})
    with pytest.raises(ValueError, match="different extents"):
        PixelClassifier().fit([image], [image.sortby("y")])


def test_a_mask_whose_numbers_would_change_is_refused():
    tifffile.imwrite("lossy.tif", 255 * (MASK > 0).astype("u1"), compression="jpeg")
    tifffile.imwrite("deep.tif", np.dstack([MASK] * 3).astype("u2"), photometric="rgb")
    Image.fromarray(MASK).save(
        "frames.gif", append_images=[Image.fromarray(MASK + 1)], save_all=True
    )
    for name, cause in ("lossy.tif", "JPEG"), ("deep.tif", "16-bit"), ("frames.gif", "animated"):
        with pytest.raises(ValueError, match=cause):
            read_masks([name])


@pytest.mark.parametrize(
    "place", [{"crs": "EPSG:32633+5773"}, {"crs": None, "transform": Affine(1, 0, 0, 0, -1, 0)}]
)
def test_a_mask_may_name_its_system_otherwise_or_have_a_stand_in(place):
    image, mask = write_raster("a.tif", MASK[None]), write_raster("b.tif", MASK[None], **place)
    with pytest.raises(ValueError, match="0 may mean"):  # the check that comes next
        PixelClassifier().fit(ImageFiles([image]), ImageFiles([mask]))


@pytest.mark.parametrize("ending", ["png", "tif"])
def test_masks_whose_palettes_swap_two_colours_are_refused(ending):
    red, green = [255, 0, 0], [0, 255, 0]
    for name, colours in {"a": red + green, "b": red + green, "c": green + red}.items():
        picture = Image.fromarray(MASK)
        picture.putpalette([0, 0, 0, *colours])
        picture.save(f"{name}.{ending}")
    assert_array_equal(read_masks([f"a.{ending}", f"b.{ending}"]), [MASK, MASK])
    with pytest.raises(ValueError, match=rf"c\.{ending}: its class 1 has another colour"):
        read_masks([f"a.{ending}", f"c.{ending}"])


def test_a_palettes_transparent_index_has_no_label_unless_it_is_0():
    image = Image.fromarray(MASK)
    image.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
    image.save("two.png", transparency=2)
    image.save("zero.png", transparency=0)
    two, zero = read_masks(["two.png", "zero.png"])
    assert two.tolist() == np.ma.masked_equal(MASK, 2).tolist()
    assert zero.tolist() == MASK.tolist()


@pytest.mark.parametrize("read", [read_masks, ImageFiles])
def test_a_fill_value_may_not_hide_the_background(read):
    paths = [write_raster("mask.tif", MASK[None], nodata=0)]
    with pytest.raises(ValueError, match="declares 0 as missing"):
        PixelClassifier(unlabelled=None).fit([MASK], read(paths))
