"""Each frame's result is served with the matching image, or with an error message."""

import math
import os
import random
from contextlib import closing
from fractions import Fraction

import numpy as np
import pytest
from dicom_files import write_dicom
from review.scenes import (
    VIEW,
    create_white_pixel_detector,
    draw_screen,
    get_jumping_box,
    write_results,
    write_scene,
)
from support import read_frame_records

from polypsight.media.frame_reader import FrameReader, ReadTimeoutError, read_video
from polypsight.media.images import write_image

NTSC = Fraction(30000, 1001)
VARIABLE_TICKS = np.cumsum([0, *np.random.default_rng(0).choice([17, 33, 40, 300], 69)]).tolist()
ENCODINGS = {
    "ntsc.mp4": {"rate": NTSC, "options": {"g": "15", "x264-params": "b-adapt=0:scenecut=0"}},
    "uneven.mp4": {"ticks": VARIABLE_TICKS, "options": {"g": "15"}},
    "uneven.mkv": {"ticks": VARIABLE_TICKS, "options": {"g": "15"}},
    "open-groups.mp4": {"codec": "libx265", "rate": NTSC, "options": {"g": "15"}},
    "ntsc.ts": {"rate": NTSC, "options": {"g": "15"}},
    "ntsc.mpg": {"codec": "mpeg2video", "rate": NTSC, "max_b_frames": 2},
    "reordered.avi": {"codec": "mpeg4", "max_b_frames": 2},
    "plain.avi": {"codec": "mpeg4"},
    "ntsc.wmv": {"codec": "wmv2", "rate": NTSC},
    "bare.h264": {},
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_random_access_returns_the_sequentially_decoded_frame(name, tmp_path):
    def get_unique_box(frame):
        return get_jumping_box(frame)._replace(width=8 + frame)

    path = write_scene(tmp_path / name, get_unique_box, 70, **ENCODINGS[name])
    frames = list(read_video(path))
    order = [*random.Random(0).sample(range(70), 25), 69, 68, 0, *range(25, 50)]
    with closing(FrameReader(path, [frame.time for frame in frames], True)) as video:
        assert video.can_seek == (name not in ("reordered.avi", "bare.h264"))
        for index in order:
            assert (
                video.read_frame_image(index, math.inf).get_rgb() == frames[index].picture.get_rgb()
            ).all(), index


def test_timed_out_seek_reports_progress_and_resumes(tmp_path):
    path = write_scene(
        tmp_path / "one-group.mp4", get_jumping_box, 30, options={"sc_threshold": "0"}
    )
    frames, fractions = list(read_video(path)), []
    with closing(FrameReader(path, [frame.time for frame in frames], True)) as video:
        for _ in range(8):
            with pytest.raises(ReadTimeoutError) as reading:
                video.read_frame_image(29, -1)
            fractions.append(reading.value.progress)
        assert fractions == sorted(set(fractions)) and fractions[-1] < 1
        for index in range(20, 30):  # these were skipped while seeking to 29
            assert (
                video.read_frame_image(index, math.inf).get_rgb() == frames[index].picture.get_rgb()
            ).all()


def test_timeline_has_frame_times_and_ranges(result_directory, client):
    timeline = client.send_request(f"{client.open_tab().path}/timeline").json()
    assert timeline["milliseconds"] == list(range(0, 2400, 40))
    assert timeline["stretches"] == {"held": [[37, 39]], "blurred": [[56, 58]]}


def test_dicom_clip_frames_are_served(tmp_path, output_directory, client):
    frames = [draw_screen(get_jumping_box(index)) for index in range(4)]
    write_results(write_dicom(tmp_path / "clip", frames, FrameTime=40), output_directory, {})
    image = client.open_tab().get_frame(2)["picture"]
    assert np.abs(image.astype(int) - frames[2][VIEW.slices]).mean() < 4


@pytest.mark.parametrize("message", ["no longer at", "has changed"])
def test_missing_or_replaced_recording_serves_no_image(
    message, result_directory, clip, tmp_path, client
):
    tab = client.open_tab()
    assert tab.get_frame(5)["picture"] is not None
    backup = clip.rename(tmp_path / "backup.mp4")
    if message == "has changed":
        os.utime(write_scene(clip, get_jumping_box), (0, 0))
    packet = tab.get_frame(5)
    assert packet["picture"] is None and packet["result"]["polyps"] and message in packet["problem"]
    best = dict(zip(("frame", "slot"), tab.state["findings"][0]["best"], strict=True))
    assert client.send_request(f"{tab.path}/picture", **best).status == 200
    backup.replace(clip)
    assert tab.get_frame(5)["picture"] is not None


def test_overwritten_still_is_rejected_and_added_still_is_ignored(
    tmp_path, output_directory, client
):
    (stills := tmp_path / "clip").mkdir()
    for index in range(3):
        write_image(stills / f"{index}.png", draw_screen(get_jumping_box(index)))
    write_results(stills, output_directory, {})
    tab = client.open_tab()
    write_image(stills / "0a.png", draw_screen(None))
    assert tab.get_frame(1)["picture"] is not None
    (stills / "1.png").write_bytes((stills / "2.png").read_bytes())
    assert "has changed" in tab.get_frame(1)["problem"]


def test_listing_distinguishes_failed_truncated_and_complete_runs(
    result_directory, tmp_path, output_directory, client
):
    (tmp_path / "junk.mp4").write_text("no video")
    content = write_scene(tmp_path / "cut.mkv", options={"g": "5"}).read_bytes()
    (tmp_path / "cut.mkv").write_bytes(content[: len(content) // 2])
    create_white_pixel_detector().predict(
        [tmp_path / "junk.mp4", tmp_path / "cut.mkv"], output_directory
    )
    (write_results(tmp_path / "clip.mp4", output_directory / "deeper") / "run.json").write_text("{")
    rows = {row["folder"]: row for row in client.get_listing()["recordings"]}
    assert (rows["clip"]["status"], rows["clip"]["unreviewed"]) == ("complete", 3)
    assert "not a video" in rows["junk"]["cause"] and "unreviewed" not in rows["junk"]
    assert "cut off" in rows["cut"]["cause"]
    assert "run.json" in rows["deeper/clip"]["error"]
    tab = client.open_tab("cut")
    assert tab.state["frames"] == len(read_frame_records(output_directory / "cut"))
    assert tab.get_frame(7)["picture"] is not None
