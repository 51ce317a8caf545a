"""Capturing a module or a function as a graph, by running it on proxies.

Packages that write a `trace` of their own take the names that are unused here from this module.
"""

from __future__ import annotations

import copy
import functools  # noqa: F401
import itertools
import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, ModuleType  # noqa: F401
from typing import Any, TypeVar

from numtorch.core import Generator, Tensor
from numtorch.fx._compatibility import compatibility  # noqa: F401
from numtorch.fx._inputs import PHBase, inputs_for
from numtorch.fx._names import name_of
from numtorch.fx._patching import LEAF_NAMES, Patches, _autowrap_check, _patch_wrapped_functions, _Patcher  # noqa: F401
from numtorch.fx.graph import Graph
from numtorch.fx.graph_module import GraphModule
from numtorch.fx.node import Argument
from numtorch.fx.proxy import ParameterProxy, Proxy, TracerBase, _proxies_in
from numtorch.nn.modules.container import Sequential
from numtorch.nn.modules.module import Module
from numtorch.nn.parameter import Parameter

__all__ = [
    "PH",
    "PHBase",
    "ProxyableClassMeta",
    "Tracer",
    "is_fx_symbolic_tracing",
    "is_fx_tracing",
    "symbolic_trace",
    "wrap",
]

PH = PHBase()
_ConcreteArgs = Mapping[str, Any] | tuple[Any, ...] | None
_Wrapped = TypeVar("_Wrapped", bound=str | Callable[..., Any])
_running: list[Tracer] = []
_orig_module_call, _orig_module_getattr = Module.__call__, Module.__getattr__


def is_fx_tracing() -> bool:
    """Whether a trace is running."""
    return bool(_running)


is_fx_symbolic_tracing = is_fx_tracing


def _paths_by_id(root: Module) -> dict[int, tuple[str, Any]]:
    """The first path of each module and tensor. Holding each one keeps its id its own."""
    members: list[tuple[str, Any]] = [*root.named_modules(), *root.named_parameters(), *root.named_buffers()]
    for path, module in root.named_modules():
        members += [(f"{path}.{name}".lstrip("."), v) for name, v in vars(module).items() if isinstance(v, Tensor)]
    return {id(member): (path, member) for path, member in reversed(members)}


class ScriptObject:
    """Tracers test for TorchScript's objects, of which numtorch has none."""


class ProxyableClassMeta(type):
    """Making an instance of such a class is one node of a trace, and an instance may be an argument."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if proxies := _proxies_in((args, kwargs)):
            return proxies[0].tracer.create_proxy("call_function", cls, args, kwargs)
        return super().__call__(*args, **kwargs)


class Tracer(TracerBase):
    """`Tracer().trace(module)` gives a graph. Override methods to change what is recorded.

    The functions of `autowrap_modules`, and `autowrap_functions`, are treated as if they had been given to `wrap`.
    With `param_shapes_constant`, the shapes of parameters are plain numbers.
    """

    root: Module

    def __init__(
        self,
        autowrap_modules: Iterable[ModuleType] = (math,),
        autowrap_functions: Iterable[Callable[..., Any]] = (),
        param_shapes_constant: bool = False,
    ) -> None:
        super().__init__()
        self._autowrap_search, self._autowrap_functions = list(autowrap_modules), list(autowrap_functions)
        members = [each for module in self._autowrap_search for name, each in vars(module).items() if name[0] != "_"]
        self._autowrap_function_ids = {id(each) for each in (*members, *self._autowrap_functions) if callable(each)}
        self.param_shapes_constant = param_shapes_constant

    def __deepcopy__(self, memo: dict[int, Any]) -> Tracer:
        twin = memo[id(self)] = copy.copy(self)
        memo |= {id(module): module for module in self._autowrap_search}
        vars(twin).update(copy.deepcopy({name: x for name, x in vars(self).items() if name != "_paths"}, memo))
        if hasattr(twin, "root"):
            twin._paths = _paths_by_id(twin.root)
        return twin

    def _begin(self, root: Module, graph: Graph) -> None:
        self.root, self.graph, self._paths = root, graph, _paths_by_id(root)
        self.module_stack: OrderedDict[str, tuple[str, type]] = OrderedDict()
        self._call_counts: Counter[str] = Counter()
        self._name_numbers: dict[str, Any] = {}

    def _path_of(self, member: Any) -> str | None:
        if id(member) not in self._paths and isinstance(member, Module | Parameter):  # `forward` may have added it
            self._paths = _paths_by_id(self.root) | self._paths
        return self._paths[id(member)][0] if id(member) in self._paths else None

    def get_fresh_qualname(self, prefix: str) -> str:
        """A name that the root module does not have."""
        names = (f"{prefix}{number}" for number in self._name_numbers.setdefault(prefix, itertools.count()))
        return next(name for name in names if not hasattr(self.root, name))

    def create_arg(self, a: Any) -> Argument:
        """Tensors and modules become `get_attr` nodes. A tensor that the root lacks is stored on it."""
        if isinstance(a, tuple) and hasattr(a, "_make"):
            return self.create_node("call_function", type(a), tuple(map(self.create_arg, a)), {})
        if not isinstance(a, Tensor | Module | Generator) and not isinstance(type(a), ProxyableClassMeta):
            return super().create_arg(a)
        if not (path := self._path_of(a)):
            if isinstance(a, Module | Parameter):
                raise NameError(f"a {type(a).__name__} is used as an argument, but is no member of the traced module")
            kind = "_generator" if isinstance(a, Generator) else f"_{type(a).__name__}_constant_"
            path = self.get_fresh_qualname("_tensor_constant" if isinstance(a, Tensor) else kind)
            setattr(self.root, path, a)
            self._paths[id(a)] = path, a
        return self.create_node("get_attr", path, (), {})

    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        """Whether a call of `m` is one node. By default, true of the layers in `nn`, except Sequential."""
        return type(m).__module__.startswith(("numtorch.nn.", "torch.nn.")) and not isinstance(m, Sequential)

    def path_of_module(self, mod: Module) -> str:
        """The dotted path of a module in the root."""
        if (path := self._path_of(mod)) is None:
            raise NameError(f"a {type(mod).__name__} is called, but is not a submodule of the traced module")
        return path

    def call_module(self, m: Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record a call of a leaf. Otherwise trace through `forward`, which runs the module with its hooks."""
        path = self.path_of_module(m)
        key = f"{path}@{self._call_counts[path]}" if self._call_counts[path] else path
        self._call_counts[path] += 1
        self.module_stack[key] = path, type(m)
        try:
            if self.is_leaf_module(m, path):
                return self.create_proxy("call_module", path, args, kwargs)
            return forward(*args, **kwargs)
        finally:
            del self.module_stack[key]

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Proxy]) -> Any:
        """What the program gets when it reads a module's member: a proxy for a parameter, else the member."""
        is_parameter = isinstance(attr_val, Parameter)
        is_traced = is_parameter or (self.proxy_buffer_attributes and isinstance(attr_val, Tensor))
        if not is_traced or not (path := self._path_of(attr_val)):
            return attr_val
        if path not in parameter_proxy_cache:
            options: dict[str, Any] = {}  # an override of `create_proxy` may lack the parameter
            if is_parameter and self.param_shapes_constant:
                options["proxy_factory_fn"] = lambda node: ParameterProxy(self, node, path, attr_val)
            parameter_proxy_cache[path] = self.create_proxy("get_attr", path, (), {}, **options)
        return parameter_proxy_cache[path]

    def create_args_for_root(
        self, root_fn: Callable[..., Any], is_module: bool, concrete_args: _ConcreteArgs = None
    ) -> tuple[Callable[..., Any], list[Any]]:
        """Make the placeholders. Returns the function to run, and its arguments."""
        self._begin(self.root, self.graph)  # an override of `trace` sets only these two
        return inputs_for(self, root_fn, [self.root] * is_module, concrete_args)

    def trace(self, root: Module | Callable[..., Any], concrete_args: _ConcreteArgs = None) -> Graph:
        """The graph of a module's `forward`, or of a function. `concrete_args` fixes parameters, by name."""
        if not callable(root):
            raise TypeError(f"can only trace a Module or a function, not {type(root).__name__}")
        if isinstance(root, Module) and not hasattr(root, self.traced_func_name):
            raise AssertionError(f"the method {self.traced_func_name!r} doesn't exist in {type(root).__name__}")
        function: Any = getattr(root, self.traced_func_name) if isinstance(root, Module) else root
        is_method = isinstance(root, Module) and getattr(function, "__self__", None) is root
        function = function.__func__ if is_method else function
        self._begin(root if isinstance(root, Module) else Module(), Graph(tracer_cls=type(self)))
        proxies: dict[str, Proxy] = {}
        with self._watching(), Patches(self._autowrap_search, self._autowrap_functions) as patches:
            runnable, args = self.create_args_for_root(function, is_method, concrete_args)
            patches.start(self.call_module, lambda name, value: self.getattr(name, value, proxies))
            patches.in_globals_of(function)
            _running.append(self)
            patches.callback(_running.pop)
            result = self.create_arg(runnable(*args))
        annotation = getattr(function, "__annotations__", {}).get("return")
        self.create_node("output", "output", (result,), {}, type_expr=annotation)
        return self.graph


def wrap(fn_or_name: _Wrapped) -> _Wrapped:
    """Make calls of a global function from this file single nodes, and not traced through.

    Call it at the top level of the file, with the function or its name, or use it as a decorator.
    """
    if not isinstance(fn_or_name, str) and not (callable(fn_or_name) and hasattr(fn_or_name, "__name__")):
        raise RuntimeError(f"fx.wrap() takes a function or the name of one, not {type(fn_or_name).__name__}")
    caller = sys._getframe(1)
    if caller.f_code.co_name != "<module>":
        raise NotImplementedError("fx.wrap() must be called at the top level of a file")
    name = fn_or_name if isinstance(fn_or_name, str) else name_of(fn_or_name)
    LEAF_NAMES[id(caller.f_globals), name] = caller.f_globals
    return fn_or_name


def symbolic_trace(root: Module | Callable[..., Any], concrete_args: _ConcreteArgs = None) -> GraphModule:
    """A GraphModule that does what `root` does, and shares its parameters. See `Tracer.trace`."""
    tracer = Tracer()
    graph = tracer.trace(root, concrete_args)
    return GraphModule(tracer.root, graph, type(root).__name__ if isinstance(root, Module) else name_of(root))
