"""JSON annotations: COCO datasets, COCO result lists and Kvasir-SEG's bounding-box file."""

import json
from pathlib import Path
from typing import Any

from polypsight.core.errors import InputError, format_error
from polypsight.core.geometry import Size
from polypsight.datasets.annotations import (
    BoxAnnotation,
    FrameAnnotations,
    RunLengthEncoding,
    Shape,
)
from polypsight.formats.tables import read_text

_JsonObject = dict[str, Any]


def read_json_annotations(path: Path) -> list[FrameAnnotations] | None:
    """Return every frame's annotations, or None if `path` holds JSON in no known schema."""
    try:
        content = json.loads(read_text(path))
        if isinstance(content, list):
            return _parse_coco_results(content) if _all_have_key(content, "image_id") else None
        if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
            return _parse_coco_dataset(content)
        if content and isinstance(content, dict) and _all_have_key([*content.values()], "bbox"):
            return [_parse_kvasir_entry(name, entry) for name, entry in content.items()]
    except RecursionError as error:
        raise InputError(f"{path}: nested too deeply") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON: {error.msg}") from error
    except KeyError as error:
        raise InputError(f"{path}: an entry has no {error}") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{path}: not a valid label file: {format_error(error)}") from error
    return None


def _all_have_key(entries: list[object], key: str) -> bool:
    return all(isinstance(entry, dict) and key in entry for entry in entries)


def _parse_size(entry: _JsonObject) -> Size | None:
    width, height = int(entry.get("width") or 0), int(entry.get("height") or 0)
    return (width, height) if width > 0 and height > 0 else None


def _parse_coco_dataset(content: _JsonObject) -> list[FrameAnnotations]:
    class_names = {str(row["id"]): str(row["name"]) for row in content.get("categories") or ()}
    images = {str(image["id"]): image for image in content["images"]}
    if len(images) < len(content["images"]):
        raise ValueError("two images have the same id")
    boxes: dict[str, list[BoxAnnotation]] = {key: [] for key in images}
    for annotation in content["annotations"]:
        key = str(annotation["image_id"])
        if key not in images:
            raise ValueError(f"an annotation refers to image {key}, which is not listed")
        boxes[key].append(_parse_coco_box(annotation, class_names, _parse_size(images[key])))
    frames = []
    for key, image in images.items():
        name = str(image["file_name"]).replace("\\", "/")
        frames.append(FrameAnnotations(name, tuple(boxes[key]), _parse_size(image), image["id"]))
    return frames


def _parse_coco_results(results: list[_JsonObject]) -> list[FrameAnnotations]:
    """A result list identifies frames only by image id, and omits frames without boxes."""
    boxes_by_id: dict[int | str, list[BoxAnnotation]] = {}
    for result in results:
        boxes_by_id.setdefault(result["image_id"], []).append(_parse_coco_box(result, {}, None))
    return [FrameAnnotations(str(key), (*boxes,), None, key) for key, boxes in boxes_by_id.items()]


def _parse_coco_box(
    annotation: _JsonObject, class_names: dict[str, str], size: Size | None
) -> BoxAnnotation:
    if len(annotation["bbox"]) != 4:
        raise ValueError("a bbox must be x, y, width, height")
    x, y, width, height = map(float, annotation["bbox"])
    score, category_id = annotation.get("score"), str(annotation.get("category_id", ""))
    return BoxAnnotation(
        *(x, y, width, height),
        score=None if score is None else float(score),
        category=class_names.get(category_id, category_id),
        track=str(annotation.get("track_id", "")),
        shapes=_parse_segmentation(annotation.get("segmentation") or (), size),
    )


def _parse_segmentation(segmentation: Any, size: Size | None) -> tuple[Shape, ...]:
    if isinstance(segmentation, dict):
        if size and tuple(segmentation["size"]) != size[::-1]:
            raise ValueError("a run-length mask's size differs from its image's")
        counts = segmentation["counts"]
        return (RunLengthEncoding(counts if isinstance(counts, str) else tuple(map(int, counts))),)
    is_flat = segmentation and not isinstance(segmentation[0], list)
    polygons = [segmentation] if is_flat else segmentation
    return tuple(tuple(map(float, polygon)) for polygon in polygons if len(polygon) >= 6)


def _parse_kvasir_entry(name: str, entry: _JsonObject) -> FrameAnnotations:
    boxes = []
    for box in entry["bbox"]:
        corners = [box[key] for key in ("xmin", "ymin", "xmax", "ymax")]
        boxes.append(BoxAnnotation.from_corners(corners, str(box.get("label", ""))))
    return FrameAnnotations(name, tuple(boxes), _parse_size(entry))
