"""write_map, against predictions on windows that are cut out by hand."""

import numpy as np
import pytest
import rasterio
import xarray
from rasterio.control import GroundControlPoint
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import OneClassSVM

import skconv
from skconv import (
    ConvolutionalFeatures,
    MeanPooler,
    PixelClassifier,
    ThresholdEncoder,
    write_map,
)
from skconv._mapping.windows import WindowModel
from skconv.datasets import ImageFiles, Windows

TRANSFORM = rasterio.Affine(10, 2, 500_000, 1, -20, 4_000_000)  # sheared, with oblong pixels
RNG = np.random.default_rng(0)
ROUGH = np.indices((70, 300))[1] % 100 > 50
SCENE = (1000 + RNG.normal(size=(70, 300, 4)) * np.where(ROUGH, 90, 30)[..., None]).astype("u2")
SIZE, STEP = (8, 12), (5, 17)
TOPS, LEFTS = range(0, 63, 5), range(0, 289, 17)


def by_hand(scene):
    return np.ma.stack([scene[top : top + 8, left : left + 12] for top in TOPS for left in LEFTS])


WINDOWS, SHARE = by_hand(SCENE).data, by_hand(ROUGH).data.mean(axis=(1, 2))
NAMES = np.where(SHARE > 0.5, "forêt, dense", "field")


def filters(**options):
    encoder = ThresholdEncoder(4)
    return ConvolutionalFeatures(encoder, patch_size=3, n_patches=200, random_state=0, **options)


def recipe(head, **options):
    return make_pipeline(filters(**options), MeanPooler(grid=2), head)


def geotiff(path, pixels, **options):
    height, width, count = pixels.shape
    options = {"crs": "EPSG:32633", "transform": TRANSFORM, "dtype": pixels.dtype, **options}
    with rasterio.open(path, "w", "GTiff", width, height, count, **options) as file:
        file.write(np.moveaxis(pixels, 2, 0))
    return path


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    """Give a function that maps windows in many pieces, and returns (cells, bands)."""
    monkeypatch.setattr("skconv._mapping.windows.TILE_VALUES", 40_000)

    def run(model, scene=None, **options):
        scene = geotiff(tmp_path / "scene.tif", SCENE) if scene is None else scene
        write_map(model, scene, tmp_path / "map.tif", window=SIZE, stride=STEP, **options)
        with rasterio.open(tmp_path / "map.tif") as file:
            assert file.shape == (len(TOPS), len(LEFTS))
            return file.read().reshape(file.count, -1).T

    return run


@pytest.fixture(scope="module")
def classifier():
    return recipe(LogisticRegression()).fit(WINDOWS, NAMES)


@pytest.fixture(scope="module")
def segmenter():
    model = PixelClassifier(filters(), head=LogisticRegression(), n_scales=2, random_state=0)
    return model.fit([SCENE[:20]], [np.where(ROUGH[:20], 30, 10)])


def test_a_cell_is_the_prediction_of_its_window_and_lies_at_its_centre(
    classifier, mapped, tmp_path
):
    cells, probabilities = mapped(classifier, all_classes=True), classifier.predict_proba(WINDOWS)
    np.testing.assert_allclose(cells[:, 1], probabilities.max(axis=1), atol=1e-5)
    np.testing.assert_allclose(cells[:, 2:], probabilities, atol=1e-5)
    with rasterio.open(tmp_path / "map.tif") as file:
        names = [file.tags()[f"class_{code:.0f}"] for code in cells[:, 0]]
        assert names == classifier.predict(WINDOWS).tolist()
        assert file.descriptions[1:3] == ("probability", "probability of field")
        assert (file.crs, file.profile["tiled"]) == ("EPSG:32633", True)
        assert file.compression is not None
        assert file.xy(3, 7) == pytest.approx(TRANSFORM @ (LEFTS[7] + 6, TOPS[3] + 4), abs=1e-6)
        assert file.xy(0, 0) == pytest.approx(TRANSFORM @ (6, 4), abs=1e-6)


@pytest.mark.parametrize(
    ("model", "y", "second"),
    [
        (recipe(RidgeClassifier()), np.where(SHARE > 0.5, 2**24 + 1, -3), None),
        (recipe(Ridge()), SHARE, None),
        (recipe(Ridge()), np.column_stack([SHARE, -SHARE, SHARE**2]), None),
        (recipe(OneClassSVM()), None, "decision_function"),
        (recipe(KMeans(3, random_state=0)), None, None),
        (GridSearchCV(recipe(Ridge()), {"ridge__alpha": [1]}, cv=2), SHARE, None),
        (CalibratedClassifierCV(recipe(RidgeClassifier()), cv=2), SHARE > 0.5, "predict_proba"),
    ],
    ids=["large classes", "value", "values", "outliers", "clusters", "search", "wrapper"],
)
def test_any_kind_of_model_is_mapped(model, y, second, mapped):
    bands = [model.fit(WINDOWS, y).predict(WINDOWS)]
    if second:
        bands.append(getattr(model, second)(WINDOWS).reshape(len(WINDOWS), -1).max(axis=1))
    np.testing.assert_allclose(mapped(model), np.column_stack(bands), rtol=0, atol=1e-4)


def test_windows_with_no_whole_patch_are_nodata_and_others_equal_predict(
    classifier, mapped, tmp_path
):
    holed = SCENE.copy()
    holed[:, :160, 2] = holed[30:50, 200:260:2] = 0
    expected = []
    for window in by_hand(np.ma.masked_equal(holed, 0)):
        clean = np.lib.stride_tricks.sliding_window_view(~window.mask.any(axis=2), (3, 3))
        fits = clean.all(axis=(2, 3)).any()
        expected.append(classifier.predict_proba(window[None]).max() if fits else np.nan)
    cells = mapped(classifier, geotiff(tmp_path / "holed.tif", holed, nodata=0))
    np.testing.assert_allclose(cells[:, 1], expected, atol=1e-5)
    np.testing.assert_array_equal(np.isnan(cells[:, 0]), np.isnan(expected))
    assert np.isnan(mapped(classifier, geotiff(tmp_path / "void.tif", 0 * holed, nodata=0))).all()


def test_windows_without_a_valid_patch_cause_no_recomputation_of_complete_ones(
    classifier, mapped, tmp_path, monkeypatch
):
    holed, transform, complete_counts = SCENE.copy(), WindowModel.transform, []
    holed[30:50, 200:260:2] = 0

    def count_complete(windows):
        return np.count_nonzero(~np.ma.getmaskarray(windows).any(axis=(1, 2, 3)))

    def record_transform(model, windows):
        complete_counts.append(count_complete(windows))
        return transform(model, windows)

    monkeypatch.setattr(WindowModel, "transform", record_transform)
    assert np.isnan(mapped(classifier, geotiff(tmp_path / "holed.tif", holed, nodata=0))).any()
    assert sum(complete_counts) == count_complete(by_hand(np.ma.masked_equal(holed, 0)))


def test_ground_control_points_are_converted_to_cells(classifier, mapped, tmp_path):
    transform = rasterio.Affine(10, 0, 500_000, 0, -20, 4_000_000)
    corners = (0, 0), (0, 300), (70, 0)
    points = [GroundControlPoint(r, c, *(transform @ (c, r))) for r, c in corners]
    mapped(classifier, geotiff(tmp_path / "points.tif", SCENE, transform=None, gcps=points))
    with rasterio.open(tmp_path / "map.tif") as file:
        map_points, crs = file.gcps
    assert crs == "EPSG:32633"
    center = rasterio.transform.from_gcps(map_points) @ (7.5, 3.5)
    assert center == pytest.approx(transform @ (LEFTS[7] + 6, TOPS[3] + 4), abs=1e-4)


def test_a_cell_over_missing_ground_is_nodata_though_its_window_reaches_data(classifier, tmp_path):
    holed = SCENE[:20, :30].copy()
    holed[8:11, 10:14] = 0
    scene = geotiff(tmp_path / "holed.tif", holed, nodata=0)
    write_map(classifier, scene, tmp_path / "map.tif", window=9, stride=1)
    with rasterio.open(tmp_path / "map.tif") as file:
        np.testing.assert_array_equal(file.read_masks(1) == 0, holed[4:-4, 4:-4, 0] == 0)


def test_a_file_for_each_band_is_one_scene(classifier, mapped, tmp_path):
    files = [geotiff(tmp_path / f"{band}.tif", SCENE[..., [band]]) for band in range(4)]
    np.testing.assert_array_equal(mapped(classifier, files), mapped(classifier))


def test_an_array_gives_a_plain_tiff_and_may_have_its_channels_first(classifier, mapped):
    first = recipe(LogisticRegression(), channel_axis=1).fit(np.moveaxis(WINDOWS, 3, 1), NAMES)
    expected = mapped(classifier)
    np.testing.assert_allclose(mapped(first), expected, atol=1e-5)
    for model, scene in ((classifier, SCENE), (first, np.moveaxis(SCENE, 2, 0))):
        with pytest.warns(rasterio.errors.NotGeoreferencedWarning):  # when the test reads it
            np.testing.assert_allclose(mapped(model, scene), expected, atol=1e-5)


def test_a_path_is_read_with_the_bands_of_the_training_files(mapped, tmp_path):
    scene = ImageFiles([geotiff(tmp_path / "a.tif", SCENE * np.uint16([1, 1, 2, 2]))], bands=[3, 0])
    model = recipe(Ridge()).fit(Windows(scene, [(20, x) for x in LEFTS[1:]], size=SIZE), LEFTS[1:])
    expected = model.predict(by_hand(scene[0]))
    np.testing.assert_allclose(mapped(model, tmp_path / "a.tif")[:, 0], expected, rtol=1e-4)


def test_an_xarray_scene_is_placed_by_its_coordinates(segmenter, tmp_path):
    system = xarray.DataArray(0, attrs={"crs_wkt": rasterio.CRS.from_epsg(32633).to_wkt()})
    coords = {"y": 990 - 20 * np.arange(70), "x": 505 + 10 * np.arange(300), "spatial_ref": system}
    scene = xarray.DataArray(SCENE.transpose(2, 1, 0), coords, ("band", "x", "y"))
    write_map(segmenter, scene, tmp_path / "map.tif")
    with rasterio.open(tmp_path / "map.tif") as file:
        assert (file.crs.to_epsg(), file.transform) == (
            32633,
            rasterio.Affine(10, 0, 500, 0, -20, 1000),
        )
    assert Windows(scene, [(531, 951)], size=3, coordinates="scene").pixels.tolist() == [[2, 3]]


def test_an_array_as_rasterio_reads_it_is_named_as_channels_first(classifier, mapped):
    with pytest.raises(ValueError, match="channels first"):
        mapped(classifier, SCENE.transpose(2, 0, 1))


def test_a_pixel_classifier_fills_the_scenes_own_grid(segmenter, tmp_path, capsys):
    holed = np.where(np.arange(70)[:, None, None] // 10 == 3, 0, SCENE)
    scene = geotiff(tmp_path / "scene.tif", holed, nodata=0)
    write_map(segmenter, scene, tmp_path / "map.tif", verbose=True)
    assert "100%" in capsys.readouterr().err
    masked = np.ma.masked_equal(holed, 0)
    with rasterio.open(tmp_path / "map.tif") as file:
        assert file.transform == TRANSFORM
        classes, probability = file.read(1, masked=True), file.read(2)
    np.testing.assert_array_equal(classes.filled(0), segmenter.predict([masked])[0].filled(0))
    np.testing.assert_allclose(probability, segmenter.predict_proba([masked])[0].max(axis=2))
    assert (classes == np.where(ROUGH, 30, 10)).mean() > 0.9


def test_a_failure_leaves_the_older_map(classifier, mapped, tmp_path):
    mapped(classifier)
    statistics = tmp_path / "map.tif.aux.xml"
    statistics.write_text("<PAMDataset/>")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    spoilt = SCENE.astype(float)
    spoilt[66, 280] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        mapped(classifier, spoilt)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    mapped(classifier)
    assert not statistics.exists()


def test_a_full_disk_leaves_the_older_map(segmenter, tmp_path):
    resource = pytest.importorskip("resource")
    write_map(segmenter, SCENE, tmp_path / "map.tif")
    older, limits = (tmp_path / "map.tif").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (len(older) // 2, len(older) - 100):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError, match=r"map\.tif"):
                write_map(segmenter, SCENE, tmp_path / "map.tif")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert [path.read_bytes() for path in tmp_path.iterdir()] == [older]


def test_bad_requests_are_refused_with_their_cause(classifier, segmenter, tmp_path):
    scene, output = geotiff(tmp_path / "scene.tif", SCENE), tmp_path / "map.tif"
    regressor = recipe(Ridge()).fit(WINDOWS, SHARE)
    of_any_size = recipe(Ridge()).fit([SCENE[:8, :8], SCENE[:9, :9]], [0, 1])
    for model, source, target, options, message in [
        (of_any_size, scene, output, {}, "size of its training images"),
        (classifier, scene, output, {"window": 80}, "only 70x300"),
        (classifier, scene, output, {"window": 8, "stride": 0}, "stride"),
        (classifier, SCENE[..., :2], output, {"window": 8}, "same channels"),
        (classifier[:-1], scene, output, {"window": 8}, "can predict"),
        (regressor, scene, output, {"window": 8, "all_classes": True}, "predict_proba"),
        (segmenter, scene, output, {"window": 8}, "without window"),
        (segmenter, scene, scene, {}, "the images themselves"),
    ]:
        with pytest.raises(ValueError, match=message):
            write_map(model, source, target, **options)
    with pytest.raises(NotFittedError):
        write_map(PixelClassifier(), scene, output)
    assert list(tmp_path.iterdir()) == [scene]


@pytest.mark.parametrize("size", [SIZE, (4, 6)])
def test_windows_have_the_size_of_the_training_files_and_are_resized_like_them(size, tmp_path):
    paths = [geotiff(tmp_path / f"{i}.tif", window) for i, window in enumerate(WINDOWS[:40])]
    files = ImageFiles(paths, size=size)
    model = recipe(Ridge()).fit(files, SHARE[:40])
    write_map(model, geotiff(tmp_path / "scene.tif", SCENE), tmp_path / "map.tif", stride=STEP)
    with rasterio.open(tmp_path / "map.tif") as file:
        np.testing.assert_allclose(file.read(1).ravel()[:40], model.predict(files), atol=1e-5)


@pytest.mark.parametrize("stated", [False, True])
def test_windows_follow_a_stated_size_but_not_the_copy_from_before_a_refit(stated, tmp_path):
    paths = [geotiff(tmp_path / f"{i}.tif", window) for i, window in enumerate(WINDOWS[:40])]
    skconv.save(recipe(Ridge()).fit(ImageFiles(paths, size=10), SHARE[:40]), tmp_path / "model")
    model = skconv.load(tmp_path / "model").fit(ImageFiles(paths, size=12), SHARE[:40])
    if stated:
        model.image_form_ = {"size": (13, 13)}
    skconv.set_check_values(model, False)
    write_map(model, geotiff(tmp_path / "scene.tif", SCENE), tmp_path / "map.tif", stride=STEP)
    expected = model.predict(ImageFiles(paths, size=13 if stated else 12))
    with rasterio.open(tmp_path / "map.tif") as file:
        np.testing.assert_allclose(file.read(1).ravel()[:40], expected, atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda m: CalibratedClassifierCV(m, cv=2), OneVsRestClassifier])
def test_a_wrapped_model_keeps_its_choice_of_bands_and_its_checks(wrap, mapped, tmp_path):
    scene = ImageFiles([path := geotiff(tmp_path / "a.tif", SCENE)], bands=[2, 0])
    windows = Windows(scene, [(top + 4, left + 6) for top in TOPS for left in LEFTS], size=SIZE)
    model = wrap(recipe(LogisticRegression())).fit(windows, SHARE > 0.5)
    expected = model.predict_proba(WINDOWS[..., [2, 0]]).max(axis=1)
    np.testing.assert_allclose(mapped(model, path)[:, 1], expected, atol=1e-5)
    coarse = geotiff(tmp_path / "b.tif", SCENE, transform=TRANSFORM @ TRANSFORM.scale(3))
    with pytest.raises(ValueError, match="has pixels of"):
        mapped(model, coarse)
    skconv.set_check_values(model, False)
    np.testing.assert_allclose(mapped(model, coarse)[:, 1], expected, atol=1e-5)


def test_an_xarray_scene_may_state_its_system_as_an_attribute(classifier, mapped, tmp_path):
    places = {"y": -10.0 * np.arange(70), "x": 10.0 * np.arange(300)}
    scene = xarray.DataArray(SCENE, places, ("y", "x", "band"), attrs={"crs": "epsg:32633"})
    mapped(classifier, scene)
    with rasterio.open(tmp_path / "map.tif") as file:
        assert file.crs == "EPSG:32633"
