"""Apply a fitted model all over a scene, and write its predictions as a GeoTIFF."""

import contextlib
import math
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from skconv._engine.workers import Workers
from skconv._images.estimator import find_input_step, get_image_spec
from skconv._images.spec import ImageMetadata, ImageSpec
from skconv._images.validation import check_not_input, validate_images
from skconv._images.view import ImageView
from skconv._mapping.bands import MapBands
from skconv._mapping.raster import MapTiles, write_raster
from skconv._mapping.stacks import write_stack
from skconv._mapping.windows import WindowGrid, WindowModel, predict_windows, resolve_window_grid
from skconv._segmentation import PixelClassifier
from skconv._segmentation.segmenter import list_tiles
from skconv._utils.atomic_writes import PathLike
from skconv._utils.composition import get_fitted_steps
from skconv._utils.validation import Pair, as_pair
from skconv.datasets._planes import split_planes
from skconv.datasets._scenes import is_stack_of_inputs, open_scene


def write_map(
    model: Any,
    scene: Any,
    output: PathLike,
    *,
    window: int | Pair | None = None,
    stride: int | Pair | None = None,
    all_classes: bool = False,
    labels_only: bool = False,
    verbose: bool = False,
) -> None:
    """Predict all over a scene, one tile at a time, and write the map as a GeoTIFF.

    Band 1 is the prediction. Classes that are integers are written as they are. Other
    classes are written as 0, 1, 2 and so on, and the tags ``class_0``, ``class_1`` and so on name
    them. Band 2 is the probability of the predicted class, or an outlier detector's
    ``decision_function``. A regressor has a band for each target. A cell holds NaN if all the
    pixels under it are missing, or if too few are left in its window.

    The map has the scene's coordinates, if it has any. It appears only when it is complete, so a
    killed process leaves an existing map unchanged.

    Parameters
    ----------
    model : fitted estimator
        A `PixelClassifier`, which gives a cell for each pixel. Or a model of whole images, such as
        a recipe, which gives a cell for each window.
    scene : path, list of paths, array or ImageFiles
        One image: a file, a file for each band, or an array of (height, width[, channels]). Files
        are read as the model's training files were, but a list of files is itself the selection of
        bands. A TIFF stack whose planes each have the channels of a `PixelClassifier` is mapped
        plane by plane, into an OME-TIFF stack.
    output : str or path
        The file to write.
    window : int or (int, int), default=None
        For a model of whole images: the height and width of the part of the scene that gives one
        cell. None is the size of the training images, or of their files if those were resized. A
        window is resized to what the model was fitted on, and its cell lies at its centre.
    stride : int or (int, int), default=None
        Pixels from one window to the next, and so the size of a cell. None is `window`.
    all_classes : bool, default=False
        Whether to add a band for the probability of each class.
    labels_only : bool, default=False
        Whether to write only the class, as one integer band with a colour table and class names.
        Missing pixels hold its nodata value, usually 255. The file can serve as a mask.
    verbose : bool, default=False
        Whether to show a progress bar.
    """
    if not hasattr(model, "predict"):
        raise ValueError(f"model must be a fitted estimator that can predict; got {model!r}.")
    check_is_fitted(model)
    *steps, head = get_fitted_steps(model)
    bands, is_per_pixel = (
        MapBands(head, all_classes, labels_only),
        isinstance(head, PixelClassifier),
    )
    if is_per_pixel and (steps or window is not None or stride is not None):
        raise ValueError(
            "A PixelClassifier maps every pixel by itself. Give it without window, stride or "
            "earlier steps."
        )
    source: Any = open_scene(scene, model)
    image = ImageView.from_data(source, has_stated_axes=True)
    check_not_input(output, (image,))
    if is_stack_of_inputs(metadata := source.get_metadata(0), head):
        scene_spec = head.image_spec_.to_scene_spec()
        planes, _ = validate_images(head, split_planes(source), reset=False, spec=scene_spec)
        maps = (_predict_pixels(head, plane, bands, verbose) for plane in planes)
        write_stack(output, maps, bands, metadata.with_size(source.shape[1:3]))
        return
    spec = get_image_spec(model) or ImageSpec({})
    input_size = None if is_per_pixel else spec.options.get("size")
    input_size = input_size and as_pair(input_size, "size")
    if is_per_pixel:
        grid = WindowGrid((1, 1), (1, 1))
    else:
        default_window = spec.file_size or input_size
        grid = resolve_window_grid(default_window if window is None else window, stride, image)
    if input_step := find_input_step(model):
        # The scene is checked as one image, so that no dark or bright window is rejected.
        downsampling = math.sqrt(math.prod(grid.size) / math.prod(input_size or grid.size))
        scene_spec = spec.to_scene_spec(downsampling)
        (image,), _ = validate_images(input_step, image, reset=False, spec=scene_spec)
    if is_per_pixel:
        tiles = _predict_pixels(head, image, bands, verbose)
    else:
        tiles = predict_windows(WindowModel(steps, bands, image, input_size), grid, verbose)
    metadata = image.get_metadata(0).with_size(image.shape[1:3])
    with contextlib.closing(tiles):
        write_raster(output, tiles, bands, _build_profile(metadata, grid))


def _predict_pixels(
    model: PixelClassifier, image: ImageView, bands: MapBands, verbose: bool
) -> MapTiles:
    workers = Workers.from_n_jobs(model.n_jobs, verbose)
    with model.build_segmenter().predict_tiles(list_tiles([image]), workers) as predictions:
        for tile, (scores, missing) in predictions:
            values = bands.encode_classes(scores.argmax(axis=2), scores)
            values[missing] = bands.nodata
            yield tile.window, values


def _build_profile(scene: ImageMetadata, grid: WindowGrid) -> dict[str, Any]:
    """Return the size and the georeferencing of the map. A cell is centred on its window."""
    height, width = grid.count_cells(scene.size)
    profile = {"height": height, "width": width, "crs": scene.crs}
    (top, left), (row_step, column_step) = np.subtract(grid.size, grid.stride) / 2, grid.stride
    pixel_size = scene.calibrated_pixel_size
    profile["calibrated_cell_size"] = pixel_size and (
        pixel_size * row_step,
        pixel_size * column_step,
    )
    if transform := scene.transform:
        cell_to_pixel = transform.translation(left, top) @ transform.scale(column_step, row_step)
        profile["transform"] = transform @ cell_to_pixel
    elif scene.gcps:
        profile["gcps"] = [
            type(p)((p.row - top) / row_step, (p.col - left) / column_step, p.x, p.y, p.z)
            for p in scene.gcps
        ]
    return profile
