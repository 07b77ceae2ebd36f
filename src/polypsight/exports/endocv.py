"""Export the EndoCV submission format: a TIFF mask for each frame, and one COCO file of boxes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import tifffile

from polypsight.core.polyp import rasterise_polyps
from polypsight.core.result import FrameResult
from polypsight.exports.coco import POLYP_CATEGORY, CocoImage, write_coco_file
from polypsight.exports.labels import ExportSource


class SubmissionFrame(NamedTuple):
    sequence: str
    stem: str
    result: FrameResult
    has_outlines: bool  # False for a box detector, which gets no mask file


def write_endocv(output_directory: Path, sources: Iterable[ExportSource]) -> None:
    """Write the reviewed results of `sources` as a submission."""
    frames = (frame for source in sources for frame in _iter_reviewed_frames(source))
    write_submission(output_directory, frames)


def write_submission(output_directory: Path, frames: Iterable[SubmissionFrame]) -> None:
    """Write `<sequence>_pred/<stem>.tif` and `detections.json` for the analysed `frames`.

    The boxes include unconfirmed candidates, because average precision ranks them by score.
    """
    images = (_export_frame(output_directory, frame) for frame in frames if frame.result.size)
    header = {"info": {}, "categories": [POLYP_CATEGORY]}
    write_coco_file(output_directory / "detections.json", header, images, compact=False)


def _export_frame(output_directory: Path, frame: SubmissionFrame) -> CocoImage:
    """Write the frame's mask, and return its COCO fields."""
    sequence, stem, result, has_outlines = frame
    assert result.size is not None
    if has_outlines:
        mask_directory = output_directory / f"{sequence}_pred"
        mask_directory.mkdir(exist_ok=True)
        # Lossless, because the challenge's scorer would count JPEG noise as foreground.
        mask = rasterise_polyps(result.polyps, result.size)
        tifffile.imwrite(mask_directory / f"{stem}.tif", mask, compression="zlib")
    name = f"{sequence}/{stem}{Path(result.name or '').suffix or '.jpg'}"
    annotations = [
        {"bbox": polyp.box, "area": polyp.box.area, "score": polyp.score, "iscrowd": 0}
        for polyp in (*result.polyps, *result.candidates)
    ]
    return {"file_name": name, "width": result.size[0], "height": result.size[1]}, annotations


def _iter_reviewed_frames(source: ExportSource) -> Iterator[SubmissionFrame]:
    for result, _ in source.render_frames(range(source.frame_count), lambda _: None):
        if result.size is None:
            source.skipped_counts["frames that were not analysed"] += 1
            continue
        labels = source.get_labels(result)
        source.count_frame(labels)
        polyps = tuple(label.polyp for label in labels)
        candidates = () if source.options.reviewed_only else result.candidates
        stem = source.format_stem(result.frame).removeprefix(f"{source.id}_")
        reviewed = replace(result, polyps=polyps, candidates=candidates)
        yield SubmissionFrame(source.id, stem, reviewed, source.recording.run.model.outlines)
