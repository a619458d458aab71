"""Checks of parameters and of memory, with errors that name the cause."""

import math
import numbers
from collections.abc import Collection
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from skconv._kernels.bank import Pair
from skconv._utils.memory import can_allocate, get_available_memory


def check_option(value: Any, name: str, options: Collection[Any]) -> None:
    """Refuse a value that is not one of `options`."""
    if not (value is None or np.isscalar(value)) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")


def check_number(
    value: Any,
    name: str,
    low: float,
    high: float = math.inf,
    *,
    ends: Literal["[)", "()", "(]", "[]"] = "[)",
    integer: bool = False,
) -> None:
    """Refuse a value outside the interval from `low` to `high`, whose brackets are `ends`."""
    if not (
        isinstance(value, (int, numbers.Integral) if integer else (float, numbers.Real))
        and not isinstance(value, bool)
        and (low <= float(value) if ends[0] == "[" else low < float(value))
        and (float(value) <= high if ends[1] == "]" else float(value) < high)
    ):
        kind = "an integer" if integer else "a number"
        raise ValueError(
            f"{name} must be {kind} in {ends[0]}{low}, {high}{ends[1]}; got {value!r}."
        )


def as_pair(value: Any, name: str) -> Pair:
    """Return (rows, columns) from one positive integer or two."""
    given = value.tolist() if isinstance(value, np.ndarray) else value
    pair = tuple(given) if isinstance(given, tuple | list) else (given, given)
    if len(pair) != 2:
        raise ValueError(f"{name} must be a positive integer or a pair of them; got {value!r}.")
    for size in pair:
        check_number(size, name, 1, integer=True)
    return int(pair[0]), int(pair[1])


def check_memory(shape: tuple[int, ...], dtype: DTypeLike, what: str, hint: str) -> None:
    """Refuse an array that cannot fit beside what the process holds, before it is allocated."""
    size = math.prod(map(int, shape)) * np.dtype(dtype).itemsize
    if not can_allocate(size):
        raise ValueError(
            f"{what} of shape {shape} would take {size / 1e9:,.1f} GB; the limit on this machine "
            f"is {get_available_memory() / 1e9:,.1f} GB. {hint}"
        )


def check_nodata(value: Any) -> None:
    """Refuse a fill value that is not a number."""
    if value is not None and not isinstance(value, numbers.Real):
        raise ValueError(f"nodata must be None or a number, NaN included; got {value!r}.")
