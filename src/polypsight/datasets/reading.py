"""Read the image of a dataset sample."""

import atexit
import threading
from pathlib import Path

from polypsight.core.errors import InputError
from polypsight.core.frame import FrameStatus
from polypsight.core.geometry import ImageArray
from polypsight.datasets.sample import Sample
from polypsight.media.frame_reader import FrameReader
from polypsight.media.images import read_image


class _ReaderCache(threading.local):
    """Each thread's last video, so that reading in order decodes each frame once."""

    key: tuple[Path, int] | None = None
    reader: FrameReader

    def get_reader(self, path: Path) -> FrameReader:
        key = path, path.stat().st_mtime_ns
        if key != self.key:
            self.key, self.reader = key, FrameReader(path, threads=1)
        return self.reader


_cache = _ReaderCache()
# An open video must be closed before its libraries are unloaded.
atexit.register(lambda: vars(_cache).clear())


def read_picture(sample: Sample) -> ImageArray:
    """Return the image of `sample` as (height, width, 3) uint8 RGB.

    Read a video's samples in order: an earlier frame restarts decoding.
    """
    if sample.image is None:
        raise InputError(f"{sample.path}: the truth holds no image for this frame")
    if sample.frame is None:
        return read_image(sample.image)
    frame = _cache.get_reader(sample.image).read_frame(sample.frame)
    if frame is None:
        raise InputError(f"{sample.image}: ends before frame {sample.frame}, which has a label")
    if frame.picture is None or frame.status != FrameStatus.OK:
        raise InputError(f"{sample.image}: frame {sample.frame} is {frame.status}")
    return frame.picture.get_rgb()
