"""How much do learned filters gain over raw pixels? The UFLDL colour exercises, step by step.

The images are digits on photographs. For your own, use `skconv.datasets.load_image_folder`.
"""

import matplotlib.pyplot as plt
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skconv import ConvolutionalFeatures, MeanPooler, SparseAutoencoder, ZCAWhitener
from skconv.datasets import make_digit_scenes
from skconv.plot import FilterDisplay


def main(n_images=1797, n_filters=400, n_patches=100_000):
    images, labels = make_digit_scenes(random_state=0)
    X, X_test, y, y_test = train_test_split(images[:n_images], labels[:n_images], random_state=0)

    encoder = make_pipeline(ZCAWhitener(epsilon=0.1), SparseAutoencoder(n_filters))
    model = make_pipeline(
        ConvolutionalFeatures(encoder, patch_size=8, n_patches=n_patches, random_state=0),
        MeanPooler(10),  # 28 pixels give maps of 21, and so 2x2 regions
        StandardScaler(),  # not in the exercise; the default penalty needs scaled features
        LogisticRegression(max_iter=2000),
    )
    model_score = model.fit(X, y).score(X_test, y_test)

    pixel_model = RidgeClassifier(alpha=100).fit(X.reshape(len(X), -1) / 255, y)
    pixel_score = pixel_model.score(X_test.reshape(len(X_test), -1) / 255, y_test)
    print(f"Accuracy: {pixel_score:.1%} on raw pixels, {model_score:.1%} on learned features.")
    FilterDisplay.from_estimator(model)
    return pixel_score, model_score


if __name__ == "__main__":
    main()
    plt.show()
