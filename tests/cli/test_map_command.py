"""`skconv map`, and models that are fitted on masks."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from shell import (
    CLASSES,
    SMALL_RECIPE,
    get_error,
    get_output,
    make_image,
    parse_csv,
    parse_number_after,
    run_cli,
    write_class_directories,
    write_image,
    write_table,
)

import skconv
from skconv.cli._labels import match_class_spelling
from skconv.datasets._mask_pairing import pair_masks

rasterio = pytest.importorskip("rasterio")


def read_map(path):
    with tifffile.TiffFile(path) as file:
        return np.moveaxis(file.asarray(), file.series[0].axes.index("S"), 0)


def make_halves(size, seed=0):
    image = make_image(10, size, seed)
    image[:, size[1] // 2 :] += 120
    return image


def make_strokes(size):
    mask = np.zeros(size, np.uint8)
    mask[:, 4], mask[:, -4] = 1, 2
    return mask


def write_palette(path, mask, colours=(0, 0, 0, 255, 0, 0, 0, 255, 0)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(mask)
    image.putpalette(colours)
    image.save(path)


def test_predict_points_to_map_which_answers_for_each_window(model):
    write_image(
        Path("scene.png"), np.block([[[make_image(10, (48, 40))], [make_image(70, (48, 20))]]])
    )
    status, stdout, stderr = run_cli("predict", model, "scene.png")
    assert (status, len(parse_csv(stdout))) == (0, 2)
    assert "scene.png is 48x60" in stderr
    assert "skconv map" in stderr
    assert f"1 = {CLASSES[1][:3]}" in get_output("map", model, "scene.png", "-o", "map.tif")
    assert read_map("map.tif")[0].tolist() == [[0, 0, 1]] * 3
    get_output("map", model, "scene.png", "-o", "map.tif", "--stride", "8x10", "--all-classes")
    assert read_map("map.tif").shape == (4, 5, 5)
    assert "one of the inputs" in get_error("map", model, "scene.png", "-o", "scene.png")


def test_windows_are_shrunk_as_the_training_files_were(directory):
    get_output("fit", directory, "-o", "m", *SMALL_RECIPE, "--image-size", "8x10")
    tiles = [make_image(level, seed=level) for level in (30, 40, 50)]
    for i, tile in enumerate(tiles):
        write_image(Path(f"tiles/{i}.png"), tile)
    for band in range(3):
        write_image(Path(f"{band}.png"), np.hstack(tiles)[..., band])
    assert "Windows of 16x20" in get_output("map", "m", "0.png", "1.png", "2.png", "-o", "map.tif")
    expected = [float(row[2]) for row in parse_csv(run_cli("predict", "m", "tiles")[1])[1:]]
    np.testing.assert_allclose(read_map("map.tif")[1, 0], expected, atol=1e-3)


def test_from_strokes_to_maps_and_scores():
    sizes = {"a": (32, 40), "deep/b": (36, 32), "c": (32, 32)}
    for i, (name, size) in enumerate(sizes.items()):
        write_image(Path(f"images/{name}.png"), make_halves(size, i))
    write_palette("masks/a.png", make_strokes(sizes["a"]))
    write_image(Path("masks/deep/b_mask.tif"), make_strokes(sizes["deep/b"]))
    fit = "fit", "images", "--masks", "masks", "-o", "m"
    assert "--unlabelled 0" in get_error(*fit)
    stdout = get_output(*fit, "--unlabelled", 0)
    assert "1 more have no mask" in stdout
    assert "Class 2: 68 labelled pixels" in stdout

    get_output("map", "m", "images", "-o", "maps")
    classes = read_map("maps/c.tif")[0]
    assert (classes == skconv.load("m").predict([make_halves((32, 32), 2)])[0]).all()
    assert (classes[:, :10] == 1).all()
    assert (classes[:, -10:] == 2).all()
    assert read_map("maps/deep/b.tif").shape == (2, 36, 32)

    wrong = make_strokes(sizes["c"])
    wrong[:16, 2] = 2
    write_image(Path("wrong.png"), wrong)
    stdout = get_output("score", "m", "images/c.png", "--masks", "wrong.png")
    assert parse_number_after("Accuracy:", stdout) == 80

    for command in (
        ["predict", "m", "images"],
        ["export", "m", "-o", "x"],
        ["score", "m", "images"],
    ):
        assert "skconv map" in get_error(*command)
    assert "--window" in get_error("map", "m", "images/a.png", "-o", "x.tif", "--window", 8)
    assert "must name a directory" in get_error("map", "m", "images", "-o", "x.tif")
    assert "among the images" in get_error("map", "m", "images", "-o", "images/maps")


@pytest.mark.parametrize(
    ("name", "pixels", "cause"),
    [
        ("a_2.png", make_strokes((16, 20)), "matches no images"),
        ("b_A.png", make_strokes((16, 20)), "matches no images"),
        ("a_mask.png", make_strokes((16, 20)), "both masks"),
        ("b.png", make_strokes((20, 16)), "has (20, 16, 1)"),
        ("b.jpg", make_strokes((16, 20)), "JPEG"),
        ("b.png", make_image(0), "in colour"),
        ("b.png", None, "one palette"),
    ],
)
def test_a_doubtful_mask_is_named(name, pixels, cause):
    for image in "ab":
        write_image(Path(f"images/{image}.png"), make_image(0))
    write_palette("masks/a.png", make_strokes((16, 20)))
    if pixels is None:
        write_palette(f"masks/{name}", make_strokes((16, 20)), (0, 0, 0, 0, 255, 0, 255, 0, 0))
    else:
        write_image(Path("masks", name), pixels)
    error = get_error("fit", "images", "--masks", "masks", "-o", "m")
    assert cause in error
    assert name in error


def test_masks_may_lie_in_a_folder_among_the_images():
    for name in ("set/a.png", "set/masks/a.png"):
        write_image(Path(name), make_image(0))
    pairs = pair_masks(Path("set"), Path("set/masks"), None)
    assert pairs == {(Path("set/a.png"),): Path("set/masks/a.png")}


def test_a_mask_may_end_in_several_words_and_takes_the_longest_name():
    masks = ["a_cp_masks.png", "a_left_Simple Segmentation.tif", "b-labels.png"]
    for image, mask in zip(["a.png", "a_left.png", "b.ome.tif"], masks, strict=True):
        write_image(Path("images", image), make_image(0))
        write_image(Path("masks", mask), make_strokes((16, 20)))
    assert [path.name for path in pair_masks(Path("images"), Path("masks"), None).values()] == masks


@pytest.mark.parametrize("transform", [(10, 0, 90, 0, -10, 0), (10, 0, 0, 0, 10, -160)])
def test_a_mask_on_other_ground_or_upside_down_is_refused(transform):
    for name, place in ("a.tif", (10, 0, 0, 0, -10, 0)), ("mask.tif", transform):
        options = {"dtype": "uint8", "transform": rasterio.Affine(*place)}
        with rasterio.open(name, "w", "GTiff", 20, 16, 1, **options) as file:
            file.write(make_strokes((16, 20)), 1)
    given = "a.tif", "--masks", "mask.tif", "--unlabelled", "0"
    assert "different extents" in get_error("fit", *given, "-o", "m.skops")
    write_image(Path("plain.png"), make_strokes((16, 20)))
    get_output("fit", "a.tif", "--masks", "plain.png", "--unlabelled", "0", "-o", "m.skops")
    assert "different extents" in get_error("score", "m.skops", *given)


def test_classes_that_are_numbers_keep_them_in_a_map_and_in_any_spelling():
    write_class_directories(Path("set"), {"2": 5, "10": 5})
    get_output("fit", "set", "-o", "m", *SMALL_RECIPE)
    write_image(Path("scene.png"), np.hstack([make_image(10), make_image(70)]))
    assert "Band 1 holds" not in get_output("map", "m", "scene.png", "-o", "map.tif")
    assert "Band 1 holds" not in get_output("map", "m", "scene.png", "-o", "l.tif", "--labels-only")
    assert read_map("map.tif")[0].tolist() == [[2, 10]]
    labels = write_table(["2/0.png", "2.0"], ["10/0.png", "10.0"])
    assert "Accuracy: 100.0%" in get_output("score", "m", "set", *labels)


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        ("TRUE FALSE", "False True", "True False"),
        ("1 3", "1.0 2.0", "1.0 3"),
        ("1.0", "1.0 1", "1.0"),
    ],
)
def test_labels_take_the_spelling_of_an_equal_class(labels, classes, expected):
    spelled = match_class_spelling(np.array(labels.split()), np.array(classes.split()))
    assert spelled.tolist() == expected.split()


def test_a_scene_at_another_resolution_needs_the_matching_window():
    def write_raster(path, pixels, side):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        grid = {"crs": "EPSG:32633", "transform": rasterio.Affine(side, 0, 0, 0, -side, 0)}
        with rasterio.open(
            path, "w", "GTiff", *pixels.shape[1::-1], 3, dtype="uint8", **grid
        ) as file:
            file.write(pixels.transpose(2, 0, 1))

    for i in range(6):
        write_raster(f"chips/{i % 2}/{i}.tif", make_image(10 + i % 2 * 100, (16, 16), i), 10)
    write_raster("fine.tif", make_halves((64, 64)), 5)
    get_output("fit", "chips", "-o", "m.skops", "--image-size", "8", *SMALL_RECIPE)
    status, _, error = run_cli("map", "m.skops", "fine.tif", "-o", "map.tif")
    assert status == 1
    assert "pixels of 5 m, where the model expects 10 m" in error
    assert "wrong pixel size, set --no-check" in error
    get_output("map", "m.skops", "fine.tif", "-o", "map.tif", "--window", "32")
    get_output("map", "m.skops", "fine.tif", "-o", "map.tif", "--no-check")

    for name, size in ("a", (24, 30)), ("b", (40, 50)):
        write_raster(f"scenes/{name}.tif", make_halves(size), 10)
        write_palette(f"masks/{name}.png", make_strokes(size))
    get_output("fit", "scenes", "--masks", "masks", "--unlabelled", "0", "-o", "m.skops")
    assert "expects 10 m" in get_error("map", "m.skops", "fine.tif", "-o", "map.tif")


@pytest.fixture
def cells():
    """Fit m.skops on one grey image of 12-bit counts, whose right half is class 1."""
    counts = 16 * make_halves((24, 30))[..., 0].astype(np.uint16)
    for directory, pixels in ("images", counts), ("masks", (counts > 1500).astype(np.uint8)):
        Path(directory).mkdir()
        tifffile.imwrite(f"{directory}/a.tif", pixels, extratags=[(42113, "s", 0, "9")])
    get_output("fit", "images", "--masks", "masks", "-o", "m.skops")
    return counts


def test_an_output_replaces_no_file_of_another_kind(cells):
    before = Path("masks/a.tif").read_bytes(), Path("m.skops").read_bytes()
    Path("maps.csv").write_text("labels")
    assert "is not a map" in get_error("map", "m.skops", "images", "-o", "masks")
    assert "is not a map" in get_error("map", "m.skops", "images/a.tif", "-o", "masks/a.tif")
    assert "not a .skops file" in get_error("fit", "images", "--masks", "masks", "-o", "maps.csv")
    assert "in .tif" in get_error("map", "m.skops", "images/a.tif", "-o", "a.png")
    assert "is not a .npy file" in get_error("features", "images", "-o", "m.skops")
    assert before == (Path("masks/a.tif").read_bytes(), Path("m.skops").read_bytes())
    for _ in range(2):
        get_output("map", "m.skops", "images", "-o", "maps")


def test_a_pixel_model_keeps_the_fill_value_and_the_depth_of_its_files(cells):
    cells[:5] = 9
    tifffile.imwrite("untagged.tif", cells)
    get_output("map", "m.skops", "untagged.tif", "-o", "map.tif")
    np.testing.assert_array_equal(np.isnan(read_map("map.tif")[0]), cells == 9)
    tifffile.imwrite("bytes.tif", (cells // 256).astype(np.uint8))
    assert "it has 8 bits" in get_error("map", "m.skops", "bytes.tif", "-o", "map.tif")
    get_output("map", "m.skops", "bytes.tif", "-o", "map.tif", "--no-check")


def test_a_masks_fill_value_may_not_hide_a_class(cells):
    tifffile.imwrite("masks/a.tif", np.uint8(cells > 1500), extratags=[(42113, "s", 0, "0")])
    assert "hides every pixel" in get_error("score", "m.skops", "images", "--masks", "masks")
    options = "--masks", "masks", "--unlabelled", "none", "-o", "m.skops"
    assert "hides every pixel" in get_error("fit", "images", *options)


@pytest.mark.parametrize("clipped", [1, 15])
def test_missing_rows_of_a_mask_do_not_make_its_unpainted_pixels_a_class(clipped):
    mask = np.ma.masked_array(make_strokes((24, 30)))
    mask[:clipped] = np.ma.masked
    with pytest.raises(ValueError, match="0 may mean"):
        skconv.PixelClassifier().fit([make_halves((24, 30))], [mask])


def test_no_other_output_replaces_a_model_or_the_paths_of_other_features(model, directory):
    Path("old.skops").write_text("a model")
    assert "not a .onnx file" in get_error("export", model, "-o", "old.skops")
    assert "not a .html file" in get_error("score", model, directory, "--report", "old.skops")
    assert Path("old.skops").read_text() == "a model"
    for name in "run.1", "run.2":
        get_output("features", model, directory, "-o", name)
    assert len(list(Path().glob("run.*.paths.csv"))) == 2


def test_a_scene_that_is_too_small_is_named(model):
    write_image(Path("scenes/tiny.png"), make_image(0, (4, 40)))
    assert "tiny.png is only 4x40" in run_cli("map", model, "scenes", "-o", "maps")[2]


def test_an_ending_of_one_letter_counts_if_all_masks_have_it():
    for name in "ab":
        write_image(Path(f"images/{name}.png"), make_image(0))
        write_image(Path(f"masks/{name}_L.png"), make_strokes((16, 20)))
    pairs = pair_masks(Path("images"), Path("masks"), None)
    assert [mask.name for mask in pairs.values()] == ["a_L.png", "b_L.png"]
