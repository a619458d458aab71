"""How often the commands decode each file."""

from collections import Counter

import numpy as np
import pytest
from shell import SMALL_RECIPE, get_output, make_image, write_image

import skconv
from skconv._io.decoding import ImageDecoder
from skconv.datasets import ImageFiles, _image_files, load_image_folder
from skconv.model_selection import cross_validate_recipe


@pytest.fixture
def decode_counts(monkeypatch):
    counts, decode_pixels = Counter(), ImageDecoder.decode_pixels

    def count_and_decode(decoder, paths, window):
        counts[paths] += 1
        return decode_pixels(decoder, paths, window)

    monkeypatch.setattr(ImageDecoder, "decode_pixels", count_and_decode)
    return counts


def test_fit_decodes_each_file_once(directory, decode_counts):
    get_output("fit", directory, "-o", "model.skops", *SMALL_RECIPE)
    assert list(decode_counts.values()) == [1] * 12


def test_score_decodes_each_file_once(directory, model, decode_counts):
    get_output("score", model, directory)
    assert list(decode_counts.values()) == [1] * 12


def test_images_that_are_too_large_to_cache_give_the_same_output(
    directory, decode_counts, monkeypatch
):
    expected = get_output("fit", directory, "-o", "model.skops", *SMALL_RECIPE)
    decode_counts.clear()
    monkeypatch.setattr(_image_files, "MAX_CACHE_FRACTION", 0)
    assert get_output("fit", directory, "-o", "model.skops", *SMALL_RECIPE) == expected
    assert min(decode_counts.values()) > 1


def test_each_size_and_nodata_value_has_its_own_cached_pixels(directory):
    images, _ = load_image_folder(directory)
    cached = _image_files.cache_images(images)
    for convert in (
        ImageFiles.with_size,
        lambda x: x.with_size((8, 9)),
        lambda x: x.with_nodata(20),
    ):
        actual, expected = convert(cached)[:, :], convert(images)[:, :]
        assert actual.tolist() == expected.tolist()
        assert convert(cached)[3, 2:5, 1:4].tolist() == expected[3, 2:5, 1:4].tolist()


def test_the_images_of_a_result_are_not_cached(tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(6)]
    for index, path in enumerate(paths):
        write_image(path, make_image(100 * (index % 2), seed=index))
    model = skconv.recipes.random_features(4, random_state=0)
    result = cross_validate_recipe(model, ImageFiles(paths), np.arange(6) % 2)
    write_image(paths[0], replacement := make_image(50))
    assert np.array_equal(result.images[0], replacement)
