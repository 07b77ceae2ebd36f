"""The path of a frame: decoding, field of view, model, smoothing, post-processing and tracking."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import cv2

from polypsight.core.errors import InputError
from polypsight.core.execution import batch_by_weight, map_in_order
from polypsight.core.frame import Frame, FrameStatus, ModelOutput, Quality
from polypsight.core.image import RgbImage
from polypsight.core.result import FrameResult
from polypsight.field_of_view.detection import (
    FieldOfViewState,
    detect_field_of_view,
    stabilise_field_of_view,
)
from polypsight.field_of_view.quality import assess_quality
from polypsight.formats.inputs import Input
from polypsight.inference.model import Model
from polypsight.inference.postprocessing import Detections, extract_detections
from polypsight.media.images import read_image
from polypsight.pipeline.checkpoint import Checkpoint
from polypsight.tracking.settings import TrackingSettings
from polypsight.tracking.smoothing import SmoothedFrame, Smoother
from polypsight.tracking.tracker import Tracker, TrackerOutput

# These two limits bound the memory of the frames that are queued for a GPU.
_MAX_BATCH_PIXELS = 32 * 1920 * 1080
_MAX_BATCH_WORKERS = 3


@dataclass
class _FrameData:
    """A frame and the output of each stage so far. An unreadable frame has no outputs."""

    frame: Frame
    # The first two stages run ahead of the results, so each frame carries its checkpoint states.
    view_state: FieldOfViewState | None
    model_state: Any = None
    output: ModelOutput | None = None
    quality: Quality = Quality.NOT_ENDOSCOPY
    clarity: float = 0.0
    smoothed: SmoothedFrame | None = None
    detections: Detections | None = None
    tracked: TrackerOutput | None = None


class FrameProcessor:
    """Processes one video, sequence or stream, from the checkpoint `start` if it is given.

    If not `temporal`, every frame is an independent still.
    """

    def __init__(
        self, model: Model, threshold: float, temporal: bool, start: Checkpoint | None = None
    ) -> None:
        self.model, self.threshold, self.temporal = model, threshold, temporal
        self.checkpoint = start = start or Checkpoint()  # the state after the latest result
        settings = TrackingSettings(temporal_smoothing=model.card.steady and not model.card.boxes)
        self.smoother = Smoother(settings, start.smoother) if temporal else None
        self.tracker = Tracker(threshold, settings, start.tracker) if temporal else None
        self._view_state, self._model_state = start.view, start.model
        self._is_recurrent = temporal and model.has_memory
        self._postprocessing = model.postprocessing

    def process_frames(self, frames: Iterable[Frame], workers: int = 1) -> Iterator[FrameResult]:
        """Yield the result for each of `frames`, which does not depend on `workers`.

        The stages are lazy iterators. The model runs ahead on `workers` threads unless it is
        recurrent, and so does the CRF for stills. The other stages advance one frame at a time.
        """
        if self._is_recurrent:
            workers = 1
        elif self.model.batch_size > 1:
            workers = min(workers, _MAX_BATCH_WORKERS)
        crf_workers = workers if self._postprocessing.crf and not self.temporal else 1

        located = map(self._update_field_of_view, frames)
        batches = batch_by_weight(located, self._get_batch_fraction)
        predicted = chain.from_iterable(map_in_order(self._run_model, batches, workers))
        smoothed = map(self._smooth_probability, predicted)
        detected = map_in_order(self._extract_detections, smoothed, crf_workers)
        tracked = map(self._track_detections, detected)
        for data in tracked:
            self.checkpoint = self._create_checkpoint(data)
            yield self._create_result(data)

    def process_frame(self, frame: Frame) -> FrameResult:
        """Return the result for the next `frame`, on the caller's thread."""
        (result,) = self.process_frames([frame])
        return result

    def new_procedure(self) -> None:
        """Start a procedure, so that no later detection joins an earlier finding."""
        self._model_state = None
        if self.smoother and self.tracker and self.tracker.end_procedure():
            self.smoother.reset_average()

    def _update_field_of_view(self, frame: Frame) -> _FrameData:
        """Set a video frame's stabilised `view`. A still's is stateless, so a worker detects it."""
        if self.temporal and frame.picture is not None:
            view, self._view_state = stabilise_field_of_view(self._view_state, frame.picture)
            frame = replace(frame, view=view)
        return _FrameData(frame, self._view_state)

    def _get_batch_fraction(self, data: _FrameData) -> float:
        width, height = data.frame.picture.size if data.frame.picture else (0, 0)
        return max(1 / self.model.batch_size, width * height / _MAX_BATCH_PIXELS)

    def _run_model(self, batch: list[_FrameData]) -> list[_FrameData]:
        readable = [data for data in batch if data.frame.picture is not None]
        frames = [_detect_missing_view(data.frame) for data in readable]
        if not frames:
            outputs = []
        elif self._is_recurrent:
            (frame,) = frames
            output, self._model_state = self.model.predict(frame, self._model_state)
            outputs = [output]
        else:
            outputs = self.model.predict_batch(frames)
        for data, frame, output in zip(readable, frames, outputs, strict=True):
            data.frame, data.output = frame, output
            if output.is_endoscopy:
                data.quality, data.clarity = assess_quality(output.grey)
        batch[-1].model_state = self._model_state  # a recurrent model's batch is one frame
        return batch

    def _smooth_probability(self, data: _FrameData) -> _FrameData:
        if self.smoother and self.tracker and data.output:
            data.smoothed = self.smoother.update(
                data.output, data.frame.time, data.clarity, needs_flow=self.tracker.has_tracks
            )
        return data

    def _extract_detections(self, data: _FrameData) -> _FrameData:
        if output := data.output:
            probability = (data.smoothed or output).probability
            if output.is_endoscopy:
                data.detections = extract_detections(probability, output, self._postprocessing)
            else:
                data.detections = Detections((), probability * 0)
        return data

    def _track_detections(self, data: _FrameData) -> _FrameData:
        """Update the tracker; for a still, only apply the threshold."""
        if data.output and data.detections:
            candidates = data.detections.candidates
            if self.tracker and data.smoothed:
                data.tracked = self.tracker.update(
                    candidates, data.output, data.smoothed, data.clarity
                )
            else:
                polyps = tuple(polyp for polyp in candidates if polyp.score >= self.threshold)
                rest = (replace(polyp, reason="low_score") for polyp in candidates[len(polyps) :])
                data.tracked = TrackerOutput(polyps, tuple(rest))
        return data

    def _create_checkpoint(self, data: _FrameData) -> Checkpoint:
        checkpoint = Checkpoint(data.frame.index + 1, data.view_state, data.model_state)
        if self.smoother and self.tracker:
            checkpoint.smoother, checkpoint.tracker = self.smoother.state, self.tracker.state
        return checkpoint

    def _create_result(self, data: _FrameData) -> FrameResult:
        frame, output = data.frame, data.output
        result = FrameResult(frame.index, frame.name, frame.time, frame.status, cause=frame.cause)
        if self.tracker:
            result.procedure = self.tracker.state.procedure
        if output is None:
            return result
        assert frame.picture and frame.view and data.detections and data.tracked
        result.polyps, result.candidates, result.alerts = data.tracked
        result.probability = cv2.convertScaleAbs(data.detections.probability, alpha=255), output.box
        result.size, result.view, result.picture = frame.picture.size, frame.view, frame.picture
        result.quality, result.clarity = data.quality, data.clarity
        if not output.is_endoscopy:  # an empty outline redacts the frame, which may show faces
            result.view = replace(frame.view, outline=frame.view.outline[:0])
            if frame.status == FrameStatus.OK:
                result.status = FrameStatus.NOT_ENDOSCOPY
        return result


def _detect_missing_view(frame: Frame) -> Frame:
    if frame.picture is None or frame.view is not None:
        return frame
    return replace(frame, view=detect_field_of_view(frame.picture))


def read_input(
    source: Input, threads: int, rate: float | None = None, first_image: int = 0
) -> Generator[Frame]:
    """Yield the frames of `source`. An image that fails to decode is an `unreadable` frame.

    `rate` is a sequence's frames per second, and `first_image` the index of the first image read.
    """
    if source.kind == "video":
        from polypsight.media.frame_reader import (
            read_video,  # FFmpeg is slow to import for one image
        )

        return read_video(source.path, threads)
    read_frame = partial(_read_image_frame, rate=rate if source.kind == "sequence" else None)
    paths = source.images[first_image:]
    return map_in_order(read_frame, enumerate(paths, first_image), min(threads, len(paths)))


def _read_image_frame(indexed_path: tuple[int, Path], rate: float | None) -> Frame:
    index, path = indexed_path
    time = round(index / rate, 6) if rate else None
    try:
        return Frame(index, RgbImage(read_image(path)), path.name, time)
    except InputError as error:
        message = str(error).removeprefix(f"{path}: ")
        return Frame(index, None, path.name, time, FrameStatus.UNREADABLE, message)
