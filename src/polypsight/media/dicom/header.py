"""Parse a DICOM header: the object type, the location of the pixel data, and the frame times.

Only the tags listed here are read. No error message quotes a tag value or a pydicom message,
because in a damaged file any value may overrun into the patient's name.
"""

import logging
import math
import struct
import warnings
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.filereader import read_dataset, read_preamble
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag

from polypsight.core.errors import InputError, format_error
from polypsight.core.geometry import check_frame_size

# pydicom's warnings quote tag values.
warnings.filterwarnings("ignore", module=r"pydicom\b")
logging.getLogger("pydicom").setLevel(logging.CRITICAL)

_KEYWORDS = (
    "SOPClassUID RecommendedDisplayFrameRate CineRate FrameTime FrameTimeVector SamplesPerPixel "
    "PhotometricInterpretation PlanarConfiguration NumberOfFrames FrameIncrementPointer Rows "
    "Columns PixelAspectRatio BitsAllocated BitsStored PixelRepresentation"
).split() + [
    f"{colour}PaletteColorLookupTable{part}"
    for colour in ("Red", "Green", "Blue")
    for part in ("Descriptor", "Data")
]
_SELECTED_TAGS: list[BaseTag | int] = [Tag(keyword) for keyword in _KEYWORDS]
_PIXEL_DATA = Tag("PixelData")
_ITEM_TAG, _DELIMITER_TAG = b"\xfe\xff\x00\xe0", b"\xfe\xff\xdd\xe0"
_UNDEFINED_LENGTH = 0xFFFFFFFF


class NonImageError(InputError):
    """A valid non-image DICOM object, such as a DICOMDIR, a structured report or a PDF."""


class ByteRange(NamedTuple):
    start: int
    length: int


@dataclass(frozen=True)
class DicomHeader:
    path: Path
    tags: Dataset
    syntax: uid.UID
    pixel_start: int
    pixel_length: int | None  # None if the pixel data is encapsulated
    pixel_vr: str | None

    @property
    def is_stream(self) -> bool:
        """Whether the pixel data is an MPEG-2, H.264 or HEVC stream."""
        return self.syntax in uid.MPEGTransferSyntaxes

    @property
    def frame_bytes(self) -> int:
        """The size of one uncompressed frame, in bytes."""
        tags = self.tags
        is_subsampled = tags.PhotometricInterpretation == "YBR_FULL_422"
        samples = 2 if is_subsampled else tags.SamplesPerPixel
        return max(1, int(tags.Rows * tags.Columns * samples * tags.BitsAllocated) // 8)

    @property
    def frame_count(self) -> int:
        """NumberOfFrames, or the count that fits in uncompressed pixel data if that is larger."""
        declared_count = int(max([1, *self.get_numbers("NumberOfFrames")]))
        if self.pixel_length is None or self.is_stream:
            return declared_count
        return max(declared_count, self.pixel_length // self.frame_bytes)

    def get_numbers(self, keyword: str) -> list[float]:
        """Return the values of `keyword`; [] if it is absent, blank, negative or non-numeric."""
        try:
            value = self.tags.get(keyword)
            if isinstance(value, bytes):  # a vector too long for its VR is stored as UN
                value = value.strip(b"\0 ").split(b"\\")
            values = value if isinstance(value, MultiValue | list) else [value]
            numbers = [float(item) for item in values]
        except Exception:
            return []
        return numbers if all(0 <= number < math.inf for number in numbers) else []


class CineTiming:
    """Frame times from the Cine module. Explicit times take precedence over frame rates."""

    def __init__(self, header: DicomHeader) -> None:
        steps = header.get_numbers("FrameTimeVector")[1:]  # the first is always 0
        rates = header.get_numbers("CineRate") + header.get_numbers("RecommendedDisplayFrameRate")
        intervals = header.get_numbers("FrameTime") + [1000 / rate for rate in rates if rate]
        self._interval = next(filter(None, intervals), None)
        uses_frame_time = Tag("FrameTime") in header.get_numbers("FrameIncrementPointer")
        self._vector_times = [0.0]
        if any(steps) and not (uses_frame_time and self._interval):
            self._vector_times += accumulate(max(step, 0.1) for step in steps)  # must increase
            self._interval = self._interval or self._vector_times[-1] / len(steps)

    def get_frame_time(self, index: int) -> float | None:
        """Return the time of frame `index` in seconds, or None without timing tags."""
        if self._interval is None:
            return None
        vector_index = min(index, len(self._vector_times) - 1)
        milliseconds = self._vector_times[vector_index] + (index - vector_index) * self._interval
        return round(milliseconds / 1000, 6)


def classify_dicom(path: Path) -> Literal["image", "video"] | None:
    """Return None for a non-image object. An invalid `path` is an image, which fails when read."""
    try:
        header = read_header(path)
    except NonImageError:
        return None
    except InputError:
        return "image"
    return "video" if header.is_stream or header.frame_count > 1 else "image"


def read_header(path: Path) -> DicomHeader:
    """Parse `path`, with or without a preamble, up to the pixel data."""
    try:
        with path.open("rb") as file:
            return _parse_header(path, file)
    except InputError:
        raise
    except Exception as error:  # pydicom raises many types, including OSError
        is_os_error = isinstance(error, OSError) and error.errno
        message = format_error(error) if is_os_error else "its DICOM header is cut off or damaged"
        raise InputError(f"{path}: {message}") from None


def find_fragments(header: DicomHeader, file: BinaryIO) -> tuple[list[ByteRange], bool]:
    """Return the pixel fragments' byte ranges in `file`, and whether the delimiter follows them."""
    items: list[ByteRange] = []
    position, size = header.pixel_start, file.seek(0, 2)
    while True:
        file.seek(position)
        item_header = file.read(8)
        if len(item_header) < 8 or not item_header.startswith(_ITEM_TAG):
            # The first item is the offset table, which is often empty and sometimes wrong.
            return [item for item in items[1:] if item.length], item_header.startswith(
                _DELIMITER_TAG
            )
        (length,) = struct.unpack("<I", item_header[4:])
        items.append(ByteRange(position + 8, min(length, size - position - 8)))
        position += 8 + length


def _parse_header(path: Path, file: BinaryIO) -> DicomHeader:
    read_preamble(file, force=True)
    meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    syntax = uid.UID(meta.get("TransferSyntaxUID") or uid.ImplicitVRLittleEndian)
    # The SOP class precedes the transfer syntax, whose presence shows that it is not truncated.
    declared_class = meta.get("MediaStorageSOPClassUID") if "TransferSyntaxUID" in meta else None
    _check_sop_class(path, declared_class)
    if syntax == uid.DeflatedExplicitVRLittleEndian or not syntax.is_transfer_syntax:
        raise make_syntax_error(path, syntax)
    pixel_element: list[Any] = []

    def is_pixel_data(tag: BaseTag, vr: str | None, length: int) -> bool:
        if tag == _PIXEL_DATA:
            pixel_element[:] = file.tell(), None if length == _UNDEFINED_LENGTH else length, vr
        return bool(tag == _PIXEL_DATA)

    encoding = syntax.is_implicit_VR, syntax.is_little_endian
    tags = read_dataset(file, *encoding, stop_when=is_pixel_data, specific_tags=_SELECTED_TAGS)
    if not pixel_element:
        sop_class = declared_class or tags.get("SOPClassUID")
        _check_sop_class(path, sop_class)
        # Vendors store other data in private SOP classes, so only the tags identify an image.
        if sop_class and sop_class.is_private and "Rows" not in tags:
            raise _make_non_image_error(path)
        raise InputError(f"{path}: the DICOM file is cut off, or holds no pixels")
    header = DicomHeader(path, tags, syntax, *pixel_element)
    if not header.is_stream:
        if not header.frame_bytes or not tags.Rows or not tags.Columns:
            raise ValueError("Rows or Columns is 0")
        check_frame_size(path, tags.Columns, tags.Rows)
    return header


def _check_sop_class(path: Path, sop_class: object) -> None:
    """Check `sop_class`, not missing pixel data, so that a truncated image is never skipped."""
    is_known = isinstance(sop_class, uid.UID) and sop_class.type == "SOP Class"
    if is_known and "Image" not in uid.UID(str(sop_class)).name:
        raise _make_non_image_error(path)


def _make_non_image_error(path: Path) -> NonImageError:
    return NonImageError(f"{path}: this DICOM object holds no image; pass its directory instead")


def make_syntax_error(path: Path, syntax: uid.UID) -> InputError:
    """Build the error for an unsupported `syntax`, which is named only if it is a standard one."""
    name = syntax.name if syntax.type == "Transfer Syntax" else "an unknown transfer syntax"
    return InputError(f"{path}: cannot decode {name}; export it uncompressed, as JPEG or as H.264")
