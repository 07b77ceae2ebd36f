"""Export a video clip of each finding, decoding the recording once for all clips."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path

from polypsight.core.geometry import ImageArray
from polypsight.core.result import FrameResult
from polypsight.exports.labels import ExportSource
from polypsight.formats.recording import draw_outlined_view
from polypsight.formats.study import FindingEntry
from polypsight.media.video_writer import VideoWriter

_MARGIN_SECONDS = 1.0  # included before and after each span
_MAX_LABEL_LENGTH = 40  # in a file name; each merge lengthens the label


def write_clips(output_directory: Path, sources: Iterable[ExportSource]) -> None:
    """Write `<id>_<finding>_<status>.mp4` for `sources`, omitting the gaps between spans."""
    for source in sources:
        entries = [entry for entry in source.exported_entries if _has_clip(source, entry)]
        skipped_count = len(source.exported_entries) - len(entries)
        source.skipped_counts["findings of single images, which make no clip"] += skipped_count
        if entries:
            _write_source_clips(output_directory, source, entries)


def _has_clip(source: ExportSource, entry: FindingEntry) -> bool:
    return source.is_moving and (entry.finding is None or bool(entry.finding.tracks))


class _ClipWriter:
    """One finding's clip. The encoder is open only from its first frame to its last."""

    def __init__(
        self, path: Path, entry: FindingEntry, frames: list[int], times: list[float]
    ) -> None:
        self._path, self._entry, self._last_frame = path, entry, frames[-1]
        self._polyp_indices = entry.get_polyp_indices()
        self._timestamps, timestamp = {frames[0]: 0.0}, 0.0
        for previous, frame in pairwise(frames):  # each frame keeps its original duration
            timestamp += times[previous + 1] - times[previous]
            self._timestamps[frame] = timestamp
        self._writer: VideoWriter | None = None

    def render_frame(self, result: FrameResult) -> ImageArray:
        indices = self._polyp_indices.get(result.frame)
        return draw_outlined_view(
            result, [] if indices is None else self._entry.select_polyps(result, indices)
        )

    def write_frame(self, frame: int, image: ImageArray | None) -> None:
        if image is not None:
            self._writer = self._writer or VideoWriter(self._path)
            self._writer.write(image, self._timestamps[frame])
        if frame == self._last_frame:
            self.close()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()


def _write_source_clips(
    output_directory: Path, source: ExportSource, entries: list[FindingEntry]
) -> None:
    recording = source.recording
    clips_by_frame: dict[int, list[_ClipWriter]] = defaultdict(list)

    def render_clips(result: FrameResult) -> dict[_ClipWriter, ImageArray]:
        return {clip: clip.render_frame(result) for clip in clips_by_frame[result.frame]}

    with ExitStack() as stack:
        for number, entry in enumerate(entries, 1):
            ranges = (
                recording.expand_range(span.first_frame, span.last_frame, _MARGIN_SECONDS)
                for span in entry.spans
            )
            frames = sorted(set[int]().union(*ranges))
            label = entry.label if len(entry.label) <= _MAX_LABEL_LENGTH else f"merged-{number}"
            path = output_directory / f"{source.id}_{label}_{entry.status}.mp4"
            clip = stack.enter_context(closing(_ClipWriter(path, entry, frames, recording.times)))
            for frame in frames:
                clips_by_frame[frame].append(clip)
        for result, images in source.render_frames(clips_by_frame, render_clips):
            for clip in clips_by_frame[result.frame]:
                clip.write_frame(result.frame, images[clip] if images else None)
    source.exported_counts["clips"] += len(entries)
