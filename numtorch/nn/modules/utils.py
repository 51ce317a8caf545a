"""Small helpers, under the names that other packages import."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any


def _ntuple(n: int, name: str = "parse") -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(value) if isinstance(value, Iterable) else (value,) * n


_single, _pair, _triple, _quadruple = map(_ntuple, (1, 2, 3, 4))


def _reverse_repeat_tuple(t: Sequence[int], n: int) -> tuple[int, ...]:
    return tuple(value for value in reversed(t) for _ in range(n))


def _list_with_default(out_size: Any, defaults: Sequence[int]) -> Any:
    """The sizes, with each None replaced by the input's size in that place, counted from the end."""
    if isinstance(out_size, int):
        return out_size
    if len(defaults) <= len(out_size):
        raise ValueError(f"expected an input of at least {len(out_size) + 1} dimensions, got {len(defaults)}")
    return [own if size is None else size for size, own in zip(out_size, defaults[-len(out_size) :], strict=True)]


def consume_prefix_in_state_dict_if_present(state_dict: dict[str, Any], prefix: str) -> None:
    """Strip a prefix, such as "module.", from the keys that have it, in place."""
    metadata = getattr(state_dict, "_metadata", {})
    for entries in (state_dict, metadata):
        for key in list(entries):
            if key.startswith(prefix) or (entries is metadata and key + "." == prefix):
                entries[key[len(prefix) :]] = entries.pop(key)
