"""Run tasks on threads, or on another joblib backend."""

import contextlib
import copy
import itertools
import operator
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

from joblib import Parallel, delayed
from joblib.parallel import ThreadingBackend, get_active_backend
from tqdm import tqdm

from skconv._images.view import ImageView, Window
from skconv._utils.threads import count_free_cores, limit_blas_threads, map_in_threads

MIN_PARALLEL_CYCLES = 3e6  # cycles; each extra chunk costs 0.2 ms of Python overhead


class Workers(NamedTuple):
    """The pool that runs tasks. The default is the calling thread alone."""

    size: int = 1
    backend: Any = None  # a joblib backend, or None for threads
    verbose: bool = False
    requested: bool = False  # true if the user set n_jobs or a backend, which then always applies

    @classmethod
    def from_n_jobs(cls, n_jobs: int | None, verbose: bool) -> Workers:
        """Follow `n_jobs`, then joblib's configuration, then the number of free cores."""
        backend, _ = get_active_backend(prefer="threads")
        if n_jobs is None:
            n_jobs = get_active_backend()[1]  # with `prefer`, joblib would answer 1
        size = backend.effective_n_jobs(count_free_cores() if n_jobs is None else n_jobs)
        if type(backend) is ThreadingBackend:
            return cls(size, None, verbose, requested=n_jobs is not None)
        return cls(size, backend, verbose, requested=True)

    @property
    def threads(self) -> int:
        """The number of workers that share the caller's memory."""
        return self.size if self.backend is None else 1

    def limit_to_cycles(self, cycles: float) -> Workers:
        """Return these workers, or a single one if `cycles` is too small to parallelise."""
        return self if self.requested or cycles >= MIN_PARALLEL_CYCLES else self._replace(size=1)

    def prepare_view(self, images: ImageView, window: Window) -> ImageView:
        """Return a view of `images` from which a worker can read `window`."""
        worker_kind = (
            "thread" if self.backend is None else "cluster" if self._is_cluster else "process"
        )
        return images.prepare_for_worker(window, worker_kind)

    @property
    def _is_cluster(self) -> bool:
        return hasattr(self.backend, "client")

    @contextlib.contextmanager
    def map(
        self, function: Callable[[Any], Any], tasks: Iterable[Any], total: int
    ) -> Iterator[Iterator[Any]]:
        """Provide an iterator of `function(task)`, in order. `function` holds the model."""
        results = self._iter_results(function, tasks)
        tracked = iter(tqdm(results, "images", total, unit="chunk")) if self.verbose else results
        try:
            yield tracked
            next(tracked, None)  # lets joblib and the progress bar finish
        except BaseException as error:
            # A traceback would keep the loop alive, its workers busy and BLAS at one thread.
            results.throw(error)

    def _iter_results(self, function: Any, tasks: Iterable[Any]) -> Generator[Any]:
        if self.size == 1:
            yield from map(function, tasks)
            return
        with limit_blas_threads():
            if self.backend is None:
                yield from map_in_threads(function, tasks, self.size)
            else:
                yield from self._map_with_joblib(function, tasks)

    def _map_with_joblib(self, function: Any, tasks: Iterable[Any]) -> Iterator[Any]:
        if self._is_cluster:
            # Dask sends a future's result to each worker once, and recomputes it if a worker dies.
            function = self.backend.client.submit(copy.copy, function, pure=False)
        streams = self.backend.supports_return_generator
        parallel = Parallel(
            self.size,
            backend=self.backend,
            return_as="generator" if streams else "list",
            batch_size=1,
            max_nbytes=None,  # joblib would keep a file for every chunk until the end
        )
        calls = (delayed(operator.call)(function, task) for task in tasks)
        if streams:
            yield from parallel(calls)
        else:
            with parallel:
                for call_batch in itertools.batched(calls, 4 * self.size, strict=False):
                    yield from parallel(call_batch)
