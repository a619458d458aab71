"""Directories of image files become one lazy array, or the error names the file."""

import os
import pickle
import struct
import zlib
from pathlib import Path

import joblib
import numpy as np
import pytest
import tifffile
from models import make_convolution
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skconv import InvariantFeatures, MaxPooler, sample_patches
from skconv.datasets import ImageFiles, find_images, load_image_folder


def make_noise(*shape, dtype=np.uint8):
    top = 255 if dtype == np.uint8 else 65535 if dtype == np.uint16 else 30000
    return np.random.default_rng(0).uniform(0, top, shape).astype(dtype)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_png(path, size, bits, colour_type, rows, interlace=0, **chunks):
    """Write the kinds of PNG that Pillow cannot."""
    chunks = {
        "IHDR": struct.pack(">IIBBBBB", size[1], size[0], bits, colour_type, 0, 0, interlace),
        **chunks,
        "IDAT": zlib.compress(b"".join(b"\0" + bytes(row) for row in rows)),
        "IEND": b"",
    }
    content = b"\x89PNG\r\n\x1a\n"
    for name, data in chunks.items():
        body = name.encode() + data
        content += struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))
    path.write_bytes(content)
    return path


def read(path, **options):
    return ImageFiles([path], **options)[0]


def flatten_images(images):
    return np.asarray(images).reshape(len(images), -1)


@pytest.fixture
def directory(tmp_path):
    for index in range(12):
        path = tmp_path / ("dark", "light")[index // 6] / f"{index:02}.png"
        save(path, np.full((4, 5, 3), index + 200 * (index // 6), np.uint8))
    return tmp_path


def test_clutter_is_ignored_and_counted_in_one_line(tmp_path, caplog):
    root = tmp_path / ".cache"
    names = ["f/a b.PNG", "f/deep/er.JPEG", "f/z.png", "e\u0301/f.png", "e\u0301/e\u0301.png"]
    for name in names:
        save(root / name, make_noise(4, 4, 3))
    clutter = ["README", "f/.DS_Store", "f/._z.png", "f/Thumbs.db", "__MACOSX/f/z.png"]
    for name in [*clutter, "f/.ipynb_checkpoints/z.png"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    images, labels = load_image_folder(root)
    assert list(images.paths) == [str(root / name) for name in names]
    assert labels.tolist() == ["f", "f", "f", "\xe9", "\xe9"]
    assert len(caplog.messages) == 1
    assert "Ignored 6 file" in caplog.text


def test_an_unreadable_lost_and_found_does_not_stop_the_search(directory, monkeypatch):
    def scandir(path, allowed=os.scandir):  # permissions would not stop a superuser
        if Path(path).name in ("lost+found", "private"):
            raise PermissionError(path)
        return allowed(path)

    monkeypatch.setattr(os, "scandir", scandir)
    (directory / "lost+found").mkdir()
    assert len(find_images(directory)) == 12
    (directory / "private").mkdir()
    with pytest.raises(PermissionError, match="private"):
        find_images(directory)


def test_links_are_followed_but_not_in_circles(directory):
    (directory / "dark" / "up").symlink_to(directory)
    (directory / "other").symlink_to(directory / "light")
    assert len(find_images(directory)) == 18
    (directory / "dark" / "gone.png").symlink_to(directory / "nowhere")
    with pytest.raises(FileNotFoundError, match=r"gone\.png"):
        ImageFiles(find_images(directory))


def test_files_and_directories_expand_in_the_order_given(directory, monkeypatch):
    monkeypatch.chdir(directory)
    paths = find_images("light/11.png", "dark")
    assert paths[:2] == [Path("light/11.png"), Path("dark/00.png")]
    images, labels = load_image_folder(".")
    monkeypatch.chdir(directory / "dark")
    assert (images[-1].max(), labels[-1]) == (211, "light")


def test_a_wrong_layout_is_named(directory, caplog):
    with pytest.raises(ValueError, match=r"00\.png is not in a class directory"):
        load_image_folder(directory / "dark")
    with pytest.raises(FileNotFoundError, match="absent"):
        load_image_folder(directory / "absent")
    (directory / "empty").mkdir()
    with pytest.raises(ValueError, match="no images in"):
        load_image_folder(directory / "empty")
    (directory / "dark").rename(directory / "train")
    (directory / "light").rename(directory / "test")
    load_image_folder(directory)
    assert "If these are splits" in caplog.text


@pytest.mark.parametrize(
    ("files", "doubt"),
    [
        (["Train/a.png"], "If these are splits"),
        ([" Dark/a.png"], "' Dark' and 'dark' count as two classes"),
        (["Unlabelled/a.png"], "'Unlabelled' counts as a class"),
        (["dent/a.heic"], "dent holds no image"),
    ],
)
def test_a_ambiguous_class_is_named(directory, caplog, files, doubt):
    save(directory / "test" / "a.png", make_noise(4, 4, 3))  # as against a control
    load_image_folder(directory)
    assert not caplog.messages
    for name in files:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes((directory / "test" / "a.png").read_bytes())
    load_image_folder(directory)
    assert doubt in caplog.text


def test_a_mask_beside_its_image_is_logged(directory, caplog):
    (directory / "dark/face_mask.png").write_bytes(
        content := (directory / "dark/00.png").read_bytes()
    )
    assert "face_mask.png" in " ".join(load_image_folder(directory)[0].paths)
    (directory / "dark/00_mask.png").write_bytes(content)
    load_image_folder(directory)
    assert "00_mask.png beside 00.png" in caplog.text


def test_indexing_is_lazy_and_agrees_with_numpy(directory):
    images, _ = load_image_folder(directory)
    pixels = np.asarray(images)
    assert (images.shape, images.dtype) == (pixels.shape, pixels.dtype) == ((12, 4, 5, 3), "uint8")
    assert pixels[:, 0, 0, 0].tolist() == [*range(6), *range(206, 212)]
    for key in (np.s_[9:2:-2], np.s_[:0], [3, 3, -1], np.arange(12) % 3 == 0, ([1, 0], ...)):
        assert isinstance(images[key], ImageFiles)
        assert_array_equal(np.asarray(images[key]), pixels[key], strict=True)
    assert_array_equal(images[np.int64(-2)], pixels[-2], strict=True)
    for bad in (12, np.s_[:, 0], None):
        with pytest.raises(IndexError):
            images[bad]


def test_model_selection_takes_the_images(directory):
    X_train, X_test, y_train, y_test = train_test_split(
        *load_image_folder(directory), random_state=0
    )
    model = make_pipeline(FunctionTransformer(flatten_images), KNeighborsClassifier())
    search = GridSearchCV(model, {"kneighborsclassifier__n_neighbors": [1, 2]}, cv=2)
    assert search.fit(X_train, y_train).score(X_test, y_test) == 1


def test_a_slice_pickles_only_its_own_paths(directory):
    images = ImageFiles(find_images(directory) * 100, size=(4, 5), channels=3, dtype="uint8")
    pickled = pickle.dumps(images[:2])
    assert len(pickled) < 1500
    assert_array_equal(np.asarray(pickle.loads(pickled)), np.asarray(images[:2]))


def test_the_hash_changes_with_a_file_and_only_then(directory):
    images, _ = load_image_folder(directory)
    before = joblib.hash(images)
    assert joblib.hash(load_image_folder(directory)[0]) == before
    assert joblib.hash(pickle.loads(pickle.dumps(images))) == before
    save(directory / "dark" / "00.png", make_noise(4, 5, 3))
    assert joblib.hash(images) != before


def test_mixed_sizes_take_the_median_and_a_cap_keeps_its_proportions(tmp_path):
    sizes = [(10, 90), (30, 60), (70, 20)]
    paths = [save(tmp_path / f"{size[0]}.png", make_noise(*size)) for size in sizes]
    assert np.asarray(ImageFiles(paths)).shape == (3, 30, 60, 1)
    assert ImageFiles(paths, max_area=200).shape == (3, 10, 20, 1)
    assert ImageFiles(paths, max_area=10_000).shape == (3, 30, 60, 1)


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 3), ("uint16", 5), ("float32", 2)])
def test_resizing_antialiases_and_keeps_the_edges(tmp_path, dtype, channels):
    pixels = np.zeros((60, 120, channels), dtype)
    pixels[::2] = 200
    pixels[:, :20] = pixels[:, -20:] = 250
    tifffile.imwrite(tmp_path / "a.tif", pixels, planarconfig="contig")
    small = read(tmp_path / "a.tif", size=12)
    assert_allclose(small[:, [0, -1]], 250)
    assert_allclose(small[1:-1, 3:-3], 100, atol=5)


def test_a_large_jpeg_shrinks_as_if_decoded_in_full(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    pixels = make_noise(13, 25, 3).repeat(31, axis=0).repeat(31, axis=1)
    with Image.open(save(tmp_path / "a.jpg", pixels, exif=exif)) as image:
        expected = ImageOps.exif_transpose(image).resize((20, 40), Image.Resampling.BILINEAR)
    assert np.abs(read(tmp_path / "a.jpg", size=(40, 20)) - np.array(expected, float)).mean() < 3


@pytest.mark.parametrize("name", ["RGB.jpg", "RGB.png", "RGB.webp", "RGB.tif", "CMYK.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_undone(tmp_path, name, orientation):
    image = Image.fromarray(make_noise(6, 9, 3)).convert(name.split(".")[0])
    image.save(tmp_path / name)
    with Image.open(tmp_path / name) as saved:
        expected = saved.convert("RGB")
    exif = expected.getexif()
    exif[274] = orientation
    tag = Image.Exif()
    tag[274] = orientation
    image.save(tmp_path / name, exif=tag)
    assert_array_equal(read(tmp_path / name), ImageOps.exif_transpose(expected))


@pytest.mark.parametrize(
    "name",
    [f"{mode}.{kind}" for mode in ("1", "L", "LA", "P", "RGBA") for kind in ("png", "tif")]
    + ["L.bmp", "L.pgm", "P.gif", "CMYK.jpg", "CMYK.tif"],
)
def test_any_mode_among_colour_files_looks_as_in_a_viewer(tmp_path, name):
    mode = name.split(".")[0]
    Image.fromarray(make_noise(6, 9, 4 if "A" in mode else 3)).convert(mode).save(tmp_path / name)
    with Image.open(tmp_path / name) as image:
        shown = Image.alpha_composite(Image.new("RGBA", (9, 6), "white"), image.convert("RGBA"))
    images = ImageFiles([tmp_path / name, save(tmp_path / "other.png", make_noise(6, 9, 3))])
    assert_allclose(images[0], np.array(shown, int)[..., :3], atol=1)


@pytest.mark.parametrize(("colour_type", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
@pytest.mark.parametrize(("size", "interlace"), [((3, 4), 0), ((1, 1), 1)])  # one pass of seven
def test_16_bit_png_keeps_every_bit(tmp_path, colour_type, channels, size, interlace):
    pixels = make_noise(*size, channels, dtype=np.uint16)
    rows = [row.astype(">u2").tobytes() for row in pixels]
    image = read(write_png(tmp_path / "a.png", size, 16, colour_type, rows, interlace))
    if channels % 2 == 0:
        opacity = pixels[..., -1:] / 65535
        pixels = np.rint(pixels[..., :-1] * opacity + 65535 * (1 - opacity)).astype(np.uint16)
    assert_array_equal(image, pixels, strict=True)


@pytest.mark.parametrize(
    ("bits", "colour_type", "row", "chunks", "expected"),
    [
        (4, 0, b"\x12", {"tRNS": b"\0\1"}, [[255], [34]]),
        (16, 0, b"\1\1\1\2", {"tRNS": b"\1\1"}, [[65535], [258]]),
        (8, 2, b"\1\2\3\1\2\4", {"tRNS": b"\0\1\0\2\0\3"}, [[255] * 3, [1, 2, 4]]),
        (8, 3, b"\0\1", {"PLTE": bytes(6), "tRNS": b"\0\x80"}, [[255] * 3, [127] * 3]),
    ],
)
def test_a_transparent_colour_is_white(tmp_path, bits, colour_type, row, chunks, expected):
    path = write_png(tmp_path / "a.png", (1, 2), bits, colour_type, [row], **chunks)
    assert read(path).tolist() == [expected]


@pytest.mark.parametrize("chunk", ["iCCP", "zTXt"])
def test_a_png_with_a_large_colour_profile_opens(tmp_path, chunk):
    profile = b"profile\0\0" + zlib.compress(bytes(3_000_000))
    path = write_png(tmp_path / "a.png", (1, 2), 8, 0, [b"\1\2"], **{chunk: profile})
    assert read(path).tolist() == [[[1], [2]]]
    with pytest.raises(ValueError, match="too large"):  # Pillow's own limit stays as it was
        Image.open(path)


def test_depths_and_colours_convert_to_one_scale(tmp_path):
    colour = save(tmp_path / "a.png", np.full((2, 2, 3), (255, 0, 1), np.uint8))
    deep = save(tmp_path / "b.pgm", np.full((2, 2), 25_800, np.uint16))
    assert np.asarray(ImageFiles([colour, deep]))[:, 0, 0].tolist() == [
        [65535, 0, 257],
        [25800] * 3,
    ]
    stated = ImageFiles([colour, deep], size=1, channels=1, dtype="uint8")
    assert np.asarray(stated).ravel().tolist() == [76, 100]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "float32", "float64"])
@pytest.mark.parametrize("layout", ["contig", "separate", "pages", "appended", "rows", "rgba"])
def test_tiff_keeps_all_bands_and_values(tmp_path, dtype, layout):
    path = tmp_path / "a.tif"
    pixels = make_noise(8, 9, 4 if layout == "rgba" else 5, dtype=float).astype(int).astype(dtype)
    bands = np.moveaxis(pixels, 2, 0)
    if layout == "appended":
        for band in bands:
            tifffile.imwrite(path, band, append=True)
    elif layout == "rgba":
        tifffile.imwrite(path, pixels, photometric="rgb", extrasamples=["unassalpha"])
    else:
        data = pixels if layout in ("contig", "rows") else bands
        options = {"planarconfig": layout} if layout in ("contig", "separate") else {}
        tifffile.imwrite(
            path, data, photometric="minisblack", compression="lzw", byteorder=">", **options
        )
    assert_array_equal(read(path), pixels, strict=True)


def test_premultiplied_alpha_is_not_multiplied_again(tmp_path):
    pixels = np.full((2, 2, 4), (100, 50, 0, 100), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", extrasamples=["assocalpha"])
    assert read(tmp_path / "a.tif", channels=3)[0, 0].tolist() == [255, 205, 155]


def test_tiff_overviews_are_no_bands_and_unequal_pages_are_rejected(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, make_noise(16, 16), metadata=None)
    tifffile.imwrite(path, make_noise(8, 8), append=True, subfiletype=1, metadata=None)
    assert_array_equal(read(path)[..., 0], make_noise(16, 16))
    tifffile.imwrite(path, make_noise(5, 7), append=True, metadata=None)
    with pytest.raises(ValueError, match=r"a\.tif: its pages differ"):
        read(path)


@pytest.mark.parametrize("shape", [(30, 30, 8), (8, 30, 30)])
def test_a_clearly_shorter_unnamed_tiff_axis_holds_the_channels(tmp_path, shape):
    tifffile.imwrite(tmp_path / "a.tif", pixels := make_noise(*shape, dtype=np.uint16))
    assert_array_equal(read(tmp_path / "a.tif"), np.moveaxis(pixels, shape.index(8), 2))


def test_named_tiff_axes_are_followed_or_rejected(tmp_path):
    path, pixels = tmp_path / "a.tif", make_noise(6, 7, 9)
    for axes in ("YXC", "HWC", "CHW"):
        tifffile.imwrite(path, pixels, metadata={"axes": axes})
        assert_array_equal(read(path), np.moveaxis(pixels, axes.index("C"), 2))
    tifffile.imwrite(path, pixels, metadata={"axes": "TZC"})
    with pytest.raises(ValueError, match=r"a\.tif: its axes are TZC"):
        read(path)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("pages", [1, 2])
def test_a_tiff_in_which_zero_is_white_is_no_negative(tmp_path, dtype, pages):
    path, pixels = tmp_path / "a.tif", make_noise(pages, 6, 9, dtype=dtype)
    tifffile.imwrite(
        path, make_noise(2, 3, dtype=dtype), subfiletype=1, metadata=None
    )  # a thumbnail
    tifffile.imwrite(path, ~pixels, photometric="miniswhite", append=True, metadata=None)
    assert_array_equal(read(path), np.moveaxis(pixels, 0, 2))


def test_tiff_colour_spaces_become_rgb_or_are_rejected(tmp_path):
    path, red = tmp_path / "a.tif", Image.new("RGB", (16, 16), (200, 30, 30))
    planes = np.moveaxis(np.asarray(red.convert("YCbCr")), 2, 0)
    options = {"planarconfig": "separate", "compression": "jpeg", "subsampling": (1, 1)}
    tifffile.imwrite(path, planes, photometric="ycbcr", **options)
    assert_allclose(read(path), np.array(red, int), atol=3)
    tifffile.imwrite(path, make_noise(6, 9, 4, dtype=np.uint16), photometric="separated")
    with pytest.raises(ValueError, match=r"a\.tif: CMYK"):
        read(path)


def write_scene(path, fill, dtype, **options):
    """Write two bands of 100, the first of which lacks its top rows and one more pixel."""
    pixels = np.full((40, 40, 2), 100, dtype)
    pixels[:9, :, 0] = pixels[30, 30, 0] = fill
    tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig", **options)
    return pixels


@pytest.mark.parametrize(
    ("fill", "dtype"), [(-9999, "i2"), (0, "u1"), (-3e38, "f4"), (np.nan, "f8")]
)
@pytest.mark.parametrize("stated", [False, True])
def test_resizing_leaves_missing_pixels_out(tmp_path, fill, dtype, stated):
    tags = [(42113, "s", 0, str(fill))] * stated
    pixels = write_scene(path := tmp_path / "a.tif", fill, dtype, extratags=tags)
    nodata = None if stated else fill
    assert_array_equal(read(path, nodata=nodata), pixels, strict=True)
    expected = pixels[1::4, 1::4].copy()
    assert_allclose(read(path, size=10, nodata=nodata), expected, rtol=1e-6, strict=True)
    mask = np.asanyarray(ImageFiles([path], size=10, nodata=nodata)).mask
    assert_array_equal(mask[0], expected != 100)


def test_resized_files_follow_the_nodata_of_the_step_that_reads_them(tmp_path):
    write_scene(tmp_path / "a.tif", -9999, "i2")
    files = ImageFiles([tmp_path / "a.tif"], size=10)
    assert set(sample_patches(files, patch_size=2, n_patches=500, nodata=-9999).flat) == {100}
    conv = make_convolution(FunctionTransformer(), nodata=-9999)
    features = InvariantFeatures(make_pipeline(conv, MaxPooler())).fit_transform(files)
    assert_array_equal(features, np.zeros((1, 18)))


def test_a_stated_nodata_value_never_passes_for_data(tmp_path):
    write_scene(tmp_path / "a.tif", -9999, "i2", extratags=[(42113, "s", 0, "-9999")])
    files = ImageFiles([tmp_path / "a.tif"])
    assert make_convolution().fit(files).center_.tolist() == [100, 100]
    assert make_convolution().fit([files[0]]).center_.tolist() == [100, 100]
    assert files.nodata == -9999
    assert make_convolution(nodata=np.nan).fit(files).center_.tolist() == [100, 100]


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (make_noise(4, 5, 6), "6 channel.* 3 are"),
        (make_noise(4, 5, 3, dtype="f4"), "float32 where uint8"),
    ],
)
def test_a_file_that_cannot_be_converted_is_named(directory, pixels, message):
    path = directory / "dark" / "0.tif"
    tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig")
    with pytest.raises(ValueError, match=rf"0\.tif: .*{message}"):
        load_image_folder(directory)
    with pytest.raises(ValueError, match=rf"0\.tif: .*{message}"):
        read(path, size=4, channels=3, dtype="uint8")


@pytest.mark.parametrize("extension", ["png", "jpg", "tif", "bmp", "gif", "webp"])
@pytest.mark.parametrize("fraction", [0, 0.002, 0.7])
def test_a_truncated_file_is_named(directory, extension, fraction):
    path = save(directory / "dark" / f"cut.{extension}", make_noise(64, 64, 3))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=rf"Cannot read .*cut\.{extension}"):
        np.asarray(load_image_folder(directory)[0])


@pytest.mark.parametrize("options", [{"compression": "jpeg"}, {"imagej": True}, {"ome": True}])
def test_a_truncated_tiff_is_not_read_in_part(tmp_path, options):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, make_noise(2, 64, 64), **options)
    assert read(path).shape == (64, 64, 2)
    path.write_bytes(path.read_bytes()[: int(0.7 * path.stat().st_size)])
    with pytest.raises(ValueError, match=r"a\.tif: it is truncated"):
        read(path)


def test_limits_are_checked_from_the_header(tmp_path):
    pillow_limit = Image.MAX_IMAGE_PIXELS
    write_scene = write_png(tmp_path / "scene.png", (15_000, 15_000), 8, 6, [])
    assert ImageFiles([write_scene]).shape == (1, 15_000, 15_000, 3)
    assert pillow_limit == Image.MAX_IMAGE_PIXELS
    with pytest.raises(ValueError, match=r"huge\.png.*20,000 x 20,000.*300,000,000"):
        ImageFiles([write_png(tmp_path / "huge.png", (20_000, 20_000), 8, 0, [])])
    with pytest.raises(ValueError, match=r"would take 67,500\.0 GB"):
        np.asarray(ImageFiles([write_scene])[np.zeros(100_000, int)])


def test_a_table_or_a_gap_among_the_paths_is_named():
    table = pytest.importorskip("pandas").DataFrame({"path": ["a.png", np.nan]})
    with pytest.raises(ValueError, match="Pass its column"):
        ImageFiles(table)
    with pytest.raises(ValueError, match="nan, which is no path"):
        ImageFiles(table["path"])
