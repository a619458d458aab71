"""Print the scores of a pixel classifier, and write its report."""

from argparse import Namespace
from collections.abc import Mapping, Sequence

import numpy as np

from skconv._segmentation import PixelClassifier
from skconv.cli._output import print_message
from skconv.reporting import compute_scores, write_report

type PixelCounts = Mapping[tuple[int, int], int]  # by label and prediction


def report_held_out_scores(model: PixelClassifier, args: Namespace) -> None:
    """Print the scores on the groups that `fit` held out, and write them to --report."""
    # Rounding the cumulative sums keeps each row's total, which is the class's pixel count.
    cumulative = np.rint(model.held_out_confusion_.cumsum(axis=1)).astype(int)
    confusion, classes = np.diff(cumulative, prepend=0), model.classes_.tolist()
    counts = {(classes[i], classes[j]): confusion[i, j] for i, j in np.argwhere(confusion)}
    if not counts:
        print_message("No held-out score: each class needs at least two separate labelled regions.")
        if args.report:
            raise ValueError(f"{args.report} was not written, since no group could be held out.")
        return
    notes = [f"Cross-validated on held-out groups, with {confusion.sum():,} labelled pixels"]
    if len(untested := np.array(model.class_names_)[~confusion.any(axis=1)]):
        notes.append(f"Not tested, with too few groups: {', '.join(untested)}")
    title = f"{args.output.name}, cross-validated on {args.directory}"
    report_pixel_scores(counts, model.class_names or {}, notes, title, args)


def report_pixel_scores(
    counts: PixelCounts,
    class_names: Mapping[int, str],
    notes: Sequence[str],
    title: str,
    args: Namespace,
) -> None:
    """Print the first of `notes`, the scores and the other notes, and write them to --report."""
    pairs = np.array(list(counts))
    if class_names:
        pairs = np.array([[str(class_names.get(each, each)) for each in pair] for pair in counts])
    labels, predictions, pixel_counts = *pairs.T, list(counts.values())
    scores = compute_scores(labels, predictions, pixel_counts=pixel_counts)
    print_message(f"{notes[0]}:", scores, *notes[1:], sep="\n")
    if args.report:
        write_report(
            args.report,
            None,
            labels,
            predictions,
            pixel_counts=pixel_counts,
            title=title,
            notes=notes,
        )
        print_message(f"Saved {args.report}")
