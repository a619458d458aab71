"""Images and labels from disk."""

from skconv.datasets._demo import make_digit_scenes
from skconv.datasets._folder import find_images, load_image_folder, read_classes
from skconv.datasets._image_files import ImageFiles
from skconv.datasets._labels import read_labels, read_table
from skconv.datasets._masks import read_masks
from skconv.datasets._planes import read_planes
from skconv.datasets._ufldl import load_ufldl_features
from skconv.datasets._vector_labels import VectorLabels, read_vector_labels
from skconv.datasets._windows import Windows

__all__ = [
    "ImageFiles",
    "VectorLabels",
    "Windows",
    "find_images",
    "load_image_folder",
    "load_ufldl_features",
    "make_digit_scenes",
    "read_classes",
    "read_labels",
    "read_masks",
    "read_planes",
    "read_table",
    "read_vector_labels",
]
