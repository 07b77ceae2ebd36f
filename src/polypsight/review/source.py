"""Frames of a result directory's input, served only while its fingerprint still matches."""

import os
import sys
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

from polypsight.core.errors import InputError
from polypsight.core.image import Image
from polypsight.formats.recording import Recording
from polypsight.formats.results import RUN_NAME
from polypsight.media.frame_reader import FrameReader

_HASH_TIMEOUT = 0.02  # seconds; the hash of a larger file completes in the background
_CHECKING = "Checking that the recording is the one that was analysed…"
_CHANGED = "The recording has changed since it was analysed, so it is not shown. Analyse it again."

# Keyed by fingerprint and file signatures, so that reopening results does not rehash the input.
_verifications: dict[tuple[str, int], Future[bool]] = {}


def get_stat_signature(path: Path) -> tuple[int, ...]:
    """Return (change time in ns, size, inode) of `path`, or () if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return ()
    # A rename over `path` preserves the mtime, so the ctime is needed too.
    return max(status.st_mtime_ns, status.st_ctime_ns), status.st_size, status.st_ino


class VerifiedSource:
    """Reads frames for the review page. Unlike an export, it does not block on the fingerprint."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._input = recording, recording.run.input
        self._path = (recording.directory / self._input.path).resolve()
        self._run_mtime_ns = (recording.directory / RUN_NAME).stat().st_mtime_ns
        self._files = [self._path]
        if self._input.kind in ("stills", "sequence"):
            self._files = [self._path / Path(name).name for name in recording.index.names]
        self._signatures: dict[Path, tuple[int, ...]] = {}
        self._verification: Future[bool] = Future()
        self._predates_run = False
        self._reader: FrameReader | None = None
        self._lock = threading.Lock()

    def get_error_message(self, index: int = 0) -> str | None:
        """Return the user-facing reason that frame `index` is unavailable, or None."""
        if self._input.kind == "live":
            return "A live source is not recorded, so only the outlines and best pictures remain."
        with self._lock:
            paths = self._path, *self._files[index : index + 1]
            if any(get_stat_signature(path) != self._signatures.get(path) for path in paths):
                self._start_verification()
            if not self._signatures[self._path]:
                return f"The recording is no longer at {self._path}. Put it back to see it."
            if self._verification.done():
                return None if self._verification.result() else _CHANGED
            return None if self._predates_run else _CHECKING

    def read_frame_image(self, index: int, timeout: float) -> Image | None:
        """As `FrameReader.read_frame_image`. Raises `InputError` if the input is unavailable."""
        if message := self.get_error_message(index):
            raise InputError(message)
        with self._lock:
            reader = self._reader = self._reader or FrameReader(
                self._path if self._input.kind == "video" else self._files,
                self._recording.times,
                is_complete=self._recording.run.status == "complete",
            )
        return reader.read_frame_image(index, timeout)

    def close(self) -> None:
        reader, self._reader = self._reader, None
        if reader:
            reader.close()

    def _start_verification(self) -> None:
        self.close()
        self._signatures = {path: get_stat_signature(path) for path in (self._path, *self._files)}
        signatures = tuple(self._signatures[path] for path in self._files)
        self._predates_run = all(
            signature and signature[0] <= self._run_mtime_ns for signature in signatures
        )
        future: Future[bool] = Future()
        key = self._input.fingerprint, hash(signatures)
        self._verification = _verifications.setdefault(key, future)
        if self._verification is future:
            # A daemon thread, unlike a pool worker, does not delay exit on Ctrl-C.
            threading.Thread(
                target=lambda: future.set_result(self._verify_fingerprint()), daemon=True
            ).start()
            wait([future], _HASH_TIMEOUT)

    def _verify_fingerprint(self) -> bool:
        with suppress(OSError):
            if sys.platform == "linux":  # where niceness is per thread
                os.nice(10)  # decoding has priority
        with suppress(InputError, OSError):
            return bool(self._recording.find_source())
        return False
