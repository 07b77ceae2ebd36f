import csv

import cv2
import numpy as np
import pytest
from support import render_field_of_view, render_screens

from polypsight.core.geometry import Box
from polypsight.core.image import RgbImage
from polypsight.field_of_view.detection import detect_field_of_view, stabilise_field_of_view
from polypsight.media.images import read_image
from polypsight.media.synthetic import VIEW_BOX

ENDOSCOPE_IMAGE = render_field_of_view(1)[0]


def compose_screen(image=ENDOSCOPE_IMAGE, origin=(400, 30), size=(1100, 600), background=(0, 0, 0)):
    pixels = np.full((size[1], size[0], 3), background, np.uint8)
    for row, text in enumerate(("NAME, GIVEN", "01/02/1950")):
        cv2.putText(pixels, text, (8, 40 + 30 * row), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (255,) * 3, 2)
    box = Box(*origin, image.shape[1], image.shape[0])
    pixels[box.slices] = image
    return pixels, box


def add_inset(pixels, box, content):
    pixels = pixels.copy()
    pixels[box.slices] = cv2.resize(content, box[2:]) if np.ndim(content) == 3 else content
    return pixels


def measure_edge_error(first, second):
    return np.abs(np.subtract(first.edges, second.edges)).max()


def stabilise_frames(frames):
    state, fields_of_view = None, []
    for pixels in frames:
        field_of_view, state = stabilise_field_of_view(state, RgbImage(pixels))
        fields_of_view.append(field_of_view)
    return fields_of_view


def test_detects_the_box_of_synthetic_screens():
    assert {detect_field_of_view(RgbImage(pixels)).box for pixels, _ in render_screens()} == {
        VIEW_BOX
    }


@pytest.mark.parametrize(
    "background",
    [(0, 0, 0), (18, 18, 18), (20, 40, 120), (128, 128, 128), (255, 255, 255), (170, 30, 30)],
)
@pytest.mark.parametrize("seed", range(4))
def test_crop_is_independent_of_the_border(background, seed):
    left, top, right, bottom = np.random.default_rng(seed).integers(
        (200, 0, 0, 0), (700, 150, 300, 150)
    )
    pixels, box = compose_screen(
        ENDOSCOPE_IMAGE, (left, top), (left + 600 + right, top + 500 + bottom), background
    )
    assert detect_field_of_view(RgbImage(pixels)).box == box


@pytest.mark.parametrize("gap", [0, 4, 40])
@pytest.mark.parametrize("top", [30, 200, 350])
@pytest.mark.parametrize(
    "content",
    [(45, 180, 140), ENDOSCOPE_IMAGE[100:400, 100:500], ENDOSCOPE_IMAGE],
    ids=["guide", "image", "octagon"],
)
def test_excludes_an_adjacent_inset(content, top, gap):
    pixels, box = compose_screen()
    pixels = add_inset(pixels, Box(180 - gap, top, 220, 180), content)
    assert measure_edge_error(detect_field_of_view(RgbImage(pixels)).box, box) <= (
        4 if gap < 10 else 0
    )


@pytest.mark.parametrize(
    "transform_colours",
    [lambda rgb: rgb[..., ::-1], lambda rgb: rgb[..., [1, 0, 2]], lambda rgb: rgb[..., [1, 1, 1]]],
)
def test_detection_is_independent_of_colour(transform_colours):
    pixels, box = compose_screen(transform_colours(ENDOSCOPE_IMAGE))
    assert detect_field_of_view(RgbImage(pixels)).box == box


def test_detects_a_circular_field_of_view():
    disc = cv2.circle(np.zeros((500, 500, 1), np.uint8), (250, 250), 249, 1, cv2.FILLED)
    pixels, box = compose_screen(ENDOSCOPE_IMAGE[:, 50:550] * disc)
    assert measure_edge_error(detect_field_of_view(RgbImage(pixels)).box, box) <= 3


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (900, 2), (7, 7), (300, 400)])
@pytest.mark.parametrize("kind", ["black", "white", "noise"])
def test_box_is_non_empty_and_within_any_image(shape, kind):
    noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    pixels = {"black": noise * 0, "white": noise * 0 + 255, "noise": noise}[kind]
    for field_of_view in [
        detect_field_of_view(RgbImage(pixels)),
        *stabilise_frames([pixels, noise, pixels]),
    ]:
        assert (
            field_of_view.box.area
            and field_of_view.box.intersection(Box(0, 0, *shape[::-1])) == field_of_view.box
        )


@pytest.mark.parametrize(
    "inset", [(45, 180, 140), ENDOSCOPE_IMAGE[100:400, 100:500]], ids=["guide", "image"]
)
def test_box_is_stable_through_dark_and_red_out_frames(inset):
    foreground = (ENDOSCOPE_IMAGE.max(axis=2, keepdims=True) > 0).astype(np.uint8)
    fade = np.linspace(-0.6, 1, 600).clip(0)[None, :, None]
    spotlight = cv2.GaussianBlur(
        cv2.circle(np.zeros((500, 600)), (300, 250), 120, 1, -1), (0, 0), 40
    )
    images = [
        ENDOSCOPE_IMAGE,
        ENDOSCOPE_IMAGE * 0,
        ENDOSCOPE_IMAGE * 0.08,
        ENDOSCOPE_IMAGE * fade,
        ENDOSCOPE_IMAGE * spotlight[..., None],
        foreground * (200, 30, 20),
        foreground * 255,
        ENDOSCOPE_IMAGE,
    ]
    frames = [
        add_inset(compose_screen(image.astype(np.uint8))[0], Box(20, 380, 260, 200), inset)
        for image in images
    ]
    assert {field_of_view.box for field_of_view in stabilise_frames(frames)} == {
        compose_screen()[1]
    }


@pytest.mark.parametrize(
    ("scale", "origin"), [(1, (250, 30)), (0.6, (520, 120)), (1.15, (380, 10)), (0.5, (30, 300))]
)
def test_layout_change_takes_effect_immediately(scale, origin):
    before, after = (
        compose_screen(),
        compose_screen(cv2.resize(ENDOSCOPE_IMAGE, None, fx=scale, fy=scale), origin),
    )
    fields_of_view = stabilise_frames([before[0], before[0], after[0], after[0], before[0]])
    assert [field_of_view.box for field_of_view in fields_of_view] == [before[1]] * 2 + [
        after[1]
    ] * 2 + [before[1]]


def test_recovers_from_dark_first_frames():
    half_lit = ENDOSCOPE_IMAGE * np.linspace(-1, 1, 600).clip(0)[None, :, None]
    frames = [
        compose_screen(image.astype(np.uint8))[0]
        for image in (ENDOSCOPE_IMAGE * 0, half_lit, ENDOSCOPE_IMAGE)
    ]
    first, _, last = stabilise_frames(frames)
    assert not len(first.outline)
    assert last.box == compose_screen()[1]


def test_menu_text_in_the_previous_field_of_view_is_redacted():
    menu = compose_screen(ENDOSCOPE_IMAGE * 0)[0]
    cv2.putText(menu, "NAME, GIVEN", (500, 280), cv2.FONT_HERSHEY_SIMPLEX, 1.2, (255,) * 3, 2)
    assert not len(stabilise_frames([compose_screen()[0], menu])[1].outline)


def test_real_boxes_include_polyps_and_exclude_panels(real_data):
    with (real_data / "splits.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "val"][::5]
    for row in rows:
        pixels = read_image(real_data / row["image"])
        box = detect_field_of_view(RgbImage(pixels)).box
        assert box.width < 1.45 * box.height or box.area < 0.5 * pixels[..., 0].size, row["image"]
        if row["mask"]:
            polyp = read_image(real_data / row["mask"]).max(axis=2) > 127
            assert polyp[box.slices].sum() >= 0.9 * polyp.sum(), row["image"]
