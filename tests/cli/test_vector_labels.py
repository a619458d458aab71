"""Labels from vector files, in the library and in `fit` and `score`."""

import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from rasterio.warp import transform_geom
from shapely import LineString, MultiPoint, Point, box
from shell import SMALL_RECIPE, get_error, get_output, make_image, parse_csv, run_cli, write_image
from sklearn import metrics

import skconv
from skconv.datasets import read_vector_labels

CRS = "EPSG:32633"
TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)
FIT = "fit", "scene.tif", "--labels", "cover.gpkg", "-o", "m.skops"
POLYGONS = [box(x, y, x + 6, y + 5) for x in (4, 52) for y in (4, 20, 36)]
NAMES = ["water"] * 3 + ["<forest>"] * 3


def write_scene(path="scene.tif", crs=CRS):
    """Write 48x64 pixels with a bright right half, and nodata in rows 44-47."""
    pixels = make_image(10, (48, 64))
    pixels[:, 32:] += 120
    pixels[44:] = 0
    profile = {"width": 64, "height": 48, "count": 3, "dtype": "uint8", "nodata": 0}
    with rasterio.open(path, "w", crs=crs, transform=TRANSFORM, **profile) as file:
        file.write(pixels.transpose(2, 0, 1))


def write_features(geometries, values, path="cover.gpkg", crs=CRS, columns=("cover",), **options):
    """Write `geometries`, which are in pixel coordinates, in `crs`."""
    projected = shapely.transform(geometries, lambda xy: np.column_stack(TRANSFORM @ tuple(xy.T)))
    if crs != CRS:
        projected = [shapely.geometry.shape(transform_geom(CRS, crs, each)) for each in projected]
    values = np.array(values)
    values = values.astype(object) if values.dtype.kind == "U" else values
    fields = [values] * len(columns)
    wkb = shapely.to_wkb(projected)
    pyogrio.raw.write(path, wkb, fields, columns, crs=crs, geometry_type="Unknown", **options)


def read_mask(path="cover.gpkg", **options):
    return read_vector_labels(path, "scene.tif", **options).to_mask()[0][..., 0]


@pytest.fixture(autouse=True)
def write_default_scene(use_empty_directory):
    write_scene()


@pytest.mark.parametrize(
    ("path", "crs"), [("a.gpkg", CRS), ("a.geojson", "EPSG:4326"), ("a.shp", "EPSG:3857")]
)
def test_polygons_are_reprojected(path, crs):
    write_features(POLYGONS, NAMES, path, crs)
    expected = np.full((48, 64), -1)
    for top in 4, 20, 36:
        expected[top : top + 5, 4:10], expected[top : top + 5, 52:58] = 2, 1
    np.testing.assert_array_equal(read_mask(path), expected)
    assert read_vector_labels(path, "scene.tif").class_names == {1: "<forest>", 2: "water"}


def test_lines_and_points_keep_integer_labels():
    line, points = LineString([(2.5, 3.5), (9.5, 3.5)]), MultiPoint([(1.5, 8.5), (70, 3)])
    write_features([line, Point(20.5, 30.5), points], [0, 40, 7])
    expected = np.full((48, 64), -1)
    expected[3, 2:10], expected[30, 20], expected[8, 1] = 0, 40, 7
    np.testing.assert_array_equal(read_mask(), expected)


def test_mask_windows_match_the_whole_mask():
    vertices = np.random.default_rng(0).uniform(-5, 60, (8, 3, 2))
    write_features([*shapely.linestrings(vertices[:6]), *shapely.polygons(vertices[6:])], range(8))
    mask = read_vector_labels("cover.gpkg", "scene.tif").to_mask()
    tiles = [
        [mask[0, y : y + 8, x : x + 8][..., 0] for x in range(0, 64, 8)] for y in range(0, 48, 8)
    ]
    np.testing.assert_array_equal(np.block(tiles), mask[0][..., 0])


def test_unusable_features_are_counted_and_named(caplog):
    unusable = [box(70, 0, 80, 9), box(4, 45, 9, 47), box(20.1, 9.1, 20.3, 9.3), None]
    duplicates = [POLYGONS[0]] * 2  # these hide each other, but are usable
    geometries = [*unusable, *POLYGONS[1:3], *duplicates, POLYGONS[0]]
    write_features(geometries, ["ice", *["water"] * 3, None, " ", *["water"] * 3])
    labels = read_vector_labels("cover.gpkg", "scene.tif")
    assert labels.ids.tolist() == [7, 8, 9]
    assert {reason: ids.tolist() for reason, ids in labels.skipped.items()} == {
        "outside the scene": [1],
        "on nodata": [2],
        "covering no pixel centre": [3],
        "without a geometry": [4],
        "without a label": [5, 6],
    }
    assert "cover.gpkg: left out 2 feature(s) without a label (ID 5, 6)" in caplog.text
    assert "no feature is left of class ice" in caplog.text


def test_feature_outside_the_projection_domain_is_outside_the_scene():
    wkb = shapely.to_wkb(shapely.points([(105, 0), (15.001, 45.152)]))
    options = {"crs": "EPSG:4326", "geometry_type": "Point"}
    pyogrio.raw.write("cover.gpkg", wkb, [np.array([128, 128])], ["cover"], **options)
    labels = read_vector_labels("cover.gpkg", "scene.tif")
    assert (labels.ids.tolist(), labels.skipped["outside the scene"].tolist()) == ([2], [1])
    mask = labels.to_mask()[0]
    assert (mask.dtype, np.unique(mask).tolist()) == (np.int16, [-1, 128])


def test_overlapping_classes_are_named_and_unlabelled(caplog):
    write_features([box(0, 0, 6, 4), box(4, 0, 9, 4), box(9, 0, 12, 4)], ["a", "b", "a"])
    assert read_mask()[0, :13].tolist() == [1, 1, 1, 1, -1, -1, 2, 2, 2, 1, 1, 1, -1]
    assert "(ID 1 (a) and 2 (b))" in caplog.text


@pytest.mark.slow
def test_large_scene_is_not_rasterised_whole():
    profile = {"width": 10_000, "height": 10_000, "count": 1, "dtype": "uint8", "tiled": True}
    rasterio.open("big.tif", "w", crs=CRS, transform=TRANSFORM, compress="lzw", **profile).close()
    write_features([LineString([(0.5, 0.5), (9999.5, 9999.5)])], [3])
    tracemalloc.start()
    try:
        window = read_vector_labels("cover.gpkg", "big.tif").to_mask()[0, 9000:9004, 9000:9004]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(window[..., 0], np.eye(4) * 4 - 1)
    assert peak_bytes < 40e6


def test_fit_and_score_use_class_names():
    write_features([*POLYGONS, box(70, 0, 80, 9)], [*NAMES, "water"])
    status, stdout, stderr = run_cli(*FIT, "--balanced", "--report", "r.html")
    assert status == 0
    assert "(ID 7)" in stderr
    assert "Features: 6 used; 1 outside the scene" in stdout
    assert "Class 2 (water): 90 labelled pixels in 3 group(s)" in stdout
    assert "Mean IoU: 100.0%" in stdout
    assert "<th>&lt;forest&gt;</th>" in Path("r.html").read_text()
    model = skconv.load("m.skops")
    assert (model.class_names_, model.class_weight) == (["<forest>", "water"], "balanced")

    names = ["water", "water", "ice", "water", "<forest>", "<forest>"]
    write_features(POLYGONS, names, "test.gpkg")
    stdout = get_output(
        "score", "m.skops", "scene.tif", "--labels", "test.gpkg", "--report", "r.html"
    )
    assert "counted as mistakes: ice" in stdout
    for name in "water", "<forest>", "ice":
        iou, dice = (
            score(names, NAMES, labels=[name], average="macro")
            for score in (metrics.jaccard_score, metrics.f1_score)
        )
        assert re.search(rf"{iou:.1%} +{dice:.1%} +{30 * names.count(name)}  {name}", stdout)
        assert f"<td>{iou:.1%}</td><td>{dice:.1%}</td>" in Path("r.html").read_text()
    assert ">60</td>\n</tr>\n</table></div>" in Path("r.html").read_text()


def test_one_block_gives_no_held_out_score():
    write_features(POLYGONS, NAMES)
    assert "in 2 group(s)" in get_output(*FIT, "--block-size", "32x64")
    status, stdout, stderr = run_cli(*FIT, "--block-size", 64, "--report", "r.html")
    assert status == 1
    assert "Saved m.skops\nNo held-out score" in stdout
    assert "r.html was not written" in stderr


def test_masks_get_a_held_out_score():
    mask = np.zeros((48, 64), np.uint8)
    mask[4, 4:10] = mask[30, 4:10] = 1
    mask[4, 50:56] = 2
    write_image(Path("mask.png"), mask)
    options = "--masks", "mask.png", "--unlabelled", 0, "--balanced", "--report", "r.html"
    stdout = get_output("fit", "scene.tif", *options, "-o", "m.skops")
    assert "held-out groups, with 12 labelled pixels" in stdout
    assert "Not tested, with too few groups: 2" in stdout
    assert "Mean Dice" in Path("r.html").read_text()


def test_windows_are_fitted_scored_and_mapped():
    points = [Point(x + 0.5, y + 0.5) for x in (6, 20, 44, 58) for y in range(5, 40, 8)]
    write_features(points, ["water"] * 10 + ["forest"] * 10)
    outputs = "--report", "r.html", "--predictions", "p.csv"
    stdout = get_output(*FIT, "--window", 9, "--block-size", 16, *SMALL_RECIPE, *outputs)
    assert "Groups: 12; each is held out whole" in stdout
    assert "Image size: 9x9" in stdout
    assert parse_csv(Path("p.csv").read_text("utf-8-sig"))[1][:2] == ["feature 1", "water"]
    stdout = get_output("score", "m.skops", *FIT[1:4], "--report", "r.html")
    assert "20 of the 20 images are the model's training images, such as feature 1" in stdout
    assert "Windows of 9x9" in get_output("map", "m.skops", "scene.tif", "-o", "map.tif")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--column", "class"], "has no column 'class'. Set --column to one of: cover."),
        (["--layer", "roads"], "has no layer 'roads'"),
        (["--labels", "layers.gpkg"], "several layers. Set --layer to one of: a, b."),
        (["--labels", "columns.gpkg"], "several columns. Set --column to one of: a, b."),
        (["--labels", "absent.gpkg"], "absent.gpkg: No such file"),
        (["--labels", "scene.json"], "scene.json as a vector file"),
        (["--recipe", "tiles"], "--recipe is not for a pixel classifier"),
        (["--unlabelled", 0], "--unlabelled does not go with vector labels"),
        (["--masks", "scene.tif"], "--labels does not go with --masks"),
        (["--labels", "a.csv", "--window", 8], "--window needs --labels FILE.gpkg"),
        (["-o", "cover.gpkg"], "one of the inputs"),
        (["--report", "scene.tif"], "one of the inputs"),
        (["--labels", "a.shp", "-o", "a.dbf"], "would be replaced"),
    ],
)
def test_invalid_options_are_rejected(options, expected):
    write_features(POLYGONS, NAMES)
    write_features(POLYGONS, NAMES, "a.shp")
    write_features(POLYGONS, NAMES, "columns.gpkg", columns=["a", "b"])
    for layer in "a", "b":
        write_features(POLYGONS, NAMES, "layers.gpkg", layer=layer)
    Path("scene.json").write_text("{}")
    assert expected in get_error(*FIT, *options)


def test_missing_crs_names_the_file():
    write_features(POLYGONS, NAMES, "a.shp")
    write_scene("plain.tif", crs=None)
    assert "plain.tif declares no CRS" in get_error(
        "fit", "plain.tif", "--labels", "a.shp", "-o", "m"
    )
    Path("a.prj").unlink()
    assert "a.shp declares no CRS" in get_error(*FIT, "--labels", "a.shp")
    geometry = {"type": "Point", "coordinates": [500_100, 4_999_900]}
    feature = {"type": "Feature", "properties": {"cover": 1}, "geometry": geometry}
    Path("a.geojson").write_text(json.dumps(feature))
    assert "a.geojson from EPSG:4326" in get_error(*FIT, "--labels", "a.geojson")


@pytest.mark.parametrize(
    ("geometries", "values", "expected"),
    [
        ([Point(99, 99)], [1], r"labels no pixel: it has 1 feature\(s\) outside the scene"),
        (np.empty(0, object), [], "it has no features"),
        ([Point(3, 3)], [0.5], "contains 0.5"),
        ([Point(3, 3), POLYGONS[0]], [1, 2], "lines or polygons: 2"),
    ],
)
def test_invalid_features_are_rejected(geometries, values, expected):
    write_features(geometries, values)
    with pytest.raises(ValueError, match=expected):
        read_vector_labels("cover.gpkg", "scene.tif").locate_points()
