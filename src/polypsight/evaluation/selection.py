"""Select the frames to score, and pair each with its prediction."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from polypsight.core.errors import InputError, format_unknown_name
from polypsight.datasets.pairing import normalise_name, pair_names
from polypsight.datasets.sample import Sample
from polypsight.evaluation.predictions import Prediction, PredictionSet
from polypsight.evaluation.protocols import ScoringOptions
from polypsight.formats.result_directory import ResultDirectory
from polypsight.formats.tables import normalise_column_name, read_text

_BUILT_IN_COLUMNS = ("dataset", "split", "centre", "sequence")
_MISSING_NOTES = {
    "worst": "given the worst scores",
    "empty": "scored as showing no polyp, or given the worst scores if unreadable",
    "skip": "left out",
}
_Pairing = list[Prediction | None]  # one entry per sample


@dataclass
class Selection:
    """The samples to score. The other fields have one entry per method."""

    samples: list[Sample]
    predictions: list[_Pairing] = field(default_factory=list)
    notes: list[list[str]] = field(default_factory=list)
    missing_counts: list[int] = field(default_factory=list)


def normalise_dataset_name(name: str) -> str:
    """Return `name` without case or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def read_frame_names(path: Path) -> list[str]:
    """Return the distinct names in the text file at `path`, which has one per line."""
    lines = (line.strip(" \t,;\"'") for line in read_text(path).splitlines())
    return list(dict.fromkeys(filter(None, lines)))


def get_column_values(samples: Sequence[Sample], heading: str) -> list[str]:
    """Return each sample's dataset, split, centre, sequence or manifest column `heading`."""
    column = normalise_column_name(heading)
    if (attribute := column.replace("center", "centre")) in _BUILT_IN_COLUMNS:
        return [getattr(sample, attribute) for sample in samples]
    manifest_columns = {name for sample in samples for name in sample.columns}
    if column not in manifest_columns:
        raise InputError(
            format_unknown_name("column", heading, manifest_columns.union(_BUILT_IN_COLUMNS))
        )
    return [sample.columns.get(column, "") for sample in samples]


def filter_samples(samples: list[Sample], options: ScoringOptions) -> list[Sample]:
    """Return the labelled `samples` that match `options.split` and `options.only`."""
    filters: dict[str, list[str]] = defaultdict(list)
    for condition in [*options.only, *([f"split={options.split}"] if options.split else [])]:
        column, separator, value = condition.partition("=")
        if not separator:
            raise InputError(f"--only {condition}: write it as COLUMN=VALUE, such as centre=C6")
        filters[normalise_column_name(column)].append(value.strip())
    for column, requested in filters.items():
        values = get_column_values(samples, column)
        if not any(values):
            raise InputError(f"the truth does not say which {column} its frames belong to")
        keys = [value.casefold() for value in values]
        if unknown := [value for value in requested if value.casefold() not in keys]:
            raise InputError(format_unknown_name(column, unknown[0], set(values) - {""}))
        requested_keys = {value.casefold() for value in requested}
        samples = [s for s, key in zip(samples, keys, strict=True) if key in requested_keys]
    return [sample for sample in samples if sample.label != "none"]


def select_frames(
    truth: list[Sample], methods: Sequence[PredictionSet], options: ScoringOptions
) -> Selection:
    """Select all of each dataset split of `truth` in which any of `methods` predicts a frame."""
    samples = filter_samples(truth, options)
    if not samples:
        raise InputError("none of the selected frames has a mask or boxes to score against")
    pairings = [_pair_predictions(samples, method) for method in methods]
    scored_splits = {
        (sample.dataset, sample.split)
        for pairing in pairings
        for sample, prediction in zip(samples, pairing, strict=True)
        if prediction is not None
    } or {(sample.dataset, sample.split) for sample in samples}  # an empty COCO result list
    indices = [index for index, s in enumerate(samples) if (s.dataset, s.split) in scored_splits]
    all_missing = [_find_missing(*pair, indices) for pair in zip(methods, pairings, strict=True)]
    skipped = set().union(*all_missing) if options.missing == "skip" else set()
    selected = [index for index in indices if index not in skipped]
    if not selected:
        raise InputError("no frame is left once those without a prediction are skipped")
    selection = Selection([samples[index] for index in selected])
    for method, pairing, missing in zip(methods, pairings, all_missing, strict=True):
        notes = [*_describe_unscored_splits(samples, scored_splits), *method.notes]
        if missing:
            message = f"{len(missing)} of {len(indices)} frames have no prediction"
            names = _format_paths([samples[index].path for index in missing])
            if options.missing == "error":
                raise InputError(
                    f"{method.path}: {message}: {names}\nFilter the truth with --split or --only, "
                    "or set a policy for them: --missing worst, empty or skip"
                )
            notes.append(f"{message} and are {_MISSING_NOTES[options.missing]}: {names}.")
        paired = set(pairing)
        if unpaired := [frame.name for frame in method.frames if frame not in paired]:
            names = _format_paths(unpaired)
            notes.append(f"{len(unpaired)} predictions belong to no scored frame: {names}.")
        selection.predictions.append([pairing[index] for index in selected])
        selection.notes.append(notes)
        selection.missing_counts.append(len(missing))
    return selection


def _find_missing(method: PredictionSet, pairing: _Pairing, indices: list[int]) -> list[int]:
    if method.omits_empty_frames:
        return []
    return [index for index in indices if (frame := pairing[index]) is None or frame.is_missing]


def _describe_unscored_splits(samples: list[Sample], scored: set[tuple[str, str]]) -> list[str]:
    scored_datasets = {dataset for dataset, _ in scored}
    counts = Counter(
        f"{s.dataset} {s.split}".strip() if s.dataset in scored_datasets else s.dataset
        for s in samples
        if (s.dataset, s.split) not in scored
    )
    names = ", ".join(f"{name} ({count})" for name, count in counts.items())
    rule = "A split of a dataset is scored in full if any of its frames has a prediction."
    return [f"{rule} These have none: {names}."] if counts else []


def _format_paths(paths: Sequence[Path]) -> str:
    suffix = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return ", ".join(f"{path.parent.name}/{path.name}" for path in paths[:3]) + suffix


def _pair_predictions(samples: list[Sample], method: PredictionSet) -> _Pairing:
    """Pair by COCO id or source path, and then pair the remainder by file name."""
    pairing = _pair_by_id(samples, method) or _pair_by_source(samples, method)
    paired = set(pairing)
    # If some results pair exactly with the truth's images, those made from other images that
    # still exist belong to another dataset, whatever their names.
    has_exact_pairs = any(pairing)
    candidates = [
        frame
        for frame in method.frames
        if frame not in paired
        and not isinstance(frame.image_id, int)
        and not (has_exact_pairs and frame.name.is_file())
    ]
    unpaired = [index for index, prediction in enumerate(pairing) if prediction is None]
    try:
        matches = pair_names([samples[i].path for i in unpaired], [p.name for p in candidates])
    except InputError as error:
        if len({sample.dataset for sample in samples}) == 1:
            raise
        raise InputError(f"{error}\nOr name the dataset, with --only dataset=NAME") from error
    for index, match in zip(unpaired, matches, strict=True):
        pairing[index] = None if match is None else candidates[match]
    if not any(pairing) and (method.frames or not method.omits_empty_frames):
        raise InputError(
            f"{method.path}: no prediction is named like a frame of the truth: "
            f"{_format_paths([frame.name for frame in method.frames]) or 'none'}, against "
            f"{_format_paths([sample.path for sample in samples])}"
        )
    return pairing


def _pair_by_id(samples: list[Sample], method: PredictionSet) -> _Pairing:
    """Pair a COCO result list by the truth's image ids. String ids may be file names."""
    by_id = {str(frame.image_id): frame for frame in method.frames if frame.image_id is not None}
    ids = [str(sample.image_id) for sample in samples if sample.image_id is not None]
    if not ids and any(isinstance(frame.image_id, int) for frame in method.frames):
        raise InputError(
            f"{method.path}: names frames only by their COCO ids; give that COCO file as the truth"
        )
    if by_id and len(set(ids)) < len(ids):
        raise InputError(f"{method.path}: several of the truth's COCO files use its ids; name one")
    return [by_id.get(str(sample.image_id)) for sample in samples] if by_id else []


def _pair_by_source(samples: list[Sample], method: PredictionSet) -> _Pairing:
    """Pair polypsight results by the input paths that they record."""
    pairing: _Pairing = [None] * len(samples)
    results = [frame for frame in method.frames if frame.recording]
    if not results:
        return pairing
    resolve_path = cache(Path.resolve)
    indices = {resolve_path(s.path.parent) / s.path.name: index for index, s in enumerate(samples)}
    videos: dict[ResultDirectory, list[Prediction]] = defaultdict(list)
    for frame in results:
        assert frame.recording is not None
        index = indices.get(resolve_path(frame.name.parent) / frame.name.name)
        if index is None:
            if frame.recording.is_video:
                videos[frame.recording].append(frame)
            continue
        if (duplicate := pairing[index]) and duplicate.recording:
            raise InputError(
                f"{frame.name}: has results in both {duplicate.recording.path} and "
                f"{frame.recording.path}; name one of them"
            )
        pairing[index] = frame
    _pair_videos(samples, videos, pairing)
    return pairing


def _pair_videos(
    samples: list[Sample], videos: dict[ResultDirectory, list[Prediction]], pairing: _Pairing
) -> None:
    """Pair each video, in frame order, with a directory that has as many labelled frames."""
    directories: dict[Path, list[int]] = defaultdict(list)
    for index, sample in enumerate(samples):
        if pairing[index] is None and sample.frame is None:
            directories[sample.path.parent].append(index)
    for recording, frames in videos.items():
        key = normalise_name(recording.input_path.stem)
        candidates = [
            indices
            for directory, indices in directories.items()
            if len(indices) == len(frames)
            and (
                len(directories) == len(videos) == 1
                or key in map(normalise_name, directory.parts[-3:])
            )
        ]
        if len(candidates) == 1:
            ordered = sorted(candidates[0], key=lambda index: samples[index].order or 0)
            for index, frame in zip(ordered, frames, strict=True):
                pairing[index] = frame
