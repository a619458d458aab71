"""Peak memory, memory-mapped features and memory limits."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline

import skconv
from skconv import FeatureScaler, RidgeHeadClassifier, _heads
from skconv._heads import batches, iterative, kernel
from skconv._heads import solver as ridge_solver
from skconv._kernels import gram
from skconv._utils import memory


@pytest.fixture
def small_limits(monkeypatch):
    """Lower the size limits so that 8,000 rows of 2,000 columns take the large-matrix path."""
    monkeypatch.setattr(_heads.scaler, "FILE_BYTES", 2**20)
    monkeypatch.setattr(batches, "BATCH_ROWS", 64)
    monkeypatch.setattr(batches, "count_free_cores", lambda: 2)
    monkeypatch.setattr(_heads.groups, "count_free_cores", lambda: 2)
    monkeypatch.setattr(_heads.groups, "SKETCH_COLUMNS", 61)
    monkeypatch.setattr(_heads.groups, "LEAF_ROWS", 256)
    monkeypatch.setattr(_heads.reference, "MAX_REFERENCE_ROWS", 100)
    monkeypatch.setattr(ridge_solver, "MAX_PRIMAL_COLUMNS", 100)
    monkeypatch.setattr(iterative, "MAX_DIRECTIONS", 20)
    monkeypatch.setattr(kernel, "BATCH_ROWS", 64)
    monkeypatch.setattr(kernel, "MAX_LANDMARKS", 100)
    monkeypatch.setattr(ridge_solver, "EXACT_ROWS", 200)
    monkeypatch.setattr(ridge_solver, "PRECONDITIONER_RANK", 20)
    RidgeHeadClassifier().fit(np.eye(400, 600, dtype="f4"), np.arange(400) % 3)  # compiles
    y = np.arange(8000) % 3
    X = np.random.default_rng(0).random((8000, 2000), np.float32)
    X[:, :3] += np.eye(3)[y]
    return X, y


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_pipeline_holds_its_features_once(small_limits):
    X, y = small_limits
    model = make_pipeline(skconv.MeanPooler(1), FeatureScaler(), RidgeHeadClassifier())
    assert measure_peak_bytes(lambda: model.fit(X.reshape(-1, 1, 1, 2000), y)) < 1.6 * X.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_a_mapped_file_is_read_in_batches_and_left_as_it_is(small_limits, tmp_path, dtype):
    X, y = small_limits[0].astype(dtype), small_limits[1]
    np.save(tmp_path / "features.npy", X)
    mapped = np.load(tmp_path / "features.npy", mmap_mode="r+")
    model = make_pipeline(FeatureScaler(), RidgeHeadClassifier())
    assert measure_peak_bytes(lambda: model.fit(mapped, y).predict(mapped)) < X.size
    assert model.score(mapped, y) > 0.95
    assert_array_equal(mapped, X)
    scaled = model[0].transform(mapped)
    assert type(scaled) is np.ndarray
    assert_allclose(scaled[-9:], (X[-9:] - model[0].mean_) / model[0].scale_, atol=1e-5)


@pytest.mark.slow
def test_the_stated_working_memory_covers_the_peak(solver):
    X, y = np.random.default_rng(0).normal(size=(600, 900)), np.arange(600) % 5
    peak = measure_peak_bytes(lambda: RidgeHeadClassifier(9).fit(X, y))
    assert peak < ridge_solver.estimate_working_bytes(600, 900, 5) < 10 * peak


def test_rows_beyond_memory_use_a_file_and_beyond_disk_space_raise(monkeypatch):
    monkeypatch.setattr(memory, "get_physical_limit", lambda: 0)
    monkeypatch.setattr(memory, "MAX_UNCHECKED_BYTES", 2**22)
    X = np.random.default_rng(0).random((3000, 1000))
    stored = []
    assert (
        measure_peak_bytes(lambda: stored.append(memory.store_rows(np.split(X, 3), 3000, ""))) < 1e6
    )
    assert_array_equal(stored[0], X)
    with pytest.raises(ValueError, match=r"8,000,000\.0 GB.*Use fewer.*TMPDIR"):
        memory.store_rows([X], 10**12, "Use fewer.")
    with pytest.raises(ValueError, match=r"working memory.*fewer filters"):
        RidgeHeadClassifier().fit(X, np.arange(3000) % 2)


@pytest.mark.parametrize(
    ("listing", "files", "expected"),
    [
        ("0::/", {"memory.max": "4000"}, 4000),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "70", "memory.max": "90"}, 70),
        ("5:cpu:/c\n4:memory:/hidden/name", {"memory/memory.limit_in_bytes": "500"}, 500),
        ("0::/a", {"a/memory.max": "max"}, np.inf),
    ],
)
def test_a_containers_limit_is_the_smallest_of_its_groups(tmp_path, listing, files, expected):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**texts, "proc/self/cgroup": listing}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory.read_container_limit(tmp_path) == expected


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce ulimit")
def test_the_processs_limits_count_what_it_already_holds():
    program = """
import psutil, resource
from skconv._utils.memory import get_available_memory
held = psutil.Process().memory_info()
for kind, limit in (resource.RLIMIT_DATA, held.data + 2e8), (resource.RLIMIT_AS, held.vms + 1e8):
    resource.setrlimit(kind, (int(limit), resource.getrlimit(kind)[1]))
    print(get_available_memory())
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert_allclose([float(word) for word in output.split()], [2e8, 1e8], rtol=0.25)


@pytest.mark.parametrize("shape", [(1, 1, 2), (13, 33, 16), (50, 700, 9)])
def test_the_gram_kernel_equals_the_two_products(shape):
    n, columns, count = shape
    rng = np.random.default_rng(0)
    rows, weight = rng.normal(size=(n, columns)).astype("f4"), rng.random(n)
    vectors, offset = rng.normal(size=(columns, count)), rng.normal(size=(1, count))
    product = gram.compute_gram_product(
        rows, weight, gram.pad_to_lanes(vectors), gram.pad_to_lanes(offset)
    )
    expected = rows.T @ (weight[:, None] * (rows @ vectors - offset))
    assert_allclose(product[:, :count], expected, atol=1e-5 * abs(expected).max())
