"""Lazy feature maps, which compute only the requested images and positions."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np

from skconv._engine.engine import compute_layers
from skconv._engine.geometry import Pooling, Values, compute_region_centers
from skconv._engine.layers import Layer, Shape
from skconv._engine.schedule import CHUNK_FLOATS, Layers, compute_layer_shapes
from skconv._engine.tiling import find_bounding_range
from skconv._engine.workers import Workers
from skconv._images.inputs import as_image_groups
from skconv._images.view import ImageGroups
from skconv._utils.base import Array
from skconv._utils.validation import check_memory

MIN_VALUES_PER_CALL = 2**16  # values; below this, Python overhead exceeds the computation


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FeatureMaps:
    """The lazy output of a convolution, of shape (n, rows, columns, filters).

    It holds the images and the filters, and no map. A pooler computes its features from them in
    one pass. ``np.asarray(maps)`` computes an ordinary array. ``maps[0, :8, :8]`` computes only
    that window, and ``maps[images, rows, columns]`` only those positions. Positions that touch a
    missing pixel come masked. Where the images differ in size, the lengths that differ are None
    in `shape`.
    """

    image_groups: ImageGroups
    layers: Layers = ()
    n_jobs: int | None = None
    verbose: bool = False
    index: Any = None  # the index of an input data frame, for the output data frame
    item_shapes: list[Shape] = dataclasses.field(init=False)  # distinct shapes of one map

    ndim = 4

    @classmethod
    def from_input(
        cls, X: Any, image_shape: Any = None, nodata: float | None = None, *, snapshot: bool = False
    ) -> Self:
        """Return `X` if it is a `FeatureMaps`, or else wrap its images as maps with no layers."""
        if isinstance(X, cls):
            return X
        index = X.index if hasattr(X, "iloc") else None
        image_groups = as_image_groups(X, image_shape, snapshot=snapshot)
        return cls(tuple(images.with_nodata(nodata) for images in image_groups), index=index)

    def __post_init__(self) -> None:
        object.__setattr__(self, "item_shapes", list(dict.fromkeys(self.map_item_shapes(tuple))))

    def map_item_shapes(self, function: Callable[[Shape], Any]) -> list[Any]:
        """Call `function` on the map shape of each image size. A ValueError names the image."""
        results, first_by_shape = [], dict[Any, Any]()
        for images in self.image_groups:
            first_by_shape.setdefault(images.shape[1:], images)
        for shape, images in first_by_shape.items():
            try:
                results.append(function(compute_layer_shapes(self.layers, shape)[-1]))
            except ValueError as error:
                if len(first_by_shape) == 1:
                    raise
                raise ValueError(
                    f"{images.get_name(0)} is {shape[0]}x{shape[1]}. {error}"
                ) from None
        return results

    def with_layer(self, layer: Layer) -> Self:
        """Return these maps with `layer` appended. Raise ValueError if their shape is invalid."""
        if self.layers and layer.nodata is not None:  # nodata applies only to input pixels
            layer = dataclasses.replace(layer, nodata=None)
        return dataclasses.replace(self, layers=(*self.layers, layer))

    @property
    def workers(self) -> Workers:
        return Workers.from_n_jobs(self.n_jobs, self.verbose)

    @property
    def shape(self) -> tuple[Any, ...]:
        axes = zip(*self.item_shapes, strict=True)
        return len(self), *(axis[0] if len(set(axis)) == 1 else None for axis in axes)

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.layers:
            return np.dtype(self.layers[-1].dtype)
        return np.result_type(*{images.dtype for images in self.image_groups})

    def __len__(self) -> int:
        return sum(map(len, self.image_groups))

    def __repr__(self) -> str:
        return f"FeatureMaps(shape={self.shape}, dtype={self.dtype})"

    def __getitem__(self, key: Any) -> Array:
        key = _normalize_index(key)
        axes = [index for index, item in enumerate(key) if item is not None]
        images, rows, columns, filters = (key[index] for index in axes)
        requested = np.arange(len(self))[images]
        distinct, order = np.unique(requested, return_inverse=True)
        maps, order = self.select_images(distinct), order.reshape(np.shape(requested))
        lengths = maps.item_shape[:2]
        row_coordinates, column_coordinates = (
            np.arange(n)[item] for n, item in zip(lengths, (rows, columns), strict=True)
        )
        is_fancy_index = all(np.ndim(item) for item in (rows, columns))
        if is_fancy_index and len(key) == 4 and not np.ndim(filters):
            if isinstance(images, slice):
                order = order.reshape(
                    -1, *[1] * np.broadcast(row_coordinates, column_coordinates).ndim
                )
            return maps._compute_positions(
                *np.broadcast_arrays(order, row_coordinates, column_coordinates)
            ).array[..., filters]

        window = find_bounding_range(row_coordinates), find_bounding_range(column_coordinates)
        coordinates = order, row_coordinates - window[0].start, column_coordinates - window[1].start
        for axis, index in zip(axes, coordinates, strict=False):
            item = key[axis]
            step = item.step if isinstance(item, slice) else None
            # The window equals the slice's range, and `maps` has only the selected images.
            step = int(np.sign(step or 1)) if axis == axes[0] else step
            key[axis] = slice(None, None, step) if isinstance(item, slice) else index[()]
        return maps.window(*window).array[*key]

    def window(self, rows: range, columns: range) -> Values:
        """Compute `rows` and `columns` of each map, and the mask of missing positions."""
        shape = len(self), len(rows), len(columns), self.item_shape[2]
        hint = "Put a coarser pooler next, take a few images at a time, or use write_features."
        check_memory(shape, self.dtype, "Feature maps", hint)
        if not math.prod(shape):
            return Values(np.empty(shape, self.dtype))
        return compute_layers(self.layers, self.image_groups, self.workers, (rows, columns))

    def _compute_positions(self, images: Array, rows: Array, columns: Array) -> Values:
        """Compute individual positions, by bisecting their bounding window until it is dense."""
        depth, coordinates = self.shape[3], np.stack([rows.ravel(), columns.ravel()])
        values, missing = np.empty((images.size, depth), self.dtype), np.zeros(images.size, bool)
        order = np.argsort(images, axis=None, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(images.flat[order])) + 1)
        pending = [group for group in groups if len(group)]
        while pending:
            group = pending.pop()
            window = [find_bounding_range(along) for along in coordinates[:, group]]
            area = math.prod(map(len, window))
            if area > 1 and area * depth > min(len(group) * MIN_VALUES_PER_CALL, CHUNK_FLOATS):
                axis = int(len(window[1]) > len(window[0]))
                first = coordinates[axis, group] < window[axis][len(window[axis]) // 2]
                pending += [group[~first], group[first]]
                continue
            computed = self.select_images(images.flat[group[:1]]).window(*window)
            local_indices = 0, *(coordinates[:, group] - [[window[0].start], [window[1].start]])
            values[group] = computed.values[local_indices]
            missing[group] = False if computed.missing is None else computed.missing[local_indices]
        return Values(values.reshape(*images.shape, depth), missing.reshape(images.shape))

    def centers(self, image: int = 0) -> tuple[Array, Array]:
        """Return the pixel coordinates of each row and each column of one image's map.

        The center of the first pixel is 0, so a patch of even size is centered between two pixels.
        """
        (images,) = self.select_images(np.arange(len(self))[[image]]).image_groups
        row_coordinates, column_coordinates = (
            np.arange(length, dtype=np.float64) for length in images.shape[1:3]
        )
        for layer, size in zip(
            self.layers, compute_layer_shapes(self.layers, images.shape[1:]), strict=False
        ):
            spans = (layer.pooling or Pooling()).compute_spans(layer.map_shape(size)[:2])
            row_coordinates, column_coordinates = map(
                compute_region_centers,
                (row_coordinates, column_coordinates),
                layer.sliding,
                spans,
                strict=True,
            )
        return row_coordinates, column_coordinates

    def select_images(self, indices: Array) -> Self:
        """Return the maps of the images at sorted, distinct `indices`."""
        starts = np.cumsum([0, *map(len, self.image_groups)])
        group_indices = np.searchsorted(starts, indices, "right") - 1
        keys = zip(group_indices, indices - np.arange(len(indices)), strict=True)
        image_groups, offset = [], 0
        for (group_index, _), group in itertools.groupby(keys):
            start, count = indices[offset] - starts[group_index], len(list(group))
            image_groups.append(self.image_groups[group_index][start : start + count])
            offset += count
        return dataclasses.replace(
            self, image_groups=tuple(image_groups) or (self.image_groups[0][:0],)
        )

    @property
    def item_shape(self) -> Shape:
        if len(self.item_shapes) > 1:
            raise ValueError(
                f"The images differ in size, and so do their maps: {self.item_shapes[:3]}. Pool "
                "them with a grid, such as MeanPooler(grid=2), or take one at a time."
            )
        return self.item_shapes[0]

    def compute_values(self) -> Values:
        """Compute all maps, and the mask of missing positions."""
        return self.window(*map(range, self.item_shape[:2]))

    def compute(self) -> Array:
        """Return all maps as an array, which is masked if any position is missing."""
        return self.compute_values().array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asanyarray(self.compute(), dtype)

    def __narwhals_series__(self) -> NoReturn:
        """Reject use as a table. scikit-learn calls this before it would compute every map."""
        raise ValueError(
            f"This step takes rows, but got unpooled maps of shape {self.shape}. Pool them first: "
            "make_pipeline(ConvolutionalFeatures(), MeanPooler(grid=2), classifier). A step that "
            "needs the maps themselves can take np.asarray(maps)."
        )


def _normalize_index(key: Any) -> list[Any]:
    """Return an index with one item per axis: masks become indices, and an ellipsis slices."""
    items: list[Any] = []
    for item in key if isinstance(key, tuple) else (key,):
        # A 1-D mask is kept, so that NumPy checks its length.
        mask = np.ndim(item) > 1 and np.asarray(item).dtype == bool
        items += np.nonzero(item) if mask else [item]
    implicit_axes = 4 - sum(item is not None and item is not Ellipsis for item in items)
    if implicit_axes < 0:
        raise IndexError(f"Too many indices for maps of 4 axes: {key}.")
    index = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    return [*items[:index], *[slice(None)] * implicit_axes, *items[index + 1 :]]
