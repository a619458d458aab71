"""The same linear classifier on raw pixels and on learned features."""

import time
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

from skconv._heads import FeatureScaler, RidgeHeadClassifier
from skconv._utils.base import Array
from skconv.cli._output import print_message, show_progress
from skconv.datasets import make_digit_scenes
from skconv.recipes import single_layer

N_FILTERS = 400  # a few seconds' work on two cores
ARRAY_NAMES = ("X_train", "X_test", "y_train", "y_test")


def run_demo(args: Namespace) -> None:
    """Compare learned features with raw pixels, on images that need no download."""
    start = time.perf_counter()
    if args.data is None:
        print_message("Digits at random positions on crops of photographs")
        arrays = train_test_split(*make_digit_scenes(random_state=0), random_state=0)
    else:
        arrays = _read_arrays(args.data)
    X_train, X_test, y_train, y_test = arrays
    shape = "x".join(map(str, X_train.shape[1:]))
    print_message(f"{len(X_train):,} images of {shape} to train, {len(X_test):,} to test")

    with show_progress("Raw pixels", 1, "model"):
        baseline = make_pipeline(FeatureScaler(), RidgeHeadClassifier(kernel="linear"))
        accuracy = baseline.fit(_flatten_images(X_train), y_train).score(
            _flatten_images(X_test), y_test
        )
    print_message(f"Accuracy on raw pixels:       {accuracy:6.1%}")
    with show_progress("Learned features", 1, "model"):
        model = single_layer(N_FILTERS, random_state=0)
        accuracy = model.fit(X_train, y_train).score(X_test, y_test)
    print_message(f"Accuracy on learned features: {accuracy:6.1%}")
    print_message(f"Time: {time.perf_counter() - start:.1f} s")


def _read_arrays(path: Path) -> list[Array]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return [archive[name] for name in ARRAY_NAMES]
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} must be a .npz file with {', '.join(ARRAY_NAMES)}.") from error


def _flatten_images(images: Array) -> Array:
    return images.reshape(len(images), -1).astype(np.float32)
