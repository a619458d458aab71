"""The original pipeline does each piece of work once. These tests count calls, not seconds."""

import pickle
from collections import Counter

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline

from skconv import ConvolutionalFeatures, MeanPooler, SparseAutoencoder, ZCAWhitener, recipes
from skconv._kernels import fused, packing

IMAGE_COUNT, FOLD_COUNT, ALPHAS = 12, 2, [0.1, 0.2, 0.4]
IMAGES = np.random.default_rng(0).integers(256, size=(IMAGE_COUNT, 16, 16, 3), dtype=np.uint8)
LABELS = np.arange(IMAGE_COUNT) % 2

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(params=["recipe", "assembled"])
def model(request):
    encoder = Pipeline([("zca", ZCAWhitener()), ("autoencoder", SparseAutoencoder())])
    steps = [("conv", ConvolutionalFeatures(encoder)), ("pool", MeanPooler(3))]
    assembled = Pipeline([*steps, ("head", LogisticRegression())])
    return (recipes.ufldl() if request.param == "recipe" else assembled).set_params(
        conv__n_patches=200,
        conv__n_jobs=1,
        conv__encoder__autoencoder__n_components=8,
        conv__encoder__autoencoder__max_iter=2,
    )


@pytest.fixture
def counts(monkeypatch):
    """Count the fits of each encoder step, the packings of filters and the convolved images."""
    counts = Counter()

    def count_calls(owner, name, key, measure=lambda argument: 1):
        function = getattr(owner, name)

        def record_call(argument, *arguments, **options):
            counts[key] += measure(argument)
            return function(argument, *arguments, **options)

        monkeypatch.setattr(owner, name, record_call)

    count_calls(ZCAWhitener, "fit", "whitenings")
    count_calls(SparseAutoencoder, "fit", "trainings")
    count_calls(packing, "_move_stride_to_channels", "packings")
    count_calls(fused, "convolve_and_pool", "images", len)
    return counts


def test_fit_trains_once_and_convolves_each_image_once(model, counts):
    model.fit(IMAGES, LABELS).predict(IMAGES[:5])
    assert counts == {"whitenings": 1, "trainings": 1, "packings": 1, "images": IMAGE_COUNT + 5}


def test_an_unpickled_model_packs_its_filters_once(model, counts):
    loaded = pickle.loads(pickle.dumps(model.fit(IMAGES, LABELS)))
    counts.clear()
    for image in IMAGES:
        loaded.predict(image[None])
    assert counts == {"packings": 1, "images": IMAGE_COUNT}


@pytest.mark.parametrize("has_memory", [False, True])
def test_a_search_of_the_head_reuses_the_features_in_memory(model, counts, has_memory, tmp_path):
    model.set_params(memory=str(tmp_path) if has_memory else None)
    GridSearchCV(model, {"head__alpha": ALPHAS}, cv=FOLD_COUNT).fit(IMAGES, LABELS)
    fits_per_fold = 1 if has_memory else len(ALPHAS)
    assert counts["whitenings"] == counts["trainings"] == FOLD_COUNT * fits_per_fold + 1
    # scikit-learn caches no transform of a test fold, and the last pass is that of the refit.
    pass_count = (FOLD_COUNT - 1) * fits_per_fold + len(ALPHAS) + 1
    assert counts["images"] == pass_count * IMAGE_COUNT
