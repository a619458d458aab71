"""Cross-validate recipes and select one, with related images held out together."""

from skconv._duplicates import find_duplicate_groups
from skconv.model_selection._record import compute_training_image_mask
from skconv.model_selection._selection import CrossValidation, cross_validate_recipe, select_recipe

__all__ = [
    "CrossValidation",
    "compute_training_image_mask",
    "cross_validate_recipe",
    "find_duplicate_groups",
    "select_recipe",
]
