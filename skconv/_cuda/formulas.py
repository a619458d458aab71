"""The activations and the pooling rules of `_kernels.rules`, in a form that Triton compiles.

Triton reads source text, so it cannot call those functions. They are traced with `Term`s instead,
which record them in postfix notation: "#0 0.0 maximum" is the larger of argument 0 and zero. A
kernel takes such a formula as a constant, and `evaluate_formula` expands it at compile time.
"""

import functools
from typing import Any

import numpy as np
import triton
import triton.language as tl
from numpy.lib.mixins import NDArrayOperatorsMixin

from skconv._kernels.rules import ACTIVATIONS, RULES


class Term(NDArrayOperatorsMixin):
    """Records the ufuncs that are applied to it."""

    def __init__(self, formula: str) -> None:
        self.formula = formula

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> Term:
        return Term(f"{_format_terms(inputs)} {ufunc.__name__}")


def _format_terms(terms: Any) -> str:
    return " ".join(x.formula if isinstance(x, Term) else str(float(x)) for x in terms)


@functools.cache
def trace_initial_totals(activation: str, rule: str) -> tuple[str, ...]:
    """Return, for each sign, the formula of one position's totals from response and threshold."""
    outputs = ACTIVATIONS[activation](Term("#0"), Term("#1"))
    return tuple(_format_terms(RULES[rule].start(output)) for output in outputs)


@functools.cache
def build_merge_functions(rule: str) -> tuple[Any, Any]:
    """Return the Triton functions that merge two sets of totals, and all sets along an axis."""
    count = len(RULES[rule].neutral)
    terms = [Term(f"#{i}") for i in range(2 * count)]
    FORMULA = tl.constexpr(_format_terms(RULES[rule].merge_totals(terms[:count], terms[count:])))

    @triton.jit
    def merge_one(left: tl.tensor, right: tl.tensor) -> tl.tuple:
        return evaluate_formula(FORMULA, (left, right))

    @triton.jit
    def merge_four(
        a: tl.tensor,
        b: tl.tensor,
        c: tl.tensor,
        d: tl.tensor,
        e: tl.tensor,
        f: tl.tensor,
        g: tl.tensor,
        h: tl.tensor,
    ) -> tl.tuple:
        return evaluate_formula(FORMULA, (a, b, c, d, e, f, g, h))

    merge = {1: merge_one, 4: merge_four}[count]

    @triton.jit
    def merge_along(totals: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
        return tl.reduce(totals, AXIS, merge)

    return merge, merge_along


@triton.jit
def evaluate_formula(FORMULA: tl.constexpr, arguments: tl.tuple) -> tl.tuple:
    """Return the values of a formula."""
    stack: tl.tuple = ()
    for i in tl.static_range(_count_tokens(FORMULA)):
        if _get_token_kind(FORMULA, i) == "argument":
            stack += (arguments[_parse_token_number(FORMULA, i)],)
        elif _get_token_kind(FORMULA, i) == "constant":
            stack += (tl.full((), _parse_token_number(FORMULA, i), tl.float32),)
        elif _get_token_kind(FORMULA, i) == "expit":
            stack = stack[:-1] + (_compute_sigmoid(stack[-1]),)  # noqa: RUF005 - Triton has no star here
        else:
            stack = stack[:-2] + (_apply_binary(_get_token_kind(FORMULA, i), stack[-2], stack[-1]),)  # noqa: RUF005
    return stack


@triton.jit
def _compute_sigmoid(z: tl.tensor) -> tl.tensor:
    """Return `tl.sigmoid(z)` with subnormals flushed to zero, in a third of the instructions."""
    denominator = 1 + tl.exp2(z * -1.4426950408889634)  # the factor is log2(e)
    return tl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=f,f", [denominator], tl.float32, is_pure=True, pack=1
    )


@triton.jit
def _apply_binary(UFUNC: tl.constexpr, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if UFUNC == "add":
        value = left + right
    elif UFUNC == "subtract":
        value = left - right
    elif UFUNC == "multiply":
        value = left * right
    elif UFUNC == "divide":
        value = left / right
    else:
        tl.static_assert(UFUNC == "maximum", "This ufunc has no GPU implementation.")
        value = tl.maximum(left, right)
    return value


@triton.constexpr_function
def _count_tokens(formula: str) -> int:
    return len(formula.split())


@triton.constexpr_function
def _get_token_kind(formula: str, index: int) -> str:
    token = formula.split()[index]
    return token if token.isalpha() else "argument" if token[0] == "#" else "constant"


@triton.constexpr_function
def _parse_token_number(formula: str, index: int) -> float:
    token = formula.split()[index]
    return int(token[1:]) if token[0] == "#" else float(token)
