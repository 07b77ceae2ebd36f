"""The reviewed results of one input as labelled frames, which every export format consumes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polypsight.core.execution import Progress, count_usable_cpus, map_in_order
from polypsight.core.frame import FrameStatus
from polypsight.core.geometry import Box, ImageArray, Points
from polypsight.core.polyp import Polyp
from polypsight.core.result import FrameResult, redact_image
from polypsight.formats.decisions import Missed, Verdict
from polypsight.formats.recording import Recording
from polypsight.formats.results import make_image_stems
from polypsight.formats.study import FindingEntry, list_entries, sanitise_text
from polypsight.media.images import encode_image

_DRAWN_BOX_MARGIN_SECONDS = 1.0  # a polyp is assumed visible this long before and after its box
MODEL_LABELLED = "model-labelled"
# A label's provenance, by its finding's status. An accepted outline is still the model's.
LABEL_SOURCES = {"unreviewed": MODEL_LABELLED, "accepted": "accepted", "missed": "drawn"}


@dataclass(frozen=True)
class ExportOptions:
    images: bool = True
    reviewed_only: bool = False
    max_frames: int = 0  # per finding or polyp-free range; 0 for all
    use_names: bool = False
    is_alone: bool = False  # the export has one input, so original image names cannot collide


class Label(NamedTuple):
    """One exported polyp in one frame."""

    polyp: Polyp
    entry: FindingEntry
    track: int

    @property
    def source(self) -> str:
        return LABEL_SOURCES[self.entry.status]

    @property
    def points(self) -> Points:
        """Its (n, 2) polygon, padded to 3 points: readers reject fewer, or parse them as a box."""
        polygon = self.polyp.polygon
        return polygon if len(polygon) >= 3 else np.resize(polygon, (3, 2))


class ExportSource:
    """Selects the frames and labels of `recording` to export, and counts them."""

    def __init__(self, recording: Recording, options: ExportOptions, progress: Progress) -> None:
        self.recording, self.options, self.progress = recording, options, progress
        self.id, self.review, self.is_moving = recording.id, recording.review, recording.is_moving
        self.frame_count = len(recording.index)
        self.entries = list_entries(self.review.findings, self.review.missed)
        self.exported_counts = Counter[str]()  # by item type
        self.skipped_counts = Counter[str]()  # by item type and reason

    @property
    def exported_entries(self) -> list[FindingEntry]:
        """The entries that are exported as polyps."""
        excluded = ("rejected", "unreviewed") if self.options.reviewed_only else ("rejected",)
        return [entry for entry in self.entries if entry.status not in excluded]

    @property
    def polyp_free_runs(self) -> list[list[int]]:
        """The runs of consecutive frames that a reviewer declared polyp-free."""
        groups = groupby(enumerate(sorted(self.review.polyp_free)), lambda pair: pair[1] - pair[0])
        return [[frame for _, frame in group] for _, group in groups]

    def format_stem(self, frame: int) -> str:
        """Return the stem of the files exported for `frame`."""
        if not (self.options.use_names and self.recording.index.names):
            return f"{self.id}_{frame:06d}"
        return ("" if self.options.is_alone else f"{self.id}_") + self._original_stems[frame]

    def format_image_name(self, result: FrameResult) -> str:
        """Return the exported image's file name, or the original's if the labels refer to that."""
        is_original = self.options.use_names and self.options.is_alone and not self.options.images
        if is_original and result.name:
            return sanitise_text(result.name)
        return f"{self.format_stem(result.frame)}.jpg"

    def render_frames[Rendered](
        self, frames: Collection[int], render: Callable[[FrameResult], Rendered]
    ) -> Iterator[tuple[FrameResult, Rendered | None]]:
        """Yield the results of `frames` in order, each with `render(result)` if it has an image."""

        def render_result(result: FrameResult) -> tuple[FrameResult, Rendered | None]:
            return result, render(result) if result.picture else None

        recording, indices = self.recording, sorted(frames)
        if self.options.images:
            results, worker_count = recording.iter_results_with_images(indices), count_usable_cpus()
        else:
            results, worker_count = (recording.index.read_result(frame) for frame in indices), 1
        self.progress.start(self.id, len(indices))
        with closing(results):
            for pair in map_in_order(render_result, results, worker_count):
                yield pair
                self.progress.advance()

    def iter_examples(self) -> Iterator[tuple[FrameResult, bytes | None]]:
        """Yield the labelled frames that are valid training examples, each with its JPEG."""
        pairs = self.render_frames(self.select_labelled_frames(), encode_redacted_jpeg)
        return ((result, jpeg) for result, jpeg in pairs if self.validate_frame(result))

    def select_sequence_frames(self) -> Collection[int]:
        """Return the frames that a video format must read: all of them, if it writes images."""
        return range(self.frame_count) if self.options.images else self._entries_by_frame.keys()

    def get_labels(self, result: FrameResult) -> list[Label]:
        """Return the exported polyps of `result`, with their boxes clipped to the frame."""
        if result.size is None:
            return []
        labels = []
        for entry, indices, track_ids in self._entries_by_frame.get(result.frame, ()):
            for polyp, track in zip(entry.select_polyps(result, indices), track_ids, strict=False):
                if (box := polyp.box.intersection(Box(0, 0, *result.size))).area:
                    labels.append(Label(replace(polyp, box=box), entry, track))
        return labels

    def select_labelled_frames(self) -> set[int]:
        """Return the frames that have labels or were declared polyp-free.

        Other frames are excluded, because training treats an unlabelled image as a negative.
        """
        excluded = find_unlabelled_polyp_frames(self.recording) & self._entries_by_frame.keys()
        self.skipped_counts["frames that probably show a polyp with no label"] += len(excluded)
        if self.options.reviewed_only:
            unreviewed = (entry for entry in self.entries if entry.status == "unreviewed")
            excluded |= {frame for entry in unreviewed for frame in entry.get_polyp_indices()}
        runs = [
            [frame for frame in entry.get_polyp_indices() if frame not in excluded]
            for entry in self.exported_entries
        ]
        if self.is_moving:
            runs += self.polyp_free_runs
        else:  # consecutive stills are independent, so none is dropped
            runs += [[frame] for frame in self.review.polyp_free]
        return {frame for run in runs for frame in self.subsample_frames(run)}

    def subsample_frames(self, frames: Sequence[int]) -> list[int]:
        """Return up to `options.max_frames` evenly spaced elements of `frames`."""
        size = min(self.options.max_frames or len(frames), len(frames))
        return [frames[(2 * index + 1) * len(frames) // (2 * size)] for index in range(size)]

    def validate_frame(self, result: FrameResult) -> bool:
        """Return whether `result` is a valid training example; if not, count it as skipped."""
        if result.status == FrameStatus.OK and result.view and len(result.view.outline):
            return True
        self.skipped_counts["frames that are damaged or show no endoscopy"] += 1
        return False

    def count_frame(self, labels: Sequence[Label]) -> None:
        """Add one frame and its `labels` to `exported_counts`."""
        self.exported_counts.update(["frames", *(f"{label.source} labels" for label in labels)])

    @cached_property
    def tracks(self) -> dict[FindingEntry, list[int]]:
        """Each exported entry's track ids: the model's, or new ones after a merge or split.

        A track has one shape per frame, so a merge that leaves two in a frame gives two tracks.
        """
        model_ids = [track_id for finding in self.review.findings for track_id in finding.tracks]
        new_ids, tracks = count(max(model_ids, default=0) + 1), {}
        for entry in self.exported_entries:
            track_count = max(1, *map(len, entry.get_polyp_indices().values()))
            is_unchanged = entry.finding and entry.finding.tracks and entry.label.isdecimal()
            track_ids = [int(entry.label)] if is_unchanged else []
            tracks[entry] = track_ids + [next(new_ids) for _ in range(track_count - len(track_ids))]
        return tracks

    @cached_property
    def _original_stems(self) -> list[str]:
        names = self.recording.index.names
        return make_image_stems([sanitise_text(Path(name).name) for name in names])

    @cached_property
    def _entries_by_frame(self) -> dict[int, list[tuple[FindingEntry, list[int], list[int]]]]:
        """Each frame's exported entries, with their polyp indices and track ids."""
        entries = defaultdict(list)
        for entry, track_ids in self.tracks.items():
            for frame, polyp_indices in entry.get_polyp_indices().items():
                entries[frame].append((entry, polyp_indices, track_ids))
        return entries


def redact_frame(result: FrameResult) -> ImageArray:
    """Return the image of `result`, black outside the field of view and uncropped."""
    assert result.picture is not None and result.view is not None
    return redact_image(result.picture, result.view)


def encode_redacted_jpeg(result: FrameResult) -> bytes:
    """Return `redact_frame(result)` as a JPEG."""
    return encode_image(redact_frame(result), ".jpg")


def find_unlabelled_polyp_frames(recording: Recording) -> set[int]:
    """Return the frame indices of gaps in a finding's spans, and of drawn boxes' neighbours."""
    review, frames = recording.review, set[int]()
    for finding in review.findings:
        if finding.status != "rejected":
            ranges = (range(span.first_frame, span.last_frame + 1) for span in finding.spans)
            detected_frames = {detection.frame for detection in finding.detections}
            frames |= set[int]().union(*ranges) - detected_frames
    drawn_frames = {missed.frame for missed in review.missed}
    for frame in drawn_frames if recording.is_moving else ():
        frames.update(recording.expand_range(frame, frame, _DRAWN_BOX_MARGIN_SECONDS))
    return frames - drawn_frames


def find_unmatched_polyp_frames(recording: Recording) -> set[int]:
    """Return the frame indices of confirmed polyps whose decisions no longer match the results."""
    frames = set()
    for decision in recording.review.unmatched:
        if isinstance(decision, Missed):
            frames.add(decision.frame)
        elif isinstance(decision, Verdict) and decision.status == "accepted":
            for first, last in decision.subject.spans:
                frames.update(range(max(first, 0), min(last, len(recording.index)) + 1))
    return frames
