"""The memory available to this process, and temporary files for arrays that exceed it."""

import functools
import itertools
import math
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import psutil

from skconv._utils.base import Array

MAX_MEMORY_FRACTION = (
    0.75  # of the limit, for one request; the rest is for later steps and the system
)
MAX_UNCHECKED_BYTES = 2**25  # smaller requests are not checked, since the check would dominate


def read_container_limit(root: Path = Path("/")) -> float:
    """Return the smallest memory limit of this process's control groups and of their parents."""
    listing = root / "proc/self/cgroup"
    limits = [math.inf]
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 1 has a tree for each controller, and version 2 has one tree.
        tree, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        group = Path(name.lstrip("/"))
        for directory in (group, *group.parents):
            try:
                limits.append(int((root / "sys/fs/cgroup" / tree / directory / file).read_text()))
            except OSError, ValueError:  # a container hides its parents, and "max" is no limit
                continue
    return min(limits)


@functools.cache
def get_physical_limit() -> float:
    return min(psutil.virtual_memory().total, read_container_limit())


def _get_process_limit(name: str) -> float:
    """Return the bytes that ``ulimit`` allows, on systems that enforce it."""
    if not hasattr(psutil, name):
        return math.inf
    limit = psutil.Process().rlimit(getattr(psutil, name))[0]
    return math.inf if limit == psutil.RLIM_INFINITY else limit


def get_available_memory() -> float:
    """Return the bytes that one request may allocate, in addition to the current usage."""
    usage = psutil.Process().memory_info()
    limits_and_uses = [
        # Exclude the pages of mapped files, which the system can reclaim.
        (get_physical_limit(), usage.rss - getattr(usage, "shared", 0)),
        (_get_process_limit("RLIMIT_DATA"), getattr(usage, "data", 0)),
        (_get_process_limit("RLIMIT_AS"), usage.vms),
    ]
    return max(
        0, min(min(MAX_MEMORY_FRACTION * limit, limit - used) for limit, used in limits_and_uses)
    )


def get_temporary_directory() -> str:
    """Return the directory for large temporary files. On many systems, /tmp is in memory."""
    directory = tempfile.gettempdir()
    is_default = directory == "/tmp" and "TMPDIR" not in os.environ
    return "/var/tmp" if is_default and os.access("/var/tmp", os.W_OK) else directory


def _get_free_file_space() -> float:
    """Return the size of the largest temporary file that can be written and mapped."""
    addresses = _get_process_limit("RLIMIT_AS") - psutil.Process().memory_info().vms
    try:
        return max(0, min(shutil.disk_usage(get_temporary_directory()).free, addresses))
    except OSError:  # no directory is writable
        return 0


def can_allocate(size: float) -> bool:
    """Return whether `size` bytes fit in the available memory."""
    return size <= MAX_UNCHECKED_BYTES or size <= get_available_memory()


def store_rows(batches: Iterable[Array], n: int, hint: str, file_bytes: float = math.inf) -> Array:
    """Concatenate `batches` that have `n` rows in total, without a second copy in memory.

    A matrix that does not fit in memory, or that has more than `file_bytes`, is mapped from a
    temporary file. The file has no name, and its space is freed with the matrix.
    """
    batches = iter(batches)
    first = next(batches)
    batches = itertools.chain([first], batches)
    shape, size = (n, first.shape[1]), n * first[0].nbytes
    fits = can_allocate(size)
    if not fits or size > file_bytes:
        free_bytes = _get_free_file_space()
        if size < free_bytes:
            return write_memory_map(batches, shape, first.dtype)
        if not fits:
            raise ValueError(
                f"Features of shape {shape} would take {size / 1e9:,.1f} GB; the limit is "
                f"{get_available_memory() / 1e9:,.1f} GB in memory, and {free_bytes / 1e9:,.1f} GB "
                f"in a temporary file. {hint} For a larger file, set TMPDIR, and lift any "
                "`ulimit -v`."
            )
    out, start = np.empty(shape, first.dtype), 0
    for rows in batches:
        out[start : start + len(rows)] = rows
        start += len(rows)
    return out


def write_memory_map(batches: Iterable[Array], shape: tuple[int, int], dtype: np.dtype) -> Array:
    with tempfile.TemporaryFile(dir=get_temporary_directory()) as file:
        # On a full disk, a write raises OSError, but filling a mapped file would crash the process.
        for rows in batches:
            file.write(np.ascontiguousarray(rows, dtype).data)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
