"""What the bands of a map hold, for each kind of model."""

import colorsys
import re
from typing import Any

import numpy as np
from sklearn.base import is_outlier_detector

from skconv._utils.base import Array
from skconv._utils.errors import InputError, Parameter

HUE_STEP = (5**0.5 - 1) / 2  # the golden ratio spreads any number of hues evenly


def assign_class_codes(classes: Array) -> Array:
    """Return the number of each class in a map."""
    if classes.dtype.kind in "biuf" and not (classes % 1).any():
        return classes
    # Labels from a table or from directories are text. A float64 holds 15 digits exactly.
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", str(name)) for name in classes):
        return classes.astype(np.int64)
    return np.arange(len(classes))


def get_class_names(model: Any) -> list[str]:
    """Return the name of each of a classifier's `classes_`."""
    return [
        str(int(name) if isinstance(name, float | np.floating) and name.is_integer() else name)
        for name in getattr(model, "class_names_", model.classes_)
    ]


def _select_label_type(codes: list[int]) -> tuple[str, int]:
    """Return the smallest dtype for `codes`, and a nodata value that is not among them."""
    for dtype in ("uint8", "uint16", "int32", "int64"):
        limits = np.iinfo(dtype)
        if limits.min <= min(codes) and max(codes) <= limits.max and len(codes) <= limits.max:
            break
    top = -1 if limits.min else limits.max
    return dtype, max(set(range(top - len(codes), top + 1)) - set(codes))


def _compute_color(code: int) -> tuple[int, ...]:
    """Return the RGB colour of a class, which is the same in every map."""
    color = colorsys.hsv_to_rgb(code * HUE_STEP % 1, 0.7, (0.95, 0.7)[code // 5 % 2])
    return tuple(round(255 * value) for value in color)


class MapBands:
    """Converts a model's predictions to the values of a map's bands."""

    def __init__(self, head: Any, all_classes: bool, labels_only: bool) -> None:
        self.head, self.all_classes = head, all_classes
        self.classes = getattr(head, "classes_", None)
        self.has_probabilities = self.classes is not None and hasattr(head, "predict_proba")
        if labels_only and (all_classes or self.classes is None):
            message = " needs a classifier, and does not go with ", Parameter("all_classes"), "."
            raise InputError(Parameter("labels_only"), *message)
        if all_classes and not self.has_probabilities:
            raise InputError(Parameter("all_classes"), " needs a classifier with predict_proba.")
        if isinstance(self.classes, list):
            raise ValueError("A map holds one class for each cell, but this model has several.")
        self.names, self.dtype = ["prediction"], "float32"
        self.nodata: float = np.nan
        self.tags: dict[str, str] = {}
        self.colors: dict[int, tuple[int, ...]] = {}
        if self.classes is not None:
            self.codes = assign_class_codes(self.classes)
            names = dict(zip(map(int, self.codes), get_class_names(head), strict=True))
            if labels_only or any(name != str(code) for code, name in names.items()):
                self.tags = {f"class_{code}": name for code, name in names.items()}
            if np.abs(self.codes.astype(float)).max() > 2**24:  # beyond float32's exact integers
                self.dtype = "float64"
        self.names += ["probability"] * self.has_probabilities + ["score"] * is_outlier_detector(
            head
        )
        if all_classes:
            self.names += [f"probability of {name}" for name in get_class_names(head)]
        if labels_only:
            self.names, self.has_probabilities = ["class"], False
            self.dtype, self.nodata = _select_label_type(list(names))
            if self.dtype.startswith("u"):  # a TIFF colour table needs uint8 or uint16
                self.colors = {code: _compute_color(code) for code in names}

    def encode_classes(self, class_indices: Array, probabilities: Any) -> Array:
        """Return the bands, along a last axis, for the indices of the predicted classes."""
        bands = [self.codes[class_indices][..., None]]
        if self.has_probabilities:
            bands.append(np.take_along_axis(probabilities, class_indices[..., None], -1))
        bands += [probabilities] * self.all_classes
        return np.concatenate(bands, -1, dtype=self.dtype, casting="unsafe")

    def predict_bands(self, X: Any) -> Array:
        """Return the bands for each sample of the head's input."""
        predicted = np.asarray(self.head.predict(X))
        if self.classes is not None:
            class_indices = (predicted[:, None] == self.classes).argmax(axis=1)
            return self.encode_classes(
                class_indices, self.head.predict_proba(X) if self.has_probabilities else None
            )
        scores = [self.head.decision_function(X)] if "score" in self.names else []
        return np.column_stack([predicted, *scores]).astype(self.dtype)
