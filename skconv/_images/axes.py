"""Find the image, row, column and channel axes of an array."""

import numbers
from typing import Any

CHANNELS_LAST = (0, 1, 2, 3)

ROW_NAMES = {"y", "lat", "latitude", "northing", "row", "rows", "height", "h"}
COLUMN_NAMES = {"x", "lon", "longitude", "easting", "col", "column", "columns", "width", "w"}
CHANNEL_NAMES = {"c", "channel", "channels", "band", "bands", "wavelength", "variable"}

COLOR_CHANNEL_COUNTS = 3, 4  # RGB and RGBA


def find_axis(names: tuple[str, ...] | None, candidates: set[str]) -> int | None:
    """Return the index of the first of `names` that is among `candidates`, in any letter case."""
    return next((axis for axis, name in enumerate(names or ()) if name.lower() in candidates), None)


def resolve_axes(
    ndim: int, names: tuple[str, ...] | None, channel_axis: Any
) -> tuple[int, ...] | None:
    """Return the indices of the (n, height, width, channels) axes, if the arguments state them."""
    if names is None and channel_axis is None:
        return None
    row, column, channel = (find_axis(names, n) for n in (ROW_NAMES, COLUMN_NAMES, CHANNEL_NAMES))
    if ndim == 3 and (channel is not None or {row, column} == {0, 1}):
        raise ValueError(
            f"X has the axes {names}, so it is one image. Add an axis of images: "
            "X.expand_dims('image')."
        )
    if channel_axis is not None:
        check_channel_axis(channel_axis)
        if ndim != 4:
            raise ValueError(
                f"channel_axis={channel_axis} needs an array of 4 axes, but X has {ndim}. Pass one "
                "image as X[None]. For grey images and flat rows, leave channel_axis as None."
            )
        if channel not in (None, channel_axis % 4) or channel_axis % 4 in (row, column):
            raise ValueError(f"channel_axis is {channel_axis}, but X has the axes {names}.")
        channel = channel_axis % 4
    spatial_axes = [] if row is None or column is None else [row, column]
    if ndim not in (3, 4) or (channel is None and not spatial_axes):
        return None
    others = [axis for axis in CHANNELS_LAST if axis not in (*spatial_axes, channel)]
    return others[0], *spatial_axes, *others[1:], *([] if channel is None else [channel])


def check_channel_axis(value: Any) -> None:
    """Reject a `channel_axis` that is not an axis of one image in a batch."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is not None and not (is_integer and value in (1, 2, 3, -3, -2, -1)):
        raise ValueError(
            "channel_axis must be None, 1 for channels first, 2, or -1 for channels last; got "
            f"{value!r}. Axis 0 counts the images."
        )


def check_unambiguous_shape(shape: tuple[int, ...], fitted_channels: int | None) -> None:
    """Reject a shape that may not be (n, height, width[, channels]). The result ignores n."""
    if len(shape) == 4 and is_likely_channels_first(shape[1:], fitted_channels):
        raise ValueError(
            f"X has shape {shape}, which looks like channels first. If so, set channel_axis=1 "
            "or pass X.transpose(0, 2, 3, 1). If the channels are last, set channel_axis=-1."
        )
    if len(shape) == 3 and shape[2] in {1, *COLOR_CHANNEL_COUNTS, fitted_channels}:
        raise ValueError(
            f"X has shape {shape}, which may be one image with its channels last. If so, pass "
            "X[None]. If these are grey images, pass X[..., None] with channel_axis=-1."
        )


def is_likely_channels_first(image_shape: tuple[int, ...], fitted_channels: int | None) -> bool:
    """Return whether the last two axes have a more plausible aspect ratio than the first two."""
    first, middle, last = image_shape
    if last == fitted_channels != first or last <= min(first, max(COLOR_CHANNEL_COUNTS)):
        return False
    leading_ratio, trailing_ratio = (max(n, middle) / min(n, middle) for n in (first, last))
    return trailing_ratio < leading_ratio or (first < last and leading_ratio > 2)
