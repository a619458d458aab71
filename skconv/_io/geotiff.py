"""What GDAL reads from the tags of a TIFF, cached for the files that share those tags.

Parsing a CRS takes four times as long as decoding a small tile, and the tiles of a data set differ
only in their position.
"""

import io
import re
from typing import Any

import numpy as np

from skconv._io.gdal import open_dataset, read_declarations

GDAL_METADATA_TAG, GDAL_NODATA_TAG = 42112, 42113
_PIXEL_SCALE_TAG, _TIEPOINT_TAG, _TRANSFORMATION_TAG = 33550, 33922, 34264
_GEO_KEY_TAGS = 34735, 34736, 34737
_DECLARATION_TAGS = {_PIXEL_SCALE_TAG, _TIEPOINT_TAG, _TRANSFORMATION_TAG, *_GEO_KEY_TAGS}
_DECLARATION_TAGS |= {GDAL_METADATA_TAG, GDAL_NODATA_TAG}
_BAND_ITEM = re.compile("<Item [^<]*role=.(?:scale|offset|description)[^<]*")

MAX_CACHE_SIZE = 1000  # in case each of a million files has its own band descriptions

_cache: dict[tuple[Any, ...], tuple[dict[str, Any], Any]] = {}


def read_tiff_declarations(page: Any, path: str, has_sidecars: bool) -> dict[str, Any]:
    """Return the fields of `ImageMetadata` that GDAL reads from a TIFF and its sidecar files."""
    get_value = page.tags.valueof
    tiepoints, tag_transform = get_value(_TIEPOINT_TAG, ()), _read_tag_transform(page)
    items = _BAND_ITEM.findall(get_value(GDAL_METADATA_TAG, ""))
    values = [get_value(code) for code in (*_GEO_KEY_TAGS, GDAL_NODATA_TAG)]
    if not (has_sidecars or tiepoints or tag_transform or items or any(values)):
        return {}
    if has_sidecars or (tiepoints and not tag_transform):
        with open_dataset(path, read_crs=True) as dataset:
            return read_declarations(dataset)
    direction = tag_transform and (len(tiepoints), tag_transform.e > 0)
    key = page.dtype, page.samplesperpixel, direction, *values, *items
    if (entry := _cache.get(key)) is None:
        declarations = _parse_tags(page)
        # GDAL may shift the tags' transform by half a pixel or flip it, depending on the key.
        correction = tag_transform and ~tag_transform @ (declarations["transform"] or tag_transform)
        correction = correction and type(correction)(*(round(x, 3) for x in correction[:6]))
        if len(_cache) > MAX_CACHE_SIZE:
            _cache.clear()
        entry = _cache[key] = declarations, correction
    declarations, correction = entry
    transform = tag_transform and tag_transform @ correction
    return declarations | {
        "transform": None if not transform or transform.is_identity else transform
    }


def _parse_tags(page: Any) -> dict[str, Any]:
    """Give GDAL a copy of the tags, because it opens no file whose codec it lacks."""
    from rasterio import MemoryFile
    from tifffile import imwrite

    tags = [tag.astuple() for tag in page.tags if tag.code in _DECLARATION_TAGS]
    pixel, stream = np.zeros((1, 1, page.samplesperpixel), page.dtype), io.BytesIO()
    layout = "contig" if pixel.size > 1 else None
    options = {"photometric": "minisblack", "planarconfig": layout, "metadata": None}
    imwrite(stream, pixel, byteorder=page.parent.byteorder, extratags=tags, **options)  # type: ignore[arg-type]
    with MemoryFile(stream.getvalue()) as file, open_dataset(file.name, read_crs=True) as dataset:
        return read_declarations(dataset)


def _read_tag_transform(page: Any) -> Any:
    """Return the affine transform that the tags state literally, or None."""
    from affine import Affine

    transform, get_value = None, page.tags.valueof
    if (scale := get_value(_PIXEL_SCALE_TAG)) and (tiepoint := get_value(_TIEPOINT_TAG)):
        column, row, _, x, y = tiepoint[:5]
        transform = Affine(scale[0], 0, x - column * scale[0], 0, -scale[1], y + row * scale[1])
    elif matrix := get_value(_TRANSFORMATION_TAG):
        transform = Affine(*(matrix[index] for index in (0, 1, 3, 4, 5, 7)))
    return None if transform is None or transform.is_degenerate else transform
