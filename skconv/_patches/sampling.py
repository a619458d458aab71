"""Sample random patches from any image source, with few reads."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.utils import check_random_state

from skconv._engine.engine import read_layer_input
from skconv._engine.geometry import find_masked_positions, split_range
from skconv._engine.layers import Shape, check_patch_fits
from skconv._engine.maps import FeatureMaps
from skconv._engine.schedule import CHUNK_FLOATS, Layers, compute_layer_shapes, find_source_window
from skconv._engine.workers import Workers
from skconv._images.inputs import as_image_groups, check_layout
from skconv._images.missing import check_finite
from skconv._images.view import ImageView, Window
from skconv._utils.base import Array, Seed
from skconv._utils.validation import Pair, as_pair, check_memory, check_nodata, check_number

# Patches come from sampling windows: whole images, or parts of large ones. The windows form a few
# contiguous blocks that are spread evenly over the dataset, so that few storage chunks are read and
# every class is represented.
MAX_WINDOW_SIZE = 512
N_STRATA = 64
MIN_WINDOWS = 512
MIN_PATCHES_PER_WINDOW = 25  # a large window gives one patch per 100 positions
MAX_INDEX_GAP = 4  # sampled images up to this many indices apart share one read
MAX_ROUNDS = 8  # of resampling to replace patches with missing pixels
N_UNIFORM_ROUNDS = 3  # later rounds move each patch to a valid position in its window

# The fit time is quadratic in the patch size, so n_patches="auto" samples fewer large patches.
AUTO_PATCH_COUNT_RANGE = 5_000, 100_000
AUTO_VALUE_BUDGET = 24_000_000


def sample_patches(
    X: Any,
    *,
    patch_size: int | Pair = 8,
    n_patches: int = 100_000,
    nodata: float | None = None,
    image_shape: tuple[int, ...] | None = None,
    channel_axis: int | None = None,
    random_state: Seed = None,
) -> Array:
    """Sample patches at random, with replacement, without building all windows.

    Parameters
    ----------
    X : images
        Anything that `ConvolutionalFeatures` takes.
    patch_size : int or (int, int), default=8
        The patches' height and width.
    n_patches : int, default=100_000
        The number of patches.
    nodata : float, default=None
        A fill value, NaN included, that no patch may contain.
    image_shape : tuple, default=None
        The shape of one image, for flat rows.
    channel_axis : int, default=None
        The axis of `X` that holds the channels, as for `ConvolutionalFeatures`.
    random_state : int, RandomState or None, default=None
        The same seed gives the same patches, for any type of source.

    Returns
    -------
    ndarray of shape (n_patches, height * width * channels)
        One patch per row, ordered (row, column, channel), with the values and the dtype of `X`.

    Examples
    --------
    >>> import numpy as np
    >>> from skconv import sample_patches
    >>> sample_patches(np.zeros((10, 32, 32, 3)), patch_size=5, n_patches=200).shape
    (200, 75)
    """
    check_nodata(nodata)
    maps, patch = X, as_pair(patch_size, "patch_size")
    if not isinstance(X, FeatureMaps):
        image_groups = as_image_groups(X, image_shape, channel_axis=channel_axis)
        check_layout(image_groups)
        maps = FeatureMaps(tuple(images.with_nodata(nodata) for images in image_groups))
    rng = check_random_state(random_state)
    return draw_patches(maps, patch, n_patches, nodata, rng).patches.reshape(n_patches, -1)


def count_patches(n_patches: Any, n_values: int) -> int:
    """Return `n_patches`; resolve "auto" for patches of `n_values` values each."""
    if isinstance(n_patches, str) and n_patches == "auto":
        return int(np.clip(AUTO_VALUE_BUDGET // n_values, *AUTO_PATCH_COUNT_RANGE))
    return n_patches


class PatchSample(NamedTuple):
    """Sampled patches, and an identifier of the sampling window that each came from."""

    patches: Array  # (count, height, width, channels)
    window_ids: Array


def draw_patches(
    maps: FeatureMaps, patch: Pair, count: int, nodata: float | None, rng: np.random.RandomState
) -> PatchSample:
    """Return `count` patches without missing pixels, in random order."""
    check_number(count, "n_patches", 1, integer=True)
    maps.map_item_shapes(lambda shape: check_patch_fits(patch, shape))
    shape = (count, *patch, maps.shape[3])
    check_memory(shape, np.float64, "Patches", "Lower n_patches or patch_size.")
    patches, output_indices = np.empty(shape, maps.dtype.newbyteorder("=")), rng.permutation(count)
    workers = maps.workers._replace(verbose=False)
    if not maps.layers and maps.image_groups[0].in_memory:  # processes do not speed up copying
        workers = Workers(workers.threads).limit_to_cycles(2 * patches.size)
    window_ids, window_count = np.empty(count, np.intp), 0
    filled_count, attempted_count, batch_size = 0, 0, count
    for attempt in range(MAX_ROUNDS):
        relocate = attempt >= N_UNIFORM_ROUNDS
        extract = functools.partial(_extract_patches, maps.layers, patch, nodata, relocate)
        tasks = (
            task.prepare_for_worker(maps.layers, workers)
            for task in _generate_tasks(maps, patch, batch_size, rng)
        )
        with workers.map(extract, tasks, 0) as results:
            if attempt:
                results = _limit_patch_count(count - filled_count, results, rng)
            for result in results:
                indices = output_indices[filled_count : filled_count + len(result.patches)]
                patches[indices] = result.patches
                window_ids[indices] = window_count + result.window_ids
                window_count += result.window_ids.max(initial=0) + 1
                filled_count += len(indices)
        if filled_count == count:
            return PatchSample(patches, window_ids)
        attempted_count += batch_size
        batch_size = min(
            math.ceil(1.2 * (count - filled_count) * attempted_count / (filled_count + 1)) + 16,
            4 * count + 4096,
        )
    if not filled_count:
        description = "missing pixels" if nodata is None else f"nodata={nodata}"
        raise ValueError(
            f"Found no {patch[0]}x{patch[1]} patch that is free of {description} in "
            f"{attempted_count:,} draws. Check nodata, drop channels that are always missing, or "
            "lower patch_size."
        )
    unfilled = output_indices[filled_count:]
    sources = rng.choice(output_indices[:filled_count], len(unfilled))
    patches[unfilled], window_ids[unfilled] = patches[sources], window_ids[sources]
    return PatchSample(patches, window_ids)


def _limit_patch_count(
    count: int, results: Iterator[PatchSample], rng: np.random.RandomState
) -> Iterator[PatchSample]:
    """Keep a random subset of at most `count` patches, so that early images are not favoured."""
    samples = list(results)
    ends = np.cumsum([len(sample.patches) for sample in samples])
    if ends[-1] <= count:
        return iter(samples)
    keep_masks = np.split(rng.permutation(ends[-1]) < count, ends[:-1])
    pairs = zip(samples, keep_masks, strict=True)
    return (PatchSample(each.patches[keep], each.window_ids[keep]) for each, keep in pairs)


@dataclasses.dataclass(frozen=True)
class _ReadTask:
    images: ImageView
    window: Window
    corners: Array  # (3, patches): image index, row and column, relative to the window

    def prepare_for_worker(self, layers: Layers, workers: Workers) -> _ReadTask:
        pixels = find_source_window(layers, self.images.shape[1:], self.window)
        return _ReadTask(workers.prepare_view(self.images, pixels), self.window, self.corners)


def _generate_tasks(
    maps: FeatureMaps, patch: Pair, count: int, rng: np.random.RandomState
) -> Iterator[_ReadTask]:
    """Choose sampling windows and `count` patch positions in them, and yield the read tasks."""
    get_windows = functools.cache(
        functools.partial(_split_into_sampling_windows, maps.layers, patch)
    )
    group_windows = [get_windows(images.shape[1:]) for images in maps.image_groups]
    # Window indices are consecutive across all images of all groups.
    starts = np.cumsum(
        [0, *(len(i) * len(b) for i, b in zip(maps.image_groups, group_windows, strict=True))]
    )
    patches_per_window = max(
        MIN_PATCHES_PER_WINDOW, math.prod(map(len, group_windows[0][0])) // 100
    )
    chosen = _sample_contiguous_blocks(
        int(starts[-1]), min(count, max(MIN_WINDOWS, count // patches_per_window)), rng
    )
    window_indices = np.repeat(
        chosen, rng.multinomial(count, np.full(len(chosen), 1 / len(chosen)))
    )
    fractions = rng.random_sample((2, count))  # of the window's height and width

    edges = itertools.pairwise(np.searchsorted(window_indices, starts))
    for images, windows, offset, (start, stop) in zip(
        maps.image_groups, group_windows, starts, edges, strict=False
    ):
        if start < stop:
            draws = window_indices[start:stop] - offset, fractions[:, start:stop]
            yield from _generate_group_tasks(maps.layers, patch, images, windows, *draws)


def _split_into_sampling_windows(layers: Layers, patch: Pair, shape: Shape) -> list[Window]:
    """Split the possible patch positions in one image's maps into sampling windows."""
    height, width, depth = compute_layer_shapes(layers, shape)[-1]
    max_size = max(*patch, min(MAX_WINDOW_SIZE, math.isqrt(CHUNK_FLOATS // depth)))
    lengths = height - patch[0] + 1, width - patch[1] + 1
    rows, columns = (split_range(range(length), math.ceil(length / max_size)) for length in lengths)
    return list(itertools.product(rows, columns))


def _generate_group_tasks(
    layers: Layers,
    patch: Pair,
    images: ImageView,
    windows: list[Window],
    window_indices: Array,
    fractions: Array,
) -> Iterator[_ReadTask]:
    """Yield the read tasks of one image group, given each patch's sorted window index."""
    shape = images.shape[1:]
    if len(windows) == 1:  # read neighbouring images together, up to one chunk
        images_per_read = max(
            1, CHUNK_FLOATS // max(map(math.prod, compute_layer_shapes(layers, shape)))
        )
        is_boundary = (np.diff(window_indices) > MAX_INDEX_GAP) | (
            np.diff(window_indices // images_per_read) > 0
        )
    else:
        is_boundary = np.diff(window_indices) > 0
    image_indices, local_indices = np.divmod(window_indices, len(windows))
    loaded_image = images[:0]
    for start, stop in itertools.pairwise(
        [0, *np.flatnonzero(is_boundary) + 1, len(window_indices)]
    ):
        view = images[image_indices[start] : image_indices[stop - 1] + 1]
        if len(windows) > 1 and not view.reads_windows:  # decode once for all windows
            view = loaded_image = (
                loaded_image if loaded_image.ranges == view.ranges else view.load_window()
            )
        rows, columns = windows[local_indices[start]]
        offsets = fractions[:, start:stop] * [[len(rows)], [len(columns)]]
        corners = np.vstack(
            [image_indices[start:stop] - image_indices[start], offsets.astype(np.intp)]
        )
        window = (
            range(rows.start, rows.stop + patch[0] - 1),
            range(columns.start, columns.stop + patch[1] - 1),
        )
        yield _ReadTask(view, window, corners)


def _sample_contiguous_blocks(total: int, count: int, rng: np.random.RandomState) -> Array:
    """Sample about `count` indices below `total`, as one contiguous block from each stratum."""
    if count >= total:
        return np.arange(total)
    strata = split_range(range(total), min(count, N_STRATA))
    length = min(-(-count // len(strata)), len(strata[0]))
    starts = [stratum.start + rng.randint(len(stratum) - length + 1) for stratum in strata]
    return np.add.outer(starts, np.arange(length)).ravel()


def _extract_patches(
    layers: Layers,
    patch: Pair,
    nodata: float | None,
    relocate: bool,
    task: _ReadTask,
) -> PatchSample:
    """Read the task's window, and return its patches that have no missing pixels.

    If `relocate` is true, move every patch to a valid position instead of dropping the invalid
    ones.
    """
    pixels, missing_mask = read_layer_input(layers, task.images, task.window, nodata, Workers())
    if not layers:  # layers validate their own input
        check_finite(pixels, missing_mask, task.images)

    def gather_patches(values: Array, corners: Array) -> Array:
        windows = sliding_window_view(values, (*patch, values.shape[3]), axis=(1, 2, 3))
        windows = windows[:, :, :, 0]
        if not windows[0, 0, 0, 0].flags.c_contiguous:
            return windows[*corners]
        # NumPy copies a patch row faster as one void item than as separate values.
        patch_rows = windows.reshape(*windows.shape[:4], -1).view(f"V{windows[0, 0, 0, 0].nbytes}")
        return patch_rows[..., 0][*corners].view(values.dtype).reshape(-1, *windows.shape[3:])

    corners = task.corners
    if missing_mask is not None:
        invalid_mask = find_masked_positions(missing_mask, patch, (1, 1))
        if relocate:
            valid_indices = np.flatnonzero(~invalid_mask)
            ranks = (
                np.ravel_multi_index(tuple(corners), invalid_mask.shape)
                * len(valid_indices)
                // invalid_mask.size
            )
            corners = np.array(
                np.unravel_index(
                    valid_indices[ranks] if len(valid_indices) else valid_indices,
                    invalid_mask.shape,
                )
            )
        else:
            corners = corners[:, ~invalid_mask[*corners]]
    return PatchSample(gather_patches(pixels, corners), corners[0])
