"""Messages from one rank to another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numtorch.core import CPU, Tensor
from numtorch.distributed import _world
from numtorch.distributed._collectives import Group
from numtorch.distributed._engine import Message
from numtorch.distributed._group import ProcessGroup
from numtorch.distributed._staging import Staging, member_of, rank_in
from numtorch.distributed._work import Work


def _exchange(what: str, group: ProcessGroup, messages: Sequence[Message], is_batch: bool = False) -> list[Work]:
    stagings, flat = [], []
    for message in messages:
        if message.peer is None and group._backends.get(getattr(message.tensor, "device", CPU).type) == "nccl":
            raise ValueError(f"{what}(): with NCCL, the source must be given")
        staging = Staging(what, group, [message.tensor], None if is_batch else message.peer)
        # An engine may be for just these two ranks.
        peer = (
            message.peer
            if message.peer is None
            else staging.engine.members.ranks.index(group._members.ranks[message.peer])
        )
        tensor = staging.read(message.tensor) if message.is_sent else staging.written(message.tensor)
        stagings.append(staging)
        flat.append(message._replace(tensor=tensor, peer=peer))
    if len({id(each.engine) for each in stagings}) > 1:
        raise ValueError(f"{what}(): expected all tensors on one device")
    transfers = stagings[0].engine.exchange(what, flat)
    return [
        Work(transfer, staging.finish, staging.results, None if message.is_sent else message.peer)
        for transfer, staging, message in zip(transfers, stagings, messages, strict=True)
    ]


def _post(what: str, is_sent: bool, tensor: Tensor, group: Group, tag: int, *peer: int | None) -> Work | None:
    if not (group := member_of(what, group)):
        return None
    other = None if peer == (None, None) and not is_sent else rank_in(what, group, *peer)
    if other == group.rank() and what in ("send", "recv"):
        raise ValueError(f"{what}(): rank {_world.get_rank()} would wait for itself")
    return _exchange(what, group, [Message(is_sent, tensor, other, tag)])[0]


def isend(
    tensor: Tensor, dst: int | None = None, group: Group = None, tag: int = 0, group_dst: int | None = None
) -> Work | None:
    """Start to send. The tensor must not change until the work is complete."""
    return _post("isend", True, tensor, group, tag, dst, group_dst)


def irecv(
    tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0, group_src: int | None = None
) -> Work | None:
    """Start to receive a message of the tensor's size; with no source, from any rank."""
    return _post("irecv", False, tensor, group, tag, src, group_src)


def send(
    tensor: Tensor, dst: int | None = None, group: Group = None, tag: int = 0, group_dst: int | None = None
) -> None:
    """`isend`, and wait."""
    if work := _post("send", True, tensor, group, tag, dst, group_dst):
        work.wait()


def recv(
    tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0, group_src: int | None = None
) -> int:
    """`irecv`, and wait. Returns the sender's rank in the world."""
    if not (work := _post("recv", False, tensor, group, tag, src, group_src)):
        return -1
    return _world.get_process_group_ranks(group)[work.source_rank()]


class P2POp:
    """A call of `isend` or `irecv`, for `batch_isend_irecv`."""

    def __init__(
        self,
        op: Callable[..., Any],
        tensor: Tensor,
        peer: int | None = None,
        group: Group = None,
        tag: int = 0,
        group_peer: int | None = None,
    ) -> None:
        if op not in (isend, irecv):
            raise ValueError("P2POp(): op must be distributed.isend or distributed.irecv")
        self.op, self.tensor, self.tag, self.group = op, tensor, tag, _world.own_group("P2POp", group)
        self.group_peer = rank_in("P2POp", self.group, peer, group_peer)
        self.peer = _world.get_global_rank(self.group, self.group_peer)


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    """Start them together, so that their order cannot cause a deadlock. With NCCL, all ranks join a group's first."""
    if not all(isinstance(each, P2POp) for each in p2p_op_list) or len({each.group for each in p2p_op_list}) != 1:
        raise ValueError("batch_isend_irecv(): expected one or more P2POps, all of one group")
    messages = [Message(each.op is isend, each.tensor, each.group_peer, each.tag) for each in p2p_op_list]
    return _exchange("batch_isend_irecv", p2p_op_list[0].group, messages, is_batch=True)
