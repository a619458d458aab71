"""Join files that each hold one band into images, by a tag in their names."""

import re
from collections.abc import Sequence
from pathlib import Path

from skconv._io.label_parsing import logger, normalize_unicode

type BandPaths = tuple[Path, ...]  # the files of one image

_RESOLUTION = re.compile(r"(?:[_-]|\bR)(\d+)m(?![^\W_])")


def join_bands(paths: Sequence[Path], tags: Sequence[str] | None) -> list[BandPaths]:
    """Return the files of each image. Files whose names differ only in their tag are one image."""
    if not tags:
        return [(path,) for path in paths]
    images: dict[tuple[Path, str, str], dict[str, Path]] = {}
    untagged = []
    for path in paths:
        if (parts := _split_at_tag(path.name, tags)) is None:
            untagged.append(path)
        else:
            prefix, tag, suffix = parts
            images.setdefault((path.parent, prefix, suffix), {})[tag] = path
    if not images:
        raise ValueError(
            f"Expected one file for each band, with {', '.join(tags)} in the files' names, but "
            f"found names such as {paths[0].name}."
        )
    # Sentinel-2 puts each band's resolution in its name and its directory's.
    for key in sorted(images, key=lambda key: list(map(int, _RESOLUTION.findall(str(key))))):
        if len(images[key]) < len(tags):
            parent, prefix, suffix = (_RESOLUTION.sub("", str(part)) for part in key)
            bands = images.pop(key)
            merged_key = Path(parent), prefix, suffix
            images[merged_key] = bands | images.get(merged_key, {})
    if untagged:
        logger.warning(
            f"Ignored {len(untagged):,} file(s) that are none of the bands {', '.join(tags)}, "
            f"such as {untagged[0]}."
        )
    # A missing band keeps its expected path, so that only its own image fails.
    joined = [
        tuple(bands.get(tag, directory / (prefix + tag + suffix)) for tag in tags)
        for (directory, prefix, suffix), bands in images.items()
    ]
    order = {path: index for index, path in enumerate(paths)}
    return sorted(joined, key=lambda files: min(order.get(path, len(order)) for path in files))


def list_image_names(files: BandPaths, directory: Path, tags: Sequence[str] | None) -> list[str]:
    """Return the names by which a labels file or a mask may refer to an image in `directory`.

    They are those of its files, and the name without the tag: a/plot.tif for a/plot_B02.tif,
    and a for a/B02.tif.
    """
    names = [file.relative_to(directory) for file in files]
    if tags and (parts := _split_at_tag(names[0].stem, tags)):
        prefix, _, suffix = parts
        stem = (prefix.rstrip("_-. ") + suffix).strip("_-. ")
        if plain_stem := _RESOLUTION.sub("", stem):
            names.append(names[0].with_stem(plain_stem))
        names.append(names[0].with_stem(stem) if stem else names[0].parent)
    return [normalize_unicode(name.as_posix()) for name in names]


def _split_at_tag(name: str, tags: Sequence[str]) -> tuple[str, str, str] | None:
    """Split a name at its last tag. A tag is never part of a number, so B1 is not found in B11."""
    choices = "|".join(map(re.escape, sorted(tags, key=len, reverse=True)))
    boundary = r"(?:(?<!\d)|(?!\d))"
    matches = list(re.finditer(f"{boundary}(?:{choices}){boundary}", name))
    if not matches:
        return None
    return name[: matches[-1].start()], matches[-1][0], name[matches[-1].end() :]
