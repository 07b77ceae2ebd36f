"""Produce the network's input: crop to the field of view, and blank scope-guide insets in it."""

import cv2
import numpy as np

from polypsight.core.geometry import Box, ImageArray, Size
from polypsight.core.image import Image

_STRIDE = 4  # pixels between samples
_MIN_EXCESS = 45  # grey levels by which the inset's green or blue exceeds its red
_BIN_WIDTH = 16  # grey levels, in the colour histogram
_COLOUR_TOLERANCE = 16  # grey levels from the inset's colour
_CLOSING_KERNEL = np.ones((3, 3), np.uint8)
# Fractions of the image: the inset's minimum area, maximum length and maximum gap to a corner.
_MIN_AREA, _MAX_LENGTH, _MAX_GAP = 0.004, 0.6, 0.12
_MIN_FILL = 0.8  # fraction of the bounding box that has the inset's colour


def preprocess_image(
    image: Image, box: Box, image_size: int, should_blank_insets: bool = False
) -> ImageArray:
    """Return `box` resized to (image_size, image_size, 3) uint8 RGB. Networks normalise it.

    Training and prediction share this function.
    """
    pixels = image.crop(box, (image_size, image_size))
    return blank_insets(pixels) if should_blank_insets else pixels


def detect_insets(image: ImageArray) -> list[Box]:
    """Return the uniform green or blue rectangles in the corners of an RGB image.

    Dye is neither uniform nor rectangular, and a menu or a colour bar exceeds `_MAX_LENGTH`.
    """
    height, width = image.shape[:2]
    size = max(width // _STRIDE, 1), max(height // _STRIDE, 1)
    samples = cv2.resize(image, size, interpolation=cv2.INTER_NEAREST)
    red, green, blue = cv2.split(samples)
    excess = cv2.subtract(cv2.max(green, blue), red)
    candidates = cv2.threshold(excess, _MIN_EXCESS, 1, cv2.THRESH_BINARY)[1]
    min_area = max(_MIN_AREA * candidates.size, 1)
    if cv2.countNonZero(candidates) < min_area:
        return []
    stats = cv2.connectedComponentsWithStats(_match_modal_colour(samples, candidates))[2][1:]
    components = ((Box(*row[:4]), row[4]) for row in stats.tolist() if row[4] >= min_area)
    scale = np.tile(np.divide((width, height), size), 2)
    # The margin covers the pixels between samples and the colour fringe of compression.
    margin = np.array([-1.5, -1.5, 0.75, 0.75])
    return [
        Box.from_edges(*np.rint((box.edges + margin) * scale)).intersection(
            Box(0, 0, width, height)
        )
        for box, area in components
        if _is_inset(box, area, size)
    ]


def blank_insets(image: ImageArray) -> ImageArray:
    """Return the RGB image with each detected inset set to black. `image` is not modified."""
    insets = detect_insets(image)
    blanked = image.copy() if insets else image
    for inset in insets:
        blanked[inset.slices] = 0
    return blanked


def _match_modal_colour(samples: ImageArray, mask: ImageArray) -> ImageArray:
    """Return the samples near the modal colour in `mask`, which separates an inset from dye."""
    histogram = cv2.calcHist([samples], [0, 1, 2], mask, [256 // _BIN_WIDTH] * 3, [0, 256] * 3)
    lower = _BIN_WIDTH * np.array(np.unravel_index(histogram.argmax(), histogram.shape), float)
    colour = np.array(cv2.mean(samples, cv2.inRange(samples, lower, lower + _BIN_WIDTH - 1))[:3])
    matches = cv2.inRange(samples, colour - _COLOUR_TOLERANCE, colour + _COLOUR_TOLERANCE)
    return cv2.morphologyEx(matches, cv2.MORPH_CLOSE, _CLOSING_KERNEL)  # over text and lines


def _is_inset(box: Box, area: int, size: Size) -> bool:
    (width, height), (left, top, right, bottom) = size, box.edges
    corner_gap = max(min(left, width - right) / width, min(top, height - bottom) / height)
    max_length = max(box.width / width, box.height / height)
    return corner_gap <= _MAX_GAP and max_length <= _MAX_LENGTH and area >= _MIN_FILL * box.area
