"""Compute the multiscale features of each pixel."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from skconv._convolution import ConvolutionalFeatures
from skconv._engine.maps import FeatureMaps
from skconv._engine.schedule import Layers
from skconv._engine.tiling import ImageTile, find_bounding_range, reflect_indices
from skconv._images.inputs import as_image_groups
from skconv._images.view import Window
from skconv._kernels.symmetry import SYMMETRIES, Orientation
from skconv._pooling import MaxPooler, MeanPooler
from skconv._segmentation import pyramid
from skconv._utils.base import Array
from skconv._utils.composition import flatten_steps, has_frozen_step
from skconv._utils.validation import as_pair

MAX_Z_SCORE = 1e12  # in standard deviations; squared differences must fit float32
# Each row is (flip rows, flip columns, transpose). The first is the identity.
ORIENTATIONS = np.array(SYMMETRIES["dihedral"])


class FeatureGrid(NamedTuple):
    """Features on a regular grid, from which the features of each pixel are interpolated."""

    values: Array  # (rows, columns, depth)
    rows: Array  # the grid's coordinates, in image pixels
    columns: Array

    def find_neighbours(self, axis: int, pixels: Array) -> tuple[Array, Array]:
        """Return the grid index before each pixel on `axis`, and the weight of the next index."""
        coordinates = self.columns if axis else self.rows
        lower_index, upper_weight = np.divmod(
            (pixels - coordinates[0]) / (coordinates[1] - coordinates[0]), 1
        )
        return lower_index.astype(np.intp), upper_weight.astype(np.float32)

    def crop_rows(self, rows: Array) -> FeatureGrid:
        """Return a contiguous copy of the part that interpolates the ascending image `rows`."""
        first, last = self.find_neighbours(0, rows[[0, -1]])[0]
        part = slice(first, last + 2)
        return FeatureGrid(np.ascontiguousarray(self.values[part]), self.rows[part], self.columns)

    def interpolate(self, rows: Array, columns: Array) -> Array:
        """Return bilinearly interpolated features of single pixels, (pixels, depth)."""
        (top, bottom_weight), (left, right_weight) = (
            self.find_neighbours(0, rows),
            self.find_neighbours(1, columns),
        )
        return sum(  # type: ignore[return-value]
            (row_weight * column_weight)[:, None] * self.values[row, column]
            for row, row_weight in ((top, 1 - bottom_weight), (top + 1, bottom_weight))
            for column, column_weight in ((left, 1 - right_weight), (left + 1, right_weight))
        )


def compute_feature_geometry(features: Any) -> tuple[int, int]:
    """Validate `features`, and return its total stride and receptive field size in pixels."""
    steps, stride, field_size = flatten_steps(features), np.ones(2, int), np.ones(2, int)
    if not steps or not isinstance(steps[0], ConvolutionalFeatures) or has_frozen_step(features):
        raise ValueError(
            "features must be a ConvolutionalFeatures, or a pipeline that starts with one, and "
            f"must not be frozen; got {features!r}."
        )
    for name, allowed_value in (("nodata", None), ("channel_axis", -1), ("image_shape", None)):
        if getattr(steps[0], name) not in (None, allowed_value):
            raise ValueError(
                f"features must have {name}=None, because its input is the image pyramid, not "
                "the image. PixelClassifier takes nodata and channel_axis itself."
            )
    for step in steps:
        if isinstance(step, ConvolutionalFeatures):
            size = as_pair(step.patch_size, "patch_size")
        elif isinstance(step, MeanPooler | MaxPooler) and step.pool_size and not step.flatten:
            size = as_pair(step.pool_size, "pool_size")
        else:
            raise ValueError(
                f"features must give a map of each image, but {step!r} does not. Use only "
                "convolutions, and poolers such as MeanPooler(5, stride=2, flatten=False)."
            )
        field_size += np.subtract(size, 1) * stride
        stride *= size if step.stride is None else as_pair(step.stride, "stride")
    return math.lcm(*map(int, stride)), int(field_size.max())


@dataclasses.dataclass(frozen=True, eq=False)
class MultiscaleExtractor:
    """An immutable snapshot of the fitted features. `learning` computes its fields.

    A tile is expanded to the coarsest grid, which is aligned to the image's origin, and is read
    with its whole receptive field. A pixel's features therefore do not depend on the tiling.
    """

    n_scales: int
    stride: int  # this and the next field come from `compute_feature_geometry`
    receptive_field_size: int
    nodata: float | None
    center: Array  # (channels,)
    projection: Array  # maps centred pixels to the pyramid's planes
    quantiles: Array  # (planes, quantiles) of the labelled pixels
    median_magnitudes: Any = None  # (scales, derivative features): their median magnitudes
    layers: tuple[Layers, ...] = ()  # one entry for each scale

    @property
    def border(self) -> int:
        """The margin around the expanded tile at each level, in pixels of that level."""
        min_margin = pyramid.BLUR_RADIUS + max(
            self.receptive_field_size // 2 + self.stride + 1, pyramid.DERIVATIVE_MARGIN
        )
        return math.ceil(min_margin / self.stride) * self.stride - pyramid.BLUR_RADIUS

    @property
    def margin(self) -> int:
        """The margin that is read around the expanded tile, in image pixels."""
        return (self.border + pyramid.BLUR_RADIUS) * 2 ** (self.n_scales - 1)

    def get_input_window(self, window: Window) -> Window:
        """Return the input window that the features of `window` depend on."""
        alignment, margin = self.stride * 2 ** (self.n_scales - 1), self.margin
        rows, columns = (
            range(
                span.start // alignment * alignment - margin,
                math.ceil(span.stop / alignment) * alignment + margin,
            )
            for span in window
        )
        return rows, columns

    def build_pyramid(self, tile: ImageTile) -> tuple[list[tuple[Array, Array]], Array]:
        """Return the pyramid levels of `tile`, and the mask of its missing pixels."""
        input_window = self.get_input_window(tile.window)
        # Reflect at the image's edges after the projection, which may leave far fewer planes.
        rows, columns = (
            reflect_indices(span, length)
            for span, length in zip(input_window, tile.image.shape[1:3], strict=True)
        )
        window = find_bounding_range(rows), find_bounding_range(columns)
        pixels, missing = tile._replace(window=window).read(self.nodata)
        planes = self._project_pixels(pixels, missing, tile)
        if window != input_window:
            rows, columns = rows - rows.min(), columns - columns.min()
            planes = planes.take(columns, axis=2).take(rows, axis=1)
            missing = None if missing is None else missing[np.ix_(rows, columns)]
        inner_indices = (
            np.subtract(span, input_span.start)
            for span, input_span in zip(tile.window, input_window, strict=True)
        )
        missing_mask = np.broadcast_to(False if missing is None else missing, planes.shape[1:])
        levels = list(pyramid.iter_levels(planes, missing, self.n_scales, self.border))
        return levels, missing_mask[np.ix_(*inner_indices)]

    def _project_pixels(self, pixels: Array, missing: Array | None, tile: ImageTile) -> Array:
        planes = np.empty((len(self.projection), *pixels.shape[:2]), np.float32)
        for row in range(0, len(pixels), 32):  # float64 avoids cancellation with a large offset
            rows = slice(row, row + 32)
            centred = np.moveaxis(pixels[rows], 2, 0).astype(np.float64, order="C")
            centred -= self.center[:, None, None]
            if missing is not None:
                centred[:, missing[rows]] = 0
            projected = np.tensordot(self.projection, centred, 1)
            if not max(projected.max(), -projected.min()) < MAX_Z_SCORE:
                raise ValueError(
                    f"{tile.image.get_name(0)} has pixels more than {MAX_Z_SCORE:g} standard "
                    "deviations from the training mean. If they are fill values, set nodata."
                )
            planes[:, rows] = projected
        return planes

    def normalize_detail(self, level: int, detail: Array) -> Array:
        """Return the filters' input for one level's `detail`, (rows, columns, planes)."""
        scaled = detail / self.median_magnitudes[level, : len(detail), None, None]
        return np.ascontiguousarray(np.moveaxis(pyramid.apply_signed_log(scaled), 0, 2))

    def compute_grids(
        self, tile: ImageTile, n_orientations: int = 1
    ) -> tuple[list[list[FeatureGrid]], Array]:
        """Return two blocks of feature grids for each level, and the tile's missing mask.

        The first block is one grid of intensity and derivative features. The second has one grid of
        learned feature maps for each orientation of the image.
        """
        levels, missing = self.build_pyramid(tile)
        origin = [span.start + self.margin for span in self.get_input_window(tile.window)]
        blocks = []
        for level, (pixels, detail) in enumerate(levels):
            planes = self._compute_fixed_features(level, pixels, detail)
            coordinates = (np.arange(length) + self.border - 1 for length in planes.shape[1:])
            fixed_grid = FeatureGrid(np.moveaxis(planes, 0, 2), *coordinates)
            texture = self.normalize_detail(level, detail)
            maps = [
                _compute_oriented_maps(self.layers[level], texture, orientation)
                for orientation in ORIENTATIONS[:n_orientations]
            ]
            blocks += [
                [self._to_image_coordinates(grid, level, origin) for grid in block]
                for block in ([fixed_grid], maps)
            ]
        return blocks, missing

    def _compute_fixed_features(self, level: int, pixels: Array, detail: Array) -> Array:
        """Return the colour ranks, the colours and the derivatives, (depth, rows, columns)."""
        colours = pyramid.crop_border(pixels, self.border - 1)
        derivatives = pyramid.compute_derivative_features(pixels, detail, self.border)
        planes = np.empty((2 * len(colours) + len(derivatives), *colours.shape[1:]), np.float32)
        ranks, log_colours, log_derivatives = np.split(planes, [len(colours), 2 * len(colours)])
        ranks[:] = pyramid.compute_quantile_ranks(colours, self.quantiles)
        pyramid.apply_signed_log(colours, log_colours)
        magnitudes = self.median_magnitudes[level]
        for plane, magnitude, out in zip(derivatives, magnitudes, log_derivatives, strict=True):
            pyramid.apply_signed_log(plane / magnitude, out)
        return planes

    def _to_image_coordinates(
        self, grid: FeatureGrid, level: int, origin: list[int]
    ) -> FeatureGrid:
        """Convert a grid's coordinates from pixels of its `level` to image pixels."""
        rows, columns = (
            start + (coordinates - self.border + 0.5) * 2**level - 0.5
            for start, coordinates in zip(origin, (grid.rows, grid.columns), strict=True)
        )
        return FeatureGrid(grid.values, rows, columns)

    def extract_samples(
        self, tile: ImageTile, coordinates: Array, n_orientations: int
    ) -> list[Array]:
        """Return each block of features at `coordinates`, as (orientations, pixels, depth)."""
        blocks, _ = self.compute_grids(tile, n_orientations)
        return [np.stack([grid.interpolate(*coordinates) for grid in block]) for block in blocks]


def _compute_oriented_maps(layers: Layers, texture: Array, orientation: Array) -> FeatureGrid:
    """Apply `layers` in one of `ORIENTATIONS`, and return the maps in the original one."""
    flip_axes, transpose = tuple(np.flatnonzero(orientation[:2]).tolist()), orientation[2]
    oriented = Orientation(*orientation).transform_image(texture)
    maps = FeatureMaps(as_image_groups(oriented[None]), layers, n_jobs=1)
    values, coordinates = maps.compute()[0].astype(np.float32, copy=False), list(maps.centers(0))
    if transpose:
        values, coordinates = values.swapaxes(0, 1), coordinates[::-1]
    for axis in flip_axes:
        coordinates[axis] = texture.shape[axis] - 1 - coordinates[axis][::-1]
    return FeatureGrid(np.flip(values, flip_axes), *coordinates)
