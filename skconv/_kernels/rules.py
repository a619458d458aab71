"""Activations and pooling rules. Each works on both arrays and SIMD vectors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

# Each takes u, a response minus the threshold t, and returns one output per sign. Each output must
# be monotonic in u, because max pooling activates only the extreme responses.
ACTIVATIONS: dict[str, Callable[[Any, Any], tuple[Any, ...]]] = {
    "identity": lambda u, t: (u,),
    "sigmoid": lambda u, t: (expit(u),),
    "threshold": lambda u, t: (np.maximum(u, 0),),
    "two_sided": lambda u, t: (np.maximum(u, 0), np.maximum(-2 * t - u, 0)),
}


@functools.cache
def get_slope_signs(activation: str) -> list[int]:
    """Return 1 for each output of a filter that increases with its response, and otherwise -1."""
    low, high = (ACTIVATIONS[activation](u, 0.0) for u in (-1.0, 1.0))
    return np.where(np.less(low, high), 1, -1).tolist()


def count_signs(activation: str) -> int:
    """Return the number of outputs per filter."""
    return len(get_slope_signs(activation))


class Rule(NamedTuple):
    """A reduction of the values in a region to one or several totals."""

    combine: Callable[..., Any]  # a ufunc for one total; else a function of two tuples of them
    neutral: tuple[float, ...]  # the identity element of `combine`
    start: Callable[[Any], tuple[Any, ...]] = lambda x: (x,)  # the totals of one value
    averages: bool = False  # whether the result is divided by the region's area

    def merge_totals(self, left: Any, right: Any) -> tuple[Any, ...]:
        """Return the totals of the union of two sets of values."""
        return self.combine(left, right) if len(left) > 1 else (self.combine(left[0], right[0]),)


def merge_moments(left: Any, right: Any) -> tuple[Any, Any, Any, Any]:
    """Merge (count, mean, sum of squared deviations, maximum), by the method of Chan et al.

    A plain sum of squares would lose a small variance when the mean is large.
    """
    count, step = left[0] + right[0], right[1] - left[1]
    shift = step * (right[0] / np.maximum(count, 1))
    squares = left[2] + right[2] + step * (shift * left[0])
    return count, left[1] + shift, squares, np.maximum(left[3], right[3])


RULES = {
    "mean": Rule(np.add, (0.0,), averages=True),
    "max": Rule(np.maximum, (-np.inf,)),
    "moments": Rule(merge_moments, (0.0, 0.0, 0.0, -np.inf), lambda x: (1.0, x, 0.0, x)),
}

# Each gives one statistic from the totals of the rule "moments".
STATISTICS: dict[str, Callable[..., Any]] = {
    "mean": lambda count, mean, squares, maximum: mean,
    "max": lambda count, mean, squares, maximum: maximum,
    "std": lambda count, mean, squares, maximum: np.sqrt(squares / np.maximum(count, 1)),
}


type Spans = NDArray[np.int64]  # (regions, 2): start and stop along one axis


class Regions(NamedTuple):
    """A grid of rectangles to pool."""

    rows: Spans
    columns: Spans
    rule: str
    areas: NDArray[Any]  # (rows, columns): the divisor of a rule that averages
    missing: NDArray[np.bool_] | None = None  # (images, map rows, map columns)
    output_buffer: NDArray[Any] | None = None  # optional output buffer, which a kernel may ignore

    @property
    def extent(self) -> tuple[int, int]:
        """The number of map rows and columns up to the end of the last region."""
        return int(self.rows[-1, 1]), int(self.columns[-1, 1])

    @property
    def weights(self) -> NDArray[Any]:
        """The factor on each region's combined value."""
        return 1 / self.areas if RULES[self.rule].averages else np.ones(self.areas.shape)
