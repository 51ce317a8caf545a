"""What a process group asks of MPI and of NCCL."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from numtorch.core import Device, Tensor
from numtorch.distributed._monitor import Meeting, Monitor, named
from numtorch.distributed._reduce_op import ReduceOp
from numtorch.distributed._work import Transfer


class Members(NamedTuple):
    monitor: Monitor
    number: int  # of the group; the same on all ranks
    ranks: Sequence[int]  # in the world
    rank: int  # this process's, in the group
    timeout: float
    part: str = ""  # names some of the group's ranks that meet apart from it

    def meeting(self, what: str) -> Meeting:
        return self.monitor.meeting(what, self.ranks, self.timeout, f"group {self.number}{self.part}")

    def gather(self, what: str, purpose: str, value: Any = None) -> list[Any]:
        return self.monitor.gather(what, self.ranks, self.timeout, f"{purpose} {self.number}{self.part}", value)

    def require_agreement(self, what: str, description: str) -> None:
        """Raises on all ranks, unless all describe their calls alike."""
        ranks_of: dict[str, list[int]] = {}
        for rank, text in zip(self.ranks, self.gather(what, "check", description), strict=True):
            ranks_of.setdefault(text, []).append(rank)
        if len(ranks_of) > 1:
            calls = "".join(f"\n  {named(ranks)}: {text}" for text, ranks in ranks_of.items())
            raise RuntimeError(f"{what}(): the ranks disagree about this collective:{calls}")


class Message(NamedTuple):
    is_sent: bool
    tensor: Tensor
    peer: int | None  # in the group; None for any
    tag: int


class Engine(Protocol):
    """Tensors are flat, contiguous and on its device. Ranks are the group's, and None is for all but the root."""

    device: Device
    members: Members

    def submit(self, meeting: Meeting, description: str, call: Callable[[], None]) -> Transfer:
        """Have `call`, which uses one of the collectives below, run in its turn."""

    def exchange(self, what: str, messages: Sequence[Message]) -> list[Transfer]: ...

    def close(self) -> None: ...

    def barrier(self) -> None: ...

    def broadcast(self, tensor: Tensor, root: int) -> None: ...

    def all_reduce(self, tensor: Tensor, op: ReduceOp) -> None: ...

    def reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> None: ...

    def all_gather(self, whole: Tensor, part: Tensor) -> None: ...

    def gather(self, whole: Tensor | None, part: Tensor, root: int) -> None: ...

    def scatter(self, part: Tensor, whole: Tensor | None, root: int) -> None: ...

    def reduce_scatter(self, part: Tensor, whole: Tensor, op: ReduceOp) -> None: ...

    def all_to_all(self, output: Tensor, input: Tensor, received: Sequence[int], sent: Sequence[int]) -> None:
        """With the numbers of elements from and for each rank."""
