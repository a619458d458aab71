"""Small images and models. They reuse a few shapes, since each new one compiles kernels."""

import numpy as np
from sklearn.pipeline import make_pipeline

from skconv import ConvolutionalFeatures, MeanPooler, ThresholdEncoder, ZCAWhitener


def make_images(n=6, height=12, width=12, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (n, height, width, channels), np.uint8)


def make_convolution(encoder=None, **parameters):
    if encoder is None:
        encoder = make_pipeline(ZCAWhitener(), ThresholdEncoder(5, dictionary="gaussian"))
    defaults = {"patch_size": 3, "n_patches": 300, "random_state": 0}
    return ConvolutionalFeatures(encoder, **defaults | parameters)


def make_model(encoder=None, pooler=None, **parameters):
    return make_pipeline(make_convolution(encoder, **parameters), pooler or MeanPooler(grid=2))


class RecordingSource:
    """A source that supports only `len` and slicing, and records the indices that are read."""

    def __init__(self, images):
        self._images, self.reads = images, []

    def __len__(self):
        return len(self._images)

    def __getitem__(self, key):
        self.reads.append(range(len(self))[key])
        return self._images[key]
