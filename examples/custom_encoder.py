"""How do I try my own idea for encoding patches?

Write it as a transformer of rows. Sampling, sliding, pooling and parallel chunks come with
`ConvolutionalFeatures`. This one is the "triangle" k-means of Coates, Lee and Ng (2011).
"""

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.cluster import MiniBatchKMeans
from sklearn.metrics import euclidean_distances
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

from skconv import (
    ConvolutionalFeatures,
    FeatureScaler,
    MeanPooler,
    PatchNormalizer,
    RidgeHeadClassifier,
    ThresholdEncoder,
    ZCAWhitener,
)
from skconv.datasets import make_digit_scenes


class TriangleEncoder(TransformerMixin, BaseEstimator):
    """Encode a patch by how much its distance to each centroid is below the mean distance."""

    def __init__(self, n_components=100, random_state=None):
        self.n_components = n_components
        self.random_state = random_state

    def fit(self, X, y=None):
        kmeans = MiniBatchKMeans(self.n_components, random_state=self.random_state)
        self.components_ = kmeans.fit(X).cluster_centers_  # skconv.plot draws components_
        return self

    def transform(self, X):
        distances = euclidean_distances(X, self.components_)
        return np.maximum(distances.mean(axis=1, keepdims=True) - distances, 0)


def main(n_images=1797, n_filters=200, n_patches=50_000):
    images, labels = make_digit_scenes(random_state=0)
    X, X_test, y, y_test = train_test_split(images[:n_images], labels[:n_images], random_state=0)

    scores = []
    for final_step in TriangleEncoder(n_filters), ThresholdEncoder(n_filters):
        encoder = make_pipeline(PatchNormalizer(), ZCAWhitener(), final_step)
        conv = ConvolutionalFeatures(encoder, patch_size=8, n_patches=n_patches, random_state=0)
        model = make_pipeline(conv, MeanPooler(grid=2), FeatureScaler(), RidgeHeadClassifier(4))
        scores.append(model.fit(X, y).score(X_test, y_test))
        execution_path = (
            "as a bank of filters" if hasattr(conv, "filters_") else "on explicit patches"
        )
        print(f"{type(final_step).__name__} runs {execution_path}, and scores {scores[-1]:.1%}.")
    return scores


if __name__ == "__main__":
    main()
