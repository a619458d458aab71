"""Images whose bands come in another order than a model's are rejected."""

import numpy as np
import pytest
import rasterio
import tifffile
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from rasters import make_counts, write_raster
from sklearn.pipeline import make_pipeline

import skconv
from skconv.datasets import ImageFiles, Windows

BANDS, NAMES, OTHER = make_counts(3, 16, 16), np.array(["red", "green", "blue"]), [2, 0, 1]


def write_geotiff(path, order):
    with rasterio.open(write_raster(path, BANDS[order]), "r+") as file:
        file.descriptions = NAMES[order].tolist()
    return path


def write_ome(path, order):
    metadata = {"axes": "CYX", "Channel": {"Name": NAMES[order].tolist()}}
    tifffile.imwrite(path, BANDS[order], ome=True, photometric="minisblack", metadata=metadata)
    return path


def fit_features(X):
    conv = skconv.ConvolutionalFeatures(skconv.ThresholdEncoder(2), patch_size=2, n_patches=100)
    return make_pipeline(conv, skconv.MeanPooler()).fit(X)


@pytest.mark.parametrize("write", [write_geotiff, write_ome])
def test_files_that_name_their_bands(write, tmp_path):
    usual, other = write(tmp_path / "a.tif", [0, 1, 2]), write(tmp_path / "b.tif", OTHER)
    with pytest.raises(ValueError, match=r"b\.tif: it has its bands in the order \['blue'"):
        ImageFiles([usual, other])
    model = fit_features(ImageFiles([usual]))
    with pytest.raises(ValueError, match="in the order"):
        model.transform(ImageFiles([other]))
    expected = model.transform(ImageFiles([usual]))
    assert_array_equal(model.transform(ImageFiles([other], bands=[1, 2, 0])), expected)
    skconv.set_check_values(model, False)
    assert not np.allclose(model.transform(ImageFiles([other])), expected)


@pytest.mark.parametrize("as_input", [lambda image: [image], lambda image: image.expand_dims("n")])
def test_xarray_arrays_that_label_their_bands(as_input):
    image = xarray.DataArray(BANDS, {"band": NAMES}, ("band", "y", "x"))
    model = fit_features(as_input(image))
    with pytest.raises(ValueError, match="in the order"):
        model.transform(as_input(image[OTHER]))
    renamed = image.assign_coords(band=["B04", "B03", "B02"])
    assert_array_equal(model.transform(as_input(renamed)), model.transform(as_input(image)))
    with pytest.raises(ValueError, match="Image 1: it has its bands in the order"):
        fit_features([image, image[OTHER]])


@pytest.mark.parametrize(
    "as_input",
    [lambda x: [x], lambda x: x.expand_dims("time"), lambda x: Windows(x, [(8, 8)], size=16)],
)
def test_xarray_arrays_with_another_offset(as_input):
    plain = xarray.DataArray(BANDS, dims=("band", "y", "x"))
    old = plain.assign_attrs(scale_factor=1e-4, add_offset=0)
    new = (plain + 1000).assign_attrs(scale_factor=1e-4, add_offset=-0.1)
    model = fit_features(as_input(old))
    expected = model.transform(as_input(old))
    assert_allclose(model.transform(as_input(new)), expected, atol=1e-6)
    assert_array_equal(model.transform(as_input(plain)), expected)
    assert_array_equal(
        model.transform(as_input(plain.astype("f4").assign_attrs(new.attrs))), expected
    )
    assert_allclose(fit_features([plain, old, new])[0].center_, BANDS.mean(axis=(1, 2)), rtol=0.2)


def test_files_that_were_reordered_for_training_must_be_reordered_again(tmp_path):
    paths = [write_raster(tmp_path / "a.tif", BANDS)]
    model = fit_features(training := ImageFiles(paths, bands=OTHER))
    with pytest.raises(ValueError, match=r"where \[2, 0, 1\] is expected"):
        model.transform(ImageFiles(paths))
    sorted_file = ImageFiles([write_raster(tmp_path / "b.tif", BANDS[OTHER])], bands=[0, 1, 2])
    assert_array_equal(model.transform(sorted_file), model.transform(training))


def test_the_channels_of_a_stack_are_compared_in_every_plane(tmp_path):
    for name, order in ("a", [0, 1, 2]), ("b", OTHER):
        metadata = {"axes": "ZCYX", "Channel": {"Name": NAMES[order].tolist()}}
        stack = np.stack([BANDS[order]] * 2)
        tifffile.imwrite(
            tmp_path / name, stack, ome=True, photometric="minisblack", metadata=metadata
        )
    with pytest.raises(ValueError, match="in the order"):
        ImageFiles([tmp_path / "a", tmp_path / "b"])


def test_a_chosen_band_must_not_lie_elsewhere_in_another_file(tmp_path):
    usual, other = (
        write_geotiff(tmp_path / "a.tif", [0, 1, 2]),
        write_geotiff(tmp_path / "b.tif", [2, 1, 0]),
    )
    assert ImageFiles([usual, other], bands=[1]).shape == (2, 16, 16, 1)
    with pytest.raises(ValueError, match="in the order"):
        fit_features(ImageFiles([usual], bands=[0])).transform(ImageFiles([other], bands=[0]))


def test_windows_keep_the_names_that_rioxarray_gives(tmp_path):
    attributes = {"long_name": tuple(NAMES)}
    scene = xarray.DataArray(BANDS, {"band": [1, 2, 3]}, ("band", "y", "x"), attrs=attributes)
    model = fit_features(ImageFiles([write_geotiff(tmp_path / "a.tif", [0, 1, 2])]))
    assert len(model.transform(Windows(scene, [(8, 8)], size=16))) == 1
    with pytest.raises(ValueError, match=r"in the order \['blue', 'red', 'green'\]"):
        model.transform(Windows(scene[OTHER], [(8, 8)], size=16))


def test_a_band_with_another_name_among_equal_names_gives_a_warning():
    def make_named_images(*names):
        return [xarray.DataArray(BANDS, {"band": list(names)}, ("band", "y", "x"))]

    model = fit_features(make_named_images("B03", "B04", "B08"))
    with pytest.warns(UserWarning, match="another band name where 'B08' is expected"):
        model.transform(make_named_images("B03", "B04", "B12"))
    expected = model.transform(make_named_images("B03", "B04", "B08"))
    for names in ("B03", "B04", "B8"), ("b1", "b2", "b5"):
        assert_array_equal(model.transform(make_named_images(*names)), expected)


def test_a_file_whose_bands_xarray_reordered_for_training_must_be_reordered_again(tmp_path):
    paths = [write_raster(tmp_path / "a.tif", BANDS)]
    image = xarray.DataArray(BANDS, {"band": [1, 2, 3]}, ("band", "y", "x")).sel(band=[3, 1, 2])
    model = fit_features([image])
    for form in {}, model[0].image_form_:
        with pytest.raises(ValueError, match="in the order"):
            model.transform(ImageFiles(paths, **form))
    assert_array_equal(model.transform(ImageFiles(paths, bands=OTHER)), model.transform([image]))


@pytest.mark.parametrize(
    ("trained", "fine", "wrong"),
    [
        ("B02 B03 B04", "B2 B3 B4", "B02 B04 B08"),
        ("B02_10m B03_10m B11_20m", "B02 B03 B11", "B11 B03 B02"),
        ("frame1 frame2 frame3", "frame2 frame3 frame4", "frame3 frame2 frame1"),
    ],
)
def test_the_files_of_bands_are_told_apart_by_their_names(trained, fine, wrong, tmp_path):
    def open_band_files(plot, tags, **options):
        paths = (tmp_path / f"{plot}_{tag}.tif" for tag in tags.split())
        return ImageFiles([list(map(write_raster, paths, BANDS[:, None], strict=True))], **options)

    model = fit_features(training := open_band_files("a", trained))
    assert_array_equal(model.transform(open_band_files("b", fine)), model.transform(training))
    with pytest.raises(ValueError, match="If only the names are wrong"):
        model.transform(open_band_files("c", wrong))
    assert len(model.transform(open_band_files("c", wrong, band_names=[]))) == 1


def test_the_files_of_bands_must_cover_the_same_extent(tmp_path):
    def write_band(name, side, shift):
        transform = rasterio.Affine(160 / side, 0, 500_000 + shift, 0, -160 / side, 4_000_000)
        return write_raster(tmp_path / name, BANDS[:1, :side, :side], transform=transform)

    paths = write_band("a.tif", 16, 0), write_band("b.tif", 4, 15)
    assert ImageFiles([paths]).shape == (1, 16, 16, 2)
    with pytest.raises(ValueError, match=r"c\.tif: the band files have different extents"):
        ImageFiles([[write_band("a.tif", 16, 0), write_band("c.tif", 16, 30)]])


def test_a_list_of_files_of_different_sizes_keeps_what_they_state(tmp_path):
    usual, other = (
        write_geotiff(tmp_path / "a.tif", [0, 1, 2]),
        write_geotiff(tmp_path / "b.tif", OTHER),
    )
    images = [ImageFiles([usual]), ImageFiles([write_raster(tmp_path / "c.tif", BANDS[:, :9])])]
    model = fit_features(images)
    assert (model[0].image_form_["size"], model[0].pixel_size_) == (None, (10, 10))
    assert_array_equal(model.transform(images), model.transform([each[0] for each in images]))
    with pytest.raises(ValueError, match="in the order"):
        model.transform([images[1], ImageFiles([other])])
