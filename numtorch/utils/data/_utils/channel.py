"""How tasks go to a worker and batches come back.

Both lie in a ring of shared files, a batch where its task was, and a pipe carries one byte for each. So neither process
waits to send. The receiver copies tensors out: that costs less than mapping fresh pages for every batch, and a batch
that is kept holds no file descriptor.
"""

from __future__ import annotations

import functools
import io
import os
import pickle
import struct
from collections.abc import Callable, Iterator
from typing import Any

from numtorch import dtypes
from numtorch.aten.memory.buffers import memory_of
from numtorch.aten.memory.copying import copied
from numtorch.aten.tensor.shared_memory import description, rebuilt
from numtorch.core import CPU, Shape, Storage
from numtorch.core.shared_files import SharedFile
from numtorch.core.spec import Spec, contiguous_spec
from numtorch.core.tensor import Tensor, allocate, wrap, wrap_at

Allocate = Callable[[Spec], Tensor]

Run = tuple[int, int, dict[int, tuple[int, Shape]]]  # its place in the file, its size, its tensors' offsets and strides

# After the tensors' bytes come two pickles: the message, and its runs. A file begins with their start and lengths.
_HEADER = struct.Struct("qqq")
_MOST_GAPS = 16  # columns of a large table interleave, and must not bring all of it
_MESSAGE, _STOP = b"m", b"s"


class _Pickler(pickle.Pickler):
    """A tensor goes as its number, its description and its attributes. Its bytes follow, with `_write_elements`."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value._spec.device is not CPU:
            return NotImplemented
        self.tensors.append(wrap_at(value._spec, value._storage, value._offset))
        return _tensor, (len(self.tensors) - 1, description(value, value._spec)), vars(value) or None


def _overlapping(tensors: list[Tensor]) -> Iterator[tuple[int, int, list[int]]]:
    """The runs of memory that the tensors cover: where each starts and ends, and the numbers of its tensors."""
    start, end, members = 0, 0, list[int]()
    for address, number in sorted((tensor._ptr, number) for number, tensor in enumerate(tensors)):
        if address >= end:
            if members:
                yield start, end, members
            start, members = address, []
        members.append(number)
        end = max(end, address + tensors[number]._spec.nbytes)
    if members:
        yield start, end, members


def _write_elements(file: SharedFile, tensors: list[Tensor]) -> tuple[int, list[Run]]:
    """Tensors that share elements go as one run, and so still do. Returns where the file's free part starts."""
    place, runs = _HEADER.size, []
    for start, end, members in _overlapping(tensors):
        parts = {number: tensors[number] for number in members}
        if len(members) == 1 or end - start > _MOST_GAPS * sum(each.nbytes for each in parts.values()):
            groups = [{number: _without_gaps(each)} for number, each in parts.items()]
        else:
            groups = [parts]
        for group in groups:
            first = next(iter(group.values()))
            nbytes = max(each._ptr + each._spec.nbytes for each in group.values()) - first._ptr
            file.write(memory_of(wrap(_bytes(nbytes), first._storage, first._ptr)), place)
            runs.append((place, nbytes, {n: (each._ptr - first._ptr, each._spec.strides) for n, each in group.items()}))
            place += nbytes
    return place, runs


def _without_gaps(tensor: Tensor) -> Tensor:
    spec = tensor._spec
    return copied(tensor, spec.like().with_math_bits(spec.math_bits)) if spec.nbytes > tensor.nbytes else tensor


def _bytes(count: int) -> Spec:
    return contiguous_spec((count,), dtypes.uint8, CPU)


def _tensor(places: dict[int, tuple[Storage, int, Shape]], number: int, described: tuple[Any, ...]) -> Tensor:
    storage, offset, strides = places[number]
    return rebuilt(storage, offset, (*described[:2], strides, *described[3:]))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: SharedFile, allocate: Allocate) -> None:
        start, length, runs_length = _HEADER.unpack(file.read_into(bytearray(_HEADER.size), 0))
        pickles = file.read_into(bytearray(length + runs_length), start)
        super().__init__(io.BytesIO(pickles))
        places: dict[int, Any] = {}
        for place, nbytes, members in pickle.loads(pickles[length:]):
            run = allocate(_bytes(nbytes))
            file.read_into(memory_of(run), place)
            places.update({number: (run._storage, *member) for number, member in members.items()})
        self._tensor = functools.partial(_tensor, places)

    def find_class(self, module: str, name: str) -> Any:
        return self._tensor if (module, name) == (__name__, _tensor.__name__) else super().find_class(module, name)


class Channel:
    """One process's end. The worker answers each message, and no more are unanswered than there are `files`."""

    def __init__(self, files: list[SharedFile], incoming: Any, outgoing: Any) -> None:
        self._files, self._incoming, self._outgoing = files, incoming, outgoing
        self.sent = self.received = self._announced = 0

    def fileno(self) -> int:
        """Readable when `listen` has news."""
        return self._incoming.fileno()

    @property
    def has_message(self) -> bool:
        return self._announced > self.received

    def listen(self) -> bool:
        """Note what has arrived. False if the other end is gone or says stop."""
        news = os.read(self.fileno(), 4096)
        self._announced += news.count(_MESSAGE)
        return news.endswith(_MESSAGE)

    def send(self, message: Any) -> None:
        file, stream = self._files[self.sent % len(self._files)], io.BytesIO()
        pickler = _Pickler(stream)
        pickler.dump(message)
        (start, runs), length = _write_elements(file, pickler.tensors), stream.tell()
        pickle.dump(runs, stream)
        file.write(stream.getbuffer(), start)
        file.write(_HEADER.pack(start, length, stream.tell() - length), 0)
        os.write(self._outgoing.fileno(), _MESSAGE)
        self.sent += 1

    def receive(self, allocate: Allocate | None = allocate) -> Any:
        """With no `allocate` for its tensors, the message is dropped unread."""
        file = self._files[self.received % len(self._files)]
        self.received += 1
        return _Unpickler(file, allocate).load() if allocate else None

    def send_stop(self) -> None:
        os.write(self._outgoing.fileno(), _STOP)

    def close(self) -> None:
        for file in self._files:
            os.ftruncate(file.descriptor, 0)  # later forks hold these files too
        self._files.clear()
        self._incoming.close()
        self._outgoing.close()
