"""Learn, without labels, the linear map under which similar images have close features."""

import math
from typing import Any

import numpy as np
from sklearn.preprocessing import normalize

from skconv._utils.base import Array

VARIANCE_FLOOR = 2  # in multiples of the mean variance
# Further axes fit the noise of individual training images. Those would then be closer to each other
# than to new images, which would mislead the head's novelty score.
ROWS_PER_COMPONENT = 4


def compute_feature_scale(variances: list[Array]) -> Array:
    """Return factors that standardise the features, and give each layer the same total variance.

    With few labels, the high variance floor keeps the many weak features from dominating.
    """
    floor = VARIANCE_FLOOR * np.concatenate(variances).mean() or 1
    scales = []
    for variance in variances:
        total_variance = (variance / (variance + floor)).sum() or 1
        scales.append(((variance + floor) * total_variance) ** -0.5)
    return np.concatenate(scales)


def learn_nuisance_components(differences: Array, shrinkage: float) -> Array:
    """Return the components for `attenuate_components` that whiten the rows of `differences`.

    Their covariance is modelled by its leading axes, and by the next eigenvalue in all other
    directions. `shrinkage` times its trace is added to every eigenvalue.
    """
    centered = differences - differences.mean(axis=0)
    variances, vectors = np.linalg.eigh(centered @ centered.T)
    ridge = shrinkage * variances.sum() or 1
    count = math.ceil(len(differences) / ROWS_PER_COMPONENT)
    floor = variances[:-count].max(initial=0)
    variances, vectors = variances[-count:].clip(floor), vectors[:, -count:]
    attenuation = 1 - np.sqrt((floor + ridge) / (variances + ridge))
    axes = normalize(vectors.T @ centered)
    return np.sqrt(attenuation)[:, None] * axes


def attenuate_components(rows: Any, components: Array) -> Any:
    """Multiply `rows`, an array or a graph node, by I - components.T @ components."""
    return rows - rows @ components.T @ components
