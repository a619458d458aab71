"""Split a stack of layers into tasks of bounded memory and time, and merge their results.

Small images are grouped into chunks. The map of a large image is split into partitions, whose
partial totals are merged. Partitions depend only on the image shape, and images are computed
independently, so the result does not depend on the workers.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from skconv._engine.geometry import Pooling, Segment, Values, split_into_segments, split_range
from skconv._engine.layers import Layer, Shape
from skconv._engine.workers import Workers
from skconv._images.view import ImageView, Window
from skconv._kernels.rules import RULES, Spans
from skconv._utils.base import Array
from skconv._utils.validation import Pair

type Layers = tuple[Layer, ...]

CHUNK_FLOATS = 2**22  # per chunk, input or output: 16 MB fit in a large cache
CHUNK_CYCLES = 1e9  # a third of a second, for prompt Ctrl-C and load balancing
CHUNK_POSITIONS = 2**20
PARTITION_POSITIONS = 2**16  # so that one megapixel can use many cores
PARTITION_CYCLES = 1e8  # below this, task overhead and partial tiles outweigh the parallelism
READ_BYTES = 2**26  # read at once from a compressed store
MAX_BATCH_MULTIPLIER = 32  # on a GPU; enough to amortise the Python overhead
GPU_COPIES = 32, 4  # worst-case copies of a chunk on the GPU: scratch, and per worker


def compute_layer_shapes(layers: Layers, shape: Shape) -> list[Shape]:
    """Return the shape of the input and of each layer's output."""
    shapes = [shape]
    for layer in layers:
        height, width, depth = layer.map_shape(shapes[-1])
        if layer.pooling:
            height, width = map(len, layer.pooling.compute_spans((height, width)))
            depth *= len(layer.pooling.statistics)
        shapes.append((height, width, depth))
    return shapes


def find_source_window(layers: Layers, shape: Shape, window: Window) -> Window:
    """Return the pixels of an image that `window` of the last layer's output depends on."""
    for layer, size in zip(layers[::-1], compute_layer_shapes(layers, shape)[-2::-1], strict=True):
        spans = (layer.pooling or Pooling()).compute_spans(layer.map_shape(size)[:2])
        rows, columns = (range(s[w[0], 0], s[w[-1], 1]) for s, w in zip(spans, window, strict=True))
        row_field, column_field = layer.find_receptive_fields(rows, columns, size)
        window = row_field.pixels, column_field.pixels
    return window


@dataclasses.dataclass(frozen=True)
class Task:
    """A chunk of images, and the partition of their last layer's maps to compute."""

    images: ImageView
    rows: Segment
    columns: Segment
    batch_size: int  # images to compute at a time
    is_whole_map: bool  # true if the map is not split, so that the pooled values are final
    output_buffer: Array | None  # output buffer for a thread, which saves a copy


def _estimate_partition_cost(
    layer: Layer, size: Shape, spans: tuple[Spans, Spans], partition: Pair
) -> tuple[float, float]:
    """Return the fraction of a chunk's budget that one partition of a map uses, and its cycles."""
    height, width, depth = layer.map_shape(size)
    positions = math.prod(partition)
    cycles, floats = layer.estimate_cycles_and_floats(partition, size[2])
    pooled = positions / (height * width) * depth * len(spans[0]) * len(spans[1])
    pooled *= len(RULES[layer.pooling.rule].neutral) if layer.pooling else 1
    fractions = (
        max(floats, pooled) / CHUNK_FLOATS,
        positions / CHUNK_POSITIONS,
        cycles / CHUNK_CYCLES,
    )
    return max(fractions), cycles + 2 * pooled


def _iter_split_counts(extent: list[int]) -> Iterator[tuple[list[int], Pair]]:
    """Yield increasing split counts per axis with their partition size, down to one position."""
    split_counts, partition = [1, 1], None
    while partition != (1, 1):
        partition = math.ceil(extent[0] / split_counts[0]), math.ceil(extent[1] / split_counts[1])
        yield split_counts.copy(), partition
        longer = int(partition[1] > partition[0])
        split_counts[longer] += 1 + split_counts[longer] // 8


def estimate_image_cycles(layers: Layers, shape: Shape) -> float:
    """Estimate the cycles that `layers` take for one whole image."""
    inputs = zip(layers, compute_layer_shapes(layers, shape), strict=False)
    return sum(
        layer.estimate_cycles_and_floats(layer.map_shape(size)[:2], size[2])[0]
        for layer, size in inputs
    )


def get_batch_multiplier(layers: Layers, n_workers: int) -> int:
    """Return the factor by which free GPU memory allows larger batches, or 1 on the CPU."""
    if not all(layer.on_gpu for layer in layers):
        return 1
    from skconv._cuda.copies import get_free_bytes

    needed = 4 * CHUNK_FLOATS * (GPU_COPIES[0] + GPU_COPIES[1] * n_workers)
    return max(1, min(MAX_BATCH_MULTIPLIER, get_free_bytes() // needed))


class Schedule:
    """The tasks of one image group: the product of its `chunks` and a map's `partitions`."""

    def __init__(self, layers: Layers, images: ImageView, window: Window, workers: Workers):
        self.layers, self.images = layers, images
        self.size = compute_layer_shapes(layers, images.shape[1:])[-2]  # of the last layer's input
        height, width, depth = layers[-1].map_shape(self.size)
        pooling, (rows, columns) = layers[-1].pooling or Pooling(), window
        spans = pooling.compute_spans((height, width))

        extent = [int(s[w[-1], 1] - s[w[0], 0]) for s, w in zip(spans, window, strict=True)]
        input_cycles = estimate_image_cycles(layers[:-1], images.shape[1:])
        for split_counts, partition in _iter_split_counts(extent):  # noqa: B007
            budget_fraction, cycles = _estimate_partition_cost(
                layers[-1], self.size, spans, partition
            )
            small = (
                math.prod(partition) <= PARTITION_POSITIONS
                or cycles + input_cycles <= PARTITION_CYCLES
            )
            if budget_fraction <= 1 and small:
                break
        axes = (
            split_into_segments(pooling, (height, width), i, window[i], split_counts[i])
            for i in (0, 1)
        )
        self.partitions = list(itertools.product(*axes))
        self.region_spans = [s[w.start : w.stop] for s, w in zip(spans, window, strict=True)]
        self.cycles = len(images) * (len(self.partitions) * cycles + input_cycles)

        # After a coarse pooler, the input of even a small partition can exceed a chunk's budget.
        input_chunks = max(input_cycles / (4 * CHUNK_CYCLES), images.image_bytes / READ_BYTES)
        self.has_large_input = (
            len(layers) > 1 and input_chunks * math.prod(partition) > height * width
        )

        self.batch_size = per_chunk = 1
        multiplier = get_batch_multiplier(layers, workers.size)
        if split_counts == [1, 1]:
            max_images = READ_BYTES // max(images.image_bytes, 4 * len(rows) * len(columns) * depth)
            self.batch_size = max(1, int(1 / (budget_fraction + input_cycles / CHUNK_CYCLES)))
            self.batch_size = max(self.batch_size, min(multiplier * self.batch_size, max_images))
            # Read each chunk of a compressed store once, not once per batch.
            per_chunk = max(self.batch_size, min(images.images_per_chunk, max_images))
        count = math.ceil(len(images) / per_chunk)
        worker_count = workers.limit_to_cycles(
            self.cycles / (multiplier if images.in_memory else 1)
        ).size
        count = math.ceil(count / worker_count) * worker_count  # a multiple, for load balancing
        self.chunks = split_range(range(len(images)), count)

    def __len__(self) -> int:
        return len(self.chunks) * len(self.partitions)

    def iter_tasks(self, workers: Workers, out: Array) -> Iterator[Task]:
        """Yield the tasks in the order in which `collect_results` writes them to `out`."""
        shape = self.images.shape[1:]
        is_whole_map = len(self.partitions) == 1
        layer = self.layers[-1]
        inplace = (
            is_whole_map
            and workers.backend is None
            and (layer.pooling or Pooling()).has_single_total
        )
        for chunk in self.chunks:
            part = self.images[chunk.start : chunk.stop]
            into = (
                out[chunk.start : chunk.stop] if inplace and len(part) <= self.batch_size else None
            )
            if not (is_whole_map or part.reads_windows):  # decode a file once for all partitions
                part = part.load_window()
            for rows, columns in self.partitions:
                worker_view = part
                if workers.size > 1:
                    row_field, column_field = layer.find_receptive_fields(
                        rows.positions, columns.positions, self.size
                    )
                    window = row_field.pixels, column_field.pixels
                    worker_view = workers.prepare_view(
                        part, find_source_window(self.layers[:-1], shape, window)
                    )
                yield Task(worker_view, rows, columns, self.batch_size, is_whole_map, into)

    def collect_results(self, results: Iterator[Any], out: Array) -> Array | None:
        """Write the tasks' `results` to `out`, and return the mask of missing regions or None."""
        missing = None
        for chunk in self.chunks:
            target = out[chunk.start : chunk.stop]
            target[:], chunk_missing = (
                next(results)
                if len(self.partitions) == 1
                else self._merge_partitions(results, target)
            )
            if chunk_missing is not None:
                missing = np.zeros(out.shape[:3], bool) if missing is None else missing
                missing[chunk.start : chunk.stop] = chunk_missing
        return missing

    def _merge_partitions(self, results: Iterator[Any], target: Array) -> Values:
        """Merge the totals of one image's partitions, in place in `target` if that is large."""
        pooling = self.layers[-1].pooling or Pooling()
        rule = RULES[pooling.rule]
        count, depth = len(rule.neutral), target.shape[3] // len(pooling.statistics)
        # With few regions, each sums many partitions, which would lose accuracy in float32.
        dtype = target.dtype if target.size > CHUNK_FLOATS else np.float64
        shape = *target.shape[:3], count * depth
        inplace = (shape, dtype) == (target.shape, target.dtype)
        totals = target if inplace else np.empty(shape, dtype, like=target)
        totals[:] = np.repeat(rule.neutral, depth)
        missing_counts = np.zeros(target.shape[:3], np.int64)
        for rows, columns in self.partitions:
            index = (slice(None), rows.regions, columns.regions)
            partial_totals, partial_counts = next(results)
            current = np.split(totals[index], count, axis=3)
            merged = rule.merge_totals(current, np.split(partial_totals, count, axis=3))
            for total, value in zip(current, merged, strict=True):
                total[:] = value
            if partial_counts is not None:
                missing_counts[index] += partial_counts
        areas = np.outer(*(np.diff(spans) for spans in self.region_spans))
        has_missing = missing_counts.any()
        for row in range(len(areas)):  # row by row, to keep temporary arrays small
            finished = pooling.finalize_totals(
                totals[:, row], missing_counts[:, row] if has_missing else None, areas[row]
            )
            target[:, row] = finished.values
        return Values(target, missing_counts == areas if has_missing else None)
