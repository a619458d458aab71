"""The OME and ImageJ metadata of a TIFF."""

import math
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from skconv._io.tiff_stacks import Stack

# Programs give inches and centimetres to any picture, so ImageJ's say nothing. It escapes µ and Å.
_IMAGEJ_UNITS = {"mm": 1e-3, "nm": 1e-9, "pm": 1e-12}
_IMAGEJ_UNITS |= dict.fromkeys(["µm", "\u03bcm", "um", r"\u00B5m", "micron", "microns"], 1e-6)
_IMAGEJ_UNITS |= dict.fromkeys(["Å", "\u212b", r"\u00C5", "angstrom"], 1e-10)
_OME_UNITS = _IMAGEJ_UNITS | {"km": 1e3, "m": 1, "dm": 0.1, "cm": 0.01, "fm": 1e-15, "in": 0.0254}


def read_microscope_metadata(stack: Stack, channel_count: int) -> dict[str, Any]:
    """Return the fields of `ImageMetadata` that an OME or ImageJ file declares."""
    page, declarations = stack.page, {}
    if page.is_imagej:
        metres = _IMAGEJ_UNITS.get(page.parent.imagej_metadata.get("unit"), 0)
        return {"calibrated_pixel_size": metres / (page.resolution[0] or math.inf) or None}
    try:
        pixels = ElementTree.fromstring(page.description).findall("{*}Image/{*}Pixels")[0]
    except ElementTree.ParseError, IndexError:  # tifffile then reads the file as plain pages
        return {}
    names = [name for channel in pixels.iterfind("{*}Channel") if (name := channel.get("Name"))]
    if len(names) == stack.get_length("C"):
        plane_names = np.repeat(names, stack.get_length("S")).tolist()
        declarations["band_names"] = plane_names * (channel_count // len(plane_names)) or None
    metres = _OME_UNITS.get(pixels.get("PhysicalSizeXUnit", "µm"), 0)
    pixel_size = float(pixels.get("PhysicalSizeX", 0)) * metres
    return declarations | {"calibrated_pixel_size": pixel_size or None}


def remove_external_planes(xml: str, path: str) -> str:
    """Return OME metadata without the planes of other files, which tifffile would read too."""
    root = ElementTree.fromstring(xml)
    is_single_file = len({link.text for link in root.iterfind(".//{*}TiffData/{*}UUID")}) == 1
    for pixels in root.iterfind(".//{*}Pixels"):
        internal_elements = []
        for element in pixels:
            if (link := element.find("{*}UUID")) is not None:
                element.remove(link)
                has_name = "UUID" not in root.attrib and link.get("FileName") == Path(path).name
                if not (is_single_file or has_name or link.text == root.get("UUID")):
                    continue
            internal_elements.append(element)
        pixels[:] = internal_elements
    for element in root.iter():  # tifffile recognises the metadata by a last tag with no prefix
        element.tag = element.tag.rpartition("}")[2]
    return ElementTree.tostring(root, encoding="unicode")
