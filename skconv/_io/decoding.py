"""Decode one image into the size, channels, dtype and units that are requested."""

import contextlib
import dataclasses
import warnings
from typing import Any

import numpy as np

from skconv._images.compatibility import SKIP_CHECK, check_compatible, compute_unit_conversion
from skconv._images.missing import apply_mask
from skconv._images.source import Slices
from skconv._images.spec import IDENTITY_SCALING, ImageSpec
from skconv._images.values import exceeds_dtype
from skconv._io.conversion import convert_pixels, flatten_alpha
from skconv._io.formats import DISPLAY_DTYPES, FileMetadata, ImageFile, add_path_to_errors
from skconv._io.opening import ImagePaths, check_decoded_size, open_image
from skconv._utils.base import Array
from skconv._utils.errors import InputError, Parameter

_SCAN_PIXELS = 2**22  # decoded at a time, in search of one value above 12 bits


@dataclasses.dataclass(frozen=True)
class ImageDecoder:
    """Decodes files as `spec` states. With `model_spec`, it also prepares them for that model."""

    spec: ImageSpec
    dtype: np.dtype[Any]
    nodata: tuple[float, ...] = ()  # missing in every file
    default_nodata: tuple[float, ...] = ()  # missing in a file that declares no nodata value
    accepts_any_dtype: bool = False  # because the model checks the units itself
    model_spec: ImageSpec | None = None

    def apply_options(self, metadata: FileMetadata) -> FileMetadata:
        """Return `metadata` with the band names, scaling and nodata value that the user states."""
        options = self.spec.options
        names, scaling = options.get("band_names"), options.get("scaling", metadata.scaling)
        return dataclasses.replace(
            metadata,
            band_names=None if names == [] else metadata.band_names or names,
            has_file_band_order=metadata.has_file_band_order and names != [],
            scaling=scaling or None,
            nodata=(options["nodata"],) if "nodata" in options else metadata.nodata,
        )

    def check_convertible(self, metadata: FileMetadata) -> tuple[Any, Any]:
        """Reject a file that cannot be converted, and return the gain and bias of its values."""
        options, size = self.spec.options, self.spec.options["size"]
        visible_count, expected = metadata.channel_count - bool(metadata.alpha), options["channels"]
        is_convertible = visible_count == expected or (
            metadata.is_picture and {visible_count, expected} == {1, 3}
        )
        if metadata.channel_count != expected and not (is_convertible and expected in (1, 3)):
            raise InputError(
                f"it has {metadata.channel_count} channel(s) where {expected} are expected, and "
                "only grey and colour pictures convert to each other. Give every file the same "
                "bands, or select some with ",
                Parameter("bands"),
                ".",
            )
        check_compatible(self.spec, metadata, size)
        if self.model_spec:
            check_compatible(self.model_spec, self.apply_options(metadata), size)
        return self._compute_unit_conversion(metadata) or (self._compute_depth_gain(metadata), 0)

    def _compute_unit_conversion(self, metadata: FileMetadata) -> tuple[Array, Array] | None:
        scaling = self.spec.options.get("scaling")
        if scaling == [] or not (scaling or self.model_spec):
            return None
        if metadata.scaling is None:
            metadata = dataclasses.replace(metadata, scaling=scaling)
        return compute_unit_conversion(self.model_spec or self.spec, metadata, metadata.dtype)

    def _compute_depth_gain(self, metadata: FileMetadata) -> float:
        """Return the factor from the file's white to the requested white."""
        options = self.spec.options
        dtype, bits = np.dtype(options["dtype"]), self._white_bits
        is_scaled = any(pair != IDENTITY_SCALING for pair in metadata.scaling or ())
        is_castable = metadata.dtype.kind == "f" or options.get("z") == "mean" or is_scaled
        if not (
            metadata.dtype == dtype
            or (metadata.dtype in DISPLAY_DTYPES and dtype in DISPLAY_DTYPES)
            or (
                dtype.kind == "f"
                and (is_castable or self.accepts_any_dtype or "scaling" in options)
            )
        ):
            raise ValueError(
                f"it holds {metadata.dtype} where {dtype} is expected, and the two have no common "
                "scale. Save every file with the same dtype."
            )
        has_counts = metadata.bits == 16 or (metadata.bits > 8 and metadata.scaling)
        if metadata.dtype not in DISPLAY_DTYPES or (has_counts and 8 < (bits or 0) < 16):
            return 1
        if bits is None and metadata.bits <= 8:
            self._check_accepts_bytes(dtype)
            bits = 16 if dtype == np.uint16 else None
        return 1 if bits is None else (2**bits - 1) / (2**metadata.bits - 1)

    @property
    def _white_bits(self) -> int | None:
        """The depth whose largest value is white, or None for counts."""
        options = self.spec.options
        return options.get("bits") or (8 if options["dtype"] == "uint8" else None)

    def _check_accepts_bytes(self, dtype: np.dtype[Any]) -> None:
        """Reject an 8-bit file for a model of counts, after the conversion has hidden its dtype."""
        if not (self.model_spec and (value_range := self.model_spec.value_range)):
            return
        if dtype == np.uint16:  # 255 would become 65,535
            is_rejected = 2 * value_range.max_magnitude < value_range.dtype_max == 65535
        else:
            is_rejected = exceeds_dtype(value_range, np.dtype(np.uint8))
        if is_rejected:
            raise InputError(
                "it has 8 bits, and the model was fitted on counts, whose white is unknown. Use "
                "the original file, or scale it as the training images were. Otherwise set ",
                SKIP_CHECK,
                ".",
            )

    def decode_pixels(self, paths: ImagePaths, window: Slices | None) -> Array:
        """Return an image, or a window of the resized image, masked if any pixel is missing."""
        options = self.spec.options
        with contextlib.ExitStack() as exit_stack, add_path_to_errors(*paths):
            file = open_image(paths, exit_stack, options, self.nodata, self.default_nodata)
            metadata, size = file.metadata, options["size"]
            gain, bias = self.check_convertible(metadata)
            file_window = window if metadata.reads_windows and metadata.size == size else None
            if file_window:
                size = tuple(part.stop - part.start for part in file_window)
            check_decoded_size(metadata, size if file_window else metadata.size)
            pixels = file.decode_pixels(options["size"], file_window)
            if metadata.bits == 16 and metadata.dtype == np.uint16 and (bits := self._white_bits):
                _check_depth(pixels, bits, file, is_window=bool(file_window))
            if metadata.alpha and metadata.channel_count != options["channels"]:
                pixels = _remove_alpha(pixels, metadata)
                if np.ndim(gain):
                    gain, bias = gain[:-1], bias[:-1]
            dtype = self.dtype if np.ndim(gain) else np.dtype(options["dtype"])
            if np.ndim(gain) and dtype.kind != "f":
                self._check_converted_range(pixels, gain, bias)
            pixels = convert_pixels(pixels, (*size, options["channels"]), dtype, gain, bias)
            pixels = pixels.astype(self.dtype, copy=False)
        return pixels if window is None or file_window else pixels[window]

    def _check_converted_range(self, pixels: Array, gain: Array, bias: Array) -> None:
        """Report values that the integer `dtype` would clip. For a model, that is an error."""
        extremes = np.ma.stack([pixels.min(axis=(0, 1)), pixels.max(axis=(0, 1))])
        converted, limits = np.rint(extremes * gain + bias).compressed(), np.iinfo(self.dtype)
        if ((converted >= limits.min) & (converted <= limits.max)).all():
            return
        if self.model_spec:
            raise ValueError(
                f"its scale and offset give values from {converted.min():g} to {converted.max():g} "
                f"in the model's units, which {self.dtype} cannot hold. Give ImageFiles dtype=None."
            )
        warnings.warn(
            f"A declared scale or offset gives values that {self.dtype} cannot hold, so they are "
            "clipped. To keep them, give ImageFiles dtype=None.",
            stacklevel=1,
        )


def _remove_alpha(pixels: Array, metadata: FileMetadata) -> Array:
    values, last_band = np.asarray(pixels), metadata.channel_count - 1
    if metadata.alpha == "ambiguous" and (values[..., -1] % np.iinfo(values.dtype).max).any():
        raise InputError(
            f"its band {last_band} (counting from 0) is marked as opacity but may hold data, such "
            "as infrared, and the other images have no such band. Leave it out with ",
            Parameter("bands", list(range(last_band))),
            ", or give all files the same bands.",
        )
    blended = flatten_alpha(values, metadata.alpha == "premultiplied")
    return apply_mask(blended, np.ma.getmaskarray(pixels)[..., :-1])


def _find_max_count(pixels: Array) -> int:
    """Return the largest value other than 65,535, which may mark a dead pixel at any depth."""
    values = np.ma.filled(pixels, 0)
    return top if (top := values.max()) < 65_535 else values.max(where=values < top, initial=0)


def _check_depth(pixels: Array, bits: int, file: ImageFile, *, is_window: bool) -> None:
    """Reject a 16-bit file whose values contradict the depth that mixing it with `bits` assumes."""
    if 8 < bits < 16:  # it is taken to hold counts of `bits`, plus a camera's offset
        if (max_count := _find_max_count(pixels)) >= 2 ** (bits + 1):
            raise InputError(
                f"it holds values up to {max_count:,}, and is read among images of {bits} bits, "
                f"whose white is {2**bits - 1:,}. Save all files on one scale, or set ",
                Parameter("bits"),
                " to their real depth.",
            )
        return
    # It is taken to be white at 65,535. A dark image made from bytes holds only multiples of 257.
    if _find_max_count(pixels) >= 2**12 or not (np.ma.filled(pixels, 0) % 257).any():
        return
    height, width = size = file.metadata.size
    row_count = max(1, _SCAN_PIXELS // width)
    for top in range(0, height if is_window else 0, row_count):  # a dark window proves nothing
        strip = slice(top, min(top + row_count, height)), slice(0, width)
        if _find_max_count(file.decode_pixels(size, strip)) >= 2**12:
            return
    raise InputError(
        "it has 16 bits and uses at most 12, so it would be nearly black beside 8-bit images. If "
        "it is only dark, save it with 8 bits. If it holds 12-bit counts, scale it to the whole "
        "range of 8 or 16 bits, or train a new model with ",
        Parameter("bits", 12),
        ", which scales the 8-bit images up to 12 bits.",
    )
