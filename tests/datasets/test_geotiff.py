"""What GDAL writes reads as GDAL reads it, whole or in windows."""

import logging
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasters import GEOREFERENCE, assert_same, make_counts, read_with_gdal, write_raster

from skconv._io import opening, tiff
from skconv.datasets import ImageFiles

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NodataShadowWarning")

DEPTHS = [(dtype, None) for dtype in ("u1", "i1", "u2", "i2", "u4", "i4", "i8", "f4", "f8")]
DEPTHS += [("u1", 1), ("u1", 2), ("u1", 4), ("u1", 7), ("u2", 11), ("u2", 12), ("u4", 20)]
DEPTHS += [("f4", 16)]


@st.composite
def draw_layout(draw):
    dtype, bits = draw(st.sampled_from(DEPTHS))
    options = {"nbits": bits} if bits else {}
    codecs = ["none", "lzw", "deflate", "packbits", "zstd", "lzma"]
    codecs += ["lerc", "lerc_zstd"] * (not bits and dtype != "i8")
    options["compress"] = draw(st.sampled_from(codecs))
    if options["compress"] in ("lzw", "deflate", "zstd") and not bits:
        options["predictor"] = draw(st.sampled_from([1, 2, 3] if dtype[0] == "f" else [1, 2]))
    if draw(st.booleans()):
        options.update(tiled=True, blockxsize=16, blockysize=32)
    else:
        options.update(blockysize=draw(st.sampled_from([1, 8, 40])))
    options["interleave"] = draw(st.sampled_from(["pixel", "band"]))
    options["endianness"] = draw(st.sampled_from(["little", "big"]))
    options["bigtiff"] = draw(st.sampled_from(["yes", "no"]))
    options["sparse_ok"] = draw(st.booleans())
    fills = {"u": [0, 1], "i": [0, -100], "f": [0, -9999, np.nan, -np.inf]}[dtype[0]]
    fills = [0, np.nan, -np.inf] if (dtype, bits) == ("f4", 16) else fills  # -9999 would round
    options["nodata"] = draw(st.sampled_from([None, *fills]))
    options["mask"] = draw(st.sampled_from([None, None, "internal", "side-car"]))
    options["georeferenced"], options["overviews"] = draw(st.booleans()), draw(st.booleans())
    return draw(st.sampled_from([1, 2, 3, 4, 5])), dtype, bits, options


@pytest.mark.slow
@settings(
    max_examples=250,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(draw_layout())
def test_any_layout_reads_as_gdal_reads_it(tmp_path_factory, monkeypatch, layout):
    n_bands, dtype, bits, options = layout
    monkeypatch.setattr(tiff, "MIN_WINDOWED_PIXELS", 0)
    bands = make_counts(n_bands, 40, 50, high=min(120, 2 ** (bits or 8)), dtype=dtype)
    bands[:, :32, :16] = bands[0, 35] = options["nodata"] or 0
    path = write_raster(tmp_path_factory.mktemp("layout") / "a.tif", bands, **options)
    expected, files = read_with_gdal(path).astype(dtype), ImageFiles([path])
    assert_same(files[0], expected)
    assert_same(files[:, 5:37, 10:][0], expected[5:37, 10:])


@pytest.mark.parametrize(
    ("n_bands", "options"),
    [
        (3, {"compress": "jpeg", "photometric": "ycbcr", "mask": "internal"}),
        (3, {"compress": "jpeg", "interleave": "band"}),
        (1, {"compress": "jpeg"}),
        (4, {"compress": "webp"}),
        (1, {"compress": "ccittfax4", "nbits": 1}),
        (1, {"photometric": "miniswhite"}),
        (2, {"alpha": "yes"}),
        (3, {"tags": {"NODATA_VALUES": "1 1 1"}}),
        (5, {"tags": {"TIFFTAG_IMAGEDESCRIPTION": "ImageJ=1.54\nimages=9\nslices=9\n"}}),
    ],
)
def test_other_codecs_and_marks(tmp_path, n_bands, options):
    bands = make_counts(n_bands, 40, 50, high=2 if "nbits" in options else 4, dtype="u1")
    path = write_raster(tmp_path / "a.tif", bands, **options)
    assert_same(ImageFiles([path])[0], read_with_gdal(path))


@pytest.mark.parametrize("compress", ["deflate", "jpeg", "webp"])
def test_a_cloud_optimised_file_with_a_mask(tmp_path, compress):
    source = write_raster(tmp_path / "a.tif", make_counts(3, 300, 290, dtype="u1"), mask="internal")
    path = tmp_path / "cog.tif"
    rasterio.shutil.copy(source, path, driver="COG", blocksize=128, compress=compress)
    assert read_with_gdal(path).mask.any()
    assert_same(ImageFiles([path])[0], read_with_gdal(path))


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("i2", 32767), ("u2", 65535), ("f4", float(np.finfo("f4").min)), ("f4", -3.4e38)],
)
def test_nodata_values_at_the_end_of_the_range_are_read_in_silence(tmp_path, caplog, dtype, fill):
    bands = make_counts(2, 8, 9, dtype=dtype)
    bands[0, :3] = fill
    files = ImageFiles([write_raster(tmp_path / "a.tif", bands, nodata=fill)])
    assert_array_equal(files[0].mask, bands.transpose(1, 2, 0) == bands[0, 0, 0])
    assert files.nodata == pytest.approx(fill)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_each_file_has_its_own_nodata_value_and_a_sidecar_overrides_it(tmp_path):
    bands = make_counts(1, 8, 9, high=5)
    paths = [write_raster(tmp_path / f"{i}.tif", bands, nodata=i % 2) for i in range(3)]
    before = joblib.hash(files := ImageFiles(paths))
    (tmp_path / "2.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><NoDataValue>3</NoDataValue></PAMRasterBand>'
        "</PAMDataset>"
    )
    assert_array_equal(np.asanyarray(files).mask[..., 0], [bands[0] == i for i in (0, 1, 3)])
    assert joblib.hash(files) != before


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_palette_gives_colours_unless_the_file_is_one_band(tmp_path, dtype):
    bands, colours = (
        make_counts(1, 8, 9, high=4, dtype=dtype),
        make_counts(4, 3, high=256, dtype="u1"),
    )
    palette = {index: (*colour, 255) for index, colour in enumerate(colours)}
    path = write_raster(tmp_path / "a.tif", bands, palette=palette, nodata=0)
    missing = np.dstack([bands[0] == 0] * 3)
    assert_same(ImageFiles([path])[0], np.ma.masked_array(colours[bands[0]], missing))
    assert_same(ImageFiles([[path, path]])[0], read_with_gdal(path)[..., [0, 0]])


@pytest.mark.parametrize("writer", ["gdal", "tifffile"])
def test_a_fourth_band_is_never_blended_away(tmp_path, writer):
    bands = make_counts(4, 8, 9, low=20, high=120, dtype="u1")
    paths = [tmp_path / "a.tif", tmp_path / "b.tif"]
    for path in paths:
        if writer == "gdal":
            write_raster(path, bands)
        else:
            tifffile.imwrite(path, bands.transpose(1, 2, 0), photometric="rgb")
    Image.new("RGB", (9, 8)).save(preview := tmp_path / "preview.png")
    with pytest.raises(ValueError, match=r"preview\.png: it has 3 channel"):
        ImageFiles([*paths, preview])
    for files in (ImageFiles([paths[0], preview, preview]), ImageFiles(paths, channels=3)):
        with pytest.raises(ValueError, match=r"a\.tif.*may hold data.*bands=\[0, 1, 2\]"):
            files[0]
    assert_array_equal(
        ImageFiles([*paths, preview], bands=[0, 1, 2])[0].T, bands[:3].swapaxes(1, 2)
    )


def test_the_alpha_of_a_warped_scene_is_a_mask(tmp_path):
    bands = make_counts(4, 8, 9, dtype="u1")
    bands[3], bands[3, :2] = 255, 0
    path = write_raster(tmp_path / "a.tif", bands)
    assert_same(ImageFiles([path], channels=3)[0], read_with_gdal(path)[..., :3])


def test_zeros_in_a_microscopes_fourth_channel_mask_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tiff, "MIN_WINDOWED_PIXELS", 0)
    tifffile.imwrite(tmp_path / "a.tif", pixels := make_counts(8, 9, 4, high=3), photometric="rgb")
    files = ImageFiles([tmp_path / "a.tif"])
    assert_same(files[0], pixels)
    assert_same(files[0, 1:], pixels[1:])


def test_a_stated_depth_is_scaled_only_among_other_depths(tmp_path):
    grey = make_counts(1, 8, 9, high=256, dtype="u1")
    twelve = np.rint(grey * (4095 / 255)).astype("u2")
    byte, stated = write_raster(tmp_path / "a.tif", grey), tmp_path / "b.tif"
    write_raster(stated, twelve, nbits=12)
    unstated = write_raster(tmp_path / "c.tif", twelve)
    assert_allclose(np.asarray(ImageFiles([byte, stated]))[..., 0] / 257, [grey[0]] * 2, atol=0.04)
    assert_array_equal(ImageFiles([stated], **ImageFiles([byte]).form)[0][..., 0], grey[0])
    for files in (
        ImageFiles([stated, unstated]),
        ImageFiles([byte, unstated], bits=12),
        ImageFiles([byte, unstated], **ImageFiles([stated]).form),
    ):
        assert_array_equal(np.asarray(files)[..., 0], [twelve[0]] * 2)


@pytest.mark.parametrize("form", [{}, {"size": 4, "channels": 1, "dtype": "uint8"}])
@pytest.mark.parametrize("name", ["deep.tif", "deep.png"])
def test_twelve_bits_among_bytes_are_rejected_file_by_file(tmp_path, form, name):
    images = {
        "byte.png": make_counts(8, 9, high=256, dtype="u1"),
        "full.png": make_counts(8, 9, high=65536),
        "dark.png": make_counts(8, 9, high=9) * np.uint16(257),
        name: make_counts(8, 9, high=4096),
    }
    for key, pixels in images.items():
        Image.fromarray(pixels).save(tmp_path / key)
    files = ImageFiles([tmp_path / key for key in images], **form)
    assert np.asarray(files[:3]).max(axis=(1, 2, 3)).all()
    with pytest.raises(ValueError, match=f"{name}: it has 16 bits and uses at most 12"):
        np.asarray(files)


def test_a_dead_pixel_does_not_pass_twelve_bits_for_sixteen(tmp_path):
    twelve = make_counts(8, 9, high=4096)
    twelve[3, 3] = 65535
    Image.fromarray(twelve).save(path := tmp_path / "a.png")
    with pytest.raises(ValueError, match="uses at most 12"):
        ImageFiles([path], dtype="uint8")[0]
    assert_array_equal(ImageFiles([path], bits=12)[0][..., 0], twelve)


def test_sixteen_bits_are_rejected_among_twelve(tmp_path):
    Image.fromarray(make_counts(8, 9, high=65536)).save(path := tmp_path / "a.png")
    with pytest.raises(ValueError, match="whose white is 4,095"):
        ImageFiles([path], bits=12)[0]


def test_depth_is_checked_on_the_file_and_not_on_a_window(tmp_path):
    bands = make_counts(1, 600, 500, high=4096)
    dim = write_raster(tmp_path / "dim.tif", bands)
    bands[0, -1, -1] = 60_000
    files = ImageFiles([write_raster(tmp_path / "full.tif", bands), dim], dtype="uint8")
    assert_array_equal(files[0, :9, :9][..., 0], np.rint(bands[0, :9, :9] / 257))
    with pytest.raises(ValueError, match=r"dim\.tif: it has 16 bits"):
        files[1, :9, :9]


def test_a_file_past_the_limit_is_read_in_windows_only(tmp_path):
    path, patch = tmp_path / "a.tif", make_counts(2, 30, 40, low=1)
    options = {"dtype": "uint16", "tiled": True, "sparse_ok": True, "nodata": 0, **GEOREFERENCE}
    with rasterio.open(path, "w", "GTiff", 20_000, 20_000, 2, **options) as file:
        file.write(patch, window=((9000, 9030), (500, 540)))
    files = ImageFiles([path], bands=[1])
    assert files.reads_windows
    assert ImageFiles([path], **files.form)[:1].reads_windows
    window = files[:1, 8990:9030, 500:540]
    assert window.mask[0, :10].all()
    assert_same(window[0, 10:], patch[1][..., None])
    with pytest.raises(ValueError, match=r"a\.tif: 20,000 x 20,000 pixels.*300,000,000"):
        ImageFiles([path], size=64)[0]


def test_windows_cost_less_only_in_large_tiffs_that_keep_their_size(tmp_path, monkeypatch):
    pixels = make_counts(600, 500, dtype="u1")
    for name in ("large.tif", "large.png"):
        Image.fromarray(pixels).save(tmp_path / name)
    tifffile.imwrite(tmp_path / "strip.tif", pixels, compression="zlib", rowsperstrip=600)
    large = tmp_path / "large.tif"
    others = [[large, tmp_path / "large.png"], [tmp_path / "strip.tif"]]
    for files in (*map(ImageFiles, others), ImageFiles([large], size=(590, 500))):
        assert not files.reads_windows
        assert_array_equal(files[:, 7:20, -9:], np.asarray(files)[:, 7:20, -9:])
    monkeypatch.setattr(opening, "MAX_PIXELS", 200)
    assert_array_equal(ImageFiles([[large, large]])[0, 7:20, -9:][..., 1], pixels[7:20, -9:])


def test_odd_names_and_many_threads(tmp_path):
    bands = make_counts(2, 8, 9)
    names = ["a b#1.tif", "é!2.tif", "100%.tif", "zip+x.tif"]
    paths = [write_raster(tmp_path / "a.tif", bands, mask="internal", georeferenced=False)]
    for name in names:
        (tmp_path / name).write_bytes(paths[0].read_bytes())
    files = ImageFiles([tmp_path / name for name in names] * 8)
    with ThreadPoolExecutor(4) as pool:
        for image in pool.map(files.__getitem__, range(len(files))):
            assert_same(image, read_with_gdal(paths[0]))
