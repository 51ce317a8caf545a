"""Splitting each batch among the GPUs of one process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numtorch.core.device import Device, DeviceLike, as_device, gpu_count
from numtorch.nn.modules.module import Module
from numtorch.nn.parallel import _replicas, scatter_gather

__all__ = ["DataParallel", "data_parallel"]


def _gpu_number(device: DeviceLike) -> int:
    if (index := as_device(device).index) is None:
        raise ValueError(f"DataParallel(): expected a GPU, got {device}")
    return index


class DataParallel(Module):
    """Runs a copy of `module` on each GPU, with a chunk of each tensor argument along `dim`, and joins the results.

    The module must be on the first of `device_ids`, by default all GPUs. Of the changes that `forward` makes, only
    those in place on that GPU last: a batch norm's statistics are of the first chunk. With no GPU, it is only called.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        self.module, self.device_ids = module, list[int]()
        if not gpu_count():
            return
        self.device_ids = [*map(_gpu_number, range(gpu_count()) if device_ids is None else device_ids)]
        if not self.device_ids:
            raise RuntimeError("DataParallel(): device_ids is empty")
        self.dim, self.src_device_obj = dim, Device("cuda", self.device_ids[0])
        self.output_device = self.device_ids[0] if output_device is None else _gpu_number(output_device)
        if len(self.device_ids) == 1:
            module.to(self.src_device_obj)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self.device_ids:
            return self.module(*inputs, **kwargs)
        for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
            if tensor.device != self.src_device_obj:
                raise RuntimeError(
                    f"DataParallel: the module must be on {self.src_device_obj}, but {name!r} is on {tensor.device}"
                )
        parts, named = self.scatter(inputs, kwargs, self.device_ids if inputs or kwargs else self.device_ids[:1])
        if len(self.device_ids) == 1:
            return self.module(*parts[0], **named[0])
        replicas = self.replicate(self.module, self.device_ids[: len(parts)])
        return self.gather(self.parallel_apply(replicas, parts, named), self.output_device)

    # The four steps, for subclasses to override.

    def scatter(self, inputs: Sequence[Any], kwargs: dict[str, Any] | None, device_ids: Sequence[DeviceLike]) -> Any:
        return scatter_gather.scatter_kwargs(inputs, kwargs, device_ids, self.dim)

    def replicate(self, module: Module, device_ids: Sequence[DeviceLike]) -> list[Module]:
        return _replicas.replicate(module, device_ids)

    def parallel_apply(self, replicas: Sequence[Module], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        return _replicas.parallel_apply(replicas, inputs, kwargs, self.device_ids[: len(replicas)])

    def gather(self, outputs: Sequence[Any], output_device: DeviceLike) -> Any:
        return scatter_gather.gather(outputs, output_device, self.dim)


def data_parallel(
    module: Module,
    inputs: Any,
    device_ids: Sequence[DeviceLike] | None = None,
    output_device: DeviceLike | None = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    """One call of a `DataParallel`."""
    args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    return DataParallel(module, device_ids, output_device, dim)(*args, **(module_kwargs or {}))
