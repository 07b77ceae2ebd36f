"""The Python API: a loaded model for images, videos, pushed frames and batches of files."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from copy import copy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, Self

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from polypsight.core.errors import (
    DamagedInputError,
    InputError,
    PolypsightError,
    format_unknown_name,
)
from polypsight.core.execution import Progress, count_usable_cpus
from polypsight.core.finding import Finding
from polypsight.core.frame import Frame, FrameStatus
from polypsight.core.geometry import check_frame_size
from polypsight.core.image import RgbImage
from polypsight.core.probability import shift_logit
from polypsight.core.result import FrameResult
from polypsight.formats.card import (
    STILL_MODEL,
    VIDEO_MODEL,
    compute_model_fingerprint,
    read_card,
    resolve_model_directory,
)
from polypsight.formats.inputs import Input, Settings, find_inputs, is_result_path
from polypsight.formats.results import ModelRecord
from polypsight.inference.loading import load_model, select_device
from polypsight.inference.model import CrfOption, Stages
from polypsight.media.filesystem import is_hidden_or_system, is_url
from polypsight.media.frame_reader import FrameReader, LazyImage
from polypsight.media.images import convert_array_to_rgb, convert_pil_to_rgb, read_image
from polypsight.pipeline.file_job import FileJob
from polypsight.pipeline.frame_processor import FrameProcessor, read_input
from polypsight.pipeline.result_writer import Outcome
from polypsight.tracking.findings import FindingAggregator

PathLike = str | os.PathLike[str]
ChannelOrder = Literal["rgb", "bgr"]
InMemoryImage = NDArray[Any] | PIL.Image.Image
_SENSITIVITY_RANGE = 6.0  # change of the threshold's logit between sensitivity 0 and 1
_THREADS_PER_WORKER = 2  # more would mostly wait for the GIL


class Detector:
    """A loaded `model`: the name of a shipped model, or a model directory.

    With no `model`, videos and streams use `fast`, which `card`, `threshold` and `record` then
    describe, and stills use `accurate`.
    `threads` limits the threads of each stage; with 1, all work runs on the caller's thread.
    Passing it also disables OpenCV's thread pool, which is process-wide.
    A `sensitivity` above 0.5 gives more true and more false positives.
    `tta` and `crf` enable or disable those stages, and `crf` may name a kernel; None uses the
    model card's default. `device` is `cpu`, `cuda`, or `auto` for a GPU if one can run the model.
    """

    def __init__(
        self,
        model: PathLike | None = None,
        threads: int | None = None,
        sensitivity: float = 0.5,
        *,
        tta: bool | None = None,
        crf: CrfOption = None,
        device: str = "auto",
    ) -> None:
        if not 0 <= sensitivity <= 1:
            raise PolypsightError(f"sensitivity must be from 0 to 1, not {sensitivity}")
        if threads is not None:
            if threads < 1:
                raise PolypsightError(f"threads must be 1 or more, not {threads}")
            cv2.setNumThreads(1)
        self.threads = threads or count_usable_cpus()
        self._load_still_detector = None
        if model is None:
            model = VIDEO_MODEL
            load = partial(Detector, STILL_MODEL, threads, sensitivity, device=device)
            self._load_still_detector = cache(load)
        self.folder = resolve_model_directory(model if isinstance(model, str) else Path(model))
        self.card = read_card(self.folder)
        self.device = select_device(device, self.folder)
        logit_offset = (0.5 - sensitivity) * _SENSITIVITY_RANGE
        self.threshold = round(shift_logit(self.card.threshold, logit_offset), 4)
        self.record = ModelRecord(
            name=self.card.name,
            fingerprint=compute_model_fingerprint(self.folder),
            threshold=self.threshold,
            outlines=not self.card.boxes,
            device=self.device,
        )
        # Latency is lowest with all threads on one frame; throughput, with one thread per frame.
        self._single_frame_model = load_model(self.folder, self.card, self.threads, self.device)
        self._batch_model = load_model(self.folder, self.card, 1, self.device, batched=True)
        self._set_stages(tta, crf)

    def __repr__(self) -> str:
        return f"Detector({self.card.name!r}, threads={self.threads}){self.stages.suffix}"

    @property
    def stages(self) -> Stages:
        """The TTA and CRF configuration."""
        return self._single_frame_model.stages

    def with_stages(self, tta: bool | None = None, crf: CrfOption = None) -> Self:
        """Return a copy with `tta` and `crf` changed, which shares the loaded network."""
        detector = copy(self)
        detector._set_stages(tta, crf)
        return detector

    def get_still_detector(self) -> Detector:
        """Return the detector for stills: this one, unless no model was named."""
        if self._load_still_detector is None:
            return self
        return self._load_still_detector().with_stages(self.stages.tta, self.stages.crf or False)

    def following(self, settings: Settings) -> tuple[Self, Settings]:
        """Return a detector with the stages of `settings`, and settings with no stage as None."""
        detector = self.with_stages(settings.tta, settings.crf)
        stages = detector.stages
        return detector, replace(settings, tta=stages.tta, crf=stages.crf or False)

    def __call__(self, image: PathLike | InMemoryImage, order: ChannelOrder = "rgb") -> FrameResult:
        """Detect polyps in one still: a file, a PIL image, or an array with channel `order`."""
        if isinstance(image, str | os.PathLike):
            frame = Frame(0, RgbImage(read_image(Path(image))), Path(image).name)
        else:
            frame = Frame(0, _copy_as_rgb_image(image, order))
        return self.get_still_detector().analysis(temporal=False).process_frame(frame)

    def video(self, path: PathLike, temporal: bool = True) -> Iterator[FrameResult]:
        """Yield a result for each frame of a video, or of a directory of numbered frames.

        `temporal` enables smoothing and tracking. If any frame was unreadable,
        `DamagedInputError` is raised after the last result.
        """
        return self._iter_results(_find_single_input(Path(path), sequence=True), temporal)

    def images(self, folder: PathLike) -> Iterator[FrameResult]:
        """Yield a result for each image in `folder`, as independent stills. Raises as `video`."""
        source = _find_single_input(Path(folder), sequence=False)
        return self.get_still_detector()._iter_results(source, temporal=False)

    def stream(self, order: ChannelOrder = "rgb", temporal: bool = True) -> Stream:
        """Return a `Stream` for frames with channel `order`. OpenCV captures are `"bgr"`."""
        self.warm_up()
        return Stream(partial(self.analysis, temporal), order)

    def analysis(self, temporal: bool) -> FrameProcessor:
        """Return a new frame processor for single frames, with tracking if `temporal`."""
        return FrameProcessor(self._single_frame_model, self.threshold, temporal)

    def warm_up(self) -> None:
        """Load the network now, so that loading does not delay the first live frame."""
        self.analysis(temporal=False).process_frame(
            Frame(0, RgbImage(np.zeros((64, 64, 3), np.uint8)))
        )

    def predict(
        self,
        inputs: PathLike | Iterable[PathLike],
        output: PathLike,
        settings: Settings | None = None,
        progress: Progress | None = None,
        ray: str | None = None,
    ) -> list[Outcome]:
        """Write a result directory for each input under `output`, as `polypsight predict` does.

        Input errors are returned in each outcome's `problems`. `ray` is a cluster's address.
        """
        paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        return list(
            self.outcomes(paths, output, settings or Settings(), progress or Progress(), ray)
        )

    def outcomes(
        self,
        inputs: Iterable[PathLike],
        output: PathLike,
        settings: Settings,
        progress: Progress,
        ray: str | None = None,
    ) -> Iterator[Outcome]:
        """Yield the outcomes of `predict` as they complete. A stream is read until it ends."""
        detector, settings = self.following(settings)
        names = [os.fspath(name) for name in inputs]
        addresses = [name for name in names if is_url(name)]
        paths = [Path(name) for name in names if name not in addresses]
        if paths or not addresses:
            yield from detector._process_paths(paths, Path(output), settings, progress, ray)
        for address in addresses:
            from polypsight.pipeline.live import Live  # FFmpeg is slow to import

            try:
                yield Live(detector, address, output, settings, reconnect=False).run()
            except InputError as error:
                yield Outcome(Path("stream"), problems=[str(error)])

    def _process_paths(
        self,
        paths: Sequence[Path],
        output_directory: Path,
        settings: Settings,
        progress: Progress,
        ray_address: str | None,
    ) -> Iterator[Outcome]:
        """Yield each input's outcome in order, from this process, local workers or Ray."""
        inputs = _collect_inputs(paths, settings.sequence, progress)
        video_count = sum(isinstance(item, Input) and item.kind == "video" for item in inputs)

        def create_job(source: Input, threads: int, directory: Path = output_directory) -> FileJob:
            detector = self if source.is_moving else self.get_still_detector()
            model = detector._batch_model
            return FileJob(model, detector.folder, detector.record, directory, settings, threads)

        # Workers are needed only if a decoder crash could affect another input.
        if not ray_address and (not video_count or len(inputs) == 1):
            for item in inputs:
                if isinstance(item, Input):
                    yield create_job(item, self.threads).process_input(item, progress)
                else:
                    yield item
            return
        from polypsight.pipeline.worker_pool import LocalPool, process_in_pool

        if ray_address:
            from polypsight.pipeline.ray_pool import RayPool

            threads = min(self.threads, _THREADS_PER_WORKER)
            pool = RayPool(ray_address, threads, use_gpu=self.device == "cuda")
            # Remote workers have another working directory.
            directory = output_directory.absolute()
            inputs = [item.to_absolute() if isinstance(item, Input) else item for item in inputs]
            create_remote_job = partial(create_job, threads=pool.threads, directory=directory)
            yield from process_in_pool(inputs, create_remote_job, pool, progress)
        else:
            worker_count = max(1, min(video_count, self.threads // _THREADS_PER_WORKER))
            create_local_job = partial(create_job, threads=self.threads // worker_count)
            yield from process_in_pool(inputs, create_local_job, LocalPool(worker_count), progress)

    def _set_stages(self, tta: bool | None, crf: CrfOption) -> None:
        stages = self.stages.apply_overrides(tta, crf)
        if stages.crf and self.card.boxes:
            raise PolypsightError(f"{self.card.name} gives boxes, and a CRF requires masks")
        self._single_frame_model = self._single_frame_model.with_stages(stages)
        self._batch_model = self._batch_model.with_stages(stages)

    def _iter_results(self, source: Input, temporal: bool) -> Iterator[FrameResult]:
        replay, first_error = FrameReader(source.images or source.path, threads=1), None
        processor = FrameProcessor(self._batch_model, self.threshold, temporal)
        with closing(read_input(source, self.threads)) as frames:
            for result in processor.process_frames(frames, self.threads):
                yield result
                if result.picture is not None:  # release the pixels, in case the result is kept
                    result.picture = LazyImage(replay, result.frame, result.picture.size)
                if source.images and result.status == FrameStatus.UNREADABLE:
                    first_error = first_error or f"{source.images[result.frame]}: {result.cause}"
        if first_error:
            raise DamagedInputError(first_error)


class Stream:
    """Processes frames pushed from the caller's capture loop. Create one with `Detector.stream`."""

    _first_time: float | None
    _last_time: float

    def __init__(self, create_processor: Callable[[], FrameProcessor], order: ChannelOrder) -> None:
        self._create_processor, self._order = create_processor, _parse_channel_order(order)
        self.reset()

    def push(self, image: InMemoryImage, time: float | None = None) -> FrameResult:
        """Process the next frame. `time` is in seconds on any monotonic clock.

        `image` is copied, so the caller may reuse its buffer.
        """
        rgb_image = _copy_as_rgb_image(image, self._order)
        if time is not None:
            if not math.isfinite(time) or time < self._last_time:
                raise InputError(
                    f"frame {self._frame_count}: time {time} does not follow {self._last_time}; "
                    "call reset() to start another recording"
                )
            self._first_time = time if self._first_time is None else self._first_time
            self._last_time, time = time, round(float(time - self._first_time), 6)
        self._frame_count += 1
        result = self._processor.process_frame(Frame(self._frame_count - 1, rgb_image, time=time))
        self._log.add(result)
        return result

    @property
    def findings(self) -> list[Finding]:
        """One finding for each track so far."""
        return list(self._log.findings.values())

    def new_procedure(self) -> None:
        """Start a new procedure: no later detection joins an earlier finding."""
        self._processor.new_procedure()

    def reset(self) -> None:
        """Discard all state and findings, and restart the frame index at 0."""
        self._processor, self._log = self._create_processor(), FindingAggregator()
        self._frame_count = 0
        self._first_time = None
        self._last_time = -math.inf


def _collect_inputs(
    paths: Sequence[Path], sequence: bool, progress: Progress
) -> list[Input | Outcome]:
    """Return each input once, with a failed outcome for each invalid path.

    All are listed before processing starts, so that this run's output is never read as input.
    """
    inputs: dict[object, Input | Outcome] = {}
    for path in paths:
        if is_result_path(path):
            progress.note(f"{path}: skipped, because polypsight wrote it")
        elif not (path.is_file() and is_hidden_or_system(path)):
            for item in find_inputs(path, sequence):
                if isinstance(item, InputError):
                    inputs[item] = Outcome(path, problems=[str(item)])
                else:
                    inputs.setdefault(item.path.resolve(), item)
    if not inputs:
        raise InputError("no input remains after excluding system files and earlier results")
    return list(inputs.values())


def _find_single_input(path: Path, sequence: bool) -> Input:
    source = find_inputs(path, sequence)[0]
    if isinstance(source, InputError):
        raise source
    if source.path != path:
        raise InputError(
            f"{path}: contains no images directly; pass one of its videos or subdirectories"
        )
    return source


def _copy_as_rgb_image(image: InMemoryImage, order: ChannelOrder) -> RgbImage:
    """Return an RGB copy of an array or a PIL image. `order` applies only to arrays."""
    try:
        if isinstance(image, PIL.Image.Image):
            check_frame_size("the image", *image.size)
            return RgbImage(convert_pil_to_rgb(image))
        if not isinstance(image, np.ndarray):
            raise ValueError(f"expected an array or a PIL image, not {type(image).__name__}")
        if image.ndim >= 2:
            check_frame_size("the image", image.shape[1], image.shape[0])
        pixels = convert_array_to_rgb(image)
    except (ValueError, OSError) as error:
        raise InputError(f"invalid image: {error}") from error
    is_bgr = _parse_channel_order(order) == "bgr"
    return RgbImage(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if is_bgr else pixels.copy())


def _parse_channel_order(order: ChannelOrder) -> ChannelOrder:
    if order.lower() not in ("rgb", "bgr"):
        raise InputError(format_unknown_name("channel order", order, ("rgb", "bgr")))
    return "bgr" if order.lower() == "bgr" else "rgb"
