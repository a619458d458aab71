"""From unlabelled images to checked labels, corrected counts and unusual images."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from scipy.ndimage import gaussian_filter
from shell import (
    SMALL_RECIPE,
    get_error,
    get_output,
    make_image,
    make_texture,
    parse_csv,
    parse_number_after,
    run_cli,
    write_class_directories,
    write_image,
    write_table,
)

import skconv
from skconv.plot import EvidenceDisplay

TABLE = Path("labels.csv")
SUGGEST = "suggest", "pool", "-o", TABLE, *SMALL_RECIPE


@pytest.fixture
def pool():
    """Write 30 images, of which 24 are dark, and return the label of each name."""
    labels = {f"{i}.png": "dark" if i < 24 else "light" for i in range(30)}
    for i, (name, label) in enumerate(labels.items()):
        write_image(Path("pool", name), make_texture(i) // 2 + np.uint8(100 * (label == "light")))
    return labels


def test_suggested_table_is_read_by_fit_which_declares_the_selection(pool):
    get_output(*SUGGEST, "-n", 10)
    header, *rows = parse_csv(TABLE.read_text())
    assert header == ["file", "label", "suggested_round"]
    assert {pool[name] for name, *_ in rows} == {"dark", "light"}
    assert {tuple(row[1:]) for row in rows} == {("", "1")}
    page = Path("labels.html").read_text()
    assert re.findall(r"Line (\d+)</b><br><small>(.*?)<", page) == [
        (str(line), row[0]) for line, row in enumerate(rows, 2)
    ]
    write_table(header, *([name, pool[name], number] for name, _, number in rows))
    stdout = get_output("fit", "pool", "--labels", TABLE, "-o", "m", *SMALL_RECIPE)
    assert "10 of these images were chosen by 'skconv suggest'" in stdout
    labels = write_table(*([name, pool[name]] for name, *_ in rows))
    assert "chosen" not in get_output("fit", "pool", *labels, "-o", "m", *SMALL_RECIPE)


@pytest.mark.parametrize(
    ("text", "expected", "new_row"),
    [
        (
            '\ufeffnote;file;label;suggested_round\r\n"a;b";0.png;=x;1\r\n;1.png;;1\r\n;29;y;',
            None,
            r";\d+\.png;;2",
        ),
        ("x,0.png\ny,29.png\n", "label,file,suggested_round\nx,0.png\ny,29.png\n", r",\d+\.png,1"),
        (
            "Trial 3\nname,class\npool/0.png,x\n",
            "Trial 3\nname,class,suggested_round\npool/0.png,x\n",
            r"pool/\d+\.png,,1",
        ),
    ],
)
def test_a_later_round_keeps_the_text_of_the_table(text, expected, new_row, pool):
    TABLE.write_bytes(text.encode())
    get_output(*SUGGEST, "-n", 5)
    result = TABLE.read_bytes().decode()
    assert result.startswith(expected := expected or text)
    assert re.fullmatch(rf"\n?({new_row}\n){{5}}", result.removeprefix(expected))
    assert "All other images are listed" in get_output(*SUGGEST)
    assert "Added 0 image" in get_output(*SUGGEST)


def test_suggest_replaces_no_other_file_and_writes_no_formula(pool):
    TABLE.write_text("expenses,high")
    assert "no line names an image" in get_error(*SUGGEST)
    assert TABLE.read_text() == "expenses,high"
    TABLE.unlink()
    Path("pool/0.png").rename("pool/=<b>.png")
    get_output(*SUGGEST)
    assert "\n./=<b>.png,,1\n" in TABLE.read_text()
    assert "<small>=&lt;b&gt;.png" in Path("labels.html").read_text()


def test_a_decomposed_file_name_is_added_to_an_existing_table(pool):
    Path("pool/1.png").rename("pool/cafe\u0301.png")
    write_table(["0.png", "dark"])
    get_output(*SUGGEST)
    table = skconv.datasets.read_table(TABLE, "pool", column="label")
    assert (len(table.paths), len(parse_csv(TABLE.read_text("utf-8")))) == (1, 31)


def test_suggest_computes_features_only_for_new_and_changed_files(pool):
    get_output(*SUGGEST, "-n", 1)
    first_features = np.load("labels.cache/features.npy")
    write_image(Path("pool/0.png"), make_texture(100))
    write_image(Path("pool/new.png"), make_texture(101))
    Path("pool/broken.png").touch()
    status, stdout, stderr = run_cli(*SUGGEST, "-n", 1)
    assert (status, "broken.png" in stderr) == (1, True)
    assert "Reusing the features of 29 of 32 images" in stdout
    assert "Added 1 image" in stdout
    features = np.load("labels.cache/features.npy")
    np.testing.assert_array_equal(features[:29], first_features[1:])
    expected = skconv.load("labels.cache/filters.skops").transform([make_texture(100)])
    np.testing.assert_allclose(features[29], expected[0], atol=1e-5)
    assert "Reusing" not in run_cli(*SUGGEST, "-n", 1, "--filters", 4)[1]


def test_a_new_sidecar_invalidates_the_cached_features_of_its_image(pool):
    get_output(*SUGGEST, "-n", 1)
    band = '<PAMRasterBand band="{}"><Offset>9</Offset></PAMRasterBand>'
    bands = "".join(band.format(number) for number in (1, 2, 3))
    Path("pool/3.png.aux.xml").write_text(f"<PAMDataset>{bands}</PAMDataset>")
    assert "Reusing the features of 29 of 30 images" in run_cli(*SUGGEST, "-n", 1)[1]


def test_fit_names_shows_and_saves_a_wrong_label(pool):
    labels = write_table(*(pool | {"3.png": "light"}).items())
    fit = "fit", "pool", *labels, "-o", "m", *SMALL_RECIPE
    stdout = get_output(*fit, "--report", "r.html", "--predictions", "p.csv")
    path = str(Path("pool/3.png"))
    assert f"1 doubtful label(s):\n  {path}: labelled light, predicted dark\n" in stdout
    assert re.search(r"(?s)Doubtful labels.*<small>3\.png.*Worst", Path("r.html").read_text())
    header, *rows = parse_csv(Path("p.csv").read_text())
    assert header == ["path", "label", "prediction", "probability", "error_probability"]
    assert [row[0] for row in rows if float(row[4]) > 0.5] == [path]
    accuracy = np.mean([row[1] == row[2] for row in rows])
    assert parse_number_after("Accuracy:", stdout) == pytest.approx(100 * accuracy, abs=0.05)
    assert "one of the inputs" in get_error(*fit, "--predictions", TABLE)


def test_counts_correct_the_errors_of_the_model():
    rng = np.random.default_rng(0)
    for directory, counts in {"train": (100, 100), "new": (180, 20)}.items():
        for i, label in enumerate(np.repeat([0, 1], counts)):
            level = np.uint8(np.clip(rng.normal(45 + 30 * label, 15), 0, 120))
            pixels = make_texture(rng.integers(2**31), 12) // 2 + level
            write_image(Path(directory, "ab"[label], f"{i}.png"), pixels)
    get_output("fit", "train", "-o", "m", *SMALL_RECIPE)
    header, _, row = parse_csv(run_cli("predict", "m", "new", "--counts")[1])
    assert header == ["label", "predicted", "count", "low", "high"]
    predicted, count, low, high = map(int, row[1:])
    assert predicted == [row[1] for row in parse_csv(run_cli("predict", "m", "new")[1])].count("b")
    assert abs(count - 20) < predicted - 20
    assert low <= 20 <= high < 60


def test_predict_counts_and_scores_unusual_images(model, directory):
    write_image(Path("stripes.png"), np.tile(np.uint8([0, 255]), (16, 10)))
    status, stdout, stderr = run_cli("predict", model, directory, "stripes.png", "--typicality")
    header, *rows = parse_csv(stdout)
    assert (status, header) == (0, ["path", "label", "probability", "typicality"])
    assert [float(row[3]) < 0.01 for row in rows] == [False] * 12 + [True]
    assert re.search(r"1 of 13 image\(s\) are unlike .*stripes\.png", stderr)


def test_one_class_gives_a_detector():
    def make_part(seed, has_defect):
        pixels = make_texture(seed, 32)
        pixels[4:10, 22:28] = 255 if has_defect else pixels[4:10, 22:28]
        return pixels

    for i in range(30):
        write_image(Path(f"train/good/{i}.png"), make_part(i, False))
    for i in range(8):
        write_image(Path("new", "bad" if i < 4 else "good", f"{i}.png"), make_part(50 + i, i < 4))
    assert "of one class, good" in get_output("fit", "train", "-o", "m", "--filters", 16)
    header, *rows = parse_csv(run_cli("predict", "m", "new")[1])
    assert header == ["path", "label", "typicality"]
    assert [row[1] for row in rows] == ["unusual"] * 4 + ["normal"] * 4
    assert re.search(r"(?s)Accuracy: 100.0%.*AUROC: 1.000", get_output("score", "m", "new"))
    assert "no held-out predictions" in get_error("predict", "m", "new", "--counts")

    pytest.importorskip("matplotlib")
    from matplotlib.figure import Figure

    image, axes = make_part(50, True), Figure().subplots()
    evidence = EvidenceDisplay.from_estimator(skconv.load("m"), image, ax=axes).evidence
    peak = (np.array(np.unravel_index(evidence.argmax(), evidence.shape)) + 0.5) / len(evidence)
    np.testing.assert_allclose(32 * peak, [7, 25], atol=6)

    onnxruntime = pytest.importorskip("onnxruntime")
    get_output("export", "m", "-o", "m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    inputs = {session.get_inputs()[0].name: np.stack([image, make_part(54, False)])}
    assert session.run(["label"], inputs)[0].tolist() == [-1, 1]


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_score_notices_renamed_training_images(dtype):
    for i in range(8):
        Path("train", "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        pixels = make_image(100 * (i % 2), seed=i)[..., 0].astype(dtype)
        tifffile.imwrite(f"{'new' if i > 5 else 'train/' + 'ab'[i % 2] + '/'}{i}.tif", pixels)
    get_output("fit", "train", "-o", "m", *SMALL_RECIPE, "--image-size", 12)
    Path("test/a").mkdir(parents=True)
    shutil.copy("new6.tif", "test/a")
    assert "training" not in get_output("score", "m", "test")
    shutil.copy("train/a/2.tif", "test/a/renamed.tif")
    assert re.search("1 of the 2 .*training images.*renamed", get_output("score", "m", "test"))


def test_shifted_exposures_are_held_out_together():
    rng = np.random.default_rng(0)
    for i in range(12):
        surface = 128 + 90 * gaussian_filter(rng.normal(size=(36, 36)), 1)
        for exposure, (top, left) in enumerate(rng.integers(0, 4, (3, 2))):
            pixels = surface[top : top + 32, left : left + 32] + rng.normal(0, 6, (32, 32))
            write_image(Path(f"set/{i % 2}/{i}_{exposure}.png"), np.uint8(pixels.clip(0, 255)))
    assert "Groups: 12 among 36" in get_output("fit", "set", "-o", "m", *SMALL_RECIPE)
    assert skconv.load("m")["head"].n_groups_ == 12
    assert "count 12 group(s)" in get_output("score", "m", "set")


def test_score_takes_groups(model):
    directory = write_class_directories(Path("set"), {"=1+1": 4})
    stdout = get_output("score", model, directory, "--group-pattern", "png")
    assert "count 1 group(s)" in stdout
