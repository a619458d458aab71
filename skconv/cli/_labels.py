"""The images of a directory with their labels, groups and weights."""

import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from skconv._utils.base import Array
from skconv.cli._output import reject_options
from skconv.cli._pixel_arguments import VECTOR_OPTIONS
from skconv.datasets import read_classes
from skconv.datasets._band_files import BandPaths, join_bands, list_image_names
from skconv.datasets._folder import list_named_images
from skconv.datasets._labels import match_table
from skconv.datasets._suggestion_table import SuggestionTable


class LabelledImages(NamedTuple):
    """The images of a directory. The arrays are in the order of `files`."""

    files: list[BandPaths]
    labels: Array  # strings for classes, and floats for numeric targets
    groups: Array | None
    weights: Array
    unlabelled: list[BandPaths]
    suggested_count: int = 0  # of the labels, as their table declares
    windows: Any = None  # the images, if they are windows; `files` then holds their names

    @property
    def is_numeric(self) -> bool:
        """Whether the labels are numeric targets."""
        return self.labels.dtype.kind == "f"

    @property
    def has_one_class(self) -> bool:
        """Whether all images have the same class."""
        return not self.is_numeric and len(np.unique(self.labels)) == 1

    def list_names(self, directory: Path, indices: Array) -> list[str]:
        """Return the paths of the images at `indices`, relative to `directory`."""
        directory = directory if self.windows is None else Path()
        return [self.files[index][0].relative_to(directory).as_posix() for index in indices]


def read_labelled_images(args: Namespace, kind: str, tags: Sequence[str] | None) -> LabelledImages:
    """Take the labels from the file that `args` names, or else from the class directories."""
    reject_options(args, VECTOR_OPTIONS, "needs --labels FILE.gpkg, .geojson or .shp")
    if args.labels is None:
        reject_options(
            args, ["column", "groups", "weights"], "names a column, so it needs --labels FILE.csv"
        )
        if args.directory.is_file():
            raise NotADirectoryError(
                f"{args.directory} is a file; expected a directory of images. For one scene, give "
                "its labels with --labels FILE.gpkg or --masks FILE.tif."
            )
        if kind == "numbers":
            raise ValueError("Numeric targets need a table. Give them with --labels FILE.csv.")
        labels_by_path = dict(zip(*read_classes(args.directory), strict=True))
        files = join_bands(list(labels_by_path), tags)
        y = np.array([next(filter(None, map(labels_by_path.get, paths))) for paths in files])
        data = LabelledImages(files, y, None, np.ones(len(y)), [])
    else:
        data = _read_label_table(args, kind, tags)
    if args.group_pattern:
        return data._replace(groups=_extract_groups(data.files, args.directory, args.group_pattern))
    return data


def _read_label_table(args: Namespace, kind: str, tags: Sequence[str] | None) -> LabelledImages:
    files_by_path, paths_by_name = list_directory_images(args.directory, tags)
    suggestions = SuggestionTable(args.labels, args.directory, paths_by_name, args.column)
    headings = suggestions.get_headings()
    headings |= {"group": args.groups, "weight": getattr(args, "weights", None)}
    table = match_table(args.labels, args.directory, paths_by_name, kind, headings)
    return LabelledImages(
        [files_by_path[path] for path in table.paths],
        table.labels,
        table.groups,
        np.ones(len(table.paths)) if table.weights is None else table.weights,
        [files_by_path[path] for path in table.unlabelled],
        suggestions.count_suggested_labels(headings),
    )


def list_directory_images(
    directory: Path, tags: Sequence[str] | None
) -> tuple[dict[Path, BandPaths], dict[str, Path]]:
    """Return each image's files by its first path, and that path by each name of the image."""
    paths = [path for _, path in list_named_images(directory)]
    files_by_path = {files[0]: files for files in join_bands(paths, tags)}
    return files_by_path, {
        name: path
        for path, files in files_by_path.items()
        for name in list_image_names(files, directory, tags)
    }


def describe_selection(data: LabelledImages) -> list[str]:
    """Return a note on the scores if any labelled image was suggested, or else no note."""
    note = (
        f"{data.suggested_count:,} of these images were chosen by 'skconv suggest', not at random, "
        "so the scores and their intervals do not hold for other images. For scores that do, "
        "label a random sample of new images and run 'skconv score'"
    )
    return [note] if data.suggested_count else []


def match_class_spelling(labels: Array, classes: Array) -> Array:
    """Spell labels as the classes of the same value are spelled: 1.0 as 1, and TRUE as True."""

    def normalize_value(text: str) -> str:
        integer = re.fullmatch(r"(-?\d+)[.,]0+", text)
        return integer[1] if integer else {"true": "1", "false": "0"}.get(text.lower(), text)

    classes_by_value = {normalize_value(name): name for name in classes}
    spellings = {
        text: classes_by_value.get(normalize_value(text), text)
        for text in set(labels) - set(classes)
    }
    return np.array([spellings.get(text, text) for text in labels])


def _extract_groups(files: list[BandPaths], directory: Path, pattern: re.Pattern[str]) -> Array:
    """Return what the pattern finds in each file's name, or in its path if it has a slash."""
    groups = []
    for first, *_ in files:
        name = first.relative_to(directory).as_posix() if "/" in pattern.pattern else first.name
        if (match := pattern.search(name)) is None:
            raise ValueError(
                f"--group-pattern '{pattern.pattern}' finds nothing in {name}. It must match "
                "every labelled image."
            )
        groups.append("/".join(match.groups("")) or match[0])
    return np.array(groups)
