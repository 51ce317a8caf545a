"""The caches of plans, which have two levels, and are bounded in entries and in bytes.

A hit is `functools.lru_cache`'s alone. A miss tries the templates for such arguments (see `plan_templates`), and only
then the planning function. New plans are weighed, and a cache that is too heavy starts afresh.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from numtorch import dtypes
from numtorch.kernels import recording
from numtorch.kernels.cpu import heap, pool

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

MAX_ENTRIES = 1 << 10
MAX_BYTES, MAX_TOTAL_BYTES = 8 << 20, 96 << 20  # of one cache, and of all
ENTRY_BYTES, ITEM_BYTES = 1000, 200  # estimates: for any plan, and for each argument or part of it
# Making a template takes about as long as planning so many times. A model whose shapes repeat seldom gets there.
MISSES_BEFORE_A_TEMPLATE = 16
MAX_ATTEMPTS, MAX_FAMILIES = 48, 128  # at templates for one family of arguments; of those in one cache
FILLED_BYTES, BATCH = 2500, 64  # plans from templates are weighed so many at a time
MAX_ARGUMENTS = 64  # a template for more would be slow to compile, and seldom fit again
ON_CLEAR: list[Callable[[], None]] = []  # for what else holds plans
MISS: Any = object()  # what a template returns when a guard fails


class _Parts(dict[type, Any]):
    """By an argument's class, what stands for it in the key of templates: the class, if they take it apart."""

    def __missing__(self, kind: type) -> Any:
        self[kind] = part = kind if kind is int or issubclass(kind, tuple) else None
        return part


class _Keys(dict[int, Callable[..., Any]]):
    """By the number of arguments, the function that gives the key of their templates. A loop takes twice as long."""

    def __missing__(self, count: int) -> Callable[..., Any]:
        from numtorch.core.spec import Spec  # which needs this module

        names = [f"a{place}" for place in range(count)]
        parts = "".join(f"{name}.kind if type({name}) is Spec else parts[type({name})] or {name}, " for name in names)
        source = f"lambda {', '.join(names)}: ({parts})" if count <= MAX_ARGUMENTS else "lambda *_: None"
        return self.setdefault(min(count, MAX_ARGUMENTS + 1), eval(source, {"Spec": Spec, "parts": _PARTS}))


_PARTS, _KEYS = _Parts(), _Keys()


class _Family:
    """Calls that differ only in sizes and strides."""

    def __init__(self, numbers: list[int]) -> None:
        self.first, self.varies = numbers, [False] * len(numbers)
        self.wait, self.attempts = MISSES_BEFORE_A_TEMPLATE, 0


class _Cache:
    total_bytes = 0

    def __init__(self, plan: Callable[..., Any]) -> None:
        self._plan, self._families = plan, dict[Any, _Family]()
        self._templates: dict[Any, list[Callable[..., Any]]] = {}
        templates_for, countdown, miss, keys = self._templates.get, itertools.cycle(range(BATCH)), MISS, _KEYS

        @functools.wraps(plan)
        def at_miss(*arguments: Any, **named: Any) -> Any:
            if (templates := templates_for(key := keys[len(arguments)](*arguments))) and not named:
                for fill in templates:
                    if (result := fill(*arguments)) is not miss:
                        if fill is not templates[0]:
                            templates[:] = [fill, *(each for each in templates if each is not fill)]
                        if not next(countdown):
                            self._admit(FILLED_BYTES, BATCH)
                        return result
            before = recording.prepared_bytes + heap.usage().live_bytes
            result = plan(*arguments, **named)
            held = max(recording.prepared_bytes + heap.usage().live_bytes - before, 0)
            self._admit(ENTRY_BYTES + held + ITEM_BYTES * (_count(arguments) + _count(result)))
            if key and not named and recording.local.recorder is None:
                self._learn(key, arguments, result)
            return result

        self.lookup, self.bytes = functools.lru_cache(MAX_ENTRIES)(at_miss), 0
        vars(self.lookup)["uncached"] = plan
        _ALIVE.add(weakref.ref(self, _ALIVE.discard))

    def _learn(self, key: Any, arguments: tuple[Any, ...], result: Any) -> None:
        """Note which numbers vary among such calls, and make a template once there have been enough of them."""
        from numtorch.core import plan_templates  # which needs specs, as they need this module

        numbers: list[int] = []
        try:
            outline = plan_templates.outline(arguments, numbers)
        except plan_templates.Unsupported:
            return
        if (family := self._families.get(outline)) is None:
            if len(self._families) >= MAX_FAMILIES:
                self.forget_templates()
            family = self._families[outline] = _Family(numbers)
        family.varies = [had or a != b for had, a, b in zip(family.varies, family.first, numbers, strict=True)]
        family.wait -= 1
        if family.wait <= 0 and family.attempts < MAX_ATTEMPTS:
            made = plan_templates.template(
                self._plan, arguments, result, set(itertools.compress(numbers, family.varies))
            )
            family.attempts += 1 if made else 8
            family.wait = family.attempts
            self._templates[key] = ([made] if made else []) + self._templates.get(key, [])

    def forget_templates(self) -> None:
        self._families.clear()
        self._templates.clear()

    def _admit(self, weight: int, count: int = 1) -> None:
        if self.lookup.cache_info().currsize == MAX_ENTRIES:  # as many of about the mean weight will leave
            self._add(-(self.bytes // MAX_ENTRIES) * count)
        if self.bytes + weight * count > MAX_BYTES:
            self.clear()
        if _Cache.total_bytes + weight * count > MAX_TOTAL_BYTES:
            max(_caches(), key=lambda cache: cache.bytes).clear()
        self._add(weight * count)

    def _add(self, weight: int) -> None:
        self.bytes += weight
        _Cache.total_bytes += weight

    def clear(self) -> None:
        self.lookup.cache_clear()
        self._add(-self.bytes)

    def __del__(self) -> None:
        type(self).total_bytes -= self.bytes


def _caches() -> list[_Cache]:
    return [cache for reference in list(_ALIVE) if (cache := reference())]


def _count(value: Any) -> int:
    """The objects in nested lists and tuples. A number is a fraction of one."""
    if not isinstance(value, list | tuple):
        return 1
    return len(value) // 5 if value and type(value[0]) is type(value[-1]) is int else sum(map(_count, value))


def clear_all() -> None:
    for cache in _caches():
        cache.clear()
        cache.forget_templates()
    for callback in ON_CLEAR:
        callback()


class Planned(Protocol[P, R]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    def uncached(self, *args: P.args, **kwargs: P.kwargs) -> R: ...


def planned(plan: Callable[P, R]) -> Planned[P, R]:
    """Cache a function of specs and plain settings. Ops do their checks in one, so a repeated call skips them.

    One plan may call another with specs. To pass it sizes, it must call that one's `uncached`, or it gets no template.
    """
    return cast(Any, _Cache(plan).lookup)


_ALIVE: set[weakref.ref[_Cache]] = set()  # users' kernels come and go
dtypes.ON_DEFAULT_CHANGE.append(clear_all)
pool.ON_RESIZE.append(clear_all)
