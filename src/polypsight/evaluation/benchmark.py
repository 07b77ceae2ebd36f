"""Run each model on each dataset, and measure its accuracy and speed."""

import platform
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from polypsight.core.errors import InputError
from polypsight.core.execution import Progress
from polypsight.datasets.loading import load_samples
from polypsight.datasets.reading import read_picture
from polypsight.datasets.sample import Sample
from polypsight.evaluation.aggregation import ScoredFrames, find_video_datasets, flatten_means
from polypsight.evaluation.compare import name_paths
from polypsight.evaluation.evaluate import (
    Scores,
    describe_frames,
    describe_protocol,
    describe_truth,
)
from polypsight.evaluation.predictions import Prediction
from polypsight.evaluation.protocols import PathLike, ScoringOptions
from polypsight.evaluation.selection import filter_samples, normalise_dataset_name
from polypsight.formats.card import compute_frame_key, read_trained_frames, resolve_model_directory
from polypsight.pipeline.detector import Detector


def benchmark(
    models: Sequence[PathLike],
    datasets: Sequence[PathLike],
    *,
    temporal: bool = True,
    tta: bool | None = None,
    crf: bool | str | None = None,
    threads: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
    **options: Any,
) -> Scores:
    """Score each of `models` on the test split of each of `datasets`, or on all if it has none.

    Speed is measured at batch size 1, from decoded pixels to polygons. Without `temporal`, every
    frame is a still. `options` are those of `evaluate`; other parameters are those of `load`.
    """
    # One worker, so that scoring never competes for the CPU with the model that is being timed.
    scoring_options = replace(ScoringOptions(**options), workers=1)
    progress = progress or Progress()
    directories = name_paths(
        [resolve_model_directory(m if isinstance(m, str) else Path(m)) for m in models]
    )
    test_sets, notes = _load_test_sets(datasets, scoring_options)
    frame_keys = {
        dataset: [compute_frame_key(s.image) for s in samples if s.image and s.frame is None]
        for dataset, samples in test_sets.items()
    }
    rows, cells, all_scored = [], [], {}
    for name, directory in directories.items():
        detector = Detector(Path(directory), threads, tta=tta, crf=crf, device=device)
        runner, provenance = _TimedRunner(detector, temporal), _Provenance.from_detector(detector)
        name += detector.stages.suffix
        model_cells = []
        for dataset, samples in test_sets.items():
            label, first_index = f"{name} on {dataset}", len(runner.latencies)
            progress.start(label, len(samples))
            predictions, has_masks = runner.predict_samples(samples), detector.record.outlines
            scored = ScoredFrames(samples, predictions, scoring_options, progress, has_masks)
            all_scored[label] = scored
            model_cells.append(
                {"model": name, "dataset": dataset, "truth": describe_truth(scored)}
                | provenance.classify_test_set(samples, frame_keys[dataset])
                | _summarise_latencies(runner.latencies[first_index:])
                | describe_frames(scored)
            )
        cells += model_cells
        rows.append(
            {"model": name, "parameters": detector.card.parameters}
            | {"trained_on": provenance.train_datasets}
            | {"threads": detector.threads, "device": detector.device}
            | _summarise_latencies(runner.latencies)
            | _compute_generalisation_gap(model_cells)
        )
    content = {
        "protocol": describe_protocol(scoring_options),
        "machine": f"{platform.system()} {platform.machine()}",
        "temporal": temporal,
        "models": rows,
        "cells": cells,
        "notes": notes,
    }
    return Scores("benchmark", content, all_scored)


def _load_test_sets(
    paths: Sequence[PathLike], options: ScoringOptions
) -> tuple[dict[str, list[Sample]], list[str]]:
    """Return the test samples by dataset, and a note for each dataset that is omitted."""
    all_samples = list(dict.fromkeys(s for path in paths for s in load_samples(Path(path))))
    by_dataset: dict[str, list[Sample]] = defaultdict(list)
    for sample in filter_samples(all_samples, options):
        by_dataset[sample.dataset].append(sample)
    test_sets, notes = {}, []
    for dataset, samples in by_dataset.items():
        if not options.split and any(sample.split for sample in samples):
            samples = [sample for sample in samples if sample.split == "test"]
        if samples:
            test_sets[dataset] = sorted(samples, key=lambda s: (s.sequence, s.order or 0))
        else:
            notes.append(f"{dataset} has no test split, and is left out; --split picks another.")
    if not test_sets:
        raise InputError(f"{', '.join(map(str, paths))}: no labelled test frames; try --split val")
    return test_sets, notes


@dataclass
class _TimedRunner:
    detector: Detector
    temporal: bool
    latencies: list[float] = field(default_factory=list)  # seconds, one per frame

    def predict_samples(self, samples: Sequence[Sample]) -> Iterator[Prediction]:
        stream, sequence = None, None
        temporal = self.temporal and bool(find_video_datasets(samples))
        for sample in samples:
            image = read_picture(sample)
            if not self.latencies:
                self.detector(image)  # warm-up: the first call loads the network
            if stream is None or sample.sequence != sequence:
                sequence = sample.sequence
                stream = self.detector.stream(temporal=temporal and bool(sequence))
            start_time = time.perf_counter()
            result = stream.push(image)
            self.latencies.append(time.perf_counter() - start_time)
            yield Prediction(sample.path, result)


@dataclass(frozen=True)
class _Provenance:
    """The training data that a model directory records."""

    train_datasets: list[str]
    splits: set[tuple[str, str]]  # normalised dataset name, split
    train_keys: set[str]

    @classmethod
    def from_detector(cls, detector: Detector) -> _Provenance:
        records = detector.card.data
        datasets = dict.fromkeys(record.dataset for record in records if record.split == "train")
        splits = {(normalise_dataset_name(record.dataset), record.split) for record in records}
        return cls(list(datasets), splits, read_trained_frames(detector.folder))

    def classify_test_set(self, samples: Sequence[Sample], keys: Sequence[str]) -> dict[str, Any]:
        """Return the evaluation setting of `samples`, and any leakage from the training data."""
        dataset = normalise_dataset_name(samples[0].dataset)
        splits = {sample.split for sample in samples}
        leak_count = sum(key in self.train_keys for key in keys)
        is_seen = bool(leak_count) or (dataset, "train") in self.splits
        leak = None
        if leak_count:
            leak = f"trained on {leak_count} of these {len(samples)} frames"
        elif is_seen and splits & {"train", ""}:  # a re-encoded copy has a different key
            leak = "trained on this dataset, and these frames are not marked as held out"
        elif (dataset, "val") in self.splits and "val" in splits:
            leak = "its weights and threshold were chosen on this split"
        elif not self.train_keys and (is_seen or not self.train_datasets):
            leak = "its directory does not list the frames that it trained on"
        setting = "same-dataset" if is_seen else "cross-dataset"
        if len(self.train_datasets) != 1:
            setting = "mixed" if self.train_datasets else "unknown"
        return {"setting": setting, "is_seen": is_seen, "leaked_frames": leak_count, "leak": leak}


def _summarise_latencies(latencies: Sequence[float]) -> dict[str, float]:
    percentile_95 = float(np.quantile(latencies, 0.95))
    return {"fps": len(latencies) / sum(latencies), "milliseconds_95": 1000 * percentile_95}


def _compute_generalisation_gap(cells: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    """Average `polyp_dice` over the seen and over the unseen datasets, omitting leaked ones."""
    groups: dict[bool, list[float]] = {True: [], False: []}
    for cell in cells:
        if not cell["leak"] and "polyp_dice" in flatten_means(cell):
            groups[cell["is_seen"]].append(cell["segmentation"]["polyp_dice"])
    seen, unseen = (float(np.mean(values)) if values else None for values in groups.values())
    gap = None if seen is None or unseen is None else seen - unseen
    return {"seen_dice": seen, "unseen_dice": unseen, "gap": gap}
