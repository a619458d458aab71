"""A bad file is named, and does not abort the commands that can finish without it."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from shell import CLASSES, SMALL_RECIPE, get_error, get_output, parse_csv, run_cli

import skconv
from skconv._kernels.symmetry import SYMMETRIES
from skconv.cli._arguments import RECIPE_NAMES, SYMMETRY_NAMES

BAD_NAMES = ["bands.tif", "empty.png", "link.png", "truncated.png"]


@pytest.fixture
def damaged(directory):
    """Return a copy of `directory` that has the `BAD_NAMES` too."""
    target = Path(shutil.copytree(directory, "damaged"), CLASSES[1])
    pixels = np.ones((16, 20, 5), np.uint8)
    tifffile.imwrite(target / "bands.tif", pixels, photometric="minisblack", planarconfig="contig")
    (target / "empty.png").touch()
    (target / "link.png").symlink_to("absent.png")
    (target / "truncated.png").write_bytes((target / "0.png").read_bytes()[:300])
    return target.parent


def run_with_failures(*arguments):
    status, stdout, stderr = run_cli(*arguments)
    assert status == 1
    assert [name for name in BAD_NAMES if name in stderr] == BAD_NAMES, stderr
    return stdout


def test_predict_finishes_the_other_files(model, directory, damaged):
    rows = parse_csv(run_with_failures("predict", model, damaged))
    expected = parse_csv(get_output("predict", model, directory))
    assert [row[1:] for row in rows] == [row[1:] for row in expected]


@pytest.mark.parametrize("learns_filters", [False, True])
def test_features_finishes_the_other_files(learns_filters, model, damaged):
    arguments = (damaged, *SMALL_RECIPE) if learns_filters else (model, damaged)
    run_with_failures("features", *arguments, "-o", "f.npy")
    _, *rows = parse_csv(Path("f.paths.csv").read_text("utf-8"))
    finite_mask = np.isfinite(np.load("f.npy")).all(axis=1)
    assert finite_mask.tolist() == [Path(path).name not in BAD_NAMES for _, path in rows]
    assert finite_mask.sum() == 12


def test_map_finishes_the_other_files(model, damaged):
    run_with_failures("map", model, damaged, "-o", "maps")
    assert len(list(Path("maps").rglob("*.tif"))) == 12


def test_fit_and_score_list_all_bad_files(model, damaged):
    run_with_failures("fit", damaged, "-o", "m", *SMALL_RECIPE)
    assert not Path("m").exists()
    assert "Accuracy" not in run_with_failures("score", model, damaged)


def test_an_error_shows_paths_verbatim_and_parameters_as_options(model):
    Path("axes='YX'").mkdir()
    stack = np.ones((2, 3, 16, 20), np.uint8)
    tifffile.imwrite("axes='YX'/nodata=3.tif", stack, photometric="minisblack")
    error = get_error("predict", model, "axes='YX'")
    assert "axes='YX'/nodata=3.tif" in error
    assert "--axes ZCYX" in error


def test_parsing_imports_no_numerical_library():
    code = (
        "import sys, skconv.cli; skconv.cli.build_parser().format_help(); "
        "assert not {'numpy', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert set(RECIPE_NAMES) == set(skconv.recipes.__all__)
    assert set(SYMMETRY_NAMES) == set(SYMMETRIES)


def test_swapped_arguments_and_forgotten_labels_are_named(model, directory):
    assert "Give the model file first" in get_error("predict", directory, model)
    image = next(Path(directory).rglob("*.png"))
    assert "--masks FILE.tif" in get_error("fit", image, "-o", "m.skops")
