"""The two kinds of file, each a pickle and the bytes of its storages: a zip archive, and the stream from before 1.6."""

from __future__ import annotations

import io
import mmap
import pickle
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

from numtorch import dtypes
from numtorch.core.device import CPU
from numtorch.core.spec import contiguous_spec
from numtorch.core.storage import Storage
from numtorch.core.tensor import Tensor, allocate
from numtorch.ops.construction import frombuffer
from numtorch.ops.host_memory import from_bytes, memory_of
from numtorch.ops.storages import TypedStorage, elements_of
from numtorch.serialization._errors import CheckpointError
from numtorch.serialization._names import BASICS
from numtorch.serialization._unpicklers import Survey

ALIGNMENT = 64
_LOCAL_HEADER, _ZIP64_FIELD = struct.Struct("<26xHH"), 20
_STREAM_MAGIC, _STREAM_VERSION = 0x1950A86A20F9469CFC6C, 1001
_C_TYPE_SIZES = {"short": 2, "int": 4, "long": 4}
_CHUNK = 1 << 22  # checksummed while it is still in the cache


def _on_host(storage: Storage) -> Tensor:
    return elements_of(storage).cpu()


class _Forwards:
    """A file that cannot seek. Given one that can, `zipfile` goes back to patch headers, which gzip's cannot do."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._written, self.flush = file, 0, file.flush

    def write(self, data: Any) -> int:
        view = memoryview(data)
        while view:  # an unbuffered file may take only a part
            view = view[self._file.write(view) or len(view) :]
        self._written += len(data)
        return len(data)

    def tell(self) -> int:
        return self._written


def write_archive(file: BinaryIO, pickled: bytes, storages: Mapping[str, TypedStorage], has_byte_order: bool) -> None:
    output: Any = _Forwards(file)

    def add(name: str, data: Any) -> None:
        entry, is_large = zipfile.ZipInfo("archive/" + name), len(data) * 1.05 > zipfile.ZIP64_LIMIT
        padding = -(output.tell() + _LOCAL_HEADER.size + len(entry.filename) + 4 + _ZIP64_FIELD * is_large) % ALIGNMENT
        entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
        with archive.open(entry, "w", force_zip64=is_large) as member:
            member.write(data)
        entry.extra = b""

    with zipfile.ZipFile(output, "w") as archive:
        add("data.pkl", pickled)
        if has_byte_order:
            add("byteorder", sys.byteorder.encode())
        for key, storage in storages.items():
            add(f"data/{key}", memory_of(_alive := _on_host(storage.untyped())))
        add("version", b"3\n")


def write_stream(file: BinaryIO, pickled: bytes, storages: Mapping[str, TypedStorage]) -> None:
    system = {"protocol_version": _STREAM_VERSION, "little_endian": True, "type_sizes": _C_TYPE_SIZES}
    header = b"".join(pickle.dumps(each, 2) for each in (_STREAM_MAGIC, _STREAM_VERSION, system))
    output = _Forwards(file)
    output.write(header + pickled + pickle.dumps(list(storages), 2))
    for storage in storages.values():
        output.write(struct.pack("<q", storage.size()))
        output.write(memory_of(_alive := _on_host(storage.untyped())))
    output.flush()


class _Source:
    """Reads never ask for more than the file has left: Python would first allocate all that was asked for."""

    pickled: bytes
    byte_order = "little"

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._start = file, file.tell()
        self._end = file.seek(0, io.SEEK_END)
        file.seek(self._start)

    def _require(self, start: int, nbytes: int) -> None:
        if not 0 <= start <= start + nbytes <= self._end:
            raise CheckpointError(f"it is truncated or damaged: it has {self._end} bytes, and needs {start + nbytes}")

    def _read(self, start: int, nbytes: int, checksum: int = 0) -> Storage:
        self._require(start, nbytes)
        result, found = allocate(contiguous_spec((nbytes,), dtypes.uint8, CPU)), 0
        self._file.seek(start)
        rest = memory_of(result)
        while rest:
            if not (count := self._file.readinto(rest[:_CHUNK])):  # type: ignore[attr-defined]
                raise CheckpointError("it was truncated while it was being read")
            found, rest = checksum and zlib.crc32(rest[:count], found), rest[count:]
        if found != checksum:
            raise CheckpointError("it is damaged: the bytes of a tensor do not match their checksum")
        return result.untyped_storage()


class Archive(_Source):
    def __init__(self, file: BinaryIO, is_mapped: bool) -> None:
        super().__init__(file)
        try:
            self._zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            raise CheckpointError("it is truncated or damaged: the archive's directory is not at its end") from None
        self._entries = {entry.filename.partition("/")[2]: entry for entry in self._zip.infolist()}
        self._require(0, sum(entry.compress_size for entry in self._entries.values()))  # so none overlap much
        if "constants.pkl" in self._entries:
            raise CheckpointError("it is a TorchScript archive, and numtorch has no TorchScript")
        if "data.pkl" not in self._entries:
            raise CheckpointError("it is a zip archive, but has no folder with a data.pkl, and so is no checkpoint")
        self._mapped = None
        self.pickled = self._record("data.pkl")
        if "byteorder" in self._entries:
            self.byte_order = self._record("byteorder").decode()
        if is_mapped:
            self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def _record(self, name: str) -> bytes:
        return bytes(memory_of(_alive := elements_of(self._member(self._entries[name]))))

    def _member(self, entry: zipfile.ZipInfo) -> Storage:
        if entry.compress_type != zipfile.ZIP_STORED:  # someone has zipped it again
            data = self._zip.read(entry)
            return from_bytes(contiguous_spec((len(data),), dtypes.uint8, CPU), data).untyped_storage()
        self._require(entry.header_offset, _LOCAL_HEADER.size)
        self._file.seek(entry.header_offset)
        lengths = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        start, nbytes = entry.header_offset + _LOCAL_HEADER.size + sum(lengths), entry.compress_size
        self._require(start, nbytes)
        if self._mapped is None or not nbytes or start % dtypes.complex128.itemsize:
            return self._read(start, nbytes, entry.CRC)  # PyTorch can be told to leave the checksum 0
        return frombuffer(self._mapped, dtype=dtypes.uint8, count=nbytes, offset=start).untyped_storage()

    def storage(self, key: str) -> Storage:
        return self._member(self._entries[f"data/{key}"])


class Stream(_Source):
    """The storages follow the pickle, and only it gives their dtypes. So a first pass over it finds where they lie."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.readline = file.readline
        magic, version, _ = (Survey(self).load() for _ in range(3))
        if (magic, version) != (_STREAM_MAGIC, _STREAM_VERSION):
            raise CheckpointError("its header is damaged")
        start, survey = file.tell(), Survey(self)
        survey.load()
        length = file.tell() - start
        file.seek(start)
        self.pickled = self.read(length)
        self._places = self._locate(Survey(self).load(), survey.references)
        self.finish = file.tell()

    def read(self, nbytes: int) -> bytes:
        self._require(self._file.tell(), nbytes)
        return self._file.read(nbytes)

    def _locate(self, keys: Iterable[str], references: list[Any]) -> dict[str, tuple[int, int]]:
        kinds, places = {each[2]: each[1].__name__ for each in references if each[0] == "storage"}, {}
        for key in keys:
            if kinds[key] not in BASICS:
                raise CheckpointError(f"it needs {kinds[key]}, which numtorch lacks")
            itemsize = getattr(BASICS[kinds[key]], "dtype", dtypes.uint8).itemsize
            nbytes = struct.unpack("<q", self.read(8))[0] * itemsize
            places[key] = self._file.tell(), nbytes
            self._require(*places[key])
            self._file.seek(nbytes, io.SEEK_CUR)
        return places

    def storage(self, key: str) -> Storage:
        result = self._read(*self._places[key])
        self._file.seek(self.finish)  # where a next checkpoint in the same file would start
        return result


def _what_else(head: bytes) -> str:
    if head.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer. Fetch the file itself with `git lfs pull`"
    if head[8:9] == b"{" and not any(head[4:8]):
        return "a safetensors file. Read it with safetensors.torch.load_file"
    if head[257:262] == b"ustar":
        return "a tar archive. If PyTorch 0.1 wrote it, save it again with a later version"
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "a web page. The download may have failed"
    if head.startswith(b"\x80"):
        return "a plain pickle, or a checkpoint with a damaged header"
    return f"no checkpoint: it starts with {head[:8]!r}"


def open_container(file: BinaryIO, is_mapped: bool) -> Archive | Stream:
    start, head = file.tell(), file.read(512)
    file.seek(start)
    if head.startswith(b"PK\x03\x04"):
        return Archive(file, is_mapped)
    if _STREAM_MAGIC.to_bytes(10, "little") not in head[:32] and str(_STREAM_MAGIC).encode() not in head[:32]:
        raise CheckpointError(f"it is {_what_else(head)}")
    if is_mapped:
        raise CheckpointError("it has the format from before PyTorch 1.6, which mmap=True cannot read")
    return Stream(file)
