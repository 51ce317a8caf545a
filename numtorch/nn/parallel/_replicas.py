"""Copies of a module on other GPUs, and calling them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from numtorch.core import Tensor
from numtorch.core.device import DeviceLike, as_device, cuda_backend
from numtorch.nn.modules.module import Module


def _replica(network: Module, device: DeviceLike, detach: bool) -> Module:
    @functools.cache  # so that ties hold
    def moved(tensor: Tensor) -> Tensor:
        return (tensor.detach() if detach else tensor).to(device)

    copies = {module: object.__new__(type(module)) for module in network.modules()}
    for module, copy in copies.items():
        vars(copy).update(vars(module))
        copy._init_members()
        copy._non_persistent_buffers_set = set(module._non_persistent_buffers_set)
        for registry, convert in (("_parameters", moved), ("_buffers", moved), ("_modules", copies.__getitem__)):
            members = vars(module)[registry].items()
            vars(copy)[registry].update({name: None if each is None else convert(each) for name, each in members})
    return copies[network]


def replicate(network: Module, devices: Sequence[DeviceLike], detach: bool = False) -> list[Module]:
    """A copy on each device. Gradients flow back to `network`, and the copy on its own device shares its tensors."""
    return [_replica(network, device, detach) for device in devices]


@contextlib.contextmanager
def _current(device: DeviceLike | None) -> Iterator[None]:
    if device is None or as_device(device).type != "cuda":
        yield
        return
    here = cuda_backend().gpu.local.here
    outer, here.device = here.device, as_device(device).index
    try:
        yield
    finally:
        here.device = outer


def parallel_apply(
    modules: Sequence[Module],
    inputs: Sequence[Any],
    kwargs_tup: Sequence[dict[str, Any]] | None = None,
    devices: Sequence[DeviceLike | None] | None = None,
) -> list[Any]:
    """Call each module with its GPU as the current one; by default, that of its first tensor argument.

    The calls take turns on this thread. The GPUs work at the same time, because a launch does not wait.
    """
    results = []
    calls = zip(modules, inputs, kwargs_tup or [{}] * len(modules), devices or [None] * len(modules), strict=True)
    for module, given, kwargs, device in calls:
        args = given if isinstance(given, tuple | list) else (given,)
        if device is None:
            device = next((each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        with _current(device):
            results.append(module(*args, **kwargs))
    return results
