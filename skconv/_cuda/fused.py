"""Convolution on tensor cores, normalisation, activation and pooling, in one kernel."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from skconv._cuda import copies
from skconv._cuda.arrays import DeviceArray
from skconv._cuda.formulas import build_merge_functions, evaluate_formula, trace_initial_totals
from skconv._cuda.packing import PackedFilters, Rescaling, get_packed_filters
from skconv._cuda.pixels import Patches, extract_patches
from skconv._cuda.regions import choose_groups, merge_groups
from skconv._kernels.bank import FilterBank, Pair
from skconv._kernels.rules import RULES, Regions, count_signs

PRODUCTS_PER_TOTAL = 700  # multiply-adds that take as long as writing one total and reading it


class TileConfig(NamedTuple):
    """The block sizes and launch options of one Triton program."""

    filters: int
    slots: int
    depth: int  # of one step of the product
    warps: int
    stages: int  # steps that are loaded ahead


def choose_tile(depth: int, weights: PackedFilters) -> TileConfig:
    """Choose from the shape alone, so that an image's result is bitwise equal in any batch."""
    if len(weights.filters) == 1:
        return TileConfig(64, 64, 32, 4, 2)
    return TileConfig(64, 128, 64 if depth % 64 == 0 else 32, 4, 2)


def convolve_and_pool(
    pixels: Any,
    bank: FilterBank,
    rescaling: Rescaling,
    pixel_format: str,
    stride: Pair,
    regions: Regions,
) -> tuple[Any, Any]:
    """Return the bank's pooled maps of `pixels`, on the GPU, and each image's peak magnitude.

    With `pixel_format` "halves", only images whose peak is within `rescaling.peak` are accurate.
    """
    images = DeviceArray.from_array(pixels).tensor.contiguous()
    count = len(RULES[regions.rule].neutral)
    with copies.lock_gpu():
        weights = get_packed_filters(bank, rescaling, pixel_format)
        signs = count_signs(bank.activation)
        products = bank.filters[0].size * (weights.pixel_parts + 1)
        groups = choose_groups(regions, PRODUCTS_PER_TOTAL * count * signs / products)
        patches = extract_patches(images, bank, weights, stride, regions, groups)
        shape = len(images), len(groups.slots) // groups.size, count, signs * len(bank.bias)
        totals = weights.terms.new_empty(shape)
        launch_convolution(patches, bank, weights, regions.rule, groups.size, totals)
        pooled = merge_groups(totals, groups.tables, regions)
    return pooled, DeviceArray(patches.peaks).copy_to_host()


def launch_convolution(
    patches: Patches, bank: FilterBank, weights: PackedFilters, rule: str, group: int, totals: Any
) -> Any:
    """Write the `totals` of each `group` of slots: (images, groups, totals, outputs)."""
    line, n_groups = patches.lines.shape[2], totals.shape[0] * totals.shape[1]
    n_filters, depth = len(bank.bias), bank.filters.shape[1] * line
    tile = choose_tile(depth, weights)
    programs = triton.cdiv(n_groups * group, tile.slots) * triton.cdiv(n_filters, tile.filters)
    return _convolve_kernel[(programs,)](
        patches.lines[0],
        patches.lines[1] if weights.pixel_parts > 1 else None,
        weights.filters[0],
        weights.filters[1] if len(weights.filters) > 1 else None,
        weights.terms,
        patches.starts,
        patches.gains,
        totals,
        n_groups,
        n_filters,
        weights.terms.shape[1],
        float(bank.threshold),
        line,
        depth,
        weights.filters.shape[2],
        trace_initial_totals(bank.activation, rule),
        RULES[rule].neutral,
        build_merge_functions(rule)[1],
        group,
        *tile[:3],
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=True,
    )


@triton.jit(do_not_specialize=["n_groups"])
def _convolve_kernel(
    lines: tl.tensor,
    low_lines: tl.tensor,
    weights: tl.tensor,
    low_weights: tl.tensor,
    terms: tl.tensor,
    starts: tl.tensor,
    gains: tl.tensor,
    totals: tl.tensor,
    n_groups: tl.tensor,
    n_filters: tl.tensor,
    padded_filters: tl.tensor,
    threshold: tl.tensor,
    LINE: tl.constexpr,
    DEPTH: tl.constexpr,
    PADDED_DEPTH: tl.constexpr,
    INITIAL_TOTALS: tl.constexpr,
    NEUTRAL: tl.constexpr,
    MERGE_ALONG: tl.constexpr,
    GROUP: tl.constexpr,
    FILTERS: tl.constexpr,
    SLOTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # Consecutive programs share their patches, which therefore stay in the cache.
    blocks = tl.cdiv(n_filters, FILTERS)
    tile, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    filters, slots = block * FILTERS + tl.arange(0, FILTERS), tile * SLOTS + tl.arange(0, SLOTS)
    start, k = tl.load(starts + slots), tl.arange(0, STEP)
    patch_offsets = tl.maximum(start, 0).to(tl.int64)[None, :] * LINE + k[:, None]
    filter_offsets = filters[:, None] * PADDED_DEPTH + k[None, :]

    # Filters are the rows, so that each thread holds many consecutive positions of one filter.
    product = tl.zeros((FILTERS, SLOTS), tl.float32)
    for offset in range(0, DEPTH, STEP):
        in_bounds = (k[:, None] + offset < DEPTH) | (DEPTH % STEP == 0)
        x = tl.load(lines + patch_offsets + offset, in_bounds, 0)
        w = tl.load(weights + filter_offsets + offset)
        if low_weights is not None:
            product = tl.dot(tl.load(low_weights + filter_offsets + offset), x, product)
        if low_lines is not None:
            product = tl.dot(w, tl.load(low_lines + patch_offsets + offset, in_bounds, 0), product)
        product = tl.dot(w, x, product, input_precision="ieee")

    filter_terms = terms + filters[:, None]
    if gains is None:
        response = product * tl.load(filter_terms)
    else:
        response = (
            product * tl.load(filter_terms) + tl.load(filter_terms + padded_filters)
        ) * tl.load(gains + slots)
    response += tl.load(filter_terms + 2 * padded_filters)

    SIGNS: tl.constexpr = len(INITIAL_TOTALS)
    COUNT: tl.constexpr = len(NEUTRAL)
    groups = tile * (SLOTS // GROUP) + tl.arange(0, SLOTS // GROUP)[None, :]
    targets = totals + groups.to(tl.int64) * (COUNT * SIGNS * n_filters) + filters[:, None]
    for sign in tl.static_range(SIGNS):
        position_totals = evaluate_formula(
            tl.constexpr(INITIAL_TOTALS[sign]), (response, threshold)
        )
        grouped: tl.tuple = ()
        for i in tl.static_range(COUNT):
            masked = tl.where(
                start >= 0, tl.broadcast_to(position_totals[i], FILTERS, SLOTS), NEUTRAL[i]
            )
            grouped += (tl.reshape(masked, FILTERS, SLOTS // GROUP, GROUP),)
        merged = MERGE_ALONG(grouped, 2)
        for i in tl.static_range(COUNT):
            is_valid = (groups < n_groups) & (filters[:, None] < n_filters)
            tl.store(targets + (i * SIGNS + sign) * n_filters, merged[i], is_valid)
