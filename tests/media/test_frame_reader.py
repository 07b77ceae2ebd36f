import pickle
from contextlib import closing

import numpy as np
import pytest
from support import render_moving_frames, write_video

from polypsight.core.errors import DamagedInputError, InputError
from polypsight.media.frame_reader import FrameReader, LazyImage, read_video
from polypsight.media.images import write_image

FRAMES = render_moving_frames(40)


@pytest.fixture
def damaged_video(tmp_path):
    """A video with zeroed bytes in the middle, and the frames of a sequential read."""
    path = write_video(tmp_path / "a.mkv", FRAMES * 2, gop_size=10)
    data = bytearray(path.read_bytes())
    start, length = len(data) * 2 // 5, len(data) // 12
    data[start : start + length] = bytes(length)
    path.write_bytes(data)
    frames = []
    with pytest.raises(DamagedInputError):
        frames.extend(read_video(path))
    return path, frames


def test_reader_without_times_matches_a_sequential_read(damaged_video):
    path, frames = damaged_video
    assert any(frame.status != "ok" for frame in frames)
    with closing(FrameReader(path, threads=1)) as reader:
        assert not reader.can_seek
        for expected in [frames[-1], *frames, frames[3], frames[3]]:
            frame = reader.read_frame(expected.index)
            assert (frame.time, frame.status) == (expected.time, expected.status)
            if expected.status == "ok":
                assert np.array_equal(frame.picture.get_rgb(), expected.picture.get_rgb())


def test_index_past_the_end_of_a_damaged_video_raises_on_every_call(damaged_video):
    path, frames = damaged_video
    with closing(FrameReader(path, threads=1)) as reader:
        for _ in range(2):
            with pytest.raises(DamagedInputError):
                reader.read_frame(len(frames))
        assert reader.read_frame_image(len(frames)) is None
        assert reader.read_frame(0).status == "ok"


def test_reader_indexes_image_files(tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(2)]
    for path, pixels in zip(paths, FRAMES, strict=False):
        write_image(path, pixels)
    reader = FrameReader(paths)
    assert np.array_equal(reader.read_frame_image(1).get_rgb(), FRAMES[1])
    assert reader.read_frame(2) is None


def test_lazy_image_pickles_and_reports_a_missing_frame(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES[:3])
    with closing(FrameReader(path)) as reader:
        image = LazyImage(reader, 2, (160, 128))
        expected = image.get_rgb()
        assert np.array_equal(pickle.loads(pickle.dumps(image)).get_rgb(), expected)
        with pytest.raises(InputError, match="frame 3 can no longer be read"):
            LazyImage(reader, 3, (160, 128)).get_rgb()
