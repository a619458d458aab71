import pytest
from shell import CLASSES, SMALL_RECIPE, get_output, write_class_directories

import skconv


def limit_patch_count(recipe, count=600):
    def build_recipe(*size, **options):
        model = recipe(*size, **options)
        return model.set_params(**{k: count for k in model.get_params() if k.endswith("n_patches")})

    return build_recipe


@pytest.fixture(scope="session")
def directory(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("photos"), dict.fromkeys(CLASSES, 6))


@pytest.fixture(scope="session")
def model(directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.skops"
    get_output("fit", directory, "-o", path, *SMALL_RECIPE)
    return path


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def use_small_recipes(short_training, monkeypatch):
    monkeypatch.setattr(
        "skconv.cli._demo.single_layer", limit_patch_count(skconv.recipes.single_layer, 2000)
    )
    for name in skconv.recipes.__all__:
        monkeypatch.setattr(skconv.recipes, name, limit_patch_count(getattr(skconv.recipes, name)))
