"""Make the pictures in docs/images: ``python docs/make_pictures.py DATA [ufldl] [tiles]``.

The directory DATA contains the walk-throughs' downloads, under the names that they read, and
EuroSAT's colour tiles as ``EuroSAT_RGB``. A walk-through's pictures come from running its page,
which prints its score too. The images' credits are in docs/method.md.
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from make_map_pictures import run_page
from PIL import Image

from skconv import plot, recipes
from skconv.datasets import load_image_folder

DOCS = Path(__file__).resolve().parent
CORRECT_COLOUR, ERROR_COLOUR = "#222222", "#c51b1b"


def save_figure(name, figure, size):
    figure.set_size_inches(size)
    path = DOCS / "images" / name
    figure.savefig(path, dpi=80, bbox_inches="tight", pil_kwargs={"optimize": True, "quality": 92})
    plt.close(figure)


def draw_predictions(axes, images, labels, predicted):
    """Draw the first test tiles of each class in a column of axes, with their predicted names."""
    for column, name in zip(axes.T, np.unique(labels), strict=True):
        for ax, index in zip(column, np.flatnonzero(labels == name), strict=False):
            ax.imshow(images[index])
            ax.set(xticks=[], yticks=[], frame_on=False)
            colour = CORRECT_COLOUR if predicted[index] == name else ERROR_COLOUR
            ax.set_xlabel(format_class_name(predicted[index]), color=colour, labelpad=2)


def format_class_name(name):
    """Convert a class directory's name to a short caption."""
    short = {"HerbaceousVegetation": "Herbaceous", "PermanentCrop": "Perm. crop"}.get(name, name)
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"^\d+_", "", short)).capitalize()


def draw_ufldl_figures():
    variables = run_page("ufldl.md")
    model = variables["model"]
    grid = Image.fromarray(plot.filter_grid(model, n_filters=196))
    grid.save(DOCS / "images/filters.png", optimize=True)
    save_figure("training.png", plot.TrainingCurveDisplay.from_estimator(model).figure_, (5, 3))


def draw_tile_figures():
    variables = run_page("tiles.md")
    model, labels = variables["model"], variables["labels"][variables["test"]]
    images = np.asarray(variables["images"][variables["test"]])
    figure, axes = plt.subplots(2, 8, layout="constrained")
    draw_predictions(axes, images, labels, variables["predicted"])
    for ax, name in zip(axes[0], np.unique(labels), strict=True):
        ax.set_title(format_class_name(name), weight="bold", size=10)
    save_figure("tissue.jpg", figure, (9.6, 3.1))
    stained = images[~np.isin(labels, ["07_ADIPOSE", "08_EMPTY"])]
    display = plot.WhiteningDisplay.from_estimator(model, stained, random_state=0)
    save_figure("whitening.png", display.figure_, (6.4, 3.4))

    scenes, names = load_image_folder("EuroSAT_RGB")
    rng = np.random.default_rng(0)
    sampled_indices = np.array(
        [rng.permutation(np.flatnonzero(names == n))[:30] for n in np.unique(names)]
    )
    train, test = sampled_indices[:, :20].ravel(), sampled_indices[:, 20:].ravel()
    land_cover_model = recipes.tiles(random_state=0).fit(scenes[train], names[train])
    scenes, names = np.asarray(scenes[test]), names[test]
    predicted = land_cover_model.predict(scenes)

    figure = plt.figure(layout="constrained")
    above, below = figure.subfigures(2, height_ratios=(6, 7))
    draw_predictions(above.subplots(1, 10, squeeze=False), scenes, names, predicted)
    draw_predictions(below.subplots(1, 8, squeeze=False), images, labels, variables["predicted"])
    heading = {"x": 0.004, "ha": "left", "weight": "bold", "size": 11}
    above.suptitle("Land cover, predicted from 20 labelled tiles a class", **heading)
    below.suptitle("Tissue on new slides, predicted from 20 labelled tiles a class", **heading)
    above.text(0.996, 0.98, "mistakes in red", color=ERROR_COLOUR, ha="right", va="top")
    save_figure("tiles.png", figure, (11, 3.55))

    river = scenes[(names == "River") & (predicted == "River")][0]
    figure, axes = plt.subplots(1, 2, layout="constrained")
    plot.EvidenceDisplay.from_estimator(land_cover_model, river, ax=axes[0])
    plot.EvidenceDisplay.from_estimator(model, images[0], ax=axes[1])
    save_figure("evidence.png", figure, (10, 2.4))
    display = plot.FeatureMapDisplay.from_estimator(land_cover_model, river, n_maps=5)
    save_figure("maps.png", display.figure_, (5.4, 3.7))


def main(data, *names):
    """Work in a temporary directory with links to `data`, because the pages write files."""
    entries = list(Path(data).resolve().iterdir())
    commands = {"ufldl": draw_ufldl_figures, "tiles": draw_tile_figures}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for entry in entries:
            Path(entry.name).symlink_to(entry)
        for name in names or commands:
            commands[name]()


if __name__ == "__main__":
    main(*sys.argv[1:])
