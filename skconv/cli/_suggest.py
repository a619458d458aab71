"""The command that selects the images to label."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from skconv import __version__
from skconv._feature_cache import FeatureCache, compute_file_keys
from skconv._heads import FeatureScaler
from skconv._io.gdal import iter_related_files
from skconv._prediction import copy_rows, iter_features, split_recipe
from skconv._saving import load, save
from skconv._utils.base import Array
from skconv._utils.composition import set_device
from skconv.cli._arguments import RECIPE_OPTIONS
from skconv.cli._features import learn_filters
from skconv.cli._labels import list_directory_images
from skconv.cli._output import check_output, is_interactive, print_message, print_warning
from skconv.cli._reading import FailureLog, open_model_images, open_unresized
from skconv.datasets._band_files import BandPaths
from skconv.datasets._suggestion_table import UNSUPPORTED_NAME, SuggestionTable
from skconv.labelling import suggest_samples
from skconv.reporting._html import write_sample_page

MIN_CACHED_FRACTION = 0.5  # of the images; with fewer, the cached filters do not represent them
_FEATURE_OPTIONS = (
    *RECIPE_OPTIONS,
    "bands",
    "nodata",
    "axes",
    "band_files",
    "z",
    "bits",
    "no_check",
)


def run_suggest(args: Namespace) -> None:
    """Add the most informative images to a labels file, and write a page that shows them."""
    files_by_path, paths_by_name = list_directory_images(args.directory, args.band_files)
    table = SuggestionTable(args.output, args.directory, paths_by_name, args.column)
    if args.output.suffix.lower() in (".html", ".cache"):
        raise ValueError(f"{args.output} is the name of another output. End it in .csv.")
    page_path = args.output.with_suffix(".html")
    table.read_labels(args.kind or "auto")  # reject another kind of file before the work starts
    check_output(args.output, args.output.suffix.lower(), [])
    check_output(page_path, ".html", [])
    files = []
    for path, band_paths in files_by_path.items():
        if UNSUPPORTED_NAME.search(path.relative_to(args.directory).as_posix()):
            print_warning(f"A labels file cannot name {str(path)!r}. Rename it to include it.")
        else:
            files.append(band_paths)

    cache, failures = FeatureCache(args.output.with_suffix(".cache")), FailureLog()
    X, paths = _get_features(files, cache, failures, args)
    suggested = _select_paths(X, paths, table, args)
    if suggested:
        table.append_rows(suggested)
    print_message(f"Added {len(suggested):,} image(s) to {args.output}")
    if len(suggested) < args.count:
        print_message("All other images are listed, unusable, or copies of listed ones.")

    model, usable = load(cache.model_path), set(paths)
    _, labels, rounds = table.read_cells()
    pending = {
        path: cell
        for path, cell in rounds.items()
        if cell.text and not labels[path].text and path in usable
    }
    samples = (
        (
            open_unresized(model, files_by_path[path], args)[0],
            f"Line {cell.line}",
            path.relative_to(args.directory).as_posix(),
        )
        for path, cell in pending.items()
    )
    write_sample_page(page_path, f"Images to label in {args.output.name}", samples)
    print_message(f"Saved {page_path}, which shows the {len(pending):,} image(s) to label")
    failures.raise_if_any(len(files))


def _get_features(
    files: list[BandPaths], cache: FeatureCache, failures: FailureLog, args: Namespace
) -> tuple[Array, list[Path]]:
    """Return the features of the usable images and their paths, and update the `cache`."""
    options = [__version__, *(getattr(args, name) for name in _FEATURE_OPTIONS)]
    keys = dict(zip(files, compute_file_keys(map(iter_related_files, files), options), strict=True))
    rows = cache.find_rows(np.array(list(keys.values())))
    cached_files = [paths for paths, row in zip(files, rows, strict=True) if row >= 0]
    new_files = [paths for paths, row in zip(files, rows, strict=True) if row < 0]
    if len(cached_files) < MIN_CACHED_FRACTION * len(files):
        model, images, new_files = learn_filters(files, failures, args)
        extractor, cached_files, rows = split_recipe(model)[0], [], rows[:0]
        cache.clear()
        save(extractor, cache.model_path)
    else:
        print_message(f"Reusing the features of {len(cached_files):,} of {len(files):,} images")
        set_device(extractor := load(cache.model_path), args.device)
        images = open_model_images(extractor, new_files, args)

    files = cached_files + new_files
    batches = iter_features(extractor, images, failures.add_failure, is_interactive())
    valid_mask = cache.write_features(
        np.array([keys[paths] for paths in files]), rows[rows >= 0], batches if new_files else ()
    )
    failures.warn_of_missing(images, valid_mask[len(cached_files) :], "are not suggested")
    if not len(indices := np.flatnonzero(valid_mask)):
        raise ValueError(f"No image in {args.directory} is usable.")
    X = cache.read_features() if valid_mask.all() else copy_rows(cache.read_features(), indices)
    if args.recipe not in (None, "tiles"):  # whose features are already whitened
        X = FeatureScaler().fit_transform(X)
    return X, [files[index][0] for index in indices]


def _select_paths(
    X: Array, paths: list[Path], table: SuggestionTable, args: Namespace
) -> list[Path]:
    """Return the `paths` to label next, none of which is in the table."""
    labelled, labels, pending = table.read_labels(args.kind or "auto")
    if labels is None:
        labelled = pending  # so that the new suggestions complement these
    elif excluded := set(pending):
        kept_rows = np.flatnonzero([path not in excluded for path in paths])
        if not len(kept_rows):
            return []
        X, paths = copy_rows(X, kept_rows), [paths[row] for row in kept_rows]
    rows = {path: row for row, path in enumerate(paths)}
    selected = suggest_samples(
        X,
        args.count,
        labelled_indices=[rows[path] for path in labelled if path in rows],
        labels=None if labels is None else labels[[path in rows for path in labelled]],
    )
    return [paths[row] for row in selected]
