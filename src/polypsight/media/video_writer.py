"""Write browser-compatible H.264 in MP4, with explicit frame times and no metadata."""

from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from polypsight.core.geometry import ImageArray, Size, resize_antialiased

_TICKS_PER_SECOND = 90_000  # exact at 24, 25, 29.97, 30, 50 and 60 frames per second
_BT601, _LIMITED_RANGE = 6, 1  # FFmpeg's codes for the output of OpenCV's conversion
_X264_OPTIONS = {"preset": "ultrafast", "crf": "23", "g": "50"}


class VideoWriter:
    """The first frame sets the size. Later frames of another size are letterboxed."""

    def __init__(self, path: Path, threads: int = 1) -> None:
        self._container = av.open(f"file:{path}", "w", "mp4", {"movflags": "+faststart"})
        self._threads = threads
        self._stream: av.VideoStream | None = None
        self._last_timestamp, self._interval = -1, _TICKS_PER_SECOND // 25
        self._pending_packet: av.Packet[av.VideoStream] | None = None

    def write(self, rgb: ImageArray, time: float) -> None:
        """Append the (height, width, 3) frame `rgb`, with presentation `time` in seconds."""
        if self._stream is None:
            self._stream = self._create_stream(_round_up_to_even(rgb.shape[1::-1]))
        codec = self._stream.codec_context
        planes = cv2.cvtColor(
            _letterbox_frame(rgb, (codec.width, codec.height)), cv2.COLOR_RGB2YUV_I420
        )
        frame = av.VideoFrame.from_numpy_buffer(planes.view(np.uint8), "yuv420p")
        frame.pts = self._last_timestamp = max(
            round(time * _TICKS_PER_SECOND), self._last_timestamp + 1
        )
        frame.time_base = codec.time_base
        self._mux_packets(self._stream.encode(frame))

    def close(self) -> None:
        """Flush the encoder and close the file. Without frames, no file is created."""
        try:
            if self._stream is not None:
                self._mux_packets(self._stream.encode(None))
                self._flush_pending_packet()
        finally:
            self._container.close()

    def _create_stream(self, size: Size) -> av.VideoStream:
        stream = self._container.add_stream("libx264", 25, _X264_OPTIONS)
        codec = stream.codec_context
        codec.width, codec.height = size
        codec.pix_fmt, codec.colorspace, codec.color_range = "yuv420p", _BT601, _LIMITED_RANGE
        codec.time_base = stream.time_base = Fraction(1, _TICKS_PER_SECOND)
        codec.thread_type, codec.thread_count = "FRAME", self._threads
        return stream

    def _mux_packets(self, packets: list[av.Packet[av.VideoStream]]) -> None:
        """Delay each packet until the next timestamp gives its duration. There are no B-frames."""
        for packet in packets:
            if self._pending_packet is not None:
                self._interval = (packet.pts or 0) - (self._pending_packet.pts or 0)
            self._flush_pending_packet()
            self._pending_packet = packet

    def _flush_pending_packet(self) -> None:
        if self._pending_packet is not None:
            packet, self._pending_packet = self._pending_packet, None
            packet.duration = self._interval
            self._container.mux(packet)


def _round_up_to_even(size: tuple[int, ...]) -> Size:
    return size[0] + size[0] % 2, size[1] + size[1] % 2


def _letterbox_frame(rgb: ImageArray, size: Size) -> ImageArray:
    content_size = rgb.shape[1], rgb.shape[0]
    if content_size == size:
        return rgb
    if _round_up_to_even(content_size) != size:
        scale = min(size[0] / content_size[0], size[1] / content_size[1])
        content_size = max(1, int(content_size[0] * scale)), max(1, int(content_size[1] * scale))
    canvas = np.zeros((size[1], size[0], 3), np.uint8)
    x, y = (size[0] - content_size[0]) // 2, (size[1] - content_size[1]) // 2
    canvas[y : y + content_size[1], x : x + content_size[0]] = resize_antialiased(rgb, content_size)
    return canvas
