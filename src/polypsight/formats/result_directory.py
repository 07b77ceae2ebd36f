"""Result directories: discovery, and access to the files in one."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from polypsight.core.finding import Finding
from polypsight.formats.results import (
    FINDINGS_NAME,
    FRAMES_NAME,
    RUN_NAME,
    FrameIndex,
    InputKind,
    Run,
    get_finding_image_path,
    is_result_directory,
    read_finding_tracks,
    read_findings,
    read_run,
)
from polypsight.media.filesystem import get_natural_sort_key, is_hidden_or_system


@dataclass(eq=False)
class ResultDirectory:
    """The results for one input. Files are read on demand, and raise `InputError` if invalid."""

    path: Path
    id: str = ""  # its study id or name in a report or export

    @cached_property
    def run(self) -> Run:
        return read_run(self.path)

    @property
    def kind(self) -> InputKind:
        return self.run.input.kind

    @property
    def is_video(self) -> bool:
        """Whether its frames have indices only, and no files of their own."""
        return self.kind in ("video", "live")

    @cached_property
    def input_path(self) -> Path:
        """The absolute path at which the input was analysed."""
        return Path(os.path.normpath(self.path.resolve() / self.run.input.path))

    @cached_property
    def finding_tracks(self) -> set[int] | None:
        """The track ids of its findings; None without `findings.json`."""
        return read_finding_tracks(self.path) if (self.path / FINDINGS_NAME).is_file() else None

    def build_index(self) -> FrameIndex:
        """Index `frames.jsonl`. The index is large, so it is not cached."""
        return FrameIndex(self.path / FRAMES_NAME, self.run.status == "partial")

    def read_findings(self) -> list[Finding]:
        """Read the model's findings; there are none without `findings.json`."""
        return read_findings(self.path) if (self.path / FINDINGS_NAME).exists() else []

    def find_saved_image(self, finding: Finding | None, frame: int) -> Path | None:
        """Return the path of the best image of `finding`, if that image shows `frame`.

        A symlink out of the directory gives None, because the review server sends these images.
        """
        if finding is None or finding.best_frame != frame:
            return None
        path = self.path / get_finding_image_path(finding.track)
        return path if is_inside(path, self.path) else None


def is_inside(path: Path, directory: Path) -> bool:
    """Return whether `path` is within `directory` after symlinks are resolved."""
    return path.resolve().is_relative_to(directory.resolve())


def find_result_directories(
    root: Path, *, follow_symlinks: bool = True, ignore_errors: bool = False
) -> Iterator[ResultDirectory]:
    """Yield each directory at or below `root` that holds `run.json` or `frames.jsonl`, once.

    The order is natural. Corrupt results are included, so that no recording is silently omitted.
    Valid results other than `root` are not searched further. A directory that cannot be listed
    raises `OSError`, unless `ignore_errors` is set.
    """

    def handle_error(error: OSError) -> None:
        if not ignore_errors:
            raise error

    visited: set[Path] = set()
    for path, names, _ in root.walk(on_error=handle_error, follow_symlinks=follow_symlinks):
        if (resolved := path.resolve()) in visited:  # symlinks can form a cycle
            names.clear()
            continue
        visited.add(resolved)
        if (path / RUN_NAME).is_file() or (path / FRAMES_NAME).exists():
            yield ResultDirectory(path)
            if path != root and is_result_directory(path):
                names.clear()
        names[:] = [name for name in names if not is_hidden_or_system(path / name)]
        names.sort(key=lambda name: (get_natural_sort_key(Path(name).stem), name))
