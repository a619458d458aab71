"""Split a TIFF stack into its focal planes and time points."""

import dataclasses
from typing import Any

import numpy as np

from skconv._images.adapters import ArraySource
from skconv._images.array_metadata import FileMask
from skconv._images.source import ImageSource
from skconv._utils.atomic_writes import PathLike
from skconv.datasets._image_files import ImageFiles


def read_planes(path: PathLike, *, axes: str | None = None) -> list[ImageSource]:
    """Read each plane of a TIFF stack as an image of its own, for `skconv.PixelClassifier`.

    Parameters
    ----------
    path : path-like
        A stack of focal planes (Z), time points (T) or both. It is decoded whole.
    axes : str, default=None
        The axes of a stack that does not name its own, such as "ZYX".

    Returns
    -------
    list of images
        The planes, with Z changing faster than T. Each keeps its channels and its pixel size.
        `read_masks` gives the planes of a mask stack in the same order.
    """
    return split_planes(ImageFiles([path], axes=axes))


def split_planes(stack: ImageFiles) -> list[ImageSource]:
    """Decode the one image in `stack`, whose channels are those of each plane in turn."""
    metadata = stack.get_metadata(0)
    channel_count = stack.shape[3] // metadata.plane_count
    plane_metadata = dataclasses.replace(
        metadata,
        channel_count=channel_count,
        band_names=metadata.band_names and metadata.band_names[:channel_count],
        channel_axes="C",
        plane_axes=(),
    )
    planes = np.split(stack.read(slice(None)), metadata.plane_count, axis=3)
    return [ArraySource.from_array(plane, plane_metadata) for plane in planes]


def pair_planes(image: ImageFiles, mask: Any) -> list[tuple[Any, Any]]:
    """Pair each plane of `image` with that of a mask stack, or all of it with a 2-D `mask`."""
    if mask.ndim == 2:
        return [(image, mask)]
    if len(mask) != (plane_count := image.get_metadata(0).plane_count):
        raise ValueError(
            f"The mask {mask.metadata.path} has {len(mask)} planes, but {image.get_name(0)} is "
            f"read as {plane_count}. A mask stack needs a stack with as many Z or T planes, "
            "without a projection or a selection of bands."
        )
    masks = [FileMask.from_array(plane, mask.metadata) for plane in mask]
    return list(zip(split_planes(image), masks, strict=True))
