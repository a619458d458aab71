"""Class counts that are corrected for a model's errors."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from sklearn.pipeline import Pipeline

from skconv import _intervals
from skconv._intervals import Interval
from skconv.model_selection._record import get_training_record


def estimate_class_counts(model: Pipeline, predictions: Iterable[Any]) -> dict[Any, Interval]:
    """Return the number of images in each class, corrected for the model's errors.

    The correction uses the error rates of the model's held-out predictions. The class frequencies
    may differ from those in training, but each class must look as it did.

    Parameters
    ----------
    model : Pipeline
        A classifier from `cross_validate_recipe`, `select_recipe` or ``skconv fit``.
    predictions : iterable of labels
        Its prediction for each new image.

    Returns
    -------
    dict of label to Interval
        The estimate and its 95% interval, in images, for each of ``model.classes_``.
    """
    if (confusion := get_training_record(model).confusion) is None:
        raise ValueError(
            "The model has no held-out predictions of classes, which corrected counts need. Fit a "
            "classifier with 'skconv fit' or cross_validate_recipe, on several images a class."
        )
    counts, classes = Counter(map(str, predictions)), model.classes_.tolist()
    if unknown := counts.keys() - set(map(str, classes)):
        raise ValueError(f"predictions holds {min(unknown)!r}, which is not in model.classes_.")
    intervals = _intervals.estimate_class_counts([counts[str(c)] for c in classes], confusion)
    return dict(zip(classes, intervals, strict=True))
