"""Shared timing, memory measurement and table output for the benchmarks."""

import gc
import importlib.metadata
import multiprocessing
import os
import platform
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np


def print_machine_info(*packages):
    """Print the CPU and the versions that a figure depends on."""
    from llvmlite.binding import get_host_cpu_name

    from skconv._kernels.compiler import LANES

    names = ("skconv", "numpy", "numba", "scikit-learn", *packages)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
    print(f"{platform.machine()} {get_host_cpu_name()}, {os.cpu_count()} cores, {LANES} lanes")
    print(f"Python {platform.python_version()}, {versions}\n", flush=True)


def time_call(function, *arguments):
    """Return the wall time of one call, in seconds."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def time_interleaved(functions, rounds=5, pause=0.0):
    """Return each function's minimum time. Calls are interleaved, so noise affects all equally.

    `pause` is the delay in seconds before each call, so that idle threads stop spinning.
    """
    min_times = dict.fromkeys(functions, np.inf)
    gc.collect()
    for _ in range(rounds):
        for name, function in functions.items():
            time.sleep(pause)
            min_times[name] = min(min_times[name], time_call(function))
    return min_times


def run_in_subprocess(function, *arguments):
    """Call `function` in a new process, so that its peak memory can be measured."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def get_peak_memory_gb():
    """Return this process's peak resident size in GB. `getrusage` would include its parent's."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def load_dataset(directory, name):
    """Return X_train, y_train, X_test and y_test from `directory`/`name`.npz."""
    with np.load(Path(directory) / f"{name}.npz") as arrays:
        return [arrays[key] for key in ("X_train", "y_train", "X_test", "y_test")]


def format_range(numbers):
    """Return the median and the range of formatted `numbers`, or their only distinct value."""
    ordered = sorted(numbers, key=float)
    median = ordered[len(ordered) // 2]
    return median if ordered[0] == ordered[-1] else f"{median} ({ordered[0]} to {ordered[-1]})"


def print_row(*cells):
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
