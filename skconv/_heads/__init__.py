"""The final steps of a recipe: the ridge heads, the scaler and the novelty detector."""

import warnings
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, softmax
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import assert_all_finite, check_consistent_length
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from skconv._heads.batches import compute_column_moments, get_float_dtype, map_batches
from skconv._heads.calibration import Calibrator
from skconv._heads.checks import check_features, check_no_missing, check_weights
from skconv._heads.kernel import Model, compute_gaussian_kernel, fit_model, normalize_rows
from skconv._heads.novelty import Head, NoveltyDetector
from skconv._heads.problem import Problem, build_problem, disable_tuning
from skconv._heads.reference import build_fallback_probabilities, build_reference_set
from skconv._heads.scaler import FeatureScaler
from skconv._heads.solver import estimate_working_bytes
from skconv._utils.base import Array
from skconv._utils.validation import check_memory, check_number, check_option

__all__ = ["FeatureScaler", "NoveltyDetector", "RidgeHeadClassifier", "RidgeHeadRegressor"]

type Kernel = Literal["auto", "linear", "rbf"]

MIN_RELATIVE_ERROR = 1e-15  # keeps the loss of a constant target positive


class _RidgeHead(Head):
    __metadata_request__fit: ClassVar = {"sample_weight": True, "groups": True}
    __metadata_request__score: ClassVar = {"sample_weight": True}

    _coef: Array  # of the columns, or of the landmarks
    intercept_: Any

    def __init__(
        self,
        n_regions: int = 1,
        *,
        kernel: Kernel = "auto",
        alpha: float | Literal["auto"] = "auto",
    ) -> None:
        self.n_regions = n_regions
        self.kernel = kernel
        self.alpha = alpha

    @property
    def coef_(self) -> Array:
        """The weights of the columns, for the linear kernel."""
        return self._get_coef("coef_", "linear")

    @property
    def dual_coef_(self) -> Array:
        """The weights of the landmarks, for the Gaussian kernel."""
        return self._get_coef("dual_coef_", "rbf")

    def _get_coef(self, name: str, kernel: str) -> Array:
        check_is_fitted(self)
        if self.kernel_ != kernel:
            raise AttributeError(
                f"{name} is not available, because kernel_={self.kernel_!r}. "
                f"Fit with kernel={kernel!r}."
            )
        return self._coef

    def _reset_and_check_targets(self, y: Any, sample_weight: Any) -> None:
        self._reset_fit()
        check_no_missing(y, "y")
        check_no_missing(sample_weight, "sample_weight")

    def _build_problem(
        self, X: Array, Y: Array, weight: Array, classes: Array, groups: Any
    ) -> Problem:
        check_number(self.n_regions, "n_regions", 1, integer=True)
        check_option(self.kernel, "kernel", ("auto", "linear", "rbf"))
        if self.alpha != "auto":
            check_number(self.alpha, 'alpha, unless it is "auto",', 0, ends="()")
        n_regions = self.n_regions
        if X.shape[1] % n_regions:
            warnings.warn(
                f"n_regions={n_regions} does not divide the {X.shape[1]:,} columns, so the head "
                "treats them as one region. Set n_regions to the number of regions in the last "
                "pooler's grid, or to 1.",
                stacklevel=3,
            )
            n_regions = 1
        description = (
            f"Fitting {Y.shape[1]:,} outputs to {X.shape[1]:,} features, with working memory"
        )
        size = estimate_working_bytes(len(X), X.shape[1], Y.shape[1])
        check_memory((size,), np.uint8, description, "Use fewer filters.")
        alpha = None if self.alpha == "auto" else float(self.alpha)
        return build_problem(X, Y, weight, classes, groups, n_regions, alpha)

    def _store_model(self, problem: Problem, model: Model) -> None:
        """Store the fitted attributes that the classifier and the regressor share."""
        self.kernel_ = "linear" if model.landmarks is None else "rbf"
        self.landmarks_, self.center_ = model.landmarks, problem.mean
        self.locality_ = model.solution.locality
        self.n_groups_: int | None = int(problem.group.max()) + 1
        self._reference = build_reference_set(problem)._asdict()

    def _compute_scores(self, X: ArrayLike) -> Array:
        check_is_fitted(self)
        rows = check_features(self, X, reset=False)
        dtype = get_float_dtype(rows)
        coef = self._coef.T.astype(dtype)
        landmarks = None if self.landmarks_ is None else self.landmarks_.astype(dtype, copy=False)

        def score_batch(batch: Array, _: slice) -> Array:
            assert_all_finite(batch, input_name="X")
            if landmarks is not None:
                batch = compute_gaussian_kernel(normalize_rows(batch, self.center_), landmarks)
            return batch @ coef

        return np.concatenate(list(map_batches(score_batch, rows))) + self.intercept_

    def _migrate(self, state: dict[str, Any], version: int) -> None:
        if version < 2:
            state["alpha"] = "auto"
            if "coef_" in state:
                state["n_groups_"] = None
        if version < 3:
            state["kernel"] = "linear"
            if "coef_" in state:
                state.update(_coef=state.pop("coef_"), kernel_="linear")
                state.update(landmarks_=None, center_=None, _reference=None)


class RidgeHeadClassifier(ClassifierMixin, _RidgeHead):
    """Ridge regression on class indicators, with a softmax at a fitted temperature.

    The kernel, the penalty, the locality, the temperature and an offset for rare classes minimise
    the log loss on held-out rows. Near duplicates are held out together, and so are the `groups`
    passed to `fit`. The model is then fitted on all rows.

    Parameters
    ----------
    n_regions : int, default=1
        How many regions the columns were pooled over. The head then also chooses how much a
        filter's weight may differ between regions: freely for objects, and hardly for textures.
        A number that does not divide the columns gives a warning, and counts as 1.
    kernel : {"auto", "linear", "rbf"}, default="auto"
        "rbf" is a Gaussian kernel on centred rows of unit length, with up to 3,000 training rows
        as landmarks. It ignores `n_regions`. "auto" selects the kernel with the lower held-out
        loss. It is "linear" if `n_regions` exceeds 1, `alpha` is a number, or there are more than
        8,192 columns.
    alpha : "auto" or float, default="auto"
        The penalty on the squared weights, against the weighted sum of squared errors.
    class_weight : "balanced", dict or None, default=None
        A factor on the weight of each class's rows. "balanced" gives all classes the same total.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels of the rows with positive weight.
    class_prior_ : ndarray of shape (n_classes,)
        Each class's fraction of the total weight.
    kernel_ : {"linear", "rbf"}
        The kernel that was used.
    coef_, intercept_ : ndarray
        The logits' weights, with the shapes and the meaning of ``LogisticRegression``'s. Only the
        linear kernel has `coef_`.
    dual_coef_ : ndarray
        For "rbf", the weights of the kernel values between a row and the landmarks.
    landmarks_ : ndarray of shape (n_landmarks, n_features) or None
        For "rbf", training rows minus `center_`, scaled to unit length.
    center_ : ndarray of shape (n_features,)
        The weighted mean of the training rows.
    alpha_ : float
        The penalty that was used.
    locality_ : float
        From 1, for regions that are independent, down to 0.05, for nearly global pooling.
    n_groups_ : int
        The number of groups. A row with no duplicates and no user group counts as one.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from skconv import RidgeHeadClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> RidgeHeadClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    def __init__(
        self,
        n_regions: int = 1,
        *,
        kernel: Kernel = "auto",
        alpha: float | Literal["auto"] = "auto",
        class_weight: dict[Any, float] | Literal["balanced"] | None = None,
    ) -> None:
        super().__init__(n_regions, kernel=kernel, alpha=alpha)
        self.class_weight = class_weight

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit on the features `X` and the labels `y`. `groups` identifies each row's source."""
        self._reset_and_check_targets(y, sample_weight)
        labels = validate_data(self, y=y)
        rows = check_features(self, X, reset=True, min_rows=2)
        check_consistent_length(rows, labels)
        check_classification_targets(labels)
        weight = check_weights(sample_weight, len(rows))
        if self.class_weight is not None:
            weight = check_weights(
                self._apply_class_weight(labels, weight), len(rows), "class_weight"
            )
        self.classes_ = np.unique(labels[weight > 0])
        if len(self.classes_) < 2:
            raise ValueError(f"Found only 1 class, {self.classes_[0]}. At least 2 are needed.")
        classes = np.where(weight > 0, np.searchsorted(self.classes_, labels), 0)
        indicators = (classes[:, None] == np.arange(len(self.classes_))).astype(np.float64)
        problem = self._build_problem(rows, indicators, weight, classes, groups)
        calibrate = Calibrator(classes, problem.group, problem.duplicate_group, weight)
        tuned_problem = problem if calibrate.can_hold_out else disable_tuning(problem)
        model = fit_model(
            tuned_problem, lambda *held_out: np.r_[calibrate(*held_out).loss], self.kernel
        )
        solution = model.solution
        inverse_temperature, offsets, _ = calibrate(solution.predicted, solution.held_out_index)
        coef = inverse_temperature * solution.coef.T
        intercept = inverse_temperature * model.intercept + offsets
        if len(self.classes_) == 2:
            coef, intercept = np.diff(coef, axis=0), np.diff(intercept)
        self._store_model(problem, model)
        self.class_prior_ = calibrate.class_totals / weight.sum()
        self.alpha_ = float(solution.alpha[0])
        self._coef, self.intercept_ = coef, intercept
        return self

    def decision_function(self, X: ArrayLike) -> Array:
        """Return the logits: one for each class, or that of the second of two."""
        scores = self._compute_scores(X)
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict_proba(self, X: ArrayLike) -> Array:
        """Return each class's probability, which approaches its prior for unusual rows."""
        logits = self.decision_function(X)
        if logits.ndim == 1:
            probabilities = expit(np.outer(logits, [-1, 1]))
        else:
            probabilities = softmax(logits, axis=1)
        if (reference := self.get_reference_set()) is None:
            return probabilities
        distances = reference.compute_distances(check_features(self, X, reset=False))
        confidence = reference.compute_confidence(distances)[:, None]
        fallback = build_fallback_probabilities(self.class_prior_)[probabilities.argmax(axis=1)]
        return confidence * probabilities + (1 - confidence) * fallback

    def predict(self, X: ArrayLike) -> Array:
        """Return the most probable class."""
        logits = self.decision_function(X)
        return self.classes_[(logits > 0).astype(int) if logits.ndim == 1 else logits.argmax(1)]

    def _apply_class_weight(self, labels: Array, weight: Array) -> Array:
        used, weight = weight > 0, weight.copy()
        used_classes, index = np.unique(labels[used], return_inverse=True)
        weight[used] *= compute_class_weight(
            self.class_weight, classes=used_classes, y=labels[used], sample_weight=weight[used]
        )[index]
        return weight

    def _migrate(self, state: dict[str, Any], version: int) -> None:
        super()._migrate(state, version)
        if version < 2:
            state["class_weight"] = None
        if version < 3 and "_coef" in state:
            state["class_prior_"] = None


class RidgeHeadRegressor(MultiOutputMixin, RegressorMixin, _RidgeHead):
    """Ridge regression that selects its kernel, and a penalty for each target, by held-out error.

    Parameters
    ----------
    n_regions : int, default=1
        As for `RidgeHeadClassifier`.
    kernel : {"auto", "linear", "rbf"}, default="auto"
        As for `RidgeHeadClassifier`. All targets share one kernel.
    alpha : "auto" or float, default="auto"
        As for `RidgeHeadClassifier`.

    Attributes
    ----------
    coef_, intercept_ : ndarray
        The weights, with the shapes of ``Ridge``'s. Only the linear kernel has `coef_`.
    alpha_ : float or ndarray of shape (n_targets,)
        The penalty of each target; a float for a 1-D `y`.
    kernel_, dual_coef_, landmarks_, center_, locality_, n_groups_
        As for `RidgeHeadClassifier`.
    """

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit on the features `X` and the targets `y`. `groups` is as for the classifier."""
        self._reset_and_check_targets(y, sample_weight)
        targets = validate_data(self, y=y, multi_output=True, y_numeric=True)
        rows = check_features(self, X, reset=True, min_rows=2)
        check_consistent_length(rows, targets)
        weight = check_weights(sample_weight, len(rows))
        Y = targets.reshape(len(rows), -1).astype(np.float64)
        assert_all_finite(Y, input_name="y")  # a string may convert to NaN
        variance = np.where(np.ptp(Y[weight > 0], axis=0), compute_column_moments(Y, weight)[2], 1)

        def compute_losses(predicted: Array, index: Array) -> Array:
            errors = np.average((predicted - Y[index]) ** 2, 0, weight[index])
            return errors / variance + MIN_RELATIVE_ERROR

        problem = self._build_problem(rows, Y, weight, np.zeros(len(rows), int), groups)
        model = fit_model(problem, compute_losses, self.kernel)
        self._store_model(problem, model)
        index = 0 if targets.ndim == 1 else slice(None)
        self.alpha_ = model.solution.alpha[index]
        self._coef, self.intercept_ = model.solution.coef.T[index], model.intercept[index]
        return self

    def predict(self, X: ArrayLike) -> Array:
        """Return the predicted targets."""
        return self._compute_scores(X)
