"""The classes and functions of the top-level namespace, which imports this module on demand."""

# ruff: noqa: F401

from skconv._autoencoder import SparseAutoencoder
from skconv._convolution import ConvolutionalFeatures
from skconv._engine.maps import FeatureMaps
from skconv._export import to_onnx
from skconv._heads import FeatureScaler, NoveltyDetector, RidgeHeadClassifier, RidgeHeadRegressor
from skconv._invariant import InvariantFeatures
from skconv._mapping import write_map
from skconv._multilayer import LayerFeatures
from skconv._normalizer import PatchNormalizer
from skconv._patches.sampling import sample_patches
from skconv._pipeline import ImagePipeline
from skconv._pooling import MaxPooler, MeanPooler, StatisticsPooler
from skconv._reduction import ChannelReducer
from skconv._saving import load, save
from skconv._segmentation import PixelClassifier
from skconv._streaming import write_features
from skconv._threshold import ThresholdEncoder
from skconv._tiles import TileFeatures
from skconv._utils.composition import set_check_values, set_device
from skconv._whitening import ZCAWhitener
