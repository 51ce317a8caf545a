"""Many short products with one B, as a recurrent layer makes them. B is packed once.

A thread is given the same panels of B each time, so they stay in its cache.
"""

from __future__ import annotations

from numtorch.dtypes import DType
from numtorch.kernels.cpu.gemm import MAX_DEPTH_BYTES, PARALLEL_WORK
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.tile import ROWS, multiply_rows, pack_panel, panel_registers
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, pointer
from numtorch.kernels.jit.lang import Pointer, Static, lanes, lesser
from numtorch.kernels.space import Launch, Product, ceil_div, round_up


def pack(block: int, packed: Pointer, b: Pointer, shape: Product, width: Static) -> None:
    left = block * lanes(b, width)
    source = b + left * shape.b_column
    pack_panel(
        packed + left * shape.depth, source, shape.b_row, shape.b_column, shape.depth, shape.columns - left, width
    )


def multiply(
    block: int, c: Pointer, a: Pointer, packed: Pointer, addend: Pointer, shape: Product, breadth: int, reach: int,
    width: Static,
) -> None:  # fmt: skip
    panel, c_row = lanes(c, width), shape.columns
    for left in range(block * breadth, lesser((block + 1) * breadth, shape.columns), panel):
        start, start_row, has_start = addend + left, shape.addend_row, shape.has_addend != 0
        columns = lesser(panel, shape.columns - left)
        for k in range(0, shape.depth, reach):
            for row in range(0, shape.rows, ROWS):
                multiply_rows(
                    c + (row * c_row + left), c_row, lesser(ROWS, shape.rows - row), columns,
                    a + (row * shape.a_row + k * shape.a_column), shape.a_row, shape.a_column,
                    packed + (left * shape.depth + k * panel), panel, 0, lesser(reach, shape.depth - k),
                    start + row * start_row, start_row, has_start, 0, width,
                )  # fmt: skip
            start, start_row, has_start = c + left, c_row, True


def _panel(dtype: DType, product: Product) -> tuple[Static, int]:
    registers = panel_registers(dtype, product.columns)
    return Static(registers), registers * target.host().lanes(dtype)


def plan_packing(dtype: DType, product: Product) -> tuple[int, Launch]:
    """The packed size in elements, and the launch, which takes that buffer and B. A's shape does not matter."""
    width, panel = _panel(dtype, product)
    size = round_up(product.columns, panel) * product.depth
    blocks = ceil_div(product.columns, panel)
    return size, prepare(pack, BLOCK, *[pointer(dtype)] * 2, product, width, blocks=blocks, work=size)


def plan_matmul(dtype: DType, product: Product) -> Launch:
    """Launched with the addresses of the contiguous result, A, the packed B and the addend. The depth is not zero."""
    width, panel = _panel(dtype, product)
    work = max(product.rows, ROWS) * product.columns * product.depth
    breadth = round_up(ceil_div(product.columns, ceil_div(4 * work, PARALLEL_WORK)), panel)
    reach = MAX_DEPTH_BYTES // 2 // dtype.itemsize  # a slice of one panel stays in the L1 cache while all rows pass
    return prepare(
        multiply, BLOCK, *[pointer(dtype)] * 4, product, breadth, reach, width,
        blocks=ceil_div(product.columns, breadth), work=work // 8,
    )  # fmt: skip
