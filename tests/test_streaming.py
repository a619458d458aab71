"""Features written block by block: a file is complete or absent."""

import contextlib
import errno
import os

import dask.array
import numpy as np
import pytest
import tifffile
import xarray
from models import RecordingSource, make_images, make_model
from numpy.testing import assert_array_equal
from sklearn.preprocessing import FunctionTransformer

from skconv import InvariantFeatures, _streaming, write_features
from skconv.datasets import ImageFiles, Windows

IMAGES = make_images(21)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(_streaming, "BATCH_BYTES", 1000)


@pytest.fixture
def old_file(tmp_path):
    path = tmp_path / "features.npy"
    path.write_bytes(b"old")
    yield path
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("hold", [np.copy, list, RecordingSource])
@pytest.mark.parametrize(
    "model",
    [
        make_model(),
        make_model().set_output(transform="pandas"),
        InvariantFeatures(make_model()),
        FunctionTransformer(lambda X: X[:, 0, :, 0]),
    ],
)
def test_the_file_holds_what_transform_gives(model, hold, old_file):
    expected = np.asarray(model.fit_transform(IMAGES))
    write_features(model, hold(IMAGES), old_file)
    assert_array_equal(np.load(old_file), expected, strict=True)


def test_a_late_bad_image_leaves_the_old_file_whole(old_file):
    images = IMAGES.astype(np.float32)
    images[19, 0, 0] = np.nan
    with pytest.raises(ValueError, match="Image 19 "):
        write_features(make_model().fit(IMAGES), images, old_file)
    assert old_file.read_bytes() == b"old"


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_leaves_the_old_file_whole(error, old_file, monkeypatch):
    def fail(descriptor):
        assert old_file.read_bytes() == b"old"  # as a kill at this moment would leave it
        raise error

    model = make_model().fit(IMAGES)
    model.transform(IMAGES)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        write_features(model, IMAGES, old_file)
    assert old_file.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda X: X.reshape(len(X), -1), "Image 2 has 180 features.*432"),
        (lambda X: X[:1, 0, 0], "for each of 2 images"),
        (lambda X: X[:, 0, 0].astype(object), "numbers"),
    ],
)
def test_rows_that_would_corrupt_the_file_are_rejected(function, message, old_file):
    with pytest.raises(ValueError, match=message):
        write_features(FunctionTransformer(function), [*IMAGES[:2], IMAGES[2, :5]], old_file)
    assert old_file.read_bytes() == b"old"


@pytest.mark.parametrize("kind", ["memmap", "hdf5", "dask", "xarray", "files", "windows"])
def test_the_images_are_never_written_over(kind, tmp_path):
    model, path = make_model().fit(IMAGES), tmp_path / "images"
    with contextlib.ExitStack() as stack:
        if kind == "memmap":
            X = np.lib.format.open_memmap(path, "w+", IMAGES.dtype, IMAGES.shape)[1:]
        elif kind in ("hdf5", "dask"):
            file = pytest.importorskip("h5py").File(path, "w")
            X = stack.enter_context(file).create_dataset("images", data=IMAGES)
            X = dask.array.from_array(X) if kind == "dask" else X
        elif kind == "xarray":
            xarray.DataArray(IMAGES).to_netcdf(path)
            X = stack.enter_context(xarray.open_dataarray(path, chunks={}))
        else:
            tifffile.imwrite(path, IMAGES[0].astype("u1"), photometric="rgb")
            X = ImageFiles([path]) if kind == "files" else Windows(path, [(2, 2)], size=9)
        with pytest.raises(ValueError, match="holds the images themselves"):
            write_features(model, X, path)
