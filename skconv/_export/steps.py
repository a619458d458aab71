"""Convert each transformer to graph nodes. Values between steps have scikit-learn's layout."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.pipeline import FeatureUnion
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from skconv._convolution import ConvolutionalFeatures
from skconv._engine.layers import FusedConvolution, Shape
from skconv._export.graph import Tensor, concatenate_channels
from skconv._export.regions import compute_region_means, pool_regions
from skconv._export.tiles import convert_layer_statistics, convert_whitening
from skconv._heads import FeatureScaler
from skconv._images.missing import matches_nodata
from skconv._invariant import InvariantFeatures
from skconv._kernels.rules import ACTIVATIONS
from skconv._kernels.symmetry import SYMMETRIES
from skconv._multilayer import LayerFeatures, find_layer_ends
from skconv._patches.folding import AFFINE
from skconv._pooling import MaxPooler, MeanPooler, Pooler, StatisticsPooler
from skconv._streaming import validate_model_input
from skconv._tiles import TileFeatures
from skconv._tiles.network import iter_layer_maps
from skconv._utils.composition import flatten_steps, get_fitted_steps

CHANNELS_FIRST, CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)  # runtimes cancel inverse pairs


class StepOutput(NamedTuple):
    """The output of one step, and the input of the next."""

    tensor: Tensor
    shape: tuple[int, ...]  # of one item
    encoded: bool = False  # true for a convolution's maps, which cannot contain nodata values
    missing: Any = None  # (n, 1, rows, columns): positions that depend on missing pixels


def make_export_error(step: Any, reason: str) -> ValueError:
    """Return the error for a step that cannot be exported."""
    return ValueError(f"Cannot export the step {type(step).__name__} to ONNX: {reason}")


def convert_steps(steps: list[Any], value: StepOutput) -> StepOutput:
    """Add the nodes that apply the fitted transformers `steps` to `value`."""
    for step in steps:
        if type(step) is FunctionTransformer and step.func is None:  # a fitted "passthrough"
            continue
        if type(step) not in CONVERTERS:  # exact types: a subclass may override `transform`
            supported_names = ", ".join(sorted(step_type.__name__ for step_type in CONVERTERS))
            raise make_export_error(
                step, f"the transformers that can be exported are {supported_names}."
            )
        value = CONVERTERS[type(step)](step, value)
    return value


def to_feature_matrix(step: Any, value: StepOutput) -> Tensor:
    """Return `value` as float64 rows, after checking their length against `step`."""
    if value.shape != (step.n_features_in_,):
        raise make_export_error(
            step,
            f"it was fitted on {step.n_features_in_} features, but its input has shape "
            f"{value.shape}. Export for images of the training shape.",
        )
    return value.tensor.astype(np.float64)


def _as_images(value: StepOutput, step: Any) -> tuple[Tensor, Shape]:
    if len(value.shape) == 3:  # not compared with `image_shape`, because it may be transposed
        return value.tensor, value.shape
    shape = validate_model_input(step, np.broadcast_to(0, (1, *value.shape)))[0].shape[1:]
    return value.tensor.reshape_items(*shape), shape


def _convert_convolution(step: ConvolutionalFeatures, value: StepOutput) -> StepOutput:
    layer = step.get_layer()
    if not isinstance(layer, FusedConvolution):
        if hasattr(step, "filters_"):
            raise make_export_error(step, "runtimes convolve in float32 only. Set dtype='float32'.")
        step_names = ", ".join(
            type(encoder_step).__name__ for encoder_step in flatten_steps(step.encoder_)
        )
        raise make_export_error(
            step, f"its encoder ({step_names}) does not fold into a bank of filters."
        )
    images, shape = _as_images(value, step)
    map_shape, bank = layer.map_shape(shape), layer.bank

    pixels64: Any = images.astype(np.float64)
    pixels, missing = (pixels64 - layer.zero) * layer.scale, value.missing
    # A graph has no mask input, so it detects missing pixels by the training fill values.
    declared = step.image_spec_.nodata if step.image_spec_ else ()
    fills = np.unique([x for x in (layer.nodata, *declared) if x is not None])
    if len(fills) and not value.encoded:
        fill_masks = (matches_nodata(pixels64, fill, images.dtype) for fill in fills)
        fill_mask = functools.reduce(np.bitwise_or, fill_masks)
        pixels = pixels.replace(fill_mask, -layer.offset)
        missing = fill_mask.astype(np.float32).apply_operator("ReduceMax", [3])
        missing = missing.transpose(*CHANNELS_FIRST)
    pixels = pixels.astype(np.float32).transpose(*CHANNELS_FIRST)  # rounded only at the end
    lengths = []
    for axis, sliding in enumerate(layer.sliding):
        field = sliding.find_receptive_field(range(map_shape[axis]), shape[axis])
        index = np.pad(field.pixels, field.reflected, "reflect")[field.crop]
        if not np.array_equal(index, range(shape[axis])):
            pixels = pixels.apply_operator("Gather", index, axis=2 + axis)
            missing = missing and missing.apply_operator("Gather", index, axis=2 + axis)
        lengths.append(len(index))
    if missing is not None:
        window = {"kernel_shape": layer.patch, "strides": layer.stride}
        missing = missing.astype(np.float32).apply_operator("MaxPool", **window) > 0

    z = pixels.apply_operator("Conv", bank.filters.transpose(CHANNELS_FIRST), strides=layer.stride)
    if bank.floor is not None:
        z = z * _compute_inverse_contrast(pixels, layer, map_shape, lengths)
    shift = (bank.bias - bank.threshold)[:, None, None]
    outputs = concatenate_channels(ACTIVATIONS[bank.activation](z + shift, bank.threshold))
    return StepOutput(outputs.transpose(*CHANNELS_LAST), map_shape, encoded=True, missing=missing)


def _compute_inverse_contrast(
    pixels: Tensor, layer: FusedConvolution, map_shape: Shape, lengths: list[int]
) -> Tensor:
    """Return the inverse of each patch's contrast, (n, 1, rows, columns)."""
    patch_spans = [
        np.arange(count)[:, None] * sliding.stride + [0, sliding.patch]
        for count, sliding in zip(map_shape[:2], layer.sliding, strict=True)
    ]
    # float32 would cancel in E[x^2] - E[x]^2.
    pixels64 = pixels.astype(np.float64)
    variance = compute_region_means(
        (pixels64 * pixels64).apply_operator("ReduceMean", [1]), patch_spans, lengths
    )
    if layer.bank.centers:
        mean = compute_region_means(
            pixels64.apply_operator("ReduceMean", [1]), patch_spans, lengths
        )
        variance = variance - mean * mean
    variance = variance + layer.bank.floor
    return (1 / np.sqrt(variance)).replace(~(variance > 0), 0).astype(np.float32)


def _convert_pooler(step: Pooler, value: StepOutput) -> StepOutput:
    maps, (height, width, channels) = _as_images(value, step)
    pooling = step.build_pooling()
    spans = pooling.compute_spans((height, width))
    shape = len(spans[0]), len(spans[1]), channels * len(pooling.statistics)
    if step.flatten and shape != getattr(step, "output_shape_", shape):
        raise make_export_error(
            step,
            f"it was fitted to pool to {step.output_shape_}, but these images pool to {shape}. "
            "Export for images of the training shape.",
        )
    planes = maps.astype(np.float32).transpose(*CHANNELS_FIRST)
    pooled, empty_mask = pool_regions(
        planes, value.missing, pooling.statistics, spans, (height, width)
    )
    if pooling.power != 1:
        pooled = np.sign(pooled) * abs(pooled) ** pooling.power
    if not step.flatten:
        return StepOutput(pooled.transpose(*CHANNELS_LAST), shape, value.encoded, empty_mask)
    if empty_mask is not None:  # fill with the mean of the other regions, or NaN if there are none
        empty_indicator = empty_mask.astype(np.float32)
        pooled = pooled + empty_indicator * pooled.apply_operator("ReduceSum", [2, 3]) / (
            1 - empty_indicator
        ).apply_operator("ReduceSum", [2, 3])
    size = math.prod(shape)
    return StepOutput(pooled.transpose(*CHANNELS_LAST).reshape_items(size), (size,))


def _convert_layer_features(step: LayerFeatures, value: StepOutput) -> StepOutput:
    steps, poolers, columns = flatten_steps(step.layers_), iter(step.poolers_), []
    for layer, is_layer_end in zip(steps, find_layer_ends(steps), strict=True):
        value = convert_steps([layer], value)
        if is_layer_end:
            columns.append(convert_steps([next(poolers)], value))
    return _concatenate_features(columns)


def _convert_tile_features(step: TileFeatures, value: StepOutput) -> StepOutput:
    blocks = []
    layer_maps = iter_layer_maps(step.network_, value, lambda layer, x: convert_steps([layer], x))
    for maps, orbit_size in layer_maps:
        planes = maps.tensor.transpose(*CHANNELS_FIRST)
        blocks += convert_layer_statistics(planes, maps.missing, maps.shape, orbit_size)
    return StepOutput(convert_whitening(step, blocks), step.mean_.shape)


def _convert_invariant_features(step: InvariantFeatures, value: StepOutput) -> StepOutput:
    images, shape = _as_images(value, step)
    features = []
    for *flips, transpose in SYMMETRIES[step.symmetry]:
        flipped = images
        for axis in np.flatnonzero(flips).tolist():
            flipped = flipped.apply_operator("Gather", np.arange(shape[axis])[::-1], axis=axis + 1)
        view = StepOutput(flipped, shape)
        if transpose:
            view = StepOutput(flipped.transpose(0, 2, 1, 3), (shape[1], shape[0], shape[2]))
        features.append(convert_steps(get_fitted_steps(step.transformer_), view))
    pooled = step.reduce_views([rows.tensor for rows in features])
    return _concatenate_features([StepOutput(tensor, features[0].shape) for tensor in pooled])


def _concatenate_features(columns: list[StepOutput]) -> StepOutput:
    rows = concatenate_channels(block.tensor.astype(np.float32) for block in columns)
    return StepOutput(rows, (sum(block.shape[0] for block in columns),))


def _convert_feature_union(step: FeatureUnion, value: StepOutput) -> StepOutput:
    columns = []
    for name, branch in step.transformer_list:
        if branch != "drop":
            rows, shape, *_ = convert_steps(get_fitted_steps(branch), value)
            if len(shape) != 1:
                raise make_export_error(
                    step, f"its branch {name!r} outputs feature maps. End it with a pooler."
                )
            weight = (step.transformer_weights or {}).get(name, 1)
            columns.append(StepOutput(rows.astype(np.float32) * weight, shape))
    return _concatenate_features(columns)


def _convert_affine_step(step: Any, value: StepOutput) -> StepOutput:
    mean, matrix = AFFINE[StandardScaler if type(step) is FeatureScaler else type(step)](step)
    centered = to_feature_matrix(step, value) - mean
    rows = centered * matrix if matrix.ndim == 1 else centered @ matrix
    return StepOutput(rows.astype(np.float32), matrix.shape[-1:])


CONVERTERS: dict[type, Callable[[Any, StepOutput], StepOutput]] = {
    ConvolutionalFeatures: _convert_convolution,
    MeanPooler: _convert_pooler,
    MaxPooler: _convert_pooler,
    StatisticsPooler: _convert_pooler,
    LayerFeatures: _convert_layer_features,
    InvariantFeatures: _convert_invariant_features,
    TileFeatures: _convert_tile_features,
    FeatureUnion: _convert_feature_union,
    **dict.fromkeys([FeatureScaler, *AFFINE], _convert_affine_step),
}
