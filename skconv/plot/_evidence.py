"""Attribution maps: the contribution of each image region to a prediction."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils import gen_batches

from skconv._heads import NoveltyDetector
from skconv._segmentation import PixelClassifier
from skconv._streaming import BATCH_BYTES
from skconv._utils.base import Array
from skconv._utils.validation import check_number, check_option
from skconv.plot._displays import Display
from skconv.plot._inspection import has_global_pooling, read_image, to_input_layout
from skconv.plot._rendering import Channels, to_display_rgb

# The default spot width of each method. An isolated spot must contain several objects.
DEFAULT_SPOT_SIZES = {"alone": 0.35, "wipe": 0.2}
SPOTS_PER_WIDTH = 3  # so that neighbouring spots overlap, and the picture is smooth
GAP_FRACTION = 0.04  # of the image's longer side, between the image and its evidence


class EvidenceDisplay(Display):
    """An image beside a map of each region's contribution to a prediction.

    Red regions raise the class's score or the predicted value, and blue regions lower it.
    The map comes from the model's own predictions for altered copies of the image, so it suits
    any layers, symmetry and head.

    Parameters
    ----------
    image : ndarray of shape (height, width, 3)
        The image, as RGB in [0, 1].
    evidence : ndarray of shape (rows, columns)
        The evidence of spots at the centres of a grid's cells.
    label : str, default="Evidence"
        The label of the colour bar.
    """

    def __init__(self, image: Array, evidence: Array, *, label: str = "Evidence") -> None:
        self.image, self.evidence, self.label = image, evidence, label

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        image: Any,
        *,
        target: Any = None,
        method: str = "auto",
        spot: float | None = None,
        channels: Channels = None,
        ax: Any = None,
    ) -> Self:
        """Draw the evidence in one image.

        Parameters
        ----------
        estimator : fitted classifier, regressor or novelty detector
            One that takes images. A class's score is its decision function, or else its
            probability. A detector's is the distance from its training images.
        image : array
            One image, such as ``X[0]``.
        target : label or int, default=None
            A class, by default the predicted one; or a regressor's output, by default the first.
        method : {"auto", "alone", "wipe"}, default="auto"
            "alone" fills the image with mirror images of one spot, and shows how far the class
            then leads the best other class, or how far the predicted value rises. "wipe" paints
            one spot in the image's mean colour, and shows how far the value, or the class's lead
            over the mean of the others, falls. "auto" is "alone" for a model that pools over the
            whole image, as `recipes.tiles` does, and "wipe" for one that pools over a grid.
        spot : float, default=None
            The spot's width, as a fraction of the image's side. None is 0.35 for "alone" and 0.2
            for "wipe". The map takes about ``(3 / spot) ** 2`` predictions.
        channels : sequence of int, default=None
            As for `filter_grid`.
        ax : matplotlib axes, default=None
            Where to draw; None makes a figure.
        """
        check_option(method, "method", ("auto", *DEFAULT_SPOT_SIZES))
        if isinstance(estimator, PixelClassifier):
            raise ValueError(
                "A PixelClassifier already predicts each pixel. Draw it with "
                "SegmentationDisplay, or show its predict_proba."
            )
        pixels = read_image(estimator, image)
        if method == "auto":
            method = "alone" if has_global_pooling(estimator) else "wipe"
        spot = DEFAULT_SPOT_SIZES[method] if spot is None else spot
        check_number(spot, "spot", 0, 1, ends="(]")
        input_batch = to_input_layout(estimator, image, pixels[None])
        column, label = _resolve_target(estimator, input_batch, target)

        def score_images(copies: Array) -> Array:
            aggregate: Any = np.max if method == "alone" else np.mean
            return _compute_target_scores(
                estimator, to_input_layout(estimator, image, copies), column, aggregate
            )

        width = spot * math.sqrt(pixels.shape[0] * pixels.shape[1])
        if method == "wipe":
            evidence = _compute_occlusion_evidence(score_images, pixels, width)
        else:
            baseline = score_images(pixels[None])[0] if is_regressor(estimator) else 0
            evidence = _compute_isolation_evidence(
                lambda copies: score_images(copies) - baseline, pixels, width
            )
        return cls(to_display_rgb(pixels, channels), evidence, label=label).plot(ax)

    def _draw_artists(self, ax: Any) -> None:
        height, width = self.image.shape[:2]
        left, peak = width + GAP_FRACTION * max(height, width), np.abs(self.evidence).max() or 1
        map_extent = left, left + width, height, 0
        ax.imshow(self.image, extent=(0, width, height, 0))
        artist = ax.imshow(
            self.evidence,
            cmap="RdBu_r",
            vmin=-peak,
            vmax=peak,
            extent=map_extent,
            interpolation="bicubic",
            interpolation_stage="data",
        )
        # Overlay the image's dark areas faintly, as a spatial reference.
        overlay = np.zeros((height, width, 4))
        overlay[..., 3] = 0.35 * (
            1 - to_display_rgb(self.image.mean(axis=2)[..., None], None)[..., 0]
        )
        ax.imshow(overlay, extent=map_extent)
        colorbar = ax.figure.colorbar(artist, cax=ax.inset_axes((1.02, 0, 0.025, 1)))
        colorbar.set_label(self.label, parse_math=False)
        ax.set(xlim=(0, left + width), ylim=(height, 0), xticks=[], yticks=[], frame_on=False)


def _is_detector(estimator: Any) -> bool:
    return isinstance(estimator, Pipeline) and isinstance(estimator[-1], NoveltyDetector)


def _resolve_target(estimator: Any, batch: Array, target: Any) -> tuple[int, str]:
    """Return the index of the score column for `target`, and the colour bar's label."""
    if is_regressor(estimator):
        column = 0 if target is None else target
        check_number(column, "target", 0, np.size(estimator.predict(batch)), integer=True)
        return column, "Effect on the predicted value"
    if _is_detector(estimator):
        return 0, "Evidence of novelty"
    if not is_classifier(estimator):
        raise ValueError(
            "Evidence needs a model that ends in a classifier or a regressor, or a NoveltyDetector."
        )
    classes = estimator.classes_.tolist()
    target = estimator.predict(batch)[0] if target is None else target
    if target not in classes:
        raise ValueError(f"target must be one of the classes, {classes}; got {target!r}.")
    return classes.index(target), f"Evidence for {target}"


def _compute_target_scores(
    estimator: Any, images: Array, column: int, aggregate: Callable[..., Array]
) -> Array:
    """Return a regressor's output, or a class's score minus `aggregate` of the other scores."""
    if is_regressor(estimator):
        return np.reshape(estimator.predict(images), (len(images), -1))[:, column]
    if _is_detector(estimator):  # the p-values are too coarse, and saturate
        return estimator[-1].get_reference_set().compute_distances(estimator[:-1].transform(images))
    # Prefer logits, because probabilities saturate.
    method = "decision_function" if hasattr(estimator, "decision_function") else "predict_proba"
    scores = getattr(estimator, method)(images)
    if scores.ndim == 1:
        return scores if column else -scores
    return scores[:, column] - aggregate(np.delete(scores, column, axis=1), axis=1)


def _compute_isolation_evidence(
    score_images: Callable[[Array], Array], pixels: Array, width: float
) -> Array:
    """Score each spot, tiled to fill the image. Mostly missing spots get zero evidence."""
    row_indices, column_indices = (
        _compute_reflection_indices(length, width) for length in pixels.shape[:2]
    )
    evidence = np.zeros((len(row_indices), len(column_indices)))
    for rows, columns in _split_spots_into_batches(evidence.shape, pixels):
        copies = pixels[row_indices[rows, :, None], column_indices[columns, None, :]]
        if (is_valid := np.ma.getmaskarray(copies).any(axis=3).mean(axis=(1, 2)) < 0.5).any():
            evidence[rows[is_valid], columns[is_valid]] = score_images(copies[is_valid])
    return evidence


def _compute_occlusion_evidence(
    score_images: Callable[[Array], Array], pixels: Array, width: float
) -> Array:
    """Return the decrease of the score when each spot is replaced by the mean colour."""
    row_opacities, column_opacities = (
        _compute_spot_opacities(length, width) for length in pixels.shape[:2]
    )
    evidence = np.full((len(row_opacities), len(column_opacities)), score_images(pixels[None])[0])
    for rows, columns in _split_spots_into_batches(evidence.shape, pixels):
        copies = _occlude_spots(
            pixels, row_opacities[rows, :, None] * column_opacities[columns, None, :]
        )
        evidence[rows, columns] -= score_images(copies)
    return evidence


def _split_spots_into_batches(shape: tuple[int, ...], pixels: Array) -> list[Array]:
    """Return the row and column indices of a grid's spots, in batches of `BATCH_BYTES`."""
    indices, batch_size = np.indices(shape).reshape(2, -1), max(1, BATCH_BYTES // (8 * pixels.size))
    return [indices[:, batch] for batch in gen_batches(indices.shape[1], batch_size)]


def _compute_spot_centres(length: int, width: float) -> Array:
    """Return the spots' centre coordinates along one axis, (spots, 1)."""
    count = min(length, max(1, round(SPOTS_PER_WIDTH * length / width)))
    return (np.arange(count)[:, None] + 0.5) * length / count


def _compute_reflection_indices(length: int, width: float) -> Array:
    """Return the indices, (spots, length), that fill an axis with reflections of each spot."""
    size = min(length, max(1, round(width)))
    starts = (
        np.rint(_compute_spot_centres(length, width) - size / 2).clip(0, length - size).astype(int)
    )
    offsets = (np.arange(length) - starts) % (2 * size)
    return starts + np.minimum(offsets, 2 * size - 1 - offsets)


def _compute_spot_opacities(length: int, width: float) -> Array:
    """Return each spot's opacity along one axis, (spots, length), with a FWHM of `width`."""
    # A sharp edge would itself activate the filters.
    return 0.5 ** (
        (2 * (np.arange(length) + 0.5 - _compute_spot_centres(length, width)) / width) ** 4
    )


def _occlude_spots(pixels: Array, opacities: Array) -> Array:
    """Return an occluded copy of the image for each spot, with the same dtype and mask."""
    values, missing = np.ma.getdata(pixels), np.ma.getmaskarray(pixels)
    filled_pixels = np.ma.filled(pixels.astype(np.float64), 0)
    mean = filled_pixels.sum(axis=(0, 1)) / np.maximum((~missing).sum(axis=(0, 1)), 1)
    copies = filled_pixels + opacities[..., None] * (mean - filled_pixels)
    copies = (copies if values.dtype.kind == "f" else np.rint(copies)).astype(values.dtype)
    return np.ma.masked_array(
        np.where(missing, values, copies), np.broadcast_to(missing, copies.shape)
    )
