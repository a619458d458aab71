"""The layout of a label table: its delimiter, its header and the column of image names."""

import contextlib
import csv
import functools
import io
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from skconv._io.formats import EXTENSIONS
from skconv._io.label_parsing import FORMATTED_NUMBER, Cell, logger, normalize_unicode
from skconv._utils.errors import InputError, Parameter

type _Table = dict[int, list[str]]  # the cells of each row, by the number of its first line
type _Resolver = Callable[[str], Path | None]  # returns the image that a cell names

# A column with this fraction of the best column's matches may be the names, with a few typos.
_AMBIGUOUS_MATCH_RATIO = 0.9


class TableLayout(NamedTuple):
    """A parsed label table, and where its image names are."""

    delimiter: str
    table: _Table
    name_index: int
    resolve: _Resolver
    image_lines: dict[Path, int]

    @property
    def header_line(self) -> int | None:
        """The widest row above the images, which may also have a title or units above them."""
        first_line = min(self.image_lines.values())
        lines = [line for line in self.table if line < first_line]
        return max(lines, key=lambda line: len(self.table[line]), default=None)

    @property
    def header(self) -> list[str]:
        """The cells of `header_line`."""
        return self.table.get(self.header_line or 0, [])


@contextlib.contextmanager
def add_table_path_to_errors(file: object) -> Iterator[None]:
    """Prefix an error about the content of a label table with its path."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except ValueError as error:
        raise InputError(f"{file}: ", error) from None


def detect_layout(file: Path, directory: Path, images: dict[str, Path]) -> TableLayout:
    """Parse `file`, and match its rows to `images`."""
    text = normalize_unicode(file.read_text(encoding="utf-8-sig"))
    tables = {delimiter: _parse_csv(text, delimiter) for delimiter in ",;\t"}
    resolvers = _create_resolvers(images, directory, file)
    delimiter, name_index, resolve = _find_name_column(tables, resolvers, max(images))
    image_lines = _match_rows(tables[delimiter], delimiter, name_index, resolve)
    return TableLayout(delimiter, tables[delimiter], name_index, resolve, image_lines)


def read_columns(
    file: Path, directory: Path, images: dict[str, Path], headings: dict[str, str | None]
) -> tuple[str, dict[str, dict[Path, Cell]]]:
    """Return the delimiter, and for each role in `headings` the cells of the listed images."""
    delimiter, table, name_index, _, image_lines = detect_layout(file, directory, images)
    header = _find_header(table, min(image_lines.values()), headings)
    indices = _find_columns(header, name_index, headings)

    columns: dict[str, dict[Path, Cell]] = {role: {} for role in ("label", *indices)}
    for path, line in image_lines.items():
        row = table[line]
        other_cells = _list_other_cells(row, name_index, *indices.values())
        if (indices and len(row) > len(header)) or ("label" not in indices and other_cells[1:]):
            raise ValueError(
                f"line {line} has {len(row)} columns. Quote a label that contains the delimiter, "
                "or give every column a heading."
            )
        columns["label"][path] = Cell(line, "".join(other_cells))  # if it has no heading
        for role, index in indices.items():
            columns[role][path] = Cell(line, _get_cell(row, index))

    labels = {cell.text for cell in columns["label"].values()}
    if len(image_lines) < len(set(images.values())) and any(
        cell in labels or FORMATTED_NUMBER.fullmatch(cell)
        for cell in _list_other_cells(header, name_index)
    ):
        logger.warning(f"The row {header} of {file} names no image, and is taken as the header.")
    return delimiter, columns


def _parse_csv(text: str, delimiter: str) -> _Table:
    """Return the rows that are not blank, without their trailing blank cells."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    table, line = {}, 1
    try:
        for raw_row in reader:
            row = [cell.strip() for cell in raw_row]
            while row and not row[-1]:
                row.pop()
            if row:
                table[line] = row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} is not CSV ({error}). Is a quote left open?") from None
    return table


def _create_resolvers(images: dict[str, Path], directory: Path, file: Path) -> list[_Resolver]:
    """Return a resolver for names relative to `directory`, and one for names relative to `file`."""
    stems = {name: posixpath.splitext(name)[0] for name in images}
    stem_counts = Counter(stems.values())
    by_name = {stem: images[name] for name, stem in stems.items() if stem_counts[stem] == 1}
    by_name.update(images)
    get_real_path = functools.cache(lambda parent: normalize_unicode(os.path.realpath(parent)))
    by_basename: dict[str, dict[str, Path]] = {}
    for name, path in by_name.items():
        by_basename.setdefault(posixpath.basename(name), {})[get_real_path(path.parent)] = path

    def resolve_name(root: Path, cell: str) -> Path | None:
        name = posixpath.normpath(cell.replace("\\", "/"))
        if root is directory and name in by_name:
            return by_name[name]
        parent, basename = posixpath.split(name)
        by_parent = by_basename.get(basename)
        return by_parent.get(get_real_path(root / parent)) if by_parent else None

    return [functools.partial(resolve_name, root) for root in (directory, file.parent)]


def _find_name_column(
    tables: dict[str, _Table], resolvers: list[_Resolver], example_name: str
) -> tuple[str, int, _Resolver]:
    """Return the delimiter, the column index and the resolver that match the most images."""
    match_counts = Counter(
        (delimiter, index, resolve)
        for delimiter, table in tables.items()
        for resolve in resolvers
        for index, cell in sorted({pair for row in table.values() for pair in enumerate(row)})
        if resolve(cell)
    )
    # Row numbers match 0.png and 1.png, so they are not names if file names stand beside them.
    candidates = {
        (delimiter, index, resolve): (count, _has_file_names(tables[delimiter], index))
        for (delimiter, index, resolve), count in match_counts.items()
        if not _has_row_numbers(tables[delimiter], index)
    }
    if not candidates:
        raise ValueError(
            f"no line names an image in the directory, such as {example_name!r}. Expected a name "
            "and a label on each line, separated by a comma, a semicolon or a tab."
        )
    delimiter, name_index, resolve = best = max(candidates, key=candidates.__getitem__)
    best_count, best_has_file_names = candidates.pop(best)
    for (other_delimiter, index, other_resolve), (count, has_file_names) in candidates.items():
        is_comparable = (other_delimiter, other_resolve) == (delimiter, resolve)
        is_close = count >= _AMBIGUOUS_MATCH_RATIO * best_count
        if is_comparable and is_close and has_file_names >= best_has_file_names:
            raise ValueError(
                f"columns {name_index + 1} and {index + 1} could both name the images. Remove one."
            )
    return best


def _is_file_name(cell: str) -> bool:
    return posixpath.splitext(cell)[1].lower() in EXTENSIONS


def _has_file_names(table: _Table, index: int) -> bool:
    """Return whether any cell of column `index` has an image extension."""
    return any(_is_file_name(_get_cell(row, index)) for row in table.values())


def _has_row_numbers(table: _Table, index: int) -> bool:
    """Return whether most rows have an integer in column `index` and a file name in another."""
    numbered_rows = (row for row in table.values() if _get_cell(row, index).isdecimal())
    return sum(any(map(_is_file_name, row)) for row in numbered_rows) > len(table) / 2


def _get_cell(row: list[str], index: int) -> str:
    return row[index] if index < len(row) else ""


def _list_other_cells(row: list[str], *excluded_indices: int) -> list[str]:
    return [cell for index, cell in enumerate(row) if cell and index not in excluded_indices]


def _match_rows(
    table: _Table, delimiter: str, name_index: int, resolve: _Resolver
) -> dict[Path, int]:
    """Return the line number of each listed image. Rows above the first may be headers."""
    image_lines: dict[Path, int] = {}
    for line, row in table.items():
        # An unclosed quote absorbs the rows below it, whose images would appear unlabelled.
        inner_rows = (text.split(delimiter) for cell in row for text in cell.split("\n")[1:])
        if any(resolve(_get_cell(inner, name_index).strip(' "')) for inner in inner_rows):
            raise ValueError(f"a cell on line {line} spans lines. Is a quote left open?")
        name = _get_cell(row, name_index)
        if path := resolve(name):
            if image_lines.setdefault(path, line) != line:
                raise ValueError(
                    f"lines {image_lines[path]} and {line} both name {path.name}. Remove one."
                )
        elif image_lines or _is_file_name(name):
            raise ValueError(f"line {line} names {name!r}, which is not an image in the directory.")
    return image_lines


def _find_header(table: _Table, data_line: int, headings: dict[str, str | None]) -> list[str]:
    """Return the last row above `data_line` that has the `headings`; a row of units may follow."""
    rows = [row for line, row in table.items() if line < data_line]
    expected = {normalize_unicode(heading).casefold() for heading in headings.values() if heading}
    matching_rows = [row for row in rows if expected <= set(map(str.casefold, row))]
    return (matching_rows or rows or [[]])[-1]


def _find_columns(
    header: list[str], name_index: int, headings: dict[str, str | None]
) -> dict[str, int]:
    """Return the column index of each role that has a heading."""
    indices = {
        role: _find_column(header, normalize_unicode(heading))
        for role, heading in headings.items()
        if heading is not None
    }
    other_headings = _list_other_cells(header, name_index, *indices.values())
    if "label" not in indices and len(other_headings) > 1:
        raise InputError(
            f"the columns are {header}. Set ", Parameter("column"), " to the heading of the labels."
        )
    if "label" not in indices and other_headings and _get_cell(header, name_index):
        indices["label"] = _find_column(header, other_headings[0])
    return indices


def _find_column(header: list[str], heading: str) -> int:
    """Return the index of `heading`, ignoring letter case if there is no exact match."""
    matches = [index for index, cell in enumerate(header) if cell.casefold() == heading.casefold()]
    indices = [index for index in matches if header[index] == heading] or matches
    if len(indices) != 1:
        raise ValueError(f"expected one column headed {heading!r}; the header is {header}.")
    return indices[0]
