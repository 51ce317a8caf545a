"""Object code on disk.

An entry's name is made of hashes of all that its code depends on. It holds a checksum, then the code. Whatever goes
wrong with the folder or an entry, the result is a miss: the kernel is compiled again and lives in memory.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from numtorch.kernels.jit import forking

if TYPE_CHECKING:
    from numtorch.kernels.jit.target import Target

MAX_BYTES = 512 << 20
KERNEL, LOOP = ".kernel", ".loop"  # machine code; and the IR of a generated loop, without a body
_RECORDS = "processors"  # a folder apart, so that a process finds them without listing every entry
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_warned: set[Path] = set()
_room: dict[Path, int] = {}  # bytes that this process may write before it counts the entries again


def folder() -> Path:
    if chosen := os.environ.get("NUMTORCH_CACHE_DIR"):
        return Path(chosen).expanduser()
    with forking.lock:
        import platformdirs

    return platformdirs.user_cache_path("numtorch")


@functools.cache
def sources_digest() -> bytes:
    """A hash of every source file that can end up in a kernel."""
    kernels = Path(__file__).parents[1]
    sources = [kernels.parent / "dtypes.py", *sorted(kernels.rglob("*.py"))]
    return hashlib.sha256(b"\0".join(source.read_bytes() for source in sources)).digest()


@functools.cache
def _toolchain() -> bytes:
    """A hash of the sources and of the compilers' versions."""
    digest = hashlib.sha256(sources_digest())
    for package in ("numba", "llvmlite"):  # found, not imported
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        digest.update(Path(spec.origin).with_name("_version.py").read_bytes())
    return digest.digest()


@functools.cache
def _prefix(target: Target | str) -> str:
    """`processor.toolchain.target.`, which tells what an entry is for without its being opened."""
    label = "gpu" if isinstance(target, str) else target.cpu
    return f"{label}.{_toolchain().hex()[:16]}.{hashlib.sha256(str(target).encode()).hexdigest()[:16]}."


def digest_of(description: str) -> str:
    return hashlib.sha256(description.encode()).hexdigest()[:40]


def key(description: str, target: Target | str) -> str:
    return _prefix(target) + digest_of(description)


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """Entries are executed, so only those may have been able to write them who could run code here anyway: this user,
    root, and the owner of numtorch's own files."""
    is_owned = status.st_uid in (0, os.geteuid()) or status.st_uid == os.stat(__file__).st_uid
    return is_owned and not status.st_mode & 0o022


def read_file(path: Path, *, is_trusted: bool = False) -> bytes | None:
    try:
        with open(path, "rb") as file:
            if not (is_trusted or _is_trusted(os.fstat(file.fileno()))):
                return None
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return content if checksum == _checksum(path.stem, content) else None


def write_file(path: Path, content: bytes) -> None:
    """Atomically, so that racing writers and readers each see a whole file."""
    import tempfile

    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as workspace:
        draft = Path(workspace, path.stem)
        draft.write_bytes(_checksum(path.stem, content) + content)
        draft.chmod(0o644)  # the folder decides who may read
        draft.replace(path)


def read(name: str, suffix: str = KERNEL) -> bytes | None:
    return read_file(folder() / (name + suffix))


def _make_room(needed: int) -> None:
    """Delete the entries that were least recently used, if the folder would outgrow `MAX_BYTES`."""
    if (room := _room.get(folder(), 0) - needed) < 0:
        found = []
        for path in (*entries(), *_listed(folder(), LOOP)):
            with contextlib.suppress(FileNotFoundError):  # another process may be doing the same
                status = path.stat()
                found.append((max(status.st_atime, status.st_mtime), status.st_size, path))
        room = MAX_BYTES - needed - sum(size for _, size, _ in found)
        for _, size, path in sorted(found) if room < 0 else ():
            if room < MAX_BYTES // 4:  # so that the folder is not listed at each write
                path.unlink(missing_ok=True)
                room += size
    _room[folder()] = room


def write(name: str, code: bytes, suffix: str = KERNEL) -> None:
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_room(_CHECKSUM_BYTES + len(code))
        write_file(folder() / (name + suffix), code)
    except OSError as error:
        if suffix == KERNEL and folder() not in _warned:
            _warned.add(folder())
            warnings.warn(
                f"numtorch cannot write its kernel cache to {folder()} ({error.strerror}), so every process will "
                f"compile the kernels that it lacks. {_why_missing(name)} Fill it with `numtorch warmup`, or set "
                "NUMTORCH_CACHE_DIR to a writable folder.",
                RuntimeWarning,
                stacklevel=1,
            )


def _record_suffix(triple: str) -> str:
    return f".{hashlib.sha256(_toolchain() + triple.encode()).hexdigest()[:16]}.cpu"


def write_record(cpu: str, triple: str, text: str) -> None:
    (folder() / _RECORDS).mkdir(mode=0o755, exist_ok=True)
    write_file(folder() / _RECORDS / (cpu + _record_suffix(triple)), text.encode())


def records(triple: str) -> dict[str, str]:
    """What `write_record` stored with this toolchain, by processor."""
    suffix = _record_suffix(triple)
    found = {path.name.removesuffix(suffix): read_file(path) for path in _listed(folder() / _RECORDS, suffix)}
    return {cpu: content.decode() for cpu, content in found.items() if content is not None}


def _listed(parent: Path, suffix: str, prefix: str = "") -> list[Path]:
    try:
        return [parent / name for name in os.listdir(parent) if name.endswith(suffix) and name.startswith(prefix)]
    except OSError:
        return []


def entries(target: Target | None = None) -> list[Path]:
    """All of them, or those that this toolchain made for `target`."""
    return _listed(folder(), KERNEL, _prefix(target) if target else "")


def is_unused() -> bool:
    """Whether this version has written no entry yet, and could."""
    nearest = next(each for each in (folder(), *folder().absolute().parents) if os.path.exists(each))
    if not os.access(nearest, os.R_OK | os.W_OK | os.X_OK) or not nearest.is_dir():
        return False
    version = f".{_toolchain().hex()[:16]}."
    with os.scandir(nearest) as found:
        return nearest != folder() or not any(version in each.name for each in found)


def describe(entry: Path) -> str:
    """What an entry is for, or why this process would not use it, as words to follow "kernels"."""
    parts = entry.stem.split(".")
    if len(parts) != 4 or parts[1] != _toolchain().hex()[:16]:
        return "from another version of numtorch, Numba or llvmlite"
    if not os.access(entry, os.R_OK, effective_ids=True):
        return "that this user may not read"
    if not _is_trusted(entry.stat()):
        return "that are not trusted, as another user owns them or may write them"
    return "that are damaged" if read_file(entry) is None else f"for {parts[0]}"


def _why_missing(name: str) -> str:
    if os.path.isdir(folder()) and not os.access(folder(), os.R_OK | os.X_OK, effective_ids=True):
        return "This user may not read the folder."
    samples = {entry.stem.rpartition(".")[0]: entry for entry in entries()}  # one of each kind
    wanted, label = folder() / (name + KERNEL), name.partition(".")[0]
    if (alike := wanted if os.path.exists(wanted) else samples.get(name.rpartition(".")[0])) is not None:
        is_sound = describe(alike) == f"for {label}"
        return "The program needs one that was not warmed up." if is_sound else f"It holds kernels {describe(alike)}."
    held = " and ".join(sorted(set(map(describe, samples.values()))))
    return f"It has none for this exact processor ({label}), only kernels {held}." if held else "It is empty."


def clear() -> int:
    """Delete the entries and their records, and nothing else in the folder. Returns how many entries there were."""
    found = entries()
    for path in (*found, *_listed(folder(), LOOP), *_listed(folder() / _RECORDS, ".cpu")):
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        (folder() / _RECORDS).rmdir()
    return len(found)
