"""Put the kernels' buffers next to protected pages, so that an out-of-bounds access faults."""

import ctypes
import functools
import mmap
import sys

import numpy as np
from numba.extending import is_jitted

from skconv._kernels import compiler, pixels, regions

GUARD_BYTES = 256 * mmap.PAGESIZE  # wider than any stride in the tests, so that none steps over it


def copy_with_guard(array, side):
    """Return a copy of `array` whose "start" or "end" touches a guard."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * GUARD_BYTES), np.uint8)
    for offset in (0, GUARD_BYTES + size):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(GUARD_BYTES), 0) == 0
    start = GUARD_BYTES if side == "start" else GUARD_BYTES + size - array.nbytes
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def add_guard_pages(monkeypatch, side):
    """Guard the arrays from `allocate_aligned`, and each array passed to a compiled loop.

    Return a list that collects the names of the loops that ran.
    """
    loop_names = []

    def replace_arrays(value, replacements):
        if isinstance(value, np.ndarray):
            replacements.append((value, copy_with_guard(value, side)))
            return replacements[-1][1]
        if isinstance(value, tuple):
            return getattr(type(value), "_make", tuple)(
                replace_arrays(item, replacements) for item in value
            )
        return value

    def run_guarded(loop, *arguments):
        replacements = []
        loop_names.append(loop.__name__)
        result = loop(*replace_arrays(arguments, replacements))
        for original, copy in replacements:
            if original.tobytes() != copy.tobytes():  # raises if the original is read-only
                original[...] = copy
        return result

    for name, module in list(sys.modules.items()):
        if name.startswith("skconv._kernels."):
            for attribute, value in list(vars(module).items()):
                if is_jitted(value):
                    monkeypatch.setattr(module, attribute, functools.partial(run_guarded, value))
    for module, name in ((regions, "compile_pooling_loop"), (pixels, "compile_gain_loop")):
        compile_variant = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *key, f=compile_variant: functools.partial(run_guarded, f(*key))
        )
    monkeypatch.setattr(
        compiler,
        "allocate_aligned",
        lambda *shape: copy_with_guard(np.full(shape, np.nan, "f4"), side),
    )
    return loop_names
