"""Augmentations that move pixels, and so move the target and the instances too."""

from collections.abc import Callable, Iterable

import cv2
import numpy as np
from numpy.random import Generator

from polypsight.core.geometry import Box, FloatArray, ImageArray, Points
from polypsight.training.examples import POLYP, Example

IsSelected = Callable[[str], bool]  # draws whether the augmentation of a recipe key applies
Window = tuple[FloatArray, float]  # a square's centre and side, in source pixels

_CROP_KEYS = (
    "fill_view",
    "native_scale",
    "beside_polyp",
    "close_up",
    "far_away",
    "zoom",
    "centre_crop",
)
# Each maps output axes to source axes.
_REFLECTIONS = {
    "horizontal_flip": np.diag([-1, 1]),
    "vertical_flip": np.diag([1, -1]),
    "transpose": np.array([[0, 1], [1, 0]]),
}
CAMERA_KEYS = (
    *_CROP_KEYS,
    *_REFLECTIONS,
    "flip",
    "quarter_turn",
    "rotate",
    "any_rotation",
    "perspective",
)
_UNIT_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], np.float32)
_MIN_INSTANCE_AREA = 1e-4  # fraction of the image


def apply_camera_motion(
    example: Example, image_size: int, native_size: int, is_selected: IsSelected, random: Generator
) -> tuple[Example, float]:
    """Crop, rotate and reflect to `image_size` pixels in one warp, which resamples only once.

    `native_size` is the deployed input size. Also returns the crop's side as a fraction of the
    source's.
    """
    source_size, border = len(example.image), cv2.BORDER_CONSTANT
    centre, extent = _sample_window(example.target, image_size / native_size, is_selected, random)
    if extent > 1.2 * source_size and random.random() < 0.6 and not example.instances:
        border = cv2.BORDER_REFLECT_101  # a mirrored polyp would have no box
    axes = np.eye(2) * extent
    angle = random.integers(4) * np.pi / 2 if is_selected("quarter_turn") else 0.0
    if is_selected("any_rotation"):
        angle += random.uniform(-np.pi, np.pi)
    if is_selected("rotate"):
        angle += random.uniform(-np.pi / 4, np.pi / 4)
        axes *= np.exp(random.uniform(-0.15, 0.15, 2))
    if is_selected("flip"):
        axes *= random.choice([-1, 1], 2)
    for key, reflection in _REFLECTIONS.items():
        axes = axes @ reflection if is_selected(key) else axes
    axes = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) @ axes
    to_source = np.vstack(
        [np.column_stack([axes, centre - axes.sum(1) / 2]) / source_size, (0, 0, 1)]
    )
    if is_selected("perspective"):  # each corner moves by up to 12% of the side
        corners = (_UNIT_SQUARE + random.uniform(-0.12, 0.12, (4, 2))).astype(np.float32)
        to_source = to_source @ cv2.getPerspectiveTransform(corners, _UNIT_SQUARE)
    return warp_example(example, to_source, image_size, border), extent / source_size


def jitter_affine(example: Example, random: Generator) -> Example:
    """Move a still slightly, to stand in for the previous frame of a clip."""
    matrix = cv2.getRotationMatrix2D((0.5, 0.5), random.normal(0, 5), random.uniform(0.9, 1.1))
    matrix[:, 2] = matrix[:, 2] + random.normal(0, 0.05, 2)
    return warp_example(example, np.vstack([matrix, (0, 0, 1)]), len(example.image))


def warp_example(
    example: Example, to_source: FloatArray, image_size: int, border: int = cv2.BORDER_CONSTANT
) -> Example:
    """Resample by a 3 x 3 homography from output to source coordinates, both from 0 to 1."""
    source_size, size = len(example.image), (image_size, image_size)
    to_pixels = np.array([[source_size, 0, -0.5], [0, source_size, -0.5], [0, 0, 1]])
    from_pixels = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, image_size]]) / image_size
    matrix, flags = to_pixels @ to_source @ from_pixels, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP

    def warp_pixels(pixels: ImageArray) -> ImageArray:
        if not pixels.max():
            return np.zeros((*size, 3), np.uint8)
        if matrix[2, :2].any():
            return cv2.warpPerspective(pixels, matrix, size, flags=flags, borderMode=border)
        return cv2.warpAffine(pixels, matrix[:2], size, flags=flags, borderMode=border)

    instances = (
        cv2.perspectiveTransform(points[None], np.linalg.inv(to_source))[0]
        for points in example.instances
    )
    return Example(
        warp_pixels(example.image), warp_pixels(example.target), clip_instances(instances)
    )


def clip_instances(instances: Iterable[Points]) -> tuple[Points, ...]:
    """Intersect each polygon with the unit square, and drop those that leave it."""
    hulls = (cv2.convexHull(points.astype(np.float32)) for points in instances)
    clipped = (cv2.intersectConvexConvex(hull, _UNIT_SQUARE) for hull in hulls)
    return tuple(
        np.reshape(points, (-1, 2)).astype(float)
        for area, points in clipped
        if area >= _MIN_INSTANCE_AREA
    )


def _sample_window(
    target: ImageArray, native_fraction: float, is_selected: IsSelected, random: Generator
) -> Window:
    """Return the window of the first selected crop, or else the whole image."""
    size = len(target)
    centre, extent = np.full(2, size / 2), float(size)
    if is_selected("fill_view") and (window := _sample_polyp_window(target, random)):
        return window
    if native_fraction < 1 and is_selected("native_scale"):
        extent *= native_fraction
        return extent / 2 + random.random(2) * (size - extent), extent
    # Crops with and without a polyp are both needed, or magnification would predict the label.
    if is_selected("beside_polyp"):
        return _sample_crop(target, random, has_polyp=False) or (centre, extent)
    if is_selected("close_up"):
        return _sample_crop(target, random, has_polyp=True) or (centre, extent)
    if is_selected("far_away"):
        extent *= random.uniform(1.2, 2.0)
        centre += random.uniform(-0.5, 0.5, 2) * (extent - size)
    elif is_selected("zoom"):
        extent *= np.exp(random.uniform(-0.35, 0.1))
        centre += random.uniform(-1, 1, 2) * (abs(size - extent) / 2 + 0.03 * size)
    if is_selected("centre_crop"):
        extent *= random.uniform(0.6, 0.9)
    return centre, extent


def _sample_polyp_window(target: ImageArray, random: Generator) -> Window | None:
    """Return a window that a polyp fills, or None if the polyps are too small to magnify."""
    box = Box(*cv2.boundingRect((target[..., POLYP] > 127).view(np.uint8)))
    extent = box.area**0.5 * random.uniform(0.75, 1.3)
    if not 0.3 * len(target) <= extent <= len(target):
        return None
    centre = box[:2] + random.uniform(0.35, 0.65, 2) * box[2:]
    return centre.clip(extent / 2, len(target) - extent / 2), extent


def _sample_crop(target: ImageArray, random: Generator, has_polyp: bool) -> Window | None:
    """Return a window that holds at least half of the polyp area, or none of it."""
    mask = target[..., POLYP] > 64
    polyp_area = np.count_nonzero(mask)
    for _ in range(12):
        extent = int(random.uniform(0.38, 0.7) * len(target))
        x, y = random.integers(0, len(target) - extent + 1, 2)
        area = np.count_nonzero(mask[y : y + extent, x : x + extent])
        if (0.5 * polyp_area <= area < 0.85 * extent**2) if has_polyp else area == 0:
            return np.array([x, y]) + extent / 2, float(extent)
    return None


def _sample_elastic_field(grid: FloatArray, random: Generator) -> FloatArray:
    """A smooth displacement of about 2% of the side."""
    knots = random.normal(0, 0.02, (6, 6, 2))
    return cv2.resize(knots, grid.shape[:2], interpolation=cv2.INTER_CUBIC)


def _sample_grid_field(grid: FloatArray, random: Generator) -> FloatArray:
    """Five rows and five columns, each scaled by up to 30%."""
    edges = np.cumsum(np.pad(random.uniform(0.7, 1.3, (2, 5)), ((0, 0), (1, 0))), axis=1)
    moved = [np.interp(grid[0, :, 0], np.linspace(0, 1, 6), line / line[-1]) for line in edges]
    return np.asarray(np.dstack(np.meshgrid(*moved)) - grid)


def _sample_radial_field(grid: FloatArray, random: Generator) -> FloatArray:
    """Barrel or pincushion distortion."""
    offsets = grid - 0.5
    return np.asarray(
        offsets * random.uniform(-0.4, 0.4) * np.square(offsets).sum(2, keepdims=True)
    )


# Each returns the (size, size, 2) displacement of a grid of coordinates from 0 to 1.
DISTORTIONS: dict[str, Callable[[FloatArray, Generator], FloatArray]] = {
    "elastic": _sample_elastic_field,
    "grid_distortion": _sample_grid_field,
    "optical_distortion": _sample_radial_field,
}


def apply_distortions(example: Example, is_selected: IsSelected, random: Generator) -> Example:
    """Apply the selected `DISTORTIONS` in one resampling."""
    if not (samplers := [sampler for key, sampler in DISTORTIONS.items() if is_selected(key)]):
        return example
    size = len(example.image)
    grid = np.dstack(np.meshgrid(*[(np.arange(size) + 0.5) / size] * 2))
    field = np.sum([sample_field(grid, random) for sample_field in samplers], axis=0)
    source_x, source_y = cv2.split(((grid + field) * size - 0.5).astype(np.float32))
    image, target = (
        cv2.remap(pixels, source_x, source_y, cv2.INTER_LINEAR)
        for pixels in (example.image, example.target)
    )

    def move_points(points: Points) -> Points:
        moved = points
        for _ in range(4):  # fixed-point iteration inverts the displacement
            columns, rows = (moved * size).astype(int).clip(0, size - 1).T
            moved = points - field[rows, columns]
        return moved

    return Example(image, target, clip_instances(map(move_points, example.instances)))
