import socket
import struct
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from support import render_field_of_view, render_moving_frames, write_video

from polypsight.core.errors import DamagedInputError, InputError
from polypsight.core.geometry import Box
from polypsight.media.frame_reader import read_video
from polypsight.media.video_writer import VideoWriter

FRAMES = render_moving_frames(40)
FORMAT_CASES = {
    "h264.mp4": {},
    "h264.MOV": {},
    "h264.mkv": {},
    "h264.avi": {},
    "h264.ts": {},
    "h264.m2ts": {},
    "raw.h264": {},
    "h265.mp4": {"codec": "libx265"},
    "h265 10 bit.mkv": {"codec": "libx265", "pix_fmt": "yuv420p10le"},
    "422 10 bit.mp4": {"pix_fmt": "yuv422p10le"},
    "full range.mp4": {"color_range": 2},
    "bt709.mp4": {"colorspace": 1},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj422p"},
    "mpeg4.avi": {"codec": "mpeg4", "max_b_frames": 2},
    "xvid.avi": {"codec": "mpeg4"},
    "packed.avi": {"codec": "rawvideo", "pix_fmt": "yuyv422"},
    "rgb.mkv": {"codec": "ffv1", "pix_fmt": "bgr0"},
    "mpeg2.mpg": {"codec": "mpeg2video", "max_b_frames": 2},
    "wmv2.wmv": {"codec": "wmv2"},
    "faststart.mp4": {"container": {"movflags": "faststart"}},
    "fragmented.mp4": {"container": {"movflags": "frag_keyframe+empty_moov"}, "gop_size": 10},
    "запись 录像.mp4": {},
}


def compute_mean_error(first, second):
    return np.abs(first.astype(int) - second).mean()


def read_until_error(path, threads=1):
    frames = []
    with pytest.raises(InputError, match=path.name) as caught:
        frames.extend(read_video(path, threads))
    return frames, caught.value


@pytest.mark.parametrize("name", FORMAT_CASES)
def test_each_format_decodes_to_the_same_frames_and_times(tmp_path, name):
    frames = list(read_video(write_video(tmp_path / name, FRAMES, **FORMAT_CASES[name]), threads=2))
    assert [frame.status for frame in frames] == ["ok"] * len(FRAMES)
    assert [frame.time for frame in frames] == pytest.approx(np.arange(len(FRAMES)) / 25, abs=1e-3)
    for index in (0, 17, 39):
        pixels = frames[index].picture.get_rgb()
        assert compute_mean_error(pixels, FRAMES[index]) < 5
        assert pixels.mean(axis=(0, 1)) == pytest.approx(FRAMES[index].mean(axis=(0, 1)), abs=2)


def test_frame_times_match_timestamps(tmp_path):
    ticks = [500, 540, 560, 700, 2000, 2033]
    variable_rate = read_video(write_video(tmp_path / "a.mkv", FRAMES[:6], ticks=ticks))
    assert [frame.time for frame in variable_rate] == [0, 0.04, 0.06, 0.2, 1.5, 1.533]
    ntsc = read_video(write_video(tmp_path / "b.mp4", FRAMES, rate=Fraction(30000, 1001)))
    assert list(ntsc)[30].time == 1.001


@pytest.mark.parametrize("degrees", [90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_display_matrix_is_applied(tmp_path, degrees, mirrored):
    path = write_video(tmp_path / "a.mp4", FRAMES[:2], turn=(degrees, mirrored))
    expected = np.rot90(FRAMES[0], degrees // 90)[:, :: -1 if mirrored else 1]
    assert compute_mean_error(next(read_video(path)).picture.get_rgb(), expected) < 5


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
def test_pixel_aspect_ratio_is_corrected(tmp_path, name):
    path = write_video(tmp_path / name, FRAMES[:9], sample_aspect_ratio=Fraction(3, 2))
    assert (
        compute_mean_error(
            next(read_video(path)).picture.get_rgb(), cv2.resize(FRAMES[0], (240, 128))
        )
        < 5
    )


def test_odd_sized_crop_matches_array_slice(tmp_path):
    view = render_field_of_view(size=(201, 155))[0]
    image = next(read_video(write_video(tmp_path / "a.mkv", [view], codec="ffv1"))).picture
    box = Box(33, 17, 168, 138)
    assert image.size == (201, 155)
    assert compute_mean_error(image.crop(box, box[2:]), view[box.slices]) < 3


def test_interlaced_frames_are_deinterlaced(tmp_path):
    interlaced = FRAMES[0].copy()
    interlaced[1::2] = FRAMES[12][1::2]
    options = {"flags": "+ildct+ilme", "crf": "10"}
    frames = list(read_video(write_video(tmp_path / "a.ts", [interlaced] * 5, options=options)))
    assert len(frames) == 5
    pixels = frames[2].picture.get_rgb()
    assert (
        compute_mean_error(pixels[::2], pixels[1::2])
        < compute_mean_error(interlaced[::2], interlaced[1::2]) / 3
    )


def test_concatenated_recordings_may_change_size_and_reset_timestamps(tmp_path):
    parts = [
        write_video(tmp_path / f"{size[0]}.ts", render_moving_frames(12, size)).read_bytes()
        for size in ((160, 128), (240, 160))
    ]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts))
    frames = list(read_video(tmp_path / "joined.ts"))
    assert [frame.picture.size for frame in frames] == [(160, 128)] * 12 + [(240, 160)] * 12
    assert [frame.time for frame in frames] == pytest.approx(np.arange(24) / 25)


@pytest.mark.parametrize("count_error", [-2, 3])
def test_wrong_header_frame_count_is_ignored(tmp_path, count_error):
    path = write_video(tmp_path / "a.avi", FRAMES, codec="mpeg4")
    data = bytearray(path.read_bytes())
    for offset in (data.find(b"avih") + 24, data.find(b"strh") + 40):
        struct.pack_into("<I", data, offset, len(FRAMES) + count_error)
    path.write_bytes(data)
    assert len(list(read_video(path))) == len(FRAMES)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    "name",
    [
        "faststart.mp4",
        "fragmented.mp4",
        "h264.mkv",
        "h264.ts",
        "mpeg4.avi",
        "mjpeg.avi",
        "mpeg2.mpg",
        "wmv2.wmv",
    ],
)
def test_truncated_video_yields_frames_then_raises(tmp_path, name, threads):
    path = write_video(tmp_path / name, FRAMES, **FORMAT_CASES[name])
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5 + 1])
    frames, error = read_until_error(path, threads)
    assert isinstance(error, DamagedInputError)
    assert 5 <= sum(frame.status == "ok" for frame in frames) < len(FRAMES)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    "name", ["h264.mp4", "h265.mp4", "h264.mkv", "h264.ts", "xvid.avi", "mjpeg.avi"]
)
def test_decoding_continues_after_corrupt_data_then_raises(tmp_path, name, threads):
    path = write_video(tmp_path / name, FRAMES * 4, gop_size=10, **FORMAT_CASES[name])
    expected = {frame.time: frame.picture.get_rgb() for frame in read_video(path)}
    data = bytearray(path.read_bytes())
    start, length = len(data) * 2 // 5, len(data) // 12
    data[start : start + length] = bytes(length)
    path.write_bytes(data)
    frames, error = read_until_error(path, threads)
    assert isinstance(error, DamagedInputError)
    assert frames[0].status == frames[-1].status == "ok"
    assert [frame.index for frame in frames] == list(range(len(frames)))
    assert len(frames) == len(expected)
    for frame in frames:
        assert frame.status != "ok" or np.array_equal(frame.picture.get_rgb(), expected[frame.time])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"just some text\n" * 99, "not a video"),
        (b"\0\0\0\x20ftypisom" + bytes(99), "cut off"),
    ],
)
def test_non_video_file_is_rejected(tmp_path, content, message):
    (tmp_path / "a.mp4").write_bytes(content)
    assert message in str(read_until_error(tmp_path / "a.mp4")[1])


def test_playlist_opens_no_connection(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        (tmp_path / "a.m3u8").write_text(playlist)
        read_until_error(tmp_path / "a.m3u8")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_writer_preserves_times_and_is_browser_compatible(tmp_path):
    times = [0, 0.04, 0.06, 0.5, 0.54]
    writer = VideoWriter(tmp_path / "a.mp4")
    for time, size in zip(times, [(161, 127)] * 3 + [(320, 128)] * 2, strict=True):
        writer.write(render_field_of_view(size=size)[0], time)
    writer.close()
    frames = list(read_video(tmp_path / "a.mp4"))
    assert [frame.time for frame in frames] == times
    assert (
        compute_mean_error(
            frames[0].picture.get_rgb()[:127, :161], render_field_of_view(size=(161, 127))[0]
        )
        < 5
    )
    with av.open(str(tmp_path / "a.mp4")) as container:
        (stream,) = container.streams
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")
        assert container.duration / av.time_base == pytest.approx(0.58, abs=0.002)
    data = (tmp_path / "a.mp4").read_bytes()
    assert data.find(b"moov") < data.find(b"mdat")
