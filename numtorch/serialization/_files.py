"""Writing to a path, which holds either its old contents or all of the new whatever goes wrong."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import mmap
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from numtorch.serialization import _containers, _journal, _sharing

_DRAFT = ".numtorch-draft-"


def _remove_dead_drafts(folder: Path) -> None:
    """A draft is locked before its first byte is written, and for as long as its process lives."""
    for draft in folder.glob(_DRAFT + "*"):
        with contextlib.suppress(OSError), open(draft, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if file.read(1):
                draft.unlink()


def _nameless_file(folder: Path) -> io.BufferedRandom | None:
    """It vanishes with its process. Not every file system has them, and naming one needs /proc."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    return None


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[io.BufferedRandom]:
    """A file that gets this name once all of it is on the disk."""
    draft, nameless = path.with_name(_DRAFT + secrets.token_hex(8)), _nameless_file(path.parent)
    if nameless is None:
        _remove_dead_drafts(path.parent)
    try:
        with nameless or open(draft, "x+b") as file:
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:
                # Only with a folder's descriptor, which an absolute path ignores, does Python follow the link.
                source = f"/proc/self/fd/{file.fileno()}"
                with contextlib.suppress(FileExistsError):
                    os.link(source, path, src_dir_fd=file.fileno())
                    return
                _remove_dead_drafts(path.parent)
                os.link(source, draft, src_dir_fd=file.fileno())
            os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _copy_attributes(old: int, new: int) -> None:
    status = os.fstat(old)
    if (status.st_uid, status.st_gid) != (os.fstat(new).st_uid, os.fstat(new).st_gid):
        os.chown(new, status.st_uid, status.st_gid)
    os.chmod(new, status.st_mode & 0o7777)
    with contextlib.suppress(AttributeError, OSError):  # not all systems have extended attributes
        for name in os.listxattr(old):
            os.setxattr(new, name, os.getxattr(old, name))


def _replace(old: io.FileIO, path: Path, write: Callable[[Any, int], None]) -> bool:
    """Put a new file in the old one's place. False if that is not allowed, as in a read-only folder."""
    if not (path.exists() and os.path.samestat(path.stat(), os.fstat(old.fileno()))):
        return False
    try:
        with new_file(path) as file:
            _copy_attributes(old.fileno(), file.fileno())
            write(file, 0)
    except OSError as error:
        if isinstance(error, PermissionError) or error.errno in (errno.EROFS, errno.EBUSY):
            return False
        raise
    return True


def _write_over(file: io.FileIO, path: Path, write: Callable[[Any, int], None], most: int, is_archive: bool) -> bool:
    """False if another save replaced the file while this one waited for its turn."""
    is_nested = _sharing.has_turn(descriptor := file.fileno())
    with _sharing.turn(descriptor, is_writing=True) as is_alone:
        if not os.path.samestat(os.stat(file.name), status := os.fstat(descriptor)):
            return False
        # Mapped bytes must stay. A new file leaves them behind; but where that would show, an archive follows them.
        start = _journal.aligned(min(_sharing.mapped_bytes(descriptor, str(path)), status.st_size), mmap.PAGESIZE)
        fits = not start or (is_archive and os.pread(descriptor, 4, 0) == _containers.ZIP_MAGIC)
        is_wasteful = start and status.st_nlink == 1 and not _sharing.has_other_handles(descriptor)
        if (is_wasteful or not fits or not is_alone) and _replace(file, path, write):
            return True
        if is_nested or not fits:
            state = "being saved or loaded by this thread" if is_nested else "mapped into memory"
            raise RuntimeError(f"save(): {file.name} is {state}, and a new file cannot take its place")
        _journal.rewrite(file, start, most, lambda output: write(output, start), _containers.directory_at)
    return True


def write_to(given: Any, write: Callable[[Any, int], None], most: int, is_archive: bool) -> None:
    """`write(file, offset)` writes at most `most` bytes. The offset that they go to is 0, unless `is_archive`."""
    path = Path(os.path.realpath(given))
    if not os.path.exists(given):
        if not path.parent.is_dir():
            raise RuntimeError(f"save(): the directory {path.parent} does not exist")
        with new_file(path) as file:
            write(file, 0)
    elif not os.path.isfile(given):  # a pipe or a device
        with open(given, "wb") as file:
            write(file, 0)
    else:
        is_done = False
        while not is_done:
            with io.FileIO(given, "r+") as old:
                is_done = _write_over(old, path, write, most, is_archive)
