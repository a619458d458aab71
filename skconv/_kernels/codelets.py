"""The inner loops before and after the products. Each SIMD lane holds one filter."""

from collections.abc import Iterable
from typing import Any

from skconv._kernels.rules import ACTIVATIONS, RULES, Rule, count_signs, get_slope_signs
from skconv._kernels.schemes import Scheme
from skconv._kernels.simd import Emitter, Index, compile_codelet


@compile_codelet
def gather_tile_row(
    e: Emitter,
    count: Index,
    corners: Index,
    y: Index,
    images: Index,
    height: Index,
    width: Index,
    zero_pixel: Index,
    row: Index,
    columns: Index,
    depth: Index,
    *,
    stride: tuple[int, int],
    channels: int,
) -> None:
    """Copy row `y` of `count` tiles to `row`, (columns, depth), moving strides into channels.

    `corners` holds each tile's image, top and left. `zero_pixel` is read outside the image.
    """
    with e.emit_loop(count) as tile, e.emit_loop(stride[0]) as down:
        image, top, left = (e.load_index(corners, 3 * tile + i) for i in range(3))
        line = (top + y) * stride[0] + down
        start = images + (image * height + line) * width * (4 * channels)
        end = line.select_if("<", height, width, 0)
        with e.emit_loop(columns) as x, e.emit_loop(stride[1]) as across:
            column = (left + x) * stride[1] + across
            offset = x * depth + ((tile * stride[0] + down) * stride[1] + across) * channels
            source = column.select_if("<", end, start + column * (4 * channels), zero_pixel)
            e.copy_floats(row, offset, source, channels)


@compile_codelet
def transform_lines(
    e: Emitter,
    count: Index,
    source: Index,
    source_stride: Index,
    target: Index,
    target_stride: Index,
    target_step: Index,
    *,
    scheme: Scheme,
    stage: str,
    length: int,
    known_strides: tuple[int, int] = (0, 0),
) -> None:
    """Apply one `stage` of `scheme` to `count` adjacent lines of `length` vectors.

    Strides are within a line, and `target_step` is between lines. Strides that are known at compile
    time need no registers.
    """
    read_stride, write_stride = known_strides[0] or source_stride, known_strides[1] or target_stride
    with e.emit_loop(count) as line:
        x = [e.load_vector(source, line * e.width + i * read_stride) for i in range(length)]
        start = line * target_step
        for i, y in enumerate(getattr(scheme, stage)(x)):
            e.store_early(target, i, write_stride, start, y)


def _merge_totals(rule: Rule, left: list[Any], right: list[Any]) -> list[Any]:
    """Merge two lists of vectors that are ordered (total, sign)."""
    signs = len(left) // len(rule.neutral)
    return _interleave_totals(
        rule.merge_totals(left[sign::signs], right[sign::signs]) for sign in range(signs)
    )


def _interleave_totals(totals_by_sign: Iterable[tuple[Any, ...]]) -> list[Any]:
    return [vector for total in zip(*totals_by_sign, strict=True) for vector in total]


def _reduce_rectangle(
    e: Emitter, rule: Rule, signs: int, height: Index | int, length: Index, values: Any
) -> list[Any]:
    """Merge the totals `values(row, column)` over a rectangle."""
    totals = _interleave_totals([rule.neutral] * signs)
    with e.emit_loop(height, totals) as row:
        # A sum per row rounds less than one long chain, and lets the CPU overlap rows.
        partial = _interleave_totals([rule.neutral] * signs)
        with e.emit_loop(length, partial) as column:
            partial[:] = _merge_totals(rule, partial, values(row, column))
        totals[:] = _merge_totals(rule, totals, partial)
    return totals


def _load_span(e: Emitter, spans: Index, item: Index, *bounds: Index) -> tuple[Index, Index]:
    """Return the start and length of `spans[item]`, clipped to the two `bounds` if given."""
    start, stop = (e.load_index(spans, 2 * item + i) for i in (0, 1))
    if bounds:
        start, stop = start.select_if(">", bounds[0]), stop.select_if("<", bounds[1])
    return start, stop + start * -1


@compile_codelet
def accumulate_cells(
    e: Emitter,
    cells: Index,
    cell_stride: Index,
    n_rows: Index,
    row_spans: Index,
    top: Index,
    bottom: Index,
    n_columns: Index,
    column_spans: Index,
    left: Index,
    right: Index,
    responses: Index,
    response_stride: Index,
    gains: Index,
    missing: Index,
    map_width: Index,
    bias: Index,
    threshold: Index,
    *,
    activation: str,
    rule: str,
    has_gains: bool,
    has_missing: bool,
    narrow: bool,
) -> None:
    """Scale, activate and pool a rectangle of a map into the rows and columns of its cells.

    A cell is (totals, signs, lanes). The spans give its positions: a single column if `narrow`.
    """
    b, t = (
        e.as_vector(e.load_vector(bias, 0).parts),
        e.broadcast_scalar(threshold, 0),
    )  # hoisted out of the loops
    pool, signs = RULES[rule], count_signs(activation)

    def compute_initial_totals(y: Index, x: Index) -> list[Any]:
        gain = e.broadcast_scalar(gains, y * map_width + x) if has_gains else 1
        response = e.load_vector(responses, y * response_stride + x * e.width) * gain + b
        if rule == "max":  # `merge_cells` activates only the extreme responses
            totals = [response * slope for slope in get_slope_signs(activation)]
        else:
            totals = _interleave_totals(map(pool.start, ACTIVATIONS[activation](response, t)))
        empty = _interleave_totals([pool.neutral] * signs)
        return (
            e.select_vectors(missing, y * map_width + x, empty, totals) if has_missing else totals
        )

    def add_to_cell(row: Index, column: Index, totals: list[Any]) -> None:
        cell = cells + 4 * (row * cell_stride + column * (len(totals) * e.width))
        before = [e.load_vector(cell, i * e.width) for i in range(len(totals))]
        for i, total in enumerate(_merge_totals(pool, totals, before)):
            e.store_vector(cell, i * e.width, total)

    with e.emit_loop(n_rows) as row:
        y, height = _load_span(e, row_spans, row, top, bottom)
        if narrow:
            with e.emit_loop(height) as i, e.emit_loop(n_columns) as column:
                add_to_cell(row, column, compute_initial_totals(y + i, left + column))
            return
        with e.emit_loop(n_columns) as column:
            x, width = _load_span(e, column_spans, column, left, right)
            totals = _reduce_rectangle(
                e, pool, signs, height, width, lambda i, j: compute_initial_totals(y + i, x + j)
            )
            add_to_cell(row, column, totals)


@compile_codelet
def merge_cells(
    e: Emitter,
    cells: Index,
    cell_stride: Index,
    n_cells: Index,
    n_rows: Index,
    row_spans: Index,
    n_columns: Index,
    column_spans: Index,
    weights: Index,
    threshold: Index,
    out: Index,
    n_filters: Index,
    *,
    activation: str,
    rule: str,
    narrow: bool,
) -> None:
    """Pool all cells into regions, (rows, columns, totals, signs, n_filters), and reset them.

    The spans give each region's cells: a single row if `narrow`.
    """
    pool, signs, t = RULES[rule], count_signs(activation), e.broadcast_scalar(threshold, 0)
    empty = _interleave_totals([pool.neutral] * signs)
    with e.emit_loop(n_rows) as row, e.emit_loop(n_columns) as column:
        (y, height), (x, width) = _load_span(e, row_spans, row), _load_span(e, column_spans, column)

        def load_cell(down: Index, across: Index) -> Any:
            start = (y + down) * cell_stride + (x + across) * (len(empty) * e.width)
            return [e.load_vector(cells, start + i * e.width) for i in range(len(empty))]

        region = row * n_columns + column
        for i, total in enumerate(
            _reduce_rectangle(e, pool, signs, 1 if narrow else height, width, load_cell)
        ):
            if rule == "max":
                total = ACTIVATIONS[activation](total * get_slope_signs(activation)[i], t)[i]
            weighted = total * e.broadcast_scalar(weights, region)
            e.store_vector(out, (region * len(empty) + i) * n_filters, weighted)
    with e.emit_loop(n_cells) as cell:
        for i, value in enumerate(empty):
            e.store_vector(cells, (cell * len(empty) + i) * e.width, value)
