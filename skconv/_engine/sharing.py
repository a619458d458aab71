"""Compute several stacks of layers together, so that their shared layers run once."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence

from skconv._engine.engine import compute_layers
from skconv._engine.geometry import Values, split_range
from skconv._engine.maps import FeatureMaps
from skconv._engine.schedule import (
    CHUNK_CYCLES,
    CHUNK_FLOATS,
    READ_BYTES,
    Layers,
    compute_layer_shapes,
    estimate_image_cycles,
    get_batch_multiplier,
)
from skconv._engine.workers import Workers
from skconv._images.inputs import pop_images
from skconv._images.view import ImageGroups, wrap_array

MAX_CACHED_FLOATS = 2**26  # per image; a larger map is recomputed in partitions


def compute_together(
    branches: Sequence[FeatureMaps],
) -> Generator[tuple[ImageGroups, list[Values]]]:
    """Yield each chunk of images with its values in every branch.

    The branches have the same images. Each branch's layers, except the last, are a prefix of the
    next branch's layers.
    """
    stacks = [branch.layers for branch in branches]
    return map_chunks(functools.partial(_compute_branches, stacks), branches[-1])


def map_chunks[T](
    job: Callable[[Workers, ImageGroups], T], deepest: FeatureMaps
) -> Generator[tuple[ImageGroups, T]]:
    """Yield each chunk of images with `job(inner_workers, chunk)`, computed by the workers.

    The chunks are sized for the layers of `deepest`, the most expensive maps that `job` computes.
    """
    cycles = sum(
        len(images) * estimate_image_cycles(deepest.layers, images.shape[1:])
        for images in deepest.image_groups
    )
    workers, inner_workers = deepest.workers.limit_to_cycles(cycles), Workers()
    chunks = list(_iter_chunks(deepest.layers, deepest.image_groups, workers.size))
    if len(chunks) == 1 or any(images.image_bytes > READ_BYTES for images in deepest.image_groups):
        workers, inner_workers = Workers(verbose=workers.verbose), workers._replace(verbose=False)
    tasks = (
        tuple(
            workers.prepare_view(images, images.whole) if workers.size > 1 else images
            for images in chunk
        )
        for chunk in chunks
    )
    compute_chunk = functools.partial(job, inner_workers)
    with workers.map(compute_chunk, tasks, len(chunks)) as results:
        yield from zip(chunks, results, strict=False)


def _iter_chunks(
    layers: Layers, image_groups: ImageGroups, n_workers: int
) -> Iterator[ImageGroups]:
    """Split `image_groups` into chunks whose maps fit in cache, balanced across the workers.

    Images of different sizes share a chunk if the first layer pools them to one size.
    """
    multiplier = get_batch_multiplier(layers, n_workers)
    for _, compatible in itertools.groupby(
        image_groups, lambda images: compute_layer_shapes(layers, images.shape[1:])[1]
    ):
        pending = deque(compatible)
        largest = max((images.shape[1:] for images in pending), key=math.prod)
        floats = max(map(math.prod, compute_layer_shapes(layers, largest)))
        budget_fraction = max(
            floats / CHUNK_FLOATS, estimate_image_cycles(layers, largest) / CHUNK_CYCLES
        )
        budget_fraction = min(
            budget_fraction, max(budget_fraction / multiplier, pending[0].image_bytes / READ_BYTES)
        )
        n = sum(map(len, pending))
        for part in split_range(range(n), math.ceil(n * budget_fraction / n_workers) * n_workers):
            yield pop_images(pending, len(part))


def _compute_branches(
    stacks: list[Layers], workers: Workers, image_groups: ImageGroups
) -> list[Values]:
    results, n_computed = [], 0  # `image_groups` hold the output of the first `n_computed` layers
    for layers in stacks:
        shared_layers = layers[n_computed:-1]
        if layers[-1].on_gpu:  # recomputing a layer is faster than downloading its maps
            image_groups = tuple(
                images.load_window() if images.image_bytes <= READ_BYTES else images
                for images in image_groups
            )
        elif (
            shared_layers
            and math.prod(compute_layer_shapes(shared_layers, image_groups[0].shape[1:])[-1])
            <= MAX_CACHED_FLOATS
        ):
            shared_maps = compute_layers(shared_layers, image_groups, workers).array
            image_groups = (wrap_array(shared_maps, *image_groups),)
            n_computed = len(layers) - 1
        results.append(compute_layers(layers[n_computed:], image_groups, workers))
    return results
