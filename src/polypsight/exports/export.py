"""`polypsight export`: write results to one directory in another tool's format."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from polypsight.core.errors import InputError, PolypsightError, format_unknown_name
from polypsight.core.execution import Progress
from polypsight.exports.clips import write_clips
from polypsight.exports.coco import write_coco
from polypsight.exports.cvat import write_cvat
from polypsight.exports.dataset import write_dataset
from polypsight.exports.endocv import write_endocv
from polypsight.exports.labels import LABEL_SOURCES, ExportOptions, ExportSource
from polypsight.exports.mot import write_mot
from polypsight.exports.yolo import write_yolo
from polypsight.formats.recording import Recording, iter_unusable_ranges
from polypsight.formats.result_directory import ResultDirectory
from polypsight.formats.study import (
    FINDING_COLUMNS,
    STUDY_VERSION,
    StrPath,
    StrPaths,
    find_study_directories,
    reserve_output,
    to_paths,
    write_key,
)
from polypsight.formats.tables import write_table

_FINDING_COLUMNS = [*FINDING_COLUMNS, "label_source", "track_ids"]
_STRETCH_COLUMNS = "study_id kind first_frame last_frame format_version".split()


class _ExportFormat(NamedTuple):
    write: Callable[[Path, Iterable[ExportSource]], None]
    default_images: bool = True
    requires_images: bool = False
    default_max_frames: int | None = None  # 0 for all; None if the format cannot be subsampled


FORMATS = {
    "coco": _ExportFormat(write_coco, default_max_frames=0),
    "yolo": _ExportFormat(partial(write_yolo, polygons=False), default_max_frames=0),
    "yolo-seg": _ExportFormat(partial(write_yolo, polygons=True), default_max_frames=0),
    "cvat": _ExportFormat(partial(write_cvat, polygons=False)),
    "cvat-seg": _ExportFormat(partial(write_cvat, polygons=True)),
    "mot": _ExportFormat(write_mot, default_images=False),  # one JPEG per frame takes gigabytes
    "endocv": _ExportFormat(write_endocv, default_images=False),
    "clips": _ExportFormat(write_clips, requires_images=True),
    "dataset": _ExportFormat(write_dataset, requires_images=True, default_max_frames=30),
}


@dataclass
class ExportSummary:
    output: Path
    key: Path | None = None  # the CSV file that maps study ids to file names
    tally: Counter[str] = field(default_factory=Counter)  # exported items, by kind
    left_out: Counter[str] = field(default_factory=Counter)  # skipped items, by reason
    problems: list[str] = field(default_factory=list)  # error messages, each naming a file
    # The rows of findings.csv and stretches.csv.
    findings: list[list[object]] = field(default_factory=list, repr=False)
    stretches: list[list[object]] = field(default_factory=list, repr=False)


def export_results(
    results: StrPaths,
    output: StrPath,
    format_name: str,
    *,
    images: bool | None = None,
    reviewed_only: bool = False,
    most_frames: int | None = None,
    use_names: bool = False,
    progress: Progress | None = None,
) -> ExportSummary:
    """Export the result directories under `results` to `output`, a new or empty directory.

    `format_name` is a key of `FORMATS`. `images` includes image files, and `most_frames` caps the
    frames per finding or polyp-free range (0 for all); None selects the format's default.
    `reviewed_only` skips unreviewed findings. Without `use_names`, files are named by study id
    and the key is written beside `output`. An unreadable input is listed in `problems`.
    """
    name = format_name.lower().replace("_", "-")
    options = _build_options(name, images, reviewed_only, most_frames)
    paths, output = to_paths(results), Path(output)
    directories, summary = find_study_directories(paths, use_names), ExportSummary(output)
    options = replace(options, use_names=use_names, is_alone=len(directories) == 1)
    with reserve_output(output):
        output.mkdir(exist_ok=True)
        sources = _iter_sources(directories, name, options, progress or Progress(), summary)
        FORMATS[name].write(output, sources)
        if not summary.tally:
            raise InputError(_format_empty_export_error(paths[0], summary))
        write_table(output / "findings.csv", _FINDING_COLUMNS, summary.findings)
        write_table(output / "stretches.csv", _STRETCH_COLUMNS, summary.stretches)
        summary.key = None if use_names else write_key(output, directories)
    return summary


def _build_options(
    name: str, images: bool | None, reviewed_only: bool, max_frames: int | None
) -> ExportOptions:
    if name not in FORMATS:
        raise PolypsightError(format_unknown_name("format", name, FORMATS))
    export_format = FORMATS[name]
    if images is False and export_format.requires_images:
        raise PolypsightError(f"format {name} requires images, so --no-images does not apply")
    if max_frames and export_format.default_max_frames is None:
        reason = f"format {name} requires consecutive frames"
        raise PolypsightError(f"{reason}, so --most-frames does not apply")
    images = export_format.default_images if images is None else images
    max_frames = export_format.default_max_frames if max_frames is None else max_frames
    return ExportOptions(images, reviewed_only, max_frames or 0)


def _iter_sources(
    directories: list[ResultDirectory],
    format_name: str,
    options: ExportOptions,
    progress: Progress,
    summary: ExportSummary,
) -> Iterator[ExportSource]:
    """Load the readable inputs lazily, so that only one is in memory at a time."""
    for directory in directories:
        try:
            recording = Recording(directory)
            run = recording.run
            if recording.size is None:
                raise InputError(f"{directory.path}: no frame was analysed: {run.cause}")
            if options.images:
                _check_recording(recording, format_name)
        except InputError as error:
            summary.problems.append(str(error))
            continue
        if run.status != "complete":
            summary.problems.append(f"{directory.path}: exported a partial run: {run.cause}")
        source = ExportSource(recording, options, progress)
        yield source
        _update_summary(summary, source, format_name)


def _update_summary(summary: ExportSummary, source: ExportSource, format_name: str) -> None:
    """Add an exported input's counts, and its rows of findings.csv and stretches.csv."""
    exported, skipped = set(source.exported_entries), source.skipped_counts
    skipped["decisions that no longer match the results"] += len(source.review.unmatched)
    for entry in source.entries:
        label_source = LABEL_SOURCES[entry.status] if entry in exported else None
        track_ids = " ".join(map(str, source.tracks.get(entry, ())))
        summary.findings.append([*entry.to_row(source.id), label_source, track_ids])
        if entry not in exported and (format_name, entry.status) != ("dataset", "rejected"):
            skipped[f"{entry.status} findings"] += 1
    polyp_free = [("polyp-free", frames[0], frames[-1]) for frames in source.polyp_free_runs]
    for row in sorted(
        [*polyp_free, *iter_unusable_ranges(source.recording)], key=lambda row: row[1]
    ):
        summary.stretches.append([source.id, *row, STUDY_VERSION])
    summary.tally += source.exported_counts
    summary.left_out += skipped


def _check_recording(recording: Recording, format_name: str) -> None:
    """Raise `InputError` if the analysed input is missing or has changed."""
    try:
        _ = recording.source
    except InputError as error:
        if FORMATS[format_name].requires_images:
            raise
        raise InputError(f"{error}\n  --no-images exports only its labels.") from error


def _format_empty_export_error(path: Path, summary: ExportSummary) -> str:
    if summary.problems:
        return summary.problems[0]
    if summary.left_out:
        return f"{path}: nothing to export; left out: {'; '.join(summary.left_out)}"
    return f"{path}: nothing to export: no polyp is kept, and no frame was declared polyp-free"
