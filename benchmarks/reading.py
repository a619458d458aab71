"""Time reading a directory of small files, here and in another checkout of skconv.

    python benchmarks/reading.py [--against CHECKOUT] [--files 1000] [--rounds 5]

The time covers finding the files, reading their headers and decoding them all. Each checkout runs
in a process of its own, and the runs are interleaved.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import rasterio
import tifffile
from common import print_header, print_machine_info, print_row
from PIL import Image
from scipy.ndimage import gaussian_filter

IMAGE_SIZE = 64

TIMING_SCRIPT = """
import sys, time, numpy
from skconv.datasets import ImageFiles, find_images
for directory in sys.argv[1:]:
    numpy.asanyarray(ImageFiles(find_images(directory)[:8]))
    wall, cpu = time.perf_counter(), time.process_time()
    numpy.asanyarray(ImageFiles(find_images(directory)))
    print(time.perf_counter() - wall, time.process_time() - cpu)
"""


def write_rgb_image(path, counts):
    Image.fromarray((counts[:3] >> 4).astype(np.uint8).transpose(1, 2, 0)).save(path)


def write_geotiff(path, counts, **options):
    georeferencing = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 5e6)}
    shape = IMAGE_SIZE, IMAGE_SIZE, len(counts)
    with rasterio.open(
        path, "w", "GTiff", *shape, dtype=counts.dtype, **georeferencing, **options
    ) as file:
        file.write(counts)


FILE_FORMATS = {
    "PNG": (".png", write_rgb_image),
    "JPEG": (".jpg", write_rgb_image),
    "TIFF, 8-bit RGB": (".tif", write_rgb_image),
    "TIFF, 16-bit grey": (".tif", lambda path, counts: tifffile.imwrite(path, counts[0])),
    "ImageJ, 5 channels": (".tif", lambda path, c: tifffile.imwrite(path, c[:5], imagej=True)),
    "OME-TIFF, 5 channels": (".ome.tif", lambda path, counts: tifffile.imwrite(path, counts[:5])),
    "GeoTIFF, 13 bands": (".tif", write_geotiff),
    "GeoTIFF, 13 bands, fill value": (".tif", lambda path, c: write_geotiff(path, c, nodata=0)),
    "GeoTIFF, 13 bands, fill value, LZW": (
        ".tif",
        lambda path, counts: write_geotiff(path, counts, nodata=0, compress="lzw"),
    ),
}


def write_directories(root, n_files):
    noise = np.random.default_rng(0).uniform(0, 4095, (16, 13, IMAGE_SIZE, IMAGE_SIZE))
    images = gaussian_filter(noise, (0, 0, 1, 1)).astype(np.uint16)
    for index, (extension, write) in enumerate(FILE_FORMATS.values()):
        (directory := root / str(index)).mkdir()
        for file_index in range(n_files):
            write(directory / f"{file_index:05}{extension}", images[file_index % len(images)])
        yield directory


def time_checkout(checkout, directories):
    """Return the wall time and the CPU time for each directory."""
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    command = [sys.executable, "-c", TIMING_SCRIPT, *directories]
    output = subprocess.check_output(command, cwd=checkout, env=environment, text=True)
    return np.loadtxt(output.splitlines())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", type=Path, help="a checkout of another version")
    parser.add_argument("--files", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print_machine_info("pillow", "tifffile", "rasterio")
    checkouts = {"This": Path(__file__).resolve().parent.parent}
    if options.against:
        checkouts["Other"] = options.against.resolve()
    with tempfile.TemporaryDirectory() as root:
        directories = list(write_directories(Path(root), options.files))
        rounds = [
            [time_checkout(checkout, directories) for checkout in checkouts.values()]
            for _ in range(options.rounds)
        ]
    min_times = np.min(rounds, axis=0) * 1e6 / options.files  # (checkout, kind, clock)
    clocks = [f"{name}, {clock}" for name in checkouts for clock in ("wall", "CPU")]
    print_header(f"Microseconds a file of {IMAGE_SIZE}x{IMAGE_SIZE}", *clocks)
    for format_name, times in zip(FILE_FORMATS, min_times.swapaxes(0, 1), strict=True):
        print_row(format_name, *(f"{microseconds:.0f}" for microseconds in times.flat))


if __name__ == "__main__":
    main()
