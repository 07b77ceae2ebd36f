"""Decode a video stream to timed frames, with a placeholder for each frame lost to damage."""

import heapq
import math
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

import av
import cv2
import numpy as np
from av.container import InputContainer

from polypsight.core.errors import DamagedInputError, InputError, format_error
from polypsight.core.frame import Frame, FrameStatus
from polypsight.core.geometry import (
    MAX_PIXELS,
    Box,
    FloatArray,
    ImageArray,
    Size,
    check_frame_size,
    resize_antialiased,
    resize_nearest,
)
from polypsight.core.image import PlanarCrop
from polypsight.media.demuxer import (
    CORRUPT_DATA,
    MISSING_DATA,
    SEEKABLE_FORMATS,
    DemuxedPacket,
    is_truncated,
    open_container,
    open_video_file,
    read_packets,
    select_video_stream,
)

_MAX_FILLED_GAP = 100_000  # frames; a longer gap is a timestamp error
_MAX_REORDER_DEPTH = 64
_DEFAULT_FRAME_RATE = 25
_CONCATENABLE_FORMATS = ("mpeg", "mpegts")  # after concatenation, timestamps are not unique
_PLANAR_YUV = re.compile(r"yuv(j?)4\d\dp(?:(\d+)le)?")
_FULL_RANGE = 2  # FFmpeg's AVCOL_RANGE_JPEG
# Luma coefficients (Kr, Kb) by ITU-T H.273 matrix code. Untagged video is BT.601, as in FFmpeg.
_LUMA_WEIGHTS = {1: (0.2126, 0.0722), 7: (0.212, 0.087), 9: (0.2627, 0.0593), 10: (0.2627, 0.0593)}
_BT601_LUMA_WEIGHTS = (0.299, 0.114)
_GBR_TO_RGB = np.eye(3)[[2, 0, 1]]


def decode_video_file(path: Path, threads: int) -> Generator[Frame]:
    """Yield every frame of the container at `path`. See `decode_container`."""
    with open_video_file(path) as container:
        check_truncation = partial(is_truncated, path, container.format.name)
        yield from decode_container(path, container, threads, check_truncation)


def decode_container(
    path: Path, container: InputContainer, threads: int, check_truncation: Callable[[], bool]
) -> Iterator[Frame]:
    """Yield every frame, then raise if `container` is damaged or `check_truncation()` is true."""
    readable_count, first_error_time = 0, None
    decoder = VideoDecoder(path, container, threads, "AUTO")
    for frame in decoder.iter_frames():
        readable_count += frame.picture is not None
        if frame.cause and first_error_time is None:
            first_error_time = frame.time
        yield frame
    if check_truncation():
        raise DamagedInputError(f"{path}: the file is cut off after {readable_count} frames")
    if not readable_count:
        raise InputError(f"{path}: holds no frame that can be decoded")
    if decoder.first_error:
        position = "" if first_error_time is None else f" from {first_error_time:.2f} s"
        raise DamagedInputError(f"{path}: damaged{position}: {decoder.first_error}")


def find_seek_origin(path: Path, last_time: float, is_complete: bool) -> int | None:
    """Return the first frame's timestamp, or None unless timestamps identify the frames of `path`.

    `last_time` is the last known frame's time in seconds; `is_complete`, whether it ends the file.
    """
    with suppress(av.FFmpegError, InputError, OSError):
        with path.open("rb") as file:
            if file.read(132)[128:] == b"DICM":  # timed by its tags, not by the embedded stream
                return None
        with open_container(path, SEEKABLE_FORMATS) as container:
            decoder = VideoDecoder(path, container, 1, "SLICE")
            stream, first = decoder.stream, next(decoder.decode_stream(), None)
            # AVI has no presentation timestamps, and a seek may silently drop reordered frames.
            if container.format.name == "avi" and stream.codec_context.has_b_frames:
                return None
            if container.format.name in _CONCATENABLE_FORMATS:
                duration = (stream.duration or 0) * decoder.time_base
                if not is_complete or not -0.2 < duration - last_time < 1:
                    return None
            return None if first is None else first.timestamp
    return None


def decode_from_time(
    path: Path, threads: int, origin: int, seek_time: float, target_time: float
) -> Generator[tuple[float, Frame]]:
    """Seek to `seek_time` and yield (time, frame), both times in seconds from timestamp `origin`.

    Non-reference frames before `target_time` are skipped. An FFmpeg error ends the iteration.
    """
    with suppress(av.FFmpegError), open_container(path, SEEKABLE_FORMATS) as container:
        decoder = _KeyFrameDecoder(path, container, threads, "AUTO")
        container.seek(origin + round(seek_time / decoder.time_base), stream=decoder.stream)
        decoder.target_timestamp = origin + round(target_time / decoder.time_base)
        for frame in decoder.iter_frames():
            start_time = ((decoder.first_timestamp or 0) - origin) * decoder.time_base
            yield start_time + (frame.time or 0), frame


class DecodedFrame(NamedTuple):
    """An FFmpeg frame, or a placeholder for a lost one."""

    frame: av.VideoFrame | None
    timestamp: int | None
    status: FrameStatus


class VideoDecoder:
    """Single-use decoder of a container's main stream. `first_error` describes any damage.

    `thread_type` is FFmpeg's: AUTO has the higher throughput, and SLICE adds no latency.
    """

    def __init__(
        self,
        source_name: object,
        container: InputContainer,
        threads: int,
        thread_type: Literal["AUTO", "SLICE"],
    ) -> None:
        self._source_name, self._container = source_name, container
        self.stream = select_video_stream(source_name, container)
        codec = self.stream.codec_context
        check_frame_size(source_name, codec.width, codec.height)
        codec.options = {"max_pixels": str(2 * MAX_PIXELS)}
        codec.thread_type, codec.thread_count = thread_type, threads
        self.time_base = float(self.stream.time_base)  # seconds per tick
        self.first_error: str | None = None
        frame_rate = float(self.stream.guessed_rate or _DEFAULT_FRAME_RATE)
        self._ticks_per_frame = 1 / frame_rate / self.time_base
        self._pending_timestamps: list[int] = []  # a heap: sent to the codec, not yet output
        self._last_timestamp: int | None = None
        self._has_key_frame = False
        # Damage propagates between frames, up to the first key frame after this timestamp.
        self._damaged_until: float | None = None

    def iter_frames(self) -> Iterator[Frame]:
        """Yield the frames, with index and time counted from 0."""
        codec = self.stream.codec_context
        clock = _FrameClock(self.time_base, self._ticks_per_frame)
        initial_aspect = codec.sample_aspect_ratio
        for index, (frame, timestamp, status) in enumerate(self.decode_stream()):
            image = None
            if frame is not None:
                # The container's aspect ratio overrides the codec's, until the codec's changes.
                aspect = codec.sample_aspect_ratio
                aspect = self.stream.sample_aspect_ratio if aspect == initial_aspect else aspect
                image = PlanarImage.from_frame(frame, float(aspect or 1))
                check_frame_size(self._source_name, *image.size)
            error = None if status == FrameStatus.OK else self.first_error
            yield Frame(index, image, None, clock.convert_timestamp(timestamp), status, error)

    def decode_stream(self) -> Iterator[DecodedFrame]:
        """Yield FFmpeg's frames and the placeholders, in presentation order."""
        for demuxed in read_packets(self._container, self.stream):
            packet, timestamp = demuxed.packet, demuxed.timestamp
            if demuxed.error:
                precedes_packet = demuxed.error == MISSING_DATA
                self._record_error(demuxed.error, timestamp and timestamp - precedes_packet)
            if packet is not None:
                self._has_key_frame |= packet.is_keyframe
                if self._has_key_frame and timestamp is not None and not packet.is_discard:
                    heapq.heappush(self._pending_timestamps, timestamp)
                yield from self._decode_packet(demuxed)
        yield from self._decode_packet(DemuxedPacket(None, None))
        while self.first_error and self._pending_timestamps:
            yield _make_placeholder(heapq.heappop(self._pending_timestamps))

    def _decode_packet(self, demuxed: DemuxedPacket) -> Iterator[DecodedFrame]:
        if demuxed.packet is not None and self._container.format.name == "avi":
            demuxed.packet.pts = demuxed.timestamp
        # While flushing, a frame thread's error can precede valid frames, so retry.
        for _ in range(_MAX_REORDER_DEPTH if demuxed.packet is None else 1):
            try:
                frames = self.stream.codec_context.decode(demuxed.packet)
            except av.EOFError:
                return
            except av.FFmpegError as error:
                if self._has_key_frame:  # earlier errors are normal when joining mid-stream
                    self._record_error(format_error(error), demuxed.timestamp)
            else:
                for frame in frames:
                    yield from self._emit_frame(frame)
                return

    def _emit_frame(self, frame: av.VideoFrame) -> Iterator[DecodedFrame]:
        timestamp = self._get_timestamp(frame)
        is_corrupt = frame.is_corrupt or bool(frame.decode_error_flags)
        if is_corrupt:
            self._record_error(CORRUPT_DATA, timestamp)
        if timestamp is not None:
            yield from self._emit_lost_frames(timestamp)
        is_after_damage = (
            timestamp is None or self._damaged_until is None or timestamp > self._damaged_until
        )
        if frame.key_frame and is_after_damage and not is_corrupt:
            self._damaged_until = None
        status = FrameStatus.OK if self._damaged_until is None else FrameStatus.DAMAGED
        yield DecodedFrame(frame, timestamp, status)

    def _get_timestamp(self, frame: av.VideoFrame) -> int | None:
        if self._container.format.name != "avi":
            return frame.best_effort_timestamp
        # AVI timestamps are in decoding order; intact frames are output in presentation order.
        if not self._pending_timestamps:
            return None
        if self._damaged_until is not None and frame.key_frame:  # the codec may have dropped some
            return max(self._pending_timestamps[0], frame.pts or 0)
        return self._pending_timestamps[0]

    def _emit_lost_frames(self, timestamp: int) -> Iterator[DecodedFrame]:
        """Yield placeholders for the undecodable and the missing packets before `timestamp`."""
        skipped = []
        while self._pending_timestamps and self._pending_timestamps[0] <= timestamp:
            skipped.append(heapq.heappop(self._pending_timestamps))
        # In an intact stream, a packet that outputs no frame is a second field, not a loss.
        if self._damaged_until is not None:
            for end in [*(pending for pending in skipped if pending < timestamp), timestamp]:
                start = end if self._last_timestamp is None else self._last_timestamp
                gap = round((end - start) / self._ticks_per_frame)
                for step in range(1, gap if gap < _MAX_FILLED_GAP else 0):
                    yield _make_placeholder(round(start + step * self._ticks_per_frame))
                if end < timestamp:
                    yield _make_placeholder(end)
                self._last_timestamp = end
        self._last_timestamp = timestamp

    def _record_error(self, message: str, timestamp: int | None) -> None:
        self.first_error = self.first_error or message
        timestamps = [value for value in (self._damaged_until, timestamp) if value is not None]
        self._damaged_until = max(timestamps, default=-math.inf)


class _KeyFrameDecoder(VideoDecoder):
    """Discards the output before the first key frame, which after a seek is unreliable."""

    first_timestamp: int | None = None
    target_timestamp = 0  # non-reference frames before it are not decoded

    def decode_stream(self) -> Iterator[DecodedFrame]:
        for decoded in super().decode_stream():
            is_key_frame = decoded.frame is not None and decoded.frame.key_frame
            if self.first_timestamp is None and is_key_frame:
                self.first_timestamp = decoded.timestamp
            if self.first_timestamp is not None:
                yield decoded

    def _decode_packet(self, demuxed: DemuxedPacket) -> Iterator[DecodedFrame]:
        is_early = demuxed.timestamp is not None and demuxed.timestamp < self.target_timestamp
        self.stream.codec_context.skip_frame = "NONREF" if is_early else "DEFAULT"
        return super()._decode_packet(demuxed)


def _make_placeholder(timestamp: int) -> DecodedFrame:
    return DecodedFrame(None, timestamp, FrameStatus.UNREADABLE)


class _FrameClock:
    """Converts successive timestamps to strictly increasing seconds from the first frame."""

    def __init__(self, time_base: float, ticks_per_frame: float) -> None:
        self._time_base, self._interval = time_base, time_base * ticks_per_frame
        self._last_time: float | None = None
        self._origin = 0.0

    def convert_timestamp(self, timestamp: int | None) -> float:
        last_time = self._last_time
        time = 0.0 if last_time is None else last_time + self._interval
        if timestamp is not None:
            stream_time = timestamp * self._time_base
            if last_time is None or stream_time - self._origin < last_time - 3 * self._interval:
                self._origin = stream_time - time  # the first frame, or concatenated recordings
            time = max(stream_time - self._origin, 0 if last_time is None else last_time + 1e-4)
        self._last_time = time
        return round(time, 6)


@dataclass(frozen=True, eq=False)
class PlanarImage:
    """Three planes, each of any resolution, that span an image of `size`.

    Crops are resized plane by plane, so that only the output pixels are converted to RGB.
    """

    planes: list[ImageArray]
    colour_matrix: FloatArray
    size: Size

    @classmethod
    def from_frame(cls, frame: av.VideoFrame, pixel_aspect: float = 1.0) -> PlanarImage:
        """Deinterlace `frame`, correct its `pixel_aspect` and apply its display matrix."""
        display_matrix = frame.side_data.get("DISPLAYMATRIX")
        is_interlaced = frame.interlaced_frame and frame.height >= 8
        if yuv := _PLANAR_YUV.fullmatch(frame.format.name):
            bit_depth = int(yuv[2] or 8)
            is_full_range = bool(yuv[1]) or frame.color_range == _FULL_RANGE
            colour_matrix = _compute_colour_matrix(frame.colorspace, is_full_range, bit_depth)
        else:
            frame = frame.reformat(format="gbrp", threads=1)
            bit_depth, colour_matrix = 8, _GBR_TO_RGB
        dtype = np.dtype(np.uint8 if bit_depth == 8 else np.uint16)
        stride = dtype.itemsize
        planes = [
            np.ndarray((plane.height, plane.width), dtype, plane, 0, (plane.line_size, stride))
            for plane in frame.planes
        ]
        if is_interlaced:  # keep one field, because two would cause combing on motion
            planes = [plane[::2] for plane in planes]
        size = max(1, round(frame.width * pixel_aspect)), frame.height
        if display_matrix is not None:
            planes, size = _apply_display_matrix(planes, size, bytes(display_matrix))
        return cls(planes, colour_matrix, size)

    def get_rgb(self) -> ImageArray:
        return self.crop(Box(0, 0, *self.size), self.size)

    def crop(self, box: Box, size: Size) -> ImageArray:
        return self._resize_to_rgb(box, size, resize_antialiased)

    def crop_nearest(self, box: Box, size: Size) -> ImageArray:
        return self._resize_to_rgb(box, size, resize_nearest)

    def crop_planes(self, box: Box) -> PlanarCrop:
        return PlanarCrop(self._slice_planes(box), self.colour_matrix)

    def _slice_planes(self, box: Box) -> list[ImageArray]:
        (width, height), (left, top, right, bottom) = self.size, box.edges
        crops = []
        for plane in self.planes:
            row_count, column_count = plane.shape
            rows = slice(top * row_count // height, -(-bottom * row_count // height))
            columns = slice(left * column_count // width, -(-right * column_count // width))
            crops.append(plane[rows, columns])
        return crops

    def _resize_to_rgb(
        self, box: Box, size: Size, resize_plane: Callable[[ImageArray, Size], ImageArray]
    ) -> ImageArray:
        planes = [resize_plane(plane, size) for plane in self._slice_planes(box)]
        rgb = cv2.transform(cv2.merge(planes), self.colour_matrix)
        return rgb if rgb.dtype == np.uint8 else cv2.convertScaleAbs(rgb)


@cache
def _compute_colour_matrix(colour_space: int, is_full_range: bool, bit_depth: int) -> FloatArray:
    """Return the (3, 4) affine transform from stored Y, Cb and Cr to 8-bit RGB."""
    red, blue = _LUMA_WEIGHTS.get(colour_space, _BT601_LUMA_WEIGHTS)
    rgb_to_ycbcr = [
        [red, 1 - red - blue, blue],
        np.array([-red, red + blue - 1, 1 - blue]) / (2 - 2 * blue),
        np.array([1 - red, red + blue - 1, -blue]) / (2 - 2 * red),
    ]
    scale = 2 ** (bit_depth - 8)
    ranges = np.full(3, 2**bit_depth - 1) if is_full_range else np.array([219, 224, 224]) * scale
    offsets = np.array([0 if is_full_range else 16, 128, 128]) * scale
    linear = 255 * np.linalg.inv(np.array(rgb_to_ycbcr)) / ranges
    return np.column_stack([linear, -linear @ offsets])


def _apply_display_matrix(
    planes: list[ImageArray], size: Size, matrix: bytes
) -> tuple[list[ImageArray], Size]:
    """Apply `matrix`, which maps (x, y) to (ax + cy, bx + dy), rounded to a multiple of 90°."""
    a, b, _, c, d = (int(value) for value in np.frombuffer(matrix, np.int32)[:5])
    if abs(b) > abs(a):
        planes, size, a, d = [cv2.transpose(plane) for plane in planes], size[::-1], c, b
    for is_reversed, axis in ((a < 0, 1), (d < 0, 0)):
        if is_reversed:
            planes = [cv2.flip(plane, axis) for plane in planes]
    return planes, size
