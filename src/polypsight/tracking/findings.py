"""Aggregation of per-frame tracked detections into one finding per track."""

from polypsight.core.finding import Finding, FindingAccumulator, Span, compute_detection_weight
from polypsight.core.polyp import Polyp
from polypsight.core.result import FrameResult


class FindingAggregator:
    """Reads only the fields that `frames.jsonl` stores, so that file can rebuild `findings`."""

    def __init__(self) -> None:
        self.findings: dict[int, Finding] = {}
        self._accumulators: dict[int, FindingAccumulator] = {}
        self._max_weights: dict[int, float] = {}

    def add(self, result: FrameResult) -> None:
        """Add the tracked detections of the next frame's `result`."""
        for polyp in result.polyps:
            if polyp.track is not None:
                self._add_detection(polyp.track, polyp, result)

    def _add_detection(self, track_id: int, polyp: Polyp, result: FrameResult) -> None:
        frame, time = result.frame, result.time
        if track_id not in self.findings:
            self.findings[track_id] = Finding(
                track_id, result.procedure, [], 0, 0, frame, time, polyp.box
            )
            self._accumulators[track_id] = FindingAccumulator()
        finding, accumulator = self.findings[track_id], self._accumulators[track_id]
        if track_id in result.alerts or not finding.spans:
            finding.spans.append(Span(frame, frame, time, time))
        finding.spans[-1].last_frame, finding.spans[-1].last_time = frame, time
        finding.frames_seen += 1
        weight = compute_detection_weight(polyp, result.clarity, result.view)
        accumulator.add_detection(polyp.score, polyp.neoplastic, weight)
        finding.confidence, finding.neoplastic = accumulator.confidence, accumulator.neoplastic
        if weight > self._max_weights.get(track_id, -1):
            self._max_weights[track_id] = weight
            finding.best_frame, finding.best_time, finding.best_box = frame, time, polyp.box
        for other_id in polyp.possibly_same_as:
            finding.possibly_same_as.append(other_id)
            self.findings[other_id].possibly_same_as.append(track_id)
