import cv2
import numpy as np
import pytest
from support import render_field_of_view

from polypsight.core.geometry import Box, compute_box_ious
from polypsight.field_of_view.preprocessing import blank_insets, detect_insets

GREEN, BLUE = (20, 165, 135), (70, 110, 230)


def draw_box(box, colour, image=None):
    image = render_field_of_view(size=(320, 320))[0] if image is None else image
    return cv2.rectangle(image, box, colour, cv2.FILLED)


@pytest.mark.parametrize("seed", range(20))
def test_blanks_only_the_inset_in_any_corner(seed):
    rng = np.random.default_rng(seed)
    width, height = rng.integers(30, 130, 2).tolist()
    left, top = (rng.integers(2, size=2) * (320 - width, 320 - height)).tolist()
    box = Box(left, top, width, height)
    image = draw_box(box, (GREEN, BLUE)[seed % 2])
    cv2.ellipse(image, ((left + width / 2, top + height / 2), (15, 20), 0), (60, 70, 70), 2)
    image = cv2.imdecode(cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, 90))[1], 1)
    original = image.copy()
    blanked = blank_insets(image)
    assert not blanked[box.slices].any()
    changed = Box(*cv2.boundingRect((blanked != original).any(axis=2).view(np.uint8)))
    assert changed.width <= width + 16 and changed.height <= height + 16
    assert np.array_equal(image, original)


def test_separates_an_inset_from_adjacent_dye():
    image = render_field_of_view(size=(320, 320))[0]
    image[150:, 60:260] = np.random.default_rng(0).integers(
        (20, 90, 160), (70, 200, 255), (170, 200, 3)
    )
    (inset,) = detect_insets(draw_box(Box(0, 220, 100, 100), GREEN, image))
    assert compute_box_ious([inset], [Box(0, 220, 100, 100)]).item() > 0.85


@pytest.mark.parametrize(
    "box",
    [Box(120, 120, 70, 70), Box(0, 0, 40, 320), Box(0, 0, 320, 320)],
    ids=["centre", "bar", "menu"],
)
def test_ignores_other_uniform_regions(box):
    assert detect_insets(draw_box(box, BLUE)) == []


def test_ignores_circular_dye_and_plain_tissue():
    image = render_field_of_view(size=(320, 320))[0]
    assert blank_insets(image) is image
    assert detect_insets(cv2.circle(image, (60, 260), 55, BLUE, cv2.FILLED)) == []
