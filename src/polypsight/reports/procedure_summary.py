"""Per-procedure statistics of a recording: its row of `study.csv`, and its timeline bars."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

import numpy as np

from polypsight.formats.decisions import Missed
from polypsight.formats.recording import Recording, iter_unusable_ranges
from polypsight.formats.results import Run
from polypsight.formats.reviewed_findings import ReviewedFinding
from polypsight.formats.study import STUDY_VERSION, FindingEntry, list_entries, sanitise_text

USABLE = "usable"
STUDY_COLUMNS = (
    "study_id status kind duration_s usable_s frames usable_frames counted found accepted rejected "
    "unreviewed missed found_in_part stale_decisions cause model model_version software "
    "format_version"
).split()
_GAP = "no picture"
_MIN_GAP_SECONDS = 1.0  # a gap must also exceed three median frame durations
_TIMELINE_BINS = 500
_MIN_BAR_WIDTH = 0.3  # per cent; keeps a short span visible in an hour
_CHARACTER_WIDTH = 1.2  # per cent, for a printed label


class Interval(NamedTuple):
    """Consecutive frames of one kind. The bounds are seconds, or frame indices without times."""

    kind: str
    start: float
    end: float


class Bar(NamedTuple):
    """One span of a finding on the timeline, in per cent of the procedure's length."""

    left: float
    width: float
    status: str
    label: str  # empty where it would overlap the previous label


@dataclass
class Procedure:
    """One patient's part of a recording. A directory of stills is one procedure."""

    id: str
    run: Run | None  # None if the results cannot be read
    frame_counts: Counter[str] = field(default_factory=Counter)  # by kind
    intervals: list[Interval] = field(default_factory=list)
    has_times: bool = False
    findings: list[ReviewedFinding] = field(default_factory=list)
    missed: list[Missed] = field(default_factory=list)
    polyp_free_count: int = 0  # frames
    unmatched_count: int = 0  # unmatched decisions of the whole recording

    @property
    def status(self) -> Literal["complete", "partial", "failed", "no_endoscopy"]:
        """Only for `complete` does a count of zero mean that no polyp was detected."""
        if self.run is None or self.frame_counts.total() == self.frame_counts["unreadable"]:
            return "failed"
        if self.run.status != "complete":
            return "partial"
        analysed_kinds = self.frame_counts.keys() - {"unreadable", "dropped", "not endoscopy"}
        return "complete" if analysed_kinds else "no_endoscopy"

    @property
    def cause(self) -> str | None:
        """The reason for a `status` other than `complete`, without any file name."""
        if self.run is None:
            return "its results cannot be read"
        cause, name = self.run.cause, self.run.input.name
        if cause and ("/" in cause or "\\" in cause or name.casefold() in cause.casefold()):
            return "see run.json in its result directory"
        return cause

    @property
    def is_tracked(self) -> bool:
        """Whether its findings are tracks, and not single detections."""
        if self.run is None or self.run.input.kind in ("image", "stills"):
            return False
        return bool(self.run.settings.get("temporal", True))

    @cached_property
    def entries(self) -> list[FindingEntry]:
        """Its findings and missed polyps, in order of first frame."""
        return list_entries(self.findings, self.missed)

    @cached_property
    def unusable_lengths(self) -> dict[str, float]:
        """The total length of each unusable kind of interval, in descending order."""
        kinds = sorted({interval.kind for interval in self.intervals} - {USABLE})
        return dict(sorted(((k, self.compute_length(k)) for k in kinds), key=lambda item: -item[1]))

    def compute_length(self, kind: str | None = None) -> float:
        """Return the total length of the intervals of `kind`, or of all, in `Interval`'s unit."""
        return sum(i.end - i.start for i in self.intervals if kind in (None, i.kind))

    def count_findings(self, status: str) -> int:
        return sum(finding.status == status for finding in self.findings)

    def to_row(self) -> dict[str, object]:
        """Return its row of `study.csv`. Counts are blank unless `complete`, never a false zero."""
        row: dict[str, object] = {"study_id": self.id, "status": self.status, "cause": self.cause}
        if run := self.run:
            row |= {"kind": run.input.kind, "model": run.model.name, "software": run.software}
            row["model_version"] = format_model_version(run)
        if self.status == "complete":
            row |= {s: self.count_findings(s) for s in ("accepted", "rejected", "unreviewed")}
            row |= {"found": len(self.findings), "missed": len(self.missed)}
            row |= {"frames": self.frame_counts.total(), "usable_frames": self.frame_counts[USABLE]}
            row["counted"] = "tracks" if self.is_tracked else "outlines"
            row["stale_decisions"] = self.unmatched_count
            if self.has_times:
                row["duration_s"] = round(self.compute_length(), 2)
                row["usable_s"] = round(self.compute_length(USABLE), 2)
        elif self.findings:
            row["found_in_part"] = len(self.findings)
        row["format_version"] = STUDY_VERSION
        row |= {key: sanitise_text(value) for key, value in row.items() if isinstance(value, str)}
        return {column: row.get(column) for column in STUDY_COLUMNS}

    def compute_finding_bars(self) -> list[Bar]:
        """Return a bar for each span of each entry. Rejected findings get no label."""
        origin, scale = self.intervals[0].start, 100 / self.compute_length()
        extents = []
        for entry in self.entries:
            for span in entry.spans:
                first, last = float(span.first_frame), float(span.last_frame)
                if self.has_times:
                    first, last = span.first_time or 0, span.last_time or 0
                width = (last - first) * scale + 100 / self.frame_counts.total()
                width = max(width, _MIN_BAR_WIDTH)
                extents.append((min((first - origin) * scale, 100 - width), width, entry))
        bars, label_end = [], -np.inf
        for left, width, entry in sorted(extents, key=lambda extent: extent[0]):
            label = entry.label if left >= label_end and entry.status != "rejected" else ""
            if label:
                label_end = left + _CHARACTER_WIDTH * (len(label) + 0.5)
            bars.append(Bar(round(left, 2), round(width, 2), entry.status, label))
        return bars

    def iter_unusable_bars(self) -> Iterator[tuple[float, float, float]]:
        """Yield up to `_TIMELINE_BINS` bars: left and width in per cent, and unusable fraction."""
        bounds = [self.intervals[0].start, *(interval.end for interval in self.intervals)]
        lengths = ((i.end - i.start) * (i.kind != USABLE) for i in self.intervals)
        edges = np.linspace(bounds[0], bounds[-1], _TIMELINE_BINS + 1)
        fractions = np.diff(np.interp(edges, bounds, np.cumsum([0, *lengths]))) / np.diff(edges)
        bin_index = 0
        for fraction, group in groupby(fractions.round(1).tolist()):
            bin_count = len(list(group))
            if fraction:
                yield 100 * bin_index / _TIMELINE_BINS, 100 * bin_count / _TIMELINE_BINS, fraction
            bin_index += bin_count


def summarise_procedures(recording: Recording) -> list[Procedure]:
    """Return the procedures of `recording`: at least one, even if no frame was analysed."""
    kinds = [USABLE] * len(recording.index)
    for kind, first, last in iter_unusable_ranges(recording):
        kinds[first : last + 1] = [kind] * (last + 1 - first)
    return [_summarise_procedure(recording, frames, kinds) for frames in recording.procedures]


def format_model_version(run: Run) -> str:
    """Return a short model fingerprint, prefixed so that a spreadsheet reads it as text."""
    return f"sha256:{run.model.fingerprint[:12]}"


def _summarise_procedure(recording: Recording, frames: range, all_kinds: list[str]) -> Procedure:
    review, procedure_id = recording.review, recording.id
    if len(recording.procedures) > 1:
        procedure_id += f"-p{recording.index.read_result(frames.start).procedure}"
    window = slice(frames.start, frames.stop)
    has_times = len(frames) > 1 and None not in recording.index.times[window]
    starts = recording.times[window] if has_times else list(map(float, frames))
    return Procedure(
        procedure_id,
        recording.run,
        Counter(all_kinds[window]),
        list(_iter_intervals(starts, all_kinds[window])) if frames else [],
        has_times,
        [finding for finding in review.findings if finding.first.frame in frames],
        [missed for missed in review.missed if missed.frame in frames],
        sum(frame in frames for frame in review.polyp_free),
        len(review.unmatched),
    )


def _iter_intervals(starts: list[float], kinds: list[str]) -> Iterator[Interval]:
    """A frame lasts until the next. The last, and one before a gap, get the median duration."""
    durations = np.diff(starts)
    median = float(np.median(durations)) if durations.size else 1.0
    gap_ends = set((np.flatnonzero(durations > max(_MIN_GAP_SECONDS, 3 * median)) + 1).tolist())
    changes = {index for index, (before, after) in enumerate(pairwise(kinds), 1) if before != after}
    for first, stop in pairwise([0, *sorted(changes | gap_ends), len(starts)]):
        is_contiguous = stop not in gap_ends and stop < len(starts)
        end = starts[stop] if is_contiguous else starts[stop - 1] + median
        yield Interval(kinds[first], starts[first], end)
        if stop in gap_ends:
            yield Interval(_GAP, end, starts[stop])
