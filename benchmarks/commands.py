"""Time the commands as a user runs them, here and in another checkout of skconv.

    python benchmarks/commands.py DATA [--against CHECKOUT] [--rounds 3] [--tests]

The images are 800 tiles of Kather's set at 128 pixels: half to fit, and half to predict. Each
command is a new process, and the checkouts take turns after a first round that is not timed. The
demo starts without compiled code. So does the README's test command, which `--tests` times instead.

Install only the `test` extra: an installed PyTorch slows the start of skconv 0.2 by seconds.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from common import format_range, print_header, print_machine_info, print_row, time_call
from PIL import Image
from tile_sets import load_sample

IMAGE_COUNT, IMAGE_SIZE = 400, 128
COMMANDS = {
    "`fit`, 400 images": "skconv fit train -o model.skops",
    "`predict`, 400 images": "skconv predict model.skops test",
    "`predict`, one image": "skconv predict model.skops one.png",
    "`--help`": "skconv --help",
    "The first `demo`": "skconv demo",
}
COLD_COMMANDS = "skconv demo", "pytest"


def write_images(data_directory, directory):
    images, labels = load_sample(data_directory, "kather", IMAGE_SIZE)
    for position, index in enumerate(np.random.default_rng(0).permutation(2 * IMAGE_COUNT)):
        path = (
            directory / ("train", "test")[position % 2] / f"class{labels[index]}" / f"{index}.png"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[index]).save(path)
    Image.fromarray(images[0]).save(directory / "one.png")


def run_command(checkout, directory, command):
    """Return the standard output of `python -m command`, with the package in `checkout`."""
    with tempfile.TemporaryDirectory() as empty_cache:
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has bytecode
        environment |= {"NUMBA_CACHE_DIR": empty_cache} if command in COLD_COMMANDS else {}
        arguments = [sys.executable, "-m", *command.split()]
        directory = checkout if command == "pytest" else directory
        options = {"cwd": directory, "env": environment, "capture_output": True, "text": True}
        return subprocess.run(arguments, check=True, **options).stdout


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tests", action="store_true")
    args = parser.parse_args()
    print_machine_info()
    checkouts = [Path(__file__).parent.parent, *filter(None, [args.against])]
    checkouts = [checkout.resolve() for checkout in checkouts]
    commands = {"`pytest`": "pytest"} if args.tests else COMMANDS
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        write_images(args.data_directory, directory := Path(name))
        for checkout in () if args.tests else checkouts:
            run_command(checkout, directory, COMMANDS["`fit`, 400 images"])
            output = run_command(checkout, directory, "skconv score model.skops test")
            print(f"{checkout.name}:", re.search("Accuracy.*", output)[0])
        for checkout in checkouts * args.rounds:
            for job, command in commands.items():
                times[job, checkout].append(time_call(run_command, checkout, directory, command))
    print_header("Command", *(f"{checkout.name}, s" for checkout in checkouts), "Times as fast")
    for job in commands:
        columns = [np.array(times[job, checkout]) for checkout in checkouts]
        columns.append(columns[-1] / columns[0])
        print_row(job, *(format_range([f"{x:.3g}" for x in column]) for column in columns))


if __name__ == "__main__":
    main()
