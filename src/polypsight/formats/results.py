"""Schemas, readers and writers of `run.json`, `frames.jsonl` and `findings.json`.

`docs/results.md` describes the files.
"""

import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Raw
from pydantic import BaseModel, TypeAdapter, field_serializer

from polypsight.core.errors import InputError, PolypsightError, format_error
from polypsight.core.finding import Finding
from polypsight.core.frame import FrameStatus, Quality
from polypsight.core.geometry import MAX_SIDE_LENGTH, Box, FieldOfView, Points, check_frame_size
from polypsight.core.limits import MAX_LINE_BYTES
from polypsight.core.polyp import Polyp
from polypsight.core.result import FrameResult
from polypsight.formats.documents import parse_file, read_versioned_document, write_document
from polypsight.formats.tables import write_table

RESULTS_VERSION = 1
FINDINGS_VERSION = 1
RUN_NAME = "run.json"
FRAMES_NAME = "frames.jsonl"
FINDINGS_NAME = "findings.json"
FINDINGS_TABLE = "findings.csv"
OVERLAY_VIDEO = "overlay.mp4"
FINDINGS_DIRECTORY = "findings"
MASKS_DIRECTORY = "masks"
PROBABILITIES_DIRECTORY = "probabilities"
OVERLAY_DIRECTORY = "overlay"

InputKind = Literal["image", "stills", "sequence", "video", "live"]

_PARSE_ERRORS = (ValueError, OverflowError, RecursionError, msgspec.MsgspecError)
_INDEX_BUFFER_BYTES = 2**20
_USABLE_STATES = ((FrameStatus.OK, Quality.USABLE), (FrameStatus.OK, None))
_new_tuple = tuple.__new__  # skips a named tuple's Python constructor, which slows indexing
_FINDING_ADAPTER = TypeAdapter(Finding)
_FINDING_COLUMNS = (
    "track procedure first_frame last_frame first_time last_time appearances frames_seen "
    "confidence research_type_estimate neoplastic possibly_same_as best_frame picture"
).split()


class InputRecord(BaseModel):
    name: str
    path: str  # relative to the result directory
    kind: InputKind
    fingerprint: str


class ModelRecord(BaseModel):
    name: str
    fingerprint: str
    threshold: float = 0.5  # after the sensitivity is applied
    outlines: bool = True  # False for a model that predicts only boxes
    device: Literal["cpu", "cuda"] = "cpu"


class Counts(BaseModel):
    frames: int = 0
    with_polyps: int = 0
    usable: int = 0  # frames with status `ok` and quality `usable`
    findings: int | None = None  # None for stills
    by_status: dict[str, int] = {}

    def add(self, result: FrameResult) -> None:
        """Add the frame of `result` to the counts."""
        self.frames += 1
        self.with_polyps += bool(result.polyps)
        self.usable += result.status == FrameStatus.OK and result.quality == Quality.USABLE
        self.by_status[result.status.value] = self.by_status.get(result.status, 0) + 1


class Run(BaseModel):
    """The schema of `run.json`."""

    format_version: int = RESULTS_VERSION
    software: str
    status: Literal["complete", "partial"]
    cause: str | None = None
    input: InputRecord
    model: ModelRecord
    settings: dict[str, Any]
    counts: Counts = Counts()


def read_run(folder: Path) -> Run:
    """Read `run.json` from the result directory `folder`."""
    return read_versioned_document(Run, folder / RUN_NAME, RESULTS_VERSION, InputError)


def is_result_directory(path: Path) -> bool:
    """Return whether `path` holds a `run.json` written by any version of polypsight."""
    try:
        return str(parse_file(path / RUN_NAME, InputError)["software"]).startswith("polypsight")
    except PolypsightError, KeyError, TypeError:
        return False


def make_image_stems(names: Sequence[str]) -> list[str]:
    """Return a unique output stem for each image name: its stem, or the name on a collision."""
    stems = [Path(name).stem for name in names]
    while True:  # case-insensitive, like the file systems of Windows and macOS
        counts = Counter(stem.casefold() for stem in stems)
        expanded = [n if counts[s.casefold()] > 1 else s for n, s in zip(names, stems, strict=True)]
        if expanded == stems:
            return [s if counts[s.casefold()] == 1 else f"{s}.{i}" for i, s in enumerate(stems)]
        stems = expanded


def format_frame_stem(frame: int) -> str:
    """Return the output stem for the video frame with index `frame`."""
    return f"{frame:06d}"


_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Coordinate = Annotated[int, msgspec.Meta(ge=-MAX_SIDE_LENGTH, le=2 * MAX_SIDE_LENGTH)]
_Finite = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]
_StoredBox = tuple[_Coordinate, _Coordinate, _Coordinate, _Coordinate]
_Outline = list[_Coordinate]  # x, y, x, y, ...


class _PolypRecord[OutlineT](msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    box: _StoredBox
    score: _Finite
    track: _Count | None
    reason: str | None = None
    possibly_same_as: tuple[_Count, ...] = ()
    type_estimate: str | None = None  # derived from `neoplastic`
    neoplastic: _Finite | None = None
    outline: OutlineT


class _ViewRecord[OutlineT](msgspec.Struct, gc=False):
    box: _StoredBox
    outline: OutlineT


class _FrameRecord[ViewT, PolypT, CandidateT](msgspec.Struct, kw_only=True, gc=False):
    """The schema of a `frames.jsonl` line, in key order. A `Raw` type argument skips decoding."""

    frame: _Count
    name: str | None
    time: _Finite | None
    status: FrameStatus
    quality: Quality | None = None
    clarity: float | None = None
    procedure: _Count = 1
    size: tuple[_Count, _Count] | None
    view: ViewT | None
    polyps: list[PolypT]
    candidates: list[CandidateT]
    alerts: tuple[_Count, ...] = ()
    cause: str | None = None


_FullPolyp = _PolypRecord[_Outline | None]
_FullFrame = _FrameRecord[_ViewRecord[_Outline], _FullPolyp, _FullPolyp]
# Outlines and candidates are most of a line, so indexing skips them.
_IndexedFrame = _FrameRecord[_ViewRecord[Raw], _PolypRecord[Raw], Raw]


def serialise_frame(result: FrameResult) -> str:
    """Return `result` as one line of `frames.jsonl`, with its newline."""
    fields = {key: getattr(result, key) for key in _FrameRecord.__struct_fields__}
    if view := result.view:
        fields["view"] = _ViewRecord(view.box, view.outline.ravel().tolist())
    for key in ("polyps", "candidates"):
        fields[key] = list(map(_encode_polyp, fields[key]))
    for key in ("alerts", "cause"):
        if not fields[key]:
            del fields[key]
    content = msgspec.to_builtins(fields, enc_hook=np.generic.item)
    return json.dumps(content, separators=(",", ":")) + "\n"


def _encode_polyp(polyp: Polyp) -> _FullPolyp:
    fields = {key: getattr(polyp, key) for key in _PolypRecord.__struct_fields__}
    fields["outline"] = None if polyp.outline is None else polyp.outline.ravel().tolist()
    return _PolypRecord(**fields)


def _parse_record(line: bytes) -> _FullFrame:
    """Parse with `json`: msgspec rejects the lone surrogates of a file name that is not UTF-8."""
    return msgspec.convert(json.loads(line), _FullFrame)


def _parse_frame(line: bytes, path: Path) -> FrameResult:
    """Parse one `line` of the file at `path`, or raise one of `_PARSE_ERRORS`."""
    record = _parse_record(line)
    if record.size:
        check_frame_size(path, *record.size)
    fields = msgspec.structs.asdict(record)
    fields["view"] = record.view and FieldOfView(
        Box(*record.view.box), _to_points(record.view.outline)
    )
    for key in ("polyps", "candidates"):
        fields[key] = tuple(map(_decode_polyp, fields[key]))
    return FrameResult(**fields)


def _decode_polyp(record: _FullPolyp) -> Polyp:
    outline = _to_points(record.outline) if record.outline else None
    fields = msgspec.structs.asdict(record)
    fields.update(box=Box(*record.box), outline=outline)
    del fields["type_estimate"]
    return Polyp(**fields)


def _to_points(coordinates: list[int]) -> Points:
    return np.array(coordinates, np.int32).reshape(-1, 2)


def read_frames(folder: Path) -> Iterator[FrameResult]:
    """Yield the frames of the result directory `folder`, less a partial run's truncated line."""
    path = folder / FRAMES_NAME
    is_partial = read_run(folder).status == "partial"
    try:
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
                if not line.strip():
                    continue
                try:
                    yield _parse_frame(line, path)
                except _PARSE_ERRORS as error:
                    if is_partial and not line.endswith(b"\n") and not file.peek(1):
                        return
                    raise InputError(f"{path}: line {number} is not a frame's result") from error
    except OSError as error:
        raise InputError(f"{path}: {format_error(error)}") from error


def truncate_frames(directory: Path, frame_count: int) -> bool:
    """Truncate `frames.jsonl` to `frame_count` lines. Return False if fewer are complete."""
    with (directory / FRAMES_NAME).open("rb+") as file:
        has_enough = all(file.readline(MAX_LINE_BYTES).endswith(b"\n") for _ in range(frame_count))
        file.truncate(file.tell())
    return has_enough


class Detection(NamedTuple):
    """One polyp in one frame: `polyps[polyp_index]` on that frame's line of `frames.jsonl`."""

    frame: int
    polyp_index: int
    time: float | None
    name: str | None
    procedure: int
    box: Box
    score: float
    track: int | None
    neoplastic: float | None
    clarity: float | None = None
    view_box: tuple[int, int, int, int] | None = None

    @property
    def key(self) -> tuple[int, int]:
        """`frame` and `polyp_index`, which identify it and give its order in the file."""
        return self[:2]


class FrameIndex:
    """Line offsets, times and detections of the `frames.jsonl` at `path`, read in one pass.

    If `is_partial`, the file may be missing and its last line may be truncated.
    """

    def __init__(self, path: Path, is_partial: bool) -> None:
        self._path, self._offsets = path, array("q")
        self.times: list[float | None] = []
        self.names: list[str] = []  # empty for a video
        self.detections: list[Detection] = []
        # Inclusive frame ranges by the status or quality that makes them unusable, and under
        # `held` those with candidates.
        self.ranges: dict[str, list[list[int]]] = defaultdict(list)
        self.procedure_starts: list[int] = []
        self._procedure = 1
        try:
            if path.exists() or not is_partial:
                self._scan_file(is_partial)
        except OSError as error:
            raise InputError(f"{path}: {format_error(error)}") from error

    def __len__(self) -> int:
        return len(self._offsets)

    def read_result(self, frame: int) -> FrameResult:
        """Read the full result of the frame with index `frame`."""
        if not 0 <= frame < len(self):
            raise InputError(f"there is no frame {frame}: the results have {len(self)}")
        try:
            with self._path.open("rb") as file:
                file.seek(self._offsets[frame])
                result = _parse_frame(file.readline(MAX_LINE_BYTES), self._path)
        except (OSError, *_PARSE_ERRORS) as error:
            raise InputError(f"{self._path}: frame {frame} cannot be read") from error
        if result.frame != frame:
            raise InputError(f"{self._path}: changed while it was being read")
        return result

    def _scan_file(self, is_partial: bool) -> None:
        decode, offset = msgspec.json.Decoder(_IndexedFrame).decode, 0
        with self._path.open("rb", _INDEX_BUFFER_BYTES) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
                start, offset = offset, offset + len(line)
                try:
                    try:
                        self._add_record(decode(line), start)
                    except msgspec.DecodeError:
                        self._add_record(_parse_record(line), start)
                except _PARSE_ERRORS as error:
                    if is_partial and not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES:
                        return
                    if line.strip():
                        message = f"{self._path}: line {number} is not a frame's result"
                        raise InputError(message) from error

    def _add_record(self, record: _IndexedFrame | _FullFrame, offset: int) -> None:
        frame, name = record.frame, record.name
        if frame != len(self._offsets):
            raise ValueError(f"frame {frame} is out of order")
        self._offsets.append(offset)
        self.times.append(record.time)
        if name is not None:
            self.names.append(name)
        if record.procedure != self._procedure:
            self._procedure = record.procedure
            self.procedure_starts.append(frame)
        if (record.status, record.quality) not in _USABLE_STATES:
            kind = record.quality if record.status is FrameStatus.OK else record.status
            extend_ranges(self.ranges[str(kind)], frame)
        if record.candidates:
            extend_ranges(self.ranges["held"], frame)
        if record.polyps:
            self._add_detections(record)

    def _add_detections(self, record: _FrameRecord[Any, Any, Any]) -> None:
        view_box = record.view and record.view.box
        for polyp_index, polyp in enumerate(record.polyps):
            fields = (
                record.frame,
                polyp_index,
                record.time,
                record.name,
                record.procedure,
                _new_tuple(Box, polyp.box),
                polyp.score,
                polyp.track,
                polyp.neoplastic,
                record.clarity,
                view_box,
            )
            self.detections.append(_new_tuple(Detection, fields))


def extend_ranges(ranges: list[list[int]], frame: int) -> None:
    """Add `frame` to `ranges` of first and last index. Frames must come in ascending order."""
    if ranges and frame <= ranges[-1][1] + 1:
        ranges[-1][1] = frame
    else:
        ranges.append([frame, frame])


class _FindingsFile(BaseModel):
    format_version: int = FINDINGS_VERSION
    note: str = "type_estimate is a research estimate, learnt from one centre's labels"
    findings: list[Finding]

    @field_serializer("findings")
    def _serialise_findings(self, findings: list[Finding]) -> list[dict[str, Any]]:
        return [_serialise_finding(finding) for finding in findings]


class _TrackRecord(BaseModel):
    track: int


class _TracksFile(BaseModel):
    findings: list[_TrackRecord]


def get_finding_image_path(track_id: int) -> str:
    """Return the path of a finding's best image, relative to its result directory."""
    return f"{FINDINGS_DIRECTORY}/{track_id}.jpg"


def write_findings(directory: Path, findings: Iterable[Finding]) -> None:
    """Write `findings.json` and `findings.csv` into `directory`, each atomically."""
    document = _FindingsFile(findings=list(findings))
    write_document(directory / FINDINGS_NAME, document)
    rows = []
    for finding in document.findings:
        fields = _serialise_finding(finding) | {
            "appearances": len(finding.spans),
            "research_type_estimate": finding.type_estimate,
            "possibly_same_as": " ".join(f"#{track}" for track in finding.possibly_same_as),
        }
        rows.append([fields[column] for column in _FINDING_COLUMNS])
    write_table(directory / FINDINGS_TABLE, _FINDING_COLUMNS, rows)


def read_findings(folder: Path) -> list[Finding]:
    """Read the findings of a video or sequence from the result directory `folder`."""
    path = folder / FINDINGS_NAME
    return read_versioned_document(_FindingsFile, path, FINDINGS_VERSION, InputError).findings


def read_finding_tracks(directory: Path) -> set[int]:
    """Read only the track ids of `findings.json`, so another tracker need write no other key."""
    document = read_versioned_document(
        _TracksFile, directory / FINDINGS_NAME, FINDINGS_VERSION, InputError
    )
    return {finding.track for finding in document.findings}


def _serialise_finding(finding: Finding) -> dict[str, Any]:
    derived = ("track", "first_frame", "last_frame", "first_time", "last_time", "type_estimate")
    fields = {name: getattr(finding, name) for name in derived}
    stored = _FINDING_ADAPTER.dump_python(finding, mode="json")
    return {**fields, **stored, "picture": get_finding_image_path(finding.track)}
