"""Semantic segmentation from sparse labels."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, is_classifier
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skconv._engine.tiling import ImageTile, preload_tiles, split_into_images
from skconv._engine.workers import Workers
from skconv._heads.calibration import count_groups_per_class
from skconv._images.estimator import ImageEstimator, migrate_image_spec
from skconv._images.validation import validate_images
from skconv._images.view import ImageView
from skconv._segmentation import heads, learning
from skconv._segmentation.cache import FeatureCache, update_feature_cache
from skconv._segmentation.ensemble import Ensemble, fit_ensemble
from skconv._segmentation.features import (
    ORIENTATIONS,
    MultiscaleExtractor,
    compute_feature_geometry,
)
from skconv._segmentation.groups import (
    NO_FOLD,
    assign_folds,
    count_sites,
    find_default_groups,
    read_groups,
)
from skconv._segmentation.mask_validation import (
    check_nodata_is_not_class,
    warn_suspicious_labels,
)
from skconv._segmentation.masks import (
    LabelledPixels,
    as_mask_views,
    count_classes,
    read_tile_labels,
    sample_labelled_pixels,
)
from skconv._segmentation.network import Network
from skconv._segmentation.segmenter import Segmenter, list_tiles
from skconv._utils.base import Array, Seed
from skconv._utils.composition import clone_with_seeds
from skconv._utils.threads import limit_blas_threads
from skconv._utils.validation import check_memory, check_number

MAX_SCALES = 6  # the margin around each tile doubles with each scale
MAX_TRAINING_PIXELS = 20_000  # training pixels for the head, divided equally among the classes


def _has_predict_proba(model: PixelClassifier) -> bool:
    return model.head is None or hasattr(model.head, "predict_proba")


class PixelClassifier(ClassifierMixin, ImageEstimator):
    """Segment images, after training on a few brush strokes or on whole masks.

    Each pixel's features are its colour, gradient and curvature, and the responses of filters that
    are learned without labels, all at several scales. A head then classifies these features.
    Strokes are held out in turn to score the model, and to tune the default head.

    Parameters
    ----------
    features : estimator, default=None
        A `ConvolutionalFeatures`, or a pipeline of such steps and of poolers that have a
        ``pool_size`` and ``flatten=False``. A clone is fitted on the detail of each scale, which
        is the image minus its blur. None is 32 k-means filters of 7x7, averaged over 5x5.
    head : classifier, default=None
        Any classifier of rows. It gets each labelled pixel once, with standardised features. None
        is a mixture of three small neural networks, which see no, little and much context. It also
        trains on flipped and rotated copies, and is several times faster to apply.
    unlabelled : int, None or "auto", default="auto"
        The value that marks a pixel without a label, often 0. Negative, NaN and masked labels
        always do. None means that every other value is a class. "auto" is None where that is
        clear, and raises an error where 0 could mean either.
    n_scales : int, default=4
        The number of pyramid levels, each half the size of the last. With 4, a pixel's class
        depends mostly on what lies within 40 pixels. Each further scale, up to 6, doubles that.
    class_weight : None or "balanced", default=None
        "balanced" treats all classes as equally common. With None, a class is as common as in the
        masks. The default head takes the square root of the counts if the masks are sparse.
    class_names : dict, default=None
        A name for each label, such as ``{1: "water"}``, for maps, reports and plots.
    warm_start : bool, default=False
        Whether `fit` keeps the filters and the normalisation of the previous fit, and trains only
        the head. The features of the labelled pixels then stay in memory, but are not stored.
    nodata : float, default=None
        The value, NaN included, that marks a missing pixel. Masked pixels are always missing. A
        pixel that is missing in any channel gets no class.
    check_values : bool, default=True
        As for `ConvolutionalFeatures`. `fit` also logs a warning about suspicious labels.
    channel_axis : int, default=None
        As for `ConvolutionalFeatures`.
    n_jobs : int, default=None
        As for `ConvolutionalFeatures`.
    random_state : int, RandomState or None, default=None
        Seeds the filters, the choice among many labelled pixels, and the head.
    verbose : bool, default=False
        Whether to show progress bars.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    class_counts_ : ndarray of shape (n_classes,)
        The labelled pixels of each class. If there are very many, the head is fitted on 20,000
        of them.
    class_names_ : list of str
        The name of each class in `class_names`, or else its label as text.
    group_counts_ : ndarray of shape (n_classes,)
        The number of groups that hold each class.
    held_out_confusion_ : ndarray of shape (n_classes, n_classes)
        The labelled pixels of each class (row) that get each class (column) when their group is
        held out. The row is zero for a class that could not be tested, as with a single group.
    unlabelled_ : int or None
        The value that marked unlabelled pixels in `fit`, with "auto" resolved.
    features_ : list
        The fitted clone of `features` for each scale, the finest first.
    head_ : Pipeline or None
        The scaler and the fitted clone of `head`, which predicts indices into `classes_`.
    image_form_ : dict
        As for `ConvolutionalFeatures`.
    pixel_size_ : (float, float) or None
        As for `ConvolutionalFeatures`. New images that are far from these sizes are rejected.

    Examples
    --------
    >>> import numpy as np
    >>> from skconv import PixelClassifier
    >>> image = np.random.default_rng(0).normal(size=(64, 64))
    >>> image[:, 32:] *= 5  # the right half is rougher
    >>> strokes = np.zeros((64, 64), int)
    >>> strokes[:, 10], strokes[:, 50] = 1, 2
    >>> model = PixelClassifier(unlabelled=0, random_state=0).fit([image], [strokes])
    >>> model.predict([image])[0, 20, [4, 20, 44, 60]].tolist()
    [1, 1, 2, 2]
    """

    _feature_cache: FeatureCache | None = None

    def __init__(
        self,
        features: Any = None,
        *,
        head: Any = None,
        unlabelled: int | str | None = "auto",
        n_scales: int = 4,
        class_weight: str | None = None,
        class_names: Mapping[int, str] | None = None,
        warm_start: bool = False,
        nodata: float | None = None,
        check_values: bool = True,
        channel_axis: int | None = None,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: bool = False,
    ) -> None:
        self.features = features
        self.head = head
        self.unlabelled = unlabelled
        self.n_scales = n_scales
        self.class_weight = class_weight
        self.class_names = class_names
        self.warm_start = warm_start
        self.nodata = nodata
        self.check_values = check_values
        self.channel_axis = channel_axis
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @property
    def class_names_(self) -> list[str]:
        """The name of each class in `classes_`."""
        names = self.class_names or {}
        return [str(names.get(label, label)) for label in self.classes_.tolist()]

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Learn from the images `X` and their masks `y`.

        `X` is anything that `ConvolutionalFeatures` takes, such as a list of images of any sizes.
        `y` has an integer mask for each image, of the same height and width. So has `groups`:
        labelled pixels with the same number, in any image, are held out together. By default, each
        stroke or polygon is a group, and dense masks are split into blocks.
        """
        is_warm = self.warm_start and hasattr(self, "classes_")
        features = learning.make_default_features() if self.features is None else self.features
        if is_warm:
            images, spec = self._validate_images(X), self._get_spec()
        else:
            image_groups, spec = validate_images(self, X, reset=True)
            images = split_into_images(image_groups)
        self._check_parameters(features, is_warm)
        random_state = check_random_state(self.random_state)
        rng = np.random.default_rng(random_state.randint(2**31 - 1))
        head = None if self.head is None else clone_with_seeds(self.head, random_state)
        masks = as_mask_views(y, images)
        check_nodata_is_not_class(masks, [0] if self.unlabelled is None else [])
        classes, counts, unlabelled_value = count_classes(masks, self.unlabelled)
        if self.check_values:
            warn_suspicious_labels(masks, classes)
        sampling_rates = np.minimum(1, MAX_TRAINING_PIXELS / len(classes) / counts)
        sample = sample_labelled_pixels(masks, unlabelled_value, classes, sampling_rates, rng)
        sample, values = learning.read_valid_sample(images, sample, classes, self.nodata)
        if groups is None:
            pixel_groups = find_default_groups(masks, unlabelled_value, classes, sample)
        else:
            pixel_groups = read_groups(groups, images, sample.coordinates)
        pixel_groups = np.unique(pixel_groups, return_inverse=True)[1]
        folds = assign_folds(pixel_groups, sample.labels)

        with limit_blas_threads():  # the products are too small to benefit from threads
            if is_warm:
                normalization, fitted_features = self._normalization, self.features_
            else:
                normalization, fitted_features = learning.fit_extractor(
                    features, self.n_scales, self.nodata, images, sample, values, random_state
                )
            extractor = learning.build_extractor(normalization, fitted_features, self.nodata)
            blocks, cache = self._extract_features(extractor, images, sample.coordinates, is_warm)
        if head is None:
            class_prior = heads.compute_class_prior(masks, sample, counts, bool(self.class_weight))
            site_count, plane_count = count_sites(sample, pixel_groups), len(extractor.projection)
            with limit_blas_threads():
                ensemble, scores = fit_ensemble(
                    blocks, sample.labels, folds, class_prior, site_count, plane_count, rng
                )
            self.head_: Any = None
            self._ensemble_state: dict[str, Any] | None = ensemble.to_state()
            self._class_weights = class_prior
        else:
            scores = self._fit_classifier(head, blocks, sample.labels, folds, sampling_rates)
        self.held_out_confusion_ = heads.compute_confusion(
            scores * self._class_weights[:, None], sample.labels[folds != NO_FOLD], counts
        )
        self.group_counts_ = count_groups_per_class(sample.labels, pixel_groups)
        self.classes_, self.class_counts_, self.unlabelled_ = classes, counts, unlabelled_value
        self._normalization: dict[str, Any] = normalization
        self.features_: list[Any] = fitted_features
        self.image_spec_, self._feature_cache = spec, cache
        return self

    def _check_parameters(self, features: Any, is_warm: bool) -> None:
        check_number(self.n_scales, "n_scales", 1, MAX_SCALES, ends="[]", integer=True)
        compute_feature_geometry(features)
        if not (self.head is None or (hasattr(self.head, "fit") and is_classifier(self.head))):
            raise ValueError(f"head must be a classifier or None; got {self.head!r}.")
        if self.class_weight not in (None, "balanced"):
            raise ValueError(f"class_weight must be None or 'balanced'; got {self.class_weight!r}.")
        if not isinstance(self.class_names, Mapping | None):
            raise ValueError(
                f"class_names must be a dict such as {{1: 'water'}}; got {self.class_names!r}."
            )
        if is_warm and self.n_scales != len(self.features_):
            raise ValueError(
                f"warm_start=True keeps the filters of {len(self.features_)} scales, but "
                f"n_scales={self.n_scales}. Fit once with warm_start=False."
            )

    def _extract_features(
        self,
        extractor: MultiscaleExtractor,
        images: list[ImageView],
        coordinates: Array,
        is_warm: bool,
    ) -> tuple[list[Array], FeatureCache | None]:
        """Return the feature blocks at `coordinates`, and the cache for the next fit."""
        n_orientations = len(ORIENTATIONS) if self.head is None else 1
        arguments = extractor, images, coordinates, n_orientations, self._make_workers()
        if not self.warm_start:
            return learning.extract_labelled_features(*arguments), None
        cache = update_feature_cache(self._feature_cache if is_warm else None, *arguments)
        return cache.blocks, cache

    def _fit_classifier(
        self, head: Any, blocks: list[Array], labels: Array, folds: Array, sampling_rates: Array
    ) -> Array:
        """Fit a clone of `head`, and return its held-out scores."""
        samples, is_balanced = np.hstack([block for (block,) in blocks]), bool(self.class_weight)
        self.head_ = heads.fit_classifier(head, samples, labels, is_balanced)
        self._ensemble_state, self._class_weights = None, 1 / sampling_rates
        if is_balanced or heads.has_balanced_class_weight(head):
            self._class_weights = np.ones(len(sampling_rates))
        return heads.cross_validate_classifier(head, samples, labels, folds, is_balanced)

    def predict(self, X: Any) -> Any:
        """Return each pixel's class, (n, height, width).

        Images of different sizes give a list. If any pixel is missing, the result is masked there.
        """
        images = self._validate_images(X)
        out = _allocate_output(images, (), self.classes_.dtype)
        missing_masks = _allocate_output(images, (), bool)
        with self._predict_tiles(list_tiles(images)) as predictions:
            for tile, (scores, missing) in predictions:
                out[tile.image_index][tile.slices] = self.classes_[scores.argmax(axis=2)]
                missing_masks[tile.image_index][tile.slices] = missing
        if not any(map(np.any, missing_masks)):
            return out
        if isinstance(out, list):
            return list(map(np.ma.masked_array, out, missing_masks, strict=True))
        return np.ma.masked_array(out, missing_masks)

    @available_if(_has_predict_proba)
    def predict_proba(self, X: Any) -> Any:
        """Return each pixel's probabilities, (n, height, width, n_classes).

        Images of different sizes give a list. A missing pixel has NaN.
        """
        images = self._validate_images(X)
        out = _allocate_output(images, (len(self.classes_),), np.float32)
        with self._predict_tiles(list_tiles(images)) as predictions:
            for tile, (scores, missing) in predictions:
                scores[missing] = np.nan
                out[tile.image_index][tile.slices] = scores
        return out

    def score(self, X: Any, y: Any) -> float:
        """Return the accuracy on the pixels that are labelled and not missing."""
        if not (counts := self.count_predictions(X, y, unlabelled=self.unlabelled_)):
            raise ValueError("The masks hold no labelled pixel to score.")
        return sum(counts[label, label] for label in self.classes_.tolist()) / counts.total()

    def count_predictions(
        self, X: Any, y: Any, *, unlabelled: int | None
    ) -> Counter[tuple[int, int]]:
        """Count the pixels that are labelled and not missing, by (label, predicted class).

        `unlabelled` is the value of the other pixels in `y`, if any. Only the tiles that contain a
        label are predicted, one at a time.
        """
        images = self._validate_images(X)
        masks = as_mask_views(y, images)
        check_nodata_is_not_class(masks, set(self.classes_) - {unlabelled})

        def iter_labels(tiles: list[ImageTile]) -> Iterator[LabelledPixels]:
            mask_tiles = (tile._replace(image=masks[tile.image_index]) for tile in tiles)
            return (read_tile_labels(tile, unlabelled) for tile in preload_tiles(mask_tiles))

        tiles = list_tiles(images)
        tiles = list(compress(tiles, (len(labels) for _, labels in iter_labels(tiles))))
        counts: Counter[tuple[int, int]] = Counter()
        with self._predict_tiles(tiles) as predictions:
            for (tile, (scores, missing)), (coordinates, labels) in zip(
                predictions, iter_labels(tiles), strict=True
            ):
                positions = coordinates[1:] - [[span.start] for span in tile.window]
                predicted = self.classes_[scores[*positions].argmax(axis=1)]
                pairs = np.c_[labels, predicted].astype(np.int64)[~missing[*positions]]
                counts.update(zip(*pairs.T.tolist(), strict=True))
        return counts

    def _predict_tiles(self, tiles: list[ImageTile]) -> Any:
        return self.build_segmenter().predict_tiles(tiles, self._make_workers())

    def _validate_images(self, X: Any) -> list[ImageView]:
        """Return a view of each image in `X`, after comparing it with the training images."""
        check_is_fitted(self, "classes_")
        spec = self._get_spec()
        images = split_into_images(
            validate_images(self, X, reset=False, spec=spec.to_scene_spec())[0]
        )
        if images[0].shape[3] != (channel_count := len(self._normalization["center"])):
            raise ValueError(
                f"The model was fitted on images of shape (height, width, {channel_count}), "
                f"but these have shape {images[0].shape[1:]}. Give it the same channels."
            )
        return images

    def _migrate(self, state: dict[str, Any], version: int) -> None:
        if version < 3:
            state.update(class_weight=None, class_names=None, warm_start=False)
        if version < 3 and "classes_" in state:
            state["held_out_confusion_"] = state["group_counts_"] = None
            migrate_image_spec(state)
            state["unlabelled_"] = state.pop("_blank")
            state["_class_weights"] = 1 / state.pop("_shares")
            normalization = state["_normalization"] = state.pop("_units")
            normalization["projection"] = normalization.pop("mixing")
            normalization["median_magnitudes"] = normalization.pop("typical")
            if parameters := state.pop("_network"):
                values = (parameters[key] for key in ("weights", "bias", "output", "intercept"))
                parameters = Ensemble([Network(*values)], np.ones(1, np.float32), 1.0).to_state()
            state["_ensemble_state"] = parameters

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name != "_feature_cache"}

    def _make_workers(self) -> Workers:
        return Workers.from_n_jobs(self.n_jobs, self.verbose)

    def build_segmenter(self) -> Segmenter:
        """Return the snapshot of this model that predicts single tiles."""
        extractor = learning.build_extractor(self._normalization, self.features_, self.nodata)
        head = Ensemble.from_state(self._ensemble_state) if self._ensemble_state else self.head_
        return Segmenter(extractor, head, self._class_weights.astype(np.float32))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.input_tags.allow_nan = self.nodata is not None and self.nodata != self.nodata
        return tags


def _allocate_output(images: list[ImageView], pixel_shape: tuple[int, ...], dtype: Any) -> Any:
    """Allocate a result for each pixel: one array, or a list if the image sizes differ."""
    sizes = [image.shape[1:3] for image in images]
    total = sum(height * width for height, width in sizes)
    check_memory((total, *pixel_shape), dtype, "Results", "Take fewer images, or use write_map.")
    if len(set(sizes)) == 1:
        return np.empty((len(sizes), *sizes[0], *pixel_shape), dtype)
    return [np.empty((*size, *pixel_shape), dtype) for size in sizes]
