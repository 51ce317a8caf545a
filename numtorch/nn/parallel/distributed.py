"""Data parallelism over processes."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numtorch.core import DeviceLike, as_device
from numtorch.nn.modules.module import Module
from numtorch.nn.parameter import is_lazy

__all__ = ["DistributedDataParallel"]

_FIRST_BUCKET_MB, _BUCKET_MB = 1, 25  # a small first one starts early


class DistributedDataParallel(Module):
    """Each rank holds the whole module and runs a share of the batch. `backward` leaves the mean of their gradients.

    It starts from the first rank's parameters and buffers. With `broadcast_buffers`, each training step does so for the
    buffers again. With `find_unused_parameters` or `static_graph`, some parameters may get no gradient. With
    `gradient_as_bucket_view`, gradients live in the buckets, which saves their memory and a copy.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        *,
        device_mesh: Any = None,
        bucket_cap_mb_list: Sequence[float] | None = None,
        forward_sync_buffers: bool | None = None,
    ) -> None:
        super().__init__()
        what, parameters = "DistributedDataParallel", list(module.parameters())
        if any(map(is_lazy, parameters)):
            raise RuntimeError(f"{what}(): the module has lazy parameters. Call it once first.")
        if not any(each.requires_grad for each in parameters):
            raise RuntimeError(f"{what}(): the module has no parameter that requires grad")
        if device_ids and (len(device_ids) > 1 or {each.device for each in parameters} != {_gpu(device_ids[0])}):
            devices = sorted({str(each.device) for each in parameters})
            raise ValueError(f"{what}(): device_ids must be None, or name the one GPU that the module is on: {devices}")
        if device_mesh is not None and process_group is not None:
            raise RuntimeError(f"{what}(): give either process_group or device_mesh, not both")
        self.module, self.dim, self.device = module, dim, parameters[0].device
        self.device_type, self.device_ids = self.device.type, [self.device.index] if device_ids else None
        self.output_device = output_device if output_device is not None or not device_ids else self.device.index
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.gradient_as_bucket_view = gradient_as_bucket_view
        syncs_buffers = broadcast_buffers if forward_sync_buffers is None else forward_sync_buffers
        self.broadcast_buffers = syncs_buffers is not False
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        sizes = bucket_cap_mb_list or ([_FIRST_BUCKET_MB, _BUCKET_MB] if bucket_cap_mb is None else [bucket_cap_mb])
        self._bucket_bytes = [int(size * 2**20) for size in sizes]
        self._connect(process_group if device_mesh is None else device_mesh.get_group())
        if init_sync:
            self._replica.start_alike(with_buffers=broadcast_buffers is not False)

    def _connect(self, group: Any) -> None:
        replica = importlib.import_module("numtorch.distributed._data_parallel").Replica
        finds_unused = self.find_unused_parameters or self.static_graph
        self._replica = replica(self.module, group, self._bucket_bytes, finds_unused, self.gradient_as_bucket_view)
        self.process_group = self._replica.group

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        inputs, kwargs = self._replica.before_forward(self, inputs, kwargs)
        return self._replica.after_forward(self, self.module(*inputs, **kwargs))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients from forward passes in the block add up on each rank. The next one after it averages them all."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def register_comm_hook(self, state: Any, hook: Callable[[Any, Any], Any]) -> None:
        """Replace the averaging by `hook(state, bucket)`, which returns the future of the bucket's new buffer."""
        if not callable(hook):
            raise TypeError(f"register_comm_hook(): the hook must be callable, not {type(hook).__name__}")
        self._replica.set_hook(functools.partial(hook, state))

    @property
    def reducer(self) -> Any:
        return self._replica._reducer

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        """The settings, the sizes, and what the backward passes so far have shown."""
        options = "broadcast_buffers", "find_unused_parameters", "gradient_as_bucket_view", "static_graph"
        return self._replica.logging_data() | {name: int(getattr(self, name)) for name in options}

    @staticmethod
    def _set_params_and_buffers_to_ignore_for_model(module: Module, params_and_buffers_to_ignore: Any) -> None:
        """Before the module is wrapped, name those that each rank keeps to itself."""
        module._ddp_params_and_buffers_to_ignore = params_and_buffers_to_ignore

    def __getstate__(self) -> dict[str, Any]:
        """A copy uses the default group, and has no communication hook."""
        if not self._replica.is_in_default_group():
            raise RuntimeError("DistributedDataParallel can be pickled or copied only with the default process group")
        state = super().__getstate__()
        return {name: each for name, each in state.items() if name not in ("_replica", "process_group")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._connect(None)


def _gpu(device: DeviceLike) -> Any:
    return as_device(device) if isinstance(device, int) or str(device) != "cpu" else None
