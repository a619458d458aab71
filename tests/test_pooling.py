"""Several statistics at once, and pooling that leaves missing pixels out."""

import numpy as np
import pytest
from models import make_convolution, make_images, make_model
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_close, compute_expected_features, compute_expected_pooling
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skconv import MaxPooler, MeanPooler, StatisticsPooler, _streaming
from skconv._engine import layers

POOLERS = [MeanPooler, MaxPooler, StatisticsPooler]


def make_images_with_nan():
    images = make_images(5, 16, 18).astype(np.float32)
    images[1, 7:], images[2, :9, :10], images[4, 5, 5, 1] = np.nan, np.nan, np.nan
    return images


@pytest.mark.parametrize("tile_positions", [30, 2**16])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_small_deviation_survives_a_large_mean(lazy, tile_positions, set_partition_size):
    set_partition_size(tile_positions)
    images = (make_images(3, 20, 20, 1) / 256 + 1000).astype(np.float32)
    images[0] = 1000.3
    maps = images
    if lazy:
        identity = make_convolution(make_pipeline("passthrough"), patch_size=1, rescale=None)
        maps = identity.fit_transform(images)
    deviations = StatisticsPooler("std").fit_transform(maps)[:, 0]
    assert_allclose(deviations, images.std(axis=(1, 2, 3), dtype=float), atol=1e-4)


def test_all_statistics_come_from_one_convolution(monkeypatch):
    images, calls, apply = make_images(), [], layers.FusedConvolution.apply
    model = make_model(pooler=StatisticsPooler(grid=2), n_jobs=1).fit(images)
    monkeypatch.setattr(layers.FusedConvolution, "apply", lambda *a: calls.append(1) or apply(*a))
    assert_close(model.transform(images), compute_expected_features(model, images))
    assert len(calls) == 1


def test_feature_names_include_the_statistic():
    maps = np.arange(2 * 4 * 3.0).reshape(1, 2, 4, 3)
    pooler = StatisticsPooler(["std", "max"], grid=(1, 2)).set_output(transform="pandas")
    assert pooler.fit_transform(maps)["statisticspooler_r0_c1_max_f1"].item() == maps[0, 1, 3, 1]


@pytest.mark.parametrize("statistics", [(), "median", ("mean", "mean"), None, [["mean"]]])
def test_bad_statistics_are_named(statistics):
    with pytest.raises(ValueError, match="statistics must"):
        StatisticsPooler(statistics).fit(make_images())


@pytest.mark.parametrize("tile_positions", [20, 2**16])
@pytest.mark.parametrize("encoder", [None, FunctionTransformer(np.tanh)], ids=["fused", "generic"])
@pytest.mark.parametrize("pooler_class", POOLERS)
def test_half_an_image_has_the_features_of_that_half(
    pooler_class, encoder, tile_positions, set_partition_size
):
    set_partition_size(tile_positions)
    images = make_images_with_nan()
    model = make_model(encoder, pooler_class(), nodata=np.nan).fit(images)
    assert_close(model.transform(images)[1:2], model.transform(images[1:2, :7]))


@pytest.mark.parametrize("tile_positions", [20, 2**16])
@pytest.mark.parametrize("pooler_class", POOLERS)
def test_missing_positions_pass_through_a_stack_as_in_the_oracle(
    pooler_class, tile_positions, set_partition_size
):
    images = make_images_with_nan()
    first = make_convolution(nodata=np.nan, padding="same", stride=(1, 2))
    local = pooler_class(pool_size=2, stride=1, flatten=False)
    model = make_pipeline(first, local, make_convolution(patch_size=2), pooler_class(grid=3)).fit(
        images
    )
    set_partition_size(tile_positions)
    assert_close(model.transform(images), compute_expected_features(model, images))


@pytest.mark.parametrize("pooler_class", POOLERS)
def test_a_masked_array_is_pooled_without_its_masked_positions(pooler_class):
    maps = np.ma.masked_invalid(make_images_with_nan())
    assert_close(
        pooler_class(grid=2).fit_transform(maps),
        compute_expected_pooling(pooler_class(grid=2), maps),
    )
    regions = pooler_class(grid=2, flatten=False).fit_transform(maps)
    assert regions.mask[..., 0].sum(axis=(1, 2)).tolist() == [0, 2, 1, 0, 0]


@pytest.mark.usefixtures("algorithm")
@pytest.mark.parametrize("pooler_class", POOLERS)
def test_missing_pixels_do_not_affect_other_images(pooler_class):
    images = make_images_with_nan()
    model = make_model(pooler=pooler_class(grid=2), nodata=np.nan, n_jobs=1).fit(images)
    assert_array_equal(model.transform(images), [model.transform(x[None])[0] for x in images])


def test_an_image_with_no_position_left_is_named_or_gives_a_row_of_nan():
    images = make_images_with_nan()
    model = make_model(nodata=np.nan).fit(images)
    expected = model.transform(images)
    images[3, ::2], expected[3] = np.nan, np.nan
    with pytest.raises(ValueError, match="Image 3 has no features"):
        model.transform(images)
    (run,) = _streaming.validate_model_input(model, images)
    assert_array_equal(_streaming.transform_or_fill_nan(model, run), expected)
    assert_array_equal(_streaming.transform_or_fill_nan(model, run[3:4]), expected[3:4])
