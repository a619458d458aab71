"""The Triton kernels against the oracle, on CPU tensors. `test_interpreter.py` runs this file.

The kernels run as written. The CUDA runtime calls and one PTX instruction are emulated.
"""

import contextlib

import numpy as np
import pytest
import torch
import triton.language as tl
from models import make_convolution, make_images, make_model
from oracle import assert_close, compute_expected_features
from sklearn.pipeline import make_pipeline
from triton.runtime import interpreter

from skconv import (
    MaxPooler,
    MeanPooler,
    PatchNormalizer,
    SparseAutoencoder,
    StatisticsPooler,
    ThresholdEncoder,
)
from skconv._cuda import copies

IMAGES = make_images(2, 6, 7)


def reduce_by_halving(reduction, tensors):
    """Replace the interpreter's reduction, which calls the combine function once per element."""
    while tensors[0].handle.data.shape[reduction.axis] > 1:
        halves = [
            reduction.to_tensor(np.split(x.handle.data, 2, reduction.axis)[half], x.dtype)
            for half in (0, 1)
            for x in tensors
        ]
        tensors = reduction.combine_fn.fn(*halves)
    return [reduction.to_tensor(x.handle.data.squeeze(reduction.axis), x.dtype) for x in tensors]


@pytest.fixture(autouse=True)
def emulated_gpu(monkeypatch):
    """Keep tensors on the CPU, and return a set that collects the launched kernels' names."""
    launched, launch = set(), interpreter.GridExecutor.__call__

    def record_launch(executor, *arguments, **options):
        launched.add(executor.fn.__name__)
        return launch(executor, *arguments, **options)

    def compute_reciprocal(assembly, constraints, operands, *_, **__):
        assert assembly.startswith("rcp.approx")
        return 1 / operands[0]

    def rewrite_with_closure(function, rewrite=interpreter.InterpretedFunction.rewrite):
        # The interpreter recompiles each function from its source, which drops free variables.
        return function.fn if function.fn.__closure__ else rewrite(function)

    monkeypatch.setattr(interpreter.InterpretedFunction, "rewrite", rewrite_with_closure)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", record_launch)
    monkeypatch.setattr(interpreter.ReduceOps, "generic_reduce", reduce_by_halving)
    monkeypatch.setattr(tl, "inline_asm_elementwise", compute_reciprocal)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(copies, "GPU", torch.device("cpu"))
    monkeypatch.setattr(copies, "get_free_bytes", lambda: 2**30)
    monkeypatch.setattr(copies, "upload", lambda array: torch.from_numpy(array.copy()))
    monkeypatch.setattr(copies, "download", lambda tensor, out: np.copyto(out, tensor.numpy()))
    for module in ("skconv._cuda", "skconv._convolution"):
        monkeypatch.setattr(f"{module}.get_cuda_error", lambda: None)
    return launched


@pytest.fixture
def all_kernels(emulated_gpu):
    """Check after the test that each of the four kernels was launched."""
    yield
    assert len(emulated_gpu) == 4, emulated_gpu


def make_normalized_encoder(**options):
    return make_pipeline(PatchNormalizer(**options), ThresholdEncoder(3, dictionary="gaussian"))


def assert_equals_oracle(model, images):
    assert_close(model.transform(images), compute_expected_features(model, images))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.usefixtures("all_kernels")
def test_strided_normalized_convolution_skips_missing_pixels(dtype):
    images = np.ma.masked_array(IMAGES.astype(dtype))
    images[1, 0, 0, 1] = np.ma.masked
    model = make_model(make_normalized_encoder(), stride=(1, 2), device="cuda", n_jobs=1)
    assert_equals_oracle(model.fit(images), images)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.usefixtures("all_kernels")
def test_sigmoid_with_overlapping_max_pooling():
    encoder, pooler = SparseAutoencoder(3, max_iter=2), MaxPooler(3, stride=2)
    assert_equals_oracle(make_model(encoder, pooler, device="cuda", n_jobs=1).fit(IMAGES), IMAGES)


@pytest.mark.filterwarnings("ignore:(overflow|invalid value):RuntimeWarning")  # float16 first pass
@pytest.mark.usefixtures("all_kernels")
def test_image_with_an_outlier_is_recomputed_in_float32():
    images = IMAGES.astype(np.float32)
    encoder = make_normalized_encoder(center=False)
    model = make_model(encoder, device="cuda", n_jobs=1, check_values=False).fit(images)
    images[1, 0, 0, 0] = 1e8
    assert_equals_oracle(model, images)


@pytest.mark.usefixtures("all_kernels")
def test_stacked_layers_with_moment_pooling():
    encoder = ThresholdEncoder(2, dictionary="gaussian", two_sided=False)
    model = make_pipeline(
        make_convolution(padding="same", device="cuda", n_jobs=1),
        MeanPooler(2, power=0.5, flatten=False),
        make_convolution(encoder, patch_size=2, device="cuda", n_jobs=1),
        StatisticsPooler(pool_size=(2, 1), flatten=False),
        MeanPooler(),
    )
    assert_equals_oracle(model.fit(IMAGES), IMAGES)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_autoencoder_on_device_arrays_equals_the_cpu(solver):
    X = np.random.default_rng(0).beta(0.3, 0.3, (200, 7))
    expected, actual = (
        SparseAutoencoder(4, solver=solver, max_iter=3, device=device, random_state=0).fit(X)
        for device in ("cpu", "cuda")
    )
    assert_close(actual.components_, expected.components_, 1e-3)
