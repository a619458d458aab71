"""The windows around points equal those that GDAL or NumPy cut out."""

import pickle

import dask.array
import numpy as np
import pytest
import rasterio
import xarray
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasters import GEOREFERENCE, assert_same, make_counts, write_raster
from sklearn.model_selection import cross_val_score, train_test_split

from skconv import recipes
from skconv._io import opening
from skconv.datasets import ImageFiles, Windows

SCENE = make_counts(40, 50, 3)
POINTS = [(20, 30), (0, 0), (39, 49), (1, 25)]


def extract_windows(scene, points, height, width):
    """Cut the windows out of a scene with a masked margin."""
    padded = np.ma.masked_all(np.add(scene.shape, (2 * height, 2 * width, 0)), scene.dtype)
    padded[height:-height, width:-width] = scene
    corners = np.add(points, (height - height // 2, width - width // 2))
    return np.ma.stack([padded[r : r + height, c : c + width] for r, c in corners])


@pytest.fixture
def path(tmp_path):
    return write_raster(tmp_path / "scene.tif", SCENE.transpose(2, 0, 1))


@pytest.mark.parametrize("size", [(5, 5), (4, 7), (90, 2)])
def test_any_kind_of_scene_gives_the_same_windows(tmp_path, path, size):
    bands = [write_raster(tmp_path / f"{i}.tif", SCENE[None, ..., i]) for i in range(3)]
    named = xarray.DataArray(SCENE.transpose(2, 0, 1), dims=("band", "y", "x"))
    with pytest.importorskip("h5py").File(tmp_path / "scene.h5", "w") as file:
        stores = [file.create_dataset("a", data=SCENE), zarr.array(SCENE), dask.array.array(SCENE)]
        stores += [named, named.chunk(), named.transpose("x", "band", "y")]
        for scene in (SCENE, path, str(path), bands, ImageFiles([path]), *stores):
            assert_same(
                np.asanyarray(Windows(scene, POINTS, size=size)),
                extract_windows(SCENE, POINTS, *size),
            )


def test_a_grey_scene_keeps_its_mask():
    scene = np.ma.masked_less(SCENE[..., 0], 50)
    named = xarray.DataArray(scene.filled(7).T, dims=("x", "y"), attrs={"_FillValue": 7})
    expected = extract_windows(scene[..., None], POINTS, 5, 5)
    for each in (scene, named):
        assert_same(np.asanyarray(Windows(each, POINTS, size=5)), expected)


@pytest.mark.parametrize("angle", [0, 30])
def test_a_large_scene_is_read_in_windows_at_map_coordinates(tmp_path, monkeypatch, angle):
    transform = GEOREFERENCE["transform"] @ rasterio.Affine.rotation(angle)
    path = write_raster(tmp_path / "a.tif", make_counts(2, 600, 500), nodata=0, transform=transform)
    monkeypatch.setattr(opening, "MAX_PIXELS", 81)
    positions = [(300.9, 20.1), (0.2, 0.7), (599.5, 499.9)]
    points = [transform @ (column, row) for row, column in positions]
    windows = Windows(path, points, size=9, coordinates="scene")
    with rasterio.open(path) as file:
        assert_array_equal(windows[:, 4:5, 4:5][:, 0, 0], list(file.sample(points)))
        scene = file.read(masked=True).transpose(1, 2, 0)
    expected = extract_windows(scene, np.floor(positions).astype(int), 9, 9)
    assert_same(np.asanyarray(pickle.loads(pickle.dumps(windows))), expected)


def test_a_resized_scene_keeps_its_position_and_its_bands(path):
    files = ImageFiles([path], size=(20, 10), bands=[2])
    windows = Windows(files, [(500_499, 3_999_601)], size=3, coordinates="scene")
    assert windows.pixels.tolist() == [[19, 9]]
    assert windows.form == {**files.form, "size": (3, 3)}
    metadata = windows.get_metadata(0)
    assert (metadata.crs, metadata.transform @ (1, 1)) == (
        GEOREFERENCE["crs"],
        (500_450, 3_999_620),
    )


def test_bands_of_different_extents_are_rejected(tmp_path, path):
    moved = GEOREFERENCE["transform"] @ rasterio.Affine.translation(1, 0)
    for georeferencing in ({"transform": moved}, {"crs": "EPSG:32634"}):
        other = write_raster(tmp_path / "other.tif", SCENE.transpose(2, 0, 1), **georeferencing)
        with pytest.raises(ValueError, match=r"different extents.*other\.tif"):
            Windows([path, other], POINTS, size=3)


def test_indexing_is_lazy_and_agrees_with_numpy():
    windows, expected = Windows(SCENE, POINTS, size=5), extract_windows(SCENE, POINTS, 5, 5)
    for key in (np.s_[::-2], [3, 3, 0], np.arange(4) > 1, ([1, 0], ...)):
        assert isinstance(windows[key], Windows)
        assert_same(np.asanyarray(windows[key]), expected[key])
    for key in (-1, np.s_[1:, 1:3, 2:], np.s_[2, :2]):
        assert_same(windows[key], expected[key])


def test_model_selection_takes_small_windows_of_many_bands():
    scene = make_counts(30, 60, 9)
    scene[::2, 30:] += 2000  # stripes
    points = np.array([(row, column) for row in range(30) for column in (0, 9, 50, 59)])
    windows, y = Windows(scene, points, size=4), points[:, 1] > 30
    model = recipes.random_features(8, random_state=0)
    model.set_params(conv__n_patches=500, conv__patch_size=2, pool__grid=1)
    X_train, X_test, y_train, y_test = train_test_split(windows, y, random_state=0)
    assert_allclose(cross_val_score(model, X_train, y_train, cv=2), 1)
    assert model.fit(X_train, y_train).score(X_test, y_test) == 1


@pytest.mark.parametrize(
    ("points", "coordinates", "message"),
    [
        ([(1, 1), (40, 3), (-1, 3)], "pixels", r"Point 1, \(40, 3\), is outside.*40 rows.* 2 such"),
        ([(np.nan, 3)], "pixels", r"Point 0, \(nan, 3\), is outside"),
        ([(15.2, 36.1)], "pixels", "no pixel of.*coordinates='scene'"),
        ([(15.2, 36.1)], "scene", r"\(15.2, 36.1\), is outside.*x from 500000 to 500500"),
        ([(499_999, 3_999_999)], "scene", "Point 0.*outside"),
        ([1, 2], "pixels", r"shape \(n, 2\)"),
        ([(1, 2)], "map", "coordinates must be one of"),
    ],
)
def test_a_bad_point_is_named(path, points, coordinates, message):
    with pytest.raises(ValueError, match=message):
        Windows(path, points, size=3, coordinates=coordinates)


def test_a_bad_scene_is_named(tmp_path, path):
    Image.new("L", (9, 9)).save(tmp_path / "a.png")
    for scene, message in [
        (SCENE, "no coordinates"),
        (tmp_path / "a.png", "no coordinates"),
        (SCENE[None], r"got \(1, 40, 50, 3\)"),
        (make_counts(13, 300, 400), "transpose"),
        (zarr.array(make_counts(13, 300, 400)), "transpose"),
        (ImageFiles([path, path]), "these ImageFiles hold 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            Windows(scene, [(1, 1)], size=3, coordinates="scene")
