"""The commands and their arguments. A command's module is imported only when it runs."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from skconv import __version__
from skconv.cli._arguments import (
    Parser,
    add_model_argument,
    add_output_option,
    add_reading_options,
    add_recipe_options,
    add_training_file_options,
    add_trust_option,
    parse_count,
    parse_pattern,
)
from skconv.cli._pixel_arguments import add_map_arguments, add_pixel_label_options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"skconv: error: {message}. See '{self.prog} --help'.\n")


def build_parser() -> Parser:
    """Return the parser. The `command` of its result names the function to call with it."""
    parser = _Parser(prog="skconv", description="From a directory of images to a model or a map.")
    parser.add_argument("--version", action="version", version=f"skconv {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(name: str, module: str, usage: str, text: str) -> Parser:
        usage = f"skconv {name} {usage}[options]"
        subparser = commands.add_parser(name, help=text, description=text, usage=usage)
        subparser.set_defaults(command=f"skconv.cli.{module}:run_{name}")
        return subparser

    text = "Compare learned features with raw pixels, on images that need no download."
    add_command("demo", "_demo", "", text).add_argument(
        "--data", type=Path, metavar="FILE.npz", help="use its X_train, y_train, X_test and y_test"
    )
    text = "Choose the images to label, and add them to a table and to an HTML page."
    _add_suggest_arguments(add_command("suggest", "_suggest", "DIR -o FILE.csv ", text))
    text = "Fit a model on labelled images, print its held-out scores, and save it."
    _add_fit_arguments(add_command("fit", "_fit", "DIR -o MODEL ", text))
    text = "Print each image's label and its probability, or its value, as CSV."
    _add_predict_arguments(add_command("predict", "_predict", "MODEL PATH [PATH ...] ", text))
    text = "Score a model on labelled images that it was not fitted on."
    _add_score_arguments(add_command("score", "_score", "MODEL DIR ", text))
    text = "Write a map of a large image: a prediction for each pixel, or for each window."
    add_map_arguments(add_command("map", "_maps", "MODEL SCENE -o MAP.tif ", text))
    text = "Write a row of features for each image, with a saved model or without labels."
    usage = "[MODEL] PATH [PATH ...] -o FILE.npy "
    _add_features_arguments(add_command("features", "_features", usage, text))
    text = "Convert a model to ONNX, to run it without Python."
    export_parser = add_command("export", "_models", "MODEL -o FILE.onnx ", text)
    add_model_argument(export_parser)
    add_output_option(export_parser, "FILE.onnx")
    return parser


def _add_fit_arguments(parser: Parser) -> None:
    labels = _add_label_arguments(parser)
    add_output_option(parser, "MODEL")
    _add_kind_option(labels)
    _add_report_option(parser)
    parser.add_argument(
        "--predictions",
        type=Path,
        metavar="FILE.csv",
        help="write each image's held-out prediction, and the probability that its label is wrong",
    )
    related = parser.add_argument_group("groups and weights")
    _add_group_options(related)
    related.add_argument(
        "--weights", metavar="COLUMN", help="the column that says how much each image counts"
    )
    related.add_argument(
        "--balanced", action="store_true", help="make rare classes count as much as common ones"
    )
    add_recipe_options(parser, "compare tiles with two_layer, or for numbers with random_features")
    add_training_file_options(parser)


def _add_predict_arguments(parser: Parser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "sources", type=Path, nargs="+", metavar="PATH", help="images, or directories to search"
    )
    outputs = parser.add_mutually_exclusive_group()
    outputs.add_argument(
        "--counts",
        action="store_true",
        help="print the number of images in each class instead, corrected for the model's errors",
    )
    outputs.add_argument(
        "--typicality",
        action="store_true",
        help="add each image's p-value; below 0.01, it is unlike the training images",
    )
    add_reading_options(parser)


def _add_score_arguments(parser: Parser) -> None:
    add_model_argument(parser)
    _add_label_arguments(parser)
    _add_report_option(parser)
    _add_group_options(parser.add_argument_group("groups"))
    add_reading_options(parser)


def _add_features_arguments(parser: Parser) -> None:
    parser.add_argument(
        "sources",
        type=Path,
        nargs="+",
        metavar="[MODEL] PATH",
        help="a model, and then images or directories; or only directories, to learn filters",
    )
    add_output_option(parser, "FILE.npy")
    add_trust_option(parser)
    add_recipe_options(parser, "tiles").add_argument(
        "--save-model", type=Path, metavar="MODEL", help="keep the filters, for later images"
    )
    add_training_file_options(parser)


def _add_suggest_arguments(parser: Parser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="the images to choose from")
    parser.add_argument(
        "-n",
        "--count",
        type=parse_count,
        default=60,
        metavar="N",
        help="how many to add (default: 60)",
    )
    add_output_option(parser, "FILE.csv", "the table to create, or to append to")
    labels = parser.add_argument_group("the labels that FILE.csv already has")
    _add_column_option(labels)
    _add_kind_option(labels)
    add_recipe_options(parser, "tiles")
    add_training_file_options(parser)


def _add_report_option(parser: Parser) -> None:
    parser.add_argument(
        "--report",
        type=Path,
        metavar="FILE.html",
        help="write a page with the scores, the confusion matrix and the worst mistakes",
    )


def _add_group_options(related: Any) -> None:
    groups = related.add_mutually_exclusive_group()
    groups.add_argument(
        "--groups",
        metavar="COLUMN",
        help="the column that names each image's slide, patient or field; a group is held out "
        "whole, and counts as one sample in the intervals",
    )
    groups.add_argument(
        "--group-pattern",
        type=parse_pattern,
        metavar="REGEX",
        help="take the group from the file's name instead; '^[^_]+' is all before the first _",
    )


def _add_kind_option(labels: Any) -> None:
    labels.add_argument(
        "--kind",
        choices=["auto", "classes", "numbers"],
        help="what the labels in the CSV file are (default: text and integers are classes)",
    )


def _add_column_option(labels: Any) -> None:
    labels.add_argument("--column", metavar="NAME", help="the labels' column, if there are several")


def _add_label_arguments(parser: Parser) -> Any:
    parser.add_argument(
        "directory",
        type=Path,
        metavar="DIR",
        help="the images, in a directory for each class unless --labels or --masks is given; or "
        "the scene of vector labels",
    )
    labels = parser.add_argument_group("labels from a table")
    labels.add_argument(
        "--labels",
        type=Path,
        metavar="FILE.csv",
        help="a file name and a label on each line; or a vector file",
    )
    _add_column_option(labels)
    add_pixel_label_options(parser)
    return labels
