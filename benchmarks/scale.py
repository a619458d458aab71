"""Show flat memory, linear time, one huge image, and a Dask cluster. Linux only.

    python benchmarks/scale.py DATA [growth cap scene cluster]

DATA holds ufldl.npz, whose 5,200 images are repeated into a temporary Zarr store. Each job runs
in a new process. Its working memory is its peak resident size minus its output; the interpreter
and the libraries count.
"""

import resource
import sys
import tempfile
import time

import joblib
import numpy as np
import zarr
from common import (
    get_peak_memory_gb,
    load_dataset,
    print_header,
    print_machine_info,
    print_row,
    run_in_subprocess,
    time_interleaved,
)

import skconv
from skconv import recipes

MEMORY_LIMIT_BYTES = 1e9  # bytes of private memory


def write_repeated_store(directory, path, n_repeats):
    X_train, _, X_test, _ = load_dataset(directory, "ufldl")
    images = np.concatenate([X_train, X_test])
    shape = n_repeats * len(images), 64, 64, 3
    store = zarr.create_array(
        path, shape=shape, chunks=(200, 64, 64, 3), dtype="u1", compressors=None, overwrite=True
    )
    for i in range(n_repeats):
        store[i * len(images) : (i + 1) * len(images)] = images
    return path


def extract_features(path, n_filters=64, memory_limit=None):
    """Fit on a store and transform it; return its size, the seconds and the working memory."""
    if memory_limit:
        resource.setrlimit(resource.RLIMIT_DATA, (int(memory_limit), int(memory_limit)))
    images, model = zarr.open_array(path), recipes.single_layer(n_filters, random_state=0)[:2]
    model.set_params(conv__n_patches=20_000)
    start = time.perf_counter()
    model.fit(images)
    if memory_limit:
        skconv.write_features(model, images, f"{path}.npy")
    output = 0 if memory_limit else model.transform(images).nbytes
    return images.nbytes / 1e9, time.perf_counter() - start, get_peak_memory_gb() - output / 1e9


def report_extraction(job, *arguments):
    measurements = run_in_subprocess(extract_features, *arguments)
    print_row(job, *map(format, measurements, (".2f", ".1f", ".2f"), strict=True))


def measure_growth(directory, path):
    for n_repeats in (1, 10, 100):
        report_extraction(
            f"{n_repeats * 5200:,} images", write_repeated_store(directory, path, n_repeats)
        )


def measure_under_memory_limit(directory, path):
    report_extraction(
        f"332,800 images to a file, under a cap of {MEMORY_LIMIT_BYTES / 1e9} GB",
        write_repeated_store(directory, path, 64),
        64,
        MEMORY_LIMIT_BYTES,
    )


def measure_large_scene(directory, path):
    shape = 1, 10_000, 10_000, 4
    store = zarr.create_array(
        path, shape=shape, chunks=(1, 500, 500, 4), dtype="u2", overwrite=True
    )
    rng = np.random.default_rng(0)
    for top in range(0, 10_000, 500):
        store[0, top : top + 500] = rng.integers(4096, size=(500, 10_000, 4), dtype="u2")
    report_extraction("One scene of 10,000x10,000x4, 400 filters", path, 400)


def measure_dask_cluster(directory, path):
    from dask.distributed import Client

    images = zarr.open_array(write_repeated_store(directory, path, 5))
    model = recipes.single_layer(1600, random_state=0)[:2].set_params(pool__grid=1).fit(images)
    features = {}

    def run_transform(backend, X):
        with joblib.parallel_config(backend, n_jobs=2):
            features[backend] = model.transform(X)

    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        for backend in ("threading", "dask"):  # loads the kernels
            run_transform(backend, images[:8])
        times = time_interleaved(
            {name: lambda name=name: run_transform(name, images) for name in list(features)}, 1
        )
    assert np.array_equal(features["threading"], features["dask"])
    threads, dask = times["threading"], times["dask"]
    print(f"\n{images.shape[0]:,} images, 1,600 filters: two threads {threads:.1f} s, two Dask")
    print(f"workers {dask:.1f} s, which is {threads / dask:.0%} of the throughput.")


if __name__ == "__main__":
    print_machine_info("zarr", "dask")
    print_header("Job", "Input, GB", "Seconds", "Working memory, GB")
    sections = {
        "growth": measure_growth,
        "cap": measure_under_memory_limit,
        "scene": measure_large_scene,
        "cluster": measure_dask_cluster,
    }
    for name in sys.argv[2:] or sections:
        with tempfile.TemporaryDirectory() as temporary_directory:
            sections[name](sys.argv[1], f"{temporary_directory}/images.zarr")
