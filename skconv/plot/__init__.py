"""Visualisations of fitted models, in the style of scikit-learn's displays.

Each display has ``from_estimator``, which computes and draws, and ``plot``, which draws again.
Both take an optional ``ax`` and return the display, with its ``ax_`` and ``figure_``. Drawing
needs matplotlib, which ``pip install 'skconv[plot]'`` adds; `filter_grid` does not.
"""

from skconv.plot._displays import (
    FeatureMapDisplay,
    FilterDisplay,
    TrainingCurveDisplay,
    WhiteningDisplay,
)
from skconv.plot._evidence import EvidenceDisplay
from skconv.plot._rendering import filter_grid
from skconv.plot._segmentation import SegmentationDisplay

__all__ = [
    "EvidenceDisplay",
    "FeatureMapDisplay",
    "FilterDisplay",
    "SegmentationDisplay",
    "TrainingCurveDisplay",
    "WhiteningDisplay",
    "filter_grid",
]
