"""Scores and class counts with confidence intervals, as text and as an HTML page."""

from skconv._intervals import Interval
from skconv.reporting._counts import estimate_class_counts
from skconv.reporting._report import write_report
from skconv.reporting._scores import ClassScores, Scores, compute_scores

__all__ = [
    "ClassScores",
    "Interval",
    "Scores",
    "compute_scores",
    "estimate_class_counts",
    "write_report",
]
