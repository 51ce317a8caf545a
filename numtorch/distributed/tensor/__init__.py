"""Tensors whose rows are spread over ranks, as FSDP's parameters, gradients and optimizer state are."""

from numtorch.distributed.device_mesh import DeviceMesh, init_device_mesh
from numtorch.distributed.tensor._dtensor import DTensor, distribute_tensor
from numtorch.distributed.tensor._factories import distribute_module, empty, full, ones, rand, randn, zeros
from numtorch.distributed.tensor.placement_types import Partial, Placement, Replicate, Shard

__all__ = [
    "DTensor",
    "DeviceMesh",
    "Partial",
    "Placement",
    "Replicate",
    "Shard",
    "distribute_module",
    "distribute_tensor",
    "empty",
    "full",
    "init_device_mesh",
    "ones",
    "rand",
    "randn",
    "zeros",
]
