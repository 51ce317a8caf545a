"""Calling a module on other tensors than its own. numtorch lacks the function transforms of PyTorch's `func`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numtorch.aten.shape.cat import stack
from numtorch.core import Tensor
from numtorch.errors import explain_missing_names
from numtorch.nn.modules.module import Module
from numtorch.nn.utils import stateless

__all__ = ["functional_call", "stack_module_state"]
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


explain_missing_names(__name__)
