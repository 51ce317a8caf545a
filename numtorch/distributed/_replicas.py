"""Making ranks' copies of a model agree."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from numtorch.core import Tensor
from numtorch.distributed._group import ProcessGroup
from numtorch.distributed._objects import all_gather_object, broadcast_object_list
from numtorch.distributed._staging import Staging

_BROADCAST_BYTES = 64 << 20  # of small tensors that travel as one


def in_runs(tensors: Iterable[Tensor], limits: Iterator[int]) -> list[list[Tensor]]:
    """Lists of one dtype and device, in the order in which they fill. Each ends at the next limit, in bytes."""
    full: list[list[Tensor]] = []
    filling: dict[Any, list[Tensor]] = {}
    room: dict[Any, int] = {}
    for tensor in tensors:
        if (kind := (tensor.dtype, tensor.device)) not in filling:
            filling[kind], room[kind] = [], next(limits)
        filling[kind].append(tensor)
        room[kind] -= tensor.nbytes
        if room[kind] <= 0:
            full.append(filling.pop(kind))
    return [*full, *filling.values()]


def broadcast_all(tensors: Iterable[Tensor], group: ProcessGroup, root: int = 0, limit: int = _BROADCAST_BYTES) -> None:
    """From one of the group's ranks, unseen by autograd."""
    for run in in_runs(tensors, itertools.repeat(limit)):
        staging = Staging("broadcast", group, run)
        flat = staging.written(*run) if group.rank() != root else staging.read(*run)
        staging.run(flat, f" from {root}", functools.partial(staging.engine.broadcast, flat, root), async_op=False)


def require_alike(what: str, tensors: Sequence[tuple[str, Tensor]], group: ProcessGroup) -> None:
    """Raises on all ranks, unless they have tensors of the same shapes and dtypes."""
    own = [(name, f"{each.dtype} {list(each.shape)}{' frozen' * (not each.requires_grad)}") for name, each in tensors]
    broadcast_object_list(firsts := [own], group=group, group_src=0)
    pairs = itertools.zip_longest(own, firsts[0], fillvalue=("nothing", "there"))
    problem = next((f"has {' '.join(a)} where the first has {' '.join(b)}" for a, b in pairs if a[1] != b[1]), None)
    problems: list[Any] = [None] * group.size()
    all_gather_object(problems, problem, group)
    for rank, problem in zip(group._members.ranks, problems, strict=True):
        if problem is not None:
            raise RuntimeError(f"{what}(): the ranks' models differ: rank {rank} {problem}")
