"""A scene at another resolution than the training images is rejected."""

import numpy as np
import pytest
import tifffile
import xarray
from rasterio import CRS, Affine
from rasters import make_counts, write_raster

import skconv
from skconv.datasets import ImageFiles, Windows

PIXELS = make_counts(40, 60)
STROKES = np.where(np.indices((40, 60))[1] > 30, 2, 1)


def write_geotiff(path, side, crs="EPSG:32633", top=4_000_000):
    return write_raster(path, PIXELS[None], crs=crs, transform=Affine(side, 0, 0, 0, -side, top))


def write_imagej(path, side, unit="micron"):
    options = {"resolution": (1 / side, 1 / side), "metadata": {"unit": unit}}
    tifffile.imwrite(path, PIXELS, imagej=True, **options)
    return path


def write_ome(path, side, **unit):
    tifffile.imwrite(path, PIXELS, ome=True, metadata={"PhysicalSizeX": side, **unit})
    return path


def get_fitted_pixel_size(images):
    encoder = skconv.ThresholdEncoder(2)
    return skconv.ConvolutionalFeatures(encoder, patch_size=2, n_patches=50).fit(images).pixel_size_


@pytest.mark.parametrize(
    ("write", "metres"),
    [
        (lambda path: write_geotiff(path, 10), 10),
        (lambda path: write_geotiff(path, 10, "EPSG:2263", 200_000), 3.048),  # in feet
        (lambda path: write_geotiff(path, 1 / 3600, "EPSG:4326", 0), 30.9),  # an arc second
        (lambda path: write_geotiff(path, 1 / 3600, "EPSG:4326", 60), (30.9 * 15.5) ** 0.5),
        (lambda path: write_geotiff(path, 10, None), None),
        (lambda path: write_imagej(path, 0.25), 2.5e-7),
        (lambda path: write_imagej(path, 0.25, r"\u00B5m"), 2.5e-7),
        (lambda path: write_imagej(path, 1 / 72, "inch"), None),
        (lambda path: write_ome(path, 0.25), 2.5e-7),
        (lambda path: write_ome(path, 40, PhysicalSizeXUnit="nm"), 4e-8),
        (lambda path: tifffile.imwrite(path, PIXELS, ome=True), None),
        (lambda path: tifffile.imwrite(path, PIXELS, resolution=(72, 72)), None),
    ],
)
@pytest.mark.parametrize("downsampling", [1, 2])
def test_the_pixel_size_is_that_of_the_resized_files(write, metres, downsampling, tmp_path):
    write(tmp_path / "a.tif")
    images = ImageFiles([tmp_path / "a.tif"], size=(40 // downsampling, 60 // downsampling))
    assert get_fitted_pixel_size(images) == (
        metres and pytest.approx([metres * downsampling] * 2, rel=0.01)
    )


def test_mixed_training_files_give_a_range(tmp_path):
    images = ImageFiles([write_geotiff(tmp_path / f"{side}.tif", side) for side in (20, 10, 60)])
    assert get_fitted_pixel_size(images) == (10, 60)
    assert get_fitted_pixel_size(images[:2]) == (10, 20)


@pytest.mark.parametrize("given", ["path", "xarray"])
def test_a_map_needs_the_resolution_of_the_training_windows(given, tmp_path):
    def make_scene(side):
        if given == "path":
            return write_geotiff(tmp_path / "new.tif", side)
        crs = xarray.DataArray(0, attrs={"crs_wkt": CRS.from_epsg(32633).to_wkt()})
        labels = {"y": -side * np.arange(40), "x": side * np.arange(60), "crs": crs}
        return xarray.DataArray(PIXELS, labels, ("y", "x"))

    windows = Windows(make_scene(10), [(9, 9), (9, 30), (30, 9), (30, 30)], size=8)
    model = skconv.recipes.random_features(4, symmetry="mirror").fit(windows, [0, 1, 0, 1])
    for side in (5, 30):
        with pytest.raises(ValueError, match=f"pixels of {side} m, where the model expects 10 m"):
            skconv.write_map(model, make_scene(side), tmp_path / "map.tif", window=8)
    assert not (tmp_path / "map.tif").exists()
    skconv.write_map(model, make_scene(12), tmp_path / "map.tif", window=8)
    skconv.write_map(model, PIXELS, tmp_path / "map.tif", window=8)
    skconv.set_check_values(model, False)
    skconv.write_map(model, make_scene(30), tmp_path / "map.tif", window=8)


def test_a_pixel_classifier_checks_each_image_by_its_own_magnification(tmp_path):
    images = ImageFiles(
        [write_imagej(tmp_path / "20x.tif", 0.5), write_ome(tmp_path / "40x.tif", 0.25)]
    )
    model = skconv.PixelClassifier(n_scales=1).fit(images[:1], [STROKES])
    skconv.save(model, tmp_path / "model.skops")
    model = skconv.load(tmp_path / "model.skops")
    assert model.predict(images[:1]).shape == (1, 40, 60)
    with pytest.raises(ValueError, match=r"40x.tif: it has pixels of 0.25 um, .* expects 0.5 um"):
        model.predict(images)


def test_new_files_must_be_resized_as_the_training_files_were(tmp_path):
    tiles, scene = [write_ome(tmp_path / "a.tif", 1)], [tmp_path / "scene.tif"]
    tifffile.imwrite(scene[0], make_counts(120, 180))
    model = skconv.recipes.random_features(4, symmetry="mirror")[:-2]
    model.fit(ImageFiles(tiles, size=(20, 30)))
    for refused in ImageFiles(tiles), ImageFiles(tiles, size=(10, 15)), ImageFiles(scene):
        with pytest.raises(ValueError, match=r"with size=\(20, 30\)"):
            model.transform(refused)
    for taken in ImageFiles(scene, size=(20, 30)), ImageFiles(scene, size=(60, 90)), [PIXELS]:
        assert len(model.transform(taken)) == 1
