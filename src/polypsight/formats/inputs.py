"""A prediction request: its settings, and its paths as inputs with one result directory each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from polypsight.core.errors import InputError, format_error
from polypsight.formats.results import (
    FINDINGS_DIRECTORY,
    MASKS_DIRECTORY,
    OVERLAY_DIRECTORY,
    OVERLAY_VIDEO,
    PROBABILITIES_DIRECTORY,
    InputKind,
    is_result_directory,
)
from polypsight.media.filesystem import (
    IMAGE_SUFFIXES,
    UNSUPPORTED_IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    hash_file,
    hash_strings,
    is_dicom,
    list_directory,
)
from polypsight.media.images import has_image_signature

IMAGE_SUBDIRECTORIES = (
    MASKS_DIRECTORY,
    PROBABILITIES_DIRECTORY,
    OVERLAY_DIRECTORY,
    FINDINGS_DIRECTORY,
)


@dataclass(frozen=True)
class Settings:
    """The flags of `polypsight predict`."""

    masks: bool = False
    probabilities: bool = False
    overlay: bool = False
    whole_screen: bool = False  # do not redact overlays outside the field of view
    sequence: bool = False  # a directory's images are consecutive frames
    temporal: bool = True
    rate: float | None = None  # a sequence's frames per second, if known
    # None keeps the detector's setting. `crf` may also name a kernel: spatial or colour.
    tta: bool | None = None
    crf: bool | str | None = None

    def __post_init__(self) -> None:
        if self.rate is not None and not (self.sequence and 0 < self.rate < math.inf):
            raise InputError("--rate is for a --sequence, and must be above 0")

    @property
    def writes_pictures(self) -> bool:
        return self.masks or self.probabilities or self.overlay


@dataclass(frozen=True)
class Input:
    """A video, an image, the images of one directory, or a live source, which has no real path."""

    path: Path
    kind: InputKind
    label: str  # the preferred name of its result directory
    images: tuple[Path, ...] = ()

    @property
    def is_moving(self) -> bool:
        """Whether its frames are consecutive in time."""
        return self.kind in ("video", "sequence", "live")

    def to_absolute(self) -> Input:
        """Return a copy with absolute paths, for a process with another working directory."""
        images = tuple(image.absolute() for image in self.images)
        return replace(self, path=self.path.absolute(), images=images)

    def compute_fingerprint(self) -> str:
        """Return a hash of every byte of the input."""
        if self.kind in ("video", "image"):
            return _hash_file(self.path)
        return hash_strings(image.name + _hash_file(image) for image in self.images)


def find_inputs(path: Path, sequence: bool = False) -> list[Input | InputError]:
    """Return the inputs at or below `path`, with an error in the position of each invalid one.

    Each video is one input. So are the images of each directory: as consecutive frames if
    `sequence`, and otherwise as stills.
    """
    try:
        if path.is_file():
            listed_kind = _classify_file(path)
            is_image = listed_kind == "image" or has_image_signature(path)
            if is_dicom(path):  # one without pixel data is rejected when it is read
                is_image = listed_kind != "video"
            kind: InputKind = "image" if is_image else "video"
            return [Input(path, kind, path.stem, (path,) if is_image else ())]
        if not path.is_dir():
            message = "not a file or directory" if path.exists() else "no such file or directory"
            return [InputError(f"{path}: {message}")]
    except OSError as error:
        return [InputError(f"{path}: {format_error(error)}")]
    inputs = list(_walk_directory(path, [path.resolve().name], sequence, set()))
    return inputs or [InputError(f"{path}: contains no images or videos")]


def is_result_path(path: Path) -> bool:
    """Return whether `path` is a result directory, or an image or video written in one."""
    path = path.absolute()
    if path.is_dir():
        return is_result_directory(path.parent if path.name in IMAGE_SUBDIRECTORIES else path)
    if path.name == OVERLAY_VIDEO:
        return is_result_directory(path.parent)
    return path.parent.name in IMAGE_SUBDIRECTORIES and is_result_directory(path.parent.parent)


def _walk_directory(
    directory: Path, label_parts: list[str], sequence: bool, visited: set[Path]
) -> Iterator[Input | InputError]:
    if directory.resolve() in visited or is_result_directory(
        directory
    ):  # symlinks can form a cycle
        return
    visited.add(directory.resolve())
    try:
        entries = list_directory(directory)
    except OSError as error:
        yield InputError(f"{directory}: {format_error(error)}")
        return
    kinds = {entry: _classify_file(entry) for entry in entries if not entry.is_dir()}
    images = tuple(entry for entry, kind in kinds.items() if kind == "image")
    if images:
        yield Input(directory, "sequence" if sequence else "stills", "-".join(label_parts), images)
    for entry in entries:
        if entry.is_dir():
            yield from _walk_directory(entry, [*label_parts, entry.name], sequence, visited)
        elif kinds.get(entry) == "video":
            yield Input(entry, "video", "-".join([*label_parts[1:], entry.stem]))


def _classify_file(path: Path) -> InputKind | None:
    """Return a file's kind from its suffix or, as DICOM has no fixed suffix, from its header."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES:
        return "image" if suffix in IMAGE_SUFFIXES else "video"
    if is_dicom(path):
        from polypsight.media.dicom.header import classify_dicom

        return classify_dicom(path)
    return "image" if suffix in UNSUPPORTED_IMAGE_SUFFIXES else None


def _hash_file(path: Path) -> str:
    """Return the file's hash, or the OS error message: the error is reported on decoding."""
    try:
        return hash_file(path)
    except OSError as error:
        return format_error(error)
