"""Find an experiment's datasets in the user's data."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from polypsight.core.errors import InputError
from polypsight.datasets.loading import load_samples
from polypsight.datasets.pairing import normalise_name
from polypsight.datasets.sample import Sample
from polypsight.evaluation.selection import normalise_dataset_name, read_frame_names
from polypsight.experiments.config import DatasetConfig
from polypsight.media.filesystem import list_directory

DatasetConfigs = Mapping[str, DatasetConfig]


@dataclass(frozen=True)
class AvailableDatasets:
    samples: dict[str, list[Sample]]  # by the experiment's dataset names
    notes: list[str]


def find_available_datasets(paths: Sequence[Path], configs: DatasetConfigs) -> AvailableDatasets:
    """Find `configs` in `paths`: directories, manifests, and `.txt` lists of a subset's frames."""
    lists = [path for path in paths if path.suffix.lower() == ".txt"]
    loaded = {s.path.resolve(): s for p in paths if p not in lists for s in load_samples(p)}
    datasets: dict[str, list[Sample]] = defaultdict(list)
    unused: set[str] = set()
    # The order ignores directories, so that a seed gives the same split at any location.
    for sample in sorted(loaded.values(), key=lambda s: (s.sequence, s.order or 0, s.path.name)):
        name = _identify_dataset(sample, configs)
        if name is None:
            unused.add(sample.dataset)
        elif sample.label in ("mask", "empty"):
            split = "test" if "TestDataset" in sample.path.parts else sample.split
            datasets[name].append(replace(sample, dataset=name, split=split))
    for path in (*lists, *_find_list_files(paths)):
        name = _resolve_alias(path.stem, configs)
        parent_name = name and configs[name].within
        if name and parent_name in datasets and name not in datasets:
            datasets[name] = _read_subset(path, datasets[parent_name], name)
        elif path in lists and not parent_name:
            subsets = ", ".join(f"{name}.txt" for name in configs if configs[name].within)
            raise InputError(f"{path}: a list must be named after its subset: {subsets}")
    notes = [
        n for name in datasets for n in _check_frame_count(name, datasets[name], configs[name])
    ]
    if unused:
        notes.append(f"Not part of this experiment, by their names: {', '.join(sorted(unused))}.")
    return AvailableDatasets(dict(datasets), notes)


def _identify_dataset(sample: Sample, configs: DatasetConfigs) -> str | None:
    for name, config in configs.items():
        if config.paths and config.paths.search(sample.path.as_posix()):
            return name
    return _resolve_alias(sample.dataset, configs)


def _resolve_alias(alias: str, configs: DatasetConfigs) -> str | None:
    key = normalise_dataset_name(alias)
    for name, config in configs.items():
        if key in map(normalise_dataset_name, [name, *config.names]):
            return name
    return None


def _find_list_files(paths: Sequence[Path]) -> Iterator[Path]:
    for directory in filter(Path.is_dir, (p for path in paths for p in (path, path / "lists"))):
        yield from (file for file in list_directory(directory) if file.suffix.lower() == ".txt")


def _read_subset(path: Path, samples: Sequence[Sample], name: str) -> list[Sample]:
    keys = {normalise_name(re.split(r"[/\\]", line)[-1]) for line in read_frame_names(path)}
    subset = [replace(s, dataset=name) for s in samples if normalise_name(s.path.name) in keys]
    if not subset:
        raise InputError(f"{path}: names no frame of {samples[0].dataset}")
    return subset


def _check_frame_count(name: str, samples: list[Sample], config: DatasetConfig) -> Iterator[str]:
    """Yield a note on a wrong count. Reject a second copy, which could leak test frames."""
    if config.frames is None or len(samples) == config.frames:
        return
    counts = Counter((sample.sequence, sample.path.stem) for sample in samples)
    if duplicates := [s.path for s in samples if counts[s.sequence, s.path.stem] > 1]:
        copy = next(path for path in duplicates[1:] if path.stem == duplicates[0].stem)
        raise InputError(f"{duplicates[0]}: {name} is also at {copy.parent}; give one copy of it")
    yield f"{name} has {len(samples)} labelled frames here, and {config.frames} as published."
