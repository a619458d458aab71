"""Read the features that the UFLDL linear decoder exercise saves."""

import math
from pathlib import Path

import numpy as np
import scipy.io
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from skconv._autoencoder import SparseAutoencoder
from skconv._utils.atomic_writes import PathLike
from skconv._utils.base import Array
from skconv._whitening import ZCAWhitener

VARIABLES = ("optTheta", "ZCAWhite", "meanPatch")


def load_ufldl_features(path: PathLike) -> FrozenEstimator:
    """Read ``STL10Features.mat`` of the UFLDL exercises as a frozen encoder.

    The exercise has pixels in [0, 1] and 8x8 patches, so for images from 0 to 255 use
    ``ConvolutionalFeatures(encoder, patch_size=8, rescale=1 / 255)``.

    Parameters
    ----------
    path : str or path
        A MATLAB file with ``optTheta``, ``ZCAWhite`` and ``meanPatch``, for square patches in
        grey or in colour.

    Returns
    -------
    FrozenEstimator
        A pipeline of a `ZCAWhitener` ("zca") and a `SparseAutoencoder` ("autoencoder"), for
        patches in this package's order: (row, column, channel).
    """
    theta, whitening, mean = _read_variables(path)
    theta, mean = theta.ravel(), mean.ravel()
    n_visible = len(mean)
    n_hidden, remainder = divmod(len(theta) - n_visible, 2 * n_visible + 1)
    patch_sizes = {c: math.isqrt(n_visible // c) for c in (1, 3)}
    shapes = [(p, p, c) for c, p in patch_sizes.items() if p and p * p * c == n_visible]
    if not shapes or whitening.shape != (n_visible, n_visible) or remainder or n_hidden < 1:
        raise ValueError(
            f"{path} does not hold one autoencoder of square grey or colour patches: meanPatch has "
            f"{n_visible} values, ZCAWhite has shape {whitening.shape} and optTheta has "
            f"{len(theta)}."
        )
    w1, w2, b1, b2 = np.split(
        theta, np.cumsum([n_hidden * n_visible, n_hidden * n_visible, n_hidden])
    )
    # MATLAB's column-major index of each pixel.
    order = np.arange(n_visible).reshape(shapes[0], order="F").ravel()

    zca = ZCAWhitener()
    zca.mean_, zca.whitening_ = mean[order], whitening.T[np.ix_(order, order)]
    zca.coloring_ = np.linalg.pinv(zca.whitening_)
    autoencoder = SparseAutoencoder(n_hidden)
    autoencoder.components_ = w1.reshape(n_hidden, n_visible, order="F")[:, order]
    autoencoder.decoder_components_ = w2.reshape(n_visible, n_hidden, order="F").T[:, order]
    autoencoder.intercept_, autoencoder.decoder_intercept_ = b1, b2[order]
    zca.n_features_in_ = autoencoder.n_features_in_ = n_visible
    return FrozenEstimator(Pipeline([("zca", zca), ("autoencoder", autoencoder)]))


def _read_variables(path: PathLike) -> list[Array]:
    with Path(path).open("rb") as file:
        try:
            variables = scipy.io.loadmat(file, variable_names=VARIABLES)
        except Exception as error:  # SciPy's parser raises many types for other formats
            raise ValueError(
                f"{path} is not a MATLAB file that can be read ({error}). Save it with "
                "save(name, '-v7', 'optTheta', 'ZCAWhite', 'meanPatch')."
            ) from error
    for name in VARIABLES:
        value = np.asarray(variables.get(name))
        if value.dtype.kind not in "fiu" or not np.isfinite(value).all():
            raise ValueError(
                f"{path} has no array of finite numbers named {name}. The linear decoder exercise "
                f"saves {', '.join(VARIABLES)}."
            )
    return [variables[name].astype(np.float64) for name in VARIABLES]
