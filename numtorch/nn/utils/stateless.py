"""Calling a module with other tensors than its own."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from numtorch.core import Tensor
from numtorch.nn.modules.module import Module
from numtorch.nn.utils.parametrize import is_parametrized

__all__ = ["functional_call"]


def _with_ties(own: dict[str, Tensor], given: dict[str, Tensor]) -> dict[str, Tensor]:
    """A value for one name of a tied tensor serves for all its names."""
    chosen: dict[int, str] = {}
    for path in given:
        if path in own and given[first := chosen.setdefault(id(own[path]), path)] is not given[path]:
            raise ValueError(
                f"functional_call(): {first!r} and {path!r} are tied; give one value, or tie_weights=False"
            )
    return given | {path: given[chosen[id(tensor)]] for path, tensor in own.items() if id(tensor) in chosen}


def _swap(root: Module, path: str, value: Tensor) -> tuple[str, dict[str, Any], str, bool, Any]:
    """Returns the path, the table and name that it leads to, whether that was there, and its old value."""
    parent, _, name = path.rpartition(".")
    module = root.get_submodule(parent)
    if is_parametrized(module, name):
        raise ValueError(f"functional_call(): {path!r} is parametrized; give a value for its original")
    table = (
        module._parameters
        if name in module._parameters
        else module._buffers
        if name in module._buffers
        else vars(module)
    )
    was_there, old = name in table, table.get(name)
    for each in (value, old):
        if each is not None and not isinstance(each, Tensor):
            raise TypeError(f"functional_call(): expected a Tensor for {path!r}, got {type(each).__name__}")
    table[name] = value
    return path, table, name, was_there, old


@contextlib.contextmanager
def _reparametrize_module(
    module: Module, parameters_and_buffers: dict[str, Tensor], tie_weights: bool = False, strict: bool = False
) -> Iterator[None]:
    own = dict((*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)))
    values = _with_ties(own, parameters_and_buffers) if tie_weights else dict(parameters_and_buffers)
    if strict and values.keys() != own.keys():
        missing, unexpected = sorted(own.keys() - values.keys()), sorted(values.keys() - own.keys())
        raise RuntimeError(f"functional_call(): missing keys {missing}, unexpected keys {unexpected}")
    swaps = []
    try:
        for path, value in values.items():
            swaps.append(_swap(module, path, value))
        yield
    finally:
        for path, table, name, was_there, old in reversed(swaps):
            if path in parameters_and_buffers:  # the module may have assigned to it
                parameters_and_buffers[path] = table[name]
            if was_there:
                table[name] = old
            else:
                del table[name]


def functional_call(
    module: Module,
    parameters_and_buffers: dict[str, Tensor],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """`module(*args, **kwargs)`, with these tensors at their dotted paths. If `strict`, they must be all of them."""
    warnings.warn("nn.utils.stateless.functional_call is deprecated in PyTorch", FutureWarning, stacklevel=2)
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    with _reparametrize_module(module, parameters_and_buffers, tie_weights, strict):
        return module(*args, **(kwargs or {}))
