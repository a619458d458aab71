"""Convolution with filters that are closed under all flips and quarter turns.

If the input channels form orbits too, the eight responses of an orbit of filters are a correlation
over the group. The group's Fourier transform makes that 8x8 product block-diagonal, so it takes 12
multiplications instead of 64.
"""

from typing import Any

from skconv._kernels.products import load_patch_starts
from skconv._kernels.simd import Emitter, Index, compile_codelet
from skconv._kernels.symmetry import FOURIER_BASIS, FOURIER_TERMS, GROUP_ORDER


@compile_codelet
def convolve_orbits(
    e: Emitter,
    count: Index,
    pixels: Index,
    corners: Index,
    last: Index,
    offsets: Index,
    weights: Index,
    depth: Index,
    responses: Index,
    *,
    group: int,
) -> None:
    """Do what `convolve_patches` does, for patches of `depth` orbits of values.

    `weights` is (terms, depth, orbits of filters), and `offsets` is (depth, elements). The space
    after the responses holds the patches' spectra.
    """
    elements, orbits = Emitter(e.builder, GROUP_ORDER), Emitter(e.builder, e.width // GROUP_ORDER)
    basis = [elements.as_vector((elements.type(row),)) for row in FOURIER_BASIS.tolist()]
    inverse = [elements.as_vector((elements.type(row),)) for row in FOURIER_BASIS.T.tolist()]
    products = responses + count * (4 * group * e.width)  # (group, coefficients, orbits)
    spectra = products + 4 * group * e.width  # (depth, group, coefficients)
    with e.emit_loop(count) as batch:
        starts = load_patch_starts(e, pixels, corners, last, batch, group)
        with e.emit_loop(depth) as k:
            sums: list[Any] = [0] * group
            for element, row in enumerate(basis):
                offset = e.load_index(offsets, k * GROUP_ORDER + element)
                for i, start in enumerate(starts):
                    sums[i] += elements.broadcast_scalar(start, offset) * row
            for i, total in enumerate(sums):
                elements.store_vector(spectra, (k * group + i) * GROUP_ORDER, total)

        for coefficient in range(GROUP_ORDER):
            sums = [0] * group
            with orbits.emit_loop(depth, sums) as k:
                for term, (target, source) in enumerate(FOURIER_TERMS):
                    if target == coefficient:
                        w = orbits.load_vector(weights, (term * depth + k) * orbits.width)
                        for i in range(group):
                            offset = k * (group * GROUP_ORDER) + (i * GROUP_ORDER + source)
                            sums[i] += orbits.broadcast_scalar(spectra, offset) * w
            for i, total in enumerate(sums):
                orbits.store_vector(products, i * e.width + coefficient * orbits.width, total)

        first = responses + batch * (4 * group * e.width)
        with e.emit_loop(orbits.width) as orbit:
            sums = [0] * group
            for coefficient, row in enumerate(inverse):
                for i in range(group):
                    offset = orbit + (i * e.width + coefficient * orbits.width)
                    sums[i] += elements.broadcast_scalar(products, offset) * row
            for i, total in enumerate(sums):
                elements.store_vector(first, orbit * GROUP_ORDER + i * e.width, total)
