"""Export CVAT XML 1.1: tracks for a video or sequence, and per-image shapes for stills."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import numpy as np

from polypsight.core.execution import count_usable_cpus
from polypsight.core.geometry import Size
from polypsight.core.result import FrameResult, draw_notice
from polypsight.exports.labels import ExportSource, Label, encode_redacted_jpeg, redact_frame
from polypsight.media.video_writer import VideoWriter

_ATTRIBUTES = ("finding", "label_source", "notes")
_TEXT_ATTRIBUTE = {"mutable": False, "input_type": "text", "default_value": "", "values": ""}


def write_cvat(output_directory: Path, sources: Iterable[ExportSource], polygons: bool) -> None:
    """Write `<id>/annotations.xml` and the task's `video.mp4` or `images/` for each of `sources`.

    `polygons` selects polygons instead of boxes for the labels that have an outline.
    """
    for source in sources:
        directory, root = output_directory / source.id, Element("annotations")
        directory.mkdir()
        SubElement(root, "version").text = "1.1"
        task = SubElement(SubElement(root, "meta"), "task")
        (_add_tracks if source.is_moving else _add_images)(root, task, directory, source, polygons)
        label = SubElement(SubElement(task, "labels"), "label")
        _add_fields(label, name="polyp", type="any")
        attributes = SubElement(label, "attributes")
        for name in _ATTRIBUTES:
            _add_fields(SubElement(attributes, "attribute"), name=name, **_TEXT_ATTRIBUTE)
        indent(root)
        ElementTree(root).write(directory / "annotations.xml", "utf-8", xml_declaration=True)


def _add_tracks(
    root: Element, task: Element, directory: Path, source: ExportSource, polygons: bool
) -> None:
    tracks: dict[int, dict[int, Label]] = defaultdict(dict)
    size, frame_count = source.recording.size, source.frame_count
    assert size is not None
    for result in _export_video(source, directory / "video.mp4", size):
        labels = source.get_labels(result)
        if labels and result.size != size:  # a task's video has one frame size
            source.skipped_counts["labels in frames of another size than the first"] += len(labels)
            labels = []
        for label in labels:
            tracks[label.track][result.frame] = label
        source.count_frame(labels)
    source.exported_counts["frames"] = frame_count
    _add_task_fields(task, source, frame_count, "interpolation")
    _add_fields(SubElement(task, "original_size"), width=size[0], height=size[1])
    for track_id, by_frame in sorted(tracks.items()):
        labels = list(by_frame.values())
        is_polygon = polygons and all(label.polyp.outline is not None for label in labels)
        origin = _get_origin(labels[0])
        track = SubElement(root, "track", id=str(track_id), label="polyp", source=origin)
        for frame, label in by_frame.items():
            _add_shape(track, label, is_polygon, frame=frame, keyframe=1, outside=0)
            # Without an `outside` keyframe, CVAT would interpolate the shape into later frames.
            if frame + 1 not in by_frame and frame + 1 < frame_count:
                _add_shape(track, label, is_polygon, frame=frame + 1, keyframe=1, outside=1)


def _add_images(
    root: Element, task: Element, directory: Path, source: ExportSource, polygons: bool
) -> None:
    (directory / "images").mkdir()
    frames = source.render_frames(range(source.frame_count), encode_redacted_jpeg)
    readable_frames = ((result, jpeg) for result, jpeg in frames if result.size)
    for image_id, (result, jpeg) in enumerate(readable_frames):
        assert result.size is not None
        name, labels = source.format_image_name(result), source.get_labels(result)
        width, height = map(str, result.size)
        image = SubElement(root, "image", id=str(image_id), name=name, width=width, height=height)
        for label in labels:
            is_polygon = polygons and label.polyp.outline is not None
            _add_shape(image, label, is_polygon, label="polyp", source=_get_origin(label))
        if jpeg:
            (directory / "images" / name).write_bytes(jpeg)
        source.count_frame(labels)
    _add_task_fields(task, source, len(root.findall("image")), "annotation")


def _export_video(source: ExportSource, path: Path, size: Size) -> Iterator[FrameResult]:
    """Yield each result and, if images are exported, encode its frame into `path`."""
    frames = source.render_frames(source.select_sequence_frames(), redact_frame)
    if not source.options.images:
        yield from (result for result, _ in frames)
        return
    with closing(VideoWriter(path, count_usable_cpus())) as writer:
        for result, image in frames:
            size = result.size or size
            if image is None:  # a placeholder keeps the indices after unreadable or dropped frames
                image = np.zeros((size[1], size[0], 3), np.uint8)
                draw_notice(image, "unreadable")
            writer.write(image, source.recording.times[result.frame])
            yield result


def _add_task_fields(task: Element, source: ExportSource, size: int, mode: str) -> None:
    _add_fields(task, name=source.id, size=size, mode=mode, start_frame=0, stop_frame=size - 1)


def _get_origin(label: Label) -> str:
    return "auto" if label.entry.finding else "manual"


def _add_shape(parent: Element, label: Label, is_polygon: bool, /, **fields: object) -> None:
    if is_polygon:  # integer coordinates are pixel corners in CVAT, and pixel centres in outlines
        fields["points"] = ";".join(f"{x},{y}" for x, y in (label.points + 0.5).tolist())
    else:
        fields |= dict(zip(("xtl", "ytl", "xbr", "ybr"), label.polyp.box.edges, strict=True))
    attributes = {name: str(value) for name, value in fields.items()}
    shape = SubElement(parent, "polygon" if is_polygon else "box", attributes, occluded="0")
    values = label.entry.label, label.source, "\n".join(label.entry.notes)
    for name, value in zip(_ATTRIBUTES, values, strict=True):
        SubElement(shape, "attribute", name=name).text = value


def _add_fields(parent: Element, **fields: object) -> None:
    for name, value in fields.items():
        SubElement(parent, name).text = str(value)
