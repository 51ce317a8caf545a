"""What a trace replaces while it runs: calls and attributes of modules, and functions that are to stay single nodes."""

from __future__ import annotations

import builtins
import contextlib
import functools
import math
import sys
import threading
from collections.abc import Callable, Container, Iterable
from types import FunctionType, ModuleType
from typing import Any

from numtorch.fx._source import WRAPPED
from numtorch.fx.proxy import Proxy, _proxies_in
from numtorch.nn.modules._registry import REGISTRIES
from numtorch.nn.modules.module import Module

LEAF_NAMES: dict[tuple[int, str], dict[str, Any]] = {}  # from `wrap`: for the id of some globals and a name, those

_one_trace_at_a_time = threading.RLock()
_ABSENT = object()
# Numba knows `math.exp` by identity, and may compile a kernel in the middle of a trace. So `math` itself is never
# changed, only the globals that refer to it, and not in these packages.
_LEFT_ALONE = sys.stdlib_module_names | {"numtorch", "torch", "numba", "llvmlite", "numpy"}


def _as_leaf(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def leaf(*args: Any, **kwargs: Any) -> Any:
        if not (proxies := _proxies_in((args, kwargs))):
            return function(*args, **kwargs)
        result = proxies[0].tracer.create_proxy("call_function", function, args, kwargs)
        if isinstance(result, Proxy):
            result.node.meta["is_wrapped"] = True
        return result

    vars(leaf)["_is_leaf"] = leaf  # itself, because a decorator around it would copy a mere flag
    return leaf


def _stand_in(module: ModuleType, leaves: dict[int, Any]) -> Any:
    class StandIn:
        def __getattribute__(self, name: str) -> Any:
            member = getattr(module, name)
            return _as_leaf(member) if id(member) in leaves else member

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(module, name, value)

    return StandIn()


class Patches(contextlib.ExitStack):
    """The end of the `with` block undoes them all."""

    def __init__(self, modules: Iterable[ModuleType], functions: Iterable[Callable[..., Any]]) -> None:
        super().__init__()
        self._modules, self._seen = list(modules), set[int]()
        members = [each for module in self._modules for name, each in vars(module).items() if name[0] != "_"]
        self._leaves = {id(each): each for each in (*members, *functions) if callable(each)}
        self._stand_ins = {id(module): _stand_in(module, self._leaves) for module in self._modules}

    def _set(self, namespace: dict[str, Any], name: str, value: Any) -> None:
        if (before := namespace.get(name, _ABSENT)) is _ABSENT:
            self.callback(namespace.pop, name, None)
        else:
            self.callback(namespace.__setitem__, name, before)
        namespace[name] = value

    def _make_leaf(self, namespace: dict[str, Any], name: str) -> None:
        function = namespace.get(name, getattr(builtins, name, None))
        if not callable(function):
            raise NameError(f"fx.wrap({name!r}): there is no such function in {namespace.get('__name__')}")
        if getattr(function, "_is_leaf", None) is not function:
            self._set(namespace, name, _as_leaf(function))

    def in_namespace(self, namespace: dict[str, Any], more_leaves: Container[int] = ()) -> None:
        if id(namespace) not in self._seen:
            self._seen.add(id(namespace))
            for name, value in list(namespace.items()):
                if id(value) in self._stand_ins:
                    self._set(namespace, name, self._stand_ins[id(value)])
                elif id(value) in self._leaves or id(value) in more_leaves or name in namespace.get(WRAPPED, ()):
                    self._make_leaf(namespace, name)

    def in_globals_of(self, function: Any) -> None:
        """For a function that is about to be traced, and for those that it decorates."""
        while isinstance(function := getattr(function, "__func__", function), FunctionType):
            self.in_namespace(function.__globals__)
            function = getattr(function, "__wrapped__", None)

    def _in_loaded_files(self) -> None:
        for path, loaded in list(sys.modules.items()):
            if type(loaded) is ModuleType and path.partition(".")[0] not in _LEFT_ALONE:
                for module in self._modules:
                    if vars(loaded).get(name := module.__name__.rpartition(".")[2]) is module:
                        self._set(vars(loaded), name, self._stand_ins[id(module)])

    def _on_class(self, cls: type, name: str, method: Callable[..., Any]) -> None:
        if name in vars(cls):
            self.callback(setattr, cls, name, vars(cls)[name])
        else:
            self.callback(delattr, cls, name)
        setattr(cls, name, method)

    def _on_members(self, get_member: Callable[[Module, str, Any], Any]) -> None:
        """A module's members are found without `__getattr__`, so this sees every attribute."""
        thread = threading.get_ident()

        def get_attribute(module: Module, name: str) -> Any:
            try:
                value = object.__getattribute__(module, name)
            except AttributeError:
                value = type(module).__getattr__(module, name)
            attributes = object.__getattribute__(module, "_with_mirrors")
            is_member = any(name in attributes.get(registry, ()) for registry in REGISTRIES)
            return get_member(module, name, value) if is_member and threading.get_ident() == thread else value

        self._on_class(Module, "__getattribute__", get_attribute)

    def on_wrapped_functions(self) -> None:
        for (_, name), namespace in LEAF_NAMES.items():
            self._make_leaf(namespace, name)
        self._in_loaded_files()

    def start(self, call_module: Callable[..., Any], get_member: Callable[[str, Any], Any]) -> None:
        """Modules on other threads go on as before."""
        self.enter_context(_one_trace_at_a_time)
        thread, plain_call = threading.get_ident(), Module._call_impl

        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return plain_call(module, *args, **kwargs)

            def forward(*args: Any, **kwargs: Any) -> Any:
                self.in_globals_of(module.forward)
                return plain_call(module, *args, **kwargs)

            return call_module(module, forward, args, kwargs)

        self._on_class(Module, "__call__", call)
        self._on_members(lambda module, name, value: get_member(name, value))
        self.on_wrapped_functions()


# The same under PyTorch's names, for packages that write a `trace` of their own, as torch_geometric does.


class _Patcher(Patches):
    def __init__(self) -> None:
        super().__init__([math], ())
        self.enter_context(_one_trace_at_a_time)

    def patch(self, frame_dict: dict[str, Any], name: str, new_fn: Any, deduplicate: bool = True) -> None:
        self._set(frame_dict, name, new_fn)

    def patch_method(self, cls: type, name: str, new_fn: Callable[..., Any], deduplicate: bool = True) -> None:
        if (cls, name) == (Module, "__getattr__"):
            self._on_members(lambda module, member, value: new_fn(module, member))
        else:
            self._on_class(cls, name, new_fn)

    revert_all_patches = contextlib.ExitStack.close


def _patch_wrapped_functions(patcher: Patches) -> None:
    patcher.on_wrapped_functions()


def _autowrap_check(patcher: Patches, frame_dict: dict[str, Any], function_ids: Container[int]) -> None:
    if str(frame_dict.get("__name__")).partition(".")[0] not in _LEFT_ALONE:
        patcher.in_namespace(frame_dict, function_ids)
