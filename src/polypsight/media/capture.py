"""Read a device, stream or file in real time on a thread, retaining only the newest image."""

import re
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import av
from av.container import InputContainer

from polypsight.core.errors import InputError, format_error, format_unknown_name
from polypsight.core.frame import Frame, FrameStatus
from polypsight.media.filesystem import is_url
from polypsight.media.frame_reader import read_video
from polypsight.media.video_decoder import VideoDecoder

_URL_SCHEMES = ("rtsp", "rtsps")
_URL_HOST = re.compile(r"([\w.-]+|\[[0-9a-fA-F:]+\])(:\d+)?(?=[/?#]|$)")
# TCP, because a lost UDP packet corrupts the image. A short probe reduces start-up latency.
_RTSP_OPTIONS = {"rtsp_transport": "tcp", "allowed_media_types": "video", "fpsprobesize": "0"}
_DEVICE_FORMATS = {"linux": "v4l2", "darwin": "avfoundation", "win32": "dshow"}
_OPEN_TIMEOUT, _READ_TIMEOUT, _RETRY_DELAY = 12.0, 4.0, 0.5  # seconds


def is_device(source: str) -> bool:
    """Return whether `source` is a device: `0`, `/dev/video0`, or on Windows `video=NAME`."""
    return not Path(source).is_file() and (
        source.isdecimal() or source.startswith(("/dev/", "video="))
    )


def redact_url(source: str) -> str:
    """Reduce a URL `source` to scheme and host: cameras take passwords in path and query too."""
    if not is_url(source):
        return source
    scheme, _, remainder = source.partition("://")
    user_info, _, location = remainder.rpartition("@")
    # After a "=", the "@" may be inside a password in the query, so `location` is not a host.
    host = None if "=" in user_info else _URL_HOST.match(location)
    return f"{scheme.lower()}://{host[0] if host else 'stream'}"


class Capture:
    """Background reader of `source`. Frame indices and times continue across reconnections.

    A failure of the first connection sets `error`. Later failures are retried if `reconnect`.
    """

    def __init__(self, source: str, reconnect: bool = True) -> None:
        self._source, self._reconnect = source, reconnect
        self.name = redact_url(source)
        self.is_file = not is_url(source) and not is_device(source)
        self.has_ended = False
        self.error: Exception | None = None
        self._queue: list[Frame] = []  # all but the last are marked as dropped
        self._arrival_time = 0.0
        self._condition = threading.Condition()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._enqueue_frames, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop_event.set()
        self._thread.join(_READ_TIMEOUT)

    def poll_frames(self, timeout: float) -> tuple[list[Frame], float]:
        """Wait up to `timeout` seconds. Return the new frames and the last one's monotonic time."""
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self.has_ended, timeout)
            frames, self._queue = self._queue, []
            return frames, self._arrival_time

    def _enqueue_frames(self) -> None:
        try:
            for index, frame in enumerate(self._play_file() if self.is_file else self._read_live()):
                if self._stop_event.is_set():
                    break
                with self._condition:
                    if self._queue and self._queue[-1].picture is not None:
                        stale = self._queue[-1]
                        dropped = Frame(stale.index, None, None, stale.time, FrameStatus.DROPPED)
                        self._queue[-1] = dropped
                    self._queue.append(replace(frame, index=index))
                    self._arrival_time = time.monotonic()
                    self._condition.notify()
        except Exception as error:  # reported by the consumer thread
            self.error = error
        with self._condition:
            self.has_ended = True
            self._condition.notify()

    def _play_file(self) -> Iterator[Frame]:
        start_time = None
        for frame in read_video(Path(self._source)):
            start_time = start_time or time.monotonic()
            self._stop_event.wait(start_time + (frame.time or 0) - time.monotonic())
            yield frame

    def _read_live(self) -> Iterator[Frame]:
        last_time = 0.0
        last_arrival: float | None = None
        while not self._stop_event.is_set():
            try:
                with self._open_container() as container:
                    offset = 0.0
                    for frame in VideoDecoder(self.name, container, 1, "SLICE").iter_frames():
                        # Frame times advance by the duration of the outage.
                        if frame.index == 0 and last_arrival is not None:
                            offset = last_time + time.monotonic() - last_arrival
                        last_time = round(offset + (frame.time or 0), 6)
                        last_arrival = time.monotonic()
                        yield replace(frame, time=last_time)
                if last_arrival is None:
                    raise InputError(f"{self.name}: sends no frames")
            except InputError:
                if last_arrival is None:
                    raise
            if not self._reconnect:
                return
            self._stop_event.wait(_RETRY_DELAY)

    def _open_container(self) -> InputContainer:
        source, options = self._source, {}
        if is_url(source):
            scheme, _, remainder = source.partition(":")
            if scheme.lower() not in _URL_SCHEMES:
                message = format_unknown_name("kind of stream", scheme, _URL_SCHEMES)
                raise InputError(f"{self.name}: {message}")
            source, format_name, options = f"{scheme.lower()}:{remainder}", "rtsp", _RTSP_OPTIONS
        else:
            format_name = _DEVICE_FORMATS.get(sys.platform, "v4l2")
            if format_name == "v4l2" and source.isdecimal():
                source = f"/dev/video{source}"
        try:
            timeouts = _OPEN_TIMEOUT, _READ_TIMEOUT
            return av.open(source, "r", format_name, None, options, timeout=timeouts)
        except (av.FFmpegError, ValueError) as error:
            message = "no answer" if isinstance(error, av.ExitError) else format_error(error)
        # Raised outside the handler, so that FFmpeg's error, with the password, is not chained.
        raise InputError(f"{self.name}: cannot be opened: {message}")
