"""The two kinds of file, each a pickle and the bytes of its storages: a zip archive, and the stream from before 1.6."""

from __future__ import annotations

import io
import itertools
import mmap
import pickle
import struct
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO

from numtorch import dtypes
from numtorch.aten.memory.buffers import memory_of
from numtorch.aten.tensor.construction import frombuffer
from numtorch.aten.tensor.storages import TypedStorage, elements_of
from numtorch.core import CPU, Storage, Tensor, allocate
from numtorch.core.spec import contiguous_spec
from numtorch.serialization import _options
from numtorch.serialization._errors import CheckpointError
from numtorch.serialization._journal import Contents, Trailer
from numtorch.serialization._names import BASICS
from numtorch.serialization._unpicklers import Survey

ALIGNMENT = 64
ZIP_MAGIC, _END_MAGIC, _END_RECORD = b"PK\x03\x04", b"PK\x05\x06", 22
_MOST_OVERHEAD = 512  # of a member: its two headers, padding and descriptor
_MOST_DEFLATION = 1032  # the format's best ratio
_SMALL_PICKLE, _PICKLE_DEFLATION = 32 << 20, 32  # a compressed pickle may have this size, or else this ratio
_LOCAL_HEADER, _ZIP64_FIELD = struct.Struct("<26xHH"), 20
_STREAM_MAGIC, _STREAM_VERSION = 0x1950A86A20F9469CFC6C, 1001
_C_TYPE_SIZES = {"short": 2, "int": 4, "long": 4}
_CHUNK = 1 << 22  # checksummed while it is still in the cache


def _on_host(storage: Storage) -> Tensor:
    return elements_of(storage).cpu()


class _Forwards:
    """A file that cannot seek. Given one that can, `zipfile` goes back to patch headers, which gzip's cannot do."""

    def __init__(self, file: BinaryIO, offset: int = 0) -> None:
        self._file, self._written, self.flush = file, offset, file.flush

    def write(self, data: Any) -> int:
        view = memoryview(data)
        while view:  # an unbuffered file may take only a part
            view = view[self._file.write(view) or len(view) :]
        self._written += len(data)
        return len(data)

    def tell(self) -> int:
        return self._written


def most_bytes(pickled: bytes, storages: Mapping[str, TypedStorage]) -> int:
    """A bound on the size of either kind of file."""
    return (
        len(pickled) + sum(each.untyped().nbytes() for each in storages.values()) + _MOST_OVERHEAD * (len(storages) + 4)
    )


def directory_at(file: BinaryIO, offset: int) -> bytes:
    """An archive's directory, as it would be at another offset. Nothing if the file is no archive."""
    output: Any = _Forwards(directory := io.BytesIO(), offset)
    try:
        with zipfile.ZipFile(file) as old, zipfile.ZipFile(output, "w") as new:
            new.filelist = old.infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError, struct.error):
        return b""
    return directory.getvalue()


def write_archive(
    file: BinaryIO, offset: int, pickled: bytes, storages: Mapping[str, TypedStorage], has_byte_order: bool
) -> None:
    """At an `offset`, it takes over from the archive before it, and a gap tells it from one that merely follows."""
    output: Any = _Forwards(file, offset)
    output.write(bytes(ALIGNMENT if offset else 0))

    def aligned(name: str, nbytes: int) -> tuple[zipfile.ZipInfo, bool]:
        entry, is_large = zipfile.ZipInfo("archive/" + name), nbytes * 1.05 > zipfile.ZIP64_LIMIT
        padding = -(output.tell() + _LOCAL_HEADER.size + len(entry.filename) + 4 + _ZIP64_FIELD * is_large) % ALIGNMENT
        entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
        return entry, is_large

    def add(name: str, data: Any) -> None:
        entry, is_large = aligned(name, len(data))
        with archive.open(entry, "w", force_zip64=is_large) as member:
            member.write(data)
        entry.extra = b""

    def add_unchecked(name: str, nbytes: int, pieces: Iterable[Any]) -> None:
        """`zipfile` cannot be told to leave a checksum out."""
        entry, is_large = aligned(name, nbytes)
        entry.CRC, entry.file_size, entry.compress_size, entry.header_offset = 0, nbytes, nbytes, output.tell()
        for piece in itertools.chain([entry.FileHeader(is_large)], pieces):
            output.write(piece)
        entry.extra, archive.start_dir = b"", output.tell()
        archive.filelist.append(entry)

    with zipfile.ZipFile(output, "w") as archive:
        add("data.pkl", pickled)
        if has_byte_order:
            add("byteorder", sys.byteorder.encode())
        for key, storage in storages.items():
            name, nbytes = f"data/{key}", storage.nbytes()
            if _options.this_thread.skips_data:
                add_unchecked(name, nbytes, (bytes(min(_CHUNK, nbytes - at)) for at in range(0, nbytes, _CHUNK)))
            elif _options.get_crc32_options():
                add(name, memory_of(_alive := _on_host(storage.untyped())))
            else:
                add_unchecked(name, nbytes, [memory_of(_alive := _on_host(storage.untyped()))])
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
    finish: int  # where a next checkpoint in the same file would start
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
        self._file.seek(start)
        return _filled(self._file, nbytes, checksum)


def _filled(file: Any, nbytes: int, checksum: int) -> Storage:
    result, found = allocate(contiguous_spec((nbytes,), dtypes.uint8, CPU)), 0
    rest = memory_of(result)
    while rest:
        if not (count := file.readinto(rest[:_CHUNK])):
            raise CheckpointError("it was truncated while it was being read")
        found, rest = checksum and zlib.crc32(rest[:count], found), rest[count:]
    if found != checksum:
        raise CheckpointError(
            "it is damaged: the bytes of a tensor do not match their checksum. "
            "If they were changed on purpose, as through a shared mapping, pass mmap=True"
        )
    return result.untyped_storage()


def _of_size(key: str, found: int, nbytes: int) -> None:
    if found != nbytes:
        raise CheckpointError(f"it is damaged: storage {key!r} has {found} bytes, and not {nbytes}")


class Archive(_Source):
    def __init__(self, file: BinaryIO, map_file: Callable[[], mmap.mmap] | None, has_pickle: bool = True) -> None:
        super().__init__(file)
        self._zip, self.finish = self._first_archive(), self._end
        self.entries = {entry.filename.partition("/")[2]: entry for entry in self._zip.infolist()}
        self._require(0, sum(entry.compress_size for entry in self.entries.values()))  # so none overlap much
        if "constants.pkl" in self.entries:
            raise CheckpointError("it is a TorchScript archive, and numtorch has no TorchScript")
        self._mapped, self.byte_order = None, _options.assumed_byte_order()
        if not has_pickle:
            return
        if "models/model.json" in self.entries:
            raise CheckpointError("it is an exported program. Use export.load()")
        if "data.pkl" not in self.entries:
            raise CheckpointError("it is a zip archive, but has no folder with a data.pkl, and so is no checkpoint")
        self.pickled = self.record(
            "data.pkl", max(_SMALL_PICKLE, _PICKLE_DEFLATION * self.entries["data.pkl"].compress_size)
        )
        if "byteorder" in self.entries:
            order = self.record("byteorder", len("little"))
            if order not in (b"little", b"big"):
                raise CheckpointError(f"it is damaged: its byte order is {order!r}")
            self.byte_order = order.decode()
        self._mapped = map_file() if map_file else None

    def _first_archive(self) -> zipfile.ZipFile:
        """A directory is found from the end, so in a file that was saved to several times it is the last one's."""
        while True:
            try:
                archive = zipfile.ZipFile(io.BufferedReader(Contents(self._file, Trailer(self._end))))
            except zipfile.BadZipFile:
                raise CheckpointError("it is truncated or damaged: the archive's directory is not at its end") from None
            start = min((entry.header_offset for entry in archive.infolist()), default=0)
            if not self._start + _END_RECORD < start < self._end:
                return archive
            self._file.seek(start - _END_RECORD)
            if (before := self._file.read(_END_RECORD)) == bytes(_END_RECORD):  # the gap that `write_archive` leaves
                return archive
            if not before.startswith(_END_MAGIC):
                raise CheckpointError("it is damaged: its directory belongs to an archive that starts further on")
            self._end = start

    def record(self, name: str, most: int) -> bytes:
        entry = self.entries[name]
        if entry.compress_type != zipfile.ZIP_STORED and entry.file_size > most:
            raise CheckpointError(f"its {name} would inflate to {entry.file_size} bytes, and may have {most}")
        return bytes(memory_of(_alive := elements_of(self.member(entry))))

    def _inflated(self, entry: zipfile.ZipInfo) -> Storage:
        """For the other methods, which PyTorch does not read either, `zipfile` puts no bound on the output."""
        if entry.compress_type != zipfile.ZIP_DEFLATED:
            raise CheckpointError("it is compressed by another method than deflate. Unzip it, and zip it again")
        if entry.file_size > entry.compress_size * _MOST_DEFLATION:
            raise CheckpointError(f"it is damaged: {entry.compress_size} bytes cannot inflate to {entry.file_size}")
        with self._zip.open(entry) as member:
            return _filled(member, entry.file_size, 0)

    def start_of(self, entry: zipfile.ZipInfo) -> int:
        self._require(entry.header_offset, _LOCAL_HEADER.size)
        self._file.seek(entry.header_offset)
        return entry.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size)))

    def member(self, entry: zipfile.ZipInfo) -> Storage:
        if entry.compress_type != zipfile.ZIP_STORED:  # someone has zipped it again
            return self._inflated(entry)
        start, nbytes = self.start_of(entry), entry.compress_size
        self._require(start, nbytes)
        if self._mapped is None or not nbytes or start % dtypes.complex128.itemsize:
            return self._read(start, nbytes, entry.CRC)  # PyTorch can be told to leave the checksum 0
        return frombuffer(self._mapped, dtype=dtypes.uint8, count=nbytes, offset=start).untyped_storage()

    def check_size(self, key: str, nbytes: int) -> None:
        entry = self.entries[f"data/{key}"]
        is_stored = entry.compress_type == zipfile.ZIP_STORED
        _of_size(key, entry.compress_size if is_stored else entry.file_size, nbytes)
        if nbytes > entry.compress_size * _MOST_DEFLATION:
            raise CheckpointError(f"it is damaged: {entry.compress_size} bytes cannot inflate to {nbytes}")

    def storage(self, key: str, nbytes: int) -> Storage:
        self.check_size(key, nbytes)
        return self.member(self.entries[f"data/{key}"])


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

    def check_size(self, key: str, nbytes: int) -> None:
        _of_size(key, self._places[key][1], nbytes)

    def storage(self, key: str, nbytes: int) -> Storage:
        self.check_size(key, nbytes)
        return self._read(*self._places[key])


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


def _is_zipfile(f: BinaryIO) -> bool:
    """Whether an archive starts where the file now stands, which it goes on doing."""
    start, head = f.tell(), f.read(len(ZIP_MAGIC))
    f.seek(start)
    return head == ZIP_MAGIC


def open_container(file: BinaryIO, map_file: Callable[[], mmap.mmap] | None) -> Archive | Stream:
    start, head = file.tell(), file.read(512)
    file.seek(start)
    if head.startswith(ZIP_MAGIC):
        return Archive(file, map_file)
    if _STREAM_MAGIC.to_bytes(10, "little") not in head[:32] and str(_STREAM_MAGIC).encode() not in head[:32]:
        raise CheckpointError(f"it is {_what_else(head)}")
    if map_file:
        raise CheckpointError("it has the format from before PyTorch 1.6, which mmap=True cannot read")
    return Stream(file)
