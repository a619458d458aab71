"""A small image set, made from data that scikit-learn ships."""

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images
from sklearn.utils import check_random_state

from skconv._utils.base import Array, Seed

IMAGE_SIZE = 28
DIGIT_SIZE = 16  # twice the scans' size, so that a patch holds a stroke and not a whole digit


def make_digit_scenes(*, random_state: Seed = None) -> tuple[Array, Array]:
    """Draw each of scikit-learn's digits at a random position on a crop of its photographs.

    No single pixel predicts the class, so a linear model on raw pixels fails.

    Parameters
    ----------
    random_state : int, RandomState or None, default=None
        Seeds the crops and the positions.

    Returns
    -------
    images : ndarray of uint8, of shape (1797, 28, 28, 3)
        Each shows a different scan, so any split keeps the test digits unseen.
    labels : ndarray of int, of shape (1797,)
        The digits, from 0 to 9.

    Examples
    --------
    >>> images, labels = make_digit_scenes(random_state=0)
    >>> images.shape, labels[:3].tolist()
    ((1797, 28, 28, 3), [0, 1, 2])
    """
    rng = check_random_state(random_state)
    digits, photographs = load_digits(), load_sample_images().images
    images = np.empty((len(digits.target), IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    for image, scan in zip(images, digits.images, strict=True):
        photograph = photographs[rng.randint(len(photographs))]
        top, left = rng.randint(np.subtract(photograph.shape[:2], IMAGE_SIZE - 1))
        image[:] = photograph[top : top + IMAGE_SIZE, left : left + IMAGE_SIZE] // 3  # for contrast

        digit = Image.fromarray((scan / 16).astype(np.float32))
        opacity = np.asarray(digit.resize((DIGIT_SIZE, DIGIT_SIZE), Image.Resampling.BILINEAR))[
            ..., None
        ]
        top, left = rng.randint(IMAGE_SIZE - DIGIT_SIZE + 1, size=2)
        region = image[top : top + DIGIT_SIZE, left : left + DIGIT_SIZE]
        region[:] = region + opacity * (255 - region)
    return images, digits.target
