"""Models that earlier versions saved keep opening, and predict what they did."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import InconsistentVersionWarning
from stored import write
from stored.training_files import write_geotiff, write_training_files

import skconv
from skconv._utils.base import FORMAT_VERSION, Estimator
from skconv.cli import main
from skconv.datasets import ImageFiles

STORED = Path(__file__).parent / "stored"
PATHS = sorted([*STORED.glob("*/*.skops"), *STORED.glob("*/*.pickle")])
LARGEST_PIPELINE = STORED / "format-2" / "tiles.skops"  # its repr takes seconds


def parametrize_paths(is_selected):
    paths = [
        pytest.param(path, marks=[pytest.mark.slow] if path == LARGEST_PIPELINE else [])
        for path in PATHS
        if is_selected(path)
    ]
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.name}")


def load_model(path):
    if path.suffix == ".skops":
        model = skconv.load(path)
        assert repr(clone(model)) == repr(model)
        return model
    with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
        return pickle.loads(path.read_bytes())


def write_inputs(path, directory):
    """Write the training files of the stored model at `path`, and return its stored output."""
    with np.load(path.with_name("file_outputs.npz")) as outputs:
        write_training_files(directory, outputs["images"])
        return outputs[path.stem]


def describe_state(value):
    """Return the attribute names of each estimator in `value`, with the keys of its dicts."""
    if isinstance(value, list | tuple):
        return {item for element in value for item in describe_state(element)}
    if not hasattr(value, "get_params") or isinstance(value, type):
        return set()
    state = value.__getstate__()
    names = describe_state(list(state.values()))
    if isinstance(value, Estimator):
        for name, attribute in state.items():
            keys = attribute if isinstance(attribute, dict) else ()
            names |= {(type(value).__name__, name, key) for key in (None, *keys)}
    return names


def test_every_format_has_stored_models():
    expected = {f"format-{version + 1}" for version in range(FORMAT_VERSION)}
    assert {path.parent.name for path in PATHS} == expected


@parametrize_paths(lambda path: path.stem not in write.FILE_MODELS)
def test_a_stored_model_predicts_as_it_did(path):
    model = load_model(path)
    with np.load(path.with_name("outputs.npz")) as outputs:
        predicted = getattr(model, "predict_proba", model.predict)(outputs["images"])
        # Format 1 pooled missing pixels as if they held data, so compare complete images only.
        has_nodata = path.parent.name == "format-1" and getattr(model[0], "nodata", None) == 0
        selected = outputs["images"].all(axis=(1, 2, 3)) | (not has_nodata)
        assert selected.any()
        np.testing.assert_allclose(predicted[selected], outputs[path.stem][selected], 0, 1e-5)


@parametrize_paths(lambda path: path.stem in write.FILE_MODELS)
def test_a_stored_model_of_files_predicts_as_it_did(path, tmp_path):
    model, expected = load_model(path), write_inputs(path, tmp_path)
    predicted = model.predict_proba(write.open_training_files(path.stem, model, tmp_path))
    np.testing.assert_allclose(predicted, expected, rtol=0, atol=1e-5)


@parametrize_paths(lambda path: path.name in ("band_files.skops", "stated_form.skops"))
def test_the_command_line_opens_files_as_a_stored_model_did(path, tmp_path, capsys):
    expected = write_inputs(path, tmp_path).max(axis=1)
    directory = tmp_path / ("bands" if path.stem == "band_files" else "tiles")
    assert main(["predict", str(path), str(directory)]) == 0
    rows = capsys.readouterr().out.splitlines()[1:]
    np.testing.assert_allclose([float(row.split(",")[-1]) for row in rows], expected, atol=1e-4)


@parametrize_paths(lambda path: path.stem in ("geotiff", "masks"))
def test_a_stored_model_keeps_its_pixel_size(path, tmp_path):
    import rasterio

    coarse_transform = rasterio.Affine(30, 0, 500_000, 0, -30, 6_650_000)
    image = np.full((28, 28, 2), 2000, np.uint16)
    write_geotiff(tmp_path / "scene.tif", image, transform=coarse_transform)
    with pytest.raises(ValueError, match="30 m"):
        skconv.write_map(load_model(path), tmp_path / "scene.tif", tmp_path / "map.tif")


@parametrize_paths(lambda path: path.name == "geotiff.skops")
def test_a_stored_model_exports_the_nodata_of_its_training_files(path, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, expected = load_model(path), write_inputs(path, tmp_path)
    images = ImageFiles(sorted(tmp_path.glob("tiles/*/*.tif")), size=12)
    graph = skconv.to_onnx(model, images.shape[1:], dtype=images.dtype).SerializeToString()
    inputs = {"images": np.asanyarray(images).filled(0)}
    (predicted,) = onnxruntime.InferenceSession(graph).run(["probabilities"], inputs)
    np.testing.assert_allclose(predicted, expected, atol=1e-3)


@pytest.mark.slow
def test_a_fresh_fit_has_the_attributes_of_the_newest_stored_models(tmp_path, short_training):
    images, labels = write.make_images()
    write_training_files(tmp_path, images[:6])
    models = write.fit_array_models(images, labels) | write.fit_file_models(tmp_path)
    for name, model in models.items():
        stored_model = load_model(STORED / f"format-{FORMAT_VERSION}" / f"{name}.pickle")
        assert describe_state(model) == describe_state(stored_model), name
