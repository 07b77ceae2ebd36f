"""Format-independent records of the boxes and shapes in annotation files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from polypsight.core.geometry import Size


class RunLengthEncoding(NamedTuple):
    """COCO's RLE mask: column-major runs, background first, as integers or a compressed string."""

    counts: str | tuple[int, ...]


Polygon = tuple[float, ...]  # x, y, x, y, ...
Shape = RunLengthEncoding | Polygon


@dataclass(frozen=True, slots=True)
class BoxAnnotation:
    """An annotated or predicted box as left, top, width and height, in pixels unless normalised."""

    x: float
    y: float
    width: float
    height: float
    score: float | None = None  # predictions only
    category: str = ""
    track: str = ""  # identifies the lesion across frames
    shapes: tuple[Shape, ...] = ()  # the segmentation, if the file has one
    is_normalised: bool = False  # YOLO: coordinates are fractions of the image size

    def __post_init__(self) -> None:
        if not _are_in_range((*self.xywh, self.score or 0)):
            raise ValueError("a box value is not a number, or is out of range")
        if self.width < 0 or self.height < 0:
            raise ValueError("a box has a negative width or height")
        polygons = [shape for shape in self.shapes if not isinstance(shape, RunLengthEncoding)]
        if any(len(polygon) % 2 or not _are_in_range(polygon) for polygon in polygons):
            raise ValueError("a polygon is not a list of x, y pairs")

    @classmethod
    def from_corners(
        cls, corners: Sequence[float | str], category: str = "", score: float | None = None
    ) -> BoxAnnotation:
        """Convert xmin, ymin, xmax, ymax. The width is xmax - xmin, as labelling tools write it."""
        if len(corners) != 4:
            raise ValueError("a box needs xmin, ymin, xmax and ymax")
        left, top, right, bottom = map(float, corners)
        return cls(left, top, right - left, bottom - top, score, category)

    @property
    def xywh(self) -> tuple[float, float, float, float]:
        return self.x, self.y, self.width, self.height

    def to_pixels(self, size: Size) -> BoxAnnotation:
        """Return the annotation in pixels of an image whose (width, height) is `size`."""
        if not self.is_normalised:
            return self
        x, y, width, height = _scale_coordinates(self.xywh, size)
        shapes = tuple(
            shape if isinstance(shape, RunLengthEncoding) else _scale_coordinates(shape, size)
            for shape in self.shapes
        )
        return replace(
            self, x=x, y=y, width=width, height=height, shapes=shapes, is_normalised=False
        )


@dataclass(frozen=True, slots=True)
class FrameAnnotations:
    """One frame's annotations. Empty `boxes` mark the frame as polyp-free."""

    name: str  # the image name or path stated in the file, or else the annotation file's name
    boxes: tuple[BoxAnnotation, ...]
    size: Size | None = None
    image_id: int | str | None = None  # COCO only


@dataclass(frozen=True, slots=True)
class ShapeMask:
    """A mask that a COCO or YOLO file defines by shapes in pixel coordinates, not by an image."""

    source: Path
    size: Size
    shapes: tuple[Shape, ...]

    def __str__(self) -> str:
        return str(self.source)


def _are_in_range(values: Sequence[float]) -> bool:
    return all(abs(value) < 2**30 for value in values)  # false for NaN too


def _scale_coordinates(coordinates: Polygon, size: Size) -> Polygon:
    return tuple(value * size[index % 2] for index, value in enumerate(coordinates))
