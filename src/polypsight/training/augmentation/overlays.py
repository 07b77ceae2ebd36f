"""Augmentations that add what a video processor draws, so that none of it predicts the label.

They run before the camera moves, so they are cropped and rotated like the real ones.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import compress

import cv2
import numpy as np
from numpy.random import Generator

from polypsight.core.geometry import Box, ImageArray
from polypsight.training.augmentation.photometric import add_specular_highlights, rotate_hue
from polypsight.training.examples import POLYP, Example

SCOPE_GUIDE_COLOUR = (20, 165, 135)
_CHARACTERS = list("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefgh0123456789012345/:.  ")


def add_inset(example: Example, random: Generator) -> Example:
    """Cover a corner with a box: mostly black, like a blanked inset, or else a scope guide."""
    size = len(example.image)
    width, height = (random.uniform((0.12, 0.2), (0.42, 0.42)) * size).astype(int).tolist()
    left = 0 if random.random() < 0.8 else size - width
    box = Box(left, size - height if random.random() < 0.8 else 0, width, height)
    image, target = example.image.copy(), example.target.copy()
    image[box.slices] = target[box.slices] = 0
    if random.random() < 0.35:
        colour = random.normal(SCOPE_GUIDE_COLOUR, random.choice([8, 70])).clip(0, 255)
        border = int(random.integers(2)) * size // 50
        interior = left + border, box.y + border, width - 2 * border, height - 2 * border
        cv2.rectangle(image, interior, colour.tolist(), cv2.FILLED)
        curve = (box[:2] + random.uniform(0.2, 0.9, (4, 2)) * box[2:]).astype(np.int32)
        cv2.polylines(image, [curve], False, (70, 80, 80), 2, cv2.LINE_AA)
    return _replace_target(example, image, target)


def draw_scope_mask(size: int, random: Generator) -> ImageArray:
    """Return a (size, size) mask that is 255 inside a random octagonal or circular view."""
    mask = np.zeros((size, size), np.uint8)
    if random.random() < 0.5:
        x, y = random.uniform(0.06, 0.28, 2)
        corners = [(x, 0), (1 - x, 0), (1, y), (1, 1 - y), (1 - x, 1), (x, 1), (0, 1 - y), (0, y)]
        return cv2.fillConvexPoly(mask, np.multiply(corners, size).astype(np.int32), (255,))
    axes = size * random.uniform(1, 1.25) * np.array([1, random.uniform(1, 1.15)])
    return cv2.ellipse(mask, ((size / 2, size / 2), tuple(axes), 0), (255,), cv2.FILLED)


def mask_corners(example: Example, random: Generator) -> Example:
    """Black out everything outside a scope-shaped mask."""
    mask = draw_scope_mask(len(example.image), random)
    return _replace_target(
        example, cv2.copyTo(example.image, mask), cv2.copyTo(example.target, mask)
    )


def add_text_block(example: Example, random: Generator) -> Example:
    """Draw several lines of white text at the left or right edge."""
    size, image = len(example.image), example.image.copy()
    left = int(size * (0.01 if random.random() < 0.8 else 0.8))
    font_scale = random.uniform(0.7, 1.3) * size / 1200
    line_height = max(round(45 * font_scale), 1)
    for line in np.flatnonzero(random.random(14) < random.uniform(0.2, 0.7)):
        text = "".join(random.choice(_CHARACTERS, random.integers(2, 13)))
        origin = left, size // 12 + int(line) * line_height
        cv2.putText(image, text, origin, 0, font_scale, (230,) * 3, 1, cv2.LINE_AA)
    return replace(example, image=image)


SCREEN_OVERLAYS: dict[str, Callable[[Example, Generator], Example]] = {
    "corner_mask": mask_corners,
    "text_block": add_text_block,
    "inset": add_inset,
}


def simulate_scope_view(example: Example, random: Generator) -> Example:
    """Show a photograph as a scope outside the body would: close up, recoloured and blurred."""
    size, image = len(example.image), example.image
    if random.random() < 0.6:
        extent = max(int(random.uniform(0.3, 0.9) * size), 1)
        left, top = random.integers(0, size - extent + 1, 2)
        image = cv2.resize(image[top : top + extent, left : left + extent], (size, size))
    if random.random() < 0.15:
        image = rotate_hue(image, random)
    if random.random() < 0.4:  # the scope's white balance is set for red tissue
        image = cv2.transform(image, np.diag(random.uniform((1, 0.55, 0.45), (1.3, 0.95, 0.9))))
    if random.random() < 0.5:  # its light falls off from the centre
        ramp = cv2.getGaussianKernel(size, random.uniform(0.3, 0.7) * size, cv2.CV_32F)
        light = ramp @ ramp.T / ramp.max() ** 2
        image = cv2.multiply(image, cv2.merge([light] * 3), dtype=cv2.CV_8U)
    if random.random() < 0.4:
        image = cv2.GaussianBlur(image, (0, 0), random.uniform(0.002, 0.01) * size)
    if random.random() < 0.2:
        image = add_specular_highlights(image, random)
    example = Example(image, example.target)
    return mask_corners(example, random) if random.random() < 0.8 else example


def _replace_target(example: Example, image: ImageArray, target: ImageArray) -> Example:
    """Return the covered example, without the instances whose centre is no longer visible."""
    centres = (
        (points.mean(0) * len(target)).astype(int).clip(0, len(target) - 1)
        for points in example.instances
    )
    is_visible = (target[y, x, POLYP] >= example.target[y, x, POLYP] for x, y in centres)
    return Example(image, target, tuple(compress(example.instances, is_visible)))
