"""Small helpers, under the names that other packages import."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any


def _ntuple(n: int, name: str = "parse") -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(value) if isinstance(value, Iterable) else (value,) * n


_single, _pair, _triple, _quadruple = map(_ntuple, (1, 2, 3, 4))


def _reverse_repeat_tuple(t: Sequence[int], n: int) -> tuple[int, ...]:
    return tuple(value for value in reversed(t) for _ in range(n))


def consume_prefix_in_state_dict_if_present(state_dict: dict[str, Any], prefix: str) -> None:
    """Strip a prefix, such as "module.", from the keys that have it, in place."""
    metadata = getattr(state_dict, "_metadata", {})
    for entries in (state_dict, metadata):
        for key in list(entries):
            if key.startswith(prefix) or (entries is metadata and key + "." == prefix):
                entries[key[len(prefix) :]] = entries.pop(key)
