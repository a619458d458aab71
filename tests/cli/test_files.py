"""Bands, stacks, units and missing pixels, from the command line."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from shell import (
    SMALL_RECIPE,
    get_error,
    get_output,
    make_image,
    parse_csv,
    run_cli,
    write_image,
    write_table,
)

import skconv
from skconv.datasets._band_files import join_bands


def write_tiff(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, pixels, photometric="minisblack", **options)


def test_bands_and_planes_are_saved_with_the_model():
    stacks = np.random.default_rng(0).integers(100, 200, (8, 2, 3, 16, 20), np.uint16)
    stacks[4:, 1, 2] += 300
    for i, stack in enumerate(stacks):
        write_tiff(f"set/{'ab'[i // 4]}/{i}.tif", stack)
    assert "--axes ZCYX" in run_cli("fit", "set", "-o", "m", *SMALL_RECIPE)[2]
    get_output(
        "fit", "set", "-o", "m", *SMALL_RECIPE, "--axes", "ZCYX", "--z", "max", "--bands", "2,0"
    )
    expected = skconv.load("m")[:-1].transform(np.moveaxis(stacks.max(axis=1)[:, [2, 0]], 1, 3))
    get_output("features", "m", "set", "-o", "f.npy")
    np.testing.assert_allclose(np.load("f.npy"), expected, atol=1e-4)
    write_tiff("swapped.tif", stacks[0, :, ::-1])
    get_output("features", "m", "swapped.tif", "-o", "f.npy", "--bands", "0,2")
    np.testing.assert_allclose(np.load("f.npy"), expected[:1], atol=1e-4)


@pytest.mark.parametrize(
    ("file", "listed"),
    [("t{i}_{tag}.png", "t{i}"), ("t{i}_{tag}.png", "t{i}_B11.png"), ("t{i}/{tag}.png", "t{i}")],
)
def test_one_file_for_each_band(file, listed):
    images = np.stack([make_image(100 * (i % 2), seed=i)[..., :2] for i in range(6)])
    for i, image in enumerate(images):
        for band, tag in enumerate(["B11", "B1"]):
            write_image(Path("set", file.format(i=i, tag=tag)), image[..., band])
    labels = write_table(*((listed.format(i=i), "ab"[i % 2]) for i in range(6)))
    get_output("fit", "set", *labels, "-o", "m", *SMALL_RECIPE, "--band-files", "B11,B1")
    _, *rows = parse_csv(get_output("predict", "m", "set"))
    assert [Path(row[0]) for row in rows] == [
        Path("set", file.format(i=i, tag="B11")) for i in range(6)
    ]
    expected = skconv.load("m").predict_proba(images).max(axis=1)
    np.testing.assert_allclose([float(row[2]) for row in rows], expected, atol=1e-4)
    assert "Accuracy: 100.0%" in get_output("score", "m", "set", *labels)
    Path("set", file.format(i=3, tag="B1")).unlink()
    status, stdout, stderr = run_cli("predict", "m", "set")
    assert (status, len(parse_csv(stdout))) == (1, 6)
    assert file.format(i=3, tag="B1") in stderr


def test_a_tag_is_not_part_of_a_longer_number(caplog):
    paths = [Path(f"B2_{tag}.tif") for tag in ("B1", "B2")] + [Path("x_B12.tif")]
    assert join_bands(paths, ["B2", "B1"]) == [(paths[1], paths[0])]
    assert "Ignored 1 file" in caplog.text


def test_no_check_accepts_other_units_for_one_run():
    for i in range(4):
        write_tiff(f"set/{'ab'[i % 2]}/{i}.tif", make_image(50, seed=i)[..., 0].astype(np.uint16))
    write_tiff("bright.tif", make_image(50)[..., 0] * np.uint16(100))
    get_output("fit", "set", "-o", "m", "--recipe", "tiles", "--filters", 8, "--no-check")
    assert "are right, set --no-check" in get_error("predict", "m", "bright.tif")
    assert len(parse_csv(run_cli("predict", "m", "bright.tif", "--no-check")[1])) == 2


def test_a_wholly_missing_image_gets_no_prediction():
    for i in range(9):
        pixels = make_image(100 * (i % 2), seed=i)[..., 0].astype(np.float32)
        write_tiff(f"set/{'ab'[i % 2]}/{i}.tif", pixels if i else np.full_like(pixels, -9999))
    assert "--nodata" in run_cli("fit", "set", "-o", "m", *SMALL_RECIPE)[2]
    status, stdout, stderr = run_cli("fit", "set", "-o", "m", *SMALL_RECIPE, "--nodata=-9999")
    assert (status, "Cross-validated on 8 images" in stdout, "0.tif" in stderr) == (0, True, True)

    status, stdout, stderr = run_cli("predict", "m", "set")
    assert (status, "cells are empty" in stderr) == (0, True)
    assert [row[1] for row in parse_csv(stdout)[1:]] == ["", *"aaaabbbb"]
    assert parse_csv(run_cli("predict", "m", "set/a/0.tif")[1])[1][1:] == ["", ""]
    assert "missing pixels: 1 image" in get_output("score", "m", "set", "--report", "r.html")
    assert run_cli("features", "m", "set", "-o", "f.npy")[0] == 0
    assert np.isnan(np.load("f.npy")).any(axis=1).tolist() == [True] + [False] * 8

    pixels[:8] = -32768
    write_tiff("other.tif", pixels)
    assert "--nodata" in get_error("predict", "m", "other.tif")
    assert parse_csv(get_output("predict", "m", "other.tif", "--nodata=-32768"))[1][1] == "a"
