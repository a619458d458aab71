"""Duplicate groups against the known origin of generated exposures."""

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from skconv import _duplicates
from skconv._duplicates import compute_fingerprints, find_duplicate_groups
from skconv.datasets import ImageFiles


def make_textures(count, side, band_count=1, sigma=1):
    noise = np.random.default_rng(side).normal(size=(count, side, side, band_count))
    fields = gaussian_filter(noise, sigma, axes=(1, 2))
    return 128 + 25 * fields / fields.std()


def make_exposures(surfaces, exposure_count):
    """Return shifted, noisy images, in which image i shows surface ``i % len(surfaces)``."""
    rng, side = np.random.default_rng(0), surfaces.shape[1] - 4
    origins = np.arange(len(surfaces) * exposure_count) % len(surfaces)
    offsets = rng.integers(0, 4, (len(origins), 2))
    images = [
        surfaces[i, y : y + side, x : x + side] for i, (y, x) in zip(origins, offsets, strict=True)
    ]
    return rng.normal(images, 6).clip(1, 255).astype(np.uint8), origins


@pytest.mark.parametrize(
    ("shape", "exposure_count"),
    [((30, 36), 4), ((4, 36), 20), ((2, 36), 2), ((15, 36, 13), 3), ((10, 200, 3, 2), 2)],
)
def test_shifted_noisy_exposures_of_a_uniform_texture(shape, exposure_count):
    images, expected = make_exposures(make_textures(*shape), exposure_count)
    np.testing.assert_array_equal(find_duplicate_groups(images), expected)


def test_exposures_are_found_across_blocks(monkeypatch):
    monkeypatch.setattr(_duplicates, "BLOCK_ROWS", 128)
    images, origins = make_exposures(make_textures(300, 36), 2)
    groups = find_duplicate_groups(images)
    assert np.mean(groups[:300] == groups[300:]) > 0.95
    assert len(set(zip(groups, origins, strict=True))) == len(set(groups))


def test_centred_cells_on_black_are_distinct():
    radii = np.hypot(*np.mgrid[-24:24, -24:24])[..., None]
    cells = (128 + (make_textures(60, 48) - 128) / 4) * (radii < 18)
    np.testing.assert_array_equal(
        find_duplicate_groups(np.r_[cells, 0.7 * cells[:2] + 9]), np.r_[:60, 0, 1]
    )


def test_similar_outlines_without_texture_are_distinct():
    rng = np.random.default_rng(0)
    rows, columns = np.mgrid[-24:24, -24:24]
    phases = np.arctan2(rows, columns) * np.arange(2, 12)[:, None, None]
    waves = np.r_[np.sin(phases), np.cos(phases)]
    radii = 8 + np.tensordot(rng.normal(0, 0.17, (80, 20)), waves, 1)
    assert len(set(find_duplicate_groups(200.0 * (np.hypot(rows, columns) < radii)))) > 75


def test_single_spots_and_constant_images_are_distinct():
    images = np.zeros((8, 32, 32))
    images[np.arange(4), 12 + np.arange(4), 15] = 1
    images[4:] = np.array([3, 4, 5, 3])[:, None, None]
    assert find_duplicate_groups(images).tolist() == [0, 1, 2, 3, 4, 5, 6, 4]


@pytest.mark.parametrize("marker", ["mask", "nan", "nodata"])
def test_missing_pixels_are_ignored(marker):
    images, expected = make_exposures(make_textures(10, 52), 2)
    images[:, :, np.arange(48) % 24 < 4] = 0
    images[0], expected = 0, np.r_[:11, 1:10]
    if marker != "nodata":
        images = (
            np.ma.masked_equal(images, 0) if marker == "mask" else np.where(images, images, np.nan)
        )
    actual = find_duplicate_groups(images, nodata=0 if marker == "nodata" else None)
    np.testing.assert_array_equal(actual, expected)


def test_resized_and_compressed_files(tmp_path):
    for index, image in enumerate(make_textures(8, 64, sigma=2).astype(np.uint8)[..., 0]):
        Image.fromarray(image).save(tmp_path / f"a{index}.png")
        Image.fromarray(image).resize((96, 96)).save(tmp_path / f"b{index}.jpg", quality=60)
    paths, expected = sorted(tmp_path.iterdir()), np.arange(16) % 8
    np.testing.assert_array_equal(find_duplicate_groups(ImageFiles(paths, size=64)), expected)
    arrays = [ImageFiles([path])[0] for path in paths]
    np.testing.assert_array_equal(find_duplicate_groups(arrays), expected)


@pytest.mark.parametrize("shape", [(1, 32, 32, 1), (3, 1, 1, 4), (3, 2, 90, 1)])
def test_few_or_tiny_images(shape):
    images = np.random.default_rng(0).random(shape)
    assert find_duplicate_groups(images, channel_axis=-1).tolist() == list(range(len(images)))


def test_fingerprints_depend_only_on_shape_and_values(tmp_path):
    images = make_textures(3, 16).astype(np.uint8)
    Image.fromarray(images[1, ..., 0]).save(tmp_path / "renamed.png")
    expected = compute_fingerprints(images)
    assert compute_fingerprints(ImageFiles([tmp_path / "renamed.png"])) == expected[1]
    np.testing.assert_array_equal(compute_fingerprints(list(images.astype(">f8"))), expected)
    assert not np.isin(compute_fingerprints(images.reshape(3, 8, 32, 1)), expected).any()
    images[0, 5, 5] += 1
    assert np.isin(compute_fingerprints(images), expected).tolist() == [False, True, True]
