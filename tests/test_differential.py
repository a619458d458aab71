"""Random models against the oracle. Set SKCONV_CASES for a longer run; a case is its seed."""

import functools
import os
import warnings

import numpy as np
import pytest
from oracle import (
    assert_close,
    compute_expected_features,
    compute_expected_maps,
    compute_expected_pooling,
)
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from skconv import (
    ChannelReducer,
    ConvolutionalFeatures,
    MaxPooler,
    MeanPooler,
    PatchNormalizer,
    SparseAutoencoder,
    StatisticsPooler,
    ThresholdEncoder,
    ZCAWhitener,
)
from skconv._engine import schedule

N_CASES = int(os.environ.get("SKCONV_CASES", "50"))
FIRST_CASE = int(os.environ.get("SKCONV_FIRST_CASE", "0"))
N_DEFAULT_CASES = 10  # later cases are marked slow, because new shapes compile new kernels
SEEDS = [
    pytest.param(FIRST_CASE + index, marks=[pytest.mark.slow] if index >= N_DEFAULT_CASES else [])
    for index in range(N_CASES)
]
TOLERANCE = {"float32": 1e-5, "float64": 1e-9}
MAX_TOLERANCE_FACTOR = 100  # times the tolerance, for an encoder that magnifies rounding
DTYPES = ["u1", "i2", ">u2", "i8", "?", "f2", "f4", ">f4", "f8", "g"]
LAYOUTS = [
    lambda x: x,
    np.asfortranarray,
    lambda x: x[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
    lambda x: x.repeat(2, axis=2)[:, :, ::2],
    lambda x: np.broadcast_to(np.asfortranarray(x), x.shape),  # read-only, so never copied
    list,
]


class DoubledWhitener(ZCAWhitener):
    def transform(self, X):
        return 2 * super().transform(X)


class CaseGenerator:
    """Seeded random images, encoders, convolutions and poolers."""

    def __init__(self, seed, device="cpu"):
        self.rng, self.device = np.random.default_rng(seed), device
        self.dtype = self.choose_option(
            *["float32"] * 3, "float64" if device == "cpu" else "float32"
        )

    def choose_option(self, *options):
        return options[self.rng.integers(len(options))]

    def sample_int(self, maximum):
        return int(self.rng.integers(1, maximum + 1))

    def sample_int_pair(self, height, width):
        return self.sample_int(height), self.sample_int(width)

    def make_images(self):
        shape = (
            self.sample_int(4),
            3 + self.sample_int(20),
            3 + self.sample_int(20),
            self.choose_option(1, 1, 2, 3, 3, 7),
        )
        values = self.rng.integers(0, 256, shape)
        dtype = self.choose_option(*DTYPES)
        return (values > 127 if dtype == "?" else values).astype(dtype)

    def make_encoder(self, width, has_variance):
        """Return an encoder for rows of length `width`, and whether it must fold.

        Scaling without an epsilon amplifies rounding errors unless `has_variance` is true.
        """
        count = self.choose_option(1, 3, 8, 19)
        normalizer = PatchNormalizer(self.choose_option(True, False)) if width > 3 else None
        affine = [
            ZCAWhitener(),
            StandardScaler(
                with_mean=self.choose_option(True, False),
                with_std=has_variance and self.sample_int(3) > 1,
            ),
            PCA(
                self.sample_int(min(width, 3)),
                whiten=has_variance and width > 8 and self.sample_int(2) > 1,
            ),
            ChannelReducer(5),
        ]
        threshold = ThresholdEncoder(
            count,
            dictionary=self.choose_option("kmeans", "patches", "gaussian"),
            threshold=self.choose_option(0, 0.3),
            two_sided=self.choose_option(True, False),
            max_iter=1,
        )
        autoencoder = SparseAutoencoder(count, solver="lbfgs", max_iter=2)
        unfoldable_step = self.choose_option(
            *[None] * 4, DoubledWhitener(), FunctionTransformer(np.tanh)
        )
        steps = [
            self.choose_option(None, normalizer),
            self.choose_option(None, *affine),
            self.choose_option(None, None, "passthrough", ZCAWhitener(1.0)),
            unfoldable_step,
            self.choose_option("passthrough", threshold, threshold, autoencoder),
        ]
        return make_pipeline(*(step for step in steps if step is not None)), unfoldable_step is None

    def fit_convolution(self, X, shape, **parameters):
        """Return a fitted convolution of `X`, whose images have `shape`."""
        patch = self.sample_int_pair(min(shape[0], 6), min(shape[1], 6))
        is_first_layer = "image_shape" in parameters
        positions = (shape[0] - patch[0] + 1) * (shape[1] - patch[1] + 1)
        encoder, folds = self.make_encoder(
            patch[0] * patch[1] * shape[2], is_first_layer and positions > 20
        )
        convolution = ConvolutionalFeatures(
            encoder,
            patch_size=patch,
            stride=self.choose_option(1, 1, self.sample_int_pair(4, 4)),
            padding=self.choose_option("valid", "same"),
            n_patches=120,
            dtype=self.dtype,
            device=self.device,
            n_jobs=self.choose_option(None, 1, 1, 3),
            random_state=self.sample_int(1000),
            **parameters,
        )
        with warnings.catch_warnings(), np.errstate(invalid="ignore"):  # PCA of constant maps
            warnings.simplefilter("ignore", ConvergenceWarning)
            convolution.fit(X)
        if self.sample_int(5) == 1:
            frozen = FrozenEstimator(convolution.encoder_)
            rescale = float(convolution.scale_.mean())
            convolution.set_params(encoder=frozen, rescale=rescale).fit(X)
        if not folds:
            assert not hasattr(convolution, "filters_")
        elif is_first_layer:  # deeper maps may be constant, which prevents folding a normaliser
            assert hasattr(convolution, "filters_")
        return convolution

    def make_pooler(self, shape, flatten):
        statistics = self.choose_option("std", ("max", "mean"), ("mean", "max", "std"))
        pooler_type = self.choose_option(
            MeanPooler, MaxPooler, functools.partial(StatisticsPooler, statistics)
        )
        # A root magnifies rounding near zero without bound, so it has a test of its own.
        parameters = {"power": self.choose_option(1, 1, 2), "flatten": flatten}
        if self.choose_option(True, False):
            stride = self.choose_option(None, self.sample_int_pair(5, 5))
            return pooler_type(
                pool_size=self.sample_int_pair(*shape[:2]), stride=stride, **parameters
            )
        grid = self.choose_option(None, self.sample_int_pair(5, 5), self.sample_int_pair(5, 5))
        return pooler_type(grid=grid, overlap=self.choose_option(0, 0.3, 0.5), **parameters)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_models_equal_the_oracle(seed, device, set_partition_size, monkeypatch):
    generator = CaseGenerator(seed, device)
    images, tolerance = generator.make_images(), TOLERANCE[generator.dtype]
    shape = images.shape[1:]
    flat = images.reshape(len(images), -1)
    X = generator.choose_option(flat, *(layout(images) for layout in LAYOUTS))
    stack = generator.choose_option("cp", "cp", "cp", "ccp", "cpcp", "cpp")

    steps, lazy = [], X
    for position, kind in enumerate(stack):
        if kind == "c":
            input_parameters = {} if position else {"image_shape": shape}
            steps.append(generator.fit_convolution(lazy, shape, **input_parameters))
        else:
            steps.append(generator.make_pooler(shape, flatten=False).fit(lazy))
        lazy = steps[-1].transform(lazy)
        shape = lazy.shape[1:]

    small_tile_sizes = (
        [6] if len(stack) == 2 else []
    )  # each tile of a deep layer recomputes the layers below
    set_partition_size(generator.choose_option(*small_tile_sizes, 50, 2**16))
    monkeypatch.setattr(schedule, "CHUNK_POSITIONS", generator.choose_option(100, 700, 2**19))
    monkeypatch.setattr(schedule, "CHUNK_FLOATS", generator.choose_option(2**14, 2**22))

    # Check each step on the actual output of the previous one, because it may amplify that step's
    # rounding errors.
    lazy, values, error = X, images.astype(np.float64), 0
    for step in steps:
        lazy = step.transform(lazy)
        actual, expected = np.asarray(lazy), compute_expected_features(step, values)
        assert actual.dtype == generator.dtype
        if isinstance(step, ConvolutionalFeatures):
            scale = compute_error_scale(
                step, values, expected, generator.rng, 1e-6 * np.abs(values).max()
            )
            # The pooler recomputes the layers below, possibly with other tiles and rounding.
            inherited_scale = (
                compute_error_scale(step, values, expected, generator.rng, error) if error else 0
            )
        else:  # propagate the error of the maps through the power
            scale = (
                max(scale, inherited_scale) * step.power * np.abs(values).max() ** (step.power - 1)
            )
            inherited_scale = 0
        assert_close(actual, expected, tolerance, scale)
        values, error = actual.astype(np.float64), np.abs(actual - expected).max()


def compute_error_scale(convolution, values, expected, rng, noise_std):
    """Return the magnitude of the maps, to which the tolerance is relative."""
    # An encoder fitted on nearly equal patches amplifies rounding errors, so add the effect of a
    # rounding-sized input perturbation on the oracle.
    noise = noise_std * rng.normal(size=values.shape)
    perturbed_maps = compute_expected_maps(convolution, values + noise)
    rounding_error = np.abs(perturbed_maps - expected).max()
    if not hasattr(convolution, "filters_"):  # the generic path has the encoder's own rounding
        rounding_error += np.abs(
            compute_expected_maps(convolution, values, convolution.dtype) - expected
        ).max()
    size = np.abs(expected).max()
    if size < 100 * rounding_error:
        pytest.skip("these maps are dominated by rounding errors")
    return size + min(rounding_error / 1e-5, MAX_TOLERANCE_FACTOR * size)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("tile_size", [20, 2**16])
def test_a_branch_gives_the_features_of_both_layers(dtype, tile_size, set_partition_size):
    set_partition_size(tile_size)
    images = np.random.default_rng(0).random((3, 18, 21, 3))

    def make_layer(patch_size, center):
        encoder = make_pipeline(PatchNormalizer(center), ZCAWhitener(), ThresholdEncoder(4))
        return ConvolutionalFeatures(
            encoder, patch_size=patch_size, padding="same", dtype=dtype, n_patches=500
        ).set_params(random_state=0)

    deep = make_pipeline(make_layer(2, False), MeanPooler(grid=2, overlap=0.5, power=0.5))
    model = make_pipeline(
        make_layer(3, True),
        MeanPooler(4, stride=2, flatten=False),
        make_union(MaxPooler(grid=3), deep),
    )
    assert_close(
        model.fit_transform(images), compute_expected_features(model, images), TOLERANCE[dtype]
    )


@pytest.mark.parametrize("seed", range(12))
def test_ordinary_arrays_pool_as_the_oracle_does(seed, set_partition_size):
    generator = CaseGenerator(seed)
    set_partition_size(generator.choose_option(6, 2**16))
    maps = generator.make_images().astype(DTYPES[seed % len(DTYPES)])
    pooler = generator.make_pooler(maps.shape[1:], generator.choose_option(True, False)).set_params(
        power=0.5
    )
    assert_close(
        pooler.fit_transform(generator.choose_option(*LAYOUTS)(maps)),
        compute_expected_pooling(pooler, maps),
        1e-6,
    )


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(("pooler", "name"), [(MeanPooler, "avg"), (MaxPooler, "max")])
def test_features_equal_pytorchs(pooler, name, padding):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    images = np.random.default_rng(0).random((3, 20, 31, 3))
    encoder = make_pipeline(ZCAWhitener(), SparseAutoencoder(5, solver="lbfgs", tol=1e-2))
    convolution = ConvolutionalFeatures(
        encoder, patch_size=(3, 4), stride=(1, 2), padding=padding, n_patches=500, random_state=0
    )
    features = make_pipeline(convolution, pooler((2, 4), stride=(2, 3))).fit_transform(images)

    x = torch.tensor((images - convolution.center_) * convolution.scale_).permute(0, 3, 1, 2)
    if padding == "same":
        x = functional.pad(x, (1, 2, 1, 1), "reflect")
    filters = torch.tensor(convolution.filters_).double().permute(0, 3, 1, 2)
    maps = functional.conv2d(x, filters, torch.tensor(convolution.bias_), (1, 2)).sigmoid()
    expected = getattr(functional, f"{name}_pool2d")(maps, (2, 4), (2, 3))
    assert_close(features, expected.permute(0, 2, 3, 1).flatten(1).numpy())
