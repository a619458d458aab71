"""Read the numbers that a mask file stores, not the colours in which a viewer shows them."""

import contextlib
import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from skconv._images.array_metadata import FileMask
from skconv._images.missing import apply_mask
from skconv._io.formats import PILLOW_FORMATS, FileMetadata, add_path_to_errors
from skconv._io.gdal import open_dataset
from skconv._io.opening import check_decoded_size, open_file
from skconv._io.pillow import apply_orientation, get_orientation
from skconv._io.tiff import invert_pixels
from skconv._utils.base import Array

type ClassColors = dict[int, tuple[int, ...]]  # the palette colour of each class

_LOSSY_CODECS = {"JPEG", "OJPEG", "MPO", "AVIF", "JPEGXR", "JPEG_2000_LOSSY"}
_OPTIONALLY_LOSSY_CODECS = {"WEBP", "JP2OpenJPEG", "LERC"}


def read_mask(path: str, class_colors: ClassColors) -> Array:
    """Return the labels in a file, ([planes,] height, width).

    Unless the file names its classes, its palette is merged into `class_colors`.
    """
    with Path(path).open("rb") as stream, add_path_to_errors(path):
        metadata, decode_pixels = open_file(stream, path, {}, (), as_band=True)
        check_decoded_size(metadata, metadata.size)
        values = invert_pixels(
            decode_pixels(metadata.size, None), metadata
        )  # also verifies a checksum
        picture: Any = None
        class_names = _read_class_names(path) if metadata.compression else {}
        if not class_names:  # a map needs no palette, and Pillow would warn of a large one
            with contextlib.suppress(OSError, ValueError, Image.DecompressionBombError):
                picture = Image.open(stream, formats=list(PILLOW_FORMATS))
        stretch_factor = _find_stretch_factor(picture) if picture and metadata.bits >= 8 else 1
        _check_lossless(path, metadata.compression or picture.format)
        if metadata.compression and metadata.channel_count == 1:
            labels = values[..., 0]
        elif metadata.channel_count == metadata.plane_count > 1:
            labels = values.transpose(2, 0, 1)
        elif picture and (
            picture.format != "TIFF"
            or len(picture.getbands()) == metadata.channel_count
            or (picture.mode == "P" and not picture.is_animated)
        ):
            labels = _decode_labels(picture, metadata)
        else:
            raise ValueError(
                f"it has {metadata.channel_count} bands or pages, but a mask has one, with a "
                "number for each class. Merge them, or save them as the Z or T planes of a stack."
            )
        if picture and picture.mode == "P":
            _merge_palette(picture.getpalette(), labels, class_colors)
        elif stretch_factor != 1:
            labels = np.rint(labels / stretch_factor).astype(labels.dtype)
    nodata = metadata.nodata if np.ma.is_masked(labels) else ()
    metadata = dataclasses.replace(metadata, nodata=nodata, path=path, class_names=class_names)
    return FileMask.from_array(labels, metadata)


def merge_class_names(mask: Any, class_names: dict[int, str]) -> None:
    """Add the names in the file of `mask` to `class_names`. A label as text is only a default."""
    for label, name in mask.metadata.class_names.items():
        if class_names.get(label, str(label)) == str(label):
            class_names[label] = name
        elif name not in (class_names[label], str(label)):
            raise ValueError(
                f"Class {label} is {name!r} in {mask.metadata.path}, but {class_names[label]!r} "
                "in the model or in an earlier mask. Give each class the same number everywhere."
            )


def _read_class_names(path: str) -> dict[int, str]:
    """Return the names in the tags ``class_0``, ``class_1`` and so on, as a map has them."""
    with contextlib.suppress(OSError), open_dataset(path) as dataset:
        tags = dataset.tags().items()
        return {int(m[1]): name for key, name in tags if (m := re.fullmatch(r"class_(\d+)", key))}
    return {}


def _check_lossless(path: str, codec: str) -> None:
    is_lossy = codec in _LOSSY_CODECS
    if codec in _OPTIONALLY_LOSSY_CODECS:
        with open_dataset(path) as dataset:
            tags = dataset.tags(ns="IMAGE_STRUCTURE")
        is_lossy = tags.get("COMPRESSION_REVERSIBILITY") == "LOSSY"
        is_lossy |= float(tags.get("MAX_Z_ERROR", 0)) > 0.5
    if is_lossy:
        raise ValueError(f"lossy {codec} compression changes labels. Save the original as PNG.")


def _find_stretch_factor(picture: Any) -> float:
    """Return the factor by which Pillow scales the numbers in a 2-bit, 4-bit or PGM file."""
    tiles: Any = picture.tile or [(None, None, None, "")]
    codec, _, _, arguments = tiles[0]
    if codec in ("ppm", "ppm_plain") and picture.mode in ("L", "I"):
        return (255 if picture.mode == "L" else 65535) / arguments[-1]
    return {"L;2": 85, "L;4": 17}.get(
        (arguments if isinstance(arguments, str) else str(arguments[0]))[:3], 1
    )


def _merge_palette(palette: list[int], labels: Array, class_colors: ClassColors) -> None:
    for label in np.unique(np.ma.compressed(labels)).tolist():
        color = tuple(palette[3 * label : 3 * label + 3])
        if class_colors.setdefault(label, color) != color:
            raise ValueError(
                f"its class {label} has another colour than in an earlier mask, so it may be "
                "another class. Save all masks with one palette, or as grey values."
            )


def _decode_labels(picture: Any, metadata: FileMetadata) -> Array:
    """Return the grey values or palette indices of a Pillow image, masked where transparent."""
    is_16_bit_color = metadata.dtype != np.uint8 and "RGB" in picture.mode
    if getattr(picture, "is_animated", False) or is_16_bit_color:
        raise ValueError("it is animated or in 16-bit colour. Save one grey picture.")
    orientation = 1 if metadata.transform else get_orientation(picture)
    values = np.atleast_3d(picture.convert("L") if picture.mode == "1" else picture)
    is_transparent = np.zeros((*values.shape[:2], 1), bool)
    if picture.mode in ("LA", "RGBA"):
        values, is_transparent = values[..., :-1], values[..., -1:] == 0
    elif "transparency" in picture.info:  # 0 is often a background class that viewers should hide
        opacity = np.atleast_3d(picture.convert("RGBA").getchannel("A"))
        is_transparent = (opacity == 0) & values.any(axis=2, keepdims=True)
    if np.ptp(values, axis=2)[~is_transparent[..., 0]].any():
        raise ValueError(
            "it is in colour, but a mask needs one number for each class. Save it with a palette "
            "(indexed colour), or with one grey value for each class."
        )
    return apply_orientation(apply_mask(values[..., :1], is_transparent), orientation)[..., 0]
