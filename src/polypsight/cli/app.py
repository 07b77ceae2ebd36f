"""The `polypsight` command. Commands import their libraries when run, to keep start-up short."""

import sys
from typing import Annotated

import typer

from polypsight.cli import evaluate, predict, results, train
from polypsight.core.errors import PolypsightError, format_error
from polypsight.core.execution import disable_malloc_trimming
from polypsight.core.version import VERSION

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("predict")(predict.run_predict)
app.command("demo")(predict.run_demo)
app.command("evaluate")(evaluate.run_evaluate)
app.command("compare")(evaluate.run_compare)
app.command("rank")(evaluate.run_rank)
app.command("benchmark")(evaluate.run_benchmark)
app.command("live")(predict.run_live)
app.command("review")(results.run_review)
app.command("report")(results.run_report)
app.command("export")(results.run_export)
app.command("train")(train.run_train)
app.command("recipes")(train.list_recipes)
app.command("ensemble")(train.run_ensemble)
app.command("reproduce")(train.run_reproduce)

data_app = typer.Typer(no_args_is_help=True, help="Check and split labelled datasets.")
data_app.command("check")(train.run_data_check)
data_app.command("split")(train.run_data_split)
app.add_typer(data_app, name="data")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"polypsight {VERSION}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find, outline and follow polyps in colonoscopy images and video."""


def main() -> None:
    """Run a command. User errors and OS errors exit with one line instead of a traceback."""
    for stream in (sys.stdout, sys.stderr):  # file names may not fit the console's encoding
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    disable_malloc_trimming()
    try:
        app(prog_name="polypsight")
    except PolypsightError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {prefix}{format_error(error)}")
