"""Collectives and messages on the CPU, by MPI.

A non-blocking collective moves only while MPI is being asked, and a blocking one spins and cannot be left. So a group's
thread first waits for all ranks in a small non-blocking one, mostly asleep, and then makes the blocking call.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.memory.buffers import memory_of
from numtorch.core import CPU, DType, Storage, Tensor, wrap
from numtorch.core.spec import contiguous_spec
from numtorch.distributed._engine import Members, Message
from numtorch.distributed._errors import DistBackendError
from numtorch.distributed._monitor import Meeting
from numtorch.distributed._mpi_runtime import library
from numtorch.distributed._reduce_op import ReduceOp
from numtorch.distributed._work import Transfer
from numtorch.distributed._worker import Job, Worker

_TYPES = {
    dtypes.uint8: "UINT8_T", dtypes.int8: "INT8_T", dtypes.int16: "INT16_T", dtypes.int32: "INT32_T",
    dtypes.int64: "INT64_T", dtypes.float32: "FLOAT", dtypes.float64: "DOUBLE", dtypes.uint16: "UINT16_T",
    dtypes.uint32: "UINT32_T", dtypes.uint64: "UINT64_T",
}  # fmt: skip
_OPS = {ReduceOp.AVG: "SUM", ReduceOp.PRODUCT: "PROD"}
_OF_HALVES: dict[str, Callable[[Any, Any], Any]] = {
    "SUM": lambda total, term: total.add_(term),
    "PROD": lambda total, term: total.mul_(term),
    "MIN": lambda total, term: total.clamp_(max=term),
    "MAX": lambda total, term: total.clamp_(min=term),
}
PIECE_BYTES = 256 << 10  # for each rank, in one all-reduce: MPI's temporaries then stay mapped, and in the cache
LARGEST_COUNT = 2**31 - 1  # before standard 4, counts and displacements are C ints
LARGEST_TAG = 32767  # that every MPI has


@functools.cache
def _reduction(op: ReduceOp, dtype: DType) -> tuple[Any, Any]:
    """MPI's datatype and operation. It has none for halves, which are therefore combined by numtorch's kernels."""
    mpi, name = library(), _OPS.get(op, op.name)
    if dtype in _TYPES:
        return getattr(mpi, _TYPES[dtype]), getattr(mpi, name)

    def borrowed(memory: Any) -> Tensor:
        spec = contiguous_spec((memory.nbytes // dtype.itemsize,), dtype, CPU)
        return wrap(spec, Storage(None, memory.address, memory.nbytes, CPU), memory.address)

    return mpi.INT16_T, mpi.Op.Create(lambda term, total, _: _OF_HALVES[name](borrowed(total), borrowed(term)), True)


@functools.lru_cache(maxsize=1024)
def _fingerprint(description: str) -> int:
    return int.from_bytes(hashlib.blake2b(description.encode(), digest_size=7).digest())


@functools.cache
def _span(start: int, nbytes: int) -> Any:
    """A datatype of which one element is these bytes, however many they are."""
    mpi, block = library(), LARGEST_COUNT // 2 + 1
    blocks, (count, rest) = mpi.BYTE.Create_contiguous(block), divmod(nbytes, block)
    both = mpi.Datatype.Create_struct([count, rest], [start, start + count * block], [blocks, mpi.BYTE])
    return both.Create_resized(0, start + nbytes).Commit()


def _bytes(tensor: Tensor | None, parts: int = 1) -> Any:
    """`parts` is the number of ranks that it has a share for."""
    if tensor is None:
        return None
    if tensor.nbytes <= LARGEST_COUNT:
        return [memory_of(tensor), library().BYTE]
    return [memory_of(tensor), 1, _span(0, tensor.nbytes // parts)]


class _Posted:
    """A message, which moves whenever this process is inside MPI."""

    def __init__(self, engine: MpiEngine, what: str, message: Message) -> None:
        mpi, self._members, self._message = library(), engine.members, message
        if not 0 <= message.tag <= LARGEST_TAG:
            raise ValueError(f"{what}(): the tag must be between 0 and {LARGEST_TAG}, got {message.tag}")
        ranks = self._members.ranks if message.peer is None else [self._members.ranks[message.peer]]
        self._meeting, self._status = Meeting(what, ranks, self._members.timeout), mpi.Status()
        post = engine.communicator.Isend if message.is_sent else engine.communicator.Irecv
        self._request = post(
            _bytes(message.tensor), mpi.ANY_SOURCE if message.peer is None else message.peer, message.tag
        )
        self._problem: str | None = None
        self.has_ended = False

    def _test(self) -> bool:
        mpi = library()
        try:
            self.has_ended = self.has_ended or self._request.Test(self._status)
        except mpi.Exception as error:
            is_long = error.Get_error_class() == mpi.ERR_TRUNCATE
            self.has_ended, self._problem = True, "the message is longer than the tensor" if is_long else str(error)
        return self.has_ended

    def is_done(self) -> bool:
        return self._test() or self._members.monitor.failure is not None

    def wait(self) -> int | None:
        self._members.monitor.wait(self._meeting, self._test)
        is_received = self._problem is None and not self._message.is_sent
        if is_received and (count := self._status.Get_elements(library().BYTE)) != self._message.tensor.nbytes:
            self._problem = f"the message has {count} bytes, and the tensor {self._message.tensor.nbytes}"
        if self._problem is not None:
            raise DistBackendError(f"{self._meeting.what}(): {self._problem}")
        return None if self._message.is_sent else self._status.source


class MpiEngine:
    device = CPU
    communicator: Any

    def __init__(self, members: Members, world: Any, what: str) -> None:
        self.members, self._posted = members, list[_Posted]()
        self._worker = Worker(f"numtorch group {members.number}", members.monitor)

        def connect() -> None:
            group = world.Get_group().Incl(list(members.ranks))
            self.communicator = world.Create_group(group, members.number % LARGEST_TAG)
            self.communicator.Set_errhandler(library().ERRORS_RETURN)

        members.gather(what, "connect")
        self._worker.submit(members.meeting(what), connect).wait()

    def _meet(self, meeting: Meeting, description: str) -> None:
        """Calls that disagree would make MPI hang, or mix up bytes. That check rides on the wait, at no cost."""
        mpi, own = library(), _fingerprint(description)
        extremes = array("q", [own, -own])
        request = self.communicator.Iallreduce(mpi.IN_PLACE, extremes, mpi.MAX)
        self._meeting_in_progress = request, extremes  # after a failure, MPI still has its address
        self.members.monitor.wait(meeting, request.Test)
        if extremes[0] != -extremes[1]:
            self.members.require_agreement(meeting.what, description)

    def submit(self, meeting: Meeting, description: str, call: Callable[[], None]) -> Job:
        def run() -> None:
            monitor = self.members.monitor
            monitor.check(meeting.what)
            try:
                self._meet(meeting, description)
                call()
            except library().Exception as error:
                monitor.ended.wait(1)  # a rank's death may be the cause, and is the better thing to report
                monitor.fail(f"MPI reported to rank {monitor.rank}: {error}")
                monitor.check(meeting.what)

        return self._worker.submit(meeting, run)

    def exchange(self, what: str, messages: Sequence[Message]) -> list[Transfer]:
        self.members.monitor.check(what)
        self._posted = [each for each in self._posted if not each._test()]  # the others' tensors must stay
        for message in messages:
            self._posted.append(_Posted(self, what, message))
        return [*self._posted[-len(messages) :]]

    def close(self) -> None:
        self._worker.close()
        if self.members.monitor.failure is None and all(each._test() for each in self._posted):
            self.communicator.Free()
        else:
            _unfinished.append(self)

    def barrier(self) -> None:
        """The ranks have met."""

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self.communicator.Bcast(_bytes(tensor), root)

    def _finish(self, total: Tensor, op: ReduceOp) -> None:
        if op is ReduceOp.AVG:
            total.div_(len(self.members.ranks))

    def all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        (datatype, operation), memory = _reduction(op, tensor.dtype), memory_of(tensor)
        each = PIECE_BYTES * len(self.members.ranks)
        for start in range(0, len(memory), each):
            self.communicator.Allreduce(library().IN_PLACE, [memory[start : start + each], datatype], operation)
        self._finish(tensor, op)

    def _reduce_to(self, root: int, total: Any, term: Any, op: ReduceOp, dtype: DType) -> None:
        """Between memories, which are the same for a reduction in place."""
        (datatype, operation), each = _reduction(op, dtype), LARGEST_COUNT // 16 * 16
        for start in range(0, len(term), each):
            given = [term[start : start + each], datatype]
            result = [total[start : start + each], datatype] if self.members.rank == root else None
            self.communicator.Reduce(library().IN_PLACE if result and total is term else given, result, operation, root)

    def reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> None:
        self._reduce_to(root, memory := memory_of(tensor), memory, op, tensor.dtype)
        if self.members.rank == root:
            self._finish(tensor, op)

    def all_gather(self, whole: Tensor, part: Tensor) -> None:
        self.communicator.Allgather(_bytes(part), _bytes(whole, len(self.members.ranks)))

    def gather(self, whole: Tensor | None, part: Tensor, root: int) -> None:
        self.communicator.Gather(_bytes(part), _bytes(whole, len(self.members.ranks)), root)

    def scatter(self, part: Tensor, whole: Tensor | None, root: int) -> None:
        self.communicator.Scatter(_bytes(whole, len(self.members.ranks)), _bytes(part), root)

    def reduce_scatter(self, part: Tensor, whole: Tensor, op: ReduceOp) -> None:
        (datatype, operation), terms, total = _reduction(op, part.dtype), memory_of(whole), memory_of(part)
        if whole.numel() <= LARGEST_COUNT:
            self.communicator.Reduce_scatter_block([terms, datatype], [total, datatype], operation)
        else:
            for root, start in enumerate(range(0, len(terms), len(total))):
                self._reduce_to(root, total, terms[start : start + len(total)], op, part.dtype)
        self._finish(part, op)

    def all_to_all(self, output: Tensor, input: Tensor, received: Sequence[int], sent: Sequence[int]) -> None:
        mpi, coming = library(), array("q", sent)
        self.communicator.Alltoall(mpi.IN_PLACE, coming)
        problem = f"expects {list(received)} elements from the ranks, and is sent {list(coming)}"
        is_wrong = list(coming) != list(received)
        anywhere = array("q", [is_wrong, max(input.nbytes, output.nbytes)])
        self.communicator.Allreduce(mpi.IN_PLACE, anywhere, mpi.MAX)
        any_is_wrong, is_large = anywhere[0], anywhere[1] > LARGEST_COUNT
        if any_is_wrong:
            self.members.require_agreement("all_to_all", f"rank {self.members.rank} {problem}" if is_wrong else "fits")
            raise RuntimeError(f"all_to_all(): this rank {problem}")

        def in_parts(tensor: Tensor, counts: Sequence[int]) -> list[Any]:
            sizes = [count * tensor.itemsize for count in counts]
            starts = [0, *itertools.accumulate(sizes[:-1])]
            if is_large:
                return [memory_of(tensor), ([1] * len(sizes), [0] * len(sizes)), list(map(_span, starts, sizes))]
            return [memory_of(tensor), (sizes, starts), mpi.BYTE]

        exchange = self.communicator.Alltoallw if is_large else self.communicator.Alltoallv
        exchange(in_parts(input, sent), in_parts(output, received))


_unfinished: list[MpiEngine] = []  # closed, but MPI may still use their tensors
