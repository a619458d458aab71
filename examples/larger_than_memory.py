"""How do I train my own classifier when the features do not fit in memory?

A recipe's own head needs nothing: it reads a temporary file in batches. For another classifier,
write the features to a file once, and stream it through `partial_fit`. No step holds more than a
batch of rows, so the images can also be a memmap, a Zarr array or a directory of files.
"""

import tempfile
from pathlib import Path

import numpy as np
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import gen_batches

from skconv import recipes, write_features
from skconv.datasets import make_digit_scenes


def train_from_file(path, y, *, epochs=10, batch_size=256):
    rows = np.load(path, mmap_mode="r")
    scaler = StandardScaler()
    for batch in gen_batches(len(rows), batch_size):
        scaler.partial_fit(rows[batch])

    classifier = SGDClassifier("log_loss", learning_rate="constant", eta0=1e-3, random_state=0)
    rng, classes = np.random.default_rng(0), np.unique(y)
    for _ in range(epochs):
        order = rng.permutation(len(rows))  # SGD needs mixed classes in each batch
        for batch in gen_batches(len(rows), batch_size):
            index = np.sort(order[batch])  # sequential reads are faster
            classifier.partial_fit(scaler.transform(rows[index]), y[index], classes=classes)
    return scaler, classifier


def main(n_images=1797, n_filters=400, n_patches=50_000):
    images, labels = make_digit_scenes(random_state=0)
    X, X_test, y, y_test = train_test_split(images[:n_images], labels[:n_images], random_state=0)

    # Without the scaler and the head, fitting reads only a sample of patches.
    features = recipes.single_layer(n_filters, random_state=0)[:-2]
    features.set_params(conv__n_patches=n_patches).fit(X)

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "features.npy")
        write_features(features, X, path)
        print(f"Wrote {path.stat().st_size / 1e6:.0f} MB of features.")
        model = make_pipeline(features, *train_from_file(path, y))

    accuracy = model.score(X_test, y_test)
    print(f"Accuracy: {accuracy:.1%}.")
    return accuracy


if __name__ == "__main__":
    main()
