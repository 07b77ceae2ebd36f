"""Export a dataset for `polypsight train`, with rejected regions as hard negatives."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from polypsight.core.geometry import Box, ImageArray
from polypsight.core.polyp import rasterise_polyps
from polypsight.core.result import FrameResult
from polypsight.datasets.manifest import write_manifest
from polypsight.datasets.sample import Sample
from polypsight.exports.labels import (
    MODEL_LABELLED,
    ExportSource,
    find_unlabelled_polyp_frames,
    find_unmatched_polyp_frames,
    redact_frame,
)
from polypsight.exports.yolo import format_box_line
from polypsight.media.images import write_image

_DATASET_NAME = "reviewed"
_CROP_SCALES = (2.5, 2.0, 1.5, 1.2, 1.0)  # crop edge over region edge, in order of preference
_MIN_REGION_FRACTION = 0.2  # of the field of view's short edge; limits upscaling in training
_MAX_CROP_AREA_FRACTION = 0.5  # of the field of view: a rejection says nothing of the whole frame
_MIN_CROP_EDGE = 16  # pixels
_LABEL_SOURCE_ORDER = (MODEL_LABELLED, "accepted", "drawn")  # least reliable first


def write_dataset(directory: Path, sources: Iterable[ExportSource]) -> None:
    """Write `splits.csv`, `images/`, `masks/` and `boxes/`, cropped to the field of view."""
    for name in ("images", "masks", "boxes"):
        (directory / name).mkdir()
    samples = [sample for source in sources for sample in _export_samples(directory, source)]
    if samples:
        write_manifest(directory / "splits.csv", samples)


def find_negative_crop(region: Box, field_of_view: Box, polyps: Sequence[Box]) -> Box | None:
    """Return the largest crop of `field_of_view` around `region` that overlaps none of `polyps`.

    All boxes are in frame pixels. Returns None if every crop overlaps a polyp or is too small.
    """
    edge = max(*region[2:], _MIN_REGION_FRACTION * min(field_of_view[2:]))
    crops = [_centre_square(region, round(edge * scale), field_of_view) for scale in _CROP_SCALES]
    crops = [crop for crop in crops if crop.area <= _MAX_CROP_AREA_FRACTION * field_of_view.area]
    for crop in [*crops, region.intersection(field_of_view)]:
        has_overlap = any(crop.intersection(polyp).area for polyp in polyps)
        if not has_overlap and min(crop[2:]) >= _MIN_CROP_EDGE:
            return crop
    return None


def _centre_square(region: Box, edge: int, bounds: Box) -> Box:
    """Centre a square on `region`, then shift and clip it to lie within `bounds`."""
    width, height = min(edge, bounds.width), min(edge, bounds.height)
    x, y = region.x + (region.width - width) // 2, region.y + (region.height - height) // 2
    left, top, right, bottom = bounds.edges
    return Box(max(left, min(x, right - width)), max(top, min(y, bottom - height)), width, height)


def _export_samples(directory: Path, source: ExportSource) -> Iterator[Sample]:
    labelled_frames = source.select_labelled_frames()
    rejected, selected = _select_rejected_polyps(source)
    drawn_boxes = defaultdict(list)
    for missed in source.review.missed:
        drawn_boxes[missed.frame].append(missed.box)
    for result, image in source.render_frames(labelled_frames | selected.keys(), redact_frame):
        if not source.validate_frame(result):
            continue
        assert result.view is not None and image is not None
        if result.frame in labelled_frames:
            yield _export_labelled_frame(directory, source, result, image)
        polyps = drawn_boxes[result.frame] + _list_unrejected_boxes(result, rejected[result.frame])
        for index in selected[result.frame]:
            if crop := find_negative_crop(result.polyps[index].box, result.view.box, polyps):
                path = (
                    directory / "images" / f"{source.format_stem(result.frame)}_rejected{index}.jpg"
                )
                write_image(path, image[crop.slices])
                source.exported_counts["hard negatives"] += 1
                # Crops are not consecutive frames, so they get no sequence.
                yield Sample(path, None, _DATASET_NAME, columns=_build_columns(source, "rejected"))
            else:
                source.skipped_counts["rejected regions that are tiny or touch another polyp"] += 1


def _select_rejected_polyps(
    source: ExportSource,
) -> tuple[dict[int, set[int]], dict[int, list[int]]]:
    """Return polyp indices by frame: all the rejected ones, and those selected as negatives."""
    rejected: dict[int, set[int]] = defaultdict(set)
    selected: dict[int, list[int]] = defaultdict(list)
    excluded = find_unlabelled_polyp_frames(source.recording)
    excluded |= find_unmatched_polyp_frames(source.recording)
    for entry in (entry for entry in source.entries if entry.status == "rejected"):
        by_frame = entry.get_polyp_indices()
        for frame, indices in by_frame.items():
            rejected[frame].update(indices)
        excluded_count = len(excluded & by_frame.keys())
        source.skipped_counts["rejected regions that a polyp may lie beside"] += excluded_count
        for frame in source.subsample_frames(
            [frame for frame in by_frame if frame not in excluded]
        ):
            selected[frame] += by_frame[frame]
    return rejected, selected


def _list_unrejected_boxes(result: FrameResult, rejected_indices: set[int]) -> list[Box]:
    """List the other polyps' boxes, and those of candidates that overlap no rejected polyp."""
    rejected = [result.polyps[index].box for index in rejected_indices]
    return [
        polyp.box for index, polyp in enumerate(result.polyps) if index not in rejected_indices
    ] + [
        candidate.box
        for candidate in result.candidates
        if not any(candidate.box.intersection(box).area for box in rejected)
    ]


def _export_labelled_frame(
    directory: Path, source: ExportSource, result: FrameResult, image: ImageArray
) -> Sample:
    assert result.view is not None and result.size is not None
    crop, stem, labels = (
        result.view.box,
        source.format_stem(result.frame),
        source.get_labels(result),
    )
    image_path, mask_path, box_path = directory / "images" / f"{stem}.jpg", None, None
    write_image(image_path, image[crop.slices])
    polyps = [label.polyp for label in labels]
    if any(polyp.outline is None for polyp in polyps):  # training derives a mask from each box
        box_path = directory / "boxes" / f"{stem}.txt"
        boxes = [polyp.box.intersection(crop) for polyp in polyps]
        boxes = [box._replace(x=box.x - crop.x, y=box.y - crop.y) for box in boxes if box.area]
        box_path.write_text("".join(format_box_line(box, crop[2:]) for box in boxes), "ascii")
    elif polyps:
        mask_path = directory / "masks" / f"{stem}.png"
        write_image(mask_path, rasterise_polyps(polyps, result.size)[crop.slices])
    source.count_frame(labels)
    label_sources = (label.source for label in labels)
    label_source = min(label_sources, key=_LABEL_SOURCE_ORDER.index, default="polyp-free")
    sequence, order = (source.id, result.frame) if source.is_moving else ("", None)
    columns = _build_columns(source, label_source)
    return Sample(
        image_path, mask_path, _DATASET_NAME, "", sequence, order, "", columns, box_file=box_path
    )


def _build_columns(source: ExportSource, label_source: str) -> dict[str, str]:
    return {"recording": source.id, "label_source": label_source}
