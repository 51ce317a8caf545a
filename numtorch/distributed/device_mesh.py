"""Ranks in a grid, with a process group along each of its dimensions."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

from numtorch import cuda, dtypes
from numtorch.aten.factories.ranges import arange
from numtorch.aten.tensor.construction import as_tensor
from numtorch.core import CPU, Tensor
from numtorch.distributed import _world
from numtorch.distributed._group import ProcessGroup

__all__ = ["DeviceMesh", "init_device_mesh"]


def join_world(device_type: str) -> None:
    if device_type not in ("cpu", "cuda"):
        raise ValueError(f"a mesh's device type is 'cpu' or 'cuda', got {device_type!r}")
    if device_type == "cuda" and not cuda.is_initialized() and "LOCAL_RANK" in os.environ:
        cuda.set_device(_world.get_node_local_rank())
    if not _world.is_initialized():
        _world.init_process_group("gloo" if device_type == "cpu" else None)


class DeviceMesh:
    """`mesh` has ranks of the world, rising along each dimension. All ranks must make it, and be in it.

    If there is no default process group, one is made from the environment.
    """

    def __init__(self, device_type: str, mesh: Any, *, mesh_dim_names: Sequence[str] | None = None) -> None:
        join_world(device_type)
        ranks, world = as_tensor(mesh, dtype=dtypes.int32, device=CPU), list(range(_world.get_world_size()))
        is_rising = all((ranks.diff(dim=dim) > 0).all() for dim in range(ranks.ndim))
        if sorted(ranks.flatten().tolist()) != world or not is_rising:
            raise ValueError(f"DeviceMesh(): expected each of {len(world)} ranks once and in rising order, got {mesh}")
        lines = [ranks.movedim(dim, -1).reshape(-1, size).tolist() for dim, size in enumerate(ranks.shape)]
        groups = [
            _world.new_subgroups_by_enumeration(each)[0] if each != [world] else _world.GroupMember.WORLD
            for each in lines
        ]
        self._fill(device_type, ranks, mesh_dim_names, groups)

    def _fill(self, device_type: str, mesh: Tensor, names: Sequence[str] | None, groups: list[Any]) -> DeviceMesh:
        if names is not None and (len(set(names)), len(names)) != (mesh.ndim,) * 2:
            raise ValueError(f"a mesh of {mesh.ndim} dimensions needs as many distinct names, got {names}")
        self.device_type, self.mesh, self._groups = device_type, mesh, groups
        self.mesh_dim_names = None if names is None else tuple(names)
        return self

    @staticmethod
    def from_group(
        group: ProcessGroup | Sequence[ProcessGroup],
        device_type: str,
        mesh: Any = None,
        *,
        mesh_dim_names: Sequence[str] | None = None,
    ) -> DeviceMesh:
        """Over a group, or over this rank's group along each dimension of `mesh`."""
        groups = [group] if isinstance(group, ProcessGroup) else list(group)
        ranks = as_tensor(
            _world.get_process_group_ranks(groups[0]) if mesh is None else mesh, dtype=dtypes.int32, device=CPU
        )
        if list(ranks.shape) != [each.size() for each in groups]:
            raise ValueError(f"from_group(): a mesh of shape {list(ranks.shape)} does not fit the groups {groups}")
        return object.__new__(DeviceMesh)._fill(device_type, ranks, mesh_dim_names, groups)

    @property
    def ndim(self) -> int:
        return self.mesh.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.mesh.shape)

    def size(self, mesh_dim: int | None = None) -> int:
        return self.mesh.numel() if mesh_dim is None else self.mesh.shape[mesh_dim]

    def _dim(self, name: int | str | None) -> int:
        if name is None and self.ndim > 1:
            raise RuntimeError(f"the mesh has {self.ndim} dimensions, so name one")
        if isinstance(name, str) and name not in (self.mesh_dim_names or ()):
            raise KeyError(f"the mesh has no dimension {name!r}; its names are {self.mesh_dim_names}")
        return (self.mesh_dim_names or ()).index(name) if isinstance(name, str) else name or 0

    def get_group(self, mesh_dim: int | str | None = None) -> ProcessGroup:
        return self._groups[self._dim(mesh_dim)]

    def get_all_groups(self) -> list[ProcessGroup]:
        return list(self._groups)

    def get_rank(self) -> int:
        """In the world."""
        return _world.get_rank()

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        return self.get_group(mesh_dim).rank()

    def get_coordinate(self) -> tuple[int, ...]:
        return tuple(group.rank() for group in self._groups)

    def __getitem__(self, mesh_dim_names: str | Sequence[str]) -> DeviceMesh:
        """The part that this rank is in, along some dimensions."""
        names = [mesh_dim_names] if isinstance(mesh_dim_names, str) else list(mesh_dim_names)
        if (dims := [*map(self._dim, names)]) != sorted(set(dims)):
            raise KeyError(f"expected names in the mesh's order, {self.mesh_dim_names}, got {names}")
        index = tuple(slice(None) if dim in dims else place for dim, place in enumerate(self.get_coordinate()))
        groups = [self._groups[dim] for dim in dims]
        return DeviceMesh.from_group(groups, self.device_type, self.mesh[index], mesh_dim_names=names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceMesh) and (self is other or repr(self) == repr(other))

    def __hash__(self) -> int:
        return hash(repr(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> DeviceMesh:
        return self

    def __repr__(self) -> str:
        names = f", mesh_dim_names={self.mesh_dim_names}" * (self.mesh_dim_names is not None)
        return f"DeviceMesh({self.device_type!r}, {self.mesh.tolist()}{names})"


def init_device_mesh(
    device_type: str, mesh_shape: Sequence[int], *, mesh_dim_names: Sequence[str] | None = None
) -> DeviceMesh:
    """All ranks in their order, in a grid of this shape."""
    ranks = arange(math.prod(mesh_shape), device=CPU).view(tuple(mesh_shape))
    return DeviceMesh(device_type, ranks, mesh_dim_names=mesh_dim_names)
