"""Assign each input a result directory, overwriting nothing except its own previous results."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from polypsight.core.errors import InputError
from polypsight.core.execution import Progress
from polypsight.formats.inputs import IMAGE_SUBDIRECTORIES, Input
from polypsight.formats.results import (
    FINDINGS_DIRECTORY,
    FINDINGS_NAME,
    FINDINGS_TABLE,
    FRAMES_NAME,
    MASKS_DIRECTORY,
    OVERLAY_DIRECTORY,
    OVERLAY_VIDEO,
    PROBABILITIES_DIRECTORY,
    RUN_NAME,
    Run,
    is_result_directory,
    make_image_stems,
    read_run,
)
from polypsight.media.filesystem import iter_numbered_names
from polypsight.pipeline.checkpoint import CHECKPOINT_NAME

UNFINISHED_CAUSE = "the run has not finished"  # stored in run.json
_LOCK_NAME = ".lock"
_MAX_LABEL_BYTES = 200  # file systems allow 255


def create_result_directory(output_directory: Path, source: Input) -> Path:
    """Create and return a new directory for `source` under `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in _iter_directory_names(source):
        with suppress(FileExistsError):
            (output_directory / name).mkdir()
            return output_directory / name
    raise AssertionError("unreachable: the name iterator is infinite")


@contextmanager
def lock_result_directory(
    output_directory: Path, source: Input, fingerprint: str, progress: Progress
) -> Iterator[Path]:
    """Yield an empty directory, or that of `source`'s previous results, under a file lock."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for directory in (output_directory / name for name in _iter_directory_names(source)):
        if not _is_available(directory, source, fingerprint):
            continue
        directory.mkdir(exist_ok=True)
        lock = FileLock(directory / _LOCK_NAME)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            progress.note(f"{directory}: waiting for another run, which is writing there")
            lock.acquire()
        try:
            if _is_available(directory, source, fingerprint):  # another run may have used it
                yield directory
                return
        finally:
            lock.release()


def clear_results(directory: Path, source: Input) -> None:
    """Delete `source`'s results from a locked directory, and keep the user's files."""
    for path in (directory / CHECKPOINT_NAME, *_iter_result_files(directory, source)):
        path.unlink(missing_ok=True)
    for name in IMAGE_SUBDIRECTORIES:
        with suppress(OSError):  # missing, or it contains the user's files
            (directory / name).rmdir()


def has_expected_files(directory: Path, run: Run, source: Input) -> bool:
    """Return whether `directory` still contains the files for the frames that `run` counts."""
    settings, is_video = run.settings, source.kind == "video"
    file_names = [FRAMES_NAME]
    if run.status == "complete":  # otherwise the rest is rewritten; an unclosed MP4 is empty
        file_names += [OVERLAY_VIDEO] * (settings["overlay"] and is_video)
        file_names += [FINDINGS_NAME, FINDINGS_TABLE] * (run.counts.findings is not None)
    readable_count = run.counts.frames - run.counts.by_status.get("unreadable", 0)
    min_file_counts = {
        MASKS_DIRECTORY: readable_count * settings["masks"],
        PROBABILITIES_DIRECTORY: readable_count * settings["probabilities"],
        OVERLAY_DIRECTORY: readable_count * (settings["overlay"] and not is_video),
        FINDINGS_DIRECTORY: run.counts.findings or 0,
    }
    return all((directory / name).is_file() for name in file_names) and all(
        sum(1 for _ in (directory / name).glob("*")) >= min_count
        for name, min_count in min_file_counts.items()
    )


def get_relative_path(directory: Path, path: Path) -> str:
    """Return `path` relative to `directory`, which stays valid if both are moved together."""
    try:
        return Path(os.path.relpath(path.resolve(), directory.resolve())).as_posix()
    except ValueError:  # another drive, on Windows
        return path.resolve().as_posix()


def _iter_directory_names(source: Input) -> Iterator[str]:
    label = os.fsencode(source.label)[:_MAX_LABEL_BYTES].decode(errors="ignore").strip(". ")
    label = label or "input"
    if source.path.suffix and source.kind in ("video", "image") and label == source.path.stem:
        yield label
        label = f"{label}-{source.path.suffix[1:]}"
    yield from iter_numbered_names(label)


def _is_available(directory: Path, source: Input, fingerprint: str) -> bool:
    """Return whether `directory` is unused, or contains unmodified results of `source`."""
    if not os.path.lexists(directory):
        return True
    # A run that was killed before it wrote run.json leaves only these files.
    if directory.is_dir() and all(
        path.name.startswith((_LOCK_NAME, f".{RUN_NAME}")) for path in directory.iterdir()
    ):
        return True
    if not is_result_directory(directory):
        return False
    try:
        run_mtime, run = (directory / RUN_NAME).stat().st_mtime_ns, read_run(directory)
    except InputError:
        return False
    relative_path = get_relative_path(directory, source.path)
    if (run.input.fingerprint, run.input.path) != (fingerprint, relative_path):
        return False
    paths = (path for path in _iter_result_files(directory, source) if path.exists())
    return run.cause == UNFINISHED_CAUSE or all(
        path.stat().st_mtime_ns <= run_mtime for path in paths
    )


def _iter_result_files(directory: Path, source: Input) -> Iterator[Path]:
    for name in (FRAMES_NAME, OVERLAY_VIDEO, FINDINGS_NAME, FINDINGS_TABLE):
        yield directory / name
    stems = set(make_image_stems([image.name for image in source.images]))
    for name in IMAGE_SUBDIRECTORIES:
        for path in (directory / name).glob("*"):
            is_numbered = path.stem.isdecimal() and (name == FINDINGS_DIRECTORY or not stems)
            if (path.stem in stems or is_numbered) and path.suffix in (".png", ".jpg"):
                yield path
