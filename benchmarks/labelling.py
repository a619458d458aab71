"""Label selection, label errors, intervals, unusual images and duplicates, on eleven public sets.

    python benchmarks/labelling.py DATA [--parts selection errors coverage novelty elpv duplicates
                                         scale] [--sets eurosat ...]

tile_sets.py says what DATA holds. The features of `tiles` are cached in DATA/labelling: delete that
directory after a change to the recipe. Each half of a sample trains in turn, and nothing is learned
from the other half. Scores are in percent.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import (
    get_peak_memory_gb,
    print_header,
    print_machine_info,
    print_row,
    run_in_subprocess,
)
from PIL import Image
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import NearestNeighbors
from tile_sets import load_sample
from tiles import SETS, load_pretrained_features, make_tiles, split_sample

from skconv import NoveltyDetector
from skconv._duplicates import find_duplicate_groups
from skconv._intervals import compute_effective_confusion, estimate_accuracy, estimate_class_counts
from skconv.labelling import estimate_error_probabilities, suggest_samples

DRAW_COUNT = 3
ROUND_COUNT = 4
FOLD_COUNT = 5
FOREIGN_IMAGES_PER_SET = 10
SIGNIFICANCE = 0.01


class Split(NamedTuple):
    """The features and class codes of a training half and a test half."""

    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    X_foreign: np.ndarray  # images of the other sets

    def fit_head(self, index):
        return make_tiles()[-2:].fit(self.X[index], self.y[index])

    def score_rows(self, index):
        return self.fit_head(index).score(self.X_test, self.y_test)

    def draw_rows(self, rng, count_per_class):
        return rng.permutation(len(self.y))[: count_per_class * (self.y.max() + 1)]

    def suggest_rows(self, count_per_class, round_count):
        index, total = np.empty(0, int), count_per_class * (self.y.max() + 1)
        for batch in np.array_split(np.arange(total), round_count):
            new = suggest_samples(self.X, len(batch), labelled_indices=index, labels=self.y[index])
            index = np.r_[index, new]
        return index


def load_foreign_images(data_directory, set_name, shape):
    """Return images of every other set, converted to `shape`."""
    images = []
    for name in (name for name in SETS if name != set_name):
        sample = load_sample(data_directory, name)[0]
        for index in np.linspace(0, len(sample) - 1, FOREIGN_IMAGES_PER_SET).astype(int):
            image = Image.fromarray(sample[index].squeeze()).convert(
                "L" if shape[2] == 1 else "RGB"
            )
            images.append(np.atleast_3d(image.resize(shape[:2], Image.Resampling.BILINEAR)))
    return np.stack(images)


def iter_splits(data_directory, set_name):
    images, labels = load_sample(data_directory, set_name)
    classes = np.unique(labels, return_inverse=True)[1]
    for half, mask in enumerate(split_sample(labels)):
        path = data_directory / "labelling" / f"{set_name}-{half}.npy"
        if not path.exists():
            foreign = load_foreign_images(data_directory, set_name, images.shape[1:])
            path.parent.mkdir(exist_ok=True)
            np.save(path, make_tiles()[:-2].fit(images[mask]).transform(np.r_[images, foreign]))
        X, X_foreign = np.split(np.load(path), [len(images)])
        yield Split(X[mask], classes[mask], X[~mask], classes[~mask], X_foreign)


def measure_selection(split, rng):
    """Compare suggestions with the same number of random images, whose classes are not known."""
    random = {
        count: np.mean([split.score_rows(split.draw_rows(rng, count)) for _ in range(DRAW_COUNT)])
        for count in (5, 10, 20)
    }
    return {
        "5 random labels a class": random[5],
        "5 suggested": split.score_rows(split.suggest_rows(5, 1)),
        "10 random": random[10],
        "10 suggested in 4 rounds": split.score_rows(split.suggest_rows(10, ROUND_COUNT)),
        "20 random": random[20],
    }


def measure_errors(split, rng):
    """Move a tenth of 20 labels a class to another class at random."""
    rows, class_count = [], split.y.max() + 1
    for _ in range(DRAW_COUNT):
        index = split.draw_rows(rng, 20)
        X, y = split.X[index], split.y[index]
        wrong = np.arange(len(y)) < len(y) // 10
        labels = (y + wrong * rng.integers(1, class_count, len(y))) % class_count
        probabilities = estimate_error_probabilities(X, labels)
        is_doubtful = probabilities > np.quantile(probabilities, 0.8)
        is_named = probabilities > 0.5
        rows.append([is_doubtful[wrong].mean(), is_named[wrong].mean(), is_named[~wrong].mean()])
    names = "Wrong labels in the most doubtful fifth", "Wrong ones above 0.5", "Others above 0.5"
    return dict(zip(names, np.mean(rows, axis=0), strict=True))


def measure_intervals(split, rng, index):
    """Return the coverage of both intervals, and the errors of raw and corrected counts."""
    labels, classes = split.y[index], np.arange(split.y.max() + 1)
    folds = np.argsort(np.argsort(labels, kind="stable")) % FOLD_COUNT  # stratified
    held_out = cross_val_predict(
        make_tiles()[-2:], split.X[index], labels, cv=PredefinedSplit(folds)
    )
    predicted = split.fit_head(index).predict(split.X_test)
    _, low, high = estimate_accuracy(labels, held_out, cross_validated=True)
    is_covered = low <= np.mean(predicted == split.y_test) <= high
    confusion = compute_effective_confusion(labels, held_out, classes)
    rows = []
    for _ in range(DRAW_COUNT):
        kept = rng.random(len(predicted)) < rng.random(len(classes))[split.y_test]
        expected, raw = (
            np.bincount(y[kept], minlength=len(classes)) for y in (split.y_test, predicted)
        )
        counts, low, high = np.transpose(estimate_class_counts(raw, confusion))
        coverage = np.mean((low.round() <= expected) & (expected <= high.round()))
        errors = np.abs([raw - expected, counts - expected]).sum(axis=1) / max(1, kept.sum())
        rows.append([is_covered, coverage, *errors])
    return np.mean(rows, axis=0)


def measure_coverage(split, rng):
    """Cross-validate on 20 labels a class. Each test class keeps a random share of its images."""
    draws = [measure_intervals(split, rng, split.draw_rows(rng, 20)) for _ in range(DRAW_COUNT)]
    suggested = measure_intervals(split, rng, split.suggest_rows(10, ROUND_COUNT))
    names = (
        *("Accuracy covered", "Counts covered", "Error of raw counts", "Of corrected counts"),
        *("10 suggested labels: accuracy covered", "Counts covered with those"),
    )
    return dict(zip(names, [*np.mean(draws, axis=0), *suggested[:2]], strict=True))


def measure_novelty(split, rng):
    rates = {}
    for name, count in ("20 labels a class", 20), ("All labels", len(split.y)):
        head = split.fit_head(split.draw_rows(rng, count))
        rates[f"{name}: same set"] = np.mean(head.score_samples(split.X_test) < SIGNIFICANCE)
        rates[f"{name}: other sets"] = np.mean(head.score_samples(split.X_foreign) < SIGNIFICANCE)
    return rates


def print_mean_table(arguments, measure_split):
    rows = []
    for set_name in arguments.sets:
        rng = np.random.default_rng(0)
        results = [measure_split(split, rng) for split in iter_splits(arguments.data, set_name)]
        if not rows:
            print_header("Set", *results[0])
        rows.append(100 * np.mean([list(result.values()) for result in results], axis=0))
        print_row(set_name, *rows[-1].round(1))
    print_row("Mean", *np.mean(rows, axis=0).round(1))


def measure_elpv(arguments):
    """Train on the good cells of one half, and rank the cells of the other half."""
    images, labels = load_sample(arguments.data, "elpv")
    is_good = labels == min(labels)
    resnet_features = load_pretrained_features(arguments.data, "ResNet-18", "elpv")
    rows = []
    for mask in split_sample(labels):
        detector = make_tiles().set_params(head=NoveltyDetector()).fit(images[mask & is_good])
        neighbors = NearestNeighbors(n_neighbors=3).fit(resnet_features[mask & is_good])
        distances = neighbors.kneighbors(resnet_features[~mask])[0].mean(axis=1)
        scores = detector.score_samples(images[~mask]), -distances
        rows.append([100 * roc_auc_score(is_good[~mask], score) for score in scores])
    print_header("AUROC", "tiles with NoveltyDetector", "3 nearest neighbours on ResNet-18")
    print_row("ELPV", *np.mean(rows, axis=0).round(1))


def measure_duplicates(arguments):
    """Add a second exposure of every tenth image: shifted by up to 1/12 of its side, with noise."""
    print_header("Set", "Exposures found", "Originals joined", "Largest group")
    rows = []
    for set_name in arguments.sets:
        images, rng = load_sample(arguments.data, set_name)[0], np.random.default_rng(0)
        count, margin = len(images), images.shape[1] // 12
        side, repeated = images.shape[1] - margin, np.arange(0, count, 10)
        exposures = []
        for index in np.r_[:count, repeated]:
            top, left = rng.integers(0, margin + 1, 2)
            crop = images[index, top : top + side, left : left + side]
            exposures.append(crop + 3 * rng.standard_normal(crop.shape, np.float32))
        groups = find_duplicate_groups(np.stack(exposures))
        sizes = np.bincount(groups[:count])
        found, joined = (
            np.mean(groups[repeated] == groups[count:]),
            np.mean(sizes[groups[:count]] > 1),
        )
        rows.append([100 * found, 100 * joined])
        print_row(set_name, *np.round(rows[-1], 1), sizes.max())
    print_row("Mean", *np.mean(rows, axis=0).round(1), "")


def time_large_job(job_name, row_count):
    """Return the seconds and the process's peak memory in GB, for random input."""
    rng = np.random.default_rng(0)
    labels = np.arange(row_count) % 10
    if job_name == "duplicates":
        data = rng.integers(0, 256, (row_count, 64, 64, 1), np.uint8)
    else:
        data = rng.random((row_count, 2000), np.float32)
    jobs = {
        "first round": lambda: suggest_samples(data, 60),
        "later round": lambda: suggest_samples(
            data, 60, labelled_indices=range(200), labels=labels[:200]
        ),
        "label errors": lambda: estimate_error_probabilities(data, labels),
        "duplicates": lambda: find_duplicate_groups(data),
    }
    start, cpu_start = time.perf_counter(), time.process_time()
    jobs[job_name]()
    seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return *np.round(seconds, 1), round(get_peak_memory_gb(), 2)


def measure_scale(arguments):
    print_header("Job", "Rows", "Seconds", "CPU seconds", "Peak memory with the input, GB")
    jobs = [(name, 100_000) for name in ("first round", "later round", "label errors")]
    for job in *jobs, ("duplicates", 5000), ("duplicates", 20_000):
        print_row(*job, *run_in_subprocess(time_large_job, *job))


PARTS = {
    "selection": lambda arguments: print_mean_table(arguments, measure_selection),
    "errors": lambda arguments: print_mean_table(arguments, measure_errors),
    "coverage": lambda arguments: print_mean_table(arguments, measure_coverage),
    "novelty": lambda arguments: print_mean_table(arguments, measure_novelty),
    "elpv": measure_elpv,
    "duplicates": measure_duplicates,
    "scale": measure_scale,
}


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    arguments = parser.parse_args()
    print_machine_info()
    for name in arguments.parts:
        PARTS[name](arguments)


if __name__ == "__main__":
    main()
