"""Time convolution plus pooling on a GPU beside PyTorch, from host images to host features.

    python benchmarks/gpu.py [--rows 0 1 2 3 4 5] [--recipes] [--data DATA]

PyTorch runs with cuDNN, eagerly and compiled, in float32 and in TF32, in both memory layouts and at
two batch sizes. Its fastest way that is within the tolerance of the CPU's features counts. Its
copies go through page-locked memory, on two streams. With DATA, which holds cifar10.npz, the
script times a whole recipe and the autoencoder instead. With --recipes, it times the features
and the fits of three recipes on both devices, beside ResNet-18 at 224 pixels in half precision.
"""

import argparse
import copy
import functools
import itertools

import numpy as np
import torch
import torchvision
from common import (
    load_dataset,
    print_header,
    print_machine_info,
    print_row,
    time_call,
    time_interleaved,
)
from peers import build_torch_extractor
from scipy.ndimage import gaussian_filter
from torch.profiler import ProfilerActivity, profile
from workloads import DEEP, NAMED

import skconv
from skconv import recipes

TOLERANCE = 1e-4  # of the features' scale
RESPONSES = 3e10  # of one timed call, so that it takes a tenth of a second or so
BATCH_RESPONSES = 1e8, 8e8  # of one of PyTorch's batches
RECIPE_SIZES = ("tiles", 64), ("tiles", 128), ("two_layer", 32), ("ufldl", 64)


def run_batches(features, size, tf32, images):
    """Run `features` on batches. One stream copies while the other computes."""
    torch.backends.cudnn.allow_tf32 = tf32
    starts, out = range(0, len(images), size), []
    streams, pending = itertools.cycle(get_streams()), []
    for start in starts:
        with torch.cuda.stream(next(streams)), torch.inference_mode():
            batch = torch.from_numpy(images[start : start + size]).pin_memory()
            result = features(batch.to("cuda", non_blocking=True)).to("cpu", non_blocking=True)
            pending.append((start, result, torch.cuda.current_stream().record_event()))
        while len(pending) > 2 * (start != starts[-1]):
            first, result, done = pending.pop(0)
            out = out if first else np.empty((len(images), result.shape[1]), np.float32)
            done.synchronize()
            torch.from_numpy(out[first : first + size]).copy_(result)  # on all cores
    return out


@functools.cache
def get_streams():
    return torch.cuda.Stream(), torch.cuda.Stream()


def iter_pytorch_variants(shape, model, sizes):
    """Yield the name of each PyTorch configuration, and its function of host images."""
    layouts = {"channels last": torch.channels_last, "channels first": torch.contiguous_format}
    for layout, memory_format in layouts.items():
        eager = build_torch_extractor(shape, model, "cuda", memory_format)
        for kind, features in {
            "eager": eager,
            "compiled": torch.compile(eager, dynamic=False),
        }.items():
            for size, tf32 in itertools.product(sizes, (False, True)):
                name = kind, "TF32" if tf32 else "float32", layout, size
                yield name, functools.partial(run_batches, features, size, tf32)


def profile_kernels(function):
    """Return the GPU time in the fused kernel, and in all kernels, during a call."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        function()
    times = {event.key: 1e-6 * event.device_time_total for event in trace.key_averages()}
    return times["_convolve_kernel"], sum(
        time for key, time in times.items() if "Memcpy" not in key
    )


def measure_peak_rate():
    """Return the multiplications a second of a large matrix product in half precision."""
    matrix = torch.randn(8192, 8192, dtype=torch.half, device="cuda")
    return (
        8192**3
        / time_interleaved({"product": lambda: float((matrix @ matrix)[0, 0])}, 10)["product"]
    )


def time_workload(shape, peak):
    responses = shape.used_side**2 * shape.n_filters
    sizes = [2 ** round(np.log2(budget / responses)) for budget in BATCH_RESPONSES]
    sample = shape.make_images(sizes[-1])
    images = np.tile(sample, (max(4, round(RESPONSES / responses / len(sample))), 1, 1, 1))
    model = shape.make_model(sample)
    expected = model.transform(sample)
    skconv.set_device(model, "cuda")

    def measure_error(run):
        return np.abs(run(sample) - expected).max() / np.abs(expected).max()

    torch.compiler.reset()
    variants = dict(iter_pytorch_variants(shape, model, sizes))
    errors = {name: measure_error(run) for name, run in variants.items()}
    trial = time_interleaved(
        {name: functools.partial(run, images[: 4 * len(sample)]) for name, run in variants.items()},
        2,
    )
    candidates = {"skconv": functools.partial(model.transform, images)}
    for group in itertools.product(("eager", "compiled"), ("float32", "TF32")):
        name = min((name for name in variants if name[:2] == group), key=trial.get)
        candidates[name] = functools.partial(variants[name], images)
    times = {
        name: 1e6 * time / len(images)
        for name, time in time_interleaved(candidates, 5, 0.02).items()
    }
    skconv_time, skconv_error = times.pop("skconv"), measure_error(model.transform)
    if not skconv_error < TOLERANCE:
        raise SystemExit(f"The GPU differs from the CPU by {skconv_error:.1e} on {shape}")
    best = min(time for name, time in times.items() if errors[name] < TOLERANCE)
    fused, all_kernels = (time / len(images) for time in profile_kernels(candidates["skconv"]))
    print_row(
        shape,
        len(images),
        f"{skconv_time:.2f} ({skconv_error:.0e})",
        *(f"{time:.1f} ({errors[name]:.0e})" for name, time in times.items()),
        f"{best / skconv_time:.2f}",
        f"{1e6 * fused:.2f}",
        f"{1e6 * all_kernels:.2f}",
        f"{2 * shape.multiplications / fused / peak:.0%}",  # each weight is two halves
    )


def build_resnet_extractor():
    """Return ResNet-18's features as a function of uint8 images on the GPU. Weights are random."""
    network = torchvision.models.resnet18()
    network.fc = torch.nn.Identity()
    network = network.eval().to("cuda", torch.half, memory_format=torch.channels_last)

    def extract_features(images):
        pixels = images.permute(0, 3, 1, 2).half() / 255
        return network(torch.nn.functional.interpolate(pixels, 224, mode="bilinear")).float()

    return extract_features


def time_recipe_features():
    resnet = functools.partial(run_batches, build_resnet_extractor(), 256, True)
    columns = "GPU", "CPU", "ResNet-18", "ResNet-18 / GPU", "Error", "Fit on the GPU", "On the CPU"
    print("Features are in microseconds an image, and fits on 1,000 images in seconds.")
    print_header("Recipe", "Side", *columns)
    for name, side in RECIPE_SIZES:
        noise = np.random.default_rng(0).uniform(0, 255, (1024, side, side, 3))
        sample = gaussian_filter(noise, (0, 1, 1, 0)).astype(np.uint8)
        images, fit_times, models = np.tile(sample, (8, 1, 1, 1)), [], []
        for device in ("cuda", "cpu"):
            recipe = getattr(recipes, name)(device=device, random_state=0)
            models.append(recipe[: -2 if "scale" in recipe.named_steps else -1])
            fit_times.append(min(time_call(models[-1].fit, sample[:1000]) for _ in range(2)))
        skconv.set_device(gpu_model := copy.deepcopy(cpu_model := models[1]), "cuda")
        expected = cpu_model.transform(sample)
        error = np.abs(gpu_model.transform(sample) - expected).max() / np.abs(expected).max()
        functions = {"GPU": gpu_model.transform, "CPU": cpu_model.transform, "ResNet-18": resnet}
        times = time_interleaved({k: functools.partial(f, images) for k, f in functions.items()}, 3)
        print_row(
            name,
            side,
            *(f"{1e6 * time / len(images):.1f}" for time in times.values()),
            f"{times['ResNet-18'] / times['GPU']:.2f}",
            f"{error:.0e}",
            *(f"{time:.2f}" for time in fit_times),
        )


def time_cifar(directory):
    X_train, y_train, X_test, y_test = load_dataset(directory, "cifar10")
    print_header("Device", "Filters, s", "Features, s", "Head, s", "In all, s", "Accuracy")
    for device in ("cuda", "cpu"):
        model = recipes.two_layer(symmetry="mirror", device=device, random_state=0)
        extractor, head, rows = model["features"], model[1:], []
        extractor.fit_transform(X_train[:256])  # compiles
        times = [time_call(extractor.fit, X_train)]
        times.append(time_call(rows.extend, map(extractor.transform, (X_train, X_test))))
        times.append(time_call(head.fit, rows[0], y_train))
        cells = (f"{time:.1f}" for time in (*times, sum(times)))
        print_row(device, *cells, f"{head.score(rows[1], y_test):.2%}")

    print_header("Device", "Training an autoencoder, s", "Objective")
    patches = skconv.sample_patches(X_train, random_state=0)
    white = skconv.ZCAWhitener().fit_transform(patches / np.float32(255))
    for device in ("cuda", "cpu"):
        autoencoder = skconv.SparseAutoencoder(400, device=device, random_state=0)
        time = min(time_call(autoencoder.fit, white) for _ in range(2))
        print_row(device, f"{time:.1f}", f"{autoencoder.loss_curve_[-1]:.4f}")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(NAMED)))
    parser.add_argument("--recipes", action="store_true")
    parser.add_argument("--data")
    args = parser.parse_args()
    print_machine_info("torch", "triton")
    print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}")
    if args.data:
        return time_cifar(args.data)
    torch.backends.cudnn.benchmark = True
    if args.recipes:
        return time_recipe_features()
    torch._dynamo.config.recompile_limit = 64
    peak = measure_peak_rate()
    print(f"Peak: {2e-12 * peak:.0f} TFLOP/s. Times are in microseconds an image, with the error.")
    peers = "Eager", "Eager, TF32", "Compiled", "Compiled, TF32"
    kernels = "Fused kernel", "All kernels", "Of the peak"
    print_header("Shape", "Images", "skconv", *peers, "Times as fast", *kernels)
    for row in args.rows:
        time_workload((NAMED + DEEP)[row], peak)


if __name__ == "__main__":
    main()
