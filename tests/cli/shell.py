"""Running the command in this process, on small directories."""

import contextlib
import csv
import io
import re

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from skconv.cli import main

SMALL_RECIPE = ["--recipe", "random_features", "--filters", "8"]
CLASSES = ["=1+1", "café & co"]


def make_image(level, size=(16, 20), seed=0):
    return (level + np.random.default_rng(seed).integers(60, size=(*size, 3))).astype(np.uint8)


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_class_directories(directory, counts, size=(16, 20)):
    for level, (name, count) in enumerate(counts.items()):
        for i in range(count):
            write_image(
                directory / name / f"{i}.png", make_image(10 + 60 * level, size, 100 * level + i)
            )
    return directory


def run_cli(*arguments):
    """Return the status and both streams, of which the output has an ASCII locale."""
    stdout, stderr = io.TextIOWrapper(io.BytesIO(), "ascii"), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as error:
            status = error.code
    stdout.flush()
    return status, stdout.buffer.getvalue().decode(), stderr.getvalue()


def get_output(*arguments):
    status, stdout, stderr = run_cli(*arguments)
    assert (status, stderr) == (0, ""), stderr
    return stdout


def get_error(*arguments):
    status, stdout, stderr = run_cli(*arguments)
    assert status in (1, 2)
    assert re.fullmatch("skconv: error: .*\n", stderr)
    assert not stdout
    return stderr


def parse_csv(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def parse_number_after(text, stdout):
    return float(re.search(re.escape(text) + r" (-?[\d.]+)", stdout)[1])


def write_table(*rows):
    with open("labels.csv", "w", newline="") as file:  # noqa: PTH123
        csv.writer(file).writerows(rows)
    return "--labels", "labels.csv"


def make_texture(seed, side=16):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=(side, side, 3)), (1, 1, 0))
    return (128 + 100 * noise).clip(0, 255).astype(np.uint8)
