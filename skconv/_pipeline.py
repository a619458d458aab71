"""The pipeline that recipes return, and the `image_form_` of whole models."""

import contextlib
from collections import UserDict
from collections.abc import Iterator
from typing import Any, Self

from sklearn.pipeline import Pipeline
from sklearn.utils.metaestimators import available_if

from skconv._images.estimator import find_input_step, get_image_spec


def _base_has(method_name: str) -> Any:
    return lambda self: hasattr(super(ImagePipeline, self), method_name)


class ImagePipeline(Pipeline):
    """A ``Pipeline`` that is never left half fitted.

    If a fit fails or is interrupted, every step returns to its previous state. The parameters are
    those of ``Pipeline``.

    Attributes
    ----------
    image_form_ : dict
        The arguments of `datasets.ImageFiles` that read new files as the training images were
        read. A value that you assign holds until the next fit.
    """

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Fit all steps, as ``Pipeline.fit`` does."""
        with self._restore_on_error():
            return super().fit(X, y, **params)

    @available_if(_base_has("fit_transform"))
    def fit_transform(self, X: Any, y: Any = None, **params: Any) -> Any:
        """Fit all steps and transform `X`, as ``Pipeline.fit_transform`` does."""
        with self._restore_on_error():
            return super().fit_transform(X, y, **params)

    @available_if(_base_has("fit_predict"))
    def fit_predict(self, X: Any, y: Any = None, **params: Any) -> Any:
        """Fit all steps and predict for `X`, as ``Pipeline.fit_predict`` does."""
        with self._restore_on_error():
            return super().fit_predict(X, y, **params)

    @contextlib.contextmanager
    def _restore_on_error(self) -> Iterator[None]:
        for name, step in self.steps:
            if isinstance(step, type):
                raise TypeError(
                    f"The step {name!r} is a class. Pass an instance: {step.__name__}()."
                )
        # A fit assigns new attributes and leaves the old values intact, so shallow copies suffice.
        estimators = (self, *self.get_params().values())
        states = [(each, dict(vars(each))) for each in estimators if _is_estimator(each)]
        # What `select_recipe` recorded about the previous training set.
        getattr(self[-1], "__dict__", {}).pop("training_record_", None)
        self.__dict__.pop("image_form_", None)
        try:
            yield
        except BaseException:
            for estimator, state in states:
                estimator.__dict__ = state
            raise

    @property
    def image_form_(self) -> Any:
        if "image_form_" in vars(self):
            return vars(self)["image_form_"]
        if (spec := get_image_spec(self)) is None:
            raise AttributeError("This pipeline has no fitted step that reads images.")
        return spec.options

    @image_form_.setter
    def image_form_(self, options: Any) -> None:
        if getattr(step := find_input_step(self), "image_spec_", None):
            step.image_form_ = options
            self.__dict__.pop("image_form_", None)
        else:
            self.__dict__["image_form_"] = options


def _is_estimator(value: Any) -> bool:
    return hasattr(value, "get_params") and hasattr(value, "__dict__") and type(value) is not type


class SearchImageForm(UserDict[str, Any]):
    """The `image_form_` of a loaded search: that of its current best estimator."""

    def __init__(self, search: Any) -> None:
        self.search = search

    @property
    def data(self) -> Any:  # type: ignore[override]
        return getattr(get_image_spec(self.search.best_estimator_), "options", {})

    def __or__(self, other: Any) -> Any:
        return self.data | other

    def copy(self) -> Any:
        return self.data.copy()


def attach_image_form(model: Any) -> None:
    """Give a loaded pipeline or search an `image_form_` that follows its input step."""
    pipeline = getattr(model, "best_estimator_", model)
    if type(pipeline) not in (Pipeline, ImagePipeline):
        return
    pipeline.__class__ = ImagePipeline
    for owner in dict.fromkeys([pipeline, model]):
        options = vars(owner).pop("image_form_", None)
        # Format 2 stored a copy of the input step's form, and marked it with its repr.
        if repr(options) != vars(owner).pop("_shown_form", None) and options:
            pipeline.image_form_ = options
    if model is not pipeline and hasattr(pipeline, "image_form_"):
        model.image_form_ = SearchImageForm(model)
