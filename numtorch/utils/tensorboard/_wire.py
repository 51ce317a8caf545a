"""Protocol buffers' wire format, and the checksummed records that an event file is made of."""

from __future__ import annotations

import functools
import struct
from typing import Any

import numpy as np

_CASTAGNOLI, _MASK_OFFSET = 0x82F63B78, 0xA282EAD8
_CHUNK = 1024


def _varint(value: int) -> bytes:
    value %= 2**64
    *low, top = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(each | 0x80 for each in low), top])


def field(number: int, value: Any) -> bytes:
    """A message is its fields, joined. A list is a repeated field, an array a packed one, and None is left out."""
    if value is None:
        return b""
    if isinstance(value, list):
        return b"".join(field(number, each) for each in value)
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    if isinstance(value, np.float32):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    if isinstance(value, float):
        return _varint(number << 3 | 1) + struct.pack("<d", value)
    data = (
        value.encode()
        if isinstance(value, str)
        else value
        if isinstance(value, bytes)
        else value.astype("<f8").tobytes()
    )
    return _varint(number << 3 | 2) + _varint(len(data)) + data


@functools.cache
def _remainders() -> np.ndarray:
    """[n, byte]: what the byte adds to the checksum when n bytes follow it."""
    rows = [np.arange(256, dtype=np.uint32)]
    for _ in range(8):
        rows[0] = rows[0] >> 1 ^ (rows[0] & 1) * _CASTAGNOLI
    while len(rows) < _CHUNK:
        rows.append(rows[-1] >> 8 ^ rows[0][rows[-1] & 0xFF])
    return np.stack(rows)


def crc32c(data: bytes) -> int:
    state = 0xFFFFFFFF
    for start in range(0, len(data), _CHUNK):
        size = min(_CHUNK, len(data) - start)
        carried, mixed = divmod(int.from_bytes(data[start : start + size], "little") ^ state, 1 << 8 * size)
        last_first = np.frombuffer(mixed.to_bytes(size, "big"), np.uint8)
        state = carried ^ int(np.bitwise_xor.reduce(_remainders()[np.arange(size), last_first]))
    return state ^ 0xFFFFFFFF


def _checked(data: bytes) -> bytes:
    crc = crc32c(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + _MASK_OFFSET) % 2**32)


def record(data: bytes) -> bytes:
    return _checked(struct.pack("<Q", len(data))) + _checked(data)
