"""Displays of filters, patches, feature maps and training."""

from typing import Any, Self

import numpy as np
import scipy.linalg

from skconv._engine.layers import transform_to_dense
from skconv._patches.sampling import sample_patches
from skconv._utils.base import Array, Seed
from skconv._utils.composition import flatten_steps
from skconv._utils.errors import import_optional
from skconv._utils.validation import check_number
from skconv._whitening import ZCAWhitener
from skconv.plot._inspection import find_convolutions, get_convolution, read_image, to_input_layout
from skconv.plot._rendering import (
    Channels,
    arrange_signed_tiles,
    arrange_tiles,
    as_rgb,
    compute_grid_shape,
    filter_grid,
    to_display_rgb,
)

MAP_SAMPLE_SIZE = 2000  # positions that are sampled to select dissimilar maps
UPPER_PERCENTILE = 99  # of the colour scale, so that a few peaks do not darken a map


class Display:
    """The base class of displays, which store computed data and draw it on any axes."""

    def plot(self, ax: Any = None) -> Self:
        """Draw on the matplotlib axes `ax`, or in a new figure, and set `ax_` and `figure_`."""
        if ax is None:
            _, ax = import_optional("matplotlib.pyplot", "plot").subplots(layout="constrained")
        self.ax_, self.figure_ = ax, ax.figure
        self._draw_artists(ax)
        return self

    def _draw_artists(self, ax: Any) -> None:
        raise NotImplementedError


class FilterDisplay(Display):
    """The grid of a model's filters.

    Parameters
    ----------
    picture : ndarray of shape (height, width, 3)
        What `filter_grid` returns.
    """

    def __init__(self, picture: Array) -> None:
        self.picture = picture

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        *,
        layer: int = 0,
        n_filters: int = 400,
        channels: Channels = None,
        ax: Any = None,
    ) -> Self:
        """Draw a convolution's filters; the arguments are those of `filter_grid`."""
        picture = filter_grid(estimator, layer=layer, n_filters=n_filters, channels=channels)
        return cls(picture).plot(ax)

    def _draw_artists(self, ax: Any) -> None:
        ax.imshow(self.picture)
        ax.set_axis_off()


class WhiteningDisplay(Display):
    """The same patches before and after whitening.

    Parameters
    ----------
    before : ndarray of shape (n_patches, height, width, channels)
        The patches, in the images' own units and colours.
    after : ndarray of the same shape
        The whitened patches. Zero is drawn as mid-grey.
    channels : sequence of int, default=None
        As for `filter_grid`.
    """

    def __init__(self, before: Array, after: Array, *, channels: Channels = None) -> None:
        self.before, self.after, self.channels = before, after, channels

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        *,
        n_patches: int = 64,
        channels: Channels = None,
        random_state: Seed = None,
        ax: Any = None,
    ) -> Self:
        """Draw random patches of `X`, before and after the first convolution's whitener.

        Parameters
        ----------
        estimator : fitted estimator
            Its first convolution's encoder must have a `ZCAWhitener`.
        X : images
            As `estimator` takes them.
        n_patches : int, default=64
            How many patches to show.
        channels : sequence of int, default=None
            As for `filter_grid`.
        random_state : int, RandomState or None, default=None
            Seeds the choice of patches.
        ax : matplotlib axes, default=None
            Where to draw; None makes a figure.
        """
        context = get_convolution(estimator)
        conv, steps = context.step, flatten_steps(context.step.encoder_)
        whitener_indices = [i for i, step in enumerate(steps) if isinstance(step, ZCAWhitener)]
        if not whitener_indices:
            raise ValueError(f"The encoder {conv.encoder_!r} has no ZCAWhitener.")
        shape = n_patches, *conv.patch_size_, len(conv.center_)
        pixels = sample_patches(
            context.compute_input(X),
            patch_size=conv.patch_size_,
            n_patches=n_patches,
            nodata=conv.nodata,
            image_shape=conv.image_shape,
            channel_axis=conv.channel_axis,
            random_state=random_state,
        )
        if pixels.size != np.prod(shape):
            raise ValueError(f"X must have the model's number of channels, {shape[3]}.")
        before = pixels.reshape(shape)
        rows = ((before - conv.center_) * conv.scale_).reshape(n_patches, -1)
        for step in steps[: whitener_indices[0] + 1]:
            rows = transform_to_dense(step, rows)
        return cls(before, rows.reshape(shape), channels=channels).plot(ax)

    def _draw_artists(self, ax: Any) -> None:
        left = arrange_tiles(to_display_rgb(self.before, self.channels))
        right = arrange_signed_tiles(as_rgb(self.after, self.channels))
        width = left.shape[1]
        gap = np.full_like(left[:, : width // 12], 255)
        ax.imshow(np.hstack([left, gap, right]))
        ax.set_xticks([width / 2, 1.5 * width + gap.shape[1]], ["Patches", "Whitened"])
        ax.set(yticks=[], frame_on=False)
        ax.tick_params(length=0)


class FeatureMapDisplay(Display):
    """An image, and some of its feature maps.

    Parameters
    ----------
    image : ndarray of shape (height, width, 3)
        The image, as RGB in [0, 1].
    maps : ndarray of shape (rows, columns, n_maps)
        The maps. Each is drawn on a scale of its own, and masked positions are left blank.
    indices : ndarray of shape (n_maps,)
        Their indices among the convolution's output channels.
    """

    def __init__(self, image: Array, maps: Array, indices: Array) -> None:
        self.image, self.maps, self.indices = image, maps, indices

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        image: Any,
        *,
        layer: int = 0,
        n_maps: int = 15,
        channels: Channels = None,
        ax: Any = None,
    ) -> Self:
        """Draw the maps of one image that have high variance and low mutual correlation.

        Parameters
        ----------
        estimator : fitted estimator
            A `ConvolutionalFeatures`, or any pipeline that holds one.
        image : array
            One image, such as ``X[0]``.
        layer : int, default=0
            Which convolution, as for `filter_grid`.
        n_maps : int, default=15
            The maximum number of maps to show.
        channels : sequence of int, default=None
            As for `filter_grid`.
        ax : matplotlib axes, default=None
            Where to draw; None makes a figure.
        """
        check_number(n_maps, "n_maps", 1, integer=True)
        context, pixels = get_convolution(estimator, layer), read_image(estimator, image)
        maps = context.step.transform(
            context.compute_input(to_input_layout(estimator, image, pixels[None]))
        )[0]
        valid_mask = ~np.ma.getmaskarray(maps).any(axis=2)
        if not valid_mask.any():
            raise ValueError("The image has no maps, because every patch has a missing pixel.")
        samples = np.ma.getdata(maps)[valid_mask]
        samples = samples[:: -(-len(samples) // MAP_SAMPLE_SIZE)]
        # Each pivot is the map with the largest residual after the previous pivots.
        _, order = scipy.linalg.qr(samples - samples.mean(axis=0), mode="r", pivoting=True)
        indices = order[:n_maps]
        return cls(to_display_rgb(pixels, channels), maps[..., indices], indices).plot(ax)

    def _draw_artists(self, ax: Any) -> None:
        tiles = [self.image, *np.moveaxis(self.maps, 2, 0)]
        rows, columns = compute_grid_shape(len(tiles))
        height, width = self.image.shape[:2]
        gap = 0.04 * max(height, width)
        label_box = {"facecolor": "black", "alpha": 0.6, "linewidth": 0, "pad": 1}
        for tile_index, tile in enumerate(tiles):
            top, left = np.multiply(divmod(tile_index, columns), (height + gap, width + gap))
            artist = ax.imshow(tile, cmap="magma", extent=(left, left + width, top + height, top))
            if tile_index:
                upper_limit = np.percentile(np.ma.compressed(tile), UPPER_PERCENTILE)
                artist.set_clim(vmax=upper_limit if upper_limit > tile.min() else tile.max())
                label = str(self.indices[tile_index - 1])
                ax.text(
                    left + gap, top + gap, label, color="white", size=7, va="top", bbox=label_box
                )
        ax.set(xlim=(0, columns * (width + gap) - gap), ylim=(rows * (height + gap) - gap, 0))
        ax.set_axis_off()


class TrainingCurveDisplay(Display):
    """An autoencoder's objective during training.

    Parameters
    ----------
    loss_curve : ndarray of shape (n_iter,)
        The objective at each epoch of Adam, or each iteration of L-BFGS.
    """

    def __init__(self, loss_curve: Array) -> None:
        self.loss_curve = loss_curve

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None) -> Self:
        """Draw the ``loss_curve_`` of a `SparseAutoencoder`, or of the first one in a model."""
        encoders = [context.step.encoder_ for context in find_convolutions(estimator)]
        for encoder in encoders or [estimator]:
            for step in flatten_steps(encoder):
                if hasattr(step, "loss_curve_"):
                    return cls(np.asarray(step.loss_curve_)).plot(ax)
        raise ValueError(
            "This model's encoders have no loss_curve_. A SparseAutoencoder records one in fit."
        )

    def _draw_artists(self, ax: Any) -> None:
        ax.plot(np.arange(1, len(self.loss_curve) + 1), self.loss_curve, marker=".", markersize=3)
        ax.set(xlabel="Epoch or iteration", ylabel="Objective")
        ax.locator_params(axis="x", integer=True)
        if self.loss_curve.max() > 10 * self.loss_curve.min() > 0:  # a linear scale hides the tail
            ax.set_yscale("log")
