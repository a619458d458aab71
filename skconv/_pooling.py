"""Pooling of feature maps over regions: by the mean, the maximum or several statistics."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NoReturn, Self

import numpy as np
from sklearn import get_config
from sklearn.base import TransformerMixin
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import Tags, gen_batches
from sklearn.utils.validation import check_is_fitted

from skconv._engine.geometry import Pooling, Values
from skconv._engine.gpu import GpuPooling
from skconv._engine.layers import Layer
from skconv._engine.maps import FeatureMaps
from skconv._images.missing import get_compilable_dtype
from skconv._kernels.rules import STATISTICS
from skconv._utils.base import Array, Estimator
from skconv._utils.memory import can_allocate, store_rows
from skconv._utils.validation import Pair, as_pair, check_number, check_option

BATCH_BYTES = 2**26  # of features or of pixels, where they are handled a batch at a time


def check_statistics(statistics: Any, options: Collection[str]) -> tuple[str, ...]:
    """Validate `statistics`, and return the names as a tuple."""
    names = tuple(statistics) if isinstance(statistics, tuple | list) else (statistics,)
    for name in names:
        check_option(name, "Each of statistics", options)
    if not names or len(set(names)) < len(names):
        raise ValueError(f"statistics must be one or more distinct names; got {statistics!r}.")
    return names


class EmptyImageError(ValueError):
    """An image has no features, because every position touches a missing pixel."""


class Pooler(TransformerMixin, Estimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Base class of the poolers. It implements `set_output`, since maps are not tabular."""

    statistics: Any
    _output: str | None = None  # the `transform` argument of `set_output`

    def __init__(
        self,
        pool_size: int | Pair | None = None,
        *,
        stride: int | Pair | None = None,
        grid: int | Pair | None = None,
        overlap: float = 0.0,
        power: float = 1.0,
        flatten: bool = True,
    ) -> None:
        self.pool_size = pool_size
        self.stride = stride
        self.grid = grid
        self.overlap = overlap
        self.power = power
        self.flatten = flatten

    def fit(self, X: Any, y: object = None) -> Self:
        """Validate the geometry for the maps `X`, and record their shape without computing them."""
        maps = FeatureMaps.from_input(X)
        self.input_shape_, self.output_shape_ = maps.shape[1:], self._append_pooling(maps).shape[1:]
        return self

    def transform(self, X: Any) -> Any:
        """Return a row of features for each image, or its pooled maps if `flatten` is false."""
        maps = FeatureMaps.from_input(X)
        if not self.flatten:
            return (
                self._append_pooling(maps)
                if isinstance(X, FeatureMaps)
                else self._append_pooling(maps).compute()
            )
        rows = _compute_rows(self.pool_lazily(maps))
        if (kind := self._output or get_config()["transform_output"]) == "default":
            return rows
        names = self.get_feature_names_out()
        table_converter = FunctionTransformer(feature_names_out=lambda *_: names)
        table = table_converter.set_output(transform=kind).fit_transform(rows)
        if maps.index is not None and hasattr(table, "iloc"):
            table.index = maps.index
        return table

    def fit_transform(self, X: Any, y: object = None) -> Any:
        """Fit on `X`, and transform it."""
        return self.fit(X).transform(X)  # the inherited one would wrap maps in a data frame

    def set_output(self, *, transform: str | None = None) -> Self:
        """Choose "default", "pandas" or "polars" for the rows. Unflattened maps stay maps."""
        self._output = transform or self._output
        return self

    def __sklearn_clone__(self) -> Self:
        return super().__sklearn_clone__().set_output(transform=self._output)

    def _migrate(self, state: dict[str, Any], version: int) -> None:
        if version < 2:
            state["_output"] = state.pop("_sklearn_output_config", {}).get("transform")

    def get_feature_names_out(self, input_features: object = None) -> Array:
        """Return names such as ``meanpooler_r0_c1_f7``: the region's row and column, the filter."""
        check_is_fitted(self, "output_shape_")
        height, width, _ = self.output_shape_
        regions = [f"_r{r}_c{c}" for r, c in np.ndindex(height, width)] if self.flatten else [""]
        parts = [type(self).__name__.lower()], regions, self._get_channel_names()
        return np.array(list(map("".join, itertools.product(*parts))), object)

    def _get_channel_names(self) -> list[str]:
        return [f"_f{k}" for k in range(self.output_shape_[2])]

    def _append_pooling(self, maps: FeatureMaps) -> FeatureMaps:
        """Return the lazy pooled maps: fused with a convolution that has no pooling yet."""
        pooling = self.build_pooling()
        if maps.layers and maps.layers[-1].pooling is None:
            fused = dataclasses.replace(maps.layers[-1], pooling=pooling)
            return dataclasses.replace(maps, layers=(*maps.layers[:-1], fused))
        dtype = np.result_type(get_compilable_dtype(maps.dtype), np.float32)
        kind = GpuPooling if maps.layers and maps.layers[-1].on_gpu else Layer
        return maps.with_layer(kind(dtype=dtype.name, pooling=pooling))

    def pool_lazily(self, maps: FeatureMaps) -> FeatureMaps:
        """Return the lazy pooled maps, or raise if their shape differs from that in `fit`."""
        pooled = self._append_pooling(maps)
        if pooled.shape[1:] != getattr(self, "output_shape_", pooled.shape[1:]):
            raise ValueError(
                f"{type(self).__name__} was fitted on maps of shape {self.input_shape_} and pools "
                f"them to {self.output_shape_}, but these have shape {maps.shape[1:]} and pool to "
                f"{pooled.shape[1:]}. Use images of the training shape, or pool with a grid."
            )
        return pooled

    def build_pooling(self) -> Pooling:
        check_number(self.overlap, "overlap", 0, 1)
        check_number(self.power, "power", 0, ends="()")
        check_option(self.flatten, "flatten", (True, False))
        statistics = check_statistics(self.statistics, STATISTICS)
        options: dict[str, Any] = {"power": float(self.power), "skips_missing": True}
        overlap = float(self.overlap)
        if self.pool_size is None:
            if self.stride is not None:
                raise ValueError("stride needs a pool_size. With a grid, use overlap.")
            grid = as_pair(1 if self.grid is None else self.grid, "grid")
            return Pooling(statistics, None, grid=grid, overlap=overlap, **options)
        if self.grid is not None or overlap:
            raise ValueError("Give either pool_size and stride, or grid and overlap, not both.")
        size = as_pair(self.pool_size, "pool_size")
        stride = size if self.stride is None else as_pair(self.stride, "stride")
        return Pooling(statistics, size, stride, **options)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _compute_rows(pooled: FeatureMaps) -> Array:
    """Compute the feature rows, into a memory-mapped file if they do not fit in memory."""
    row_bytes = math.prod(pooled.item_shape) * pooled.dtype.itemsize
    if can_allocate(len(pooled) * row_bytes):
        return as_rows(pooled.compute_values(), pooled)
    batches = gen_batches(len(pooled), max(1, BATCH_BYTES // row_bytes))
    parts = (pooled.select_images(np.arange(batch.start, batch.stop)) for batch in batches)
    rows = (as_rows(part.compute_values(), part) for part in parts)
    return store_rows(rows, len(pooled), "Or use fewer filters or a coarser pooler.")


def raise_empty_image_error(maps: FeatureMaps, index: int) -> NoReturn:
    """Raise the `EmptyImageError` that names image `index` of `maps`."""
    (images,) = maps.select_images(np.array([index])).image_groups
    raise EmptyImageError(
        f"{images.get_name(0)} has no features, because every patch of it touches a missing "
        "pixel. Leave that image out, or drop a channel that is missing throughout."
    )


def as_rows(pooled: Values, maps: FeatureMaps) -> Array:
    """Flatten `pooled` to rows, imputing missing regions by the mean of the image's valid ones."""
    values, missing = pooled
    for image in () if missing is None else np.flatnonzero(missing.any(axis=(1, 2))):
        assert missing is not None
        if missing[image].all():
            raise_empty_image_error(maps, int(image))
        values[image, missing[image]] = values[image, ~missing[image]].mean(axis=0)
    return values.reshape(len(values), -1)


class MeanPooler(Pooler):
    """Average feature maps over regions.

    On the lazy maps of `ConvolutionalFeatures`, convolution, activation and pooling run as one
    pass that stores no map. Ordinary arrays of shape (n, rows, columns[, filters]) work too.
    Features are ordered (row, column, filter). Positions that touch a missing pixel are left out.

    Parameters
    ----------
    pool_size : int or (int, int), default=None
        The size of a window. Positions that fill no window are dropped.
    stride : int or (int, int), default=None
        Positions from one window to the next; None is `pool_size`.
    grid : int or (int, int), default=None
        Instead of windows, this many regions that cover a map of any size. With neither
        `pool_size` nor `grid`, pooling is global.
    overlap : float, default=0.0
        The fraction by which adjacent grid regions overlap.
    power : float, default=1.0
        Each pooled value becomes ``sign(x) * abs(x) ** power``.
    flatten : bool, default=True
        False gives maps, lazy if the input is, for a further layer.

    Attributes
    ----------
    input_shape_, output_shape_ : tuple
        The shape of one image's maps in `fit`, before and after pooling.

    Examples
    --------
    >>> import numpy as np
    >>> from skconv import MeanPooler
    >>> MeanPooler(grid=(1, 2)).fit_transform(np.arange(8).reshape(1, 2, 4)).tolist()
    [[2.5, 4.5]]
    """

    statistics = ("mean",)


class MaxPooler(Pooler):
    """Take the maximum of feature maps over regions.

    The parameters and attributes are those of `MeanPooler`.

    Examples
    --------
    >>> import numpy as np
    >>> from skconv import MaxPooler
    >>> MaxPooler(2).fit_transform(np.arange(8).reshape(1, 2, 4)).tolist()
    [[5.0, 7.0]]
    """

    statistics = ("max",)


class StatisticsPooler(Pooler):
    """Compute several statistics of feature maps over the same regions, in one pass.

    The mean says how common a pattern is, the maximum whether it occurs at all, and the deviation
    how unevenly it is spread. Features are ordered (row, column, statistic, filter).

    Parameters
    ----------
    statistics : sequence of {"mean", "max", "std"}, default=("mean", "max", "std")
        The statistics to compute. "std" is the standard deviation, as ``np.std`` gives it.
    pool_size, stride, grid, overlap, power, flatten
        As for `MeanPooler`, whose attributes it has too.

    Examples
    --------
    >>> import numpy as np
    >>> from skconv import StatisticsPooler
    >>> StatisticsPooler().fit_transform(np.array([[[1, 1], [5, 5]]])).tolist()
    [[3.0, 5.0, 2.0]]
    """

    def __init__(
        self,
        statistics: Sequence[str] = ("mean", "max", "std"),
        *,
        pool_size: int | Pair | None = None,
        stride: int | Pair | None = None,
        grid: int | Pair | None = None,
        overlap: float = 0.0,
        power: float = 1.0,
        flatten: bool = True,
    ) -> None:
        super().__init__(
            pool_size, stride=stride, grid=grid, overlap=overlap, power=power, flatten=flatten
        )
        self.statistics = statistics

    def _get_channel_names(self) -> list[str]:
        names = self.build_pooling().statistics
        filters = range(self.output_shape_[2] // len(names))
        return [f"_{name}_f{k}" for name in names for k in filters]
