"""Self-contained HTML pages, with no script and with embedded images."""

import base64
import io
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from skconv._utils.atomic_writes import PathLike, open_atomic
from skconv._utils.base import Array
from skconv._utils.text import encode_utf8
from skconv.plot._rendering import to_display_rgb

THUMBNAIL_SIDE = 192  # pixels


def write_page(path: PathLike, template_name: str, **variables: Any) -> None:
    """Render a template, in which every variable is escaped, to `path`."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("skconv.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = environment.get_template(template_name).render(variables)
    with open_atomic(path) as file:
        file.write(encode_utf8(page))


def write_sample_page(
    path: PathLike, title: str, samples: Iterable[tuple[Array, str, str]]
) -> None:
    """Write a page of images to label. Each of `samples` has pixels, a caption and a name."""
    figures, has_false_colors = [], False
    for pixels, caption, name in samples:
        figures.append((encode_thumbnail(pixels), caption, name))
        has_false_colors = pixels.shape[2] > 3
    write_page(
        path, "samples.html", title=title, figures=figures, has_false_colors=has_false_colors
    )


def encode_thumbnail(pixels: Array) -> str:
    """Return a data URI of a small RGB rendering of an image."""
    rgb = to_display_rgb(np.atleast_3d(pixels), None)
    image = Image.fromarray(np.rint(255 * rgb).astype(np.uint8))
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return encode_data_uri(image)


def encode_data_uri(image: Image.Image) -> str:
    """Return a data URI of `image` as a PNG."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
