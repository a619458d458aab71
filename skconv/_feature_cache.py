"""A directory that keeps the features of image files, so that a later run can reuse them."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from skconv._heads.batches import map_batches
from skconv._prediction import find_valid_rows
from skconv._streaming import write_rows
from skconv._utils.atomic_writes import open_atomic, read_file_stamp
from skconv._utils.base import Array

NO_KEY = 0  # of a row without features, which the next run computes again


def compute_file_keys(files: Iterable[Iterable[str]], options: object) -> Array:
    """Return a hash of `options` and of the path, size and timestamps of each image's files."""
    keys = []
    for paths in files:
        stamps = [(str(Path(path).absolute()), read_file_stamp(path)) for path in paths]
        keys.append(hashlib.sha256(ascii((options, stamps)).encode()).digest()[:8])
    return np.frombuffer(b"".join(keys), "<u8")


class FeatureCache:
    """Rows of features, the key of each row, and the extractor that computed them."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(exist_ok=True)
        self.model_path = directory / "filters.skops"
        self._features_path, self._keys_path = directory / "features.npy", directory / "keys.npy"

    def find_rows(self, keys: Array) -> Array:
        """Return the cached row of each key, or -1. An incomplete cache has no rows."""
        cached_keys = []
        with contextlib.suppress(OSError, ValueError, EOFError):
            if self.model_path.is_file() and len(self.read_features()):
                cached_keys = np.load(self._keys_path).tolist()
        rows = {key: row for row, key in enumerate(cached_keys)}
        return np.array([rows.get(key, -1) for key in keys.tolist()])

    def read_features(self) -> Array:
        """Return all rows, memory-mapped."""
        return np.load(self._features_path, mmap_mode="r")

    def clear(self) -> None:
        """Invalidate all rows."""
        self._keys_path.unlink(missing_ok=True)

    def write_features(self, keys: Array, kept_rows: Array, batches: Iterable[Array]) -> Array:
        """Store the `kept_rows` and then the new `batches`; return a mask of the valid rows."""
        valid_masks = []

        def iter_kept_batches() -> Iterator[Array]:
            if len(kept_rows):
                yield from map_batches(lambda batch, _: batch, self.read_features(), kept_rows)

        def iter_batches() -> Iterator[Array]:
            for batch in itertools.chain(iter_kept_batches(), batches):
                valid_masks.append(find_valid_rows(batch))
                yield batch
            self.clear()  # the keys must never describe another file of features

        write_rows(iter_batches(), len(keys), self._features_path)
        valid_mask = np.concatenate(valid_masks)
        with open_atomic(self._keys_path) as file:
            np.save(file, np.where(valid_mask, keys, NO_KEY))
        return valid_mask
