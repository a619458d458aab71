"""Each function stores images in `directory`, and returns them as one type of lazy source."""

import numpy as np
import pytest
from models import RecordingSource
from PIL import Image

from skconv.datasets import ImageFiles


def choose_chunk_shape(images):
    return (min(4, images.shape[0]), *(min(length, 32) for length in images.shape[1:]))


def make_memmap(images, directory):
    np.save(directory / "images.npy", images)
    return np.load(directory / "images.npy", mmap_mode="r")


def make_zarr_array(images, directory):
    create_array = pytest.importorskip("zarr").create_array
    return create_array(directory / "images.zarr", data=images, chunks=choose_chunk_shape(images))


def make_hdf5_dataset(images, directory):
    file = pytest.importorskip("h5py").File(directory / "images.h5", "w")
    return file.create_dataset("images", data=images, chunks=choose_chunk_shape(images))


def make_dask_array(images, directory):
    return pytest.importorskip("dask.array").from_array(images, choose_chunk_shape(images))


def make_data_array(images, directory):
    return pytest.importorskip("xarray").DataArray(images)


def make_image_files(images, directory):
    paths = [directory / f"{index}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path)
    return ImageFiles(paths)


def make_minimal_source(images, directory):
    return RecordingSource(images)


SOURCES = {
    "memmap": make_memmap,
    "zarr": make_zarr_array,
    "hdf5": make_hdf5_dataset,
    "dask": make_dask_array,
    "xarray": make_data_array,
    "files": make_image_files,
    "bare": make_minimal_source,
}
