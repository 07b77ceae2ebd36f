"""Export MOTChallenge sequences: one directory for each recording."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from polypsight.exports.labels import ExportSource, encode_redacted_jpeg
from polypsight.media.images import encode_image


def write_mot(output_directory: Path, sources: Iterable[ExportSource]) -> None:
    """Write `<id>/gt/gt.txt`, `seqinfo.ini` and `img1/` for `sources`. Frames count from 1."""
    for source in sources:
        if source.is_moving:
            _write_sequence(output_directory / source.id, source)
        else:
            source.skipped_counts["stills, which have no tracks"] += source.frame_count


def _write_sequence(directory: Path, source: ExportSource) -> None:
    for name in ("gt", "img1"):
        (directory / name).mkdir(parents=True)
    size, times, frame_count = source.recording.size, source.recording.times, source.frame_count
    assert size is not None
    rows, blank_jpeg = [], encode_image(np.zeros(size[::-1], np.uint8), ".jpg")
    for result, jpeg in source.render_frames(source.select_sequence_frames(), encode_redacted_jpeg):
        labels, frame_number = source.get_labels(result), result.frame + 1
        # The last three columns are the "consider in scoring" flag, the class and the visibility.
        rows += [(frame_number, label.track, *label.polyp.box, 1, 1, 1) for label in labels]
        if source.options.images:  # readers require a file for every frame
            (directory / "img1" / f"{frame_number:06d}.jpg").write_bytes(jpeg or blank_jpeg)
        source.count_frame(labels)
    source.exported_counts["frames"] = frame_count
    frame_rate = (frame_count - 1) / (times[-1] - times[0] or 1)
    metadata = {"name": source.id, "imDir": "img1", "frameRate": max(1, round(frame_rate))}
    metadata |= {"seqLength": frame_count, "imWidth": size[0], "imHeight": size[1], "imExt": ".jpg"}
    ini_lines = [f"{key}={' '.join(str(value).split())}" for key, value in metadata.items()]
    files = {
        "gt/gt.txt": [",".join(map(str, row)) for row in sorted(rows)],
        "gt/labels.txt": ["polyp"],
        "seqinfo.ini": ["[Sequence]", *ini_lines],
    }
    for name, lines in files.items():
        (directory / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
