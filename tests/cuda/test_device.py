"""Device selection, with a mock of PyTorch."""

import pickle
import sys
from types import SimpleNamespace

import pytest
from models import make_images, make_model
from numpy.testing import assert_array_equal

import skconv
from skconv import SparseAutoencoder, _cuda, recipes
from skconv._utils.composition import iter_steps

IMAGES = make_images()


@pytest.fixture
def pytorch(monkeypatch):
    """Return a mock of PyTorch, which has a usable GPU until a test changes it."""
    cuda = SimpleNamespace(
        is_available=lambda: True,
        get_device_capability=lambda _: (9, 0),
        get_device_name=lambda _: "Tesla T4",
    )
    torch = SimpleNamespace(
        __version__="2", __spec__=True, version=SimpleNamespace(cuda="13"), cuda=cuda, Tensor=set
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__spec__=True))
    return torch


def test_cuda_error_names_the_cause(pytorch, monkeypatch):
    assert _cuda.get_cuda_error() is None
    pytorch.cuda.get_device_capability = lambda _: (7, 5)
    assert "Tesla T4 is too old" in _cuda.get_cuda_error()
    pytorch.cuda.is_available = lambda: False
    assert "finds no NVIDIA GPU" in _cuda.get_cuda_error()
    pytorch.version.cuda = None
    assert "built without CUDA" in _cuda.get_cuda_error()
    for module, name in (("triton", "Triton"), ("torch", "PyTorch")):
        monkeypatch.setitem(sys.modules, module, None)
        assert f"{name} is not installed" in _cuda.get_cuda_error()


@pytest.mark.parametrize(
    ("device", "message"),
    [("cuda", "finds no NVIDIA GPU"), ("gpu", "'cpu' or 'cuda'"), (0, "got 0")],
)
def test_a_device_that_cannot_be_used_is_rejected(device, message, pytorch):
    pytorch.cuda.is_available = lambda: False
    fitted = make_model().fit(IMAGES)
    for attempt in (
        lambda: make_model(device=device).fit(IMAGES),
        lambda: SparseAutoencoder(device=device).fit(IMAGES[:, 0, 0]),
        lambda: skconv.set_device(fitted, device),
        lambda: fitted.set_params(convolutionalfeatures__device=device).transform(IMAGES),
    ):
        with pytest.raises(ValueError, match=message):
            attempt()


def test_a_model_that_was_saved_for_a_gpu_runs_without_one(monkeypatch, tmp_path):
    model = make_model().fit(IMAGES)
    expected = model.transform(IMAGES)
    monkeypatch.setattr("skconv._convolution.get_cuda_error", lambda: "no GPU")
    model[0].device = "cuda"
    skconv.save(model, tmp_path / "model.skops")
    for loaded in (skconv.load(tmp_path / "model.skops"), pickle.loads(pickle.dumps(model))):
        assert loaded[0].device == "cuda"
        assert_array_equal(loaded.transform(IMAGES), expected)


@pytest.mark.parametrize("name", recipes.__all__)
def test_set_device_equals_the_recipes_device_parameter(name, pytorch):
    def get_devices(model):
        return {key: value for key, value in model.get_params().items() if key.endswith("device")}

    model = getattr(recipes, name)(8, symmetry="mirror")
    model.set_params(**{key: 300 for key in model.get_params() if key.endswith("n_patches")})
    skconv.set_device(model.fit(make_images(4, 16, 16), [0, 1, 0, 1]), "cuda")
    assert get_devices(model) == get_devices(
        getattr(recipes, name)(symmetry="mirror", device="cuda")
    )
    assert set(get_devices(model).values()) == {"cuda"}
    assert {part.step.device for part in iter_steps(model) if hasattr(part.step, "device")} == {
        "cuda"
    }
