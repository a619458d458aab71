"""Parsing of one column of a label table as class names or as numbers."""

import logging
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from skconv._utils.base import Array
from skconv._utils.errors import InputError, Parameter

logger = logging.getLogger("skconv")

MAX_CODE_COUNT = 10  # this many distinct numbers may be class codes, as the digits are

_INTEGER = re.compile(r"[-+]?\d+")
_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?")
# A number in any display format of a spreadsheet, but not a code such as 1.2.1.
FORMATTED_NUMBER = re.compile(
    rf"[-+\u2212('$€£\s]*(?:\d+(?:[.,'\u2019\s]\d{{3}})+(?:[.,]\d+)?|{_NUMBER.pattern})[-%)$€£\s]*"
)
# A number and its unit, but not an ordinal such as "2. Klasse".
_QUANTITY = re.compile(rf"(?>{_NUMBER.pattern})(?<=\d) ?[^\d\s_.,-]\S{{0,7}}")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# Error values are localised, as in #VALUE!, #N/D and #NV. ### is a number too wide for its cell.
_SPREADSHEET_ERROR = re.compile(r"#(##+|\S+[!?]|\D/\D|nv|yok|brak|hiányzik)", re.I)
_MISSING_MARKER = re.compile(r"n/?a|nan|null|[-?]|-9{3,}([.,]0+)?", re.I)
_CLASSES_HINT = ", or set ", Parameter("kind", "classes")


class Cell(NamedTuple):
    line: int
    text: str


def normalize_unicode(text: str) -> str:
    """Return `text` in Unicode form NFC. macOS stores file names with decomposed accents."""
    return unicodedata.normalize("NFC", text)


def log_spelling_variants(names: Iterable[str], plural_noun: str) -> None:
    """Log the `names` that differ only in letter case or whitespace."""
    spellings: dict[str, str] = {}
    for name in names:
        first = spellings.setdefault(" ".join(name.casefold().split()), name)
        if first != name:
            logger.warning(
                f"{first!r} and {name!r} count as two {plural_noun}. If they are one, rename one."
            )


def parse_labels(cells: list[Cell], kind: str, delimiter: str) -> Array:
    """Return classes as strings, or numeric targets as floats."""
    if kind == "classes":
        return np.array([cell.text for cell in cells])
    if kind == "auto" and _infer_kind([cell.text for cell in cells]) == "classes":
        return parse_names(cells, "classes", _CLASSES_HINT)
    targets = parse_numbers(cells, delimiter, _CLASSES_HINT)
    _log_missing_markers(cells)
    return targets


def _infer_kind(texts: list[str]) -> str:
    """Return "classes" or "numbers", and log the choice if the labels could be either."""
    distinct_texts = set(texts)
    numbers = list(filter(FORMATTED_NUMBER.fullmatch, texts))
    numeric_count = len({*numbers, *filter(_QUANTITY.fullmatch, distinct_texts)})
    is_continuous = numeric_count > max(MAX_CODE_COUNT, len(texts) / 2)

    if all(map(_INTEGER.fullmatch, distinct_texts)):
        if is_continuous:
            raise InputError(
                f"the {len(texts):,} labels are {numeric_count:,} different whole numbers. Set ",
                Parameter("kind", "numbers"),
                *_CLASSES_HINT,
                ".",
            )
        _log_kind("The labels are whole numbers, and are taken as classes.", "numbers")
        return "classes"

    if all(map(_NUMBER.fullmatch, distinct_texts)):
        is_integral = all(float(text.replace(",", ".")).is_integer() for text in distinct_texts)
        if is_integral or (not is_continuous and numeric_count < len(texts)):
            _log_kind(
                f"The {len(texts):,} labels have {numeric_count:,} distinct values such as "
                f"{texts[0]}, and are taken as numbers.",
                "classes",
            )
        return "numbers"

    # Text among measurements, such as "<5", is an invalid number and not a class.
    has_decimals = not all(map(_INTEGER.fullmatch, numbers))
    are_codes = len(set(numbers)) <= min(MAX_CODE_COUNT, len(numbers) / 2)
    if is_continuous or (has_decimals and not are_codes):
        return "numbers"
    if has_decimals or numeric_count > MAX_CODE_COUNT:
        logger.warning("The labels are not all plain numbers, so they are taken as classes.")
    return "classes"


def _log_kind(message: str, other_kind: str) -> None:
    logger.warning(InputError(message, " Otherwise set ", Parameter("kind", other_kind), "."))


def parse_names(cells: list[Cell], plural_noun: str, hint: tuple = ()) -> Array:
    """Return the cells as strings. `hint` holds further parts of an error message."""
    for line, text in cells:
        if _SPREADSHEET_ERROR.fullmatch(text):
            raise InputError(
                f"line {line} has {text!r}, which marks a missing value. Correct it", *hint, "."
            )
    _log_missing_markers(cells)
    log_spelling_variants(dict.fromkeys(cell.text for cell in cells), plural_noun)
    return np.array([cell.text for cell in cells])


def _log_missing_markers(cells: list[Cell]) -> None:
    """Log values such as NA and -9999, which may be valid or may mark a missing value."""
    first_lines = {text: line for line, text in sorted(cells, reverse=True)}
    for text in filter(_MISSING_MARKER.fullmatch, first_lines):
        logger.warning(
            f"Line {first_lines[text]} has {text!r}, which is read as a value. If it marks a "
            "missing value, leave the label empty."
        )


def parse_numbers(cells: list[Cell], delimiter: str, hint: tuple = ()) -> Array:
    """Return floats, from numbers with a decimal point or a decimal comma."""
    values = []
    for line, text in cells:
        values.append(float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan)
        if not math.isfinite(values[-1]):
            raise InputError(
                f"line {line} has {text!r}, which is not a plain number. Write it like 1234.5, "
                "or leave the label empty if it is a missing value",
                *hint,
                ".",
            )
    points, commas = ([cell for cell in cells if mark in cell.text] for mark in ".,")
    if points and commas:
        raise ValueError(
            f"line {points[0].line} has {points[0].text!r} but line {commas[0].line} has "
            f"{commas[0].text!r}. Use one decimal mark, and no thousands separator."
        )
    # Semicolons come from locales in which a point separates thousands.
    ambiguous = commas or (points if delimiter == ";" else [])
    if ambiguous and all(_THOUSANDS.fullmatch(cell.text) for cell in ambiguous):
        raise ValueError(
            f"line {ambiguous[0].line} has {ambiguous[0].text!r}, whose mark may separate decimals "
            "or thousands. If it separates thousands, remove it. If it marks decimals, append a 0."
        )
    return np.array(values)
