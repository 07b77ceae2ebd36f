"""Read an annotation file of any supported format, and keep only its polyp classes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from polypsight.core.errors import InputError
from polypsight.datasets.annotations import BoxAnnotation, FrameAnnotations
from polypsight.datasets.annotations.coco import read_json_annotations
from polypsight.datasets.annotations.voc import read_voc_annotations
from polypsight.datasets.annotations.yolo import read_class_names, read_text_annotations

_NON_ANNOTATION_NAME = re.compile(
    r"(classes|labels|labelmap|readme.*|licen[cs]e.*|terms|notes|train|val|valid|trainval|test)\.txt"
)
# Other classes that endoscopy datasets annotate. Every unlisted class counts as a polyp.
_NON_POLYP_CLASS = re.compile(
    r"(instrument|tool|forcep|snare|bubble|specular(ity)?|reflection|saturation|art[ie]fact|blur|"
    r"contrast|blood|stool|debris|background|normal|negative|no[nt]?[ _-]?polyp)s?"
)


def is_annotation_name(name: str) -> bool:
    """Return whether a file called `name` can be a text or XML annotation file."""
    name = name.lower()
    return name.endswith((".txt", ".xml")) and not _NON_ANNOTATION_NAME.fullmatch(name)


def read_annotations(
    path: Path, class_names: Mapping[str, str] | None = None
) -> list[FrameAnnotations]:
    """Return each frame's polyps from a COCO, Kvasir-SEG, VOC or text annotation file.

    For many files of one directory, pass `class_names` from a single `read_class_names` call.
    """
    if path.suffix.lower() == ".xml":
        return filter_polyp_classes(read_voc_annotations(path))
    if path.suffix.lower() != ".json":
        class_names = read_class_names(path.parent) if class_names is None else class_names
        return filter_polyp_classes(read_text_annotations(path, class_names))
    if (frames := read_json_annotations(path)) is None:
        raise InputError(f"{path}: neither a COCO file nor Kvasir-SEG's boxes")
    return filter_polyp_classes(frames)


def filter_polyp_classes(frames: list[FrameAnnotations]) -> list[FrameAnnotations]:
    """Return `frames` without the boxes of instruments, bubbles and other artefacts."""
    return [replace(frame, boxes=tuple(filter(_is_polyp, frame.boxes))) for frame in frames]


def _is_polyp(box: BoxAnnotation) -> bool:
    return not _NON_POLYP_CLASS.fullmatch(box.category.lower())
