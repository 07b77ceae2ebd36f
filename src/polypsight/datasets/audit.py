"""`data check`: a dataset's invalid files, duplicates, leaks between splits and statistics."""

import random
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from pathlib import Path

import cv2
import numpy as np

from polypsight.core.errors import InputError
from polypsight.core.execution import Progress, count_usable_cpus, map_in_order
from polypsight.core.geometry import FloatArray, ImageArray, Mask, Size
from polypsight.core.limits import MAX_COMPARED_FRAMES
from polypsight.datasets import grouping
from polypsight.datasets.annotations import ShapeMask
from polypsight.datasets.directory_tree import DirectoryTree, normalise_path
from polypsight.datasets.grouping import DEFAULT_SIMILARITY, Group, GroupIds, list_groups
from polypsight.datasets.loading import scan_dataset
from polypsight.datasets.masks import MaskEncoding, encodings_of, is_photograph, read_mask
from polypsight.datasets.reading import read_picture
from polypsight.datasets.sample import SPLITS, DatasetContents, Sample
from polypsight.datasets.tsne import compute_tsne
from polypsight.formats.audit import AREA_LIMITS, Audit, FileIssue, Leak, MapPoint, SubsetCounts

_MAX_MAP_POINTS = 1200
# PolypGen's authors count regions above 100 pixels as polyps; small images need a lower threshold.
_MIN_POLYP_PIXELS, _MIN_POLYP_FRACTION = 100, 0.0005
_MAX_BORDER_COVERAGE = 0.9  # no real polyp covers a larger fraction of the image border
_BOX_TOLERANCE = 0.05  # how far a box may extend outside the image, as a fraction of its size


@dataclass
class _Inspection:
    """The result of decoding one sample's image and label."""

    sample: Sample
    signature: grouping.Signature | None = None
    appearance: FloatArray | None = None
    box_areas: list[float] | None = None  # one per polyp; None without a usable label
    issues: list[tuple[str, object, str]] = field(default_factory=list)  # category, file, message

    def add_read_error(self, file: object, error: InputError) -> None:
        self.issues.append(("unreadable", file, str(error).removeprefix(f"{file}: ")))


_PathFormatter = Callable[[object], str]


def audit_dataset(
    path: Path, progress: Progress, with_map: bool = False, similarity: float = DEFAULT_SIMILARITY
) -> Audit:
    """Audit the dataset at `path`, decoding every image and label once.

    `with_map` adds a t-SNE map. `similarity` is the minimum correlation of near-duplicates.
    """
    path, contents = normalise_path(path), scan_dataset(path)
    samples, encodings = contents.samples, encodings_of(contents.samples)
    prefix = (path if path.is_dir() else path.parent).as_posix().rstrip("/") + "/"

    def format_path(file: object) -> str:
        return Path(str(file)).as_posix().removeprefix(prefix)

    def format_group(group: Group) -> list[str]:
        return [format_path(samples[index].path) for index in group]

    progress.start("Checking", len(samples))
    inspections = []
    for inspection in map_in_order(
        lambda sample: _inspect_sample(sample, encodings[sample.dataset]),
        samples,
        count_usable_cpus(),
    ):
        inspections.append(inspection)
        progress.advance()
    signatures = [inspection.signature for inspection in inspections]
    exact_ids = grouping.group_exact_duplicates(samples, signatures)
    near_ids = grouping.group_near_duplicates(samples, signatures, similarity)
    near_ids = grouping.merge_groupings(near_ids, exact_ids)
    near_groups = [group for group in list_groups(near_ids) if len(set(exact_ids[group])) > 1]
    issues = _collect_issues(contents, inspections, format_path)
    return Audit(
        name=path.name,
        frames=len(samples),
        layouts=contents.layouts,
        mask_encodings={s.dataset: encodings[s.dataset].kind for s in samples if s.mask},
        unreadable=issues["unreadable"],
        unpaired=issues["unpaired"],
        mis_sized=issues["mis_sized"],
        doubtful=issues["doubtful"],
        unused=_summarise_unused_images(contents, format_path),
        duplicates=[format_group(group) for group in list_groups(exact_ids) if len(group) > 1],
        near_duplicates=[format_group(group) for group in near_groups],
        leaks=_find_leaks(samples, exact_ids, near_ids, format_path),
        notes=_build_notes(contents),
        total=_count_subset(inspections),
        by_centre=_count_subsets(inspections, lambda sample: sample.centre),
        by_split=_count_subsets(inspections, lambda sample: sample.split),
        map=_build_map(inspections, format_path) if with_map else [],
    )


def _inspect_sample(sample: Sample, encoding: MaskEncoding) -> _Inspection:
    inspection, size = _Inspection(sample), None
    try:
        rgb = read_picture(sample)
        size, thumbnail = (rgb.shape[1], rgb.shape[0]), grouping.crop_thumbnail(rgb)
        inspection.signature = grouping.compute_signature(rgb, thumbnail)
        inspection.appearance = _compute_appearance(thumbnail)
    except InputError as error:
        inspection.add_read_error(sample.image, error)
    if size:
        _check_boxes(inspection, size)
    if sample.mask:
        try:
            _check_mask(inspection, read_mask(sample.mask, encoding), size)
        except InputError as error:
            inspection.add_read_error(sample.mask, error)
    elif sample.boxes is not None:
        inspection.box_areas = [box.width * box.height for box in sample.boxes]
    return inspection


def _compute_appearance(thumbnail: ImageArray) -> FloatArray:
    """Return quantiles of Lab colour and gradient, in which scopes and centres differ most."""
    lab = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2LAB).astype(np.float32)
    gradient = np.hypot(*np.gradient(lab[..., 0]))
    values = np.sort(np.dstack([lab, gradient]).reshape(-1, 4), axis=0)
    return np.ravel(values[np.linspace(0.05 * len(values), 0.95 * len(values), 5).astype(int)])


def _check_boxes(inspection: _Inspection, size: Size) -> None:
    sample = inspection.sample
    if sample.size and sample.size != size:
        message = "its boxes are for {}x{}, but the image is {}x{}".format(*sample.size, *size)
        inspection.issues.append(("mis_sized", sample.path, message))
        return
    for box in sample.boxes or ():
        corners = np.divide([(box.x, box.y), (box.x + box.width, box.y + box.height)], size)
        is_outside = corners.min() < -_BOX_TOLERANCE or corners.max() > 1 + _BOX_TOLERANCE
        if is_outside or not box.width * box.height:
            template = "the box {:g}, {:g}, {:g}, {:g} has zero area or extends outside the image"
            inspection.issues.append(("doubtful", sample.path, template.format(*box.xywh)))


def _check_mask(inspection: _Inspection, mask: Mask, size: Size | None) -> None:
    sample, source = inspection.sample, inspection.sample.mask
    if size and mask.shape[::-1] != size and isinstance(source, Path):
        message = "the mask is {}x{}, but the image is {}x{}".format(*mask.shape[::-1], *size)
        inspection.issues.append(("mis_sized", source, message))
    pixels = mask.view(np.uint8)
    x, y, width, height = cv2.boundingRect(pixels)
    areas, is_blank = [], not width
    if not is_blank:
        stats = cv2.connectedComponentsWithStats(pixels[y : y + height, x : x + width])[2][1:]
        min_area = min(_MIN_POLYP_PIXELS, _MIN_POLYP_FRACTION * mask.size)
        areas = [float(columns * rows) for *_, columns, rows, area in stats if area > min_area]
    # Shapes keep touching polyps apart, which connected components cannot.
    shape_areas = [box.width * box.height for box in sample.boxes or ()]
    inspection.box_areas = shape_areas if isinstance(source, ShapeMask) else areas
    border = np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])
    is_photo = mask.mean() > 0.3 and isinstance(source, Path) and is_photograph(source)
    checks = {
        "its regions are too small to be a polyp": not is_blank and not areas,
        "the mask is blank, but the frame has boxes": is_blank and sample.boxes,
        "the mask shows a polyp, but the box file has none": areas and sample.boxes == (),
        "the mask covers the image border: it may be inverted": border.mean()
        > _MAX_BORDER_COVERAGE,
        "the mask looks like a photograph": is_photo,
    }
    inspection.issues += [("doubtful", source, text) for text, failed in checks.items() if failed]


def _collect_issues(
    contents: DatasetContents, inspections: list[_Inspection], format_path: _PathFormatter
) -> dict[str, list[FileIssue]]:
    """Return the issues of all files, by category."""
    issues = [issue for inspection in inspections for issue in inspection.issues]
    for error in contents.errors:
        file, _, message = str(error).partition(": ")
        issues.append(("unreadable", file, message))
    unlabelled = (sample for sample in contents.samples if sample.label == "none")
    issues += [("unpaired", sample.path, "the image has no label") for sample in unlabelled]
    issues += [("unpaired", s.path, "the label has no image") for s in contents.orphan_labels]
    issues_by_category = defaultdict(list)
    for category, path, message in issues:
        issues_by_category[category].append(FileIssue(file=format_path(path), cause=message))
    return issues_by_category


def _summarise_unused_images(
    contents: DatasetContents, format_path: _PathFormatter
) -> list[FileIssue]:
    """Return one issue per directory with images that no layout or manifest includes."""
    used, tree = {file for s in contents.samples for file in (s.image, s.mask)}, DirectoryTree()
    directories = chain.from_iterable(map(tree.walk_directories, contents.manifest_roots))
    unlisted = [file for directory in directories for file in directory.images if file not in used]
    issues = []
    for reason, files in (
        ("in no known layout", contents.unused_images),
        ("that the manifest does not list", unlisted),
    ):
        first_files = {file.parent: format_path(file) for file in reversed(files)}
        for directory, count in Counter(file.parent for file in files).items():
            subject = f"the first of {count} images" if count > 1 else "an image"
            issues.append(FileIssue(file=first_files[directory], cause=f"{subject} {reason}"))
    return issues


def _find_leaks(
    samples: Sequence[Sample], exact_ids: GroupIds, near_ids: GroupIds, format_path: _PathFormatter
) -> list[Leak]:
    """Return one leak per val or test frame and earlier split, of the most specific kind."""
    groupings = {"duplicate": exact_ids, "near-duplicate": near_ids}
    groupings["sequence"] = grouping.group_by_sequence(samples)
    groupings |= {
        name: grouping.group_by_column(samples, name) for name in grouping.PATIENT_COLUMNS
    }
    leaks: dict[tuple[int, str], Leak] = {}
    for kind, group_ids in groupings.items():
        for group in list_groups(group_ids):
            for index, source in _find_cross_split_pairs(samples, group) if group[1:] else ():
                sample, source_split = samples[index], source.split or "train"
                leak = Leak(
                    kind=kind,
                    dataset=sample.dataset,
                    file=format_path(sample.path),
                    split=sample.split,
                    other_file=format_path(source.path),
                    other_split=source_split,
                    gap=abs(_get_order(sample) - _get_order(source))
                    if kind == "sequence"
                    else None,
                )
                leaks.setdefault((index, source_split), leak)
    return [leaks[key] for key in sorted(leaks)]


def _find_cross_split_pairs(
    samples: Sequence[Sample], group: Group
) -> Iterator[tuple[int, Sample]]:
    """Yield each index in `group` with its nearest group member, by order, in each earlier split.

    A frame without a split counts as a training frame, since `train` uses it.
    """
    for rank, split in enumerate(SPLITS):
        sources = [samples[index] for index in group if (samples[index].split or "train") == split]
        sources.sort(key=_get_order)
        for index in group if sources else ():
            if samples[index].split in SPLITS[rank + 1 :]:
                order = _get_order(samples[index])
                position = bisect_left(sources, order, key=_get_order)
                neighbours = sources[max(0, position - 1) : position + 1]
                yield index, min(neighbours, key=lambda source: abs(_get_order(source) - order))


def _get_order(sample: Sample) -> int:
    return sample.order or 0


def _build_notes(contents: DatasetContents) -> list[str]:
    notes = []
    if count := len(contents.assumed_empty):
        notes.append(f"Polyp-free by YOLO's rule, since they have no label file: {count} frames.")
    categories = Counter(box.category for sample in contents.samples for box in sample.boxes or ())
    if len(categories) > 1:
        listed = ", ".join(f"{name} ({count})" for name, count in categories.most_common(10))
        notes.append(f"These classes all count as polyps: {listed}.")
    if not any(sample.split for sample in contents.samples):
        notes.append("There are no splits, so no leaks. `polypsight data split` creates splits.")
    if len(contents.samples) > MAX_COMPARED_FRAMES:
        notes.append(f"The near-duplicate search compared at most {MAX_COMPARED_FRAMES:,} frames.")
    return notes


def _count_subsets(
    inspections: list[_Inspection], get_subset_name: Callable[[Sample], str]
) -> list[SubsetCounts]:
    subsets = defaultdict(list)
    for inspection in inspections:
        subsets[inspection.sample.dataset, get_subset_name(inspection.sample)].append(inspection)
    ranks = {split: rank for rank, split in enumerate(SPLITS)}
    keys = sorted(subsets, key=lambda key: (key[0], ranks.get(key[1], len(ranks)), key[1]))
    return [_count_subset(subsets[key], *key) for key in keys]


def _count_subset(
    inspections: list[_Inspection], dataset: str = "", name: str = ""
) -> SubsetCounts:
    samples = [inspection.sample for inspection in inspections]
    labelled = [item.box_areas for item in inspections if item.box_areas is not None]
    frames_by_polyp_count = Counter(map(len, labelled))
    size_counts = Counter(
        next(size for size, limit in AREA_LIMITS.items() if area < limit or size == "large")
        for area in chain.from_iterable(labelled)
    )
    return SubsetCounts(
        dataset=dataset,
        part=name,
        frames=len(samples),
        sequences=len({(sample.dataset, sample.sequence) for sample in samples if sample.sequence}),
        positive=len(labelled) - frames_by_polyp_count[0],
        negative=frames_by_polyp_count[0],
        unlabelled=len(samples) - len(labelled),
        polyps=size_counts.total(),
        polyps_per_frame=dict(sorted(frames_by_polyp_count.items())),
        sizes={size: size_counts[size] for size in AREA_LIMITS},
    )


def _build_map(inspections: list[_Inspection], format_path: _PathFormatter) -> list[MapPoint]:
    """Embed a round-robin sample of the centres and splits, so that small ones are represented."""
    strata = defaultdict(list)
    for inspection in random.Random(0).sample(inspections, len(inspections)):
        sample = inspection.sample
        if inspection.appearance is not None:
            strata[sample.dataset, sample.centre, sample.split].append(
                (sample, inspection.appearance)
            )
    interleaved = filter(None, chain.from_iterable(zip_longest(*strata.values())))
    if not (selected := list(interleaved)[:_MAX_MAP_POINTS]):
        return []
    points = compute_tsne(np.stack([appearance for _, appearance in selected])).tolist()
    return [
        MapPoint(
            file=format_path(sample.path),
            centre=f"{sample.dataset} {sample.centre}".strip(),
            split=sample.split,
            x=round(x, 4),
            y=round(y, 4),
        )
        for (sample, _), (x, y) in zip(selected, points, strict=True)
    ]
