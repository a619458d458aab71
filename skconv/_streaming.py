"""Run a whole transformer on one batch of images at a time, to bound its memory."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from skconv._convolution import ConvolutionalFeatures
from skconv._engine.layers import transform_to_dense
from skconv._images.estimator import find_input_step, get_image_spec
from skconv._images.inputs import as_image_groups, pop_images
from skconv._images.validation import check_not_input, validate_images
from skconv._images.view import ImageGroups, ImageView
from skconv._pooling import BATCH_BYTES, EmptyImageError
from skconv._utils.atomic_writes import PathLike, open_atomic
from skconv._utils.base import Array
from skconv._utils.composition import get_input_steps

FIRST_BATCH_SIZE = 8  # images, whose features show the size of a row


def validate_model_input(model: Any, X: Any) -> ImageGroups:
    """Return views of `X` as the fitted `model` validates it, before batching hides its layout."""
    if (step := find_input_step(model)) is None:
        return as_image_groups(X)
    return validate_images(step, X, reset=False, spec=get_image_spec(model))[0]


def supports_views(transformer: Any) -> bool:
    """Return whether every step that reads the input of `transformer` is a convolution."""
    return {isinstance(step, ConvolutionalFeatures) for step in get_input_steps(transformer)} == {
        True
    }


def transform_views(transformer: Any, *image_groups: ImageView) -> Array:
    """Return the transformer's features of the images, one row for each.

    Only a transformer that `supports_views` takes several groups.
    """
    X: Any = image_groups
    if not supports_views(transformer):  # an array, in the layout that the user gave
        (images,) = image_groups
        shape = (len(images), -1) if images.input_ndim == 2 else images.shape[: images.input_ndim]
        X = images.read().reshape(shape)
    rows, n = transform_to_dense(transformer, X), sum(map(len, image_groups))
    if rows.ndim != 2 or len(rows) != n or rows.dtype.hasobject:
        raise ValueError(
            f"Expected a row of numbers for each of {n} images, got {rows.dtype} of shape "
            f"{rows.shape}. End with a pooler."
        )
    return rows


def transform_or_fill_nan(
    transformer: Any, images: ImageView, on_error: Callable[[str, Exception], None] | None = None
) -> Array:
    """Return the features of `images`, with a row of NaN for each that has no valid patch.

    With `on_error`, an image that is unreadable or invalid also gets NaN, and its name and its
    error are passed to that function.
    """
    caught_types = (EmptyImageError,) if on_error is None else (ValueError, OSError)

    def transform_range(start: int, stop: int) -> Iterator[tuple[slice, Array]]:
        try:
            rows = transform_views(transformer, images[start:stop])
        except caught_types as error:
            if on_error and stop - start == 1 and not isinstance(error, EmptyImageError):
                on_error(images.get_name(start), error)
        else:
            yield slice(start, stop), rows
            return
        if stop - start > 1:  # bisect, to find the images that fail
            yield from transform_range(start, (start + stop) // 2)
            yield from transform_range((start + stop) // 2, stop)

    results = list(transform_range(0, len(images)))
    if not results:
        return np.full((len(images), len(transformer.get_feature_names_out())), np.nan, np.float32)
    if len(first_rows := results[0][1]) == len(images):
        return first_rows
    output = np.full((len(images), first_rows.shape[1]), np.nan, np.result_type(first_rows, "f4"))
    for indices, rows in results:
        output[indices] = rows
    return output


def stream_rows(
    transformer: Any,
    image_groups: ImageGroups,
    compute: Callable[..., Array] = transform_views,
    copies: int = 1,
) -> Iterator[Array]:
    """Yield ``compute(transformer, *batch)`` for each batch of `image_groups`.

    `copies` is the number of copies of a batch's pixels and rows that `compute` holds.
    """
    is_lazy, byte_budget = supports_views(transformer), BATCH_BYTES // copies
    queue, batch_size, column_count = deque(image_groups), FIRST_BATCH_SIZE, None
    while queue:
        count = batch_size if is_lazy else min(batch_size, len(queue[0]))  # arrays have one shape
        batch = pop_images(queue, count, sys.maxsize if is_lazy and copies == 1 else byte_budget)
        rows = compute(transformer, *batch)
        column_count = column_count or rows.shape[1]
        if rows.shape[1] != column_count:
            raise ValueError(
                f"{batch[0].get_name(0)} has {rows.shape[1]} features, but those before it have "
                f"{column_count}. Pool images of different sizes with a grid."
            )
        batch_size = max(1, byte_budget // rows[0].nbytes)
        yield rows


def write_features(transformer: Any, X: Any, path: PathLike) -> None:
    """Write ``transformer.transform(X)`` to a ``.npy`` file, a batch of images at a time.

    The file appears only when it is complete, so a killed run or a full disk leaves an older
    file whole. Read it with ``np.load(path, mmap_mode="r")``.

    Parameters
    ----------
    transformer : fitted transformer
        One that gives a row for each image, such as ``recipe[:-1]``.
    X : images
        Anything that `ConvolutionalFeatures` takes.
    path : str or path
        The file to write.
    """
    if not hasattr(transformer, "transform"):
        raise ValueError("transformer has no transform. Of a whole recipe, pass recipe[:-1].")
    image_groups = validate_model_input(transformer, X)
    check_not_input(path, image_groups)
    write_rows(stream_rows(transformer, image_groups), sum(map(len, image_groups)), path)


def write_rows(batches: Iterable[Array], n: int, path: PathLike) -> None:
    """Write batches that have `n` rows in all to a ``.npy`` file."""
    with open_atomic(path) as file:
        for rows in batches:
            if not file.tell():
                header = np.lib.format.header_data_from_array_1_0(np.ascontiguousarray(rows))
                shape = n, rows.shape[1]
                np.lib.format.write_array_header_1_0(file, {**header, "shape": shape})
            file.write(np.ascontiguousarray(rows, header["descr"]).data)
