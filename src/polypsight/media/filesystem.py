"""File-system helpers: file types, directory listing, hashing and atomic writes."""

import hashlib
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

IMAGE_SUFFIXES = frozenset(".jpg .jpeg .jpe .jfif .png .bmp .webp .tif .tiff".split())
VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .m2v .vob .ts .mts .m2ts .wmv .asf .mxf .flv "
    ".dv .h264 .264 .h265 .hevc .y4m".split()
)
# Listed although they cannot be decoded, so that they are reported instead of skipped.
UNSUPPORTED_IMAGE_SUFFIXES = frozenset(".gif .heic .heif .avif .jp2 .jxl .ppm .dcm".split())
# Old archives omit the DICOM preamble, so their files start with one of these tags.
_FIRST_DICOM_TAG = re.compile(
    rb"\x02\0[\0\x01]\0(UL|OB)|\x08\0[\0\x05\x08\x16]\0(UL|CS|UI|[^\0]\0\0\0)"
)
_SYSTEM_NAMES = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"})
_URL_SCHEME = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)


def is_url(source: str) -> bool:
    """Return whether `source` is a URL rather than a path."""
    return bool(_URL_SCHEME.match(source))


def is_hidden_or_system(path: Path) -> bool:
    """Return whether `path` is a hidden entry or operating-system metadata."""
    return path.name.startswith(".") or path.name.lower() in _SYSTEM_NAMES


def is_dicom(path: Path) -> bool:
    """Return whether `path` has a DICOM signature; False if it cannot be opened."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            header = file.read(132)
    except OSError:
        return False
    return header[128:] == b"DICM" or bool(_FIRST_DICOM_TAG.match(header))


def get_natural_sort_key(name: str) -> tuple[list[int | str], str]:
    """Return a case-insensitive key for `name` that sorts `frame_2` before `frame_10`."""
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def list_directory(directory: Path) -> list[Path]:
    """List `directory` in natural order, without hidden and system entries."""
    entries = (entry for entry in directory.iterdir() if not is_hidden_or_system(entry))
    return sorted(entries, key=lambda entry: (get_natural_sort_key(entry.stem), entry.name))


def iter_numbered_names(stem: str, suffix: str = "") -> Iterator[str]:
    """Yield `stem`, `stem-2`, `stem-3` and so on, each with `suffix`, to search for a free name."""
    yield f"{stem}{suffix}"
    yield from (f"{stem}-{number}{suffix}" for number in count(2))


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the content of `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_strings(strings: Iterable[str]) -> str:
    """Return one order-dependent SHA-256 hex digest of `strings`."""
    return hashlib.sha256(ascii(list(strings)).encode()).hexdigest()


def sync_file(path: Path) -> None:
    """Flush `path` to disk, so that its content survives a power failure."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if the block succeeds."""
    temporary_path = path.with_name(f".{path.name}.{threading.get_native_id()}.part")
    try:
        yield temporary_path
        sync_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
