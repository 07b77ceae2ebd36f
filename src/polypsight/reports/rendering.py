"""Render a report's tables to the terminal, Markdown, LaTeX and HTML."""

import base64
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.resources import files

from polypsight.core.geometry import ImageArray
from polypsight.media.images import encode_image
from polypsight.reports.formatting import JsonObject

DISCLAIMER = "polypsight is research software, not a medical device."
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # LaTeX would parse `[` and `*` as arguments of the preceding row terminator
    "*": "{*}",
} | {character: f"\\{character}" for character in "&%$#_{}"}


@dataclass
class Table:
    title: str
    headings: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # count of leading left-aligned columns; the rest are numeric
    notes: list[str] = field(default_factory=list)


@dataclass
class Report:
    title: str
    preamble: list[str]  # sentences that name the protocol (first) and the scored data
    tables: list[Table]
    notes: list[str] = field(default_factory=list)


def print_report(report: Report) -> None:
    """Print `report` to standard output, never truncating cells to the terminal's width."""
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

    def escape_text(text: str, style: str = "") -> Text:
        return Text(_replace_control_characters(text), style)

    console = Console(highlight=False, soft_wrap=True)
    console.print(escape_text(report.title, "bold"))
    for line in report.preamble:
        console.print(escape_text(line))
    for table in report.tables:
        grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
        for index, heading in enumerate(table.headings):
            is_text = index < table.text_columns
            grid.add_column(escape_text(heading), justify="left" if is_text else "right")
        for row in table.rows:
            grid.add_row(*map(escape_text, row))
        console.print()
        console.print(escape_text(table.title, "bold"))
        Console(highlight=False, width=1000).print(grid)
        for note in table.notes:
            console.print(escape_text(note, "dim"))
    console.print()
    for note in report.notes:
        console.print(escape_text(f"Note: {note}", "yellow"))
    console.print(escape_text(DISCLAIMER, "dim"))


def render_markdown(report: Report) -> str:
    """Return `report` as GitHub-flavoured Markdown, with all text escaped."""

    def escape_text(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&#~$@]|:(?=//))", r"\\\1", _replace_control_characters(text))

    def format_row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(map(escape_text, cells))} |"

    blocks = [f"# {escape_text(report.title)}", *map(escape_text, report.preamble)]
    blocks += [f"Note: {escape_text(note)}" for note in report.notes]
    for table in report.tables:
        numeric_columns = len(table.headings) - table.text_columns
        alignments = ["---"] * table.text_columns + ["---:"] * numeric_columns
        grid = "\n".join(map(format_row, [table.headings, alignments, *table.rows]))
        blocks += [f"## {escape_text(table.title)}", grid, *map(escape_text, table.notes)]
    return "\n\n".join([*blocks, DISCLAIMER]) + "\n"


def render_latex(report: Report) -> str:
    """Return `report` as booktabs `table` environments, whose captions name the protocol."""

    def escape_text(text: str) -> str:
        return _replace_control_characters(text).translate(str.maketrans(_LATEX_ESCAPES))

    def format_row(cells: Iterable[str]) -> str:
        return " & ".join(map(escape_text, cells)) + r" \\"

    comments = [report.title, *report.preamble, *report.notes, DISCLAIMER]
    comments.append(r"Needs \usepackage{booktabs}.")
    lines = [f"% {_replace_control_characters(comment)}" for comment in comments]
    for table in report.tables:
        columns = "l" * table.text_columns + "r" * (len(table.headings) - table.text_columns)
        caption = " ".join([f"{table.title}.", report.preamble[0], *table.notes])
        lines += ["", r"\begin{table}", r"\centering", rf"\caption{{{escape_text(caption)}}}"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", format_row(table.headings)]
        lines += [r"\midrule", *map(format_row, table.rows), r"\bottomrule"]
        lines += [r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def render_html(
    report: Report,
    plots: Sequence[tuple[str, bytes]],
    cases: Iterable[JsonObject],
    strips: Iterable[JsonObject] = (),
) -> str:
    """Return `report` as a self-contained HTML page without scripts.

    `plots` holds (title, SVG bytes). Each of `cases` has `truth` and `prediction` RGB images.
    Each of `strips` has a frame's `name`, and `panels` of (caption, RGB image).
    """
    import jinja2  # not needed by the other output formats

    galleries: dict[str, dict[str, list[JsonObject]]] = {}
    for case in cases:
        urls = {key: _encode_jpeg_url(case[key]) for key in ("truth", "prediction")}
        gallery = galleries.setdefault(case["method"], {})
        gallery.setdefault(case["kind"], []).append({**case, **urls})
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(
        report=report,
        plots=[(title, encode_data_url("image/svg+xml", svg)) for title, svg in plots],
        galleries=galleries,
        strips=[
            (strip["name"], [(text, _encode_jpeg_url(image)) for text, image in strip["panels"]])
            for strip in strips
        ],
        disclaimer=DISCLAIMER,
    )


def encode_data_url(media_type: str, content: bytes) -> str:
    """Return `content` as a base64 `data:` URL of `media_type`."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _encode_jpeg_url(image: ImageArray) -> str:
    return encode_data_url("image/jpeg", encode_image(image, ".jpg"))


def _replace_control_characters(text: str) -> str:
    """A file name must not break a table row or inject a terminal escape sequence."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text)
