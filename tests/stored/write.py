"""Save small models in the current format, with their outputs. Run it once for each new format.

    cd tests && python -m stored.write

Use the oldest supported scikit-learn, so that the files also show that newer ones read them.
"""

import pickle
import tempfile
from pathlib import Path

import numpy as np
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from stored.training_files import BAND_NAMES, write_training_files

import skconv
from skconv import recipes
from skconv._utils.base import FORMAT_VERSION
from skconv.cli import main
from skconv.datasets import ImageFiles, find_images, load_image_folder

FILE_MODELS = "geotiff", "stated_form", "band_files", "masks"


def make_images():
    images, labels = skconv.datasets.make_digit_scenes(random_state=0)
    return images[:60, ::2, ::2, :2], labels[:60] % 3


def fit_array_models(images, labels):
    models = {
        "ufldl": recipes.ufldl(3, random_state=0).set_params(conv__patch_size=3),
        "random_features": recipes.random_features(3, head=skconv.RidgeHeadRegressor()),
        "single_layer": recipes.single_layer(3, random_state=0).set_params(conv__patch_size=3),
        "two_layer": recipes.two_layer((3, 3), symmetry="mirror", random_state=0),
        "tiles": recipes.tiles(4, random_state=0),
        "statistics": make_pipeline(
            skconv.ConvolutionalFeatures(skconv.ThresholdEncoder(2), patch_size=2, channel_axis=-1),
            skconv.StatisticsPooler(("std", "max"), grid=2),
            skconv.RidgeHeadClassifier(4, alpha=1, class_weight="balanced"),
        ),
        "pixel_classifier": skconv.PixelClassifier(
            skconv.ConvolutionalFeatures(skconv.ThresholdEncoder(2), patch_size=3, padding="same"),
            n_scales=2,
            random_state=0,
        ),
        "symmetric_rbf": make_pipeline(
            skconv.ConvolutionalFeatures(
                skconv.ThresholdEncoder(2), patch_size=2, symmetry="mirror", random_state=0
            ),
            skconv.MeanPooler(grid=2),
            skconv.RidgeHeadClassifier(kernel="rbf"),
        ),
        "novelty": recipes.random_features(3, head=skconv.NoveltyDetector(), random_state=0),
        "max_pooled_pca": make_pipeline(
            skconv.ConvolutionalFeatures(PCA(2), patch_size=2, stride=2, rescale=1 / 255, nodata=0),
            skconv.MaxPooler(3),
            skconv.RidgeHeadClassifier(),
        ),
    }
    for model in models.values():
        is_segmenter = isinstance(model, skconv.PixelClassifier)
        model.fit(images, images[..., 0] > np.median(images) if is_segmenter else labels)
    return models


def fit_file_models(directory):
    """Fit on the files of `write_training_files`, in Python and from the command line."""

    def run_fit(*arguments):
        assert main(["fit", *map(str, arguments), "-o", str(directory / "model.skops")]) == 0
        return skconv.load(directory / "model.skops")

    tiles, small_recipe = directory / "tiles", ("--recipe", "random_features", "--filters", 3)
    stated_form = run_fit(tiles, *small_recipe)
    stated_form.image_form_ = {**stated_form.image_form_, "size": (13, 13)}
    return {
        "geotiff": recipes.random_features(3, random_state=0).fit(*load_image_folder(tiles, 12)),
        "stated_form": stated_form,
        "band_files": run_fit(
            directory / "bands", "--band-files", ",".join(BAND_NAMES), *small_recipe
        ),
        "masks": run_fit(tiles, "--masks", directory / "masks"),
    }


def open_training_files(name, model, directory):
    """Open the files of one of `FILE_MODELS` as the manual does."""
    paths = find_images(directory / ("bands" if name == "band_files" else "tiles"))
    if name == "band_files":
        paths = zip(paths[::2], paths[1::2], strict=True)
    form = model[0].image_form_ if name == "geotiff" else model.image_form_
    return ImageFiles(paths, **form)


def write_models(output_directory, models, outputs, outputs_name):
    for name, model in models.items():
        skconv.save(model, output_directory / f"{name}.skops")
        (output_directory / f"{name}.pickle").write_bytes(pickle.dumps(model))
    np.savez_compressed(output_directory / outputs_name, **outputs)


def write_array_models(output_directory):
    images, labels = make_images()
    models = fit_array_models(images, labels)
    outputs = {
        name: getattr(model, "predict_proba", model.predict)(images[:6])
        for name, model in models.items()
    }
    write_models(output_directory, models, {"images": images[:6], **outputs}, "outputs.npz")


def write_file_models(output_directory):
    images = make_images()[0][:6]
    with tempfile.TemporaryDirectory() as directory_name:
        write_training_files(directory := Path(directory_name), images)
        models = fit_file_models(directory)
        outputs = {
            name: model.predict_proba(open_training_files(name, model, directory))
            for name, model in models.items()
        }
    write_models(output_directory, models, {"images": images, **outputs}, "file_outputs.npz")


if __name__ == "__main__":
    format_directory = Path(__file__).parent / f"format-{FORMAT_VERSION}"
    format_directory.mkdir()  # the files of a released format are never replaced
    write_array_models(format_directory)
    write_file_models(format_directory)
