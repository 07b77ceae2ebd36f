"""Grouped, stratified splits: holdout, k-fold and leave-one-centre-out (`data split`)."""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from polypsight.core.errors import InputError, OutputError
from polypsight.core.execution import Progress
from polypsight.datasets import grouping
from polypsight.datasets.grouping import Group, Signatures, list_groups, read_signatures
from polypsight.datasets.loading import load_samples
from polypsight.datasets.manifest import MANIFEST_NAME, write_manifest
from polypsight.datasets.sample import SPLITS, Sample

_ATTEMPT_COUNT = 24
_GAP_FRACTION = 0.05  # of a single sequence, dropped between its training and validation frames

_Manifests = dict[str, list[Sample]]  # by file name


@dataclass(frozen=True)
class SplitConfig:
    """With `fold_count` or `by_centre`, `ratios` applies only to non-test frames."""

    ratios: tuple[float, ...] = (80, 10, 10)  # train, val, test
    fold_count: int | None = None
    by_centre: bool = False
    seed: int = 0
    similarity: float = grouping.DEFAULT_SIMILARITY


def parse_ratios(text: str) -> tuple[float, ...]:
    """Parse train, val and test ratios from `text`, such as `80:10:10`."""
    try:
        ratios = tuple(map(float, re.split(r"[:/,]", text)))
    except ValueError:
        ratios = ()
    if len(ratios) != 3 or not math.isfinite(sum(ratios)) or min(ratios) < 0 or not ratios[0]:
        raise InputError(f"shares '{text}': give train, val and test, such as 80:10:10")
    return ratios


def split_dataset(
    path: Path, output: Path | None, config: SplitConfig, progress: Progress
) -> dict[Path, list[Sample]]:
    """Split the dataset at `path`, write the manifests, and return each manifest's samples.

    `output` is a directory, by default the dataset's, or a CSV file for a single manifest.
    """
    if config.fold_count and config.by_centre:
        raise InputError("choose either folds or one split for each centre")
    output = output or (path if path.is_dir() else path.parent)
    is_file = output.suffix.lower() == ".csv"
    if not config.fold_count and not config.by_centre:
        _check_not_existing(output if is_file else output / MANIFEST_NAME)
    elif is_file:
        raise OutputError(f"{output}: there are several manifests to write; name a directory")
    all_samples = load_samples(path)
    samples = [sample for sample in all_samples if sample.label != "none"]
    if len(samples) < len(all_samples):
        progress.note(f"Leaving out {len(all_samples) - len(samples)} frames that have no label.")
    if any(sample.split for sample in samples):
        progress.note("Ignoring the dataset's splits: its test frames may become training frames.")
    signatures = read_signatures(samples, progress)
    if None in signatures:
        unreadable = samples[signatures.index(None)].path
        raise InputError(f"{unreadable}: cannot be read; `polypsight data check` lists such files")
    groups = list_groups(grouping.group_related_frames(samples, signatures, config.similarity))
    manifests = _build_manifests(samples, groups, config, progress)
    required = {split for split, ratio in zip(SPLITS, config.ratios, strict=True) if ratio}
    for name, rows in manifests.items():
        if empty := required - {sample.split for sample in rows}:
            raise InputError(
                f"{path}: {name} would have no {' or '.join(sorted(empty))} frames; sequences and "
                f"duplicates are never divided, which leaves {len(groups)} groups to assign"
            )
    files = {output if is_file else output / name: rows for name, rows in manifests.items()}
    _check_not_existing(*files)
    for file, rows in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        write_manifest(file, rows)
    return files


def split_holdout(
    samples: Sequence[Sample], fraction: float, seed: int, progress: Progress | None = None
) -> tuple[list[Sample], list[Sample]]:
    """Return training and validation samples, with about `fraction` of each dataset held out.

    If no whole group can be held out, as with a single recording, its last frames are held out, a
    gap before them is dropped, and `progress` gets a warning that the scores are optimistic. The
    validation set is empty only if `samples` has fewer than two distinct images.
    """
    progress = progress or Progress()
    signatures = read_signatures(samples, progress)
    groups = list_groups(grouping.group_related_frames(samples, signatures))
    train, val = map(_flatten_groups, split_groups(samples, groups, (1 - fraction, fraction), seed))
    if not val:
        train, val = _split_temporally(samples, signatures, fraction)
        if val:
            progress.note(
                "No whole recording can be held out, so the last frames validate. They resemble "
                "the training frames: their scores say nothing about other patients."
            )
    return [samples[index] for index in train], [samples[index] for index in val]


def split_groups(
    samples: Sequence[Sample], groups: Sequence[Group], ratios: Sequence[float], seed: int
) -> list[list[Group]]:
    """Partition `groups` by frame-count `ratios`, stratified by dataset and polyp presence.

    No partition with a non-zero ratio stays empty while another has a surplus group.
    """
    strata = defaultdict(list)
    for group in groups:
        strata[_is_polyp_free(samples, group), samples[group[0]].dataset].append(group)
    generator, fractions = random.Random(seed), np.divide(ratios, sum(ratios))
    partitions: list[list[Group]] = [[] for _ in ratios]
    for _, stratum in sorted(strata.items()):
        sizes = [len(group) for group in stratum]
        targets = (fractions * sum(sizes)).tolist()
        attempt_count = 1 if max(sizes) == 1 else _ATTEMPT_COUNT
        _, best = min(_sample_assignment(sizes, targets, generator) for _ in range(attempt_count))
        for group, partition_index in zip(stratum, best, strict=True):
            partitions[partition_index].append(group)
    for partition, ratio in zip(partitions, ratios, strict=True):
        if ratio and not partition:
            partition.extend(_pop_surplus_group(samples, partitions))
    return partitions


def assign_splits(samples: Sequence[Sample], partitions: Sequence[Sequence[Group]]) -> list[Sample]:
    """Return the samples in three `partitions`, in input order, marked train, val and test."""
    pairs = zip(SPLITS, partitions, strict=True)
    splits = {index: split for split, groups in pairs for index in _flatten_groups(groups)}
    return [replace(samples[index], split=splits[index]) for index in sorted(splits)]


def _build_manifests(
    samples: Sequence[Sample], groups: list[Group], config: SplitConfig, progress: Progress
) -> _Manifests:
    def split_remainder(test: list[Group], remainder: list[Group]) -> list[Sample]:
        train, val = split_groups(samples, remainder, config.ratios[:2], config.seed)
        return assign_splits(samples, [train, val, test])

    manifests: _Manifests = {}
    if config.fold_count:
        fold_count = min(config.fold_count, len(groups) + 1)
        folds = split_groups(samples, groups, [1] * fold_count, config.seed)
        for number, fold in enumerate(folds, 1):
            remainder = [group for other in folds if other is not fold for group in other]
            manifests[f"fold-{number}.csv"] = split_remainder(fold, remainder)
    elif config.by_centre:
        centres = _resolve_centres(samples)
        if count := centres.count(""):
            progress.note(f"Leaving out {count} frames of unknown centre: it may be the test's.")
        for centre in sorted(set(centres) - {""}):
            # A test frame's duplicate at another centre is dropped: it belongs to neither set.
            test = [kept for g in groups if (kept := [i for i in g if centres[i] == centre])]
            others = (group for group in groups if all(centres[i] != centre for i in group))
            remainder = [kept for group in others if (kept := [i for i in group if centres[i]])]
            manifests[_create_manifest_name(centre, manifests)] = split_remainder(test, remainder)
    else:
        partitions = split_groups(samples, groups, config.ratios, config.seed)
        manifests[MANIFEST_NAME] = assign_splits(samples, partitions)
    return manifests


def _check_not_existing(*paths: Path) -> None:
    if existing := next(filter(Path.exists, paths), None):
        raise OutputError(f"{existing}: already exists; move it, or give another path with -o")


def _resolve_centres(samples: Sequence[Sample]) -> list[str]:
    """A dataset without centres is one centre, unless its name extends that of one with centres."""
    prefixes = tuple({sample.dataset for sample in samples if sample.centre})
    centres = [s.centre or ("" if s.dataset.startswith(prefixes) else s.dataset) for s in samples]
    if len(set(centres) - {""}) < 2:
        raise InputError("leaving one centre out needs two or more; add a centre column")
    return centres


def _create_manifest_name(centre: str, manifests: _Manifests) -> str:
    stem = "without-" + re.sub(r"[^\w-]+", "_", centre)[:60]
    has_collision = any(name.casefold() == f"{stem}.csv".casefold() for name in manifests)
    return f"{stem}-{len(manifests) + 1}.csv" if has_collision else f"{stem}.csv"


def _flatten_groups(groups: Sequence[Group]) -> list[int]:
    return sorted(index for group in groups for index in group)


def _is_polyp_free(samples: Sequence[Sample], group: Group) -> bool:
    return all(samples[index].label in ("empty", "none") for index in group)


def _sample_assignment(
    sizes: list[int], targets: list[float], generator: random.Random
) -> tuple[float, list[int]]:
    """Return a random assignment's error and each group's partition. Singletons balance it last."""
    order = generator.sample(range(len(sizes)), len(sizes))
    assignment, partitions, capacities = [0] * len(sizes), range(len(targets)), list(targets)
    for index in sorted(order, key=lambda index: sizes[index] == 1):
        weights = [capacity if capacity >= sizes[index] else 0 for capacity in capacities]
        if any(weights):
            assignment[index] = generator.choices(partitions, weights)[0]
        else:
            assignment[index] = max(partitions, key=capacities.__getitem__)
        capacities[assignment[index]] -= sizes[index]
    # The error is relative to each target, so that small partitions weigh as much as large ones.
    pairs = zip(capacities, targets, strict=True)
    return sum(abs(residual) / target for residual, target in pairs if target), assignment


def _pop_surplus_group(samples: Sequence[Sample], partitions: list[list[Group]]) -> list[Group]:
    """Pop the smallest group, polyps first, whose partition has another of its class, if any."""
    candidates = []
    for partition_index, partition in enumerate(partitions):
        classes = [_is_polyp_free(samples, group) for group in partition]
        counts = Counter(classes)
        for index, is_polyp_free in enumerate(classes):
            if counts[is_polyp_free] > 1:
                candidates.append((is_polyp_free, len(partition[index]), partition_index, index))
    if not candidates:
        return []
    *_, partition_index, index = min(candidates)
    return [partitions[partition_index].pop(index)]


def _split_temporally(
    samples: Sequence[Sample], signatures: Signatures, fraction: float
) -> tuple[list[int], list[int]]:
    """Return training and validation indices, holding out each sequence's end and its copies."""
    val, gap = set(), set()
    for indices in list_groups(grouping.group_by_key((s.dataset, s.sequence) for s in samples)):
        indices.sort(key=lambda index: samples[index].order or 0)
        boundary = max(1, len(indices) - max(1, round(fraction * len(indices))))
        val.update(indices[boundary:])
        if samples[indices[0]].sequence:
            gap.update(indices[max(1, boundary - int(_GAP_FRACTION * len(indices))) : boundary])
    duplicate_ids = grouping.group_exact_duplicates(samples, signatures)
    val = set(np.flatnonzero(np.isin(duplicate_ids, duplicate_ids[sorted(val)])).tolist())
    train = sorted(set(range(len(samples))) - val - gap)
    return (train, sorted(val)) if train else (list(range(len(samples))), [])
