"""Infer a sample's dataset, split, sequence, order and centre from its path and `layouts.toml`."""

import re
import tomllib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from polypsight.datasets.directory_tree import DirectoryTree
from polypsight.datasets.pairing import is_file_type_directory, normalise_name
from polypsight.datasets.sample import Sample
from polypsight.media.filesystem import get_natural_sort_key

_SPLIT = re.compile(
    r"(?:instances_)?(?:(?P<train>train(?:ing)?(?:[ _-]?val(?:id)?)?)|(?P<val>val(?:id(?:ation)?)?"
    r"|dev)|(?P<test>test(?:ing)?(?:easy|hard)?))(?:[ _-]?(?:data)?(?:set)?)(?:[ _-]?\d+)?"
)
_SEQUENCE = re.compile(
    r"(seq(uence)?|case|vid(eo)?|clip|patient|procedure|exam|recording)[ _-]?\d.*", re.IGNORECASE
)
_CENTRE = re.compile(r"(data_)?(c\d+|(cent(re|er)|hospital|site)([ _-].+|\d+))", re.IGNORECASE)
_MAX_SIBLING_DATASETS = 8  # above this count, sibling directories are sequences


@cache
def load_catalogue() -> dict[str, Any]:
    """Return the parsed `layouts.toml`: the layouts, and metadata of public datasets."""
    return tomllib.loads(files(__package__).joinpath("layouts.toml").read_text(encoding="utf-8"))


def parse_split_name(name: str) -> str:
    """Map a `name` such as `Training` or `TestDataset` to one of SPLITS, and any other to ""."""
    match = _SPLIT.fullmatch(normalise_name(name))
    return (match and match.lastgroup) or ""


def infer_path_metadata(
    tree: DirectoryTree, root: Path, directory: Path, sequence_directories: Sequence[Path]
) -> Sample:
    """Return a template sample, without image or label, for the frames of `directory`.

    The path is parsed upwards to the first component that can only be a dataset name, which
    `sequence_directories` never are. Only components below `root` set the split: a directory that
    the user passes directly is used whatever its name.
    """
    below_root = [path for path in (directory, *directory.parents) if root in path.parents]
    split = next(filter(None, (parse_split_name(path.name) for path in below_root)), "")
    sequence_parts: list[str] = []
    centre = ""
    for path in (directory, *directory.parents):
        if parse_split_name(path.name) or is_file_type_directory(path.name):
            continue
        if _CENTRE.fullmatch(path.name):
            centre = centre or path.name.removeprefix("data_")
        elif (
            path in sequence_directories
            or _SEQUENCE.fullmatch(path.name)
            or (path in below_root and _is_sequence_directory(tree, path))
        ):
            sequence_parts.insert(0, path.name)
        else:
            dataset, sequence = path.name or "dataset", "/".join(sequence_parts)
            return Sample(None, None, dataset, split, sequence, centre=centre)
    raise AssertionError("unreachable: the file-system root has an empty name")


def complete_metadata(samples: Sequence[Sample]) -> list[Sample]:
    """Return `samples` with missing centres, sequences, orders and splits filled in if known."""
    completed = [_apply_known_metadata(_assign_numbered_sequence(sample)) for sample in samples]
    # A frame without a split is a training frame, so it inherits its sequence's held-out split.
    held_out_splits = {
        (sample.dataset, sample.sequence): split
        for split in ("val", "test")
        for sample in completed
        if sample.sequence and sample.split == split
    }
    unordered_indices = defaultdict(list)
    for index, sample in enumerate(completed):
        if not sample.split and (split := held_out_splits.get((sample.dataset, sample.sequence))):
            completed[index] = replace(sample, split=split)
        if sample.sequence and sample.order is None:
            unordered_indices[sample.dataset, sample.sequence].append(index)
    for indices in unordered_indices.values():
        indices.sort(key=lambda index: get_natural_sort_key(completed[index].path.name))
        for order, index in enumerate(indices):
            completed[index] = replace(completed[index], order=order)
    return completed


def _is_sequence_directory(tree: DirectoryTree, path: Path) -> bool:
    """Return whether `path` has many siblings, or one whose name differs only in its digits."""
    siblings = tree[path.parent].subdirectories
    if len(siblings) > _MAX_SIBLING_DATASETS or path.name.isdecimal():
        return not re.match(r"cvc|kvasir|etis|bkai|polypgen", path.name, re.IGNORECASE)
    patterns = [re.sub(r"\d+", "0", sibling.name) for sibling in siblings]
    return patterns.count(re.sub(r"\d+", "0", path.name)) > 1 and "cvc" not in path.name.lower()


@cache
def _get_metadata_rules(dataset: str) -> list[dict[str, Any]]:
    rules = load_catalogue()["known"]
    return [rule for rule in rules if re.search(rule["dataset"], dataset, re.IGNORECASE)]


@cache
def _get_sequence_starts(dataset: str) -> list[int]:
    tables = load_catalogue()["numbered"].items()
    return next((starts for name, starts in tables if re.search(name, dataset, re.IGNORECASE)), [])


def _assign_numbered_sequence(sample: Sample) -> Sample:
    starts = _get_sequence_starts(sample.dataset)
    if sample.sequence or not starts:
        return sample
    key = normalise_name(sample.path.name)
    if not key.isdecimal() or not starts[0] <= int(key) < starts[-1]:
        return sample
    return replace(sample, sequence=f"seq{bisect_right(starts, int(key))}", order=int(key))


def _apply_known_metadata(sample: Sample) -> Sample:
    for rule in _get_metadata_rules(sample.dataset):
        if match := re.search(rule["frames"], f"{sample.sequence}/{sample.path.stem}"):
            groups, templates = match.groupdict(), rule.get("columns", {})
            columns = {name: template.format(**groups) for name, template in templates.items()}
            centre = sample.centre or rule.get("centre", "").format(**groups)
            sample = replace(sample, centre=centre, columns={**columns, **sample.columns})
    return sample
