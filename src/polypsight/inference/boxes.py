"""Post-processing for box models: NMS, weighted boxes fusion, Kalman filtering and shrinking.

`boxes` are rows of left, top, right, bottom and score, as in the ONNX output of that name.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polypsight.core.frame import ModelOutput
from polypsight.core.geometry import Box, FloatArray, ImageArray, compute_box_ious
from polypsight.core.polyp import Polyp
from polypsight.formats.recipe import BoxRules
from polypsight.inference.postprocessing import MAX_DETECTIONS

SCORE_COLUMN = 4
_MIN_SCORE = 0.01
_PROBABILITY_MAP_SIZE = 160

_MIN_TRACKED_SCORE = 0.1  # lower scores neither start nor update a track
_MIN_MATCH_IOU = 0.2  # with a track's predicted box
_CONFIRMATION_HITS, _MAX_HITS = 2, 4
_SCORE_DECAY = 0.5  # multiplies the score of an unconfirmed track, and of a lost one per frame
# Each edge has a position and a velocity. All four have equal noise, so they share a covariance.
_TRANSITION = np.array([[1.0, 1.0], [0.0, 1.0]])
_PROCESS_NOISE = np.diag([4.0, 1.0])  # in measurement variances; endoscopes move abruptly
_INITIAL_COVARIANCE = np.diag([1.0, 10.0])


def apply_nms(boxes: FloatArray, iou_threshold: float, soft: bool = False) -> FloatArray:
    """Return (n, 5) `boxes` after non-maximum suppression, by descending score.

    If `soft`, a box above `iou_threshold` is kept with its score times 1 - IoU (Bodla et al.).
    """
    remaining, kept = boxes[boxes[:, SCORE_COLUMN] >= _MIN_SCORE].astype(float), []
    while len(remaining):
        best_index = remaining[:, SCORE_COLUMN].argmax()
        kept.append(remaining[best_index].copy())
        xywh = _to_xywh(remaining)
        (ious,) = compute_box_ious(xywh[best_index, None], xywh)
        remaining[:, SCORE_COLUMN] *= np.where(ious > iou_threshold, soft * (1 - ious), 1)
        remaining[best_index, SCORE_COLUMN] = 0
        remaining = remaining[remaining[:, SCORE_COLUMN] >= _MIN_SCORE]
    return np.reshape(kept, (-1, 5))


def fuse_boxes(
    model_boxes: Sequence[FloatArray], weights: Sequence[float], iou_threshold: float
) -> FloatArray:
    """Return the weighted boxes fusion (Solovyev et al.) of `model_boxes`, by descending score.

    A cluster's box is the score-weighted mean of its members. Its score is the mean, under
    `weights`, of each model's top score in it, so a model with no box there lowers it.
    """
    fractions = np.divide(weights, sum(weights))
    entries = [(box, model_index) for model_index, boxes in enumerate(model_boxes) for box in boxes]
    entries.sort(key=lambda entry: -entry[0][SCORE_COLUMN] * fractions[entry[1]])
    sums, top_scores = np.zeros((len(entries), 5)), np.zeros((len(entries), len(fractions)))
    cluster_count = 0
    for box, model_index in entries:
        means = sums[:cluster_count] / sums[:cluster_count, SCORE_COLUMN:]
        (ious,) = compute_box_ious(_to_xywh(box[None]), _to_xywh(means))
        cluster = int(ious.argmax()) if ious.max(initial=0) > iou_threshold else cluster_count
        cluster_count, score = max(cluster_count, cluster + 1), box[SCORE_COLUMN]
        weight = max(score * fractions[model_index], 1e-12)
        sums[cluster] += np.append(box[:SCORE_COLUMN], 1) * weight
        top_scores[cluster, model_index] = max(top_scores[cluster, model_index], score)
    fused = sums[:cluster_count] / sums[:cluster_count, SCORE_COLUMN:]
    fused[:, SCORE_COLUMN] = top_scores[:cluster_count] @ fractions
    return _sort_by_score(fused)


def shrink_boxes(boxes: FloatArray, fraction: float) -> FloatArray:
    """Reduce the width and height of (n, 5) `boxes` by `fraction`, about their centres."""
    margin = fraction / 2 * (boxes[:, 2:4] - boxes[:, :2])
    return np.column_stack([boxes[:, :2] + margin, boxes[:, 2:4] - margin, boxes[:, SCORE_COLUMN]])


class KalmanTrack(NamedTuple):
    """A constant-velocity Kalman filter with a hit counter, after Norfair. Time is in frames."""

    edges: FloatArray  # (2, 4): positions, then velocities
    covariance: FloatArray
    score: float
    hit_count: int = 1

    def predict_state(self) -> KalmanTrack:
        """Return the track one frame later, before any measurement."""
        covariance = _TRANSITION @ self.covariance @ _TRANSITION.T + _PROCESS_NOISE
        edges = _TRANSITION @ self.edges
        return KalmanTrack(edges, covariance, self.score * _SCORE_DECAY, self.hit_count - 1)

    def update_state(self, box: FloatArray) -> KalmanTrack:
        """Return a predicted track corrected by the measured `box`."""
        gain = self.covariance[:, :1] / (self.covariance[0, 0] + 1)
        return KalmanTrack(
            self.edges + gain * (box[:SCORE_COLUMN] - self.edges[0]),
            self.covariance - gain * self.covariance[0],
            float(box[SCORE_COLUMN]),
            min(self.hit_count + 2, _MAX_HITS),
        )


def apply_kalman_filter(
    tracks: list[KalmanTrack] | None, boxes: FloatArray
) -> tuple[FloatArray, list[KalmanTrack]]:
    """Return one frame's filtered `boxes`, both by descending score, and the next `tracks`.

    A score is reduced until the second match, and a lost box decays along its predicted path.
    If `tracks` is None, as for a still, `boxes` is returned unchanged.
    """
    unmatched = [KalmanTrack(*track).predict_state() for track in tracks or ()]
    detected = []
    for box in boxes[boxes[:, SCORE_COLUMN] >= _MIN_TRACKED_SCORE]:
        predicted = np.reshape([track.edges[0] for track in unmatched], (-1, 4))
        (ious,) = compute_box_ious(_to_xywh(box[None]), _to_xywh(predicted))
        if ious.max(initial=0) >= _MIN_MATCH_IOU:
            detected.append(unmatched.pop(int(ious.argmax())).update_state(box))
        else:
            edges = np.stack([box[:SCORE_COLUMN], np.zeros(4)])
            detected.append(KalmanTrack(edges, _INITIAL_COVARIANCE, float(box[SCORE_COLUMN])))
    if tracks is None:
        return boxes, detected
    for index, track in enumerate(detected):
        if track.hit_count < _CONFIRMATION_HITS:
            detected[index] = track._replace(score=track.score * _SCORE_DECAY)
    tracks = detected + [track for track in unmatched if track.hit_count > 0]
    untracked = boxes[boxes[:, SCORE_COLUMN] < _MIN_TRACKED_SCORE] * (1, 1, 1, 1, _SCORE_DECAY)
    rows = [*((*track.edges[0], track.score) for track in tracks), *untracked]
    return _sort_by_score(np.reshape(rows, (-1, 5))), tracks


def create_box_output(
    boxes: FloatArray,
    tracks: list[KalmanTrack] | None,
    rules: BoxRules,
    crop: Box,
    grey: ImageArray,
) -> tuple[ModelOutput, list[KalmanTrack] | None]:
    """Filter, shrink, clip to `crop` and rasterise merged `boxes`, which are in frame pixels."""
    if rules.kalman:
        boxes, tracks = apply_kalman_filter(tracks, boxes)
    detections, probability = [], np.zeros((_PROBABILITY_MAP_SIZE,) * 2, np.float32)
    for *edges, score in shrink_boxes(boxes[:MAX_DETECTIONS], rules.shrink):
        box = Box.from_edges(*np.rint(edges)).intersection(crop)
        if box.area and score >= _MIN_SCORE:
            detections.append(Polyp(box, round(float(score), 4)))
            normalised = ((np.reshape(box.edges, (2, 2)) - crop[:2]) / crop[2:]).ravel()
            cells = probability[Box.from_edges(*np.rint(_PROBABILITY_MAP_SIZE * normalised)).slices]
            np.maximum(cells, score, out=cells)
    return ModelOutput(crop, probability, grey, detections=tuple(detections)), tracks


def _to_xywh(boxes: FloatArray) -> FloatArray:
    return np.hstack([boxes[:, :2], boxes[:, 2:4] - boxes[:, :2]])


def _sort_by_score(boxes: FloatArray) -> FloatArray:
    return boxes[np.argsort(-boxes[:, SCORE_COLUMN], kind="stable")]
