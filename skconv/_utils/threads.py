"""Count the free cores, run functions on threads, and limit BLAS to one thread meanwhile."""

import contextlib
import contextvars
import functools
import importlib
import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from queue import SimpleQueue
from typing import Any

import joblib
from joblib.parallel import get_active_backend
from threadpoolctl import ThreadpoolController

WORKER_THREAD_NAME = "skconv-worker"


@functools.cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()  # finding the libraries takes milliseconds


def count_free_cores() -> int:
    """Return all cores at top level, and a worker's share inside a parallel search."""
    thread = threading.current_thread()
    if thread is not threading.main_thread() and (
        thread.name == WORKER_THREAD_NAME or get_active_backend()[0].nesting_level
    ):
        return 1  # a pool thread, whose siblings use the other cores
    # joblib gives a worker process its share by limiting OpenMP, and so does threadpool_limits.
    limits = (
        pool.num_threads
        for pool in _get_threadpool_controller().lib_controllers
        if pool.user_api == "openmp"
    )
    return min([_count_cpus(), *limits])


_count_cpus = functools.cache(joblib.cpu_count)


@functools.cache
def _get_worker_pool() -> tuple[list[threading.Thread], SimpleQueue[Callable[[], None]]]:
    """Return the persistent worker threads, and their request queue."""
    return [], SimpleQueue()


def make_fork_safe_lock() -> Any:
    """Return a lock that a fork waits for, so no child inherits it locked. It is never freed."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        release = lock.release
        os.register_at_fork(before=lock.acquire, after_in_parent=release, after_in_child=release)
    return lock


def _run_requests(requests: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        requests.get()()


# Inside a call from `map_in_threads`: the function that queues another call for the same threads.
_submit_task: contextvars.ContextVar[Callable[[Callable[[], Any]], Any]] = contextvars.ContextVar(
    "submit_task"
)


def map_in_threads(
    function: Callable[[Any], Any], items: Iterable[Any], n_threads: int
) -> Generator[Any]:
    """Yield `function(item)` in order. The caller is one of the threads, which run a little ahead.

    joblib's threads poll for results only every 10 ms, which is longer than a training step or a
    prediction. Ctrl-C can leave a lock of `ThreadPoolExecutor` acquired permanently, so callers
    share only one queue here, whose operations are atomic.
    """
    if n_threads == 1:
        yield from map(function, items)
        return
    workers, requests = _get_worker_pool()
    while len(workers) < n_threads - 1:
        thread = threading.Thread(
            target=_run_requests, args=[requests], name=WORKER_THREAD_NAME, daemon=True
        )
        thread.start()
        workers.append(thread)

    items = iter(items)
    outcomes: deque[SimpleQueue[tuple[Any, BaseException | None]]] = deque()
    pending_tasks: deque[tuple[Any, Any]] = deque()  # (call, outcome queue)
    worker_locks = [threading.Lock() for _ in range(n_threads - 1)]  # one per active worker
    blas_limit = _blas_limits.get(threading.get_ident())
    limit: Any = limit_blas_threads if blas_limit and blas_limit.tokens else contextlib.nullcontext

    def run_next_task(error_type: type[BaseException]) -> bool:
        try:
            task, outcome = pending_tasks.popleft()
        except IndexError:
            return False
        try:
            with _submit_task.set(submit_task):
                outcome.put((task(), None))
        except error_type as error:
            outcome.put((None, error))
        return True

    def submit_task(task: Callable[[], Any]) -> Any:
        pending_tasks.append((task, outcome := SimpleQueue[Any]()))
        requests.put(run_pending_tasks)
        return outcome

    def run_pending_tasks() -> None:
        if lock := next((lock for lock in worker_locks if lock.acquire(blocking=False)), None):
            with limit():
                while run_next_task(BaseException):
                    pass
            lock.release()

    try:
        while True:
            for item in itertools.islice(items, 3 * n_threads - len(outcomes)):
                outcomes.append(submit_task(functools.partial(function, item)))
            if not outcomes:
                return
            while outcomes[0].empty() and run_next_task(Exception):
                pass
            result, error = outcomes.popleft().get()
            if error is not None:
                raise error
            yield result
    finally:
        pending_tasks.clear()
        for lock in worker_locks:
            lock.acquire()


def run_with_idle_thread(function: Callable[[], None]) -> None:
    """Call `function`, and let an idle thread of the enclosing `map_in_threads` call it too.

    The calls must divide the work among themselves. This balances cores of unequal speed.
    """
    lock, pending = threading.Lock(), [function]

    def run_if_pending() -> None:
        with lock:
            if pending:
                pending.pop()()

    if submit_task := _submit_task.get(None):
        submit_task(run_if_pending)
    try:
        function()
    finally:
        with lock:
            pending.clear()


class _BlasLimit:
    """One thread's BLAS limit: its open contexts, and the original limits to restore."""

    def __init__(self) -> None:
        self.tokens: set[object] = set()
        self.original_limits: list[tuple[Any, int]] = []
        self.open_context: Any = None

    def acquire_limit(self, token: object) -> None:
        self.tokens.add(token)
        for library in _get_threadpool_controller().lib_controllers:
            if library.user_api == "blas" and (limit := library.num_threads or 1) > 1:
                with _limit_lock:
                    self.original_limits.append((library, limit))
                    library.set_num_threads(1)
                    if library.num_threads > 1:  # another thread owns the limit
                        self.original_limits.pop()

    def release_limit(self, token: object) -> None:
        self.tokens.discard(token)
        if self.original_limits and not self.tokens:
            with _limit_lock:
                for library, limit in reversed(self.original_limits):
                    library.set_num_threads(limit)
                # Exiting a limit lets other threads set limits again. If Ctrl-C arrives between
                # enter and exit, the next call exits the same context.
                self.open_context = (
                    self.open_context or _get_threadpool_controller().limit().__enter__()
                )
                self.open_context.__exit__(None, None, None)
                self.original_limits, self.open_context = [], None


_blas_limits: dict[int, _BlasLimit] = {}  # by thread
_limit_lock = make_fork_safe_lock()


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, for the caller and for the workers of its `map_in_threads`.

    A limit is restored by the thread that lowered it. OpenBLAS has one limit per process and
    ignores changes from other threads meanwhile. MKL has one limit per thread.
    """
    blas_limit, token = _blas_limits.setdefault(threading.get_ident(), _BlasLimit()), object()
    try:
        blas_limit.acquire_limit(token)
        yield
    finally:
        try:
            blas_limit.release_limit(token)
        finally:  # again, in case Ctrl-C interrupted the first call
            blas_limit.release_limit(token)


_fork_locks: list[Any] = []


def _prepare_fork() -> None:
    """Wait for other threads' imports and compilations, whose locks the child would inherit."""
    for name in list(sys.modules):
        if name.startswith("skconv._kernels."):
            with contextlib.suppress(Exception):  # the other thread reports it
                importlib.import_module(name)
    if numba_locks := sys.modules.get("numba.core.compiler_lock"):
        numba_locks.global_compiler_lock.acquire()
        _fork_locks.append(numba_locks.global_compiler_lock)


def _release_compiler() -> None:
    if _fork_locks:
        _fork_locks.pop().release()


def _reset_after_fork() -> None:
    """Discard the threads that the child does not inherit, and restore their BLAS limits."""
    _release_compiler()
    _get_worker_pool.cache_clear()
    for thread in set(_blas_limits) - {threading.get_ident()}:
        blas_limit = _blas_limits.pop(thread)
        blas_limit.tokens.clear()
        blas_limit.release_limit(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare_fork, after_in_parent=_release_compiler, after_in_child=_reset_after_fork
    )
