"""Open image files: as the options state for a new model, and as a fitted model recorded."""

import contextlib
import dataclasses
import itertools
import math
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from skconv._images.compatibility import MAX_SIZE_RATIO
from skconv._images.estimator import find_input_step, get_image_spec
from skconv._images.spec import ImageSpec
from skconv._io.formats import UnreadableImageError
from skconv._prediction import add_name_to_error
from skconv._utils.base import Array
from skconv._utils.validation import as_pair
from skconv.cli._output import print_diagnostic, print_warning
from skconv.datasets import ImageFiles
from skconv.datasets._band_files import BandPaths
from skconv.datasets._image_files import open_files
from skconv.datasets._scenes import open_scene_files

LARGE_SHRINK_FACTOR = 3  # of each side; shrinking by more removes details of a few pixels


class FailureLog:
    """Reports each image that fails, so that a command can finish the others."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def add_failure(self, name: str, error: Exception) -> None:
        """Print the error of the image `name`."""
        self.names.add(name)
        print_diagnostic("error", add_name_to_error(name, error))

    def warn_of_missing(self, images: ImageFiles, valid_mask: Array, outcome: str) -> None:
        """Print the `outcome` for the images that have no features but did not fail."""
        valid_mask = np.logical_or(valid_mask, [path in self.names for path in images.paths])
        if not valid_mask.all():
            print_warning(
                f"{np.sum(~valid_mask):,} image(s) have too many missing pixels, and {outcome}. "
                f"The first is {images.paths[valid_mask.argmin()]}."
            )

    def raise_if_any(self, image_count: int) -> None:
        """End the command with an error if any of its images failed."""
        if self.names:
            summary = f"{len(self.names):,} of {image_count:,} images could not be used."
            raise ValueError(summary if image_count > 1 else "")


def set_band_tags(model: Any, tags: list[str] | None) -> None:
    """Store the tags of --band-files in the spec of the model's input step."""
    step = find_input_step(model)
    step.image_spec_ = dataclasses.replace(step.image_spec_, band_tags=tags)


def get_band_tags(model: Any) -> list[str] | None:
    """Return the stored tags. A model that was fitted in Python has none."""
    return getattr(get_image_spec(model), "band_tags", None)


def open_training_images(files: Sequence[BandPaths], args: Namespace) -> ImageFiles:
    """Open the images for a new model, at their median size."""
    options = {"z": args.z or "channels", "bits": args.bits, **get_overrides(args)}
    return ImageFiles(files, **options)


def find_unreadable(files: Sequence[BandPaths], args: Namespace) -> dict[BandPaths, Exception]:
    """Return the error of each training image that cannot be decoded, or is unlike the others."""
    errors: dict[BandPaths, Exception] = {}
    layouts: dict[tuple[int, str], list[BandPaths]] = {}
    for paths in files:
        try:
            image = open_training_images([paths], args)
            layouts.setdefault((image.shape[3], image.dtype.kind), []).append(paths)
        except (ValueError, OSError) as error:
            errors[paths] = error
    if not layouts:
        return errors
    form: Any = open_training_images(max(layouts.values(), key=len), args).form | {"size": None}
    for paths in itertools.chain(*layouts.values()):
        try:
            if not (image := ImageFiles([paths], **form)).reads_windows:
                image[0]
        except (ValueError, OSError) as error:
            errors[paths] = error
    return dict(sorted(errors.items()))


@contextlib.contextmanager
def list_all_unreadable(files: Sequence[BandPaths], args: Namespace) -> Iterator[None]:
    """Replace an error about one unreadable training image with one that lists them all."""
    try:
        yield
    except UnreadableImageError, OSError:
        if errors := find_unreadable(files, args):
            raise UnreadableImageError.from_errors(list(errors.values())) from None
        raise


def get_overrides(args: Namespace) -> dict[str, Any]:
    """Return the reading options that may differ from those of the training files."""
    options = {name: getattr(args, name, None) for name in ("bands", "nodata", "axes")}
    return {name: value for name, value in options.items() if value is not None}


def get_sized_spec(model: Any) -> ImageSpec:
    """Return the spec of a model of whole images, which must have one image size."""
    if not ((spec := get_image_spec(model)) and spec.options.get("size")):
        raise ValueError(
            "The model does not record one size for its images. State it before saving, as in "
            "model.image_form_ = {'size': (64, 64), 'channels': 3, 'dtype': 'uint8'}."
        )
    return spec


def open_model_images(model: Any, files: Sequence[BandPaths], args: Namespace) -> ImageFiles:
    """Open files for a model of whole images, and warn of those that shrink a lot."""
    spec = get_sized_spec(model)
    images = open_files(model, files, **get_overrides(args))
    training_size = spec.file_size or as_pair(spec.options["size"], "size")
    large_images = []
    for index, (path, *_) in enumerate(files):
        with contextlib.suppress(ValueError, OSError):  # decoding reports an unreadable file
            size = images.get_metadata(index).size
            if math.prod(size) >= LARGE_SHRINK_FACTOR**2 * math.prod(training_size):
                large_images.append((path, size))
    if large_images:
        (path, size), other_count = large_images[0], len(large_images) - 1
        print_warning(
            f"{path} is {format_size(size)}, and is shrunk because the training images were "
            f"{format_size(training_size)}"
            f"{f'. So are {other_count:,} more' * bool(other_count)}. For a "
            "prediction at each position of a large image, use 'skconv map'."
        )
    return images


def open_unresized(model: Any, files: BandPaths, args: Namespace) -> ImageFiles:
    """Open one image for a model, at its own size."""
    return open_scene_files(model, files, **get_overrides(args))


def describe_images(images: ImageFiles, file_size: Sequence[int]) -> str:
    """Return the size and the depth of `images`, and how they were resized from `file_size`."""
    _, *size, channel_count = images.shape
    text = f"Image size: {format_size(size)} (height x width), {channel_count} channel(s), "
    text += images.dtype.name
    if math.prod(file_size) >= LARGE_SHRINK_FACTOR**2 * math.prod(size):
        text += (
            f"\nThe images are shrunk a lot, from {format_size(file_size)}, so small details "
            "vanish. To keep them, choose a larger --image-size or cut the images into tiles."
        )
    elif size != list(file_size):
        text += f"; resized from {format_size(file_size)}"
    sizes = np.array([images.get_metadata(index).size for index in range(len(images))])
    ratios = sizes.max(axis=0) / sizes.min(axis=0)  # of heights, and of widths
    sizes = sizes[sizes[:, ratios.argmax()].argsort()]
    if (ratio := ratios.max()) >= MAX_SIZE_RATIO:
        text += (
            f"\nFiles of {format_size(sizes[0])} and of {format_size(sizes[-1])} are resized "
            f"alike, so an object may look {ratio:.1f} times as large in one as in another. If "
            "sizes matter and the files have one magnification, crop them to one size."
        )
    return text


def format_size(size: Sequence[int]) -> str:
    """Return a height and a width as --image-size takes them."""
    return f"{size[0]}x{size[1]}"
