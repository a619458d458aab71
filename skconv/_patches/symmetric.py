"""Fit an encoder whose filters are closed under a group of flips and quarter turns."""

from typing import Any

from skconv._autoencoder import SparseAutoencoder
from skconv._engine.layers import Convolution, Shape
from skconv._engine.schedule import Layers
from skconv._kernels.symmetry import SYMMETRIES, build_patch_permutations
from skconv._normalizer import PatchNormalizer
from skconv._threshold import ThresholdEncoder
from skconv._utils.base import Array
from skconv._utils.composition import flatten_steps, has_frozen_step
from skconv._whitening import ZCAWhitener


def fit_symmetric_encoder(
    encoder: Any, rows: Array, patch_shape: Shape, symmetry: str, input_layers: Layers
) -> None:
    """Fit `encoder` in place on `rows`, which are patches of the output of `input_layers`."""
    *preprocessors, last = flatten_steps(encoder) or [None]
    if (
        has_frozen_step(encoder)
        or not isinstance(last, ThresholdEncoder | SparseAutoencoder)
        or not all(isinstance(step, PatchNormalizer | ZCAWhitener) for step in preprocessors)
    ):
        raise ValueError(
            f"symmetry={symmetry!r} needs an unfrozen encoder that ends in a ThresholdEncoder or "
            f"a SparseAutoencoder, after any of PatchNormalizer and ZCAWhitener; got {encoder!r}. "
            "InvariantFeatures works with any encoder."
        )
    if symmetry == "dihedral" and patch_shape[0] != patch_shape[1]:
        raise ValueError(f"symmetry='dihedral' needs a square patch_size; got {patch_shape[:2]}.")
    convolutions = [layer for layer in input_layers if isinstance(layer, Convolution)]
    input_symmetry = convolutions[-1].symmetry if convolutions else None
    if input_symmetry and len(SYMMETRIES[input_symmetry]) < len(SYMMETRIES[symmetry]):
        raise ValueError(
            f"A layer with symmetry={symmetry!r} cannot follow one with "
            f"symmetry={input_symmetry!r}. Give both layers the same symmetry."
        )
    permutations = build_patch_permutations(patch_shape, symmetry, input_symmetry)
    for step in preprocessors:
        # A normaliser commutes with every permutation.
        options = {"permutations": permutations} if isinstance(step, ZCAWhitener) else {}
        rows = step.fit(rows, **options).transform(rows)
    last.fit(rows, permutations=permutations)
