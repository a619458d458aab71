"""The scores that `fit`, `score` and the report show."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn import metrics

from skconv import _intervals
from skconv._intervals import Interval

# The title and the format of each metric.
_FORMATS = {
    "accuracy": ("Accuracy", ".1%"),
    "balanced_accuracy": ("Balanced accuracy", ".1%"),
    "r2": ("R2", ".3f"),
    "mean_absolute_error": ("Mean absolute error", ".4g"),
    "root_mean_squared_error": ("Root mean squared error", ".4g"),
}
_ESTIMATORS = {
    "accuracy": _intervals.estimate_accuracy,
    "balanced_accuracy": _intervals.estimate_balanced_accuracy,
    "r2": _intervals.estimate_r2,
    "mean_absolute_error": _intervals.estimate_mean_absolute_error,
    "root_mean_squared_error": _intervals.estimate_root_mean_squared_error,
}


class ClassScores(NamedTuple):
    """The scores of one class. `precision` is NaN if the class is never predicted."""

    label: Any
    precision: float
    recall: float
    support: int

    @property
    def dice(self) -> float:
        """The Dice coefficient, which is the harmonic mean of the precision and the recall."""
        return self.recall and 2 * self.precision * self.recall / (self.precision + self.recall)

    @property
    def iou(self) -> float:
        """The intersection of the labelled and the predicted samples, over their union."""
        return self.dice / (2 - self.dice)

    def format_cells(self) -> tuple[str, str, str, str]:
        """Return the fields as text."""
        precision = "-" if math.isnan(self.precision) else f"{self.precision:.1%}"
        return str(self.label), precision, f"{self.recall:.1%}", f"{self.support:,}"


@dataclasses.dataclass(frozen=True)
class Scores:
    """The result of `compute_scores`. Print it for the text that the command line shows.

    Attributes
    ----------
    values : dict of str to float
        "accuracy" and "balanced_accuracy"; or "r2", "mean_absolute_error" and
        "root_mean_squared_error". R2 is NaN for constant targets.
    baseline : float
        The accuracy of the most common class, or the mean absolute error of the mean target.
    classes : list of ClassScores
        The precision, recall, IoU, Dice and support of each class; empty for numeric targets.
    intervals : dict of str to Interval
        The 95% confidence interval of each of `values`; empty for pixels.
    unit : {"images", "pixels"}
        What the support counts.
    """

    values: dict[str, float]
    baseline: float
    classes: list[ClassScores]
    intervals: dict[str, Interval]
    unit: str = "images"

    def format_value(self, metric: str) -> str:
        """Return one of `values` as text."""
        value = self.values[metric]
        return "undefined" if math.isnan(value) else format(value, _FORMATS[metric][1])

    def format_rows(self) -> dict[str, str]:
        """Return the overall scores and the baseline as text, by title."""
        rows = {}
        for metric in self.values:
            title, spec = _FORMATS[metric]
            rows[title] = self.format_value(metric)
            if interval := self.intervals.get(metric):
                rows[title] += f" (95% interval: {interval.low:{spec}} to {interval.high:{spec}})"
        if self.unit == "pixels":
            rows["Mean IoU"] = f"{np.mean([scores.iou for scores in self.classes]):.1%}"
            rows["Mean Dice"] = f"{np.mean([scores.dice for scores in self.classes]):.1%}"
        if not self.classes:
            baseline = f"a mean absolute error of {self.baseline:.4g}"
            return rows | {"Always guessing the mean": baseline}
        label = max(self.classes, key=lambda scores: scores.support).label
        return rows | {"Always guessing the commonest class": f"{self.baseline:.1%} ({label})"}

    def __str__(self) -> str:
        lines = [f"{title}: {text}" for title, text in self.format_rows().items()]
        if self.classes:
            header = "class", "precision", "recall", self.unit
            rows = [header, *(scores.format_cells() for scores in self.classes)]
            width = max(len(row[-1]) for row in rows)
            overlaps = [""] * len(rows)
            if self.unit == "pixels":
                overlaps = [f"{'IoU':>8}{'Dice':>8}"]
                overlaps += [f"{scores.iou:8.1%}{scores.dice:8.1%}" for scores in self.classes]
            for (label, precision, recall, support), overlap in zip(rows, overlaps, strict=True):
                lines.append(f"{precision:>11}{recall:>8}{overlap}  {support:>{width}}  {label}")
        return "\n".join(lines)


def compute_scores(
    labels: ArrayLike,
    predictions: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    cross_validated: bool = False,
    pixel_counts: ArrayLike | None = None,
) -> Scores:
    """Score predictions against their labels, with 95% confidence intervals.

    The intervals assume that the groups are a random sample, which suggested images are not.

    Parameters
    ----------
    labels, predictions : array-like of shape (n,)
        Floating-point labels are numeric targets, and any others are classes.
    groups : array-like of shape (n,), default=None
        Each image's source, such as its patient. None counts every image as independent.
    cross_validated : bool, default=False
        Whether the predictions come from cross-validation, which widens the intervals.
    pixel_counts : array-like of shape (n,), default=None
        For a pixel classifier, the number of pixels that have each pair of label and prediction.

    Returns
    -------
    Scores
        The overall scores, and those of each class.
    """
    labels, predictions = np.asarray(labels), np.asarray(predictions)

    def estimate_intervals(values: dict[str, float]) -> dict[str, Interval]:
        return {
            metric: _ESTIMATORS[metric](
                labels, predictions, groups, cross_validated=cross_validated
            )
            for metric, value in values.items()
            if pixel_counts is None and not math.isnan(value)
        }

    if labels.dtype.kind == "f":
        values = {
            "r2": metrics.r2_score(labels, predictions) if np.ptp(labels) else math.nan,
            "mean_absolute_error": metrics.mean_absolute_error(labels, predictions),
            "root_mean_squared_error": metrics.root_mean_squared_error(labels, predictions),
        }
        baseline = np.abs(labels - labels.mean()).mean()
        return Scores(values, baseline, [], estimate_intervals(values))
    classes = np.unique(labels)
    precisions, recalls, _, supports = metrics.precision_recall_fscore_support(
        labels,
        predictions,
        labels=classes,
        average=None,
        sample_weight=pixel_counts,
        zero_division=np.nan,
    )
    values = {
        "accuracy": metrics.accuracy_score(labels, predictions, sample_weight=pixel_counts),
        "balanced_accuracy": float(recalls.mean()),
    }
    columns = (each.tolist() for each in (classes, precisions, recalls, supports.astype(int)))
    unit = "images" if pixel_counts is None else "pixels"
    class_scores = list(map(ClassScores, *columns, strict=True))
    baseline = supports.max() / supports.sum()
    return Scores(values, baseline, class_scores, estimate_intervals(values), unit)
