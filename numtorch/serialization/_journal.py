"""Rewriting a file in place, so that it holds all of its old contents or all of the new at every moment.

The new bytes that would overwrite old ones are first written behind them. Meanwhile the file ends in a trailer, a
`Trailer`, which says where its contents lie. Changing the trailer commits the new contents. They are then moved to
their place, and the rest is cut off. docs/checkpoints.md has the trailer's format.
"""

from __future__ import annotations

import ctypes
import errno
import io
import os
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

_MAGIC, _TRAILER = b"numtorch journal", struct.Struct("<4q16s")
_TRAILER_ALIGNMENT = 64  # so it lies in one sector, and is written whole or not at all
_CHUNK = 1 << 20  # also a multiple of any file system's block
_COLLAPSE_RANGE, _WORTH_COLLAPSING = 8, 4 << 20


class Trailer(NamedTuple):
    """The contents have `size` bytes. Those from `low` up to `high` lie `shift` bytes further on in the file."""

    size: int
    low: int = 0
    high: int = 0
    shift: int = 0


def layout_of(file: Any) -> Trailer:
    """It moves the file's position."""
    file.seek(0, io.SEEK_END)
    if (end := file.tell()) % _TRAILER_ALIGNMENT == _TRAILER.size:
        file.seek(end - _TRAILER.size)
        if (trailer := file.read(_TRAILER.size)).endswith(_MAGIC):
            size, low, high, back, _ = _TRAILER.unpack(trailer)
            if 0 <= low <= high <= size <= end and high <= back <= end:
                return Trailer(size, low, high, end - back)
    return Trailer(end)


class Contents(io.RawIOBase):
    """A file as its layout shows it. Of the file it needs only `seek`, `tell`, and `read` or `write`."""

    def __init__(self, file: Any, layout: Trailer, position: int = 0) -> None:
        self._file, self._layout, self._position = file, layout, position

    def readable(self) -> bool:
        return True

    seekable = writable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._layout.size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def _next_piece(self, buffer: Any) -> memoryview:
        """Go to the position in the file, and cut the buffer to what lies there in a row."""
        (size, low, high, shift), at = self._layout, self._position
        end, place = (low, at) if at < low else (high, at + shift) if at < high else (size, at)
        if self._file.tell() != place:
            self._file.seek(place)
        return memoryview(buffer).cast("B")[: max(end - at, 0)]

    def readinto(self, buffer: Any) -> int:
        piece = self._next_piece(buffer)
        if hasattr(self._file, "readinto"):
            count = self._file.readinto(piece)
        else:
            count = len(data := self._file.read(len(piece)))
            piece[:count] = data
        self._position += count
        return count

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        if self._position + len(rest) > self._layout.size:
            raise RuntimeError("save(): a storage grew while it was being saved")
        while rest:
            count = self._file.write(self._next_piece(rest))
            self._position, rest = self._position + count, rest[count:]
        return len(data)


def aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def _collapse(file: io.FileIO, start: int, length: int) -> int:
    """Take a range out of a file without copying what follows, as ext4 and XFS can. Returns the error's number."""
    if (fallocate := getattr(ctypes.CDLL(None, use_errno=True), "fallocate64", None)) is None:
        return errno.EOPNOTSUPP
    return (
        fallocate(file.fileno(), _COLLAPSE_RANGE, ctypes.c_int64(start), ctypes.c_int64(length)) and ctypes.get_errno()
    )


def _can_collapse(file: io.FileIO, end: int) -> bool:
    """A range beyond the end is invalid, but only a file system that knows the request says so."""
    return _collapse(file, aligned(end, _CHUNK) + _CHUNK, _CHUNK) == errno.EINVAL


def _commit(file: io.FileIO, layout: Trailer, place: int) -> None:
    """The shift is counted from the file's end, so that it is still right after a collapse."""
    end = place + _TRAILER.size
    Contents(file, Trailer(end), place).write(_TRAILER.pack(*layout[:3], end - layout.shift, _MAGIC))
    os.fsync(file.fileno())


def _settle(file: io.FileIO) -> None:
    """Move committed contents to their place, and cut off the rest. It can be done again after an interruption."""
    size, low, high, shift = layout_of(file)
    is_whole = low == 0 and high == size and shift >= _WORTH_COLLAPSING and not shift % _CHUNK
    if shift and not (is_whole and _collapse(file, 0, shift) == 0):
        target = Contents(file, Trailer(size), low)
        for start in range(low, high, _CHUNK):
            target.write(os.pread(file.fileno(), min(_CHUNK, high - start), start + shift))
    os.fsync(file.fileno())
    file.truncate(size)


def rewrite(
    file: io.FileIO, start: int, most: int, write: Callable[[Any], None], stand_in: Callable[[Any, int], bytes]
) -> None:
    """Keep the bytes before `start`, and have `write(file)` put at most `most` new ones after them.

    `stand_in(old contents, offset)` gives bytes to put at that offset, just before the trailer, with which programs
    that know no trailer can still read the old contents.
    """
    old = layout_of(file)
    if not old.shift:
        file.truncate(old.size)  # drops what a killed save left
    used, limit = file.seek(0, io.SEEK_END), start + most
    if start == 0 and used >= _WORTH_COLLAPSING and _can_collapse(file, used):
        new = Trailer(limit, 0, limit, aligned(max(used, limit), _CHUNK))
    else:
        new = Trailer(limit, start, max(start, min(used, limit)), max(used, limit) - start)
    end = new.high + new.shift
    directory = b"" if old.shift else stand_in(io.BufferedReader(Contents(file, old)), end)
    place, is_committed = aligned(end + len(directory), _TRAILER_ALIGNMENT), False
    try:
        _commit(file, old, place)
        Contents(file, Trailer(place), end).write(directory)
        output = io.BufferedWriter(Contents(file, new, start))
        try:
            write(output)
            size = output.tell()
        finally:
            output.close()
        os.fsync(file.fileno())
        is_committed = True
        _commit(file, new._replace(size=size, high=min(new.high, size)), place)
        _settle(file)
    except BaseException:
        if is_committed and layout_of(file) != old:  # as after Ctrl-C
            _settle(file)
        else:
            file.truncate(used)
        raise
    os.fsync(file.fileno())
