"""Open and demultiplex video containers, detecting the damage that FFmpeg skips silently."""

import struct
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import RawIOBase
from pathlib import Path
from typing import Any, BinaryIO

import av
from av.container import InputContainer
from av.stream import Disposition

from polypsight.core.errors import InputError, format_error

MISSING_DATA = "part of the file is missing"
CORRUPT_DATA = "corrupt data"
SEEKABLE_FORMATS = "mov,matroska,avi,asf,mxf,flv,dv,yuv4mpegpipe,mpeg,mpegts"
# Playlists are excluded: one with a video suffix could make FFmpeg open URLs or other files.
_ALLOWED_FORMATS = f"{SEEKABLE_FORMATS},mpegvideo,h264,hevc,m4v"
_MAX_MATROSKA_GAP = 256  # bytes of cluster and block headers between two packets
_AVI_CHUNK_HEADER_BYTES = 8
_SPLICE_WINDOW = 3  # packets between an MPEG-TS continuity error and the splice that caused it
_ASF_FILE_PROPERTIES_ID = uuid.UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le
_MATROSKA_SEGMENT_ID = bytes.fromhex("18538067")
_HEADER_BYTES = 65536


@dataclass
class DemuxedPacket:
    """A packet, its presentation timestamp, and any error in it or immediately before it."""

    packet: av.Packet[Any] | None
    timestamp: int | None
    error: str | None = None


def open_container(source: Path | RawIOBase, formats: str = _ALLOWED_FORMATS) -> InputContainer:
    """Open `source` with only the demuxers in `formats`. FFmpeg's exceptions propagate."""
    options = {"format_whitelist": formats, "protocol_whitelist": "file"}
    # The prefix stops FFmpeg from parsing a colon in the file name as a protocol.
    file = f"file:{source}" if isinstance(source, Path) else source
    return av.open(file, "r", container_options=options)


def open_video_file(path: Path) -> InputContainer:
    """Open the container at `path`, or raise `InputError` with the reason."""
    try:
        if path.stat().st_size == 0:
            raise InputError(f"{path}: the file is empty")
        return open_container(path)
    except OSError as error:
        raise InputError(f"{path}: {format_error(error)}") from error
    except av.FFmpegError as error:
        with path.open("rb") as file:
            is_mp4 = file.read(8)[4:] == b"ftyp"
        message = "the file is cut off or damaged: its index is missing" if is_mp4 else None
        raise InputError(f"{path}: {message or 'not a video that can be read'}") from error


def select_video_stream(source_name: object, container: InputContainer) -> av.VideoStream:
    """Return the largest video stream of `container`, which excludes cover art and previews."""
    streams = [
        stream
        for stream in container.streams.video
        if stream.codec_context and not stream.disposition & Disposition.attached_pic
    ]
    if not streams:
        raise InputError(f"{source_name}: holds no video stream that can be decoded")
    return max(streams, key=lambda stream: stream.codec_context.width * stream.codec_context.height)


def read_packets(container: InputContainer, stream: av.VideoStream) -> Iterator[DemuxedPacket]:
    """Yield the packets of `stream` in file order. A read error yields a final empty packet."""
    format_name = container.format.name.split(",")[0]
    packets = _demux_stream(container, stream, detect_gaps=format_name == "matroska")
    if format_name == "avi":
        return _retime_from_avi_index(packets, stream)
    return _clear_splice_errors(packets) if format_name == "mpegts" else packets


def _demux_stream(
    container: InputContainer, stream: av.VideoStream, detect_gaps: bool
) -> Iterator[DemuxedPacket]:
    end_offset: int | None = None
    max_next_timestamp: float | None = None
    has_skipped_bytes = False
    try:
        for packet in container.demux():
            if detect_gaps and packet.pos is not None:
                gap = 0 if end_offset is None else packet.pos - end_offset
                has_skipped_bytes |= gap > _MAX_MATROSKA_GAP
                end_offset = max(end_offset or 0, packet.pos) + packet.size
            if packet.stream_index != stream.index or not packet.size:
                continue
            timestamp = packet.dts if packet.pts is None else packet.pts
            demuxed = DemuxedPacket(packet, timestamp, CORRUPT_DATA if packet.is_corrupt else None)
            if timestamp is not None:
                is_late = max_next_timestamp is not None and timestamp > max_next_timestamp
                if has_skipped_bytes and is_late:
                    demuxed.error = MISSING_DATA
                next_timestamp = timestamp + 1.5 * (packet.duration or 0)
                max_next_timestamp = max(max_next_timestamp or 0, next_timestamp)
            has_skipped_bytes = False
            yield demuxed
    except av.FFmpegError as error:
        yield DemuxedPacket(None, None, format_error(error))


def _retime_from_avi_index(
    packets: Iterator[DemuxedPacket], stream: av.VideoStream
) -> Iterator[DemuxedPacket]:
    """The AVI demuxer counts chunks, so its timestamps are all early after a lost chunk."""
    entries_by_offset = {
        entry.pos + _AVI_CHUNK_HEADER_BYTES: (index, entry.timestamp)
        for index, entry in enumerate(entry for entry in stream.index_entries if entry.size)
    }
    expected_index, previous = 0, None
    for demuxed in packets:
        if demuxed.packet is not None:
            fallback = expected_index, demuxed.packet.dts
            index, demuxed.timestamp = entries_by_offset.get(demuxed.packet.pos or 0, fallback)
            if index > expected_index:  # damage rarely starts exactly on a chunk boundary
                (previous or demuxed).error, demuxed.error = CORRUPT_DATA, MISSING_DATA
            expected_index = index + 1
        if previous:
            yield previous
        previous = demuxed
    if previous:
        yield previous
    if expected_index < len(entries_by_offset):
        yield DemuxedPacket(None, None, MISSING_DATA)


def _clear_splice_errors(packets: Iterator[DemuxedPacket]) -> Iterator[DemuxedPacket]:
    """Concatenating MPEG-TS recordings breaks the continuity counter without losing data."""
    window: deque[DemuxedPacket] = deque()
    for demuxed in packets:
        packet, previous = demuxed.packet, window[-1].packet if window else None
        if packet is not None and previous is not None and packet.is_keyframe:
            step = (packet.dts or 0) - (previous.dts or 0)
            if step <= 1.5 * (previous.duration or 0):
                for buffered in window:
                    buffered.error = None
        window.append(demuxed)
        if len(window) > _SPLICE_WINDOW:
            yield window.popleft()
    yield from window


def is_truncated(path: Path, format_name: str) -> bool:
    """Return whether `path`, of FFmpeg format `format_name`, is shorter than its declared size.

    FFmpeg ends a truncated file and a short one alike, and frame counts in headers are often
    slightly wrong. Declared sizes are exact.
    """
    read_declared_size = _DECLARED_SIZE_READERS.get(format_name.split(",")[0])
    if read_declared_size is None:
        return False
    file_size = path.stat().st_size
    with path.open("rb") as file:
        return read_declared_size(file, file_size) > file_size


def _read_mp4_size(file: BinaryIO, file_size: int) -> int:
    end = 0
    while end + 8 <= file_size:
        file.seek(end)
        length, box_type, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        length = long_length if length == 1 else length
        # Length 0 means "to the end of the file". Some recorders append data that is not a box.
        is_trailer = end + length > file_size and box_type not in (b"mdat", b"moof", b"moov")
        if length < 8 or is_trailer:
            break
        end += length
    return end


def _read_avi_size(file: BinaryIO, file_size: int) -> int:
    end = 0
    while end + 8 <= file_size:  # above 1 GB, further RIFF chunks follow the first
        file.seek(end)
        chunk_id, length = struct.unpack("<4sI", file.read(8))
        if chunk_id != b"RIFF" or length in (0, 0xFFFFFFFF):
            break
        end += end % 2 + 8 + length
    return end


def _read_matroska_size(file: BinaryIO, file_size: int) -> int:
    header = file.read(_HEADER_BYTES)
    start = header.find(_MATROSKA_SEGMENT_ID) + 4
    if not 4 <= start < len(header):
        return 0
    width = 9 - header[start].bit_length()
    unknown_length = 2 ** (7 * width) - 1  # written by recorders that cannot seek back
    length = int.from_bytes(header[start : start + width]) & unknown_length
    return 0 if length == unknown_length else start + width + length


def _read_asf_size(file: BinaryIO, file_size: int) -> int:
    properties = file.read(_HEADER_BYTES).partition(_ASF_FILE_PROPERTIES_ID)[2]
    is_broadcast = len(properties) < 73 or properties[72] & 1  # the size field is then invalid
    return 0 if is_broadcast else int.from_bytes(properties[24:32], "little")


def _infer_mpegts_size(file: BinaryIO, file_size: int) -> int:
    """MPEG-TS declares no size, so round `file_size` up to a whole number of packets."""
    header = file.read(_HEADER_BYTES)
    for packet_size, sync_offset in ((188, 0), (192, 4), (204, 0)):
        if set(header[sync_offset::packet_size][:16]) == {0x47}:
            return -(-file_size // packet_size) * packet_size
    return 0


_DECLARED_SIZE_READERS: dict[str, Callable[[BinaryIO, int], int]] = {
    "mov": _read_mp4_size,
    "avi": _read_avi_size,
    "matroska": _read_matroska_size,
    "asf": _read_asf_size,
    "mpegts": _infer_mpegts_size,
}
