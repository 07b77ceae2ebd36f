"""Decode DICOM pixel data: separately stored frames, or an embedded video stream."""

import io
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.processing import apply_color_lut
from pydicom.pixels.utils import as_pixel_options

from polypsight.core.errors import DamagedInputError, InputError
from polypsight.core.frame import Frame, FrameStatus
from polypsight.core.geometry import ImageArray, check_frame_size, resize_antialiased
from polypsight.core.image import RgbImage
from polypsight.media.dicom.header import (
    ByteRange,
    CineTiming,
    DicomHeader,
    find_fragments,
    make_syntax_error,
    read_header,
)

_DECODE_ERROR = "its DICOM pixels are cut off or damaged"
_LOSSY_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_LOSSLESS_JPEG = (uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_FAMILY = (*_LOSSY_JPEG, *_LOSSLESS_JPEG, *uid.JPEGLSTransferSyntaxes)
_PYDICOM_SYNTAXES = (uid.RLELossless, uid.JPEG2000, uid.JPEG2000Lossless)
_START_MARKERS = (b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP")
_COLOUR_MODELS = (
    "RGB",
    "YBR_FULL",
    "YBR_FULL_422",
    "YBR_RCT",
    "YBR_ICT",
    "MONOCHROME1",
    "MONOCHROME2",
    "PALETTE COLOR",
)
_MIN_STREAM_FRACTION = 0.9  # of NumberOfFrames, which for a stream is often an estimate

Samples = tuple[NDArray[Any], str]  # decoded values and their photometric interpretation


def decode_dicom_image(path: Path) -> ImageArray:
    """Decode the single-frame DICOM file `path` to (height, width, 3) uint8 RGB."""
    header = read_header(path)
    if header.is_stream or header.frame_count > 1:
        raise InputError(f"{path}: holds several frames; read it as a video")
    with path.open("rb") as file:
        images = _decode_images(header, file)
        pixels = next(images, None)
        if next(images, pixels) is not pixels:
            raise InputError(f"{path}: holds several frames, but its tags declare one")
    if pixels is None:
        raise InputError(f"{path}: {_DECODE_ERROR}")
    return pixels


def decode_dicom_video(path: Path, threads: int) -> Generator[Frame]:
    """Yield the frames of `path`, timed by its Cine tags or else by the stream's timestamps."""
    header = read_header(path)
    timing, count = CineTiming(header), 0
    with path.open("rb") as file:
        if header.is_stream:
            frames = _decode_embedded_stream(header, file, threads)
        else:
            frames = _decode_separate_frames(header, file)
        for count, frame in enumerate(frames, 1):  # noqa: B007 - the count is checked below
            time = timing.get_frame_time(frame.index)
            yield frame if time is None else replace(frame, time=time)
    if count < header.frame_count * (_MIN_STREAM_FRACTION if header.is_stream else 1):
        raise DamagedInputError(
            f"{path}: the file is cut off after {count} of its {header.frame_count} frames"
        )


def _decode_separate_frames(header: DicomHeader, file: BinaryIO) -> Iterator[Frame]:
    lost_indices, readable_count = [], 0
    for index, pixels in enumerate(_decode_images(header, file)):
        if pixels is None:
            lost_indices.append(index)
            yield Frame(index, None, status=FrameStatus.UNREADABLE, cause=_DECODE_ERROR)
        else:
            readable_count += 1
            yield Frame(index, RgbImage(pixels))
    if not readable_count:
        raise InputError(f"{header.path}: holds no frame that can be decoded")
    if lost_indices:
        raise DamagedInputError(f"{header.path}: from frame {lost_indices[0]}, {_DECODE_ERROR}")


def _decode_embedded_stream(header: DicomHeader, file: BinaryIO, threads: int) -> Iterator[Frame]:
    # FFmpeg is slow to load, and single images do not need it.
    from av import FFmpegError

    from polypsight.media.demuxer import open_container
    from polypsight.media.video_decoder import decode_container

    fragments, is_complete = find_fragments(header, file)
    try:
        container = open_container(_FragmentFile(file, fragments))
    except FFmpegError:
        message = "its video stream cannot be read" if is_complete else "the file is cut off"
        raise InputError(f"{header.path}: {message}") from None
    with container:
        yield from decode_container(header.path, container, threads, lambda: not is_complete)


def _decode_images(header: DicomHeader, file: BinaryIO) -> Iterator[ImageArray | None]:
    """Yield each frame in `file` as RGB, or None if it cannot be decoded."""
    if header.tags.PhotometricInterpretation not in _COLOUR_MODELS:
        raise InputError(f"{header.path}: its colour model is not RGB, full YBR, grey or palette")
    size = _get_display_size(header)
    for decode in _iter_frame_decoders(header, file):
        try:
            rgb = _convert_to_rgb(header, *decode())
        except Exception:  # each codec has its own types, whose messages may quote tag values
            yield None
        else:
            yield rgb if rgb.shape[1::-1] == size else resize_antialiased(rgb, size)


def _get_display_size(header: DicomHeader) -> tuple[int, int]:
    aspect = header.get_numbers("PixelAspectRatio")
    vertical, horizontal = aspect if len(aspect) == 2 and all(aspect) else (1, 1)
    size = max(1, round(header.tags.Columns * horizontal / vertical)), header.tags.Rows
    check_frame_size(header.path, *size)
    return size


def _iter_frame_decoders(header: DicomHeader, file: BinaryIO) -> Iterator[Callable[[], Samples]]:
    if not header.syntax.is_compressed:
        byte_count = min(header.pixel_length or 0, file.seek(0, 2) - header.pixel_start)
        for index in range(byte_count // header.frame_bytes):
            yield partial(_decode_uncompressed, header, file, index)
    elif header.syntax in (*_JPEG_FAMILY, *_PYDICOM_SYNTAXES):
        for fragments in _group_fragments(header, file, find_fragments(header, file)[0]):
            yield partial(_decode_compressed, header, file, fragments)
    else:
        raise make_syntax_error(header.path, header.syntax)


def _group_fragments(
    header: DicomHeader, file: BinaryIO, fragments: list[ByteRange]
) -> list[list[ByteRange]]:
    """Group `fragments` by frame, using start markers, which cannot occur inside coded data."""
    if len(fragments) == header.frame_count or header.syntax == uid.RLELossless:
        return [[fragment] for fragment in fragments]
    frames: list[list[ByteRange]] = []
    for fragment in fragments:
        file.seek(fragment.start)
        if file.read(6).startswith(_START_MARKERS) or not frames:
            frames.append([])
        frames[-1].append(fragment)
    return frames


def _decode_uncompressed(header: DicomHeader, file: BinaryIO, index: int) -> Samples:
    file.seek(header.pixel_start)
    return _decode_with_pydicom(header, file, index, header.frame_count)


def _decode_compressed(header: DicomHeader, file: BinaryIO, fragments: list[ByteRange]) -> Samples:
    parts = []
    for start, length in fragments:
        file.seek(start)
        parts.append(file.read(length))
    data = b"".join(parts)
    if header.syntax in _PYDICOM_SYNTAXES:
        return _decode_with_pydicom(header, encapsulate([data]), 0, 1)
    return _decode_jpeg(header, data)


def _decode_with_pydicom(
    header: DicomHeader, source: BinaryIO | bytes, index: int, frame_count: int
) -> Samples:
    defaults: dict[str, Any] = {"planar_configuration": 0, "pixel_representation": 0}
    options = defaults | as_pixel_options(
        header.tags,
        number_of_frames=frame_count,
        pixel_keyword="PixelData",
        pixel_vr=header.pixel_vr,
    )
    values, properties = get_decoder(header.syntax).as_array(
        source, index=index, raw=True, **options
    )
    return values, str(properties["photometric_interpretation"])


def _decode_jpeg(header: DicomHeader, data: bytes) -> Samples:
    """Use imagecodecs, because pydicom's plug-ins for lossless JPEG are GPL or very large."""
    tags, colour_model = header.tags, header.tags.PhotometricInterpretation
    if b"\xff\xd9" not in data[data.rfind(b"\xff\xda") :]:
        raise ValueError("truncated JPEG, which libjpeg would pad with grey")
    # A preallocated output also rejects a frame that is larger than the tags declare.
    shape = (tags.Rows, tags.Columns, 3)[: 3 if tags.SamplesPerPixel == 3 else 2]
    values = np.empty(shape, np.uint8 if tags.BitsStored <= 8 else np.uint16)
    if header.syntax in uid.JPEGLSTransferSyntaxes:
        return imagecodecs.jpegls_decode(data, out=values), colour_model
    if values.ndim == 2:
        return imagecodecs.jpeg8_decode(data, out=values), colour_model
    # A JFIF or Adobe marker overrides the PhotometricInterpretation tag.
    markers = data.partition(b"\xff\xda")[0]
    has_colour_marker = b"JFIF\0" in markers or b"Adobe" in markers
    uses_tag = header.syntax in _LOSSLESS_JPEG or (colour_model == "RGB" and not has_colour_marker)
    input_space = "RGB" if uses_tag else None  # RGB to RGB leaves the samples unchanged
    values = imagecodecs.jpeg8_decode(data, colorspace=input_space, outcolorspace="RGB", out=values)
    return values, colour_model if uses_tag else "RGB"


def _convert_to_rgb(header: DicomHeader, values: NDArray[Any], colour_model: str) -> ImageArray:
    bits = header.tags.BitsStored
    if colour_model == "PALETTE COLOR":
        values, colour_model = apply_color_lut(values, header.tags)[..., :3], "RGB"
        bits = 8 if values.max() < 256 else 16
    if bits != 8 or values.dtype != np.uint8:
        minimum = -(2 ** (bits - 1)) if values.dtype.kind == "i" else 0
        scaled = (values.astype(np.float32) - minimum) * np.float32(255 / (2**bits - 1))
        values = np.rint(scaled).clip(0, 255).astype(np.uint8)
    values = np.ascontiguousarray(values)
    if values.ndim == 2:
        grey = 255 - values if colour_model == "MONOCHROME1" else values
        return cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB)
    if colour_model.startswith("YBR_FULL"):
        return cv2.cvtColor(values.take((0, 2, 1), axis=2), cv2.COLOR_YCrCb2RGB)
    return values


class _FragmentFile(io.RawIOBase):
    """A file-like view of `fragments`, so that a long recording is not copied into memory."""

    def __init__(self, file: BinaryIO, fragments: list[ByteRange]) -> None:
        self._file, self._fragments, self._position = file, fragments, 0
        self._starts = [0, *accumulate(fragment.length for fragment in fragments)]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._starts[-1])[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        index = bisect_right(self._starts, self._position) - 1
        if index == len(self._fragments):
            return 0
        (start, length), offset = self._fragments[index], self._position - self._starts[index]
        self._file.seek(start + offset)
        data = self._file.read(min(len(buffer), length - offset))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
