"""Build a recipe from the options, and load, save or export a model."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from skconv import recipes
from skconv._export import to_onnx
from skconv._images.estimator import find_input_step
from skconv._saving import load, save
from skconv._segmentation import PixelClassifier
from skconv._utils.composition import set_check_values, set_device
from skconv._utils.validation import as_pair
from skconv.cli._output import check_output, print_message
from skconv.cli._reading import get_sized_spec, set_band_tags


def build_recipe(name: str, args: Namespace) -> Pipeline:
    """Return the unfitted recipe `name`, with the options in `args`."""
    options: dict[str, Any] = {"nodata": args.nodata, "random_state": 0}
    if args.filters:
        options["n_filters"] = args.filters
    if args.symmetry:  # each recipe has its own default
        options["symmetry"] = None if args.symmetry == "none" else args.symmetry
    recipe = getattr(recipes, name)(**options)
    set_check_values(recipe, not args.no_check)
    set_device(recipe, args.device)
    return recipe


def save_model(model: Any, path: Path, args: Namespace) -> None:
    """Save a new model with its --band-files, and without --no-check."""
    set_check_values(model, True)
    set_band_tags(model, args.band_files)
    save(model, path)
    print_message(f"Saved {path}")


def load_model(
    args: Namespace, *, needs_head: bool = True, accepts_pixel_model: bool = False
) -> Any:
    """Return the fitted pipeline in the model's file, or a pixel classifier if that is accepted."""
    path = args.model
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Give the model file first.")
    model = load(path, trusted=args.trust)
    model = getattr(model, "best_estimator_", model)
    if isinstance(model, PixelClassifier):
        if not accepts_pixel_model:
            raise ValueError(
                f"{path} gives a class for each pixel, and this command is for models of whole "
                "images. Apply it with 'skconv map MODEL IMAGE -o MAP.tif', or measure it with "
                "'skconv score MODEL DIR --masks DIR'."
            )
        if args.device == "cuda":
            raise ValueError(f"{path} gives a class for each pixel, which runs on the CPU alone.")
    elif not isinstance(model, Pipeline):
        raise ValueError(f"{path} holds a {type(model).__name__}. Save a fitted Pipeline.")
    if needs_head and not hasattr(model, "predict"):
        raise ValueError(f"{path} gives only features: it ends in no classifier or regressor.")
    check_is_fitted(model, msg=f"The model in {path} is not fitted.".replace("%", "%%"))
    set_device(model, getattr(args, "device", "cpu"))
    if getattr(args, "no_check", False):
        set_check_values(model, False)
    return model


def run_export(args: Namespace) -> None:
    """Convert a model to ONNX, to run it without Python."""
    model = load_model(args, needs_head=False)
    check_output(args.output, ".onnx", [args.model])
    form = get_sized_spec(model).options
    shape = (*as_pair(form["size"], "size"), form["channels"])
    if getattr(find_input_step(model), "channel_axis", None) in (1, -3):
        shape = shape[2], shape[0], shape[1]
    dtype = form.get("dtype") or "float32"
    to_onnx(model, shape, args.output, dtype=dtype)
    lengths = ", ".join(map(str, shape))
    print_message(f"Saved {args.output}, which takes {dtype} images of shape (n, {lengths})")
