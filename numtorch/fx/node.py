"""One step of a graph, and the nested arguments that hold its inputs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from numtorch.core import Size
from numtorch.fx import _effects
from numtorch.fx._names import qualified_name, type_text
from numtorch.fx.immutable_collections import immutable_dict, immutable_list
from numtorch.fx.operator_schemas import ArgsKwargsPair, normalize_function, normalize_module

if TYPE_CHECKING:
    from numtorch.fx.graph import Graph

__all__ = ["Argument", "Node", "Target", "has_side_effect", "map_aggregate", "map_arg"]

Target: TypeAlias = Callable[..., Any] | str
Argument: TypeAlias = Any  # a Node, a constant, or a tuple, list, dict or slice of arguments

_OPS = ("placeholder", "get_attr", "call_function", "call_method", "call_module", "output")
_PLAIN_CONTAINERS = frozenset([tuple, list, dict, immutable_list, immutable_dict])
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _mapped(value: Any, fn: Callable[[Any], Any], as_list: type, as_dict: type) -> Any:
    if isinstance(value, slice):
        return slice(*_mapped((value.start, value.stop, value.step), fn, as_list, as_dict))
    if not isinstance(value, tuple | list | dict):
        return fn(value)
    before = value.values() if isinstance(value, dict) else value
    items = [_mapped(item, fn, as_list, as_dict) for item in before]
    if type(value) not in _PLAIN_CONTAINERS and all(map(operator.is_, items, before)):
        return value  # there is no general way to build an instance of a subclass
    if isinstance(value, tuple):
        is_size = type(value) is Size and all(type(item) is int for item in items)
        return getattr(value, "_make", Size if is_size else tuple)(items)
    return as_dict(zip(value, items, strict=True)) if isinstance(value, dict) else as_list(items)


def map_aggregate(a: Argument, fn: Callable[[Argument], Argument]) -> Argument:
    """`a` with `fn` applied to each leaf of its tuples, lists, dicts and slices."""
    return _mapped(a, fn, immutable_list, immutable_dict)


def map_arg(a: Argument, fn: Callable[[Node], Argument]) -> Argument:
    """`a` with `fn` applied to each Node in it."""
    if not callable(fn):
        raise TypeError(f"map_arg(): fn must be callable, not {type(fn).__name__}")
    return map_aggregate(a, lambda leaf: fn(leaf) if isinstance(leaf, Node) else leaf)


def has_side_effect(fn: _Function) -> _Function:
    """A decorator: dead code elimination keeps calls of `fn`."""
    _effects.DECLARED[id(fn)] = fn
    return fn


def _shown(value: Argument) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_shown(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_shown, value))}{',' * (len(value) == 1)})"
    return f"%{value}" if isinstance(value, Node) else str(value)


class _Link:
    """A place in a graph's ring of nodes. One that is taken out keeps its pointers, so that iteration can go on."""

    def __init__(self) -> None:
        self._prev: Any = self
        self._next: Any = self
        self._erased = False

    def _unlink(self) -> None:
        self._prev._next, self._next._prev = self._next, self._prev

    def _link_before(self, other: _Link) -> None:
        self._prev, self._next = other._prev, other
        other._prev._next = other._prev = self


class Node(_Link):
    """An input, a read of an attribute, a call, or the result. Make one with a method of `Graph`."""

    def __init__(
        self,
        graph: Graph,
        name: str,
        op: str,
        target: Target,
        args: tuple[Argument, ...],
        kwargs: Mapping[str, Argument],
        return_type: Any = None,
    ) -> None:
        super().__init__()
        self.graph, self.name, self.op, self.type = graph, name, op, return_type
        self.target: Any = target
        self.users: dict[Node, None] = {}
        self.meta: dict[str, Any] = {}
        self._input_nodes: dict[Node, None] = {}
        self._check_target()
        self._set_arguments(args, kwargs)

    def _check_target(self) -> None:
        if self.op not in _OPS:
            raise ValueError(f"a node's op must be one of {', '.join(_OPS)}; got {self.op!r}")
        if not (callable(self.target) if self.op == "call_function" else isinstance(self.target, str)):
            wanted = "callable" if self.op == "call_function" else "a string"
            raise ValueError(f"the target of a {self.op} node must be {wanted}, not {type(self.target).__name__}")

    def _set_arguments(self, args: tuple[Argument, ...], kwargs: Mapping[str, Argument]) -> None:
        if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping):
            got = f"{type(args).__name__} and {type(kwargs).__name__}"
            raise TypeError(f"a node's args and kwargs must be a tuple and a dict, not {got}")
        inputs: dict[Node, None] = {}

        def note(leaf: Argument) -> Argument:
            if isinstance(leaf, Node):
                inputs[leaf] = None
            return leaf

        self._args, self._kwargs = map_aggregate(tuple(args), note), map_aggregate(dict(kwargs), note)
        for node in self._input_nodes:
            node.users.pop(self, None)
        for node in inputs:
            node.users[self] = None
        self._input_nodes = inputs

    @property
    def args(self) -> tuple[Argument, ...]:
        """Assigning to this, or to `kwargs`, keeps the `users` of other nodes up to date."""
        return self._args

    @args.setter
    def args(self, args: tuple[Argument, ...]) -> None:
        self._set_arguments(args, self._kwargs)

    @property
    def kwargs(self) -> dict[str, Argument]:
        return self._kwargs

    @kwargs.setter
    def kwargs(self, kwargs: Mapping[str, Argument]) -> None:
        self._set_arguments(self._args, kwargs)

    @property
    def all_input_nodes(self) -> list[Node]:
        """The nodes in `args` and `kwargs`, each once."""
        return list(self._input_nodes)

    @property
    def next(self) -> Node:
        """The node after this one. After the last comes a marker whose `op` is "root"."""
        return self._next

    @property
    def prev(self) -> Node:
        return self._prev

    @property
    def stack_trace(self) -> str | None:
        """Where the program made this call, if the tracer had `record_stack_traces` set."""
        return self.meta.get("stack_trace")

    @stack_trace.setter
    def stack_trace(self, trace: str | None) -> None:
        self.meta["stack_trace"] = trace

    def prepend(self, x: Node) -> None:
        """Move `x` to just before this node."""
        self._take(x, self)

    def append(self, x: Node) -> None:
        """Move `x` to just after this node."""
        self._take(x, self._next)

    def _take(self, node: Node, before: _Link) -> None:
        if node.graph is not self.graph or node._erased or self._erased:
            raise RuntimeError(f"cannot move {node} next to {self}: both must be in the same graph, and not erased")
        if node is not before:
            node._unlink()
            node._link_before(before)

    def update_arg(self, idx: int, arg: Argument) -> None:
        args = list(self._args)
        args[idx] = arg
        self.args = tuple(args)

    def insert_arg(self, idx: int, arg: Argument) -> None:
        if not 0 <= idx <= len(self._args):
            raise IndexError(f"insert_arg(): the index must be from 0 to {len(self._args)}, got {idx}")
        self.args = (*self._args[:idx], arg, *self._args[idx:])

    def update_kwarg(self, key: str, arg: Argument) -> None:
        self.kwargs = {**self._kwargs, key: arg}

    def replace_input_with(self, old_input: Node, new_input: Argument) -> None:
        """Use `new_input` wherever this node's arguments have `old_input`."""
        self._set_arguments(*map_arg((self._args, self._kwargs), lambda n: new_input if n is old_input else n))

    def replace_all_uses_with(
        self,
        replace_with: Argument,
        delete_user_cb: Callable[[Node], bool] | None = None,
        *,
        propagate_meta: bool = False,
    ) -> list[Node]:
        """Redirect this node's users, or those for which `delete_user_cb` is true. Returns the ones changed."""
        if propagate_meta:
            if replace_with.meta:
                raise RuntimeError(f"propagate_meta would overwrite the meta of {replace_with}")
            replace_with.meta.update(self.meta)
        changed = [user for user in self.users if delete_user_cb is None or delete_user_cb(user)]
        for user in changed:
            user.replace_input_with(self, replace_with)
        return changed

    def normalized_arguments(
        self, root: Any, arg_types: Any = None, kwarg_types: Any = None, normalize_to_only_use_kwargs: bool = False
    ) -> ArgsKwargsPair | None:
        """This call's arguments with the defaults filled in, or None if that cannot be done."""
        if self.op == "call_module":
            return normalize_module(root, self.target, self._args, self._kwargs, normalize_to_only_use_kwargs)
        if self.op != "call_function":
            return None
        return normalize_function(
            self.target, self._args, self._kwargs, arg_types, kwarg_types, normalize_to_only_use_kwargs
        )

    def is_impure(self, impure_random: bool = True) -> bool:
        """Whether the node must stay though nothing uses it: it is an input or the output, writes, or draws."""
        if self.op == "call_module":
            if (owner := self.graph.owning_module) is None:
                raise RuntimeError(f"only a graph that a GraphModule owns can tell what {self} does")
            module = owner.get_submodule(self.target)
            return bool(getattr(module, "_is_impure", False)) or getattr(module, "inplace", False) is True
        if self.op in ("call_function", "call_method"):
            return _effects.has_effect(self.target, self._kwargs, impure_random)
        return self.op != "get_attr"

    def format_node(
        self, placeholder_names: list[str] | None = None, maybe_return_typename: list[str] | None = None
    ) -> str | None:
        """This node's line in `str(graph)`. Given the lists, it adds its part of the signature to them."""
        annotation = "" if self.type is None else type_text(self.type)
        if self.op == "output":
            if annotation and maybe_return_typename:
                maybe_return_typename[0] = f" -> {annotation}"
            return f"return {self._args[0] if self._args else None}"
        if self.op == "placeholder" and placeholder_names:
            placeholder_names.append(self.target + f": {annotation}" * bool(annotation))
            return None
        line = f"%{self.name} : {annotation}{' ' * bool(annotation)}[num_users={len(self.users)}]"
        line += f" = {self.op}[target={qualified_name(self.target)}]"
        if self.op.startswith("call_"):
            return f"{line}(args = {_shown(self._args)}, kwargs = {_shown(self._kwargs)})"
        return f"{line}(default={self._args[0]})" if self._args else line

    def __repr__(self) -> str:
        return self.name
