"""Train and score the models for every table of an experiment whose data is available."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch

from polypsight.core.errors import InputError
from polypsight.core.execution import Progress, count_usable_cpus
from polypsight.datasets.manifest import write_manifest
from polypsight.evaluation.evaluate import Scores, describe_protocol
from polypsight.evaluation.protocols import PathLike, ScoringOptions
from polypsight.experiments.available_datasets import find_available_datasets
from polypsight.experiments.challenge import rerun_challenge
from polypsight.experiments.config import (
    Challenge,
    Experiment,
    Method,
    RunConfig,
    StudyOptions,
    TestSetConfig,
    load_experiment,
    prepare_output_directory,
)
from polypsight.experiments.measurement import Measurement, measure_model
from polypsight.experiments.splits import SplitBuilder
from polypsight.reports.studies import save_reproduction
from polypsight.training.plan import compute_samples_fingerprint
from polypsight.training.run import train


def reproduce(
    experiment: str | Path,
    data: Sequence[PathLike],
    output: PathLike,
    options: StudyOptions | None = None,
    progress: Progress | None = None,
) -> Scores:
    """Start or resume `experiment` on `data` in the directory `output`, and write reports there."""
    options, progress = options or StudyOptions(), progress or Progress()
    config = load_experiment(experiment)
    if isinstance(config, Challenge):
        return rerun_challenge(config, data, Path(output), options, progress)
    if options.unlabelled:
        raise InputError(f"{config.name} does not use --unlabelled")
    runs = options.select_runs(config)
    options.check_added_recipes()
    available = find_available_datasets(list(map(Path, data)), config.load_dataset_configs())
    builder = SplitBuilder(available.samples, config.shares, options.keep_videos, progress)
    skipped = [
        {"title": test.title, "needs": missing}
        for run in runs
        for test in run.tests
        if (missing := builder.describe_missing_data(run, test))
    ]
    runs = [
        run.model_copy(update={"tests": tests})
        for run in runs
        if (tests := [test for test in run.tests if not builder.describe_missing_data(run, test)])
    ]
    if not runs:
        missing = "; or ".join(list(dict.fromkeys(table["needs"] for table in skipped))[:3])
        message = f"{data[0]}: no table of {config.name} can be made; it needs {missing}"
        raise InputError("\n".join([message, *available.notes[-1:]]))
    model_count = options.seeds * sum(len(options.list_methods(config, run)) for run in runs)
    prepare_output_directory(Path(output), config.name, options)
    for note in available.notes + [f"Skipping {s['title']}: needs {s['needs']}." for s in skipped]:
        progress.note(note)
    if not (options.small or options.steps or options.minutes or torch.cuda.is_available()):
        progress.note("Without a GPU, full training takes weeks; see --small and --minutes.")
    runner = _StudyRunner(config, options, builder, Path(output), progress, model_count)
    content = {
        "title": config.title,
        "protocol": describe_protocol(ScoringOptions(config.protocol)),
        "measures": config.measures,
        "crf": config.crf if any("CRF" in variant for variant in config.variants) else None,
        "shares": config.shares,
        **{name: getattr(options, name) for name in ("small", "steps", "minutes", "seeds")},
        "keep_videos": options.keep_videos,
        "tables": [table for run in runs for table in runner.execute_run(run)],
        "skipped": skipped,
        "notes": [*config.notes, *available.notes],
    }
    scores = Scores("reproduction", content, {})
    save_reproduction(scores, runner.cases, Path(output))
    return scores


@dataclass
class _StudyRunner:
    experiment: Experiment
    options: StudyOptions
    builder: SplitBuilder
    output_directory: Path
    progress: Progress
    model_count: int
    started_count: int = 0
    cases: list[dict[str, Any]] = field(default_factory=list)

    def execute_run(self, run: RunConfig) -> Iterator[dict[str, Any]]:
        """Train each method with each seed, and yield one table per test set of `run`."""
        results: list[dict[Method, list[Measurement]]] = [defaultdict(list) for _ in run.tests]
        methods = self.options.list_methods(self.experiment, run)
        for seed, method in product(range(self.options.seeds), methods):
            self.started_count += 1
            counter = f"Model {self.started_count} of {self.model_count}"
            self.progress.note(f"{counter}: {method.name} on {run.name}, seed {seed}")
            model_directory = self.output_directory / run.name / f"seed-{seed}" / method.name
            splits = self.builder.build_training_splits(run, seed)
            training = self.options.to_training_options(method.recipe, seed)
            train(splits, model_directory, training, self.progress)
            if run.split == "random":
                samples = [*splits.train, *splits.val]
                for test in run.tests:
                    test_samples = self.builder.build_test_set(run, test, seed)
                    samples += [replace(sample, split="test") for sample in test_samples]
                write_manifest(model_directory.parent / "frames.csv", list(dict.fromkeys(samples)))
            for test, by_method in zip(run.tests, results, strict=True):
                by_method[method].append(self._score_model(run, test, model_directory, seed))
        for test, by_method in zip(run.tests, results, strict=True):
            yield _build_table(run, test, by_method)

    def _score_model(
        self, run: RunConfig, test: TestSetConfig, model_directory: Path, seed: int
    ) -> Measurement:
        samples = self.builder.build_test_set(run, test, seed)
        directory = model_directory / "tests" / compute_samples_fingerprint(samples)[:12]
        count_leaks = partial(self.builder.count_leaked_frames, run, test, seed)
        threads = self.options.threads or count_usable_cpus()
        measurement = measure_model(
            self.experiment,
            model_directory,
            samples,
            count_leaks,
            directory,
            threads,
            self.progress,
        )
        if seed == 0:
            label = {"method": f"{model_directory.name}, {test.title}"}
            self.cases += [label | case for case in measurement.load_cases(directory)]
        return measurement


def _build_table(
    run: RunConfig, test: TestSetConfig, results: Mapping[Method, Sequence[Measurement]]
) -> dict[str, Any]:
    """Build a row per method and variant from `results`, which has one measurement per seed."""
    rows, unmatched = [], dict(test.published)
    for method, measurements in results.items():
        for variant in measurements[0].variants:
            suffix = "" if variant == "plain" else f" {variant}"
            published = method.published_name and unmatched.pop(
                method.published_name + suffix, None
            )
            summaries = [measurement.variants[variant] for measurement in measurements]
            seed_scores = [summary["segmentation"] for summary in summaries]
            rows.append(
                {
                    "name": method.name + suffix,
                    "is_main": variant == "plain" or not method.is_baseline,
                    "steps": [measurement.steps for measurement in measurements],
                    "published": published or {},
                    "seeds": seed_scores,
                    "dice_interval": summaries[0]["spread"]["dice"]["interval"],
                    "roc": summaries[0]["curves"]["roc"],
                }
                | _aggregate_seeds(seed_scores)
            )
    first_measurement = next(iter(results.values()))[0]
    first_summary = next(iter(first_measurement.variants.values()))
    return {
        "title": test.title,
        "run": run.name,
        "train": run.train,
        "split": run.split,
        "dataset": test.dataset,
        "frames": first_summary["frames"],
        "empty_frames": first_summary["empty_frames"],
        "kin_frames": first_measurement.kin_frames,
        "trained_frames": first_measurement.trained_frames,
        "rows": rows,
        "other_published": unmatched,
    }


def _aggregate_seeds(rows: Sequence[Mapping[str, float | None]]) -> dict[str, dict[str, float]]:
    columns = {name: [v for row in rows if (v := row[name]) is not None] for name in rows[0]}
    return {
        "mean": {name: fmean(values) for name, values in columns.items() if values},
        "sd": {name: stdev(values) for name, values in columns.items() if len(values) > 1},
    }
