"""Collectives of any objects. They are pickled, so a rank can run code on those that receive from it."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.memory.buffers import from_bytes, memory_of
from numtorch.aten.tensor.construction import tensor
from numtorch.core import CPU, Device, DeviceLike, Tensor, allocate, as_device
from numtorch.core.spec import contiguous_spec
from numtorch.distributed import _collectives, _messages
from numtorch.distributed._collectives import Group
from numtorch.distributed._group import ProcessGroup
from numtorch.distributed._staging import member_of, rank_in


def _room(nbytes: int, device: Device) -> Tensor:
    return allocate(contiguous_spec((nbytes,), dtypes.uint8, device))


def _as_tensor(data: bytes, device: Device) -> Tensor:
    return from_bytes(contiguous_spec((len(data),), dtypes.uint8, CPU), data).to(device)


def _unpickled(data: Tensor) -> Any:
    return pickle.loads(memory_of(data := data.cpu()))


def _sizes(numbers: Sequence[int], device: Device) -> Tensor:
    return tensor(numbers, dtype=dtypes.int64, device=device)


def _exchanged(group: ProcessGroup, outgoing: Sequence[bytes]) -> list[Any]:
    """Send each rank its pickle, which may be empty. Returns the objects that came, in the order of their senders."""
    device, sent = group._own_device(), [*map(len, outgoing)]
    _collectives.all_to_all_single(coming := _sizes(sent, device), _sizes(sent, device), group=group)
    received = coming.tolist()
    data = _room(sum(received), device)
    _collectives.all_to_all_single(data, _as_tensor(b"".join(outgoing), device), received, sent, group)
    return [_unpickled(part) for part in data.split(received) if part.numel()]


def _require_length(what: str, objects: list[Any] | None, length: int) -> list[Any]:
    if objects is None or len(objects) != length:
        raise ValueError(
            f"{what}(): expected a list of {length} objects, got {objects if objects is None else len(objects)}"
        )
    return objects


def all_gather_object(object_list: list[Any], obj: Any, group: Group = None) -> None:
    """Fill the list with each rank's object."""
    if group := member_of("all_gather_object", group):
        _require_length("all_gather_object", object_list, count := group.size())
        data, device = pickle.dumps(obj), group._own_device()
        _collectives.all_gather_into_tensor(sizes := _sizes([0] * count, device), _sizes([len(data)], device), group)
        whole = _room(count * (longest := max(sizes.tolist())), device)
        _collectives.all_gather_into_tensor(whole, _as_tensor(data.ljust(longest), device), group)
        object_list[:] = map(_unpickled, whole.split(longest))  # a pickle ends itself


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
) -> None:
    """Fill the destination's list with each rank's object."""
    if group := member_of("gather_object", group):
        root = rank_in("gather_object", group, dst, group_dst, default=0)
        filled = _require_length("gather_object", object_gather_list, group.size()) if root == group.rank() else []
        filled[:] = _exchanged(group, [pickle.dumps(obj) if rank == root else b"" for rank in range(group.size())])


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
) -> None:
    """Set the first item of each rank's output list to its object in the source's input list."""
    if group := member_of("scatter_object_list", group):
        if not scatter_object_output_list:
            raise ValueError("scatter_object_list(): the output list must have a place for one object")
        outgoing = [b""] * group.size()
        if rank_in("scatter_object_list", group, src, group_src, default=0) == group.rank():
            outgoing = [
                *map(pickle.dumps, _require_length("scatter_object_list", scatter_object_input_list, group.size()))
            ]
        (scatter_object_output_list[0],) = _exchanged(group, outgoing)


def _passed_on(what: str, objects: list[Any], is_source: bool, device: Device, move: Any) -> None:
    """`move(tensor)` brings the source's tensor to the others."""
    data = pickle.dumps(objects) if is_source else b""
    move(size := _sizes([len(data)], device))
    move(whole := _as_tensor(data, device) if is_source else _room(size.item(), device))
    if not is_source:
        found = _unpickled(whole)
        _require_length(what, objects, len(found))[:] = found


def _device(group: ProcessGroup, device: DeviceLike | None) -> Device:
    return group._own_device() if device is None else as_device(device)


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: DeviceLike | None = None,
    group_src: int | None = None,
) -> None:
    """Fill each rank's list with the objects in the source's."""
    if group := member_of("broadcast_object_list", group):
        root = rank_in("broadcast_object_list", group, src, group_src, default=0)

        def move(data: Tensor) -> None:
            _collectives.broadcast(data, group=group, group_src=root)

        _passed_on("broadcast_object_list", object_list, root == group.rank(), _device(group, device), move)


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: DeviceLike | None = None,
    group_dst: int | None = None,
) -> None:
    if group := member_of("send_object_list", group):

        def move(data: Tensor) -> None:
            _messages.send(data, dst, group, group_dst=group_dst)

        _passed_on("send_object_list", object_list, True, _device(group, device), move)


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: DeviceLike | None = None,
    group_src: int | None = None,
) -> int:
    """Fill the list with the objects that are sent. Returns the sender's rank in the world."""
    if not (group := member_of("recv_object_list", group)):
        return -1

    def move(data: Tensor) -> None:
        nonlocal src, group_src
        src, group_src = _messages.recv(data, src, group, group_src=group_src), None

    _passed_on("recv_object_list", object_list, False, _device(group, device), move)
    assert src is not None
    return src
