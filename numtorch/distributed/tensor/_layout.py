"""Which rows of a tensor each rank has."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from numtorch.core import Size, Tensor
from numtorch.distributed._collectives import all_gather_into_tensor, all_reduce
from numtorch.distributed._reduce_op import ReduceOp
from numtorch.distributed.device_mesh import DeviceMesh
from numtorch.distributed.tensor.placement_types import Placement, Replicate, Shard


class Sharding:
    """Ranks have equal runs of rows, but for the last ones, which may have fewer or none. A scalar is one row."""

    def __init__(self, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> None:
        self.mesh, self.placements, self.shape = mesh, tuple(placements), Size(shape)
        sharded = [dim for dim, each in enumerate(self.placements) if each != Replicate()]
        if len(self.placements) != mesh.ndim:
            raise ValueError(f"a mesh of {mesh.ndim} dimensions needs as many placements, got {self.placements}")
        if [self.placements[dim] for dim in sharded] not in ([], [Shard(0)]):
            raise NotImplementedError(
                f"numtorch supports one Shard(0) and otherwise Replicate(), got {self.placements}"
            )
        self.group = mesh.get_group(sharded[0]) if sharded else None
        self.ranks, rank = (self.group.size(), self.group.rank()) if self.group else (1, 0)
        self.rows, self.row_size = shape[0] if shape else 1, math.prod(shape[1:])
        self.most_rows = -(-self.rows // self.ranks)
        self.start, self.stop = (min(each * self.most_rows, self.rows) for each in (rank, rank + 1))

    @functools.cached_property
    def local_shape(self) -> tuple[int, ...]:
        return (self.stop - self.start, *self.shape[1:]) if self.group else tuple(self.shape)

    def is_like(self, other: Sharding) -> bool:
        return self is other or (self.group is other.group and self.shape == other.shape)

    def part_of(self, whole: Tensor) -> Tensor:
        """This rank's rows of a tensor that broadcasts to the shape, as a view."""
        if not self.group:
            return whole
        return whole.expand(self.shape).reshape(self.rows, *self.shape[1:])[self.start : self.stop]

    def of_all_ranks(self, own: Tensor) -> Tensor:
        """Their tensors, stacked. One that was offloaded to the CPU travels by way of the mesh's device."""
        sent = own.to(self.mesh.device_type) if own.is_cpu else own
        every = sent.new_empty(self.ranks, *own.shape)
        all_gather_into_tensor(every, sent, self.group) if self.group else every.copy_(sent)
        return every.to(own.device)

    def mean_over_mesh(self, own: Tensor) -> Tensor:
        mean = own.detach().to(self.mesh.device_type if own.is_cpu else own.device, copy=True)
        for group in self.mesh.get_all_groups():
            all_reduce(mean, ReduceOp.AVG, group)
        return mean.to(own.device)

    def gathered(self, local: Tensor) -> Tensor:
        """A new tensor with the rows of all ranks."""
        if not self.group:
            return local.clone()
        padded = local.new_zeros(self.most_rows, *self.shape[1:])
        padded[: local.shape[0]] = local
        whole = self.of_all_ranks(padded).flatten(0, 1)
        return whole.detach() if whole.shape == self.shape else whole[: self.rows].view(self.shape).clone()
