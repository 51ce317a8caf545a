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
from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.core.device import CPU
from numtorch.core.shared_files import SharedFile
from numtorch.core.spec import Spec, contiguous_spec
from numtorch.core.tensor import Tensor, allocate, wrap
from numtorch.ops.copying import copied
from numtorch.ops.host_memory import memory_of
from numtorch.ops.shared_memory import description, rebuilt

Allocate = Callable[[Spec], Tensor]

# A file begins with the start and the length of its pickle, which follows the tensors' bytes.
_HEADER = struct.Struct("qq")
_MESSAGE, _STOP = b"m", b"s"


def _read_tensor(file: SharedFile, allocate: Allocate, start: int, nbytes: int, described: tuple[Any, ...]) -> Tensor:
    span = allocate(contiguous_spec((nbytes,), dtypes.uint8, CPU))
    file.read_into(memory_of(span), start)
    return rebuilt(span._storage, 0, described)


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, file: SharedFile) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._file, self.end = file, _HEADER.size

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value._spec.device is not CPU:
            return NotImplemented
        source = wrap(value._spec, value._storage, value._ptr)
        if source._spec.nbytes > source.nbytes:  # the gaps stay behind
            source = copied(source, source._spec.like())
        start, data = self.end, memory_of(source)
        self._file.write(data, start)
        self.end += len(data)
        return _read_tensor, (start, len(data), description(value, source._spec)), vars(value) or None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: SharedFile, allocate: Allocate) -> None:
        start, length = _HEADER.unpack(file.read_into(bytearray(_HEADER.size), 0))
        super().__init__(io.BytesIO(file.read_into(bytearray(length), start)))
        self._read = functools.partial(_read_tensor, file, allocate)

    def find_class(self, module: str, name: str) -> Any:
        return self._read if (module, name) == (__name__, _read_tensor.__name__) else super().find_class(module, name)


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
        pickler = _Pickler(stream, file)
        pickler.dump(message)
        file.write(stream.getbuffer(), pickler.end)
        file.write(_HEADER.pack(pickler.end, stream.tell()), 0)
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
