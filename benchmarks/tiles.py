"""The `tiles` recipe beside pretrained networks, on eleven public data sets.

    python benchmarks/tiles.py DATA [--parts speed job accuracy bands full memory]
                                    [--models tiles ResNet-18 DINOv2] [--sets eurosat ...]

tile_sets.py says what DATA holds. The pretrained networks' features are cached there. "speed" and
"job" are the timings against ResNet-18, and take about two minutes together.

For the accuracy, each half of a sample trains in turn, and nothing is learned from the other half.
Three draws of labels from the training half train the head. All models get the same head.
"""

import argparse
import functools
import itertools
import time
from pathlib import Path

import numpy as np
from common import (
    get_peak_memory_gb,
    print_header,
    print_machine_info,
    print_row,
    run_in_subprocess,
    time_interleaved,
)
from sklearn.base import clone
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from tile_sets import DATASETS, load_multispectral_sample, load_sample, read_images

from skconv import FeatureScaler, recipes

MODELS = "tiles", "ResNet-18", "DINOv2"
SETS = [name for name, dataset in DATASETS.items() if dataset.images_per_class]
CACHE_DIRECTORIES = {"ResNet-18": "resnet", "DINOv2": "dinov2"}
DRAW_COUNT = 3
RGB_BANDS, WHITE_LEVEL = [3, 2, 1], 2750  # how EuroSAT's authors convert Sentinel-2 counts to RGB


def make_tiles():
    return recipes.tiles(random_state=0)


def make_probe(*feature_steps):
    """Return a pipeline that ends in standardisation and the head of `tiles`."""
    return make_pipeline(*feature_steps, FeatureScaler(), make_tiles()[-1])


def load_resnet(size):
    from resnet import load_resnet18  # only some parts need ONNX Runtime

    return load_resnet18(size)


def load_pretrained_features(data_directory, model_name, set_name):
    path = data_directory / CACHE_DIRECTORIES[model_name] / f"{set_name}.npy"
    if not path.exists():
        if model_name == "DINOv2":
            from dinov2 import compute_dinov2_features as compute_features
        else:
            compute_features = load_resnet(224)
        path.parent.mkdir(exist_ok=True)
        np.save(path, compute_features(load_sample(data_directory, set_name, 224)[0]))
    return np.load(path)


def split_sample(labels):
    """Return the masks of two stratified halves."""
    first_half = np.zeros(len(labels), bool)
    for seed, label in enumerate(np.unique(labels)):
        indices = np.random.default_rng(seed).permutation(np.flatnonzero(labels == label))
        first_half[indices[::2]] = True
    return first_half, ~first_half


def score_few_labels(inputs, labels, label_counts, *, is_pretrained):
    """Return the accuracy in percent for each number of labels per class.

    `inputs` are the images, or the features of a network that `is_pretrained`.
    """
    classes = np.unique(labels)
    scores = {count: [] for count in label_counts}
    for half, train_mask in enumerate(split_sample(labels)):
        if is_pretrained:
            features, head = inputs, make_probe()
        else:
            features = make_tiles()[:-2].fit(inputs[train_mask]).transform(inputs)
            head = make_tiles()[-2:]
        for count, draw in itertools.product(label_counts, range(DRAW_COUNT)):
            rng = np.random.default_rng(10 * draw + half)
            candidates = (np.flatnonzero(train_mask & (labels == label)) for label in classes)
            train = np.concatenate([rng.permutation(indices)[:count] for indices in candidates])
            fitted = clone(head).fit(features[train], labels[train])
            scores[count].append(100 * fitted.score(features[~train_mask], labels[~train_mask]))
    return [np.mean(values) for values in scores.values()]


def print_scores(name, scores):
    print_row(name, *(f"{score:.1f}" for score in np.transpose(scores).flat))


def measure_accuracy(arguments):
    label_counts = 20, 5
    columns = [f"{name}, {count} labels" for count in label_counts for name in arguments.models]
    print_header("Set", *columns)
    scores = []
    for set_name in arguments.sets:
        images, labels = load_sample(arguments.data, set_name)
        scores.append([])
        for name in arguments.models:
            is_pretrained, inputs = name != "tiles", images
            if is_pretrained:
                inputs = load_pretrained_features(arguments.data, name, set_name)
            scores[-1].append(
                score_few_labels(inputs, labels, label_counts, is_pretrained=is_pretrained)
            )
        print_scores(set_name, scores[-1])
    print_scores("Mean", np.mean(scores, axis=0))


def measure_multispectral_accuracy(arguments):
    images, labels = load_multispectral_sample(arguments.data)
    label_counts = 5, 10  # the smallest class has 10 tiles in each half
    print_header("13-band EuroSAT", *(f"{count} labels" for count in label_counts))
    print_scores("tiles", score_few_labels(images, labels, label_counts, is_pretrained=False))
    if "ResNet-18" in arguments.models:
        rgb_images = (images[..., RGB_BANDS] * (255 / WHITE_LEVEL)).clip(0, 255).astype(np.uint8)
        features = load_resnet(64)(rgb_images)
        scores = score_few_labels(features, labels, label_counts, is_pretrained=True)
        print_scores("ResNet-18, from RGB", scores)


def fit_all_of_eurosat(data_directory):
    """Return the accuracy, the seconds and the process's peak memory, which includes the images."""
    images, labels = read_images(data_directory, "eurosat", 64)
    X_train, X_test, y_train, y_test = train_test_split(
        images, labels, test_size=0.2, stratify=labels, random_state=0
    )
    del images
    start = time.perf_counter()
    accuracy = make_tiles().fit(X_train, y_train).score(X_test, y_test)
    return (
        f"{100 * accuracy:.1f}",
        f"{time.perf_counter() - start:.0f}",
        f"{get_peak_memory_gb():.2f}",
    )


def measure_full_training(arguments):
    print_header("All of EuroSAT, 80% to train", "Accuracy, %", "Seconds", "Peak memory, GB")
    print_row("tiles", *run_in_subprocess(fit_all_of_eurosat, arguments.data))


def measure_transform_speed(arguments):
    print_header("Images", "tiles, ms per image", "ResNet-18", "Times as fast")
    for set_name in "eurosat", "kather", "pbc":
        images = load_sample(arguments.data, set_name)[0][::2][:400].copy()
        extractor, resnet = make_tiles()[:-2].fit(images[::8]), load_resnet(images.shape[1])
        resnet_images = images[:32]
        jobs = {batch: functools.partial(resnet, resnet_images, batch) for batch in (1, 4, 16)}
        seconds = time_interleaved(
            {**jobs, "tiles": functools.partial(extractor.transform, images)}, 3, 0.05
        )
        tiles_ms = 1e3 * seconds.pop("tiles") / len(images)
        resnet_ms = 1e3 * min(seconds.values()) / len(resnet_images)
        shape = "x".join(map(str, images.shape[1:]))
        print_row(shape, f"{tiles_ms:.2f}", f"{resnet_ms:.1f}", f"{resnet_ms / tiles_ms:.1f}")


def measure_job_speed(arguments):
    images, labels = load_sample(arguments.data, "uc-merced")
    train = np.random.default_rng(0).permutation(len(images))[:400]

    def run_job(model):
        model.fit(images[train], labels[train]).predict(images[:1000])

    make_tiles().fit(images[train[:50]], labels[train[:50]])  # compiles the kernels
    models = make_tiles(), make_probe(FunctionTransformer(load_resnet(128), kw_args={"batch": 4}))
    jobs = {index: functools.partial(run_job, model) for index, model in enumerate(models)}
    tiles_seconds, resnet_seconds = time_interleaved(jobs, 1, 0.05).values()
    print_header("Job", "tiles, s", "ResNet-18", "Times as fast")
    cells = (f"{x:.1f}" for x in (tiles_seconds, resnet_seconds, resnet_seconds / tiles_seconds))
    print_row("Fit on 400 images of 128x128x3, and predict 1,000", *cells)


def measure_working_memory(data_directory, image_count):
    """Return the process's peak memory in GB, without the features."""
    images = load_sample(data_directory, "eurosat")[0]
    extractor = make_tiles()[:-2].fit(images)
    features = extractor.transform(np.broadcast_to(images[0], (image_count, *images.shape[1:])))
    return get_peak_memory_gb() - features.nbytes / 1e9


def measure_memory(arguments):
    print_header("Images of 64x64x3", "Working memory, GB")
    for count in 1000, 8000:
        print_row(
            f"{count:,}", f"{run_in_subprocess(measure_working_memory, arguments.data, count):.2f}"
        )


PARTS = {
    "speed": measure_transform_speed,
    "job": measure_job_speed,
    "accuracy": measure_accuracy,
    "bands": measure_multispectral_accuracy,
    "full": measure_full_training,
    "memory": measure_memory,
}


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    arguments = parser.parse_args()
    print_machine_info("onnxruntime")
    for name in arguments.parts:
        PARTS[name](arguments)


if __name__ == "__main__":
    main()
