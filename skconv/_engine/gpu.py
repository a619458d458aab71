"""The layers that run on a GPU. Their results remain there until the engine fetches them."""

import dataclasses
import math
from typing import Any, ClassVar

import numpy as np

from skconv._engine.geometry import Pooling
from skconv._engine.layers import FusedConvolution, Layer
from skconv._kernels.rules import RULES, Regions
from skconv._utils.base import Array
from skconv._utils.validation import Pair

PRODUCTS_PER_CYCLE = 30_000  # GPU multiply-adds per CPU cycle
SPLIT_RANGE = 256  # multiple of safe_peak up to which two float16 values keep small pixels accurate
MAX_SPLIT_TERMS = 1024  # terms; tensor cores truncate, by 1.4e-8 of the sum per term
TYPICAL_GROUP_SIZE = 32  # positions that the fused kernel pools before it stores a total


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GpuPooling(Layer):
    """Pools maps that are already on the GPU."""

    on_gpu: ClassVar[bool] = True

    def estimate_cycles_and_floats(self, map_size: Pair, channels: int) -> tuple[float, float]:
        floats = math.prod(map_size) * channels
        return floats / 100, floats

    def apply(self, pixels: Array, missing: Array | None, regions: Regions, threads: int) -> Array:
        from skconv._cuda.regions import pool_regions

        return pool_regions(pixels, regions)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GpuConvolution(FusedConvolution):
    """Applies a filter bank with the fused GPU kernel."""

    on_gpu: ClassVar[bool] = True

    def estimate_cycles_and_floats(self, map_size: Pair, channels: int) -> tuple[float, float]:
        positions, rows = math.prod(map_size), (map_size[0] - 1) * self.stride[0] + self.patch[0]
        pixels = rows * ((map_size[1] - 1) * self.stride[1] + self.patch[1]) * channels
        lines = rows * map_size[1] * (self.patch[1] * channels + 8)  # 8 for padding, sums and slots
        totals = positions * self.n_outputs * len(RULES[(self.pooling or Pooling()).rule].neutral)
        cycles = positions * self.bank.filters.size / PRODUCTS_PER_CYCLE + pixels
        return cycles, pixels + lines + totals / TYPICAL_GROUP_SIZE

    def apply(self, pixels: Array, missing: Array | None, regions: Regions, threads: int) -> Array:
        from skconv._cuda.fused import Rescaling, convolve_and_pool

        rescaling = Rescaling(self.zero, self.scale, SPLIT_RANGE * self.safe_peak)
        pixel_format = (
            "bytes" if pixels.dtype == np.uint8 else "halves" if rescaling.peak else "floats"
        )
        if self.bank.filters[0].size > MAX_SPLIT_TERMS:
            pixel_format = "floats"
        if missing is not None:  # keep uint8, so that other images' results do not change
            fill = (
                self.center.clip(0, 255).round().astype("u1")
                if pixel_format == "bytes"
                else self.center
            )
            pixels = np.where(missing, fill, pixels)
        pooled, peaks = convolve_and_pool(
            pixels, self.bank, rescaling, pixel_format, self.stride, regions
        )
        self._check_peaks(peaks, pixels)
        has_outlier: Any = peaks > rescaling.peak
        if pixel_format == "halves" and has_outlier.any():
            missing_mask = None if regions.missing is None else regions.missing[has_outlier]
            arguments = self.stride, regions._replace(missing=missing_mask, output_buffer=None)
            pooled[has_outlier], _ = convolve_and_pool(
                pixels[has_outlier], self.bank, rescaling, "floats", *arguments
            )
        return pooled
