"""Tensors of a module that are computed from others whenever they are read.

The module's class is replaced by a subclass with a property for each such tensor. No such class is ever changed, so
the copies of a module may share one.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

from numtorch.autograd import no_grad
from numtorch.core import Tensor
from numtorch.nn.modules.container import ModuleDict, ModuleList
from numtorch.nn.modules.module import Module
from numtorch.nn.parameter import Parameter

__all__ = [
    "cached", "ParametrizationList", "register_parametrization", "is_parametrized", "remove_parametrizations",
    "type_before_parametrizations", "transfer_parametrizations_and_params",
]  # fmt: skip

_cache: dict[Module, Tensor] = {}
_open_caches: list[None] = []


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Within this, each parametrized tensor is computed once."""
    _open_caches.append(None)
    try:
        yield
    finally:
        _open_caches.pop()
        if not _open_caches:
            _cache.clear()


def _require_like(value: Any, model: Tensor, source: str, *, any_shape: bool = False) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{source} must return a Tensor, not {type(value).__name__}")
    if value.dtype is not model.dtype or not (any_shape or value.shape == model.shape):
        found = f"{model.dtype} {list(model.shape)} to {value.dtype} {list(value.shape)}"
        raise ValueError(f"{source} may not change {'the dtype' if any_shape else 'the dtype or shape'}: {found}")


def _register(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


def _of_kind(value: Tensor, model: Tensor) -> Tensor:
    """A new parameter or buffer, as `model` is."""
    return (Parameter(value) if isinstance(model, Parameter) else value.detach()).requires_grad_(model.requires_grad)


def _inverted_if_possible(parametrization: Module, value: Any) -> Any:
    with contextlib.suppress(NotImplementedError):
        return parametrization.right_inverse(value) if hasattr(parametrization, "right_inverse") else value
    return value


class ParametrizationList(ModuleList):
    """The functions that give one tensor, and their input: `original`, or `original0`, `original1` and so on."""

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        if not modules:
            raise ValueError("ParametrizationList(): expected at least one module")
        super().__init__(modules)
        before = original.detach()
        start: Any = original
        with no_grad():
            for parametrization in reversed(modules):
                start = _inverted_if_possible(parametrization, start)
            self.unsafe, self.is_tensor = unsafe, not isinstance(start, Sequence)
            self.ntensors = 1 if self.is_tensor else len(start)
            if self.is_tensor:  # the same object, which an optimizer may already hold
                _require_like(start, original, "right_inverse()", any_shape=True)
                _register(self, "original", original if start is original else original.set_(start))
            elif all(isinstance(part, Tensor) for part in start):
                for name, part in zip(self._names(), start, strict=True):
                    _register(self, name, _of_kind(part, original))
            else:
                raise ValueError("right_inverse() must return a Tensor or a sequence of them")
        try:
            if not unsafe:
                _require_like(self(), before, "unless unsafe=True, a parametrization")
        except BaseException:
            original.data = before
            raise

    def _names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{n}" for n in range(self.ntensors)]

    def _originals(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._names()]

    @no_grad()
    def right_inverse(self, value: Any) -> None:
        """Change the originals so that they give `value`."""
        for parametrization in reversed(list(self)):
            if not hasattr(parametrization, "right_inverse"):
                raise RuntimeError(f"cannot assign through {type(parametrization).__name__}: it has no right_inverse()")
            value = parametrization.right_inverse(value)
        parts = [value] if self.is_tensor else value
        if not isinstance(parts, Sequence) or len(parts) != self.ntensors:
            raise ValueError(f"right_inverse() must return a sequence of {self.ntensors} tensors")
        for original, part in zip(self._originals(), parts, strict=True):
            _require_like(part, original, "right_inverse()", any_shape=True)
        for original, part in zip(self._originals(), parts, strict=True):
            original.set_(part)

    def forward(self) -> Tensor:
        values = self._originals()
        for parametrization in self:
            values = [parametrization(*values)]
        return values[0]


def _computed(name: str) -> property:
    def read(module: Any) -> Tensor:
        chain = module.parametrizations[name]
        if not _open_caches:
            return chain()
        if (value := _cache.get(chain)) is None:
            value = _cache[chain] = chain()
        return value

    return property(read, lambda module, value: module.parametrizations[name].right_inverse(value))


def _refuse_pickling(module: Module, protocol: int) -> Any:
    raise RuntimeError(f"a {type(module).__name__} cannot be pickled: save its state_dict(), or use deepcopy")


def _deep_copy(module: Module, memo: dict[int, Any]) -> Module:
    new = memo[id(module)] = module.__new__(type(module))
    new.__setstate__(copy.deepcopy(module.__getstate__(), memo))
    return new


def _renew_class(module: Any, plain: type) -> None:
    """Give it properties for exactly the tensors in its `parametrizations`."""
    members: dict[str, Any] = {name: _computed(name) for name in module.parametrizations}
    if members:
        members |= {"__reduce_ex__": _refuse_pickling, "__deepcopy__": getattr(plain, "__deepcopy__", _deep_copy)}
        module.__class__ = type(f"Parametrized{plain.__name__}", (plain,), members | {"__module__": __name__})
    else:
        module.__class__ = plain
        del module.parametrizations


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether that tensor is, or with no name, whether any is."""
    chains = getattr(module, "parametrizations", None)
    return isinstance(chains, ModuleDict) and (len(chains) > 0 if tensor_name is None else tensor_name in chains)


def type_before_parametrizations(module: Module) -> type:
    """The class that the module was made from."""
    return type(module).__bases__[0] if is_parametrized(module) else type(module)


def register_parametrization(module: Any, tensor_name: str, parametrization: Module, *, unsafe: bool = False) -> Any:
    """From now on, reading the parameter or buffer gives `parametrization(its value)`. Several apply in turn.

    An optional method `right_inverse` sets the starting value and allows assignment. It may return several tensors.
    Unless `unsafe`, the parametrization is tried once, and must keep the dtype and the shape.
    """
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            before, source = getattr(module, tensor_name), "unless unsafe=True, a parametrization"
            _require_like(after := parametrization(before), before, source)
            _require_like(_inverted_if_possible(parametrization, after), before, f"{source}'s right_inverse()")
        module.parametrizations[tensor_name].append(parametrization).unsafe |= unsafe
        return module
    if (original := module._parameters.get(tensor_name, module._buffers.get(tensor_name))) is None:
        raise ValueError(f"{type(module).__name__} has no parameter or buffer {tensor_name!r}")
    chain, plain = ParametrizationList([parametrization], original, unsafe), type_before_parametrizations(module)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    module.parametrizations[tensor_name] = chain
    delattr(module, tensor_name)
    _renew_class(module, plain)
    return module


@no_grad()
def remove_parametrizations(module: Any, tensor_name: str, leave_parametrized: bool = True) -> Any:
    """Make it an ordinary tensor again: with its computed value, or unless `leave_parametrized`, its original's."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{tensor_name!r} of this {type(module).__name__} is not parametrized")
    chain, plain = module.parametrizations[tensor_name], type_before_parametrizations(module)
    if chain.is_tensor:
        tensor = chain.original.set_(getattr(module, tensor_name)) if leave_parametrized else chain.original
    elif leave_parametrized:
        tensor = _of_kind(getattr(module, tensor_name), chain.original0)
    else:
        raise ValueError(f"{tensor_name!r} has {chain.ntensors} originals, so leave_parametrized must be true")
    del module.parametrizations[tensor_name]
    _renew_class(module, plain)
    _register(module, tensor_name, tensor)
    return module


def transfer_parametrizations_and_params(from_module: Any, to_module: Any, tensor_name: str | None = None) -> Any:
    """Make `to_module` share the parametrizations and originals of one tensor, or of all. It gains those it lacks."""
    if not is_parametrized(from_module):
        return to_module
    for name in from_module.parametrizations if tensor_name is None else [tensor_name]:
        chain = from_module.parametrizations[name]
        if not hasattr(to_module, name):
            setattr(to_module, name, Parameter(getattr(from_module, name)))
        for parametrization in chain:
            register_parametrization(to_module, name, parametrization)
        for original in chain._names():
            setattr(to_module.parametrizations[name], original, getattr(chain, original))
    return to_module
