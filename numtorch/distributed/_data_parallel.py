"""What `DistributedDataParallel` does around its module. A compiler leaves these calls out of its graphs."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from numtorch.autograd import engine, is_grad_enabled
from numtorch.autograd.node import next_sequence_number
from numtorch.core import Tensor
from numtorch.core.pytree import map_tensors
from numtorch.distributed import _world
from numtorch.distributed._reducer import Hook, Reducer
from numtorch.distributed._replicas import broadcast_all, require_alike
from numtorch.distributed._trees import results_in
from numtorch.nn.modules.module import Module


class Replica:
    def __init__(
        self, module: Module, group: Any, limits: Sequence[int], finds_unused: bool, grads_are_views: bool
    ) -> None:
        self.group, self._module = _world.own_group("DistributedDataParallel", group), module
        self._ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        self._reducer, self._has_hook = (
            Reducer(self._trained(), self.group, limits, finds_unused, grads_are_views),
            False,
        )
        self._has_buffers = any(True for _ in module.buffers())
        self._start = 0  # the sequence number at which the latest forward pass began

    def _own(self, named: Any) -> list[tuple[str, Tensor]]:
        return [(name, each) for name, each in named if name not in self._ignored]

    def _trained(self) -> dict[Tensor, str]:
        named = self._own(self._module.named_parameters())
        return {each: name for name, each in named if each.requires_grad and each.is_leaf}

    def is_in_default_group(self) -> bool:
        return self.group is _world.GroupMember.WORLD

    def start_alike(self, with_buffers: bool) -> None:
        named = self._own([*self._module.named_parameters(), *(self._module.named_buffers() if with_buffers else ())])
        require_alike("DistributedDataParallel", named, self.group)
        broadcast_all([each for _, each in named], self.group)

    def logging_data(self) -> dict[str, Any]:
        reducer = self._reducer
        return {
            "world_size": self.group.size(),
            "rank": self.group.rank(),
            "backend_name": str(self.group.name()),
            "module_name": type(self._module).__name__,
            "num_parameter_tensors": len(reducer.parameters),
            "total_parameter_size_bytes": sum(each.nbytes for each in reducer.parameters),
            "bucket_sizes": ", ".join(str(sum(each.nbytes for each in run)) for run in reducer.runs),
            "iteration": reducer.iterations,
            # A static graph saves nothing here, but it is true that the same parameters were used in each step.
            "can_set_static_graph": int(reducer.is_static and reducer.iterations > 1),
        }

    def set_hook(self, hook: Hook) -> None:
        if self._has_hook:
            raise RuntimeError("register_comm_hook(): there is a hook already")
        self._reducer.hook, self._has_hook = hook, True

    def before_forward(self, wrapper: Any, inputs: Any, kwargs: Any) -> tuple[Any, Any]:
        self._start = next_sequence_number()
        if is_grad_enabled() and not engine.is_running():
            self._reducer.include(self._trained())
        if self._has_buffers and wrapper.broadcast_buffers and wrapper.require_forward_param_sync:
            broadcast_all([each for _, each in self._own(self._module.named_buffers())], self.group)
        if wrapper.device_ids:
            return map_tensors(lambda each: each.to(wrapper.device), (inputs, kwargs))
        return inputs, kwargs

    def after_forward(self, wrapper: Any, output: Any) -> Any:
        reducer = self._reducer
        wrapper.require_forward_param_sync = syncs = is_grad_enabled() and wrapper.require_backward_grad_sync
        if syncs:
            reducer.is_armed = True
            reducer.synced_spans.extend((self._start, next_sequence_number()))
            reducer.syncs_now = functools.partial(_syncs, weakref.ref(wrapper))
            hook = functools.partial(_on_gradient, weakref.ref(reducer))
            for each in results_in(output):
                each.register_hook(hook)
        return output


def _syncs(wrapper: Any) -> bool:
    return getattr(wrapper(), "require_backward_grad_sync", True)


def _on_gradient(reducer: Any, gradient: Tensor) -> None:
    if (running := reducer()) is not None:
        running.enter_results(running.syncs_now())
