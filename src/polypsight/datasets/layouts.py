"""Match one directory against the layouts in `layouts.toml`, and build its samples."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from polypsight.core.errors import InputError
from polypsight.datasets.annotations import FrameAnnotations
from polypsight.datasets.annotations.reader import read_annotations
from polypsight.datasets.annotations.yolo import read_class_names
from polypsight.datasets.directory_tree import Directory, DirectoryTree
from polypsight.datasets.metadata import infer_path_metadata, load_catalogue, parse_split_name
from polypsight.datasets.pairing import is_mask_name, normalise_name, pair_names
from polypsight.datasets.sample import DatasetContents, Sample, attach_annotations
from polypsight.formats.tables import read_table
from polypsight.media.filesystem import get_natural_sort_key

_MAX_PATTERN_DEPTH = 4  # trailing path components that a layout's `images` pattern can match

_SourcedFrames = list[tuple[Path, FrameAnnotations]]  # each frame with its annotation file


@dataclass(frozen=True)
class Layout:
    """One entry of `layouts.toml`, whose header documents the fields."""

    name: str
    images: str
    masks: Sequence[str] = ()
    boxes: Sequence[str] = ()
    listings: Sequence[str] = ()
    ignore: Sequence[str] = ()
    beside: bool = False
    missing: str = "none"
    optional: bool = False
    dataset: str = ""
    split: str = ""
    sequence: str | None = None
    centre: str = ""
    columns: Mapping[str, str] = field(default_factory=dict)
    order: str = ""
    frame: str = ""
    table: Sequence[str] = ()


@dataclass(frozen=True)
class LayoutMatch:
    """An image directory and the label files that its layout resolves to."""

    layout: Layout
    directory: Path
    base: Path  # the parent of the path components that the layout matched
    groups: dict[str, str]  # the named groups of the `images` pattern
    images: list[Path]
    masks: list[Path]
    annotation_files: list[Path]
    ignored_paths: list[Path]


def match_layout(tree: DirectoryTree, directory: Directory) -> LayoutMatch | None:
    """Return the first layout that matches the path of `directory` and whose labels exist."""
    parts = directory.path.parts[1:]
    for layout in _load_layouts():
        for depth in range(1, min(_MAX_PATTERN_DEPTH, len(parts)) + 1):
            if path_match := re.fullmatch(layout.images, "/".join(parts[-depth:]), re.IGNORECASE):
                base, groups = directory.path.parents[depth - 1], path_match.groupdict("")
                if match := _resolve_label_files(tree, layout, directory, base, groups):
                    return match
    return None


def read_matched_directory(tree: DirectoryTree, root: Path, match: LayoutMatch) -> DatasetContents:
    """Pair the images of `match` with their labels. `root` is the directory the user passed."""
    layout, template = match.layout, _create_template_sample(tree, root, match)
    if layout.frame:
        return DatasetContents(_create_video_samples(match, template), layouts=[layout.name])
    samples = [replace(template, image=image) for image in match.images]
    contents = DatasetContents(samples, layouts=[layout.name])
    _attach_masks(contents, match.masks, template)
    frames = read_annotation_files(contents, match.annotation_files)
    _attach_boxes(contents, frames, template)
    # YOLO's convention: an image without objects needs no label file.
    is_yolo = layout.missing == "yolo" and not contents.errors and not contents.orphan_labels
    is_yolo = is_yolo and any(box.is_normalised for _, frame in frames for box in frame.boxes)
    for index, sample in enumerate(contents.samples):
        if sample.label == "none" and (is_yolo or layout.missing == "empty"):
            contents.samples[index] = replace(sample, boxes=())
            contents.assumed_empty += [sample.path] if is_yolo else []
    if layout.order and template.sequence:
        contents.samples = _sort_samples(contents.samples, layout.order)
    return contents


def read_annotation_files(contents: DatasetContents, files: Sequence[Path]) -> _SourcedFrames:
    """Return the frames in one directory's `files`, appending read errors to `contents.errors`."""
    frames = []
    class_names = read_class_names(files[0].parent) if files else {}
    for file in files:
        try:
            frames += [(file, frame) for frame in read_annotations(file, class_names)]
        except InputError as error:
            contents.errors.append(error)
    return frames


@cache
def _load_layouts() -> list[Layout]:
    return [Layout(**entry) for entry in load_catalogue()["layout"]]


def _resolve_label_files(
    tree: DirectoryTree, layout: Layout, directory: Directory, base: Path, groups: dict[str, str]
) -> LayoutMatch | None:
    escaped = {name: re.escape(value) for name, value in groups.items()}

    def find_paths(templates: Sequence[str]) -> list[Path]:
        patterns = (template.format(**escaped) for template in templates)
        return [path for pattern in patterns for path in tree.find_paths(base, pattern)]

    mask_lists = [tree[path].images for path in find_paths(layout.masks) if path.is_dir()]
    box_lists = [tree[path].annotation_files for path in find_paths(layout.boxes) if path.is_dir()]
    masks, box_files = next(filter(None, mask_lists), []), next(filter(None, box_lists), [])
    images = directory.videos if layout.frame else directory.images
    if layout.beside:
        masks = [path for path in images if is_mask_name(path.name)]
        images = [path for path in images if not is_mask_name(path.name)]
        keys = {normalise_name(path.name) for path in images}
        has_boxes = any(normalise_name(path.name) in keys for path in directory.annotation_files)
        box_files = directory.annotation_files if has_boxes else []
    box_files = box_files + find_paths(layout.listings)[:1]
    if not images or not (masks or box_files or layout.optional):
        return None
    ignored = find_paths(layout.ignore)
    return LayoutMatch(layout, directory.path, base, groups, images, masks, box_files, ignored)


def _create_template_sample(tree: DirectoryTree, root: Path, match: LayoutMatch) -> Sample:
    """Return a sample with the metadata common to every frame of the directory."""
    layout, groups, directory = match.layout, match.groups, match.directory
    depth = groups.get("below", "").count("/") + (groups.get("clip") == directory.parent.name) * 2
    # Subdirectories of `images` are sequences, unless the user passed one of them as `root`.
    candidates = [directory, *directory.parents][:depth]
    sequence_directories = [path for path in candidates if root in path.parents or "clip" in groups]
    inferred = infer_path_metadata(tree, root, directory, sequence_directories)
    sequence = "" if layout.dataset else inferred.sequence
    if layout.sequence and groups.get("clip") != "":
        sequence = layout.sequence.format(**groups)
    columns = {name: template.format(**groups) for name, template in layout.columns.items()}
    return replace(
        inferred,
        dataset=layout.dataset or inferred.dataset,
        split=parse_split_name(layout.split.format(**groups)) or inferred.split,
        sequence=sequence,
        centre=layout.centre.format(**groups) or inferred.centre,
        columns=columns | _read_sequence_columns(match, sequence),
    )


def _read_sequence_columns(match: LayoutMatch, sequence: str) -> dict[str, str]:
    if not match.layout.table or not (path := match.base / match.layout.table[0]).is_file():
        return {}
    _, key_column, *columns = match.layout.table
    rows = [row for row in read_table(path, [key_column]).rows if row[key_column] == sequence]
    return {name: row[name] for row in rows for name in columns if name in row}


def _match_labels(samples: Sequence[Sample], labels: Sequence[Path]) -> list[int | None]:
    """Return each label's sample index. The layout has fixed the directories: only names count."""
    try:
        matches = pair_names([sample.path.name for sample in samples], [p.name for p in labels])
    except InputError as error:
        raise InputError(f"{samples[0].path.parent}: {error}") from error
    sample_indices = {label_index: index for index, label_index in enumerate(matches)}
    return [sample_indices.get(label_index) for label_index in range(len(labels))]


def _attach_masks(contents: DatasetContents, masks: Sequence[Path], template: Sample) -> None:
    for mask, index in zip(masks, _match_labels(contents.samples, masks), strict=True):
        if index is None:
            contents.orphan_labels.append(replace(template, mask=mask))
        else:
            contents.samples[index] = replace(contents.samples[index], mask=mask)


def _attach_boxes(contents: DatasetContents, frames: _SourcedFrames, template: Sample) -> None:
    samples, paths = contents.samples, [file.parent / frame.name for file, frame in frames]
    has_masks = bool(contents.orphan_labels) or any(sample.mask for sample in samples)
    for (file, frame), path, index in zip(
        frames, paths, _match_labels(samples, paths), strict=True
    ):
        try:
            if index is not None:
                samples[index] = attach_annotations(samples[index], frame, file)
            elif not has_masks:
                orphan = replace(template, declared_path=path)
                contents.orphan_labels.append(attach_annotations(orphan, frame, file))
        except InputError as error:
            contents.errors.append(error)


def _create_video_samples(match: LayoutMatch, template: Sample) -> list[Sample]:
    if len(match.images) > 1:
        raise InputError(f"{match.directory}: contains several videos for one directory of masks")
    video, samples = match.images[0], {}
    for mask in match.masks:
        frame_number = re.search(match.layout.frame, mask.stem, re.IGNORECASE)
        if not frame_number or (index := int(frame_number[1]) - 1) < 0 or index in samples:
            raise InputError(f"{mask}: the name must contain a unique frame number, from 1")
        samples[index] = replace(template, image=video, mask=mask, frame=index, order=index)
    return [samples[index] for index in sorted(samples)]


def _sort_samples(samples: Iterable[Sample], pattern: str) -> list[Sample]:
    """Sort by the integer groups of `pattern` in each stem, and set `order` accordingly."""

    def get_sort_key(sample: Sample) -> tuple[list[int], tuple[list[int | str], str]]:
        match = re.search(pattern, sample.path.stem)
        return [*map(int, match.groups())] if match else [], get_natural_sort_key(sample.path.name)

    samples = sorted(samples, key=get_sort_key)
    return [replace(sample, order=order) for order, sample in enumerate(samples)]
