"""COCO average precision. Boxes are rows of x, y, width, height and, for predictions, a score."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from polypsight.core.geometry import ImageArray, Mask, compute_box_areas, compute_box_ious
from polypsight.metrics import Float64Array
from polypsight.metrics.segmentation import find_bounding_box

SIZE_BINS = ("small", "medium", "large")
COCO_SIZE_THRESHOLDS = (32, 96)  # square roots of the box areas between the bins, in pixels
IOU_THRESHOLDS = np.append(0.25, np.linspace(0.5, 0.95, 10))
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
MAX_DETECTIONS = 100  # per frame; as in COCO, the lowest scores are dropped
_COCO_IOU_INDICES = range(1, len(IOU_THRESHOLDS))  # .50 to .95
_NAMED_IOU_INDICES = {"ap25": 0, "ap50": 1, "ap75": 6}
_TRUE_POSITIVE, _FALSE_POSITIVE, _IGNORED = 1, 0, -1
_MAX_NOISE_AREA, _MAX_NOISE_FRACTION = 100, 0.1


def extract_mask_boxes(mask: Mask, probability: ImageArray | None = None) -> Float64Array:
    """Return (n, 5) boxes of the 8-connected components, scored by mean `probability` or 1.

    A component of at most 100 pixels is dropped as noise if another is ten times as large. At
    most the `MAX_DETECTIONS` largest are kept. An empty `mask` gives no rows.
    """
    window = find_bounding_box(mask)
    if not window.area:
        return np.empty((0, 5))
    crop = mask[window.slices]
    label_count, labels, stats, _ = cv2.connectedComponentsWithStats(crop.view(np.uint8))
    areas = stats[1:, cv2.CC_STAT_AREA]
    scores = np.ones(label_count - 1)
    if probability is not None:
        sums = np.bincount(labels[crop].astype(np.intp), probability[window.slices][crop])
        scores = sums[1:] / (255.0 * areas)
    coordinates = stats[1:, :4] + (window.x, window.y, 0, 0)
    boxes = np.asarray(np.column_stack([coordinates, scores]), np.float64)
    kept = np.flatnonzero((areas > _MAX_NOISE_AREA) | (areas > _MAX_NOISE_FRACTION * areas.max()))
    return boxes[np.sort(kept[np.argsort(-areas[kept], kind="stable")[:MAX_DETECTIONS]])]


@dataclass(frozen=True, slots=True)
class FrameMatches:
    """One frame's match results in four size bins: all sizes, then each of `SIZE_BINS`."""

    scores: Float64Array  # (boxes,)
    outcomes: NDArray[np.int8]  # (boxes, 4, IoU thresholds)
    true_counts: tuple[int, ...]  # (4,)


def match_boxes(
    predicted: Float64Array,
    truth: Float64Array,
    size_thresholds: tuple[int, int] = COCO_SIZE_THRESHOLDS,
) -> FrameMatches:
    """Match `predicted` (n, 5) to `truth` (m, 4+) greedily by score, at each IoU threshold.

    Boxes are binned by their area, where pycocotools reads the annotation's `area` field. EndoCV's
    `size_thresholds` are (100, 200).
    """
    predicted = predicted[np.argsort(-predicted[:, 4], kind="stable")[:MAX_DETECTIONS]]
    small, large = np.square(size_thresholds)
    candidates = [
        [(ious[index], index) for index in np.flatnonzero(ious >= IOU_THRESHOLDS[0]).tolist()]
        for ious in compute_box_ious(predicted, truth)
    ]
    true_areas, areas = compute_box_areas(truth).tolist(), compute_box_areas(predicted).tolist()
    outcomes = np.empty((len(predicted), 4, len(IOU_THRESHOLDS)), np.int8)
    area_ranges, true_counts = [(0, np.inf), (0, small), (small, large), (large, np.inf)], []
    for size_bin, (min_area, max_area) in enumerate(area_ranges):
        in_bin = [min_area <= area <= max_area for area in true_areas]
        true_counts.append(sum(in_bin))
        for box, area in enumerate(areas):
            outcomes[box, size_bin] = _FALSE_POSITIVE if min_area <= area <= max_area else _IGNORED
        for iou_index, threshold in enumerate(IOU_THRESHOLDS.tolist()):
            matched: set[int] = set()
            for box, box_candidates in enumerate(candidates):
                unmatched = [
                    (in_bin[index], iou, index)
                    for iou, index in box_candidates
                    if iou >= threshold and index not in matched
                ]
                if unmatched:
                    is_in_bin, _, index = max(unmatched)
                    matched.add(index)
                    outcomes[box, size_bin, iou_index] = _TRUE_POSITIVE if is_in_bin else _IGNORED
    return FrameMatches(predicted[:, 4].copy(), outcomes, tuple(true_counts))


class RankedBoxes:
    """The matches of `frames` by descending score. As in COCO, ties keep the frame order."""

    def __init__(self, frames: Sequence[FrameMatches]) -> None:
        order = np.argsort(-np.concatenate([frame.scores for frame in frames]), kind="stable")
        box_counts = [len(frame.scores) for frame in frames]
        self._true_counts = np.array([frame.true_counts for frame in frames])
        self._outcomes = np.concatenate([frame.outcomes for frame in frames])[order]
        self._frame_indices = np.repeat(np.arange(len(frames)), box_counts)[order]
        self._unit_weights = np.ones((1, len(frames)))

    def compute_ap_scores(self) -> dict[str, float | None]:
        """Return `ap` over IoU .50 to .95, AP at three thresholds, and `ap` per size bin.

        No predictions give 0. No true boxes give None, where pycocotools gives -1.
        """
        aps = {"ap": self.compute_ap(self._unit_weights)}
        for name, iou_index in _NAMED_IOU_INDICES.items():
            aps[name] = self.compute_ap(self._unit_weights, iou_indices=[iou_index])
        for size_bin, name in enumerate(SIZE_BINS, 1):
            aps[f"ap_{name}"] = self.compute_ap(self._unit_weights, size_bin)
        return {name: None if np.isnan(ap[0]) else float(ap[0]) for name, ap in aps.items()}

    def compute_curves(self) -> dict[str, list[float]]:
        """Return the interpolated precision at `RECALL_THRESHOLDS`, for three IoU thresholds."""
        curves = {}
        for name, iou_index in _NAMED_IOU_INDICES.items():
            recall, precision = self._compute_curve(self._unit_weights, 0, iou_index)
            indices = np.searchsorted(recall[0], RECALL_THRESHOLDS)
            curves[name] = np.append(precision[0], 0)[indices].tolist()
        return curves

    def compute_ap(
        self,
        weights: Float64Array,
        size_bin: int = 0,
        iou_indices: Sequence[int] = _COCO_IOU_INDICES,
    ) -> Float64Array:
        """Return AP, or NaN without true boxes, for each row of (n, frames) repeat counts."""
        total = np.zeros(len(weights))
        for iou_index in iou_indices:
            recall, precision = self._compute_curve(weights, size_bin, iou_index)
            threshold_counts = np.searchsorted(RECALL_THRESHOLDS, recall, side="right")
            total += (np.diff(threshold_counts, axis=1, prepend=0) * precision).sum(axis=1)
        has_truth = weights @ self._true_counts[:, size_bin] > 0
        return np.where(has_truth, total / (len(RECALL_THRESHOLDS) * len(iou_indices)), np.nan)

    def _compute_curve(
        self, weights: Float64Array, size_bin: int, iou_index: int
    ) -> tuple[Float64Array, Float64Array]:
        """Return the recall and the interpolated precision after each true positive."""
        outcomes = self._outcomes[:, size_bin, iou_index]
        is_counted = outcomes != _IGNORED
        is_tp = outcomes[is_counted] == _TRUE_POSITIVE
        box_weights = weights[:, self._frame_indices[is_counted]]
        tp = box_weights[:, is_tp].cumsum(axis=1)
        precision = tp / np.maximum(box_weights.cumsum(axis=1)[:, is_tp], 1)
        recall = tp / np.maximum(weights @ self._true_counts[:, size_bin], 1)[:, None]
        return recall, np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
