"""Match mask files to their images by name."""

import functools
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from skconv.datasets._band_files import BandPaths, join_bands, list_image_names
from skconv.datasets._folder import find_images


def pair_masks(
    image_root: Path, mask_root: Path, tags: Sequence[str] | None
) -> dict[BandPaths, Path | None]:
    """Return each image's mask, which has the image's name and an optional suffix like "_mask"."""
    mask_paths = find_images(mask_root)
    resolved = {path.resolve() for path in mask_paths}  # `mask_root` may be inside `image_root`
    paths = [path for path in find_images(image_root) if path.resolve() not in resolved]
    if not paths:
        raise ValueError(f"{image_root} holds only the masks. Put the images in another directory.")
    pairs: dict[BandPaths, Path | None] = dict.fromkeys(join_bands(paths, tags))
    if mask_root.is_file() and len(pairs) == 1:
        return dict.fromkeys(pairs, mask_root)

    images_by_stem: dict[str, list[BandPaths]] = {}
    for files in pairs:
        for stem in _list_stems(files, image_root, tags):
            images_by_stem.setdefault(stem, []).append(files)
    is_shared = functools.cache(lambda suffix: all(suffix in mask.stem for mask in mask_paths))
    for mask in mask_paths:
        (stem,) = _list_stems((mask,), mask_root, None)
        # A suffix consists of letters, so a_2 is not the mask of a. Neither is a_B, unless all
        # masks have that suffix.
        while stem not in images_by_stem and (suffix := re.search(r"[-_. ]+[^\W\d_]+$", stem)):
            if not suffix[0][-2].isalpha() and not is_shared(suffix[0]):
                break
            stem = stem[: suffix.start()]
        matches = images_by_stem.get(stem, [])
        if len(matches) != 1:
            raise ValueError(
                f"The mask {mask} matches {len(matches) or 'no'} images in {image_root}. Give each "
                "mask the name of one image, as in cell.png or cell_mask.png for cell.tif."
            )
        if other := pairs[matches[0]]:
            raise ValueError(f"{other} and {mask} are both masks of {matches[0][0]}. Keep one.")
        pairs[matches[0]] = mask
    return pairs


def _list_stems(files: BandPaths, root: Path, tags: Sequence[str] | None) -> set[str]:
    names = list_image_names(files, root.parent if root.is_file() else root, tags)
    return {posixpath.splitext(name)[0].removesuffix(".ome") for name in names}
