"""Time latency, parallel scaling, array operations, fitting and start-up against alternatives.

python benchmarks/waits.py [latency cores arrays filters startup]
"""

import itertools
import os
import subprocess
import sys
import tempfile

import numpy as np
from common import (
    get_peak_memory_gb,
    print_header,
    print_machine_info,
    print_row,
    run_in_subprocess,
    time_interleaved,
)
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from sklearn.cluster import MiniBatchKMeans
from sklearn.kernel_approximation import RBFSampler
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits
from workloads import NAMED, Workload

import skconv


def compare_times(job, function, alternatives, rounds=5):
    times = time_interleaved({"skconv": function, **alternatives}, rounds, pause=0.05)
    best = min(alternatives, key=times.get)
    milliseconds = (f"{1e3 * times[name]:.4g}" for name in ("skconv", best))
    print_row(job, best, *milliseconds, f"{times[best] / times['skconv']:.2f}")


def measure_latency():
    """One image at a time: a loaded recipe against its export, and then the convolutions alone."""
    from peers import build_onnx_runner, run_graph  # a global import would inflate the peak memory

    def print_timings(job, function, peer, image):
        def repeat_20_times(call):
            return lambda: [call(image) for _ in range(20)]

        compare_times(
            f"20 single images: {job}",
            repeat_20_times(function),
            {"ONNX Runtime": repeat_20_times(peer)},
        )

    for name, side in itertools.product(skconv.recipes.__all__, (32, 64)):
        images, model = (
            Workload(side, 3, 1, 1, "", 1).make_images(40),
            getattr(skconv.recipes, name)(),
        )
        model.set_params(**{key: 3000 for key in model.get_params() if key.endswith("n_patches")})
        with tempfile.TemporaryDirectory() as directory:
            skconv.save(model.fit(images, np.arange(40) % 4), f"{directory}/model")
            model = skconv.load(f"{directory}/model")
        peer = run_graph(skconv.to_onnx(model, images).SerializeToString(), os.cpu_count())
        print_timings(f"`{name}` at {side}x{side}x3", model.predict, peer, images[:1])
    for shape in NAMED:
        model = shape.make_model(image := shape.make_images(1))
        print_timings(
            shape, model.transform, build_onnx_runner(shape, model, os.cpu_count()), image
        )


def measure_core_scaling():
    def print_timings(shape, count):
        images = shape.make_images(count)
        model = shape.make_model(images)

        def run_transform(n_jobs):
            model[0].n_jobs = n_jobs
            model.transform(images)

        compare_times(
            f"Two cores: {count} of {shape}",
            lambda: run_transform(2),
            {"one core": lambda: run_transform(1)},
            3,
        )

    print_timings(NAMED[0], 1000)
    print_timings(Workload(2048, 3, 400, 8, "sigmoid", 510), 1)

    with tempfile.TemporaryDirectory() as directory:
        paths = [f"{directory}/{i}.png" for i in range(200)]
        for path, image in zip(paths, Workload(256, 3, 1, 1, "", 1).make_images(200), strict=True):
            Image.fromarray(image).save(path, compress_level=1)
        files = skconv.datasets.ImageFiles(paths, size=64)

        def read_on_one_core():
            with threadpool_limits(1):
                np.asarray(files)

        compare_times(
            "Two cores: reading 200 PNG files of 256x256",
            lambda: np.asarray(files),
            {"one core": read_on_one_core},
        )


def measure_array_operations():
    import torch

    images = NAMED[0].make_images(2000)
    small_batch, convolution = images[:40], NAMED[0].make_model(images)[0]
    filters = torch.from_numpy(convolution.filters_.copy()).permute(0, 3, 1, 2)
    bias = torch.from_numpy(convolution.bias_.copy()).float()

    def rescale_pixels(x):
        return (x - np.float32(convolution.center_)) * np.float32(convolution.scale_)

    def run_torch_convolution():
        x = torch.from_numpy(rescale_pixels(small_batch)).permute(0, 3, 1, 2)
        return torch.conv2d(x, filters, bias).sigmoid_()

    maps = np.asarray(convolution.transform(small_batch))
    compare_times(
        "np.asarray(maps)",
        lambda: np.asarray(convolution.transform(small_batch)),
        {"PyTorch": run_torch_convolution},
    )

    tensor, tiles = torch.from_numpy(maps).permute(0, 3, 1, 2), maps.reshape(40, 3, 19, 3, 19, -1)
    alternatives = {"NumPy": lambda: tiles.mean((2, 4))}
    alternatives["PyTorch"] = lambda: torch.nn.functional.avg_pool2d(tensor, 19)
    compare_times(
        "Mean pooling of an array", lambda: skconv.MeanPooler(19).fit_transform(maps), alternatives
    )
    alternatives = {"NumPy": lambda: tiles.max((2, 4))}
    alternatives["PyTorch"] = lambda: torch.max_pool2d(tensor, 19)
    compare_times(
        "Max pooling of an array", lambda: skconv.MaxPooler(19).fit_transform(maps), alternatives
    )

    deep_maps = np.random.default_rng(0).random((200, 32, 32, 256), np.float32)
    alternatives = {
        "PyTorch": lambda: torch.nn.functional.avg_pool2d(
            torch.from_numpy(deep_maps).permute(0, 3, 1, 2), 2
        )
    }
    compare_times(
        "Mean pooling of an array, 2x2",
        lambda: skconv.MeanPooler(2).transform(deep_maps),
        alternatives,
    )

    def sample_with_indexing():
        windows = sliding_window_view(images, (8, 8), axis=(1, 2))
        rng = np.random.default_rng(0)
        indices = (rng.integers(n, size=100_000) for n in windows.shape[:3])
        return windows[*indices].transpose(0, 2, 3, 1).reshape(100_000, -1)

    compare_times(
        "Sampling 100,000 patches",
        lambda: skconv.sample_patches(images),
        {"NumPy": sample_with_indexing},
    )

    generic = skconv.ConvolutionalFeatures(RBFSampler(n_components=400), n_patches=1000)
    model = make_pipeline(generic, skconv.MeanPooler(19)).fit(images)

    def encode_each_image():
        for image in small_batch:
            windows = sliding_window_view(rescale_pixels(image), (8, 8, 3)).reshape(57 * 57, -1)
            generic.encoder_.transform(windows).reshape(3, 19, 3, 19, -1).mean((1, 3))

    compare_times(
        "An encoder that does not fold",
        lambda: model.transform(small_batch),
        {"NumPy": encode_each_image},
    )

    patches = skconv.sample_patches(images, patch_size=6).astype(np.float32)
    whitened = make_pipeline(skconv.PatchNormalizer(), skconv.ZCAWhitener()).fit_transform(patches)
    alternatives = {"MiniBatchKMeans": lambda: MiniBatchKMeans(1600, random_state=0).fit(whitened)}
    compare_times(
        "A dictionary of 1,600",
        lambda: skconv.ThresholdEncoder(1600).fit(whitened),
        alternatives,
        2,
    )


def fit_bands(bands):
    """Return the seconds and the peak memory of a small fit."""
    images, model = (
        Workload(32, bands, 1, 1, "", 1).make_images(100),
        skconv.recipes.single_layer(64),
    )
    best = time_interleaved({"fit": lambda: model.fit(images, np.arange(100) % 4)}, 2)["fit"]
    return best, get_peak_memory_gb()


def measure_filter_fitting():
    print_header("Fit", "Seconds", "Peak memory, GB")
    for bands in 6, 60:
        elapsed, peak = run_in_subprocess(fit_bands, bands)
        print_row(f"`single_layer(64)` on 100 of 32x32x{bands}", f"{elapsed:.1f}", f"{peak:.2f}")
    images, layers = Workload(32, 3, 1, 1, "", 1).make_images(2000), skconv.recipes.two_layer()[:-2]
    elapsed = time_interleaved({"fit": lambda: layers.fit(images)}, 2)["fit"]
    print_row("The filters of `two_layer()`", f"{elapsed:.1f}", "")


STARTUP_SCRIPT = """
import time
import sklearn.linear_model, sklearn.pipeline
import skconv
import numpy as np
from numba.core.event import install_timer
from sklearn.model_selection import GridSearchCV
X, y = (array[:COUNT] for array in skconv.datasets.make_digit_scenes(random_state=0))
model = sklearn.pipeline.Pipeline([
    ("conv", skconv.ConvolutionalFeatures(n_patches=10_000)),
    ("pool", skconv.MeanPooler(6)),
    ("head", skconv.RidgeHeadClassifier()),
])
grid = {"conv__patch_size": [4, 6, 8], "pool__pool_size": [6, 8, 12]}
start = time.perf_counter()
with install_timer("numba:compiler_lock", print):
    (GridSearchCV(model, grid, cv=3) if SEARCH else model).fit(X, y)
print(time.perf_counter() - start)
"""


def measure_startup():
    def run_script(cache, count, search):
        code = STARTUP_SCRIPT.replace("COUNT", str(count)).replace("SEARCH", str(search))
        environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
        return map(
            float, subprocess.check_output([sys.executable, "-c", code], env=environment).split()
        )

    with tempfile.TemporaryDirectory() as cache:
        compile_time, _ = run_script(cache, 100, False)
        load_time, _ = run_script(cache, 100, False)
    with tempfile.TemporaryDirectory() as cache:
        search_compile_time, total = run_script(cache, 2000, True)
    print()
    print(f"The first fit compiles for {compile_time:.1f} s; later ones load in {load_time:.2f} s.")
    print(
        f"A search of 9 geometries from an empty cache compiles "
        f"{search_compile_time:.1f} s of {total:.0f}."
    )


if __name__ == "__main__":
    print_machine_info("onnxruntime", "torch")
    print_header("Job", "Against", "skconv, ms", "Other, ms", "Times faster")
    sections = {
        "latency": measure_latency,
        "cores": measure_core_scaling,
        "arrays": measure_array_operations,
        "filters": measure_filter_fitting,
        "startup": measure_startup,
    }
    for name in sys.argv[1:] or sections:
        sections[name]()
