"""The base class of estimators that read images, and the search for a model's input step."""

import dataclasses
import math
from typing import Any

from skconv._images.spec import ImageSpec, ReadOptions, ValueRange
from skconv._utils.base import Estimator
from skconv._utils.composition import get_input_steps, get_wrapped_estimators


class ImageEstimator(Estimator):
    """An estimator that passes its input to `validate_images`, and stores the resulting spec."""

    image_spec_: ImageSpec | None  # None if the input was the output of an earlier layer

    @property
    def image_form_(self) -> ReadOptions:
        """The arguments of `ImageFiles` that read new files as the training images were read."""
        return self._get_spec().options

    @image_form_.setter
    def image_form_(self, options: ReadOptions) -> None:
        self.image_spec_ = self._get_spec().with_options(options)

    @property
    def pixel_size_(self) -> tuple[float, float] | None:
        """The minimum and the maximum side of a training pixel in metres, if it is known."""
        return self._get_spec().pixel_size

    def _get_spec(self) -> ImageSpec:
        if self.image_spec_ is None:
            raise AttributeError("This step was fitted on feature maps, not on images.")
        return self.image_spec_

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if spec := state.get("image_spec_"):
            state["image_spec_"] = spec.to_state()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        spec_state = state.get("image_spec_")
        super().__setstate__(state)
        if spec_state:
            self.image_spec_ = ImageSpec.from_state(spec_state)


def migrate_image_spec(state: dict[str, Any]) -> None:
    """Replace the attributes that described the training images in format 2 with an `ImageSpec`."""
    options, pixel_size = state.pop("image_form_", None), state.pop("pixel_size_", None)
    old_range, file_size = state.pop("_seen"), state.pop("_file_size", None)
    nodata, band_tags = state.pop("_fills", ()), state.pop("_band_tags", None)
    if options is None and old_range is None:
        state["image_spec_"] = None
        return
    options = options or ReadOptions()  # format 1, for which `load` derives them
    value_range = old_range and ValueRange(*map(old_range.get, ("low", "high", "top", "counts")))
    spec = ImageSpec(options, value_range, file_size, None, pixel_size, None, True, tuple(nodata))
    if pixel_size and file_size and options.get("size"):
        ratio = math.sqrt(math.prod(options["size"]) / math.prod(file_size))
        spec = dataclasses.replace(
            spec, file_pixel_size=(pixel_size[0] * ratio, pixel_size[1] * ratio)
        )
    state["image_spec_"] = dataclasses.replace(spec, band_tags=band_tags)


def find_input_step(model: Any) -> Any:
    """Return the first `ImageEstimator` that reads the input of `model`, or None."""
    for step in get_input_steps(model):
        if isinstance(step, ImageEstimator):
            return step
        if inner := next(filter(None, map(find_input_step, get_wrapped_estimators(step))), None):
            return inner
    return None


def get_image_spec(model: Any) -> ImageSpec | None:
    """Return the spec of a model's training images, with any `image_form_` that is set on it."""
    spec = getattr(find_input_step(model), "image_spec_", None)
    if isinstance(options := vars(model).get("image_form_"), dict):
        return (spec or ImageSpec({})).with_options(options)  # type: ignore[arg-type]
    return spec
