"""The interface to a frame's pixels, which lets video stay in its decoder's pixel format."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from polypsight.core.geometry import (
    Box,
    FloatArray,
    ImageArray,
    Size,
    resize_antialiased,
    resize_nearest,
)


class PlanarCrop(NamedTuple):
    """An unscaled crop in the stored pixel format, for a device that resizes it itself."""

    parts: list[ImageArray]  # one RGB array, or three planes
    to_rgb: FloatArray | None = None  # the planes' linear or affine colour matrix


class Image(Protocol):
    """An image in display orientation with square pixels. Returned arrays are uint8 RGB."""

    @property
    def size(self) -> Size: ...

    def get_rgb(self) -> ImageArray:
        """Return the whole image as (height, width, 3)."""

    def crop(self, box: Box, size: Size) -> ImageArray:
        """Return `box` resized to `size`, with anti-aliasing."""

    def crop_nearest(self, box: Box, size: Size) -> ImageArray:
        """Return `box` resized to `size` by nearest neighbour: fast, and blends no colours."""

    def crop_planes(self, box: Box) -> PlanarCrop:
        """Return `box` without copying or resizing it."""


@dataclass(frozen=True, eq=False)
class RgbImage:
    """An `Image` backed by a (height, width, 3) uint8 array."""

    pixels: ImageArray

    @property
    def size(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[0]

    def get_rgb(self) -> ImageArray:
        return self.pixels

    def crop(self, box: Box, size: Size) -> ImageArray:
        return resize_antialiased(self.pixels[box.slices], size)

    def crop_nearest(self, box: Box, size: Size) -> ImageArray:
        return resize_nearest(self.pixels[box.slices], size)

    def crop_planes(self, box: Box) -> PlanarCrop:
        return PlanarCrop([self.pixels[box.slices]])
