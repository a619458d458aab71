"""Microscopy stacks follow the axes and series that their files name, or are rejected."""

import contextlib
import itertools
import json

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasters import assert_same, make_counts, write_raster

from skconv.datasets import ImageFiles

STACK = make_counts(3, 2, 10, 12, high=4000)  # Z, C, Y, X
PLANES = np.dstack([STACK[z, c] for z in range(3) for c in range(2)])
BRIGHTEST = np.dstack(STACK.max(axis=0))


def read(path, **options):
    return ImageFiles([path], **options)[0]


def write(path, pixels, axes=None, **options):
    metadata = {"axes": axes} if axes else {}
    tifffile.imwrite(path, pixels, metadata=metadata, **{"photometric": "minisblack", **options})
    return path


def write_as_bio_formats(directory, file_of, n_images=1):
    """Write `STACK` for each image, with each plane in the file `file_of(image, z, c)`."""
    files, images = {}, ""
    for image in range(n_images):
        planes = ""
        for c, z in itertools.product(range(2), range(3)):
            pages = files.setdefault(name := file_of(image, z, c), [])
            planes += (
                f'<TiffData FirstC="{c}" FirstT="0" FirstZ="{z}" IFD="{len(pages)}" PlaneCount="1">'
                f'<UUID FileName="{name}">urn:uuid:{name}</UUID></TiffData>'
            )
            pages.append(STACK[z, c] + image)
        images += (
            f'<Image ID="Image:{image}"><Pixels DimensionOrder="XYZCT" Type="uint16" SizeC="2" '
            f'SizeT="1" SizeX="12" SizeY="10" SizeZ="3">{planes}</Pixels></Image>'
        )
    for name, pages in files.items():
        xml = (
            '<?xml version="1.0" encoding="UTF-8"?><OME UUID="urn:uuid:' + name + '" '
            f'xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">{images}</OME>'
        )
        options = {"description": xml, "metadata": None, "photometric": "minisblack"}
        tifffile.imwrite(directory / name, np.stack(pages), software="OME Bio-Formats", **options)
    return [directory / name for name in files]


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("ZCYX", {"ome": True}),
        ("CZYX", {"ome": True}),
        ("ZCYX", {"imagej": True}),
        ("ZCYX", {"imagej": True, "truncate": True}),
        ("CZYX", {}),
        ("ZYXC", {}),
        ("ZYXC", {"planarconfig": "contig"}),
        ("XYCZ", {}),
    ],
)
def test_every_order_of_named_axes_gives_one_image(tmp_path, axes, options):
    path = write(tmp_path / "a.tif", np.einsum(f"ZCYX->{axes}", STACK), axes, **options)
    assert_array_equal(read(path), PLANES, strict=True)
    assert_array_equal(read(path, z="max"), BRIGHTEST, strict=True)
    mean = read(path, z="mean", bands=[1])
    assert mean.dtype == np.float32
    assert_allclose(mean[..., 0], STACK[:, 1].mean(axis=0), rtol=1e-6)


def test_the_form_is_plain_and_prepares_other_files_alike(tmp_path):
    first = write(tmp_path / "a.ome.tif", STACK, "ZCYX")
    other = write(tmp_path / "b.ome.tif", STACK[:2].swapaxes(0, 1), "CZYX")
    files = ImageFiles([first], z="mean", bands=np.array([1, 0]), nodata=np.float32(-1))
    alike = ImageFiles([other], **json.loads(json.dumps(files.form)))
    assert alike.form == files.form
    assert_allclose(alike[0], np.dstack(STACK[:2, ::-1].mean(axis=0)))


def test_a_projection_leaves_missing_pixels_out(tmp_path):
    stack = STACK.copy()
    stack[0], stack[:, :, 0] = 65535, 65535
    expected = np.ma.masked_equal(stack, 65535).mean(axis=0).transpose(1, 2, 0)
    image = read(write(tmp_path / "a.ome.tif", stack, "ZCYX"), z="mean", nodata=65535)
    assert_same(image, expected.astype(np.float32))


def test_colour_planes_and_three_focal_planes_are_told_apart(tmp_path):
    colour = make_counts(2, 10, 12, 3, dtype="u1")
    path = write(tmp_path / "a.tif", colour, "ZYXS", imagej=True, photometric="rgb")
    assert_array_equal(read(path, z="max"), colour.max(axis=0))
    for axes in ("ZYX", None):  # as tifffile stores any three planes by default
        write(path, STACK[:, 0], axes, photometric="rgb", planarconfig="separate")
        assert_array_equal(read(path, z="max"), BRIGHTEST[..., :1])
    assert_array_equal(read(write(path, STACK[0], "CYX"), z="max"), PLANES[..., :2])


@pytest.mark.parametrize("name", ["a.ome.tif", "a.tif"])
def test_pyramids_and_thumbnails_are_no_channels(tmp_path, name):
    with tifffile.TiffWriter(tmp_path / name) as file:
        file.write(STACK, subifds=1, metadata={"axes": "ZCYX"})
        file.write(STACK[..., ::2, ::2], subfiletype=1)
        file.write(
            make_counts(4, 5, 3, dtype="u1"), metadata={"Name": "thumbnail", "name": "thumbnail"}
        )
    assert_array_equal(read(tmp_path / name), PLANES)


@pytest.mark.parametrize(
    ("name", "pixels", "axes"),
    [("a.ome.tif", STACK[0], "CYX"), ("a.ome.tif", STACK[0, 0], "YX"), ("a.tif", STACK[0], "CYX")],
)
def test_positions_are_no_channels(tmp_path, name, pixels, axes):
    with tifffile.TiffWriter(tmp_path / name) as file:
        for title in ("macrophages", "labelled", "control"):
            file.write(pixels, metadata={"axes": axes, "Name": title})
    with pytest.raises(ValueError, match=r"\.tif: it holds 3 separate images"):
        read(tmp_path / name)
    with pytest.raises(ValueError, match="3 separate images"):
        read(write(tmp_path / "b.tif", STACK, "RCYX"))


def test_a_renamed_ome_file_keeps_its_axes(tmp_path):
    (path,) = write_as_bio_formats(tmp_path, lambda image, z, c: "a.ome.tif")
    assert_array_equal(read(path.rename(tmp_path / "b.tif")), PLANES)


def test_each_file_of_an_ome_set_gives_its_own_planes(tmp_path, caplog):
    wells = write_as_bio_formats(tmp_path, lambda image, z, c: f"well{image}.ome.tif", 2)
    assert_array_equal(np.asarray(ImageFiles(wells, z="max")), [BRIGHTEST, BRIGHTEST + 1])
    stains = write_as_bio_formats(tmp_path, lambda image, z, c: f"stain{c}.ome.tif")
    assert_array_equal(read(stains[1], z="max"), BRIGHTEST[..., 1:])
    assert_array_equal(read(stains, z="max"), BRIGHTEST)
    planes = write_as_bio_formats(tmp_path, lambda image, z, c: f"plane{z}{c}.ome.tif")
    assert_array_equal(read(planes[-1]), PLANES[..., -1:])
    assert not caplog.messages


def test_an_ome_file_that_lacks_a_plane_is_rejected(tmp_path):
    paths = write_as_bio_formats(tmp_path, lambda image, z, c: f"{z + c == 3}.ome.tif")
    with pytest.raises(ValueError, match="lacks some of the planes"):
        read(paths[0])


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((20, 30, 200), "YXC"),
        ((100, 64, 48), "ZYX"),
        ((9, 9, 9), "CYX"),
        ((2, 5, 9, 8), "CZYX"),
        ((8, 8, 30), "ZYX"),
        ((30, 8, 8), "YXC"),
    ],
)
def test_unnamed_axes_that_read_two_ways_must_be_stated(tmp_path, shape, axes):
    path = write(tmp_path / "a.tif", pixels := make_counts(*shape))
    with pytest.raises(ValueError, match=r"a\.tif: it does not name the axes.*axes="):
        read(path)
    named = write(tmp_path / "b.tif", pixels, axes)
    assert_array_equal(read(path, axes=axes), read(named))
    with pytest.raises(ValueError, match="does not fit"):
        read(path, axes="TZCYX")


def test_pages_from_other_writers_are_channels_or_focal_planes(tmp_path):
    pages = [Image.fromarray(plane) for plane in STACK[:, 0]]
    pages[0].save(path := tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    assert_array_equal(read(path), PLANES[..., ::2])
    assert_array_equal(read(path, z="max"), BRIGHTEST[..., :1])


def test_a_huge_imagej_stack_that_was_cut_short_is_rejected(tmp_path):
    path = write(tmp_path / "a.tif", STACK, "ZCYX", imagej=True, truncate=True)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(ValueError, match="truncated"):
        read(path)


def test_one_file_a_band_keeps_values_and_masks(tmp_path):
    Image.fromarray(first := make_counts(10, 12, dtype="u1")).save(tmp_path / "a.png")
    second = make_counts(1, 10, 12, low=-3, high=3, dtype="i2")
    paths = [tmp_path / "a.png", write_raster(tmp_path / "b.tif", second, nodata=-3)]
    files = ImageFiles([paths, paths[::-1]], band_names=[])
    expected = np.ma.masked_equal(np.dstack([first, second[0]]), -3)
    assert_same(files[0], expected)
    assert_same(files[[1]][0], expected[..., ::-1])
    assert_same(read(paths, bands=[1]), expected[..., 1:])
    with pytest.raises(ValueError, match=r"a\.png: it has 1 channel\(s\) where 2"):
        ImageFiles([paths, paths, paths[:1]])


def test_a_stains_display_colours_are_not_its_values(tmp_path):
    green = np.outer([0, 1, 0], np.arange(256) * 256).astype(np.uint16)
    pixels = make_counts(10, 12, dtype="u1")
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, imagej=True, colormap=green)
    assert_array_equal(read([path, path]), np.dstack([pixels, pixels]))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_an_ome_files_palette_is_not_applied(tmp_path, dtype):
    pixels = make_counts(10, 12, dtype=dtype)
    green = np.outer([0, 1, 0], np.arange(np.iinfo(dtype).max + 1)).astype(np.uint16)
    xml = tifffile.OmeXml()
    xml.addimage(pixels.dtype, pixels.shape, (1, 1, 1, 10, 12, 1), axes="YX")
    options = {"description": xml.tostring(), "metadata": None, "colormap": green}
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(pixels, extratags=[(65000, "H", 1, 1)], **options)
    # tifffile does not write SampleFormat (339) for unsigned pixels, but Bio-Formats does.
    path.write_bytes(path.read_bytes().replace(b"\xe8\xfd\3\0\1", b"\x53\1\3\0\1"))
    assert_array_equal(read(path)[..., 0], pixels, strict=True)


def test_a_large_slide_in_a_codec_that_gdal_lacks(tmp_path):
    pixels = np.indices((600, 500)).sum(axis=0).astype("i2")
    path = write(tmp_path / "a.tif", pixels, compression="jpeg2000", tile=(256, 256))
    assert_array_equal(ImageFiles([path])[0, 9:, :20][..., 0], pixels[9:, :20])


def test_a_tiny_chip_of_many_bands_is_no_colour_image(tmp_path):
    chip = make_counts(3, 3, 200)  # tifffile's default for a first axis of 3 is planes of RGB
    path = write(tmp_path / "a.tif", chip, photometric="rgb", planarconfig="separate")
    assert_array_equal(read(path, axes="YXC"), chip)


def test_coarser_bands_are_enlarged_and_other_sizes_rejected(tmp_path):
    fine, coarse = write(tmp_path / "a.tif", STACK[0, 0] + 1), np.full((5, 6), 700, "u2")
    coarse[0] = 0
    image = read([fine, write(tmp_path / "b.tif", coarse)], nodata=0)
    assert_array_equal(image[..., 0], STACK[0, 0] + 1)
    assert image[..., 1].filled(0).tolist() == coarse.repeat(2, 0).repeat(2, 1).tolist()
    with pytest.raises(ValueError, match=r"a\.tif \+ .*c\.tif: the bands have the sizes"):
        read([fine, write(tmp_path / "c.tif", coarse[1:])])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bands": [6]}, r"a\.tif: it has 6 band.*count from 0"),
        ({"bands": 2}, "list of indices"),
        ({"bands": []}, "list of indices"),
        ({"bands": [-1]}, "Each of bands"),
        ({"z": "sum"}, "z must be one of"),
        ({"axes": "ZCY"}, "axes must hold"),
        ({"bits": 17}, "bits must be"),
    ],
)
def test_bad_choices_are_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        read(write(tmp_path / "a.tif", STACK, "ZCYX"), **options)


def test_the_display_colours_of_imagej_are_not_applied(tmp_path):
    pixels, blue = np.arange(120, dtype="u1").reshape(10, 12), np.zeros((3, 256), "u2")
    blue[2] = 257 * np.arange(256)
    tifffile.imwrite(tmp_path / "a.tif", pixels, imagej=True, colormap=blue)
    np.testing.assert_array_equal(ImageFiles([tmp_path / "a.tif"])[0], pixels[..., None])


def test_only_pictures_convert_between_grey_and_colour(tmp_path):
    grey, path = np.full((10, 12), 7, "u1"), tmp_path / "a.tif"
    for pixels, options, channels in [
        (np.stack([grey] * 3), {"imagej": True, "metadata": {"axes": "CYX"}}, 1),
        (grey, {"ome": True}, 3),
    ]:
        tifffile.imwrite(path, pixels, **options)
        with pytest.raises(ValueError, match=f"where {channels} are expected"):
            ImageFiles([path], channels=channels)
    with pytest.raises(ValueError, match="where 1 are expected"):
        ImageFiles([[path] * 3], channels=1)
    for pixels, options, channels in (grey, {}, 3), (np.dstack([grey] * 3), {"imagej": True}, 1):
        tifffile.imwrite(path, pixels, **options)
        assert ImageFiles([path], channels=channels)[0].tolist() == [[[7] * channels] * 12] * 10


@pytest.mark.parametrize("kind", ["ome", "imagej"])
@pytest.mark.parametrize("compression", [None, "zlib", "jpeg"])
def test_a_truncated_stack_is_rejected_or_has_all_its_planes(tmp_path, kind, compression):
    path = write(
        tmp_path / "a.tif", STACK.astype("u1"), "ZCYX", compression=compression, **{kind: True}
    )
    content, expected = path.read_bytes(), read(path)
    for length in range(len(content) - 1, 0, -97):
        path.write_bytes(content[:length])
        with contextlib.suppress(ValueError):
            assert_array_equal(read(path), expected)
