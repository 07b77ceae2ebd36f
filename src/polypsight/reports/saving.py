"""Save scores as JSON, CSV, Markdown, LaTeX and HTML files."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

from polypsight.core.errors import OutputError
from polypsight.formats.tables import write_table
from polypsight.media.filesystem import write_atomically
from polypsight.reports.formatting import JsonObject
from polypsight.reports.rendering import render_html, render_latex, render_markdown
from polypsight.reports.score_tables import build_report

_FRAMES_NAME = "frames.csv"
_FILE_NAMES = ("report.html", "scores.json", "scores.csv", "scores.md", "scores.tex", _FRAMES_NAME)
_SUFFIXES = {Path(name).suffix for name in _FILE_NAMES}
_UNPREFIXED_KEYS = ("segmentation", "detection", "spread", "stability")  # omitted from CSV headings
_COUNT_KEYS = ("frames", "polyp_frames", "empty_frames", "missing", "resized")
_SUMMARY_KEYS = (*_COUNT_KEYS, *_UNPREFIXED_KEYS, "video")


class Reportable(Protocol):
    """The return type of `evaluate`, `compare`, `rank` and `benchmark`."""

    def items(self) -> Iterable[tuple[str, Any]]: ...

    def frame_rows(self) -> Iterator[dict[str, Any]]: ...

    def cases(self) -> Iterator[dict[str, Any]]: ...


def resolve_report_paths(output: Path) -> list[Path]:
    """Return the files to write for `output`, a file or a directory. Raises if any exists."""
    is_file = output.suffix.lower() in _SUFFIXES and not output.is_dir()
    if not is_file and not output.is_dir() and output.suffix[1:].isalpha():
        suffixes = ", ".join(sorted(_SUFFIXES))
        raise OutputError(f"{output}: expected a directory, or a file ending in {suffixes}")
    paths = [output] if is_file else [output / name for name in _FILE_NAMES]
    for path in paths:
        if os.path.lexists(path):
            raise OutputError(f"{path}: already exists; remove it or choose another path")
    if parent := next(filter(Path.is_file, paths[0].parents), None):
        raise OutputError(f"{parent}: is a file, but the report path requires a directory")
    return paths


def save_report(scores: Reportable, output: str | os.PathLike[str]) -> list[Path]:
    """Write `scores` to `output`, and return the written paths. Nothing is overwritten.

    `output` is a file, whose suffix selects the format, or a directory, which gets every format.
    A file named `frames.csv` gets per-frame scores.
    """
    content, written = dict(scores.items()), []
    for path in resolve_report_paths(Path(output)):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.name == _FRAMES_NAME:
            rows = scores.frame_rows()
            if (first := next(rows, None)) is None:
                continue
            write_table(path, list(first), (list(row.values()) for row in chain([first], rows)))
        elif path.suffix.lower() == ".csv":
            _write_summaries(path, content)
        else:
            text = _render_scores(path.suffix.lower(), content, scores)
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(text, encoding="utf-8", errors="replace")
        written.append(path)
    return written


def _render_scores(suffix: str, content: JsonObject, scores: Reportable) -> str:
    if suffix == ".json":
        return json.dumps(content, indent=2, allow_nan=False) + "\n"
    if suffix != ".html":
        return (render_markdown if suffix == ".md" else render_latex)(build_report(content))
    from polypsight.reports.plots import draw_plots  # Matplotlib is slow to import

    return render_html(build_report(content), draw_plots(content), scores.cases())


def _write_summaries(path: Path, content: JsonObject) -> None:
    protocol = content["protocol"]["name"] if "protocol" in content else "ranking"
    header = {"format_version": content["format_version"], "protocol": protocol}
    rows = [header | dict(_flatten_record(record)) for record in _iter_summary_records(content)]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    write_table(path, columns, ([row.get(column) for column in columns] for row in rows))


def _iter_summary_records(content: JsonObject) -> Iterator[JsonObject]:
    """Yield one record per team, benchmark cell, method, frame group and paired difference."""
    if content["kind"] == "ranking":
        yield from ({"time_weight": content["time_weight"], **team} for team in content["teams"])
    for cell in content.get("cells", ()):
        yield {key: value for key, value in cell.items() if key not in ("truth", "curves")}
    for method in [content] if content["kind"] == "evaluation" else content.get("methods", ()):
        overall = {"group": "all"} | {key: method.get(key) for key in _SUMMARY_KEYS}
        tables = {"all": [overall], **method["breakdowns"]}
        if gap := method["generalisation"]:
            tables["generalisation"] = [{"group": key, **gap[key]} for key in ("seen", "unseen")]
        for breakdown, groups in tables.items():
            for group in groups:
                yield {"method": method["name"], "breakdown": breakdown, **group}
    yield from ({"breakdown": "difference", **pair} for pair in content.get("differences", ()))


def _flatten_record(record: JsonObject, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (column, value), joining nested keys with `_`: `spread.dice.sd` becomes `dice_sd`."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_record(
                value, prefix if key in _UNPREFIXED_KEYS else f"{prefix}{key}_"
            )
        elif key.endswith("interval"):
            bounds: Sequence[Any] = value or (None, None)
            stem = prefix + key.removesuffix("interval")
            yield from zip((f"{stem}low", f"{stem}high"), bounds, strict=True)
        elif value is not None and not isinstance(value, list):
            yield prefix + key, value
