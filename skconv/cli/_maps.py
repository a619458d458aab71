"""The command that writes maps of large images."""

from argparse import Namespace
from pathlib import Path

from skconv._mapping import write_map
from skconv._mapping.bands import MapBands
from skconv._mapping.raster import is_map
from skconv._segmentation import PixelClassifier
from skconv._utils.composition import get_fitted_steps
from skconv._utils.validation import as_pair
from skconv.cli._models import load_model
from skconv.cli._output import check_output, is_interactive, print_message, reject_options
from skconv.cli._reading import (
    FailureLog,
    format_size,
    get_band_tags,
    get_sized_spec,
    open_unresized,
)
from skconv.datasets import find_images
from skconv.datasets._band_files import BandPaths, join_bands


def run_map(args: Namespace) -> None:
    """Write a map of a large image: a prediction for each pixel, or for each window."""
    model = load_model(args, accepts_pixel_model=True)
    tags, failures = get_band_tags(model), FailureLog()
    scenes = _plan_maps(args, tags)
    options = {"all_classes": args.all_classes, "labels_only": args.labels_only}
    class_tags = MapBands(get_fitted_steps(model)[-1], **options).tags
    window = None
    if isinstance(model, PixelClassifier):
        reject_options(args, ["window", "stride"], "is not for a model that labels each pixel")
    else:
        spec = get_sized_spec(model)
        window = args.window or spec.file_size or as_pair(spec.options["size"], "size")
        print_message(
            f"Windows of {format_size(window)} pixels, "
            f"with a stride of {format_size(args.stride or window)}"
        )
    legend = {key.removeprefix("class_"): name for key, name in class_tags.items()}
    if any(code != name for code, name in legend.items()):
        print_message("Band 1 holds:", ", ".join(map(" = ".join, legend.items())))
    options |= {"window": window, "stride": args.stride}
    for output, files in scenes.items():
        if len(files) > 1 and not tags:  # a shell's wildcard puts B11 before B2
            print_message("Bands, in this order:", ", ".join(file.name for file in files))
        try:
            scene = open_unresized(model, files, args)
            write_map(model, scene, output, **options, verbose=is_interactive())
        except (ValueError, OSError) as error:
            if len(scenes) == 1:
                raise
            failures.add_failure(str(files[0]), error)
        else:
            print_message(f"Saved {output}")
    failures.raise_if_any(len(scenes))


def _plan_maps(args: Namespace, tags: list[str] | None) -> dict[Path, BandPaths]:
    """Return each map to write, with the files of its scene."""
    directories = [path for path in args.scene if path.is_dir()]
    if directories and len(args.scene) > 1:
        raise ValueError("Give one directory, one file, or one file for each band of a scene.")
    paths = find_images(*args.scene)
    inputs = [args.model, *paths]
    one_file_for_all_bands = not directories and len(paths) == 1
    images = [tuple(paths)]
    if directories or (tags and not one_file_for_all_bands):
        images = join_bands(paths, tags)
    if not directories and len(images) > 1:
        raise ValueError("These are the bands of several scenes. Give their directory instead.")
    is_tiff = args.output.suffix.lower() in (".tif", ".tiff")
    if not directories or (len(images) == 1 and is_tiff):
        _check_map(args.output, inputs)
        if not is_tiff:
            raise ValueError(f"The map of one scene is a TIFF file. End {args.output} in .tif.")
        return {args.output: images[0]}

    if is_tiff or args.output.is_file():
        raise ValueError(
            f"{directories[0]} holds {len(images):,} image(s), so -o must name a directory."
        )
    if args.output.resolve().is_relative_to(directories[0].resolve()):
        raise ValueError(
            f"The maps would lie among the images. Choose -o outside {directories[0]}."
        )
    scenes: dict[Path, BandPaths] = {}
    for files in images:
        output = args.output / files[0].relative_to(directories[0]).with_suffix(".tif")
        if scenes.setdefault(output, files) != files:
            raise ValueError(f"{scenes[output][0]} and {files[0]} would share a map. Rename one.")
    existing = {path.resolve() for path in inputs}
    for output in scenes:
        output.parent.mkdir(parents=True, exist_ok=True)
        _check_map(output, [output] if output.resolve() in existing else [])
    return scenes


def _check_map(output: Path, inputs: list[Path]) -> None:
    check_output(output, output.suffix.lower(), inputs)
    if output.is_file() and not is_map(output):  # a mask may have the name of its image
        raise ValueError(
            f"{output} is not a map, or holds labels that may have been corrected, and would be "
            "replaced. Choose another -o."
        )
