"""The interface of everything that yields pixels on demand."""

import abc
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from skconv._images.spec import ImageMetadata, ImageSpec, ReadOptions
from skconv._utils.base import Array

type Slices = tuple[slice, slice]  # the rows and the columns of a window, with explicit bounds


class ImageSource(abc.ABC):
    """Images of one shape, (n, height, width, channels), that are read on demand."""

    ndim = 4
    dtype: np.dtype[Any]
    images_per_chunk = 1  # the number of images that are decompressed to read one

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int, int, int]: ...

    @property
    @abc.abstractmethod
    def reads_windows(self) -> bool:
        """Whether a window costs less to read than its whole image."""

    @property
    def form(self) -> ReadOptions | None:
        """The options with which the files behind this source are read, if there are any."""
        return None

    @abc.abstractmethod
    def get_metadata(self, index: int) -> ImageMetadata:
        """Return what one image declares."""

    @abc.abstractmethod
    def read(self, indices: slice, window: Slices | None = None) -> Array:
        """Return some images or the same window of each, masked if any pixel is missing."""

    @abc.abstractmethod
    def iter_paths(self) -> Iterator[Any]:
        """Yield the paths of the files that hold the pixels."""

    @abc.abstractmethod
    def with_spec(self, spec: ImageSpec) -> Self:
        """Return a source that gives the units of `spec`, and rejects incompatible images."""

    @abc.abstractmethod
    def prepare_for_worker(self, indices: slice, worker_type: str) -> Self | None:
        """Return a source from which a "thread", a "process" or a "cluster" reads `indices`.

        It is this source, or one that holds only those images. None means that the calling thread
        must read them.
        """

    def get_name(self, index: int) -> str | None:
        """Return the name of an image for messages, if it has one."""
        return None

    def with_nodata(self, nodata: float) -> Self:
        """Return a source that treats `nodata` as missing when it resizes or converts values."""
        return self

    def __len__(self) -> int:
        return self.shape[0]

    def _copy_with(self, **attributes: Any) -> Self:
        replacement = object.__new__(type(self))
        vars(replacement).update(vars(self), **attributes)
        return replacement
