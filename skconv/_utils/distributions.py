"""SciPy's distributions in model files, which name this module.

A distribution's own state holds source code that SciPy executes when it restores the state, so a
model file stores only the distribution's name and arguments.
"""

from typing import Any

import scipy.stats
from sklearn.base import BaseEstimator

_FAMILY_TYPES = (scipy.stats.rv_continuous, scipy.stats.rv_discrete)


class StoredDistribution:
    """A placeholder that skops saves as a call of this class, which returns the distribution."""

    arguments: tuple

    def __new__(cls, name: str, args: tuple, kwargs: dict[str, Any], values: Any) -> Any:
        family = scipy.stats.rv_discrete(values=values) if values else vars(scipy.stats).get(name)
        if not isinstance(family, _FAMILY_TYPES):
            raise ValueError(f"scipy.stats has no distribution named {name!r}.")
        return family(*args, **kwargs)

    def __reduce__(self) -> tuple:
        return type(self), self.arguments


def replace_distributions(value: Any) -> Any:
    """Return `value` with placeholders for its distributions, copying only their containers."""
    if isinstance(value, (*_FAMILY_TYPES, scipy.stats.distributions.rv_frozen)):
        return _create_placeholder(value)
    if isinstance(value, BaseEstimator):
        # Private attributes include caches, which are not saved and may have reference cycles.
        state = {name: item for name, item in vars(value).items() if not name.startswith("_")}
        if (new_state := replace_distributions(state)) is not state:
            estimator = object.__new__(type(value))
            vars(estimator).update(vars(value) | new_state)
            return estimator
    elif type(value) in (dict, list, tuple):
        items = value if isinstance(value, dict) else dict(enumerate(value))
        replaced = {key: replace_distributions(item) for key, item in items.items()}
        if any(replaced[key] is not item for key, item in items.items()):
            return replaced if isinstance(value, dict) else type(value)(replaced.values())
    return value


def _create_placeholder(distribution: Any) -> Any:
    """Return a `StoredDistribution`, or `distribution` itself if SciPy does not define it."""
    family = getattr(distribution, "dist", distribution)
    values = (family.xk, family.pk) if hasattr(family, "xk") else None
    if not values and type(vars(scipy.stats).get(family.name)) is not type(family):
        return distribution
    args, kwargs = getattr(distribution, "args", ()), getattr(distribution, "kwds", {})
    placeholder = object.__new__(StoredDistribution)
    placeholder.arguments = family.name, args, kwargs, values
    return placeholder
