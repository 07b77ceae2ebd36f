"""Rerun a challenge: train every entry with one budget, score all on one test set, and rank."""

import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from polypsight.core.errors import InputError, RecipeError, format_unknown_name
from polypsight.core.execution import Progress
from polypsight.datasets.loading import load_samples
from polypsight.evaluation.aggregation import ScoredFrames
from polypsight.evaluation.benchmark import benchmark
from polypsight.evaluation.cases import draw_comparisons
from polypsight.evaluation.evaluate import Scores
from polypsight.evaluation.protocols import PathLike
from polypsight.experiments.config import (
    Challenge,
    ChallengeEntry,
    StudyOptions,
    prepare_output_directory,
    read_model_name,
)
from polypsight.exports.endocv import SubmissionFrame, write_submission
from polypsight.formats.card import read_card, resolve_model_directory
from polypsight.formats.recipe import load_recipe
from polypsight.inference.loading import load_model
from polypsight.metrics.ranking import compute_ranks, compute_weighted_ranks
from polypsight.reports.formatting import get_mean_scores
from polypsight.reports.studies import RANKING_METRICS, save_challenge
from polypsight.training.run import train


def rerun_challenge(
    challenge: Challenge,
    data: Sequence[PathLike],
    output: Path,
    options: StudyOptions,
    progress: Progress,
) -> Scores:
    """Start or resume training on `data` in the directory `output`, then write reports there."""
    if options.seeds > 1 or options.keep_videos:
        raise InputError(f"{challenge.name} has one fixed split; omit --seeds and --keep-videos")
    options.check_added_recipes()
    entries, test_dataset = _select_entries(challenge, options), _find_test_dataset(challenge, data)
    prepare_output_directory(output, challenge.name, options)
    directories = {}
    for number, (name, entry) in enumerate(entries.items(), 1):
        progress.note(f"Entry {number} of {len(entries)}: {name}")
        directories[name] = output / "models" / name
        unlabelled = (
            options.unlabelled if load_recipe(entry.recipe).get_models_with_role("labeller") else ()
        )
        training = replace(options.to_training_options(entry.recipe, 0), unlabelled=unlabelled)
        train(data, directories[name], training, progress)
    directories |= {
        name: resolve_model_directory(name) for name in challenge.shipped if name not in entries
    }
    shutil.rmtree(output / "submissions", ignore_errors=True)
    rows, scored = [], {}
    arguments: dict[str, Any] = {"protocol": challenge.protocol, "progress": progress}
    arguments |= {"only": f"dataset={test_dataset}", "split": "test"}
    arguments |= {"threads": options.threads, "device": options.device}
    for name, directory in directories.items():
        scores = benchmark([directory], data, **arguments)
        (scored[name],) = scores.scored.values()
        row = {"name": name, "is_shipped": name not in entries} | _describe_model(directory)
        row |= entries[name].model_dump(exclude={"recipe"}) if name in entries else {}
        if row["uses_time"]:
            still_scores = benchmark([directory], data, temporal=False, **arguments)
            row["without_time"] = get_mean_scores(still_scores["cells"][0])
        rows.append(scores["cells"][0] | row)
        write_submission(output / "submissions" / name, _generate_submission(scored[name]))
    content = {
        "title": challenge.title,
        "protocol": scores["protocol"],
        "machine": scores["machine"],
        "threads": scores["models"][0]["threads"],
        "device": scores["models"][0]["device"],
        **{name: getattr(options, name) for name in ("small", "steps", "minutes")},
        "entries": rows,
        "rankings": {
            task: list(_rank_entries(rows, metric)) for task, metric in RANKING_METRICS.items()
        },
        "notes": challenge.notes,
    }
    result = Scores("challenge", content, scored)
    save_challenge(result, draw_comparisons(scored), output)
    return result


def _select_entries(challenge: Challenge, options: StudyOptions) -> dict[str, ChallengeEntry]:
    """Return the entries in `options.only`, or all, and those in `options.add`, by model name."""
    available = {load_recipe(entry.recipe).name: entry for entry in challenge.entries}
    for name in options.only:
        if name.casefold() not in available:
            raise InputError(format_unknown_name("entry", name, available))
    selected = [
        entry.model_copy(update={"recipe": options.select_recipe_size(entry.recipe)})
        for entry in [available[name.casefold()] for name in options.only] or challenge.entries
    ]
    entries: dict[str, ChallengeEntry] = {}
    for entry in (*selected, *(ChallengeEntry(recipe=str(recipe)) for recipe in options.add)):
        name = read_model_name(entry.recipe)
        if name.casefold() in map(str.casefold, [*entries, *challenge.shipped]):
            raise RecipeError(f"{entry.recipe}: another entry is named '{name}'; rename it")
        entries[name] = entry
    return entries


def _find_test_dataset(challenge: Challenge, data: Sequence[PathLike]) -> str:
    """Return the test dataset's name in `data`. Call it before training, which takes hours."""
    for sample in (sample for path in data for sample in load_samples(Path(path))):
        if sample.split == "test" and sample.dataset.casefold() == challenge.test.casefold():
            return sample.dataset
    raise InputError(
        f"{data[0]}: {challenge.name} needs frames of {challenge.test} that are marked as test; "
        "`polypsight data split` writes such a manifest"
    )


def _describe_model(directory: Path) -> dict[str, Any]:
    card = read_card(directory)
    runs = filter(None, [*card.earlier_training, card.training])
    return {
        "parameters": card.parameters,
        "training_minutes": round(sum(run.minutes for run in runs), 1),
        "boxes_from_masks": not card.boxes,
        "uses_time": card.steady or load_model(directory).has_memory,
    }


def _rank_entries(rows: Sequence[dict[str, Any]], metric: str) -> Iterator[dict[str, Any]]:
    rows = [row for row in rows if get_mean_scores(row).get(metric) is not None]
    if not rows:
        return
    scores = np.array([get_mean_scores(row)[metric] for row in rows])
    speeds = np.array([row["fps"] for row in rows])
    weighted_ranks = compute_weighted_ranks(scores, speeds)
    columns = {"rank": -weighted_ranks, "accuracy_rank": scores, "time_rank": speeds}
    for index in np.lexsort((-scores, weighted_ranks)):
        ranks = {key: int(compute_ranks(values)[index]) for key, values in columns.items()}
        yield {"name": rows[index]["name"], **ranks}


def _generate_submission(scored: ScoredFrames) -> Iterator[SubmissionFrame]:
    for task in scored.tasks:
        assert task.prediction and task.prediction.result
        sequence = re.sub(r"[^\w-]", "_", task.sample.sequence or task.sample.dataset)
        result = replace(task.prediction.result, name=task.sample.path.name)
        yield SubmissionFrame(sequence, task.sample.path.stem, result, scored.has_masks)
