"""The labels file to which `skconv suggest` adds rows, with a column that declares them."""

import csv
import io
import os
import re
from pathlib import Path
from typing import NamedTuple

from skconv._io.label_columns import (
    TableLayout,
    add_table_path_to_errors,
    detect_layout,
    read_columns,
)
from skconv._io.label_parsing import Cell, normalize_unicode, parse_labels
from skconv._utils.atomic_writes import open_atomic
from skconv._utils.base import Array
from skconv._utils.text import encode_csv

NAME_HEADING, LABEL_HEADING, ROUND_HEADING = "file", "label", "suggested_round"
UNSUPPORTED_NAME = re.compile(r"[\\\r\n\ud800-\udfff]")  # a labels file cannot refer to it


class SuggestionTable(NamedTuple):
    """A labels file, which need not exist yet, for the images of `directory`."""

    file: Path
    directory: Path
    paths_by_name: dict[str, Path]
    column: str | None  # the heading of the labels, if the user states it

    @property
    def is_new(self) -> bool:
        """Whether the file is absent or empty."""
        return not (self.file.exists() and self.file.stat().st_size)

    def get_headings(self) -> dict[str, str | None]:
        """Return the headings of the labels and, if the file has that column, of the rounds."""
        with add_table_path_to_errors(self.file):
            header = detect_layout(self.file, self.directory, self.paths_by_name).header
        if ROUND_HEADING not in header:
            return {"label": self.column}
        default = LABEL_HEADING if LABEL_HEADING in header else None
        return {"label": self.column or default, "round": ROUND_HEADING}

    def read_cells(self) -> tuple[str, dict[Path, Cell], dict[Path, Cell]]:
        """Return the delimiter, and the label and the round of each listed image."""
        if self.is_new:
            return ",", {}, {}
        headings = self.get_headings()
        with add_table_path_to_errors(self.file):
            delimiter, cells = read_columns(self.file, self.directory, self.paths_by_name, headings)
        return delimiter, cells["label"], cells.get("round", {})

    def read_labels(self, kind: str) -> tuple[list[Path], Array | None, list[Path]]:
        """Return the labelled images, their labels, and the listed images without a label."""
        delimiter, cells, _ = self.read_cells()
        labelled = {path: cell for path, cell in cells.items() if cell.text}
        with add_table_path_to_errors(self.file):
            labels = parse_labels(list(labelled.values()), kind, delimiter) if labelled else None
        return list(labelled), labels, [path for path in cells if path not in labelled]

    def count_suggested_labels(self, headings: dict[str, str | None]) -> int:
        """Return the number of labelled rows that the file declares as suggested."""
        if "round" not in headings:
            return 0
        _, cells = read_columns(self.file, self.directory, self.paths_by_name, headings)
        return sum(bool(c.text and cells["label"][path].text) for path, c in cells["round"].items())

    def append_rows(self, paths: list[Path]) -> None:
        """Add a row with an empty label for each of `paths`. Only the header's text changes."""
        delimiter, _, rounds = self.read_cells()
        next_round = 1 + max(
            (int(c.text) for c in rounds.values() if c.text.isdecimal()), default=0
        )
        names = [path.relative_to(self.directory).as_posix() for path in paths]
        if self.is_new:
            text, name_index, round_index = f"{NAME_HEADING},{LABEL_HEADING},{ROUND_HEADING}", 0, 2
        else:
            layout = detect_layout(self.file, self.directory, self.paths_by_name)
            if [layout.resolve(normalize_unicode(name)) for name in names] != paths:
                # The table's names are relative to its own directory.
                names = [Path(os.path.relpath(path, self.file.parent)).as_posix() for path in paths]
            name_index = layout.name_index
            text, round_index = self._add_round_heading(layout)
        rows = [[""] * (1 + max(name_index, round_index)) for _ in paths]
        for row, name in zip(rows, names, strict=True):
            # With the prefix, a spreadsheet does not evaluate the name, nor a reader strip it.
            row[name_index] = re.sub(r"^(?=[-+=@\s])", "./", name)
            row[round_index] = str(next_round)
        with open_atomic(self.file) as file:
            file.write(text.encode() + b"\n" * (not text.endswith("\n")))
            file.write(encode_csv(rows, delimiter))

    def _add_round_heading(self, layout: TableLayout) -> tuple[str, int]:
        """Return the file's text with a heading for the rounds, and the index of that column."""
        text = self.file.read_text("utf-8", newline="")
        byte_order_mark = "\ufeff" * text.startswith("\ufeff")
        lines = list(io.StringIO(text.removeprefix(byte_order_mark), newline=""))
        delimiter, header_line = layout.delimiter, layout.header_line
        if header_line is None:
            filled = {i for row in layout.table.values() for i, cell in enumerate(row) if cell}
            label_index = min(filled - {layout.name_index}, default=layout.name_index + 1)
            headings = [""] * (1 + max(label_index, *filled))
            headings[layout.name_index], headings[label_index] = NAME_HEADING, LABEL_HEADING
            lines, header_line = [delimiter.join(headings) + "\n", *lines], 1
        reader = csv.reader(lines[header_line - 1 :], delimiter=delimiter, skipinitialspace=True)
        header = [cell.strip() for cell in next(reader)]
        if ROUND_HEADING not in header:
            last = header_line + reader.line_num - 2  # a quoted heading may span lines
            content = lines[last].rstrip("\r\n")
            lines[last] = content + delimiter + ROUND_HEADING + lines[last][len(content) :]
            header.append(ROUND_HEADING)
        return byte_order_mark + "".join(lines), header.index(ROUND_HEADING)
