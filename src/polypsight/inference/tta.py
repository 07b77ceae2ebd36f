"""Test-time augmentation (TTA) over three views: identity, horizontal flip and vertical flip."""

import cv2
import numpy as np

from polypsight.core.geometry import FloatArray, ImageArray


def stack_flips(image: ImageArray) -> ImageArray:
    """Return the (3, height, width, 3) views of an RGB `image`."""
    return np.stack([image, cv2.flip(image, 1), cv2.flip(image, 0)])


def average_flips(outputs: FloatArray) -> FloatArray:
    """Unflip and average one image's `outputs`, which have 1 row, or 3 for `stack_flips`."""
    if len(outputs) == 1:
        return np.asarray(outputs[0])
    identity, horizontal, vertical = outputs
    if identity.ndim >= 2:  # scalars and vectors have no spatial axes
        horizontal, vertical = horizontal[..., ::-1], vertical[..., ::-1, :]
    return np.asarray((identity + horizontal + vertical) / 3)


def unflip_boxes(outputs: FloatArray) -> FloatArray:
    """Map (views, n, 5) normalised left, top, right, bottom, score rows to the identity view."""
    boxes = outputs.copy()
    for view_boxes, columns in zip(boxes[1:], ([0, 2], [1, 3]), strict=False):
        view_boxes[:, columns] = 1 - view_boxes[:, columns[::-1]]
    return boxes
