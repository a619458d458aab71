"""Find the rows that must be held out together: near duplicates, and user-defined groups.

Near duplicates are a single-linkage cluster whose longest link is clearly shorter than the gap to
all other rows. The search runs on the distinct rows, sorted by value, so the result depends
neither on the row order nor on exact duplicates.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from scipy.cluster.hierarchy import linkage
from scipy.linalg import solve_triangular
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform

from skconv._heads.batches import compute_column_moments, compute_mean_variance, map_batches
from skconv._heads.checks import check_no_missing
from skconv._utils.base import Array
from skconv._utils.threads import count_free_cores, limit_blas_threads, map_in_threads

VARIANCE_FLOOR = 1e-3  # relative to the mean column variance
# Stored reference sets depend on this value.
SKETCH_COLUMNS = 509  # distances have 3% error; a prime does not align with pooling regions
DAMPED_AXES = 4  # leading principal axes; damping more would amplify noise
MIN_DAMPING_FRACTION = 3e-3  # of the total variance
GAP_RATIO = 0.8  # longest link / gap; accepts duplicates shifted by a tenth of their side
STRICT_GAP_RATIO = 0.4  # with user groups, where one false link would merge two whole groups
SMALL_CLUSTER_ROWS = 10
LARGE_CLUSTER_FRACTION = 0.25  # of a class, or twice that for a small cluster
LARGE_CLUSTER_GAP_RATIO = 0.6  # stricter, since a large cluster may be a subclass
MAX_CLASS_FRACTION = 0.8  # in one group; holding out more leaves too few training rows
LEAF_ROWS = 2048  # maximum size of a subset whose pairwise distances are computed
SPLIT_FRACTION = 0.55  # of the rows per side; the overlap keeps most duplicates together
MAX_ROWS_PER_COLUMN = 200  # with more, a linear model cannot memorise individual rows


class Grouping(NamedTuple):
    """Integer codes for each row, independent of the row order."""

    group: Array  # consecutive from 0
    duplicate_group: Array  # shared by near duplicates, regardless of user groups
    distinct_index: Array  # shared by equal rows


def find_groups(
    X: Array, *, labels: ArrayLike | None = None, groups: ArrayLike | None = None
) -> Array:
    """Return the group of each row of the features `X`, numbered from 0.

    Near duplicates share a group, and so do rows with the same value in `groups`. With class
    `labels`, a compact class is not mistaken for duplicates of one image. `X` need not be
    standardised, and may be memory-mapped.
    """
    weight = np.ones(len(X))
    classes = np.zeros(len(X), int) if labels is None else as_codes(labels, "labels", len(X))
    user_groups = None if groups is None else as_codes(groups, "groups", len(X))
    _, mean, variance = compute_column_moments(X, weight)
    return group_rows(compute_sketch(X, mean, variance), classes, user_groups).group


def rank_rarest_classes(group: Array, classes: Array) -> Array:
    """Return the rank of each group's rarest class, which stratifies the folds."""
    rank = np.argsort(np.argsort(np.bincount(classes), kind="stable"))
    rarest = np.full(group.max() + 1, len(rank))
    np.minimum.at(rarest, group, rank[classes])
    return rarest


def as_codes(values: ArrayLike, name: str, count: int) -> Array:
    """Encode `values`, which must have length `count`, as integers from 0."""
    check_no_missing(values, name)
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if array.shape != (count,):
        raise ValueError(f"{name} must have one value for each of {count} rows; got {array.shape}.")
    try:
        return np.unique(array, return_inverse=True)[1]
    except TypeError as error:
        raise ValueError(f"{name} must be all strings or all numbers: {error}.") from error


def compute_sketch(X: Array, mean: Array, variance: Array) -> Array:
    """Return a random projection that preserves the distances of the standardised rows."""
    floor = VARIANCE_FLOOR * compute_mean_variance(variance) or 1
    factors = make_projection_signs(X.shape[1]) / np.sqrt(variance + floor)
    sketch = np.empty((len(X), min(X.shape[1], SKETCH_COLUMNS)), np.float32)

    def project_batch(rows: Array, row_index: slice) -> None:
        sketch[row_index] = project_rows(rows, mean, factors)

    list(map_batches(project_batch, X))
    return sketch


def make_projection_signs(column_count: int) -> Array:
    """Return a fixed pseudorandom sign for each column."""
    return np.random.default_rng(0).choice([-1, 1], column_count)


def project_rows(rows: Array, mean: Array, factors: Array) -> Array:
    """Return ``(rows - mean) * factors``, with column j added to column ``j % SKETCH_COLUMNS``."""
    width = min(rows.shape[1], SKETCH_COLUMNS)
    remainder = rows.shape[1] % width
    folded_columns = rows.shape[1] - remainder
    # Avoid BLAS: its rounding depends on the row index, and equal rows must stay equal.
    scaled = np.subtract(rows, mean.astype(rows.dtype), order="C")
    scaled *= factors.astype(rows.dtype)
    projected = scaled[:, :folded_columns].reshape(len(rows), -1, width).sum(axis=1)
    projected[:, :remainder] += scaled[:, folded_columns:]
    return projected


def group_rows(sketch: Array, classes: Array, user_groups: Array | None) -> Grouping:
    """Group the rows of a sketch. Without classes, `classes` is all zero."""
    direction = np.random.default_rng(0).normal(size=sketch.shape[1])
    keys = np.einsum("ij,j->i", sketch, direction)
    _, first, distinct_index = np.unique(keys, return_index=True, return_inverse=True)
    distinct = np.arange(len(first))
    distinct_classes = classes[first]
    np.minimum.at(distinct_classes, distinct_index, classes)
    duplicate_group = distinct
    if len(first) <= MAX_ROWS_PER_COLUMN * sketch.shape[1]:
        ratio = GAP_RATIO if user_groups is None else STRICT_GAP_RATIO
        duplicate_group = _merge_linked_groups(
            distinct,
            _find_duplicate_links(sketch, first, distinct_classes, ratio),
            distinct_classes,
        )
    group = duplicate_group[distinct_index]
    if user_groups is not None:
        group = merge_groups(user_groups, group, classes)
    # Number the groups by their rows' values, independently of names and row order.
    order = np.argsort(distinct_index, kind="stable")
    _, start, group[order] = np.unique(group[order], return_index=True, return_inverse=True)
    return Grouping(
        np.argsort(np.argsort(start))[group], duplicate_group[distinct_index], distinct_index
    )


def merge_groups(groups: Array, other_groups: Array, classes: Array) -> Array:
    """Merge the `groups` that share one of the `other_groups`. Both are numbered from 0."""
    return _merge_linked_groups(
        groups, np.stack([groups, groups.max() + 1 + other_groups]), classes
    )


def find_components(links: Array, node_count: int) -> Array:
    """Return the connected component of each node of the graph with the edges `links`, (2, n)."""
    graph = scipy.sparse.coo_array((np.ones(links.shape[1], bool), tuple(links)), (node_count,) * 2)
    return connected_components(graph, directed=False)[1]


def _merge_linked_groups(groups: Array, links: Array, classes: Array) -> Array:
    """Merge the `groups` that `links` (2, n) connect, up to `MAX_CLASS_FRACTION`."""
    count = max(groups.max(), links.max(initial=0)) + 1
    merged = find_components(links, count)[groups].astype(np.int64)
    pairs = merged * (classes.max() + 1) + classes
    _, pair, counts = np.unique(pairs, return_inverse=True, return_counts=True)
    too_large = merged[counts[pair] > MAX_CLASS_FRACTION * np.bincount(classes)[classes]]
    return np.where(np.isin(merged, too_large), count + groups, merged)


def _find_duplicate_links(sketch: Array, rows: Array, classes: Array, ratio: float) -> Array:
    """Return links (2, n) between near duplicates, as indices into `rows`, which have `classes`."""
    sizes = np.bincount(classes)[classes]

    def iter_leaves(index: Array) -> Iterator[Array]:
        if len(index) <= LEAF_ROWS:
            yield index
        elif len(present := np.unique(classes[index])) > 1:
            lower_mask = classes[index] < present[len(present) // 2]
            yield from iter_leaves(index[lower_mask])
            yield from iter_leaves(index[~lower_mask])
        else:
            points = sketch[rows[index]]
            order = index[np.argsort(points @ _estimate_principal_axis(points))]
            del points
            count = int(SPLIT_FRACTION * len(order))
            yield from iter_leaves(np.sort(order[:count]))
            yield from iter_leaves(np.sort(order[-count:]))

    def search_leaf(leaf: Array) -> Array:
        return leaf[_find_links_in_leaf(sketch[rows[leaf]], classes[leaf], sizes[leaf], ratio)]

    with limit_blas_threads():
        return np.hstack(
            list(map_in_threads(search_leaf, iter_leaves(np.arange(len(rows))), count_free_cores()))
        )


def _estimate_principal_axis(points: Array) -> Array:
    """Estimate the first principal axis of `points` by power iteration."""
    sample = points[:: len(points) // LEAF_ROWS + 1].astype(np.float64)
    sample -= sample.mean(axis=0)
    axis = sample[0]
    for _ in range(4):
        axis = sample @ axis @ sample
        axis /= np.linalg.norm(axis) or 1
    return axis.astype(points.dtype)


def _find_links_in_leaf(points: Array, classes: Array, class_sizes: Array, ratio: float) -> Array:
    """Compare all `points` with each other, and return links (2, n) between near duplicates."""
    count = len(points)
    if count < 3:
        return np.empty((2, 0), int)
    tree = linkage(_compute_damped_distances(points), "single")
    link_lengths = np.r_[np.zeros(count), tree[:, 2]]  # the longest link within each cluster
    members, representative = [[row] for row in range(count)], np.arange(count)
    for (left, right), gap in zip(tree[:, :2].astype(int).tolist(), tree[:, 2], strict=True):
        for cluster in left, right:
            rows = members[cluster]
            if len(rows) > 1 and link_lengths[cluster] < ratio * gap:
                class_fraction = (
                    np.bincount(classes[rows])[classes[rows]] / class_sizes[rows]
                ).max()
                is_large = class_fraction > (
                    LARGE_CLUSTER_FRACTION
                    if len(rows) > SMALL_CLUSTER_ROWS
                    else 2 * LARGE_CLUSTER_FRACTION
                )
                if class_fraction <= MAX_CLASS_FRACTION and (
                    not is_large or link_lengths[cluster] < LARGE_CLUSTER_GAP_RATIO * gap
                ):
                    representative[rows] = rows[0]
        smaller, larger = sorted([members[left], members[right]], key=len)
        larger += smaller  # in place, since neither list is read again
        members.append(larger)
    return np.stack([representative, np.arange(count)])


def _compute_damped_distances(points: Array) -> Array:
    """Return the condensed distances between `points`, after damping the leading principal axes.

    Brightness and colour dominate those axes, and unrelated images often agree in both.
    """
    points = points - points.mean(axis=0, dtype=np.float64)
    scatter = points.T @ points
    smaller = points @ points.T if len(points) < len(scatter) else scatter  # same eigenvalues
    damping = np.linalg.eigvalsh(smaller)[-DAMPED_AXES - 1 :][0]
    scatter[np.diag_indices_from(scatter)] += (
        max(damping, MIN_DAMPING_FRACTION * scatter.trace()) or 1
    )
    whitened = solve_triangular(np.linalg.cholesky(scatter), points.T, lower=True).astype(
        np.float32
    )
    squared_distances = whitened.T @ whitened
    norms = squared_distances.diagonal().copy()
    squared_distances *= -2
    squared_distances += norms
    squared_distances += norms[:, None]
    return np.sqrt(squareform(squared_distances, checks=False).clip(0))
