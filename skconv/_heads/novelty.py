"""The `score_samples` method of every head, and the head that needs no labels."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OutlierMixin
from sklearn.utils.validation import check_is_fitted

from skconv._heads.checks import check_features
from skconv._heads.problem import build_problem
from skconv._heads.reference import ReferenceSet, build_reference_set
from skconv._utils.base import Array, Estimator
from skconv._utils.validation import check_number


class Head(Estimator):
    """An estimator that stores a `ReferenceSet` of its training rows."""

    _reference: dict[str, Any] | None  # plain values, which skops trusts

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_reference")

    def get_reference_set(self) -> ReferenceSet | None:
        """Return the rows that `score_samples` compares with; None for a model of skconv 0.2."""
        check_is_fitted(self)
        return None if self._reference is None else ReferenceSet(**self._reference)

    def score_samples(self, X: ArrayLike) -> Array:
        """Return how typical each row is of the training rows, as a conformal p-value.

        About 1% of new rows from the training distribution score below 0.01.
        """
        if (reference := self.get_reference_set()) is None:
            raise ValueError(
                f"This {type(self).__name__} was saved by skconv 0.2 or earlier, without the "
                "reference rows that score_samples needs. Fit it again."
            )
        distances = reference.compute_distances(check_features(self, X, reset=False))
        return reference.compute_p_values(distances)

    def _reset_fit(self) -> None:
        # If a fit fails, a pipeline must not combine its new filters with the old head.
        self.__dict__.pop("_reference", None)


class NoveltyDetector(OutlierMixin, Head):
    """Flag rows that are unlike the training rows, which should all be normal.

    The score is a conformal p-value of the mean distance to the three nearest of up to 1,000
    training rows. It is calibrated by holding out each of those rows with its near duplicates and
    its group. Use it as a recipe's `head`.

    Parameters
    ----------
    significance : float, default=0.01
        The p-value below which `predict` returns -1. It is the expected fraction of false alarms
        among new normal rows.

    Attributes
    ----------
    offset_ : float
        Equal to `significance`; ``decision_function = score_samples - offset_``.

    Examples
    --------
    >>> import numpy as np
    >>> from skconv import NoveltyDetector
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> NoveltyDetector().fit(X).predict([[0, 0, 0, 0, 0], [9, 0, 0, 0, 0]]).tolist()
    [1, -1]
    """

    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(self, *, significance: float = 0.01) -> None:
        self.significance = significance

    def fit(self, X: ArrayLike, y: object = None, groups: ArrayLike | None = None) -> Self:
        """Fit on the features `X`. `y` is ignored, and `groups` identifies each row's source."""
        self._reset_fit()
        check_number(self.significance, "significance", 0, 1, ends="()")
        rows = check_features(self, X, reset=True, min_rows=2)
        zeros = np.zeros(len(rows), int)
        problem = build_problem(rows, zeros[:, None], np.ones(len(rows)), zeros, groups, 1, None)
        self.offset_ = float(self.significance)
        self._reference = build_reference_set(problem)._asdict()
        return self

    def decision_function(self, X: ArrayLike) -> Array:
        """Return the p-values minus `offset_`, which are negative for novel rows."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> Array:
        """Return -1 for novel rows, and 1 for the others."""
        return np.where(self.decision_function(X) < 0, -1, 1)
