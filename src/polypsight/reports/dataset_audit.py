"""Render a dataset audit as terminal text or as an HTML page."""

import re
from collections.abc import Callable
from importlib.resources import files
from itertools import cycle
from typing import NamedTuple

from polypsight.formats.audit import Audit, FileIssue, Leak, SubsetCounts

_MAX_TEXT_LINES = 5  # per section
_MAX_HTML_LINES = 200  # per section
_MAX_GROUP_FILES = 4  # per group of duplicates
_DUPLICATE_PHRASES = {"duplicate": "is a copy of", "near-duplicate": "is nearly the same as"}
_COLOURS = (
    "#0072b2 #e69f00 #009e73 #cc79a7 #56b4e9 #d55e00 #332288 #999933 #882255 #777777 #44aa99 #000"
).split()


class _Section(NamedTuple):
    title: str
    lines: list[str]
    is_error: bool = False


def render_audit_text(audit: Audit) -> str:
    """Return `audit` as plain text for a terminal."""
    frames = _format_count(audit.frames, "frame")
    lines = [f"{audit.name}: {frames}; layout: {', '.join(audit.layouts)}"]
    if audit.mask_encodings:
        lines.append("Masks: " + ", ".join(map(" ".join, audit.mask_encodings.items())))
    lines += ["", *_align_columns(_build_count_table(audit.by_centre, audit.total, "centre"))]
    if any(counts.part for counts in audit.by_split):
        lines += ["", *_align_columns(_build_count_table(audit.by_split, audit.total, "split"))]
    for section in _build_sections(audit):
        lines += ["", section.title, *(f"  {line}" for line in section.lines[:_MAX_TEXT_LINES])]
        if (omitted_count := len(section.lines) - _MAX_TEXT_LINES) > 0:
            lines.append(f"  and {omitted_count} more; --json lists them all")
    lines += ["", *audit.notes, *(["No faults found."] if audit.is_clean else [])]
    # A file name must not inject a terminal escape sequence.
    return "\n".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", line) for line in lines).rstrip()


def render_audit_html(audit: Audit) -> str:
    """Return `audit` as a self-contained HTML page. It embeds no frames, so it can be shared."""
    from jinja2 import Environment, StrictUndefined  # not needed for terminal text

    template = files(__package__).joinpath("dataset_audit.html").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    charts: dict[str, Callable[[SubsetCounts], dict[str, int]]] = {
        "Frames": lambda counts: {"positive": counts.positive, "negative": counts.negative},
        "Polyps a frame": _bin_polyps_per_frame,
        "Polyp sizes": lambda counts: counts.sizes,
    }
    return environment.from_string(template).render(
        audit=audit,
        sections=_build_sections(audit),
        max_lines=_MAX_HTML_LINES,
        tables=[
            _build_count_table(audit.by_centre, audit.total, "centre"),
            _build_count_table(audit.by_split, audit.total, "split"),
        ],
        charts={
            title: [(f"{group.dataset} {group.part}", get_bins(group)) for group in audit.by_centre]
            for title, get_bins in charts.items()
            if audit.by_centre
        },
        colours=_COLOURS,
        maps={
            key: dict(zip(sorted({getattr(point, key) for point in audit.map}), cycle(_COLOURS)))
            for key in ("centre", "split")
            if audit.map
        },
    )


def _build_sections(audit: Audit) -> list[_Section]:
    """Build a section for each kind of issue that occurs, in descending severity."""
    leaks: dict[tuple[str, str, str, str], list[Leak]] = {}
    for leak in sorted(audit.leaks, key=lambda leak: (leak.dataset, leak.gap or 0)):
        leaks.setdefault((leak.dataset, leak.split, leak.other_split, leak.kind), []).append(leak)
    sections = [
        _build_file_section("Unreadable", audit.unreadable, is_error=True),
        _build_file_section("Unpaired", audit.unpaired, is_error=True),
        _build_file_section("Mis-sized", audit.mis_sized, is_error=True),
        *map(_build_leak_section, leaks.values()),
        _build_duplicate_section("Duplicates", audit.duplicates, " = "),
        _build_duplicate_section("Near-duplicates", audit.near_duplicates, " ~ "),
        _build_file_section("Doubtful labels", audit.doubtful),
        _build_file_section("Directories with unused images", audit.unused),
    ]
    return [section for section in sections if section.lines]


def _build_file_section(title: str, issues: list[FileIssue], is_error: bool = False) -> _Section:
    lines = [f"{issue.file}: {issue.cause}" for issue in issues]
    return _Section(f"{title}: {len(issues)}", lines, is_error)


def _build_duplicate_section(title: str, groups: list[list[str]], separator: str) -> _Section:
    lines = []
    for group in groups:
        omitted_count = len(group) - _MAX_GROUP_FILES
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        lines.append(separator.join(group[:_MAX_GROUP_FILES]) + suffix)
    counts = f"{sum(map(len, groups))} frames in {_format_count(len(groups), 'group')}"
    return _Section(f"{title}: {counts}", lines)


def _build_leak_section(leaks: list[Leak]) -> _Section:
    """`leaks` all have the same dataset, splits and kind."""
    first, adjacent_count = leaks[0], sum(leak.gap == 1 for leak in leaks)
    is_duplicate = first.kind in _DUPLICATE_PHRASES
    relation = f"a {first.kind} in" if is_duplicate else f"the same {first.kind} as frames in"
    frames = _format_count(len(leaks), f"{first.split} frame")
    suffix = f", {adjacent_count} of them next to one" if adjacent_count else ""
    title = f"Leak in {first.dataset}: {frames} with {relation} {first.other_split}{suffix}"
    return _Section(title, list(map(_format_leak, leaks)))


def _format_leak(leak: Leak) -> str:
    relation = _DUPLICATE_PHRASES.get(leak.kind, f"has the same {leak.kind} as")
    if leak.gap is not None:
        relation = f"lies {_format_count(leak.gap, 'frame')} from"
    return f"{leak.file} {relation} {leak.other_file}"


def _build_count_table(
    groups: list[SubsetCounts], total: SubsetCounts, group_heading: str
) -> list[list[str]]:
    """Return a heading row, a row for each of `groups` and, if there are several, the `total`."""
    headings = "frames sequences positive negative unlabelled polyps multiple small medium large"
    rows = [["dataset", group_heading, *headings.split()]]
    for group in [*groups, total] if len(groups) > 1 else groups:
        counts = [group.frames, group.sequences, group.positive, group.negative, group.unlabelled]
        counts += [group.polyps, group.positive - group.polyps_per_frame.get(1, 0)]
        counts += group.sizes.values()
        rows.append([group.dataset or "all", group.part, *map(str, counts)])
    return rows


def _bin_polyps_per_frame(counts: SubsetCounts) -> dict[str, int]:
    one, two = (counts.polyps_per_frame.get(polyp_count, 0) for polyp_count in (1, 2))
    return {"one": one, "two": two, "more": counts.positive - one - two}


def _align_columns(rows: list[list[str]]) -> list[str]:
    """Pad `rows` into lines, omitting the columns whose cells are all empty or zero."""
    columns = []
    for cells in zip(*rows, strict=True):
        if set(cells[1:]) - {"", "0"}:
            pad, width = str.rjust if cells[-1].isdecimal() else str.ljust, max(map(len, cells))
            columns.append([pad(cell, width) for cell in cells])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
