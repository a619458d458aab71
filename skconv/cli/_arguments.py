"""The arguments that several commands share. Parsing must not import NumPy or scikit-learn."""

import argparse
import re
from pathlib import Path
from typing import Any

from skconv._cuda import DEVICES

type Parser = argparse.ArgumentParser

RECIPE_NAMES = ("random_features", "single_layer", "tiles", "two_layer", "ufldl")
SYMMETRY_NAMES = ("mirror", "dihedral")
RECIPE_OPTIONS = ("recipe", "filters", "image_size", "symmetry")
# The options of `fit` and `score` that do not apply to a pixel classifier.
WHOLE_IMAGE_OPTIONS = (
    *("kind", "groups", "group_pattern", "weights", "predictions"),
    *RECIPE_OPTIONS,
)


def add_model_argument(parser: Parser) -> None:
    """Add the model file, and --trust."""
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="a file from 'skconv fit' or skconv.save"
    )
    add_trust_option(parser)


def add_trust_option(parser: Parser) -> None:
    """Add --trust."""
    parser.add_argument(
        "--trust",
        action="append",
        default=[],
        metavar="TYPE",
        help="let the model hold this Python type, whose code may then run; can be repeated",
    )


def add_output_option(parser: Parser, name: str, text: str = "the file to write") -> None:
    """Add -o, with `name` as its placeholder and `text` as its help."""
    parser.add_argument("-o", "--output", type=Path, required=True, metavar=name, help=text)


def add_recipe_options(parser: Parser, default: str) -> Any:
    """Add the options of the recipe, and return their group."""
    group = parser.add_argument_group("the recipe")
    group.add_argument(
        "--recipe",
        choices=RECIPE_NAMES,
        metavar="NAME",
        help=f"one of {', '.join(RECIPE_NAMES)} (default: {default})",
    )
    group.add_argument(
        "--filters", type=parse_count, metavar="N", help="the recipe's size; fewer is faster"
    )
    group.add_argument(
        "--image-size",
        type=parse_size,
        metavar="H[xW]",
        help="resize to this (default: the median size, shrunk to the area of 256x256 for tiles "
        "and of 96x96 for the others)",
    )
    group.add_argument(
        "--symmetry",
        choices=["none", *SYMMETRY_NAMES],
        help="ignore left-right flips (mirror), or all flips and quarter turns (dihedral) "
        "(default: dihedral for tiles, else none)",
    )
    return group


def add_reading_options(parser: Parser) -> Any:
    """Add the options that may differ between the training run and later ones."""
    parser.add_argument(
        "--device", choices=DEVICES, default="cpu", help="cuda computes features on an NVIDIA GPU"
    )
    group = parser.add_argument_group("reading the files")
    group.add_argument(
        "--bands", type=_parse_bands, metavar="I,J,...", help="the channels to keep, counted from 0"
    )
    group.add_argument(
        "--nodata",
        type=float,
        metavar="VALUE",
        help="the value of a missing pixel, if the files do not declare it, as in --nodata=-9999",
    )
    group.add_argument(
        "--axes", type=str.upper, help="the axes of TIFF stacks that name none, such as ZCYX"
    )
    group.add_argument(
        "--no-check",
        action="store_true",
        help="accept other units, resolution or band order, and undeclared nodata values",
    )
    return group


def add_training_file_options(parser: Parser) -> None:
    """Add all options for reading files, including those that a new model stores."""
    group = add_reading_options(parser)
    group.add_argument(
        "--band-files",
        type=_parse_tags,
        metavar="TAG,TAG,...",
        help="files whose names differ only in these tags are the bands of one image, as in "
        "B02,B03,B04",
    )
    group.add_argument(
        "--z",
        choices=["channels", "max", "mean"],
        help="what a stack's focal planes become (default: channels)",
    )
    group.add_argument(
        "--bits", type=parse_count, metavar="N", help="scale files of mixed depth to this many bits"
    )


def check_format(pattern: str, text: str, description: str) -> None:
    """Raise an argument error unless `text` matches `pattern`."""
    if not re.fullmatch(pattern, text):
        raise argparse.ArgumentTypeError(f"expected {description}, got {text!r}")


def parse_count(text: str) -> int:
    """Parse a positive integer."""
    check_format(r"[1-9]\d*", text, "a positive integer")
    return int(text)


def parse_size(text: str) -> tuple[int, int]:
    """Parse H or HxW."""
    height, separator, width = text.lower().partition("x")
    return parse_count(height), parse_count(width if separator else height)


def _parse_bands(text: str) -> list[int]:
    check_format(r"\d+(, *\d+)*", text, "numbers from 0 with commas between them, such as 3,2,1")
    return [int(each) for each in text.split(",")]


def _parse_tags(text: str) -> list[str]:
    check_format(r"[^,/]+(,[^,/]+)+", text, "two or more parts of file names, such as B02,B03,B04")
    return [each.strip() for each in text.split(",")]


def parse_pattern(text: str) -> re.Pattern[str]:
    """Parse a regular expression."""
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None
