"""Export YOLO boxes or polygons in Ultralytics' layout."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from polypsight.core.geometry import Box, Size
from polypsight.exports.labels import ExportSource, Label

# In pixels. With this offset, a vertex stays in its pixel whether a reader rounds or truncates.
_VERTEX_OFFSET = 0.25
_DATA_YAML = """\
# Every frame is in train. Move whole study ids to val: frames of one patient are near copies.
train: images/train
val: images/val
names:
  0: polyp
"""


def write_yolo(output_directory: Path, sources: Iterable[ExportSource], polygons: bool) -> None:
    """Write `data.yaml`, `images/train/` and `labels/train/`, with `polygons` or else boxes."""
    for name in ("images/train", "labels/train", "images/val", "labels/val"):
        (output_directory / name).mkdir(parents=True)
    for source in sources:
        for result, jpeg in source.iter_examples():
            assert result.size is not None
            stem, labels = source.format_stem(result.frame), source.get_labels(result)
            if polygons and any(label.polyp.outline is None for label in labels):
                source.skipped_counts[
                    "frames with a drawn box, which yolo takes but not yolo-seg"
                ] += 1
                continue
            text = "".join(_format_label_line(label, result.size, polygons) for label in labels)
            (output_directory / "labels/train" / f"{stem}.txt").write_text(text, encoding="ascii")
            if jpeg:
                (output_directory / "images/train" / f"{stem}.jpg").write_bytes(jpeg)
            source.count_frame(labels)
    (output_directory / "data.yaml").write_text(_DATA_YAML, encoding="ascii")


def format_box_line(box: Box, size: Size) -> str:
    """Return `box` as a line of class and cxcywh, normalised by the image's (width, height)."""
    centre = box.x + box.width / 2, box.y + box.height / 2
    return _format_line([*centre, box.width, box.height], size)


def _format_label_line(label: Label, size: Size, is_polygon: bool) -> str:
    if is_polygon:
        return _format_line((label.points + _VERTEX_OFFSET).ravel().tolist(), size)
    return format_box_line(label.polyp.box, size)


def _format_line(coordinates: Sequence[float], size: Size) -> str:
    normalised = np.reshape(coordinates, (-1, 2)) / size
    return "0 " + " ".join(f"{value:.7f}" for value in normalised.ravel().tolist()) + "\n"
