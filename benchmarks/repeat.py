"""Run a benchmark several times, and print each figure as its median and its range.

    python benchmarks/repeat.py [--runs 3] benchmarks/speed.py --threads 2

A line that differs between the runs in more than its numbers is printed once for each run.
"""

import argparse
import re
import subprocess
import sys

from common import format_range

NUMBER_PATTERN = re.compile(r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)")


def merge_lines(lines):
    parts = [NUMBER_PATTERN.split(line) for line in lines]  # text and numbers alternate
    if any(each[::2] != parts[0][::2] for each in parts):
        return "\n".join(lines)
    return "".join(
        format_range(values) if index % 2 else values[0]
        for index, values in enumerate(zip(*parts, strict=True))
    )


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    command = [sys.executable, *args.command]
    outputs = [subprocess.check_output(command, text=True).splitlines() for _ in range(args.runs)]
    for lines in zip(*outputs, strict=True):
        print(merge_lines(lines))


if __name__ == "__main__":
    main()
