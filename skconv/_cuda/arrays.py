"""A GPU array that implements NumPy's protocols, so that the same code runs on both devices."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray
from scipy.special import expit

from skconv._cuda import copies


class DeviceArray(NDArrayOperatorsMixin):
    """A tensor with the part of the ndarray interface that the engine and the solvers use."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @classmethod
    def from_array(cls, array: Any) -> Self:
        """Upload `array`, unless it is already a `DeviceArray`."""
        return array if isinstance(array, cls) else cls(copies.upload(array))

    @classmethod
    def empty(cls, shape: Any, dtype: Any) -> Self:
        return cls(torch.empty(shape, dtype=_to_torch_dtype(dtype), device=copies.GPU))

    def copy_to_host(self, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Copy the values to host memory: to the contiguous `out`, if it is given."""
        out = np.empty(self.shape, self.dtype) if out is None else out
        copies.download(self.tensor, out)
        return out

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def size(self) -> int:
        return self.tensor.numel()

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(str(self.tensor.dtype).removeprefix("torch."))

    @property
    def T(self) -> DeviceArray:
        return DeviceArray(self.tensor.T)

    def __len__(self) -> int:
        return self.tensor.shape[0]

    def __float__(self) -> float:
        return float(self.tensor)

    def __getitem__(self, key: Any) -> DeviceArray:
        return DeviceArray(self.tensor[_convert_index(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tensor[_convert_index(key)] = _as_tensor(value).to(self.tensor.dtype)

    def reshape(self, *shape: Any) -> DeviceArray:
        return DeviceArray(self.tensor.reshape(*shape))

    def astype(self, dtype: Any, copy: bool = True) -> DeviceArray:
        return DeviceArray(self.tensor.to(_to_torch_dtype(dtype), copy=copy))

    def take(self, indices: Any, axis: int) -> DeviceArray:
        return DeviceArray(self.tensor.index_select(axis, _as_tensor(indices)))

    def sum(self, dtype: Any) -> DeviceArray:
        return DeviceArray(self.tensor.sum(dtype=_to_torch_dtype(dtype)))

    def min(self, initial: float = np.inf) -> float:
        return min(float(self.tensor.min()), initial)

    def max(self) -> float:
        return float(self.tensor.max())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.copy_to_host(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None) -> Any:
        function = getattr(torch, _TORCH_NAMES.get(ufunc, ufunc.__name__))
        operands = map(_as_tensor, inputs)
        return DeviceArray(function(*operands, out=out and out[0].tensor))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = _FUNCTIONS[function](*args, **kwargs)
        return [*map(DeviceArray, result)] if isinstance(result, tuple) else DeviceArray(result)


def _to_torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def _as_tensor(value: Any) -> torch.Tensor:
    """Return `value` as a tensor. A scalar remains on the host, as a kernel argument."""
    if isinstance(value, DeviceArray | np.ndarray):
        return DeviceArray.from_array(value).tensor
    return torch.scalar_tensor(float(value), dtype=torch.float64)


def _convert_index(key: Any) -> Any:
    return _as_tensor(key) if isinstance(key, DeviceArray | np.ndarray) else key


def _pad_array(array: DeviceArray, widths: Any, mode: Any) -> torch.Tensor:
    for axis, width in enumerate(widths):
        if any(width):
            array = array.take(np.pad(np.arange(array.shape[axis]), width, mode), axis)
    return array.tensor


_TORCH_NAMES = {expit: "sigmoid"}  # the ufuncs that PyTorch names differently
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.array_split: lambda x, count: x.tensor.tensor_split(count),
    np.clip: lambda x, low, high: x.tensor.clip(low, high),
    np.concatenate: lambda parts, axis=0: torch.cat([*map(_as_tensor, parts)], axis),
    np.einsum: lambda subscripts, *operands: torch.einsum(subscripts, *map(_as_tensor, operands)),
    np.empty: lambda shape, dtype: DeviceArray.empty(shape, dtype).tensor,
    np.empty_like: lambda x: torch.empty_like(x.tensor),
    np.pad: _pad_array,
    np.split: lambda x, count, axis: x.tensor.tensor_split(count, axis),
    np.where: lambda *operands: torch.where(*map(_as_tensor, operands)),
    np.zeros_like: lambda x: torch.zeros_like(x.tensor),
}
