"""Commands that score predictions: `evaluate`, `compare`, `rank` and `benchmark`."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from polypsight.cli.options import AsJson, Crf, CrfForm, Device, Threads, Tta, resolve_crf_option
from polypsight.cli.progress import ConsoleProgress

if TYPE_CHECKING:
    from polypsight.evaluation.evaluate import Scores

Strings = list[str] | None
Outputs = Annotated[
    list[Path] | None,
    typer.Option(
        "--output",
        "-o",
        help="A .html, .json, .csv, .md or .tex file, or a directory for all of them. Repeatable.",
    ),
]
Protocol = Annotated[str, typer.Option("--protocol", help="default, endocv, pranet or resunetpp.")]
Split = Annotated[str | None, typer.Option("--split", help="Score only this split, such as test.")]
Only = Annotated[
    Strings,
    typer.Option(
        "--only", help="Score only frames with COLUMN=VALUE, such as centre=C6. Repeatable."
    ),
]
Missing = Annotated[
    str,
    typer.Option("--missing", help="For frames without a prediction: error, worst, empty or skip."),
]
By = Annotated[
    Strings,
    typer.Option("--by", help="Also break down by sequence or a manifest's column. Repeatable."),
]
Lists = Annotated[
    Strings,
    typer.Option("--list", help="Also score the stems in FILE or DATASET=FILE. Repeatable."),
]
Unseen = Annotated[
    Strings,
    typer.Option("--unseen", help="A centre or dataset that the method never saw. Repeatable."),
]
Tolerance = Annotated[float, typer.Option("--tolerance", help="NSD's tolerance, in pixels.")]
FrameRate = Annotated[
    float | None,
    typer.Option("--frame-rate", help="Labelled frames per second, for sequences without times."),
]
Seed = Annotated[int, typer.Option("--seed", min=0, help="The bootstrap's random seed.")]
Workers = Annotated[
    int | None,
    typer.Option("--workers", min=1, help="Frames scored at once.", show_default="all cores"),
]


def run_evaluate(
    predictions: Annotated[Path, typer.Argument(help="Result directories, masks or box files.")],
    truth: Annotated[Path, typer.Argument(help="A dataset, or a directory of masks or boxes.")],
    outputs: Outputs = None,
    as_json: AsJson = False,
    protocol: Protocol = "default",
    split: Split = None,
    only: Only = None,
    missing: Missing = "error",
    by: By = None,
    lists: Lists = None,
    unseen: Unseen = None,
    tolerance: Tolerance = 5.0,
    frame_rate: FrameRate = None,
    seed: Seed = 0,
    workers: Workers = None,
) -> None:
    """Score predictions against the ground truth.

    Each split of each dataset is scored in full if any of its frames has a prediction.
    """
    options = _select_scoring_options(locals())
    from polypsight.evaluation.evaluate import evaluate

    _score_and_report(partial(evaluate, predictions, truth, **options), outputs, as_json)


def run_compare(
    predictions: Annotated[list[Path], typer.Argument(help="Two or more methods' predictions.")],
    truth: Annotated[Path, typer.Argument(help="A dataset, or a directory of masks or boxes.")],
    outputs: Outputs = None,
    as_json: AsJson = False,
    speeds: Annotated[
        list[float] | None,
        typer.Option("--speed", help="Frames per second, once for each method, for the plot."),
    ] = None,
    protocol: Protocol = "default",
    split: Split = None,
    only: Only = None,
    missing: Missing = "error",
    by: By = None,
    lists: Lists = None,
    unseen: Unseen = None,
    tolerance: Tolerance = 5.0,
    frame_rate: FrameRate = None,
    seed: Seed = 0,
    workers: Workers = None,
) -> None:
    """Compare methods on the same frames, with paired differences."""
    options = _select_scoring_options(locals())
    from polypsight.evaluation.compare import compare

    _score_and_report(
        partial(compare, predictions, truth, speeds=speeds or (), **options), outputs, as_json
    )


def run_rank(
    table: Annotated[Path, typer.Argument(help="CSV with team, score, fps and perhaps frames.")],
    outputs: Outputs = None,
    as_json: AsJson = False,
    time_weight: Annotated[
        float, typer.Option("--time-weight", help="The weight of the time rank.")
    ] = 0.25,
    measure: Annotated[
        str, typer.Option("--measure", help="The per-frame column to resample.")
    ] = "dice",
    seed: Seed = 0,
) -> None:
    """Rank teams by accuracy and speed, as the EndoCV2022 challenge does."""
    from polypsight.evaluation.compare import rank

    compute_scores = partial(rank, table, time_weight=time_weight, measure=measure, seed=seed)
    _score_and_report(lambda progress: compute_scores(), outputs, as_json, json_key="teams")


def run_benchmark(
    datasets: Annotated[list[Path], typer.Argument(help="Labelled datasets.")],
    models: Annotated[
        Strings,
        typer.Option(
            "--model", help="A model's name or directory. Repeatable.", show_default="fast"
        ),
    ] = None,
    outputs: Outputs = None,
    as_json: AsJson = False,
    protocol: Protocol = "default",
    split: Split = None,
    only: Only = None,
    no_temporal: Annotated[
        bool, typer.Option("--no-temporal", help="Treat every frame as a still.")
    ] = False,
    tta: Tta = None,
    crf: Crf = None,
    crf_form: CrfForm = None,
    tolerance: Tolerance = 5.0,
    seed: Seed = 0,
    threads: Threads = None,
    device: Device = "auto",
) -> None:
    """Run models on datasets' test frames, and tabulate accuracy and speed."""
    options = _select_scoring_options(locals())
    options.update(temporal=not no_temporal, tta=tta, crf=resolve_crf_option(crf, crf_form))
    options.update(threads=threads, device=device)
    from polypsight.evaluation.benchmark import benchmark

    _score_and_report(partial(benchmark, models or ["fast"], datasets, **options), outputs, as_json)


def _select_scoring_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the command's `arguments` that are fields of `ScoringOptions`."""
    from polypsight.evaluation.protocols import ScoringOptions

    names = ScoringOptions.__dataclass_fields__.keys() & arguments.keys()
    return {name: arguments[name] for name in names} | {"processes": True}


def _score_and_report(
    compute_scores: Callable[..., Scores],
    outputs: list[Path] | None,
    as_json: bool,
    json_key: str = "",
) -> None:
    from polypsight.reports.rendering import print_report
    from polypsight.reports.saving import resolve_report_paths, save_report
    from polypsight.reports.score_tables import build_report

    for output in outputs or ():
        resolve_report_paths(output)  # validate `output` before scoring
    with ConsoleProgress() as progress:
        scores = compute_scores(progress=progress)
    if as_json:
        print(json.dumps(scores[json_key] if json_key else scores, allow_nan=False))
        for note in build_report(scores).notes:
            progress.note(f"note: {note}")
    else:
        print_report(build_report(scores))
    for output in outputs or ():
        progress.note(f"Wrote {', '.join(map(str, save_report(scores, output)))}")
