"""The settings of `save` and `load` that are no arguments of theirs."""

from __future__ import annotations

import contextlib
import enum
import mmap
import sys
import threading
from collections.abc import Iterator


class LoadEndianness(enum.Enum):
    """The byte order that `load` takes a checkpoint to have, if that does not say."""

    NATIVE = 1
    LITTLE = 2
    BIG = 3


class _ThisThread(threading.local):
    skips_data = False


this_thread = _ThisThread()
_computes_crc32 = True
_endianness: LoadEndianness | None = None
_mmap_flags = mmap.MAP_PRIVATE


def get_crc32_options() -> bool:
    """What `set_crc32_options` last set; at first True."""
    return _computes_crc32


def set_crc32_options(compute_crc32: bool) -> None:
    """With False, `save` leaves each tensor's checksum 0. That is faster, but damage goes unseen."""
    global _computes_crc32
    _computes_crc32 = compute_crc32


def get_default_load_endianness() -> LoadEndianness | None:
    """What `set_default_load_endianness` last set; at first None, which means little-endian."""
    return _endianness


def set_default_load_endianness(endianness: LoadEndianness | None) -> None:
    """Set the byte order for checkpoints that do not record theirs."""
    global _endianness
    if not isinstance(endianness, LoadEndianness | None):
        raise TypeError(f"set_default_load_endianness(): expected a LoadEndianness or None, got {endianness!r}")
    _endianness = endianness


def assumed_byte_order() -> str:
    return (
        sys.byteorder
        if _endianness is LoadEndianness.NATIVE
        else "big"
        if _endianness is LoadEndianness.BIG
        else "little"
    )


def get_default_mmap_options() -> int:
    """What `set_default_mmap_options` last set; at first `mmap.MAP_PRIVATE`."""
    return _mmap_flags


class set_default_mmap_options:
    """With `mmap.MAP_SHARED`, writes to the tensors of `load(mmap=True)` go to the file. `with` undoes it."""

    def __init__(self, flags: int) -> None:
        global _mmap_flags
        if flags not in (mmap.MAP_PRIVATE, mmap.MAP_SHARED):
            raise ValueError(f"set_default_mmap_options(): expected mmap.MAP_PRIVATE or mmap.MAP_SHARED, got {flags!r}")
        self._outer, _mmap_flags = _mmap_flags, flags

    def __enter__(self) -> None: ...

    def __exit__(self, *exception: object) -> None:
        set_default_mmap_options(self._outer)


@contextlib.contextmanager
def skip_data(materialize_fake_tensors: bool = False) -> Iterator[None]:
    """In the block, this thread's `save` writes zeros for each tensor, and its `load` leaves each uninitialised.

    numtorch has no fake tensors, so the argument changes nothing.
    """
    outer, this_thread.skips_data = this_thread.skips_data, True
    try:
        yield
    finally:
        this_thread.skips_data = outer
