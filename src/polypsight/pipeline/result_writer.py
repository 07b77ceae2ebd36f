"""Write one input's result directory. Sinks render on any thread, and write in frame order."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from polypsight.core.errors import OutputError, format_error
from polypsight.core.frame import FrameStatus
from polypsight.core.geometry import ImageArray
from polypsight.core.polyp import rasterise_polyps
from polypsight.core.result import FrameResult, draw_notice
from polypsight.core.version import VERSION
from polypsight.formats.documents import write_document
from polypsight.formats.inputs import Input, Settings
from polypsight.formats.results import (
    FRAMES_NAME,
    MASKS_DIRECTORY,
    OVERLAY_DIRECTORY,
    OVERLAY_VIDEO,
    PROBABILITIES_DIRECTORY,
    RUN_NAME,
    Counts,
    InputRecord,
    ModelRecord,
    Run,
    format_frame_stem,
    get_finding_image_path,
    make_image_stems,
    serialise_frame,
    write_findings,
)
from polypsight.media.filesystem import sync_file
from polypsight.media.images import encode_image, write_image
from polypsight.pipeline.checkpoint import CHECKPOINT_NAME, write_checkpoint
from polypsight.pipeline.output_directories import UNFINISHED_CAUSE, get_relative_path
from polypsight.tracking.findings import FindingAggregator

_MAX_PENDING_IMAGES = 3  # best frames kept in memory in case a better one follows
_DrawFunction = Callable[[FrameResult], ImageArray]


@dataclass
class Outcome:
    """The summary of one input's run."""

    path: Path
    folder: Path | None = None  # the result directory
    counts: Counts = field(default_factory=Counts)
    problems: list[str] = field(default_factory=list)  # error messages: a file and a cause each
    seconds: float = 0.0
    kept: int = 0  # the number of frames reused from a previous run

    @property
    def is_complete(self) -> bool:
        """Whether the whole input was processed without errors."""
        return not self.problems


@contextmanager
def convert_write_errors(output_directory: Path) -> Iterator[None]:
    """Convert an `OSError`, such as a full disk or a denied permission, to `OutputError`."""
    try:
        yield
    except OSError as error:
        message = f"{output_directory}: cannot write results: {format_error(error)}"
        raise OutputError(message) from error


class ResultWriter:
    """Passes results to the sinks. `run.json` says `partial` until `finish`, in case of a kill."""

    def __init__(
        self,
        directory: Path,
        source: Input,
        fingerprint: str,
        model: ModelRecord,
        settings: Settings,
    ) -> None:
        self.directory, self.source, self.settings = directory, source, settings
        is_file = source.kind != "live"
        self.run = Run(
            software=f"polypsight {VERSION}",
            status="partial",
            cause=UNFINISHED_CAUSE,
            input=InputRecord(
                name=source.path.resolve().name if is_file else source.label,
                path=get_relative_path(directory, source.path) if is_file else "",
                kind=source.kind,
                fingerprint=fingerprint,
            ),
            model=model,
            settings=asdict(settings),
        )
        self._sinks: list[Sink] = []

    @contextmanager
    def open_sinks(self, threads: int, resumed_frame_count: int = 0) -> Iterator[None]:
        """Open the files to append after `resumed_frame_count` frames; close them on any exit."""
        if not resumed_frame_count:
            write_document(self.directory / RUN_NAME, self.run)
        with ExitStack() as stack:
            sinks = self._create_sinks(threads)
            self._sinks = [stack.enter_context(closing(sink)) for sink in sinks]
            yield

    def replay_result(self, result: FrameResult) -> None:
        """Restore the state for a `result` that a previous run wrote."""
        self.run.counts.add(result)
        for sink in self._sinks:
            sink.replay_result(result)

    def render(self, result: FrameResult) -> tuple[FrameResult, list[Any]]:
        """Return the arguments of `write` for `result`. This is the slow, thread-safe step."""
        return result, [sink.render_result(result) for sink in self._sinks]

    def write(self, result: FrameResult, payloads: list[Any]) -> None:
        """Write `result`, with one payload for each sink. Call it in frame order."""
        self.run.counts.add(result)
        for sink, payload in zip(self._sinks, payloads, strict=True):
            sink.write(result, payload)

    def flush(self) -> None:
        """Flush every sink, and update `run.json`."""
        for sink in self._sinks:
            sink.flush()
        write_document(self.directory / RUN_NAME, self.run)

    def save_checkpoint(self, checkpoint_bytes: bytes) -> None:
        """Flush the results, and then write the checkpoint that refers to them."""
        self.flush()
        write_checkpoint(self.directory, checkpoint_bytes)

    def finish(self, cause: str | None) -> None:
        """Record the run as complete or, if there is a `cause`, as partial."""
        self.run.status, self.run.cause = "partial" if cause else "complete", cause
        write_document(self.directory / RUN_NAME, self.run)
        (self.directory / CHECKPOINT_NAME).unlink(missing_ok=True)

    def _create_sinks(self, threads: int) -> Iterator[Sink]:
        directory, settings = self.directory, self.settings
        yield FrameRecordSink(directory / FRAMES_NAME)
        if settings.temporal and self.source.is_moving:
            yield FindingSink(directory, self.run.counts)
        stems = make_image_stems([image.name for image in self.source.images])
        get_stem = stems.__getitem__ if stems else format_frame_stem
        if settings.masks:
            yield ImageSink(directory / MASKS_DIRECTORY, ".png", get_stem, _draw_mask)
        if settings.probabilities:
            draw_map = FrameResult.probability_map
            yield ImageSink(directory / PROBABILITIES_DIRECTORY, ".png", get_stem, draw_map)
        if settings.overlay:
            draw_overlay = partial(FrameResult.draw, whole_screen=settings.whole_screen)
            if stems:
                yield ImageSink(directory / OVERLAY_DIRECTORY, ".jpg", get_stem, draw_overlay)
            else:
                yield VideoSink(directory / OVERLAY_VIDEO, draw_overlay, threads)


def _draw_mask(result: FrameResult) -> ImageArray:
    assert result.size is not None
    return rasterise_polyps(result.polyps, result.size)


class Sink:
    """One output of a run."""

    def render_result(self, result: FrameResult) -> Any:
        """Return the payload for `write`. It must not depend on other frames."""

    def write(self, result: FrameResult, payload: Any) -> None:
        """Write the next frame's `result` and `payload`."""

    def replay_result(self, result: FrameResult) -> None:
        """Restore the state for a `result` of a previous run, which has no probability map."""

    def flush(self) -> None:
        """Write buffered data to disk, as far as the format allows."""

    def close(self) -> None:
        self.flush()


class FrameRecordSink(Sink):
    """Writes `frames.jsonl`."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a", encoding="ascii", newline="\n")

    def render_result(self, result: FrameResult) -> str:
        return serialise_frame(result)

    def write(self, result: FrameResult, payload: str) -> None:
        self._file.write(payload)

    def flush(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            self.flush()


class FindingSink(Sink):
    """Writes `findings.json`, `findings.csv` and an image of each finding's best frame."""

    def __init__(self, directory: Path, counts: Counts) -> None:
        self._directory, self._counts, self._log = directory, counts, FindingAggregator()
        self._pending: dict[int, FrameResult] = {}  # the unsaved best frame of each track
        self._is_dirty = True

    def write(self, result: FrameResult, payload: None) -> None:
        self._log.add(result)
        self._is_dirty |= bool(result.polyps)
        for polyp in result.polyps:
            if polyp.track and self._log.findings[polyp.track].best_frame == result.frame:
                self._pending[polyp.track] = result
        if len(self._pending) > _MAX_PENDING_IMAGES:
            self._save_image(min(self._pending, key=lambda track: self._pending[track].frame))

    def replay_result(self, result: FrameResult) -> None:
        self.write(result, None)

    def flush(self) -> None:
        for track in list(self._pending):
            self._save_image(track)
        # With no processed frame, an empty list would be misread as "no polyp".
        if self._is_dirty and self._counts.frames:
            self._counts.findings, self._is_dirty = len(self._log.findings), False
            write_findings(self._directory, self._log.findings.values())

    def _save_image(self, track: int) -> None:
        result = self._pending.pop(track)
        assert result.view is not None
        polyps = tuple(polyp for polyp in result.polyps if polyp.track == track)
        path = self._directory / get_finding_image_path(track)
        path.parent.mkdir(exist_ok=True)
        write_image(path, replace(result, polyps=polyps).draw()[result.view.box.slices])
        sync_file(path)


class ImageSink(Sink):
    """Writes an image for each readable frame. A blank for the others would mean "no polyp"."""

    def __init__(
        self, directory: Path, suffix: str, get_stem: Callable[[int], str], draw: _DrawFunction
    ) -> None:
        self._directory, self._suffix = directory, suffix
        self._get_stem, self._draw = get_stem, draw
        self._unsynced_paths: list[Path] = []
        directory.mkdir(exist_ok=True)

    def render_result(self, result: FrameResult) -> bytes | None:
        return None if result.picture is None else encode_image(self._draw(result), self._suffix)

    def write(self, result: FrameResult, payload: bytes | None) -> None:
        if payload is not None:
            path = self._directory / (self._get_stem(result.frame) + self._suffix)
            self._unsynced_paths.append(path)
            path.write_bytes(payload)

    def flush(self) -> None:
        while self._unsynced_paths:
            sync_file(self._unsynced_paths.pop())


class VideoSink(Sink):
    """Writes `overlay.mp4`. An unreadable frame becomes a notice with the same timestamp."""

    def __init__(self, path: Path, draw: _DrawFunction, threads: int) -> None:
        from polypsight.media.video_writer import VideoWriter  # FFmpeg is slow to import

        self._path, self._writer, self._draw = path, VideoWriter(path, threads), draw
        self._frame_shape: tuple[int, ...] | None = None
        self._unreadable_times: list[float] = []  # buffered until the frame shape is known

    def render_result(self, result: FrameResult) -> ImageArray | None:
        return None if result.picture is None else self._draw(result)

    def write(self, result: FrameResult, payload: ImageArray | None) -> None:
        if payload is not None:
            self._frame_shape = payload.shape
        elif result.status != FrameStatus.DROPPED:
            self._unreadable_times.append(result.time or 0)
        if self._unreadable_times and self._frame_shape:
            notice = np.zeros(self._frame_shape, np.uint8)
            draw_notice(notice, "unreadable")
            while self._unreadable_times:
                self._writer.write(notice, self._unreadable_times.pop(0))
        if payload is not None:
            self._writer.write(payload, result.time or 0)

    def replay_result(self, result: FrameResult) -> None:
        self.write(result, self.render_result(result))  # an unclosed MP4 cannot be appended to

    def close(self) -> None:
        self._writer.close()
        if self._frame_shape:
            sync_file(self._path)
