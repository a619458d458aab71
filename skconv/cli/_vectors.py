"""The scene and the features of `--labels` with a vector file, and the windows around points."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from skconv._utils.validation import Pair
from skconv.cli._labels import LabelledImages
from skconv.cli._output import print_message, reject_options
from skconv.datasets import ImageFiles, VectorLabels, Windows, find_images, read_vector_labels
from skconv.datasets._band_files import BandPaths, join_bands

TABLE_OPTIONS = ("masks", "unlabelled", "kind", "groups", "group_pattern", "weights", "image_size")


def find_scene(args: Namespace, tags: Sequence[str] | None) -> BandPaths:
    """Return the files of the one image that vector labels refer to."""
    reject_options(args, TABLE_OPTIONS, "does not go with vector labels")
    scenes = join_bands(find_images(args.directory), tags)
    if len(scenes) != 1:
        raise ValueError(
            f"{args.directory} holds {len(scenes):,} images, but vector labels need one scene. "
            "Give its file, or fit with --band-files if these are its bands."
        )
    return scenes[0]


def read_scene_labels(args: Namespace, scene: ImageFiles) -> VectorLabels:
    """Read the vector file of `args`, and print how many of its features are used."""
    labels = read_vector_labels(args.labels, scene, column=args.column, layer=args.layer)
    counts = "".join(f"; {len(ids):,} {reason}" for reason, ids in labels.skipped.items())
    print_message(f"Features: {len(labels.ids):,} used{counts}")
    return labels


def read_point_windows(args: Namespace, scene: ImageFiles, size: Pair) -> LabelledImages:
    """Return the windows of `size` around the labelled points, grouped by feature or by block."""
    labels = read_scene_labels(args, scene)
    pixels, indices = labels.locate_points()
    names = [str(labels.class_names.get(label, label)) for label in labels.labels[indices].tolist()]
    return LabelledImages(
        files=[(Path(f"feature {feature_id}"),) for feature_id in labels.ids[indices]],
        labels=np.array(names),
        groups=labels.compute_groups(args.block_size)[indices],
        weights=np.ones(len(indices)),
        unlabelled=[],
        windows=Windows(scene, pixels, size=size),
    )
