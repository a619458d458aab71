"""The layers of `TileFeatures`: a tree of pipelines, and its traversal."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sklearn.pipeline import FeatureUnion, Pipeline

from skconv._convolution import ConvolutionalFeatures
from skconv._kernels.symmetry import SYMMETRIES
from skconv._normalizer import PatchNormalizer
from skconv._pooling import MeanPooler
from skconv._reduction import ChannelReducer
from skconv._threshold import ThresholdEncoder
from skconv._utils.composition import get_input_steps
from skconv._whitening import ZCAWhitener


class LayerSpec(NamedTuple):
    """The settings of one convolution and its pooler."""

    filter_ratio: float  # relative to `n_filters`
    patch_size: int | None  # None is the estimator's `patch_size`
    grid: int  # gives the next layer maps of one size, whatever the size of the image
    epsilon: float  # of the whitening
    threshold: float = 0.3
    two_sided: bool = False
    normalizer: PatchNormalizer | None = None


def _make_upper_spec(filter_ratio: float, grid: int) -> LayerSpec:
    return LayerSpec(
        filter_ratio, 2, grid, 0.05, 0.2, normalizer=PatchNormalizer(False, epsilon=0.5)
    )


# Only the first layer of "texture" removes brightness and contrast.
FULL_RESOLUTION_BRANCHES = {
    "texture": [
        LayerSpec(3 / 16, None, 32, 0.02, normalizer=PatchNormalizer(epsilon=0.3)),
        _make_upper_spec(1 / 2, 15),
        _make_upper_spec(3 / 4, 7),
        _make_upper_spec(5 / 4, 3),
    ],
    "edges": [
        LayerSpec(3 / 32, 3, 24, 3e-4, two_sided=True),
        _make_upper_spec(1 / 2, 11),
        _make_upper_spec(1, 5),
    ],
    "colour": [LayerSpec(1 / 16, 1, 16, 1e-3, two_sided=True), LayerSpec(1 / 2, 2, 7, 1e-3, 0.2)],
}
THUMBNAIL_LAYERS = [LayerSpec(3 / 8, 5, 7, 3e-4, two_sided=True)]
THUMBNAIL_SIZE = 22
POOL_OVERLAP = 0.3
MIN_FILTERS = 4
MAX_BANDS = 16  # more are projected on this many principal axes; whitening is cubic in the bands


def build_network(parameters: dict[str, Any], band_count: int) -> Pipeline:
    """Return the unfitted layers for the `parameters` of a `TileFeatures`."""
    shared = {name: parameters[name] for name in ("n_patches", "device", "n_jobs", "random_state")}
    # The filter ratios suit RGB. Patches of more bands hold more distinct patterns.
    first_layer_factor = math.sqrt(max(1, min(band_count, MAX_BANDS) / 3))

    def make_projection(encoder: Any) -> ConvolutionalFeatures:
        return ConvolutionalFeatures(encoder, patch_size=1, **shared)

    def make_branch(specs: list[LayerSpec]) -> Pipeline:
        steps: list[tuple[str, Any]] = []
        for index, spec in enumerate(specs, 1):
            patch_size = spec.patch_size or parameters["patch_size"]
            n_filters = parameters["n_filters"] * (first_layer_factor if index == 1 else 1)
            convolution = ConvolutionalFeatures(
                _make_encoder(spec, n_filters, parameters["max_iter"]),
                patch_size=patch_size,
                symmetry=None if spec.patch_size == 1 else parameters["symmetry"],
                **shared,
            )
            pooler = MeanPooler(grid=spec.grid, overlap=POOL_OVERLAP, power=0.5, flatten=False)
            steps += [(f"conv{index}", convolution), (f"pool{index}", pooler)]
        return Pipeline(steps)

    branches = [(name, make_branch(specs)) for name, specs in FULL_RESOLUTION_BRANCHES.items()]
    thumbnail = [
        ("rescale", make_projection(Pipeline([("identity", "passthrough")]))),
        ("resize", MeanPooler(grid=THUMBNAIL_SIZE, flatten=False)),
        *make_branch(THUMBNAIL_LAYERS).steps,
    ]
    network = Pipeline([("branches", FeatureUnion([*branches, ("shapes", Pipeline(thumbnail))]))])
    if band_count > MAX_BANDS:
        network.steps.insert(0, ("reduce", make_projection(ChannelReducer(MAX_BANDS))))
    input_options = "nodata", "check_values", "image_shape", "channel_axis"
    for convolution in get_input_steps(network):
        convolution.set_params(**{name: parameters[name] for name in input_options})
    return network


def _make_encoder(spec: LayerSpec, n_filters: float, max_iter: int) -> Pipeline:
    filter_count = max(MIN_FILTERS, round(spec.filter_ratio * n_filters))
    threshold = ThresholdEncoder(
        filter_count, threshold=spec.threshold, two_sided=spec.two_sided, max_iter=max_iter
    )
    steps = [("zca", ZCAWhitener(spec.epsilon)), ("threshold", threshold)]
    return Pipeline([("normalize", spec.normalizer), *steps] if spec.normalizer else steps)


def iter_layer_maps[T](
    network: Pipeline, maps: T, apply_step: Callable[[Any, T], T]
) -> Iterator[tuple[T, int]]:
    """Yield the pooled maps of each learned layer, and the number of channels in each orbit.

    `apply_step(step, maps)` returns a step's output, so one traversal serves fitting, transforming
    and exporting.
    """
    for index, (name, step) in enumerate(network.steps):
        if isinstance(step, FeatureUnion):
            for _, branch in step.transformer_list:
                yield from iter_layer_maps(branch, maps, apply_step)
            continue
        maps = apply_step(step, maps)
        if name.startswith("pool"):
            symmetry = network[index - 1].symmetry
            yield maps, len(SYMMETRIES[symmetry]) if symmetry else 1
