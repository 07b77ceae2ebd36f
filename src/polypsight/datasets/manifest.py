"""Manifests: CSV tables with one row per frame, such as `splits.csv` and `scenes.csv`."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from polypsight.core.errors import InputError, format_unknown_name
from polypsight.datasets.annotations.reader import read_annotations
from polypsight.datasets.annotations.yolo import read_class_names
from polypsight.datasets.directory_tree import DirectoryTree, normalise_path
from polypsight.datasets.metadata import parse_split_name
from polypsight.datasets.pairing import pair_names
from polypsight.datasets.sample import SPLITS, DatasetContents, Sample, attach_annotations
from polypsight.formats.tables import Table, read_table, write_table
from polypsight.media.filesystem import VIDEO_SUFFIXES

FORMAT_VERSION = 1
MANIFEST_NAME = "splits.csv"
_METADATA_COLUMNS = ("dataset", "split", "sequence", "order", "centre")
_RESERVED_COLUMNS = {*_METADATA_COLUMNS, "image", "mask", "boxes", "frame", "format_version"}
_COLUMN_ALIASES = {
    alias: column
    for column, aliases in {
        "image": "images img image_path image_file image_name file file_name filename path",
        "mask": "masks mask_path mask_file mask_name gt ground_truth",
        "split": "subset set partition",
        "sequence": "seq sequence_id video video_id clip",
        "centre": "center centre_id center_id hospital",
    }.items()
    for alias in aliases.split()
}
_SCENE_COLUMN_ALIASES = {
    **dict.fromkeys(("file", "file_name", "filename", "image_path", "path"), "image"),
    **dict.fromkeys(("label", "scene", "category"), "class"),
    **dict.fromkeys(("subset", "set", "partition"), "split"),
}


def find_manifest(directory: Path) -> Path | None:
    """Return the `splits.csv` directly in `directory`, in any common capitalisation."""
    names = (MANIFEST_NAME, "Splits.csv", "splits.CSV", "Splits.CSV", "SPLITS.csv", "SPLITS.CSV")
    return next(filter(Path.is_file, (directory / name for name in names)), None)


def read_manifest(
    tree: DirectoryTree, path: Path, discover_labels: Callable[[Path], list[Sample]]
) -> DatasetContents:
    """Return a sample per row. Without a mask or boxes column, `discover_labels` gives labels."""
    table = read_table(path, ["image"], _COLUMN_ALIASES)
    if not table.rows:
        raise InputError(f"{path}: lists no images")
    if max(filter(None, _parse_integers(table, "format_version")), default=1) > FORMAT_VERSION:
        raise InputError(f"{path}: its format version needs a newer polypsight")
    frames, orders = _parse_integers(table, "frame"), _parse_integers(table, "order")
    samples = []
    for index, row in enumerate(table.rows):
        if not row["image"]:
            raise table.create_row_error(index, "names no image")
        image = _resolve_path(tree, path.parent, row["image"])
        frame = frames[index] if image.suffix.lower() in VIDEO_SUFFIXES else None
        samples.append(Sample(image, None, path.parent.name, frame=frame))
    if {"mask", "boxes"}.isdisjoint(table.columns):
        samples = _match_discovered_samples(table, samples, discover_labels(path.parent))
    else:
        samples = _attach_listed_labels(tree, table, samples)
    _check_orders(table, orders)
    contents = DatasetContents(layouts=["manifest"])
    first_rows: dict[Path, tuple[int, Sample]] = {}
    for index, sample in enumerate(samples):
        sample = _apply_row_metadata(table, index, sample, orders[index])
        line, earlier = first_rows.setdefault(sample.path, (table.line_numbers[index], sample))
        if earlier is sample or earlier != sample:
            contents.samples.append(sample)
        if earlier != sample:
            message = f"{sample.path.name} is also on line {line}, with another split or label"
            contents.errors.append(table.create_row_error(index, message))
    return contents


def read_scene_manifest(path: Path) -> list[Sample]:
    """Return a sample per row of a table with `image`, `class` and optional `split` columns."""
    table = read_table(path, ["image", "class"], _SCENE_COLUMN_ALIASES)
    samples = []
    for index, row in enumerate(table.rows):
        image = normalise_path(path.parent / row["image"].replace("\\", "/"))
        split, columns = _parse_row_split(table, index), {"class": row["class"]}
        if not image.is_file():
            raise table.create_row_error(index, f"the image '{row['image']}' does not exist")
        if not row["class"]:
            raise table.create_row_error(index, "the class is empty")
        samples.append(Sample(image, None, path.parent.name, split, columns=columns))
    return samples


def write_manifest(path: Path, samples: Sequence[Sample]) -> None:
    """Write labelled `samples` to `path`, with file paths relative to the manifest."""

    def to_relative_path(file: object) -> str | None:
        if not isinstance(file, Path):
            return None
        try:
            return Path(os.path.relpath(file, normalise_path(path).parent)).as_posix()
        except ValueError:  # another drive, on Windows
            return file.as_posix()

    rows = [
        {
            **{name: getattr(sample, name) for name in _METADATA_COLUMNS},
            "image": to_relative_path(sample.image),
            "mask": to_relative_path(sample.mask),
            **({"boxes": to_relative_path(sample.box_file)} if sample.box_file else {}),
            **({} if sample.frame is None else {"frame": sample.frame}),
            **sample.columns,
        }
        for sample in samples
    ]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = ([*map(row.get, columns), FORMAT_VERSION] for row in rows)
    write_table(path, [*columns, "format_version"], cells)


def _resolve_path(tree: DirectoryTree, directory: Path, cell: str) -> Path:
    """Resolve `cell` against `directory`, tolerating another system's separators and case."""
    path = normalise_path(directory / cell.replace("\\", "/"))
    if path.exists() or not path.is_relative_to(directory):
        return path
    pattern = "/".join(map(re.escape, path.relative_to(directory).parts))
    matches = tree.find_paths(directory, pattern)
    return matches[0] if len(matches) == 1 else path


def _parse_integers(table: Table, column: str) -> list[int | None]:
    if column not in table.columns:
        return [None] * len(table.rows)
    numbers = table.parse_numbers(column)
    for index, number in enumerate(numbers):
        if number is not None and (number < 0 or not number.is_integer()):
            raise table.create_row_error(index, f"{column} must be a non-negative integer")
    return [None if number is None else int(number) for number in numbers]


def _parse_row_split(table: Table, index: int) -> str:
    cell = table.rows[index].get("split", "")
    if not (split := parse_split_name(cell)) and cell:
        raise table.create_row_error(index, format_unknown_name("split", cell, SPLITS))
    return split


def _check_orders(table: Table, orders: list[int | None]) -> None:
    is_ordered: dict[tuple[str, str], bool] = {}
    for index, (row, order) in enumerate(zip(table.rows, orders, strict=True)):
        key, has_order = (row.get("dataset", ""), row.get("sequence", "")), order is not None
        if key[1] and is_ordered.setdefault(key, has_order) != has_order:
            message = f"only some frames of sequence {key[1]} have an order"
            raise table.create_row_error(index, message)


def _attach_listed_labels(tree: DirectoryTree, table: Table, listed: list[Sample]) -> list[Sample]:
    """Attach the `mask` and `boxes` columns. A row with neither is polyp-free."""
    samples, indices_by_source = [], defaultdict(list)
    for index, (sample, row) in enumerate(zip(listed, table.rows, strict=True)):
        mask = _resolve_path(tree, table.path.parent, row["mask"]) if row.get("mask") else None
        samples.append(replace(sample, mask=mask, boxes=None if mask else ()))
        if row.get("boxes"):
            indices_by_source[_resolve_path(tree, table.path.parent, row["boxes"])].append(index)
    get_class_names = cache(read_class_names)
    for source, indices in indices_by_source.items():
        frames = read_annotations(source, get_class_names(source.parent))
        paths = list(dict.fromkeys(samples[index].path for index in indices))
        is_one_to_one = len(frames) == len(paths) == 1
        matches = [0] if is_one_to_one else pair_names(paths, [frame.name for frame in frames])
        frame_indices = dict(zip(paths, matches, strict=True))
        for index in indices:
            if (frame_index := frame_indices[samples[index].path]) is None:
                raise table.create_row_error(index, f"{source.name} does not list this image")
            samples[index] = attach_annotations(samples[index], frames[frame_index], source)
    return samples


def _match_discovered_samples(
    table: Table, listed: list[Sample], discovered: list[Sample]
) -> list[Sample]:
    """Return the `discovered` sample for each `listed` one, by exact path or else by name."""
    by_path = {sample.path: sample for sample in discovered}
    unmatched = {i: table.rows[i]["image"] for i, s in enumerate(listed) if s.path not in by_path}
    names = list(dict.fromkeys(unmatched.values()))
    matches = dict(zip(names, pair_names(names, [s.path for s in discovered]), strict=True))
    for index, name in unmatched.items():
        if (match := matches[name]) is None:
            message = f"{name} is not among the labelled images, and the table has no mask column"
            raise table.create_row_error(index, message)
        by_path[listed[index].path] = discovered[match]
    return [by_path[sample.path] for sample in listed]


def _apply_row_metadata(table: Table, index: int, sample: Sample, order: int | None) -> Sample:
    row = table.rows[index]
    columns = {name: cell for name, cell in row.items() if cell and name not in _RESERVED_COLUMNS}
    return replace(
        sample,
        dataset=row.get("dataset") or sample.dataset,
        split=_parse_row_split(table, index) or sample.split,
        sequence=row.get("sequence") or sample.sequence,
        order=sample.order if order is None else order,
        centre=row.get("centre") or sample.centre,
        columns={**sample.columns, **columns},
    )
