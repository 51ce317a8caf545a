"""Sharing an optimizer's state out among ranks (ZeRO's first stage)."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from numtorch.core import Tensor
from numtorch.core.pytree import map_tensors
from numtorch.distributed import _world, gather_object
from numtorch.distributed._replicas import broadcast_all
from numtorch.errors import not_supported
from numtorch.optim.optimizer import Optimizer

__all__ = ["ZeroRedundancyOptimizer"]

Group = dict[str, Any]


def _options(group: Group) -> Group:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


class ZeroRedundancyOptimizer(Optimizer):
    """Each rank keeps the state of its share of the parameters in `optim`, steps those, and sends them to the others.

    All ranks must give the same parameters in the same order, with gradients that are averaged already.
    Parameters always travel in buckets, whatever `parameters_as_bucket_view` says.
    """

    def __init__(
        self,
        params: Any,
        optimizer_class: type[Optimizer],
        process_group: Any = None,
        parameters_as_bucket_view: bool = False,
        overlap_with_ddp: bool = False,
        **defaults: Any,
    ) -> None:
        if overlap_with_ddp:
            raise not_supported("ZeroRedundancyOptimizer(): overlap_with_ddp=True")
        self.process_group = _world.own_group("ZeroRedundancyOptimizer", process_group)
        self.rank, self.world_size, self.global_rank = (
            self.process_group.rank(),
            self.process_group.size(),
            _world.get_rank(),
        )
        self.parameters_as_bucket_view = parameters_as_bucket_view
        self._shares: list[list[Tensor]] = [[] for _ in range(self.world_size)]
        self._own_groups: list[Group] = []
        self._consolidated: dict[int, Any] | None = None
        super().__init__(params, defaults)
        self.optim = optimizer_class(self._own_groups, **defaults)
        self.defaults = self.optim.defaults  # schedulers look for the momentum there
        self._copy_options(self.optim, self)

    def add_param_group(self, param_group: Group) -> None:
        """The largest parameter goes first, each to the rank that has the fewest elements."""
        super().add_param_group(param_group)
        sizes, own = [sum(each.numel() for each in share) for share in self._shares], []
        for parameter in sorted(param_group["params"], key=lambda each: -each.numel()):
            rank = sizes.index(min(sizes))
            sizes[rank] += parameter.numel()
            self._shares[rank].append(parameter)
            own += [parameter] * (rank == self.rank)
        add = self.optim.add_param_group if hasattr(self, "optim") else self._own_groups.append
        add(_options(param_group) | {"params": own})

    @staticmethod
    def _copy_options(source: Optimizer, target: Optimizer) -> None:
        for given, group in zip(source.param_groups, target.param_groups, strict=True):
            group.update(_options(given))

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        self._copy_options(self, self.optim)
        loss = self.optim.step(**kwargs) if closure is None else self.optim.step(closure, **kwargs)
        self._copy_options(self.optim, self)
        for rank, share in enumerate(self._shares):
            broadcast_all(share, self.process_group, rank)
        return loss

    def _own_numbers(self) -> list[int]:
        """For each parameter of `optim`, its place among all."""
        numbers = {id(each): number for number, each in enumerate(self._all_parameters())}
        return [numbers[id(each)] for group in self.optim.param_groups for each in group["params"]]

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Copy the whole state to the CPU of the group's rank `to`, for `state_dict`. All ranks must call it."""
        numbers = self._own_numbers()
        own = {numbers[place]: state for place, state in self.optim.state_dict()["state"].items()}
        parts: Any = [None] * self.world_size if self.rank == to else None
        gather_object(map_tensors(lambda each: each.cpu(), own), parts, group=self.process_group, group_dst=to)
        self._consolidated = parts and dict(sorted(itertools.chain.from_iterable(part.items() for part in parts)))

    def state_dict(self) -> dict[str, Any]:
        """As a plain optimizer's, with the state as it was at the last `consolidate_state_dict`."""
        if self._consolidated is None:
            raise RuntimeError(
                f"The optimizer's state has not been consolidated on this rank. "
                f"Call consolidate_state_dict(to={self.rank}) on all ranks first."
            )
        return super().state_dict() | {"state": dict(self._consolidated)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Each rank takes its share of the whole state, which may come from any number of ranks."""
        super().load_state_dict(state_dict | {"state": {}})
        saved = [number for group in state_dict["param_groups"] for number in group["params"]]
        keys = [saved[number] for number in self._own_numbers()]
        state = {place: state_dict["state"][key] for place, key in enumerate(keys) if key in state_dict["state"]}
        self._copy_options(self, self.optim)
        self.optim.load_state_dict(self.optim.state_dict() | {"state": state})
