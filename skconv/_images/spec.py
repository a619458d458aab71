"""What the user states about images, what an image declares, and what a model was fitted on."""

import dataclasses
from typing import Any, NamedTuple, Self, TypedDict

from skconv._utils.validation import Pair

type Scaling = list[list[float]]  # the scale and the offset of each band

IDENTITY_SCALING = [1.0, 0.0]


class ReadOptions(TypedDict, total=False):
    """The arguments of `ImageFiles` that determine the pixels. A default value is left out."""

    size: Any
    channels: int
    dtype: Any
    bits: int
    bands: list[int]
    z: str
    axes: str
    nodata: float
    scaling: Scaling
    band_names: list[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageMetadata:
    """What one image declares. None and an empty tuple mean that it declares nothing."""

    size: Pair  # as stored; `transform`, `gcps` and `calibrated_pixel_size` refer to this grid
    bits: int | None = None  # per stored value; None if the image is not from a file
    band_names: list[str] | None = None  # of the channels, followed by the unselected bands
    has_file_band_order: bool = False  # the channels are all bands of a file, in their order
    channel_axes: str | None = None  # "C", "Z" or "T"; several have lengths, as in "Z=3, C=2"
    scaling: Scaling | None = None
    nodata: tuple[float, ...] = ()
    crs: Any = None
    transform: Any = None  # from (column, row) to (x, y) in `crs`
    gcps: tuple[Any, ...] = ()  # ground control points in `crs`, if there is no transform
    calibrated_pixel_size: float | None = None  # in metres, from a microscope

    def with_size(self, size: Pair) -> Self:
        """Return the metadata of the image after it is resized to `size`."""
        if size == self.size:
            return self
        row_step, column_step = self.size[0] / size[0], self.size[1] / size[1]
        transform, pixel_size = self.transform, self.calibrated_pixel_size
        return dataclasses.replace(
            self,
            size=size,
            transform=transform and transform @ transform.scale(column_step, row_step),
            gcps=tuple(
                type(point)(
                    point.row / row_step, point.col / column_step, point.x, point.y, point.z
                )
                for point in self.gcps
            ),
            calibrated_pixel_size=pixel_size and pixel_size * (row_step * column_step) ** 0.5,
        )


class ValueRange(NamedTuple):
    """The pixel values of the training images, without outliers."""

    low: float
    high: float
    dtype_max: float  # infinity for floats
    has_counts: bool  # whether an image of fractions would be in other units

    @property
    def max_magnitude(self) -> float:
        """The largest magnitude, or infinity for blank images, which show no units."""
        return max(-self.low, self.high) or float("inf")


@dataclasses.dataclass(frozen=True)
class ImageSpec:
    """The description of the training images, with which new images must be compatible."""

    options: ReadOptions
    value_range: ValueRange | None = None
    file_size: Pair | None = None  # the median size before resizing; None for arrays
    channel_axes: str | None = None
    pixel_size: tuple[float, float] | None = None  # minimum and maximum in metres, after resizing
    file_pixel_size: tuple[float, float] | None = None  # the same before resizing
    has_nominal_pixel_size: bool = False  # in map units, as format 2 measured it
    nodata: tuple[float, ...] = ()  # the most common declaration among the images
    is_nodata_shared: bool = False  # whether all images make that declaration
    band_tags: list[str] | None = None  # the parts of file names that identify band files

    def with_options(self, options: ReadOptions) -> Self:
        """Return the spec with other `options`. Those that describe the units are inherited."""
        names = {"channels", "dtype", "scaling", "band_names"}
        inherited: Any = {name: value for name, value in self.options.items() if name in names}
        return dataclasses.replace(self, options=inherited | options)

    def with_checks_disabled(self) -> Self:
        """Return a spec that converts declared units, and that any image is compatible with."""
        options: Any = {k: v for k, v in self.options.items() if k not in ("bands", "band_names")}
        return dataclasses.replace(
            self, options=options, value_range=None, channel_axes=None, pixel_size=None
        ).to_scene_spec()

    def to_scene_spec(self, downsampling: float = 1) -> Self:
        """Return the spec of an image of any size, whose sides shrink by `downsampling` later."""
        pixel_size: Any = self.pixel_size and tuple(s / downsampling for s in self.pixel_size)
        options: Any = {**self.options, "size": None}
        return dataclasses.replace(
            self, options=options, pixel_size=pixel_size, file_pixel_size=None
        )

    def to_state(self) -> dict[str, Any]:
        """Return the fields as plain values, for a stored model."""
        return {**vars(self), "value_range": self.value_range and self.value_range._asdict()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Invert `to_state`."""
        value_range = state["value_range"] and ValueRange(**state["value_range"])
        return cls(**{**state, "value_range": value_range})
