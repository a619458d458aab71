"""Run the GPU kernels without a GPU, in Triton's interpreter."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["torch", "triton"])), reason="needs PyTorch and Triton"
)
def test_interpreted_kernels_equal_the_oracle():
    # Triton reads TRITON_INTERPRET when it is imported, so the cases need a separate process.
    cases = Path(__file__).with_name("interpreter_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "-n", "0", "-p", "no:cacheprovider", cases]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
