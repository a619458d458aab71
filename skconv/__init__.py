"""Label-free convolutional image features as scikit-learn estimators."""

# ruff: noqa: F403, F405

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0"

__all__ = [
    "ChannelReducer",
    "ConvolutionalFeatures",
    "FeatureMaps",
    "FeatureScaler",
    "ImagePipeline",
    "InvariantFeatures",
    "LayerFeatures",
    "MaxPooler",
    "MeanPooler",
    "NoveltyDetector",
    "PatchNormalizer",
    "PixelClassifier",
    "RidgeHeadClassifier",
    "RidgeHeadRegressor",
    "SparseAutoencoder",
    "StatisticsPooler",
    "ThresholdEncoder",
    "TileFeatures",
    "ZCAWhitener",
    "datasets",
    "labelling",
    "load",
    "model_selection",
    "plot",
    "recipes",
    "reporting",
    "sample_patches",
    "save",
    "set_check_values",
    "set_device",
    "to_onnx",
    "write_features",
    "write_map",
]

if TYPE_CHECKING:
    from skconv import datasets, labelling, model_selection, plot, recipes, reporting
    from skconv._exports import *
else:
    # Names are imported on first use, so that `skconv --help` does not wait for scikit-learn.
    _SUBMODULES = ("datasets", "labelling", "model_selection", "plot", "recipes", "reporting")

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"skconv.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'skconv' has no attribute {name!r}")
        return getattr(importlib.import_module("skconv._exports"), name)

    def __dir__() -> list[str]:
        return sorted({*__all__, *globals()})
