"""Linear layers and convolutions on a packed weight: see `panel_tile`.

A block is a rectangle of the result. It lists the addresses of its rows, which a linear layer first converts, and
sweeps them across a chunk of panels at a time while the next chunk is fetched. A convolution's rows are the pixels of
each tap, with channels last, so nothing is copied or padded.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu import epilogue, pool
from numtorch.kernels.cpu.epilogue import Stream
from numtorch.kernels.cpu.launch import ARGUMENT_COUNT, CONVERSIONS, KERNEL, MAX_ARGUMENTS, Prepared, prepare
from numtorch.kernels.cpu.panel_tile import (
    FLOATS,
    HALVES,
    HEIGHTS,
    PANEL,
    Tile,
    bfloat16_tile,
    bytes_tile,
    fetches,
    fetches_of_tile,
    float32_tile,
    int4_tile,
    int8_tile,
)
from numtorch.kernels.cpu.tile import ROWS
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, SLOT_WORDS, Addresses, Scratch, pointer
from numtorch.kernels.jit.lang import (
    BYTES,
    FOUR,
    WORDS,
    Pointer,
    Static,
    add,
    address_of,
    as_pointer,
    at_least,
    call_address,
    elementwise,
    exactly,
    first,
    fitted,
    fma,
    fold,
    lanes,
    lesser,
    load,
    load_first,
    prefetch,
    routine,
    splat,
    stack_words,
    store,
    store_first,
)
from numtorch.kernels.space import Launch, ceil_div, round_up
from numtorch.kernels.traced import cheapest

MOST_SUMS = 512  # columns of a chunk, so that its rows of sums stay in the L1 cache
FIRST_WORDS = 8192
SUMS_STRIDES = 4, 4 * MOST_SUMS
PARALLEL_WORK = 1 << 14  # products of words, counting no fewer than a tile's rows, that are worth a thread
_SLOTS, _SIGNED, _LINE = Static(MAX_ARGUMENTS * SLOT_WORDS), Static(dtypes.int8), exactly(PANEL)
_ROUNDER = 1.5 * 2**23  # a float32 that this is added to has its nearest integer in its low bits
_low_byte = elementwise(lambda value: value.view(dtypes.int32).to(dtypes.int8))
_magnitude = elementwise(lambda value: abs(value))
_as_word = elementwise(lambda value: value.to(dtypes.int32))


class Weight(NamedTuple):
    """The sizes of a packed weight."""

    kind: str  # of its words: "float32", "bfloat16", "int8" or "int4" in groups, or signed "bytes"
    columns: int
    segments: int
    run: int
    first_line: int


class Rows(NamedTuple):
    depth: int
    stride: int
    group: int = 0
    offset: int = 0  # what was added to the weights, less what `dot_bytes` takes away


class Images(NamedTuple):
    """Each pair is a height and a width."""

    sizes: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    counts: tuple[int, ...]
    blank: int  # the word that stands for the padding


class Blocking(NamedTuple):
    rows: int
    columns: int
    segments: int
    run: int
    first_line: int
    taps: int  # addresses for each row
    height: int
    breadth: int
    column_blocks: int
    chunk: int
    pace: int
    row_words: int


class Job(NamedTuple):
    result: Pointer
    input: Pointer
    panels: Pointer
    bias: Pointer
    sums: Pointer
    starts: Pointer
    table: Pointer
    rows: Pointer
    shape: Blocking
    finish: tuple  # an epilogue's code, words and number of arguments, and which of those is the result, if private
    streams: Pointer  # their number, and then the fields of each
    width: Static


@routine
def _rows_of(block: int, shape: Blocking) -> tuple[int, int]:
    top = block // shape.column_blocks * shape.height
    return top, lesser(shape.height, shape.rows - top)


@routine
def _fetch_operands(job: Job, slots: Pointer, top: int, rows: int, left: int) -> None:
    """Those of the epilogue, for one tile."""
    for i in range(1, 1 + 3 * job.streams[0], 3):
        itemsize, row_bytes = job.streams[i + 1], job.streams[i + 2]
        start = slots[job.streams[i] * SLOT_WORDS] + top * row_bytes + left * itemsize
        for row in range(rows):
            for at in range(0, lanes(job.sums, job.width) * itemsize, 64):
                prefetch(as_pointer(start + row * row_bytes + at, BYTES))


@routine
def _finish(job: Job, slots: Pointer, top: int, rows: int, left: int, columns: int) -> None:
    code, words, _, private = job.finish
    if private >= 0:  # the epilogue reads the sums where they are, and the result is never written
        slots[private * SLOT_WORDS] = address_of(job.sums) - 4 * (top * MOST_SUMS + left)
    else:
        for row in range(rows):
            for i in range(0, columns, lanes(job.sums)):
                to = job.result + ((top + row) * job.shape.columns + left + i)
                store_first(to, columns - i, load(job.sums + (row * MOST_SUMS + i)))
    if code:
        area = stack_words(FOUR)
        area[epilogue.TOP], area[epilogue.ROWS], area[epilogue.LEFT], area[epilogue.COLUMNS] = top, rows, left, columns
        call_address(code, address_of(slots), words, address_of(area), 0)


@routine
def _sweep(block: int, job: Job, given: int, multiply: Any) -> None:
    shape, slots, strip = job.shape, stack_words(_SLOTS), lanes(job.sums, job.width)
    for i in range(job.finish[2] * SLOT_WORDS):
        slots[i] = as_pointer(given, WORDS)[i]
    top, height = _rows_of(block, shape)
    start, lines = block % shape.column_blocks * shape.breadth, shape.segments * shape.run
    stop, panel_words = lesser(start + shape.breadth, shape.columns), (shape.first_line + lines) * PANEL
    if shape.rows <= ROWS:  # nothing has fetched the first chunk, and the tile alone would wait for each line
        for i in range(0, lesser(strip * panel_words // PANEL, FIRST_WORDS), PANEL):
            prefetch(job.panels + (start // PANEL * panel_words + i))
    for left in range(start, stop, shape.chunk):
        columns = lesser(shape.chunk, stop - left)
        for i in range(0, columns + strip, lanes(job.sums)):
            count = columns - i if address_of(job.bias) else 0
            store(job.starts + i, load_first(job.bias + (left + i), count, 0))
        is_last = left + columns == stop
        ahead = address_of(job.panels + (start if is_last else left + columns) // PANEL * panel_words)
        pace = 0 if is_last and shape.height == shape.rows else shape.pace
        for row in range(0, height, ROWS):
            rows = lesser(ROWS, height - row)
            for i in range(0, columns, strip):
                tile = Tile(
                    job.sums + i, MOST_SUMS, job.starts + i, job.table + row * shape.taps, job.panels, panel_words,
                    left + i, shape.columns - 1, shape.segments, shape.run, shape.first_line, ahead, pace,
                )  # fmt: skip
                _fetch_operands(job, slots, top + row, rows, left + i)
                fitted(multiply, HEIGHTS, rows, job.width, tile)
                ahead += pace * fetches_of_tile(rows, shape.segments, shape.run, shape.first_line)
            _finish(job, slots, top + row, rows, left, columns)


@routine
def _copy_row(to: Pointer, source: Pointer, count: int, depth: int) -> None:
    for i in range(0, count, lanes(to)):
        store(to + i, load_first(source + i, depth - i, 0))


@routine
def _as_float32(to: Pointer, source: Pointer, shape: Blocking, rows: Rows) -> Pointer:
    _copy_row(as_pointer(address_of(to), FLOATS), source, shape.run, rows.depth)
    return to


@routine
def _as_bfloat16(to: Pointer, source: Pointer, shape: Blocking, rows: Rows) -> Pointer:
    _copy_row(as_pointer(address_of(to), HALVES), source, 2 * shape.run, rows.depth)
    return to


@routine
def _as_groups(to: Pointer, source: Pointer, shape: Blocking, rows: Rows) -> Pointer:
    to += 2 * shape.segments
    values, scales = as_pointer(address_of(to), _SIGNED), as_pointer(address_of(to), FLOATS)
    for group in range(shape.segments):
        start, peak, total = group * rows.group, splat(1e-30, scales, _LINE), splat(0, scales, _LINE)
        for i in range(start, start + rows.group, PANEL):
            peak = at_least(peak, _magnitude(load_first(source + i, rows.depth - i, 0, _LINE)))
        inverse = 127 / fold(at_least, peak)
        for i in range(start, start + rows.group, PANEL):
            rounded = fma(load_first(source + i, rows.depth - i, 0, _LINE), inverse, _ROUNDER)
            store(values + i, _low_byte(rounded))
            total += rounded - _ROUNDER
        whole = fold(add, total)
        scales[-2 * group - 2] = first(whole * 0 + 1 / inverse)  # NaN, if an element is not finite
        to[-2 * group - 1] = first(_as_word(whole * -rows.offset))
    return to


@routine
def _list_rows(block: int, job: Job, rows: Rows, convert: Any) -> None:
    top, height = _rows_of(block, job.shape)
    for row in range(height):
        source = job.input + (top + row) * rows.stride
        job.table[row] = address_of(convert(job.rows + row * job.shape.row_words, source, job.shape, rows))
    for row in range(height, height + ROWS):
        job.table[row] = job.table[0]


@routine
def _list_pixels(block: int, job: Job, images: Images) -> None:
    shape, (height, width), blank = job.shape, images.sizes, address_of(job.rows)
    for i in range(0, shape.run, lanes(job.rows)):
        store(job.rows + i, splat(images.blank, job.rows))
    top, count = _rows_of(block, shape)
    for row in range((count + ROWS - 1) // ROWS * ROWS):
        line, x = divmod(top + lesser(row, count - 1), images.counts[1])
        sample, y = divmod(line, images.counts[0])
        entry = job.table + (row // ROWS * ROWS * shape.taps + row % ROWS)
        y, x = y * images.stride[0] - images.padding[0], x * images.stride[1] - images.padding[1]
        for _ in range(images.kernel[0]):
            pixels = address_of(job.input) + 4 * shape.run * (sample * height + y) * width
            for tap in range(images.kernel[1]):
                at = x + tap * images.dilation[1]
                is_inside = (y >= 0) & (y < height) & (at >= 0) & (at < width)
                entry[tap * ROWS] = pixels + 4 * shape.run * at if is_inside else blank
            entry, y = entry + images.kernel[1] * ROWS, y + images.dilation[0]


def float32_linear(block: int, job: Job, rows: Rows, slots: int) -> None:
    _list_rows(block, job, rows, _as_float32)
    _sweep(block, job, slots, float32_tile)


def bfloat16_linear(block: int, job: Job, rows: Rows, slots: int) -> None:
    _list_rows(block, job, rows, _as_bfloat16)
    _sweep(block, job, slots, bfloat16_tile)


def int8_linear(block: int, job: Job, rows: Rows, slots: int) -> None:
    _list_rows(block, job, rows, _as_groups)
    _sweep(block, job, slots, int8_tile)


def int4_linear(block: int, job: Job, rows: Rows, slots: int) -> None:
    _list_rows(block, job, rows, _as_groups)
    _sweep(block, job, slots, int4_tile)


def float32_convolution(block: int, job: Job, images: Images, slots: int) -> None:
    _list_pixels(block, job, images)
    _sweep(block, job, slots, float32_tile)


def bfloat16_convolution(block: int, job: Job, images: Images, slots: int) -> None:
    _list_pixels(block, job, images)
    _sweep(block, job, slots, bfloat16_tile)


def int8_convolution(block: int, job: Job, images: Images, slots: int) -> None:
    _list_pixels(block, job, images)
    _sweep(block, job, slots, bytes_tile)


_LINEAR = {"float32": float32_linear, "bfloat16": bfloat16_linear, "int8": int8_linear, "int4": int4_linear}
_CONVOLUTION = {"float32": float32_convolution, "bfloat16": bfloat16_convolution, "bytes": int8_convolution}


def byte_bias() -> int:
    """What the tiles take away from each unsigned byte."""
    return target.runnable(target.host()).byte_bias


def _registers(columns: int) -> int:
    """The widest tile that pads the columns by no more than a sixth, or else the one that pads them least."""
    side, most = target.host().lanes(dtypes.float32), target.host().simd.registers // 8
    padded = {count: round_up(columns, count * side) for count in (most, most // 2)}
    return next(
        (count for count, size in padded.items() if 6 * size <= 7 * columns), min(padded, key=padded.__getitem__)
    )


class _Block(NamedTuple):
    height: int
    breadth: int


def _divided(rows: int, weight: Weight, strip: int, tallest: int, cost_of_a_row: int) -> tuple[int, int]:
    """The blocks' height and breadth that finish soonest, counting the fetching of weights and the listing of rows."""
    work = max(rows, ROWS) * weight.columns * weight.segments * weight.run
    threads, fewest = int(max(1, min(pool.get_num_threads(), work // PARALLEL_WORK))), ceil_div(rows, tallest)

    def divide(down: int, across: int) -> _Block:
        height = round_up(ceil_div(rows, round_up(fewest, down)), ROWS)
        return _Block(min(height, rows), round_up(ceil_div(weight.columns, across), strip))

    def time(block: _Block) -> float:
        rounds = ceil_div(ceil_div(rows, block[0]) * ceil_div(weight.columns, block[1]), threads)
        return (rounds + 0.1) * (block[0] + 8) * (block[1] + cost_of_a_row)

    counts = sorted({1, 2, threads, 2 * threads, 4 * threads})
    return (
        cheapest([divide(down, across) for down in counts for across in counts], time) if threads > 1 else divide(1, 1)
    )


class PlannedPanels(NamedTuple):
    """`plan` gives the launch. It takes the result, the input, the panels, and a bias of the result's dtype or 0."""

    input: DType
    rows: int
    weight: Weight
    source: Rows | Images

    @property
    def dtype(self) -> DType:
        return dtypes.int32 if self.weight.kind == "bytes" else dtypes.float32

    @property
    def sizes(self) -> tuple[int, int]:
        return self.weight.columns, self.rows

    def _blocking(self, strip: int) -> Blocking:
        weight, is_linear, room = self.weight, isinstance(self.source, Rows), target.cache_bytes() // 4
        lines = weight.segments * weight.run
        row_words = round_up(lines * (2 if weight.kind == "int4" else 1) + 2 * weight.segments + PANEL, PANEL)
        tallest = max(min(room // (4 * row_words) if is_linear else 8192 // weight.segments, 256), 4 * ROWS)
        height, breadth = _divided(self.rows, weight, strip, tallest, 48 if weight.first_line else 8)
        # Only the first chunk is not fetched beside arithmetic, which matters where there are few rows.
        strips = max(min(room // (4 * strip * lines), MOST_SUMS // strip, height // 24), 1)
        count = height // ROWS * fetches(ROWS, *weight[2:]) + (
            fetches(height % ROWS, *weight[2:]) if height % ROWS else 0
        )
        pace = min(ceil_div(4 * strip * (lines + weight.first_line), count), 64)
        taps, across = 1 if is_linear else weight.segments, ceil_div(weight.columns, breadth)
        return Blocking(self.rows, *weight[1:], taps, height, breadth, across, strips * strip, pace, row_words)

    def plan(self, finish: Prepared | None = None, private: int = -1, streams: Sequence[Stream] = ()) -> Launch:
        """With an epilogue, the launch takes the first word of each of its arguments too. `streams` are fetched."""
        kind, is_linear, registers = self.weight.kind, isinstance(self.source, Rows), _registers(self.weight.columns)
        shape = self._blocking(registers * target.host().lanes(dtypes.float32))
        more = 0 if finish is None else finish.word(ARGUMENT_COUNT)
        words = 0 if finish is None else finish.address() + 8 * (CONVERSIONS + more)
        job = Job(
            pointer(self.dtype), pointer(self.input), pointer(dtypes.float32 if kind == "float32" else dtypes.int32),
            pointer(self.dtype), Scratch(self.dtype, ROWS * MOST_SUMS), Scratch(self.dtype, 2 * MOST_SUMS),
            Scratch(dtypes.int64, (shape.height + ROWS) * shape.taps),
            Scratch(dtypes.int32, shape.row_words * shape.height if is_linear else shape.run + PANEL),
            shape, (0 if finish is None else finish.word(KERNEL), words, more, private),
            [len(streams), *itertools.chain(*streams)], Static(registers),
        )  # fmt: skip
        launch: Any = prepare(
            (_LINEAR if is_linear else _CONVOLUTION)[kind], BLOCK, job, self.source, Addresses(more),
            blocks=ceil_div(self.rows, shape.height) * shape.column_blocks,
            work=self.rows * shape.columns * shape.segments * shape.run // 4, writes=(0,) if finish is None else None,
        )  # fmt: skip
        launch.__self__.meaning, launch.__self__.kept = self, finish
        return launch
