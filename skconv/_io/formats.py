"""The supported formats, and what the reader of each one returns."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from skconv._images.source import Slices
from skconv._images.spec import ImageMetadata
from skconv._utils.base import Array
from skconv._utils.errors import InputError
from skconv._utils.validation import Pair

PILLOW_FORMATS = {
    "PNG": ".png",
    "JPEG": ".jpg .jpeg .jpe .jfif",
    "TIFF": ".tif .tiff",
    "BMP": ".bmp",
    "GIF": ".gif",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "PPM": ".pbm .pgm .ppm .pnm",
}
EXTENSIONS = frozenset([*" ".join(PILLOW_FORMATS.values()).split(), ".jp2", ".vrt"])

DISPLAY_DTYPES = (np.dtype(np.uint8), np.dtype(np.uint16))  # those with a known white


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileMetadata(ImageMetadata):
    """What a file declares, and how its pixels are stored."""

    bits: int
    channel_count: int
    dtype: np.dtype[Any]
    has_file_band_order: bool = True
    # How the last channel is marked as opacity: "straight", "premultiplied", or "ambiguous" if it
    # comes from tifffile or GDAL, which give any fourth band that mark by default.
    alpha: str = ""
    reads_windows: bool = False  # whether a window can be decoded alone
    is_inverted: bool = False  # 0 is white in the file, and black in the decoded pixels
    is_picture: bool = False  # grey or RGB, which convert to each other; bands and stains do not
    compression: str = ""  # of a TIFF, or else GDAL's driver; empty if Pillow reads the file
    path: str | None = None  # set for masks, which are passed on as arrays
    class_names: dict[int, str] | None = None  # of a mask, by label
    plane_axes: tuple[tuple[str, int], ...] = ()  # names and lengths; they lead the channel axes

    @property
    def plane_count(self) -> int:
        """The number of focal planes and time points that are merged into the channels."""
        return math.prod(length for _, length in self.plane_axes)


class ImageFile(NamedTuple):
    """An open file.

    `decode_pixels` takes the required size, as a hint, and a window if `reads_windows` is true.
    It returns upright pixels, (height, width, channels), masked where they are missing.
    """

    metadata: FileMetadata
    decode_pixels: Callable[[Pair, Slices | None], Array]


class UnreadableImageError(InputError):
    """A file cannot be decoded, or cannot be converted as requested."""

    @classmethod
    def from_errors(cls, errors: list[Any]) -> Self:
        """Return one error that has a line for each of `errors`."""
        heading = f"{len(errors):,} images cannot be used:\n" * (len(errors) > 1)
        return cls(heading, *[part for error in errors for part in ("\n", error)][1:])


@contextlib.contextmanager
def add_path_to_errors(*paths: str) -> Iterator[None]:
    """Convert any error about the content of a file to an `UnreadableImageError`."""
    try:
        yield
    except MemoryError, FileNotFoundError, PermissionError, UnreadableImageError, Warning:
        raise
    except Exception as error:  # the codecs raise a dozen unrelated types for a damaged file
        raise UnreadableImageError(f"Cannot read {' + '.join(paths)}: ", error) from error


def apply_to_all(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Return `function` of each item, or raise one error that lists all unreadable images."""
    results, errors = [], []
    for item in items:
        try:
            results.append(function(item))
        except UnreadableImageError as error:
            errors.append(error)
    if errors:
        raise UnreadableImageError.from_errors(errors) from errors[0]
    return results
