"""Process a live source: always the newest frame, with events, and results written as it runs."""

import json
import os
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import cv2
import numpy as np

from polypsight.core.errors import InputError
from polypsight.core.frame import Frame
from polypsight.core.geometry import Box, ImageArray
from polypsight.core.polyp import Polyp
from polypsight.core.result import FrameResult
from polypsight.formats.inputs import Input, Settings
from polypsight.formats.results import ModelRecord
from polypsight.media.capture import Capture
from polypsight.pipeline.frame_processor import FrameProcessor
from polypsight.pipeline.output_directories import create_result_directory
from polypsight.pipeline.result_writer import Outcome, ResultWriter, convert_write_errors

EVENTS_NAME = "events.jsonl"
_POLL_INTERVAL, _FLUSH_INTERVAL = 0.1, 1.0  # seconds
_MAX_PENDING_WRITES = 16  # beyond this a slow disk blocks processing, so frames are dropped
_SIGNAL_TIMEOUT = 1.5  # seconds without a frame
_FREEZE_TIMEOUT = 2.0  # seconds without a change
_MAX_FROZEN_DIFFERENCE = 0.75  # mean grey levels; re-encoding one image stays below it
_THUMBNAIL_SIZE = (32, 32)


class LiveDetector(Protocol):
    """The part of `Detector` that `Live` depends on."""

    record: ModelRecord

    def following(self, settings: Settings) -> tuple[Self, Settings]: ...

    def analysis(self, temporal: bool) -> FrameProcessor: ...

    def warm_up(self) -> None: ...


@dataclass(frozen=True)
class LiveEvent:
    """`event` is `alert`, `procedure`, `signal_lost`, `signal_frozen` or `signal_back`."""

    event: str
    frame: int
    time: float | None
    procedure: int
    track: int | None = None
    box: Box | None = None
    score: float | None = None

    def as_json(self) -> str:
        """Return the event as one line of JSON, without the fields that are None."""
        return json.dumps({key: value for key, value in asdict(self).items() if value is not None})


class Live[DetectorType: LiveDetector = Any]:
    """A live session, which writes a new result directory under `output`.

    `source` is a device, an RTSP address, or a file to play in real time. `run` blocks, and calls
    `on_event` and `on_result` on its own thread. `stop` and `new_procedure` are thread-safe.
    """

    def __init__(
        self,
        detector: DetectorType,
        source: str | os.PathLike[str],
        output: str | os.PathLike[str],
        settings: Settings | None = None,
        on_event: Callable[[LiveEvent], object] | None = None,
        on_result: Callable[[FrameResult], object] | None = None,
        reconnect: bool = True,
    ) -> None:
        self.detector, self.settings = detector.following(settings or Settings())
        self.output = Path(output)
        self.on_event, self.on_result = on_event, on_result
        self.folder: Path | None = None  # the result directory, once the first frame has arrived
        self._capture = Capture(os.fspath(source), reconnect)
        self._processor = self.detector.analysis(self.settings.temporal)
        self._stop_requested, self._procedure_ended = threading.Event(), threading.Event()
        self._monitor = _SignalMonitor()
        self._last_result = FrameResult(0)
        self._latency_histogram: Counter[int] = Counter()  # in bins of 0.1 ms

    def stop(self) -> None:
        """Request the end of the run, which then closes its files."""
        self._stop_requested.set()

    def new_procedure(self) -> None:
        """Start a new procedure: no later detection joins an earlier finding."""
        self._procedure_ended.set()

    def delay(self, share: float) -> float:
        """Return the `share` quantile, 0 to 1, of the frame-to-result latency in milliseconds."""
        bins, counts = zip(*sorted(self._latency_histogram.items()) or [(0, 1)], strict=True)
        return float(bins[np.searchsorted(np.cumsum(counts), share * sum(counts))] / 10)

    def run(self, seconds: float | None = None) -> Outcome:
        """Run until the file ends, `stop` is called, or `seconds` have elapsed."""
        capture = self._capture
        self.detector.warm_up()
        source, fingerprint = self._describe_input()
        capture.start()
        try:
            first_batch = self._wait_for_first_frames()
            start_time = time.monotonic()
            with convert_write_errors(self.output):
                self.folder = create_result_directory(self.output, source)
                writer = ResultWriter(
                    self.folder, source, fingerprint, self.detector.record, self.settings
                )
                with writer.open_sinks(threads=1), ThreadPoolExecutor(1) as executor:
                    self._run_loop(first_batch, writer, executor, start_time + (seconds or np.inf))
                cause = self._get_partial_cause()
                writer.finish(cause)
        finally:
            capture.stop()
        errors = [f"{capture.name}: {cause}"] if cause else []
        path = source.path if capture.is_file else Path(source.label)
        return Outcome(path, self.folder, writer.run.counts, errors, time.monotonic() - start_time)

    def _describe_input(self) -> tuple[Input, str]:
        """Return the source as an `Input`, and its fingerprint, which only a file has."""
        name = self._capture.name
        if not self._capture.is_file:
            return Input(Path(), "live", "live-" + re.sub(r"\W+", "-", name).strip("-")), ""
        source = Input(Path(name), "video", f"live-{Path(name).stem}")
        return source, source.compute_fingerprint()

    def _wait_for_first_frames(self) -> tuple[list[Frame], float]:
        while not (batch := self._capture.poll_frames(_POLL_INTERVAL))[0]:
            if self._capture.has_ended or self._stop_requested.is_set():
                raise self._capture.error or InputError(f"{self._capture.name}: no frame received")
        return batch

    def _run_loop(
        self,
        first_batch: tuple[list[Frame], float],
        writer: ResultWriter,
        executor: ThreadPoolExecutor,
        deadline: float,
    ) -> None:
        def write_result(result: FrameResult) -> None:
            writer.write(*writer.render(result))

        pending: deque[Future[None]] = deque()
        next_flush_time, is_finished = 0.0, False
        frames, arrival_time = first_batch
        while True:
            for frame in frames:
                result = self._process_frame(frame, arrival_time)
                pending.append(executor.submit(write_result, result))
            now = time.monotonic()
            is_idle = not frames and not self._capture.is_file
            if is_idle and self._monitor.detect_loss(now - arrival_time):
                self._emit_event("signal_lost")
            if now >= next_flush_time:
                next_flush_time = now + _FLUSH_INTERVAL
                pending.append(executor.submit(writer.flush))
            is_finished |= now >= deadline or self._stop_requested.is_set()
            while pending and (
                is_finished or pending[0].done() or len(pending) > _MAX_PENDING_WRITES
            ):
                pending.popleft().result()
            if is_finished:
                return
            is_finished = self._capture.has_ended  # read first, so that no last frame is missed
            frames, arrival_time = self._capture.poll_frames(_POLL_INTERVAL)

    def _process_frame(self, frame: Frame, arrival_time: float) -> FrameResult:
        if self._procedure_ended.is_set():
            self._procedure_ended.clear()
            self._processor.new_procedure()
        previous, result = self._last_result, self._processor.process_frame(frame)
        self._last_result = result
        if result.procedure != previous.procedure:
            self._emit_event("procedure")
        for polyp in result.polyps:
            if polyp.track in result.alerts:
                self._emit_event("alert", polyp)
        if result.picture is not None:
            self._latency_histogram[round(1e4 * (time.monotonic() - arrival_time))] += 1
            if event_name := self._monitor.detect_change(result):
                self._emit_event(event_name)
        if self.on_result:
            self.on_result(result)
        return result

    def _emit_event(self, name: str, polyp: Polyp | None = None) -> None:
        result = self._last_result
        details = (polyp.track, polyp.box, polyp.score) if polyp else (None, None, None)
        event = LiveEvent(name, result.frame, result.time, result.procedure, *details)
        if self.on_event:
            self.on_event(event)
        assert self.folder is not None
        with (self.folder / EVENTS_NAME).open("a", encoding="ascii") as log:
            log.write(event.as_json() + "\n")

    def _get_partial_cause(self) -> str | None:
        """Return why the results are incomplete, or None. Dropped frames do not count."""
        error, loss_count = self._capture.error, self._monitor.loss_count
        if isinstance(error, InputError):
            return str(error).removeprefix(f"{self._capture.name}: ")
        if error:
            raise error
        if self._capture.is_file and not self._capture.has_ended:
            return "stopped before the end of the file"
        if loss_count:
            return f"the signal was lost {loss_count} time{'s' * (loss_count > 1)}"
        return None


class _SignalMonitor:
    """Detects a lost or frozen signal, and reports each state transition once."""

    def __init__(self) -> None:
        self.loss_count = 0
        self._error_state: str | None = None
        self._reference: ImageArray | None = None  # the thumbnail at the last change
        self._reference_time = 0.0

    def detect_loss(self, idle_seconds: float) -> bool:
        """Return whether the signal is newly lost, after `idle_seconds` without a frame."""
        if idle_seconds < _SIGNAL_TIMEOUT or self._error_state == "signal_lost":
            return False
        self._error_state, self._reference = "signal_lost", None
        self.loss_count += 1
        return True

    def detect_change(self, result: FrameResult) -> str | None:
        """Return `signal_frozen` or `signal_back` if `result` causes that transition."""
        assert result.picture is not None and result.view is not None
        # Only the field of view, because a clock in the side panel runs on during a freeze.
        thumbnail = result.picture.crop_nearest(result.view.box, _THUMBNAIL_SIZE)
        frame_time, reference = result.time or 0, self._reference
        if reference is None or cv2.absdiff(thumbnail, reference).mean() > _MAX_FROZEN_DIFFERENCE:
            previous_state, self._error_state = self._error_state, None
            self._reference, self._reference_time = thumbnail, frame_time
            return "signal_back" if previous_state else None
        if frame_time - self._reference_time >= _FREEZE_TIMEOUT and not self._error_state:
            self._error_state = "signal_frozen"
            return self._error_state
        return None
