"""Copies between host and GPU. Each blocks only its own thread, so others can launch kernels."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

GPU = torch.device("cuda", 0)
STAGING_BYTES = 2**23  # of page-locked memory, which asynchronous copies require

_launch_lock = threading.Lock()


@contextlib.contextmanager
def lock_gpu() -> Iterator[None]:
    """Serialise kernel launches, so that all threads reuse the same scratch memory."""
    with _launch_lock, torch.cuda.device(GPU):
        yield


def get_free_bytes() -> int:
    """Return the bytes of GPU memory that no tensor uses."""
    cached = torch.cuda.memory_reserved(GPU) - torch.cuda.memory_allocated(GPU)
    return torch.cuda.mem_get_info(GPU)[0] + cached


@functools.cache
def _get_stream(direction: str) -> Any:
    return torch.cuda.Stream(GPU)


def _iter_staged_parts(array: NDArray[Any], tensor: torch.Tensor) -> Iterator[tuple[Any, Any, Any]]:
    """Yield (host bytes, page-locked staging buffer, device bytes) for each part of a copy."""
    host_bytes, device_bytes = array.reshape(-1).view(np.uint8), tensor.view(-1).view(torch.uint8)
    for start in range(0, len(host_bytes), STAGING_BYTES):
        part = slice(start, start + STAGING_BYTES)
        yield (
            host_bytes[part],
            torch.empty(len(host_bytes[part]), dtype=torch.uint8, pin_memory=True),
            device_bytes[part],
        )


def upload(array: NDArray[Any]) -> torch.Tensor:
    """Return a copy of `array` on the GPU, with the same dtype."""
    stream = _get_stream("up")
    with torch.cuda.stream(stream):
        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=GPU)
        for host_bytes, staging, device_bytes in _iter_staged_parts(
            np.ascontiguousarray(array), tensor
        ):
            staging.numpy()[:] = host_bytes
            device_bytes.copy_(staging, non_blocking=True)
    stream.record_event().synchronize()
    tensor.record_stream(torch.cuda.current_stream(GPU))
    return tensor


def download(tensor: torch.Tensor, out: NDArray[Any]) -> None:
    """Copy `tensor` to the contiguous array `out`, which has its dtype and size."""
    tensor, stream = tensor.contiguous(), _get_stream("down")
    torch.cuda.current_stream(GPU).record_event().synchronize()
    with torch.cuda.stream(stream):
        for host_bytes, staging, device_bytes in _iter_staged_parts(out, tensor):
            staging.copy_(device_bytes, non_blocking=True)
            stream.record_event().synchronize()
            host_bytes[:] = staging.numpy()
