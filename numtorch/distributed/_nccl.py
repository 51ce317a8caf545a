"""Collectives and messages between GPUs, by NCCL, on a stream beside the program's. Constants are from nccl.h."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int, c_size_t, c_void_p
from typing import Any

from numtorch import cuda, dtypes
from numtorch.aten.factories.constants import zeros
from numtorch.core import Device, Tensor
from numtorch.cuda import _devices
from numtorch.distributed._engine import Members, Message
from numtorch.distributed._errors import DistBackendError, DistError
from numtorch.distributed._monitor import Meeting
from numtorch.distributed._reduce_op import ReduceOp
from numtorch.distributed._work import Transfer
from numtorch.distributed._worker import Worker
from numtorch.errors import install_extra

_TYPES = {
    dtypes.int8: 0, dtypes.uint8: 1, dtypes.int32: 2, dtypes.int64: 4, dtypes.float16: 6, dtypes.float32: 7,
    dtypes.float64: 8, dtypes.bfloat16: 9,
}  # fmt: skip
_BYTES = _TYPES[dtypes.uint8]
_OPS = {ReduceOp.SUM: 0, ReduceOp.PRODUCT: 1, ReduceOp.MAX: 2, ReduceOp.MIN: 3, ReduceOp.AVG: 4}
_BETWEEN_LOOKS = 0.05  # seconds


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_BUFFERS, _QUEUE = (c_void_p, c_void_p, c_size_t, c_int), (c_void_p, c_void_p)  # the last are communicator and stream
_SIGNATURES = {
    "ncclGetUniqueId": (c_void_p,),
    "ncclCommInitRank": (c_void_p, c_int, UniqueId, c_int),
    "ncclCommDestroy": (c_void_p,),
    "ncclCommGetAsyncError": (c_void_p, c_void_p),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclBroadcast": (*_BUFFERS, c_int, *_QUEUE),
    "ncclAllReduce": (*_BUFFERS, c_int, *_QUEUE),
    "ncclReduce": (*_BUFFERS, c_int, c_int, *_QUEUE),
    "ncclAllGather": (*_BUFFERS, *_QUEUE),
    "ncclReduceScatter": (*_BUFFERS, c_int, *_QUEUE),
    "ncclSend": (*_BUFFERS[1:], c_int, *_QUEUE),
    "ncclRecv": (*_BUFFERS[1:], c_int, *_QUEUE),
}


@functools.cache
def library() -> Any:
    try:
        from cuda import pathfinder

        loaded = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nccl").abs_path)
    except (ImportError, RuntimeError):
        raise DistBackendError(f"the backend 'nccl' needs that library: {install_extra('nccl')}") from None
    loaded.ncclGetErrorString.restype = ctypes.c_char_p

    def check(status: int, function: Any, _: Any) -> None:
        if status:
            reason = loaded.ncclGetErrorString(status).decode()
            raise DistBackendError(f"NCCL error: {function.__name__} gave {reason!r}. NCCL_DEBUG=INFO says more.")

    for name, parameters in _SIGNATURES.items():
        getattr(loaded, name).argtypes, getattr(loaded, name).errcheck = parameters, check
    return loaded


class _Queued:
    def __init__(self, event: cuda.Event, device: Device) -> None:
        self._event, self._device = event, device

    def is_done(self) -> bool:
        return self._event.query()

    def wait(self) -> None:
        cuda.current_stream(self._device).wait_event(self._event)


class NcclEngine:
    def __init__(self, members: Members, device: Device, what: str) -> None:
        self.members, self.device, self._gpu = members, device, _devices.gpu_for(device)
        self._stream, self._communicator = cuda.Stream(device, priority=-1), c_void_p()
        self._worker, identity = Worker(f"numtorch NCCL {members.number}", members.monitor), UniqueId()
        if not members.rank:
            library().ncclGetUniqueId(ctypes.byref(identity))
        identity = UniqueId.from_buffer_copy(bytes.fromhex(members.gather(what, "nccl", bytes(identity).hex())[0]))

        def connect() -> None:
            self._gpu.bind()
            library().ncclCommInitRank(ctypes.byref(self._communicator), len(members.ranks), identity, members.rank)

        self._worker.submit(members.meeting(what), connect).wait()

    def _watch(self, meeting: Meeting, event: cuda.Event) -> None:
        """The program may by now be waiting for the GPU, where nothing can be raised. So a failure ends the process."""
        monitor, status = self.members.monitor, c_int()

        def is_done() -> bool:
            if event.query():
                return True
            time.sleep(_BETWEEN_LOOKS)
            library().ncclCommGetAsyncError(self._communicator, ctypes.byref(status))
            if status.value and not monitor.ended.wait(1):  # a rank's death may be the cause
                monitor.fail(f"NCCL reported to rank {monitor.rank}: {library().ncclGetErrorString(status).decode()}")
            return False

        try:
            monitor.wait(meeting, is_done, pauses=False)
        except DistError as error:
            print(f"numtorch.distributed: {error}", file=sys.stderr, flush=True)
            time.sleep(1)  # if the store is here, the other ranks can still read why
            os._exit(1)

    def _queue(self, meeting: Meeting, call: Callable[[], None]) -> cuda.Event:
        self._stream.wait_stream(cuda.current_stream(self.device))
        self._gpu.bind()
        call()
        event = self._stream.record_event()
        if not self._gpu.is_capturing():
            self._worker.submit(meeting, functools.partial(self._watch, meeting, event))
        return event

    def submit(self, meeting: Meeting, description: str, call: Callable[[], None]) -> Transfer:
        return _Queued(self._queue(meeting, call), self.device)

    def _address(self, tensor: Tensor) -> int:
        tensor.record_stream(self._stream)  # so that its memory is not reused too soon
        return tensor.data_ptr()

    def _call(self, name: str, *arguments: Any) -> None:
        given = (self._address(each) if isinstance(each, Tensor) else each for each in arguments)
        getattr(library(), name)(*given, self._communicator, self._stream.cuda_stream)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        library().ncclGroupStart()
        try:
            yield
        finally:
            library().ncclGroupEnd()

    def _pass(self, is_sent: bool, tensor: Tensor, peer: int | None) -> None:
        self._call("ncclSend" if is_sent else "ncclRecv", tensor, tensor.nbytes, _BYTES, peer)

    def exchange(self, what: str, messages: Sequence[Message]) -> list[Transfer]:
        """NCCL matches messages by their order, and has no tags."""
        self.members.monitor.check(what)

        def call() -> None:
            with self._together():
                for message in messages:
                    self._pass(*message[:3])

        peers = [self.members.ranks[each.peer] for each in messages if each.peer is not None]
        event = self._queue(Meeting(what, sorted(set(peers)), self.members.timeout), call)
        return [_Queued(event, self.device)] * len(messages)

    def close(self) -> None:
        self._worker.close()
        if self.members.monitor.failure is None:
            library().ncclCommDestroy(self._communicator)

    def barrier(self) -> None:
        with cuda.stream(self._stream):
            self.all_reduce(zeros(1, device=self.device), ReduceOp.SUM)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._call("ncclBroadcast", tensor, tensor, tensor.nbytes, _BYTES, root)

    def _reduce(self, name: str, total: Tensor, terms: Tensor, op: ReduceOp, *root: int) -> None:
        if total.dtype not in _TYPES or op not in _OPS:
            raise NotImplementedError(f"NCCL has no {op} of {total.dtype}. The backend 'gloo' has.")
        self._call(name, terms, total, total.numel(), _TYPES[total.dtype], _OPS[op], *root)

    def all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        self._reduce("ncclAllReduce", tensor, tensor, op)

    def reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> None:
        self._reduce("ncclReduce", tensor, tensor, op, root)

    def reduce_scatter(self, part: Tensor, whole: Tensor, op: ReduceOp) -> None:
        self._reduce("ncclReduceScatter", part, whole, op)

    def all_gather(self, whole: Tensor, part: Tensor) -> None:
        self._call("ncclAllGather", part, whole, part.nbytes, _BYTES)

    def _with_root(self, is_gathered: bool, whole: Tensor | None, part: Tensor, root: int) -> None:
        with self._together():
            self._pass(is_gathered, part, root)
            for rank, each in enumerate(() if whole is None else whole.view(len(self.members.ranks), part.numel())):
                self._pass(not is_gathered, each, rank)

    def gather(self, whole: Tensor | None, part: Tensor, root: int) -> None:
        self._with_root(True, whole, part, root)

    def scatter(self, part: Tensor, whole: Tensor | None, root: int) -> None:
        self._with_root(False, whole, part, root)

    def all_to_all(self, output: Tensor, input: Tensor, received: Sequence[int], sent: Sequence[int]) -> None:
        with self._together():
            for rank, outgoing, incoming in zip(
                itertools.count(), input.split(list(sent)), output.split(list(received))
            ):
                self._pass(True, outgoing, rank)
                self._pass(False, incoming, rank)
