"""Draw example frames with their ground truth and prediction, cropped to the field of view."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from polypsight.core.errors import InputError
from polypsight.core.geometry import Box, ImageArray, Size, compute_box_areas, resize_antialiased
from polypsight.core.image import RgbImage
from polypsight.core.result import OUTLINE_COLOUR, redact_image
from polypsight.datasets.reading import read_picture
from polypsight.datasets.sample import Sample
from polypsight.evaluation.aggregation import ScoredFrames
from polypsight.evaluation.scoring import (
    FramePair,
    FrameTask,
    get_image_size,
    read_pair,
    resize_map,
)
from polypsight.field_of_view.detection import detect_field_of_view

_CASES_PER_KIND = 4
_PANEL_SIZE = 400  # the longer edge, in pixels
_TRUTH_COLOUR = (255, 225, 60)
_BORDER_COLOUR = (0, 20, 30)
_PLACEHOLDER_GREY = 70


def draw_cases(scored: ScoredFrames) -> Iterator[dict[str, Any]]:
    """Yield the best and worst cases: `kind`, `name`, `score`, and RGB `truth` and `prediction`."""
    metric, title = ("polyp_dice", "Dice") if scored.has_masks else ("box_iou", "Box IoU")
    values, frames = scored.get_metric(metric), scored.scores.frames
    predicted = [index for index in scored.indices if not scored.tasks[index].is_missing]
    ascending = sorted((i for i in predicted if not np.isnan(values[i])), key=values.__getitem__)
    worst = _select_diverse_frames(scored, ascending[: len(ascending) // 2 or 1])
    false_positives = [i for i in predicted if scored.get_metric("box_false_alarms")[i] == 1]
    false_positives.sort(key=lambda index: -compute_box_areas(frames[index].displayed_boxes).sum())
    kinds = {
        "Worst": worst,
        "Best": _select_diverse_frames(scored, [i for i in ascending[::-1] if i not in worst]),
        "Largest false alarms": _select_diverse_frames(scored, false_positives),
    }
    for kind, indices in kinds.items():
        for index in indices:
            truth, prediction = _draw_panels(scored, index)
            yield {
                "kind": kind,
                "name": _format_name(scored.samples[index]),
                "score": "No polyp" if np.isnan(values[index]) else f"{title} {values[index]:.3f}",
                "truth": truth,
                "prediction": prediction,
            }


def draw_comparisons(methods: Mapping[str, ScoredFrames]) -> Iterator[dict[str, Any]]:
    """Draw all `methods` on a small, a medium, a large and no polyp, selected by ground truth."""
    first = next(iter(methods.values()))
    areas = [float(compute_box_areas(frame.true_boxes).sum()) for frame in first.scores.frames]
    ascending = sorted(first.indices, key=areas.__getitem__)
    empty, positive = ascending[: areas.count(0)], ascending[areas.count(0) :]
    selected = [positive[int(q * len(positive))] for q in (0.15, 0.5, 0.85) if positive]
    for index in dict.fromkeys(selected + empty[len(empty) // 2 :][:1]):
        pairs = {name: _draw_panels(scored, index) for name, scored in methods.items()}
        panels = [("Truth", next(iter(pairs.values()))[0])]
        panels += [(name, prediction) for name, (_, prediction) in pairs.items()]
        yield {"name": _format_name(first.samples[index]), "panels": panels}


def _format_name(sample: Sample) -> str:
    return " / ".join(filter(None, [sample.dataset, sample.sequence, sample.path.stem]))


def _select_diverse_frames(scored: ScoredFrames, ranked: list[int]) -> list[int]:
    """Return the top of `ranked`, with one frame of each sequence before a second of any."""
    first_indices: dict[object, int] = {}
    for index in ranked:
        first_indices.setdefault(scored.get_sequence_key(index) or index, index)
    selected = list(dict.fromkeys([*first_indices.values(), *ranked]))[:_CASES_PER_KIND]
    return sorted(selected, key=ranked.index)


def _draw_panels(scored: ScoredFrames, index: int) -> tuple[ImageArray, ImageArray]:
    """Return the ground-truth panel and the prediction panel of the frame at `index`."""
    task, threshold = scored.tasks[index], scored.options.protocol_config.threshold
    pair, pixels = read_pair(task, threshold), _read_source_image(task)
    size = _get_canvas_size(pair, pixels)
    if pixels is None:
        canvas, crop = np.full((*size[::-1], 3), _PLACEHOLDER_GREY, np.uint8), Box(0, 0, *size)
    else:
        image = RgbImage(resize_antialiased(pixels, size))
        field_of_view = detect_field_of_view(image)
        canvas, crop = redact_image(image, field_of_view), field_of_view.box
    scale = _PANEL_SIZE / max(crop[2:])
    panel_size = max(1, round(crop.width * scale)), max(1, round(crop.height * scale))
    panels = []
    for grey_map, boxes, colour in (
        (pair.true_map, pair.true_boxes, _TRUTH_COLOUR),
        (pair.predicted_map, pair.displayed_boxes, OUTLINE_COLOUR),
    ):
        if grey_map is None:
            unit_square = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
            rectangles = [(box[:2] + unit_square * box[2:4] - crop[:2]) * scale for box in boxes]
            contours = [np.rint(rectangle).astype(np.int32) for rectangle in rectangles]
        else:
            mask = (resize_map(grey_map[crop.slices], panel_size) > threshold).view(np.uint8)
            contours = list(cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0])
        panel = resize_antialiased(canvas[crop.slices], panel_size).copy()
        for line_colour, thickness in ((_BORDER_COLOUR, 4), (colour, 2)):
            cv2.polylines(panel, contours, True, line_colour, thickness, cv2.LINE_AA)
        panels.append(panel)
    return panels[0], panels[1]


def _get_canvas_size(pair: FramePair, pixels: ImageArray | None) -> Size:
    for image in (pair.true_map, pair.predicted_map, pixels):
        if size := get_image_size(image):
            return size
    boxes = np.vstack([pair.true_boxes, pair.displayed_boxes])
    width, height = np.clip(1.1 * (boxes[:, :2] + boxes[:, 2:4]).max(axis=0), 1, 4096)
    return int(width), int(height)


def _read_source_image(task: FrameTask) -> ImageArray | None:
    """Read the sample's image or, without one, the input that a polypsight result records."""
    sample, prediction = task.sample, task.prediction
    if sample.image is None and prediction and prediction.recording and prediction.result:
        if prediction.recording.is_video:
            video_path = prediction.recording.input_path
            sample = replace(sample, image=video_path, frame=prediction.result.frame)
        else:
            sample = replace(sample, image=prediction.name)
    try:
        return read_picture(sample)
    except InputError, OSError:
        return None  # the contours are drawn on a placeholder
