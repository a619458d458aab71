"""Open the training images for `fit --masks` when some masks are stacks."""

from argparse import Namespace
from typing import Any

from skconv.cli._output import reject_options
from skconv.cli._reading import open_training_images
from skconv.datasets._band_files import BandPaths
from skconv.datasets._planes import pair_planes, split_planes


def open_training_planes(
    files: list[BandPaths], masks: list[Any], args: Namespace
) -> tuple[list[Any], list[Any]]:
    """Return the planes of all images, and the mask of each plane, or None if it has none."""
    reject_options(args, ["z", "bands", "bits"], "does not go with mask stacks")
    images = [open_training_images([paths], args) for paths in files]  # plane counts may differ
    pairs: list[tuple[Any, Any]] = []
    for image, mask in zip(images, masks, strict=True):
        if image.dtype != images[0].dtype:
            raise ValueError(
                f"{image.get_name(0)} holds {image.dtype}, but {images[0].get_name(0)} holds "
                f"{images[0].dtype}. Save all stacks with the same dtype."
            )
        if mask is None:
            pairs += [(plane, None) for plane in split_planes(image)]
        else:
            pairs += pair_planes(image, mask)
    return [plane for plane, _ in pairs], [mask for _, mask in pairs]
