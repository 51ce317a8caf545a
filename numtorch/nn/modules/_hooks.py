"""Calling a module, with the hooks on its forward and backward passes: its own, and those on all modules."""

from __future__ import annotations

import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from numtorch.aten.linalg.matmul import LINEAR_AUTOGRAD
from numtorch.autograd import is_grad_enabled
from numtorch.autograd.function import Function
from numtorch.core import Tensor
from numtorch.nn.modules._handles import Hook, HookHandle, Hooks
from numtorch.nn.modules._state import Stateful

TABLES = (
    "_backward_pre_hooks", "_backward_hooks", "_forward_hooks", "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs",
)  # fmt: skip


class HookTables:
    """What a module has for itself, and `EVERY_MODULE` for all."""

    _backward_pre_hooks: Hooks
    _backward_hooks: Hooks
    _forward_pre_hooks: Hooks
    _forward_hooks: Hooks
    _forward_pre_hooks_with_kwargs: dict[int, bool]
    _forward_hooks_with_kwargs: dict[int, bool]
    _forward_hooks_always_called: dict[int, bool]
    _is_full_backward_hook: bool | None

    def _init_hooks(self) -> None:
        attributes = self._with_mirrors if isinstance(self, Stateful) else vars(self)
        attributes.update({name: OrderedDict() for name in TABLES}, _is_full_backward_hook=None)

    def register_forward_pre_hook(self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False) -> HookHandle:
        """Call `hook(module, args)` before `forward`. It may return other arguments.

        `with_kwargs`, it is `hook(module, args, kwargs)`, and may return the pair.
        """
        return HookHandle(self._forward_pre_hooks, hook, prepend, (self._forward_pre_hooks_with_kwargs, with_kwargs))

    def register_forward_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> HookHandle:
        """Call `hook(module, args, output)` after `forward`. It may return another output.

        `with_kwargs`, it is `hook(module, args, kwargs, output)`. With `always_call`, it runs after an exception too.
        """
        options = (self._forward_hooks_with_kwargs, with_kwargs), (self._forward_hooks_always_called, always_call)
        return HookHandle(self._forward_hooks, hook, prepend, *options)

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> HookHandle:
        """Call `hook(module, grad_output)` before the module's backward pass. It may return other gradients."""
        return HookHandle(self._backward_pre_hooks, hook, prepend)

    def _register_backward_hook(self, hook: Hook, prepend: bool, is_full: bool) -> HookHandle:
        if self._backward_hooks and self._is_full_backward_hook is not is_full:
            raise RuntimeError("backward hooks must all be full ones, or all be of the older kind")
        self._is_full_backward_hook = is_full
        return HookHandle(self._backward_hooks, hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> HookHandle:
        """Call `hook(module, grad_input, grad_output)` after the backward pass. It may return another `grad_input`."""
        return self._register_backward_hook(hook, prepend, True)

    def register_backward_hook(self, hook: Hook) -> HookHandle:
        """The older kind, which is given the gradients of the module's last op and not of the module."""
        return self._register_backward_hook(hook, False, False)


EVERY_MODULE = HookTables()
EVERY_MODULE._init_hooks()
_BEFORE, _AFTER = EVERY_MODULE._forward_pre_hooks, EVERY_MODULE._forward_hooks
_BEFORE_BACKWARD, _AFTER_BACKWARD = EVERY_MODULE._backward_pre_hooks, EVERY_MODULE._backward_hooks


class BackwardHookFunction(Function):
    """One node, through which the gradients of several tensors pass together."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Any:
        ctx.mark_non_differentiable(*[each for each in tensors if not each.requires_grad])
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return gradients


class _Gate:
    """The arguments or the results of a call, behind one node if any of them requires grad."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._count, self._places = len(values), [n for n, each in enumerate(values) if isinstance(each, Tensor)]
        self.is_used = is_grad_enabled() and any(values[place].requires_grad for place in self._places)

    def passed(self, values: Sequence[Any], register: Callable[[Any], Any]) -> tuple[Any, ...]:
        if not self.is_used:
            return tuple(values)
        gated = dict(zip(self._places, BackwardHookFunction.apply(*[values[n] for n in self._places]), strict=True))
        register(next(each.grad_fn for each in gated.values() if each.requires_grad))
        return tuple(gated.get(place, value) for place, value in enumerate(values))

    def through(self, gradients: Sequence[Any], hooks: Sequence[Callable[[Any], Any]]) -> tuple[Any, ...]:
        """The gradients by the places of the values, with None for those that are no tensors, after the hooks."""
        spread = tuple(map(dict(zip(self._places, gradients, strict=False)).get, range(self._count)))
        for hook in hooks:
            if (changed := hook(spread)) is not None:
                if len(changed) != self._count:
                    raise RuntimeError(f"a backward hook returned {len(changed)} gradients for {self._count} values")
                spread = tuple(changed)
        return spread

    def of_tensors(self, spread: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(spread[place] for place in self._places)


class _FullHooks:
    """The full backward hooks of one call."""

    def __init__(self, module: Any, before: list[Hook], after: list[Hook]) -> None:
        self._module, self._before, self._after = module, before, after
        self._grad_output: tuple[Any, ...] | None = None

    def arguments(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._inputs = _Gate(args)
        return self._inputs.passed(args, lambda node: node.register_hook(self._finish))

    def results(self, output: Any) -> Any:
        if not isinstance(output, Tensor | tuple):
            warnings.warn(f"backward hooks need a tensor or a tuple of them, not {type(output).__name__}", stacklevel=4)
            return output
        values = output if isinstance(output, tuple) else (output,)
        self._outputs = _Gate(values)
        gated = self._outputs.passed(values, lambda node: node.register_prehook(self._start))
        return getattr(output, "_make", tuple)(gated) if isinstance(output, tuple) else gated[0]

    def _start(self, gradients: Sequence[Any]) -> tuple[Any, ...]:
        self._grad_output = spread = self._outputs.through(
            gradients, [functools.partial(hook, self._module) for hook in self._before]
        )
        if not self._inputs.is_used and any(each is not None for each in self._finish((), ()) or ()):
            raise RuntimeError("no input of the module requires grad, so its backward hook cannot give one a gradient")
        return self._outputs.of_tensors(spread)

    def _finish(self, gradients: Sequence[Any], _: Any) -> tuple[Any, ...] | None:
        given, self._grad_output = self._grad_output, None
        if given is None:  # a second derivative comes to the inputs without passing the results
            return None
        hooks = [lambda spread, hook=hook: hook(self._module, spread, given) for hook in self._after]
        return self._inputs.of_tensors(self._inputs.through(gradients, hooks))


def _as_for_addmm(hook: Hook, has_bias: bool, gradients: Sequence[Any], grad_output: Any) -> Any:
    """Our node has (input, weight, bias). PyTorch's has (bias, input, weight.T), or the last two."""

    def transposed(weight: Tensor | None) -> Tensor | None:
        return None if weight is None else weight.t()

    input, weight, bias = gradients
    if (changed := hook((bias, input, transposed(weight))[not has_bias :], grad_output)) is None:
        return None
    if len(changed) != 2 + has_bias:
        raise RuntimeError(f"a backward hook returned {len(changed)} gradients for {2 + has_bias} values")
    return changed[-2], transposed(changed[-1]), changed[0] if has_bias else None


def _hook_last_op(module: Any, output: Any, hooks: list[Hook]) -> None:
    while not isinstance(output, Tensor):
        output = next(v for v in output.values() if isinstance(v, Tensor)) if isinstance(output, dict) else output[0]
    if (node := output.grad_fn) is None:
        return
    for hook in hooks:
        bound = functools.partial(hook, module)
        if output.ndim == 2 and isinstance(node, LINEAR_AUTOGRAD._node_class):
            bound = functools.partial(_as_for_addmm, bound, node.name() == "AddmmBackward0")
        node.register_hook(bound)


class Hooked(Stateful, HookTables):
    """The part of `Module` that is called."""

    forward: Callable[..., Any]
    _compiled_call_impl: Callable[..., Any] | None = None  # see `Module.compile`

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._compiled_call_impl is not None:
            return self._compiled_call_impl(*args, **kwargs)
        if (
            self._forward_hooks or self._forward_pre_hooks or self._backward_hooks or self._backward_pre_hooks
            or _BEFORE or _AFTER or _BEFORE_BACKWARD or _AFTER_BACKWARD
        ):  # fmt: skip
            return self._call_with_hooks(args, kwargs)
        return self.forward(*args, **kwargs)

    def _call_impl(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call_with_hooks(args, kwargs)

    def _hooks_in(self, table: str) -> list[tuple[HookTables, int, Hook]]:
        return [(owner, key, hook) for owner in (EVERY_MODULE, self) for key, hook in getattr(owner, table).items()]

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output, called = None, set()

        def call_forward_hook(owner: HookTables, key: int, hook: Hook) -> Any:
            called.add(key)
            inputs = (args, kwargs) if key in owner._forward_hooks_with_kwargs else (args,)
            replacement = hook(self, *inputs, output)
            return output if replacement is None else replacement

        def forward_between_hooks() -> None:
            nonlocal args, kwargs, output
            for owner, key, hook in self._hooks_in("_forward_pre_hooks"):
                if key not in owner._forward_pre_hooks_with_kwargs:
                    if (changed := hook(self, args)) is not None:
                        args = changed if isinstance(changed, tuple) else (changed,)
                elif (changed := hook(self, args, kwargs)) is not None:
                    if not isinstance(changed, tuple) or len(changed) != 2:
                        raise RuntimeError(f"a pre-hook with_kwargs must return None or (args, kwargs), got {changed}")
                    args, kwargs = changed
            args = backward.arguments(args) if backward else args
            output = self.forward(*args, **kwargs)
            for entry in self._hooks_in("_forward_hooks"):
                output = call_forward_hook(*entry)

        before = [hook for _, _, hook in self._hooks_in("_backward_pre_hooks")]
        full, older = (
            [hook for owner, _, hook in self._hooks_in("_backward_hooks") if owner._is_full_backward_hook is is_full]
            for is_full in (True, False)
        )
        backward = _FullHooks(self, before, full) if before or full else None
        if not (self._forward_hooks_always_called or EVERY_MODULE._forward_hooks_always_called):
            forward_between_hooks()  # inside `try`, a compiled graph could not write to buffers
        else:
            try:
                forward_between_hooks()
            except Exception as error:
                for owner, key, hook in self._hooks_in("_forward_hooks"):
                    if key in owner._forward_hooks_always_called and key not in called:
                        try:
                            output = call_forward_hook(owner, key, hook)
                        except Exception as later:
                            error.add_note(f"A forward hook with always_call=True then raised {later!r}")
                raise
        output = backward.results(output) if backward else output
        if older:
            _hook_last_op(self, output, older)
        return output
