"""What a cross-validated model stores about its training set."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.pipeline import Pipeline

from skconv._duplicates import compute_fingerprints
from skconv._images.estimator import get_image_spec
from skconv._prediction import split_recipe
from skconv._streaming import validate_model_input
from skconv._utils.base import Array


class TrainingRecord(NamedTuple):
    """Stored on the head as ``training_record_``, until its pipeline is fitted again."""

    fingerprints: Any = ()  # of the images that the head was fitted on
    confusion: Array | None = None  # of the held-out predictions, in the order of `classes_`
    normal_class: str = "normal"  # the label of a novelty detector's training images

    def attach_to(self, model: Pipeline) -> None:
        """Store the fields as plain values, which skops trusts."""
        model[-1].training_record_ = self._asdict()


def get_training_record(model: Pipeline) -> TrainingRecord:
    """Return the record of `model`, which is empty unless `select_recipe` fitted it."""
    return TrainingRecord(**getattr(model[-1], "training_record_", {}))


def compute_training_image_mask(model: Pipeline, images: Any) -> Array:
    """Return a mask of the `images` whose pixels equal those of a training image of `model`.

    Only a model from `cross_validate_recipe`, `select_recipe` or ``skconv fit`` records its
    training images. For any other, the mask is all false.
    """
    if not len(fingerprints := get_training_record(model).fingerprints):
        return np.zeros(len(images), bool)
    views = validate_model_input(split_recipe(model)[0], images)
    dtype = np.dtype(getattr(get_image_spec(model), "options", {}).get("dtype"))
    # Resizing rounded the training integers, but not these floats.
    round_values = dtype.kind != "f" and views[0].dtype.kind == "f"
    return np.isin(compute_fingerprints(views, round_values=round_values), fingerprints)
