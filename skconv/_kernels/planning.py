"""Choose the algorithm from the shape alone, so that results are bitwise reproducible."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from skconv._kernels.bank import Pair
from skconv._kernels.compiler import LANES
from skconv._kernels.schemes import Fourier, RealFourier, Scheme, Winograd
from skconv._kernels.symmetry import FOURIER_TERMS, GROUP_ORDER

FOURIER_SIZES = (8, 12, 16, 20, 24, 32, 36, 48)
WINOGRAD_SIZES = (4, 5, 6)
UNROLLED_CHANNELS = 4  # up to here, a loop over channels costs as much as its products

# Cycles, from a least-squares fit to timings of random shapes on Zen 3.
PRODUCT_CYCLES = {1: 0.7, 2: 0.54, 3: 0.55}  # one vector multiply-add, by the registers of filters
COMPLEX_PRODUCT_CYCLES = 0.5
ACTIVATION_CYCLES = 3.1  # one vector of responses, activated and pooled
SINGLE_REGISTER_CYCLES = 2.7  # extra per vector if direct convolution has one register of filters
GROUP_TRANSFORM_CYCLES = 0.6 * max(1, 8 / LANES)  # one value, to or from the group's Fourier basis
GATHER_CYCLES = 6.5  # one pixel copied into a tile
CACHE_MISS_CYCLES = 5.0 * (LANES < 16)  # cache misses per spectrum value; not measured on AVX-512
# These are indexed by `Plan.parts`: 1 for a real spectrum, 2 for a complex one.
TILE_CYCLES = {1: 72.0, 2: 0.0}  # calls and loops around one vector of a tile
FORWARD_CYCLES = {1: 1.3, 2: 2.15}  # one float of a tile's spectrum
INVERSE_CYCLES = {1: 0.14, 2: 0.58}  # one vector of a spectrum, per halving of its size
WEIGHT_CYCLES = {1: 4.0, 2: 9.5}  # one vector of a filter's spectrum


class Workload(NamedTuple):
    """The shapes that determine the cost of a convolution."""

    map_size: Pair
    filters: tuple[int, ...]  # their number, height, width and channels
    stride: Pair
    has_group_spectra: bool = False


class Plan(NamedTuple):
    """An algorithm and its register blocking."""

    schemes: tuple[Scheme, Scheme] | None  # vertical and horizontal; None for direct convolution
    lanes: int  # filters at a time
    group: int  # positions or tiles at a time
    fuses_first_pass: bool = False  # of the inverse transform, into the product loop
    uses_group_spectra: bool = False

    @property
    def parts(self) -> int:
        """Floats per point of a spectrum."""
        return 2 if self.schemes and isinstance(self.schemes[0], Fourier) else 1


class PlanChoice(NamedTuple):
    """The plans for a workload."""

    best: Plan
    direct: Plan  # the best direct convolution
    cycles: float  # of `best`, per image


def iter_candidate_plans(workload: Workload) -> Iterator[Plan]:
    """Yield each plan that can compute `workload`."""
    # Twelve accumulator registers saturate the multipliers, and leave four of sixteen for operands.
    blockings = (2 * LANES, 6), (3 * LANES, 4), (LANES, 12)
    for blocking in blockings:
        yield Plan(None, *blocking)
    for orbits, group in blockings if workload.has_group_spectra else ():
        yield Plan(None, GROUP_ORDER * orbits, group, uses_group_spectra=True)
    patch = [
        -(-size // step) for size, step in zip(workload.filters[1:3], workload.stride, strict=True)
    ]
    if patch == [1, 1]:
        return
    # AVX-512 has 32 registers: enough for twice the sums, or for a line of points' sums.
    fuses_first_pass = (
        LANES == 16 and workload.filters[3] * math.prod(workload.stride) <= UNROLLED_CHANNELS
    )
    if LANES == 16:
        blockings = (
            ((32, 4), (48, 4), (16, 8)) if fuses_first_pass else ((32, 12), (48, 8), (16, 12))
        )
    # Along a patch of length 1, a larger tile saves no product and has more rounding error.
    sizes = (WINOGRAD_SIZES if p > 1 else WINOGRAD_SIZES[:1] for p in patch)
    options = ([Winograd(n, p) for n in s if n > p] for s, p in zip(sizes, patch, strict=True))
    for (down, across), blocking in itertools.product(itertools.product(*options), blockings):
        yield Plan((down, across), *blocking, fuses_first_pass)
    for rows, columns in itertools.product(FOURIER_SIZES, repeat=2):
        if rows >= patch[0] and columns >= patch[1]:
            schemes = Fourier(rows, patch[0]), RealFourier(columns, patch[1])
            yield Plan(schemes, LANES, 3 if fuses_first_pass else 4, fuses_first_pass)


def estimate_cycles(workload: Workload, plan: Plan) -> float:
    """Estimate the cycles per image."""
    n_filters, height, width, channels = workload.filters
    vectors = -(-n_filters // plan.lanes) * plan.lanes / LANES
    positions, parts = math.prod(workload.map_size), plan.parts
    if plan.uses_group_spectra:
        depth, blocks = height * width * channels, -(-n_filters // plan.lanes)
        product = PRODUCT_CYCLES[plan.lanes // GROUP_ORDER // LANES]
        per_vector = product * depth * len(FOURIER_TERMS) / GROUP_ORDER**2 + ACTIVATION_CYCLES
        transforms = GROUP_TRANSFORM_CYCLES * blocks * (depth + plan.lanes)
        return positions * (vectors * per_vector + transforms)
    product = PRODUCT_CYCLES[plan.lanes // LANES] if parts == 1 else COMPLEX_PRODUCT_CYCLES
    if plan.schemes is None:
        fixed = ACTIVATION_CYCLES + SINGLE_REGISTER_CYCLES * (plan.lanes == LANES)
        return positions * vectors * (product * height * width * channels + fixed)
    down, across = plan.schemes
    channels *= math.prod(workload.stride)
    tiles = math.ceil(workload.map_size[0] / down.step) * math.ceil(
        workload.map_size[1] / across.step
    )
    floats = down.points * across.points * parts
    per_vector = floats * (product * parts * channels + INVERSE_CYCLES[parts] * math.log2(floats))
    gather = down.size * across.size * workload.stride[0] * GATHER_CYCLES
    per_tile = (
        gather
        + floats * channels * FORWARD_CYCLES[parts]
        + vectors * (per_vector + TILE_CYCLES[parts])
    )
    # The filters' spectra are shared by the images of one call.
    images = min(16, max(1, 2**20 // (positions * channels)))
    weights = floats * channels * WEIGHT_CYCLES[parts] / images
    per_position = vectors * ACTIVATION_CYCLES + channels * CACHE_MISS_CYCLES
    return tiles * per_tile + positions * per_position + vectors * weights


@functools.lru_cache(maxsize=4096)
def choose_plans(workload: Workload) -> PlanChoice:
    """Return the cheapest plans."""
    plans = sorted(iter_candidate_plans(workload), key=functools.partial(estimate_cycles, workload))
    return PlanChoice(
        plans[0],
        next(plan for plan in plans if not (plan.schemes or plan.uses_group_spectra)),
        estimate_cycles(workload, plans[0]),
    )
