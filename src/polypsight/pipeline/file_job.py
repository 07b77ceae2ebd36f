"""Process one input on disk into its result directory, resuming from any checkpoint."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from polypsight.core.errors import InputError
from polypsight.core.execution import Progress, map_in_order
from polypsight.core.frame import FrameStatus
from polypsight.core.result import FrameResult
from polypsight.formats.inputs import Input, Settings
from polypsight.formats.results import ModelRecord, Run, read_frames, read_run, truncate_frames
from polypsight.inference.model import Model
from polypsight.pipeline.checkpoint import Checkpoint, read_checkpoint
from polypsight.pipeline.frame_processor import FrameProcessor, read_input
from polypsight.pipeline.output_directories import (
    UNFINISHED_CAUSE,
    clear_results,
    has_expected_files,
    lock_result_directory,
)
from polypsight.pipeline.result_writer import Outcome, ResultWriter, convert_write_errors

CHECKPOINT_INTERVAL = 5.0  # seconds


@dataclass(frozen=True)
class FileJob:
    """A model and settings to apply to inputs on disk."""

    model: Model
    model_directory: Path
    model_record: ModelRecord
    output_directory: Path
    settings: Settings
    threads: int

    def process_input(self, source: Input, progress: Progress) -> Outcome:
        """Write the results of `source`. Input errors are returned in the outcome, not raised."""
        start_time, fingerprint = time.perf_counter(), source.compute_fingerprint()
        with (
            convert_write_errors(self.output_directory),
            lock_result_directory(
                self.output_directory, source, fingerprint, progress
            ) as directory,
        ):
            writer = ResultWriter(directory, source, fingerprint, self.model_record, self.settings)
            previous = _read_matching_run(writer)
            if previous and previous.status == "complete":
                return Outcome(source.path, directory, previous.counts, kept=previous.counts.frames)
            is_resumable = previous and previous.cause == UNFINISHED_CAUSE
            checkpoint = read_checkpoint(directory) if is_resumable else None
            if not (checkpoint and truncate_frames(directory, checkpoint.frame_count)):
                checkpoint = None
                clear_results(directory, source)
            resumed_count = checkpoint.frame_count if checkpoint else 0
            outcome = Outcome(source.path, directory, writer.run.counts, kept=resumed_count)
            try:
                self._process_frames(writer, checkpoint, outcome, progress)
            except InputError as error:
                outcome.problems.append(str(error))
                writer.finish(str(error).removeprefix(f"{source.path}: "))
            else:
                cause = f"{len(outcome.problems)} of {len(source.images)} images could not be read"
                writer.finish(cause if outcome.problems else None)
        outcome.seconds = time.perf_counter() - start_time
        return outcome

    def _process_frames(
        self,
        writer: ResultWriter,
        checkpoint: Checkpoint | None,
        outcome: Outcome,
        progress: Progress,
    ) -> None:
        settings, source, resumed_count = self.settings, writer.source, outcome.kept
        model_threads = 1 if source.kind == "image" else self.threads
        # Rendering only text costs less than passing it between threads.
        render_threads = model_threads if settings.writes_pictures else 1
        is_temporal = settings.temporal and source.is_moving
        processor = FrameProcessor(self.model, self.model_record.threshold, is_temporal, checkpoint)
        first_image = 0 if source.is_moving else resumed_count
        frames = read_input(source, self.threads, settings.rate, first_image)

        def report_result(result: FrameResult) -> None:
            if source.images and result.status == FrameStatus.UNREADABLE:
                outcome.problems.append(f"{source.images[result.frame]}: {result.cause}")
            progress.advance()

        with writer.open_sinks(self.threads, resumed_count), closing(frames):
            # The first call starts a worker's watchdog, before the decoder can hang.
            progress.start(name := source.path.resolve().name, 1)
            progress.start(name, _estimate_frame_count(source))
            # Decoding from the start, without seeking, reproduces any decoder errors exactly.
            for result in islice(read_frames(writer.directory), resumed_count):
                if source.is_moving and (frame := next(frames, None)):
                    result.picture = frame.picture
                writer.replay_result(result)
                report_result(result)
            # The processor runs ahead of the writer, so a checkpoint waits for its frame.
            pending: dict[int, bytes] = {}
            results = _collect_checkpoints(
                processor, processor.process_frames(frames, model_threads), pending
            )
            for result, payloads in map_in_order(writer.render, results, render_threads):
                writer.write(result, payloads)
                if result.frame in pending:
                    writer.save_checkpoint(pending.pop(result.frame))
                report_result(result)


def _read_matching_run(writer: ResultWriter) -> Run | None:
    """Return the stored run if intact and of the same input, model, settings and version."""
    with suppress(InputError):
        previous, ignored = read_run(writer.directory), {"status", "cause", "counts"}
        is_same = previous.model_dump(exclude=ignored) == writer.run.model_dump(exclude=ignored)
        if is_same and has_expected_files(writer.directory, previous, writer.source):
            return previous
    return None


def _collect_checkpoints(
    processor: FrameProcessor, results: Iterator[FrameResult], pending: dict[int, bytes]
) -> Iterator[FrameResult]:
    """Yield `results`, periodically adding a checkpoint to `pending` under its frame index."""
    deadline = time.monotonic() + CHECKPOINT_INTERVAL
    for result in results:
        if time.monotonic() >= deadline:
            pending[result.frame] = processor.checkpoint.to_bytes()
            deadline = time.monotonic() + CHECKPOINT_INTERVAL
        yield result


def _estimate_frame_count(source: Input) -> int | None:
    if source.kind != "video":
        return len(source.images)
    from polypsight.media.frame_reader import estimate_frame_count  # FFmpeg is slow to import

    return estimate_frame_count(source.path)
