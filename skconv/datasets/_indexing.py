"""The array interface that `ImageFiles` and `Windows` share."""

import abc
import logging
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from skconv._images.missing import apply_mask
from skconv._images.source import ImageSource, Slices
from skconv._utils.base import Array
from skconv._utils.threads import count_free_cores, map_in_threads
from skconv._utils.validation import check_memory

logger = logging.getLogger("skconv")


class IndexableSource(ImageSource):
    """An `ImageSource` that reads one image at a time, and that users index as an array."""

    nodata: float | None = None

    @abc.abstractmethod
    def _select_images(self, key: Any) -> Self:
        """Return the images that a slice, an array of integers or a mask selects."""

    @abc.abstractmethod
    def _read_image(self, index: int, window: Slices | None) -> Array:
        """Return one image or a window of it, masked if any pixel is missing."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype})"

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        index, *slices = parts[:-1] if len(parts) > 1 and parts[-1] is Ellipsis else parts
        is_window = len(slices) <= 2 and all(
            isinstance(part, slice) and part.step in (None, 1) for part in slices
        )
        if index is None or np.ndim(index) > 1 or not is_window:
            raise IndexError(
                f"{type(self).__name__} selects images, or a window as images[i, 10:20, 30:40]. "
                "For anything else, index the array that images[:, :] returns."
            )
        is_single = isinstance(index, int | np.integer)
        selection = self._select_images([index] if is_single else index)
        if not (is_single or slices):
            return selection
        pairs = zip([*slices, slice(None), slice(None)], self.shape[1:3], strict=False)
        window: Any = tuple(slice(*part.indices(length)[:2]) for part, length in pairs)
        pixels = selection.read(slice(None), window)
        return pixels[0] if is_single else pixels

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"{type(self).__name__} holds no array to share; reading makes one.")
        pixels = self.read(slice(None))
        if np.ma.is_masked(pixels):  # NumPy does not tell whether its caller keeps the mask
            logger.warning(
                "These images have missing pixels. np.asanyarray(images) and images[:, :] keep "
                "their mask, but np.asarray(images) drops it and leaves the nodata value."
            )
        return pixels if dtype is None else pixels.astype(dtype, copy=False)

    def prepare_for_worker(self, indices: slice, worker_type: str) -> Self:
        return self if worker_type == "thread" else self._select_images(indices)

    def read(self, indices: slice, window: Slices | None = None) -> Array:
        selected = range(len(self))[indices]
        size = [max(0, part.stop - part.start) for part in window] if window else self.shape[1:3]
        shape = len(selected), *size, self.shape[3]
        window = None if shape[1:] == self.shape[1:] else window
        hint = "Pass the images to the estimator as they are, or choose a smaller size."
        check_memory(shape, self.dtype, "Decoded images", hint)
        pixels, missing = np.empty(shape, self.dtype), None

        def read_into_output(position: int) -> Any:
            pixels[position] = image = self._read_image(selected[position], window)
            return np.ma.getmask(image)

        positions = range(len(selected) if pixels.size else 0)
        n_threads = count_free_cores() if len(selected) > 1 else 1
        for position, mask in enumerate(map_in_threads(read_into_output, positions, n_threads)):
            if mask is not np.ma.nomask:
                missing = np.zeros(shape, bool) if missing is None else missing
                missing[position] = mask
        if missing is None or self.nodata != pixels.flat[missing.argmax()]:
            return apply_mask(pixels, missing)
        return np.ma.masked_array(pixels, missing, fill_value=pixels.flat[missing.argmax()])
