"""Immutable convolution and pooling layers, which lazy maps store and workers receive.

The kernels are imported on first use, which keeps Numba out of `import skconv`.
"""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
from numpy.lib.stride_tricks import sliding_window_view
from sklearn import config_context

from skconv._engine.geometry import Pooling, ReceptiveField, Sliding
from skconv._kernels.bank import FilterBank
from skconv._kernels.rules import Regions, count_signs
from skconv._utils.base import Array
from skconv._utils.threads import map_in_threads, run_with_idle_thread
from skconv._utils.validation import Pair

type Shape = tuple[int, int, int]  # of one image or map

MAX_PIXEL_MAGNITUDE = 1e18  # after rescaling; its square must fit float32
REFERENCE_DEPTH = 128  # channel count at which a chunk has its nominal size
CYCLES_PER_THREAD = 4e5  # per batch; below this, waking a thread costs more than it saves


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """Pools its input. Subclasses convolve it first."""

    dtype: str
    pooling: Pooling | None = None
    sliding: tuple[Sliding, Sliding] = (Sliding(), Sliding())
    nodata: float | None = None
    on_gpu: ClassVar[bool] = False  # whether `apply` runs on a GPU, and leaves its result there

    @property
    def patch(self) -> Pair:
        return self.sliding[0].patch, self.sliding[1].patch

    @property
    def stride(self) -> Pair:
        return self.sliding[0].stride, self.sliding[1].stride

    def map_shape(self, shape: Shape) -> Shape:
        """Return the shape of the maps before pooling. Raise ValueError if `shape` is invalid."""
        return shape

    def find_receptive_fields(
        self, rows: range, columns: range, shape: Shape
    ) -> tuple[ReceptiveField, ReceptiveField]:
        """Return the receptive fields of map `rows` and `columns` in an input of `shape`."""
        return self.sliding[0].find_receptive_field(rows, shape[0]), self.sliding[
            1
        ].find_receptive_field(columns, shape[1])

    def estimate_cycles_and_floats(self, map_size: Pair, channels: int) -> tuple[float, float]:
        """Estimate the CPU cycles and the working set, in floats, for one image."""
        floats = math.prod(map_size) * channels
        return floats / 2, floats / 4  # the input is read once, so it need not fit in cache

    def apply(self, pixels: Array, missing: Array | None, regions: Regions, threads: int) -> Array:
        """Return the pooled maps of the padded `pixels`, computed on up to `threads` threads.

        Raise ValueError if a NaN or an infinity that is not in `missing` affects the result.
        """
        from skconv._kernels.regions import pool_regions

        return pool_regions(pixels.astype(self.dtype, copy=False), regions)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(Layer):
    """Applies an encoder to every rescaled patch."""

    center: Array  # (channels,)
    scale: Array
    n_outputs: int
    symmetry: str | None = None  # if set, the output channels are ordered (orbit, group element)

    def __post_init__(self) -> None:
        if self.center.ndim != 1 or self.scale.shape != self.center.shape:
            raise ValueError(
                f"This model is damaged: center_ has shape {self.center.shape} and scale_ has "
                f"{self.scale.shape}."
            )

    def map_shape(self, shape: Shape) -> Shape:
        if shape[2] != len(self.center):
            raise ValueError(
                f"The model was fitted on images of shape (height, width, {len(self.center)}), "
                f"but these have shape {shape}. Pass images with the same channels."
            )
        check_patch_fits(self.patch, shape)
        down, across = self.sliding
        return down.count_positions(shape[0]), across.count_positions(shape[1]), self.n_outputs

    def _rescale_pixels(
        self, pixels: Array, missing: Array | None, zero: Array
    ) -> tuple[Array, Array]:
        """Return `(pixels - zero) * scale`, and each image's largest magnitude."""
        from skconv._kernels.pixels import rescale_images

        filled = pixels if missing is None else np.where(missing, self.center, pixels)
        values, peaks = rescale_images(filled, zero, self.scale, self.dtype)
        self._check_peaks(peaks, filled)
        return values, peaks

    def _check_peaks(self, peaks: Array, pixels: Array) -> None:
        if not peaks.max() < MAX_PIXEL_MAGNITUDE:
            raise ValueError(
                f"The pixels range from {pixels.min():g} to {pixels.max():g}, too far from the "
                "values in fit to compute with. If that is a fill value, pass it as nodata."
            )


def check_patch_fits(patch: Pair, shape: tuple[int, ...]) -> None:
    """Raise ValueError if images of `shape` are smaller than `patch`."""
    if patch[0] > shape[0] or patch[1] > shape[1]:
        raise ValueError(
            f"patch_size is {patch[0]}x{patch[1]}, but the images are only {shape[0]}x{shape[1]}. "
            "Use a smaller patch_size or larger images."
        )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GenericConvolution(Convolution):
    """Runs any transformer on explicit patches."""

    encoder: Any

    def estimate_cycles_and_floats(self, map_size: Pair, channels: int) -> tuple[float, float]:
        inputs = math.prod(self.patch) * channels
        floats = math.prod(map_size) * (inputs + self.n_outputs + math.prod(self.stride) * channels)
        return math.prod(map_size) * inputs * self.n_outputs / 8 + 10 * floats, floats

    def apply(self, pixels: Array, missing: Array | None, regions: Regions, threads: int) -> Array:
        values, _ = self._rescale_pixels(pixels, missing, self.center)
        patches = sliding_window_view(values, (*self.patch, values.shape[3]), axis=(1, 2, 3))
        patches = patches[:, :: self.stride[0], :: self.stride[1], 0]
        rows = np.array(patches).reshape(math.prod(patches.shape[:3]), -1)
        map_size = transform_to_dense(self.encoder, rows).reshape(
            *patches.shape[:3], self.n_outputs
        )
        return super().apply(map_size, None, regions, threads)


def transform_to_dense(encoder: Any, rows: Array) -> Array:
    """Return `encoder.transform(rows)` as a dense array."""
    with config_context(transform_output="default"):
        codes = encoder.transform(rows)
    return codes.toarray() if scipy.sparse.issparse(codes) else np.asarray(codes)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FusedConvolution(Convolution):
    """Runs a filter bank through the fused kernels."""

    bank: FilterBank  # for pixels minus `offset`, which reduces rounding error
    offset: Array  # (channels,)
    safe_peak: float  # an image with a larger magnitude uses direct convolution

    def __post_init__(self) -> None:
        super().__post_init__()
        filters = self.bank.filters
        count, remainder = divmod(self.n_outputs, count_signs(self.bank.activation))
        expected = (count, *self.patch, len(self.center))
        if filters.shape != expected or remainder or not filters.size:
            raise ValueError(
                f"This model is damaged: expected filters_ of shape {expected}, but it has "
                f"{filters.shape}."
            )

    @property
    def zero(self) -> Array:
        """The pixel value that maps to a filter bank input of 0."""
        return self.center + self.offset / self.scale

    def _choose_plans(self, map_size: Pair) -> Any:
        from skconv._kernels.planning import Workload, choose_plans

        has_spectra = self.symmetry == "dihedral" and self.bank.group_spectra is not None
        return choose_plans(Workload(map_size, self.bank.filters.shape, self.stride, has_spectra))

    def estimate_cycles_and_floats(self, map_size: Pair, channels: int) -> tuple[float, float]:
        pixels = math.prod(
            (m - 1) * s.stride + s.patch for m, s in zip(map_size, self.sliding, strict=True)
        )
        best, _, cycles = self._choose_plans(map_size)
        copies = 3 if best.schemes else 1  # spectra take about twice the memory of their pixels
        floats = pixels * (copies * channels + 1)  # 1 for the gains
        # A smaller chunk fits a faster cache, but each chunk transforms the filters again. That
        # takes some hundred tiles to amortise, and their size grows with the channel count.
        chunk_scale = min(max(channels * math.prod(self.stride) / REFERENCE_DEPTH, 1 / 2), 2)
        return cycles + 2 * pixels * channels, floats / chunk_scale

    def apply(self, pixels: Array, missing: Array | None, regions: Regions, threads: int) -> Array:
        from skconv._kernels.fused import convolve_and_pool

        values, peaks = self._rescale_pixels(pixels, missing, self.zero)
        best, direct, cycles = self._choose_plans(regions.extent)

        def run_parallel(function: Callable[[], None], max_threads: int) -> None:
            useful_threads = min(max_threads, math.ceil(len(values) * cycles / CYCLES_PER_THREAD))
            if threads == 1 < useful_threads:
                run_with_idle_thread(function)
            else:
                count = min(threads, useful_threads)
                list(map_in_threads(operator.call, [function] * count, count))

        def convolve_images(selection: Any, plan: Any) -> Array:
            missing_mask = None if regions.missing is None else regions.missing[selection]
            selected_regions = (
                regions._replace(missing=missing_mask, output_buffer=None)
                if np.ndim(selection)
                else regions
            )
            return convolve_and_pool(
                values[selection], self.bank, self.stride, selected_regions, plan, run_parallel
            )

        # A fast transform spreads the rounding error of one outlier over its whole tile. Winograd's
        # error is three times that of the FFT.
        has_outlier = peaks > self.safe_peak / (3 if best.parts == 1 else 1)
        if best == direct or not has_outlier.any():
            return convolve_images(slice(None), best)
        parts = [
            convolve_images(selection, plan)
            for selection, plan in ((~has_outlier, best), (has_outlier, direct))
            if selection.any()
        ]
        return np.concatenate(parts)[np.argsort(np.argsort(has_outlier, kind="stable"))]
