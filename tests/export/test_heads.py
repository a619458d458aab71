"""The exported heads give the same outputs as the estimators."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skconv import NoveltyDetector, RidgeHeadClassifier, RidgeHeadRegressor, to_onnx

ROWS = np.random.default_rng(0).normal(size=(90, 600)) + 3 * np.eye(3).repeat(30, 0).repeat(200, 1)
# Typical rows, then rows that are increasingly far from the training rows.
TEST_ROWS = np.r_[ROWS[1::10], ROWS[1::10] * np.geomspace(1.02, 3, 9)[:, None], np.zeros((1, 600))]


def run_exported_head(head, rows):
    """Return the outputs of the exported `head` by name."""
    onnxruntime = pytest.importorskip("onnxruntime")
    exported = to_onnx(head, rows.shape[1:], dtype=rows.dtype)
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {"images": rows}), strict=True))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_an_exported_classifier_matches(kernel, class_count, dtype):
    labels = (np.arange(45) // 15).clip(max=class_count - 1)
    head = RidgeHeadClassifier(kernel=kernel).fit(ROWS[::2].astype(dtype), labels)
    rows = TEST_ROWS.astype(dtype)
    outputs = run_exported_head(head, rows)
    assert_allclose(outputs["probabilities"], head.predict_proba(rows), atol=1e-4)
    assert_array_equal(outputs["label"], head.predict(rows))


@pytest.mark.parametrize("columns", [0, [0], [0, 300]])
def test_an_exported_rbf_regressor_matches(columns):
    head = RidgeHeadRegressor(kernel="rbf").fit(ROWS[::2], ROWS[::2, columns])
    assert_allclose(run_exported_head(head, TEST_ROWS)["value"], head.predict(TEST_ROWS), atol=1e-6)


def test_an_exported_novelty_detector_matches():
    detector = NoveltyDetector(significance=0.05).fit(ROWS[::2])
    outputs = run_exported_head(detector, np.r_[TEST_ROWS, np.full((1, 600), np.nan)])
    assert_allclose(outputs["scores"], [*detector.decision_function(TEST_ROWS), np.nan], atol=1e-9)
    assert_array_equal(outputs["label"], [*detector.predict(TEST_ROWS), np.iinfo(np.int64).min])
    assert set(outputs["label"][:-1]) == {-1, 1}
