"""Write a tiled, compressed GeoTIFF one tile at a time."""

import contextlib
import errno
import itertools
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np

from skconv._images.view import Window
from skconv._io.gdal import SIDECAR_SUFFIXES, make_dataset_class, open_dataset
from skconv._mapping.bands import MapBands
from skconv._utils.atomic_writes import PathLike, create_atomic_path, open_atomic
from skconv._utils.base import Array

CACHE_BYTES = 2**27  # GDAL would use a twentieth of the machine's memory
LAYOUT = {"tiled": True, "compress": "deflate", "zlevel": 1, "interleave": "band"}

type MapTiles = Generator[tuple[Window, Array]]  # cells, and their (rows, columns, bands)


def write_raster(path: PathLike, tiles: MapTiles, bands: MapBands, profile: dict[str, Any]) -> None:
    """Write `tiles` to `path` atomically. Cells that no tile covers become nodata."""
    with create_atomic_path(path) as temporary_path:
        # GDAL writes a CRS that GeoTIFF keys cannot hold to a sidecar file.
        sidecar = Path(f"{temporary_path}.aux.xml")
        try:
            _write_tiles(temporary_path, tiles, bands, profile)
            _check_complete(temporary_path)
            sidecar_content = sidecar.read_bytes() if sidecar.exists() else None
        finally:
            sidecar.unlink(missing_ok=True)
    for suffix in (*SIDECAR_SUFFIXES, ".ovr"):  # a GIS would show the previous map's overviews
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    if sidecar_content:
        with open_atomic(f"{path}.aux.xml") as file:
            file.write(sidecar_content)


def _write_tiles(path: Path, tiles: MapTiles, bands: MapBands, profile: dict[str, Any]) -> None:
    import rasterio

    first = list(itertools.islice(tiles, 1))  # only a prediction shows the number of targets
    count = first[0][1].shape[2] if first else len(bands.names)
    names = bands.names if count == len(bands.names) else [f"target {i}" for i in range(count)]
    options = {"count": count, "dtype": bands.dtype, "nodata": bands.nodata, **profile, **LAYOUT}
    tags = bands.tags | _build_calibration_tags(options.pop("calibrated_cell_size"))
    writer_class = make_dataset_class(rasterio.io.DatasetWriter)
    with (
        rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES),
        writer_class(path, "w", driver="GTiff", bigtiff="if_safer", **options) as dataset,
    ):
        dataset.descriptions = names
        dataset.update_tags(**tags)
        if bands.colors:
            dataset.write_colormap(1, bands.colors)
        for cells, values in itertools.chain(first, tiles):
            bounds = tuple((part.start, part.stop) for part in cells)
            dataset.write(np.moveaxis(values, 2, 0), window=bounds)


def _build_calibration_tags(cell_size: tuple[float, float] | None) -> dict[str, str]:
    """Return the tags with which ImageJ states `cell_size`, a height and width in metres."""
    if not cell_size:
        return {}
    rows_per_micron, columns_per_micron = (str(1e-6 / length) for length in cell_size)
    return {
        "TIFFTAG_IMAGEDESCRIPTION": "ImageJ=1.11a\nunit=micron\n",
        "TIFFTAG_RESOLUTIONUNIT": "1",  # none, so that the unit in the description applies
        "TIFFTAG_XRESOLUTION": columns_per_micron,
        "TIFFTAG_YRESOLUTION": rows_per_micron,
    }


def is_map(path: Path) -> bool:
    """Return whether a file is a map. One of labels is not, as it may hold corrections."""
    with contextlib.suppress(OSError), open_dataset(path) as dataset:
        return dataset.descriptions[0] in ("prediction", "target 0")
    return False


def _check_complete(path: Path) -> None:
    """Look for every block in the file: rasterio reports no failure to write the last ones."""
    file_size = path.stat().st_size
    with open_dataset(path) as raster:
        for band, ((row, column), _) in itertools.product(raster.indexes, raster.block_windows()):
            start, size = (
                int(raster.get_tag_item(f"BLOCK_{item}_{column}_{row}", "TIFF", band) or 0)
                for item in ("OFFSET", "SIZE")
            )
            if not size or start + size > file_size:
                raise OSError(errno.EIO, "The map is truncated. Check the free disk space")
