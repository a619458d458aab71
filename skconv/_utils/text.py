"""Encode text for files: as UTF-8, and as CSV that a spreadsheet does not execute."""

import csv
import io
import math
import re
from collections.abc import Iterable
from typing import Any

_FORMULA = re.compile(r"\s*[-+=@].", re.DOTALL)
_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def encode_utf8(text: str) -> bytes:
    """Encode `text`. A byte of a file name that is not UTF-8 becomes an escape, such as \\xe9."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace").encode()


def encode_csv(rows: Iterable[Iterable[object]], delimiter: str = ",") -> bytes:
    """Return `rows` as CSV, with an apostrophe before each cell that resembles a formula."""
    buffer = io.StringIO()
    for row in rows:
        cells = [_escape_formula(str(value)) for value in row]
        # A spreadsheet may also split at a semicolon or a tab, and so expose a formula.
        needs_quotes = any(re.search("[;\t\r]", cell) for cell in cells)
        quoting: Any = csv.QUOTE_ALL if needs_quotes else csv.QUOTE_MINIMAL
        csv.writer(buffer, delimiter=delimiter, lineterminator="\n", quoting=quoting).writerow(
            cells
        )
    return encode_utf8(buffer.getvalue())


def format_probabilities(values: Iterable[float], spec: str = ".4f") -> list[str]:
    """Return the cells of a column of probabilities, which are empty for NaN."""
    return ["" if math.isnan(value) else format(value, spec) for value in values]


def _escape_formula(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
