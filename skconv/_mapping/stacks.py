"""Write the maps of the planes of a stack as one OME-TIFF, one plane at a time."""

import contextlib
import itertools
import math
from collections.abc import Iterable
from typing import Any
from xml.sax.saxutils import escape

import numpy as np

from skconv._io.geotiff import GDAL_METADATA_TAG, GDAL_NODATA_TAG
from skconv._mapping.bands import MapBands
from skconv._mapping.raster import MapTiles
from skconv._utils.atomic_writes import PathLike, create_atomic_path
from skconv._utils.base import Array

MAX_CLASSIC_BYTES = 2**31  # half of the limit without BigTIFF, as a margin for the headers


def write_stack(path: PathLike, planes: Iterable[MapTiles], bands: MapBands, metadata: Any) -> None:
    """Write the tiles of each plane to `path` atomically. `metadata` is that of the stack."""
    import tifffile

    axes, lengths = zip(*metadata.plane_axes, strict=True)
    if "Q" in axes:  # OME has no unnamed axis
        axes, lengths = ("Z",), (metadata.plane_count,)
    shape = *lengths, len(bands.names), *metadata.size
    description: Any = {"axes": "".join(axes) + "CYX", "Channel": {"Name": bands.names}}
    if pixel_size := metadata.calibrated_pixel_size:
        description |= dict.fromkeys(["PhysicalSizeX", "PhysicalSizeY"], pixel_size * 1e6)
    colormap = None
    if bands.colors and bands.dtype == "uint8":  # Bio-Formats and ImageJ use 256 entries
        colormap = np.zeros((3, 256), np.uint16)
        colormap[:, list(bands.colors)] = 257 * np.transpose(list(bands.colors.values()))
    pages = itertools.chain.from_iterable(_join_tiles(t, bands, metadata.size) for t in planes)
    with create_atomic_path(path) as temporary_path:
        tifffile.imwrite(
            temporary_path,
            pages,
            shape=shape,
            dtype=bands.dtype,
            ome=True,
            bigtiff=math.prod(shape) * np.dtype(bands.dtype).itemsize > MAX_CLASSIC_BYTES,
            photometric="minisblack" if colormap is None else "palette",
            colormap=colormap,
            compression="zlib",
            metadata=description,
            extratags=_build_gdal_tags(bands),
        )


def _join_tiles(tiles: MapTiles, bands: MapBands, size: tuple[int, int]) -> Array:
    """Return the map of one plane, (bands, height, width)."""
    plane = np.full((*size, len(bands.names)), bands.nodata, bands.dtype)
    with contextlib.closing(tiles):
        for (rows, columns), values in tiles:
            plane[rows.start : rows.stop, columns.start : columns.stop] = values
    return np.moveaxis(plane, 2, 0)


def _build_gdal_tags(bands: MapBands) -> list[Any]:
    """Return the TIFF tags from which GDAL reads class names, nodata and the first band's name."""
    # GDAL unescapes a value twice.
    items = [f'<Item name="{k}">{escape(escape(v))}</Item>' for k, v in bands.tags.items()]
    items.append(f'<Item name="DESCRIPTION" sample="0" role="description">{bands.names[0]}</Item>')
    xml = f"<GDALMetadata>{''.join(items)}</GDALMetadata>"
    texts = {GDAL_METADATA_TAG: xml, GDAL_NODATA_TAG: str(bands.nodata)}
    return [(code, "s", 0, text.encode(), True) for code, text in texts.items()]
