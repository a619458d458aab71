"""Label-free features for tiles, cells and surfaces, from one pass of symmetric filters."""

import contextlib
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import normalize
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from skconv._engine.maps import FeatureMaps
from skconv._engine.sharing import map_chunks
from skconv._engine.workers import Workers
from skconv._images.inputs import as_image_groups, pop_images
from skconv._images.missing import apply_mask, concatenate_masked, find_missing
from skconv._images.view import ImageGroups, ImageView, wrap_array
from skconv._patches.units import TARGET_DEVIATION
from skconv._pooling import raise_empty_image_error
from skconv._streaming import validate_model_input
from skconv._tiles.metric import (
    attenuate_components,
    compute_feature_scale,
    learn_nuisance_components,
)
from skconv._tiles.network import build_network, iter_layer_maps
from skconv._tiles.perturbations import PERTURBATIONS, perturb_image
from skconv._tiles.statistics import compute_layer_statistics
from skconv._utils.base import Array, Estimator, Seed
from skconv._utils.composition import get_input_steps, set_check_values, set_device
from skconv._utils.memory import store_rows
from skconv._utils.validation import check_number, check_option

MAX_FILTER_IMAGES, MAX_FILTER_BYTES = 100, 2**28  # of the images that train all later layers
MAX_METRIC_IMAGES = 500  # that are perturbed; more did not improve the accuracy
PERTURBATION_BATCH_BYTES = 2**23  # of original pixels; the float copies take up to 4 times as much


class TileFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """Describe images in which position does not matter, such as tiles, tissue and surfaces.

    Small stacks of k-means filters run on the image and on a thumbnail of it. Each map is reduced
    to its mean, its maximum and its mean over the centre. The filters are closed under `symmetry`,
    so the mean and standard deviation over each orbit are invariant after a single pass. A linear
    map then shrinks the directions in which the features move when an image is perturbed. No labels
    are used.

    Parameters
    ----------
    n_filters : int, default=256
        Scales the number of filters in every layer. The layers have about six times as many in
        total.
    symmetry : {"dihedral", "mirror", None}, default="dihedral"
        The features are invariant to all flips and quarter turns, to a left-right flip, or to none.
    patch_size : int, default=5
        The side of the first texture layer's filters.
    perturbations : sequence of str, default=("shift", "zoom", "rotation", "blur", "brightness")
        The changes that the features should respond little to. Remove one that matters for the
        label, such as "zoom" to predict a size. "rotation" applies only with
        ``symmetry="dihedral"``.
    shrinkage : float, default=0.001
        The fraction of the perturbations' total variance below which a direction is hardly shrunk.
        A larger value whitens less.
    n_patches : int, default=6000
        The number of patches that each layer is fitted on.
    max_iter : int, default=10
        The number of k-means iterations.
    nodata, check_values, image_shape, channel_axis, device, n_jobs
        As for `ConvolutionalFeatures`.
    random_state : int, RandomState or None, default=None
        Seeds the patches, the filters and the perturbations.

    Attributes
    ----------
    network_ : Pipeline
        The fitted layers, for inspection. Images with more than 16 bands are first projected on 16
        principal axes.
    mean_, scale_ : ndarray of shape (n_features_out,)
        The statistics are standardised to ``z = (statistics - mean_) * scale_``. A statistic whose
        positions all touch missing pixels takes its training mean.
    components_ : ndarray of shape (n_components, n_features_out)
        The output is ``z - z @ components_.T @ components_``.
    n_iter_ : int
        The number of k-means iterations that each layer ran.

    Examples
    --------
    >>> import numpy as np
    >>> from skconv import TileFeatures
    >>> images = np.random.default_rng(0).random((20, 24, 32, 3))
    >>> features = TileFeatures(16, n_patches=500, random_state=0).fit(images)
    >>> rotated = np.rot90(images, axes=(1, 2))
    >>> np.allclose(features.transform(rotated), features.transform(images), atol=1e-3)
    True
    """

    def __init__(
        self,
        n_filters: int = 256,
        *,
        symmetry: str | None = "dihedral",
        patch_size: int = 5,
        perturbations: Sequence[str] = PERTURBATIONS,
        shrinkage: float = 1e-3,
        n_patches: int = 6000,
        max_iter: int = 10,
        nodata: float | None = None,
        check_values: bool = True,
        image_shape: tuple[int, ...] | None = None,
        channel_axis: int | None = None,
        device: str = "cpu",
        n_jobs: int | None = None,
        random_state: Seed = None,
    ) -> None:
        self.n_filters = n_filters
        self.symmetry = symmetry
        self.patch_size = patch_size
        self.perturbations = perturbations
        self.shrinkage = shrinkage
        self.n_patches = n_patches
        self.max_iter = max_iter
        self.nodata = nodata
        self.check_values = check_values
        self.image_shape = image_shape
        self.channel_axis = channel_axis
        self.device = device
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: object = None) -> Self:
        """Learn the filters and the whitening from the images `X`; `y` is ignored."""
        self._fit_model(X)
        return self

    def fit_transform(self, X: Any, y: object = None) -> Array:
        """Fit on `X`, and return its features, reusing those that the fit computed."""
        statistics = self._fit_model(X)
        if len(statistics) == MAX_METRIC_IMAGES or np.isnan(statistics[:, 0]).any():
            return self.transform(X)
        return self._whiten_statistics(statistics)

    def _fit_model(self, X: Any) -> Array:
        """Fit, and return the statistics of up to `MAX_METRIC_IMAGES` images, in their order."""
        self._check_parameters()
        if isinstance(X, FeatureMaps):
            raise ValueError("TileFeatures takes images, not the lazy maps of another layer.")
        rng = check_random_state(self.random_state)
        image_groups = as_image_groups(X, self.image_shape, channel_axis=self.channel_axis)
        network = build_network(self.get_params(), image_groups[0].shape[3])
        # The first convolution validates the input, and records the description of the images.
        first_step, *other_input_steps = get_input_steps(network)
        images = FeatureMaps(validate_model_input(first_step.fit(X), X))
        order = rng.permutation(len(images))

        def fit_step(step: Any, maps: FeatureMaps) -> FeatureMaps:
            return step.transform(maps) if step is first_step else step.fit_transform(maps)

        image_bytes = max(group.image_bytes for group in image_groups)
        count = min(MAX_FILTER_IMAGES, math.ceil(MAX_FILTER_BYTES / image_bytes))
        sample_groups = _load_images(images.select_images(np.sort(order[:count])).image_groups)
        list(iter_layer_maps(network, FeatureMaps(sample_groups), fit_step))
        for step in other_input_steps:
            step.image_spec_ = first_step.image_spec_

        sample = images.select_images(np.sort(order[:MAX_METRIC_IMAGES]))
        statistics = self._fit_metric(network, sample.image_groups, rng)
        self.network_, self.n_iter_ = network, self.max_iter
        return statistics

    def transform(self, X: Any) -> Array:
        """Return a row of features for each image."""
        check_is_fitted(self)
        image_groups = validate_model_input(self.network_, X)
        batches = self._map_chunks(self._transform_chunk, self.network_, image_groups)
        with contextlib.closing(batches):
            return store_rows(batches, sum(map(len, image_groups)), "Or lower n_filters.")

    def set_params(self, **parameters: Any) -> Self:
        """Set parameters. `check_values` and `device` also take effect without a refit."""
        for name, set_in_layers in ("check_values", set_check_values), ("device", set_device):
            if name in parameters and hasattr(self, "network_"):
                set_in_layers(self.network_, parameters[name])
        return super().set_params(**parameters)

    def _transform_chunk(self, workers: Workers, image_groups: ImageGroups) -> Array:
        statistics = np.hstack(compute_layer_statistics(self.network_, workers, image_groups))
        for index in np.flatnonzero(np.isnan(statistics[:, 0])):
            raise_empty_image_error(FeatureMaps(image_groups), int(index))
        return self._whiten_statistics(statistics)

    def _whiten_statistics(self, statistics: Array) -> Array:
        # In float64, the rounded product does not depend on the number of rows.
        rows = np.nan_to_num((statistics - self.mean_) * self.scale_)
        return attenuate_components(rows, self.components_).astype(np.float32)

    def _map_chunks(
        self, job: Callable[[Workers, ImageGroups], Any], network: Pipeline, images: ImageGroups
    ) -> Generator[Any]:
        """Yield the result of `job` for each chunk of `images`."""
        maps = FeatureMaps(images, n_jobs=self.n_jobs)
        layer_maps = iter_layer_maps(network, maps, lambda step, maps: step.transform(maps))
        deepest = max((maps for maps, _ in layer_maps), key=lambda maps: len(maps.layers))
        for _, result in map_chunks(job, deepest):
            yield result

    def _fit_metric(
        self, network: Pipeline, image_groups: ImageGroups, rng: np.random.RandomState
    ) -> Array:
        """Learn the whitening from perturbed copies, and return the originals' statistics."""
        job = functools.partial(compute_layer_statistics, network)
        original_chunks: list[list[Array]] = []  # each chunk has one block per layer
        perturbed_chunks: list[list[Array]] = []
        pending = deque(image_groups)
        while pending:
            batch = _load_images(pop_images(pending, MAX_METRIC_IMAGES, PERTURBATION_BATCH_BYTES))
            copies = tuple(self._perturb_images(network, images, rng) for images in batch)
            original_chunks += self._map_chunks(job, network, batch)
            perturbed_chunks += self._map_chunks(job, network, copies)
        originals: Any = np.ma.masked_invalid(np.block(original_chunks))
        layer_ends = np.cumsum([block.shape[1] for block in original_chunks[0][:-1]])
        mean = originals.mean(axis=0, dtype=np.float64).filled(0)
        scale = compute_feature_scale(np.split(originals.var(axis=0).filled(0), layer_ends))
        rows = np.nan_to_num((originals.data - mean) * scale)
        differences = np.nan_to_num((np.block(perturbed_chunks) - originals.data) * scale)
        # Unit length gives every image the same weight.
        components = learn_nuisance_components(normalize(differences), self.shrinkage)
        components = components.astype(np.float32)
        output_std = attenuate_components(rows, components).std() or 1
        self.mean_, self.scale_, self.components_ = mean, scale / output_std, components
        return originals.data

    def _perturb_images(
        self, network: Pipeline, images: ImageView, rng: np.random.RandomState
    ) -> ImageView:
        ignored = () if self.symmetry == "dihedral" else ("rotation",)
        perturbations = set(self.perturbations).difference(ignored)
        band_std = TARGET_DEVIATION / get_input_steps(network)[0].scale_
        pixels = apply_mask(*find_missing(images.read(), self.nodata))
        copies = [perturb_image(image, perturbations, band_std, rng)[None] for image in pixels]
        return wrap_array(concatenate_masked(copies), images)

    def _check_parameters(self) -> None:
        check_number(self.n_filters, "n_filters", 1, integer=True)
        check_number(self.patch_size, "patch_size", 2, integer=True)
        check_number(self.shrinkage, "shrinkage", 0, ends="()")
        if not isinstance(self.perturbations, tuple | list):
            raise ValueError(f"perturbations must be a tuple of names; got {self.perturbations!r}.")
        for name in self.perturbations:
            check_option(name, "Each of perturbations", PERTURBATIONS)

    @property
    def _n_features_out(self) -> int:
        return len(self.mean_)

    @property
    def n_features_in_(self) -> int:
        """The number of columns, where the input is flat rows."""
        return get_input_steps(self.network_)[0].n_features_in_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = self.nodata is not None and self.nodata != self.nodata
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _load_images(image_groups: ImageGroups) -> ImageGroups:
    """Read the images into memory, and merge consecutive groups that have one shape and dtype."""
    keyed_groups = itertools.groupby(image_groups, lambda images: (images.shape[1:], images.dtype))
    return tuple(
        wrap_array(concatenate_masked([images.read() for images in groups]), *groups)
        for groups in (list(groups) for _, groups in keyed_groups)
    )
