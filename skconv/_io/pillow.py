"""Read pictures as an image viewer shows them, through Pillow and libpng."""

import logging
import struct
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from skconv._images.source import Slices
from skconv._io.conversion import RESAMPLING, flatten_alpha
from skconv._io.formats import FileMetadata, ImageFile
from skconv._utils.base import Array
from skconv._utils.validation import Pair

TRANSPOSED_ORIENTATIONS = 5, 6, 7, 8

# libpng warns about harmless faults of colour profiles, which are not applied anyway.
logging.getLogger("imagecodecs").addFilter(lambda record: "iCCP" not in record.getMessage())


def get_orientation(image: Any) -> int:
    """Return the EXIF orientation that has yet to be applied to the pixels of `image`."""
    try:
        # Pillow orients a TIFF itself, and the getexif of a PNG would decode the pixels.
        exif = {} if image.format == "TIFF" else Image.Image.getexif(image)
    except SyntaxError, struct.error:  # a viewer ignores damaged EXIF data
        return 1
    return exif.get(ExifTags.Base.Orientation, 1)


def apply_orientation(pixels: Array, orientation: int) -> Array:
    """Return `pixels` upright. Pillow transposes their indices, so they may have any dtype."""
    if orientation == 1:
        return pixels
    height, width, channel_count = pixels.shape
    indices = Image.fromarray(np.arange(height * width, dtype=np.int32).reshape(height, width))
    indices.getexif()[ExifTags.Base.Orientation] = orientation
    return pixels.reshape(-1, channel_count)[np.asarray(ImageOps.exif_transpose(indices))]


def open_picture(image: Any) -> ImageFile:
    """Open a Pillow image as grey or RGB pixels on a white background."""
    orientation = get_orientation(image)
    is_transposed = orientation in TRANSPOSED_ORIENTATIONS
    raw_mode = str(image.tile[0].args) if image.format == "PNG" else ""
    is_grey = image.mode in ("1", "L", "LA", "F") or image.mode[0] == "I" or "LA;" in raw_mode
    has_16_bits = image.mode[0] == "I" or ";16" in raw_mode
    dtype = np.dtype(np.float32 if image.mode == "F" else np.uint16 if has_16_bits else np.uint8)

    def decode_pixels(size: Pair, window: Slices | None) -> Array:
        if image.format == "PNG":  # Pillow drops the low byte of 16-bit colour, and checks no CRC
            from imagecodecs import png_decode

            image.fp.seek(0)
            pixels = np.atleast_3d(png_decode(image.fp.read()))
        else:
            pixels = _decode_picture(image, size[::-1] if is_transposed else size, dtype)
        pixels = flatten_alpha(pixels) if pixels.shape[2] in (2, 4) else pixels
        return apply_orientation(pixels, orientation)

    photometric = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation)
    metadata = FileMetadata(
        size=image.size if is_transposed else image.size[::-1],
        channel_count=1 if is_grey else 3,
        dtype=dtype,
        bits=8 * dtype.itemsize,
        is_inverted=photometric == 0,
        is_picture=True,
        channel_axes="C",
    )
    return ImageFile(metadata, decode_pixels)


def _decode_picture(image: Any, size: Pair, dtype: np.dtype[Any]) -> Array:
    """Return grey or RGB pixels with any alpha channel. A JPEG is resized to `size`."""
    # A JPEG can shrink by up to 8 while it is decoded, which is fast but aliases. So it shrinks to
    # twice the size, and is then resized. The draft's box excludes its padding.
    if draft := image.draft(None, (2 * size[1], 2 * size[0])):
        image = image.resize(size[::-1], RESAMPLING, draft[1])
    if image.mode not in ("L", "LA", "RGB", "RGBA") and dtype == np.uint8:
        color_mode = "RGBA" if image.has_transparency_data else "RGB"
        image = image.convert("L" if image.mode == "1" else color_mode)
    elif "transparency" in image.info:
        image = image.convert(image.mode.removesuffix("A") + "A")
    return np.atleast_3d(np.asarray(image, dtype))
