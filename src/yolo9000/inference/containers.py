"""What a video file's container says about its own length, which OpenCV does not report."""

import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

_HEADER_BYTES = 4096
_MP4_BOXES = (b"ftyp", b"moov", b"moof", b"mdat")
_MP4_HEADER_BYTES = 100
_UNKNOWN_RIFF_SIZE = 2**32 - 1
_TS_PACKET_BYTES = 188
# Each of these is followed by the size of the file, or for Matroska by that of the remainder.
_MATROSKA_SEGMENT = re.compile(rb"(?s)\x1a\x45\xdf\xa3.{,64}?\x18\x53\x80\x67\x01(.{7})")
_FLV_SIZE = re.compile(rb"(?s)FLV.*?\x00\x08filesize\x00(.{8})")
_ASF_SIZE = re.compile(rb"(?s)\x30\x26\xb2\x75.*?\xa1\xdc\xab\x8c.{36}(.{8})")


@dataclass(frozen=True)
class Container:
    """A video file's container.

    Attributes:
        kind: What its stated frame count means. "mp4" counts the stored frames. "avi" also counts
            the empty ones that fill gaps. For any other, OpenCV estimates the count from the
            duration, which includes the sound.
        is_truncated: Whether the file is shorter than its structure requires.
        shown_seconds: An MP4's duration, which leaves out the stored frames that were trimmed off.
    """

    kind: Literal["mp4", "avi", "other"] = "other"
    is_truncated: bool = False
    shown_seconds: float = math.inf


class _Box(NamedTuple):
    """An MP4 box's type, and the offsets of its content."""

    kind: bytes
    start: int
    end: int


def inspect_container(path: Path) -> Container:
    file_size = path.stat().st_size
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
        if header.startswith(b"RIFF"):
            return Container("avi", _get_riff_size(file) > file_size)
        if header[4:8] in _MP4_BOXES:
            return _inspect_mp4(file, file_size)
    return Container("other", _get_stated_size(header, file_size) > file_size)


def _get_riff_size(file: BinaryIO) -> int:
    """The end of the last RIFF chunk. An AVI file has one for each gigabyte."""
    end = file.seek(0)
    while len(header := file.read(8)) == 8 and header.startswith(b"RIFF"):
        if (size := int.from_bytes(header[4:], "little")) == _UNKNOWN_RIFF_SIZE:
            break
        end += 8 + size
        file.seek(end)
    return end


def _inspect_mp4(file: BinaryIO, file_size: int) -> Container:
    boxes = [box for box in _read_boxes(file, 0, file_size) if box.kind in _MP4_BOXES]
    if any(box.end > file_size for box in boxes):
        return Container(is_truncated=True)
    if any(box.kind == b"moof" for box in boxes):  # a fragmented file states no frame count
        return Container()
    durations = (_read_video_duration(file, box) for box in boxes if box.kind == b"moov")
    return Container("mp4", shown_seconds=next(durations, math.inf))


def _read_video_duration(file: BinaryIO, movie: _Box) -> float:
    """The seconds of the first track that has a width, from the `mvhd` and `tkhd` headers."""
    time_scale = 0
    for box in _read_boxes(file, movie.start, movie.end):
        file.seek(box.start)
        content = file.read(_MP4_HEADER_BYTES).ljust(_MP4_HEADER_BYTES, b"\0")
        if box.kind == b"mvhd":
            (time_scale,) = struct.unpack_from(">20xI" if content[0] else ">12xI", content)
        elif box.kind == b"trak" and content[4:8] == b"tkhd":
            layout = ">36xQ52xI" if content[8] else ">28xI52xI"  # version 1 has 64-bit times
            duration, width = struct.unpack_from(layout, content)
            if width and time_scale:
                return float(duration / time_scale)
    return math.inf


def _read_boxes(file: BinaryIO, start: int, end: int) -> Iterator[_Box]:
    """The MP4 boxes between two offsets."""
    while start + 8 <= end:
        file.seek(start)
        size, kind, large_size = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\xff"))
        header_size, size = (16, large_size) if size == 1 else (8, size)
        if size < header_size:  # 0 means "to the end of the file"
            return
        yield _Box(kind, start + header_size, start + size)
        start += size


def _get_stated_size(header: bytes, file_size: int) -> float:
    """The size in bytes of a Matroska, FLV, ASF or MPEG-TS file, or 0 if it is unknown."""
    if segment := _MATROSKA_SEGMENT.match(header):
        return 0 if segment[1] == b"\xff" * 7 else segment.end() + int.from_bytes(segment[1])
    if flv := _FLV_SIZE.match(header):
        return float(struct.unpack(">d", flv[1])[0])
    if asf := _ASF_SIZE.match(header):
        return int.from_bytes(asf[1], "little")
    if header[: 3 * _TS_PACKET_BYTES : _TS_PACKET_BYTES] == b"GGG":  # the packets' sync bytes
        return file_size + -file_size % _TS_PACKET_BYTES
    return 0
