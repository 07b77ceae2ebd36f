import cv2
import numpy as np
import pytest
from support import read_frame_records, render_field_of_view, render_screens, write_video

from polypsight import Settings
from polypsight.datasets.loading import load_samples
from polypsight.media.frame_reader import read_video
from polypsight.media.images import read_image

ENDOSCOPE_IMAGE = render_field_of_view()[0]
COLOUR_BARS = cv2.resize(
    np.uint8([[(1, 1, 1), (1, 1, 0), (0, 1, 1), (0, 1, 0), (1, 0, 1), (1, 0, 0), (0, 0, 1)]]) * 191,
    (960, 540),
    interpolation=cv2.INTER_NEAREST,
)


def render_menu(background):
    screen = np.full((540, 960, 3), background, np.uint8)
    for row, text in enumerate(("PATIENT DATA", "Name: Given Family", "Born: 01/02/1950", "OK")):
        cv2.putText(
            screen, text, (300, 120 + 90 * row), cv2.FONT_HERSHEY_SIMPLEX, 1.3, (255,) * 3, 2
        )
    return screen


@pytest.mark.parametrize(
    ("pixels", "expected_quality"),
    [
        (ENDOSCOPE_IMAGE, "usable"),
        (cv2.GaussianBlur(ENDOSCOPE_IMAGE, (0, 0), 14), "blurred"),
        (np.full_like(ENDOSCOPE_IMAGE, (190, 40, 30)), "blurred"),
        (ENDOSCOPE_IMAGE // 9, "dark"),
        (ENDOSCOPE_IMAGE * 0, "dark"),
        (cv2.convertScaleAbs(ENDOSCOPE_IMAGE, alpha=3), "glare"),
        (COLOUR_BARS, "not_endoscopy"),
        (render_menu((0, 0, 0)), "not_endoscopy"),
        (render_menu((20, 40, 130)), "not_endoscopy"),
        (render_menu((200, 200, 200)), "not_endoscopy"),
        (np.full_like(ENDOSCOPE_IMAGE, (0, 0, 255)), "not_endoscopy"),
    ],
)
def test_classifies_frame_quality(detector, pixels, expected_quality):
    result = detector(pixels)
    assert result.quality == expected_quality
    assert result.status == ("not_endoscopy" if expected_quality == "not_endoscopy" else "ok")


def test_non_endoscopy_frames_have_no_polyps_and_are_redacted(detector, tmp_path):
    screen = render_screens()[6][0]
    path = write_video(
        tmp_path / "a.mp4", [screen, screen, COLOUR_BARS, render_menu((20, 40, 130)), screen]
    )
    (outcome,) = detector.predict(path, tmp_path, Settings(overlay=True))
    assert [len(record["polyps"]) for record in read_frame_records(outcome.folder)] == [
        1,
        1,
        0,
        0,
        1,
    ]
    assert (outcome.counts.usable, outcome.counts.findings) == (3, 1)
    for frame in list(read_video(outcome.folder / "overlay.mp4"))[2:4]:
        assert frame.picture.get_rgb()[60:].max() < 20


@pytest.mark.parametrize("channels", [[0, 1, 2], [1, 2, 2], [2, 1, 0], [1, 0, 2], [1, 1, 1]])
def test_out_of_body_classifier_accepts_real_polyps_in_any_channel_order(
    detector, real_data, channels
):
    samples = [
        sample for sample in load_samples(real_data) if sample.split == "val" and sample.mask
    ][::8]
    assert {detector(read_image(sample.image)[..., channels]).status for sample in samples} == {
        "ok"
    }
