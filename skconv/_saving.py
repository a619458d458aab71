"""Saving and loading of models, without executing code from the file."""

import copy
import importlib
import io
import json
import os
import pkgutil
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import sklearn
from sklearn import feature_selection, metrics, model_selection
from sklearn.linear_model import LogisticRegression

from skconv._convolution import ConvolutionalFeatures
from skconv._images.spec import ImageSpec
from skconv._pipeline import ImagePipeline, SearchImageForm, attach_image_form
from skconv._utils.atomic_writes import PathLike, open_atomic
from skconv._utils.base import Estimator
from skconv._utils.composition import flatten_steps, get_input_steps
from skconv._utils.distributions import StoredDistribution, replace_distributions
from skconv._utils.errors import InputError, Parameter
from skconv._utils.skops_archive import Node, check_unpacked_size, edit_schema, import_skops_io

# Trusted besides skconv's estimators. skops adds scikit-learn's, and NumPy's arrays and scalars.
# Trees are omitted on purpose: compiled code follows their node indices without bounds checks.
KNOWN_TYPES: tuple[Any, ...] = (
    np.dtype,
    ImagePipeline,
    StoredDistribution,
    # A fitted search holds its splitter, its scorer and the scorer's metric.
    *(cls for cls in vars(model_selection).values() if hasattr(cls, "get_n_splits")),
    *(
        getattr(metrics, name)
        for name in metrics.__all__
        if name.endswith(("_score", "_error", "_loss", "_deviance", "_corrcoef"))
    ),
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.metrics._scorer._Scorer",
    "sklearn.model_selection._search_successive_halving.HalvingGridSearchCV",
    "sklearn.model_selection._search_successive_halving.HalvingRandomSearchCV",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.calibration._TemperatureScaling",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    feature_selection.chi2,
    feature_selection.f_classif,
    feature_selection.f_regression,
    feature_selection.mutual_info_classif,
    feature_selection.mutual_info_regression,
)

# scikit-learn warns of any change of version. These keep their fitted state from 1.9 to 1.10.
_COMPATIBLE_UPGRADE = re.compile(
    r"(Pipeline|FeatureUnion|FrozenEstimator|PCA|StandardScaler|LogisticRegression) "
    r"from 1\.(9|10)\.\d+ to 1\.10\."
)


def save(model: Any, path: PathLike) -> None:
    """Write a model to a file in the skops format. If that fails, an existing file is unchanged.

    Parameters
    ----------
    model : estimator
        Such as a fitted recipe.
    path : str or path
        The file to write.
    """
    skops_io = import_skops_io()

    if isinstance(model, str | os.PathLike):
        raise TypeError(f"model is the path {model}. The order is skconv.save(model, path).")
    if isinstance(getattr(model, "image_form_", None), SearchImageForm):  # `load` attaches it again
        del (model := copy.copy(model)).image_form_
    try:
        content = skops_io.dumps(replace_distributions(model))
    except RecursionError:
        raise ValueError(
            f"Cannot save {path}: a part of the model refers to itself, as a step does after "
            "set_fit_request. The skops format cannot hold that. Use joblib.dump."
        ) from None
    for name in skops_io.get_untrusted_types(data=content):
        try:
            pkgutil.resolve_name(name)
        except ValueError, AttributeError, ImportError:
            raise ValueError(
                f"Cannot save {path}: the model holds {name}, which load could not find by that "
                "name. Define it at the top level of a module, and not as a lambda."
            ) from None
    archive = edit_schema(io.BytesIO(content), _encode_false_keys)
    archive.seek(0)
    with open_atomic(path) as file:
        shutil.copyfileobj(archive, file)


def load(path: PathLike, *, trusted: Iterable[str | type] = ()) -> Any:
    """Read a model that `save` wrote, without running any code from the file.

    Parameters
    ----------
    path : str or path
        The file to read.
    trusted : list of str or type, default=()
        Types and functions to allow besides the estimators of skconv and scikit-learn, such as
        ``"my_package.MyEncoder"``. Loading may import and call them.

    Returns
    -------
    estimator
        The model.

    Raises
    ------
    ValueError
        If the file is not a model, is damaged, has a newer format or holds untrusted types, or
        if it unpacks to more than 100 MB and more than 20 times its size.
    """
    skops_io = import_skops_io()

    if isinstance(trusted, str | bool):
        raise ValueError(f"trusted must be a list of types or their names; got {trusted!r}.")
    trusted_names = [
        cls if isinstance(cls, str) else f"{cls.__module__}.{cls.__name__}"
        for cls in (*_find_estimator_classes(), *KNOWN_TYPES, *trusted)
    ]
    try:
        with Path(path).open("rb") as file:
            check_unpacked_size(file)
            archive = edit_schema(file, _update_compatible_version)
            try:
                model = skops_io.load(archive, trusted=trusted_names)
            except skops_io.exceptions.UntrustedTypesFoundException:
                type_names = set(skops_io.get_untrusted_types(file=file))
                raise InputError(
                    "it holds types that this skconv does not know. If you trust them, pass ",
                    Parameter("trusted", sorted(type_names - set(trusted_names))),
                    ".",
                ) from None
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RecursionError) as error:
        raise ValueError(
            f"Cannot load {path}: it was not written by skconv.save, or is truncated or damaged."
        ) from error
    except (ValueError, TypeError, AttributeError, ImportError) as error:
        raise InputError(f"Cannot load {path}: ", error) from error
    for step in flatten_steps(model):
        if type(step) is LogisticRegression:
            _upgrade_penalty(vars(step))
    _derive_format_1_form(model)
    attach_image_form(model)
    return model


def _encode_false_keys(node: Node) -> Node:
    """Store the dictionary key False as "", because skops would load ``bool("false")``."""
    if node.get("__loader__") == "DictNode":
        key_types = (key_type["__class__"] for key_type in node["key_types"]["content"])
        node["content"] = {
            "" if (key, key_type) == ("false", "bool") else key: value
            for (key, value), key_type in zip(node["content"].items(), key_types, strict=False)
        }
    return node


def _update_compatible_version(node: Node) -> Node:
    """Give a compatible estimator the installed scikit-learn's version, so that it does not warn.

    A warning filter would be shared by all threads.
    """
    match node:
        case {"__class__": name, "content": {"content": {"_sklearn_version": version_node}}}:
            version, installed = json.loads(version_node["content"]), sklearn.__version__
            upgrade = f"{name} from {version} to {installed}"
            if version != installed and _COMPATIBLE_UPGRADE.match(upgrade):
                version_node["content"] = json.dumps(installed)
                version_node.pop("__id__", None)  # other estimators share the node of that id
    return node


def _derive_format_1_form(model: Any) -> None:
    """Add `image_form_` to a first convolution of format 1. Its pooler's input gives the size."""
    for conv in get_input_steps(model):
        is_fitted = isinstance(conv, ConvolutionalFeatures) and hasattr(conv, "encoder_")
        if not is_fitted or "size" in getattr(conv, "image_form_", {}):
            continue
        pooler = next(iter(get_input_steps(model, (conv,))), None)
        map_size: Any = getattr(pooler, "input_shape_", (None, None))[:2]
        size = None
        if None not in map_size and np.max(conv.stride) == 1:  # a stride hides the last pixels
            margin = 0 if conv.padding == "same" else np.subtract(conv.patch_size_, 1)
            size = tuple(np.add(map_size, margin).tolist())
        value_range = conv.image_spec_ and conv.image_spec_.value_range
        has_bytes = value_range.dtype_max == 255 if value_range else conv.rescale == 1 / 255
        dtype = "uint8" if has_bytes else None
        options: Any = {"size": size, "channels": len(conv.center_), "dtype": dtype}
        conv.image_spec_ = ImageSpec(options, value_range)


def _find_estimator_classes(base: type[Estimator] = Estimator) -> Iterator[type]:
    """Yield the estimators that skconv defines, and import their modules."""
    importlib.import_module("skconv._exports")
    for cls in base.__subclasses__():
        if cls.__module__.startswith("skconv."):  # a user's subclass must be listed in `trusted`
            yield cls
            yield from _find_estimator_classes(cls)


def _upgrade_penalty(state: dict[str, Any]) -> None:
    """Give a logistic regression of 1.9 the parameters of 1.10, which cannot clone it otherwise."""
    defaults = LogisticRegression().get_params()
    if "alpha" not in state:
        state["alpha"], state["C"] = 1 / state["C"], defaults["C"]
        for name, old_default in (("dual", False), ("intercept_scaling", 1)):
            if state[name] == old_default:  # 1.10 warns of any value
                state[name] = defaults[name]
