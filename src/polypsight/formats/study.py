"""What reports and exports share: study ids, the key file and the rows of `findings.csv`."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from polypsight.core.errors import InputError, OutputError
from polypsight.core.finding import Span
from polypsight.core.polyp import Polyp
from polypsight.core.result import FrameResult
from polypsight.formats.decisions import Missed
from polypsight.formats.result_directory import ResultDirectory, find_result_directories
from polypsight.formats.results import FRAMES_NAME, RUN_NAME
from polypsight.formats.reviewed_findings import ReviewedFinding
from polypsight.formats.tables import write_table
from polypsight.media.filesystem import hash_file, hash_strings, iter_numbered_names

StrPath = str | os.PathLike[str]
StrPaths = StrPath | Iterable[StrPath]

STUDY_VERSION = 1  # of the key, and of the tables in reports and exports
FINDING_COLUMNS = (
    "study_id finding status first_frame last_frame first_time last_time appearances frames_seen "
    "confidence research_type_estimate notes format_version"
).split()
_KEY_COLUMNS = "study_id name frame image recording results format_version".split()
_ID_LENGTH = 10
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


def sanitise_text(text: str) -> str:
    """Replace the control characters and lone surrogates in `text` that XML or UTF-8 reject."""
    return _UNPRINTABLE.sub("\ufffd", text.replace("\r\n", "\n"))


def compute_study_id(directory: ResultDirectory) -> str:
    """Derive an id from content alone, so it survives a rerun or a move and reveals no name."""
    fingerprint = ""
    with suppress(InputError):
        fingerprint = directory.run.input.fingerprint
    if not fingerprint:  # a live source, or a corrupt `run.json`
        paths = (directory.path / name for name in (FRAMES_NAME, RUN_NAME))
        fingerprint = next(map(hash_file, filter(Path.is_file, paths)), "")
    return "S" + hash_strings(["study", fingerprint])[:_ID_LENGTH].upper()


def to_paths(results: StrPaths) -> list[Path]:
    """Return one path or several as a list. Raise `InputError` if `results` is empty."""
    paths = [Path(results)] if isinstance(results, str | os.PathLike) else list(map(Path, results))
    if not paths:
        raise InputError("no results were named; pass the directory that predict wrote")
    return paths


def find_study_directories(roots: Iterable[Path], use_names: bool = False) -> list[ResultDirectory]:
    """Return the result directories at or below `roots`, each with a unique `id`.

    The id is the study id, or the directory's name if `use_names`. Duplicates get a number.
    """
    directories: dict[Path, ResultDirectory] = {}
    for root in roots:
        if not root.is_dir():
            raise InputError(f"{root}: {'not a' if root.exists() else 'no such'} directory")
        if not (matches := list(find_result_directories(root))):
            raise InputError(f"{root}: holds no results; pass the directory that predict wrote")
        directories |= {directory.path.resolve(): directory for directory in matches}
    used_ids: set[str] = set()
    for path, directory in directories.items():
        stem = sanitise_text(path.name) if use_names else compute_study_id(directory)
        names = iter_numbered_names(stem)
        directory.id = next(name for name in names if name.casefold() not in used_ids)
        used_ids.add(directory.id.casefold())
    return list(directories.values())


def write_key(output: Path, directories: Iterable[ResultDirectory]) -> Path:
    """Write the table from ids to file names beside `output`, not in it, and return its path.

    It has a row for each input and each image. An identical key is reused; none is overwritten.
    """
    output = Path(os.path.abspath(output))  # noqa: PTH100 - a symlink's path, not its target's
    names = iter_numbered_names(f"{output.stem if output.is_file() else output.name}-key", ".csv")
    existing_paths = []
    while os.path.lexists(key_path := output.parent / next(names)):
        existing_paths.append(key_path)
    rows = (row for directory in directories for row in _iter_key_rows(directory))
    write_table(key_path, _KEY_COLUMNS, ([*row, STUDY_VERSION] for row in rows))
    for existing_path in filter(Path.is_file, existing_paths):
        if existing_path.read_bytes() == key_path.read_bytes():
            key_path.unlink()
            return existing_path
    return key_path


def _iter_key_rows(directory: ResultDirectory) -> Iterator[list[object]]:
    """Ignores invalid results, which the report or export lists among its errors."""
    name = input_path = ""
    with suppress(InputError):
        name = sanitise_text(directory.run.input.name)
        if directory.run.input.path:
            input_path = sanitise_text(str(directory.input_path.resolve()))
    yield [directory.id, name, None, None, input_path, sanitise_text(str(directory.path.resolve()))]
    with suppress(InputError):
        if directory.kind in ("stills", "sequence"):
            for frame, image_name in enumerate(directory.build_index().names):
                yield [directory.id, name, frame, sanitise_text(image_name), None, None]


@contextmanager
def reserve_output(output: Path) -> Iterator[None]:
    """Require `output` to be absent or an empty directory, and restore that if the block fails."""
    was_empty_directory = output.is_dir() and not any(output.iterdir())
    if os.path.lexists(output) and not was_empty_directory:
        raise OutputError(f"{output}: already exists; remove it or choose another path")
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        for path in list(output.iterdir()) if was_empty_directory else [output]:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
        raise


@dataclass(frozen=True, eq=False)
class FindingEntry:
    """A row of `findings.csv`: a finding, or a missed polyp whose box a reviewer drew."""

    label: str
    source: ReviewedFinding | Missed

    @property
    def finding(self) -> ReviewedFinding | None:
        return None if isinstance(self.source, Missed) else self.source

    @property
    def status(self) -> str:
        """`unreviewed`, `accepted`, `rejected` or `missed`."""
        return "missed" if isinstance(self.source, Missed) else self.source.status

    @property
    def notes(self) -> list[str]:
        notes = [self.source.text] if isinstance(self.source, Missed) else self.source.notes
        return [sanitise_text(note) for note in notes if note.strip()]

    @property
    def spans(self) -> list[Span]:
        if isinstance(self.source, Missed):
            return [Span(self.source.frame, self.source.frame, self.source.time, self.source.time)]
        return self.source.spans

    @property
    def image_name(self) -> str | None:
        """The file name of its first frame; None in a video."""
        return self.source.name if isinstance(self.source, Missed) else self.source.first.name

    @property
    def best_frame(self) -> int:
        return self.source.frame if isinstance(self.source, Missed) else self.source.best.frame

    @property
    def best_time(self) -> float | None:
        return self.source.time if isinstance(self.source, Missed) else self.source.best.time

    def get_polyp_indices(self) -> dict[int, list[int]]:
        """Return its indices into `FrameResult.polyps` by frame; none for a missed polyp."""
        if isinstance(self.source, Missed):
            return {self.source.frame: []}
        indices: dict[int, list[int]] = {}
        for detection in self.source.detections:
            indices.setdefault(detection.frame, []).append(detection.polyp_index)
        return indices

    def select_polyps(self, result: FrameResult, polyp_indices: Sequence[int]) -> list[Polyp]:
        """Return the polyps of `result` at `polyp_indices`, or a missed polyp's box."""
        if isinstance(self.source, Missed):
            return [Polyp(self.source.box, 1.0)]
        return [result.polyps[index] for index in polyp_indices]

    def to_row(self, study_id: str) -> list[object]:
        """Return its cells in the order of `FINDING_COLUMNS`."""
        first, last, finding = self.spans[0], self.spans[-1], self.finding
        return [
            *(study_id, f"#{self.label}", self.status),  # without #, a spreadsheet evaluates 3+5
            *(first.first_frame, last.last_frame, first.first_time, last.last_time),
            *(len(self.spans), len(self.get_polyp_indices())),
            *((finding.confidence, finding.type_estimate) if finding else (None, None)),
            *("\n".join(self.notes), STUDY_VERSION),
        ]


def list_entries(
    findings: Iterable[ReviewedFinding], missed: Iterable[Missed]
) -> list[FindingEntry]:
    """Return `findings` and `missed` in order of first frame, with `missed` labelled M1, M2..."""
    entries = [FindingEntry(finding.label, finding) for finding in findings]
    entries += [FindingEntry(f"M{number}", polyp) for number, polyp in enumerate(missed, 1)]
    return sorted(entries, key=lambda entry: entry.spans[0].first_frame)
