"""Time convolution plus pooling beside the peers, from uint8 images to features.

    python benchmarks/speed.py [--threads 1 2] [--random 40] [--seed N] [--no-named] [--no-deep]

The contenders take turns, each peer at its best batch size, and their outputs must agree.
"""

import argparse
import functools
import secrets
import statistics

import numpy as np
from common import print_header, print_machine_info, print_row, time_call, time_interleaved
from peers import PEERS
from threadpoolctl import threadpool_limits
from workloads import DEEP, NAMED, draw_workloads

TOLERANCE = 1e-4  # of the features' scale; the peers' float32 sums drift further than ours


def run_batches(run, images, size):
    return np.concatenate([run(images[i : i + size]) for i in range(0, len(images), size)])


def find_best_batch_size(run, images, shape):
    """Return the fastest batch size, trying larger ones for as long as they help."""
    best, limit = (np.inf, 1), min(len(images), 2e8 / (shape.map_side**2 * shape.n_filters))
    for size in (size for size in (1, 2, 4, 16, 64, 256) if size <= limit):
        sample = images[: max(size, len(images) // 16 // size * size)]
        run(sample[:size])
        cost = time_call(run_batches, run, sample, size) / len(sample)
        if cost > 1.3 * best[0]:
            break
        best = min(best, (cost, size))
    return best[1]


def time_workload(shape, thread_counts, budget, rounds):
    """Return the seconds per image of each (contender, threads)."""
    estimate = shape.multiplications / 4e10 + shape.map_side**2 * shape.n_filters * 1e-9
    estimate += shape.side**2 * shape.channels * 2e-9 + 1e-5
    images = shape.make_images(2 * max(1, round(budget / estimate / 2)))
    model = shape.make_model(images)
    features = model.transform(images)

    def run_skconv(threads):
        model[0].n_jobs = threads
        model.transform(images)

    candidates = {}
    for threads in thread_counts:
        candidates["skconv", threads] = functools.partial(run_skconv, threads)
        for name, build in PEERS.items():
            run = build(shape, model, threads)
            error = np.abs(run(images[:1]) - features[:1]).max() / np.abs(features).max()
            if not error < TOLERANCE * (10 if shape.pool > 256 else 1):
                raise SystemExit(f"{name} differs by {error:.1e} of the scale on {shape}")
            size = find_best_batch_size(run, images, shape)
            candidates[name, threads] = functools.partial(run_batches, run, images, size)
    times = time_interleaved(candidates, rounds, pause=0.05 * (max(thread_counts) > 1))
    return {key: time / len(images) for key, time in times.items()}


def measure_peak_rate():
    """Return the multiplications a second of a large matrix product on one core."""
    matrix = np.ones((2048, 2048), np.float32)
    with threadpool_limits(1):
        return 2048**3 / time_interleaved({"product": lambda: matrix @ matrix})["product"]


def print_table(shapes, thread_counts, peak, budget, rounds):
    print_header("Shape", "Threads", "skconv, ms", *PEERS, "Times faster", "Of the peak")
    ratios = {threads: [] for threads in thread_counts}
    for shape in shapes:
        times = time_workload(shape, thread_counts, budget, rounds)
        for threads in thread_counts:
            skconv_time, *peers = (times[name, threads] for name in ("skconv", *PEERS))
            ratios[threads].append(min(peers) / skconv_time)
            rate = shape.multiplications / skconv_time / (peak * threads)
            milliseconds = (f"{1e3 * time:.3g}" for time in (skconv_time, *peers))
            print_row(shape, threads, *milliseconds, f"{ratios[threads][-1]:.2f}", f"{rate:.0%}")
    for threads, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"\n{threads} threads: geometric mean {mean:.2f}, lowest {min(values):.2f}")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--random", type=int, default=40)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--named", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--deep", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    print_machine_info("onnxruntime", "torch", "openvino")
    peak = measure_peak_rate()
    print(f"Peak: {2e-9 * peak:.0f} GFLOP/s a core. A row's share counts the direct product.")
    if args.named:
        print_table(NAMED, args.threads, peak, budget=1.0, rounds=3)
    if args.deep:
        print_table(DEEP, args.threads, peak, budget=0.5, rounds=3)
    if args.random:
        print(f"\nRandom shapes from seed {args.seed}")
        print_table(
            draw_workloads(args.random, args.seed), args.threads, peak, budget=0.5, rounds=2
        )


if __name__ == "__main__":
    main()
