"""Feeds a live session to the page. Images are encoded on request, off the analysis thread."""

import threading
from typing import TYPE_CHECKING

from polypsight.core.frame import FrameStatus
from polypsight.core.result import FrameResult
from polypsight.review.payloads import encode_packet, encode_thumbnail, serialise_card
from polypsight.tracking.findings import FindingAggregator

if TYPE_CHECKING:
    from polypsight.pipeline.live import Live, LiveEvent

_POLL_TIMEOUT = 1.0  # seconds
_MAX_UNENCODED_RESULTS = 4  # each holds a full frame


class LiveFeed:
    """Subscribes to `session`, and chains its existing callbacks. A slow page skips frames."""

    def __init__(self, session: Live) -> None:
        self.session = session
        self._on_result, self._on_event = session.on_result, session.on_event
        session.on_result, session.on_event = self._handle_result, self._handle_event
        self._condition = threading.Condition()
        self._serial, self._alert_count, self._procedure = 0, 0, 1
        self._signal = "waiting"
        self._latest_result: FrameResult | None = None
        self._aggregator = FindingAggregator()
        self._best_results: dict[int, FrameResult] = {}  # by track id, until they are encoded
        self._thumbnails: dict[int, bytes] = {}

    def wait_for_packet(self, last_serial: int) -> bytes:
        """Wait for an update after `last_serial`, and return the latest frame and the findings."""
        with self._condition:
            self._condition.wait_for(lambda: self._serial != last_serial, _POLL_TIMEOUT)
            header = {
                "serial": self._serial,
                "signal": self._signal,
                "alerts": self._alert_count,
                "procedure": self._procedure,
                "findings": [
                    serialise_card(finding) | {"label": str(track_id), "best": [finding.best_frame]}
                    for track_id, finding in self._aggregator.findings.items()
                    if finding.procedure == self._procedure
                ],
            }
            # A stale frame without outlines could be mistaken for a negative result.
            result = None if self._signal in ("signal_lost", "ended") else self._latest_result
        return encode_packet(header, result)

    def get_thumbnail(self, track_id: int) -> bytes:
        """Return a JPEG of the best frame of `track_id` so far; empty if there is none."""
        with self._condition:
            result = self._best_results.get(track_id)
            if result is None:
                return self._thumbnails.get(track_id, b"")
        return _encode_track_thumbnail(result, track_id)

    def set_signal(self, signal: str) -> None:
        """Publish the input's state: a `signal_*` event name, or `ended` after the last frame."""
        with self._condition:
            self._signal = signal
            self._notify_waiters()

    def _handle_result(self, result: FrameResult) -> None:
        if result.status != FrameStatus.DROPPED:
            with self._condition:
                if result.procedure != self._procedure:
                    self._procedure, self._best_results, self._thumbnails = result.procedure, {}, {}
                self._latest_result = result
                self._alert_count += len(result.alerts)
                self._signal = "signal_back" if self._signal == "waiting" else self._signal
                self._aggregator.add(result)
                self._update_best_results(result)
                self._notify_waiters()
        if self._on_result:
            self._on_result(result)

    def _handle_event(self, event: LiveEvent) -> None:
        if event.event.startswith("signal_"):
            self.set_signal(event.event)
        if self._on_event:
            self._on_event(event)

    def _update_best_results(self, result: FrameResult) -> None:
        best = self._best_results
        for polyp in result.polyps:
            if polyp.track and self._aggregator.findings[polyp.track].best_frame == result.frame:
                best[polyp.track] = result
        if len(best) > _MAX_UNENCODED_RESULTS:
            oldest_id = min(best, key=lambda track_id: best[track_id].frame)
            self._thumbnails[oldest_id] = _encode_track_thumbnail(best.pop(oldest_id), oldest_id)

    def _notify_waiters(self) -> None:
        self._serial += 1
        self._condition.notify_all()


def _encode_track_thumbnail(result: FrameResult, track_id: int) -> bytes:
    return encode_thumbnail(result, (polyp for polyp in result.polyps if polyp.track == track_id))
