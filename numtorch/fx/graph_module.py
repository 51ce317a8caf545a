"""A module whose `forward` is generated from a graph."""

from __future__ import annotations

import copy
import itertools
import linecache
import textwrap
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self

from numtorch.core import Tensor, codegen
from numtorch.fx._names import member_at
from numtorch.fx._source import PythonCode
from numtorch.fx.graph import Graph
from numtorch.nn.modules.module import Module
from numtorch.nn.parameter import Parameter

__all__ = ["GraphModule"]

_numbers = itertools.count()


def _prefixes(path: str) -> Iterator[str]:
    return itertools.accumulate(path.split("."), "{}.{}".format)


def _parent_for(root: Module, path: str) -> tuple[Any, str]:
    """The owner of the last part of a path, and that part. Empty modules fill the gaps on the way."""
    *parents, name = path.split(".")
    owner: Any = root
    for part in parents:
        if isinstance(owner, Module) and getattr(owner, part, None) is None:
            owner.add_module(part, Module())
        owner = getattr(owner, part, None)
    return owner, name


def _install(root: Module, path: str, value: Any) -> None:
    owner, name = _parent_for(root, path)
    if not isinstance(owner, Module) or (hasattr(owner, name) and getattr(owner, name) is value):
        return  # it came with its parent
    if owner is root and (hasattr(type(root), name) or name == "meta"):
        raise RuntimeError(f"a GraphModule cannot hold an attribute named {name!r}: it has one of its own")
    if isinstance(value, Tensor) and not isinstance(value, Parameter):
        owner.register_buffer(name, value)
    else:
        setattr(owner, name, value)


def _look_up(root: Module | Mapping[str, Any], path: str) -> Any:
    if isinstance(root, Module):
        return member_at(root, path)
    if path not in root:
        raise RuntimeError(f"the graph refers to {path!r}, which is not in the dict given as the root")
    return root[path]


# torchvision's feature extractor is a GraphModule that builds and copies itself with the next three names.
_USER_PRESERVED_ATTRIBUTES_KEY = "_user_preserved_attributes"


def _copy_attr(source: Module, destination: Module, path: str) -> None:
    _install(destination, path, _look_up(source, path))


class _CodeOnlyModule(Module):
    """A plain module with the state of another."""

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__()
        vars(self).update(state)


class GraphModule(Module):
    """Runs `graph`, with the submodules and attributes that it names taken from `root`, a module or a dict by path.

    After a change to the graph, call `recompile`.
    """

    _declared_class: Any = None  # set on the class that each instance has to itself

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """A class for each instance makes `forward` an ordinary method, with no wrapper and no reference cycle."""
        base = vars(cls).get("_declared_class") or cls
        return object.__new__(type(cls.__name__, (base,), {"_declared_class": base, "__module__": base.__module__}))

    @classmethod
    def _blank(cls, class_name: str) -> Self:
        module = cls.__new__(cls)
        type(module).__name__ = class_name
        return module

    def __init__(self, root: Module | Mapping[str, Any], graph: Graph, class_name: str = "GraphModule") -> None:
        if not isinstance(root, Module | Mapping):
            raise RuntimeError(f"the root of a GraphModule must be a Module or a dict, not {type(root).__name__}")
        if not isinstance(graph, Graph):
            raise TypeError(f"GraphModule() needs a Graph, not {type(graph).__name__}")
        super().__init__()
        type(self).__name__ = class_name
        self.training = root.training if isinstance(root, Module) else True
        paths = dict.fromkeys(node.target for node in graph.nodes if node.op in ("get_attr", "call_module"))
        for path in paths:
            for prefix in _prefixes(path):  # a parent that is used whole goes first, and brings its members
                if prefix in paths:
                    _install(self, prefix, _look_up(root, prefix))
        self.meta: dict[str, Any] = {}
        self.graph = graph

    @property
    def graph(self) -> Graph:
        """Assigning another graph recompiles."""
        return self._graph

    @graph.setter
    def graph(self, graph: Graph) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"the graph of a GraphModule must be a Graph, not {type(graph).__name__}")
        self._graph, graph.owning_module = graph, self
        self.recompile()

    @property
    def code(self) -> str:
        """The source of `forward`."""
        return self._code

    def recompile(self) -> PythonCode:
        """Generate `forward` from the graph as it is now."""
        code = self._graph.python_code("self")
        forward = codegen.generate(f"fx {next(_numbers)}", [code.src.rstrip("\n")], dict(code.globals))
        weakref.finalize(forward, linecache.cache.pop, forward.__code__.co_filename, None).atexit = False
        type(self).forward, self._code = forward, code.src
        return code

    def add_submodule(self, target: str, m: Module) -> bool:
        """Put a module at a dotted path. False if something on the way is no module."""
        owner, name = _parent_for(self, target)
        if isinstance(owner, Module):
            owner.add_module(name, m)
        return isinstance(owner, Module)

    def delete_submodule(self, target: str) -> bool:
        """Remove the module at a dotted path. False if there is none."""
        parent, _, name = target.rpartition(".")
        try:
            owner = self.get_submodule(parent)
        except AttributeError:
            return False
        if is_module := isinstance(getattr(owner, name, None), Module):
            delattr(owner, name)
        return is_module

    def delete_all_unused_submodules(self) -> None:
        """Remove the modules that are not named by a node, nor above or below one that is."""
        named = {node.target for node in self._graph.nodes if node.op in ("get_attr", "call_module")}
        above = {prefix for path in named for prefix in _prefixes(path)}
        modules = dict(self.named_modules(remove_duplicate=False))
        # A module that is used whole may be reached by a second path too, and must lose nothing by that one.
        whole = {id(each) for path in named if path in modules for each in modules[path].modules()}
        for path in modules:
            if path and path not in above and id(modules[path.rpartition(".")[0]]) not in whole:
                self.delete_submodule(path)

    def print_readable(self, print_output: bool = True) -> str:
        """The code as a class, with that of the GraphModules in it, and with the shapes that `meta` holds."""
        parts = [self._graph.python_code("self", verbose=True).src]
        parts += [child.print_readable(False) for child in self.children() if isinstance(child, GraphModule)]
        text = f"class {self._get_name()}(torch.nn.Module):\n" + textwrap.indent("\n".join(parts), "    ")
        if print_output:
            print(text)
        return text

    def __str__(self) -> str:
        return f"{self!r}\n\n{self._code}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_code"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.graph = self._graph

    def __reduce__(self) -> tuple[Any, ...]:
        from numtorch.fx import _pickling

        arguments = _pickling.VERSION, self._declared_class, type(self).__name__
        return _pickling.rebuild_graph_module, arguments, self.__getstate__()

    def __copy__(self) -> GraphModule:
        module = GraphModule(self, self._graph, type(self).__name__)
        module.meta, self._graph.owning_module = copy.copy(self.meta), self
        return module
