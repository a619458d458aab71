"""A list of image files that behaves as one array, and decodes on demand."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
import os
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from skconv._images.estimator import find_input_step, get_image_spec
from skconv._images.source import Slices
from skconv._images.spec import IDENTITY_SCALING, ImageSpec, ReadOptions
from skconv._images.validation import find_declared_options
from skconv._io.decoding import ImageDecoder
from skconv._io.formats import DISPLAY_DTYPES, FileMetadata, add_path_to_errors, apply_to_all
from skconv._io.gdal import iter_related_files
from skconv._io.opening import ImagePaths, read_header
from skconv._io.tiff import MIN_WINDOWED_PIXELS
from skconv._utils.atomic_writes import PathLike, read_file_stamp
from skconv._utils.base import Array
from skconv._utils.memory import get_available_memory
from skconv._utils.validation import Pair, as_pair, check_nodata, check_number, check_option
from skconv.datasets._indexing import IndexableSource

MAX_CACHE_FRACTION = 1 / 16  # of the available memory; a fit may cache two sizes, or floats


class ImageFiles(IndexableSource):
    """Image files as a lazy array of shape (n, height, width, channels).

    Pass it to an estimator as it is. An integer index decodes one image. A slice, an array of
    integers or a mask selects files and decodes nothing. ``images[i, 10:20, 30:40]`` decodes a
    window, and ``np.asanyarray(images)`` decodes everything, on the cores that are free. The
    result is a masked array if any pixel is missing. ``np.asarray`` drops that mask.

    The files' headers decide `size`, `channels` and `dtype` where you leave them as None. If you
    give all three, no file is opened until its pixels are needed.

    Parameters
    ----------
    paths : iterable of path-like, or of sequences of path-like
        The files, in order. `find_images` lists those in a directory. An image may be a sequence of
        files, one for each band.
    size : int or (int, int), default=None
        The height and width to which every image is resized, without cropping. None takes the
        median height and the median width.
    channels : int, default=None
        Grey (1) and colour (3) convert to each other; any other count must be the files' own.
        None takes the files' count, or 3 if grey and colour are mixed.
    dtype : dtype, default=None
        uint8 and uint16 convert to each other so that white stays white, and floats convert to
        each other; any other type must be the files' own. None takes the widest among the files,
        or float32 if they declare different scales or offsets.
    bits : int, default=None
        For a mix of depths, the depth to scale unsigned files to: white becomes ``2**bits - 1``.
        None keeps the files' depth if they all have the same, and else takes that of `dtype`.
    bands : list of int, default=None
        The channels to keep, in this order. They count from 0, after `z` is applied.
    z : {"channels", "max", "mean"}, default="channels"
        What becomes of a stack's focal planes: more channels, or their maximum or mean in each
        channel. The mean of integers is float32.
    axes : str, default=None
        The axes of TIFF stacks that do not name their own, such as "YXC" or "ZCYX". The letters
        are Y (rows), X (columns), C (channels), Z (focal planes) and T (time).
    max_area : int, default=None
        If height times width would exceed this, both shrink in proportion.
    nodata : float, default=None
        The value of a missing pixel, for files that do not declare their missing pixels.
        Resizing leaves all missing pixels out.
    scaling : list of (float, float), default=None
        The scale and the offset of each band, which define the units of the result. A file that
        declares others is converted to these. None takes the first that a header declares, and
        ``[]`` gives the stored values of every file.
    band_names : list of str, default=None
        The name of each channel, and then of any unselected bands. A file that has a channel's
        name at another index is rejected. None takes the first that a header declares, and ``[]``
        ignores all names.

    Attributes
    ----------
    paths : ndarray of str objects, of shape (n,)
        The absolute path of each image's file, or of its first band's.
    shape : tuple of int
        (n, height, width, channels).
    dtype : numpy.dtype
        The type of the decoded pixels.
    nodata : float or None
        The given value, or else the first that a header declares.

    Examples
    --------
    Prepare new files exactly as the training images were:

    >>> training = ImageFiles(["a.jpg", "b.png"], size=(48, 64), channels=3, dtype="uint8")
    >>> ImageFiles(["c.tif"], **training.form)
    ImageFiles(shape=(1, 48, 64, 3), dtype=uint8)
    """

    _pixel_cache: dict[Any, Array] | None = None  # shared by all selections and conversions

    def __init__(
        self,
        paths: Iterable[PathLike | Sequence[PathLike]],
        *,
        size: int | Pair | None = None,
        channels: int | None = None,
        dtype: DTypeLike | None = None,
        bits: int | None = None,
        bands: Iterable[int] | None = None,
        z: str = "channels",
        axes: str | None = None,
        max_area: int | None = None,
        nodata: float | None = None,
        scaling: ArrayLike | None = None,
        band_names: Iterable[str] | None = None,
    ) -> None:
        if isinstance(paths, str | os.PathLike):
            raise ValueError(f"paths must be a list; for a directory, use find_images({paths!r}).")
        if hasattr(paths, "columns"):  # iterating would give the names of the columns
            raise ValueError("paths is a table. Pass its column of paths, as in table['path'].")
        for name, value in (("channels", channels), ("max_area", max_area), ("bits", bits)):
            if value is not None:
                check_number(value, name, 1, integer=True)
        size = None if size is None else as_pair(size, "size")
        stated = _check_options(bands, z, axes, nodata, scaling, band_names)
        nodata_values = (stated["nodata"],) if "nodata" in stated else ()
        self._image_paths = np.fromiter(map(_as_image_paths, paths), dtype=object)
        self.paths = np.array([image_paths[0] for image_paths in self._image_paths], dtype=object)
        self._metadata = np.full(len(self.paths), None, object)  # a cache

        headers: list[FileMetadata] = []
        if size is None or channels is None or dtype is None:
            if not len(self.paths):
                raise ValueError("paths is empty; give at least one image file.")
            self._metadata[:] = headers = _read_headers(self._image_paths, stated)
        declared: Any = find_declared_options(headers) | stated
        self.dtype, bits = _resolve_depth(headers, dtype, bits, declared)
        options: ReadOptions = {
            "size": _limit_area(size or _find_median_size(headers), max_area),
            "channels": int(channels or _find_common_channels(headers)),
            "dtype": self.dtype.name,
            **({"bits": int(bits)} if bits else {}),
            **declared,
        }
        channel_axes = next(filter(None, (header.channel_axes for header in headers)), None)
        spec = ImageSpec(options, channel_axes=channel_axes)
        self._decoder = ImageDecoder(spec, self.dtype, nodata_values)
        self.nodata = next(
            (v for each in (nodata_values, *(h.nodata for h in headers)) for v in each), None
        )

        def check_header(index: int) -> None:
            with add_path_to_errors(*self._image_paths[index]):
                self._decoder.check_convertible(headers[index])

        apply_to_all(check_header, range(len(headers)))

    @property
    def shape(self) -> tuple[int, int, int, int]:
        options = self._decoder.spec.options
        return len(self.paths), options["size"][0], options["size"][1], options["channels"]

    @property
    def form(self) -> ReadOptions:
        """The arguments with which ``ImageFiles(other_paths, **form)`` prepares files alike."""
        return self._decoder.spec.options.copy()

    @functools.cached_property
    def reads_windows(self) -> bool:  # type: ignore[override]
        """Whether a window costs less than its image: all are large rasters, not resized."""
        size = self.shape[1:3]
        with contextlib.suppress(ValueError, OSError):  # decoding reports an unreadable file
            headers = map(self.get_metadata, range(len(self)))
            is_large = math.prod(size) > MIN_WINDOWED_PIXELS
            return is_large and all(each.reads_windows and each.size == size for each in headers)
        return False

    def get_metadata(self, index: int) -> FileMetadata:
        """Return what the header of an image declares."""
        return self._decoder.apply_options(self._read_metadata(index))

    def _read_metadata(self, index: int) -> FileMetadata:
        if self._metadata[index] is None:
            self._metadata[index] = read_header(self._image_paths[index], self.form)
        return self._metadata[index]

    def get_name(self, index: int) -> str:
        """Return the path of an image's first file."""
        return self.paths[index]

    def iter_paths(self) -> Iterator[str]:
        """Yield the path of every file: of all bands, their sidecars and the sources of a VRT."""
        return iter_related_files(itertools.chain.from_iterable(self._image_paths))

    def with_nodata(self, nodata: float) -> Self:
        """Return the same files, in which pixels of this value are missing too."""
        values = *self._decoder.nodata, np.asarray(nodata).item()
        return self._replace_decoder(nodata=values)._copy_with(nodata=nodata)

    def with_size(self, size: Pair | None = None, max_area: int | None = None) -> Self:
        """Return the same files with another `size` or `max_area`, without reading the headers."""
        size = _limit_area(size or self.shape[1:3], max_area)
        resized = self._replace_decoder(
            spec=self._decoder.spec.with_options(self.form | {"size": size})
        )
        vars(resized).pop("reads_windows", None)
        return resized

    def with_spec(self, spec: ImageSpec) -> Self:
        """Return the same files in the units of a model, checked against its `spec` on reading."""
        own_scaling, target = self.form.get("scaling"), spec.options.get("scaling")
        is_converted = own_scaling not in (None, [], target)
        if [] not in (own_scaling, target):
            # A conversion may leave the range of an integer dtype, and an unread file may need one.
            # Plain bytes rarely do, so they stay bytes, and the decoder rejects what it would clip.
            converts_unread = bool(target) or self.dtype != np.uint8
            unchanged = None, target or [IDENTITY_SCALING] * self.shape[3]
            is_converted |= any(
                converts_unread if header is None else header.scaling not in unchanged
                for header in self._metadata
            )
        dtype = np.result_type(self.dtype, np.float32) if is_converted else self.dtype
        return self._replace_decoder(model_spec=spec, dtype=dtype)._copy_with(dtype=dtype)

    def _replace_decoder(self, **fields: Any) -> Self:
        return self._copy_with(_decoder=dataclasses.replace(self._decoder, **fields))

    def _select_images(self, key: Any) -> Self:
        arrays = {name: vars(self)[name][key] for name in ("paths", "_image_paths", "_metadata")}
        return self._copy_with(**arrays)

    def _read_image(self, index: int, window: Slices | None) -> Array:
        paths, decoder = self._image_paths[index], self._decoder
        if self._pixel_cache is None:
            return decoder.decode_pixels(paths, window)
        with add_path_to_errors(*paths):  # another model's spec may reject or convert the file
            gain_and_bias = np.hstack(decoder.check_convertible(self._read_metadata(index)))
        key = paths, self.shape[1:], self.dtype, repr(decoder.nodata), gain_and_bias.tobytes()
        if key not in self._pixel_cache:
            self._pixel_cache[key] = decoder.decode_pixels(paths, None)
        return self._pixel_cache[key][window or ...]

    def __getstate__(self) -> dict[str, Any]:
        # joblib.hash digests this state, so it must change with a file, and not with a cache.
        stamps = repr([read_file_stamp(path) for path in self.iter_paths()])
        caches = "reads_windows", "_pixel_cache"
        state = {name: value for name, value in vars(self).items() if name not in caches}
        digest = hashlib.sha256(stamps.encode()).digest()
        return state | {"_metadata": np.full(len(self), None, object), "_file_digest": digest}


def cache_images(images: Any) -> Any:
    """Return `images`, such that each file is decoded only once if all easily fit in memory."""
    if not isinstance(images, ImageFiles) or images.reads_windows:
        return images
    size = math.prod(images.shape) * images.dtype.itemsize
    is_small = size < MAX_CACHE_FRACTION * get_available_memory()
    return images._copy_with(_pixel_cache={}) if is_small else images


def open_files(model: Any, paths: Iterable[Any], **overrides: Any) -> ImageFiles:
    """Open `paths` as the training files of `model` were opened, apart from `overrides`."""
    spec, step = get_image_spec(model) or ImageSpec({}), find_input_step(model)
    options: Any = {k: v for k, v in (spec.options | overrides).items() if v is not None}
    if not getattr(step, "check_values", True):
        options["band_names"] = []
    # A model that checks units takes any dtype whose values no conversion of depth changes.
    checks_units = getattr(step, "rescale", "auto" if step else None) == "auto"
    dtype = options.get("dtype")
    accepts_any_dtype = bool(checks_units and dtype and np.dtype(dtype) not in DISPLAY_DTYPES)
    if accepts_any_dtype:
        options["dtype"] = np.result_type(dtype, np.float32)
    paths, headers = list(paths), []
    if options.get("size") is None:  # with a size, the headers are checked only on reading
        headers = _read_headers(map(_as_image_paths, paths), options)
        options["size"] = _find_median_size(headers)
    images = ImageFiles(paths, **options)
    images._metadata[: len(headers)] = headers
    return images._replace_decoder(
        accepts_any_dtype=accepts_any_dtype,
        default_nodata=spec.nodata if spec.is_nodata_shared else (),
    )


def _check_options(
    bands: Any, z: str, axes: Any, nodata: Any, scaling: Any, band_names: Any
) -> ReadOptions:
    """Return the options that differ from their defaults, as plain values."""
    check_nodata(nodata)
    check_option(z, "z", ("channels", "max", "mean"))
    if axes is not None and not (
        isinstance(axes, str)
        and len(set(axes)) == len(axes)
        and set("YX") <= set(axes) <= set("TZCYX")
    ):
        raise ValueError(
            f"axes must hold Y, X and any of C, Z and T, once each, as in 'ZCYX'; got {axes!r}."
        )
    if bands is not None:
        if not (indices := list(bands) if isinstance(bands, Iterable) else []):
            raise ValueError(f"bands must be a list of indices, such as [3, 2, 1]; got {bands!r}.")
        for index in indices:
            check_number(index, "Each of bands", 0, integer=True)
        bands = list(map(int, indices))
    if scaling is not None and len(scaling) and np.shape(scaling)[1:] != (2,):
        raise ValueError(f"scaling must be a (scale, offset) for each band; got {scaling!r}.")
    options = {
        "bands": bands,
        "z": None if z == "channels" else z,
        "axes": axes,
        "nodata": np.asarray(nodata).item(),
        "scaling": None if scaling is None else np.asarray(scaling, float).tolist(),
        "band_names": None if band_names is None else list(map(str, band_names)),
    }
    return {name: value for name, value in options.items() if value is not None}  # type: ignore[return-value]


def _as_image_paths(image: PathLike | Sequence[PathLike]) -> ImagePaths:
    if not isinstance(image, Iterable | os.PathLike):
        raise ValueError(f"paths holds {image!r}, which is no path. Leave that row out.")
    paths = [image] if isinstance(image, str | os.PathLike) else list(image)
    if not paths:
        raise ValueError("An image in paths is an empty sequence; give one file for each band.")
    # Absolute, so that a worker with another working directory finds the files.
    return tuple(str(Path(path).absolute()) for path in paths)


def _read_headers(images: Iterable[ImagePaths], options: ReadOptions) -> list[FileMetadata]:
    return apply_to_all(lambda paths: read_header(paths, options), images)


def _find_median_size(headers: list[FileMetadata]) -> Pair:
    heights, widths = zip(*(header.size for header in headers), strict=True)
    return round(statistics.median(heights)), round(statistics.median(widths))


def _limit_area(size: Pair, max_area: int | None) -> Pair:
    scale = 1.0 if max_area is None else min(1.0, math.sqrt(max_area / math.prod(size)))
    # The margin keeps an exact fit, such as 64.0, from rounding down to 63.
    height, width = (max(1, int(side * scale + 1e-9)) for side in size)
    return height, width


def _find_common_channels(headers: list[FileMetadata]) -> int:
    """Return the count to convert to, or the most common one, so that errors name the outliers."""
    counts = Counter(header.channel_count for header in headers)
    mode = max(sorted(counts), key=counts.__getitem__)
    if len(counts) == 1 or any((h.channel_count, h.alpha) == (mode, "ambiguous") for h in headers):
        return mode
    visible_counts = {header.channel_count - bool(header.alpha) for header in headers}
    return max(visible_counts) if visible_counts <= {1, 3} else counts.most_common(1)[0][0]


def _resolve_depth(
    headers: list[FileMetadata], dtype: Any, bits: int | None, options: ReadOptions
) -> tuple[np.dtype[Any], int | None]:
    """Return the dtype of the result, and the depth to scale to unless that is the default."""
    is_stated, depths = dtype is not None, {header.bits for header in headers}
    if not is_stated:  # the widest dtype of the most common kind
        kind = statistics.mode(header.dtype.kind for header in headers)
        dtype = np.result_type(*{header.dtype for header in headers if header.dtype.kind == kind})
    dtype = np.dtype(dtype)
    if bits is not None:
        check_number(bits, "bits", 1, min(16, 8 * dtype.itemsize), ends="[]", integer=True)
    elif not is_stated and dtype in DISPLAY_DTYPES and depths != {16}:
        has_bytes = min(depths) <= 8
        bits = min(depths) if len(depths) == 1 else 8 * dtype.itemsize if has_bytes else None
    scaling = options.get("scaling")
    is_converted = scaling and any(h.scaling not in (None, scaling) for h in headers)
    if not is_stated and (is_converted or options.get("z") == "mean"):
        dtype = np.result_type(dtype, np.float32)
    return dtype, None if (dtype, bits) == (np.uint8, 8) else bits
