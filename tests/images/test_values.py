"""Other units and unnamed fill values are rejected, for each image alone."""

import numpy as np
import pytest
from models import RecordingSource, make_images, make_model
from numpy.testing import assert_array_equal
from oracle import assert_close, compute_expected_features
from stores import SOURCES

from skconv import InvariantFeatures
from skconv._images import values

BYTES = make_images()
COUNTS = np.random.default_rng(0).integers(200, 3000, (6, 20, 20, 3), np.uint16)
REFLECTANCE = COUNTS / 10_000
SPARSE = BYTES * (make_images(seed=1) > 220)
CONTAINERS = [lambda x: x, list, RecordingSource]


def with_value(images, where, value):
    images = images.copy()
    images[where] = value
    return images


@pytest.mark.parametrize("as_input", CONTAINERS)
@pytest.mark.parametrize(
    ("one", "other"),
    [
        (BYTES, BYTES / 255),
        (BYTES * 0.999, BYTES / 255),  # resized bytes
        (BYTES, BYTES / 127.5 - 1),
        (BYTES, (BYTES - 127.3) / 74),
        (BYTES, BYTES * np.uint16(16)),
        (BYTES, BYTES * np.uint16(257)),
        (SPARSE, SPARSE / 255),
        (BYTES | 224, (BYTES | 224) / 255),
        (COUNTS, with_value(REFLECTANCE, np.s_[:, 0, :2], 1.6)),
        (COUNTS * 0.999, with_value(REFLECTANCE, np.s_[:, 0, 0, 0], 500)),
        (with_value(COUNTS, np.s_[:, 0, 0], 65535), REFLECTANCE.astype(np.float32)),
    ],
)
def test_other_units_are_rejected_in_both_directions(one, other, as_input):
    for fitted, given in ((one, other), (other, one)):
        model = make_model().fit(as_input(fitted))
        for alone in given[:, None]:
            with pytest.raises(ValueError, match=r"fitted on .* but Image 0 holds .*check_values"):
                model.transform(as_input(alone))


def test_the_error_gives_both_ranges_and_finds_the_one_odd_image(caplog):
    model = make_model().fit(BYTES)
    mixed = with_value(BYTES * 1.0, 4, BYTES[4] / 255)
    for call in (model.transform, InvariantFeatures(model).fit(BYTES).transform):
        for as_input in CONTAINERS:
            with pytest.raises(ValueError, match=r"0 to 25., but Image 4 .* 0 to 1\."):
                call(as_input(mixed))
    make_model().fit(mixed)
    assert "1 training image(s) hold fractions" in caplog.text


@pytest.mark.parametrize(
    ("fitted", "given"),
    [
        (BYTES, BYTES // 255),
        (BYTES, BYTES // 255 * 1.0),
        (BYTES, BYTES * 0.03),
        (BYTES / 255, BYTES * 0),
        (COUNTS, COUNTS // 200),
        (REFLECTANCE, REFLECTANCE / 300),
        (COUNTS, COUNTS * 4),  # a cloud
        (COUNTS, with_value(COUNTS, np.s_[:, :13, :13], COUNTS[:, :13, :13] + 40_000)),  # a cell
        (COUNTS, with_value(COUNTS, np.s_[:, :9], (COUNTS[:, :9] * 40.0).clip(max=65535))),
        (COUNTS, with_value(COUNTS, np.s_[:, :2, :2], 65535)),
        (COUNTS, with_value(COUNTS * 0, np.s_[:, :2, :2], 65535)),
        (with_value(COUNTS, np.s_[:, :2, :2], 65535), COUNTS),
        (REFLECTANCE, REFLECTANCE - 0.05),
        (np.random.default_rng(0).exponential(10, BYTES.shape), BYTES / 255),  # rainfall
        (np.random.default_rng(0).standard_t(2, (6, 99, 99, 3)),) * 2,
        (BYTES * 0, BYTES),
        (with_value(COUNTS, np.s_[..., 2], 65535),) * 2,  # an opaque alpha channel
        (
            with_value(REFLECTANCE, np.s_[..., 2], COUNTS[..., 2]),
            with_value(REFLECTANCE, np.s_[..., 2], 0),
        ),
    ],
)
def test_dark_images_bright_cells_and_hot_pixels_pass_alone_as_in_a_batch(fitted, given):
    model = make_model().fit(fitted)
    together = model.transform(given)
    assert_array_equal(model.transform(RecordingSource(given[-1:])), together[-1:])


@pytest.mark.parametrize("as_input", CONTAINERS)
@pytest.mark.parametrize(
    ("images", "fill", "where"),
    [
        (REFLECTANCE, -9999, np.s_[3, :4]),
        (REFLECTANCE, -9999, np.s_[3, 0, 0, 1]),
        (REFLECTANCE, -9999, np.s_[3:]),
        (REFLECTANCE, -1, np.s_[3, :, :2]),
        (REFLECTANCE, -999.9, np.s_[3, 5]),
        (REFLECTANCE, 9999, np.s_[3, ::3, ::3]),
        (REFLECTANCE.astype(np.float32), np.finfo(np.float32).min, np.s_[3, 9:]),
        (REFLECTANCE.astype(np.float32), 9.96921e36, np.s_[3]),
        (COUNTS.astype(np.int16), -9999, np.s_[3, :4]),
        (COUNTS.astype(np.int16), -32768, np.s_[3]),
        (COUNTS.astype(np.int16) * 7, -9999, np.s_[3, :4]),
    ],
)
def test_an_undeclared_nodata_value_is_named_in_fit_and_in_transform(images, fill, where, as_input):
    filled, message = with_value(images, where, fill), f"nodata={fill:g}".replace("+", r"\+")
    for call in (
        make_model().fit,
        make_model(rescale=None).fit,
        make_model().fit(images).transform,
    ):
        with pytest.raises(ValueError, match=f"Image 3 .*{message}"):
            call(as_input(filled))
    make_model(nodata=fill).fit(as_input(filled)).transform(as_input(filled[:3]))


def test_each_band_may_have_a_nodata_value_of_its_own():
    with pytest.raises(ValueError, match="nodata=-99999"):
        make_model().fit(with_value(COUNTS * 1.0, np.s_[:, :8], [-99999, -99999, -32768]))


@pytest.mark.parametrize("kind", ["memmap", "zarr", "hdf5", "dask"])
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_an_image_read_in_tiles_is_checked_whole(
    kind, n_jobs, tmp_path, set_partition_size, monkeypatch
):
    monkeypatch.setattr(values, "BATCH_VALUES", 500)
    scene = np.tile(COUNTS[:1], (1, 3, 3, 1)) * 1.0
    model = InvariantFeatures(make_model(n_jobs=n_jobs)).fit(scene)
    set_partition_size(400)

    def transform(image, name):
        (tmp_path / name).mkdir()
        return model.transform(SOURCES[kind](image, tmp_path / name))

    uneven = scene.copy()
    uneven[0, :30, :30] *= 100
    uneven[0, 30:, 30:] /= 10_000
    assert_array_equal(transform(uneven, "uneven"), model.transform(uneven))
    with pytest.raises(ValueError, match="Scale it"):
        transform(scene / 10_000, "reflectance")
    with pytest.raises(ValueError, match="nodata=-9999"):
        transform(with_value(scene, np.s_[0, 41, 13], -9999), "filled")


@pytest.mark.parametrize("parameters", [{"check_values": False}, {"rescale": None}])
def test_a_fitted_model_can_be_told_that_the_units_are_right(parameters):
    model = make_model().fit(BYTES)
    expected = compute_expected_features(model, BYTES / 255)
    model[0].set_params(**parameters)
    assert_close(model.transform(BYTES / 255), expected)


def test_without_the_check_a_fit_takes_any_finite_value():
    filled = with_value(COUNTS, np.s_[3, :4], 65535)
    assert np.isfinite(make_model(check_values=False).fit_transform(filled)).all()
    with pytest.raises(ValueError, match="Image 3 has a NaN"):
        make_model(check_values=False).fit(with_value(REFLECTANCE, np.s_[3, 0, 0], np.nan))


@pytest.mark.parametrize("region", [np.s_[0, 3, :10], np.s_[0, :15], np.s_[0]], ids=str)
@pytest.mark.parametrize(
    ("images", "value"),
    [(BYTES // 16, 255), (COUNTS, 65535), (COUNTS // 20, 4095), (COUNTS.astype("i2"), 32767)],
)
def test_saturated_pixels_are_data(images, value, region):
    saturated = with_value(images, region, value)
    for model in make_model().fit(images), make_model().fit(saturated):
        assert_close(model.transform(saturated), compute_expected_features(model, saturated))


@pytest.mark.parametrize("as_input", CONTAINERS)
@pytest.mark.parametrize("factor", [1e-4, 1e3])
def test_a_model_accepts_its_own_training_images(factor, as_input):
    images = np.random.default_rng(0).uniform(50, 400, (700, 6, 6, 1))
    images[333] *= factor
    assert len(make_model().fit(as_input(images)).transform(as_input(images))) == 700


def test_a_bright_spot_in_one_image_changes_neither_scale_nor_whitening():
    images = np.random.default_rng(0).normal(200, 30, (40, 20, 20, 1)).astype(np.uint16)
    clean = make_model(n_patches=5000).fit(images)[0]
    spotted = make_model(n_patches=5000).fit(with_value(images, np.s_[7, 5:15, 5:15], 65535))[0]
    assert_close(spotted.scale_, clean.scale_, 0.02)
    assert_close(np.linalg.norm(spotted.filters_), np.linalg.norm(clean.filters_), 0.05)
    common = make_model(n_patches=5000).fit(with_value(images, np.s_[:, 5:9, 5:9], 5000))[0]
    assert common.scale_ < clean.scale_ / 10  # bright objects in every image are the signal


def test_saturated_spots_in_many_images_leave_the_scale():
    images = np.random.default_rng(0).normal(200, 30, (40, 20, 20, 1)).astype(np.uint16)
    spotted = with_value(images, np.s_[:8, 5:11, 5:11], 65535)
    scales = [make_model(n_patches=5000).fit(each)[0].scale_ for each in (spotted, images)]
    assert_close(*scales, 0.02)


def test_a_nodata_value_is_named_when_it_is_blended_or_beside_another():
    images = with_value(REFLECTANCE, np.s_[0, :7], -9999)
    images[0, 7:9] = np.linspace(-9000, -1500, 20)[:, None]
    with pytest.raises(ValueError, match="nodata=-9999"):
        make_model().fit(images)
    with pytest.raises(ValueError, match="nodata=-32768"):
        make_model().fit(REFLECTANCE).transform(with_value(images, np.s_[0, 12], -32768))


@pytest.mark.parametrize("where", [np.s_[..., 2], np.s_[2, 5, 5]], ids=["band", "pixel"])
def test_a_constant_negative_band_or_one_dead_pixel_is_no_nodata(where):
    images = with_value(REFLECTANCE, where, -20)
    assert np.isfinite(make_model().fit(images).transform(images)).all()
