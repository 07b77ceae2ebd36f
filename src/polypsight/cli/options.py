"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from polypsight.core.errors import InputError

Model = Annotated[
    str, typer.Option("--model", help="A shipped model's name, or a model directory.")
]
ModelByInput = Annotated[
    str | None,
    typer.Option(
        "--model",
        help="A shipped model's name, or a model directory.",
        show_default="fast for video, accurate for stills",
    ),
]
Threads = Annotated[
    int | None,
    typer.Option("--threads", min=1, help="Threads for each stage.", show_default="all cores"),
]
Device = Annotated[
    str, typer.Option("--device", help="cpu, cuda, or auto for a GPU if one can be used.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Sensitivity = Annotated[
    float,
    typer.Option(
        "--sensitivity", help="From 0 to 1. Higher shows more polyps, and more false positives."
    ),
]
Output = Annotated[Path, typer.Option("--output", "-o", help="Each input gets a directory here.")]
Tta = Annotated[
    bool | None,
    typer.Option(
        "--tta/--no-tta",
        help="Average over the image and its two flips.",
        show_default="the model's setting",
    ),
]
Crf = Annotated[
    bool | None,
    typer.Option(
        "--crf/--no-crf",
        help="Redraw outlines with a dense CRF.",
        show_default="the model's setting",
    ),
]
CrfForm = Annotated[
    str | None, typer.Option("--crf-form", help="Run the CRF with this kernel: spatial or colour.")
]
Port = Annotated[
    int,
    typer.Option("--port", min=0, max=65535, help="The page's port.", show_default="any free one"),
]
OpenBrowser = Annotated[bool, typer.Option("--open", help="Open the page in a browser.")]


def resolve_crf_option(crf: bool | None, form: str | None) -> bool | str | None:
    """Combine `crf` (--crf) and `form` (--crf-form) into the API's `crf` argument."""
    if form is not None and crf is False:
        raise InputError("--crf-form and --no-crf cannot be given together")
    return crf if form is None else form
