"""A result directory loaded with its review, and its input decoded again for frame images."""

from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from polypsight.core.errors import InputError
from polypsight.core.frame import FrameStatus
from polypsight.core.geometry import ImageArray, Size, resize_antialiased
from polypsight.core.polyp import Polyp
from polypsight.core.result import OUTLINE_COLOUR, FrameResult, draw_notice, redact_image
from polypsight.formats.decisions import Review, apply_decisions, read_decisions
from polypsight.formats.inputs import Input, find_inputs
from polypsight.formats.result_directory import ResultDirectory
from polypsight.media.frame_reader import FrameReader

_DEFAULT_FPS = 25


class Recording:
    """The frame index, findings and review of `results`, held in memory.

    Frame images are read only from an input whose fingerprint matches the analysed one.
    """

    def __init__(self, results: ResultDirectory) -> None:
        self.results = results
        self.id, self.directory, self.run = results.id, results.path, results.run
        self.index = results.build_index()
        self.originals = {finding.track: finding for finding in results.read_findings()}
        self.review = self.read_review()

    def read_review(self) -> Review:
        """Apply the decisions that are on disk now to the loaded results."""
        decisions, fingerprint = read_decisions(self.directory), self.run.input.fingerprint
        return apply_decisions(
            decisions, self.index.detections, self.originals.values(), fingerprint, len(self.index)
        )

    @property
    def is_moving(self) -> bool:
        """Whether its frames are consecutive in time."""
        return self.run.input.kind not in ("image", "stills")

    @cached_property
    def size(self) -> Size | None:
        """The width and height of the first readable frame; None if there is none."""
        sizes = (self.index.read_result(frame).size for frame in range(len(self.index)))
        return next(filter(None, sizes), None)

    @cached_property
    def times(self) -> list[float]:
        """Each frame's time in seconds, assuming `_DEFAULT_FPS` for frames without one."""
        times = enumerate(self.index.times)
        return [frame / _DEFAULT_FPS if time is None else time for frame, time in times]

    @cached_property
    def procedures(self) -> list[range]:
        """Each procedure's frame indices."""
        starts = sorted({0, *self.index.procedure_starts})
        return list(map(range, starts, [*starts[1:], len(self.index)], strict=True))

    def expand_range(self, first: int, last: int, seconds: float) -> range:
        """Return frames `first` to `last` with a margin of `seconds`, within their procedure."""
        bounds = next(frames for frames in self.procedures if first in frames)
        times, margin = self.times, seconds + 1e-6
        start = bisect_left(times, times[first] - margin, bounds.start, bounds.stop)
        return range(start, bisect_right(times, times[last] + margin, start, bounds.stop))

    @cached_property
    def source(self) -> Input:
        """The cached result of `find_source`."""
        return self.find_source()

    def find_source(self) -> Input:
        """Return the input. Raise `InputError` if it has moved or changed, or was live."""
        if not self.run.input.path:
            raise InputError(f"{self.directory}: a live source leaves no recording to read again")
        path = self.results.input_path.resolve()
        if not path.exists():
            raise InputError(f"{path}: no longer there; restore it, or run predict on it again")
        for source in self._iter_candidate_inputs(path):
            if source.compute_fingerprint() == self.run.input.fingerprint:
                return source
        raise InputError(f"{path}: not the same as when it was analysed; run predict again")

    def iter_results_with_images(self, frames: Iterable[int]) -> Generator[FrameResult]:
        """Yield the results of `frames`, with `picture` if readable. Ascending order is fastest."""
        source, is_complete = self.source, self.run.status == "complete"
        with closing(FrameReader(source.images or source.path, self.times, is_complete)) as reader:
            for result in map(self.index.read_result, frames):
                if result.size is not None:
                    result.picture = reader.read_frame_image(result.frame)
                    if result.picture is None or result.picture.size != result.size:
                        message = f"frame {result.frame} cannot be read again"
                        raise InputError(f"{self.source.path}: {message}")
                yield result

    def _iter_candidate_inputs(self, path: Path) -> Iterator[Input]:
        """Yield the inputs that `path` may have denoted when it was analysed."""
        source = Input(path, self.run.input.kind, "")
        if source.kind in ("video", "image"):
            yield replace(source, images=(path,) if source.kind == "image" else ())
            return
        # The indexed names exclude images added since, but are incomplete for a partial run.
        yield replace(source, images=tuple(path / Path(name).name for name in self.index.names))
        yield from (current for current in find_inputs(path)[:1] if isinstance(current, Input))


def iter_unusable_ranges(recording: Recording) -> Iterator[tuple[str, int, int]]:
    """Yield the reason, first frame and last frame of each unusable range of `recording`."""
    for kind, ranges in recording.index.ranges.items():
        if kind != "held":
            yield from ((kind.replace("_", " "), first, last) for first, last in ranges)


def draw_outlined_view(result: FrameResult, polyps: Sequence[Polyp]) -> ImageArray:
    """Return the field of view with `polyps` outlined. It has no labels, which a review changes."""
    assert result.picture is not None and result.view is not None
    canvas = redact_image(result.picture, result.view)
    width = max(2, round(min(result.view.box[2:]) / 220))
    for colour, thickness in (((0, 0, 0), width + 2), (OUTLINE_COLOUR, width)):
        cv2.polylines(canvas, [p.polygon for p in polyps], True, colour, thickness, cv2.LINE_AA)
    image = np.ascontiguousarray(canvas[result.view.box.slices])
    if result.status != FrameStatus.OK:
        draw_notice(image, result.status.replace("_", " "))
    return image


def downscale_image(image: ImageArray, max_size: int) -> ImageArray:
    """Return `image` with its aspect ratio kept and no edge longer than `max_size` pixels."""
    height, width = image.shape[:2]
    scale = min(1, max_size / max(height, width))
    return resize_antialiased(image, (max(1, round(width * scale)), max(1, round(height * scale))))
