"""A segmentation, drawn over its image."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from skconv._engine.tiling import ImageTile
from skconv._images.validation import validate_images
from skconv._segmentation import PixelClassifier
from skconv._segmentation.masks import as_mask_views, iter_labelled_pixels
from skconv._utils.base import Array
from skconv._utils.composition import get_fitted_steps
from skconv._utils.validation import check_number
from skconv.plot._displays import Display
from skconv.plot._inspection import check_one_image
from skconv.plot._rendering import Channels, to_display_rgb

# Okabe and Ito's colours, which colour-blind readers can tell apart.
PALETTE = ("#e69f00", "#0072b2", "#009e73", "#cc79a7", "#f0e442", "#56b4e9", "#d55e00")
MAX_LEGEND_ROWS = 16


class SegmentationDisplay(Display):
    """An image, tinted by the class of each pixel.

    Parameters
    ----------
    image : ndarray of shape (height, width, 3)
        The image, as RGB in [0, 1].
    classes : ndarray of int, of shape (height, width)
        Each pixel's index into `names`, or -1 if it has no class.
    names : sequence of str
        The class names for the legend.
    strokes : ndarray of int, of shape (height, width), default=None
        Labels to draw in solid colour, given as `classes` is.
    alpha : float, default=0.4
        The opacity of the tint. 0 shows only the image, and 1 only the classes.
    """

    def __init__(
        self,
        image: Array,
        classes: Array,
        names: Sequence[str],
        *,
        strokes: Array | None = None,
        alpha: float = 0.4,
    ) -> None:
        check_number(alpha, "alpha", 0, 1, ends="[]")
        self.image, self.classes, self.names = image, classes, names
        self.strokes, self.alpha = strokes, alpha

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        image: Any,
        *,
        mask: Any = None,
        names: Mapping[int, str] | None = None,
        alpha: float = 0.4,
        channels: Channels = None,
        ax: Any = None,
    ) -> Self:
        """Segment one image, and draw the result over it.

        Parameters
        ----------
        estimator : fitted PixelClassifier
            Or a search over one.
        image : array
            One image, such as ``X[0]``.
        mask : array of shape (height, width), default=None
            The image's brush strokes, as `fit` takes them. They are drawn in solid colour.
        names : dict, default=None
            A name for each class, such as ``{1: "nucleus"}``. Others use `class_names_`.
        alpha : float, default=0.4
            The opacity of the tint. 0 shows only the image, and 1 only the classes.
        channels : sequence of int, default=None
            As for `filter_grid`.
        ax : matplotlib axes, default=None
            Where to draw; None makes a figure.
        """
        match get_fitted_steps(estimator):
            case [PixelClassifier() as model]:
                pass
            case _:
                raise ValueError(f"Expected a PixelClassifier, got {estimator!r}.")
        check_one_image(image)
        (view,) = validate_images(model, [image], reset=False)[0]
        predicted = model.predict(view)[0]
        missing = np.ma.getmaskarray(predicted)
        classes = np.where(missing, -1, np.searchsorted(model.classes_, np.ma.getdata(predicted)))
        pixels, _ = ImageTile(0, view, view.whole).read(model.nodata)
        masked_pixels = np.ma.masked_array(
            pixels, np.broadcast_to(missing[..., None], pixels.shape)
        )
        strokes = (
            None if mask is None else _mask_to_class_indices(model, as_mask_views([mask], [view]))
        )
        default_names = zip(model.classes_.tolist(), model.class_names_, strict=True)
        legend = [(names or {}).get(label, name) for label, name in default_names]
        picture = to_display_rgb(masked_pixels, channels)
        return cls(picture, classes, legend, strokes=strokes, alpha=alpha).plot(ax)

    def _draw_artists(self, ax: Any) -> None:
        from matplotlib import colormaps, colors, patches

        n_classes = len(self.names)
        continuous_palette = colormaps["turbo"](np.linspace(0, 1, n_classes))
        palette = (
            colors.to_rgba_array(PALETTE[:n_classes])
            if n_classes <= len(PALETTE)
            else continuous_palette
        )[:, :3]
        picture = self.image
        for indices, alpha in ((self.classes, self.alpha), (self.strokes, 1)):
            if indices is not None:
                picture = picture + alpha * (indices[..., None] >= 0) * (palette[indices] - picture)
        ax.imshow(picture.clip(0, 1))
        legend = ax.legend(
            [patches.Patch(color=colour) for colour in palette],
            self.names,
            loc="upper left",
            bbox_to_anchor=(1, 1),
            ncols=math.ceil(n_classes / MAX_LEGEND_ROWS),
            frameon=False,
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
        ax.set(xticks=[], yticks=[])


def _mask_to_class_indices(model: PixelClassifier, masks: list[Any]) -> Array:
    """Return the class index of each labelled pixel of `masks[0]`, and -1 elsewhere."""
    indices = np.full(masks[0].shape[:3], -1)
    for coordinates, labels in iter_labelled_pixels(masks, model.unlabelled_):
        if len(unknown_labels := np.setdiff1d(labels, model.classes_)):
            raise ValueError(
                f"The mask contains {unknown_labels[0]}, but the classes are "
                f"{model.classes_.tolist()}."
            )
        indices[*coordinates] = np.searchsorted(model.classes_, labels)
    return indices[0]
