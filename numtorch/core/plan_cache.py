"""The caches of plans, which are bounded in entries and in bytes.

A hit is `functools.lru_cache`'s alone. At a miss the new plan is weighed, and a cache that is too heavy starts afresh.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from numtorch import dtypes
from numtorch.kernels import recording
from numtorch.kernels.cpu import heap, pool

F = TypeVar("F", bound=Callable[..., Any])

MAX_ENTRIES = 1 << 10
MAX_BYTES, MAX_TOTAL_BYTES = 8 << 20, 96 << 20  # of one cache, and of all
ENTRY_BYTES, ITEM_BYTES = 1000, 200  # estimates: for any plan, and for each argument or part of it


class _Cache:
    total_bytes = 0

    def __init__(self, plan: Callable[..., Any]) -> None:
        @functools.wraps(plan)
        def weighed(*arguments: Any, **named: Any) -> Any:
            before = recording.prepared_bytes + heap.usage().live_bytes
            result = plan(*arguments, **named)
            held = max(recording.prepared_bytes + heap.usage().live_bytes - before, 0)
            self._admit(ENTRY_BYTES + held + ITEM_BYTES * (_count(arguments) + _count(result)))
            return result

        self.lookup, self.bytes = functools.lru_cache(MAX_ENTRIES)(weighed), 0
        _ALIVE.add(weakref.ref(self, _ALIVE.discard))

    def _admit(self, weight: int) -> None:
        if self.lookup.cache_info().currsize == MAX_ENTRIES:  # one of about the mean weight will leave
            self._add(-(self.bytes // MAX_ENTRIES))
        if self.bytes + weight > MAX_BYTES:
            self.clear()
        if _Cache.total_bytes + weight > MAX_TOTAL_BYTES:
            max(_caches(), key=lambda cache: cache.bytes).clear()
        self._add(weight)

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


def planned(plan: F) -> F:
    """Cache a function of specs and plain settings. Ops do their checks in one, so a repeated call skips them."""
    return cast(F, _Cache(plan).lookup)


_ALIVE: set[weakref.ref[_Cache]] = set()  # users' kernels come and go
dtypes.ON_DEFAULT_CHANGE.append(clear_all)
pool.ON_RESIZE.append(clear_all)
