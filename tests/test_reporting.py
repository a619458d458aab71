import re

import numpy as np
import scipy.stats

from skconv.reporting import compute_scores, write_report
from skconv.reporting._report import format_target


def test_scores_are_those_counted_by_hand():
    labels, predictions = list("aaaaaabbc"), list("aaaaabbaa")
    low, high = scipy.stats.binomtest(6, 9).proportion_ci()
    accuracy, balanced_accuracy, *lines = str(compute_scores(labels, predictions)).splitlines()
    assert accuracy == f"Accuracy: 66.7% (95% interval: {low:.1%} to {high:.1%})"
    assert balanced_accuracy.startswith("Balanced accuracy: 44.4% (95% interval: ")
    assert lines == [
        "Always guessing the commonest class: 66.7% (a)",
        "  precision  recall  images  class",
        "      71.4%   83.3%       6  a",
        "      50.0%   50.0%       2  b",
        "          -    0.0%       1  c",
    ]


def test_errors_that_share_a_group_widen_the_interval():
    labels, groups = np.arange(100) % 2, np.arange(100) // 10
    predictions = np.where(groups < 2, 1 - labels, labels)
    independent = compute_scores(labels, predictions).intervals["accuracy"]
    grouped = compute_scores(labels, predictions, groups=groups).intervals["accuracy"]
    assert grouped.low < 0.5 < 0.7 < independent.low


def test_constant_targets_have_no_r2():
    assert "R2: undefined\n" in str(compute_scores([1.0, 1.0], [1.0, 2.0]))


def test_report_of_grey_arrays_escapes_all_text(tmp_path):
    images, text = np.random.default_rng(0).random((3, 8, 8)), "<script>{{ 6 * 7 }}"
    options = {"title": text, "notes": [text], "error_probabilities": [0.1, 0.9, 0.2]}
    write_report(tmp_path / "r.html", images, [text, "b", "b"], [text, text, "b"], **options)
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page
    assert "<h1>&lt;script&gt;{{ 6 * 7 }}</h1>" in page
    assert re.findall(r"<small>(\d)</small>", page) == ["1", "1"]  # doubtful, and a mistake


def test_the_report_shows_enough_digits_to_see_an_error():
    assert format_target(1e9 + 12.34, 2.5) == "1000000012.3"
    assert format_target(1 / 3, 0.2) == "0.333333"
