"""Whether some words of memory still hold what they did."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable

from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.jit.lang import WORDS, Pointer, as_pointer
from numtorch.kernels.space import Launch


def differ(table: Pointer, count: int) -> int:
    changes = 0
    for i in range(count):
        changes |= as_pointer(table[2 * i], WORDS)[0] ^ table[2 * i + 1]
    return changes != 0


def plan_comparison(addresses: Iterable[int]) -> Launch:
    """The launch fails once one has changed. It holds the GIL, and the caller keeps the memory alive."""
    table = [word for each in addresses for word in (each, ctypes.c_int64.from_address(each).value)]
    return prepare(differ, table, len(table) // 2, blocks=1, work=0, writes=())
