"""Convolution with fewer multiplications (Winograd, 1980; Lavin and Gray, 2016).

Tiles of the images, and the weights, are taken to a basis where convolution is a product element by element. With 6x6
tiles and 3x3 weights, 36 products then give 16 results, in the place of 144. Summed over the channels, each of the 36
is a matrix product, so this is a blocked GEMM whose packing and unpacking change the basis.

All three operands are planes that are cut into tiles; a weight's [inputs, rows] are one tall plane for each output.
The rows of the products are tiles and their depth is channels; or for the weight's gradient, the reverse.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from numtorch.dtypes import DType
from numtorch.kernels.cpu import pool
from numtorch.kernels.cpu.canvas import Frame, canvas_for, draw, frame_of, plane_at, put_back
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.tile import ROWS, multiply_rows, panel_registers, registers_for
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, Fixed, Scratch, pointer
from numtorch.kernels.jit.lang import (
    Pointer,
    Static,
    Vector,
    add,
    address_of,
    combinations,
    first,
    fold,
    lanes,
    lesser,
    load,
    load_first,
    numbers,
    outlined,
    routine,
    splat,
    store,
    total,
    unrolled,
    zipped,
)
from numtorch.kernels.space import Launch, Planes, ceil_div, round_up

# Where the polynomials are evaluated, besides infinity, by the side of a tile. Each is exact in binary.
POINTS = {4: (0, 1, -1), 6: (0, Fraction(5, 8), Fraction(-5, 8), Fraction(3, 2), Fraction(-3, 2))}
MAX_TILES = 56  # of a box
CHANNELS = 32  # of a slice
ENOUGH_BLOCKS = 16
Matrix = tuple[tuple[float, ...], ...]


class Basis(NamedTuple):
    """Along one dimension, maps = of_maps.T @ ((of_images @ images) * (of_weights @ weights))."""

    of_images: Matrix
    of_weights: Matrix
    of_maps: Matrix


def basis(side: int, taps: int) -> Basis:
    """Toom and Cook's: evaluate at the points, multiply, and interpolate by Lagrange's formula; all transposed."""
    points = POINTS[side]

    def vanishing_at(roots: list[Fraction | int]) -> list[Fraction | int]:
        coefficients: list[Fraction | int] = [1]
        for root in roots:
            coefficients = [low - root * high for low, high in zip([0, *coefficients], [*coefficients, 0], strict=True)]
        return coefficients + [0] * (side - len(coefficients))

    def powers(count: int, divisors: Sequence[Fraction | int]) -> list[Any]:
        finite = [[Fraction(point) ** n / by for n in range(count)] for point, by in zip(points, divisors, strict=True)]
        return [*finite, [int(n == count - 1) for n in range(count)]]

    others = [[other for other in points if other != point] for point in points]
    divisors = [math.prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)]
    matrices = (
        map(vanishing_at, [*others, list(points)]),
        powers(taps, divisors),
        powers(side - taps + 1, [1] * len(points)),
    )
    return Basis(*(tuple(tuple(map(float, row)) for row in matrix) for matrix in matrices))


class Tiled(NamedTuple):
    """An operand's tiles, in boxes of several samples, rows and columns of them. The frame holds one sample's."""

    frame: Frame
    top: int  # where the first tile starts
    left: int
    step: int  # from one tile to the next
    turn: int  # -1 to read each tile backwards, or 1
    rows: int
    columns: int
    box_samples: int
    box_rows: int
    box_columns: int


class Box(NamedTuple):
    sample: int
    top: int
    left: int
    samples: int
    rows: int
    columns: int


class Buffer(NamedTuple):
    """[element of a tile, tile, channel]"""

    start: Pointer
    element_stride: int
    tile_stride: int


@routine
def _box(tiled: Tiled, number: int) -> Box:
    rest, across = divmod(number, (tiled.columns + tiled.box_columns - 1) // tiled.box_columns)
    rest, down = divmod(rest, (tiled.rows + tiled.box_rows - 1) // tiled.box_rows)
    sample, row, column = rest * tiled.box_samples, down * tiled.box_rows, across * tiled.box_columns
    return Box(
        sample, tiled.top + row * tiled.step, tiled.left + column * tiled.step,
        lesser(tiled.box_samples, tiled.frame.planes.samples - sample),
        lesser(tiled.box_rows, tiled.rows - row), lesser(tiled.box_columns, tiled.columns - column),
    )  # fmt: skip


@routine
def _load_at(number: int, start: Pointer, stride: int) -> Vector:
    return load(start + number * stride)


@routine
def _changed_column(column: int, start: Pointer, row_stride: int, column_stride: int, matrix: Static) -> tuple:
    return combinations(matrix, unrolled(_load_at, numbers(matrix), start + column * column_stride, row_stride))


@routine
def _store_at(number: int, value: Vector, start: Pointer, stride: int, shift: Vector) -> None:
    store(start + number * stride, value + shift)


@routine
def _store_changed(
    row: int, values: tuple, start: Pointer, row_stride: int, column_stride: int, matrix: Static, shift: Vector
) -> Vector:
    changed = combinations(matrix, values)
    unrolled(_store_at, numbers(changed), changed, start + row * row_stride, column_stride, shift)
    return total(changed)


@routine
def _change(
    matrix: Static, to: Pointer, to_row: int, to_column: int, source: Pointer, row: int, column: int, shift: Vector
) -> Vector:
    """to = matrix @ source @ matrix.T + shift. Returns the sum of the results."""
    rows = zipped(unrolled(_changed_column, numbers(matrix), source, row, column, matrix))
    return total(unrolled(_store_changed, numbers(rows), rows, to, to_row, to_column, matrix, shift))


@outlined
def _pack(
    packed: Buffer,
    canvas: Pointer,
    tensor: Pointer,
    tiled: Tiled,
    box: Box,
    channel: int,
    channels: int,
    matrix: Static,
    side: int,
) -> None:
    frame, pixel, nothing = tiled.frame, lanes(canvas), splat(-0.0, canvas)
    pitch, by = frame.width * pixel, packed.element_stride
    origin = canvas + (tiled.turn < 0) * (len(numbers(matrix)) - 1) * (pitch + pixel)
    for sample in range(box.samples):
        for lane in range(0, channels, pixel):
            planes = plane_at(tensor, frame, box.sample + sample, channel + lane)
            draw(canvas, frame, planes, channels - lane, box.top, box.left, 0.0)
            tile = packed.start + (sample * box.rows * box.columns * packed.tile_stride + lane)
            for row in range(box.rows):
                for column in range(box.columns):
                    corner = origin + (row * pitch + column * pixel) * tiled.step
                    _change(matrix, tile, side * by, by, corner, tiled.turn * pitch, tiled.turn * pixel, nothing)
                    tile += packed.tile_stride


@routine
def _unpack(
    tensor: Pointer, canvas: Pointer, sums: Buffer, bias: Pointer, tiled: Tiled, box: Box, channel: int, channels: int,
    matrix: Static, side: int,
) -> bool:  # fmt: skip
    """Whether all results are finite."""
    frame, pixel, doubt = tiled.frame, lanes(canvas), splat(0, canvas)
    pitch, by = frame.width * pixel, sums.element_stride
    for sample in range(box.samples):
        for lane in range(0, channels, pixel):
            shift = load_first(bias + (channel + lane), channels - lane, 0) if address_of(bias) else splat(0, canvas)
            tile = sums.start + (sample * box.rows * box.columns * sums.tile_stride + lane)
            for row in range(box.rows):
                for column in range(box.columns):
                    corner = canvas + (row * pitch + column * pixel) * tiled.step
                    doubt += _change(matrix, corner, pitch, pixel, tile, side * by, by, shift) * 0
                    tile += sums.tile_stride
            planes = plane_at(tensor, frame, box.sample + sample, channel + lane)
            put_back(canvas, frame, planes, channels - lane, box.top, box.left)
    return first(fold(add, doubt)) == 0


class Division(NamedTuple):
    """A block is one box of C's tiles, one panel of its channels, and one part of the boxes of B."""

    c_boxes: int
    panels: int
    b_boxes: int
    part: int
    part_stride: int  # from one part's C to the next's


def winograd(
    block: int, c: Pointer, a: Pointer, b: Pointer, bias: Pointer, canvas: Pointer, sums: Buffer, packed_a: Buffer,
    packed_b: Buffer, of_c: Tiled, of_a: Tiled, of_b: Tiled, division: Division, is_gradient: int, side: int,
    to_c: Static, from_a: Static, from_b: Static, width: Static,
) -> int:  # fmt: skip
    """Fails if a result is not finite. One infinity spoils its whole tile, so the caller must then go another way."""
    part, rest = divmod(block, division.c_boxes * division.panels)
    down, across = divmod(rest, division.panels)
    c_box, panel = _box(of_c, down), lanes(c, width)
    rows, left = c_box.samples * c_box.rows * c_box.columns, across * panel
    columns = lesser(panel, of_b.frame.planes.channels - left)
    padded = registers_for(columns, c) * lanes(c)
    a_row, a_step = (1, packed_a.tile_stride) if is_gradient else (packed_a.tile_stride, 1)
    for number in range(part * division.part, lesser((part + 1) * division.part, division.b_boxes)):
        b_box = _box(of_b, number)
        depth = b_box.samples * b_box.rows * b_box.columns
        _pack(packed_b, canvas, b, of_b, b_box, left, columns, from_b, side)
        a_box, channel, channels = (
            (number, down * of_c.box_rows, rows) if is_gradient else (down, number * CHANNELS, depth)
        )
        _pack(packed_a, canvas, a, of_a, _box(of_a, a_box), channel, channels, from_a, side)
        for element in range(side * side):
            strip, factors = (
                packed_a.start + element * packed_a.element_stride,
                packed_b.start + element * packed_b.element_stride,
            )
            for row in range(0, rows, ROWS):
                tile = sums.start + (element * sums.element_stride + row * panel)
                multiply_rows(
                    tile, panel, lesser(ROWS, rows - row), padded, strip + row * a_row, a_row, a_step,
                    factors, panel, 0, depth, tile, panel, number > part * division.part, 0, width,
                )  # fmt: skip
    return not _unpack(c + part * division.part_stride, canvas, sums, bias, of_c, c_box, left, columns, to_c, side)


class Work(NamedTuple):
    """maps[n, o, y, x] = the sum of images[n, i, y + r - padding[0], x + c - padding[1]] * weight[i, o, r, c]"""

    images: Planes
    maps: Planes
    weight: Planes  # its samples are the inputs, and its channels the outputs
    padding: tuple[int, int]
    is_reversed: bool  # whether the weight's rows and columns are taken backwards


Shape = tuple[int, int, int]  # samples, rows and columns of tiles


def _tile_counts(work: Work, side: int) -> Shape:
    step = side - work.weight.height + 1
    return work.maps.samples, ceil_div(work.maps.height, step), ceil_div(work.maps.width, step)


def _box_count(counts: Shape, box: Shape) -> int:
    return math.prod(map(ceil_div, counts, box))


def _best_box(counts: Shape, panels: int, threads: int) -> Shape:
    """Whole rows of tiles if they fit, and whole planes. Each box costs a packing of the other operand."""
    samples, rows, columns = counts
    columns = ceil_div(columns, ceil_div(columns, MAX_TILES if columns <= MAX_TILES // 3 else MAX_TILES // 4))
    boxes = [(1, height, columns) for height in range(1, min(rows, MAX_TILES // columns) + 1)]
    boxes += [(count, rows, columns) for count in range(2, min(samples, MAX_TILES // (rows * columns)) + 1)]

    def time(box: Shape) -> float:
        return (ceil_div(_box_count(counts, box) * panels, threads) + 0.2) * (round_up(math.prod(box), 2) + 8)

    return min(boxes, key=time)


def cost(dtype: DType, work: Work, side: int) -> float:
    """Roughly, in multiply-adds of vectors."""
    counts, pixel = _tile_counts(work, side), target.host().lanes(dtype)
    tiles, inputs, outputs = math.prod(counts), work.images.channels, ceil_div(work.maps.channels, pixel)
    boxes, panels = (
        _box_count(counts, _best_box(counts, 1, 1)),
        ceil_div(outputs, panel_registers(dtype, work.maps.channels)),
    )
    changes = tiles * (ceil_div(inputs, pixel) * panels + outputs) * 11 + boxes * inputs * outputs * 7
    return side * side * (1.15 * round_up(tiles, 2) * inputs * outputs + changes)


def _tiled(
    dtype: DType, planes: Planes, corner: tuple[int, int], size: int, step: int, counts: Shape, box: Shape
) -> Tiled:
    height, width = ((count - 1) * step + size for count in box[1:])
    spans_width = box[2] == counts[2] and corner[1] <= 0 and corner[1] + width >= planes.width
    return Tiled(frame_of(dtype, planes, height, width, spans_width), *corner, step, 1, *counts[1:], *box)


def _tiled_weight(dtype: DType, weight: Planes, each: int) -> Tiled:
    inputs, taps = weight.samples, weight.height
    if weight.sample_stride != taps * weight.row_stride:
        return _tiled(dtype, weight, (0, 0), taps, taps, (inputs, 1, 1), (each, 1, 1))
    return _tiled(
        dtype, weight._replace(samples=1, height=inputs * taps), (0, 0), taps, taps, (1, inputs, 1), (1, each, 1)
    )


def plan_winograd(dtype: DType, work: Work, side: int, is_gradient: bool) -> tuple[int, Launch]:
    """How many parts the result has, and the launch, which takes (maps, images, weight, bias or null).

    For the gradient it takes (parts of the weight's, images, maps, null). These parts are contiguous weights.
    """
    taps, inputs, outputs, pixel = (
        work.weight.height,
        work.images.channels,
        work.maps.channels,
        target.host().lanes(dtype),
    )
    step, counts, registers = side - taps + 1, _tile_counts(work, side), panel_registers(dtype, outputs)
    panel, (from_images, from_weights, from_maps) = registers * pixel, basis(side, taps)
    panels, each = ceil_div(outputs, panel), 2 * CHANNELS if is_gradient else CHANNELS
    # The gradient sums over the boxes, so then they must not depend on the threads.
    box = _best_box(counts, panels, 1 if is_gradient else pool.get_num_threads())
    boxes, tiles, slices = _box_count(counts, box), math.prod(box), ceil_div(inputs, each)
    images = _tiled(dtype, work.images, (-work.padding[0], -work.padding[1]), side, step, counts, box)
    maps = _tiled(dtype, work.maps, (0, 0), step, step, counts, box)
    weight = _tiled_weight(dtype, work.weight, each)._replace(turn=-1 if work.is_reversed else 1)
    if is_gradient:
        part = ceil_div(boxes, max(1, min(ENOUGH_BLOCKS // (slices * panels), boxes // 4)))
        division = Division(slices, panels, boxes, part, outputs * inputs * taps * taps)
        operands, shapes = (weight, images, maps), ((each, panel), (tiles, each), (tiles, panel))
        matrices = tuple(zip(*from_weights, strict=True)), from_images, from_maps
    else:
        division = Division(boxes, panels, slices, slices, 0)
        operands, shapes = (maps, images, weight), ((tiles, panel), (tiles, each), (each, panel))
        matrices = tuple(zip(*from_maps, strict=True)), from_images, from_weights
    # An odd number of vectors between the elements spreads them over the cache's sets.
    strides = [((rows * columns // pixel) | 1) * pixel for rows, columns in shapes]
    buffers = (
        Buffer(Scratch(dtype, side * side * by), by, shape[1]) for by, shape in zip(strides, shapes, strict=True)
    )
    parts = ceil_div(division.b_boxes, division.part)
    return parts, prepare(
        winograd, BLOCK, *[pointer(dtype)] * 4, canvas_for(dtype, *(tiled.frame for tiled in operands)),
        *buffers, *operands, division, Fixed(is_gradient), Fixed(side), *map(Static, matrices), Static(registers),
        blocks=parts * division.c_boxes * panels, work=int(cost(dtype, work, side)),
    )  # fmt: skip
