"""Who else is using a checkpoint's file: saves, loads, mappings and open handles.

Saves and loads tell each other by Linux's open file description locks, on bytes far beyond any file's end. Those
locks end with their process, reach other containers and machines, and are apart from a program's `flock`.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import signal
import struct
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

_GET, _SET, _SET_OR_WAIT = 36, 37, 38  # F_OFD_*, which a Python built for an old C library does not name
_FLOCK = struct.Struct("hhqqi4x")
_TURN = 1 << 62  # the byte that a save locks alone, and loads together
_MAPPED = _TURN + 2  # from here on, a mapping locks as many bytes as it has
_holders: set[tuple[int, int, int, int]] = set()  # process, thread, device, inode


def _lock(descriptor: int, command: int, kind: int, start: int, length: int) -> tuple[int, int] | None:
    """For `_GET`, the start and length of a lock that is in the way."""
    if sys.platform != "linux":
        raise OSError("no open file description locks")
    answer = fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
    kind, _, start, length, _ = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else (start, length)


def _holder(descriptor: int) -> tuple[int, int, int, int]:
    status = os.fstat(descriptor)
    return os.getpid(), threading.get_ident(), status.st_dev, status.st_ino


def has_turn(descriptor: int) -> bool:
    """Whether this thread is in the middle of a save or a load of the file, as a signal handler may be."""
    return _holder(descriptor) in _holders


@contextlib.contextmanager
def turn(descriptor: int, is_writing: bool) -> Iterator[bool]:
    """Wait for other threads' saves of the file to end, and to write it, for their loads too.

    Gives whether they are now kept out, which they are not on a file system without locks.
    """
    kind = fcntl.F_WRLCK if is_writing else fcntl.F_RDLCK
    if (holder := _holder(descriptor)) in _holders:
        yield False
        return
    try:
        _holders.add(holder)
        try:
            # A lock on the whole file is the program's own way to take turns, and may be held for this very call.
            if (other := _lock(descriptor, _GET, kind, _TURN, 1)) is None or other[0] == _TURN:
                _lock(descriptor, _SET_OR_WAIT, kind, _TURN, 1)
            has_locks = True
        except OSError:
            has_locks = False
        yield has_locks
    finally:
        _holders.discard(holder)
        with contextlib.suppress(OSError):  # closing would not do: a mapping or a forked child shares the lock
            _lock(descriptor, _SET, fcntl.F_UNLCK, _TURN, 1)


def announce_mapping(descriptor: int, nbytes: int) -> None:
    """It lasts until the file is closed and unmapped. If it fails, saves still find the mapping in /proc."""
    with contextlib.suppress(OSError):
        _lock(descriptor, _SET, fcntl.F_RDLCK, _MAPPED, nbytes)


def _is_only_user(descriptor: int) -> bool:
    """Linux grants a write lease only if nothing else has the file open or mapped. That saves a search of /proc."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # the default, should someone open it now, is fatal
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except (OSError, AttributeError):
        return False
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return True


def _read(path: str) -> bytes:
    """Nothing, of a process that has ended or is another user's."""
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


def mapped_bytes(descriptor: int, name: str) -> int:
    """How much of the file's start must stay as it is, since `load` or any other code has mapped it."""
    end, status = 0, os.fstat(descriptor)
    with contextlib.suppress(OSError):
        while (other := _lock(descriptor, _GET, fcntl.F_WRLCK, _MAPPED + end, 0)) and other[0] == _MAPPED and other[1]:
            end = other[1]
    if _is_only_user(descriptor):
        return end
    inode, device = b" %d " % status.st_ino, b"%02x:%02x" % (os.major(status.st_dev), os.minor(status.st_dev))
    for maps in map(_read, glob.glob("/proc/[0-9]*/maps")):
        for line in maps.splitlines() if inode in maps else ():
            addresses, _, offset, found, *_ = line.split()
            # Btrfs and overlays show another device here than in `stat`.
            if inode in line and (found == device or line.endswith(os.fsencode(os.path.basename(name)))):
                first, last = (int(each, 16) for each in addresses.split(b"-"))
                end = max(end, int(offset, 16) + last - first)
    return end


def has_other_handles(descriptor: int) -> bool:
    """Whether a process has the file open, apart from this descriptor and those that `load` keeps for its mappings."""
    status, own = os.fstat(descriptor), f"{os.path.realpath('/proc/self')}/fd/{descriptor}"
    for link in glob.glob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            is_same = link != own and os.path.samestat(os.stat(link), status)
            if is_same and b" %d " % _MAPPED not in _read(link.replace("/fd/", "/fdinfo/")):
                return True
    return False
