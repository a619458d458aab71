"""A patch transformer, applied at every position of an image."""

import copy
import dataclasses
import math
import numbers
import operator
from typing import Any, Self

import numpy as np
from sklearn import config_context
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from skconv._autoencoder import SparseAutoencoder
from skconv._cuda import check_device, get_cuda_error
from skconv._engine.geometry import Sliding
from skconv._engine.gpu import GpuConvolution
from skconv._engine.layers import (
    Convolution,
    FusedConvolution,
    GenericConvolution,
    transform_to_dense,
)
from skconv._engine.maps import FeatureMaps
from skconv._images.axes import check_channel_axis
from skconv._images.estimator import ImageEstimator, migrate_image_spec
from skconv._images.missing import get_compilable_dtype
from skconv._images.spec import ImageSpec
from skconv._images.validation import validate_images
from skconv._kernels.symmetry import SYMMETRIES
from skconv._patches.folding import build_shifted_bank, compute_working_range, fold_encoder
from skconv._patches.sampling import count_patches, draw_patches
from skconv._patches.symmetric import fit_symmetric_encoder
from skconv._patches.units import (
    TARGET_DEVIATION,
    compute_channel_statistics,
    replace_outlier_patches,
)
from skconv._utils.base import Array, Seed
from skconv._utils.composition import clone_with_seeds, has_frozen_step
from skconv._utils.validation import Pair, as_pair, check_nodata, check_number, check_option
from skconv._whitening import ZCAWhitener

# The layer that is built from these is cached, so they are read-only: an edit would have no effect.
_LAYER_ARRAYS = "center_", "scale_", "filters_", "bias_", "_pixel_offset"

_FORMAT_2_NAMES = {
    "_response": "_bank_parameters",
    "_offset": "_pixel_offset",
    "_safe_peak": "_max_safe_magnitude",
}


class ConvolutionalFeatures(
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
    ImageEstimator,
    auto_wrap_output_keys=None,  # type: ignore[call-arg]
):
    """Fit a transformer on random patches, and apply it at every position of an image.

    Position (r, c) of the maps holds ``encoder_.transform`` of the rescaled patch at (r, c).
    The maps are lazy: follow this step with a pooler.

    Parameters
    ----------
    encoder : transformer, default=None
        Any transformer of rows; None is a `ZCAWhitener` ("zca") and a `SparseAutoencoder`
        ("autoencoder"). It *folds* into one fast bank of filters if it is a `PatchNormalizer`,
        then any of `ZCAWhitener`, `ChannelReducer`, ``PCA`` and ``StandardScaler``, then a
        `SparseAutoencoder` or a `ThresholdEncoder`, each optional. Any other runs on explicit
        patches.
    patch_size : int or (int, int), default=8
        The patches' height and width.
    stride : int or (int, int), default=1
        Pixels from one position to the next.
    padding : {"valid", "same"}, default="valid"
        "same" reflects the image, by ``(p - 1) // 2`` before and ``p // 2`` after.
    symmetry : {None, "mirror", "dihedral"}, default=None
        Close the filters under a left-right flip, or under all flips and quarter turns. They come
        in consecutive orbits of 2 or 8, so a flipped image gives flipped maps with the channels of
        each orbit permuted. That holds through a stack of such layers and poolers, if their patches
        and regions cover the maps symmetrically. The encoder must end in a `ThresholdEncoder` or
        a `SparseAutoencoder`, after any of `PatchNormalizer` and `ZCAWhitener`.
    n_patches : int or "auto", default="auto"
        Patches to fit on, drawn with replacement. "auto" is 100,000, or fewer where a patch has
        more than 240 values, down to 5,000.
    rescale : "auto", float or None, default="auto"
        "auto" brings each channel to mean 0 and deviation 0.25, so that units do not matter; it
        leaves the maps of an earlier layer alone. A number multiplies the pixels.
    nodata : float, default=None
        The value, NaN included, that marks a missing pixel of a channel. What a file or a masked
        array declares is missing anyway. A patch that touches a missing pixel stays out of `fit`
        and of every pool.
    check_values : bool, default=True
        Whether to reject an image that has an undeclared nodata value, another band order or
        pixel size than the training images or, with ``rescale="auto"``, other units.
    image_shape : tuple, default=None
        (height, width[, channels]) of flat rows; one length may be -1.
    channel_axis : int, default=None
        The axis of `X` that holds the channels: 1 for (n, channels, height, width), or -1. None
        follows the names of a labelled array's axes, and else takes the last axis, unless the
        shape is ambiguous.
    dtype : {"float32", "float64"}, default="float32"
        "float64" is for verification, and runs on explicit patches.
    device : {"cpu", "cuda"}, default="cpu"
        "cuda" runs a folded encoder and its poolers on an NVIDIA GPU, and trains the default
        encoder there. A saved model that is loaded without a GPU runs on the CPU.
    n_jobs : int, default=None
        Workers for this layer and the pooler after it. None follows ``joblib.parallel_config``,
        and else uses the cores that are free to this process.
    random_state : int, RandomState or None, default=None
        Seeds the sampling, and each ``random_state`` in the encoder that is None.
    verbose : bool, default=False
        Whether to show progress bars.

    Attributes
    ----------
    encoder_ : transformer
        The fitted clone of `encoder`.
    center_, scale_ : ndarray of shape (channels,)
        A rescaled pixel is ``(pixel - center_) * scale_``.
    patch_size_ : (int, int)
        The patches' height and width.
    filters_ : ndarray of shape (n_filters, height, width, channels)
        The folded encoder's filters, which act on rescaled pixels. Absent if it does not fold.
    bias_ : ndarray of shape (n_filters,)
        Their biases. These arrays are read-only; to change one, assign a new array.
    image_form_ : dict
        The training images' "size" (None if they differ), "channels" and "dtype", and how any files
        were read: the arguments of `datasets.ImageFiles`. Absent after an earlier layer.
    pixel_size_ : (float, float) or None
        The minimum and the maximum side of a pixel in metres, if the training images declare it.
        Absent after an earlier layer.

    Examples
    --------
    >>> import numpy as np
    >>> from skconv import ConvolutionalFeatures, MeanPooler, ThresholdEncoder
    >>> images = np.random.default_rng(0).random((20, 16, 16, 3))
    >>> convolution = ConvolutionalFeatures(ThresholdEncoder(10), patch_size=5, n_patches=1000)
    >>> maps = convolution.fit_transform(images)
    >>> maps
    FeatureMaps(shape=(20, 12, 12, 20), dtype=float32)
    >>> MeanPooler(6).fit_transform(maps).shape
    (20, 80)
    """

    def __init__(
        self,
        encoder: Any = None,
        *,
        patch_size: int | Pair = 8,
        stride: int | Pair = 1,
        padding: str = "valid",
        symmetry: str | None = None,
        n_patches: int | str = "auto",
        rescale: str | float | None = "auto",
        nodata: float | None = None,
        check_values: bool = True,
        image_shape: tuple[int, ...] | None = None,
        channel_axis: int | None = None,
        dtype: str = "float32",
        device: str = "cpu",
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: bool = False,
    ) -> None:
        self.encoder = encoder
        self.patch_size = patch_size
        self.stride = stride
        self.padding = padding
        self.symmetry = symmetry
        self.n_patches = n_patches
        self.rescale = rescale
        self.nodata = nodata
        self.check_values = check_values
        self.image_shape = image_shape
        self.channel_axis = channel_axis
        self.dtype = dtype
        self.device = device
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: object = None) -> Self:
        """Fit the encoder on patches of `X`.

        `X` is (n, height, width[, channels]) of any real dtype: an array, a memmap, a Zarr, HDF5,
        Dask or xarray array, image files, a list of images of any sizes, or another layer's maps.
        """
        patch, rng = as_pair(self.patch_size, "patch_size"), check_random_state(self.random_state)
        self._check_parameters()
        check_device(self.device)
        maps, image_spec = self._as_maps(X, reset=True)
        is_standardized = self.rescale == "auto" and not maps.layers
        encoder = clone_with_seeds(self._resolve_encoder(is_standardized), rng)
        count = count_patches(self.n_patches, math.prod(patch) * maps.shape[3])
        patches, window_ids = draw_patches(maps, patch, count, self.nodata, rng)
        if not maps.layers:
            replace_outlier_patches(patches, window_ids)
        mean, deviation = compute_channel_statistics(patches)
        factor = self.rescale if isinstance(self.rescale, numbers.Real) else 1
        center, scale = np.zeros_like(mean), np.full_like(mean, factor)
        if is_standardized:
            # A constant channel has no units of its own, and must not amplify later noise.
            max_deviation = deviation.max() or TARGET_DEVIATION
            center = mean
            scale = TARGET_DEVIATION / np.where(deviation > 0, deviation, max_deviation)
        from skconv._kernels.pixels import rescale_images

        patches = patches.astype(get_compilable_dtype(patches.dtype), copy=False)
        rows = rescale_images(patches, center, scale, self._dtype)[0].reshape(len(patches), -1)
        del patches
        with config_context(transform_output="default"):
            if self.symmetry is None:
                encoder.fit(rows, None)
            else:
                patch_shape = *patch, maps.shape[3]
                fit_symmetric_encoder(encoder, rows, patch_shape, self.symmetry, maps.layers)

        for name in ("filters_", "bias_", "_bank_parameters"):
            self.__dict__.pop(name, None)
        self.encoder_, self.patch_size_, self.center_, self.scale_ = encoder, patch, center, scale
        self._n_features_out = transform_to_dense(encoder, rows[:2].copy()).shape[1]
        self.image_spec_ = image_spec
        self._fold_encoder((mean - center) * scale, float((deviation * scale).max()))
        self._reset_cache()
        return self

    def transform(self, X: Any) -> FeatureMaps:
        """Return the lazy maps of `X`, (n, rows, columns, filters)."""
        if not hasattr(self, "encoder_"):  # the check itself is slow beside one small image
            check_is_fitted(self, "encoder_")
        layer = self.get_layer()
        return self._as_maps(X, reset=False)[0].with_layer(layer)

    def fit_transform(self, X: Any, y: object = None) -> FeatureMaps:
        """Fit on `X`, and return its lazy maps."""
        return self.fit(X).transform(X)  # the inherited one would make a subclass's maps a table

    def set_output(self, *, transform: str | None = None) -> Self:
        """Do nothing: maps are not a table. The pooler that follows can give a data frame."""
        return self

    @property
    def _dtype(self) -> str:
        return "float64" if self.dtype in ("float64", np.float64) else "float32"

    def _check_parameters(self) -> None:
        as_pair(self.stride, "stride")
        check_option(self.padding, "padding", ("valid", "same"))
        if self.dtype not in (np.float32, np.float64):
            check_option(self.dtype, "dtype", ("float32", "float64"))
        check_option(self.symmetry, "symmetry", (None, *SYMMETRIES))
        check_nodata(self.nodata)
        check_option(self.check_values, "check_values", (True, False))
        check_channel_axis(self.channel_axis)
        if isinstance(self.rescale, numbers.Real):
            check_number(self.rescale, "rescale", 0, ends="()")
        elif self.rescale is not None and not (
            isinstance(self.rescale, str) and self.rescale == "auto"
        ):
            raise ValueError(f"rescale must be 'auto', a number or None; got {self.rescale!r}.")
        if not (self.n_jobs is None or (isinstance(self.n_jobs, numbers.Integral) and self.n_jobs)):
            raise ValueError(
                f"n_jobs must be None or an integer other than 0; got {self.n_jobs!r}."
            )

    def _as_maps(self, X: Any, *, reset: bool) -> tuple[FeatureMaps, ImageSpec | None]:
        """Return `X` as maps, which have no layers if it holds images, and the images' spec."""
        spec = None
        if not isinstance(X, FeatureMaps):
            image_groups, spec = validate_images(self, X, reset=reset, snapshot=not reset)
            X = FeatureMaps(image_groups, index=X.index if hasattr(X, "iloc") else None)
        if self.n_jobs is None and not self.verbose:
            return X, spec
        n_jobs = X.n_jobs if self.n_jobs is None else self.n_jobs
        return dataclasses.replace(X, n_jobs=n_jobs, verbose=self.verbose or X.verbose), spec

    def _resolve_encoder(self, is_standardized: bool) -> Any:
        if self.encoder is None:
            autoencoder = SparseAutoencoder(device=self.device, verbose=self.verbose)
            return Pipeline([("zca", ZCAWhitener()), ("autoencoder", autoencoder)])
        is_transformer = hasattr(self.encoder, "fit") and hasattr(self.encoder, "transform")
        if not is_transformer or isinstance(self.encoder, type):
            raise ValueError(
                f"encoder must be a transformer instance or None; got {self.encoder!r}."
            )
        if is_standardized and has_frozen_step(self.encoder):
            raise ValueError(
                "A frozen encoder was fitted in certain units, which rescale='auto' cannot know. "
                "Set rescale to a number, such as 1/255, or to None. To reuse filters with their "
                "units, freeze the whole ConvolutionalFeatures."
            )
        return self.encoder

    def _fold_encoder(self, mean: Array, deviation: float) -> None:
        """Store the encoder's filters, given the rescaled pixels' statistics."""
        bank = fold_encoder(self.encoder_, (*self.patch_size_, len(mean)), mean)
        if bank is None:
            return
        self._bank_parameters = dict(vars(bank))
        self.filters_, self.bias_ = (
            self._bank_parameters.pop("filters"),
            self._bank_parameters.pop("bias"),
        )
        self._pixel_offset, self._max_safe_magnitude = compute_working_range(bank, mean, deviation)

    def _reset_cache(self) -> None:
        """Freeze the arrays that a layer is built from, and discard any cached layer."""
        self._cache: dict[str, Any] = {}  # filled in place, since `transform` sets no attribute
        for name in _LAYER_ARRAYS:
            if isinstance(array := vars(self).get(name), np.ndarray):
                array.flags.writeable = False

    def get_layer(self) -> Convolution:
        """Return a snapshot of the fitted model: the same one until an attribute is set."""
        # A `Pipeline` sets this attribute on each step while it fits.
        state = [value for name, value in vars(self).items() if name != "_parent_callback_ctx"]
        cached_state, layer = self._cache.get("layer", ((), None))
        if len(cached_state) == len(state) and all(
            map(operator.is_, cached_state, state, strict=True)
        ):
            return layer
        self._check_parameters()
        layer = self._build_layer()
        if isinstance(layer, FusedConvolution) and not (
            isinstance(self.stride, list | np.ndarray)
            or any(np.asarray(getattr(self, name)).flags.writeable for name in _LAYER_ARRAYS)
        ):
            self._cache["layer"] = state, layer
        return layer

    def _build_layer(self) -> Convolution:
        patch, stride = as_pair(self.patch_size_, "patch_size_"), as_pair(self.stride, "stride")
        down, across = (
            Sliding(*axis, self.padding == "same") for axis in zip(patch, stride, strict=True)
        )
        common: dict[str, Any] = {
            "dtype": self._dtype,
            "sliding": (down, across),
            "nodata": self.nodata,
            "center": np.array(self.center_, np.float64),
            "scale": np.array(self.scale_, np.float64),
            "n_outputs": self._n_features_out,
            "symmetry": self.symmetry,
        }
        if self._dtype == "float64" or not hasattr(self, "filters_"):
            return GenericConvolution(encoder=copy.deepcopy(self.encoder_), **common)
        bank = build_shifted_bank(
            self.filters_, self.bias_, self._pixel_offset, self._bank_parameters
        )
        layer_class = GpuConvolution if self._uses_gpu() else FusedConvolution
        return layer_class(
            bank=bank, offset=self._pixel_offset, safe_peak=self._max_safe_magnitude, **common
        )

    def _uses_gpu(self) -> bool:
        if self.device == self._cache.get("saved device") == "cuda":
            return get_cuda_error() is None
        check_device(self.device)
        return self.device == "cuda"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_cache"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset_cache()
        self._cache["saved device"] = self.device

    def _migrate(self, state: dict[str, Any], version: int) -> None:
        state.setdefault("device", "cpu")
        state.setdefault("symmetry", None)
        if version < 2:
            state.update(channel_axis=None, check_values=True)
        if version < 3 and "encoder_" in state:
            if version < 2:
                state["_seen"] = _migrate_pixel_range(state)
            migrate_image_spec(state)
            for old_name, name in _FORMAT_2_NAMES.items():
                if old_name in state:
                    state[name] = state.pop(old_name)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = self.nodata is not None and self.nodata != self.nodata
        tags.transformer_tags.preserves_dtype = [self._dtype]
        return tags


def _migrate_pixel_range(state: dict[str, Any]) -> dict[str, Any] | None:
    """Convert the extremes that format 1 recorded, which include hot pixels, to format 2."""
    if not (extremes := state.pop("_pixel_range")):
        return None
    center = state["center_"]
    radius = 8 * TARGET_DEVIATION / state["scale_"]  # this holds the tails of a skewed channel
    low = max(extremes["low"], float(min(center - radius)))
    high = min(extremes["high"], float(max(center + radius)))
    has_bytes = extremes["whole"] and low >= 0 and 192 < high <= 255
    has_counts = (high if extremes["whole"] else max(center)) > 32
    top = 255 if has_bytes else math.inf
    return {"low": low, "high": high, "top": top, "counts": bool(has_counts)}
