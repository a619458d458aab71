"""The recipes to compare, each with its images at the size that suits it."""

import contextlib
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from skconv._images.view import ImageGroups
from skconv._io.formats import UnreadableImageError
from skconv._pooling import EmptyImageError
from skconv._prediction import add_name_to_error, collect_features, iter_features, split_recipe
from skconv._streaming import validate_model_input
from skconv._tiles import MAX_METRIC_IMAGES, TileFeatures
from skconv._utils.base import Array
from skconv._utils.progress import create_progress_bar
from skconv.datasets import ImageFiles

MIN_TILE_SIDE = 8  # pixels; a smaller image has no texture for `tiles` to describe
MAX_TILE_SIDE = 256  # `tiles` describes texture, and is tuned up to this size
MAX_OBJECT_SIDE = 96  # in a larger photograph, patches of a few pixels capture only texture
PILOT_DIVISOR = 8
MIN_PILOT_SIZES = {"__n_filters": 64, "__threshold__n_components": 64, "__n_patches": 1000}


def list_default_recipes(size: tuple[int, ...], is_numeric: bool, is_detector: bool) -> list[str]:
    """Return the names of the recipes to compare on images of `size`."""
    # two_layer removes brightness, on which many measured targets depend.
    alternative = "random_features" if is_numeric or is_detector else "two_layer"
    if min(size) < MIN_TILE_SIDE:
        return [alternative]
    return ["tiles"] if is_detector else ["tiles", alternative]


def limit_image_size(model: Pipeline, images: ImageFiles) -> ImageFiles:
    """Return `images`, shrunk to the largest area that suits the recipe `model`."""
    side = MAX_TILE_SIDE if isinstance(model[0], TileFeatures) else MAX_OBJECT_SIDE
    return images.with_size(max_area=side**2)


def select_images(images: Any, indices: Array) -> Any:
    """Return the images at the sorted, distinct `indices`."""
    if len(indices) == len(images):
        return images
    return [images[i] for i in indices] if isinstance(images, list | tuple) else images[indices]


def get_image_name(images: Any, index: int) -> str:
    """Return the path of an image, or else its index."""
    return images.get_name(index) if hasattr(images, "get_name") else f"image {index}"


class Candidate:
    """A recipe in two parts: an `extractor` that needs no labels, and a `head_pipeline`."""

    def __init__(self, name: str, model: Pipeline, images: Any, verbose: bool) -> None:
        self.name, self.model, self.images, self.verbose = name, model, images, verbose
        self.extractor, self.head_pipeline = split_recipe(model)
        self._is_fitted = False

    def build_pilot(self) -> Candidate:
        """Return a candidate with fewer filters and patches, or this one if it has few."""
        sizes = {
            name: max(value // PILOT_DIVISOR, minimum)
            for name, value in self.model.get_params().items()
            for suffix, minimum in MIN_PILOT_SIZES.items()
            if name.endswith(suffix) and isinstance(value, int) and value > minimum
        }
        if not sizes:
            return self
        model = clone(self.model).set_params(**sizes)
        return Candidate(f"{self.name} (reduced)", model, self.images, self.verbose)

    def _fit_extractor(self, indices: Array) -> Array | None:
        """Fit on all images, without labels. Return the features of `indices` if that made them."""
        step, count = self.extractor[0], len(self.images)
        is_tiles = len(self.extractor) == 1 and isinstance(step, TileFeatures)
        with create_progress_bar(f"Learning the filters of {self.name}", 1, "step", self.verbose):
            if is_tiles and count < MAX_METRIC_IMAGES:
                with contextlib.suppress(EmptyImageError):  # which is raised after the fit
                    return step.fit_transform(self.images)[indices]
            else:
                self.extractor.fit(self.images)
        return None

    def get_views(self, indices: Array) -> ImageGroups:
        """Return the images at `indices` as the fitted extractor reads them."""
        return validate_model_input(self.extractor, select_images(self.images, indices))

    def compute_features(self, indices: Array) -> tuple[Array, Array]:
        """Fit if necessary, and return features as `collect_features` does."""
        if not self._is_fitted:
            X, self._is_fitted = self._fit_extractor(indices), True
            if X is not None:
                return X, np.ones(len(X), bool)
        errors: list[Any] = []

        def add_error(name: str, error: Exception) -> None:
            errors.append(add_name_to_error(name, error))

        images = select_images(self.images, indices)
        batches = iter_features(self.extractor, images, add_error, self.verbose)
        result = collect_features(batches, len(indices))
        if errors:
            raise UnreadableImageError.from_errors(errors)
        return result
