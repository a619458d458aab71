"""Threads, processes and a Dask cluster give the features of a single thread."""

import os
import signal
from pathlib import Path

import joblib
import numpy as np
import pytest
from models import make_images, make_model
from numpy.testing import assert_array_equal
from oracle import assert_close
from sklearn.preprocessing import FunctionTransformer
from stores import SOURCES

pytestmark = pytest.mark.usefixtures("small_chunks", "two_blas_threads")

IMAGES = make_images(24)
LOKY = pytest.param("loky", marks=pytest.mark.slow)  # each worker is a new interpreter


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("kind", ["memmap", "hdf5", "files"])
@pytest.mark.parametrize("backend", ["threading", LOKY, "multiprocessing"])
def test_local_backends_give_the_same_bits(backend, kind, tmp_path, set_partition_size):
    if kind == "memmap":  # the caller copies a window for each partition
        set_partition_size(30)
    expected = make_model(n_jobs=1).fit_transform(IMAGES)
    with joblib.parallel_config(backend, n_jobs=2):
        assert_array_equal(make_model().fit_transform(SOURCES[kind](IMAGES, tmp_path)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("view", [np.s_[::-1], np.s_[..., ::-1], np.s_[1::2, :, 2:]], ids=str)
@pytest.mark.parametrize("mode", ["r", "c"])
def test_processes_see_a_memmap_as_the_caller_does(mode, view, tmp_path):
    np.save(tmp_path / "images.npy", IMAGES)
    images = np.load(tmp_path / "images.npy", mmap_mode=mode)[view]
    if mode == "c":  # a change that never reaches the file
        images[3] = 0
    expected = make_model().fit_transform(np.array(images))
    with joblib.parallel_config("loky", n_jobs=2):
        assert_array_equal(make_model().fit_transform(images), expected)


@pytest.mark.slow
@pytest.mark.parametrize("convert", [np.asarray, np.asanyarray])
def test_processes_read_a_column_major_file(convert, tmp_path):
    np.save(tmp_path / "images.npy", IMAGES.T)
    images = convert(np.load(tmp_path / "images.npy", mmap_mode="r").T)
    expected = make_model().fit_transform(IMAGES)
    with joblib.parallel_config("loky", n_jobs=2):
        assert_array_equal(make_model().fit_transform(images), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zarr", "hdf5"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_processes_in_another_directory_read_a_relative_path(kind, wrapped, tmp_path, monkeypatch):
    with joblib.parallel_config("loky", n_jobs=2):
        expected = make_model().fit_transform(IMAGES)  # starts the workers
        monkeypatch.chdir(tmp_path)
        images = SOURCES[kind](IMAGES, Path())
        images = SOURCES["dask"](images, tmp_path) if wrapped else images
        assert_array_equal(make_model().fit_transform(images), expected)


@pytest.mark.parametrize("backend", ["threading", LOKY])
def test_a_workers_error_reaches_the_caller(backend, tmp_path):
    images = IMAGES.astype(np.float32)
    model = make_model().fit(images)
    images[17, 0, 0, 0] = np.nan
    with joblib.parallel_config(backend, n_jobs=2), pytest.raises(ValueError, match="Image 17 "):
        model.transform(SOURCES["memmap"](images, tmp_path))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    settings = {
        # Dask would otherwise wait half a minute for a dead worker to answer,
        "distributed.comm.timeouts.connect": "3s",
        # and take the model from a worker that happens to be idle when it looks, every 2 s.
        "distributed.scheduler.active-memory-manager.start": False,
    }
    with (
        pytest.importorskip("dask").config.set(settings),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            local_directory=str(tmp_path_factory.mktemp("dask")),
        ) as cluster,
        distributed.Client(cluster, timeout=60) as client,
    ):
        yield client


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zarr", "dask", "files"])
def test_a_cluster_gives_the_same_bits(kind, client, tmp_path):
    expected = make_model().fit_transform(IMAGES)
    with joblib.parallel_config("dask"):
        assert_array_equal(make_model().fit_transform(SOURCES[kind](IMAGES, tmp_path)), expected)


class CallLogger:
    """An encoder's function that logs where it is unpacked and called, and may kill a worker."""

    def __init__(self, directory):
        self.directory, self.parent_pid, self.kill_at = directory, os.getpid(), None

    def log_event(self, event):
        if os.getpid() != self.parent_pid:
            with Path(self.directory, event).open("a") as file:
                print(os.getpid(), file=file)

    def read_pids(self, event):
        return Path(self.directory, event).read_text().split()

    def __setstate__(self, state):
        vars(self).update(state)
        self.log_event("received")

    def __call__(self, rows):
        self.log_event("called")
        if self.kill_at and len(self.read_pids("called")) >= self.kill_at:
            try:
                Path(self.directory, "killed").touch(exist_ok=False)
            except FileExistsError:
                return rows
            os.kill(os.getpid(), signal.SIGKILL)
        return rows


@pytest.mark.slow
def test_the_model_is_sent_once_to_each_worker(client, tmp_path):
    logger = CallLogger(tmp_path)
    model = make_model(FunctionTransformer(logger)).fit(IMAGES)
    with joblib.parallel_config("dask"):
        model.transform(IMAGES)
    received = logger.read_pids("received")
    assert len(logger.read_pids("called")) >= 8
    assert len(received) == len(set(received))


@pytest.mark.slow
def test_a_killed_worker_loses_no_features(client, tmp_path):
    model = make_model(FunctionTransformer(CallLogger(tmp_path))).fit(IMAGES)
    expected = model.transform(IMAGES)
    model[0].encoder_.func.kill_at = 4
    with joblib.parallel_config("dask"):
        assert_close(model.transform(IMAGES), expected)
    assert (tmp_path / "killed").exists()
