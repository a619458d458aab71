"""Features from every layer of a stack of convolutions."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import MetaEstimatorMixin, TransformerMixin, clone
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted

from skconv._convolution import ConvolutionalFeatures
from skconv._engine.maps import FeatureMaps
from skconv._engine.sharing import compute_together
from skconv._pooling import Pooler, StatisticsPooler, as_rows
from skconv._utils.base import Array, Estimator
from skconv._utils.composition import flatten_steps
from skconv._utils.memory import store_rows


class LayerFeatures(MetaEstimatorMixin, TransformerMixin, Estimator):
    """Pool the output of every layer of a stack, and concatenate the results.

    Early layers describe fine texture, and later ones larger shapes. Each layer is computed once,
    and its maps are kept for only a few images at a time.

    Parameters
    ----------
    layers : Pipeline
        `ConvolutionalFeatures`, and poolers with ``flatten=False``. A layer ends after each pooler,
        and at the end of the pipeline.
    pooler : pooler, default=None
        Turns each layer's maps into features. None is a `StatisticsPooler` of the whole map.

    Attributes
    ----------
    layers_ : Pipeline
        The fitted clone of `layers`.
    poolers_ : list of poolers
        A fitted clone of `pooler` for each layer.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.pipeline import make_pipeline
    >>> from skconv import ConvolutionalFeatures, LayerFeatures, MeanPooler, ThresholdEncoder
    >>> def convolution(n):
    ...     return ConvolutionalFeatures(ThresholdEncoder(n), patch_size=3, n_patches=500)
    >>> layers = make_pipeline(convolution(4), MeanPooler(2, flatten=False), convolution(6))
    >>> images = np.random.default_rng(0).random((20, 16, 16, 3))
    >>> LayerFeatures(layers).fit_transform(images).shape  # 3 statistics of 8 and of 12 maps
    (20, 60)
    """

    def __init__(self, layers: Any, *, pooler: Any = None) -> None:
        self.layers = layers
        self.pooler = pooler

    def fit(self, X: Any, y: object = None) -> Self:
        """Fit clones of the layers on the images `X`."""
        steps = flatten_steps(self.layers)
        is_map_pooler = [isinstance(step, Pooler) and not step.flatten for step in steps[1:]]
        is_convolution = [isinstance(step, ConvolutionalFeatures) for step in steps]
        if not (
            steps
            and is_convolution[0]
            and all(map(max, is_map_pooler, is_convolution[1:], strict=True))
        ):
            raise ValueError(
                "layers must be a pipeline that begins with a ConvolutionalFeatures, followed by "
                f"further convolutions and poolers with flatten=False; got {self.layers!r}."
            )
        pooler = StatisticsPooler() if self.pooler is None else self.pooler
        if not (isinstance(pooler, Pooler) and pooler.flatten):
            raise ValueError(f"pooler must be a pooler with flatten=True; got {pooler!r}.")
        layers = clone(self.layers).fit(X, y)
        self.poolers_ = [clone(pooler).fit(maps) for maps in iter_layer_outputs(layers, X)]
        self.layers_ = layers
        return self

    def transform(self, X: Any) -> Array:
        """Return a row for each image: the first layer's features, then the second's, and so on."""
        check_is_fitted(self)
        pairs = zip(self.poolers_, iter_layer_outputs(self.layers_, X), strict=True)
        branches = [pooler.pool_lazily(maps) for pooler, maps in pairs]
        batches = (
            np.hstack([as_rows(pooled, FeatureMaps(image_groups)) for pooled in values])
            for image_groups, values in compute_together(branches)
        )
        with contextlib.closing(batches):
            return store_rows(batches, len(branches[0]), "Or use fewer filters.")

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the poolers' names, prefixed by the layer: ``layer1__meanpooler_r0_c0_f7``."""
        check_is_fitted(self)
        names = (pooler.get_feature_names_out() for pooler in self.poolers_)
        return np.concatenate([f"layer{i}__" + each for i, each in enumerate(names, 1)])

    @property
    def n_features_in_(self) -> int:
        """The number of columns, where the input is flat rows."""
        return self.layers_.n_features_in_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        if steps := flatten_steps(self.layers):
            tags.input_tags.allow_nan = get_tags(steps[0]).input_tags.allow_nan
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def find_layer_ends(steps: list[Any]) -> list[bool]:
    """Return whether each step is the last of its layer."""
    return [isinstance(step, Pooler) for step in steps[:-1]] + [True]


def iter_layer_outputs(layers: Any, X: Any) -> Iterator[FeatureMaps]:
    """Yield the lazy maps of each fitted layer for the images `X`."""
    steps = flatten_steps(layers)
    for step, is_layer_end in zip(steps, find_layer_ends(steps), strict=True):
        X = step.transform(X)
        if is_layer_end:
            yield X
