"""Pixel geometry: array types, frame sizes and resizing, boxes and IoU, the field of view."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from polypsight.core.errors import LimitError

# OpenCV's stubs do not propagate dtypes, so these aliases document them instead.
ImageArray = NDArray[Any]  # uint8, (height, width) or (height, width, 3)
FloatArray = NDArray[Any]  # float32, (height, width) or (channels, height, width)
Mask = NDArray[np.bool_]
Points = NDArray[Any]  # (n, 2) as x, y
Size = tuple[int, int]  # width, height

MAX_PIXELS = 64_000_000  # 8K video has 33 million
MAX_SIDE_LENGTH = 16_384


def check_frame_size(name: object, width: int, height: int) -> None:
    """Raise `LimitError` for an oversized frame of the input `name`. Call it before decoding."""
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE_LENGTH:
        raise LimitError(
            f"{name}: {width}x{height} pixels exceeds the limit of "
            f"{MAX_PIXELS // 10**6} megapixels and {MAX_SIDE_LENGTH} pixels a side"
        )


def resize_antialiased(pixels: ImageArray, size: Size) -> ImageArray:
    """Resize to `size` without aliasing. Halving first is 10x faster than a general area filter."""
    while pixels.shape[1] >= 2 * size[0] and pixels.shape[0] >= 2 * size[1]:
        height, width = pixels.shape[0] // 2, pixels.shape[1] // 2
        even_crop = pixels[: 2 * height, : 2 * width]
        pixels = cv2.resize(even_crop, (width, height), interpolation=cv2.INTER_AREA)
    if pixels.shape[1::-1] == size:
        return pixels
    return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)


def resize_nearest(pixels: ImageArray, size: Size) -> ImageArray:
    """Resize to `size` by nearest-neighbour sampling at the output's pixel centres."""
    return cv2.resize(pixels, size, interpolation=cv2.INTER_NEAREST_EXACT)


class Box(NamedTuple):
    """A rectangle in integer pixels: left, top, width, height."""

    x: int
    y: int
    width: int
    height: int

    @classmethod
    def from_edges(cls, left: int, top: int, right: int, bottom: int) -> Box:
        """Create a box from its edges. `right` and `bottom` are exclusive."""
        return cls(int(left), int(top), int(right - left), int(bottom - top))

    @property
    def edges(self) -> tuple[int, int, int, int]:
        """Left, top, right and bottom."""
        return self.x, self.y, self.x + self.width, self.y + self.height

    @property
    def area(self) -> int:
        return self.width * self.height

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices, for indexing an array."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    def intersection(self, other: Box) -> Box:
        """Return the intersection, which has zero area if the boxes are disjoint."""
        left, top = max(self.x, other.x), max(self.y, other.y)
        right, bottom = map(min, self.edges[2:], other.edges[2:], strict=True)
        return Box.from_edges(left, top, max(left, right), max(top, bottom))

    def union(self, other: Box) -> Box:
        """Return the smallest box that contains both boxes."""
        right, bottom = map(max, self.edges[2:], other.edges[2:], strict=True)
        return Box.from_edges(min(self.x, other.x), min(self.y, other.y), right, bottom)


def compute_box_areas(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the (n,) areas of rows that start with left, top, width and height."""
    return boxes[:, 2] * boxes[:, 3]


def compute_intersection_areas(
    first: NDArray[np.float64], second: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the (n, m) intersection areas of two arrays of left, top, width and height rows."""
    starts = np.maximum(first[:, None, :2], second[:, :2])
    stops = np.minimum((first[:, :2] + first[:, 2:4])[:, None], second[:, :2] + second[:, 2:4])
    areas: NDArray[np.float64] = np.maximum(stops - starts, 0).prod(axis=2)
    return areas


def compute_box_ious(first: ArrayLike, second: ArrayLike) -> NDArray[np.float64]:
    """Return the (n, m) IoUs of rows that start with left, top, width and height.

    Either argument may be a list of `Box`. Two empty boxes have an IoU of 0.
    """
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    intersections = compute_intersection_areas(first, second)
    unions = compute_box_areas(first)[:, None] + compute_box_areas(second) - intersections
    return intersections / np.maximum(unions, 1e-12)


@dataclass(frozen=True, eq=False)
class FieldOfView:
    """The region of a frame that the endoscope's image fills, in frame pixels.

    The model's input is `box`. Overlays keep only the pixels inside the convex polygon `outline`,
    which is empty if the frame has no foreground.
    """

    box: Box
    outline: Points

    @classmethod
    def from_hull(cls, box: Box, hull: Points) -> FieldOfView:
        """Create a field of view whose outline is `hull`, at any scale, stretched to fill `box`."""
        hull = cv2.approxPolyDP(hull, 0.75, True).reshape(-1, 2)  # removes rasterisation steps
        scale = np.subtract(box[2:], 1) / np.maximum(np.ptp(hull, axis=0), 1)
        return cls(box, np.rint((hull - hull.min(axis=0)) * scale + box[:2]).astype(np.int32))
