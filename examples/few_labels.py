"""I have many images and few labels. How do I use them all, and tune the classifier cheaply?

Filters need no labels, so they are learned from every image. The labelled images' features are
then computed once, and only the classifier is searched.
"""

from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline

from skconv import recipes
from skconv.datasets import make_digit_scenes


def main(n_images=1797, n_labels=200, n_filters=400, n_patches=50_000):
    images, labels = make_digit_scenes(random_state=0)
    X, X_test, y, y_test = train_test_split(images[:n_images], labels[:n_images], random_state=0)
    X_labelled, _, y_labelled, _ = train_test_split(
        X, y, train_size=n_labels, stratify=y, random_state=0
    )

    features = recipes.single_layer(n_filters, random_state=0)[:-1]  # all but the classifier
    features.set_params(conv__n_patches=n_patches).fit(X)

    # Frozen steps are not fitted again. The search comes after them, so that all its folds and
    # candidates share one pass over the images.
    search = GridSearchCV(RidgeClassifier(), {"alpha": [1, 10, 100, 1000, 10_000]})
    model = make_pipeline(FrozenEstimator(features), search).fit(X_labelled, y_labelled)

    accuracy = model.score(X_test, y_test)
    print(f"{len(X)} images and {n_labels} labels: {search.best_params_} scores {accuracy:.1%}.")
    return accuracy


if __name__ == "__main__":
    main()
