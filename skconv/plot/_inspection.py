"""Find the convolutions of a fitted model, and read an image with their input settings."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.pipeline import FeatureUnion
from sklearn.utils.validation import check_is_fitted

from skconv._convolution import ConvolutionalFeatures
from skconv._images.inputs import as_image_groups, is_one_file
from skconv._images.missing import check_finite, find_missing
from skconv._invariant import InvariantFeatures
from skconv._multilayer import LayerFeatures
from skconv._pooling import Pooler
from skconv._reduction import ChannelReducer
from skconv._streaming import validate_model_input
from skconv._tiles import TileFeatures
from skconv._utils.base import Array
from skconv._utils.composition import StepContext, flatten_steps, get_fitted_steps, iter_steps
from skconv._utils.validation import check_number


def find_convolutions(model: Any) -> list[StepContext]:
    """Return the convolutions of a fitted model."""
    check_is_fitted(model)
    return [
        context for context in iter_steps(model) if isinstance(context.step, ConvolutionalFeatures)
    ]


def get_convolution(model: Any, layer: int = 0) -> StepContext:
    """Return the convolution with index `layer`, not counting channel reductions."""
    contexts = [
        context for context in find_convolutions(model) if not _is_channel_reduction(context)
    ]
    if not contexts:
        raise ValueError(f"Expected a model with a ConvolutionalFeatures step, got {model!r}.")
    check_number(layer, "layer", 0, len(contexts), integer=True)
    return contexts[layer]


def _is_channel_reduction(context: StepContext) -> bool:
    """Return whether a convolution only rescales the bands, or reduces channels between layers."""
    if context.step.encoder is not None and not flatten_steps(context.step.encoder):
        return context.step.patch_size_ == (1, 1)
    return bool(context.before) and isinstance(context.step.encoder, ChannelReducer)


def has_global_pooling(model: Any) -> bool:
    """Return whether all of a model's features are pooled over the whole image."""
    return set(_iter_final_grids(model)) == {(1, 1)}


def _iter_final_grids(model: Any) -> Iterator[tuple[int, ...]]:
    """Yield the rows and columns of the regions over which each block of features is pooled."""
    for step in get_fitted_steps(model):
        if isinstance(step, Pooler) and step.flatten:
            yield getattr(step, "output_shape_", ())[:2]
        elif isinstance(step, TileFeatures):
            yield 1, 1
        elif isinstance(step, LayerFeatures):
            yield from (pooler.output_shape_[:2] for pooler in step.poolers_)
        elif isinstance(step, InvariantFeatures):
            yield from _iter_final_grids(step.transformer_)
        elif isinstance(step, FeatureUnion):
            for _, branch in step.transformer_list:
                yield from _iter_final_grids(branch)


def check_one_image(image: Any) -> None:
    """Raise unless `image` is one image: an array, or an `ImageFiles` of length 1."""
    if np.ndim(image) not in (2, 3) and not is_one_file(image):
        raise ValueError(f"Expected one image, such as X[0], but got shape {np.shape(image)}.")


def read_image(model: Any, image: Any) -> Array:
    """Return one image as (height, width, channels) in the model's units, with a mask."""
    first = _get_input_convolution(model)
    if np.ndim(image) != 1 or first.image_shape is None:
        check_one_image(image)
    views = as_image_groups([image], first.image_shape, channel_axis=first.channel_axis)
    (images,) = validate_model_input(model, views)
    pixels, missing = find_missing(images.read(), first.nodata)
    check_finite(pixels, missing, images)
    return np.ma.masked_array(pixels, False if missing is None else missing)[0]


def to_input_layout(model: Any, image: Any, copies: Array) -> Array:
    """Convert a batch of `copies` from the layout of `read_image` to that of `image`."""
    copies = copies if np.ma.is_masked(copies) else np.ma.getdata(copies)
    if np.ndim(image) < 3:  # grey, or a flat row
        return copies.reshape(-1, *np.shape(image))
    return np.moveaxis(copies, -1, _get_input_convolution(model).channel_axis or -1)


def _get_input_convolution(model: Any) -> ConvolutionalFeatures:
    """Return the convolution that defines the input layout, or one with default settings."""
    return next((context.step for context in find_convolutions(model)), ConvolutionalFeatures())
