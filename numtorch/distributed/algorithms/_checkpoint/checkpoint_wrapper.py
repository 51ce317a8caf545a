"""Wrappers that recompute or offload a module's activations, and leave the keys of its state as they were."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any

from numtorch.autograd.graph import save_on_cpu
from numtorch.distributed.utils import _replace_by_prefix
from numtorch.nn.modules.module import Module
from numtorch.utils.checkpoint import checkpoint

_CHECKPOINT_WRAPPED_MODULE = "_checkpoint_wrapped_module"
_CHECKPOINT_PREFIX = f"{_CHECKPOINT_WRAPPED_MODULE}."


class CheckpointImpl(enum.Enum):
    REENTRANT, NO_REENTRANT = 1, 2


def _hide_wrapper(module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _replace_by_prefix(state, prefix + _CHECKPOINT_PREFIX, prefix)


def _show_wrapper(module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _replace_by_prefix(state, prefix, prefix + _CHECKPOINT_PREFIX)


class ActivationWrapper(Module):
    def __init__(self, mod: Module) -> None:
        super().__init__()
        self._checkpoint_wrapped_module = mod
        self.register_state_dict_post_hook(_hide_wrapper)
        self.register_load_state_dict_pre_hook(_show_wrapper)

    def __getattr__(self, name: str) -> Any:
        if (wrapped := vars(self).get("_modules", {}).get(_CHECKPOINT_WRAPPED_MODULE)) is None:
            raise AttributeError(name)
        return wrapped if name == _CHECKPOINT_WRAPPED_MODULE else getattr(wrapped, name)

    def __getitem__(self, key: Any) -> Any:
        return self._checkpoint_wrapped_module[key]  # type: ignore[index]

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        for name, parameter in super().named_parameters(*args, **kwargs):
            yield name.replace(_CHECKPOINT_PREFIX, ""), parameter


class OffloadWrapper(ActivationWrapper):
    """Keeps the activations on the CPU."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with save_on_cpu(pin_memory=True):
            return self._checkpoint_wrapped_module(*args, **kwargs)


class CheckpointWrapper(ActivationWrapper):
    """Calls its module through `checkpoint_fn`, by default `utils.checkpoint.checkpoint`."""

    def __init__(
        self,
        mod: Module,
        checkpoint_impl: CheckpointImpl = CheckpointImpl.NO_REENTRANT,
        checkpoint_fn: Callable[..., Any] | None = None,
        **checkpoint_fn_kwargs: Any,
    ) -> None:
        super().__init__(mod)
        self.checkpoint_impl = checkpoint_impl
        own = functools.partial(checkpoint, use_reentrant=checkpoint_impl is CheckpointImpl.REENTRANT)
        self.checkpoint_fn = functools.partial(checkpoint_fn or own, **checkpoint_fn_kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module, count = self._checkpoint_wrapped_module, len(args)
        if self.checkpoint_impl is not CheckpointImpl.REENTRANT or not kwargs:
            return self.checkpoint_fn(module, *args, **kwargs)

        def by_position(*values: Any) -> Any:
            return module(*values[:count], **dict(zip(kwargs, values[count:], strict=True)))

        return self.checkpoint_fn(by_position, *args, *kwargs.values())


offload_wrapper, checkpoint_wrapper = OffloadWrapper, CheckpointWrapper


def apply_activation_checkpointing(
    model: Module,
    checkpoint_wrapper_fn: Callable[[Module], Module] = checkpoint_wrapper,
    check_fn: Callable[[Module], bool] = lambda _: True,
    auto_wrap_policy: Callable[..., bool] | None = None,
) -> None:
    """Wrap, in place, the submodules that `check_fn` chooses, or else a policy of `fsdp.wrap`."""
    policy = auto_wrap_policy or (lambda module, recurse, nonwrapped_numel: recurse or check_fn(module))

    def visit(module: Module) -> tuple[bool, int]:
        """Whether to wrap it, and how many of its elements are then inside wrappers."""
        count, wrapped = sum(each.numel() for each in module.parameters()), 0
        if not policy(module=module, recurse=True, nonwrapped_numel=count):
            return False, 0
        for name, child in list(module.named_children()):
            is_chosen, inside = visit(child)
            wrapped += inside
            if is_chosen:
                setattr(module, name, checkpoint_wrapper_fn(child))
        is_chosen = module is not model and policy(module=module, recurse=False, nonwrapped_numel=count - wrapped)
        return is_chosen, count if is_chosen else wrapped

    visit(model)
