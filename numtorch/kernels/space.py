"""What a TensorIterator asks of a device: loops over a shape, with operands that stride through it."""

from __future__ import annotations

from typing import NamedTuple

from numtorch.dtypes import DType
from numtorch.kernels.scalar import Program


class Operand(NamedTuple):
    dtype: DType
    strides: tuple[int, ...]  # in bytes, one for each dimension of the loop
    # "memory": an address is passed at launch. "number": a Python number is passed instead.
    # "position": nothing is passed, and each element's value is its own offset.
    source: str = "memory"
    displaced_by: int | None = None  # the operand whose values are added to this one's addresses


class Space(NamedTuple):
    """Dimensions run from the fastest to the slowest. Outputs stand before inputs."""

    sizes: tuple[int, ...]
    operands: tuple[Operand, ...]
    outputs: int


class Fold(NamedTuple):
    """A reduction, as four programs over an accumulator. Numbers stand last among its inputs."""

    start: Program  # () -> accumulator
    step: Program  # (accumulator, *inputs that are not numbers) -> accumulator
    combine: Program  # (accumulator, accumulator) -> accumulator
    finish: Program  # (accumulator, *numbers) -> output


class Product(NamedTuple):
    """result = A @ B (+ addend), with strides in elements. The result's and the addend's rows are contiguous."""

    rows: int
    columns: int
    depth: int
    a_row: int
    a_column: int
    b_row: int
    b_column: int
    has_addend: int
    addend_row: int
