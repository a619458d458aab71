"""Axes follow their names or `channel_axis`, and an ambiguous shape is rejected."""

import itertools

import numpy as np
import pytest
from models import make_convolution, make_images, make_model
from numpy.testing import assert_array_equal
from stores import SOURCES

from skconv import InvariantFeatures, PixelClassifier, sample_patches
from skconv._images.inputs import as_image_groups

IMAGES = make_images(6, 12, 14)
NAMES = np.array(["time", "y", "x", "band"])


@pytest.fixture(scope="module")
def expected():
    return InvariantFeatures(make_model()).fit_transform(IMAGES)


@pytest.fixture
def named():
    return pytest.importorskip("xarray").DataArray(IMAGES, dims=NAMES.tolist())


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("kind", ["array", "list", *sorted(set(SOURCES) - {"files"})])
@pytest.mark.parametrize("axis", [1, -2])
def test_channel_axis_equals_a_transposed_copy(axis, kind, expected, tmp_path):
    moved = np.moveaxis(IMAGES, 3, axis).copy()
    source = {"array": moved, "list": list(moved)}.get(kind)
    source = SOURCES[kind](moved, tmp_path) if source is None else source
    model = InvariantFeatures(make_model(channel_axis=axis))
    assert_array_equal(model.fit_transform(source), expected)


def test_files_state_their_own_axes(expected, tmp_path):
    model = InvariantFeatures(make_model(channel_axis=1)).fit(IMAGES.transpose(0, 3, 1, 2))
    assert_array_equal(model.transform(SOURCES["files"](IMAGES, tmp_path)), expected)


@pytest.mark.parametrize("chunked", [False, True])
def test_names_are_followed_in_any_order(chunked, named):
    for order in itertools.permutations(NAMES.tolist()):
        given = named.transpose(*order)
        (images,) = as_image_groups(given.chunk(time=2) if chunked else given)
        assert_array_equal(images[1:5].read((range(2, 9), range(3, 7))), IMAGES[1:5, 2:9, 3:7])
        assert images.input_shape == given.shape
        assert_array_equal(given.to_numpy().transpose(images.input_axes), IMAGES)


def test_names_are_followed_in_grey_images_lists_and_zarr(named, tmp_path):
    first = named.transpose("time", "band", "y", "x")
    stored = pytest.importorskip("zarr").create_array(
        tmp_path / "a.zarr", data=first.to_numpy(), dimension_names=first.dims
    )
    for source in (list(first), stored, first.rename(y="a", x="b"), first.rename(band="z")):
        assert_array_equal(np.concatenate([v.read() for v in as_image_groups(source)]), IMAGES)
    grey = named.isel(band=0).transpose("time", "x", "y")
    assert_array_equal(as_image_groups(grey)[0].read(), IMAGES[..., :1])


@pytest.mark.parametrize("attribute", ["_FillValue", "missing_value", "nodata", None])
def test_what_xarray_declares_missing_needs_no_nodata(attribute, named):
    masked = np.ma.masked_greater(IMAGES, 252)
    given = named.where(named <= 252)
    if attribute:
        given = given.fillna(-9999).astype(np.int16).assign_attrs({attribute: -9999})
    for source in (given, list(given)):
        assert_array_equal(make_model().fit_transform(source), make_model().fit_transform(masked))


def test_names_that_contradict_the_arguments_are_rejected(named):
    with pytest.raises(ValueError, match="expand_dims"):
        make_model().fit(named[0].transpose("band", "y", "x"))
    with pytest.raises(ValueError, match=r"channel_axis is 1.*'band'"):
        make_model(channel_axis=1).fit(named)
    with pytest.raises(ValueError, match=r"4 axes.*X\[None\]"):
        make_model(channel_axis=-1).fit(IMAGES[0])


def make_constant(shape):
    return np.broadcast_to(np.uint8(1), shape)


@pytest.mark.parametrize(
    "shape",
    [(13, 64, 64), (13, 64, 48), (6, 16, 16), (13, 32, 128), (200, 9, 9), (64, 32, 32), (1, 9, 40)],
)
def test_channels_first_is_rejected_with_any_number_of_bands(shape):
    with pytest.raises(ValueError, match=r"channel_axis=1.*transpose\(0, 2, 3, 1\)"):
        sample_patches(make_constant((5, *shape)), patch_size=1, n_patches=1)
    assert (
        sample_patches(make_constant((5, *shape)), patch_size=1, n_patches=1, channel_axis=-1).size
        == shape[2]
    )


@pytest.mark.parametrize("image_count", [1, 32, 128, 480, 600])
def test_the_acceptance_of_a_shape_ignores_the_image_count(image_count):
    assert (
        sample_patches(make_constant((image_count, 128, 32)), patch_size=1, n_patches=1).size == 1
    )
    with pytest.raises(ValueError, match=r"X\[None\]"):
        sample_patches(make_constant((image_count, 128, 3)), patch_size=1, n_patches=1)


@pytest.mark.parametrize(
    "shape",
    [
        *[(5, 9, 9, 200), (5, 3, 3, 103), (5, 7, 9, 30), (5, 64, 32, 13), (5, 100, 4, 3)],
        *[(100, 28, 28), (28, 28, 28), (20, 20, 31), (100, 128, 64), (100, 48, 192), (1, 90, 9)],
    ],
)
def test_chips_of_many_bands_and_grey_images_are_taken(shape):
    assert sample_patches(make_constant(shape), patch_size=1, n_patches=1).size == (*shape, 1)[3]


def test_a_fitted_model_takes_a_batch_of_any_length():
    grey = make_images(20, 20, 9, 1)[..., 0]
    convolution = make_convolution().fit(grey[:7])
    assert_array_equal(convolution.transform(grey)[:7], convolution.transform(grey[:7]))


def test_one_grey_image_is_not_a_batch_of_columns():
    grey = make_images(4, 12, 14, 1)
    classifier = PixelClassifier(n_scales=1).fit(grey, 1 + (grey[..., 0] > grey.mean()))
    with pytest.raises(ValueError, match=r"\(12, 14, 1\), which may be one image.*X\[None\]"):
        classifier.predict(grey[0])
    assert sample_patches(grey[0, ..., None], patch_size=1, n_patches=1, channel_axis=-1).size == 1
