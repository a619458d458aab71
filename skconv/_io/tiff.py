"""Read a TIFF: its stack through tifffile, and its georeferencing and mask through GDAL.

Pixels that both libraries decode identically come from tifffile, which is twice as fast.
"""

import contextvars
import dataclasses
import logging
import math
import operator
import re
import struct
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from skconv._images.missing import apply_mask, mask_nodata
from skconv._images.source import Slices
from skconv._images.spec import ReadOptions
from skconv._io.formats import DISPLAY_DTYPES, FileMetadata, ImageFile
from skconv._io.gdal import find_sidecars, has_declarations, read_bands
from skconv._io.geotiff import GDAL_METADATA_TAG, GDAL_NODATA_TAG, read_tiff_declarations
from skconv._io.microscopy import read_microscope_metadata, remove_external_planes
from skconv._io.pillow import TRANSPOSED_ORIENTATIONS, apply_orientation, open_picture
from skconv._io.tiff_stacks import Stack, find_stack
from skconv._utils.base import Array
from skconv._utils.validation import Pair

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MIN_WINDOWED_PIXELS = 2**18  # below this, opening a file for each window costs more than decoding

# tifffile and GDAL decode the first codecs identically. The others are lossy, or may hold a mask.
_SHARED_CODECS = ("NONE", "LZW", "PACKBITS", "DEFLATE", "ADOBE_DEFLATE", "ZSTD", "LZMA")
_GDAL_CODECS = ("JPEG", "WEBP", "LERC")

_is_opening = contextvars.ContextVar("is_opening", default=False)


def _is_relevant(record: logging.LogRecord) -> bool:
    """Drop tifffile's warnings about nodata tags and absent planes, which are handled here."""
    message = record.getMessage()
    return not (_is_opening.get() and re.search("GDAL_NODATA|Missing data are", message))


logging.getLogger("tifffile").addFilter(_is_relevant)


def open_tiff(
    file: BinaryIO, path: str, options: ReadOptions, nodata: tuple[float, ...], *, as_band: bool
) -> ImageFile:
    """Open the bands and planes of a TIFF as channels. With `as_band`, a palette is not applied.

    The values in `nodata` are left out of a projection along Z.
    """
    z = options.get("z", "channels")
    with _is_opening.set(True):
        stack, pages = _open_stack(file, path, z, options.get("axes"))
    page, sidecars = stack.page, find_sidecars(path)
    declarations = read_tiff_declarations(page, path, bool(sidecars))
    has_sidecars = has_declarations(sidecars, declarations)
    is_stain = page.is_ome or page.is_imagej  # whose palette is only a display colour
    as_band = as_band or is_stain
    needs_gdal = stack.is_first_page and (has_sidecars or _needs_gdal(page, pages))
    has_palette = page.photometric.name == "PALETTE" and not as_band
    if has_palette or not stack.is_first_page:  # the channels are not GDAL's bands
        declarations = declarations | {"scaling": None, "band_names": None}
    if stack.is_page and page.bitspersample <= 8 and _needs_pillow(page, needs_gdal, as_band):
        image = Image.open(file, formats=["TIFF"])
        image.seek(page.index)
        metadata, decode_picture = open_picture(image)
        declarations = declarations | {"scaling": None, "compression": page.compression.name}
        return ImageFile(dataclasses.replace(metadata, **declarations), decode_picture)

    has_palette = has_palette and needs_gdal
    is_georeferenced = page.is_geotiff or declarations.get("transform")
    orientation = 1 if is_georeferenced else page.tags.valueof("Orientation", 1)  # as GDAL does
    fields = _describe_storage(stack, z, has_palette, orientation) | declarations
    if is_stain:
        fields |= read_microscope_metadata(stack, fields["channel_count"])
    is_grey = fields["channel_count"] - bool(fields["alpha"]) == 1
    is_color = stack.is_page and (has_palette or page.photometric.name in ("RGB", "YCBCR"))
    is_inverted = page.photometric.name == "MINISWHITE" and fields["dtype"].kind == "u"
    is_picture = is_color or (is_grey and not (is_stain or page.is_geotiff))
    metadata = FileMetadata(
        is_inverted=is_inverted and not (fields["alpha"] or page.is_geotiff),
        is_picture=is_picture,
        channel_axes=stack.format_channel_axes(z, is_picture),
        **fields,
    )

    def decode_pixels(size: Pair, window: Slices | None) -> Array:
        # The libraries may decode JPEG differently, and a window must equal the whole image.
        is_lossy_windowed = metadata.reads_windows and metadata.compression in _GDAL_CODECS
        if needs_gdal or window or is_lossy_windowed:
            pixels, missing = read_bands(path, window, has_palette)
            # GDAL would take any fourth band that tifffile wrote for a mask.
            pixels = apply_mask(pixels, missing if needs_gdal or metadata.nodata else None)
        else:
            pixels = stack.read().astype(metadata.dtype, copy=False)
            pixels = mask_nodata(pixels, metadata.nodata + (() if z == "channels" else nodata))
            pixels = stack.to_image(pixels, z)
        return apply_orientation(invert_pixels(pixels, metadata), orientation)

    return ImageFile(metadata, decode_pixels)


def invert_pixels(pixels: Array, metadata: FileMetadata) -> Array:
    """Convert stored values to decoded ones, or back. They differ only if `is_inverted`."""
    return metadata.dtype.type(2**metadata.bits - 1) - pixels if metadata.is_inverted else pixels


def _open_stack(file: BinaryIO, path: str, z: str, axes: str | None) -> tuple[Stack, list[Any]]:
    """Return the image in a file, and the pages that `_list_pages` parses."""
    from tifffile import TiffFile

    # The index of Micro-Manager would include other files, and its OME metadata is equivalent.
    flags: dict[str, Any] = {"is_mmstack": False, "is_ndtiff": False}
    tiff = TiffFile(file, offset=0, **flags)
    pages = _list_pages(tiff)
    if _is_truncated(tiff, pages):
        raise ValueError("it is truncated. Replace or remove it.")
    if pages and _is_whole_image(pages[0]) and all(p.is_reduced or p.is_mask for p in pages[1:]):
        page = pages[0]
        return Stack(page, page.axes, page.shape, lambda: page.asarray(maxworkers=1)), pages
    if tiff.is_ome and "FileName" in (xml := tiff.ome_metadata or ""):
        tiff = TiffFile(file, offset=0, omexml=remove_external_planes(xml, path), **flags)
    return find_stack(tiff, z, axes), pages


def _list_pages(tiff: Any) -> list[Any]:
    """Return the pages that may be masks or overviews, or may end past the end of the file."""
    if len(tiff.pages) > 2 and (tiff.is_ome or tiff.is_imagej) and not tiff.is_geotiff:
        # The description lists the planes, and parsing a page takes longer than decoding it.
        return [tiff.pages.first, tiff.pages[-1]]
    return list(tiff.pages)


def _is_whole_image(page: Any) -> bool:
    """Return whether `page` has no description that makes it part of a stack."""
    if page.is_geotiff:  # GDAL copies the description of its source, which no longer applies
        return True
    if page.is_shaped:
        return page.axes[0] == "Y" and page.description == f'{{"shape": {list(page.shape)}}}'
    return not (page.description or page.is_stk)


def _describe_storage(stack: Stack, z: str, has_palette: bool, orientation: int) -> dict[str, Any]:
    """Return the fields of `FileMetadata` that follow from the layout of `stack`."""
    page, size = stack.page, (stack.get_length("Y"), stack.get_length("X"))
    if page.dtype is None or page.dtype.kind not in "buif":
        raise ValueError("its bands hold no real numbers. Save them as integers or floats.")
    if page.photometric.name == "SEPARATED":
        raise ValueError("CMYK is read only as one page of 8 bits. Save it as RGB.")
    bits, compression = 8 if has_palette else page.bitspersample, page.compression.name
    dtype = np.dtype(np.uint8) if bits <= 8 and page.dtype.kind != "i" else page.dtype
    channel_count = 3 if has_palette else math.prod(n for _, n in stack.get_channel_axes(z))
    may_have_alpha = stack.is_page and channel_count in (2, 4) and dtype in DISPLAY_DTYPES
    return {
        "size": size[::-1] if orientation in TRANSPOSED_ORIENTATIONS else size,
        "channel_count": channel_count,
        "plane_axes": stack.get_plane_axes(z),
        "dtype": np.dtype(np.float32) if dtype == np.float16 else dtype,
        "bits": bits,
        "alpha": _get_alpha_kind(page) if may_have_alpha else "",
        "compression": compression,
        "reads_windows": math.prod(size) > MIN_WINDOWED_PIXELS
        and stack.is_first_page
        and orientation == 1
        and compression in _SHARED_CODECS + _GDAL_CODECS
        and (compression == "NONE" or len(page.dataoffsets) > page.shaped[0]),
    }


def _has_gdal_tags(page: Any) -> bool:
    """GDAL always writes SampleFormat, even without coordinates. Writers of pictures rarely do."""
    if page.is_geotiff or GDAL_NODATA_TAG in page.tags:
        return True
    return "SampleFormat" in page.tags and not (page.is_ome or page.is_imagej)


def _needs_gdal(page: Any, pages: list[Any]) -> bool:
    """Return whether tifffile would decode or mask `page` differently from GDAL."""
    if 0 in page.databytecounts or any(each.is_mask for each in pages):
        return True
    return _has_gdal_tags(page) and (
        page.compression.name in _GDAL_CODECS
        or page.dtype == np.float16
        or page.photometric.name == "PALETTE"
        or page.bitspersample not in (8, 16, 32, 64)
        or any(page.extrasamples)
        or "NODATA_VALUES" in page.tags.valueof(GDAL_METADATA_TAG, "")
    )


def _needs_pillow(page: Any, needs_gdal: bool, as_band: bool) -> bool:
    """Return whether only Pillow converts a page of up to 8 bits to grey or RGB."""
    match page.photometric.name:
        case "YCBCR":  # tifffile and GDAL convert it only if one JPEG holds all three channels
            return (page.compression.name, page.planarconfig) != ("JPEG", 1)
        case "PALETTE":
            return not (needs_gdal or as_band)
        case "MINISBLACK" | "MINISWHITE" | "RGB":
            return page.bitspersample < 8 and not needs_gdal
    return True


def _get_alpha_kind(page: Any) -> str:
    kind = {1: "premultiplied", 2: "straight"}.get((0, *page.extrasamples)[-1], "")
    is_default = _has_gdal_tags(page) or page.is_ome or page.software.startswith("tifffile")
    return "ambiguous" if kind == "straight" and is_default else kind


def _is_truncated(tiff: Any, pages: list[Any]) -> bool:
    """Look for data past the end, because tifffile drops such pages and pads such JPEG data."""
    segments = (map(operator.add, p.dataoffsets, p.databytecounts, strict=False) for p in pages)
    end, file = max((max(ends, default=0) for ends in segments), default=0), tiff.filehandle
    if len(pages) == 1 and (page := pages[0]).is_imagej and page.is_final and not page.is_geotiff:
        # ImageJ lists only the first page of a stack over 4 GB.
        end += (tiff.imagej_metadata.get("images", 1) // page.samplesperpixel - 1) * page.nbytes
    file.seek(tiff.pages.next_page_offset)
    (next_page,) = struct.unpack(tiff.tiff.offsetformat, file.read(tiff.tiff.offsetsize))
    return next_page >= file.size or end > file.size
