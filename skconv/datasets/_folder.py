"""Listing of the image files in a directory, in the same order on every system."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from skconv._io.formats import EXTENSIONS
from skconv._io.label_parsing import log_spelling_variants, logger, normalize_unicode
from skconv._utils.atomic_writes import PathLike
from skconv._utils.base import Array
from skconv._utils.validation import Pair
from skconv.datasets._image_files import ImageFiles

# Prefixes of hidden and system entries. @eaDir holds a Synology's thumbnails.
_HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_MASK_SUFFIX = re.compile(r"(?<=.)[-_. ]masks?([-_]\d+)?$", re.IGNORECASE)
_SPLIT_NAMES = {"train", "test", "val", "valid", "validation"}


def load_image_folder(
    path: PathLike, size: int | Pair | None = None, *, max_area: int | None = None
) -> tuple[ImageFiles, Array]:
    """Read a directory that holds one subdirectory of images for each class.

    Only the files' headers are read here. Sizes, formats, modes and depths may be mixed.

    Parameters
    ----------
    path : path-like
        The root directory. Each class directory is searched recursively.
    size : int or (int, int), default=None
        The height and width to which every image is resized, without cropping. None takes the
        median height and the median width.
    max_area : int, default=None
        If height times width would exceed this, both shrink in proportion.

    Returns
    -------
    images : ImageFiles
        A lazy array of shape (n, height, width, channels), sorted by class and file name.
    labels : ndarray of str, of shape (n,)
        The name of each image's class.
    """
    paths, labels = read_classes(path)
    return ImageFiles(paths, size=size, max_area=max_area), labels


def read_classes(folder: PathLike) -> tuple[list[Path], Array]:
    """List the images in a directory that holds one subdirectory for each class.

    Parameters
    ----------
    folder : path-like
        The root directory. Each class directory is searched recursively.

    Returns
    -------
    paths : list of pathlib.Path
        The image files, sorted.
    labels : ndarray of str, of shape (n,)
        The name of each image's class.
    """
    images = list_named_images(folder)
    for name, path in images:
        if "/" not in name:
            raise ValueError(
                f"{path} is not in a class directory. Move it into one, such as "
                f"{Path(folder, 'cat')}, pass the parent directory, or use a labels file."
            )
    paths = [path for _, path in images]
    labels = [name.partition("/")[0] for name, _ in images]
    _log_shared_stems(paths)
    _log_suspicious_classes(Path(folder), sorted(set(labels)))
    return paths, np.array(labels)


def _log_shared_stems(paths: list[Path]) -> None:
    """Log files that may be a mask or a copy of another, such as a.png or a_mask.png by a.jpg."""
    by_stem = {(path.parent, path.stem): path for path in reversed(paths)}
    pairs = [
        f"{path} beside {other.name}"
        for path in paths
        if (other := by_stem.get((path.parent, _MASK_SUFFIX.sub("", path.stem)), path)) != path
    ]
    if pairs:
        logger.warning(
            f"{len(pairs):,} file(s) are named like another image, such as {', '.join(pairs[:3])}. "
            "All count as images of their class. Move any masks or copies out of the directory."
        )


def _log_suspicious_classes(directory: Path, classes: list[str]) -> None:
    """Log the subdirectories that may be intended differently from how they are read."""
    log_spelling_variants(classes, "classes")
    names = {name.casefold().strip(): name for name in classes}
    if len(names.keys() & _SPLIT_NAMES) >= min(2, len(names)):
        logger.warning(
            f"The classes in {directory} are {', '.join(classes)}. If these are splits, pass one "
            "of those directories instead."
        )
    for key in names.keys() & {"unlabelled", "unlabeled"}:
        logger.warning(f"{names[key]!r} counts as a class. Otherwise move it out of {directory}.")
    subdirectories = {normalize_unicode(path.name) for path in directory.iterdir() if path.is_dir()}
    for name in sorted(subdirectories.difference(classes)):
        if not name.startswith(_HIDDEN):
            logger.warning(f"{directory / name} holds no image, so it is not a class.")


def find_images(*paths: PathLike) -> list[Path]:
    """Expand files and directories to a list of image files.

    Parameters
    ----------
    *paths : path-like
        A file is listed whatever its name. A directory is searched recursively for files with
        an image extension. Hidden files and all others are counted in one line of the log.

    Returns
    -------
    list of pathlib.Path
        In the order of `paths`, and sorted within each directory.
    """
    images: list[Path] = []
    ignored: Counter[str] = Counter()
    for path in map(Path, paths):
        images.extend([path] if path.is_file() else _walk_directory(path, ignored))
    if ignored:
        summary = ", ".join(f"{count} {suffix}" for suffix, count in ignored.most_common(8))
        logger.warning(
            "Ignored %d file(s) that are hidden or in other formats: %s", ignored.total(), summary
        )
    if not images:
        raise ValueError(
            f"There are no images in {', '.join(map(str, paths))}. The supported extensions are "
            f"{' '.join(sorted(EXTENSIONS))}."
        )
    return images


def list_named_images(directory: PathLike) -> list[tuple[str, Path]]:
    """Return (name, path) for each image. The name is a normalised, relative POSIX path."""
    if Path(directory).is_file():
        raise NotADirectoryError(f"{directory} is a file; expected a directory of images.")
    depth = len(Path(directory).parts)
    return [
        (normalize_unicode("/".join(path.parts[depth:])), path) for path in find_images(directory)
    ]


def _walk_directory(
    directory: Path, ignored: Counter[str], ancestors: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """Yield the images below `directory`, and count the other files in `ignored`."""
    real_path = directory.resolve()
    if real_path in ancestors:  # a cycle of symbolic links
        return
    entries = sorted(
        os.scandir(directory), key=lambda entry: (normalize_unicode(entry.name), entry.name)
    )
    for entry in entries:
        path = directory / entry.name
        if entry.name.startswith(_HIDDEN):
            file_count = sum(len(files) for _, _, files in os.walk(path)) if entry.is_dir() else 1
            ignored.update(["hidden"] * file_count)
        elif entry.is_dir():
            yield from _walk_directory(path, ignored, (*ancestors, real_path))
        elif path.suffix.lower() not in EXTENSIONS:
            ignored[path.suffix.lower() or "without extension"] += 1
        elif entry.is_file() or not path.exists():  # reading reports a broken link
            yield path
        else:
            raise ValueError(f"Cannot read {path}: it is not a regular file.")
