"""Open one image: select the reader of each file, join band files, and select bands."""

import contextlib
import dataclasses
import itertools
import math
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from skconv._images.geometry import MAX_GRID_SHIFT, compute_grid_shift
from skconv._images.missing import concatenate_masked, mask_nodata
from skconv._images.source import Slices
from skconv._images.spec import IDENTITY_SCALING, ReadOptions
from skconv._io.conversion import cast_pixels, resize_image
from skconv._io.formats import PILLOW_FORMATS, FileMetadata, ImageFile, add_path_to_errors
from skconv._io.gdal import find_sidecars, has_declarations, open_raster
from skconv._io.pillow import open_picture
from skconv._io.tiff import SIGNATURES, open_tiff
from skconv._utils.base import Array
from skconv._utils.errors import InputError, Parameter
from skconv._utils.validation import Pair, check_memory

MAX_PIXELS = 300_000_000  # above a Landsat panchromatic scene and a 200-megapixel photograph

type ImagePaths = tuple[str, ...]  # of one image: one file, or one file for each band


def read_header(paths: ImagePaths, options: ReadOptions) -> FileMetadata:
    """Return what the files of one image declare, without decoding them."""
    with contextlib.ExitStack() as exit_stack:
        return open_image(paths, exit_stack, options).metadata


def open_image(
    paths: ImagePaths,
    exit_stack: contextlib.ExitStack,
    options: ReadOptions,
    nodata: tuple[float, ...] = (),
    default_nodata: tuple[float, ...] = (),
) -> ImageFile:
    """Open the files of one image until `exit_stack` closes.

    The values in `nodata` are missing in every file, and those in `default_nodata` in a file that
    declares none.
    """
    files = []
    for path in paths:
        with add_path_to_errors(path):
            stream = exit_stack.enter_context(open(path, "rb"))  # noqa: PTH123, SIM115
            file = open_file(stream, path, options, nodata, as_band=len(paths) > 1)
        files.append(_add_nodata(file, nodata + (() if file.metadata.nodata else default_nodata)))
    with add_path_to_errors(*paths):
        image = files[0] if len(files) == 1 else _join_bands(files, paths)
        return _select_bands(image, options["bands"]) if "bands" in options else image


def open_file(
    stream: BinaryIO, path: str, options: ReadOptions, nodata: tuple[float, ...], *, as_band: bool
) -> ImageFile:
    """Open one file with the library that owns its format."""
    if stream.read(4) in SIGNATURES:
        file = open_tiff(stream, path, options, nodata, as_band=as_band)
    else:
        file = _open_other_format(stream, path, as_band)
    if not file.metadata.reads_windows:
        check_decoded_size(file.metadata, file.metadata.size)
    return file


def _open_other_format(stream: BinaryIO, path: str, as_band: bool) -> ImageFile:
    try:
        picture = open_picture(Image.open(stream, formats=list(PILLOW_FORMATS)))
    except OSError, ValueError, Image.DecompressionBombError, Image.DecompressionBombWarning:
        return open_raster(path, as_band=as_band)  # JPEG 2000, VRT, or beyond Pillow's limits
    if sidecars := find_sidecars(path):
        raster = open_raster(path, as_band=as_band)
        return raster if has_declarations(sidecars, vars(raster.metadata)) else picture
    return picture


def check_decoded_size(metadata: FileMetadata, size: Pair) -> None:
    """Reject a request to decode `size` pixels at once, if that exceeds a limit."""
    hint = "Save it as a tiled TIFF and do not resize it, so that it is read in windows."
    if math.prod(size) > MAX_PIXELS:
        raise ValueError(
            f"{size[0]:,} x {size[1]:,} pixels would be decoded at once, and the limit is "
            f"{MAX_PIXELS:,}. {hint}"
        )
    check_memory((*size, metadata.channel_count), metadata.dtype, "its array", hint)


def _add_nodata(file: ImageFile, nodata: tuple[float, ...]) -> ImageFile:
    def decode_pixels(size: Pair, window: Slices | None) -> Array:
        # A JPEG that shrinks while it is decoded would blend the nodata value with valid ones.
        return mask_nodata(file.decode_pixels(file.metadata.size, window), nodata)

    return ImageFile(file.metadata, decode_pixels) if nodata else file


def _select_bands(file: ImageFile, bands: list[int]) -> ImageFile:
    metadata = file.metadata
    if max(bands) >= metadata.channel_count:
        raise InputError(
            f"it has {metadata.channel_count} band(s), which count from 0, so it has no band "
            f"{max(bands)}. Change ",
            Parameter("bands"),
            ".",
        )
    order = bands + [band for band in range(metadata.channel_count) if band not in bands]
    selected = dataclasses.replace(
        metadata,
        channel_count=len(bands),
        alpha="",
        has_file_band_order=False,
        plane_axes=(),
        scaling=metadata.scaling and [metadata.scaling[band] for band in bands],
        band_names=metadata.band_names and [metadata.band_names[band] for band in order],
    )
    return ImageFile(selected, lambda size, window: file.decode_pixels(size, window)[..., bands])


def _join_bands(files: list[ImageFile], paths: ImagePaths) -> ImageFile:
    """Return one image with the bands of all `files`, at the size of the largest."""
    bands = [file.metadata for file in files]
    height, width = full_size = max(band.size for band in bands)
    sizes = sorted({band.size for band in bands})
    if any(rows * width != columns * height or height % rows for rows, columns in sizes):
        raise ValueError(
            f"the bands have the sizes {sizes}, and the largest is no multiple of the others. "
            "Resample them to one grid."
        )
    reference = max(bands, key=lambda band: (band.transform is not None, band.size))
    for band, path in zip(bands, paths, strict=True):
        if (shift := compute_grid_shift(band, reference)) > MAX_GRID_SHIFT:
            raise ValueError(
                f"the band files have different extents: the corners of {path} are shifted by up "
                f"to {shift:,.1f} pixels. Warp them to one grid."
            )
    dtype = np.result_type(*(band.dtype for band in bands))
    scaling = [p for band in bands for p in band.scaling or [IDENTITY_SCALING] * band.channel_count]
    names = [name for band in bands for name in band.band_names or ()]
    if not all(band.band_names for band in bands):
        names = _extract_band_names(paths) if len(scaling) == len(paths) else []
    # Each file's planes are adjacent here, but one file of several stains interleaves them.
    stack_axes = reference.channel_axes if reference.plane_axes else None

    def decode_pixels(size: Pair, window: Slices | None) -> Array:
        arrays = (_decode_upsampled(file, full_size, window) for file in files)
        return concatenate_masked([cast_pixels(array, dtype) for array in arrays], axis=2)

    metadata = dataclasses.replace(
        reference.with_size(full_size),
        channel_count=len(scaling),
        dtype=dtype,
        bits=max(band.bits for band in bands),
        # A small coarse band is decoded whole, which costs little beside the fine bands.
        reads_windows=all(band.reads_windows for band in bands if band.size == full_size)
        and all(band.reads_windows or band.compression for band in bands),
        nodata=next(filter(None, (band.nodata for band in bands)), ()),
        scaling=scaling if any(band.scaling for band in bands) else None,
        band_names=names or None,
        channel_axes=stack_axes and f"files={len(paths)}, {stack_axes}",
        plane_axes=(),
        alpha="",
        is_picture=False,
    )
    return ImageFile(metadata, decode_pixels)


def _decode_upsampled(file: ImageFile, full_size: Pair, window: Slices | None) -> Array:
    """Return `window` of a band after it is enlarged by an integer factor to `full_size`."""
    size = file.metadata.size
    if window is None:
        return resize_image(file.decode_pixels(size, None), full_size)
    factor = full_size[0] // size[0]
    margin = int(factor > 1)  # interpolation reads one more pixel on each side
    source: Any = tuple(
        slice(max(0, part.start // factor - margin), min(length, -(-part.stop // factor) + margin))
        for part, length in zip(window, size, strict=True)
    )
    is_windowed = file.metadata.reads_windows
    pixels = (
        file.decode_pixels(size, source) if is_windowed else file.decode_pixels(size, None)[source]
    )
    pixels = resize_image(pixels, (factor * pixels.shape[0], factor * pixels.shape[1]))
    offsets = (factor * part.start for part in source)
    return pixels[*(slice(p.start - o, p.stop - o) for p, o in zip(window, offsets, strict=True))]


def _extract_band_names(paths: ImagePaths) -> list[str]:
    """Return the satellite band in each file's name, or else the words in which they differ."""
    matches = [re.findall(r"(?<![^\W_])B\d\d?A?(?![^\W_])", Path(path).name) for path in paths]
    if all(matches) and len({each[-1] for each in matches}) == len(paths):
        return [each[-1] for each in matches]
    words = itertools.zip_longest(*(re.split(r"[\W_]+", path) for path in paths), fillvalue="")
    differing = [each for each in words if len(set(each)) > 1]
    return [f"*{'*'.join(parts)}*" for parts in zip(*differing, strict=True)]
