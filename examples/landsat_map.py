"""Can I map land cover from a Landsat scene and some labelled points, and trust the score?

    python examples/landsat_map.py DIRECTORY

DIRECTORY holds the North Carolina sample data of GRASS GIS; docs/maps.md says where to get it.
Reading the points needs the extra `vector`. The map is written to land_cover.tif.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GroupKFold, cross_val_score

from skconv import recipes, write_map
from skconv.datasets import Windows, read_vector_labels

WINDOW_SIZE = 9  # pixels of 28.5 m
BLOCK_SIZE = 105  # pixels, or 3 km; the points in one block are held out together


def main(directory, output="land_cover.tif", n_filters=256):
    scene = [Path(directory) / f"lsat7_2000_{band}0.tif" for band in range(1, 6)]
    points = read_vector_labels(Path(directory) / "landsat96_points.shp", scene, column="label")
    pixels, indices = points.locate_points()
    windows = Windows(scene, pixels, size=WINDOW_SIZE)
    labels = np.array([points.class_names[label] for label in points.labels[indices]])
    groups = points.compute_groups(BLOCK_SIZE)[indices]

    def cross_validate_accuracy(model, X):
        return cross_val_score(model, X, labels, groups=groups, cv=GroupKFold(5)).mean()

    spectra = np.ma.getdata(windows[:, :, :])[:, WINDOW_SIZE // 2, WINDOW_SIZE // 2]
    baseline_score = cross_validate_accuracy(RandomForestClassifier(random_state=0), spectra)
    model = recipes.random_features(n_filters, symmetry="dihedral", random_state=0)
    window_score = cross_validate_accuracy(model, windows)
    print(f"Accuracy at {len(pixels)} points: {baseline_score:.1%} from each point's own ", end="")
    print(f"pixel, {window_score:.1%} from its window.")

    model.fit(windows, labels, head__groups=groups)
    write_map(model, scene, output, window=WINDOW_SIZE, stride=3, verbose=True)
    return baseline_score, window_score


if __name__ == "__main__":
    main(*sys.argv[1:2] or sys.exit(__doc__))
