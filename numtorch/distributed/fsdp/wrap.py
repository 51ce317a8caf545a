"""Policies that say which submodules `FullyShardedDataParallel` shards on their own.

One is called as `policy(module, recurse, nonwrapped_numel)`: with `recurse` to ask whether to look inside the module,
and without it whether to shard the module.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from numtorch.nn import Module, ModuleDict, ModuleList, MultiheadAttention

__all__ = [
    "CustomPolicy", "ModuleWrapPolicy", "always_wrap_policy", "lambda_auto_wrap_policy", "size_based_auto_wrap_policy",
    "transformer_auto_wrap_policy", "enable_wrap", "wrap",
]  # fmt: skip

_wrappers: list[Callable[..., Module]] = []


@contextlib.contextmanager
def enable_wrap(*, wrapper_cls: Callable[..., Module], **wrapper_kwargs: Any) -> Iterator[None]:
    """In the block, `wrap(module)` is `wrapper_cls(module, **wrapper_kwargs)`."""
    _wrappers.append(functools.partial(wrapper_cls, **wrapper_kwargs))
    try:
        yield
    finally:
        _wrappers.pop()


def wrap(module: Module, **wrap_overrides: Any) -> Module:
    """Outside `enable_wrap`, the module stays as it is."""
    return _wrappers[-1](module, **wrap_overrides) if _wrappers else module


def always_wrap_policy(*args: Any, **kwargs: Any) -> bool:
    return True


def lambda_auto_wrap_policy(
    module: Module, recurse: bool, nonwrapped_numel: int, lambda_fn: Callable[[Module], Any]
) -> bool:
    return recurse or bool(lambda_fn(module))


def transformer_auto_wrap_policy(
    module: Module, recurse: bool, nonwrapped_numel: int, transformer_layer_cls: Iterable[type]
) -> bool:
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: Module,
    recurse: bool,
    nonwrapped_numel: int,
    min_num_params: int = 10**8,
    force_leaf_modules: Iterable[type] | None = None,
    exclude_wrap_modules: Iterable[type] | None = None,
) -> bool:
    """By default it keeps out of attention, which uses its output layer's parameters without calling that."""
    leaves = (MultiheadAttention,) if force_leaf_modules is None else tuple(force_leaf_modules)
    excluded = (ModuleList, ModuleDict) if exclude_wrap_modules is None else tuple(exclude_wrap_modules)
    return nonwrapped_numel >= min_num_params and not isinstance(module, leaves if recurse else excluded)


class CustomPolicy:
    """Shards the modules for which the function returns True."""

    def __init__(self, lambda_fn: Callable[[Module], bool]) -> None:
        self._is_chosen = lambda_fn

    def __call__(self, module: Module, recurse: bool, **_: Any) -> bool:
        if not isinstance(choice := recurse or self._is_chosen(module), bool):
            raise NotImplementedError(f"numtorch's CustomPolicy takes only bools from its function, got {choice!r}")
        return choice


class ModuleWrapPolicy(CustomPolicy):
    """Shards the modules of these classes."""

    def __init__(self, module_classes: Iterable[type]) -> None:
        classes = tuple(module_classes)
        super().__init__(lambda module: isinstance(module, classes))
