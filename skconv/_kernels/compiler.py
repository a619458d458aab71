"""Compile for this CPU with Numba, and cache the machine code on disk.

Every specialisation has its own cache file, named by a hash of this directory's source and the
target CPU. Any edit here therefore invalidates the cache, and processes that compile concurrently
cannot load each other's code, as they can when specialisations share one index.
"""

import contextlib
import ctypes
import functools
import hashlib
import math
import pickle
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.codegen import get_host_cpu_features
from numba.extending import register_jitable
from numpy.typing import NDArray

_CONFIG: Any = numba.config  # its attributes are created at run time
if _CONFIG.DISABLE_JIT:
    raise RuntimeError("skconv's kernels require JIT compilation. Unset NUMBA_DISABLE_JIT.")
_FEATURES = get_host_cpu_features() if _CONFIG.CPU_FEATURES is None else _CONFIG.CPU_FEATURES
_SOURCE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_TARGET = f"{_CONFIG.CPU_NAME} {_FEATURES} {numba.__version__} {sys.version}"
_BUILD = hashlib.sha256(_SOURCE + _TARGET.encode()).hexdigest()

LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4  # floats per register
CACHE_LINE_FLOATS = 16  # floats per cache line


class _ChecksummedFiles:
    """One cache file per signature of a function: a SHA-256 checksum, and then the code.

    Corrupt machine code would crash the process, and Numba's own files have no checksum.
    """

    def __init__(self, directory: str, name: str) -> None:
        self.directory, self.name = Path(directory), name

    def _get_path(self, key: object) -> Path:
        return self.directory / f"{self.name}.{_hash_key(key)}.nbc"

    def load(self, key: object) -> Any:
        digest, _, code = self._get_path(key).read_bytes().partition(b" ")
        return pickle.loads(code) if digest == hashlib.sha256(code).hexdigest().encode() else None

    def save(self, key: object, data: object) -> None:
        code = serialize.dumps(data)
        self._get_path(key).write_bytes(hashlib.sha256(code).hexdigest().encode() + b" " + code)


class _Cache(FunctionCache):
    """A cache that recompiles if a file cannot be read or written."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file: Any = _ChecksummedFiles(self.cache_path, function.__qualname__)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # The base class first imports all of Numba's implementations, which only compiling needs.
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, target_context)

    def _guard_against_spurious_io_errors(self) -> Any:
        return contextlib.suppress(OSError)


def _hash_key(key: object) -> str:
    return hashlib.sha256(f"{_BUILD} {key}".encode()).hexdigest()[:16]


def _wrap_with_cache(function: Any, key: object, wrap: Callable[..., Any]) -> Any:
    """Return Numba's wrapper of a copy of `function` that is named and cached under `key`."""
    copy = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    copy.__qualname__ = f"{function.__name__}_{_hash_key(key)}"
    wrapper = wrap(copy)
    with contextlib.suppress(RuntimeError):  # raised if no cache directory is writable
        wrapper._cache = _Cache(copy)
    return wrapper


def compile_loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a loop that releases the GIL, once for each combination of argument types."""
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    # The loops allocate nothing, and reference counting would take as long as pooling a tile.
    options: Any = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
    return _wrap_with_cache(function, constants, numba.njit(**options))


# For a function that only loops call: Numba would also compile a C wrapper of it.
compile_helper = functools.partial(register_jitable, _nrt=False, no_cfunc_wrapper=True)


def compile_callback(function: Callable[[int], None], key: object) -> Any:
    """Compile a C function of one integer. Its `address` is valid while the result is alive."""
    signature = (numba.int64,), numba.void
    result = _wrap_with_cache(
        function, key, lambda copy: CFunc(copy, signature, locals={}, options={})
    )
    result.compile()
    return result


def allocate_aligned(*shape: int) -> NDArray[np.float32]:
    """Return an uninitialised float32 array that is aligned to a cache line."""
    buffer = np.empty(math.prod(shape) + CACHE_LINE_FLOATS, np.float32)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))  # quicker than `.ctypes`
    return np.ndarray(shape, np.float32, buffer, -address % (4 * CACHE_LINE_FLOATS))


def allocate_zeros(*shape: int) -> NDArray[np.float32]:
    """Return aligned zeros. In unused lanes, uninitialised values could be slow denormals."""
    buffer = allocate_aligned(*shape)
    buffer.fill(0)
    return buffer
