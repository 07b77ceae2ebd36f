import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image
from support import (
    compute_mask_dice,
    render_field_of_view,
    render_moving_frames,
    render_screens,
    write_video,
)

import polypsight
from polypsight.media.synthetic import VIEW_BOX

SCREEN, GROUND_TRUTH = render_screens()[6]


def test_path_array_and_pil_image_give_equal_results(detector, tmp_path):
    Image.fromarray(SCREEN).save(tmp_path / "a.png")
    results = [
        detector(SCREEN),
        detector(SCREEN[..., ::-1], order="bgr"),
        detector(SCREEN / 255),
        detector(Image.fromarray(SCREEN)),
        detector(tmp_path / "a.png"),
        detector(str(tmp_path / "a.png")),
    ]
    assert all(result.polyps == results[0].polyps for result in results)
    assert len(results[0].polyps) == 1
    assert compute_mask_dice(results[0].mask(), GROUND_TRUTH) > 0.85


def test_side_panel_does_not_affect_results(detector):
    cropped, with_panel = detector(render_field_of_view()[0]), detector(SCREEN)
    assert np.array_equal(with_panel.mask()[VIEW_BOX.slices], cropped.mask())
    assert with_panel.polyps[0].score == cropped.polyps[0].score


def test_separates_two_polyps(detector):
    half = render_field_of_view()[0][:, 230:530]
    assert len(detector(np.hstack([half[:, ::-1], half])).polyps) == 2


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (210, 120, 100)])
def test_blank_frame_has_no_polyps_and_a_low_probability_map(detector, colour):
    result = detector(np.full((300, 400, 3), colour, np.uint8))
    assert not result.polyps
    assert result.probability_map().max() < 100


def test_draw_redacts_the_panel_unless_whole_screen(detector):
    result = detector(SCREEN)
    panel = np.s_[:, : VIEW_BOX.x]
    assert not result.draw()[panel].any()
    assert np.array_equal(result.draw(whole_screen=True)[panel], SCREEN[panel])
    displayed = cv2.imdecode(np.frombuffer(result._repr_png_(), np.uint8), cv2.IMREAD_COLOR_RGB)
    assert np.array_equal(displayed, result.draw())
    x, y = result.polyps[0].outline[3]
    assert displayed[y, x, 2] > 150 > SCREEN[y, x, 2]


def test_retained_video_results_can_be_drawn(detector, tmp_path):
    path = write_video(tmp_path / "a.mp4", render_moving_frames(12))
    expected = [result.draw() for result in detector.video(path)]
    retained = list(detector.video(path))
    assert [result.frame for result in retained] == list(range(12))
    assert not hasattr(retained[0].picture, "planes")
    for index in (7, 8, 2):
        assert np.array_equal(retained[index].draw(), expected[index])


def test_thread_count_does_not_affect_results(tmp_path):
    path = write_video(tmp_path / "a.mp4", [screen for screen, _ in render_screens()])
    single_threaded, multi_threaded = (
        list(polypsight.load(threads=threads).video(path)) for threads in (1, 4)
    )
    assert single_threaded == multi_threaded


def test_unreadable_image_yields_a_result_and_then_raises(detector, tmp_path):
    (tmp_path / "1.png").write_bytes(b"no")
    Image.fromarray(SCREEN).save(tmp_path / "2.png")
    results = []
    with pytest.raises(polypsight.DamagedInputError, match=r"1\.png"):
        results.extend(detector.images(tmp_path))
    assert [result.status for result in results] == ["unreadable", "ok"]
    with pytest.raises(polypsight.PolypsightError, match="unreadable"):
        results[0].mask()


def test_stream_copies_frames_offsets_times_and_resets(detector):
    stream, buffer = detector.stream("bgr"), SCREEN[..., ::-1].copy()
    first, second = stream.push(buffer, 1000.5), stream.push(buffer, 1000.54)
    buffer[:] = 0
    assert [(result.frame, result.time) for result in (first, second)] == [(0, 0), (1, 0.04)]
    assert compute_mask_dice(second.mask(), GROUND_TRUTH) > 0.85
    assert second.draw().any()
    with pytest.raises(polypsight.InputError, match="reset"):
        stream.push(buffer, 3.0)
    stream.reset()
    assert stream.push(SCREEN[..., ::-1], 3.0) == first


@pytest.mark.parametrize("image", [None, [[1, 2]], np.zeros((3, 50, 50), np.uint8), "missing.png"])
def test_invalid_image_raises_input_error(detector, image):
    with pytest.raises(polypsight.InputError):
        detector(image)


def test_unknown_model_error_lists_valid_names():
    with pytest.raises(polypsight.PolypsightError, match="fast"):
        polypsight.load("quick")


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads through /proc")
def test_single_thread_mode_starts_no_threads_and_imports_no_torch(tmp_path):
    path = write_video(tmp_path / "a.mp4", render_moving_frames(4, (640, 480)))
    script = f"""
import os, sys, polypsight
detector = polypsight.load(threads=1)
before = len(os.listdir("/proc/self/task"))
assert all(len(os.listdir("/proc/self/task")) == before for _ in detector.video({str(path)!r}))
assert "torch" not in sys.modules and os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    subprocess.run([sys.executable, "-c", script], check=True)
