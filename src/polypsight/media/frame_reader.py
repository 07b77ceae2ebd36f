"""Read the frames of a recording, in order or by index.

The decoders are imported on first use, because FFmpeg and pydicom are slow to load.
"""

import math
import sys
import threading
import time
from bisect import bisect_left
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from polypsight.core.errors import DamagedInputError, InputError
from polypsight.core.execution import count_usable_cpus
from polypsight.core.frame import Frame
from polypsight.core.geometry import Box, ImageArray, Size
from polypsight.core.image import Image, PlanarCrop, RgbImage
from polypsight.media.filesystem import is_dicom
from polypsight.media.images import read_image

_SEEK_MARGINS = (0.0, 1.0, 4.0, 30.0)  # seconds before the target frame, one per attempt
_SEQUENTIAL_ATTEMPT = len(_SEEK_MARGINS)  # the last attempt decodes from the start
_TIME_TOLERANCE = 4e-5  # seconds; frame times are at least 1e-4 apart
_MAX_FORWARD_DECODE = 30  # frames that are faster to decode than to seek past
_MAX_CURSORS = 3
_END_INDEX = sys.maxsize


def read_video(path: Path, threads: int = 1) -> Generator[Frame]:
    """Yield every frame of the video or DICOM file `path`, including placeholders for lost ones.

    Raises `DamagedInputError` after the last frame if the file is truncated or damaged.
    """
    if is_dicom(path):
        from polypsight.media.dicom.decoder import decode_dicom_video

        return decode_dicom_video(path, threads)
    from polypsight.media.video_decoder import decode_video_file

    return decode_video_file(path, threads)


def estimate_frame_count(path: Path) -> int | None:
    """Return the frame count from the header of `path`, accurate enough for a progress bar."""
    if is_dicom(path):
        from polypsight.media.dicom.header import read_header

        return read_header(path).frame_count
    from polypsight.media.demuxer import open_video_file, select_video_stream

    with open_video_file(path) as container:
        stream = select_video_stream(path, container)
        duration = (container.duration or 0) / 1_000_000  # from microseconds
        return stream.frames or round(duration * float(stream.guessed_rate or 0)) or None


class ReadTimeoutError(Exception):
    """The timeout expired at `progress`, from 0 to 1. Repeating the call resumes decoding."""

    def __init__(self, progress: float) -> None:
        self.progress = progress


@dataclass(eq=False)
class _Cursor:
    """An open decoder and its position."""

    frames: Generator[Frame]
    attempt: int
    target_index: int
    index: int = -1
    first_index: int = -1
    frame: Frame | None = None


class FrameReader:
    """Thread-safe access by index to `source`: a video file, or one image file per frame.

    Decoders stay open at their last position, so reading in order decodes each frame once.
    Seeking needs `times`, the frame times in seconds from an earlier pass, to identify a frame by
    its timestamp; `is_complete` says that they cover the file. Without `times`, or where timestamps
    are ambiguous, decoding starts at the first frame. `threads` defaults to at most 4.
    """

    def __init__(
        self,
        source: Path | Sequence[Path],
        times: Sequence[float] = (),
        is_complete: bool = False,
        threads: int | None = None,
    ) -> None:
        self.source, self._times, self._is_complete = source, times, is_complete
        self._threads = threads or min(4, count_usable_cpus())
        self._cursors: list[_Cursor] = []  # least recently used first
        self._lock = threading.Lock()
        self._origin: int | None = None
        if times and isinstance(source, Path):
            from polypsight.media.video_decoder import find_seek_origin

            self._origin = find_seek_origin(source, times[-1], is_complete)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle without the lock and decoders, so that results with a `LazyImage` pickle too."""
        return FrameReader, (self.source, self._times, self._is_complete, self._threads)

    @property
    def can_seek(self) -> bool:
        return self._origin is not None

    def read_frame(self, index: int, timeout: float = math.inf) -> Frame | None:
        """Return frame `index`, or None past the end of the recording.

        Raises `DamagedInputError` instead past the end of a damaged video, and `ReadTimeoutError`
        after `timeout` seconds.
        """
        if not isinstance(self.source, Path):
            if index >= len(self.source):
                return None
            return Frame(index, RgbImage(read_image(self.source[index])))
        with self._lock:
            deadline = time.monotonic() + timeout
            cursor = self._find_cursor(index) or self._open_cursor(self.source, index, 0)
            while True:
                self._advance_cursor(cursor, index, deadline)
                if cursor.index == index:
                    return cursor.frame
                self._close_cursor(cursor)
                if cursor.attempt == _SEQUENTIAL_ATTEMPT:
                    return None
                cursor = self._open_cursor(self.source, index, cursor.attempt + 1)

    def read_frame_image(self, index: int, timeout: float = math.inf) -> Image | None:
        """Return the image of `read_frame(index, timeout)`, or None if it is absent or lost."""
        with suppress(DamagedInputError):
            if frame := self.read_frame(index, timeout):
                return frame.picture
        return None

    def close(self) -> None:
        """Close the open decoders and their files."""
        with self._lock:
            while self._cursors:
                self._close_cursor(self._cursors[0])

    def _find_cursor(self, index: int) -> _Cursor | None:
        max_distance = _MAX_FORWARD_DECODE if self.can_seek else _END_INDEX
        candidates = [
            cursor
            for cursor in self._cursors
            if cursor.index <= index <= cursor.target_index + max_distance
        ]
        nearest = max(candidates, key=lambda cursor: cursor.index, default=None)
        if nearest:
            self._cursors.remove(nearest)
            self._cursors.append(nearest)
        return nearest

    def _open_cursor(self, path: Path, index: int, attempt: int) -> _Cursor:
        margin = _SEEK_MARGINS[attempt] if attempt < _SEQUENTIAL_ATTEMPT else math.inf
        if self._origin is not None and self._times[index] > margin:
            frames = self._seek_frames(path, self._origin, self._times[index], margin)
        else:
            frames, attempt = read_video(path, self._threads), _SEQUENTIAL_ATTEMPT
        if len(self._cursors) == _MAX_CURSORS:
            self._close_cursor(self._cursors[0])
        self._cursors.append(_Cursor(frames, attempt, index))
        return self._cursors[-1]

    def _advance_cursor(self, cursor: _Cursor, index: int, deadline: float) -> None:
        cursor.target_index = index
        while cursor.index < index:
            try:
                cursor.frame = next(cursor.frames, None)
            except BaseException:
                self._close_cursor(cursor)  # its generator is finished, so a retry needs a new one
                raise
            cursor.index = _END_INDEX if cursor.frame is None else cursor.frame.index
            if cursor.first_index < 0:
                cursor.first_index = cursor.index
            if cursor.index < index and time.monotonic() > deadline:
                decoded_count = cursor.index - cursor.first_index
                raise ReadTimeoutError(decoded_count / (index - cursor.first_index))

    def _close_cursor(self, cursor: _Cursor) -> None:
        self._cursors.remove(cursor)
        cursor.frames.close()

    def _seek_frames(
        self, path: Path, origin: int, target_time: float, margin: float
    ) -> Generator[Frame]:
        from polypsight.media.video_decoder import decode_from_time

        seek_time, min_time = target_time - margin, target_time - _TIME_TOLERANCE
        with closing(decode_from_time(path, self._threads, origin, seek_time, min_time)) as frames:
            for frame_time, frame in frames:
                index = bisect_left(self._times, frame_time - _TIME_TOLERANCE)
                if index == len(self._times) or self._times[index] > frame_time + _TIME_TOLERANCE:
                    return  # an unknown time, so the following indices cannot be trusted
                if frame.picture is not None:
                    yield replace(frame, index=index, time=self._times[index])


@dataclass(frozen=True)
class LazyImage:
    """Re-reads frame `index` on access, so that a list of results does not retain pixels."""

    reader: FrameReader
    index: int
    size: Size

    def get_rgb(self) -> ImageArray:
        return self._load_image().get_rgb()

    def crop(self, box: Box, size: Size) -> ImageArray:
        return self._load_image().crop(box, size)

    def crop_nearest(self, box: Box, size: Size) -> ImageArray:
        return self._load_image().crop_nearest(box, size)

    def crop_planes(self, box: Box) -> PlanarCrop:
        return self._load_image().crop_planes(box)

    def _load_image(self) -> Image:
        frame = self.reader.read_frame(self.index)
        if frame is None or frame.picture is None:
            raise InputError(f"{self.reader.source}: frame {self.index} can no longer be read")
        return frame.picture
