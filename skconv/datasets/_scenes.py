"""Open a scene, however it is given, as an `ImageSource` of one image."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from skconv._images.adapters import ArraySource
from skconv._images.array_metadata import get_axis_names
from skconv._images.axes import is_likely_channels_first
from skconv._images.estimator import find_input_step, get_image_spec
from skconv._images.inputs import as_image_view
from skconv._images.source import ImageSource
from skconv._images.spec import ImageSpec
from skconv._io.opening import read_header
from skconv.datasets._image_files import ImageFiles, open_files


def is_stack_of_inputs(metadata: Any, model: Any) -> bool:
    """Return whether `model` labels pixels, and takes the channels of one plane of this stack."""
    plane_count = getattr(metadata, "plane_count", 1)
    if plane_count == 1 or not hasattr(model, "build_segmenter"):
        return False
    return metadata.channel_count == plane_count * model.image_spec_.options["channels"]


def open_scene_files(model: Any, paths: Sequence[Any], **overrides: Any) -> ImageFiles:
    """Open the files of one image for `model`, at their own size. A stack keeps all its planes."""
    overrides["size"] = None
    if len(paths) == 1:
        options: Any = (get_image_spec(model) or ImageSpec({})).options | overrides
        options = {name: value for name, value in options.items() if value is not None}
        metadata = read_header((str(paths[0]),), options)
        if is_stack_of_inputs(metadata, model):  # the model checks the names in each plane
            overrides |= {"channels": metadata.channel_count, "band_names": None}
    return open_files(model, [paths], **overrides)


def open_scene(scene: Any, model: Any = None) -> ImageSource:
    """Open an array, a file, one file for each band, or an `ImageFiles` of one image.

    Files and arrays are laid out as the training images of `model` were, but keep their size and
    their dtype.
    """
    is_path = isinstance(scene, str | os.PathLike)
    is_list = isinstance(scene, list | tuple)
    if is_path or (is_list and all(isinstance(each, str | os.PathLike) for each in scene)):
        if model is None:
            return ImageFiles([scene])
        overrides = dict.fromkeys(["size", "dtype", "bits", "scaling", *["bands"] * is_list])
        return open_scene_files(model, scene if is_list else [scene], **overrides)
    if isinstance(scene, ImageFiles):
        if len(scene) != 1:
            raise ValueError(
                f"A scene is one image, but these ImageFiles hold {len(scene)}. Select one with "
                "images[[0]]. If they are its bands, pass ImageFiles([paths])."
            )
        return scene
    if not hasattr(scene, "shape") or not hasattr(scene, "dtype") or len(scene.shape) not in (2, 3):
        actual = np.shape(scene) if hasattr(scene, "dtype") else type(scene).__name__
        raise ValueError(
            "A scene must be an array of shape (height, width[, channels]), a path, or a list of "
            f"one file for each band; got {actual}."
        )
    channel_axis = None
    if len(scene.shape) == 3 and not get_axis_names(scene):
        channel_axis = getattr(find_input_step(model), "channel_axis", None)
    view = as_image_view(scene, None, channel_axis, is_single=True)
    channel_count = getattr(model and get_image_spec(model), "options", {}).get("channels")
    if not view.has_stated_axes and is_likely_channels_first(view.shape[1:], channel_count):
        raise ValueError(
            f"The scene has shape {scene.shape}, which looks like channels first. If so, pass "
            "scene.transpose(1, 2, 0). Or name its axes in their order, as in "
            "xarray.DataArray(scene, dims=('band', 'y', 'x'))."
        )
    if isinstance(view.data, ImageSource):
        return view.data
    return ArraySource.from_array(view.data, view.get_metadata(0))
