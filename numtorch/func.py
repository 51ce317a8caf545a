"""Function transforms, and the calling of a module on other tensors than its own, which makes it a function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numtorch._functorch.eager_transforms import (
    functionalize,
    grad,
    grad_and_value,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    linearize,
    vjp,
)
from numtorch._functorch.vmap import vmap
from numtorch.aten.shape.cat import stack
from numtorch.core import Tensor
from numtorch.core.levels import LevelTensor, innermost
from numtorch.errors import explain_missing_names
from numtorch.nn.modules.batchnorm import _BatchNorm
from numtorch.nn.modules.module import Module
from numtorch.nn.utils import stateless

__all__ = [
    "debug_unwrap", "functional_call", "functionalize", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev",
    "jvp", "linearize", "replace_all_batch_norm_modules_", "stack_module_state", "vjp", "vmap",
]  # fmt: skip
State = Mapping[str, Tensor]


def functional_call(
    module: Module, parameter_and_buffer_dicts: State | Sequence[State], args: Any = None, kwargs: Any = None, *,
    tie_weights: bool = True, strict: bool = False,
) -> Any:  # fmt: skip
    """Call the module with these tensors in the places of its parameters and buffers."""
    given = parameter_and_buffer_dicts
    parts = [given] if isinstance(given, Mapping) else given
    merged = {name: tensor for part in parts for name, tensor in part.items()}
    if len(merged) != sum(map(len, parts)):
        raise ValueError("functional_call(): a name stands in more than one of the dicts")
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    with stateless._reparametrize_module(module, merged, tie_weights, strict):
        return module(*args, **(kwargs or {}))


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters, as new leaves, and the buffers of like modules, each stacked along a new first dimension."""
    if len({(type(each), each.training) for each in models}) != 1:
        raise RuntimeError("stack_module_state(): expected some modules of one class, in one mode")

    def stacked(members: list[dict[str, Any]]) -> dict[str, Tensor]:
        return {
            name: stack([each[name].detach() for each in members]).requires_grad_(first.requires_grad)
            for name, first in members[0].items()
        }

    parameters, buffers = [dict(x.named_parameters()) for x in models], [dict(x.named_buffers()) for x in models]
    return stacked(parameters), stacked(buffers)


def replace_all_batch_norm_modules_(root: Module) -> Module:
    """Have each batch norm use its input's statistics and keep none, since `vmap` cannot update those."""
    for module in root.modules():
        if isinstance(module, _BatchNorm) and module.track_running_stats:
            module.running_mean = module.running_var = module.num_batches_tracked = None
            module.track_running_stats = False
    return root


def debug_unwrap(tensor: Tensor, *, recurse: bool = True) -> Tensor:
    """What a transform's tensor holds, for looking at. A batch's dimension comes first."""
    return innermost(tensor) if recurse or not isinstance(tensor, LevelTensor) else tensor._value


explain_missing_names(__name__)
