"""Labels, groups and weights for a directory of images, from a CSV file."""

import re
from pathlib import Path
from typing import NamedTuple

from skconv._io.label_columns import add_table_path_to_errors, read_columns
from skconv._io.label_parsing import Cell, logger, parse_labels, parse_names, parse_numbers
from skconv._utils.atomic_writes import PathLike
from skconv._utils.base import Array
from skconv._utils.validation import check_option
from skconv.datasets._folder import list_named_images


class LabelTable(NamedTuple):
    """The result of `read_table`."""

    paths: list[Path]
    labels: Array
    groups: Array | None
    weights: Array | None
    unlabelled: list[Path]


def read_labels(
    file: PathLike, folder: PathLike, *, kind: str = "auto", column: str | None = None
) -> tuple[list[Path], Array]:
    """Read the labels of the images in a directory from a CSV file.

    Images with no row or an empty label are left out, and counted in the log.

    Parameters
    ----------
    file : path-like
        UTF-8 text, separated by commas, semicolons or tabs. One column names an image, with or
        without its extension, and another gives its label. Names are absolute, or relative to
        `folder` or to this file. A header is optional.
    folder : path-like
        The images. Each row must name a different one of them.
    kind : {"auto", "classes", "numbers"}, default="auto"
        "auto" reads text and repeated integers as classes, and decimal numbers as targets. It
        logs a choice that is ambiguous, and raises an error for many distinct integers.
    column : str, default=None
        The heading of the labels' column; needed if there are more than two columns.

    Returns
    -------
    paths : list of pathlib.Path
        The labelled image files, sorted, whatever the order of the rows.
    labels : ndarray of shape (n,)
        Strings for classes, and float64 for numbers.
    """
    return read_table(file, folder, kind=kind, column=column)[:2]


def read_table(
    file: PathLike,
    folder: PathLike,
    *,
    kind: str = "auto",
    column: str | None = None,
    groups: str | None = None,
    weights: str | None = None,
) -> LabelTable:
    """Read labels as `read_labels` does, with groups, weights and the unlabelled images.

    Parameters
    ----------
    file, folder, kind, column
        As for `read_labels`. `column` is needed only if several columns could hold the labels.
    groups : str, default=None
        The heading of a column that names each image's group, such as its slide or its field.
    weights : str, default=None
        The heading of a column of weights, which must be non-negative.

    Returns
    -------
    paths, labels
        As for `read_labels`.
    groups : ndarray of str of shape (n,), or None
        In the order of `paths`.
    weights : ndarray of float of shape (n,), or None
        In the order of `paths`.
    unlabelled : list of pathlib.Path
        The directory's other images, sorted.
    """
    images = dict(list_named_images(folder))
    headings = {"label": column, "group": groups, "weight": weights}
    table = match_table(file, folder, images, kind, headings)
    if table.unlabelled:
        logger.warning(
            "%d of the %d images have no label in %s, such as %s.",
            *(len(table.unlabelled), len(images), file, table.unlabelled[0]),
        )
    return table


def match_table(
    file: PathLike,
    directory: PathLike,
    images: dict[str, Path],
    kind: str,
    headings: dict[str, str | None],
) -> LabelTable:
    """Read a labels file for `images`, each of which may have several names.

    `headings` has the heading of the "label", the "group" and the "weight", or None.
    """
    check_option(kind, "kind", ("auto", "classes", "numbers"))
    all_paths = dict.fromkeys(images.values())
    with add_table_path_to_errors(file):
        delimiter, columns = read_columns(Path(file), Path(directory), images, headings)
        labelled = {path for path, cell in columns["label"].items() if cell.text}
        paths = [path for path in all_paths if path in labelled]
        if not paths:
            raise ValueError("no line has a label. Write each beside its image's name.")
        columns.pop("round", None)  # empty in the rows that `skconv suggest` did not add
        cells = {role: _select_cells(column, paths, role) for role, column in columns.items()}
        return LabelTable(
            paths,
            parse_labels(cells["label"], kind, delimiter),
            _parse_groups(cells["group"]) if "group" in cells else None,
            _parse_weights(cells["weight"], delimiter) if "weight" in cells else None,
            [path for path in all_paths if path not in labelled],
        )


def _select_cells(column: dict[Path, Cell], paths: list[Path], role: str) -> list[Cell]:
    """Return the cells of `paths`, each of which must hold one non-empty line."""
    cells = [column[path] for path in paths]
    for line, text in cells:
        if not text:
            raise ValueError(f"line {line} has a label but no {role}. Fill it in.")
        if "\n" in text:
            raise ValueError(f"the {role} on line {line} spans lines. Is a quote left open?")
    return cells


def _parse_groups(cells: list[Cell]) -> Array:
    # pandas writes 3 as 3.0 in a column with missing values, so joined tables may hold both.
    cells = [Cell(line, re.sub(r"^(-?\d+)[.,]0$", r"\1", text)) for line, text in cells]
    return parse_names(cells, "groups")


def _parse_weights(cells: list[Cell], delimiter: str) -> Array:
    weights = parse_numbers(cells, delimiter)
    if weights.min() < 0:
        line, text = cells[weights.argmin()]
        raise ValueError(f"line {line} has the weight {text}. Weights must be non-negative.")
    return weights
