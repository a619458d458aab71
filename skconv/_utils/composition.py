"""Traverse pipelines, unions and frozen estimators."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline

from skconv._cuda import check_device
from skconv._utils.base import Estimator


def flatten_steps(estimator: Any) -> list[Any]:
    """Return the steps that data passes through, with pipelines and frozen estimators unwrapped."""
    if estimator is None or isinstance(estimator, str):  # "passthrough"
        return []
    if type(estimator) is FrozenEstimator:
        return flatten_steps(estimator.estimator)
    # A subclass from another library may apply its steps differently.
    is_known = type(estimator).__module__.startswith(("sklearn.", "skconv."))
    if isinstance(estimator, Pipeline) and is_known:
        return [inner for _, step in estimator.steps for inner in flatten_steps(step)]
    return [estimator]


def get_fitted_steps(model: Any) -> list[Any]:
    """Return the steps that data passes through, with searches replaced by `best_estimator_`."""
    steps = []
    for step in flatten_steps(model):
        steps += (
            get_fitted_steps(step.best_estimator_) if hasattr(step, "best_estimator_") else [step]
        )
    return steps


class StepContext(NamedTuple):
    """A step, and the steps that precede it."""

    step: Any
    before: tuple[Any, ...]

    def compute_input(self, X: Any) -> Any:
        """Return what the step receives when the model is given `X`."""
        for earlier in self.before:
            X = earlier.transform(X)
        return X


def iter_steps(model: Any, before: tuple[Any, ...] = ()) -> Iterator[StepContext]:
    """Yield a model's steps in order, from inside unions and our wrappers too."""
    for step in get_fitted_steps(model):
        if hasattr(step, "symmetry") and hasattr(step, "transformer"):
            yield from iter_steps(getattr(step, "transformer_", step.transformer), before)
        elif hasattr(step, "layers") and hasattr(step, "pooler"):
            yield from iter_steps(getattr(step, "layers_", step.layers), before)
        elif isinstance(step, Estimator) and hasattr(step, "network_"):
            yield from iter_steps(step.network_, before)
        elif isinstance(step, FeatureUnion):
            for _, branch in step.transformer_list:
                yield from iter_steps(branch, before)
        else:
            yield StepContext(step, before)
        before = (*before, step)


def get_input_steps(model: Any, before: tuple[Any, ...] = ()) -> list[Any]:
    """Return the steps that receive the model's input, or the output of the steps `before`."""
    return [part.step for part in iter_steps(model) if part.before == before]


def get_wrapped_estimators(step: Any) -> list[Any]:
    """Return the fitted models inside one of scikit-learn's calibrators, ensembles and the like."""
    calibrated = [each.estimator for each in getattr(step, "calibrated_classifiers_", ())]
    single = [getattr(step, name) for name in ("estimator_", "regressor_") if hasattr(step, name)]
    return calibrated or list(getattr(step, "estimators_", single))


def set_check_values(model: Any, check: bool) -> None:
    """Turn the check of units and fill values on or off, in all layers of a model.

    Unlike ``set_params``, this also reaches the fitted layers inside `InvariantFeatures`,
    `LayerFeatures` and searches, so it needs no refit.

    Parameters
    ----------
    model : estimator
        A recipe, another pipeline or a `PixelClassifier`, fitted or not. It is changed in place.
    check : bool
        The new ``check_values``.
    """
    for step in _iter_nested_estimators(model):
        if hasattr(step, "check_values"):
            step.check_values = check


def set_device(model: Any, device: str) -> None:
    """Move all layers of a model to the GPU, or to the CPU.

    Like `set_check_values`, this reaches fitted layers too, and needs no refit.

    Parameters
    ----------
    model : estimator
        A recipe or another pipeline, fitted or not. It is changed in place.
    device : {"cpu", "cuda"}
        The new ``device``. Estimators of other libraries keep theirs.
    """
    check_device(device)
    for step in _iter_nested_estimators(model):
        if isinstance(step, Estimator) and hasattr(step, "device"):
            step.device = device


def _iter_nested_estimators(model: Any) -> Iterator[Any]:
    """Yield the estimators in a model: its parameters, its fitted layers and their parameters."""
    for step in (model, *(part.step for part in iter_steps(model))):
        yield from (step, *step.get_params().values()) if hasattr(step, "get_params") else ()
    for inner in itertools.chain.from_iterable(map(get_wrapped_estimators, get_input_steps(model))):
        yield from _iter_nested_estimators(inner)


def has_frozen_step(estimator: Any) -> bool:
    """Return whether any part of `estimator` was fitted elsewhere."""
    parts = [estimator, *estimator.get_params().values()]
    return any(isinstance(part, FrozenEstimator) for part in parts)


def clone_with_seeds(estimator: Any, rng: np.random.RandomState) -> Any:
    """Clone `estimator`, and seed each nested `random_state` that is None."""
    copy = clone(estimator)
    for name, value in sorted(copy.get_params().items(), key=lambda item: item[0]):
        if name.rpartition("__")[2] == "random_state" and value is None:
            copy.set_params(**{name: rng.randint(2**31 - 1)})
    return copy
