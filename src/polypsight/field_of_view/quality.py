"""Classify a pre-processed frame's quality: usable, blurred, dark or glare."""

import cv2
import numpy as np

from polypsight.core.frame import Quality
from polypsight.core.geometry import ImageArray, resize_antialiased

_THUMBNAIL_SIZE = (160, 160)
_CENTRE_CROP = np.s_[24:-24, 24:-24]  # excludes the field of view's corners and adjacent text
_DARK_LEVEL, _GLARE_LEVEL = 30, 245  # grey levels
_MIN_SHARPNESS = 0.026  # mean absolute Laplacian divided by mean brightness


def create_grey_thumbnail(image: ImageArray) -> ImageArray:
    """Convert a model's RGB input to the (160, 160) uint8 image used for quality and motion."""
    return resize_antialiased(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), _THUMBNAIL_SIZE)


def assess_quality(thumbnail: ImageArray) -> tuple[Quality, float]:
    """Return a grey thumbnail's class and its quality score, 0 to 1. Below 0.5 is not usable."""
    centre = thumbnail[_CENTRE_CROP]
    histogram = cv2.calcHist([centre], [0], None, [256], [0, 256]).ravel() / centre.size
    mean_laplacian = cv2.norm(cv2.Laplacian(centre, cv2.CV_16S), cv2.NORM_L1) / centre.size
    scores = {
        Quality.DARK: histogram[_DARK_LEVEL:].sum() / 0.5,
        Quality.GLARE: 1 - histogram[_GLARE_LEVEL:].sum() / 0.7,
        Quality.BLURRED: mean_laplacian / (cv2.mean(centre)[0] + 10) / (2 * _MIN_SHARPNESS),
    }
    quality = next((defect for defect, score in scores.items() if score < 0.5), Quality.USABLE)
    return quality, round(min(max(float(min(scores.values())), 0), 1), 2)


def is_featureless_tissue(image: ImageArray) -> bool:
    """Return whether an RGB image is a red-out or nearly black.

    The out-of-body classifier cannot distinguish these from a test card.
    """
    centre = resize_antialiased(image, _THUMBNAIL_SIZE)[_CENTRE_CROP]
    (red, green, blue), deviation = (values.ravel() for values in cv2.meanStdDev(centre))
    is_dark = centre.max() < 2 * _DARK_LEVEL
    return bool(is_dark or (deviation.max() < 12 and red >= max(green, blue)))


def is_uniform_screen(image: ImageArray) -> bool:
    """Return whether an RGB image is mostly one blue, green or grey: a menu, and never tissue."""
    colours = image[::8, ::8].reshape(-1, 3)
    # NumPy's stable sort of 8-bit values is a radix sort.
    median = np.sort(colours, axis=0, kind="stable")[len(colours) // 2].astype(np.int16)
    red, *others = median.tolist()
    is_grey = 2 * _DARK_LEVEL < red < _GLARE_LEVEL and max(others) >= red - 5  # not shadow or glare
    is_screen_colour = is_grey or max(others) > red + 30
    return bool(is_screen_colour and (np.abs(colours - median).max(axis=1) <= 3).mean() > 0.6)
