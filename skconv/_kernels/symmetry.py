"""The groups of flips and quarter turns, their action on patches, and a Fourier transform."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[Any]


class Orientation(NamedTuple):
    """A group element: the flips are applied first, and then the transposition."""

    flip_rows: bool = False
    flip_columns: bool = False
    transpose: bool = False

    def transform_image(self, image: Array) -> Array:
        """Return a view of `image` in this orientation. Its first two axes are spatial."""
        image = image[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]
        return image.swapaxes(0, 1) if self.transpose else image


# The first element of each group is the identity.
SYMMETRIES: dict[str, list[Orientation]] = {
    "mirror": [Orientation(), Orientation(flip_columns=True)],
    "dihedral": [Orientation(*flags) for flags in itertools.product([False, True], repeat=3)],
}

GROUP_ORDER = len(SYMMETRIES["dihedral"])
# The dihedral group's representations. Each row has an element's four characters and its 2x2
# matrix, in terms of the signs of its two flips and of its transposition.
FOURIER_BASIS = np.array(
    [
        [1, a * b, t, a * b * t, *([a, 0, 0, b] if t > 0 else [0, b, a, 0])]
        for a, b, t in 1 - 2.0 * np.array(SYMMETRIES["dihedral"])
    ]
)
# The (output, input) coefficients that a symmetric layer couples: four scalars and two 2x2 blocks.
FOURIER_TERMS = [
    *((i, i) for i in range(4)),
    *itertools.product((4, 5), (4, 6)),
    *itertools.product((6, 7), (5, 7)),
]
SYMMETRY_TOLERANCE = np.finfo(np.float32).eps  # relative to the largest weight of an orbit


class GroupSpectra(NamedTuple):
    """Filters in the Fourier basis of the dihedral group."""

    weights: Array  # (orbits of filters, terms, orbits of patch values)
    patch_indices: Array  # (orbits of patch values, elements), in a flat patch


def compute_group_spectra(filters: Array) -> GroupSpectra | None:
    """Return the spectra of dihedral `filters`, or None unless their input channels form orbits."""
    if filters.shape[3] % GROUP_ORDER:
        return None
    permutations = build_patch_permutations(filters.shape[1:], "dihedral", "dihedral")
    indices = permutations.T[permutations.min(axis=0) == permutations[0]]
    orbits = filters.reshape(-1, GROUP_ORDER, indices.size)
    dual_basis = FOURIER_BASIS / np.square(FOURIER_BASIS).sum(axis=0)
    matrices = np.einsum(
        "gc,kgmh,hd->kcdm", dual_basis, orbits[:, :, indices], dual_basis, optimize=True
    )
    outputs, inputs = np.transpose(FOURIER_TERMS)
    weights = matrices[:, outputs, inputs]
    matrices[:, outputs, inputs] = 0
    errors, peaks = abs(matrices).max(axis=(1, 2, 3)), abs(orbits).max(axis=(1, 2))
    return GroupSpectra(weights, indices) if (errors <= SYMMETRY_TOLERANCE * peaks).all() else None


def build_patch_permutations(
    patch_shape: tuple[int, int, int], symmetry: str, input_symmetry: str | None
) -> Array:
    """Return how each group element permutes a flat patch, as (group order, patch values).

    The output of a layer with `input_symmetry` has channels ordered (orbit, element). An element h
    then moves the patch's pixels, and also moves channel (k, g) to (k, hg).
    """
    probe = np.arange(4).reshape(2, 2)  # each element maps it to a different array
    input_group = SYMMETRIES[input_symmetry] if input_symmetry else []
    orbit = [element.transform_image(probe) for element in input_group]
    orbit_lists = [image.tolist() for image in orbit]
    indices, permutations = np.arange(math.prod(patch_shape)).reshape(patch_shape), []
    for element in SYMMETRIES[symmetry]:
        moved = element.transform_image(indices)
        if orbit:
            products = [orbit_lists.index(element.transform_image(x).tolist()) for x in orbit]
            moved = moved.reshape(-1, len(orbit))[:, np.argsort(products)]
        permutations.append(moved.ravel())
    return np.array(permutations)


def expand_orbits(rows: Array, permutations: Array) -> Array:
    """Return all `permutations` of the first row, then all of the second, and so on."""
    return rows.take(permutations.ravel(), axis=1).reshape(-1, rows.shape[1])


def check_permutations(permutations: ArrayLike | None, column_count: int) -> Array:
    """Validate a group of column permutations. None is the group that has only the identity."""
    identity = np.arange(column_count)
    group = np.asarray([identity] if permutations is None else permutations)
    if group.shape[1:] != identity.shape or (np.sort(group) != identity).any():
        raise ValueError(
            f"Each row of permutations must be a permutation of range({column_count}); got an "
            f"array of shape {group.shape}."
        )
    return group
