"""Read pixels, masks and georeferencing through GDAL."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from skconv._images.missing import apply_mask, matches_nodata
from skconv._images.source import Slices
from skconv._images.spec import IDENTITY_SCALING
from skconv._io.conversion import flatten_alpha
from skconv._io.formats import FileMetadata, ImageFile
from skconv._utils.base import Array
from skconv._utils.validation import Pair

SIDECAR_SUFFIXES = (".msk", ".aux.xml")  # appended to the name of the image file

_PICTURE_DRIVERS = ["PNG", "JPEG", "BMP", "GIF", "WEBP", "PNM"]
_DRIVERS = ["GTiff", "JP2OpenJPEG", *_PICTURE_DRIVERS]


def find_sidecars(path: str) -> list[str]:
    """Return the files beside `path` that hold its mask, metadata or world transform."""
    stem, suffix = os.path.splitext(path)  # noqa: PTH122 - it runs for each file, and is faster
    world_suffixes = f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"
    candidates = [path + each for each in SIDECAR_SUFFIXES]
    candidates += [
        stem + cased for each in world_suffixes for cased in (each.lower(), each.upper())
    ]
    return [candidate for candidate in candidates if os.access(candidate, os.F_OK)]


def has_declarations(sidecars: list[str], fields: dict[str, Any]) -> bool:
    """Return whether `sidecars` may add to an image. A GIS also writes some of only statistics."""
    is_declared = any(map(fields.get, ("crs", "transform", "scaling", "nodata")))
    return bool(sidecars) and (is_declared or sidecars[0].endswith(".msk"))


@contextlib.contextmanager
def open_dataset(path: Any, *, read_crs: bool = False) -> Iterator[Any]:
    """Open a dataset for reading. Its CRS takes longer to parse than a small image to decode."""
    import rasterio

    # GDAL would otherwise list the whole directory for each file, in search of sidecar files.
    # Its faster decoder of whole PNG images does not report a truncated file.
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=True, GDAL_PNG_WHOLE_IMAGE_OPTIM=False):
        drivers = ["VRT"] if str(path).lower().endswith(".vrt") else _DRIVERS
        reader_class = make_dataset_class(rasterio.io.DatasetReader, read_crs)
        with contextlib.closing(reader_class(Path(path), driver=drivers)) as dataset:
            yield dataset


@functools.cache
def make_dataset_class(base: type, read_crs: bool = True) -> type:
    """Return a subclass of a rasterio dataset that does not warn about a missing transform.

    `warnings.catch_warnings` cannot suppress that warning, because it is not thread-safe.
    """
    methods: dict[str, Any] = {"_has_gcps_or_rpcs": lambda self: True}
    if not read_crs:
        methods["read_crs"] = lambda self: None
    return type(base.__name__, (base,), methods)


def read_declarations(dataset: Any) -> dict[str, Any]:
    """Return the fields of `ImageMetadata` that a dataset or its sidecar files declare."""
    gcps, gcp_crs = dataset.gcps
    transform = None if dataset.transform.is_identity else dataset.transform
    scaling = list(map(list, zip(dataset.scales, dataset.offsets, strict=True)))
    # To GDAL, a georeferenced band that declares no scale or offset has 1 and 0.
    has_scaling = transform or gcps or any(pair != IDENTITY_SCALING for pair in scaling)
    return {
        "crs": dataset.crs or gcp_crs or None,
        "transform": transform,
        "gcps": () if transform else tuple(gcps),
        "scaling": scaling if has_scaling else None,
        "band_names": list(dataset.descriptions) if all(dataset.descriptions) else None,
        "nodata": () if dataset.nodata is None else (dataset.nodata,),
    }


def read_bands(path: str, window: Slices | None, apply_palette: bool) -> tuple[Array, Array | None]:
    """Return the pixels, (height, width, bands), and GDAL's mask of the missing ones."""
    with open_dataset(path) as dataset:
        bounds = window and tuple((part.start, part.stop) for part in window)
        if len(set(dataset.dtypes)) == 1:
            bands = dataset.read(window=bounds)
        else:  # a VRT can have a dtype for each band
            bands = np.stack([dataset.read(band, window=bounds) for band in dataset.indexes])
        flags = {flag.name for band_flags in dataset.mask_flag_enums for flag in band_flags}
        missing = None
        if flags == {"nodata"} and len(set(map(str, dataset.nodatavals))) == 1:
            missing = matches_nodata(bands, dataset.nodata, bands.dtype)  # GDAL would read again
        elif flags != {"all_valid"}:
            missing = dataset.read_masks(window=bounds) == 0
        if apply_palette:
            palette = np.array(list(dataset.colormap(1).values()), np.uint8)[:, :3]
            return palette[bands[0]], None if missing is None else np.dstack([missing[0]] * 3)
    return bands.transpose(1, 2, 0), None if missing is None else missing.transpose(1, 2, 0)


def open_raster(path: str, *, as_band: bool) -> ImageFile:
    """Open a file entirely through GDAL. With `as_band`, a palette is not applied."""
    with open_dataset(path, read_crs=True) as dataset:
        declarations, driver = read_declarations(dataset), dataset.driver
        roles = [interpretation.name for interpretation in dataset.colorinterp]
        size, dtype = dataset.shape, np.result_type(*dataset.dtypes)
        bits = int(dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8 * dtype.itemsize))
    if dtype.kind == "c":
        raise ValueError("its bands hold complex numbers. Save their magnitude, or both parts.")
    has_palette = roles[0] == "palette" and not as_band
    has_alpha, is_picture = roles[-1] == "alpha", driver in _PICTURE_DRIVERS
    is_color = has_palette or roles[:3] == ["red", "green", "blue"]
    drops_alpha, is_grey = has_alpha and is_picture, len(roles) == 1 and not declarations["scaling"]
    channel_count = 3 if has_palette else len(roles) - drops_alpha
    has_picture_channels = is_picture or is_color or is_grey
    if channel_count != len(roles):
        declarations |= {"scaling": None, "band_names": None}

    def decode_pixels(size: Pair, window: Slices | None) -> Array:
        pixels, missing = read_bands(path, window, has_palette)
        if drops_alpha:
            pixels, missing = flatten_alpha(pixels), None if missing is None else missing[..., :-1]
        is_declared = declarations["transform"] or not drops_alpha  # else alpha is only opacity
        return apply_mask(pixels, missing if is_declared else None)

    metadata = FileMetadata(
        size=size,
        channel_count=channel_count,
        dtype=np.dtype(np.uint8) if has_palette else dtype,
        bits=8 if has_palette else bits,
        alpha="ambiguous" if has_alpha and not is_picture else "",
        reads_windows=not is_picture,
        is_picture=has_picture_channels,
        channel_axes="C" if has_picture_channels else None,
        compression=driver,
        **declarations,
    )
    return ImageFile(metadata, decode_pixels)


def iter_related_files(paths: Iterable[Any]) -> Iterator[str]:
    """Yield each of `paths`, its sidecars, and the files from which a VRT takes its pixels."""
    for path in map(os.fspath, paths):
        yield from (path, *find_sidecars(path))
        if path.lower().endswith(".vrt"):
            with contextlib.suppress(OSError), open_dataset(path) as dataset:
                yield from dataset.files
