"""The arguments of `map`, and those of `fit` and `score` for a pixel classifier."""

from argparse import Namespace
from pathlib import Path

from skconv.cli._arguments import (
    Parser,
    add_model_argument,
    add_output_option,
    add_reading_options,
    check_format,
    parse_size,
)

PIXEL_OPTIONS = ("masks", "unlabelled")  # rejected for a model of whole images
VECTOR_OPTIONS = ("layer", "block_size", "window")  # rejected without a vector file
VECTOR_SUFFIXES = (".gpkg", ".geojson", ".json", ".shp")


def has_vector_labels(args: Namespace) -> bool:
    """Return whether --labels is a vector file, as opposed to a table."""
    return args.labels is not None and args.labels.suffix.lower() in VECTOR_SUFFIXES


def has_pixel_labels(args: Namespace) -> bool:
    """Return whether `fit` or `score` has labels for a pixel classifier."""
    return args.masks is not None or (has_vector_labels(args) and not getattr(args, "window", None))


def add_pixel_label_options(parser: Parser) -> None:
    """Add the options of `fit` and `score` that give a label for each pixel."""
    masks = parser.add_argument_group("a label for each pixel")
    masks.add_argument(
        "--masks",
        type=Path,
        metavar="DIR",
        help="images of class numbers, named as the images; or the mask of a single image",
    )
    masks.add_argument(
        "--unlabelled",
        type=_parse_mask_value,
        metavar="VALUE",
        help="the mask value of unlabelled pixels, often 0; or 'none' if every value is a class",
    )
    vectors = parser.add_argument_group(
        "polygons, lines or points on one scene, with --labels FILE.gpkg, .geojson or .shp"
    )
    vectors.add_argument("--layer", metavar="NAME", help="the labels' layer, if there are several")
    vectors.add_argument(
        "--block-size",
        type=parse_size,
        metavar="H[xW]",
        help="group the features by blocks of this many pixels (default: each is a group)",
    )
    if parser.prog.endswith("fit"):
        vectors.add_argument(
            "--window",
            type=parse_size,
            metavar="H[xW]",
            help="fit a recipe on windows of this many pixels around points",
        )


def add_map_arguments(parser: Parser) -> None:
    """Add the arguments of `skconv map`."""
    add_model_argument(parser)
    parser.add_argument(
        "scene",
        type=Path,
        nargs="+",
        metavar="SCENE",
        help="an image, or one file for each of its bands; or a directory, for a directory of maps",
    )
    add_output_option(parser, "MAP.tif", "the file to write, or a directory for several maps")
    parser.add_argument(
        "--all-classes", action="store_true", help="add a band for each class's probability"
    )
    parser.add_argument(
        "--labels-only",
        action="store_true",
        help="write one integer band with colours and class names, which can serve as a mask",
    )
    windows = parser.add_argument_group("for a model of whole images")
    windows.add_argument(
        "--window",
        type=parse_size,
        metavar="H[xW]",
        help="the pixels that get one prediction (default: the size of the training files)",
    )
    windows.add_argument(
        "--stride",
        type=parse_size,
        metavar="H[xW]",
        help="pixels from one window to the next; less gives a finer map (default: the window)",
    )
    add_reading_options(parser)


def _parse_mask_value(text: str) -> int | str:
    check_format(r"-?\d+|none", text.lower(), "a whole number or 'none'")
    return "none" if text.lower() == "none" else int(text)
