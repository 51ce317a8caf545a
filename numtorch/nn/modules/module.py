"""The base class of all layers and models."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Self

from numtorch import dtypes
from numtorch.autograd import no_grad
from numtorch.autograd.hooks import RemovableHandle
from numtorch.autograd.tensor_methods import clear_gradients
from numtorch.core.device import DeviceLike
from numtorch.core.formats import MemoryFormat
from numtorch.core.tensor import Tensor
from numtorch.nn.modules._state import EXTRA_STATE, IncompatibleKeys, Stateful
from numtorch.ops.copying import parse_to
from numtorch.ops.creation import empty_like

_EXTRA_STATE_KEY_SUFFIX, _IncompatibleKeys = EXTRA_STATE, IncompatibleKeys  # the names that other packages import

Hook = Callable[..., Any]


class _HookHandle(RemovableHandle):
    """Also removes the hook's options, which are kept as PyTorch keeps them: in a dict each, by the hook's id."""

    def __init__(self, hooks: OrderedDict[int, Hook], hook: Hook, prepend: bool, *options: tuple[Any, bool]) -> None:
        super().__init__(hooks, hook)
        hooks.move_to_end(self.id, last=not prepend)
        self._options = [option for option, is_on in options if is_on]
        for option in self._options:
            option[self.id] = True

    def remove(self) -> None:
        super().remove()
        for option in self._options:
            option.pop(self.id, None)


class Module(Stateful):
    """Subclass this, assign parameters and other modules as attributes, and define `forward`."""

    training: bool
    call_super_init = False  # whether `__init__` goes on to the next base class
    _forward_pre_hooks: OrderedDict[int, Hook]
    _forward_hooks: OrderedDict[int, Hook]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if (args or kwargs) and not self.call_super_init:
            raise TypeError(f"{type(self).__name__}.__init__() passed arguments to Module.__init__(), which takes none")
        self._init_members()
        vars(self).update(
            training=True,
            _forward_pre_hooks=OrderedDict(),
            _forward_pre_hooks_with_kwargs={},
            _forward_hooks=OrderedDict(),
            _forward_hooks_with_kwargs={},
            _forward_hooks_always_called={},
        )
        if self.call_super_init:
            super().__init__(*args, **kwargs)

    def _forward_unimplemented(self, *args: Any, **kwargs: Any) -> Any:
        """The computation. Call the module, not this, so that its hooks run."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward()")

    forward: Callable[..., Any] = _forward_unimplemented

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._forward_hooks or self._forward_pre_hooks:
            return self._call_with_hooks(args, kwargs)
        return self.forward(*args, **kwargs)

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output, called = None, set()

        def call_forward_hook(key: int, hook: Hook) -> Any:
            called.add(key)
            inputs = (args, kwargs) if key in self._forward_hooks_with_kwargs else (args,)
            replacement = hook(self, *inputs, output)
            return output if replacement is None else replacement

        try:
            for key, hook in list(self._forward_pre_hooks.items()):
                if key not in self._forward_pre_hooks_with_kwargs:
                    if (changed := hook(self, args)) is not None:
                        args = changed if isinstance(changed, tuple) else (changed,)
                elif (changed := hook(self, args, kwargs)) is not None:
                    if not isinstance(changed, tuple) or len(changed) != 2:
                        raise RuntimeError(f"a pre-hook with_kwargs must return None or (args, kwargs), got {changed}")
                    args, kwargs = changed
            output = self.forward(*args, **kwargs)
            for key, hook in list(self._forward_hooks.items()):
                output = call_forward_hook(key, hook)
        except Exception as error:
            for key, hook in list(self._forward_hooks.items()):
                if key in self._forward_hooks_always_called and key not in called:
                    try:
                        output = call_forward_hook(key, hook)
                    except Exception as later:
                        error.add_note(f"A forward hook with always_call=True then raised {later!r}")
            raise
        return output

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`. It may return other arguments.

        `with_kwargs`, it is `hook(module, args, kwargs)`, and may return the pair.
        """
        return _HookHandle(self._forward_pre_hooks, hook, prepend, (self._forward_pre_hooks_with_kwargs, with_kwargs))

    def register_forward_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`. It may return another output.

        `with_kwargs`, it is `hook(module, args, kwargs, output)`. With `always_call`, it runs after an exception too.
        """
        options = (self._forward_hooks_with_kwargs, with_kwargs), (self._forward_hooks_always_called, always_call)
        return _HookHandle(self._forward_hooks, hook, prepend, *options)

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and in every module below. Layers such as Dropout read it."""
        if not isinstance(mode, bool):
            raise ValueError(f"train(): mode must be a bool, not {type(mode).__name__}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient, or fill it with zeros."""
        clear_gradients(self.parameters(), set_to_none)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert every tensor. Parameters stay the same objects, so ties and optimizers still hold."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        with no_grad():
            for parameter in self._parameters.values():
                for tensor in () if parameter is None else (parameter, parameter.grad):
                    if tensor is not None:
                        tensor.data = fn(tensor)
        for name, buffer in self._buffers.items():
            if buffer is not None:
                self._registry("_buffers", name)[name] = fn(buffer)
        return self

    def to(
        self,
        *args: Any,
        device: DeviceLike | None = None,
        dtype: dtypes.DType | None = None,
        non_blocking: bool = False,
        memory_format: MemoryFormat | None = None,
    ) -> Self:
        """Move and convert in place, with the arguments of `Tensor.to`. Integer tensors keep their dtypes."""
        device, dtype, flags = parse_to(args, device, dtype)
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            raise TypeError(f"Module.to(): expected a floating point or complex dtype, got {dtype}")

        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(
                device=device,
                dtype=dtype if tensor._spec.is_differentiable else None,
                non_blocking=non_blocking or any(flags),
                memory_format=memory_format if tensor.ndim in (4, 5) else None,
            )

        return self._apply(convert)

    def to_empty(self, *, device: DeviceLike | None, recurse: bool = True) -> Self:
        """Move without copying the values: the way off the meta device."""
        return self._apply(lambda tensor: empty_like(tensor, device=device), recurse)

    def cpu(self) -> Self:
        """Move to the CPU."""
        return self._apply(lambda tensor: tensor.cpu())

    def cuda(self, device: DeviceLike | None = None) -> Self:
        """Move to a GPU."""
        return self._apply(lambda tensor: tensor.cuda(device))

    def _cast(self, dtype: dtypes.DType) -> Self:
        return self._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def float(self) -> Self:
        """Convert the floating point tensors to float32."""
        return self._cast(dtypes.float32)

    def double(self) -> Self:
        """Convert the floating point tensors to float64."""
        return self._cast(dtypes.float64)

    def half(self) -> Self:
        """Convert the floating point tensors to float16."""
        return self._cast(dtypes.float16)

    def bfloat16(self) -> Self:
        """Convert the floating point tensors to bfloat16."""
        return self._cast(dtypes.bfloat16)

    def extra_repr(self) -> str:
        """Override this to show settings in the module's `repr`."""
        return ""

    def _child_reprs(self) -> Iterable[tuple[str, str]]:
        return ((name, repr(child)) for name, child in self._modules.items())

    def __repr__(self) -> str:
        settings = self.extra_repr()
        lines = [settings] * bool(settings) + [f"({name}): {shown}" for name, shown in self._child_reprs()]
        if self._modules or "\n" in settings:
            settings = "".join(f"\n{line}" for line in lines).replace("\n", "\n  ") + "\n"
        return f"{self._get_name()}({settings})"
