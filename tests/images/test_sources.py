"""Images that are not in memory give the same results, and are never loaded whole."""

import pickle
import shutil
import time

import joblib
import numpy as np
import pytest
from models import RecordingSource, make_convolution, make_images, make_model
from numpy.testing import assert_array_equal
from oracle import assert_close, compute_expected_features
from sklearn.pipeline import make_pipeline
from stores import SOURCES

from skconv import FeatureMaps, InvariantFeatures, MaxPooler, MeanPooler, sample_patches
from skconv._engine import schedule
from skconv._images import values
from skconv._images.adapters import ArrayReader
from skconv._images.inputs import as_image_groups
from skconv._images.view import ImageView
from skconv._patches import sampling
from skconv.datasets import ImageFiles


@pytest.fixture
def largest_read(monkeypatch):
    """Note the number of values that each read brings into memory."""
    sizes = []

    def record_read_size(method, *arguments):
        part = method(*arguments)
        sizes.append(0 if arguments[0].in_memory else part.data.size)
        return part

    monkeypatch.setattr(
        ImageView,
        "_load_unchecked",
        lambda *a, m=ImageView._load_unchecked: record_read_size(m, *a),
    )
    monkeypatch.setattr(sampling, "CHUNK_FLOATS", 2000)
    monkeypatch.setattr(values, "BATCH_VALUES", 500)
    return lambda: max(sizes)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_same_model_and_features_in_parts(kind, tmp_path, largest_read):
    images = make_images(24)
    source, model, expected = SOURCES[kind](images, tmp_path), make_model(), make_model()
    features = model.fit_transform(source)
    assert largest_read() <= images.size / 4
    assert_array_equal(features, expected.fit_transform(images))
    assert_array_equal(model[0].filters_, expected[0].filters_)


@pytest.mark.parametrize("kind", ["memmap", "zarr", "hdf5", "dask", "bare"])
@pytest.mark.parametrize("shape", [(6, 12, 36), (6, 432)], ids=["grey", "flat"])
def test_stores_may_hold_grey_images_or_flat_rows(kind, shape, tmp_path):
    images = make_images().reshape(shape)
    model = InvariantFeatures(make_model(image_shape=(12, 36)))
    assert_array_equal(
        model.fit_transform(SOURCES[kind](images, tmp_path)), model.fit_transform(images)
    )


@pytest.mark.parametrize("kind", SOURCES)
def test_a_large_image_in_tiles_equals_one_tile(kind, tmp_path, set_partition_size):
    image = make_images(1, 41, 50)
    first = make_convolution(padding="same", patch_size=(3, 2))
    model = make_pipeline(first, MaxPooler(3, stride=2, flatten=False), *make_model(padding="same"))
    model = InvariantFeatures(model, symmetry="dihedral" if kind == "memmap" else "mirror")
    expected = model.fit_transform(image)
    set_partition_size(130)
    assert_close(model.transform(SOURCES[kind](image, tmp_path)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["memmap", "zarr", "hdf5", "dask", "xarray"])
@pytest.mark.parametrize("coarse_layer", [False, True])
def test_a_large_image_is_read_in_windows(
    kind, coarse_layer, tmp_path, set_partition_size, monkeypatch, largest_read
):
    set_partition_size(400)
    monkeypatch.setattr(sampling, "MAX_WINDOW_SIZE", 20)
    monkeypatch.setattr(schedule, "READ_BYTES", 5000)
    image = make_images(2, 60, 60)
    poolers = [MeanPooler(grid=3, flatten=False)] * coarse_layer + [MaxPooler()]
    model = make_pipeline(make_convolution(n_jobs=2), *poolers)
    features = model.fit_transform(SOURCES[kind](image, tmp_path))
    assert largest_read() <= image[0].size / 4
    assert_close(features, compute_expected_features(model, image))


@pytest.mark.parametrize("kind", ["zarr", "hdf5", "dask"])
def test_an_image_in_one_chunk_is_read_whole(kind, tmp_path, set_partition_size, monkeypatch):
    set_partition_size(100)
    monkeypatch.setattr(sampling, "MAX_WINDOW_SIZE", 10)
    monkeypatch.setattr(values, "BATCH_VALUES", 500)
    images, read, shapes = make_images(1, 30, 30), ArrayReader.read, []

    def record_read(reader, key):
        pixels = read(reader, key)
        shapes.append(pixels.shape)
        return pixels

    monkeypatch.setattr(ArrayReader, "read", record_read)
    features = make_model().fit_transform(SOURCES[kind](images, tmp_path))
    shapes = [shape for shape in shapes if shape != (1, 1, 1, 1)]  # that read shows the dtype
    assert shapes == [images.shape] * 3  # for the value range, the patches and the features
    assert_close(features, make_model().fit_transform(images))


def test_a_file_is_decoded_once_for_all_its_tiles(set_partition_size, monkeypatch):
    set_partition_size(100)
    monkeypatch.setattr(sampling, "MAX_WINDOW_SIZE", 10)
    source = RecordingSource(make_images(2, 30, 30))
    sample_patches(source, patch_size=3, n_patches=500, random_state=0)
    assert source.reads[1:] == [range(1), range(1, 2)]  # the first read shows the shape
    maps = make_convolution().fit_transform(source)
    source.reads.clear()
    MeanPooler().transform(maps)
    assert source.reads == [range(1), range(1, 2)]


def test_sampling_reads_few_chunks_in_order_yet_sees_every_sorted_class():
    labels = np.arange(100_000) // 10_000
    source = RecordingSource(np.broadcast_to(labels[:, None, None], (len(labels), 5, 5)))
    with joblib.parallel_config(n_jobs=1):  # workers would not keep the order
        patches = sample_patches(source, patch_size=2, n_patches=10_000, random_state=0)
    reads = source.reads[1:]
    assert len(reads) <= 70
    assert sum(map(len, reads)) < 1000
    assert [read.start for read in reads] == sorted(read.start for read in reads)
    assert_close(np.bincount(patches[:, 0]), np.full(10, 1000), 0.3)
    assert len(set(patches[:100, 0])) == 10  # and they come shuffled


def test_fitting_a_second_layer_computes_the_first_only_for_sampled_images():
    source = RecordingSource(np.broadcast_to(make_images(1), (100_000, 12, 12, 3)))
    maps = MeanPooler(2, flatten=False).transform(make_convolution().fit_transform(source))
    source.reads.clear()
    make_convolution(patch_size=2, n_patches=40).fit(maps)
    assert 0 < sum(map(len, source.reads)) <= 40


@pytest.mark.parametrize("kind", SOURCES)
def test_a_worker_is_sent_no_more_than_its_own_images(kind, tmp_path):
    dumps, images = pytest.importorskip("cloudpickle").dumps, make_images(40, 32, 32)
    (run,) = as_image_groups(SOURCES[kind](images, tmp_path))
    sent = dumps(run[8:12].prepare_for_worker(run.whole, "cluster"))
    assert len(sent) < images.nbytes / 4
    assert_array_equal(pickle.loads(sent).read(), images[8:12])


@pytest.mark.parametrize("through", ["local", "format 2", "wrapper", "fsspec", "dask", "xarray"])
def test_a_zarr_array_that_is_not_there_is_no_blank_image(through, tmp_path):
    zarr, path, images = pytest.importorskip("zarr"), tmp_path / "images.zarr", make_images()
    images[0] = 0
    if through == "xarray":
        xarray = pytest.importorskip("xarray")
        xarray.DataArray(images, name="pixels").to_zarr(path, consolidated=False)
        source = xarray.open_zarr(path, consolidated=False)["pixels"]
    else:
        source = zarr.create_array(path, data=images, zarr_format=3 - (through == "format 2"))
    if through == "wrapper":
        source = zarr.open_array(zarr.storage.WrapperStore(source.store))
    elif through == "fsspec":
        source = zarr.open_array(zarr.storage.FsspecStore.from_url(path.as_uri()))
    elif through == "dask":
        source = pytest.importorskip("dask.array").from_zarr(source)[1:]
    maps = make_convolution().fit_transform(source)
    assert np.isfinite(maps).all()
    shutil.rmtree(path)
    with pytest.raises(FileNotFoundError, match=r"images\.zarr"):
        np.asarray(maps)


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")  # netCDF4 says so on import
def test_threads_take_turns_to_read_netcdf_through_dask(tmp_path):
    netcdf, dask = pytest.importorskip("netCDF4"), pytest.importorskip("dask.array")
    active_reads, concurrent_counts = [], []

    def count_concurrent_reads(block):
        active_reads.append(None)
        time.sleep(0.02)
        concurrent_counts.append(len(active_reads))
        active_reads.pop()
        return block

    with netcdf.Dataset(tmp_path / "a.nc", "w") as file:
        names = ["time", "y", "x", "band"]
        for name, length in zip(names, make_images().shape, strict=True):
            file.createDimension(name, length)
        file.createVariable("pixels", "i2", names)[:] = make_images()
        source = dask.from_array(file["pixels"], chunks=(3, -1, -1, -1)).map_blocks(
            count_concurrent_reads
        )
        make_model(n_jobs=2).fit_transform(source)
    assert set(concurrent_counts) == {1}


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")  # netCDF4 says so on import
@pytest.mark.parametrize("reader", ["netCDF4", "dask", "xarray", "xarray with dask"])
def test_packed_netcdf_gives_the_values_that_its_library_unpacks(reader, tmp_path):
    netcdf, xarray = pytest.importorskip("netCDF4"), pytest.importorskip("xarray")
    packed = make_images().astype(np.int16)
    packed[1, :4] = -1
    with netcdf.Dataset(tmp_path / "a.nc", "w") as file:
        names = ["time", "band", "y", "x"]
        for name, length in zip(names, (6, 3, 12, 12), strict=True):
            file.createDimension(name, length)
        variable = file.createVariable("pixels", "i2", names, fill_value=-1)
        variable[:] = packed.transpose(0, 3, 1, 2)
        variable.scale_factor = 1 / 256
    expected = make_model().fit_transform(np.ma.masked_less(packed, 0) / 256)
    if reader.startswith("xarray"):
        file = xarray.open_dataset(
            tmp_path / "a.nc", chunks={"time": 2} if "dask" in reader else None
        )
    else:
        file = netcdf.Dataset(tmp_path / "a.nc")
    with file:
        source = file["pixels"]
        if reader == "dask":
            source = pytest.importorskip("dask.array").from_array(source, lock=True, asarray=False)
        model = make_model(n_jobs=2, channel_axis=1 if reader == "dask" else None)
        assert_array_equal(model.fit_transform(source), expected)


def test_a_list_of_dask_images_keeps_its_masks(tmp_path):
    masked = np.ma.masked_less(make_images(), 9)
    model = make_model(nodata=np.nan).fit(masked)
    images = list(SOURCES["dask"](masked, tmp_path))
    assert_array_equal(model.transform(images), model.transform(masked))


def test_a_store_that_is_no_array_of_known_shape_is_rejected(tmp_path):
    images = SOURCES["dask"](make_images(), tmp_path)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        make_model().fit(images[images[:, 0, 0, 0] > 9])
    with pytest.raises(ValueError, match="got Group"):
        make_model().fit(pytest.importorskip("zarr").create_group(tmp_path / "group"))


def test_a_list_of_memmaps_stays_on_disk(tmp_path):
    scenes = [np.memmap(tmp_path / name, np.uint16, "w+", shape=(40, 50, 2)) for name in "ab"]
    image_groups = FeatureMaps.from_input(scenes, snapshot=True).image_groups
    assert [np.shares_memory(r.data, s) for r, s in zip(image_groups, scenes, strict=True)] == [
        True
    ] * 2


def test_sampling_finds_the_one_valid_corner_of_a_scene():
    scene = np.zeros((1, 1500, 1500), np.uint16)
    scene[0, :40, :40] = np.arange(1, 1601).reshape(40, 40)
    patches = sample_patches(scene, patch_size=6, n_patches=1000, nodata=0, random_state=0)
    assert patches.all()
    assert len(np.unique(patches[:, 0])) > 500


@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
def test_a_large_geotiff_is_never_decoded_whole(tmp_path, monkeypatch, set_partition_size):
    set_partition_size(2**17)
    rasterio, path = pytest.importorskip("rasterio"), tmp_path / "scene.tif"
    scene = np.ma.masked_equal(make_images(1, 1100, 1100, 1), 0)
    with rasterio.open(path, "w", "GTiff", 1100, 1100, 1, dtype="uint8", nodata=0) as file:
        file.write(scene.data[..., 0])
    sizes, read = [], ImageFiles._read_image
    monkeypatch.setattr(
        ImageFiles, "_read_image", lambda *a: (x := read(*a), sizes.append(x.size))[0]
    )
    features = make_model().fit_transform(ImageFiles([path]))
    assert 0 < max(sizes) <= scene.size / 4
    assert_array_equal(features, make_model().fit_transform(scene))
