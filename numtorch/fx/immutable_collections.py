"""The lists and dicts inside a node's arguments. A change in place would leave `Node.users` out of date."""

from __future__ import annotations

from typing import Any, NoReturn

from numtorch.utils import _pytree

__all__ = ["immutable_dict", "immutable_list"]


def _refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(f"an {type(self).__name__} cannot be changed: assign a changed copy to node.args or node.kwargs")


class immutable_list(list[Any]):
    """A list that refuses every change."""

    __slots__ = ()

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)


class immutable_dict(dict[Any, Any]):
    """A dict that refuses every change."""

    __slots__ = ()

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


for _name in ("__setitem__", "__delitem__", "clear", "pop"):
    setattr(immutable_list, _name, _refuse)
    setattr(immutable_dict, _name, _refuse)
for _name in ("__iadd__", "__imul__", "append", "extend", "insert", "remove", "reverse", "sort"):
    setattr(immutable_list, _name, _refuse)
for _name in ("__ior__", "popitem", "setdefault", "update"):
    setattr(immutable_dict, _name, _refuse)

_pytree.register_pytree_node(immutable_list, lambda items: (list(items), None), lambda items, _: immutable_list(items))
_pytree.register_pytree_node(
    immutable_dict, _pytree._dict_flatten, lambda values, keys: immutable_dict(_pytree._dict_unflatten(values, keys))
)
