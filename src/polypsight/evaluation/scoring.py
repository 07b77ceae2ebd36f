"""Read and score each frame, in parallel. A frame's pixels are released once it is scored."""

import math
import multiprocessing
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import batched

import cv2
import numpy as np

from polypsight.core.errors import InputError
from polypsight.core.execution import Progress, map_in_order
from polypsight.core.geometry import ImageArray, Mask, Size, compute_box_ious
from polypsight.core.polyp import rasterise_polyps
from polypsight.core.result import FrameResult
from polypsight.datasets.annotations import BoxAnnotation
from polypsight.datasets.masks import MaskEncoding, read_grey_map
from polypsight.datasets.reading import read_picture
from polypsight.datasets.sample import Sample
from polypsight.evaluation.predictions import Prediction
from polypsight.evaluation.protocols import ScoringOptions, ScoringProtocol
from polypsight.metrics import Float64Array, probability_maps
from polypsight.metrics.detection import FrameMatches, extract_mask_boxes, match_boxes
from polypsight.metrics.segmentation import (
    Confusion,
    compute_overlap_scores,
    compute_surface_scores,
)

MASK_METRICS = tuple(
    "dice polyp_dice false_alarms jaccard f2 precision recall accuracy mean_iou nsd masd "
    "found_masd hausdorff normalised_hausdorff s_measure weighted_f e_measure mae".split()
)
BOX_METRICS = ("box_iou", "box_false_alarms")
METRICS = MASK_METRICS + BOX_METRICS
_DISPLAY_THRESHOLD = 0.5  # the minimum score at which a box from a file counts as displayed
_ASPECT_RATIO_TOLERANCE = 0.02  # relative, between two copies of a frame
_PROCESS_BATCH_SIZE = 16
_MIN_FRAMES_PER_PROCESS = 500  # fewer do not amortise its start-up
_MAX_PROCESSES = 61  # the limit on Windows


@dataclass(frozen=True, slots=True)
class FrameTask:
    """The picklable input for scoring one frame."""

    sample: Sample
    encoding: MaskEncoding
    prediction: Prediction | None  # None is an empty prediction, unless `is_missing`
    is_missing: bool
    has_masks: bool  # whether both the ground truth and the method have masks

    @property
    def video_name(self) -> str | None:
        """The result directory's name, if the prediction was made on a video or a sequence."""
        recording = self.prediction and self.prediction.recording
        is_temporal = recording and (recording.is_video or recording.kind == "sequence")
        return recording.path.name if recording and is_temporal else None


@dataclass
class FramePair:
    """A frame's ground truth and prediction at the truth's size. Maps are uint8, or None."""

    true_map: ImageArray | None
    true_boxes: Float64Array
    predicted_map: ImageArray | None
    confidence_map: ImageArray | None  # for the ROC curve, if `predicted_map` is a binarised result
    predicted_boxes: Float64Array
    displayed_boxes: Float64Array  # the subset that a user would see
    is_resized: bool


@dataclass(frozen=True, slots=True)
class FrameScore:
    values: Float64Array  # one for each of METRICS; NaN where it does not apply
    matches: FrameMatches
    true_boxes: Float64Array
    displayed_boxes: Float64Array
    is_resized: bool


@dataclass
class ScoreAccumulator:
    """Per-frame scores, and the sums over frames that the pooled metrics need."""

    frames: list[FrameScore] = field(default_factory=list)
    histogram: Float64Array = field(default_factory=lambda: np.zeros((2, 256)))
    e_measures: Float64Array = field(default_factory=lambda: np.zeros(256))


def score_frames(
    tasks: Iterable[FrameTask], task_count: int, options: ScoringOptions, progress: Progress
) -> ScoreAccumulator:
    """Score `tasks` in order. With one worker, `tasks` is never advanced during scoring."""
    worker_count = options.worker_count
    score_batch = partial(_score_batch, options=options)
    total = ScoreAccumulator()
    with ExitStack() as stack:
        pool = None
        if options.processes and worker_count > 1 and task_count >= 2 * _MIN_FRAMES_PER_PROCESS:
            worker_count = min(worker_count, task_count // _MIN_FRAMES_PER_PROCESS, _MAX_PROCESSES)
            context = multiprocessing.get_context("spawn")
            pool = stack.enter_context(ProcessPoolExecutor(worker_count, context, _limit_threads))

        def run_batch(batch: Sequence[FrameTask]) -> ScoreAccumulator:
            return pool.submit(score_batch, batch).result() if pool else score_batch(batch)

        batches = batched(tasks, _PROCESS_BATCH_SIZE if pool else 1, strict=False)
        results = map_in_order(run_batch, batches, worker_count * (2 if pool else 1))
        for batch_scores in stack.enter_context(closing(results)):
            total.frames += batch_scores.frames
            total.histogram += batch_scores.histogram
            total.e_measures += batch_scores.e_measures
            for _ in batch_scores.frames:
                progress.advance()
    return total


def _limit_threads() -> None:
    cv2.setNumThreads(1)


def _score_batch(tasks: Sequence[FrameTask], options: ScoringOptions) -> ScoreAccumulator:
    scores, protocol = ScoreAccumulator(), options.protocol_config
    for task in tasks:
        pair = read_pair(task, protocol.threshold)
        values = _score_boxes(pair, task.is_missing)
        if task.has_masks and pair.predicted_map is not None and pair.true_map is not None:
            truth = _resize_for_protocol(pair.true_map, protocol) > protocol.threshold
            if task.is_missing:
                values |= _score_missing_mask(truth, scores)
            else:
                values |= _score_mask(
                    pair.predicted_map, pair.confidence_map, truth, options, scores
                )
        row = np.array([values.get(name, np.nan) for name in METRICS])
        matches = match_boxes(pair.predicted_boxes, pair.true_boxes, protocol.size_thresholds)
        score = FrameScore(row, matches, pair.true_boxes, pair.displayed_boxes, pair.is_resized)
        scores.frames.append(score)
    return scores


def _score_boxes(pair: FramePair, is_missing: bool) -> dict[str, float]:
    if not len(pair.true_boxes):
        return {"box_false_alarms": float(is_missing or len(pair.displayed_boxes) > 0)}
    ious = compute_box_ious(pair.displayed_boxes, pair.true_boxes)
    return {"box_iou": ious.max(axis=0, initial=0).mean()}


def _score_mask(
    predicted_map: ImageArray,
    confidence_map: ImageArray | None,
    truth: Mask,
    options: ScoringOptions,
    accumulator: ScoreAccumulator,
) -> dict[str, float]:
    protocol = options.protocol_config
    probability = _resize_for_protocol(predicted_map, protocol)
    quadrants = probability_maps.compute_quadrant_histograms(probability, truth)
    histogram = quadrants.sum(axis=0)
    levels = probability_maps.LINEAR_LEVELS
    if protocol.sweeps_thresholds:
        levels = probability_maps.compute_min_max_levels(histogram)
    sweep = probability_maps.sweep_thresholds(histogram, levels)
    (tn, fn), (fp, tp) = (
        bins.sum(axis=1) for bins in np.hsplit(histogram, [protocol.threshold + 1])
    )

    confusion = sweep if protocol.sweeps_thresholds else Confusion(tp, fp, fn, tn)
    values = compute_overlap_scores(confusion, protocol.zero_division)
    values |= compute_surface_scores(probability > protocol.threshold, truth, options.tolerance)
    e_measures = probability_maps.compute_e_measures(sweep)
    values |= {
        "normalised_hausdorff": values["hausdorff"] / math.hypot(*truth.shape),
        "s_measure": probability_maps.compute_s_measure(quadrants, levels),
        "e_measure": float(e_measures.mean()),
        "mae": probability_maps.compute_mae(histogram, levels),
    }
    if tp + fn > 0:
        values["polyp_dice"] = values["dice"]
        values["weighted_f"] = probability_maps.compute_weighted_f_measure(
            probability, truth, histogram, levels
        )
        values["found_masd"] = values["masd"] if tp + fp > 0 else np.nan
    else:
        values["false_alarms"] = float(fp > 0)
        values["weighted_f"] = values["dice"]
    accumulator.e_measures += e_measures
    if confidence_map is not None:
        confidence_map = _resize_for_protocol(confidence_map, protocol)
        histogram = probability_maps.compute_histogram(confidence_map, truth)
    accumulator.histogram += histogram
    return values


def _score_missing_mask(truth: Mask, accumulator: ScoreAccumulator) -> dict[str, float]:
    """Score every pixel as wrong, so that omitting a prediction never improves a metric."""
    accumulator.histogram += probability_maps.compute_histogram(~truth * np.uint8(255), truth)
    diagonal = math.hypot(*truth.shape)
    values = dict.fromkeys(MASK_METRICS, 0.0) | {"found_masd": np.nan}
    values |= {"masd": diagonal, "hausdorff": diagonal, "normalised_hausdorff": 1, "mae": 1}
    values |= {"false_alarms": np.nan} if truth.any() else {"false_alarms": 1, "polyp_dice": np.nan}
    return values


def read_pair(task: FrameTask, threshold: int) -> FramePair:
    """Read the ground truth and prediction of `task`. Values above `threshold` are foreground."""
    sample, prediction = task.sample, None if task.is_missing else task.prediction
    true_map = None if sample.mask is None else read_grey_map(sample.mask, task.encoding)
    predicted_map, confidence_map = _read_predicted_maps(prediction)
    predicted_size = get_image_size(predicted_map) or (prediction.size if prediction else None)
    size = get_image_size(true_map) or sample.size or _infer_frame_size(task, predicted_size)
    if true_map is None and task.has_masks:
        true_map = np.zeros(size[::-1], np.uint8)
    is_resized = predicted_size is not None and predicted_size != size
    if is_resized and prediction and predicted_size:
        _check_aspect_ratio(prediction, predicted_size, sample, size)
    predicted_map = None if predicted_map is None else resize_map(predicted_map, size)
    confidence_map = None if confidence_map is None else resize_map(confidence_map, size)

    if sample.boxes is not None or true_map is None:
        true_boxes = _to_box_array(sample.boxes or (), size)
    else:
        true_boxes = extract_mask_boxes(true_map > threshold)
    if prediction and predicted_map is not None and prediction.result is None:
        probability = predicted_map if prediction.encoding.is_graded else None
        boxes = displayed = extract_mask_boxes(predicted_map > threshold, probability)
    else:
        boxes, displayed = _scale_predicted_boxes(prediction, predicted_size or size, size)
    if predicted_map is None and task.has_masks:
        predicted_map = np.zeros(size[::-1], np.uint8)
    maps = predicted_map, confidence_map
    return FramePair(true_map, true_boxes, *maps, boxes, displayed, is_resized)


def get_image_size(image: ImageArray | None) -> Size | None:
    """Return the (width, height) of `image`, or None for None."""
    return None if image is None else (image.shape[1], image.shape[0])


def resize_map(image: ImageArray, size: Size) -> ImageArray:
    """Resize `image` to (width, height) bilinearly, as other scorers do before thresholding."""
    return image if get_image_size(image) == size else cv2.resize(image, size)


def _resize_for_protocol(image: ImageArray, protocol: ScoringProtocol) -> ImageArray:
    size = protocol.image_size
    return image if size is None else resize_map(image, (size, size))


def _infer_frame_size(task: FrameTask, predicted_size: Size | None) -> Size:
    """Find a size that the labels omit. The image is decoded only if scores depend on it."""
    sample, prediction = task.sample, task.prediction
    if predicted_size and (sample.image is None or (prediction and prediction.name == sample.path)):
        return predicted_size
    boxes = (*(sample.boxes or ()), *((prediction and prediction.boxes) or ()))
    has_relative_boxes = any(box.is_normalised for box in boxes)
    if sample.image is not None and (predicted_size or task.has_masks or has_relative_boxes):
        height, width = read_picture(sample).shape[:2]
        return width, height
    if has_relative_boxes:
        raise InputError(
            f"{sample.path}: YOLO boxes need the frame's size; give the truth with its images"
        )
    return 1, 1


def _read_predicted_maps(
    prediction: Prediction | None,
) -> tuple[ImageArray | None, ImageArray | None]:
    """Return the `predicted_map` and `confidence_map` of a `FramePair`, not yet resized."""
    if prediction is None:
        return None, None
    saved_map = (
        None if prediction.grey is None else read_grey_map(prediction.grey, prediction.encoding)
    )
    result = prediction.result
    if result is None or result.size is None:
        return saved_map, None
    confidence_map = _render_confidence_map(result, result.size) if saved_map is None else saved_map
    return rasterise_polyps(result.polyps, result.size), confidence_map


def _render_confidence_map(result: FrameResult, size: Size) -> ImageArray:
    """Return the model's probability map or, without one, each polygon filled with its score."""
    if result.probability is not None:
        return result.probability_map()
    confidence_map = np.zeros(size[::-1], np.uint8)
    for polyp in sorted((*result.polyps, *result.candidates), key=lambda polyp: polyp.score):
        cv2.fillPoly(confidence_map, [polyp.polygon], (round(255 * polyp.score),))
    return confidence_map


def _check_aspect_ratio(
    prediction: Prediction, size: Size, sample: Sample, true_size: Size
) -> None:
    """External masks often have the network's size, but a result has its frame's aspect ratio."""
    ratio_error = abs(size[0] * true_size[1] / (size[1] * true_size[0]) - 1)
    is_transposed = size == true_size[::-1]
    if ratio_error > _ASPECT_RATIO_TOLERANCE and (prediction.result is not None or is_transposed):
        reason = "it is rotated or transposed" if is_transposed else "it is of another image"
        raise InputError(
            f"{prediction.name}: the prediction is {size[0]}x{size[1]} but the truth of "
            f"{sample.path.name} is {true_size[0]}x{true_size[1]}, so {reason}"
        )


def _scale_predicted_boxes(
    prediction: Prediction | None, predicted_size: Size, size: Size
) -> tuple[Float64Array, Float64Array]:
    """Return all boxes of a result or a box file, and the displayed subset, scaled to `size`."""
    scale = np.append(np.tile(np.divide(size, predicted_size), 2), 1)
    if prediction and prediction.result:
        polyps = (*prediction.result.polyps, *prediction.result.candidates)
        boxes = np.reshape([(*polyp.box, polyp.score) for polyp in polyps], (-1, 5)) * scale
        return boxes, boxes[: len(prediction.result.polyps)]
    boxes = _to_box_array((prediction and prediction.boxes) or (), predicted_size) * scale
    return boxes, boxes[boxes[:, 4] >= _DISPLAY_THRESHOLD]


def _to_box_array(boxes: Sequence[BoxAnnotation], size: Size) -> Float64Array:
    rows = [(*box.to_pixels(size).xywh, 1 if box.score is None else box.score) for box in boxes]
    return np.array(rows, float).reshape(-1, 5)
