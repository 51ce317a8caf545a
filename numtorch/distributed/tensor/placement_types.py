"""How a tensor lies along one dimension of a mesh."""

from __future__ import annotations

import dataclasses

__all__ = ["Partial", "Placement", "Replicate", "Shard"]


class Placement:
    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicate(self) -> bool:
        return isinstance(self, Replicate)

    def is_partial(self, reduce_op: str | None = None) -> bool:
        return isinstance(self, Partial) and reduce_op in (None, self.reduce_op)


@dataclasses.dataclass(frozen=True)
class Shard(Placement):
    """Each rank has a part of this dimension. numtorch shards only the first."""

    dim: int


@dataclasses.dataclass(frozen=True)
class Replicate(Placement):
    """Each rank has all of it."""


@dataclasses.dataclass(frozen=True)
class Partial(Placement):
    """Each rank has one term of it. Libraries name this in their plans, but numtorch's DTensor refuses it."""

    reduce_op: str = "sum"
