"""The one entry point through which estimators take images."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data

from skconv._images.geometry import compute_pixel_size
from skconv._images.inputs import as_image_groups, check_layout, is_image_view
from skconv._images.source import ImageSource
from skconv._images.spec import IDENTITY_SCALING, ImageMetadata, ImageSpec, ReadOptions
from skconv._images.values import ValueCheck, measure_value_range
from skconv._images.view import ImageGroups, ImageView
from skconv._utils.atomic_writes import PathLike, is_same_file_as_any
from skconv._utils.errors import InputError
from skconv._utils.validation import check_nodata, check_option

MAX_SCANNED_IMAGES = 10_000  # of a source outside memory, so that a fit reads a bounded part
SCANNED_RANGES = 64  # of consecutive images, so that a chunked store decompresses few chunks


def validate_images(
    estimator: Any, X: Any, *, reset: bool, spec: ImageSpec | None = None, snapshot: bool = False
) -> tuple[ImageGroups, ImageSpec]:
    """Return views of `X` in the units of the training images, and the spec of those images.

    With `reset`, `X` holds the training images, and the caller stores the spec once its fit has
    succeeded. Otherwise `X` is compared with `spec`, by default the `image_spec_` of `estimator`.
    An image outside memory is checked when it is read. With `snapshot`, an array is copied.
    """
    check_nodata(estimator.nodata)
    check_option(estimator.check_values, "check_values", (True, False))
    image_groups = as_image_groups(
        X,
        getattr(estimator, "image_shape", None),
        channel_axis=estimator.channel_axis,
        snapshot=snapshot,
    )
    if not reset:
        spec = spec or estimator.image_spec_ or ImageSpec({})
    if not is_image_view(X):
        check_layout(image_groups, spec.options.get("channels") if spec else None)
        _check_columns(estimator, X, image_groups[0], reset=reset)
    image_groups = tuple(images.with_nodata(estimator.nodata) for images in image_groups)
    spec = spec or _describe_images(image_groups)
    # The training images may be resized by any factors, but must have the same bands.
    applied_spec = dataclasses.replace(spec.to_scene_spec(), pixel_size=None) if reset else spec
    checks_units = not reset and getattr(estimator, "rescale", "auto") == "auto"
    if not estimator.check_values:
        applied_spec = applied_spec.with_checks_disabled()
    elif not checks_units:
        applied_spec = dataclasses.replace(applied_spec, value_range=None)
    image_groups = tuple(_apply_spec(images, applied_spec) for images in image_groups)
    if reset:
        scanned = image_groups
        if all(images.dtype == np.uint8 for images in image_groups):  # bytes accept any bytes
            scanned = _select_images(image_groups, SCANNED_RANGES)
        elif not all(images.in_memory for images in image_groups):
            scanned = _select_images(image_groups, MAX_SCANNED_IMAGES)
        value_range = measure_value_range(scanned, estimator.nodata, spec.options["dtype"])
        spec = dataclasses.replace(spec, value_range=value_range)
    checked_range = spec.value_range if estimator.check_values else None
    check = ValueCheck(estimator.nodata, checked_range, checks_units)
    return tuple(g if g.is_validated else check.apply_to(g) for g in image_groups), spec


def _apply_spec(images: ImageView, spec: ImageSpec) -> ImageView:
    if images.is_validated or not isinstance(images.data, ImageSource):
        return images
    try:
        return dataclasses.replace(images, data=images.data.with_spec(spec))
    except InputError as error:
        raise InputError(f"{images.get_name(0)}: ", error) from None


def _check_columns(estimator: Any, X: Any, images: ImageView, *, reset: bool) -> None:
    """Record or check the number and the names of the columns, which only flat rows have."""
    if reset:
        for name in ("n_features_in_", "feature_names_in_"):
            vars(estimator).pop(name, None)
    if images.input_ndim == 2:
        table = X if hasattr(X, "columns") else np.broadcast_to(0, images.input_shape)
        validate_data(estimator, table, reset=reset, skip_check_array=True)


def _select_images(image_groups: ImageGroups, max_count: int) -> ImageGroups:
    """Return all images, or about `max_count` of them in evenly spaced ranges."""
    total = sum(map(len, image_groups))
    if total <= max_count:
        return image_groups
    starts = np.arange(SCANNED_RANGES) * total // SCANNED_RANGES
    offsets = np.cumsum([0, *map(len, image_groups)])
    bounds = np.column_stack([starts, starts + max_count // SCANNED_RANGES])
    return tuple(
        image_groups[index][max(0, start - offsets[index]) : stop - offsets[index]]
        for start, stop in bounds.tolist()
        for index in range(offsets.searchsorted(start, "right") - 1, offsets.searchsorted(stop))
    )


def _iter_metadata(image_groups: ImageGroups) -> Iterator[tuple[ImageMetadata, Any]]:
    """Yield the metadata of each file, and once for each array, with the size that is read."""
    for images in _select_images(image_groups, MAX_SCANNED_IMAGES):
        count = len(images) if getattr(images.data, "form", None) else 1
        yield from ((images.get_metadata(index), images.shape[1:3]) for index in range(count))


def _describe_images(image_groups: ImageGroups) -> ImageSpec:
    """Return the spec of training images, without their value range."""
    all_metadata, sizes = zip(*_iter_metadata(image_groups), strict=True)
    options: Any = find_declared_options(all_metadata)
    for images in reversed(image_groups):
        options |= getattr(images.data, "form", None) or {}
    distinct_sizes = {images.shape[1:3] for images in image_groups}
    options = {"size": None, "channels": image_groups[0].shape[3], "dtype": None} | options
    options["size"] = distinct_sizes.pop() if len(distinct_sizes) == 1 else None
    options["dtype"] = np.result_type(*{images.dtype for images in image_groups}).name

    pixel_sizes = np.array(
        [
            (pixel_size, pixel_size * math.sqrt(math.prod(metadata.size) / math.prod(size)))
            for metadata, size in zip(all_metadata, sizes, strict=True)
            if (pixel_size := compute_pixel_size(metadata))
        ]
    )
    ranges: Any = [(min(each), max(each)) for each in pixel_sizes.T.tolist()] or [None, None]
    file_sizes = [metadata.size for metadata in all_metadata if metadata.bits]
    median_size: Any = file_sizes and np.median(file_sizes, axis=0).round().astype(int).tolist()
    nodata_counts = Counter(repr(metadata.nodata) for metadata in all_metadata)  # NaN is unequal
    declarations = (metadata.nodata for metadata in all_metadata if metadata.nodata)
    return ImageSpec(
        options,
        file_size=tuple(median_size) or None,
        channel_axes=next(filter(None, (each.channel_axes for each in all_metadata)), None),
        file_pixel_size=ranges[0],
        pixel_size=ranges[1],
        nodata=max(declarations, key=lambda values: nodata_counts[repr(values)], default=()),
        is_nodata_shared=len(nodata_counts) == 1,
    )


def find_declared_options(all_metadata: Iterable[ImageMetadata]) -> ReadOptions:
    """Return the first scaling and the first band names that any image declares."""
    options: ReadOptions = {}
    for metadata in all_metadata:
        if any(pair != IDENTITY_SCALING for pair in metadata.scaling or ()):
            options.setdefault("scaling", metadata.scaling or [])
        if metadata.band_names:
            options.setdefault("band_names", metadata.band_names)
    return options


def check_not_input(output: PathLike, image_groups: ImageGroups) -> None:
    """Reject an `output` that is one of the files that hold the images."""
    paths = itertools.chain.from_iterable(images.iter_paths() for images in image_groups)
    if is_same_file_as_any(output, paths):
        raise ValueError(f"{output} holds the images themselves. Write to another file.")
