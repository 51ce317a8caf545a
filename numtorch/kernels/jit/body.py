"""The body of a generated loop: scalar programs, and how they reach their operands along the innermost dimension.

Numba compiles a loop once per number of operands, calling its body by name. The body is printed apart and inlined by
LLVM, so a new op, dtype or stride pattern does not go through Numba's type inference again.
"""

from __future__ import annotations

from typing import NamedTuple

from numtorch.dtypes import DType
from numtorch.kernels.scalar import Program


class Stream(NamedTuple):
    """One input or output of a program."""

    operand: int  # which of the loop's addresses it starts from
    dtype: DType
    pattern: str  # "contiguous", "broadcast", "strided", or "fixed": contiguous lanes that stay where they are
    is_position: bool = False  # its value is its address itself, and no memory is read
    displaced_by: Stream | None = None  # int64s that are added to its addresses
    offset: int = 0  # in elements


class Statement(NamedTuple):
    """outputs = program(inputs), for so many lanes at once."""

    outputs: tuple[Stream, ...]
    program: Program
    inputs: tuple[Stream, ...]
    lanes: int
    is_masked: bool = False  # whether lanes past the end of the row are left out; then no stream may be scattered


class Body(NamedTuple):
    operand_count: int
    statements: tuple[Statement, ...]
