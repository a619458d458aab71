"""Time each command at a usual size, and at ten times the images, the classes and the bands.

    python benchmarks/growth.py [--only REGEX] [--cpu-time]

Each command is a new process. The images are synthetic: a noisy grating for each class. For the
commands that take one scene, ten times the images means ten times its area.

A row includes any compilation, so fill the cache first with --only 'fit.*(usual|bands)'.
"""

import argparse
import contextlib
import os
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
from common import (
    get_peak_memory_gb,
    print_header,
    print_machine_info,
    print_row,
    run_in_subprocess,
)

TILE_SIZE = 64
TILES_PER_MOSAIC = 64  # the images that have masks are mosaics of tiles
ANNOTATED_FRACTION = 0.05  # of the pixels of a mask


class Job(NamedTuple):
    image_count: int = 192
    class_count: int = 4
    band_count: int = 3


JOBS = {
    "usual": Job(),
    "10x images": Job(image_count=1920),
    "10x classes": Job(class_count=40),
    "10x bands": Job(band_count=30),
    "200 classes": Job(image_count=1000, class_count=200),
}
COMMANDS = {
    "fit": "fit train -o tiles.skops",
    "predict": "predict tiles.skops test",
    "score": "score tiles.skops test",
    "features": "features train -o features.npy",
    "suggest": "suggest train -o labels.csv",
    "map": "map tiles.skops scene.tif -o windows.tif",
    "export": "export tiles.skops -o tiles.onnx",
    "fit --masks": "fit mosaics --masks masks --unlabelled 0 -o pixels.skops",
    "map, of pixels": "map pixels.skops scene.tif -o pixels.tif",
}
MODEL_COMMANDS = {"tiles.skops": "fit", "pixels.skops": "fit --masks"}


def make_tiles(job, rng):
    """Return `job.image_count` tiles and their classes, which differ in frequency and colour."""
    class_rng = np.random.default_rng(0)
    frequencies = class_rng.uniform(0.1, 1.5, (job.class_count, 2))
    colours = class_rng.uniform(110, 145, (job.class_count, job.band_count))
    classes = rng.permutation(job.image_count) % job.class_count
    tiles = np.empty((job.image_count, TILE_SIZE, TILE_SIZE, job.band_count), np.uint8)
    positions = np.indices((TILE_SIZE, TILE_SIZE)).T
    for tile, label in zip(tiles, classes, strict=True):
        phases = positions @ (frequencies[label] + rng.normal(0, 0.1, 2)) + rng.uniform(0, 7)
        colour = colours[label] + rng.normal(0, 5, job.band_count)
        noise = rng.normal(0, 20, tile.shape)
        tile[:] = (colour + 30 * np.sin(phases)[..., None] + noise).clip(0, 255)
    return tiles, classes


def join_tiles(tiles):
    """Return the largest square mosaic that `tiles` fill."""
    side = int(len(tiles) ** 0.5)
    return np.vstack([np.hstack(tiles[row * side : (row + 1) * side]) for row in range(side)])


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, image, photometric="minisblack", planarconfig="contig")


def write_inputs(job, directory):
    rng = np.random.default_rng(1)
    for split in ("test", "train"):
        tiles, classes = make_tiles(job, rng)
        for index, (tile, label) in enumerate(zip(tiles, classes, strict=True)):
            write_image(directory / split / f"class{label}" / f"{index}.tif", tile)
    write_image(directory / "scene.tif", join_tiles(tiles))
    masks = np.zeros(tiles.shape[:3], np.uint8)
    stroke = slice(TILE_SIZE // 2, TILE_SIZE // 2 + round(ANNOTATED_FRACTION * TILE_SIZE))
    masks[:, stroke] = classes[:, None, None] + 1
    for start in range(0, job.image_count, TILES_PER_MOSAIC):
        for name, arrays in {"mosaics": tiles, "masks": masks}.items():
            mosaic = join_tiles(arrays[start : start + TILES_PER_MOSAIC])
            write_image(directory / name / f"{start}.tif", mosaic)


def run_command(directory, name):
    """Run `COMMANDS[name]` in this process, and return its CPU seconds and its peak memory."""
    from skconv.cli import main

    os.chdir(directory)
    with Path(os.devnull).open("w") as output, contextlib.redirect_stdout(output):
        if main(COMMANDS[name].split()):
            raise RuntimeError(f"skconv {COMMANDS[name]} failed.")
    return time.process_time(), get_peak_memory_gb()


def measure_command(directory, name, use_cpu_time):
    """Return the seconds and the peak memory of a command, after fitting the model it needs."""
    model = COMMANDS[name].split()[1]
    if model in MODEL_COMMANDS and not (directory / model).exists():
        run_in_subprocess(run_command, directory, MODEL_COMMANDS[model])
    start = time.perf_counter()
    cpu_seconds, gigabytes = run_in_subprocess(run_command, directory, name)
    return cpu_seconds if use_cpu_time else time.perf_counter() - start, gigabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="the rows to run, as in 'fit: .*classes'")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    args = parser.parse_args()
    print_machine_info()
    print_header("Command: job", "CPU s" if args.cpu_time else "s", "GB", "s / usual", "GB / usual")
    usual = {}
    for job_name, job in JOBS.items():
        names = ["fit"] if job_name == "200 classes" else COMMANDS
        if not (names := [name for name in names if re.search(args.only, f"{name}: {job_name}")]):
            continue
        with tempfile.TemporaryDirectory() as directory:
            write_inputs(job, Path(directory))
            for name in names:
                costs = np.array(measure_command(Path(directory), name, args.cpu_time))
                if job_name == "usual":
                    usual[name] = costs
                ratios = (f"{ratio:.1f}" for ratio in costs / usual.get(name, np.nan))
                print_row(f"{name}: {job_name}", f"{costs[0]:.1f}", f"{costs[1]:.2f}", *ratios)


if __name__ == "__main__":
    main()
