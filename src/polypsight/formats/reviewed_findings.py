"""Findings under review: sets of detections that can be merged, split and matched after a rerun."""

import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from polypsight.core.finding import Finding, FindingAccumulator, Span, compute_detection_weight
from polypsight.core.geometry import Box, FieldOfView, compute_box_ious
from polypsight.core.polyp import Polyp, classify_polyp_type
from polypsight.formats.results import Detection

Status = Literal["unreviewed", "accepted", "rejected"]
_MAX_SUBJECT_BOXES = 40
_MIN_MATCH_IOU = 0.5
_MIN_MATCH_FRACTION = 0.9


class Subject(BaseModel):
    """Identifies a finding by frames and boxes, because track ids change between runs."""

    spans: list[tuple[int, int]] = Field(min_length=1)  # first and last frame
    boxes: list[tuple[int, Box]] = Field(min_length=1)  # frame and box, evenly sampled


@dataclass(eq=False)
class ReviewedFinding:
    """A track, a part of one, or several merged. An untracked polyp is a finding of its own."""

    detections: list[Detection]  # in frame order; a merge can leave two in one frame
    originals: Mapping[int, Finding] = field(repr=False)  # the model's findings, by track id
    label: str  # "3", or "3a" and "3b" after a split, or "3+5" after a merge
    status: Status = "unreviewed"
    notes: list[str] = field(default_factory=list)

    @property
    def first(self) -> Detection:
        return self.detections[0]

    @property
    def last(self) -> Detection:
        return self.detections[-1]

    @cached_property
    def tracks(self) -> list[int]:
        """The sorted track ids of its detections."""
        return sorted({d.track for d in self.detections if d.track is not None})

    @property
    def source_findings(self) -> dict[int, Finding]:
        """The model's findings that its detections come from, by track id."""
        return {track: self.originals[track] for track in self.tracks if track in self.originals}

    @cached_property
    def spans(self) -> list[Span]:
        """The frame ranges in which it is visible."""
        span_starts = {
            track: [span.first_frame for span in finding.spans]
            for track, finding in self.source_findings.items()
        }
        segments: dict[tuple[int | None, int], Span] = {}
        for detection in self.detections:
            frame, time, track = detection.frame, detection.time, detection.track
            span_index = frame if track is None else bisect_right(span_starts.get(track, ()), frame)
            if (key := (track, span_index)) not in segments:
                segments[key] = Span(frame, frame, time, time)
            segments[key].last_frame, segments[key].last_time = frame, time
        spans: list[Span] = []
        for segment in segments.values():
            if not spans or segment.first_frame > spans[-1].last_frame + 1:
                spans.append(segment)
            elif segment.last_frame > spans[-1].last_frame:
                spans[-1].last_frame, spans[-1].last_time = segment.last_frame, segment.last_time
        return spans

    @cached_property
    def best(self) -> Detection:
        """The detection to display: the highest score, among the model's best frames if any."""
        best_keys = {(finding.best_frame, track) for track, finding in self.source_findings.items()}
        preferred = [d for d in self.detections if (d.frame, d.track) in best_keys]
        return max(preferred or self.detections, key=lambda detection: detection.score)

    @property
    def confidence(self) -> float:
        """As `Finding.confidence`, but untracked detections get no penalty for being few."""
        if self.tracks:
            return self._pooled.confidence
        return round(fmean(heapq.nlargest(5, (d.score for d in self.detections))), 4)

    @property
    def neoplastic(self) -> float | None:
        """As `Finding.neoplastic`: a research estimate, learnt from one centre's labels."""
        return self._pooled.neoplastic

    @property
    def type_estimate(self) -> str | None:
        """`neoplastic`, `non-neoplastic` or `uncertain`; None if the model gives no estimate."""
        return None if self.neoplastic is None else classify_polyp_type(self.neoplastic)

    @cached_property
    def _pooled(self) -> Finding | FindingAccumulator:
        """The model's finding if this is neither merged nor split; else the same pooling, rerun."""
        original = self.originals.get(self.tracks[0]) if len(self.tracks) == 1 else None
        if original and original.frames_seen == len(self.detections):
            return original
        accumulator = FindingAccumulator()
        for detection in self.detections:
            accumulator.add_detection(
                detection.score, detection.neoplastic, _compute_weight(detection)
            )
        return accumulator

    def to_subject(self) -> Subject:
        """Return the reference to this finding that a decision stores."""
        last_index, step_count = len(self.detections) - 1, _MAX_SUBJECT_BOXES - 1
        indices = sorted({round(last_index * step / step_count) for step in range(step_count + 1)})
        return Subject(
            spans=[(span.first_frame, span.last_frame) for span in self.spans],
            boxes=[(self.detections[index].frame, self.detections[index].box) for index in indices],
        )


def _compute_weight(detection: Detection) -> float:
    view, view_box = None, detection.view_box and Box(*detection.view_box)
    if view_box and view_box.area > 0 and detection.box.area >= 0:  # false only in a corrupt file
        view = FieldOfView(view_box, np.empty((0, 2), np.int32))
    return compute_detection_weight(Polyp(detection.box, detection.score), detection.clarity, view)


class FindingSet:
    """All findings of one input, while decisions are applied to them."""

    def __init__(self, detections: Iterable[Detection], originals: Iterable[Finding]) -> None:
        originals_by_track = {finding.track: finding for finding in originals}
        groups: dict[object, list[Detection]] = defaultdict(list)
        self._detections_by_frame: dict[int, list[Detection]] = defaultdict(list)
        for detection in detections:
            groups[detection.key if detection.track is None else detection.track].append(detection)
            self._detections_by_frame[detection.frame].append(detection)
        self._findings: dict[tuple[int, int], ReviewedFinding] = {}  # by `Detection.key`
        for number, group in enumerate(groups.values(), 1):
            label = str(group[0].track or number)
            self._add_finding(ReviewedFinding(group, originals_by_track, label))

    def list_findings(self) -> list[ReviewedFinding]:
        """Return the findings in order of their first detection."""
        return sorted(set(self._findings.values()), key=lambda finding: finding.first.key)

    def match_subject(self, subject: Subject) -> ReviewedFinding | None:
        """Return the finding that has 90% of `subject.boxes`, and lies 90% in `subject.spans`."""
        matched_ious: dict[ReviewedFinding, list[float]] = defaultdict(list)
        for frame, box in subject.boxes:
            ious = [
                (compute_box_ious([box], [detection.box]).item(), detection.key)
                for detection in self._detections_by_frame.get(frame, ())
            ]
            iou, key = max(ious, default=(0.0, (0, 0)))
            if iou >= _MIN_MATCH_IOU:
                matched_ious[self._findings[key]].append(iou)
        match = max(matched_ious, key=lambda finding: sum(matched_ious[finding]), default=None)
        if match is None or len(matched_ious[match]) < _MIN_MATCH_FRACTION * len(subject.boxes):
            return None
        frames = [detection.frame for detection in match.detections]
        covered_count = sum(
            bisect_right(frames, last) - bisect_right(frames, first - 1)
            for first, last in subject.spans
        )
        return match if covered_count >= _MIN_MATCH_FRACTION * len(frames) else None

    def merge_findings(self, first: ReviewedFinding, second: ReviewedFinding) -> bool:
        """Merge two findings, keeping only a status that both have. Return False if invalid."""
        if first is second or first.first.procedure != second.first.procedure:
            return False
        first, second = sorted((first, second), key=lambda finding: finding.first.key)
        detections = sorted(first.detections + second.detections, key=lambda d: d.key)
        status = first.status if first.status == second.status else "unreviewed"
        label, notes = f"{first.label}+{second.label}", first.notes + second.notes
        self._add_finding(ReviewedFinding(detections, first.originals, label, status, notes))
        return True

    def split_finding(self, finding: ReviewedFinding, frame: int) -> bool:
        """Start a second finding at `frame`. Return False if either part would be empty.

        Both parts are unreviewed, and the first keeps the notes.
        """
        before = [detection for detection in finding.detections if detection.frame < frame]
        after = finding.detections[len(before) :]
        if not before or not after:
            return False
        originals, label = finding.originals, finding.label
        self._add_finding(ReviewedFinding(before, originals, f"{label}a", notes=finding.notes))
        self._add_finding(ReviewedFinding(after, originals, f"{label}b"))
        return True

    def _add_finding(self, finding: ReviewedFinding) -> None:
        self._findings.update({detection.key: finding for detection in finding.detections})
