"""Commands that read result directories: `review`, `report` and `export`."""

import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from polypsight.cli.options import Device, ModelByInput, OpenBrowser, Port, Sensitivity, Threads
from polypsight.cli.progress import ConsoleProgress

Results = Annotated[
    list[Path],
    typer.Argument(help="The output directory of predict or live, or result directories."),
]
UseNames = Annotated[
    bool,
    typer.Option("--names", help="Use file names in place of study ids. They may name patients."),
]


def run_review(
    output_directory: Annotated[
        Path, typer.Argument(metavar="OUT", help="A directory of results.")
    ],
    port: Port = 0,
    open_browser: OpenBrowser = False,
    model: ModelByInput = None,
    sensitivity: Sensitivity = 0.5,
    threads: Threads = None,
    device: Device = "auto",
) -> None:
    """Check and correct findings in a browser. The model is for files dropped on the page."""
    from polypsight.formats.card import VIDEO_MODEL, resolve_model_directory
    from polypsight.inference.loading import select_device
    from polypsight.pipeline.detector import Detector
    from polypsight.review.server import serve_review

    # Validate `model` and `device` now, not at the first upload.
    select_device(device, resolve_model_directory(VIDEO_MODEL if model is None else model))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    load_detector = partial(Detector, model, threads, sensitivity, device=device)
    with suppress(KeyboardInterrupt), serve_review(output_directory, load_detector, port) as url:
        print(url, flush=True)
        print("Open that address in a browser. Ctrl-C stops the server.", file=sys.stderr)
        if open_browser:
            typer.launch(url)
        while True:
            time.sleep(3600)


def run_report(
    results: Results,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="A new directory, a .html file for one page, or a .csv file for the study table.",
            show_default="a report directory among the results",
        ),
    ] = None,
    use_names: UseNames = False,
) -> None:
    """Write a printable page for each procedure, and a table of them all."""
    from polypsight.reports.procedure import write_reports

    with ConsoleProgress() as progress:
        summary = write_reports(results, output, use_names=use_names, progress=progress)
    status_counts = Counter(str(row["status"]).replace("_", " ") for row in summary.rows)
    parts = ", ".join(f"{count} {status}" for status, count in status_counts.items())
    total = status_counts.total()
    print(f"{total} procedure{'s' * (total != 1)} ({parts}) -> {summary.output}")
    _print_key_and_errors(summary.key, summary.problems)


def run_export(
    results: Results,
    output_directory: Annotated[Path, typer.Option("--output", "-o", help="A new directory.")],
    format_name: Annotated[
        str,
        typer.Option(
            "--format",
            "-f",
            help="coco, yolo, yolo-seg, cvat, cvat-seg, mot, endocv, clips or dataset.",
        ),
    ],
    images: Annotated[
        bool | None,
        typer.Option(
            "--images/--no-images",
            help="Write the images too.",
            show_default="yes, except for mot and endocv",
        ),
    ] = None,
    reviewed_only: Annotated[
        bool, typer.Option("--reviewed-only", help="Exclude unreviewed results.")
    ] = False,
    max_frames: Annotated[
        int | None,
        typer.Option(
            "--most-frames",
            min=0,
            help="Frames for each finding or polyp-free segment; 0 for all.",
            show_default="all, but 30 for dataset",
        ),
    ] = None,
    use_names: UseNames = False,
) -> None:
    """Export results for other tools, as clips, or as a dataset to train on."""
    from polypsight.exports.export import export_results

    with ConsoleProgress() as progress:
        summary = export_results(
            results,
            output_directory,
            format_name,
            images=images,
            reviewed_only=reviewed_only,
            most_frames=max_frames,
            use_names=use_names,
            progress=progress,
        )
    print(f"Exported to {output_directory}")
    for label, count in summary.tally.items():
        print(f"{count:>8}  {label}")
    for label, count in summary.left_out.items():
        print(f"{count:>8}  left out: {label}")
    _print_key_and_errors(summary.key, summary.problems)


def _print_key_and_errors(key_path: Path | None, errors: list[str]) -> None:
    """Print `key_path` and `errors`, and exit with status 1 if there are errors."""
    if key_path:
        print(f"The key to the study ids is {key_path}. It holds file names, so keep it private.")
    for message in errors:
        typer.echo(f"error: {message}", err=True)
    if errors:
        raise typer.Exit(1)
