"""A unit's two collectives. Each moves one flat buffer, in which every rank has a row with its part of each tensor."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from numtorch.autograd import no_grad
from numtorch.core import CPU, Device, DType, Tensor, allocate, wrap
from numtorch.core.spec import contiguous_spec
from numtorch.distributed._collectives import all_gather_into_tensor, all_reduce, reduce_scatter_tensor
from numtorch.distributed._reduce_op import ReduceOp
from numtorch.distributed.tensor._dtensor import DTensor, add_gradient, local_of
from numtorch.distributed.tensor._layout import Sharding

_TAGS = 127  # exact in every dtype


def _widths(shards: Sequence[DTensor]) -> list[int]:
    return [each._layout.most_rows * each._layout.row_size for each in shards]


class Gathering:
    """An all-gather that is under way."""

    @no_grad()
    def __init__(self, shards: Sequence[DTensor], dtypes: Sequence[DType], device: Device, tag: int = 0) -> None:
        """The `tag` travels in a last column. Ranks that gather different units of one size would else mix them."""
        self._shards, self._runs, self._tags = shards, list[Any](), list[Tensor]()
        for dtype in dict.fromkeys(dtypes):
            numbers = [number for number, each in enumerate(dtypes) if each is dtype]
            widths, layout = _widths([shards[number] for number in numbers]), shards[0]._layout
            own = allocate(contiguous_spec((sum(widths) + 1,), dtype, device))
            *parts, last = own.split([*widths, 1])
            last.fill_(tag % _TAGS)
            for number, part in zip(numbers, parts, strict=True):
                local = local_of(shards[number])
                part[: local.numel()].view(local.shape).copy_(local)
            rows = own.new_empty(layout.ranks, len(own))
            work = all_gather_into_tensor(rows, own, layout.group, async_op=True)
            *columns, tags = rows.split([*widths, 1], dim=1)
            self._runs.append((work, numbers, columns))
            self._tags = [tags] * (device is CPU)  # reading would wait for a GPU

    def wait(self) -> None:
        for work, *_ in self._runs:
            work.wait()

    @no_grad()
    def result(self) -> list[Tensor]:
        """The whole tensors, each in memory of its own."""
        self.wait()
        if self._tags and len({tag for (tag,) in self._tags.pop().tolist()}) > 1:
            raise RuntimeError("fully_shard(): the ranks are running different modules, or in different orders")
        wholes: list[Any] = [None] * len(self._shards)
        while self._runs:
            for number, columns in zip(*self._runs.pop()[1:], strict=True):
                padded = columns.new_empty(columns.shape).copy_(columns)
                wholes[number] = wrap(padded._spec.reshaped(self._shards[number].shape), padded._storage, padded._ptr)
        return wholes


def _spread(columns: Tensor, gradient: Tensor, layout: Sharding) -> None:
    """Each rank's rows go to its row of the buffer."""
    rows, whole_ranks = gradient.reshape(layout.rows, layout.row_size), layout.rows // max(layout.most_rows, 1)
    target, cut = columns.view(layout.ranks, layout.most_rows, layout.row_size), whole_ranks * layout.most_rows
    target[:whole_ranks].copy_(rows[:cut].view(whole_ranks, layout.most_rows, layout.row_size))
    if whole_ranks < layout.ranks:
        target[whole_ranks:].zero_()
        target[whole_ranks, : layout.rows - cut].copy_(rows[cut:])


@no_grad()
def packed(shards: Sequence[DTensor], gradients: list[Any], dtype: DType, device: Device) -> Tensor:
    """It takes the gradients out of their list. The last columns say which of them there were."""
    widths, count = _widths(shards), len(shards)
    rows = allocate(contiguous_spec((shards[0]._layout.ranks, sum(widths) + count), dtype, device))
    *parts, flags = rows.split([*widths, count], dim=1)
    flags.fill_(1)
    for number, (shard, columns) in enumerate(zip(shards, parts, strict=True)):
        if gradients[number] is None:
            columns.zero_()
            flags[:, number] = 0
        else:
            _spread(columns, gradients[number], shard._layout)
            gradients[number] = None
    return rows


class Withheld:
    """Packed gradients that wait for a pass that syncs."""

    def __init__(self, shards: Sequence[DTensor], rows: Tensor, obeys_zero_grad: bool) -> None:
        self.shards, self._rows = shards, rows
        self._clearings = [each._clearings for each in shards] if obeys_zero_grad else []

    def is_for(self, shards: Sequence[DTensor]) -> bool:
        return list(map(id, shards)) == list(map(id, self.shards))

    @no_grad()
    def rows(self) -> Tensor:
        """Less the gradients that have been cleared since."""
        *parts, flags = self._rows.split([*_widths(self.shards), len(self.shards)], dim=1)
        for number, count in enumerate(self._clearings):
            if self.shards[number]._clearings > count:
                parts[number].zero_()
                flags[:, number] = 0
        return self._rows


class Reduction:
    """A reduce-scatter that is under way."""

    def __init__(self, shards: Sequence[DTensor], rows: Tensor, has_all: bool) -> None:
        self._shards, self._has_all, self._own = shards, has_all, rows.new_empty(rows.shape[1])
        self._work: Any = reduce_scatter_tensor(self._own, rows, ReduceOp.AVG, shards[0]._layout.group, async_op=True)

    def _replicating_groups(self) -> Iterator[Any]:
        layout = self._shards[0]._layout
        return (group for group in layout.mesh.get_all_groups() if group is not layout.group and group.size() > 1)

    @no_grad()
    def result(self) -> list[Tensor | None]:
        """This rank's rows of each gradient, or None if no rank has that one."""
        self._work.wait()
        for group in self._replicating_groups():
            all_reduce(self._own, ReduceOp.AVG, group)
        *parts, flags = self._own.split([*_widths(self._shards), len(self._shards)])
        were_used = itertools.repeat(True) if self._has_all else flags.tolist()  # reading would wait for a GPU
        return [
            part[: shard._local_tensor.numel()].view(shard._local_tensor.shape) if was_used else None
            for shard, part, was_used in zip(self._shards, parts, were_used, strict=False)
        ]

    def finish(self) -> None:
        for shard, local in zip(self._shards, self.result(), strict=True):
            if local is not None:
                add_gradient(shard, local)
