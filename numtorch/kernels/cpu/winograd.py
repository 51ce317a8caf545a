"""Convolution with fewer multiplications (Winograd, 1980; Lavin and Gray, 2016).

Tiles of the input, and the weights, are taken to a basis where convolution is a product element by element. With 6x6
tiles and 3x3 weights, 36 products then give 16 results, in the place of 144. Summed over the channels, each of the 36
is a matrix product, so this is a blocked GEMM whose packing and unpacking change the basis.

All three operands are planes that are cut into tiles; a weight's [inputs, rows] are one tall plane for each output.
The rows of the products are tiles and their depth is channels; or for the weight's gradient, the reverse.
The kernel also reports which results `winograd_bounds` cannot vouch for.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from numtorch.dtypes import DType
from numtorch.kernels.cpu import pool, winograd_bounds
from numtorch.kernels.cpu.blocked import Frame, blocked_scratch, frame_of, pack_blocked, plane_at, unpack_blocked
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.tile import ROWS, multiply_rows, panel_registers, registers_for
from numtorch.kernels.cpu.winograd_bounds import bound_weights, bound_windows, sample_images, sample_maps
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, Fixed, Scratch, pointer
from numtorch.kernels.jit.lang import (
    SINGLE,
    Pointer,
    Static,
    Vector,
    add,
    address_of,
    at_least,
    combinations,
    fold,
    lanes,
    lesser,
    load,
    load_first,
    mask_bits,
    numbers,
    outlined,
    routine,
    splat,
    store,
    store_first,
    unrolled,
    zipped,
)
from numtorch.kernels.space import Launch, Planes, ceil_div, round_up

# Where the polynomials are evaluated, besides infinity, by the side of a tile. Each is exact in binary.
POINTS = {4: (0, 1, -1), 6: (0, Fraction(5, 8), Fraction(-5, 8), Fraction(3, 2), Fraction(-3, 2))}
MAX_TILES = 56  # of a box
CHANNELS = 32  # of a slice
ENOUGH_BLOCKS = 32
Matrix = tuple[tuple[float, ...], ...]


class Basis(NamedTuple):
    """Along one dimension, output = of_output.T @ ((of_input @ input) * (of_weights @ weights))."""

    of_input: Matrix
    of_weights: Matrix
    of_output: Matrix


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
def _column(column: int, start: Pointer, row_stride: int, column_stride: int, matrix: Static) -> tuple:
    return unrolled(_load_at, numbers(matrix), start + column * column_stride, row_stride)


@routine
def _columns(start: Pointer, row_stride: int, column_stride: int, matrix: Static) -> tuple:
    """Of a square that the matrix applies to."""
    return unrolled(_column, numbers(matrix), start, row_stride, column_stride, matrix)


@routine
def _store_at(number: int, value: Vector, start: Pointer, stride: int, shift: Vector) -> None:
    store(start + number * stride, value + shift)


@routine
def _store_changed(
    row: int, values: tuple, start: Pointer, row_stride: int, column_stride: int, matrix: Static, shift: Vector
) -> Vector:
    changed = combinations(matrix, values)
    unrolled(_store_at, numbers(changed), changed, start + row * row_stride, column_stride, shift)
    return fold(add, changed)


@routine
def _change(matrix: Static, to: Pointer, to_row: int, to_column: int, columns: tuple, shift: Vector) -> Vector:
    """to = matrix @ the square of these columns @ matrix.T + shift. Returns the sum of the results."""
    rows = zipped(unrolled(combinations, matrix, columns))
    return fold(add, unrolled(_store_changed, numbers(rows), rows, to, to_row, to_column, matrix, shift))


class Operand(NamedTuple):
    tensor: Pointer
    tiled: Tiled
    matrix: Static  # which changes a tile's basis
    buffer: Buffer


class Division(NamedTuple):
    """A block is one box of C's tiles, one panel of its channels, and one part of the boxes of B."""

    c_boxes: int
    panels: int
    b_boxes: int
    part: int
    part_stride: int  # from one part's C to the next's


class Check(NamedTuple):
    doubts: Pointer  # [part, tile of C, channel of C]
    row_peaks: Pointer
    column_peaks: Pointer
    lower_bounds: Any  # how many each tile has
    windows: Static


@outlined
def _pack(
    operand: Operand, blocked: Pointer, box: Box, channel: int, channels: int, side: int, bound: Any, windows: Static,
    results: Planes,
) -> None:  # fmt: skip
    tensor, tiled, matrix, packed = operand
    frame, pixel, nothing = tiled.frame, lanes(blocked), splat(-0.0, blocked)
    pitch, by = frame.width * pixel, packed.element_stride
    origin = blocked + (tiled.turn < 0) * (len(numbers(matrix)) - 1) * (pitch + pixel)
    rows_left, columns_left = results.height - (box.top - tiled.top), results.width - (box.left - tiled.left)
    for sample in range(box.samples):
        for lane in range(0, channels, pixel):
            planes = plane_at(tensor, frame, box.sample + sample, channel + lane)
            pack_blocked(blocked, frame, planes, channels - lane, box.top, box.left, 0.0)
            tile = packed.start + (sample * box.rows * box.columns * packed.tile_stride + lane)
            for row in range(0, box.rows * tiled.step, tiled.step):
                for column in range(0, box.columns * tiled.step, tiled.step):
                    corner = origin + (row * pitch + column * pixel)
                    square = _columns(corner, tiled.turn * pitch, tiled.turn * pixel, matrix)
                    bound(tile + side * side * by, by, square, windows, rows_left - row, columns_left - column)
                    square = _columns(corner, tiled.turn * pitch, tiled.turn * pixel, matrix)  # spares registers
                    _change(matrix, tile, side * by, by, square, nothing)
                    tile += packed.tile_stride


@routine
def _unpack(
    c: Operand, blocked: Pointer, bias: Pointer, box: Box, channel: int, channels: int, side: int, check: Check,
    part: int, part_stride: int,
) -> bool:  # fmt: skip
    """Whether any result is in doubt."""
    tensor, tiled, matrix, sums = c
    frame, pixel, any_doubt = tiled.frame, lanes(blocked), splat(0, blocked)
    pitch, by = frame.width * pixel, sums.element_stride
    for sample in range(box.samples):
        first_row = (part * frame.planes.samples + box.sample + sample) * tiled.rows + box.top // tiled.step
        for lane in range(0, channels, pixel):
            shift = load_first(bias + (channel + lane), channels - lane, 0) if address_of(bias) else splat(0, blocked)
            number = sample * box.rows * box.columns
            for row in range(box.rows):
                for column in range(box.columns):
                    tile = sums.start + (number * sums.tile_stride + lane)
                    corner = blocked + (row * pitch + column * pixel) * tiled.step
                    total = _change(matrix, corner, pitch, pixel, _columns(tile, side * by, by, matrix), shift)
                    peak = load(check.column_peaks + lane) * check.row_peaks[number]
                    doubt = winograd_bounds.doubt(tile + side * side * by, by, check.lower_bounds, peak, total)
                    place = (first_row + row) * tiled.columns + box.left // tiled.step + column
                    store_first(check.doubts + (place * frame.planes.channels + channel + lane), channels - lane, doubt)
                    any_doubt, number = any_doubt + doubt, number + 1
            planes = plane_at(tensor + part * part_stride, frame, box.sample + sample, channel + lane)
            unpack_blocked(blocked, frame, planes, channels - lane, box.top, box.left)
    return mask_bits(any_doubt != 0) != 0


@outlined
def _raise_peaks(peaks: Pointer, count: int, values: Pointer, step: int, depth: int, depth_step: int) -> None:
    """Either `step` or `depth_step` is 1."""
    pixel = lanes(peaks)
    for i in range(0, count, pixel if step == 1 else 1):
        peak = splat(0, peaks)
        for k in range(0, depth, 1 if step == 1 else pixel):
            peak = at_least(peak, load(values + (i * step + k * depth_step)))
        if step == 1:
            store(peaks + i, at_least(peak, load(peaks + i)))
        else:
            store(peaks + i, at_least(fold(at_least, peak), load(peaks + i, SINGLE)))


@routine
def _block(
    block: int, c: Operand, a: Operand, b: Operand, bias: Pointer, check: Check, blocked: Pointer, division: Division,
    side: int, width: Static, is_gradient: bool, bound_a: Any, bound_b: Any,
) -> bool:  # fmt: skip
    part, rest = divmod(block, division.c_boxes * division.panels)
    down, across = divmod(rest, division.panels)
    c_box, panel, results = _box(c.tiled, down), lanes(blocked, width), c.tiled.frame.planes
    rows, left = c_box.samples * c_box.rows * c_box.columns, across * panel
    columns = lesser(panel, results.channels - left)
    padded, upper = registers_for(columns, blocked) * lanes(blocked), side * side
    sums, packed_a, packed_b = c.buffer, a.buffer, b.buffer
    a_row, a_step = (1, packed_a.tile_stride) if is_gradient else (packed_a.tile_stride, 1)
    store(check.column_peaks, splat(0, blocked, width))
    for row in range(0, rows, lanes(blocked)):
        store(check.row_peaks + row, splat(0, blocked))
    for number in range(part * division.part, lesser((part + 1) * division.part, division.b_boxes)):
        b_box = _box(b.tiled, number)
        depth = b_box.samples * b_box.rows * b_box.columns
        _pack(b, blocked, b_box, left, columns, side, bound_b, check.windows, results)
        a_box, channel, channels = (
            (number, down * c.tiled.box_rows * c.tiled.box_samples, rows)
            if is_gradient
            else (down, number * CHANNELS, depth)
        )
        _pack(a, blocked, _box(a.tiled, a_box), channel, channels, side, bound_a, check.windows, results)
        _raise_peaks(check.row_peaks, rows, packed_a.start + upper * packed_a.element_stride, a_row, depth, a_step)
        _raise_peaks(check.column_peaks, padded, packed_b.start + upper * packed_b.element_stride, 1, depth, panel)
        for element in range(upper + 1 + check.lower_bounds):
            strip = packed_a.start + element * packed_a.element_stride
            factors = packed_b.start + lesser(element, upper + 1) * packed_b.element_stride
            for row in range(0, rows, ROWS):
                tile = sums.start + (element * sums.element_stride + row * panel)
                multiply_rows(
                    tile, panel, lesser(ROWS, rows - row), padded, strip + row * a_row, a_row, a_step,
                    factors, panel, 0, depth, tile, panel, number > part * division.part, 0, width,
                )  # fmt: skip
    return _unpack(c, blocked, bias, c_box, left, columns, side, check, part, division.part_stride)


def winograd(
    block: int, c: Operand, a: Operand, b: Operand, bias: Pointer, check: Check, blocked: Pointer, division: Division,
    side: int, width: Static,
) -> int:  # fmt: skip
    """Fails if any result is in doubt."""
    return _block(block, c, a, b, bias, check, blocked, division, side, width, False, bound_windows, bound_weights)


def winograd_gradient(
    block: int, c: Operand, a: Operand, b: Operand, bias: Pointer, check: Check, blocked: Pointer, division: Division,
    side: int, width: Static,
) -> int:  # fmt: skip
    return _block(block, c, a, b, bias, check, blocked, division, side, width, True, sample_images, sample_maps)


class Work(NamedTuple):
    """output[n, o, y, x] = the sum of input[n, i, y + r - padding[0], x + c - padding[1]] * weight[i, o, r, c]"""

    input: Planes
    output: Planes
    weight: Planes  # its samples are the inputs, and its channels the outputs
    padding: tuple[int, int]
    is_reversed: bool  # whether the weight's rows and columns are taken backwards


TileCounts = tuple[int, int, int]  # samples, rows and columns of tiles


def tile_counts(work: Work, side: int) -> TileCounts:
    step = side - work.weight.height + 1
    return work.output.samples, ceil_div(work.output.height, step), ceil_div(work.output.width, step)


def _box_count(counts: TileCounts, box: TileCounts) -> int:
    return math.prod(map(ceil_div, counts, box))


def _best_box(counts: TileCounts, panels: int, threads: int) -> TileCounts:
    """Whole rows of tiles if they fit, and whole planes. Each box costs a packing of the other operand."""
    samples, rows, columns = counts
    columns = ceil_div(columns, ceil_div(columns, MAX_TILES if columns <= MAX_TILES // 3 else MAX_TILES // 4))
    boxes = [(1, height, columns) for height in range(1, min(rows, MAX_TILES // columns) + 1)]
    boxes += [(count, rows, columns) for count in range(2, min(samples, MAX_TILES // (rows * columns)) + 1)]

    def time(box: TileCounts) -> float:
        return (ceil_div(_box_count(counts, box) * panels, threads) + 0.2) * (round_up(math.prod(box), 2) + 8)

    return min(boxes, key=time)


def _lower_bounds(work: Work, is_gradient: bool) -> int:
    return work.weight.height**2 if is_gradient else 1


def cost(dtype: DType, work: Work, side: int, is_gradient: bool) -> float:
    """Roughly, in multiply-adds of vectors."""
    counts, pixel = tile_counts(work, side), target.host().lanes(dtype)
    tiles, inputs, outputs = math.prod(counts), work.input.channels, ceil_div(work.output.channels, pixel)
    boxes, panels = (
        _box_count(counts, _best_box(counts, 1, 1)),
        ceil_div(outputs, panel_registers(dtype, work.output.channels)),
    )
    changes = tiles * (ceil_div(inputs, pixel) * panels + outputs) * 11 + boxes * inputs * outputs * 7
    elements = side * side + 1 + _lower_bounds(work, is_gradient)
    return elements * (1.15 * round_up(tiles, 2) * inputs * outputs + changes)


def _tiled(
    dtype: DType, planes: Planes, corner: tuple[int, int], size: int, step: int, counts: TileCounts, box: TileCounts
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
    """How many parts the result has, and the launch, which takes (output, input, weight, bias or null, doubts).

    For the gradient it takes (parts of the weight's, input, output, null, doubts). These parts are contiguous weights.
    `doubts` gets a 1 or a 0 for each [sample, row of tiles, tile, output]; for the gradient, [part, input, output].
    """
    taps, inputs, outputs, pixel = (
        work.weight.height,
        work.input.channels,
        work.output.channels,
        target.host().lanes(dtype),
    )
    step, counts, registers = side - taps + 1, tile_counts(work, side), panel_registers(dtype, outputs)
    panel, (from_input, from_weights, from_output) = registers * pixel, basis(side, taps)
    panels, each = ceil_div(outputs, panel), 2 * CHANNELS if is_gradient else CHANNELS
    # The gradient sums over the boxes, so then they must not depend on the threads.
    box = _best_box(counts, panels, 1 if is_gradient else pool.get_num_threads())
    boxes, tiles, slices = _box_count(counts, box), math.prod(box), ceil_div(inputs, each)
    part = ceil_div(boxes, max(1, min(ENOUGH_BLOCKS // (slices * panels), boxes // 4)))
    # Narrower slices of the gradient pack the other operand more often, but change no sum.
    while is_gradient and each >= 2 * pixel and ceil_div(boxes, part) * slices * panels < pool.get_num_threads():
        each = round_up(each // 2, pixel)
        slices = ceil_div(inputs, each)
    input = _tiled(dtype, work.input, (-work.padding[0], -work.padding[1]), side, step, counts, box)
    output = _tiled(dtype, work.output, (0, 0), step, step, counts, box)
    weight = _tiled_weight(dtype, work.weight, each)._replace(turn=-1 if work.is_reversed else 1)
    if is_gradient:
        division = Division(slices, panels, boxes, part, outputs * inputs * taps * taps)
        operands, shapes = (weight, input, output), ((each, panel), (tiles, each), (tiles, panel))
        matrices = tuple(zip(*from_weights, strict=True)), from_input, from_output
    else:
        division = Division(boxes, panels, slices, slices, 0)
        operands, shapes = (output, input, weight), ((tiles, panel), (tiles, each), (each, panel))
        matrices = tuple(zip(*from_output, strict=True)), from_input, from_weights
    # An odd number of vectors between the elements spreads them over the cache's sets.
    strides = [((rows * columns // pixel) | 1) * pixel for rows, columns in shapes]
    lower_bounds = _lower_bounds(work, is_gradient)
    buffers = (
        Buffer(Scratch(dtype, (side * side + 1 + lower_bounds) * by), by, shape[1])
        for by, shape in zip(strides, shapes, strict=True)
    )
    windows = tuple(tuple(float(0 <= n - first < taps) for n in range(side)) for first in range(step))
    peaks = Scratch(dtype, round_up(shapes[0][0], pixel)), Scratch(dtype, panel)
    parts = ceil_div(division.b_boxes, division.part)
    return parts, prepare(
        winograd_gradient if is_gradient else winograd, BLOCK,
        *map(Operand, [pointer(dtype)] * 3, operands, map(Static, matrices), buffers), pointer(dtype),
        Check(pointer(dtype), *peaks, Fixed(lower_bounds), Static(windows)),
        blocked_scratch(dtype, *(tiled.frame for tiled in operands)), division, Fixed(side), Static(registers),
        blocks=parts * division.c_boxes * panels, work=int(cost(dtype, work, side, is_gradient)),
    )  # fmt: skip
