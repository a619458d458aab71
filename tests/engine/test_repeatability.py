"""Bitwise reproducibility, and the restoration of thread limits."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from models import make_images, make_model
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_info, threadpool_limits

from skconv import MeanPooler, PatchNormalizer, ThresholdEncoder
from skconv._engine import engine, layers, schedule
from skconv._engine.workers import Workers
from skconv._utils import threads
from skconv._utils.threads import limit_blas_threads


def get_blas_threads():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


@pytest.mark.usefixtures("algorithm")
@pytest.mark.parametrize("size", [(7, 9), (15, 19)])
def test_features_do_not_depend_on_neighbours_in_the_batch(size):
    images = make_images(9, *size)
    encoder = make_pipeline(PatchNormalizer(), ThresholdEncoder(5))
    model = make_model(encoder, MeanPooler()).fit(images)
    together = model.transform(images)
    assert_array_equal(np.vstack([model.transform(image[None]) for image in images]), together)
    assert_array_equal(model.transform(images[::-1])[::-1], together)


@pytest.mark.usefixtures("small_chunks", "two_blas_threads")
@pytest.mark.parametrize("partition_size", [30, 2**16])
@pytest.mark.parametrize("n_jobs", [None, 2, 5, -1])
def test_features_do_not_depend_on_n_jobs(n_jobs, partition_size, set_partition_size):
    set_partition_size(partition_size)
    images = make_images(11)
    expected = make_model(n_jobs=1).fit_transform(images)
    assert_array_equal(make_model(n_jobs=n_jobs).fit_transform(images), expected)


def test_one_model_serves_several_threads(two_blas_threads):
    batches = [make_images(seed=seed) for seed in range(12)]
    model = make_model(n_jobs=2).fit(batches[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.transform, batches))
    assert_array_equal(results, [model.transform(batch) for batch in batches])
    assert get_blas_threads() == two_blas_threads


def test_overlapping_limits_restore_blas(two_blas_threads):
    first, second = limit_blas_threads(), limit_blas_threads()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert set(get_blas_threads()) == {1}
    second.__exit__(None, None, None)
    assert get_blas_threads() == two_blas_threads


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("verbose", [False, True])
@pytest.mark.parametrize("where", ["computing", "collecting"])
def test_ctrl_c_restores_thread_limits(where, verbose, two_blas_threads, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    def raise_after_first_result(self, results, out):
        next(results)
        raise_interrupt()

    images = make_images(60)
    model = make_model(n_jobs=2, verbose=verbose).fit(images)
    if where == "computing":
        monkeypatch.setattr(layers.FusedConvolution, "apply", raise_interrupt)
    else:
        monkeypatch.setattr(schedule.Schedule, "collect_results", raise_after_first_result)
    with pytest.raises(
        KeyboardInterrupt
    ) as exception_info:  # as a notebook holds the last traceback
        model.transform(images)
    assert get_blas_threads() == two_blas_threads
    del exception_info


@pytest.mark.parametrize("backend", ["threading", pytest.param("loky", marks=pytest.mark.slow)])
def test_a_parallel_search_has_no_more_threads_than_cores(backend):
    def count_workers():
        return Workers.from_n_jobs(None, False).size

    counts = joblib.Parallel(2, backend=backend)(joblib.delayed(count_workers)() for _ in range(2))
    assert sum(counts) <= max(2, joblib.cpu_count())


def test_n_jobs_overrides_joblib_config_which_overrides_the_core_count():
    with threadpool_limits(1, "openmp"):
        assert Workers.from_n_jobs(None, False).size == 1
        with joblib.parallel_config(n_jobs=3):
            assert Workers.from_n_jobs(None, False).size == 3
            assert Workers.from_n_jobs(5, False).size == 5


def test_every_requested_worker_gets_a_chunk(monkeypatch):
    images = make_images()
    model = make_model().fit(images)
    barrier, run = threading.Barrier(3, timeout=60), engine._run_task
    monkeypatch.setattr(engine, "_run_task", lambda *task: (barrier.wait(), run(*task))[1])
    with joblib.parallel_config(n_jobs=3):
        model.transform(images)


@pytest.mark.usefixtures("algorithm")
def test_threads_that_share_the_filters_of_one_image_give_the_same_bits(monkeypatch):
    monkeypatch.setattr(layers, "CYCLES_PER_THREAD", 1)
    images = make_images(3)
    model = make_model(ThresholdEncoder(101), n_jobs=1).fit(images)
    expected = model.transform(images)
    model[0].n_jobs = 3
    assert_array_equal(model.transform(images[1:2]), expected[1:2])


def test_ctrl_c_at_any_call_leaves_the_threads_and_their_limits_usable(two_blas_threads):
    def run_tasks():
        with Workers(2).map(abs, [-1, -2, -3], 3) as results:
            return list(results)

    def raise_interrupt(frame, event, _):
        """Raise on function entry, which is where Python checks for signals."""
        if frame.f_back.f_code.co_filename == threads.__file__ and next(events) == call_index:
            raise KeyboardInterrupt

    run_tasks()
    tracer = sys.gettrace()
    for call_index in itertools.count():  # noqa: B007
        events = itertools.count()
        sys.settrace(raise_interrupt)
        try:
            run_tasks()
        except KeyboardInterrupt:
            pass
        else:
            break
        finally:
            sys.settrace(tracer)
        assert get_blas_threads() == two_blas_threads
        assert run_tasks() == [1, 2, 3]
    assert call_index > 10
