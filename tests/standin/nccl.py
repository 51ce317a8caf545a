"""NCCL between processes that each have a stand-in, with the numbers of nccl.h. Data travels in files.

A call first runs its own stream to the end, and reads its input. It writes its output as late as the stream allows.
"""

import ctypes
import functools
import itertools
import tempfile
import time
from collections import defaultdict
from ctypes import c_int, c_void_p
from pathlib import Path

import numpy as np

from standin import cublas, driver, memory
from standin.queues import Refusal

SYSTEM_ERROR, INTERNAL_ERROR, INVALID_ARGUMENT = 2, 3, 4
BFLOAT16, AVERAGE = 9, 4
TYPES = {0: "int8", 1: "uint8", 2: "int32", 4: "int64", 6: "float16", 7: "float32", 8: "float64", BFLOAT16: "uint16"}
FOLDS = [np.add, np.multiply, np.maximum, np.minimum, np.add]
PATIENCE = 240  # seconds

_function = functools.partial(driver.c_function, failure=INTERNAL_ERROR)
_folders, _communicators, _grouped = [], {}, []  # the last has a list of postponed calls for each open group


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_char * 128),)


class Communicator:
    def __init__(self, folder, size, rank):
        self.folder, self.size, self.rank, self.gpu = Path(folder), size, rank, driver.current_gpu()
        self._counts = defaultdict(itertools.count)

    def _path(self, source, target, role):
        return self.folder / f"{source}-{target}-{next(self._counts[source, target, role])}"

    def send(self, target, data):
        (path := self._path(self.rank, target, "send")).with_suffix(".new").write_bytes(data)
        path.with_suffix(".new").rename(path)

    def receive(self, source, nbytes):
        path, deadline = self._path(source, self.rank, "receive"), time.monotonic() + PATIENCE
        while not path.exists():
            if time.monotonic() > deadline:
                raise Refusal(SYSTEM_ERROR)
            time.sleep(0.001)
        data = path.read_bytes()
        assert len(data) == nbytes, "the ranks' calls differ, which on hardware would hang"
        path.unlink()
        return data

    def queue(self, handle):
        stream = driver.stream_of(handle)
        if stream.gpu != self.gpu:
            raise Refusal(INVALID_ARGUMENT)
        return stream

    def read(self, handle, address, nbytes):
        stream = self.queue(handle)
        stream.run_to(stream.end())
        return memory.view(self.gpu, address, nbytes).tobytes() if nbytes else b""

    def write(self, handle, address, data):
        def copy():
            memory.view(self.gpu, address, len(data))[:] = np.frombuffer(data, np.uint8)

        if data:
            self.queue(handle).add(copy)

    def all_inputs(self, handle, address, nbytes):
        data = self.read(handle, address, nbytes)
        for rank in range(self.size):
            self.send(rank, data)
        return [self.receive(rank, nbytes) for rank in range(self.size)]

    def total(self, handle, address, count, type, op):
        terms = [np.frombuffer(each, TYPES[type]) for each in self.all_inputs(handle, address, _nbytes(count, type))]
        if type == BFLOAT16:
            terms = [(each.astype(np.uint32) << 16).view(np.float32) for each in terms]
        total = functools.reduce(FOLDS[op], terms)
        total = total / self.size if op == AVERAGE else total
        return cublas._narrowed(total, cublas.BFLOAT16 if type == BFLOAT16 else None).astype(TYPES[type]).tobytes()


def _nbytes(count, type):
    return count * np.dtype(TYPES[type]).itemsize


@_function("p")
def ncclGetUniqueId(address):
    _folders.append(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    UniqueId.from_address(address).internal = _folders[-1].name.encode()


@ctypes.CFUNCTYPE(c_int, ctypes.POINTER(c_void_p), c_int, UniqueId, c_int)
def ncclCommInitRank(place, size, identity, rank):
    place[0] = len(_communicators) + 1
    _communicators[place[0]] = Communicator(identity.internal.decode(), size, rank)
    return 0


@_function("p")
def ncclCommDestroy(communicator):
    _communicators[communicator] = None


@_function("pI")
def ncclCommGetAsyncError(communicator):
    return 0


@_function("")
def ncclGroupStart():
    _grouped.append([])


@_function("")
def ncclGroupEnd():
    for receive in _grouped.pop():
        receive()


@_function("ppiipp")
def ncclSend(source, count, type, peer, communicator, stream):
    own = _communicators[communicator]
    own.send(peer, own.read(stream, source, _nbytes(count, type)))


@_function("ppiipp")
def ncclRecv(target, count, type, peer, communicator, stream):
    own = _communicators[communicator]

    def receive():
        own.write(stream, target, own.receive(peer, _nbytes(count, type)))

    _grouped[-1].append(receive) if _grouped else receive()


@_function("pppiipp")
def ncclBroadcast(source, target, count, type, root, communicator, stream):
    own = _communicators[communicator]
    own.write(stream, target, own.all_inputs(stream, source, _nbytes(count, type))[root])


@_function("pppipp")
def ncclAllGather(source, target, count, type, communicator, stream):
    own = _communicators[communicator]
    own.write(stream, target, b"".join(own.all_inputs(stream, source, _nbytes(count, type))))


@_function("pppiipp")
def ncclAllReduce(source, target, count, type, op, communicator, stream):
    own = _communicators[communicator]
    own.write(stream, target, own.total(stream, source, count, type, op))


@_function("pppiiipp")
def ncclReduce(source, target, count, type, op, root, communicator, stream):
    own = _communicators[communicator]
    own.write(stream, target, own.total(stream, source, count, type, op) * (own.rank == root))


@_function("pppiipp")
def ncclReduceScatter(source, target, count, type, op, communicator, stream):
    own, each = _communicators[communicator], _nbytes(count, type)
    own.write(stream, target, own.total(stream, source, count * own.size, type, op)[own.rank * each :][:each])


def exports():
    addresses = {name: driver.address_of(name) for name in driver._functions if name.startswith("nccl")}
    others = {"ncclCommInitRank": ncclCommInitRank, "ncclGetErrorString": cublas._status_name}
    return addresses | {name: ctypes.cast(function, c_void_p).value for name, function in others.items()}
