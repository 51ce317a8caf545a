"""Functions of the standard library that are compiled, or use locks, written in Python that a trace can follow."""

from __future__ import annotations

import bisect
import collections
import copy
import copyreg
import enum
import functools
import heapq
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

_heapq: Any = heapq  # its sifting is plain Python, though its public functions are not
_UNCOPIED = int, float, bool, complex, str, bytes, range, type(None), types.FunctionType, types.BuiltinFunctionType
_CONTAINERS = list, dict, set, collections.OrderedDict, collections.defaultdict, collections.deque
_OF_PICKLING = (
    "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__", "__slots__",
)  # fmt: skip


def _picked(pick: Any, keys: tuple[Any, ...], value: Any) -> Any:
    return pick(value, keys[0]) if len(keys) == 1 else tuple([pick(value, key) for key in keys])


def _get_items(make: Any, keys: tuple[Any, ...], value: Any, /) -> Any:
    return _picked(operator.getitem, keys, value)


def _get_attributes(make: Any, names: tuple[str, ...], value: Any, /) -> Any:
    return _picked(lambda owner, name: functools.reduce(getattr, name.split("."), owner), names, value)


def _call_method(make: Any, args: tuple[Any, ...], value: Any, /) -> Any:
    name, *rest = tuple(getattr(make, "args", ())) + args  # with keywords, `make` is a partial that has the name
    return getattr(value, name)(*rest, **getattr(make, "keywords", {}))


def _count_of(items: Iterable[Any], wanted: Any, /) -> int:
    return list(items).count(wanted)


def _bisect(is_left: bool, a: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Any = None) -> int:
    if lo < 0:
        raise ValueError("lo must be non-negative")
    hi = len(a) if hi is None else hi
    while lo < hi:
        middle = (lo + hi) // 2
        item = a[middle] if key is None else key(a[middle])
        lo, hi = (middle + 1, hi) if (item < x if is_left else not x < item) else (lo, middle)
    return lo


def _bisect_left(*args: Any, **kwargs: Any) -> int:
    return _bisect(True, *args, **kwargs)


def _bisect_right(*args: Any, **kwargs: Any) -> int:
    return _bisect(False, *args, **kwargs)


def _heappush(heap: list[Any], item: Any, /) -> None:
    heap.append(item)
    _heapq._siftdown(heap, 0, len(heap) - 1)


def _heapreplace(heap: list[Any], item: Any, /) -> Any:
    least, heap[0] = heap[0], item
    _heapq._siftup(heap, 0)
    return least


def _heappop(heap: list[Any], /) -> Any:
    if not heap:
        raise IndexError("index out of range")
    last = heap.pop()
    return _heapreplace(heap, last) if heap else last


def _heapify(heap: list[Any], /) -> None:
    for place in reversed(range(len(heap) // 2)):
        _heapq._siftup(heap, place)


def _nsmallest(n: int, iterable: Iterable[Any], key: Any = None) -> list[Any]:
    return sorted(iterable, key=key)[:n] if n > 0 else []


def _nlargest(n: int, iterable: Iterable[Any], key: Any = None) -> list[Any]:
    return sorted(iterable, key=key, reverse=True)[:n] if n > 0 else []


def _count_elements(counts: Any, items: Iterable[Any], /) -> None:
    """What `Counter` counts with."""
    for item in items:
        counts[item] = counts.get(item, 0) + 1


def _cached_property(self: Any, instance: Any, owner: Any = None) -> Any:
    if instance is None:
        return self
    if self.attrname not in (attributes := vars(instance)):
        attributes[self.attrname] = self.func(instance)
    return attributes[self.attrname]


def cannot_copy(kind: type) -> Any:
    """A trace has its own version, which ends the graph."""
    raise NotImplementedError


def _blank(kind: Any) -> Any:
    """An instance with no attributes, of a class that says nothing of how it is pickled."""
    is_plain = kind.__new__ is object.__new__ and kind not in copyreg.dispatch_table
    if not is_plain or any(getattr(kind, name, None) is not getattr(object, name, None) for name in _OF_PICKLING):
        cannot_copy(kind)
    return object.__new__(kind)


def _is_its_own_copy(x: Any) -> bool:
    return type(x) in _UNCOPIED or isinstance(x, (type, enum.Enum))


def _copy(x: Any) -> Any:
    kind = type(x)
    if _is_its_own_copy(x) or kind in (tuple, frozenset):
        return x
    if kind in _CONTAINERS:
        return x.copy()
    if hasattr(kind, "__copy__"):
        return kind.__copy__(x)
    vars(made := _blank(kind)).update(vars(x))
    return made


def _deepcopy(x: Any, memo: Any = None) -> Any:
    if memo is not None:  # its keys are addresses
        cannot_copy(type(x))
    return _deep(x, {})


def _deep(x: Any, copies: dict[int, Any]) -> Any:
    kind = type(x)
    if _is_its_own_copy(x):
        return x
    if id(x) in copies:
        return copies[id(x)]
    if kind is tuple:
        return copies.setdefault(id(x), tuple([_deep(each, copies) for each in x]))
    if hasattr(kind, "__deepcopy__") or (kind in _CONTAINERS and kind not in (list, dict)):
        cannot_copy(kind)
    made: Any = kind() if kind in (list, dict) else _blank(kind)
    copies[id(x)] = made
    if kind is list:
        made.extend([_deep(each, copies) for each in x])
    else:
        source, target = (x, made) if kind is dict else (vars(x), vars(made))
        target.update([(_deep(key, copies), _deep(each, copies)) for key, each in source.items()])
    return made


# Each is given the two parts of the getter's `__reduce__`, and then the getter's argument.
GETTERS: dict[type, Callable[..., Any]] = {
    operator.itemgetter: _get_items, operator.attrgetter: _get_attributes, operator.methodcaller: _call_method,
}  # fmt: skip
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    operator.countOf: _count_of, bisect.bisect_left: _bisect_left, bisect.bisect_right: _bisect_right,
    heapq.heappush: _heappush, heapq.heappop: _heappop, heapq.heapreplace: _heapreplace, heapq.heapify: _heapify,
    heapq.nsmallest: _nsmallest, heapq.nlargest: _nlargest, copy.copy: _copy, copy.deepcopy: _deepcopy,
    functools.cached_property.__get__: _cached_property, vars(collections)["_count_elements"]: _count_elements,
}  # fmt: skip
