"""Compute a stack of layers on images: read each task's pixels, pad them, and apply the layer."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from skconv._engine.geometry import Pooling, Values, find_masked_positions, split_range
from skconv._engine.schedule import Layers, Schedule, Task, compute_layer_shapes, find_source_window
from skconv._engine.workers import Workers
from skconv._images.missing import check_finite, find_missing
from skconv._images.view import ImageView, Window
from skconv._kernels.rules import Regions
from skconv._utils.base import Array


def compute_layers(
    layers: Layers,
    image_groups: Sequence[ImageView],
    workers: Workers,
    window: Window | None = None,
    keep_on_device: bool = False,
) -> Values:
    """Return `window` of the last layer's output, or all of it if `window` is None.

    All `image_groups` must have the same output shape. If `keep_on_device` is true, the last layer
    runs on the GPU, and the values are a `DeviceArray` that is not copied to the host.
    """
    height, width, depth = compute_layer_shapes(layers, image_groups[0].shape[1:])[-1]
    window = window or (range(height), range(width))
    allocate: Any = np.empty
    if keep_on_device:
        from skconv._cuda.arrays import DeviceArray

        allocate, workers = DeviceArray.empty, Workers()
    out = allocate((sum(map(len, image_groups)), *map(len, window), depth), layers[-1].dtype)
    schedules = [Schedule(layers, images, window, workers) for images in image_groups]
    task_count, cycles = sum(map(len, schedules)), sum(schedule.cycles for schedule in schedules)
    inner_workers = Workers()
    if task_count == 1:  # use the workers for earlier layers and for filter blocks
        workers, inner_workers = inner_workers, workers
    elif any(schedule.has_large_input for schedule in schedules):
        inner_workers = workers._replace(verbose=False)  # show only the outer progress bar
        workers = Workers(verbose=workers.verbose)
    else:
        workers = workers.limit_to_cycles(cycles)
    offsets = itertools.accumulate(map(len, image_groups), initial=0)
    slices = itertools.starmap(slice, itertools.pairwise(offsets))
    schedule_slices = list(zip(schedules, slices, strict=True))
    tasks = itertools.chain.from_iterable(
        schedule.iter_tasks(workers, out[image_slice]) for schedule, image_slice in schedule_slices
    )
    run_task = functools.partial(_run_task, layers, inner_workers, keep_on_device)
    with workers.map(run_task, tasks, task_count) as results:
        missing = None
        for schedule, image_slice in schedule_slices:
            if (group_missing := schedule.collect_results(results, out[image_slice])) is not None:
                missing = np.zeros(out.shape[:3], bool) if missing is None else missing
                missing[image_slice] = group_missing
    return Values(out, missing)


def _run_task(
    layers: Layers, inner_workers: Workers, keep_on_device: bool, task: Task
) -> tuple[Array, Array | None]:
    """Return the `Values` of a whole map, or a partition's totals and missing position counts."""
    layer, images = layers[-1], task.images
    size, pooling = compute_layer_shapes(layers, images.shape[1:])[-2], layer.pooling or Pooling()
    row_field, column_field = layer.find_receptive_fields(
        task.rows.positions, task.columns.positions, size
    )
    window = row_field.pixels, column_field.pixels
    areas = task.rows.lengths[:, None] * task.columns.lengths
    regions = Regions(task.rows.overlaps, task.columns.overlaps, pooling.rule, areas)
    batches = split_range(range(len(images)), -(-len(images) // task.batch_size))
    if len(batches) > 1:
        images = images.load_window(find_source_window(layers[:-1], images.shape[1:], window))

    def pad_window(pixels: Array) -> Array:
        if any(row_field.reflected + column_field.reflected):
            pixels = np.pad(
                pixels, ((0, 0), row_field.reflected, column_field.reflected, (0, 0)), "reflect"
            )
        return pixels[:, row_field.crop, column_field.crop]

    def compute_batch(batch_images: ImageView) -> tuple[Array, Array | None]:
        pixels, missing = read_layer_input(
            layers[:-1], batch_images, window, layer.nodata, inner_workers, layer.on_gpu
        )
        padded_missing = missing_positions = missing_counts = None
        if missing is not None:
            padded_missing = pad_window(missing)
            missing_positions = find_masked_positions(padded_missing, layer.patch, layer.stride)
            missing_counts = _count_per_region(missing_positions, regions)
        batch_regions = regions._replace(
            missing=missing_positions if pooling.skips_missing else None,
            output_buffer=task.output_buffer,
        )
        try:
            totals: Any = layer.apply(
                pad_window(pixels), padded_missing, batch_regions, inner_workers.threads
            )
        except ValueError:  # the kernel detects NaN but does not report the image index
            check_finite(np.asarray(pixels), missing, batch_images)
            raise
        if task.is_whole_map:
            totals, missing_counts = pooling.finalize_totals(totals, missing_counts, areas)
        if layer.on_gpu and not keep_on_device:
            totals = totals.copy_to_host(task.output_buffer)
        return totals, missing_counts

    results = [compute_batch(images[batch.start : batch.stop]) for batch in batches]
    return results[0] if len(results) == 1 else concatenate_batches(results)


def _count_per_region(positions: Array, regions: Regions) -> Array:
    """Return the number of true `positions` in each region."""
    from skconv._kernels.regions import pool_regions

    sums = regions._replace(rule="mean", areas=np.ones_like(regions.areas))
    return pool_regions(positions[..., None].astype(np.float64), sums)[..., 0].astype(np.int64)


def concatenate_batches(parts: Sequence[tuple[Array, Array | None]]) -> Values:
    """Concatenate the (values, missing mask) pairs of several batches."""
    values = np.concatenate([batch for batch, _ in parts])
    if all(missing is None for _, missing in parts):
        return Values(values)
    masks = [np.zeros(batch.shape[:-1], bool) if mask is None else mask for batch, mask in parts]
    return Values(values, np.concatenate(masks))


def read_layer_input(
    layers: Layers,
    images: ImageView,
    window: Window,
    nodata: float | None,
    workers: Workers,
    for_gpu: bool = False,
) -> tuple[Array, Array | None]:
    """Return `window` of the output of `layers` for `images`, and its missing mask or None."""
    if layers:
        values, missing = compute_layers(
            layers, [images], workers, window, for_gpu and layers[-1].on_gpu
        )
        return values, None if missing is None else missing[..., None]
    return find_missing(images.read(window), nodata)
