"""Discover the samples below a directory from layouts, JSON annotation files and split lists."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from polypsight.core.errors import InputError
from polypsight.datasets.annotations import FrameAnnotations
from polypsight.datasets.annotations.coco import read_json_annotations
from polypsight.datasets.annotations.reader import filter_polyp_classes
from polypsight.datasets.directory_tree import Directory, DirectoryTree, normalise_path
from polypsight.datasets.layouts import match_layout, read_annotation_files, read_matched_directory
from polypsight.datasets.masks import is_photograph
from polypsight.datasets.metadata import infer_path_metadata, parse_split_name
from polypsight.datasets.pairing import is_file_type_directory, is_image_directory, pair_names
from polypsight.datasets.sample import DatasetContents, Sample, attach_annotations
from polypsight.formats.tables import read_text

_MAX_JSON_FILES = 20  # a directory with more has one JSON file per frame, which is not COCO
_MAX_IMAGE_ROOTS = 50
_EXPECTED_LAYOUTS = (
    "images/ beside masks/, labels/ (YOLO) or Annotations/ (VOC); a COCO file; a splits.csv with "
    "image and mask columns; or a public dataset as downloaded"
)


def discover_samples(
    tree: DirectoryTree, root: Path, directories: list[Directory]
) -> DatasetContents:
    """Return the contents of `directories`, which are `root` or its descendants."""
    results = [match_layout(tree, directory) for directory in directories if directory.files]
    matches = [match for match in results if match]
    ignored = {path for match in matches for path in match.ignored_paths}
    mask_directories = {m.masks[0].parent for m in matches if m.masks and not m.layout.beside}

    def is_input_directory(path: Path) -> bool:
        return path not in mask_directories and ignored.isdisjoint((path, *path.parents))

    contents = DatasetContents()
    for match in matches:
        if is_input_directory(match.directory):
            contents.extend(read_matched_directory(tree, root, match))
    directories = [directory for directory in directories if is_input_directory(directory.path)]
    for json_files in (directory.filter_files(".json") for directory in directories):
        for path in json_files if len(json_files) <= _MAX_JSON_FILES else ():
            add_json_annotations(contents, tree, root, path)
    for directory in directories:
        for path in _find_split_lists(tree, directory.path):
            _apply_split_list(contents, path, directory.path)
    used = {path for s in contents.samples + contents.orphan_labels for path in (s.image, s.mask)}
    images = (path for directory in directories for path in directory.images)
    contents.unused_images = [path for path in images if path not in used]
    if all(sample.label != "none" for sample in contents.samples):
        contents.layouts = [name for name in contents.layouts if name != "unlabelled images"]
    return contents


def discover_orphan_labels(
    tree: DirectoryTree, root: Path, directories: list[Directory]
) -> DatasetContents:
    """Return the contents of `directories` that hold only masks or only annotation files."""
    contents = DatasetContents(layouts=["labels alone"])
    has_masks = any(directory.images for directory in directories)
    for directory in directories:
        below_root = [p for p in (directory.path, *directory.path.parents) if root in p.parents]
        sequence_directories = below_root if is_file_type_directory(root.name) else []
        template = infer_path_metadata(tree, root, directory.path, sequence_directories)
        if masks := directory.images:
            if is_photograph(masks[0]) and is_photograph(masks[-1]):
                raise create_unknown_layout_error(root, directories)
            contents.orphan_labels += [replace(template, mask=mask) for mask in masks]
        elif not has_masks:
            for file, frame in read_annotation_files(contents, directory.annotation_files):
                orphan = replace(template, declared_path=file.parent / frame.name)
                contents.orphan_labels.append(attach_annotations(orphan, frame, file))
    return contents


def create_unknown_layout_error(root: Path, directories: list[Directory]) -> InputError:
    """Return an error that summarises the files in `directories` and the expected layouts."""
    summaries = []
    for directory in directories:
        counts = Counter(file.suffix.lower() or "other" for file in directory.files)
        summary = " and ".join(f"{count} {suffix}" for suffix, count in counts.most_common(2))
        name = directory.path.relative_to(root).as_posix()
        summaries += [f"{summary} in {name}/"] if summary else []
    remainder = f" and files in {len(summaries) - 4} more directories" if summaries[4:] else ""
    return InputError(
        f"{root}: no labelled images in a known layout; found "
        f"{', '.join(summaries[:4]) or 'no files'}{remainder}.\nExpected {_EXPECTED_LAYOUTS}."
    )


def add_json_annotations(
    contents: DatasetContents, tree: DirectoryTree, root: Path, path: Path
) -> None:
    """Attach the boxes in the JSON file `path` to `contents`, creating any missing samples."""
    samples = contents.samples
    # Next to masks, a JSON file is supplementary: it may be invalid, or cover other images.
    is_supplementary = any(isinstance(sample.mask, Path) for sample in samples)
    try:
        frames = filter_polyp_classes(read_json_annotations(path) or [])
    except InputError as error:
        contents.errors += [] if is_supplementary else [error]
        return
    scores = [box.score for frame in frames for box in frame.boxes]
    # Dataset directories may contain predictions; some tools score every ground-truth box as 1.
    if not frames or (path != root and any(score not in (None, 1) for score in scores)):
        return
    contents.layouts.append("COCO" if frames[0].image_id is not None else "Kvasir-SEG boxes")
    split = "" if path == root else _find_split_name(path.stem)
    indices = {sample.image: index for index, sample in enumerate(samples)}
    for frame, image in zip(frames, _resolve_images(tree, path, frames), strict=True):
        if image and image not in indices:
            indices[image] = len(samples)
            samples.append(_create_sample(tree, root, path, frame, image))
        if image:
            sample = samples[indices[image]]
            if sample.image_id is not None and split and sample.split not in ("", split):
                contents.errors.append(_create_split_conflict_error(sample, split))
            sample = replace(sample, split=split or sample.split)
            samples[indices[image]] = attach_annotations(sample, frame, path)
        elif not is_supplementary:
            sample = _create_sample(tree, root, path, frame, None)
            sample = replace(sample, split=split or sample.split)
            contents.orphan_labels.append(attach_annotations(sample, frame, path))


def _create_sample(
    tree: DirectoryTree, root: Path, json_path: Path, frame: FrameAnnotations, image: Path | None
) -> Sample:
    """Directories within a relative `frame.name` are treated as sequences."""
    path = image or normalise_path(json_path.parent / frame.name)
    depth = 0 if frame.name.startswith(("/", "..")) or ":" in frame.name else frame.name.count("/")
    directory = path.parent if image or depth else json_path.parent
    template = infer_path_metadata(tree, root, directory, path.parents[:depth])
    return replace(template, image=image, declared_path=None if image else path)


def _resolve_images(
    tree: DirectoryTree, json_path: Path, frames: Sequence[FrameAnnotations]
) -> list[Path | None]:
    """Return each frame's image. COCO specifies no image root, so the best candidate is used."""
    split = _find_split_name(json_path.stem) or parse_split_name(json_path.parent.name)
    roots = [json_path.parent]
    if is_file_type_directory(json_path.parent.name):  # such as `annotations`
        roots.append(json_path.parent.parent)
    for root in roots:  # breadth-first: appends `images`, `val2017`, `images/val`
        roots += [
            child
            for child in tree[root].subdirectories
            if len(roots) < _MAX_IMAGE_ROOTS and child not in roots and _is_image_root(child, split)
        ]
    best: list[Path | None] = [None] * len(frames)
    for root in roots:
        paths = [normalise_path(root / frame.name) for frame in frames]
        best = max(best, [path if path.is_file() else None for path in paths], key=_count_resolved)
    for root in roots if not any(best) else ():  # other extensions, or another machine's paths
        images = tree[root].images
        indices = pair_names([frame.name for frame in frames], [image.name for image in images])
        best = max(best, [None if i is None else images[i] for i in indices], key=_count_resolved)
    return best


def _is_image_root(directory: Path, split: str) -> bool:
    if directory_split := parse_split_name(directory.name):
        return directory_split == split
    return is_image_directory(directory.name) or directory.name == "data"


def _count_resolved(images: list[Path | None]) -> int:
    return sum(image is not None for image in images)


def _find_split_name(stem: str) -> str:
    return next(filter(None, map(parse_split_name, re.split(r"[ _.-]", stem))), "")


def _find_split_lists(tree: DirectoryTree, directory: Path) -> list[Path]:
    """Return `train.txt`, `val.txt` and `test.txt` from `directory` or from VOC's `ImageSets`."""
    for prefix in ("", "ImageSets/Main/", "ImageSets/Segmentation/"):
        if paths := tree.find_paths(directory, prefix + r"(train|val|valid|test)\.txt"):
            return paths
    return []


def _apply_split_list(contents: DatasetContents, path: Path, scope: Path) -> None:
    """Assign the split of a list such as `val.txt` to the listed samples below `scope`."""
    samples, split = contents.samples, parse_split_name(path.stem)
    names = list(dict.fromkeys(filter(None, map(str.strip, read_text(path).splitlines()))))
    indices = [index for index, sample in enumerate(samples) if scope in sample.path.parents]
    paths = [samples[index].path.relative_to(scope) for index in indices]
    for index, match in zip(indices, pair_names(paths, names), strict=True):
        if match is not None and samples[index].split not in ("", split):
            contents.errors.append(_create_split_conflict_error(samples[index], split))
        elif match is not None:
            samples[index] = replace(samples[index], split=split)


def _create_split_conflict_error(sample: Sample, split: str) -> InputError:
    return InputError(f"{sample.path}: is in both {sample.split} and {split}")
