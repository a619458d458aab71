"""Writing and reading rasters with GDAL, which is the oracle."""

import warnings

import numpy as np
import rasterio
from numpy.testing import assert_array_equal

GEOREFERENCE = {
    "crs": "EPSG:32633",
    "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000),
}


def make_counts(*shape, low=0, high=250, dtype="u2"):
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


def ignore_missing_transform():
    return warnings.catch_warnings(
        action="ignore", category=rasterio.errors.NotGeoreferencedWarning
    )


def write_raster(
    path,
    bands,
    *,
    georeferenced=True,
    mask=None,
    overviews=False,
    palette=None,
    tags=None,
    **options,
):
    """Write (bands, height, width). A mask, "internal" or "side-car", hides the top three rows."""
    count, height, width = bands.shape
    options = {"dtype": bands.dtype, **(GEOREFERENCE if georeferenced else {}), **options}
    with (
        ignore_missing_transform(),
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=mask == "internal"),
        rasterio.open(path, "w", "GTiff", width, height, count, **options) as file,
    ):
        file.update_tags(**tags or {})
        if palette:
            file.write_colormap(1, palette)
        file.write(bands)
        if mask:
            file.write_mask(np.indices((height, width))[0] >= 3)
        if overviews:
            file.build_overviews([2, 4])
    return path


def read_with_gdal(path):
    with ignore_missing_transform(), rasterio.open(path) as file:
        return file.read(masked=True).transpose(1, 2, 0)


def assert_same(actual, expected):
    """Compare the masks, the dtypes and the pixels that are not missing."""
    assert_array_equal(np.ma.getmaskarray(actual), np.ma.getmaskarray(expected), strict=True)
    assert_array_equal(np.ma.filled(actual, 0), np.ma.filled(expected, 0), strict=True)
