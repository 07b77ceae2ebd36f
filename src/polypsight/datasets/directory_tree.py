"""Cached directory listings of a dataset."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from polypsight.core.errors import InputError, LimitError, format_error
from polypsight.core.limits import MAX_DATASET_FILES
from polypsight.datasets.annotations.reader import is_annotation_name
from polypsight.formats.results import is_result_directory
from polypsight.media.filesystem import (
    IMAGE_SUFFIXES,
    UNSUPPORTED_IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    get_natural_sort_key,
    is_hidden_or_system,
)

_ALL_IMAGE_SUFFIXES = tuple(IMAGE_SUFFIXES | UNSUPPORTED_IMAGE_SUFFIXES)


@dataclass
class Directory:
    """A directory's entries in natural sort order, without hidden and system files."""

    path: Path
    files: list[Path] = field(default_factory=list)
    subdirectories: list[Path] = field(default_factory=list)

    def match_entries(self, pattern: str) -> list[Path]:
        """Return the entries whose names match the regular expression `pattern`, ignoring case."""
        literal = re.sub(r"\\(.)", r"\1", pattern)
        if re.escape(literal) == pattern:
            return self._entries_by_name.get(literal.casefold(), [])
        matches = re.compile(pattern, re.IGNORECASE).fullmatch
        # Only a pattern with a dot can match a file, which avoids scanning large directories.
        entries = self.subdirectories + self.files if "." in pattern else self.subdirectories
        return [entry for entry in entries if matches(entry.name)]

    @cached_property
    def _entries_by_name(self) -> dict[str, list[Path]]:
        entries: dict[str, list[Path]] = {}
        for entry in self.subdirectories + self.files:
            entries.setdefault(entry.name.casefold(), []).append(entry)
        return entries

    def filter_files(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if file.name.lower().endswith(suffixes)]

    @property
    def images(self) -> list[Path]:
        return self.filter_files(*_ALL_IMAGE_SUFFIXES)

    @property
    def videos(self) -> list[Path]:
        return self.filter_files(*VIDEO_SUFFIXES)

    @property
    def annotation_files(self) -> list[Path]:
        return [file for file in self.files if is_annotation_name(file.name)]


class DirectoryTree:
    """Lists each directory once, and limits the total entry count to `MAX_DATASET_FILES`."""

    def __init__(self) -> None:
        self._directories: dict[Path, Directory] = {}
        self._entry_count = 0

    def __getitem__(self, path: Path) -> Directory:
        if path not in self._directories:
            self._directories[path] = self._list_directory(path)
        return self._directories[path]

    def walk_directories(self, root: Path) -> Iterator[Directory]:
        """Yield `root` and its descendants, skipping result directories and symlink cycles."""
        stack = [(root, frozenset[Path]())]
        while stack:
            path, ancestors = stack.pop()
            resolved = path.resolve()
            if resolved in ancestors or (ancestors and is_result_directory(path)):
                continue
            yield self[path]
            stack += [(child, ancestors | {resolved}) for child in self[path].subdirectories[::-1]]

    def find_paths(self, start: Path, pattern: str) -> list[Path]:
        """Return the paths below `start` that match `pattern`, one regular expression per level."""
        paths = [start]
        for component in re.split(r"(?<!\[\^)/", pattern):
            readable = (path for path in paths if path.is_dir() and os.access(path, os.R_OK))
            paths = [entry for path in readable for entry in self[path].match_entries(component)]
        return paths

    def _list_directory(self, path: Path) -> Directory:
        directory = Directory(path)
        try:
            with os.scandir(path) as listing:
                entries = sorted(listing, key=lambda entry: get_natural_sort_key(entry.name))
        except OSError as error:
            raise InputError(f"{path}: {format_error(error)}") from error
        self._entry_count += len(entries)
        if self._entry_count > MAX_DATASET_FILES:
            raise LimitError(f"{path}: a dataset may hold {MAX_DATASET_FILES:,} files at most")
        for entry in entries:
            if not is_hidden_or_system(child := path / entry.name):
                (directory.subdirectories if entry.is_dir() else directory.files).append(child)
        return directory


def normalise_path(path: Path) -> Path:
    """Make `path` absolute and collapse `..`. Symlinks stay, as directory names carry metadata."""
    return Path(os.path.normpath(path.absolute()))
