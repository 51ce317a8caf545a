"""Python's own containers in a trace. Their methods are called as they are, once nothing unguarded can be reached."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

from numtorch.compiler._capture import polyfills, rules
from numtorch.compiler._capture.errors import CannotTrace
from numtorch.compiler._capture.helpers import ABSENT
from numtorch.compiler._symbolic import SymbolicNumber
from numtorch.core import Size, Tensor

if TYPE_CHECKING:
    from numtorch.compiler._capture.tracer import Tracer

KINDS: tuple[type, ...] = (*rules.MUTABLE_CONTAINERS, tuple, frozenset, Size, *rules.VIEWS)
_KEYED = frozenset({
    "__getitem__", "__setitem__", "__delitem__", "__contains__", "get", "pop", "setdefault", "move_to_end", "add",
    "discard", "remove",
})  # fmt: skip
_SEQUENCES = list, tuple, collections.deque
_NUMBERED = frozenset({
    "__getitem__", "__setitem__", "__delitem__", "insert", "pop", "rotate", "__mul__", "__rmul__", "__imul__",
})  # fmt: skip
_COMPARING = frozenset("index count remove __contains__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__".split())  # noqa: SIM905
_COMBINING = frozenset({
    "__add__", "__radd__", "__or__", "__ror__", "__ior__", "__and__", "__rand__", "__iand__", "__sub__", "__rsub__",
    "__isub__", "__xor__", "__rxor__", "__ixor__",
})  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False)
class Identity:
    """What `id` gives. It serves as a key, but is no number."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _has_equality(tracer: Tracer, value: Any) -> bool:
    return tracer.classes.method(value, "__eq__") is not object.__eq__


def key(tracer: Tracer, value: Any) -> Any:
    """For a dict or a set: something whose hash and equality run no code of the user's."""
    if isinstance(value, SymbolicNumber):
        return value.specialised()
    if isinstance(value, tuple):
        if type(value) not in (tuple, Size) and plain(tracer, value):
            return value
        return type(value)(key(tracer, each) for each in value)
    if not (rules.is_constant_key(value) or isinstance(value, Identity | frozenset)):
        has_equality = not isinstance(value, Tensor) and _has_equality(tracer, value)
        if has_equality or tracer.classes.method(value, "__hash__") is not object.__hash__:
            raise CannotTrace(f"a {type(value).__name__} is used as a key")
        tracer.heap.compared(value)
    return value


def plain(tracer: Tracer, value: Any, leaf: Callable[[Any], Any] | None = None) -> Any:
    """A copy in which all containers are open. `leaf` is asked about what is no constant; by default it is refused."""
    kind = type(value)
    if rules.is_atom(value) or rules.is_named(value) or kind is Identity:
        return value
    if kind is slice:
        return slice(*(plain(tracer, each, leaf) for each in (value.start, value.stop, value.step)))
    if kind in (dict, collections.OrderedDict):
        return kind({name: plain(tracer, each, leaf) for name, each in tracer.heap.opened(value).items()})
    if kind is Size:  # its constructor would refuse what stands for a size
        return tuple.__new__(Size, [plain(tracer, each, leaf) for each in value])
    if kind in (list, set, frozenset, tuple) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return getattr(kind, "_make", kind)([plain(tracer, each, leaf) for each in tracer.heap.opened(value)])
    if leaf is not None:
        return leaf(value)
    if kind is collections.deque:
        return _copied_deque(tracer, value, plain)
    if isinstance(value, SymbolicNumber):
        return value.specialised()
    raise CannotTrace(f"the value of a {'tensor' if isinstance(value, Tensor) else kind.__name__} is needed")


def _copied_deque(tracer: Tracer, value: Any, copied: Callable[[Tracer, Any], Any]) -> Any:
    opened = tracer.heap.opened(value)
    return collections.deque([copied(tracer, each) for each in opened], opened.maxlen)


def comparable(tracer: Tracer, value: Any) -> Any:
    def leaf(each: Any) -> Any:
        if type(each) is collections.deque:
            return _copied_deque(tracer, each, comparable)
        if not isinstance(each, SymbolicNumber):
            if _has_equality(tracer, each):
                raise CannotTrace(f"a {type(each).__name__} inside a container is compared")
            tracer.heap.compared(each)
        return each

    return plain(tracer, value, leaf)


def iterable(tracer: Tracer, value: Any) -> Any:
    """Something with the same items, over which built-in code may iterate."""
    if type(value) in KINDS or rules.is_atom(value):
        return tracer.heap.opened(value)
    iterator = tracer.result_of(iter, value)
    is_built_in = not isinstance(tracer.classes.method(iterator, "__next__"), FunctionType)
    if is_built_in and id(iterator) not in tracer.heap.foreign:
        return iterator
    return tracer.result_of(polyfills.items_by_next, iterator)


def _items(tracer: Tracer, kind: type, source: Any) -> Any:
    """What a container of that kind takes from `source`. An iterator is not run ahead: it may read the container."""
    is_stored = type(source) in KINDS
    if issubclass(kind, dict):
        is_plain = type(source) in (dict, collections.OrderedDict, collections.defaultdict)
        pairs = tracer.heap.opened(source).items() if is_plain else tracer.result_of(polyfills.pairs_of, source)
        items: Any = ((key(tracer, name), value) for name, value in pairs)
        return list(items) if is_plain else items
    items = iterable(tracer, source)
    if issubclass(kind, _SEQUENCES) or type(source) in (set, frozenset):  # whose items have been keys
        return items
    items = (key(tracer, each) for each in items)
    return list(items) if is_stored else items


def construct(tracer: Tracer, kind: type, *args: Any, **kwargs: Any) -> Any:
    first = args[:1] if kind is collections.defaultdict else ()
    if kind is tuple and args and type(args[0]) is tuple:
        return args[0]
    if kind is collections.deque:
        given, *limit = args or [kwargs.pop("iterable", ())]
        return tracer.natively(kind, _items(tracer, kind, given), *plain(tracer, limit), **plain(tracer, kwargs))
    return tracer.natively(kind, *first, *[_items(tracer, kind, each) for each in args[len(first) :]], **kwargs)


def _without_opening(tracer: Tracer, name: str, own: Any, args: Sequence[Any]) -> Any:
    """The result, for the few methods that need little of a container. Else ABSENT."""
    heap = tracer.heap
    if name == "__len__" and rules.base_of(own):
        return heap.length(own)
    if isinstance(own, list) and name in ("append", "__getitem__"):
        return (heap.append if name == "append" else heap.item)(own, *args)
    if not isinstance(own, dict) or name not in ("__getitem__", "__setitem__", "__contains__", "get"):
        return ABSENT
    if name == "__setitem__":
        return heap.set_entry(own, *args)
    found = heap.entry(own, args[0])
    if name == "__contains__":
        return found is not ABSENT
    if found is not ABSENT or name == "get":
        return (*args[1:], None)[0] if found is ABSENT else found
    if isinstance(own, collections.defaultdict) and (factory := heap.opened(own).default_factory) is not None:
        heap.set_entry(own, args[0], made := tracer.result_of(factory))
        return made
    if isinstance(missing := tracer.classes.method(own, "__missing__"), FunctionType):
        return tracer.result_of(missing, own, args[0])
    raise tracer.raised(KeyError(args[0]))


def call_method(tracer: Tracer, method: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    name, heap, is_sequence = method.__name__, tracer.heap, isinstance(own, _SEQUENCES)
    if name in _KEYED and not is_sequence and args:
        args = (key(tracer, args[0]), *args[1:])
    elif name in _NUMBERED and args:
        args = (plain(tracer, args[0]), *args[1:])
    if (result := _without_opening(tracer, name, own, args)) is not ABSENT:
        return result
    if name in ("__repr__", "__hash__", "__reduce__", "__reduce_ex__", "__sizeof__"):
        return tracer.natively(method, plain(tracer, own), *args)
    if name == "__contains__" and (is_sequence or isinstance(own, rules.VIEWS[1::3] + rules.VIEWS[2::3])):
        return tracer.result_of(polyfills.contains, own, *args)
    if name in _COMPARING and (is_sequence or name not in _KEYED):
        given = [
            comparable(tracer, list(each) if is_sequence and type(each) in rules.VIEWS else each)
            if isinstance(each, KINDS) or name[0] != "_"
            else each
            for each in args
        ]
        copy = own if type(own) in rules.VIEWS else comparable(tracer, own)
        return tracer.natively(method, heap.opened(own) if name == "remove" else copy, *given)
    if type(own) in rules.VIEWS:
        args = tuple(_items(tracer, set, each) for each in args)
    elif name in _COMBINING and not (name == "__ior__" and isinstance(own, dict)):
        args = tuple(heap.opened(each) if isinstance(each, KINDS) else each for each in args)
    elif name == "__setitem__" and isinstance(args[0], slice):
        args = args[0], _items(tracer, list, args[1])
    elif name == "__init__" and isinstance(own, collections.deque):
        raise CannotTrace("a deque is initialised again")
    elif name in ("extend", "extendleft", "__iadd__", "__ior__", "update", "__init__") or (
        isinstance(own, set | frozenset) and name not in _KEYED
    ):
        first = args[:1] if name == "__init__" and isinstance(own, collections.defaultdict) else ()
        args = (*first, *(_items(tracer, type(own), each) for each in args[len(first) :]))
    if name == "copy" and type(own) is not type(heap.opened(own)) and isinstance(own, collections.OrderedDict):
        raise CannotTrace(f"a {type(own).__name__} is copied")
    result = tracer.natively(method, heap.opened(own), *args, **kwargs)
    if type(result) in rules.VIEWS:
        tracer.recipes[id(result)] = result, method, own
    return heap.unopened(result)
