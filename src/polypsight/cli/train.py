"""Commands that build models: `data`, `train`, `recipes`, `ensemble` and `reproduce`."""

import importlib.util
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from polypsight.cli.options import AsJson, Device, Threads
from polypsight.cli.progress import ConsoleProgress
from polypsight.core.errors import InputError, OutputError, PolypsightError

Dataset = Annotated[Path, typer.Argument(help="A dataset's directory, manifest or COCO file.")]
Similarity = Annotated[
    float,
    typer.Option(
        "--similarity", min=0.5, max=1, help="Near-duplicate threshold; 1 disables the search."
    ),
]
ModelDirectory = Annotated[
    Path, typer.Option("--output", "-o", help="The model directory to create.")
]
Unlabelled = Annotated[
    list[Path] | None,
    typer.Option("--unlabelled", help="A directory of images for the teacher to label."),
]
_TRAIN_EXTRA = ("torch", "torchvision", "timm", "accelerate", "tensorboard", "onnx")


def run_data_check(
    dataset: Dataset,
    as_json: AsJson = False,
    html_path: Annotated[
        Path | None, typer.Option("--html", help="Also write a page with charts and a t-SNE map.")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail on leaks, duplicates and doubtful labels too.")
    ] = False,
    similarity: Similarity = 0.9,
) -> None:
    """Find bad files, duplicates and leaks, and count frames and polyps by centre."""
    from polypsight.datasets.audit import audit_dataset
    from polypsight.reports.dataset_audit import render_audit_text

    if html_path and html_path.exists():
        raise OutputError(f"{html_path}: already exists; move it or name another file")
    with ConsoleProgress() as progress:
        audit = audit_dataset(dataset, progress, html_path is not None, similarity)
    print(json.dumps(audit.model_dump(), indent=2) if as_json else render_audit_text(audit))
    if html_path:
        from polypsight.reports.dataset_audit import render_audit_html

        html_path.parent.mkdir(parents=True, exist_ok=True)
        html_path.write_text(render_audit_html(audit), encoding="utf-8", errors="replace")
    if errors := audit.errors:
        suffix = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
        raise InputError(f"{errors[0].file}: {errors[0].cause}{suffix}")
    if strict and not audit.is_clean:
        raise InputError(f"{dataset}: has leaks, duplicates or doubtful labels")


def run_data_split(
    dataset: Dataset,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A directory or CSV file.", show_default="the dataset's"
        ),
    ] = None,
    ratios: Annotated[str, typer.Option("--shares", help="Train, val and test.")] = "80:10:10",
    fold_count: Annotated[
        int | None, typer.Option("--folds", min=2, help="Write this many folds.")
    ] = None,
    by_centre: Annotated[
        bool, typer.Option("--leave-one-centre-out", help="Write a split that tests each centre.")
    ] = False,
    seed: Annotated[int, typer.Option("--seed", min=0)] = 0,
    similarity: Similarity = 0.9,
) -> None:
    """Write splits that never divide a sequence, a patient or a group of duplicates."""
    from polypsight.datasets.sample import SPLITS
    from polypsight.datasets.splitting import SplitConfig, parse_ratios, split_dataset

    scheme = SplitConfig(parse_ratios(ratios), fold_count, by_centre, seed, similarity)
    with ConsoleProgress() as progress:
        samples_by_file = split_dataset(dataset, output, scheme, progress)
    for file, samples in samples_by_file.items():
        counts = Counter(sample.split for sample in samples)
        print(f"{file}: " + ", ".join(f"{counts[name]} {name}" for name in SPLITS))


def run_train(
    datasets: Annotated[list[Path], typer.Argument(help="Directories of images and masks.")],
    output_directory: ModelDirectory,
    recipe: Annotated[
        str | None,
        typer.Option(
            "--recipe", help="A built-in recipe's name, or a TOML file.", show_default="fast"
        ),
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option("--minutes", help="A time budget, in place of the recipe's epochs."),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            "--steps",
            min=1,
            help="An exact number of steps. Change it to lengthen or shorten a run.",
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option("--seed", min=0, help="Overrides the recipe's seed.")
    ] = None,
    initial_model: Annotated[
        str | None, typer.Option("--from", help="Fine-tune this shipped model or model directory.")
    ] = None,
    teacher: Annotated[
        str | None, typer.Option("--teacher", help="Distil this model into the new one.")
    ] = None,
    unlabelled: Unlabelled = None,
    scenes: Annotated[
        list[Path] | None,
        typer.Option(
            "--scenes", help="A table or directory of images that have a class and no mask."
        ),
    ] = None,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Train a model. Run the same command again to resume."""
    _prepare_training_environment()
    from polypsight.training.accelerator import is_main_process
    from polypsight.training.options import TrainingOptions
    from polypsight.training.run import train

    options = TrainingOptions(
        recipe=recipe,
        minutes=minutes,
        steps=steps,
        seed=seed,
        start=initial_model,
        teacher=teacher,
        unlabelled=unlabelled or (),
        scenes=scenes or (),
        device=device,
        threads=threads,
    )
    with ConsoleProgress() as progress:
        card = train(datasets, output_directory, options, progress)
    if not is_main_process():
        return
    for score in card.scores:
        print(score.format_summary())
    _print_model_usage(output_directory)


def list_recipes(as_json: AsJson = False) -> None:
    """List the built-in recipes."""
    from polypsight.formats.recipe import list_recipe_names, load_recipe

    rows = [
        {
            "name": recipe.name,
            "parameters": recipe.parameters,
            "side": recipe.input.side,
            "description": recipe.description,
        }
        for recipe in map(load_recipe, list_recipe_names())
    ]
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    for row in rows:
        print("{name:<23}{parameters:>12,} parameters  {side:>3} px  {description}".format(**row))


def run_ensemble(
    models: Annotated[list[str], typer.Argument(help="Shipped models or model directories.")],
    output_directory: ModelDirectory,
    weights: Annotated[
        list[float] | None, typer.Option("--weight", help="Once for each model, in their order.")
    ] = None,
    vote: Annotated[bool, typer.Option("--vote", help="A majority, not a mean.")] = False,
    similarity: Annotated[
        float | None,
        typer.Option(
            "--similarity",
            help="Vote, but let a minority keep a polyp while frames have this SSIM.",
        ),
    ] = None,
    boxes: Annotated[bool, typer.Option("--boxes", help="Fuse boxes, not maps.")] = False,
    kalman: Annotated[bool, typer.Option("--kalman", help="Track the fused boxes.")] = False,
    shrink: Annotated[
        float, typer.Option("--shrink", help="Shrink each box's sides by this fraction.")
    ] = 0.0,
) -> None:
    """Combine models into one model directory."""
    from polypsight.inference.ensemble import make_ensemble

    make_ensemble(
        models,
        output_directory,
        weights or (),
        vote=vote,
        similarity=similarity,
        boxes=boxes,
        kalman=kalman,
        shrink=shrink,
    )
    _print_model_usage(output_directory)


def run_reproduce(
    experiment: Annotated[
        str, typer.Argument(help="resunetpp, pranet, endocv2022, or a TOML file.")
    ],
    data: Annotated[list[Path], typer.Argument(help="Datasets, or directories that hold several.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="For the models and reports.", show_default="EXPERIMENT-study"
        ),
    ] = None,
    small: Annotated[
        bool, typer.Option("--small", help="Use the narrow recipes, which train on a CPU.")
    ] = False,
    steps: Annotated[
        int | None, typer.Option("--steps", min=1, help="Steps for each model.")
    ] = None,
    minutes: Annotated[
        float | None, typer.Option("--minutes", help="A time budget for each model.")
    ] = None,
    seed_count: Annotated[
        int, typer.Option("--seeds", min=1, help="Repeat, for means and spreads.")
    ] = 1,
    extra_recipes: Annotated[
        list[str] | None, typer.Option("--add", help="Enter this recipe in every table.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option("--only", help="Do only this run, or entry.")
    ] = None,
    group_by_video: Annotated[
        bool,
        typer.Option("--keep-videos", help="Split by whole videos and duplicates, not by frame."),
    ] = False,
    unlabelled: Unlabelled = None,
    device: Device = "auto",
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Rerun a paper's experiments on the data that you have. Run it again to resume."""
    _prepare_training_environment()
    from polypsight.experiments.config import StudyOptions
    from polypsight.experiments.reproduce import reproduce
    from polypsight.reports.rendering import print_report
    from polypsight.reports.studies import (
        PAGE_NAME,
        build_challenge_report,
        build_reproduction_report,
    )

    options = StudyOptions(
        small,
        steps,
        minutes,
        seed_count,
        extra_recipes or (),
        only or (),
        group_by_video,
        device,
        threads,
        unlabelled or (),
    )
    output = output or Path(f"{Path(experiment).stem.lower()}-study")
    with ConsoleProgress() as progress:
        scores = reproduce(experiment, data, output, options, progress)
    if as_json:
        print(json.dumps(scores, allow_nan=False))
    else:
        print_report(
            (build_challenge_report if "entries" in scores else build_reproduction_report)(scores)
        )
    progress.note(f"Wrote {output / PAGE_NAME}, and the tables beside it.")


def _prepare_training_environment() -> None:
    """Check that the `train` extra is installed, and let recipes import the user's modules."""
    for module in _TRAIN_EXTRA:
        if importlib.util.find_spec(module) is None:
            raise PolypsightError(
                f'training needs {module}; in the checkout: pip install ".[train]"'
            )
    # As with `python -m`, a recipe's `module:Class` may be in the working directory.
    sys.path.append(str(Path.cwd()))


def _print_model_usage(directory: Path) -> None:
    print(f"Wrote {directory}. Use it with: polypsight predict INPUT -o OUT --model {directory}")
