"""Pipelines that are good untuned. Each is an `ImagePipeline`: print it, edit it, search it.

All take these keyword arguments.

symmetry : {None, "mirror", "dihedral"}, default=None, but "dihedral" for `tiles`
    Make the features invariant to a left-right flip, or to all flips and quarter turns. Except in
    `tiles`, the steps before "scale" are then nested under the prefix ``features__transformer__``.
head : estimator, default=None
    Replaces the last step, "head". Pass a regressor for regression.
nodata, check_values, channel_axis, device, n_jobs
    As for `ConvolutionalFeatures`.
random_state : int, RandomState or None, default=None
    Seeds the patches and the filters.
"""

import numbers
from typing import Any

from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline

from skconv._autoencoder import SparseAutoencoder
from skconv._convolution import ConvolutionalFeatures
from skconv._heads import FeatureScaler, RidgeHeadClassifier
from skconv._invariant import InvariantFeatures
from skconv._kernels.symmetry import SYMMETRIES
from skconv._normalizer import PatchNormalizer
from skconv._pipeline import ImagePipeline
from skconv._pooling import MeanPooler
from skconv._reduction import ChannelReducer
from skconv._threshold import ThresholdEncoder
from skconv._tiles import TileFeatures
from skconv._utils.base import Seed
from skconv._utils.validation import Pair, as_pair, check_option
from skconv._whitening import ZCAWhitener

__all__ = ["random_features", "single_layer", "tiles", "two_layer", "ufldl"]

type Steps = list[tuple[str, Any]]


def tiles(
    n_filters: int = 256,
    *,
    symmetry: str | None = "dihedral",
    head: Any = None,
    nodata: float | None = None,
    check_values: bool = True,
    channel_axis: int | None = None,
    device: str = "cpu",
    n_jobs: int | None = None,
    random_state: Seed = None,
) -> Pipeline:
    """For images with no "up", in which position is irrelevant: tiles, tissue, cells, surfaces.

    The steps are "features", "scale" and "head". "features" is a `TileFeatures`, whose parameters
    can be searched as ``features__n_filters``, ``features__patch_size`` and so on. Its symmetry
    comes from the filters, so it needs one pass over each image.
    """
    features = TileFeatures(
        n_filters,
        symmetry=symmetry,
        nodata=nodata,
        check_values=check_values,
        channel_axis=channel_axis,
        device=device,
        n_jobs=n_jobs,
        random_state=random_state,
    )
    head = RidgeHeadClassifier() if head is None else head
    # Rescaling the columns would undo the whitening.
    scaler = FeatureScaler(with_std=False)
    return ImagePipeline([("features", features), ("scale", scaler), ("head", head)])


def ufldl(
    n_filters: int = 400,
    *,
    symmetry: str | None = None,
    head: Any = None,
    nodata: float | None = None,
    check_values: bool = True,
    channel_axis: int | None = None,
    device: str = "cpu",
    n_jobs: int | None = None,
    random_state: Seed = None,
) -> Pipeline:
    """The UFLDL exercise: a sparse autoencoder on whitened 8x8 patches, and logistic regression.

    The steps are "conv" (its encoder has "zca" and "autoencoder"), "pool" and "head". The 3x3
    grid is the exercise's pool of 19 at 64 pixels, and the penalty its weight decay at 2,000
    images.
    """
    autoencoder = SparseAutoencoder(n_filters, device=device)
    encoder = Pipeline([("zca", ZCAWhitener()), ("autoencoder", autoencoder)])
    conv = ConvolutionalFeatures(
        encoder,
        nodata=nodata,
        check_values=check_values,
        channel_axis=channel_axis,
        device=device,
        n_jobs=n_jobs,
        random_state=random_state,
    )
    if head is None:
        head = LogisticRegression(alpha=0.2, max_iter=1000)
    steps = _wrap_invariant([("conv", conv), ("pool", MeanPooler(grid=3))], symmetry)
    return ImagePipeline([*steps, ("head", head)])


def random_features(
    n_filters: int = 1024,
    *,
    symmetry: str | None = None,
    head: Any = None,
    nodata: float | None = None,
    check_values: bool = True,
    channel_axis: int | None = None,
    device: str = "cpu",
    n_jobs: int | None = None,
    random_state: Seed = None,
) -> Pipeline:
    """Random convolutional features, as in MOSAIKS: sampled 3x3 patches, both signs, one pool.

    It keeps each band's brightness and ignores where things lie, which suits overhead images.
    The steps are "conv" (its encoder has "zca" and "threshold"), "pool", "scale" and "head".
    """
    threshold = ThresholdEncoder(n_filters, dictionary="patches")
    encoder = Pipeline([("zca", ZCAWhitener(1e-3)), ("threshold", threshold)])
    conv = ConvolutionalFeatures(
        encoder,
        patch_size=3,
        n_patches=20_000,
        nodata=nodata,
        check_values=check_values,
        channel_axis=channel_axis,
        device=device,
        n_jobs=n_jobs,
        random_state=random_state,
    )
    return _make_pipeline([("conv", conv), ("pool", MeanPooler(power=0.5))], 1, symmetry, head)


def single_layer(
    n_filters: int = 1600,
    *,
    symmetry: str | None = None,
    head: Any = None,
    nodata: float | None = None,
    check_values: bool = True,
    channel_axis: int | None = None,
    device: str = "cpu",
    n_jobs: int | None = None,
    random_state: Seed = None,
) -> Pipeline:
    """One layer of k-means filters on normalised, whitened patches, after Coates and Ng.

    The steps are "conv" (its encoder has "normalize", "zca" and "threshold"), "pool", "scale"
    and "head".
    """
    conv = ConvolutionalFeatures(
        _make_encoder(PatchNormalizer(), 0.1, ThresholdEncoder(n_filters)),
        patch_size=6,
        nodata=nodata,
        check_values=check_values,
        channel_axis=channel_axis,
        device=device,
        n_jobs=n_jobs,
        random_state=random_state,
    )
    pool = MeanPooler(grid=3, overlap=0.25, power=0.5)
    return _make_pipeline([("conv", conv), ("pool", pool)], 9, symmetry, head)


def two_layer(
    n_filters: int | Pair = (512, 1600),
    *,
    symmetry: str | None = None,
    head: Any = None,
    nodata: float | None = None,
    check_values: bool = True,
    channel_axis: int | None = None,
    device: str = "cpu",
    n_jobs: int | None = None,
    random_state: Seed = None,
) -> Pipeline:
    """Two layers of k-means filters: the most accurate recipe for upright objects.

    `n_filters` gives both layers' sizes; one number is the second's, and the first then has a
    third as many. The steps are "conv1", "pool1", "reduce", "conv2", "pool2", "pool3", "scale"
    and "head". The encoders of "conv1" and "conv2" have "normalize", "zca" and "threshold". That of
    "reduce" is a `ChannelReducer`.
    """
    first, second = as_pair(n_filters, "n_filters")
    if isinstance(n_filters, numbers.Integral):
        first = max(8, second // 3)
    common: dict[str, Any] = {"device": device, "n_jobs": n_jobs, "random_state": random_state}
    common["padding"] = "same"
    # One sign is enough below, since k-means finds a pattern's negative where it occurs.
    one_sided = ThresholdEncoder(first, threshold=0.4, two_sided=False, max_iter=5)
    lower = _make_encoder(PatchNormalizer(epsilon=0.25), 0.01, one_sided, noise=1.5)
    # Further rounds of k-means would take most of the fit, and gain no accuracy.
    two_sided = ThresholdEncoder(second, threshold=0, max_iter=2)
    upper = _make_encoder(PatchNormalizer(False, epsilon=0.5), 0.5, two_sided)
    steps = [
        (
            "conv1",
            ConvolutionalFeatures(
                lower,
                patch_size=5,
                n_patches=40_000,
                nodata=nodata,
                check_values=check_values,
                channel_axis=channel_axis,
                **common,
            ),
        ),
        ("pool1", MeanPooler(grid=15, overlap=0.55, power=0.5, flatten=False)),
        ("reduce", ConvolutionalFeatures(ChannelReducer(), patch_size=1, n_patches=8000, **common)),
        ("conv2", ConvolutionalFeatures(upper, patch_size=3, n_patches=24_000, **common)),
        # Pooling twice gives regions soft edges, and takes the root where responses are local.
        ("pool2", MeanPooler(grid=7, overlap=0.5, power=0.5, flatten=False)),
        ("pool3", MeanPooler(grid=3, overlap=0.3)),
    ]
    return _make_pipeline(steps, 9, symmetry, head, floor=0.3)


def _make_encoder(
    normalizer: PatchNormalizer, epsilon: float, threshold: ThresholdEncoder, noise: float = 0.0
) -> Pipeline:
    # Normalised patches have the same mean square in any data, so one epsilon serves all.
    return Pipeline(
        [
            ("normalize", normalizer),
            ("zca", ZCAWhitener(epsilon, noise=noise)),
            ("threshold", threshold),
        ]
    )


def _wrap_invariant(steps: Steps, symmetry: str | None) -> Steps:
    check_option(symmetry, "symmetry", (None, *SYMMETRIES))
    if symmetry is None:
        return steps
    return [("features", InvariantFeatures(Pipeline(steps), symmetry=symmetry))]


def _make_pipeline(
    steps: Steps, n_regions: int, symmetry: str | None, head: Any, **scaling: Any
) -> Pipeline:
    head = RidgeHeadClassifier(n_regions) if head is None else head
    return ImagePipeline(
        [*_wrap_invariant(steps, symmetry), ("scale", FeatureScaler(**scaling)), ("head", head)]
    )
