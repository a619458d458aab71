"""What does a sparse autoencoder learn from grey photographs? The first UFLDL exercise.

Edges, at many positions and angles. The exercise's photographs have a flattened spectrum, so
these are filtered likewise.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import gaussian_laplace
from sklearn.datasets import load_sample_images
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skconv import ConvolutionalFeatures, SparseAutoencoder
from skconv.plot import FilterDisplay, TrainingCurveDisplay


def rescale_for_sigmoid(patches):
    """Remove each patch's mean, clip at 3 standard deviations, and map to [0.1, 0.9]."""
    patches = patches - patches.mean(axis=1, keepdims=True)
    return 0.5 + 0.4 * np.clip(patches / 3, -1, 1)


def main(n_patches=10_000, n_filters=25):
    grey = np.mean(load_sample_images().images, axis=3)
    images = gaussian_laplace(grey, 1.2, axes=(1, 2))
    images /= images.std()

    autoencoder = SparseAutoencoder(
        n_filters,
        decoder="sigmoid",
        sparsity=0.01,
        sparsity_weight=3,
        weight_decay=1e-4,
        solver="lbfgs",
    )
    encoder = make_pipeline(FunctionTransformer(rescale_for_sigmoid), autoencoder)
    model = ConvolutionalFeatures(encoder, n_patches=n_patches, rescale=None, random_state=0)
    model.fit(images)

    _, (left, right) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
    FilterDisplay.from_estimator(model, ax=left)
    curve = TrainingCurveDisplay.from_estimator(model, ax=right).loss_curve
    print(f"The objective fell from {curve[0]:.3f} to {curve[-1]:.3f} in {len(curve)} iterations.")
    return curve


if __name__ == "__main__":
    main()
    plt.show()
