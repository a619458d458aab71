"""The heads and linear models as ONNX nodes."""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn import linear_model
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.svm import LinearSVC, LinearSVR

from skconv._export.graph import Tensor
from skconv._export.steps import StepOutput, make_export_error, to_feature_matrix
from skconv._heads import NoveltyDetector, RidgeHeadClassifier, RidgeHeadRegressor
from skconv._heads.kernel import GAMMA
from skconv._heads.reference import ReferenceSet, build_fallback_probabilities

# Exact types, since `coef_` alone does not make a prediction linear: see PoissonRegressor.
SOFTMAX = (
    RidgeHeadClassifier,
    LinearDiscriminantAnalysis,
    linear_model.LogisticRegression,
    linear_model.LogisticRegressionCV,
)
CLASSIFIERS = (
    *SOFTMAX,
    LinearSVC,
    linear_model.Perceptron,
    linear_model.RidgeClassifier,
    linear_model.RidgeClassifierCV,
    linear_model.SGDClassifier,
)
REGRESSORS = (
    RidgeHeadRegressor,
    LinearSVR,
    linear_model.BayesianRidge,
    linear_model.ElasticNet,
    linear_model.ElasticNetCV,
    linear_model.HuberRegressor,
    linear_model.Lasso,
    linear_model.LassoCV,
    linear_model.LinearRegression,
    linear_model.Ridge,
    linear_model.RidgeCV,
    linear_model.SGDRegressor,
)


def convert_head(head: Any, features: StepOutput) -> dict[str, StepOutput]:
    """Return the outputs of a fitted head, by name."""
    if type(head) not in (*CLASSIFIERS, *REGRESSORS, NoveltyDetector):
        raise make_export_error(
            head, "it is not a known linear model. Use one, or export the features, model[:-1]."
        )
    rows = to_feature_matrix(head, features)
    if type(head) is NoveltyDetector:
        return _convert_detector(head, rows)
    if getattr(head, "kernel_", None) == "rbf":
        inputs, coef = _compute_kernel_values(head, rows), head.dual_coef_
    else:
        inputs = rows
        coef = head.coef_.toarray() if scipy.sparse.issparse(head.coef_) else head.coef_
    # Models differ in whether a single target keeps its axis, so probe with a prediction.
    shape = np.shape(head.predict(np.zeros((1, head.n_features_in_))))[1:]
    scores = inputs @ np.atleast_2d(coef).T + head.intercept_
    if type(head) in REGRESSORS:
        return {"value": StepOutput(scores.reshape_items(*shape), shape)}
    if shape:
        raise make_export_error(
            head, "it predicts several labels per image, which is not supported."
        )

    classes = np.array(head.classes_.tolist()) if head.classes_.dtype == object else head.classes_
    classes = np.append(classes, _get_missing_label(classes.dtype))
    classes = classes.astype(object) if classes.dtype.kind == "U" else classes
    class_count = len(head.classes_)
    logits = scores * [0, 1] if class_count == 2 else scores
    class_index = rows.graph.add_node("ArgMax", np.int64, logits, axis=1, keepdims=0)
    # A fully missing image has NaN features.
    missing_mask: Any = np.isnan(logits.apply_operator("ReduceSum", [1], keepdims=0))
    label_index = class_index.replace(missing_mask, class_count)
    outputs = {
        "label": StepOutput(rows.graph.add_node("Gather", classes.dtype, classes, label_index), ())
    }
    if hasattr(head, "predict_proba"):
        probabilities = _compute_probabilities(head, logits)
        if type(head) is RidgeHeadClassifier and (reference := head.get_reference_set()):
            confidence = reference.compute_confidence(_compute_distances(reference, rows))
            table = build_fallback_probabilities(head.class_prior_)
            fallback = rows.graph.add_node("Gather", np.float64, table, class_index)
            probabilities = confidence * probabilities + (1 - confidence) * fallback
        outputs["probabilities"] = StepOutput(probabilities, (class_count,))
    else:
        shape = () if class_count == 2 else (class_count,)
        outputs["scores"] = StepOutput(scores.reshape_items(*shape), shape)
    return outputs


def _convert_detector(detector: Any, rows: Tensor) -> dict[str, StepOutput]:
    """Return the outputs "label" and "scores", as `predict` and `decision_function` do."""
    reference = detector.get_reference_set()
    distances, calibration = _compute_distances(reference, rows), reference.calibration_distances
    larger_counts = (distances <= calibration).astype(np.float64).apply_operator("ReduceSum", [1])
    tail = np.exp(np.maximum(distances - calibration[-1], 0) / -reference.tail_scale)
    p_values = (larger_counts + 1) / (len(calibration) + 1) * tail
    missing_mask: Any = np.isnan(rows.apply_operator("ReduceSum", [1], keepdims=0))
    scores = (p_values - detector.offset_).reshape_items().replace(missing_mask, np.nan)
    labels = 2 * (scores >= 0).astype(np.int64) - 1
    labels = labels.replace(missing_mask, _get_missing_label(labels.dtype))
    return {"label": StepOutput(labels, ()), "scores": StepOutput(scores, ())}


def _compute_distances(reference: ReferenceSet, rows: Any) -> Any:
    """Return `reference.compute_distances` of `rows`, as a column."""
    column_count, width = len(reference.mean), reference.rows.shape[1]
    padding = -column_count % width
    scaled = ((rows - reference.mean) * reference.factors).apply_operator("Pad", [0, 0, 0, padding])
    folded = scaled.reshape_items((column_count + padding) // width, width)
    projected = folded.apply_operator("ReduceSum", [1], keepdims=0)
    # The reference rows are stored in float32, and the runtime converts them once.
    reference_rows = rows.graph.add_node("Identity", np.float32, reference.rows.T).astype(
        np.float64
    )
    squares = (projected * projected).apply_operator("ReduceSum", [1]) - 2 * (
        projected @ reference_rows
    )
    squares = squares + np.square(reference.rows, dtype=np.float64).sum(axis=1)
    nearest = []
    for _ in range(reference.neighbor_count):  # TopK has two outputs, which `Graph` cannot declare
        index = rows.graph.add_node("ArgMin", np.int64, squares, axis=1)
        nearest.append(squares.apply_operator("GatherElements", index, axis=1))
        squares = squares.apply_operator("ScatterElements", index, nearest[-1] + np.inf, axis=1)
    return sum(np.sqrt(np.maximum(square, 0)) for square in nearest) / len(nearest)


def _compute_kernel_values(head: Any, rows: Any) -> Tensor:
    """Return the Gaussian kernel between `rows` and the head's landmarks."""
    centered = rows - head.center_
    norms = np.maximum(centered.apply_operator("ReduceL2", [1]), np.finfo(np.float64).tiny)
    # The product keeps the landmarks' dtype, since they are most of the file.
    cosines = (centered / norms).astype(head.landmarks_.dtype) @ head.landmarks_.T
    return np.exp(2 * GAMMA * (cosines.astype(np.float64) - 1))


def _get_missing_label(dtype: np.dtype[Any]) -> Any:
    """Return the label for a fully missing image: a `dtype` value unlikely to be a class."""
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min or np.iinfo(dtype).max)
    return dtype.type(np.nan if dtype.kind == "f" else "")


def _compute_probabilities(head: Any, logits: Any) -> Tensor:
    if type(head) not in SOFTMAX:
        if head.loss != "log_loss":
            raise make_export_error(
                head, f"the probabilities of loss={head.loss!r} are not supported."
            )
        if len(head.classes_) > 2:  # one sigmoid for each class, divided by their sum
            logits = -np.maximum(-logits, 0) - np.log(1 + np.exp(-abs(logits)))  # its logarithm
    return logits.apply_operator("Softmax", axis=1)
