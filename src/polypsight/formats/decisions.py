"""`decisions.json`: the schema of a reviewer's decisions, and their replay on the results."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from polypsight.core.errors import InputError, OutputError, format_error
from polypsight.core.finding import Finding
from polypsight.core.geometry import Box
from polypsight.formats.documents import read_versioned_document, write_document
from polypsight.formats.result_directory import ResultDirectory
from polypsight.formats.results import Detection
from polypsight.formats.reviewed_findings import FindingSet, ReviewedFinding, Status, Subject

DECISIONS_VERSION = 1
DECISIONS_NAME = "decisions.json"
_LOCK_NAME = ".decisions.lock"
_LOCK_TIMEOUT = 10  # seconds


class _Decision(BaseModel):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    input: str  # the input's fingerprint


class Verdict(_Decision):
    action: Literal["verdict"] = "verdict"
    subject: Subject
    status: Status


class Note(_Decision):
    action: Literal["note"] = "note"
    subject: Subject
    text: str


class Merge(_Decision):
    action: Literal["merge"] = "merge"
    subject: Subject
    other: Subject


class Split(_Decision):
    action: Literal["split"] = "split"
    subject: Subject
    frame: int  # the first frame of the second part


class Missed(_Decision):
    """A false negative, with the box that a reviewer drew in one frame."""

    action: Literal["missed"] = "missed"
    frame: int
    time: float | None = None
    name: str | None = None  # the image's file name
    procedure: int = 1
    box: Box
    text: str = ""


class PolypFree(_Decision):
    """A reviewer's declaration that an inclusive frame range holds no polyp."""

    action: Literal["polyp_free"] = "polyp_free"
    first_frame: int
    last_frame: int


Decision = Annotated[
    Verdict | Note | Merge | Split | Missed | PolypFree, Field(discriminator="action")
]


class _DecisionsFile(BaseModel):
    format_version: int = DECISIONS_VERSION
    decisions: list[Decision]  # oldest first


@dataclass
class Review:
    """The results with the decisions applied."""

    findings: list[ReviewedFinding]
    missed: list[Missed] = field(default_factory=list)
    # Frames declared polyp-free, less any with a missed polyp or a finding that is not rejected.
    polyp_free: frozenset[int] = frozenset()
    unmatched: list[Decision] = field(default_factory=list)  # listed, but never applied
    applied: list[Decision] = field(default_factory=list)  # all the others, oldest first

    def count_findings(self, status: Status) -> int:
        """Return the number of findings with `status`."""
        return sum(finding.status == status for finding in self.findings)


def read_review(folder: Path) -> Review:
    """Return the findings of the result directory `folder`, with its decisions applied."""
    directory = ResultDirectory(folder)
    fingerprint, index = directory.run.input.fingerprint, directory.build_index()
    originals, decisions = directory.read_findings(), read_decisions(folder)
    return apply_decisions(decisions, index.detections, originals, fingerprint, len(index))


def apply_decisions(
    decisions: Iterable[Decision],
    detections: Iterable[Detection],
    originals: Iterable[Finding],
    fingerprint: str,
    frame_count: int,
) -> Review:
    """Replay `decisions` in order on the `detections` and findings (`originals`) of one input.

    A decision is unmatched if it has another input `fingerprint`, or exceeds `frame_count`.
    """
    findings, review = FindingSet(detections, originals), Review([])
    polyp_free: set[int] = set()
    for decision in decisions:
        if decision.input != fingerprint or not _apply_decision(decision, findings, frame_count):
            review.unmatched.append(decision)
            continue
        review.applied.append(decision)
        if isinstance(decision, Missed):
            review.missed.append(decision)
        elif isinstance(decision, PolypFree):
            polyp_free.update(range(decision.first_frame, decision.last_frame + 1))
    review.findings = findings.list_findings()
    review.missed.sort(key=lambda missed: missed.frame)
    if polyp_free:
        for first, last in _iter_polyp_ranges(review):
            polyp_free.difference_update(range(max(first, 0), min(last + 1, frame_count)))
    review.polyp_free = frozenset(polyp_free)
    return review


def read_decisions(directory: Path) -> list[Decision]:
    """Read the decisions stored in `directory`, oldest first."""
    path = directory / DECISIONS_NAME
    if not path.exists():
        return []
    return read_versioned_document(_DecisionsFile, path, DECISIONS_VERSION, InputError).decisions


@contextmanager
def edit_decisions(directory: Path) -> Iterator[list[Decision]]:
    """Yield the decisions of `directory` as a mutable list under a file lock, and save on exit."""
    from filelock import FileLock

    path = directory / DECISIONS_NAME
    try:
        with FileLock(directory / _LOCK_NAME, timeout=_LOCK_TIMEOUT):
            decisions = read_decisions(directory)
            yield decisions
            write_document(path, _DecisionsFile(decisions=decisions))
    except OSError as error:
        raise OutputError(f"{path}: cannot be saved: {format_error(error)}") from error


def _apply_decision(decision: Decision, findings: FindingSet, frame_count: int) -> bool:
    """Return whether `decision` matches the results; `findings` changes only if it does."""
    if isinstance(decision, Missed):
        return 0 <= decision.frame < frame_count
    if isinstance(decision, PolypFree):
        return 0 <= decision.first_frame <= decision.last_frame < frame_count
    finding = findings.match_subject(decision.subject)
    if finding is None:
        return False
    if isinstance(decision, Merge):
        other = findings.match_subject(decision.other)
        return other is not None and findings.merge_findings(finding, other)
    if isinstance(decision, Split):
        return findings.split_finding(finding, decision.frame)
    if isinstance(decision, Note):
        finding.notes.append(decision.text)
    else:
        finding.status = decision.status
    return True


def _iter_polyp_ranges(review: Review) -> Iterator[tuple[int, int]]:
    """Yield frame ranges that may hold a polyp, including accepted findings that a rerun lost."""
    for finding in review.findings:
        if finding.status != "rejected":
            yield from ((span.first_frame, span.last_frame) for span in finding.spans)
    yield from ((missed.frame, missed.frame) for missed in review.missed)
    for decision in review.unmatched:
        if isinstance(decision, Verdict) and decision.status == "accepted":
            yield from decision.subject.spans
