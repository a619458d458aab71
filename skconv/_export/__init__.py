"""Export fitted pipelines to ONNX."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from sklearn.base import is_classifier, is_outlier_detector, is_regressor
from sklearn.utils.validation import check_is_fitted

from skconv._export.graph import Graph
from skconv._export.heads import convert_head
from skconv._export.steps import StepOutput, convert_steps
from skconv._images.axes import CHANNELS_LAST
from skconv._segmentation import PixelClassifier
from skconv._streaming import validate_model_input
from skconv._utils.atomic_writes import PathLike, open_atomic
from skconv._utils.composition import get_fitted_steps
from skconv._utils.validation import check_number


def to_onnx(
    model: Any, example: Any, path: PathLike | None = None, *, dtype: DTypeLike | None = None
) -> Any:
    """Export a fitted pipeline to ONNX, for any number of images of one shape.

    The graph's input is "images", with the layout and the units that `model` takes. Its outputs
    are "label" and "probabilities" for a classifier ("scores" if it has no probabilities),
    "value" for a regressor, "label" and "scores" for a `NoveltyDetector`, and "features" for a
    transformer.

    Parameters
    ----------
    model : fitted estimator
        A recipe, or a pipeline of foldable convolutions, poolers, `TileFeatures`, `LayerFeatures`,
        `InvariantFeatures`, ``FeatureUnion``, scalers, ``PCA`` and a linear model. Its parts may
        be frozen. A fitted search is exported as its best model.
    example : images or tuple of int
        Some images as `model` takes them, or the shape of one, such as ``(64, 64, 3)``.
    path : str or path, default=None
        A file to write the graph to.
    dtype : dtype, default=None
        The input's type. None is that of `example`, or float32 for a shape.

    Returns
    -------
    onnx.ModelProto

    Raises
    ------
    ValueError
        If a step cannot be exported exactly. The message names it.

    Examples
    --------
    >>> import numpy as np
    >>> from skconv import MeanPooler, to_onnx
    >>> images = np.zeros((2, 8, 8, 3), np.uint8)
    >>> [output.name for output in to_onnx(MeanPooler(4).fit(images), images).graph.output]
    ['features']
    """
    check_is_fitted(model)
    steps = get_fitted_steps(model)
    if any(isinstance(step, PixelClassifier) for step in steps):
        raise ValueError(
            "A PixelClassifier cannot be exported to ONNX. Store it with skconv.save, and apply it "
            "with predict or write_map."
        )
    shape, axes, example_dtype = _get_input_layout(example, steps[0] if steps else None)
    graph = Graph(shape, np.dtype(example_dtype if dtype is None else dtype).newbyteorder("="))
    images = StepOutput(graph.input, shape)
    if axes != CHANNELS_LAST:
        images = StepOutput(
            graph.input.transpose(*axes), tuple(shape[axis - 1] for axis in axes[1:])
        )
    with warnings.catch_warnings():  # the graph's columns have no feature names
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        head_checks = is_classifier, is_regressor, is_outlier_detector
        if steps and any(is_head(steps[-1]) for is_head in head_checks):
            outputs = convert_head(steps[-1], convert_steps(steps[:-1], images))
        else:
            outputs = {"features": convert_steps(steps, images)}
    exported = graph.build_model({name: (x.tensor, x.shape) for name, x in outputs.items()})
    if path is not None:
        with open_atomic(path) as file:
            file.write(exported.SerializeToString())
    return exported


def _get_input_layout(
    example: Any, input_step: Any
) -> tuple[tuple[int, ...], tuple[int, ...], Any]:
    """Return one image's shape in the user's layout, the axis permutation, and the dtype."""
    if isinstance(example, tuple | list) and not any(map(np.ndim, example)):
        for length in example:
            check_number(length, "Each length of one image's shape", 1, integer=True)
        if len(example) not in (1, 2, 3):
            raise ValueError(f"Expected the shape of one image, such as (64, 64, 3): {example}.")
        if len(example) < 3:
            return tuple(map(int, example)), CHANNELS_LAST, np.float32
        example = np.broadcast_to(np.float32(0), (1, *example))
    images, *other_groups = validate_model_input(input_step, example)
    if other_groups:
        raise ValueError("example has images of different shapes, but a graph takes one shape.")
    return images.input_shape[1:], images.input_axes, images.dtype
