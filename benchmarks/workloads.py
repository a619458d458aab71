"""The shapes on which convolution plus pooling is timed."""

import dataclasses
import math
import warnings

import numpy as np
import scipy.ndimage
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline

import skconv


@dataclasses.dataclass(frozen=True)
class Workload:
    side: int
    channels: int
    n_filters: int
    patch: int
    activation: str  # "sigmoid", "threshold" or "two_sided"
    pool: int
    pool_stride: int | None = None
    normalized: bool = False
    rule: str = "mean"
    stride: int = 1
    padding: str = "valid"

    def __str__(self):
        parts = [
            f"{self.side}x{self.side}x{self.channels}",
            f"{self.n_filters} of {self.patch}x{self.patch}",
            self.stride > 1 and f"stride {self.stride}",
            self.padding == "same" and "same",
            self.normalized and "normalised",
            self.activation.replace("_", "-"),
            f"{self.rule} {self.pool}" + (f" by {self.pool_stride}" if self.pool_stride else ""),
        ]
        return ", ".join(filter(None, parts))

    @property
    def map_side(self):
        return (self.side - (1 if self.padding == "same" else self.patch)) // self.stride + 1

    @property
    def used_side(self):
        """Positions that fall in some pool."""
        return self.map_side - (self.map_side - self.pool) % (self.pool_stride or self.pool)

    @property
    def multiplications(self):
        """The multiplications of direct convolution, for one image."""
        return self.used_side**2 * self.n_filters * self.patch**2 * self.channels

    def make_images(self, count):
        """Return uint8 images that are smooth, as photographs are."""
        shape = count, self.side, self.side, self.channels
        noise = np.random.default_rng(0).random(shape, np.float32) - 0.5
        smooth = scipy.ndimage.uniform_filter(noise, (1, 3, 3, 1))
        return (128 + 500 * smooth).clip(0, 255).astype(np.uint8)

    def make_model(self, images):
        """Return a fitted pipeline. Speed does not depend on how well it was trained."""
        if self.activation == "sigmoid":
            last = skconv.SparseAutoencoder(self.n_filters, solver="adam", max_iter=1)
        else:
            two_sided = self.activation == "two_sided"
            last = skconv.ThresholdEncoder(
                self.n_filters, dictionary="gaussian", two_sided=two_sided
            )
        steps = [skconv.PatchNormalizer()] if self.normalized else []
        convolution = skconv.ConvolutionalFeatures(
            make_pipeline(*steps, last),
            patch_size=self.patch,
            stride=self.stride,
            padding=self.padding,
            n_patches=200,
            random_state=0,
        )
        pooler = skconv.MeanPooler if self.rule == "mean" else skconv.MaxPooler
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return make_pipeline(convolution, pooler(self.pool, stride=self.pool_stride)).fit(
                images
            )


NAMED = [
    Workload(64, 3, 400, 8, "sigmoid", 19),
    Workload(96, 3, 400, 8, "sigmoid", 29),
    Workload(32, 3, 1600, 6, "two_sided", 13),
    Workload(32, 3, 1600, 6, "two_sided", 13, normalized=True),
    Workload(128, 4, 1024, 3, "two_sided", 126),
    Workload(15, 128, 1024, 2, "two_sided", 6, pool_stride=4, normalized=True),
]

# Later layers of the recipes, and shapes around them.
DEEP = [
    Workload(24, 64, 192, 2, "threshold", 3, pool_stride=2, normalized=True),
    Workload(11, 192, 256, 2, "threshold", 2, normalized=True),
    Workload(16, 256, 1536, 2, "two_sided", 3, pool_stride=2, normalized=True),
    Workload(42, 48, 256, 3, "threshold", 4, normalized=True),
    Workload(22, 128, 512, 3, "two_sided", 5),
    Workload(10, 384, 1024, 3, "threshold", 4),
    Workload(33, 96, 384, 2, "two_sided", 8),
]


def draw_workloads(count, seed):
    """Draw shapes log-uniformly, among those that a peer computes in under a second an image."""
    rng = np.random.default_rng(seed)

    def draw_log_uniform(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    while count:
        shape = Workload(
            side=draw_log_uniform(16, 1024),
            channels=draw_log_uniform(1, 128),
            n_filters=draw_log_uniform(8, 4000),
            patch=draw_log_uniform(2, 16),
            activation=str(rng.choice(["sigmoid", "threshold", "two_sided"])),
            pool=1,
            normalized=bool(rng.random() < 0.3),
            rule=str(rng.choice(["mean", "mean", "max"])),
            stride=int(rng.choice([1, 1, 1, 2, 3])),
            padding=str(rng.choice(["valid", "same"])),
        )
        shape = dataclasses.replace(shape, pool=max(1, shape.map_side // draw_log_uniform(1, 8)))
        maps, pixels = shape.map_side**2 * shape.n_filters, shape.side**2 * shape.channels
        weights = shape.patch**2 * shape.channels * shape.n_filters
        if shape.multiplications < 2e10 and maps < 1e8 and pixels < 2e7 and weights < 2e7:
            count -= 1
            yield shape
