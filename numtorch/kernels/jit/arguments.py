"""How a kernel's arguments reach it.

A launch is prepared once, with a tree of arguments that mirrors the kernel's parameters, and then run many times:

| In the tree | The kernel sees | It comes from |
| --- | --- | --- |
| `pointer(dtype)`, `INT`, `FLOAT` | a pointer, int64, float64 | each launch's arguments, in order |
| `reference(int | float | complex)` | the address of the number | each launch's arguments, in order |
| `Addresses(count)`, last | the address of the first of their slots | the rest of each launch's arguments |
| `BLOCK` | the number of the block to compute | the pool |
| `Scratch(dtype, count)` | a pointer to this thread's own memory, 64-byte aligned | the pool |
| an int, bool or float | int64 or float64 | the prepared launch |
| a list of ints | a pointer to int64s | the prepared launch |
| a tuple or NamedTuple | the same tuple | its members |
| `Fixed(int)` | int64 | the machine code |
| `Static(value)`, a `Body` | a token for the primitives in `lang` | the machine code |
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numtorch.dtypes import DType
from numtorch.kernels.jit.body import Body
from numtorch.kernels.jit.lang import Static
from numtorch.kernels.traced import TracedFloat, TracedInt

SLOT_WORDS = 2  # each launch argument gets room for a complex number


class Conversion(enum.IntEnum):
    """How the launcher reads one Python argument into its slot."""

    INT = 0
    FLOAT = 1
    COMPLEX = 2


@dataclass(frozen=True)
class Leaf:
    """One parameter, as the compiler sees it: where its word comes from, and what the word means."""

    source: str  # passed, reference, block, scratch, stored, table, fixed, static or body
    type: Any  # int, float, complex, or the dtype that it points to; for the last three, the value


@dataclass(frozen=True)
class Scratch:
    dtype: DType
    count: int


@dataclass(frozen=True)
class Addresses:
    """The machine code is the same for any number of them."""

    count: int


@dataclass(frozen=True)
class Group:
    """A tuple of parameters, as the compiler sees it."""

    type: type
    members: tuple[Leaf | Group, ...]


BLOCK, INT, FLOAT = Leaf("block", int), Leaf("passed", int), Leaf("passed", float)
_STORED_INT, _STORED_FLOAT = Leaf("stored", int), Leaf("stored", float)
_CONVERSIONS: dict[Any, Conversion] = {float: Conversion.FLOAT, complex: Conversion.COMPLEX}


def pointer(dtype: DType) -> Leaf:
    return Leaf("passed", dtype)


def reference(number_type: type) -> Leaf:
    return Leaf("reference", number_type)


def Fixed(value: int) -> Leaf:
    return Leaf("fixed", int(value))


class Flattened(NamedTuple):
    signature: Group
    conversions: list[Conversion]
    words: list[Any]  # ints and floats
    scratch_bytes: int


@dataclass
class _Flattener:
    conversions: list[Conversion] = field(default_factory=list)
    words: list[Any] = field(default_factory=list)
    tables: list[tuple[int, list[int]]] = field(default_factory=list)
    scratch_bytes: int = 0

    def visit(self, node: Any) -> Any:
        if isinstance(node, int | TracedInt):
            self.words.append(node)
            return _STORED_INT
        if isinstance(node, Body):
            return Leaf("body", node)
        if isinstance(node, tuple):
            return Group(type(node), tuple(map(self.visit, node)))
        if isinstance(node, Leaf):
            if node.source in ("passed", "reference"):
                self.conversions.append(_CONVERSIONS.get(node.type, Conversion.INT))
            return node
        if isinstance(node, Addresses):
            self.conversions += [Conversion.INT] * node.count
            return reference(int)
        if isinstance(node, Static):
            return Leaf("static", node.value.pinned() if isinstance(node.value, TracedInt) else node.value)
        if isinstance(node, float | TracedFloat):
            self.words.append(node)
            return _STORED_FLOAT
        if isinstance(node, Scratch):
            self.words.append(self.scratch_bytes)
            self.scratch_bytes += -(-node.count * node.dtype.itemsize // 64) * 64
            return Leaf("scratch", node.dtype)
        self.tables.append((len(self.words), node))
        self.words.append(0)
        return Leaf("table", int)


def flatten(arguments: tuple[Any, ...]) -> Flattened:
    """Split a tree of arguments into what selects the machine code and what a prepared launch stores."""
    flattener = _Flattener()
    signature = flattener.visit(arguments)
    words = flattener.words
    for slot, table in flattener.tables:
        words[slot] = len(words)
        words += table
    return Flattened(signature, flattener.conversions, words, flattener.scratch_bytes)
