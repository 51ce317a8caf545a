"""What every store keeps, and the frames in which requests to it travel. Keys and values are only ever bytes."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

LARGEST_FIELD = 64 << 20  # bytes
_HEADER = struct.Struct("!4sIII")  # a mark, then the lengths of a frame's three fields
_OPERATIONS = b"get ", b"set ", b"add ", b"more", b"swap", b"drop", b"size"
GET, SET, ADD, APPEND, COMPARE_SET, DELETE, COUNT = _OPERATIONS
WILL = b"will"  # a COMPARE_SET of an absent key, to be done when the process that asked for it has ended
FOUND, ABSENT = b"yes ", b"no  "

Frame = tuple[bytes, bytes, bytes, bytes]


def packed(mark: bytes, first: bytes = b"", second: bytes = b"", third: bytes = b"") -> bytes:
    fields = first, second, third
    _check_lengths([*map(len, fields)])
    return b"".join([_HEADER.pack(mark, *map(len, fields)), *fields])


def _check_lengths(lengths: Sequence[int]) -> None:
    if max(lengths) > LARGEST_FIELD:
        raise ValueError(f"a store's keys and values have at most {LARGEST_FIELD >> 20} MiB, got {max(lengths)} bytes")


def read_frame(read: Callable[[int], bytes]) -> Frame:
    """Raises EOFError at the end, and ValueError for what is no frame."""

    def exactly(count: int) -> bytes:
        if len(data := read(count)) < count:
            raise EOFError
        return data

    mark, *lengths = _HEADER.unpack(exactly(_HEADER.size))
    if mark not in (*_OPERATIONS, WILL, FOUND, ABSENT):
        raise ValueError("these bytes are not of numtorch's store")
    _check_lengths(lengths)
    return mark, exactly(lengths[0]), exactly(lengths[1]), exactly(lengths[2])


def packed_answer(answer: bytes | None) -> bytes:
    return packed(ABSENT) if answer is None else packed(FOUND, answer)


class Table:
    def __init__(self) -> None:
        self._values: dict[bytes, bytes] = {}

    def apply(self, operation: bytes, key: bytes, value: bytes = b"", expected: bytes = b"") -> bytes | None:
        if operation not in _OPERATIONS:
            raise ValueError(f"a store has no operation {operation!r}")
        values, old = self._values, self._values.get(key)
        if operation == GET:
            return old
        if operation == COUNT:
            return b"%d" % len(values)
        if operation == DELETE:
            return None if values.pop(key, None) is None else b""
        if operation == COMPARE_SET:
            if (old or b"") == expected:
                values[key] = value
            return values.get(key, expected)
        if operation == ADD:
            if old is not None and not old.removeprefix(b"-").isdigit():
                return None
            values[key] = b"%d" % (int(old or 0) + int(value))
            return values[key]
        values[key] = (old or b"") + value if operation == APPEND else value
        return b""
