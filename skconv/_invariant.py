"""Features that do not change when an image is flipped or rotated."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import MetaEstimatorMixin, TransformerMixin, clone
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted

from skconv._engine.maps import FeatureMaps
from skconv._images.estimator import find_input_step
from skconv._images.view import ImageView, wrap_array
from skconv._kernels.symmetry import SYMMETRIES
from skconv._pooling import check_statistics
from skconv._streaming import (
    BATCH_BYTES,
    stream_rows,
    supports_views,
    transform_views,
    validate_model_input,
)
from skconv._utils.base import Array, Estimator
from skconv._utils.memory import store_rows
from skconv._utils.threads import count_free_cores, map_in_threads
from skconv._utils.validation import check_option

MIN_THREADED_BYTES = 2**20  # a smaller copy takes less time than waking a thread

VIEW_REDUCTIONS: dict[str, Callable[[list[Any]], Any]] = {
    "mean": lambda features: functools.reduce(np.add, features) / len(features),
    "max": lambda features: functools.reduce(np.maximum, features),
}


class InvariantFeatures(MetaEstimatorMixin, TransformerMixin, Estimator):
    """Pool a transformer's features over the mirror images of each image.

    Parameters
    ----------
    transformer : transformer
        Returns one row per image. It is fitted on the images in their original orientation.
    symmetry : {"mirror", "dihedral"}, default="mirror"
        Left and right swapped; or all eight flips and quarter turns, for images with no "up".
    statistics : sequence of {"mean", "max"}, default=("mean",)
        The reductions over orientations. The maximum preserves the response to a directional
        pattern. The outputs of several reductions are concatenated.

    Attributes
    ----------
    transformer_ : transformer
        The fitted clone of `transformer`.

    Examples
    --------
    >>> import numpy as np
    >>> from skconv import InvariantFeatures, MeanPooler
    >>> halves = InvariantFeatures(MeanPooler(grid=(1, 2)))
    >>> halves.fit_transform(np.array([[[0, 2]], [[2, 0]]])).tolist()
    [[1.0, 1.0], [1.0, 1.0]]
    """

    def __init__(
        self, transformer: Any, *, symmetry: str = "mirror", statistics: Sequence[str] = ("mean",)
    ) -> None:
        self.transformer = transformer
        self.symmetry = symmetry
        self.statistics = statistics

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit a clone of the transformer on the images `X`."""
        self._check_parameters()
        if isinstance(X, FeatureMaps):
            raise ValueError(
                "Mirrored maps are not the maps of a mirrored image. Put all layers inside "
                "InvariantFeatures, and give it the images."
            )
        self.transformer_ = clone(self.transformer).fit(X, y)
        return self

    def transform(self, X: Any) -> Array:
        """Return the features of each image, pooled over its mirror images."""
        check_is_fitted(self)
        self._check_parameters()
        image_groups = validate_model_input(self.transformer_, X)
        view_count = len(SYMMETRIES[self.symmetry])
        batches = stream_rows(self.transformer_, image_groups, self._transform_batch, view_count)
        return store_rows(batches, sum(map(len, image_groups)), "Or use fewer filters.")

    def _check_parameters(self) -> tuple[str, ...]:
        check_option(self.symmetry, "symmetry", SYMMETRIES)
        return check_statistics(self.statistics, VIEW_REDUCTIONS)

    def _transform_batch(self, transformer: Any, *batch: ImageView) -> Array:
        accepts_views, view_count = supports_views(transformer), len(SYMMETRIES[self.symmetry])
        views = [
            view for images in batch for view in self._make_views(images, stacked=accepts_views)
        ]
        if accepts_views:  # one call, so that all workers share the views
            rows = transform_views(transformer, *views)
        else:
            rows = np.vstack([transform_views(transformer, view) for view in views])
        rows = rows.astype(np.result_type(rows, np.float32), copy=False)
        parts = np.split(
            rows, np.cumsum([view_count * len(images) for images in batch[:-1]], dtype=int)
        )
        return np.block([self.reduce_views(np.split(part, view_count)) for part in parts])

    def _make_views(self, images: ImageView, *, stacked: bool) -> list[ImageView]:
        """Return one view per orientation; if `stacked`, concatenate small views of one shape."""
        fits_in_batch = images.image_bytes * len(SYMMETRIES[self.symmetry]) <= BATCH_BYTES
        images = (
            images.load_window() if fits_in_batch else images
        )  # so that a file is decoded only once
        views = [
            images.with_orientation(**orientation._asdict())
            for orientation in SYMMETRIES[self.symmetry]
        ]
        if not (fits_in_batch and stacked):
            return views
        shapes = dict.fromkeys(view.shape for view in views)
        stacks = (_stack_views([view for view in views if view.shape == shape]) for shape in shapes)
        return [wrap_array(stack, images) for stack in stacks]

    def reduce_views(self, features: list[Any]) -> list[Any]:
        """Return each statistic of the views' features, which are arrays or nodes of a graph."""
        return [VIEW_REDUCTIONS[name](features) for name in self._check_parameters()]

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the transformer's feature names, prefixed by the statistic if there are two."""
        check_is_fitted(self)
        names = self.transformer_.get_feature_names_out(input_features)
        statistics = self._check_parameters()
        if len(statistics) == 1:
            return names
        return np.array([f"{each}__{name}" for each in statistics for name in names], object)

    def _migrate(self, state: dict[str, Any], version: int) -> None:
        if version < 2:
            state["statistics"] = ("mean",)

    @property
    def n_features_in_(self) -> int:
        """The number of columns, where the input is flat rows."""
        return self.transformer_.n_features_in_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        if convolution := find_input_step(self.transformer):
            tags.input_tags.allow_nan = get_tags(convolution).input_tags.allow_nan
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _stack_views(views: list[ImageView]) -> Array:
    """Concatenate the pixels of equally shaped views along the image axis."""
    parts = [view.read() for view in views]
    if np.ma.is_masked(parts[0]):
        return np.ma.concatenate(parts)
    stack = np.empty((len(parts), *parts[0].shape), parts[0].dtype)
    # NumPy copies a pixel faster as one void item than as separate channel values.
    pixel_dtype = (
        f"V{stack[0, 0, 0, 0].nbytes}" if parts[0][0, 0, 0].flags.c_contiguous else stack.dtype
    )

    def copy_view(index: int) -> None:
        stack[index].view(pixel_dtype)[:] = np.asarray(parts[index]).view(pixel_dtype)

    list(
        map_in_threads(
            copy_view,
            range(len(parts)),
            count_free_cores() if stack.nbytes > MIN_THREADED_BYTES else 1,
        )
    )
    return stack.reshape(-1, *stack.shape[2:])
