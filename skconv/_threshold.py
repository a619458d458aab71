"""A dictionary followed by a soft threshold."""

import math
from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.preprocessing import normalize
from sklearn.utils import check_array, check_random_state, gen_batches
from tqdm import trange

from skconv._kernels.rules import ACTIVATIONS
from skconv._kernels.symmetry import check_permutations, expand_orbits
from skconv._utils.base import Array, RowTransformer, Seed
from skconv._utils.composition import clone_with_seeds
from skconv._utils.threads import count_free_cores, limit_blas_threads, map_in_threads
from skconv._utils.validation import check_memory, check_number, check_option

BATCH_ROWS = 512  # rows whose responses to a few thousand components still fit the cache


class ThresholdEncoder(ClassNamePrefixFeaturesOutMixin, RowTransformer):
    """Encode rows as ``max(0, z - t)`` and ``max(0, -z - t)``, where ``z = x @ components_.T``.

    Parameters
    ----------
    n_components : int, default=400
        The size of a dictionary that is named by a string.
    dictionary : {"kmeans", "patches", "gaussian"}, array or estimator, default="kmeans"
        Unit rows from spherical k-means, from sampled rows or from noise; an array of shape
        (n_components, n_features); or an estimator with ``components_``, which is cloned and
        fitted unless it is frozen. An array's or an estimator's rows are used as they are.
    threshold : float, default=0.3
        ``t``, in standard deviations of all training responses.
    two_sided : bool, default=True
        Whether the negative outputs follow the positive ones, doubling their number.
    max_iter : int, default=8
        The number of k-means iterations.
    random_state : int, RandomState or None, default=None
        Seeds the dictionary, and a dictionary estimator that has no seed of its own.
    verbose : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The dictionary.
    threshold_ : float
        ``t``, in the units of the responses.
    n_iter_ : int
        The number of k-means iterations run; 1 for any other dictionary.

    Examples
    --------
    >>> from skconv import ThresholdEncoder
    >>> encoder = ThresholdEncoder(dictionary=[[1, 0]], threshold=0.5)
    >>> encoder.fit_transform([[2, 7], [-2, 7]]).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """

    def __init__(
        self,
        n_components: int = 400,
        *,
        dictionary: Any = "kmeans",
        threshold: float = 0.3,
        two_sided: bool = True,
        max_iter: int = 8,
        random_state: Seed = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.dictionary = dictionary
        self.threshold = threshold
        self.two_sided = two_sided
        self.max_iter = max_iter
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: object = None, *, permutations: ArrayLike | None = None) -> Self:
        """Learn the dictionary and the threshold from the rows of `X`.

        `permutations` is a group of column permutations, one per row, under which the dictionary
        is closed. `n_components` is rounded up to whole orbits, and each row of a given dictionary
        is expanded to its orbit.
        """
        check_number(self.threshold, "threshold", 0)
        check_option(self.two_sided, "two_sided", (True, False))
        X = self._check_rows(X, reset=True)
        self.n_iter_ = 1
        group = check_permutations(permutations, X.shape[1])
        dictionary = check_array(
            self._learn_dictionary(X, group), dtype=X.dtype, input_name="dictionary"
        )
        if dictionary.shape[1] != X.shape[1]:
            raise ValueError(
                f"The dictionary's rows have {dictionary.shape[1]} values, but the patches "
                f"have {X.shape[1]}."
            )
        self.components_ = expand_orbits(dictionary, group)
        response_std = _compute_response_std(X, self.components_) if self.threshold else 0.0
        self.threshold_ = self.threshold * response_std
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Encode the rows of `X`."""
        X = self._check_rows(X, reset=False)
        responses = X @ self.components_.T.astype(X.dtype, copy=False)
        threshold = float(self.threshold_)
        return np.hstack(ACTIVATIONS[self.activation](responses - threshold, threshold))

    @property
    def activation(self) -> str:
        return "two_sided" if self.two_sided else "threshold"

    @property
    def _n_features_out(self) -> int:
        return len(self.components_) * (1 + bool(self.two_sided))

    def _learn_dictionary(self, X: Array, group: Array) -> Any:
        """Return one component for each orbit of the permutations in `group`."""
        rng = check_random_state(self.random_state)
        if hasattr(self.dictionary, "fit"):
            fitted = clone_with_seeds(self.dictionary, rng).fit(X, None)
            if not hasattr(fitted, "components_"):
                raise ValueError(f"dictionary must have components_ once fitted; {fitted} has not.")
            return fitted.components_
        if not isinstance(self.dictionary, str):
            return self.dictionary
        check_option(self.dictionary, "dictionary", ("kmeans", "patches", "gaussian"))
        check_number(self.n_components, "n_components", 1, integer=True)
        check_number(self.max_iter, "max_iter", 1, integer=True)
        shape = self.n_components, X.shape[1] + BATCH_ROWS
        check_memory(shape, np.float64, "A dictionary", "Lower n_components.")
        orbit_count = math.ceil(self.n_components / len(group))
        components = normalize(rng.normal(size=(orbit_count, X.shape[1]))).astype(X.dtype)
        if self.dictionary == "gaussian":
            return components
        # Components keep their Gaussian values if there are too few distinct nonzero rows.
        sample = rng.permutation(np.flatnonzero(X.any(axis=1)))[: 8 * orbit_count]
        distinct = np.sort(np.unique(X[sample] @ components[0], return_index=True)[1])
        sample = sample[distinct[:orbit_count]]
        components[: len(sample)] = _normalize_rows(X[sample])
        if self.dictionary == "kmeans":
            self.n_iter_ = self.max_iter
            for _ in trange(self.max_iter, desc="k-means", disable=not self.verbose):
                components = _update_centroids(X, components, group, self.two_sided)
        return components


def _normalize_rows(rows: Array) -> Array:
    return rows / np.linalg.norm(rows.astype(np.float64), axis=1, keepdims=True)


def _update_centroids(X: Array, components: Array, group: Array, two_sided: bool) -> Array:
    """Move each component to the sum of its rows, each weighted by its response.

    A row is assigned to the best of all permuted components, and added after undoing that
    permutation.
    """
    filters = expand_orbits(components, group)

    def assign_rows(rows: slice) -> tuple[Array, Array]:
        responses = X[rows] @ filters.T
        nearest = (np.abs(responses) if two_sided else responses).argmax(axis=1)
        return nearest, responses[np.arange(len(responses)), nearest]

    with limit_blas_threads():  # BLAS threads would be idle during the serial argmax
        assignments = list(
            map_in_threads(assign_rows, gen_batches(len(X), BATCH_ROWS), count_free_cores())
        )
    nearest, response = map(np.concatenate, zip(*assignments, strict=True))
    shape = len(filters), len(X)
    sums = scipy.sparse.csr_array((response, (nearest, np.arange(len(X)))), shape) @ X
    sums = sums.reshape(len(components), *group.shape)
    sums = np.take_along_axis(sums, group.argsort()[None], axis=2).sum(axis=1)
    is_assigned = sums.any(axis=1)
    updated = components.copy()
    updated[is_assigned] = _normalize_rows(sums[is_assigned])
    return updated


def _compute_response_std(X: Array, components: Array) -> float:
    """Return the standard deviation of `X @ components.T`, in batches."""
    mean = X.mean(axis=0, dtype=np.float64)
    sum_of_squares = 0.0
    triangular_factor = np.asarray(np.linalg.qr(components, mode="r"))  # preserves the norms
    for rows in gen_batches(len(X), BATCH_ROWS):
        responses = (X[rows] - mean).astype(X.dtype) @ triangular_factor.T
        sum_of_squares += np.einsum("ij,ij->i", responses, responses).sum(dtype=np.float64)
    return float(np.sqrt(sum_of_squares / (len(X) * len(components)) + np.var(components @ mean)))
