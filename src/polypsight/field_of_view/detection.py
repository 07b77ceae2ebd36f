"""Detect the endoscope's field of view in a frame, and stabilise it over a video.

A thumbnail gives the coarse shape. The edges are then refined at full resolution, so that the
crop does not depend on the surrounding screen. Foreground means any pixel that is neither the
screen's black nor the colour of a user-interface panel.

In a video, darkness can only hide part of the field of view, and does so with soft or irregular
edges. So the stabilised estimate grows immediately, but shrinks only to straight, sharp edges.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from polypsight.core.geometry import Box, FieldOfView, ImageArray, Points, Size
from polypsight.core.image import Image

Colour = tuple[int, int, int]

_THUMBNAIL_SIZE = 160
_MIN_AREA_FRACTION = 0.02  # of the frame
_MAX_ASPECT_RATIO = 1.45
_MIN_EDGE_FRACTION = 0.1  # of foreground, for a row or column to be in the field of view
_OPENING_KERNEL = np.ones((5, 5), np.uint8)  # removes text and drawn lines
_KERNEL_3X3 = np.ones((3, 3), np.uint8)
_BLACK_LEVEL = 40  # upper bound of a screen's black, including flare and noise
_MIN_RED_EXCESS = 14  # red minus blue, which even dim tissue exceeds
_PANEL_TOLERANCE = 10  # grey levels
_MIN_PANEL_FRACTION = 0.008  # of the frame
_EDGE_TOLERANCE = 2  # thumbnail pixels of jitter that do not count as movement
_MIN_EDGE_CONTRAST = 28  # grey levels across a sharp edge


@dataclass(frozen=True, eq=False)
class _CoarseFieldOfView:
    """The estimate from a thumbnail, in thumbnail pixels."""

    thumbnail: ImageArray
    panel_colours: list[Colour]
    foreground: ImageArray  # after morphological opening; includes insets
    hull: Points  # empty if there is no field of view

    @property
    def box(self) -> Box:
        return Box(*cv2.boundingRect(self.hull))


@dataclass(frozen=True, eq=False)
class FieldOfViewState:
    """The stabiliser's state between frames. `hull` and `inset_mask` are in thumbnail pixels."""

    frame_size: Size
    field_of_view: FieldOfView
    hull: Points
    panel_colours: list[Colour]
    inset_mask: ImageArray  # the foreground outside `hull` when the state was initialised
    is_confirmed: bool  # whether the field of view was then fully visible


def detect_field_of_view(image: Image) -> FieldOfView:
    """Return a still's field of view: the whole frame with an empty outline if there is none."""
    return _refine_estimate(image, _estimate_on_thumbnail(image))


def stabilise_field_of_view(
    state: FieldOfViewState | None, image: Image
) -> tuple[FieldOfView, FieldOfViewState]:
    """Return the field of view of the next video frame and the new state. Start with None."""
    if state and state.is_confirmed and state.frame_size == image.size and _is_stable(state, image):
        return state.field_of_view, state
    coarse = _estimate_on_thumbnail(image)
    if state is None or state.frame_size != image.size or not len(state.hull):
        state = _initialise_state(image, coarse)
    elif not len(coarse.hull) or _is_known_inset(coarse, state):
        # Thin strokes inside the previous field of view are menu text, which may name the patient.
        strokes = _segment_foreground(coarse.thumbnail, coarse.panel_colours) & ~coarse.foreground
        if (strokes & _rasterise_hull(state.hull, strokes)).any():
            return replace(state.field_of_view, outline=state.field_of_view.outline[:0]), state
    else:
        state = _update_state(state, image, coarse)
    return state.field_of_view, state


# Foreground segmentation


def _segment_foreground(rgb: ImageArray, panel_colours: list[Colour]) -> ImageArray:
    """Return a mask that is 255 on foreground pixels."""
    red, _, blue = cv2.split(rgb)
    black = cv2.inRange(rgb, (0, 0, 0), (_BLACK_LEVEL,) * 3)
    reddish = cv2.threshold(cv2.subtract(red, blue), _MIN_RED_EXCESS, 255, cv2.THRESH_BINARY)[1]
    foreground: ImageArray = cv2.bitwise_or(cv2.bitwise_not(black), reddish)
    for colour in panel_colours:
        foreground &= ~_match_colour(rgb, colour, _PANEL_TOLERANCE)
    return foreground


def _detect_panel_colours(rgb: ImageArray) -> list[Colour]:
    """Return the colours of uniform rectangular regions: panels, borders and scope guides.

    The test is on shape and not hue, so that dye, narrow-band imaging and glare stay foreground.
    """
    red, green, blue = cv2.split(cv2.morphologyEx(rgb, cv2.MORPH_GRADIENT, _KERNEL_3X3))
    gradient = cv2.max(cv2.max(red, green), blue)
    uniform = cv2.inRange(gradient, (0,), (2,)) & _segment_foreground(rgb, [])
    min_area = _MIN_PANEL_FRACTION * uniform.size
    colours = _detect_border_colours(rgb)
    if cv2.countNonZero(uniform) < min_area:
        return colours
    _, labels, stats, _ = cv2.connectedComponentsWithStats(uniform, connectivity=4)
    for label in np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] >= min_area) + 1:
        window = Box(*stats[label, :4]).slices
        component = (labels[window] == label).view(np.uint8)
        mean, deviation = cv2.meanStdDev(rgb[window], mask=component)
        colour = _round_colour(mean)
        if deviation.max() < 4 and _is_panel_colour(rgb, colour):
            colours.append(colour)
    return list(dict.fromkeys(colours))


def _detect_border_colours(rgb: ImageArray) -> list[Colour]:
    """Return the colours of the outermost rows and columns that are uniform and not black."""
    colours = []
    for border in (rgb[:1], rgb[-1:], rgb[:, :1], rgb[:, -1:]):
        mean, deviation = cv2.meanStdDev(border)
        if deviation.max() < 1.5 and mean.max() > _BLACK_LEVEL:
            colours.append(_round_colour(mean))
    return colours


def _is_panel_colour(rgb: ImageArray, colour: Colour) -> bool:
    """Return whether `colour` covers three edges of a rectangle, which blurred tissue does not."""
    matches = _match_colour(rgb, colour, _PANEL_TOLERANCE)
    # Tissue changes gradually, so its matched area grows with the tolerance; a panel's does not.
    strict_count = cv2.countNonZero(_match_colour(rgb, colour, _PANEL_TOLERANCE // 2))
    if colour[0] > colour[2] + _MIN_RED_EXCESS and cv2.countNonZero(matches) > 1.15 * strict_count:
        return False
    matches = cv2.morphologyEx(matches, cv2.MORPH_CLOSE, _KERNEL_3X3)  # over text and lines
    contours = cv2.findContours(matches, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    if not contours:
        return False
    window = matches[Box(*cv2.boundingRect(max(contours, key=cv2.contourArea))).slices]
    edges = (window[:2], window[-2:], window.T[:2], window.T[-2:])
    return sum(1 for edge in edges if edge.any(axis=0).mean() > 0.85) >= 3


def _round_colour(channels: ImageArray) -> Colour:
    red, green, blue = (round(float(value)) for value in channels.ravel())
    return red, green, blue


def _match_colour(rgb: ImageArray, colour: Colour, tolerance: int) -> ImageArray:
    lower = tuple(value - tolerance for value in colour)
    return cv2.inRange(rgb, lower, tuple(value + tolerance for value in colour))


# Coarse estimate


def _estimate_on_thumbnail(
    image: Image, panel_colours: list[Colour] | None = None
) -> _CoarseFieldOfView:
    """Estimate the field of view on a thumbnail. Known `panel_colours` save most of the time."""
    width, height = image.size
    scale = min(1.0, _THUMBNAIL_SIZE / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    thumbnail = image.crop_nearest(Box(0, 0, width, height), size)
    if panel_colours is None:
        panel_colours = _detect_panel_colours(thumbnail)
    foreground = _segment_foreground(thumbnail, panel_colours)
    foreground = cv2.morphologyEx(foreground, cv2.MORPH_OPEN, _OPENING_KERNEL)
    return _CoarseFieldOfView(thumbnail, panel_colours, foreground, _compute_hull(foreground))


def _compute_hull(foreground: ImageArray) -> Points:
    """Return the convex hull of the largest component, without insets, with detached tissue."""
    contours = cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    contours = sorted(contours, key=cv2.contourArea, reverse=True)
    if not contours or cv2.contourArea(contours[0]) < _MIN_AREA_FRACTION * foreground.size:
        return np.empty((0, 2), np.int32)
    included = [_remove_adjacent_insets(contours[0], foreground.shape)]
    box = Box(*cv2.boundingRect(included[0]))
    for contour in contours[1:]:
        bounds, area = Box(*cv2.boundingRect(contour)), cv2.contourArea(contour)
        union = box.union(bounds)
        # An inset or a text block fills its box; tissue beyond a dark lumen does not.
        is_tissue = 0.004 * foreground.size < area < 0.8 * (bounds.width - 1) * (bounds.height - 1)
        if is_tissue and (union == box or _has_valid_aspect_ratio(union)):
            included.append(contour)
            box = union
    return cv2.convexHull(np.concatenate(included)).reshape(-1, 2)


def _has_valid_aspect_ratio(box: Box) -> bool:
    return box.width <= _MAX_ASPECT_RATIO * box.height and box.height <= 1.15 * box.width


def _remove_adjacent_insets(contour: Points, thumbnail_shape: tuple[int, ...]) -> Points:
    """Return the contour's points without any picture-in-picture inset that touches it."""
    if cv2.contourArea(contour) > 0.93 * cv2.contourArea(cv2.convexHull(contour)):
        return contour
    mask = cv2.drawContours(np.zeros(thumbnail_shape, np.uint8), [contour], -1, (1,), cv2.FILLED)
    window = mask[Box(*cv2.boundingRect(contour)).slices]
    for oriented in (window, window[:, ::-1], window.T, window.T[:, ::-1]):
        oriented[:, : _measure_inset_width(oriented)] = 0
    points = cv2.findNonZero(mask)
    return contour if points is None else points.reshape(-1, 1, 2)


def _measure_inset_width(mask: ImageArray) -> int:
    """Return how many leading columns form a low rectangle that ends in a step in height."""
    height, width = mask.shape
    column_heights = mask.sum(axis=0, dtype=np.int32)
    margins = np.stack([mask.argmax(axis=0), mask[::-1].argmax(axis=0)])
    steps = (margins[:, :-1] - margins[:, 1:]).max(axis=0, initial=0)
    for inset_width in np.flatnonzero(steps[: width // 2] > 0.15 * height) + 1:
        inset_margins = margins[:, :inset_width]
        is_level = np.abs(inset_margins - np.median(inset_margins, axis=1, keepdims=True)) <= 1
        is_rectangle = inset_width > len(_OPENING_KERNEL) and is_level.all(axis=0).mean() > 0.6
        is_rest_wide = width - inset_width > 0.75 * height
        if is_rectangle and is_rest_wide and column_heights[:inset_width].max() < 0.55 * height:
            return int(inset_width)
    return 0


# Refinement at full resolution


def _refine_estimate(image: Image, coarse: _CoarseFieldOfView) -> FieldOfView:
    """Convert a coarse estimate to frame pixels."""
    if not len(coarse.hull):
        return FieldOfView(Box(0, 0, *image.size), coarse.hull)
    scale = np.divide(image.size, coarse.thumbnail.shape[1::-1])
    box = initial = Box.from_edges(*np.rint(np.tile(scale, 2) * coarse.box.edges))
    radius, colours = int(np.ceil(3 * scale.max())), coarse.panel_colours
    for _ in range(2):  # each edge's position depends slightly on the other edges
        box = Box.from_edges(
            *(_refine_edge(image, colours, initial, box, index, radius) for index in range(4))
        )
    if min(box.width, box.height) < 1:
        box = initial
    return FieldOfView.from_hull(box, coarse.hull)


def _refine_edge(
    image: Image, panel_colours: list[Colour], initial: Box, box: Box, edge_index: int, radius: int
) -> int:
    """Return where the foreground ends, scanning outwards within `radius` of an initial edge.

    `edge_index` counts left, top, right, bottom.
    """
    axis, is_far_edge = edge_index % 2, edge_index >= 2
    start = max(initial.edges[edge_index] - radius, 0)
    stop = min(initial.edges[edge_index] + radius, image.size[axis])
    edges = list(box.edges)
    edges[axis], edges[axis + 2] = start, stop
    strip = Box.from_edges(*edges)
    if min(strip.width, strip.height) < 1:
        return initial.edges[edge_index]
    foreground = _segment_foreground(image.crop_nearest(strip, strip[2:]), panel_colours)
    fractions = foreground.mean(axis=axis) / 255
    if not is_far_edge:
        fractions = fractions[::-1]
    background_offsets = np.flatnonzero(fractions < _MIN_EDGE_FRACTION)
    if len(background_offsets):
        offset = int(background_offsets[0])
    elif (stop == image.size[axis]) if is_far_edge else (start == 0):
        offset = len(fractions)
    else:  # an inset touches this edge
        decreases = -np.diff(fractions)
        offset = int(decreases.argmax()) + 1 if decreases.max() > _MIN_EDGE_FRACTION else radius
    return start + offset if is_far_edge else stop - offset


# Stabilisation


def _initialise_state(image: Image, coarse: _CoarseFieldOfView) -> FieldOfViewState:
    field_of_view, hull = _refine_estimate(image, coarse), coarse.hull
    if not len(hull):
        return FieldOfViewState(image.size, field_of_view, hull, [], coarse.foreground, False)
    inset_mask = coarse.foreground & ~_rasterise_hull(hull, coarse.foreground)
    is_confirmed = _is_fully_visible(coarse, _count_sharp_edge_pixels(coarse))
    return FieldOfViewState(
        image.size, field_of_view, hull, coarse.panel_colours, inset_mask, is_confirmed
    )


def _update_state(
    state: FieldOfViewState, image: Image, coarse: _CoarseFieldOfView
) -> FieldOfViewState:
    previous = Box(*cv2.boundingRect(state.hull))
    growth = np.subtract(coarse.box.edges, previous.edges) * (-1, -1, 1, 1)
    if state.is_confirmed and growth.max() > 0.12 * max(previous[2:]):
        return _initialise_state(image, coarse)
    if np.abs(growth).max() > _EDGE_TOLERANCE or not state.is_confirmed:
        sharp_counts = _count_sharp_edge_pixels(coarse)
        is_large = coarse.box.area > 0.15 * previous.area
        is_sharp = sharp_counts > 0.4 * np.tile(previous[:1:-1], 2)
        is_cropped = ((growth < -3 * _EDGE_TOLERANCE) & is_sharp).any()
        if (is_large and _is_fully_visible(coarse, sharp_counts)) or is_cropped:
            return _initialise_state(image, coarse)
    if growth.max() <= _EDGE_TOLERANCE and not _has_hull_grown(state, coarse):
        return state
    hull, box = _merge_hulls(state, coarse), state.field_of_view.box
    if growth.max() > _EDGE_TOLERANCE:
        box = box.union(_refine_estimate(image, coarse).box)
    return replace(state, field_of_view=FieldOfView.from_hull(box, hull), hull=hull)


def _is_stable(state: FieldOfViewState, image: Image) -> bool:
    """Return whether the foreground still matches the state. This is the fast path."""
    coarse = _estimate_on_thumbnail(image, state.panel_colours)
    if not len(coarse.hull):
        return False
    offsets = np.subtract(coarse.box.edges, Box(*cv2.boundingRect(state.hull)).edges)
    return bool(np.abs(offsets).max() <= 1) and not _has_hull_grown(state, coarse)


def _has_hull_grown(state: FieldOfViewState, coarse: _CoarseFieldOfView) -> bool:
    return cv2.contourArea(_merge_hulls(state, coarse)) > 1.01 * cv2.contourArea(state.hull)


def _merge_hulls(state: FieldOfViewState, coarse: _CoarseFieldOfView) -> Points:
    return cv2.convexHull(np.concatenate([state.hull, coarse.hull])).reshape(-1, 2)


def _is_known_inset(coarse: _CoarseFieldOfView, state: FieldOfViewState) -> bool:
    """Return whether the largest component is an inset, as when the field of view is dark."""
    if cv2.contourArea(coarse.hull) > 0.6 * cv2.contourArea(state.hull):
        return False
    mask = _rasterise_hull(coarse.hull, coarse.foreground)
    return cv2.countNonZero(cv2.bitwise_and(mask, state.inset_mask)) > 0.6 * cv2.countNonZero(mask)


def _is_fully_visible(coarse: _CoarseFieldOfView, sharp_counts: ImageArray) -> bool:
    """Return whether the hull fills its box as a circle would, and every edge is partly sharp."""
    box = coarse.box
    is_filled = cv2.contourArea(coarse.hull) > 0.75 * (box.width - 1) * (box.height - 1)
    return bool(is_filled and (sharp_counts > 0.12 * np.tile(box[:1:-1], 2)).all())


def _count_sharp_edge_pixels(coarse: _CoarseFieldOfView) -> ImageArray:
    """Return the number of high-contrast pixels on the box's left, top, right and bottom edges."""
    counts = []
    for edge_index, edge in enumerate(coarse.box.edges):
        rgb, foreground, span = coarse.thumbnail, coarse.foreground, coarse.box.slices[1]
        if edge_index % 2 == 0:
            rgb, foreground, span = rgb.swapaxes(0, 1), foreground.T, coarse.box.slices[0]
        inner, outer = (edge + 1, edge - 1) if edge_index < 2 else (edge - 2, edge)
        is_sharp = foreground[np.clip(inner, 0, len(foreground) - 1), span] > 0
        if 0 <= outer < len(foreground) and 0 <= inner < len(foreground):
            contrast = np.abs(rgb[inner, span].astype(np.int16) - rgb[outer, span])
            is_sharp &= contrast.max(axis=1) > _MIN_EDGE_CONTRAST
        counts.append(np.count_nonzero(is_sharp))
    return np.array(counts)


def _rasterise_hull(hull: Points, template: ImageArray) -> ImageArray:
    return cv2.fillConvexPoly(np.zeros_like(template), hull, (255,))
