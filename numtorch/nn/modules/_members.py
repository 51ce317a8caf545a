"""A module as a node of a tree: what it registers, and how its members are found."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

from numtorch.core import Tensor
from numtorch.errors import lacking
from numtorch.nn.modules._registry import REGISTRIES, Mirroring, Registry, drop_mirrors, without_mirrors
from numtorch.nn.parameter import Buffer, Parameter

if TYPE_CHECKING:
    from numtorch.nn.modules.module import Module


REGISTRATION_HOOKS: dict[str, OrderedDict[int, Callable[..., Any]]] = {name: OrderedDict() for name in REGISTRIES}

# `jit.script` and `jit.trace` return a plain module, so a program asks it for what a TorchScript module has.
_OF_TORCHSCRIPT = ("save", "save_to_buffer", "graph", "inlined_graph", "graph_for", "code", "code_with_constants")
_NO_TORCHSCRIPT = f". A TorchScript module has it, but {lacking('TorchScript; save and load the state dict')}"


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Members(Mirroring):
    """The part of `Module` that keeps parameters, buffers and children."""

    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]

    def _init_members(self) -> None:
        attributes = self._with_mirrors
        for registry in REGISTRIES:
            drop_mirrors(attributes, attributes.get(registry, {}))
            attributes[registry] = Registry(self)
        attributes["_non_persistent_buffers_set"] = set()

    def _get_name(self) -> str:
        return type(self).__name__

    def _registry(self, registry: str, name: str) -> dict[str, Any]:
        """The registry, made ready for a change to `name`."""
        if registry not in self._with_mirrors:
            raise AttributeError(f"cannot assign {name!r} before Module.__init__() has been called")
        entries = self._with_mirrors[registry]
        if isinstance(entries, Registry) and not entries.belongs_to(self):
            drop_mirrors(self._with_mirrors, entries)  # they came with another module's `__dict__`, and would go stale
        return entries

    def _register(self, registry: str, name: str, value: Any, kind: type, what: str) -> None:
        entries = self._registry(registry, name)
        if not isinstance(name, str):
            raise TypeError(f"the name of a {what} must be a string, not {type(name).__name__}")
        if not name or "." in name:
            raise KeyError(f"the name of a {what} cannot be empty or contain '.', got {name!r}")
        if name not in entries and hasattr(self, name):
            raise KeyError(f"cannot register a {what} as {name!r}: the attribute already exists")
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"cannot assign a {type(value).__name__} as {what} {name!r}: expected a {what} or None")
        self._enter(registry, name, value)

    def _enter(self, registry: str, name: str, value: Any) -> None:
        for hook in REGISTRATION_HOOKS[registry].values() if value is not None else ():
            if (replacement := hook(self, name, value)) is not None:
                value = replacement
        self._with_mirrors[registry][name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter. None reserves the name."""
        if isinstance(param, Parameter) and param.grad_fn is not None:
            raise ValueError(f"cannot register {name!r} as a parameter: it is not a leaf")
        self._register("_parameters", name, param, Parameter, "parameter")

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that moves with the module but is not trained. If `persistent`, it is in the state dict."""
        self._register("_buffers", name, tensor, Tensor, "buffer")
        if persistent:
            self._non_persistent_buffers_set.discard(name)
        else:
            self._non_persistent_buffers_set.add(name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a child."""
        self._register("_modules", name, module, Members, "module")

    def register_module(self, name: str, module: Module | None) -> None:
        """Another name for `add_module`."""
        self.add_module(name, module)

    def _free_name(self, name: str, *, except_in: str) -> None:
        """An entry that is replaced keeps its place in its own registry."""
        self._registry(except_in, name)
        attributes = self._with_mirrors
        attributes.pop(name, None)
        self._non_persistent_buffers_set.discard(name)
        for registry in REGISTRIES:
            if registry != except_in and name in attributes[registry]:
                del attributes[registry][name]

    def __getattr__(self, name: str) -> Any:
        attributes = self._with_mirrors
        for registry in REGISTRIES:
            if name in attributes.get(registry, ()):
                return attributes[registry][name]
        hint = _NO_TORCHSCRIPT if name in _OF_TORCHSCRIPT else ""
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{hint}")

    _find_member = __getattr__  # stays when a subclass overrides the other name

    def __setattr__(self, name: str, value: Any) -> None:
        attributes = self._with_mirrors
        if isinstance(value, Parameter):
            self._free_name(name, except_in="_parameters")
            self.register_parameter(name, value)
        elif name in attributes.get("_parameters", ()):
            self.register_parameter(name, value)
        elif isinstance(value, Members):
            self._free_name(name, except_in="_modules")
            self._enter("_modules", name, value)
        elif name in attributes.get("_modules", ()):
            self.add_module(name, value)
        elif isinstance(value, Buffer):
            self._free_name(name, except_in="_buffers")
            self._assign_buffer(name, value, value.persistent)
        elif name in attributes.get("_buffers", ()):
            self._assign_buffer(name, value, name not in self._non_persistent_buffers_set)
        else:
            if name in REGISTRIES:  # the caller's own dict has no mirror, and is read through `__getattr__`
                drop_mirrors(attributes, attributes.get(name, {}))
            super().__setattr__(name, value)

    def _assign_buffer(self, name: str, value: Tensor | None, persistent: bool) -> None:
        """A subclass's `register_buffer` may be older than the third parameter."""
        self.register_buffer(name, value, *(() if persistent else (False,)))

    def __delattr__(self, name: str) -> None:
        for registry in REGISTRIES:
            if name in self._with_mirrors.get(registry, ()):
                del self._registry(registry, name)[name]
                self._non_persistent_buffers_set.discard(name)
                return
        super().__delattr__(name)

    def __dir__(self) -> list[str]:
        names = {*super().__dir__(), *self._parameters, *self._buffers, *self._modules}
        return sorted(name for name in names if not name[0].isdigit())

    def __getstate__(self) -> dict[str, Any]:
        return without_mirrors(self._with_mirrors)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for registry in REGISTRIES:
            if not isinstance(state[registry], Registry):  # a shallow copy shares its original's
                self._with_mirrors[registry] = Registry(self, state[registry])

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly below this one, each once, with their names."""
        seen = set()
        for name, child in self._modules.items():
            if child is not None and child not in seen:
                seen.add(child)
                yield name, child

    def named_modules(
        self, memo: set[Any] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """This module and all below it, parents first, with their dotted paths. Those in `memo` are left out."""
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, child in self._modules.items():
            if child is not None:
                yield from child.named_modules(memo, _joined(prefix, name), remove_duplicate)

    def _named_members(
        self,
        get_members_fn: Callable[[Any], Any],
        prefix: str = "",
        recurse: bool = True,
        remove_duplicate: bool = True,
    ) -> Iterator[tuple[str, Any]]:
        seen = set()
        modules = self.named_modules(prefix=prefix, remove_duplicate=remove_duplicate) if recurse else [(prefix, self)]
        for path, module in modules:
            for name, tensor in get_members_fn(module):
                if tensor is not None and id(tensor) not in seen:
                    if remove_duplicate:
                        seen.add(id(tensor))
                    yield _joined(path, name), tensor

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters with their dotted paths. A tied one comes once, unless `remove_duplicate` is off."""
        return self._named_members(lambda module: module._parameters.items(), prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers with their dotted paths."""
        return self._named_members(lambda module: module._buffers.items(), prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        """`named_children`, without the names."""
        return (child for _, child in self.named_children())

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        """`named_modules`, without the names."""
        return (module for _, module in self.named_modules(remove_duplicate=remove_duplicate))

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """`named_parameters`, without the names."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """`named_buffers`, without the names."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[[Any], Any]) -> Self:
        """Call `fn` on every module below this one, children first, and then on this one."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def get_submodule(self, target: str) -> Any:
        """The module at a dotted path. The empty path is this module."""
        module = self
        for name in target.split(".") if target else ():
            module = getattr(module, name)
            if not isinstance(module, Members):
                raise AttributeError(f"get_submodule(): {name!r} in {target!r} is not a Module")
        return module

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Put a module at a dotted path. If `strict`, there must be one already."""
        if not target or not isinstance(module, Members):
            raise ValueError(f"set_submodule(): expected a path and a Module, got {target!r} and {type(module)}")
        path, _, name = target.rpartition(".")
        parent = self.get_submodule(path)
        if strict or hasattr(parent, name):
            parent.get_submodule(name)
        setattr(parent, name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path."""
        path, _, name = target.rpartition(".")
        parameter = getattr(self.get_submodule(path), name)
        if not isinstance(parameter, Parameter):
            raise AttributeError(f"get_parameter(): {target!r} is not a Parameter")
        return parameter

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path."""
        path, _, name = target.rpartition(".")
        module = self.get_submodule(path)
        if name not in module._buffers:
            raise AttributeError(f"get_buffer(): {target!r} is not a buffer")
        return getattr(module, name)
