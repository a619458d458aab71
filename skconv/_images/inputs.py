"""Convert what users pass as images to `ImageView` objects."""

import dataclasses
import itertools
import math
import os
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils import gen_batches

from skconv._images.adapters import ArrayReader, ArraySource
from skconv._images.array_metadata import get_axis_names, read_array_metadata
from skconv._images.axes import CHANNELS_LAST, check_unambiguous_shape, resolve_axes
from skconv._images.missing import concatenate_masked
from skconv._images.source import ImageSource
from skconv._images.view import ImageGroups, ImageView
from skconv._utils.base import Array
from skconv._utils.threads import count_free_cores, map_in_threads
from skconv._utils.validation import check_number

COPY_BYTES = 2**22  # per task of a parallel copy: whole huge pages, in under a millisecond


def as_image_groups(
    X: Any, image_shape: Any = None, *, channel_axis: int | None = None, snapshot: bool = False
) -> ImageGroups:
    """Return views of the images `X`. With `snapshot`, a writeable array in memory is copied."""
    if is_image_view(X):
        return (X,) if isinstance(X, ImageView) else X
    if type(X) is not np.ndarray:
        X = _convert_container(X)
    if isinstance(X, list | tuple) or (isinstance(X, np.ndarray) and X.dtype == object):
        return _convert_list(list(X), image_shape, channel_axis)
    return (as_image_view(X, image_shape, channel_axis, snapshot=snapshot),)


def is_image_view(X: Any) -> bool:
    """Return whether `X` is an `ImageView` or a tuple of them."""
    return isinstance(X[0] if isinstance(X, tuple) and X else X, ImageView)


def is_one_file(X: Any) -> bool:
    """Return whether `X` is an `ImageSource` of one image, which stands for that image."""
    return isinstance(X, ImageSource) and len(X) == 1


def check_layout(image_groups: ImageGroups, fitted_channels: int | None = None) -> None:
    """Reject arrays whose axes are neither stated nor clear from their shape."""
    for images in image_groups:
        if not images.has_stated_axes:
            check_unambiguous_shape(images.shape[: images.input_ndim], fitted_channels)


def as_image_view(
    X: Any,
    image_shape: Any,
    channel_axis: int | None,
    *,
    snapshot: bool = False,
    is_single: bool = False,
) -> ImageView:
    """Return a view of an array of any library. If `is_single`, it has no image axis."""
    if isinstance(X, ImageSource):
        _check_shape_and_dtype(X.shape, X.dtype, image_shape)
        _resolve_image_shape(X.shape, image_shape)
        return ImageView.from_data(X, has_stated_axes=True)
    reader = None if isinstance(X, np.ndarray) else ArrayReader(X)
    shape, dtype = (X.shape, X.dtype) if reader is None else reader.get_shape_and_dtype()
    names = None if reader is None else get_axis_names(X)
    if is_single:
        shape, names = (1, *shape), names and ("image", *names)
    _check_shape_and_dtype(shape, dtype, image_shape)
    stated_axes = resolve_axes(len(shape), names, channel_axis)
    order = (stated_axes or CHANNELS_LAST)[: len(shape)]
    item_shape = _resolve_image_shape(tuple(shape[axis] for axis in order), image_shape)
    array_axes = tuple(axis - is_single for axis in order[1:])
    metadata = None if type(X) is np.ndarray else read_array_metadata(X, array_axes, item_shape)
    if reader is None:
        data = (X[None] if is_single else X).transpose(order).reshape(-1, *item_shape)
        if snapshot and data.flags.writeable and not isinstance(data, np.memmap):
            data = _copy_in_threads(data)
    else:
        assert metadata is not None
        axes = None if is_single else order[0], *array_axes
        data = ArraySource(reader, axes, (shape[order[0]], *item_shape), dtype, metadata)
    return ImageView.from_data(
        data,
        metadata=metadata,
        input_ndim=len(shape),
        input_axes=stated_axes or CHANNELS_LAST,
        has_stated_axes=bool(stated_axes or image_shape or (is_single and len(shape) == 3)),
    )


def _convert_container(X: Any) -> Any:
    """Return `X` as an array, an `ImageSource` or a list."""
    if scipy.sparse.issparse(X):
        raise TypeError("Images must be dense, but got a sparse matrix. Use X.toarray().")
    if not hasattr(X, "shape") and (hasattr(X, "keys") or not hasattr(X, "__len__")):
        if hasattr(X, "keys") or not hasattr(X, "__array__"):
            raise ValueError(f"Expected an array or a list of images, got {type(X).__name__}.")
        return np.asarray(X)
    if isinstance(X, str | os.PathLike):
        return [X]
    if hasattr(X, "to_numpy") and len(X.shape) <= 2:  # flat rows, or a series of images
        return np.array(X.to_numpy())
    return np.asarray(X) if isinstance(X, np.matrix) else X


def _copy_in_threads(X: Array) -> Array:
    """Copy `X` on all free cores: the copy takes as long as a convolution of few filters."""
    if X.nbytes < COPY_BYTES or type(X) is not np.ndarray:
        return X.copy(order="C")
    copy = np.empty(X.shape, X.dtype)
    target, source = (copy[0], X[0]) if len(X) == 1 else (copy, X)
    batches = gen_batches(len(source), max(1, COPY_BYTES // source[0].nbytes))
    list(map_in_threads(lambda b: np.copyto(target[b], source[b]), batches, count_free_cores()))
    return copy


def _convert_list(items: list[Any], image_shape: Any, channel_axis: int | None) -> ImageGroups:
    image_groups, start = [], 0
    for images in _iter_list_views(items, image_shape, channel_axis):
        ranges = range(start, start + len(images)), *images.ranges[1:]
        image_groups.append(dataclasses.replace(images, ranges=ranges, origin=(start, 0, 0)))
        if images.shape[3] != image_groups[0].shape[3]:
            check_layout((image_groups[0], images))
            raise ValueError(
                f"Image {start} has shape {images.shape[1:]} and image 0 has "
                f"{image_groups[0].shape[1:]}. All must have the same channels."
            )
        start += len(images)
    return tuple(image_groups) or (as_image_view(np.empty((0, 1, 1)), None, None),)


def _iter_list_views(items: list[Any], image_shape: Any, channel_axis: Any) -> Iterator[ImageView]:
    """Yield views of `items`. Adjacent arrays in memory of one shape and dtype are stacked."""

    def get_stacking_key(item: Any) -> Any:
        is_plain = type(item) in (np.ndarray, np.ma.MaskedArray)
        return is_plain and (item.shape, item.dtype)

    arrays = map(_convert_list_item, items, itertools.count())
    for key, group in itertools.groupby(arrays, get_stacking_key):
        if not key:
            yield from (as_image_view(x, image_shape, channel_axis, is_single=True) for x in group)
            continue
        members = list(group)
        stack = concatenate_masked([array[None] for array in members])
        stack = stack.astype(np.float64) if stack.dtype == object else stack
        if isinstance(stack, np.ma.MaskedArray):
            stack.fill_value = next(filter(np.ma.is_masked, members)).fill_value
        images = as_image_view(stack, image_shape, channel_axis)
        yield dataclasses.replace(images, has_stated_axes=images.has_stated_axes or stack.ndim == 3)


def _convert_list_item(item: Any, index: int) -> Any:
    """Return one image of a list as an array of any library, or as an `ImageSource`."""
    if isinstance(item, str | os.PathLike):
        raise ValueError(
            "Expected images, got file names or text. Read files with skconv.datasets.ImageFiles "
            "or skconv.datasets.load_image_folder. In a data frame, give each row an ImageFiles."
        )
    if item is None:
        raise ValueError(f"Image {index} is None.")
    if hasattr(item, "getpalette") and item.mode in ("P", "PA"):
        raise ValueError("A Pillow image holds indices into a palette. Use image.convert('RGB').")
    is_lazy = is_one_file(item) or (hasattr(item, "chunks") and item.shape)
    return item if is_lazy else np.asanyarray(item)


def _check_shape_and_dtype(shape: tuple[int, ...], dtype: np.dtype[Any], image_shape: Any) -> None:
    if any(map(math.isnan, shape)):
        raise ValueError(f"X has the unknown shape {shape}. Call X.compute_chunk_sizes() first.")
    if dtype.kind == "c":
        raise ValueError("Complex data not supported. Pass its parts as two channels.")
    if dtype.kind not in "buif":
        raise ValueError(f"Pixels must be real numbers, but have dtype {dtype}.")
    if len(shape) > 1 and 0 in shape:
        noun = "sample(s)" if shape[0] == 0 else "feature(s)"
        raise ValueError(f"Found 0 {noun} (shape={shape}) while a minimum of 1 is required.")
    if len(shape) not in (2, 3, 4) or (len(shape) == 2 and image_shape is None):
        raise ValueError(
            f"Expected images of shape (n, height, width[, channels]), got {shape}. Reshape your "
            "data: pass one image as X[None], and flat rows as X.reshape(-1, height, width, "
            "channels). ConvolutionalFeatures also takes flat rows, given their image_shape."
        )


def _resolve_image_shape(shape: tuple[int, ...], image_shape: Any) -> tuple[int, int, int]:
    """Return (height, width, channels) of one image in an array of `shape`."""
    actual = (*shape[1:], 1)[:3]
    if image_shape is None:
        return actual  # type: ignore[return-value]
    if not isinstance(image_shape, tuple | list) or len(image_shape) not in (2, 3):
        raise ValueError(f"image_shape must be (height, width[, channels]); got {image_shape!r}.")
    expected, value_count = [*image_shape, 1][:3], math.prod(shape[1:])
    if -1 in expected:
        expected[expected.index(-1)] = max(1, value_count // max(1, -math.prod(expected)))
    for length in expected:
        check_number(length, "image_shape", 1, integer=True)
    if math.prod(expected) != value_count or (len(shape) > 2 and tuple(expected) != actual):
        raise ValueError(f"image_shape is {tuple(image_shape)}, but each image has {shape[1:]}.")
    return int(expected[0]), int(expected[1]), int(expected[2])


def pop_images(queue: deque[ImageView], count: int, max_bytes: int = sys.maxsize) -> ImageGroups:
    """Remove the first image from `queue`, and further ones up to `count` and `max_bytes`."""
    batch: list[ImageView] = []
    while queue:
        n = min(len(queue[0]), count, max_bytes // queue[0].image_bytes)
        if batch and n < 1:
            break
        images, n = queue.popleft(), max(1, n)
        batch.append(images[:n])
        if n < len(images):
            queue.appendleft(images[n:])
        count, max_bytes = count - n, max_bytes - n * images.image_bytes
    return tuple(batch)
