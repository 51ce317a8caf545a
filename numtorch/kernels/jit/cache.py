"""Object code on disk.

An entry's name is a hash of all that its code depends on. It holds a checksum, then the code. Whatever goes wrong
with the folder or an entry, the result is a miss: the kernel is compiled again and lives in memory.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import warnings
from pathlib import Path

from numtorch.kernels.jit.target import Target

_SUFFIX = ".kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("NUMTORCH_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("numtorch")


@functools.cache
def _toolchain() -> bytes:
    """A hash of every source file that can end up in a kernel, and of the compilers' versions."""
    kernels = Path(__file__).parents[1]
    sources = [kernels.parent / "dtypes.py", *sorted(kernels.rglob("*.py"))]
    for package in ("numba", "llvmlite"):  # found, not imported
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        sources.append(Path(spec.origin).with_name("_version.py"))
    return hashlib.sha256(b"\0".join(source.read_bytes() for source in sources)).digest()


def key(description: str, target: Target | str) -> str:
    return hashlib.sha256(_toolchain() + f"{target}\0{description}".encode()).hexdigest()[:40]


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """Entries are executed, so only this user or root may have been able to write them."""
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022


def read(name: str) -> bytes | None:
    try:
        with open(folder() / (name + _SUFFIX), "rb") as file:
            if not _is_trusted(os.fstat(file.fileno())):
                return None
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return code if checksum == _checksum(name, code) else None


def write(name: str, code: bytes) -> None:
    """Store an entry atomically, so that racing writers and readers each see a whole one."""
    import tempfile

    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder(), prefix=".writing-") as workspace:
            draft = Path(workspace, name)
            draft.write_bytes(_checksum(name, code) + code)
            draft.chmod(0o644)  # the folder decides who may read
            draft.replace(folder() / (name + _SUFFIX))
    except OSError as error:
        _warn_unusable(str(folder()), error.strerror)


@functools.cache
def _warn_unusable(path: str, reason: str) -> None:
    warnings.warn(
        f"numtorch cannot write its kernel cache to {path} ({reason}), so every process will compile its kernels "
        "again. Set NUMTORCH_CACHE_DIR to a writable folder.",
        RuntimeWarning,
        stacklevel=1,
    )


def entries() -> list[Path]:
    return list(folder().glob("*" + _SUFFIX))


def clear() -> int:
    """Delete the entries, and nothing else in the folder. Returns how many there were."""
    found = entries()
    for entry in found:
        with contextlib.suppress(FileNotFoundError):
            entry.unlink()
    return len(found)
