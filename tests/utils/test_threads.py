"""The threads that training, decoding and the chunks share."""

import itertools
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from skconv._utils.threads import (
    count_free_cores,
    limit_blas_threads,
    map_in_threads,
    run_with_idle_thread,
)

TIMEOUT_SECONDS = 60  # reached only if a test fails


def run_at_barrier(n_threads):
    """Run `n_threads` items that wait at a barrier, and return each thread's free core count."""
    barrier = threading.Barrier(n_threads, timeout=TIMEOUT_SECONDS)

    def run_item(_):
        barrier.wait()
        return threading.current_thread(), count_free_cores()

    return dict(map_in_threads(run_item, range(n_threads), n_threads))


@pytest.mark.parametrize("n_threads", [1, 2, 5])
def test_results_come_in_order_and_few_items_are_taken_ahead(n_threads):
    items = itertools.count()
    results = map_in_threads(str, items, n_threads)
    assert list(itertools.islice(results, 50)) == list(map(str, range(50)))
    assert next(items) <= 50 + 3 * n_threads


def test_the_caller_is_one_of_the_threads_and_the_others_start_no_more():
    cores = run_at_barrier(3)
    assert cores.pop(threading.current_thread()) == count_free_cores()
    assert list(cores.values()) == [1, 1]


def test_an_error_stops_the_work_and_leaves_nothing_running():
    started, ended = [], []

    def run_item(item):
        started.append(item)
        if item == 3:
            raise KeyError(item)
        ended.append(item)

    with pytest.raises(KeyError):
        list(map_in_threads(run_item, range(1000), 2))
    assert len(ended) + 1 == len(started) < 20


def test_the_first_error_in_order_is_the_one_raised():
    later_has_failed = threading.Event()

    def run_item(item):
        later_has_failed.set() if item else later_has_failed.wait(TIMEOUT_SECONDS)
        raise KeyError(item)

    with pytest.raises(KeyError, match="0"):
        list(map_in_threads(run_item, range(2), 2))


@pytest.mark.parametrize("slow", ["caller", "worker"])
def test_an_idle_thread_shares_a_call_whose_owner_waits_for_it(slow):
    barrier, ended = threading.Barrier(2, timeout=TIMEOUT_SECONDS), []
    caller, started = threading.current_thread(), threading.Event()

    def run_item(_):
        owner = threading.current_thread()

        def run_shared():
            started.set()
            barrier.wait()
            time.sleep(0.05 * (threading.current_thread() is not owner))
            ended.append(threading.current_thread())

        barrier.wait()
        if (owner is caller) != (slow == "caller"):
            started.wait(TIMEOUT_SECONDS)
            return 0
        run_with_idle_thread(run_shared)
        return len(set(ended))

    assert sorted(map_in_threads(run_item, range(2), 2)) == [0, 2]


def test_a_finished_call_is_not_repeated_by_an_idle_thread():
    calls = []
    both = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def run_item(item):
        both.wait()
        run_with_idle_thread(lambda: calls.append(item))
        both.wait()

    list(map_in_threads(run_item, range(4), 2))
    run_with_idle_thread(lambda: calls.append("alone"))
    assert sorted(calls[:4]) == [0, 1, 2, 3]
    assert calls[4:] == ["alone"]


def test_a_caller_does_not_wait_for_workers_of_another_caller():
    busy, release = threading.Barrier(3, timeout=TIMEOUT_SECONDS), threading.Event()
    waits = map_in_threads(lambda _: (busy.wait(), release.wait(TIMEOUT_SECONDS))[1], range(2), 2)
    released = []
    other = threading.Thread(target=released.extend, args=[waits])
    other.start()
    busy.wait()
    assert list(map_in_threads(abs, [-1, -2, -3], 2)) == [1, 2, 3]
    release.set()
    other.join()
    assert released == [True, True]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_process_gets_threads_of_its_own():
    run_at_barrier(2)
    child = multiprocessing.get_context("fork").Process(target=run_at_barrier, args=[2])
    child.start()
    child.join()
    assert child.exitcode == 0


def get_blas_limits():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture
def two_blas_threads():
    """Set the limit from a thread that exits, since OpenBLAS would ignore all other threads."""
    with ThreadPoolExecutor(1) as pool:
        limits = pool.submit(threadpool_limits, 2, "blas").result()
    yield
    with ThreadPoolExecutor(1) as pool:
        pool.submit(limits.restore_original_limits).result()


@pytest.mark.usefixtures("two_blas_threads")
@pytest.mark.parametrize("order", [(0, 1, 0, 1), (0, 1, 1, 0)])
def test_overlapping_limits_in_two_threads_restore_blas(order):
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        limit_contexts = [limit_blas_threads(), limit_blas_threads()]
        for index in order[:2]:
            (one, other)[index].submit(limit_contexts[index].__enter__).result()
        assert get_blas_limits() == {1}
        for index in order[2:]:
            (one, other)[index].submit(limit_contexts[index].__exit__, None, None, None).result()
        assert get_blas_limits() == {2}
        with threadpool_limits(1, "blas"):  # the user can set limits again
            assert get_blas_limits() == {1}


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.usefixtures("two_blas_threads")
def test_a_fork_inherits_neither_the_blas_limit_nor_the_compiler_lock_of_another_thread():
    from numba.core.compiler_lock import global_compiler_lock

    inside, forked = threading.Event(), threading.Event()

    def predict():
        with limit_blas_threads():
            with global_compiler_lock:
                inside.set()
                time.sleep(0.2)
            forked.wait(TIMEOUT_SECONDS)

    def check_child():
        assert get_blas_limits() == {2}
        with limit_blas_threads(), global_compiler_lock:
            assert get_blas_limits() == {1}

    other = threading.Thread(target=predict)
    other.start()
    inside.wait(TIMEOUT_SECONDS)
    child = multiprocessing.get_context("fork").Process(target=check_child, daemon=True)
    child.start()
    forked.set()
    other.join()
    child.join(TIMEOUT_SECONDS)
    assert child.exitcode == 0
