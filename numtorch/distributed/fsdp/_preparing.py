"""What `FullyShardedDataParallel` does to a module before it shards it, and with which ranks."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from numtorch import cuda
from numtorch.core import CPU, Device, DeviceLike, Tensor, as_device
from numtorch.distributed import _world
from numtorch.distributed._replicas import broadcast_all
from numtorch.distributed.device_mesh import DeviceMesh, init_device_mesh
from numtorch.distributed.fsdp._policies import ShardingStrategy
from numtorch.distributed.fsdp._unit import UNIT
from numtorch.distributed.tensor._dtensor import DTensor
from numtorch.nn.modules.batchnorm import _BatchNorm
from numtorch.nn.modules.module import Module

_NAME, _WRAPPED = "FullyShardedDataParallel", "_fsdp_wrapped_module"
_HYBRID = ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2


def mesh_for(strategy: ShardingStrategy, group: Any, device: Device) -> DeviceMesh:
    if strategy not in (*_HYBRID, ShardingStrategy.NO_SHARD):
        return DeviceMesh.from_group(_world.own_group(_NAME, group), device.type)
    if group is not None:
        raise NotImplementedError(f"{_NAME}(): with {strategy}, give a 2-D device_mesh, not a process_group")
    size = _world.get_world_size()
    width = 1 if strategy is ShardingStrategy.NO_SHARD else int(os.environ.get("LOCAL_WORLD_SIZE", size))
    return init_device_mesh(device.type, (size // width, width))


def chosen_by_policy(module: Module, policy: Callable[..., bool], skipped: set[Module]) -> tuple[list[Module], int]:
    """Those inside it that the policy shards, the inner ones first, and how many elements they leave to it."""
    found, left = list[Module](), sum(each.numel() for each in module.parameters(recurse=False))
    for child in module.children():
        if child in skipped or any(UNIT in vars(each) for each in (child, child._modules.get(_WRAPPED, child))):
            continue
        skipped.add(child)  # it may be a child of another too
        inside, count = list[Module](), sum(each.numel() for each in child.parameters())
        if policy(module=child, recurse=True, nonwrapped_numel=count):
            inside, count = chosen_by_policy(child, policy, skipped)
        has_forward = type(child).forward is not Module.forward
        is_chosen = has_forward and policy(module=child, recurse=False, nonwrapped_numel=count)
        found, left = [*found, *inside, *[child] * is_chosen], left + count * (not is_chosen)
    return found, left


def _plain_tensors(module: Module) -> list[Tensor]:
    return [each for each in (*module.parameters(), *module.buffers()) if not isinstance(each, DTensor)]


def materialise(module: Module, device: Device, initialise: Callable[[Module], None] | None) -> None:
    for each in module.modules():
        if any(tensor.is_meta for tensor in (*each.parameters(recurse=False), *each.buffers(recurse=False))):
            if initialise is None:
                each.to_empty(device=device, recurse=False).reset_parameters()
            else:
                initialise(each)


def device_for(module: Module, device_id: DeviceLike | None, mesh: DeviceMesh | None) -> Device:
    if device_id is not None:
        return as_device(device_id) if str(device_id) != "cuda" else as_device(cuda.current_device())
    if gpu := next((each.device for each in module.parameters() if each.is_cuda), None):
        return gpu
    is_on_gpus = mesh.device_type == "cuda" if mesh else _world.own_group(_NAME, None)._own_device() is not CPU
    return as_device(cuda.current_device()) if is_on_gpus else CPU


def take_first_ranks(module: Module, mesh: DeviceMesh, device: Device, ignored: set[Tensor]) -> None:
    tensors = [each for each in _plain_tensors(module) if each not in ignored]
    for each in tensors:
        each.data = each.to(device)
    for group in mesh.get_all_groups():
        broadcast_all(tensors, group)


def keep_batch_norms_precise(module: Any) -> None:
    """As their statistics need."""
    unit = module._fsdp_unit
    unit.full_precision = {
        number for number, places in enumerate(unit.places) if isinstance(places[0][0](), _BatchNorm)
    }
