"""New tensors that are spread over a mesh, and modules whose weights are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch.aten.define.decorators import FUNCTIONS
from numtorch.core import shapes
from numtorch.distributed.device_mesh import DeviceMesh
from numtorch.distributed.tensor._dtensor import DTensor, distribute_tensor, distributed
from numtorch.distributed.tensor._layout import Sharding
from numtorch.distributed.tensor.placement_types import Replicate
from numtorch.nn import Module, Parameter


def full(size: Any, fill_value: Any, *, device_mesh: DeviceMesh, placements: Any = None, **options: Any) -> DTensor:
    """Each rank makes only its own rows."""
    layout = Sharding(device_mesh, placements or [Replicate()] * device_mesh.ndim, shapes.as_ints(size))
    requires_grad = options.pop("requires_grad", False)
    local = FUNCTIONS["full"](layout.local_shape, fill_value, device=device_mesh.device_type, **options)
    return distributed(local, layout).requires_grad_(requires_grad)


def _factory(name: str, value: float | None) -> Callable[..., DTensor]:
    def make(*size: Any, device_mesh: DeviceMesh, placements: Any = None, **options: Any) -> DTensor:
        size = tuple(size[0]) if len(size) == 1 and isinstance(size[0], list | tuple) else size
        if value is not None:
            return full(size, value, device_mesh=device_mesh, placements=placements, **options)
        return distribute_tensor(FUNCTIONS[name](size, **options), device_mesh, placements)

    make.__name__ = make.__qualname__ = name
    make.__doc__ = "Each rank makes only its own rows." if value is not None else "The first rank's draw of the whole."
    return make


empty, zeros, ones = _factory("empty", 0.0), _factory("zeros", 0.0), _factory("ones", 1.0)
rand, randn = _factory("rand", None), _factory("randn", None)


def distribute_module(
    module: Module, device_mesh: DeviceMesh, partition_fn: Any = None, input_fn: Any = None, output_fn: Any = None
) -> Module:
    """`partition_fn(name, submodule, mesh)` may shard weights. The rest are replicated from the first rank."""
    for path, owner in module.named_modules():
        if partition_fn is not None:
            partition_fn(path, owner, device_mesh)
        for name, each in [*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)]:
            if not isinstance(each, DTensor):
                spread = distribute_tensor(each, device_mesh)
                setattr(owner, name, Parameter(spread, each.requires_grad) if isinstance(each, Parameter) else spread)
    if input_fn is not None:
        module.register_forward_pre_hook(lambda owner, inputs: input_fn(owner, inputs, device_mesh))
    if output_fn is not None:
        module.register_forward_hook(lambda owner, _, outputs: output_fn(owner, outputs, device_mesh))
    return module
