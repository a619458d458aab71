"""The representation of a fitted encoder that the kernels use."""

import dataclasses
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skconv._kernels.symmetry import GroupSpectra, compute_group_spectra

type Pair = tuple[int, int]


@dataclasses.dataclass(frozen=True, eq=False)
class FilterBank:
    """Computes the activation of `gain * (patch . filters) + bias` at each position.

    The gain is 1 if `floor` is None, and else 1 / sqrt(the patch's mean square + floor). With
    `centers`, that mean square is taken about the patch's own mean.
    """

    filters: NDArray[np.float32]  # (filters, height, width, channels)
    bias: NDArray[np.float64]  # (filters,)
    activation: str = "identity"
    threshold: float = 0.0
    floor: float | None = None
    centers: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the packed filters, whose layout is specific to this CPU."""
        return type(self), tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @functools.cached_property
    def packed(self) -> dict[Any, Any]:
        """The cache of packed filters, by layout."""
        return {}

    @functools.cached_property
    def group_spectra(self) -> GroupSpectra | None:
        """The spectra of filters that are closed under the dihedral group."""
        return compute_group_spectra(self.filters)
