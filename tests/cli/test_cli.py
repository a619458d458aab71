import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from shell import (
    CLASSES,
    SMALL_RECIPE,
    get_error,
    get_output,
    make_image,
    parse_csv,
    run_cli,
    write_class_directories,
    write_image,
)
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import skconv
from skconv._utils.text import encode_csv
from skconv.datasets import ImageFiles, find_images, load_image_folder, make_digit_scenes


def make_python_model(**options):
    conv = skconv.ConvolutionalFeatures(
        skconv.ThresholdEncoder(4), patch_size=(3, 5), n_patches=300, random_state=0, **options
    )
    return make_pipeline(conv, skconv.MeanPooler(4), skconv.RidgeHeadClassifier())


def test_help_and_version():
    assert get_output("--version") == f"skconv {skconv.__version__}\n"
    for command in ("demo", "suggest", "fit", "predict", "score", "map", "features", "export"):
        assert command in get_output("--help")
        assert f"skconv {command}" in get_output(command, "--help")


def test_the_package_runs_as_a_module(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["skconv", "--version"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("skconv", run_name="__main__")
    assert capsys.readouterr().out == f"skconv {skconv.__version__}\n"


def test_demo_succeeds_where_raw_pixels_fail(monkeypatch):
    scenes = [array[:600] for array in make_digit_scenes(random_state=0)]
    monkeypatch.setattr("skconv.cli._demo.make_digit_scenes", lambda **_: scenes)
    stdout = get_output("demo")
    raw, learned = map(float, re.findall(r"([\d.]+)%", stdout))
    assert raw < 30 < 65 < learned
    assert "Time:" in stdout


def test_demo_reads_a_prepared_set():
    X, y = make_digit_scenes(random_state=0)
    np.savez("set.npz", X_train=X[:40, ..., 0], y_train=y[:40], X_test=X[:9, ..., 0], y_test=y[:9])
    assert "40 images of 28x28 to train, 9 to test" in get_output("demo", "--data", "set.npz")
    np.savez("other.npz", X=X[:1])
    assert "X_train" in get_error("demo", "--data", "other.npz")


def test_a_missing_gpu_is_named_before_any_work(model, directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    for command in (["fit", directory, "-o", "m.skops"], ["predict", model, directory]):
        assert "PyTorch is not installed" in get_error(*command, "--device", "cuda")


def test_the_commands_run_on_a_gpu(directory, gpu, monkeypatch):
    from skconv._cuda import fused

    def compute_features(*options):
        launches.clear()
        get_output("features", "m.skops", directory, "-o", "f.npy", *options)
        assert bool(launches) == bool(options)
        return np.load("f.npy")

    launches, convolve = [], fused.launch_convolution
    monkeypatch.setattr(
        fused, "launch_convolution", lambda *arguments: launches.append(convolve(*arguments))
    )
    assert "100.0%" in get_output(
        "fit", directory, "-o", "m.skops", *SMALL_RECIPE, "--device", "cuda"
    )
    assert launches
    np.testing.assert_allclose(compute_features("--device", "cuda"), compute_features(), atol=1e-3)


def test_predict_prints_utf8_csv_with_safe_names(model, directory, tmp_path):
    write_image(tmp_path / "@big.png", make_image(70, (16, 20)).repeat(2, 0).repeat(2, 1)[..., 0])
    header, first, *rows = parse_csv(run_cli("predict", model, "@big.png", directory)[1])
    assert header == ["path", "label", "probability"]
    assert first[0] == "'@big.png"
    assert [row[0] for row in rows] == list(map(str, find_images(directory)))
    assert [row[1] for row in rows] == ["'=1+1"] * 6 + ["café & co"] * 6
    assert all(0.5 < float(row[2]) <= 1 for row in rows)


@pytest.mark.parametrize("name", ["=A1", "+A1", "-2+3", "@SUM(A1)", "\t=1", '="a,\nb"', "-a.png"])
def test_formula_is_quoted(name):
    assert parse_csv(encode_csv([[name]]).decode()) == [[f"'{name}"]]


@pytest.mark.parametrize("name", ["-1", "-2.5e-07", "-", "a=b", "'a", 'a,"b"', "a\rb", "猫"])
def test_other_text_is_not_escaped(name):
    assert parse_csv(encode_csv([[name]]).decode()) == [[name]]


def test_undecodable_file_name_still_gives_utf8():
    assert encode_csv([["caf\udce9"]]) == b"caf\\xe9\n"


def test_a_model_of_bytes_takes_16_bits_but_not_12(model):
    for name, factor in (("16.tif", 257), ("12.tif", 16)):
        tifffile.imwrite(name, make_image(70) * np.uint16(factor), photometric="rgb")
    assert CLASSES[1] in get_output("predict", model, "16.tif")
    assert "12.tif: it has 16 bits" in get_error("predict", model, "12.tif")


def test_predict_prints_early_batches_before_it_reads_later_files(model, directory, tmp_path):
    (tmp_path / "broken.png").write_text("no image")
    status, stdout, stderr = run_cli("predict", model, directory, "broken.png")
    assert status == 1
    assert "broken.png" in stderr
    assert len(parse_csv(stdout)) > 1


def test_regression_on_bands_with_missing_pixels(tmp_path):
    (tmp_path / "plots").mkdir()
    lines = ["file,site,yield"]
    for i in range(12):
        bands = np.dstack([make_image(10 * i, seed=i)] * 2).astype(np.int16)
        bands[: i % 3] = -9999
        tifffile.imwrite(f"plots/{i:02}.tif", bands, planarconfig="contig", photometric=1)
        lines.append(f"{i:02}.tif,north,{i - 6}")
    (tmp_path / "y.csv").write_text("\n".join(lines))
    data = ["plots", "--labels", "y.csv", "--column", "yield"]
    options = [*SMALL_RECIPE, "--kind", "numbers", "--nodata", "-9999", "--symmetry", "mirror"]
    assert "R2: 0.9" in get_output("fit", *data, "-o", "m", *options)
    assert skconv.load("m")[0].transformer_[0].nodata == -9999

    header, *rows = parse_csv(get_output("predict", "m", "plots"))
    assert header == ["path", "value"]
    np.testing.assert_allclose([float(row[1]) for row in rows], np.arange(-6, 6), atol=1)
    assert "Mean absolute error" in get_output("score", "m", *data, "--report", "r.html")
    assert "largest errors" in (tmp_path / "r.html").read_text()
    assert "--labels" in get_error("score", "m", "plots")
    assert "R2: 0.9" in get_output("fit", *data, "-o", "m", *options, "--image-size", "8x10")


def test_fit_takes_the_fill_value_that_geotiffs_state(tmp_path):
    for i in range(8):
        (tmp_path / "tiles" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        bands = make_image(100 * (i % 2), seed=i).astype(np.float32)
        bands[:5] = np.finfo(np.float32).min
        tag = (42113, "s", 0, "-3.4028235e+38")
        tifffile.imwrite(f"tiles/{'ab'[i % 2]}/{i}.tif", bands, photometric="rgb", extratags=[tag])
    assert "Missing pixels: -3.40282e+38" in get_output("fit", "tiles", "-o", "m", *SMALL_RECIPE)
    np.testing.assert_allclose(skconv.load("m")[0].center_, 80, atol=5)
    assert "Accuracy: 100.0%" in get_output("score", "m", "tiles")


@pytest.mark.skipif(os.name == "nt", reason="Windows refuses these file names")
def test_report_is_self_contained_and_escapes_names(model, directory, tmp_path):
    shutil.copytree(directory, "<u>")
    write_image(tmp_path / "<u>" / "<i>" / '<s a="b">.png', make_image(10))
    stdout = get_output("score", model, "<u>", "--report", "r.html")
    assert "Accuracy: 92.3%" in stdout
    assert "Unknown to the model, and counted as mistakes: <i>" in stdout
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert not re.search("<[uis][ >]|<script", page)
    assert "&lt;i&gt;/&lt;s a=" in page
    assert "<th>café &amp; co</th><td>100.0%</td><td>100.0%</td><td>6</td>" in page
    assert "<th>Balanced accuracy</th><td>66.7% (95% interval: " in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 2  # a mistake, the filters


def test_features_are_written_with_the_path_of_each_row(model, directory, tmp_path):
    get_output("features", model, directory, "-o", "f.npy")
    header, *rows = parse_csv((tmp_path / "f.paths.csv").read_text(encoding="utf-8"))
    assert header == ["row", "path"]
    expected = skconv.load(model)[:-1].transform(ImageFiles([path for _, path in rows]))
    assert len(expected) == 12
    np.testing.assert_allclose(np.load("f.npy"), expected, atol=1e-5)


def test_features_that_all_fail_keep_both_existing_files(model, tmp_path):
    for name in ("f.npy", "f.paths.csv", "broken.png"):
        (tmp_path / name).write_text("old")
    assert "broken.png" in get_error("features", model, "broken.png", "-o", "f.npy")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"] * 3


def test_exported_model_predicts_the_same(model, directory):
    onnxruntime = pytest.importorskip("onnxruntime")
    get_output("export", model, "-o", "m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    images, labels = load_image_folder(directory)
    inputs = {session.get_inputs()[0].name: np.asarray(images)}
    assert session.run(None, inputs)[0].tolist() == labels.tolist()


def test_model_of_channels_first_is_exported_so(directory):
    pytest.importorskip("onnx")
    images, labels = load_image_folder(directory)
    skconv.save(
        make_python_model(channel_axis=1).fit(np.asarray(images).transpose(0, 3, 1, 2), labels), "m"
    )
    assert "(n, 3, 16, 20)" in get_output("export", "m", "-o", "m.onnx")


def test_model_from_python_resizes_to_its_training_size(directory, tmp_path):
    skconv.save(make_python_model().fit(*load_image_folder(directory, (8, 12))), "m")
    assert "Accuracy: 100.0%" in get_output("score", "m", directory)


def test_model_from_python_reports_missing_metadata(directory):
    images, labels = load_image_folder(directory)
    skconv.save(make_python_model().fit(np.asarray(images) / 255, labels), "fractions")
    assert "holds values from 10" in get_error("predict", "fractions", find_images(directory)[0])
    skconv.save(make_python_model(rescale=None).fit(np.asarray(images) / 255, labels), "unchecked")
    assert "no common scale" in get_error("predict", "unchecked", find_images(directory)[0])
    skconv.save(make_python_model(), "unfitted")
    assert "not fitted" in get_error("predict", "unfitted", directory)
    mixed = make_python_model().set_params(meanpooler=skconv.MeanPooler(grid=1))
    skconv.save(mixed.fit([images[0][:9], *np.asarray(images)[1:]], labels), "mixed")
    assert "size" in get_error("predict", "mixed", directory)
    mixed.image_form_ = {"size": (16, 20), "channels": 3, "dtype": "uint8"}
    skconv.save(mixed, "mixed")
    assert "Accuracy: 100.0%" in get_output("score", "mixed", directory)


def test_model_of_bytes_held_as_floats_takes_files_of_bytes(directory):
    images, labels = load_image_folder(directory)
    skconv.save(make_python_model(stride=2).fit(np.asarray(images, np.float32), labels), "m")
    assert "Accuracy: 100.0%" in get_output("score", "m", directory)


def test_loaded_form_follows_a_refit_unless_the_user_set_it(model, directory):
    loaded = skconv.load(model)
    assert loaded.image_form_ == {"size": (16, 20), "channels": 3, "dtype": "uint8"}
    skconv.save(loaded.fit(*load_image_folder(directory, (8, 12))), "m")
    loaded = skconv.load("m")
    assert loaded.image_form_["size"] == (8, 12)
    loaded.image_form_["size"] = (9, 9)
    skconv.save(loaded, "m")
    assert skconv.load("m").image_form_["size"] == (9, 9)


def test_features_need_no_labels_and_their_model_can_be_kept(directory):
    stdout = get_output("features", directory, "-o", "f.npy", "--filters", 8, "--save-model", "m")
    assert "12 images, recipe tiles" in stdout
    learned = np.load("f.npy")
    recipe = skconv.recipes.tiles(8, random_state=0)[:-1]
    expected = recipe.fit_transform(ImageFiles(find_images(directory)))
    np.testing.assert_allclose(learned, expected, atol=1e-2)
    get_output("features", "m", directory / CLASSES[1], "-o", "g.npy")
    np.testing.assert_allclose(np.load("g.npy"), learned[6:], atol=1e-2)
    assert "only features" in get_error("predict", "m", directory)
    assert "--filters" in get_error("features", "m", directory, "-o", "g.npy", "--filters", 8)
    assert "not a directory" in get_error("features", "m", "-o", "g.npy")
    assert "their own" in get_error("features", directory, "-o", "g.npy", "--save-model", "g.npy")


def test_bad_output_is_found_before_training(directory):
    assert "no directory" in get_error("fit", directory, "-o", "absent/model")
    assert "not a regular file" in get_error("fit", directory, "-o", ".")


def test_inputs_are_never_overwritten(model, directory):
    image = find_images(directory)[0]
    assert "one of the inputs" in get_error("fit", directory, "-o", image)
    assert "one of the inputs" in get_error("score", model, directory, "--report", model)
    assert "one of the inputs" in get_error("fit", directory, "-o", os.path.relpath(image))
    assert "one of the inputs" in get_error("export", model, "-o", model)
    options = "-o", "f.npy", "--save-model", os.path.relpath(image)
    assert "one of the inputs" in get_error("features", directory, *options)


def test_each_usage_error_is_one_line(model, directory, tmp_path):
    assert "COMMAND" in get_error()
    assert "--image-size" in get_error("fit", directory, "-o", "m", "--image-size", "0x3")
    assert "absent: No such file" in get_error("predict", "absent", directory)
    assert "absent" in get_error("predict", model, "absent")
    assert "skconv.save" in get_error("predict", find_images(directory)[0], directory)
    assert "two" in get_error("fit", write_class_directories(tmp_path / "one", {"a": 1}), "-o", "m")


def test_ctrl_c_is_quiet_and_leaves_no_file(directory, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(skconv.ConvolutionalFeatures, "fit", raise_interrupt)
    assert run_cli("fit", directory, "-o", "m")[::2] == (130, "")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_closed_pipe_is_quiet(model, directory):
    command = [sys.executable, "-m", "skconv", "predict", model, directory]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.slow
def test_fit_saves_the_model_after_a_closed_pipe(directory, tmp_path):
    options = ["-o", tmp_path / "model", "--recipe", "random_features", "--filters", "8"]
    command = [sys.executable, "-m", "skconv", "fit", directory, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert hasattr(skconv.load(tmp_path / "model"), "classes_")


def test_a_saved_search_predicts_as_its_best_estimator(directory):
    images, labels = skconv.datasets.load_image_folder(directory, size=16)
    search = GridSearchCV(skconv.recipes.random_features(4), {"head__alpha": [1, 2]}, cv=2)
    skconv.save(search.fit(images, labels), "search.skops")
    skconv.save(search.best_estimator_, "best.skops")
    assert get_output("predict", "search.skops", directory) == get_output(
        "predict", "best.skops", directory
    )


def test_image_form_set_on_a_search_is_applied(directory):
    images, labels = skconv.datasets.load_image_folder(directory)
    search = GridSearchCV(skconv.recipes.random_features(4), {"head__alpha": [1]}, cv=2)
    search.fit(np.asarray(images)[..., [2]], labels)
    search.image_form_ = images.form | {"bands": [2], "channels": 1}
    skconv.save(search, "search.skops")
    expected = search.predict_proba(np.asarray(images)[..., [2]]).max(axis=1)
    rows = parse_csv(get_output("predict", "search.skops", directory))[1:]
    assert [float(row[2]) for row in rows] == pytest.approx(expected, abs=1e-4)


def test_a_document_is_never_replaced(model):
    Path("notes.docx").write_text("precious")
    assert "would be replaced" in get_error("export", model, "-o", "notes.docx")
    assert Path("notes.docx").read_text() == "precious"
