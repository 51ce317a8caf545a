"""The map loop. A block loads all the inputs of its tile before it stores, so an output may also be an input."""

from __future__ import annotations

import math

from numtorch.compiler._triton.kernel import TILE, Axis, Kernel, Walk, can_walk, steps
from numtorch.compiler._triton.printer import can_print, statements
from numtorch.kernels.scalar import Program
from numtorch.kernels.space import Space

_SIDE = math.isqrt(TILE)


def _axes(space: Space) -> list[Axis]:
    """One; but a square where some operand is transposed, so that it too is accessed in runs."""
    dims = range(len(space.sizes))
    for operand in space.operands:
        own = steps(operand)
        if operand.source == "memory" and abs(own[0]) > 1 and 1 in own:
            across = own.index(1)
            if min(space.sizes[0], space.sizes[across]) >= _SIDE:
                rows = [across, *(dim for dim in dims[1:] if dim != across)]
                return [Axis("y", rows, _SIDE), Axis("x", [0], _SIDE)]
    return [Axis("x", dims, TILE)]


def map_kernel(program: Program, space: Space) -> Kernel | None:
    if not (can_walk(space) and can_print(program)):
        return None
    axes = _axes(space)
    walk = Walk(space, axes, lambda operand: program.only_rounds(operand - space.outputs))
    if len(axes) == 1:
        body = walk.place(axes[0], f"{walk.block} * {TILE}")
    else:
        y, x = axes
        body = [*walk.split_block(x), *walk.place(x, f"block * {_SIDE}"), *walk.place(y, f"rest * {_SIDE}")]
    loads, inputs = walk.read_all(range(space.outputs, len(space.operands)))
    arithmetic, outputs = statements(program, inputs, "v")
    stores = [line for number, value in enumerate(outputs) for line in walk.write(number, value, axes)]
    blocks = math.prod(map(walk.tiles, axes))
    return walk.kernel("pointwise", [*body, *loads, *arithmetic, *stores], blocks, len(arithmetic))
