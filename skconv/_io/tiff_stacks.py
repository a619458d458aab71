"""Combine the pages of a TIFF into one image, by the axes and the series that the file names."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from skconv._utils.base import Array
from skconv._utils.errors import InputError, Parameter

# The letters are tifffile's. Channels are laid out in this order, and the last changes fastest.
_CHANNEL_ORDER = "TZCS"
_POSITION_AXES = "MPR"  # mosaic tiles, stage positions and regions
# The series that scanners add to a slide. Bio-Formats appends " image" to their names.
_PREVIEW_NAMES = ("thumbnail", "label", "macro", "overview")

MIN_SIDE_RATIO = 1.5  # of both sides of an image to an unnamed channel axis


class Stack(NamedTuple):
    """An array in a file. Its unnamed axes are Q, and only Y and X may have length 1."""

    page: Any  # the first page, whose tags apply to all pages
    axes: str
    shape: tuple[int, ...]
    read: Callable[[], Array]

    @property
    def is_page(self) -> bool:
        """Whether the array is one page, with the height, width and channels of that page."""
        has_same_rows = self.axes.index("Y") == self.page.axes.index("Y")
        return self.shape == self.page.shape and has_same_rows and "Z" not in self.axes

    @property
    def is_first_page(self) -> bool:
        """Whether the array is what GDAL reads."""
        return self.page.index == 0 and self.is_page

    def get_length(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    def get_channel_axes(self, z: str) -> list[tuple[str, int]]:
        """Return the name and the length of each axis that is merged into the channels."""
        excluded = "YX" if z == "channels" else "YXZ"
        pairs = [
            pair for pair in zip(self.axes, self.shape, strict=True) if pair[0] not in excluded
        ]
        return sorted(pairs, key=lambda pair: _get_axis_sort_key(pair[0]))

    def format_channel_axes(self, z: str, is_picture: bool) -> str | None:
        """Return `ImageMetadata.channel_axes`. Samples that are no colours may be anything."""
        lengths = dict(self.get_channel_axes(z))
        if "Q" in lengths:
            return None
        if len(lengths) > 1:
            return ", ".join(f"{axis}={length}" for axis, length in lengths.items())
        axis = "".join(lengths)
        if axis in ("Z", "T", "C"):
            return axis
        return "C" if is_picture else None

    def get_plane_axes(self, z: str) -> tuple[tuple[str, int], ...]:
        """Return the channel axes that are time, depth, or an unnamed sequence of pages."""
        names = "TZQ" if self.axes[0] == "Q" else "TZ"
        return tuple(pair for pair in self.get_channel_axes(z) if pair[0] in names)

    def to_image(self, pixels: Array, z: str) -> Array:
        """Convert the result of `read`, which may be masked, to (height, width, channels)."""
        pixels, axes = pixels.reshape(self.shape), self.axes
        if "Z" in axes and z != "channels":
            pixels, axes = getattr(pixels, z)(axis=axes.index("Z")), axes.replace("Z", "")
        pixels = pixels.transpose(
            sorted(range(len(axes)), key=lambda i: _get_axis_sort_key(axes[i]))
        )
        return pixels.reshape(*pixels.shape[:2], -1)


def _get_axis_sort_key(axis: str) -> int:
    """Sort Y and X first, then any other axes as they are stored, then `_CHANNEL_ORDER`."""
    return "YX".index(axis) - 3 if axis in "YX" else _CHANNEL_ORDER.find(axis)


def find_stack(tiff: Any, z: str, stated_axes: str | None) -> Stack:
    """Return the one image in a file, without its pyramid, masks and previews."""
    series = [s for s in tiff.series if not (s.keyframe.is_reduced or s.keyframe.is_mask)]
    images = [s for s in series if s.name.lower().removesuffix(" image") not in _PREVIEW_NAMES]
    if not (series := images or series):
        raise ValueError("it holds no image. Replace or remove it.")
    first = series[0]
    stack = _open_series(first)
    image_count = math.prod(map(stack.get_length, _POSITION_AXES))
    if len(series) > 1:
        if first.kind not in ("shaped", "generic") or first.name or first.size > stack.page.size:
            image_count *= len(series)
        elif any((each.shape, each.dtype) != (first.shape, first.dtype) for each in series):
            raise ValueError("its pages differ in size or type. Save each as a file of its own.")
        stack = Stack(
            stack.page,
            "Q" + stack.axes,
            (len(series), *stack.shape),
            lambda: np.stack([each.asarray(maxworkers=1) for each in series]),
        )
    if image_count > 1:
        raise ValueError(
            f"it holds {image_count} separate images, such as wells or stage positions. Save each "
            "series as a file of its own."
        )

    # tifffile.imwrite calls the last two axes of any array Y and X, so those names prove nothing.
    # It takes a last axis of length 3 or 4 for colour, and calls it S.
    is_unnamed = (
        first.kind in ("shaped", "generic", "uniform")
        and not (first.kind == "shaped" and "axes" in tiff.shaped_metadata[0])
        and len(series) == 1
        and stack.page.software.startswith("tifffile")
        and stack.axes[-1] != "S"
    )
    if stated_axes and len(stack.shape) > 2 and (is_unnamed or "Q" in stack.axes):
        if len(stated_axes) != len(stack.shape):
            message = f"it has shape {stack.shape}, which ", Parameter("axes", stated_axes)
            raise InputError(*message, " does not fit.")
        return stack._replace(axes=stated_axes)
    axes = _infer_axes(stack.shape) if is_unnamed else stack.axes
    if not {"Y", "X"} <= set(axes):
        raise ValueError(f"its axes are {first.axes}. Name the height Y and the width X.")
    if "Q" in axes and z != "channels" and "Z" not in axes:
        if axes.count("Q") > 1 or tiff.is_ome:  # an OME file's axes may be in a companion file
            raise _build_ambiguity_error(stack.shape)
        axes = axes.replace("Q", "Z")
    return stack._replace(axes=axes)


def _open_series(series: Any) -> Stack:
    """Return the planes of `series` that are in this file. tifffile would zero the others."""
    page, shape, axes = series.keyframe, series.shape, series.axes.replace("I", "Q")
    if "Y" not in axes:
        axes = axes.replace("H", "Y").replace("W", "X")
    sources = [series]
    if series.kind == "ome" and not all(present := [each is not None for each in series.pages]):
        sources = [each for each in series.pages if each is not None]
        indices = np.nonzero(np.reshape(present, shape[: -page.ndim]))
        lengths = [len(set(each)) for each in indices]
        if math.prod(lengths) != len(sources):
            raise ValueError("it lacks some of the planes that it lists. Export it again.")
        shape = (*lengths, *page.shape)

    def read() -> Array:
        arrays = [source.asarray(maxworkers=1) for source in sources]
        return arrays[0] if len(arrays) == 1 else np.stack(arrays)

    kept = [index for index, axis in enumerate(axes) if axis in "YX" or shape[index] > 1]
    return Stack(page, "".join(axes[i] for i in kept), tuple(shape[i] for i in kept), read)


def _infer_axes(shape: tuple[int, ...]) -> str:
    """Return the axes of an array saved without names, if only one reading is plausible."""
    if len(shape) == 2:
        return "YX"
    if len(shape) == 3:
        first, middle, last = shape
        if min(first, last) * MIN_SIDE_RATIO < min(middle, max(first, last)):
            return "QYX" if first < last else "YXQ"
    raise _build_ambiguity_error(shape)


def _build_ambiguity_error(shape: tuple[int, ...]) -> InputError:
    first, second = ("CYX", "YXC") if len(shape) == 3 else ("ZCYX", "CZYX")
    return InputError(
        f"it does not name the axes of its shape {shape}, which could be read in two ways. State "
        "them, as in ",
        Parameter("axes", first),
        " or ",
        Parameter("axes", second),
        f", or save it with tifffile.imwrite(..., metadata={{'axes': {first!r}}}).",
    )
