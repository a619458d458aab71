"""The default selection of tests, and the fixtures that the core's tests share.

Fixtures import lazily, so that pytest-xdist's controller starts the workers without scikit-learn.
"""

import functools
import gc
import os

import pytest

from skconv import _cuda

# The workers already use every core, so the threads of BLAS and OpenMP would spin on a busy core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

DESELECTED_COUNT = pytest.StashKey[int]()


def pytest_configure(config):
    """Deselect the slow tests, unless a path, `-k` or `-m` makes a selection."""
    has_paths = config.args_source is pytest.Config.ArgsSource.ARGS
    if not (has_paths or config.option.keyword or config.option.markexpr):
        config.option.markexpr = "not slow"


def pytest_deselected(items):
    if items and hasattr(config := items[0].config, "workeroutput"):
        config.workeroutput["deselected"] = config.workeroutput.get("deselected", 0) + len(items)


def pytest_testnodedown(node):
    """Record a worker's count of deselected tests, which pytest-xdist omits from the summary."""
    node.config.stash[DESELECTED_COUNT] = getattr(node, "workeroutput", {}).get("deselected", 0)


def pytest_terminal_summary(terminalreporter, config):
    if (count := config.stash.get(DESELECTED_COUNT, 0)) and config.option.markexpr == "not slow":
        terminalreporter.write_line(f"{count} tests deselected; `pytest -m slow` runs them")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exempt the imported modules from garbage collection, which would traverse them repeatedly."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def two_blas_threads():
    """Give BLAS two threads, and return the thread count of each BLAS library."""
    from threadpoolctl import threadpool_info, threadpool_limits

    with threadpool_limits(2, "blas"):
        yield [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


@pytest.fixture
def gpu():
    if error := _cuda.get_cuda_error():
        pytest.skip(f"this needs a GPU, but {error}")


@pytest.fixture(params=_cuda.DEVICES)
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def small_chunks(monkeypatch):
    """Split even tiny inputs into many chunks, and run them in parallel."""
    monkeypatch.setattr("skconv._engine.schedule.CHUNK_POSITIONS", 300)
    monkeypatch.setattr("skconv._engine.workers.MIN_PARALLEL_CYCLES", 0)


@pytest.fixture
def short_training(monkeypatch):
    """Lower the default patch and step counts, for tests whose subject is not the accuracy."""
    from skconv._segmentation import ensemble, learning

    def make_default_features(original=learning.make_default_features):
        return original().set_params(conv__n_patches=600)

    monkeypatch.setattr("skconv._patches.sampling.AUTO_PATCH_COUNT_RANGE", (2500, 2500))
    monkeypatch.setattr(learning, "make_default_features", make_default_features)
    for name in "N_STEPS", "MIN_WIDE_STEPS", "MAX_WIDE_STEPS":
        monkeypatch.setattr(ensemble, name, getattr(ensemble, name) // 5)


@pytest.fixture
def set_partition_size(monkeypatch):
    """Return a function that sets the maximum number of positions in a partition of a map."""
    monkeypatch.setattr("skconv._engine.schedule.PARTITION_CYCLES", 0)
    return functools.partial(monkeypatch.setattr, "skconv._engine.schedule.PARTITION_POSITIONS")


@pytest.fixture(params=["direct", "winograd", "fourier"])
def algorithm(request, monkeypatch):
    """Force each convolution algorithm, with its largest tiles, which have the largest error."""
    from skconv._kernels import planning
    from skconv._kernels.schemes import Fourier, Winograd

    scheme_type = {"direct": None, "winograd": Winograd, "fourier": Fourier}[request.param]

    def choose_plans(workload, original=planning.choose_plans):
        plans = planning.iter_candidate_plans(workload)
        best = [p for p in plans if (p.schemes and type(p.schemes[0])) is scheme_type][-1]
        return original(workload)._replace(best=best)

    monkeypatch.setattr(planning, "choose_plans", choose_plans)
