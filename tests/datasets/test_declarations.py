"""What a file or an array declares is applied as GDAL applies it, on every path to a model."""

import tracemalloc

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio import Affine
from rasters import GEOREFERENCE, assert_same, make_counts, read_with_gdal, write_raster

import skconv
from skconv.datasets import ImageFiles, Windows
from skconv.datasets._image_files import open_files

BANDS = make_counts(3, 24, 30, low=1, high=250, dtype="u1")
TRANSFORM = Affine(10, 0, 500_000, 0, -10, 6_650_000)  # near 60 degrees north


def fit_features(images):
    return skconv.recipes.random_features(4, random_state=0)[:-2].fit(images)


def write_copy(directory, name, transform=TRANSFORM, **options):
    """Write `BANDS` in the format of `name`, with nodata in the first rows."""
    bands = np.where(np.arange(24)[:, None] < 2, 0, BANDS).astype("u1")
    source = write_raster(directory / f"{name}.source", bands, transform=transform, nodata=0)
    rasterio.shutil.copy(source, directory / name, **options)
    return directory / name


FORMATS = {
    "baseline.tif": {"driver": "GTiff", "profile": "BASELINE", "tfw": "YES"},
    "a.png": {"driver": "PNG", "worldfile": "YES"},
    "a.jp2": {"driver": "JP2OpenJPEG", "reversible": "YES", "quality": 100},
    "a.vrt": {"driver": "VRT"},
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_georeferenced_format_reads_as_gdal_reads_it(tmp_path, name):
    files = ImageFiles([path := write_copy(tmp_path, name, **FORMATS[name])])
    assert read_with_gdal(path).mask.any()
    assert_same(files[0], read_with_gdal(path))
    assert_same(files[0, 1:9, 20:], read_with_gdal(path)[1:9, 20:])
    metadata = files.get_metadata(0)
    assert (metadata.crs, metadata.transform) == (GEOREFERENCE["crs"], TRANSFORM)


@pytest.mark.parametrize("name", FORMATS)
def test_predictions_compare_the_pixel_size_of_each_format(tmp_path, name):
    model = fit_features(ImageFiles([write_raster(tmp_path / "10m.tif", BANDS)]))
    coarse = write_copy(tmp_path, name, TRANSFORM @ Affine.scale(3), **FORMATS[name])
    with pytest.raises(ValueError, match=f"{name}: it has pixels of 30 m.*expects 10 m"):
        model.transform(ImageFiles([coarse]))


@pytest.mark.parametrize(
    "transform", [TRANSFORM, TRANSFORM @ Affine.rotation(30), TRANSFORM @ Affine.scale(1, -1)]
)
@pytest.mark.parametrize("area_or_point", ["Area", "Point"])
def test_the_transform_of_each_tile_equals_gdals(tmp_path, transform, area_or_point):
    for index in range(3):
        options = {"transform": transform @ Affine.translation(30 * index, 7 * index)}
        tags = {"AREA_OR_POINT": area_or_point}
        path = write_raster(tmp_path / f"{index}.tif", BANDS, tags=tags, **options)
        with rasterio.open(path) as dataset:
            expected = dataset.transform
        assert ImageFiles([path]).get_metadata(0).transform.almost_equals(expected, 1e-6)


def test_a_geotiff_ignores_its_orientation_tag_as_gdal_does(tmp_path):
    tags = [(274, "H", 1, 6, True), (33550, "d", 3, (10, 10, 0), True)]
    tags.append((33922, "d", 6, (0, 0, 0, 500_000, 6_650_000, 0), True))
    tifffile.imwrite(path := tmp_path / "a.tif", BANDS[0], extratags=tags, metadata=None)
    assert_same(ImageFiles([path])[0], read_with_gdal(path))


@pytest.mark.parametrize(
    ("crs", "side", "y"),
    [("EPSG:3857", 20, 8_399_738), ("EPSG:3857", 10, 0), ("EPSG:32633", 10, 0)],
)
def test_a_pixel_size_is_a_ground_distance(tmp_path, crs, side, y):
    transform = Affine(side, 0, 500_000, 0, -side, y)
    images = ImageFiles([write_raster(tmp_path / "a.tif", BANDS, crs=crs, transform=transform)])
    assert_allclose(fit_features(images)[0].pixel_size_, 10, rtol=0.02)


@pytest.mark.parametrize(("unit", "metres"), [("Å", 1e-10), ("pm", 1e-12), ("cm", 0.01), ("m", 1)])
def test_ome_length_units_are_converted(tmp_path, unit, metres):
    metadata = {"PhysicalSizeX": 5, "PhysicalSizeXUnit": unit}
    tifffile.imwrite(path := tmp_path / "a.ome.tif", BANDS[0], metadata=metadata)
    assert_allclose(fit_features(ImageFiles([path]))[0].pixel_size_, 5 * metres)


def test_crops_of_any_size_from_one_sensor_are_accepted(tmp_path):
    paths = [write_raster(tmp_path / f"{n}.tif", BANDS[:, :n, :n]) for n in (8, 9, 24)]
    model = fit_features(ImageFiles(paths[:2], size=8))
    assert len(model.transform(ImageFiles(paths, size=8))) == 3


def test_stacks_with_swapped_axis_lengths_are_rejected(tmp_path):
    paths = tmp_path / "a.ome.tif", tmp_path / "b.ome.tif"
    for path, shape in zip(paths, [(3, 2), (2, 3)], strict=True):
        options = {"metadata": {"axes": "ZCYX"}, "photometric": "minisblack"}
        tifffile.imwrite(path, make_counts(*shape, 9, 9), **options)
    message = r"b\.ome\.tif: its channel axes are 'Z=2, C=3', but 'Z=3, C=2'"
    with pytest.raises(ValueError, match=message):
        ImageFiles(paths)
    with pytest.raises(ValueError, match=message):
        fit_features(ImageFiles(paths[:1])).transform(ImageFiles(paths[1:]))


@pytest.mark.parametrize(("training_nodata", "is_masked"), [((7, 7), True), ((7, None), False)])
def test_only_a_shared_nodata_value_applies_to_a_file_without_one(
    tmp_path, training_nodata, is_masked
):
    paths = [
        write_raster(tmp_path / f"{i}.tif", BANDS, nodata=v) for i, v in enumerate(training_nodata)
    ]
    plain = write_raster(tmp_path / "plain.tif", BANDS)
    other = write_raster(tmp_path / "other.tif", BANDS, nodata=9)
    images = open_files(fit_features(ImageFiles(paths)), [plain, other])[:, :]
    assert_array_equal(images.mask.transpose(0, 3, 1, 2), [(BANDS == 7) & is_masked, BANDS == 9])


def test_a_south_up_band_is_rejected_beside_a_north_up_band(tmp_path):
    flipped = GEOREFERENCE["transform"] @ Affine(1, 0, 0, 0, -1, 24)
    north = write_raster(tmp_path / "B02.tif", BANDS[:1])
    south = write_raster(tmp_path / "B03.tif", BANDS[:1, ::-1], transform=flipped)
    with pytest.raises(ValueError, match="different extents"):
        ImageFiles([[north, south]])


@pytest.mark.parametrize("factor", [2, 3, 6])
def test_a_coarser_band_is_resampled_one_window_at_a_time(tmp_path, factor):
    fine, coarse = (
        make_counts(1, 1200, 1200),
        make_counts(1, 1200 // factor, 1200 // factor, high=9000),
    )
    transform = GEOREFERENCE["transform"] @ Affine.scale(factor)
    paths = [
        write_raster(tmp_path / "B02.tif", fine, tiled=True),
        write_raster(tmp_path / "B11.tif", coarse, transform=transform, tiled=True),
    ]
    expected = Image.fromarray(coarse[0].astype("f4")).resize((1200, 1200), Image.BILINEAR)
    scene = ImageFiles([paths])
    tracemalloc.start()
    try:
        windows = [(w, scene[0, *w]) for w in (np.s_[:9, 1191:], np.s_[601:620, 35:48])]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < fine.nbytes / 2
    for window, pixels in windows:
        assert_array_equal(pixels[..., 0], fine[0][window])
        assert_allclose(pixels[..., 1], np.asarray(expected)[window], atol=0.51)


@pytest.mark.parametrize("label_offset", [0, 0.5], ids=["corners", "centres"])
@pytest.mark.parametrize("key", [np.s_[:, :], np.s_[5:, 11:20], np.s_[::-1, 3:]], ids=str)
def test_a_slice_of_an_xarray_scene_keeps_its_position(label_offset, key):
    x, y = (np.arange(length) + label_offset for length in (30, 24))
    labels = {"x": 500_000 + 10 * x, "y": 6_650_000 - 10 * y}
    attributes = {"crs": "epsg:32633", "transform": TRANSFORM}
    scene = xarray.DataArray(BANDS[0], labels, ("y", "x"), attrs=attributes)[key]
    points = [TRANSFORM @ (15 + dx, 8 + dx) for dx in (0.1, 0.9)]
    assert (
        np.asarray(Windows(scene, points, size=1, coordinates="scene")).ravel().tolist()
        == [BANDS[0, 8, 15]] * 2
    )


def test_converting_to_an_array_names_the_missing_pixels(tmp_path, caplog):
    images = ImageFiles([write_raster(tmp_path / "a.tif", BANDS, nodata=7)])
    assert images[:, :].mask.any()
    assert not caplog.messages
    np.asarray(images)
    assert "np.asarray(images) drops it" in caplog.text


def test_a_png_with_a_wrong_checksum_is_rejected(tmp_path):
    Image.fromarray(BANDS.transpose(1, 2, 0)).save(path := tmp_path / "a.png")
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(ValueError, match=r"Cannot read .*a\.png"):
        ImageFiles([path])[0]


def test_all_unreadable_headers_are_listed_together(tmp_path):
    paths = [write_raster(tmp_path / "good.tif", BANDS), tmp_path / "a.tif", tmp_path / "b.png"]
    paths[1].touch()
    paths[2].write_text("no image")
    with pytest.raises(ValueError, match=r"(?s)2 images cannot be used.*a\.tif.*b\.png"):
        ImageFiles(paths)


def test_the_source_of_a_vrt_is_never_overwritten(tmp_path):
    images = ImageFiles([write_copy(tmp_path, "a.vrt", driver="VRT")])
    with pytest.raises(ValueError, match="holds the images themselves"):
        skconv.write_features(fit_features(images), images, tmp_path / "a.vrt.source")


def test_a_truncated_png_with_a_world_file_is_rejected(tmp_path):
    path = write_copy(tmp_path, "a.png", **FORMATS["a.png"])
    path.write_bytes(path.read_bytes()[:1200])
    with pytest.raises(ValueError, match=r"Cannot read .*a\.png"):
        ImageFiles([path])[0]


def test_a_vrt_under_another_extension_opens_no_other_file(tmp_path):
    with pytest.raises(ValueError, match=r"Cannot read .*a\.jpg"):
        ImageFiles([write_copy(tmp_path, "a.jpg", driver="VRT")])


@pytest.mark.parametrize(("name", "sidecar"), [("a.TIF", "a.tfw"), ("a.jpg", "a.JGW")])
def test_a_world_file_is_found_in_either_case(tmp_path, name, sidecar):
    Image.fromarray(BANDS[0]).save(tmp_path / name)
    (tmp_path / sidecar).write_text("10\n0\n0\n-10\n500005\n6649995\n")
    assert ImageFiles([tmp_path / name]).get_metadata(0).transform == TRANSFORM


def test_a_sidecar_of_statistics_changes_no_pixel(tmp_path):
    Image.fromarray(BANDS[0] > 99).save(path := tmp_path / "a.tif")
    (tmp_path / "a.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><Metadata><MDI key="STATISTICS_MAXIMUM">1</MDI>'
        "</Metadata></PAMRasterBand></PAMDataset>"
    )
    assert_array_equal(ImageFiles([path])[0][..., 0], 255 * (BANDS[0] > 99))


def test_a_geotiff_in_a_codec_that_gdal_lacks_keeps_its_coordinates(tmp_path):
    with tifffile.TiffFile(
        write_raster(tmp_path / "a.tif", BANDS[:1], transform=TRANSFORM)
    ) as file:
        tags = [tag.astuple() for tag in file.pages[0].tags if tag.code > 33_000]
    tifffile.imwrite(path := tmp_path / "b.tif", BANDS[0], compression="png", extratags=tags)
    files = ImageFiles([path])
    assert_array_equal(files[0][..., 0], BANDS[0])
    assert (files.get_metadata(0).crs, files.get_metadata(0).transform) == (
        GEOREFERENCE["crs"],
        TRANSFORM,
    )


def test_georeferenced_counts_are_not_rescaled_by_their_bit_depth(tmp_path):
    bands = make_counts(1, 8, 8, high=4000)
    first, second = (write_raster(tmp_path / f"{n}.tif", bands, nbits=n) for n in (12, 15))
    assert_array_equal(ImageFiles([second], **ImageFiles([first]).form)[0][..., 0], bands[0])


COLUMNS, ROWS = np.arange(30) + 0.5, np.arange(24) + 0.5
FINE, ROTATED = TRANSFORM @ Affine.scale(0.03), TRANSFORM @ Affine.rotation(20)


@pytest.mark.parametrize(
    ("transform", "x", "y", "expected"),
    [
        (TRANSFORM, COLUMNS + 4, ROWS + 8, TRANSFORM @ Affine.translation(4, 8)),
        (TRANSFORM, 500 + COLUMNS / 100, 6650 - ROWS / 100, TRANSFORM),
        (TRANSFORM.to_gdal(), 500_000 + 10 * COLUMNS, 6_650_000 - 10 * ROWS, TRANSFORM),
        (FINE, np.float32(FINE.c + 0.3 * COLUMNS), np.float32(FINE.f - 0.3 * ROWS), FINE),
        (ROTATED, ROTATED.c + ROTATED.a * COLUMNS, ROTATED.f + ROTATED.e * ROWS, ROTATED),
    ],
    ids=["sliced indices", "kilometres", "GDAL order", "float32", "rotated"],
)
def test_xarray_labels_select_a_part_of_the_declared_grid(transform, x, y, expected):
    attributes = {"crs": "unknown", "transform": transform}
    scene = xarray.DataArray(BANDS[0], {"x": x, "y": y}, ("y", "x"), attrs=attributes)
    windows = Windows(scene, [expected @ (15.5, 8.5)], size=1, coordinates="scene")
    assert windows.pixels.tolist() == [[8, 15]]
