"""The result directories under one root. The page addresses them by id, never by path."""

import hashlib
import os
import threading
import time
from pathlib import Path
from typing import get_args

from polypsight.core.errors import PolypsightError
from polypsight.formats.decisions import DECISIONS_NAME, read_review
from polypsight.formats.result_directory import find_result_directories, is_inside
from polypsight.formats.results import read_run
from polypsight.formats.reviewed_findings import Status
from polypsight.pipeline.output_directories import UNFINISHED_CAUSE
from polypsight.review.payloads import JsonObject
from polypsight.review.recording import (
    RESULT_FILES,
    OpenRecording,
    check_symlinks,
    compute_version,
    serialise_run,
)

_MAX_OPEN_RECORDINGS = 3
_LISTING_TIMEOUT = 0.3  # seconds; rows that are not counted by then wait for the next request
_RUNNING_CACHE_SECONDS = 3.0  # the cache lifetime of results that are still being written


class NotFoundError(PolypsightError):
    """A request names a recording or live session that does not exist."""


class Library:
    """Lists the results under `root`, and keeps the most recently used ones open."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._directories: dict[str, Path] = {}
        self._open_recordings: dict[Path, OpenRecording] = {}
        self._cached_rows: dict[Path, tuple[str, JsonObject]] = {}
        self._lock = threading.Lock()

    def compute_id(self, directory: Path) -> str:
        """Hash `directory` for URLs: browser history stores them, and paths may name patients."""
        return hashlib.sha256(os.fsencode(directory.relative_to(self.root))).hexdigest()[:16]

    def scan_directories(self) -> dict[str, Path]:
        """Return the result directories by id, in natural order."""
        directories = find_result_directories(self.root, follow_symlinks=False, ignore_errors=True)
        self._directories = {self.compute_id(d.path): d.path for d in directories}
        return self._directories

    def get_directory(self, recording_id: str) -> Path:
        """Return the result directory of `recording_id`, or raise `NotFoundError`."""
        directory = self._directories.get(recording_id) or self.scan_directories().get(recording_id)
        if directory is None or not is_inside(directory, self.root):
            raise NotFoundError("There is no such recording in this directory.")
        return directory

    def open_recording(self, recording_id: str) -> OpenRecording:
        """Return the cached recording for `recording_id`, reloaded if its results have changed."""
        directory = self.get_directory(recording_id)
        with self._lock:
            recording = self._open_recordings.pop(directory, None)
            if recording is None or not _is_current(recording):
                if recording is not None:
                    recording.source.close()
                recording = OpenRecording(directory)
            self._open_recordings[directory] = recording
            if len(self._open_recordings) > _MAX_OPEN_RECORDINGS:
                self._open_recordings.pop(next(iter(self._open_recordings))).source.close()
            return recording

    def list_rows(self) -> list[JsonObject]:
        """Return a row for each recording. The row of an unreadable one has an `error`."""
        rows, deadline = [], time.monotonic() + _LISTING_TIMEOUT
        for recording_id, directory in self.scan_directories().items():
            version = compute_version(directory, (*RESULT_FILES, DECISIONS_NAME))
            cached_version, row = self._cached_rows.get(directory, ("", {}))
            if cached_version != version or row.get("counting"):
                row = _build_row(directory, may_count=time.monotonic() < deadline)
                self._cached_rows[directory] = version, row
            relative_path = directory.relative_to(self.root).as_posix()
            rows.append({"id": recording_id, "folder": relative_path} | row)
        return rows

    def close(self) -> None:
        with self._lock:
            while self._open_recordings:
                self._open_recordings.popitem()[1].source.close()


def _is_current(recording: OpenRecording) -> bool:
    is_running = recording.run.cause == UNFINISHED_CAUSE
    if is_running and time.monotonic() - recording.open_time < _RUNNING_CACHE_SECONDS:
        return True
    return recording.version == compute_version(recording.directory, RESULT_FILES)


def _build_row(directory: Path, may_count: bool) -> JsonObject:
    try:
        check_symlinks(directory)
        run = read_run(directory)
        row, finding_count = serialise_run(run), run.counts.findings
        if not run.counts.frames:  # counts of zero would imply a negative result
            return row
        if finding_count is not None and not (directory / DECISIONS_NAME).exists():
            return row | {"unreviewed": finding_count, "accepted": 0, "rejected": 0}
        if not may_count:
            return row | {"counting": True}
        review = read_review(directory)
    except PolypsightError as error:
        return {"name": directory.name, "error": str(error)}
    row |= {status: review.count_findings(status) for status in get_args(Status)}
    return row | {"missed": len(review.missed), "unmatched": len(review.unmatched)}
