"""The kernels for an NVIDIA GPU. Only this package imports PyTorch and Triton."""

import importlib.util
from typing import Any

DEVICES = ("cpu", "cuda")
MIN_COMPUTE_CAPABILITY = (8, 0)  # required by Triton


def get_cuda_error() -> str | None:
    """Return the reason why no GPU can be used, or None if one can."""
    for name, module in (("PyTorch", "torch"), ("Triton", "triton")):
        if importlib.util.find_spec(module) is None:
            return f'{name} is not installed. Install skconv with its "cuda" extra'
    import torch

    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} is built without CUDA. Install a build that has it"
    if not torch.cuda.is_available():
        return "PyTorch finds no NVIDIA GPU. Check the driver with nvidia-smi"
    if torch.cuda.get_device_capability(0) < MIN_COMPUTE_CAPABILITY:
        return f"the {torch.cuda.get_device_name(0)} is too old. Use a GPU from 2020 or later"
    return None


def check_device(device: Any) -> None:
    """Raise ValueError if `device` is unknown or unavailable."""
    if not isinstance(device, str) or device not in DEVICES:
        raise ValueError(f"device must be 'cpu' or 'cuda'; got {device!r}.")
    if device == "cuda" and (error := get_cuda_error()):
        raise ValueError(f"The device 'cuda' cannot be used: {error}, or choose 'cpu'.")
