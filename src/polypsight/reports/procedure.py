"""`polypsight report`: a self-contained, printable HTML page per procedure, and study tables."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path

import jinja2

from polypsight.core.errors import InputError, OutputError
from polypsight.core.execution import Progress
from polypsight.core.geometry import ImageArray
from polypsight.formats.recording import Recording, downscale_image, draw_outlined_view
from polypsight.formats.result_directory import ResultDirectory
from polypsight.formats.study import (
    FINDING_COLUMNS,
    FindingEntry,
    StrPath,
    StrPaths,
    compute_study_id,
    find_study_directories,
    reserve_output,
    sanitise_text,
    to_paths,
    write_key,
)
from polypsight.formats.tables import write_table
from polypsight.media.filesystem import iter_numbered_names
from polypsight.media.images import encode_image, read_image
from polypsight.reports.procedure_summary import (
    STUDY_COLUMNS,
    USABLE,
    Procedure,
    format_model_version,
    summarise_procedures,
)
from polypsight.reports.rendering import DISCLAIMER, encode_data_url

_MAX_IMAGES = 120  # per procedure; the table lists every finding
_MAX_IMAGE_SIZE = 560  # pixels
_STATUS_PRIORITY = ("accepted", "missed", "unreviewed", "rejected")
_SUFFIXES = {".html": ".html", ".htm": ".html", ".csv": ".csv"}


@dataclass
class ReportSummary:
    """The result of `write_reports`."""

    output: Path
    key: Path | None = None
    rows: list[dict[str, object]] = field(default_factory=list)  # of `study.csv`
    problems: list[str] = field(default_factory=list)  # error messages, each naming a file


def write_reports(
    results: StrPaths,
    output: StrPath | None = None,
    *,
    use_names: bool = False,
    progress: Progress | None = None,
) -> ReportSummary:
    """Report on the result directories at or below `results`.

    `output` is a new directory for pages and tables, or one `.html` page, or one `.csv` table.
    With `use_names`, file names replace study ids, and no key is written.
    """
    roots, progress = to_paths(results), progress or Progress()
    directories = find_study_directories(roots, use_names)
    if not output:
        paths = (roots[0] / name for name in iter_numbered_names("report"))
        output = next(path for path in paths if not path.exists())
    output = Path(output)
    suffix = _get_output_suffix(output)
    if suffix == ".html" and [directories[0].path] == roots:
        del directories[1:]  # the page is for the named directory, not for results nested in it
    if suffix == ".html" and len(directories) > 1:
        raise OutputError(
            f"{output}: one page cannot hold {len(directories)} inputs; "
            "name one result directory, or pass a directory to -o"
        )
    summary, finding_rows = ReportSummary(output), []
    with reserve_output(output):
        if not suffix:
            output.mkdir(exist_ok=True)
        progress.start("Reporting", len(directories))
        for directory in directories:
            procedures, images = _load_procedures(directory, suffix != ".csv", summary.problems)
            if suffix == ".html":
                page = _render_page(directory.id, procedures, images, use_names)
                output.write_text(page, "utf-8")
            for procedure in procedures:
                summary.rows.append(procedure.to_row())
                finding_rows += [entry.to_row(procedure.id) for entry in procedure.entries]
                if not suffix:
                    page = _render_page(procedure.id, [procedure], images, use_names)
                    (output / f"{procedure.id}.html").write_text(page, "utf-8")
            progress.advance()
        if suffix != ".html":
            table_path = output if suffix else output / "study.csv"
            write_table(table_path, STUDY_COLUMNS, (list(row.values()) for row in summary.rows))
        if not suffix:
            write_table(output / "findings.csv", FINDING_COLUMNS, finding_rows)
        summary.key = None if use_names else write_key(output, directories)
    return summary


def render_report(path: Path) -> str:
    """Return the HTML page for the result directory at `path`, with a section per procedure."""
    directory = ResultDirectory(path)
    directory.id = compute_study_id(directory)
    recording = Recording(directory)
    procedures = summarise_procedures(recording)
    return _render_page(directory.id, procedures, _collect_images(recording, procedures)[0], False)


def format_time(seconds: float) -> str:
    """Format `seconds` as m:ss.s, or from one hour as h:mm:ss.s."""
    minutes, tenths = divmod(round(seconds * 10), 600)
    prefix = f"{minutes // 60}:{minutes % 60:02d}" if minutes >= 60 else minutes
    return f"{prefix}:{tenths / 10:04.1f}"


def _get_output_suffix(output: Path) -> str:
    """Return `.html`, `.csv`, or an empty string for a directory."""
    suffix = "" if output.is_dir() else output.suffix.lower()
    if suffix in (".pdf", ".xlsx", ".xls", ".docx", ".json"):
        message = "a report is a directory, a .html page to print or a .csv table"
        raise OutputError(f"{output}: {message}")
    return _SUFFIXES.get(suffix, "")


def _load_procedures(
    directory: ResultDirectory, with_images: bool, errors: list[str]
) -> tuple[list[Procedure], dict[FindingEntry, str]]:
    """Append any failure to `errors`. Unreadable results give one procedure that is `failed`."""
    try:
        recording = Recording(directory)
        procedures = summarise_procedures(recording)
    except InputError as error:
        errors.append(str(error))
        return [Procedure(directory.id, None)], {}
    images, message = _collect_images(recording, procedures if with_images else [])
    if message:
        errors.append(f"{message}\n  Some findings of {directory.id} have no image.")
    return procedures, images


def _collect_images(
    recording: Recording, procedures: Sequence[Procedure]
) -> tuple[dict[FindingEntry, str], str | None]:
    """Return the entries' images as data URLs, and an error message if some are missing.

    The input is decoded only for images that `predict` did not save.
    """
    images, entries_to_decode = {}, defaultdict(list)
    for procedure in procedures:
        for entry in sorted(procedure.entries, key=_get_priority)[:_MAX_IMAGES]:
            if (image := _read_saved_image(recording, entry)) is None:
                entries_to_decode[entry.best_frame].append(entry)
            else:
                images[entry] = _to_data_url(image)
    frames = sorted(entries_to_decode)
    try:
        for result in recording.iter_results_with_images(frames) if frames else ():
            for entry in entries_to_decode[result.frame] if result.picture else ():
                polyps = entry.select_polyps(result, entry.get_polyp_indices()[result.frame])
                images[entry] = _to_data_url(draw_outlined_view(result, polyps))
    except InputError as error:
        # Not an error for a live source, which is never recorded; the page states the omission.
        return images, None if recording.run.input.kind == "live" else str(error)
    return images, None


def _get_priority(entry: FindingEntry) -> tuple[int, float]:
    return _STATUS_PRIORITY.index(entry.status), -entry.finding.confidence if entry.finding else 0


def _read_saved_image(recording: Recording, entry: FindingEntry) -> ImageArray | None:
    if entry.finding and (track_id := entry.finding.best.track) is not None:
        original = recording.originals.get(track_id)
        if path := recording.results.find_saved_image(original, entry.best_frame):
            with suppress(InputError):
                return read_image(path)
    return None


def _to_data_url(image: ImageArray) -> str:
    return encode_data_url(
        "image/jpeg", encode_image(downscale_image(image, _MAX_IMAGE_SIZE), ".jpg")
    )


def _render_page(
    title: str, procedures: Sequence[Procedure], images: dict[FindingEntry, str], use_names: bool
) -> str:
    page = _load_template().render(
        title=title,
        procedures=procedures,
        images=images,
        use_names=use_names,
        usable=USABLE,
        max_images=_MAX_IMAGES,
        disclaimer=DISCLAIMER,
    )
    return sanitise_text(page)


@cache
def _load_template() -> jinja2.Template:
    source = files(__package__).joinpath("procedure.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(format_time=format_time, format_model_version=format_model_version)
    return environment.from_string(source)
