"""The recipe selection and the cross-validation of `skconv fit`."""

import re
from pathlib import Path

import numpy as np
import pytest
from shell import (
    SMALL_RECIPE,
    get_error,
    get_output,
    make_image,
    make_texture,
    parse_csv,
    parse_number_after,
    run_cli,
    write_class_directories,
    write_image,
    write_table,
)

import skconv
from skconv import _prediction
from skconv._utils import memory
from skconv.datasets import load_image_folder
from skconv.model_selection import _selection


@pytest.mark.slow
def test_fit_shrinks_photographs_and_saves_a_plain_pipeline(tmp_path):
    directory = write_class_directories(tmp_path / "big", {"dark": 3, "light": 3}, (100, 400))
    stdout = get_output("fit", directory, "-o", "model", "--recipe", "two_layer", "--filters", 8)
    assert re.search("Image size: 48x192 .*resized from 100x400", stdout)
    model = skconv.load("model")
    assert type(model) is skconv.ImagePipeline
    assert model.image_form_ == {"size": (48, 192), "channels": 3, "dtype": "uint8"}
    images, labels = load_image_folder(directory, (48, 192))
    expected = skconv.recipes.two_layer(8, random_state=0).fit(images, labels)
    assert repr(model) == repr(expected)
    np.testing.assert_allclose(
        model.predict_proba(images), expected.predict_proba(images), atol=1e-4
    )


def test_tiles_keeps_more_pixels_and_its_own_symmetry(tmp_path):
    directory = write_class_directories(tmp_path / "big", {"dark": 1, "light": 1}, (100, 120))
    fit = "fit", directory, "-o", "m", "--recipe", "tiles", "--filters", 8
    assert "Image size: 100x120" in get_output(*fit)
    assert skconv.load("m")["features"].symmetry == "dihedral"
    assert "shrunk a lot, from 100x120" in get_output(
        *fit, "--image-size", 16, "--symmetry", "none"
    )
    assert skconv.load("m")["features"].symmetry is None
    get_output("predict", "m", directory)  # with no warning that these are scenes


@pytest.mark.parametrize(("kind", "winner"), [("position", "two_layer"), ("brightness", "tiles")])
def test_fit_selects_the_recipe_that_suits_the_images(kind, winner, monkeypatch):
    for i in range(40):
        image = make_texture(i) // 2
        if kind == "position":
            image[:, 2:5] = 255
            image = image[:, :: (-1) ** i]
        else:
            image += np.uint8(i % 2 * 100)
        write_image(Path(f"set/{'ab'[i % 2]}/{i}.png"), image)
    monkeypatch.setattr(_selection, "MAX_COMPARED_IMAGES", 30 if kind == "position" else 40)
    stdout = get_output("fit", "set", "-o", "m", "--filters", 8)
    assert f"Compared on {_selection.MAX_COMPARED_IMAGES} images" in stdout
    assert f"Took the recipe {winner}\n" in stdout
    assert "Cross-validated on 40 images" in stdout
    assert ("conv2" in skconv.load("m").named_steps) == (winner == "two_layer")


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"a": 1, "b": 1}, "Too few images"),
        ({"a": 1, "b": 2}, "only one image: a"),
        ({"a": 2, "b": 1, "c": 4, "d": 3}, "Cross-validated on 9 images"),
    ],
)
def test_fit_accepts_very_small_classes(counts, expected, tmp_path):
    assert expected in get_output(
        "fit", write_class_directories(tmp_path / "x", counts), "-o", "m", *SMALL_RECIPE
    )
    assert skconv.load("m").classes_.tolist() == list(counts)


@pytest.mark.slow
def test_score_with_repeated_exposures_holds_on_new_objects():
    rng = np.random.default_rng(0)
    for part, exposure_count in (("train", 6), ("new", 1)):
        for i in range(60):  # the class is independent of the pixels
            image = make_texture(rng.integers(2**31), 25)
            for exposure in range(1 + i // 2 % exposure_count):
                top, left = rng.integers(2, size=2)
                pixels = (
                    image[top : top + 24, left : left + 24] // 2
                    + make_image(0, (24, 24), i + exposure) // 20
                )
                write_image(Path(f"{part}/{'ab'[i % 2]}/{i}_{exposure}.png"), pixels)
    stdout = get_output("fit", "train", "-o", "m", "--recipe", "random_features", "--filters", 128)
    assert 55 <= parse_number_after("Groups:", stdout) <= 66
    new = parse_number_after("Accuracy:", get_output("score", "m", "new"))
    assert parse_number_after("Accuracy:", stdout) < max(new, 50) + 15


@pytest.mark.slow
def test_regression_with_each_file_twice_scores_as_the_clean_set_does():
    rng, rows = np.random.default_rng(0), []
    for i in range(80):
        level = rng.uniform(0, 100)
        rows.append((f"{i}.png", level + rng.normal(0, 20)))
        for directory in ("clean", "twice", "twice/again") if i < 50 else ("new",):
            write_image(Path(directory, rows[-1][0]), make_texture(i) // 2 + np.uint8(level))
    scores = {}
    again = [(f"again/{name}", value) for name, value in rows[:50]]
    for name, listed in (("clean", rows[:50]), ("twice", rows[:50] + again)):
        options = "--recipe", "random_features", "--filters", 64, "--kind", "numbers"
        stdout = get_output("fit", name, *write_table(*listed), "-o", "m", *options)
        new = get_output("score", "m", "new", *write_table(*rows[50:]))
        scores[name] = parse_number_after("R2:", stdout), parse_number_after("R2:", new)
    assert "Groups: 50 among 100 images" in stdout
    assert min(scores["clean"]) > 0.3
    cross_validated_gap, new_gap = np.subtract(scores["twice"], scores["clean"])
    assert abs(cross_validated_gap) < 0.15  # other folds alone give a standard deviation of 0.07
    assert abs(new_gap) < 0.08


def test_given_groups_are_held_out_whole():
    rows = [("file", "slide", "label")]
    for slide in range(8):  # each has its own brightness, and its neighbours the other label
        for i in range(6):
            name = f"s{slide}_{i}.png"
            write_image(
                Path("cells", name), make_texture(6 * slide + i) // 4 + np.uint8(25 * slide)
            )
            rows.append((name, slide, "ab"[slide % 2]))
    fit = "fit", "cells", *write_table(*rows), "-o", "m", *SMALL_RECIPE, "--filters", 64
    by_column = get_output(*fit, "--groups", "slide")
    assert "Groups: 8; each is held out whole" in by_column
    assert parse_number_after("Accuracy:", by_column) < 60
    assert skconv.load("m")["head"].n_groups_ == 8
    assert get_output(*fit, "--column", "label", "--group-pattern", r"s(\d+)_") == by_column
    assert "finds nothing in s1_0.png" in get_error(
        *fit, "--column", "label", "--group-pattern", "s0"
    )


def test_weights_and_balance_shift_the_class_priors():
    names = [f"{i}.png" for i in range(40)]
    for i, name in enumerate(names):
        write_image(Path("set", name), make_texture(i))
    rows = [(name, "rare", 40) if i < 8 else (name, "common", 1) for i, name in enumerate(names)]
    fit = "fit", "set", *write_table(("file", "label", "w"), *rows), "--column", "label", "-o", "m"

    def compute_rare_probability(*options):
        get_output(*fit, *SMALL_RECIPE, *options)
        return skconv.load("m").predict_proba([make_texture(i) for i in range(50, 90)])[:, 1].mean()

    assert (
        compute_rare_probability()
        < 0.3
        < compute_rare_probability("--balanced")
        < 0.65
        < compute_rare_probability("--weights", "w")
    )


def test_images_without_a_label_train_only_the_filters(tmp_path):
    write_class_directories(tmp_path / "set", {"a": 3, "b": 3, "c": 6})
    labels = write_table(*((f"{name}/{i}.png", name) for name in "ab" for i in range(3)))
    stdout = get_output("fit", "set", *labels, "-o", "m", *SMALL_RECIPE)
    assert "6 more have no label" in stdout
    model = skconv.load("m")
    assert model["scale"].n_samples_seen_ == 6
    np.testing.assert_allclose(model["conv"].center_, 114.5, atol=3)
    assert "with no label: 6" in get_output("score", "m", "set", *labels)


def test_features_are_memory_mapped_when_memory_is_low(model, directory, monkeypatch):
    mapped = []

    def record_memory_map(*arguments, real=memory.write_memory_map):
        mapped.append(real(*arguments))
        return mapped[-1]

    monkeypatch.setattr(memory, "write_memory_map", record_memory_map)
    monkeypatch.setattr(
        _prediction, "get_available_memory", lambda: 3000
    )  # the matrix has 768 bytes
    get_output("fit", directory, "-o", "m", *SMALL_RECIPE)
    (features,) = mapped
    np.testing.assert_allclose(features.mean(axis=0), 0, atol=1e-4)  # scaled in place
    labels = [
        [row[1] for row in parse_csv(get_output("predict", m, directory))] for m in (model, "m")
    ]
    assert labels[0] == labels[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--groups", "slide"], "needs --labels"),
        (["--kind", "numbers"], "--labels"),
        (["--unlabelled", 0], "needs --masks"),
        (["--masks", ".", "--device", "cuda"], "runs on the CPU alone"),
        (["--masks", ".", "--block-size", 8], "--block-size does not go"),
        (["--group-pattern", "("], "not a regular expression"),
        (["--bands", "red"], "3,2,1"),
    ],
)
def test_an_option_that_cannot_apply_is_rejected(options, cause, directory):
    assert cause in get_error("fit", directory, "-o", "m", *options)


def test_fit_reports_unequal_resize_factors(tmp_path):
    directory = write_class_directories(tmp_path / "parts", {"dark": 3, "light": 3}, (20, 20))
    command = "fit", directory, "-o", "model", "--recipe", "random_features", "--filters", 4
    assert "resized alike" not in get_output(*command)
    write_image(directory / "dark" / "large.png", make_texture(0, 50))
    assert "20x20 and of 50x50 are resized alike, so an object may look 2.5" in get_output(*command)


def test_fit_reports_mixed_portrait_and_landscape_images(tmp_path):
    directory = write_class_directories(tmp_path / "parts", {"dark": 3, "light": 3}, (16, 32))
    write_image(directory / "dark" / "upright.png", make_image(10, (32, 16)))
    assert "16x32 and of 32x16 are resized alike" in get_output(
        "fit", directory, "-o", "m", *SMALL_RECIPE
    )


def test_fit_names_an_image_that_is_in_two_classes(tmp_path):
    directory = write_class_directories(tmp_path / "parts", {"dark": 3, "light": 3})
    write_image(directory / "light" / "stray.png", make_image(10, seed=1))
    status, _, stderr = run_cli("fit", directory, "-o", "m", *SMALL_RECIPE)
    assert status == 0
    assert f"stray.png looks like {directory / 'dark' / '1.png'}" in stderr
