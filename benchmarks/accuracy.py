"""Fit the recipes and three classic baselines, and print each one's test accuracy and time.

    python benchmarks/accuracy.py DATA [--sets cifar10 fashion ufldl] [--models NAME] [--cap GB]

DATA holds NAME.npz for each set, with X_train, y_train, X_test and y_test. Each row runs in a
new process, and its time covers fitting and scoring. The baselines get the recipes' own scaler
and classifier, and both cores. `--cap` limits the memory that a process may allocate.
"""

import argparse
import resource
import time

import numpy as np
from common import (
    get_peak_memory_gb,
    load_dataset,
    print_header,
    print_machine_info,
    print_row,
    run_in_subprocess,
    time_call,
)
from joblib import Parallel, delayed
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import skconv
from skconv import recipes


def flatten_pixels(images):
    return images.reshape(len(images), -1).astype(np.float32)


def compute_hog_features(images):
    from skimage import feature

    def compute_batch(batch):
        parameters = {"pixels_per_cell": (4, 4), "cells_per_block": (2, 2), "channel_axis": -1}
        return np.float32([feature.hog(image, **parameters) for image in batch])

    workers = Parallel(-1, idle_worker_timeout=1)  # or this process waits for idle workers at exit
    return np.vstack(workers(map(delayed(compute_batch), np.array_split(images, 16))))


def compute_scattering_features(images):
    import torch
    from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D

    transform = ScatteringTorch2D(J=2, shape=images.shape[1:3])
    batches = torch.from_numpy(images).permute(0, 3, 1, 2).split(64)
    with torch.inference_mode():
        return np.vstack([transform(x.float().contiguous()).flatten(1) for x in batches])


def make_baseline(features):
    steps = FunctionTransformer(features), skconv.FeatureScaler(), skconv.RidgeHeadClassifier()
    return make_pipeline(*steps)


def make_exercise_model():
    """The default convolution, with the exercise's pooling and classifier."""
    head = recipes.ufldl()[-1]
    return make_pipeline(skconv.ConvolutionalFeatures(random_state=0), skconv.MeanPooler(19), head)


MIRROR_MODEL = 'two_layer(symmetry="mirror")'
MODELS = {
    "raw pixels": lambda: make_baseline(flatten_pixels),
    "HOG": lambda: make_baseline(compute_hog_features),
    "Kymatio's scattering": lambda: make_baseline(compute_scattering_features),
    "the exercise": make_exercise_model,
    "single_layer(200)": lambda: recipes.single_layer(200, random_state=0),
    "single_layer()": lambda: recipes.single_layer(random_state=0),
    "two_layer()": lambda: recipes.two_layer(random_state=0),
    MIRROR_MODEL: lambda: recipes.two_layer(symmetry="mirror", random_state=0),
}
BASELINES = list(MODELS)[:3]
MODELS_BY_DATASET = {
    "ufldl": ["the exercise", MIRROR_MODEL],
    "cifar10": [MIRROR_MODEL, "single_layer()", "single_layer(200)", *BASELINES],
    "fashion": ["two_layer()"],
}


def evaluate_model(directory, name, model, memory_limit_gb):
    """Return the cells of one row. The fit is compared with the time of its features alone."""
    if memory_limit_gb:
        resource.setrlimit(resource.RLIMIT_DATA, (int(memory_limit_gb * 1e9),) * 2)
    X_train, y_train, X_test, y_test = load_dataset(directory, name)
    model, times = MODELS[model](), [time.perf_counter()]
    n_feature_steps = len(model) - 1 - isinstance(model[-2], skconv.FeatureScaler)
    timer = FunctionTransformer(lambda X: times.append(time.perf_counter()) or X)
    model.steps.insert(n_feature_steps, ("clock", timer))
    model.fit(X_train, y_train)
    fit_time, feature_time = time.perf_counter() - times[0], times[1] - times[0]
    accuracy = model.score(X_test, y_test)
    total_time, peak = time.perf_counter() - times[0], get_peak_memory_gb()
    feature_time -= time_call(clone(model[:n_feature_steps]).fit, X_train)  # learning the filters
    return (
        f"{100 * accuracy:.2f}",
        f"{total_time:.0f}",
        f"{fit_time / feature_time:.2f}",
        f"{peak:.2f}",
    )


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data")
    parser.add_argument(
        "--sets", nargs="+", choices=MODELS_BY_DATASET, default=list(MODELS_BY_DATASET)
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cap", type=float)
    args = parser.parse_args()
    print_machine_info("scikit-image", "kymatio", "torch")
    print_header("Set", "Model", "Test accuracy, %", "Seconds", "Fit over features", "Peak, GB")
    for name in args.sets:
        for model in (model for model in MODELS_BY_DATASET[name] if model in args.models):
            print_row(
                name, model, *run_in_subprocess(evaluate_model, args.data, name, model, args.cap)
            )


if __name__ == "__main__":
    main()
