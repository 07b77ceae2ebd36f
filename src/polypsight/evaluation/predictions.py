"""Reads predictions from any tool: result directories, masks, probability maps or box files."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from polypsight.core.errors import InputError
from polypsight.core.geometry import Size
from polypsight.core.result import FrameResult
from polypsight.datasets.annotations import BoxAnnotation
from polypsight.datasets.annotations.coco import read_json_annotations
from polypsight.datasets.annotations.reader import (
    filter_polyp_classes,
    is_annotation_name,
    read_annotations,
)
from polypsight.datasets.annotations.yolo import read_class_names
from polypsight.datasets.masks import MaskEncoding, detect_encoding, read_grey_map
from polypsight.datasets.pairing import normalise_name
from polypsight.formats.result_directory import ResultDirectory, find_result_directories
from polypsight.formats.results import (
    FRAMES_NAME,
    PROBABILITIES_DIRECTORY,
    format_frame_stem,
    is_result_directory,
    make_image_stems,
    read_frames,
)
from polypsight.media.filesystem import IMAGE_SUFFIXES, list_directory


@dataclass(frozen=True, slots=True, eq=False)
class Prediction:
    """One frame's prediction: a polypsight `result`, a `grey` mask or map, or `boxes`."""

    name: Path  # the key for pairing with a sample; for a result, the path of its input image
    result: FrameResult | None = None
    grey: Path | None = None  # with a `result`, its saved probability map
    encoding: MaskEncoding = field(default_factory=MaskEncoding)
    boxes: tuple[BoxAnnotation, ...] | None = None
    size: Size | None = None  # of the frame, if a box file states it
    image_id: int | str | None = None  # set if only a COCO id identifies the frame
    recording: ResultDirectory | None = None  # where `result` was read from

    @property
    def is_missing(self) -> bool:
        """Whether the frame was unreadable or dropped, so that the model did not run on it."""
        result = self.result
        return result is not None and (result.size is None or result.status == "dropped")


@dataclass
class PredictionSet:
    """One method's predictions, read from `path`."""

    path: Path
    frames: list[Prediction]
    format_name: str  # for display
    has_masks: bool
    has_scores: bool
    omits_empty_frames: bool = False  # the format cannot list a frame that has no boxes
    notes: list[str] = field(default_factory=list)


def read_predictions(path: Path) -> PredictionSet:
    """Read the predictions at or below `path`. Result directories take precedence over files."""
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    if path.name == FRAMES_NAME and is_result_directory(path.parent):
        return _read_results(path.parent, [ResultDirectory(path.parent.absolute())])
    candidates = find_result_directories(path.absolute()) if path.is_dir() else ()
    # Another tool may save its own `run.json` beside its masks.
    if directories := [
        directory for directory in candidates if is_result_directory(directory.path)
    ]:
        return _read_results(path, directories)
    files = list(_iter_files(path.absolute(), set()))
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    box_files = [
        file for file in files if is_annotation_name(file.name) or file.suffix.lower() == ".json"
    ]
    if {normalise_name(file.name) for file in images} & {
        normalise_name(file.name) for file in box_files
    }:
        raise InputError(
            f"{path}: holds images and box files of the same names; "
            "name a directory that holds only the masks, or only the box files"
        )
    return _read_masks(path, images) if images else _read_boxes(path, box_files)


def _iter_files(path: Path, visited: set[Path]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif path.resolve() not in visited:  # symlinks can form a cycle
        visited.add(path.resolve())
        for entry in list_directory(path):
            yield from _iter_files(entry, visited)


def _read_results(path: Path, directories: list[ResultDirectory]) -> PredictionSet:
    predictions = PredictionSet(path, [], "polypsight results", has_masks=True, has_scores=True)
    models = set()
    for directory in directories:
        run = directory.run
        _ = directory.finding_tracks  # reports a corrupt `findings.json` before scoring starts
        predictions.has_masks &= run.model.outlines
        models.add((run.model.name, run.model.fingerprint))
        if run.status != "complete":
            predictions.notes.append(f"The run in {directory.path.name} is partial: {run.cause}.")
        predictions.frames += _iter_run_predictions(directory)
    if len(models) > 1:
        names = ", ".join(sorted(name for name, _ in models))
        predictions.notes.append(f"The results come from {len(models)} different models: {names}.")
    return predictions


def _iter_run_predictions(directory: ResultDirectory) -> Iterator[Prediction]:
    results = [replace(result, view=None) for result in read_frames(directory.path)]
    if directory.is_video:
        parent = directory.input_path.with_suffix("")
        names = stems = [format_frame_stem(result.frame) for result in results]
    else:
        parent = directory.input_path.parent if directory.kind == "image" else directory.input_path
        names = [result.name or format_frame_stem(result.frame) for result in results]
        stems = make_image_stems(names)
    encoding = MaskEncoding("grey map")
    for result, name, stem in zip(results, names, stems, strict=True):
        map_path = directory.path / PROBABILITIES_DIRECTORY / f"{stem}.png"
        saved_path = map_path if map_path.is_file() else None
        yield Prediction(parent / name, result, saved_path, encoding, recording=directory)


def _read_masks(path: Path, files: list[Path]) -> PredictionSet:
    encoding = detect_encoding(files)
    if encoding.kind == "colour" and all(_is_photo(file, encoding) for file in files[:3]):
        raise InputError(
            f"{files[0]}: looks like a photo or an overlay, not a mask; "
            "pass the predictions first, and then the ground truth"
        )
    frames = [Prediction(file, grey=file, encoding=encoding) for file in files]
    format_name = "grey maps" if encoding.is_graded else f"{encoding.kind} masks"
    return PredictionSet(path, frames, format_name, has_masks=True, has_scores=encoding.is_graded)


def _is_photo(path: Path, encoding: MaskEncoding) -> bool:
    """Return whether over 15% of the pixels are mid-tones, which a colour mask lacks."""
    grey = read_grey_map(path, encoding)
    return bool(((grey > 31) & (grey < 224)).mean() > 0.15)


def _read_boxes(path: Path, files: list[Path]) -> PredictionSet:
    predictions = PredictionSet(path, [], "boxes", has_masks=False, has_scores=False)
    get_class_names = cache(read_class_names)
    for file in files:
        if file.suffix.lower() != ".json":
            frames = read_annotations(file, get_class_names(file.parent))
        elif (json_frames := read_json_annotations(file)) is not None:
            frames = filter_polyp_classes(json_frames)
        else:
            continue  # settings or metrics, saved beside the predictions
        predictions.omits_empty_frames |= not frames
        for frame in frames:
            is_unnamed = frame.image_id is not None and frame.name == str(frame.image_id)
            predictions.omits_empty_frames |= is_unnamed
            predictions.has_scores |= any(box.score is not None for box in frame.boxes)
            name, image_id = file.parent / frame.name, frame.image_id if is_unnamed else None
            predictions.frames.append(
                Prediction(name, boxes=frame.boxes, size=frame.size, image_id=image_id)
            )
    if not predictions.frames and not predictions.omits_empty_frames:
        raise InputError(
            f"{path}: holds no polypsight results, masks, or COCO, YOLO, VOC or PolypGen boxes"
        )
    return predictions
