"""Tensors whose rows are spread over ranks, as FSDP's parameters, gradients and optimizer state are."""

from numtorch.distributed.device_mesh import DeviceMesh, init_device_mesh
from numtorch.distributed.tensor._dtensor import DTensor, distribute_tensor
from numtorch.distributed.tensor.placement_types import Partial, Placement, Replicate, Shard

__all__ = [
    "DTensor",
    "DeviceMesh",
    "Partial",
    "Placement",
    "Replicate",
    "Shard",
    "distribute_tensor",
    "init_device_mesh",
]
