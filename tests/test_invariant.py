"""Averaging over mirror images."""

import numpy as np
import pytest
from models import RecordingSource, make_convolution, make_images, make_model
from oracle import assert_close, compute_expected_features
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skconv import InvariantFeatures, MeanPooler, _invariant, _streaming

IMAGES = make_images(11, 9, 12)


def make_orbit(images, symmetry):
    turns = [np.rot90(images, k, (1, 2)) for k in range(4 if symmetry == "dihedral" else 1)]
    return [view for turned in turns for view in (turned, turned[:, :, ::-1])]


@pytest.mark.parametrize("symmetry", ["mirror", "dihedral"])
def test_features_are_the_mean_over_all_mirror_images(symmetry, monkeypatch):
    monkeypatch.setattr(_streaming, "BATCH_BYTES", 400)
    model = InvariantFeatures(make_model(stride=2, padding="same"), symmetry=symmetry).fit(IMAGES)
    views = make_orbit(IMAGES, symmetry)
    expected = np.mean(
        [compute_expected_features(model.transformer_, view) for view in views], axis=0
    )
    assert_close(model.transform(IMAGES), expected)
    assert_close(model.transform(views[-1]), expected)


@pytest.mark.parametrize("byte_budget", [400, 2**26], ids=["view by view", "stacked"])
def test_max_over_views_follows_the_mean_and_excludes_missing_pixels(byte_budget, monkeypatch):
    monkeypatch.setattr(_invariant, "BATCH_BYTES", byte_budget)
    images = np.ma.array(IMAGES)
    images[2, :4, 3:] = np.ma.masked
    model = InvariantFeatures(make_model(), symmetry="dihedral", statistics=["mean", "max"])
    features = model.set_output(transform="pandas").fit_transform(images)
    views = [
        compute_expected_features(model.transformer_, view)
        for view in make_orbit(images, "dihedral")
    ]
    assert_close(features, np.hstack([np.mean(views, axis=0), np.max(views, axis=0)]))
    assert features.columns[-1] == "max__meanpooler_r1_c1_f9"


def test_each_image_is_read_once_for_all_its_views():
    model, source = InvariantFeatures(make_model(), symmetry="dihedral"), RecordingSource(IMAGES)
    model.fit(IMAGES).transform(source)
    assert sum(map(len, source.reads)) < 2 * len(IMAGES)


def test_flat_rows_and_ragged_lists_are_mirrored_as_images():
    model = InvariantFeatures(make_model(), symmetry="dihedral").fit(IMAGES)
    flat = InvariantFeatures(make_model(image_shape=(9, 12, 3)), symmetry="dihedral")
    assert_close(flat.fit_transform(IMAGES.reshape(11, -1)), model.transform(IMAGES))
    ragged = [IMAGES[0], IMAGES[1, :5], IMAGES[2]]
    assert_close(model.transform(ragged), np.vstack([model.transform(x[None]) for x in ragged]))


@pytest.mark.parametrize("byte_budget", [400, 20_000, 2**26])
def test_images_of_many_sizes_share_batches_within_the_byte_budget(byte_budget, monkeypatch):
    images = [image[: 5 + i // 2 % 4] for i, image in enumerate([*IMAGES] * 2)]
    model = InvariantFeatures(make_model(), symmetry="dihedral", statistics=["mean", "max"])
    expected = [model.fit(IMAGES).transform(images[0][None])]
    expected += [model.transform(image[None]) for image in images[1:]]
    sizes, transform_views = [], _invariant.transform_views

    def record_batch_size(transformer, *views):
        sizes.append(sum(len(view) * view.image_bytes for view in views))
        return transform_views(transformer, *views)

    monkeypatch.setattr(_invariant, "transform_views", record_batch_size)
    monkeypatch.setattr(_streaming, "BATCH_BYTES", byte_budget)
    np.testing.assert_array_equal(model.transform(images), np.vstack(expected))
    assert max(sizes) <= max(byte_budget, 8 * IMAGES[0].nbytes)
    assert byte_budget < 2**26 or len(sizes) == 2  # the first batch shows how wide a row is


def test_symmetries_nest():
    once = InvariantFeatures(make_model(), symmetry="dihedral")
    twice = InvariantFeatures(InvariantFeatures(make_model()), symmetry="dihedral")
    assert_close(twice.fit_transform(IMAGES), once.fit_transform(IMAGES))


@pytest.mark.parametrize("images", [IMAGES, IMAGES[..., 0]], ids=["colour", "grey"])
def test_a_foreign_transformer_gets_arrays_in_the_users_layout(images):
    def get_top_row(X):
        assert X.shape[1:] == images.shape[1:]
        return X[:, 0].reshape(len(X), -1)

    expected = get_top_row(images) / 2 + get_top_row(images[:, :, ::-1]) / 2
    assert_close(
        InvariantFeatures(FunctionTransformer(get_top_row)).fit_transform(images), expected
    )


def test_maps_are_refused_as_input_and_as_output():
    with pytest.raises(ValueError, match="Put all layers inside"):
        make_pipeline(make_convolution(), InvariantFeatures(MeanPooler())).fit(IMAGES)
    with pytest.raises(ValueError, match="End with a pooler"):
        InvariantFeatures(make_convolution()).fit_transform(IMAGES)
