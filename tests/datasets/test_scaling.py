"""Each file's declared scale and offset are converted to the units of the training files."""

import numpy as np
import pytest
import rasterio
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from rasters import make_counts, write_raster

import skconv
from skconv._io import geotiff
from skconv.cli import main
from skconv.datasets import ImageFiles, Windows
from skconv.datasets._image_files import open_files
from skconv.plot._inspection import read_image

BANDS = make_counts(2, 16, 16, low=1000, high=4000)
SHIFTED_BANDS = BANDS + np.uint16([[[0]], [[1000]]])


def write_scaled(path, bands, offsets, scale=1e-4, **options):
    with rasterio.open(write_raster(path, bands, **options), "r+") as dataset:
        dataset.scales, dataset.offsets = [scale] * len(bands), offsets
    return path


def fit_features(images):
    return skconv.recipes.random_features(4, symmetry="mirror", random_state=0)[:-2].fit(images)


@pytest.fixture
def old(tmp_path):
    return write_scaled(tmp_path / "old.tif", BANDS, [0, 0])


@pytest.fixture
def new(tmp_path):
    return write_scaled(tmp_path / "new.tif", SHIFTED_BANDS, [0, -0.1])


def test_files_of_one_scaling_give_their_stored_values(new, tmp_path):
    unreferenced = write_raster(tmp_path / "plain.tif", SHIFTED_BANDS, georeferenced=False)
    images = ImageFiles([unreferenced, new, new])
    assert images.form["scaling"] == [[1e-4, 0], [1e-4, -0.1]]
    assert_array_equal(np.asarray(images), [SHIFTED_BANDS.transpose(1, 2, 0)] * 3, strict=True)


def test_another_offset_is_converted_unless_scaling_is_empty(old, new):
    expected = BANDS.transpose(1, 2, 0)
    assert_allclose(np.asarray(ImageFiles([old, new])), [expected] * 2)
    assert_array_equal(ImageFiles([new], **ImageFiles([old]).form)[0], expected, strict=True)
    assert_array_equal(ImageFiles([old, new], scaling=[])[1], SHIFTED_BANDS.transpose(1, 2, 0))


def test_a_conversion_keeps_negative_values_and_the_mask(old, tmp_path):
    dark = write_scaled(tmp_path / "dark.tif", BANDS % 500, [-0.1, -0.1], nodata=0)
    with rasterio.open(dark) as dataset:
        expected = dataset.read(masked=True).transpose(1, 2, 0) - 1000.0
    image = ImageFiles([old, dark])[1]
    assert expected.mask.any()
    assert_array_equal(image.mask, expected.mask)
    assert_allclose(image.compressed(), expected.compressed())


def test_an_unselected_band_may_differ(old, new):
    assert ImageFiles([old, new], bands=[0]).dtype == np.uint16


def test_band_files_and_sidecar_files_declare_scaling_too(tmp_path):
    first, second = (write_raster(tmp_path / name, BANDS[:1]) for name in ("a.tif", "b.tif"))
    (tmp_path / "b.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><Offset>-3</Offset><Scale>2</Scale></PAMRasterBand>'
        "</PAMDataset>"
    )
    assert ImageFiles([[first, second]]).form["scaling"] == [[1, 0], [2, -3]]


@pytest.mark.parametrize("check_values", [True, False])
@pytest.mark.parametrize(
    "as_input", [lambda p: ImageFiles([p]), lambda p: Windows(p, [(8, 8)], size=16)]
)
def test_a_model_gets_its_training_units(old, new, tmp_path, as_input, check_values):
    model = fit_features(as_input(old))
    skconv.set_check_values(model, check_values)
    paths = [
        new,
        write_scaled(tmp_path / "fine.tif", 4 * BANDS, [0, 0], 2.5e-5),
        write_scaled(tmp_path / "float.tif", BANDS / 100, [0, 0], 0.01),
    ]
    for path in paths:
        assert_allclose(model.transform(as_input(path)), model.transform(as_input(old)), atol=1e-5)


@pytest.mark.parametrize(("scale", "offset"), [(1, -1000), (1e-4, -0.1)])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_a_georeferenced_file_that_declares_nothing_has_no_offset(
    tmp_path, scale, offset, is_reversed
):
    paths = [
        write_raster(tmp_path / "plain.tif", BANDS),
        write_scaled(tmp_path / "offset.tif", BANDS + 1000, [offset] * 2, scale),
    ]
    training, other = (ImageFiles([path]) for path in paths[:: -1 if is_reversed else 1])
    model = fit_features(training)
    with pytest.warns(UserWarning, match="taken to have the offset 0"):
        assert_allclose(model.transform(other), model.transform(training), atol=1e-5)


def test_a_model_of_arrays_gets_the_stored_values(new):
    array = SHIFTED_BANDS.transpose(1, 2, 0)[None]
    model = fit_features(array)
    with pytest.warns(UserWarning, match="gets the stored values"):
        assert_array_equal(model.transform(ImageFiles([new])), model.transform(array))


def test_the_commands_convert_an_offset(old, new, tmp_path):
    skconv.save(fit_features(ImageFiles([old])), model := tmp_path / "model")
    assert not main(["features", *map(str, (model, old, new)), "-o", str(tmp_path / "f.npy")])
    assert_allclose(*np.load(tmp_path / "f.npy"), atol=1e-5)


def test_a_pixel_classifier_converts_an_offset(old, new):
    model = skconv.PixelClassifier(n_scales=1).fit(ImageFiles([old]), [1 + (BANDS[1] > 2500)])
    actual, expected = (model.predict_proba(ImageFiles([path])) for path in (new, old))
    assert_allclose(actual, expected, atol=1e-4)


def test_gdal_opens_one_of_the_files_that_differ_only_in_position(tmp_path, monkeypatch):
    transforms = [rasterio.Affine(7, 0, 500_000 + 112 * i, 0, -7, 4_000_000) for i in range(4)]
    paths = [
        write_scaled(tmp_path / f"{index}.tif", BANDS, [0, 0], 3, transform=transform)
        for index, transform in enumerate(transforms)
    ]
    calls, read = [], geotiff.read_declarations
    monkeypatch.setattr(geotiff, "read_declarations", lambda d: calls.append(d) or read(d))
    images = ImageFiles(paths)
    assert [images.get_metadata(index).transform for index in range(4)] == transforms
    assert np.asarray(images).shape == (4, 16, 16, 2)
    assert len(calls) == 1


def test_a_conversion_for_a_model_is_not_clipped_to_its_dtype(old, tmp_path):
    model = fit_features(ImageFiles([old]))
    dark = write_scaled(tmp_path / "dark.tif", BANDS, [-0.2, -0.2])
    expected = model.transform(BANDS.transpose(1, 2, 0)[None] - np.float32(2000))
    assert_allclose(model.transform(ImageFiles([dark], **model.image_form_)), expected, atol=1e-4)
    floats = write_raster(tmp_path / "floats.tif", BANDS.astype("f4"))
    with pytest.warns(UserWarning, match="offset 0"), pytest.raises(ValueError, match="Scale it"):
        model.transform(ImageFiles([floats], **model.image_form_))


@pytest.mark.parametrize("attributes", [{"scale_factor": 1e-4}, {"scales": (1e-4, 1e-4)}])
def test_an_array_is_converted_as_its_file_is(old, new, attributes):
    model = fit_features(ImageFiles([new]))
    array = xarray.DataArray(BANDS[None], dims=("n", "band", "y", "x"), attrs=attributes)
    assert_allclose(model.transform(array), model.transform(ImageFiles([old])), atol=1e-4)


BYTES = make_counts(2, 16, 16, low=1, high=250, dtype="u1")


def fit_bytes(directory):
    return fit_features(ImageFiles([write_raster(directory / "bytes.tif", BYTES)]))


@pytest.mark.filterwarnings("ignore:Some images declare a scale")
@pytest.mark.parametrize(("scale", "offset"), [(1, 40), (1, -40), (1.5, 0)])
def test_a_model_of_bytes_gets_no_clipped_values(tmp_path, scale, offset):
    model = fit_bytes(tmp_path)
    path = write_scaled(tmp_path / "a.tif", BYTES, [offset] * 2, scale)
    expected = model.transform(BYTES.transpose(1, 2, 0)[None] * np.float32(scale) + offset)
    assert_allclose(model.transform(ImageFiles([path])), expected, atol=1e-4)
    assert_allclose(model.transform(open_files(model, [path], size=None)), expected, atol=1e-4)
    skconv.save(model, model_path := tmp_path / "model")
    assert not main(["features", str(model_path), str(path), "-o", str(tmp_path / "f.npy")])
    assert_allclose(np.load(tmp_path / "f.npy"), expected, atol=1e-4)
    # With a whole form, no header is read before the dtype is fixed.
    with pytest.raises(ValueError, match=r"a\.tif: .* uint8 cannot hold.*dtype=None"):
        model.transform(ImageFiles([path], **model.image_form_))


@pytest.mark.filterwarnings("ignore:Some images declare a scale")
def test_missing_pixels_do_not_count_as_clipped(tmp_path):
    model, stored = fit_bytes(tmp_path), BYTES.clip(20)
    stored[:, :2] = 0
    path = write_scaled(tmp_path / "a.tif", stored, [-20, -20], 1, nodata=0)
    expected = model.transform(np.ma.masked_equal(stored, 0).transpose(1, 2, 0)[None] - 20)
    assert_allclose(model.transform(ImageFiles([path], **model.image_form_)), expected, atol=1e-5)


def test_a_stated_dtype_warns_if_it_clips_a_conversion(old, tmp_path):
    dark = write_scaled(tmp_path / "dark.tif", BANDS, [-0.2, -0.2])
    form, expected = ImageFiles([old]).form, BANDS.transpose(1, 2, 0) - 2000.0
    with pytest.warns(UserWarning, match="uint16 cannot hold, so they are clipped"):
        assert_array_equal(ImageFiles([dark], **form)[0], expected.clip(0))
    assert_allclose(ImageFiles([dark], **form | {"dtype": None})[0], expected)


def test_a_display_gets_the_training_units(old, new):
    model = fit_features(ImageFiles([old]))
    actual, expected = (read_image(model, ImageFiles([path])) for path in (new, old))
    assert_allclose(actual, expected)
