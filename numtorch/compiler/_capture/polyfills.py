"""Built-in functions that call back into Python, written in Python so that a trace can follow them."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from numtorch.aten.tensor.construction import is_tensor
from numtorch.autograd.grad_mode import no_grad
from numtorch.compiler._capture import standard_library
from numtorch.compiler._capture.helpers import ABSENT, DONE
from numtorch.core import Tensor


def _sum(items: Iterable[Any], /, start: Any = 0) -> Any:
    numbers, iterator = [start], iter(items)
    if type(start) in (int, float):
        for item in iterator:
            if type(item) not in (int, float, bool):
                return _reduce(operator.add, iterator, total_of(numbers) + item)
            numbers.append(item)
    return _reduce(operator.add, iterator, total_of(numbers))


def total_of(numbers: list[Any]) -> Any:
    """A trace calls this as it is."""
    return sum(numbers[1:], numbers[0])


def _any(items: Iterable[Any], /) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def _all(items: Iterable[Any], /) -> bool:
    return not _any(not item for item in items)


def _extreme(is_better: Any, *given: Any, key: Any = None, default: Any = ABSENT) -> Any:
    best = best_key = ABSENT
    for item in given[0] if len(given) == 1 else given:
        item_key = item if key is None else key(item)
        if best is ABSENT or is_better(item_key, best_key):
            best, best_key = item, item_key
    if best is ABSENT and default is ABSENT:
        raise ValueError("min() or max() of an empty sequence")
    return default if best is ABSENT else best


def _min(*given: Any, **options: Any) -> Any:
    return _extreme(operator.lt, *given, **options)


def _max(*given: Any, **options: Any) -> Any:
    return _extreme(operator.gt, *given, **options)


class _Map:
    """Unlike a generator, it goes on after an exception, and a StopIteration from its function ends a loop."""

    def __init__(self, function: Any, items: Iterator[Any]) -> None:
        self.function, self.items = function, items

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self.function(*next(self.items))


class _Filter(_Map):
    def __next__(self) -> Any:
        while True:
            item = next(self.items)
            if item if self.function is None else self.function(item):
                return item


def _map(function: Any, *iterables: Iterable[Any], strict: bool = False) -> Iterator[Any]:
    return _Map(function, zip(*iterables, strict=strict))


def _filter(function: Any, items: Iterable[Any]) -> Iterator[Any]:
    return _Filter(function, iter(items))


def _reduce(function: Any, items: Iterable[Any], /, initial: Any = ABSENT) -> Any:
    total = initial
    for item in items:
        total = item if total is ABSENT else function(total, item)
    if total is ABSENT:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


def product(items: Iterable[Any], /, *, start: Any = 1) -> Any:
    return _reduce(operator.mul, items, start)


def order_of(keys: list[Any], reverse: bool) -> list[int]:
    """A trace calls this as it is, with constants."""
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)


def _sorted(items: Iterable[Any], /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    listed = list(items)
    return [listed[place] for place in order_of(listed if key is None else [key(item) for item in listed], reverse)]


def _sort(items: list[Any], /, **options: Any) -> None:
    items[:] = _sorted(items, **options)


def chained(iterables: Iterable[Iterable[Any]]) -> Iterator[Any]:
    return (item for items in iterables for item in items)


def _chain(*iterables: Iterable[Any]) -> Iterator[Any]:
    return chained(iterables)


def _starmap(function: Any, items: Iterable[Any], /) -> Iterator[Any]:
    return _Map(function, iter(items))


def next_or(iterator: Any, default: Any) -> Any:
    try:
        return next(iterator)
    except StopIteration:
        return default


def _hasattr(value: Any, name: str) -> bool:
    return getattr(value, name, ABSENT) is not ABSENT


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def contains(items: Iterable[Any], wanted: Any) -> bool:
    return _any((type(item) is type(wanted) is not int and item is wanted) or item == wanted for item in items)


def items_by_next(iterator: Any) -> Iterator[Any]:
    while (item := next(iterator, DONE)) is not DONE:
        yield item


def items_by_index(sequence: Any) -> Iterator[Any]:
    index = 0
    while True:
        try:
            item = sequence[index]
        except IndexError:
            return
        yield item
        index += 1


def items_reversed(sequence: Any) -> Iterator[Any]:
    return (sequence[index] for index in reversed(range(len(sequence))))


def pairs_of(source: Any) -> Iterator[tuple[Any, Any]]:
    """What `dict` reads from its argument."""
    if hasattr(source, "keys"):
        return ((key, source[key]) for key in list(source.keys()))
    return ((key, value) for key, value in source)


def construct(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    made = object.__new__(kind) if kind.__new__ is object.__new__ else kind.__new__(kind, *args, **kwargs)
    if isinstance(made, kind) and type(made).__init__ is not object.__init__:
        type(made).__init__(made, *args, **kwargs)
    elif kind.__new__ is object.__new__ and (args or kwargs):
        raise TypeError(f"{kind.__name__}() takes no arguments")
    return made


def binary(methods: list[tuple[Any, Any, Any]], name: str, a: Any, b: Any) -> Any:
    """An operator, given the special methods to try in turn, each with its operands."""
    for method, first, second in methods:
        if (result := method(first, second)) is not NotImplemented:
            return result
    if name in ("eq", "ne"):
        return (a is b) == (name == "eq")
    raise TypeError(f"unsupported operand types for {name}: '{type(a).__name__}' and '{type(b).__name__}'")


def differs(a: Any, b: Any) -> Any:
    """`object.__ne__`"""
    result = type(a).__eq__(a, b)  # type: ignore[call-arg]
    return result if result is NotImplemented else not result


STANDS_FOR: dict[type, type] = {_Map: map, _Filter: filter}
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    sum: _sum, any: _any, all: _all, min: _min, max: _max, map: _map, filter: _filter, sorted: _sorted,
    list.sort: _sort, functools.reduce: _reduce, math.prod: product, itertools.chain: _chain, hasattr: _hasattr,
    is_tensor: _is_tensor, object.__ne__: differs, itertools.starmap: _starmap, **standard_library.REPLACEMENTS,
}  # fmt: skip


def accumulate(leaves: list[Any], gradients: list[Any]) -> None:
    for leaf, gradient in zip(leaves, gradients):  # noqa: B905
        if gradient is not None and leaf.grad is None:
            leaf.grad = gradient
        elif gradient is not None:
            with no_grad():
                leaf.grad.add_(gradient)


def clear_gradients(tensors: Any, set_to_none: bool) -> None:
    for tensor in tensors:
        if set_to_none:
            tensor.grad = None
        elif tensor.grad is not None:
            (tensor.grad.detach_() if tensor.grad.requires_grad else tensor.grad).zero_()


def zero_grad(optimizer: Any, set_to_none: bool) -> None:
    for group in optimizer.param_groups:
        clear_gradients(group["params"], set_to_none)
