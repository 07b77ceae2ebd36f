"""One recording open for review: the state and frames that the page reads, and its edits."""

import hashlib
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, StringConstraints

from polypsight.core.errors import InputError, PolypsightError
from polypsight.core.geometry import Box
from polypsight.core.limits import MAX_NOTE_CHARACTERS
from polypsight.core.polyp import Polyp
from polypsight.core.result import FrameResult
from polypsight.formats.decisions import (
    DECISIONS_NAME,
    Decision,
    Merge,
    Missed,
    Note,
    PolypFree,
    Review,
    Split,
    Verdict,
    edit_decisions,
)
from polypsight.formats.recording import Recording
from polypsight.formats.result_directory import ResultDirectory, is_inside
from polypsight.formats.results import (
    FINDINGS_DIRECTORY,
    FINDINGS_NAME,
    FRAMES_NAME,
    RUN_NAME,
    Run,
    extend_ranges,
)
from polypsight.formats.reviewed_findings import ReviewedFinding, Status
from polypsight.media.frame_reader import ReadTimeoutError
from polypsight.media.images import read_image
from polypsight.review.payloads import JsonObject, encode_packet, encode_thumbnail, serialise_card
from polypsight.review.source import VerifiedSource, get_stat_signature

RESULT_FILES = (RUN_NAME, FRAMES_NAME, FINDINGS_NAME)
_DECODE_TIMEOUT = 0.25  # seconds, after which a request gets the frames decoded so far
_MAX_THUMBNAIL_ATTEMPTS = 40
_EMPTY_BOX = Box(0, 0, 0, 0)


class ConflictError(PolypsightError):
    """An edit refers to results or a finding that changed after the page loaded them."""


class Edit(BaseModel):
    """A request to add or undo a decision. Each action reads only the fields that it needs."""

    results: str  # the `OpenRecording.version` that the page loaded
    action: Literal["verdict", "note", "merge", "split", "missed", "polyp_free", "undo"]
    finding: str = ""
    other: str = ""
    status: Status = "unreviewed"
    text: Annotated[
        str, StringConstraints(strip_whitespace=True, max_length=MAX_NOTE_CHARACTERS)
    ] = ""
    frame: int = -1
    last_frame: int = -1
    box: Box = _EMPTY_BOX
    id: str = ""  # of the decision to undo


def compute_version(directory: Path, names: Iterable[str]) -> str:
    """Return a short hash that changes whenever one of the files `names` in `directory` does."""
    stamps = [get_stat_signature(directory / name) for name in names]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]


def check_symlinks(directory: Path) -> None:
    """Raise `InputError` if a file that is served from `directory` is a symlink out of it."""
    paths = (directory / name for name in (*RESULT_FILES, DECISIONS_NAME, FINDINGS_DIRECTORY))
    for path in (*paths, *(directory / FINDINGS_DIRECTORY).glob("*")):
        if path.is_symlink() and not is_inside(path, directory):
            raise InputError(f"{path}: is a symlink that leads out of its result directory")


class OpenRecording:
    """A snapshot of the results in `directory`, identified by `version`."""

    def __init__(self, directory: Path) -> None:
        check_symlinks(directory)
        self.directory, self.version = directory, compute_version(directory, RESULT_FILES)
        decisions_version = compute_version(directory, [DECISIONS_NAME])
        self._recording = recording = Recording(ResultDirectory(directory))
        self.run, self.index, self.source = (
            recording.run,
            recording.index,
            VerifiedSource(recording),
        )
        self._cached_review = decisions_version, recording.review
        self.open_time = time.monotonic()

    def get_review(self) -> Review:
        """Return the snapshot with the decisions that are on disk now."""
        version, cached = compute_version(self.directory, [DECISIONS_NAME]), self._cached_review
        if version != cached[0]:
            self._cached_review = cached = version, self._recording.read_review()
        return cached[1]

    def compute_state_version(self) -> str:
        """Return a string that changes whenever the result of `serialise_state` does."""
        decisions_version = compute_version(self.directory, [DECISIONS_NAME])
        return f"{self.version}-{decisions_version}-{hash(self.source.get_error_message())}"

    def serialise_state(self) -> JsonObject:
        """Return the run, and its findings with the current decisions."""
        version = self.compute_state_version()  # first, so that a concurrent change is refetched
        review = self.get_review()
        by_track = {t: finding for finding in reversed(review.findings) for t in finding.tracks}
        marks = (d for d in review.applied if isinstance(d, Missed | PolypFree))
        return serialise_run(self.run) | {
            "version": version,
            "results": self.version,
            "frames": len(self.index),
            "problem": self.source.get_error_message(),
            "findings": [_serialise_finding(finding, by_track) for finding in review.findings],
            "marks": list(map(_serialise_decision, marks)),
            "free": _to_ranges(sorted(review.polyp_free)),
            "unmatched": list(map(_serialise_decision, review.unmatched)),
            "last": _serialise_decision(review.applied[-1]) if review.applied else None,
        }

    def serialise_timeline(self) -> JsonObject:
        """Return the per-frame data that decisions do not change."""
        times = self.index.times
        has_times = bool(times) and times[-1] is not None
        milliseconds = np.rint(1000 * np.nan_to_num(np.array(times, float)))
        return {
            "results": self.version,
            "milliseconds": milliseconds.astype(int).tolist() if has_times else None,
            "names": self.index.names,
            "stretches": self.index.ranges,
            "procedures": self.index.procedure_starts,
        }

    def encode_frames(self, frames: range) -> bytes:
        """Return packets for the `frames` decoded before the timeout, or a progress packet."""
        packets, deadline = [], time.monotonic() + _DECODE_TIMEOUT
        for frame in frames:
            result = self.index.read_result(frame)
            try:
                packets.append(encode_packet({}, self._attach_image(result)))
            except InputError as error:
                packets.append(encode_packet({"problem": str(error)}, result))
            except ReadTimeoutError as reading:
                packets.append(encode_packet({"reading": reading.progress}))
                break
            if time.monotonic() > deadline:
                break
        return b"".join(packets)

    def render_thumbnail(self, frame: int, polyp_index: int | None, missed_id: str | None) -> bytes:
        """Return a JPEG of `frame`; empty if it has no image.

        It outlines the missed polyp `missed_id`, else the polyp at `polyp_index`, else all polyps.
        """
        result = self.index.read_result(frame)
        polyps = result.polyps if polyp_index is None else result.polyps[polyp_index:][:1]
        if missed_id is not None:
            polyps = tuple(Polyp(m.box, 1) for m in self.get_review().missed if m.id == missed_id)
        if polyp_index is not None and polyps:  # a saved image works without the input file
            original = self._recording.originals.get(polyps[0].track or 0)
            if path := self._recording.results.find_saved_image(original, frame):
                with suppress(InputError):
                    return encode_thumbnail(result, polyps, read_image(path))
        with suppress(InputError):
            for _ in range(_MAX_THUMBNAIL_ATTEMPTS):
                with suppress(ReadTimeoutError):
                    return encode_thumbnail(self._attach_image(result), polyps)
        return b""

    def save_edit(self, edit: Edit) -> None:
        """Validate `edit` against the current decisions, and write it to disk before returning."""
        if edit.results != self.version:
            message = "The results have changed since they were shown, so nothing was saved."
            raise ConflictError(message)
        with edit_decisions(self.directory) as decisions:
            if edit.action == "undo":
                if all(decision.id != edit.id for decision in decisions):
                    raise ConflictError("That was already undone in another tab.")
                decisions[:] = [decision for decision in decisions if decision.id != edit.id]
            elif edit.action == "missed":
                decisions.append(self._build_missed(edit))
            elif edit.action == "polyp_free":
                decisions.append(self._build_polyp_free(edit))
            elif decision := self._build_finding_decision(edit):
                decisions.append(decision)

    def _attach_image(self, result: FrameResult) -> FrameResult:
        if result.view is None or not len(result.view.outline):
            return result
        image = self.source.read_frame_image(result.frame, _DECODE_TIMEOUT)
        if image is None or image.size != result.size:
            raise InputError("The recording no longer holds this frame as it was analysed.")
        return replace(result, picture=image)

    def _build_missed(self, edit: Edit) -> Missed:
        result = self.index.read_result(edit.frame)
        if result.view is None or not len(result.view.outline):
            raise InputError("This frame has no image to mark.")
        box = edit.box.intersection(result.view.box)
        if not box.area:
            raise InputError("The box must lie within the field of view.")
        return Missed(
            input=self.run.input.fingerprint,
            frame=result.frame,
            time=result.time,
            name=result.name,
            procedure=result.procedure,
            box=box,
            text=edit.text,
        )

    def _build_polyp_free(self, edit: Edit) -> PolypFree:
        endpoints = map(self.index.read_result, (edit.frame, edit.last_frame))  # checks the bounds
        first, last = sorted(result.frame for result in endpoints)
        return PolypFree(input=self.run.input.fingerprint, first_frame=first, last_frame=last)

    def _build_finding_decision(self, edit: Edit) -> Decision | None:
        """Return None if `edit` would change nothing."""
        findings = {_format_key(finding): finding for finding in self.get_review().findings}

        def get_finding(key: str) -> ReviewedFinding:
            if key not in findings:
                message = "That finding was changed in another tab, so nothing was saved."
                raise ConflictError(message)
            return findings[key]

        finding, fingerprint = get_finding(edit.finding), self.run.input.fingerprint
        subject = finding.to_subject()
        if edit.action == "verdict":
            verdict = Verdict(input=fingerprint, subject=subject, status=edit.status)
            return None if edit.status == finding.status else verdict
        if edit.action == "note":
            return Note(input=fingerprint, subject=subject, text=edit.text) if edit.text else None
        if edit.action == "split":
            if not finding.first.frame < edit.frame <= finding.last.frame:
                message = "To split, go to the frame of this finding where the second starts."
                raise InputError(message)
            return Split(input=fingerprint, subject=subject, frame=edit.frame)
        other = get_finding(edit.other)
        if other is finding or other.first.procedure != finding.first.procedure:
            raise InputError("Only two different findings of one procedure can be merged.")
        return Merge(input=fingerprint, subject=subject, other=other.to_subject())


def serialise_run(run: Run) -> JsonObject:
    """Return the fields of `run` that both the listing and a recording's state hold."""
    return {
        "name": run.input.name,
        "kind": run.input.kind,
        "status": run.status,
        "cause": run.cause,
        "model": run.model.name,
        "frames": run.counts.frames,
        "usable": run.counts.usable,
    }


def _format_key(finding: ReviewedFinding) -> str:
    """Return the page's id for `finding`. A merge or split in another tab invalidates it."""
    return f"{finding.first.frame}-{finding.first.polyp_index}-{len(finding.detections)}"


def _serialise_finding(
    finding: ReviewedFinding, findings_by_track: dict[int, ReviewedFinding]
) -> JsonObject:
    track_frames: dict[int, list[int]] = {}
    for detection in finding.detections:  # untracked polyps get the ids -1, -2 and so on
        track_id = detection.track or -1 - detection.polyp_index
        track_frames.setdefault(track_id, []).append(detection.frame)
    originals = finding.source_findings.values()
    similar_tracks = {track for original in originals for track in original.possibly_same_as}
    similar_tracks = (similar_tracks - set(finding.tracks)) & findings_by_track.keys()
    return serialise_card(finding) | {
        "key": _format_key(finding),
        "label": finding.label,
        "status": finding.status,
        "notes": finding.notes,
        "name": finding.first.name,
        "best": finding.best.key,
        "parts": [
            (track_id, first, last)
            for track_id, frames in track_frames.items()
            for first, last in _to_ranges(frames)
        ],
        "alike": sorted({_format_key(findings_by_track[track]) for track in similar_tracks}),
    }


def _serialise_decision(decision: Decision) -> JsonObject:
    if isinstance(decision, Missed):
        first = last = decision.frame
    elif isinstance(decision, PolypFree):
        first, last = decision.first_frame, decision.last_frame
    else:
        first, last = decision.subject.spans[0][0], decision.subject.spans[-1][1]
    fields = decision.model_dump(include={"id", "action", "status", "text", "box"})
    return fields | {"first": first, "last": last}


def _to_ranges(frames: Iterable[int]) -> list[list[int]]:
    ranges: list[list[int]] = []
    for frame in frames:
        extend_ranges(ranges, frame)
    return ranges
