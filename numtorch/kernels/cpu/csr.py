"""Products with a matrix in compressed rows. Row j has the entries from starts[j] to starts[j + 1].

The time goes into fetching the dense rows that the entries name, so each kernel asks for those some entries ahead.
No sum depends on the threads. A kernel returns 1 for an index that is out of bounds, and does not use it.
"""

from __future__ import annotations

from typing import NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu import pool, walk
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, Scratch, pointer
from numtorch.kernels.jit.lang import (
    BYTES,
    Pointer,
    Static,
    add,
    address_of,
    as_pointer,
    exactly,
    first,
    fma,
    fold,
    lanes,
    lesser,
    load_first,
    prefetch,
    routine,
    splat,
    store_first,
)
from numtorch.kernels.space import Launch, ceil_div

_WORDS = pointer(dtypes.int64)
AHEAD = 16  # entries
NEAR = 4 << 20  # bytes of a dense matrix that the caches hold, so that asking ahead only costs time
PICKED = 512  # entries that are sorted out at a time
LINE, MOST_LINES = 64, 8  # that are fetched of a row; the processor finds the rest


class Sizes(NamedTuple):
    rows: int
    columns: int
    width: int  # of the dense matrices
    entries: int


@routine
def _fetch(row: Pointer, width: int) -> None:
    start = as_pointer(address_of(row), BYTES)
    for offset in range(0, lesser(address_of(row + width) - address_of(row), MOST_LINES * LINE), LINE):
        prefetch(start + offset)


@routine
def _are_disordered(starts: Pointer, top: int, bottom: int, sizes: Sizes) -> bool:
    is_wrong = (starts[top] < 0) | (starts[bottom] > sizes.entries)
    for row in range(top, bottom):
        is_wrong |= starts[row] > starts[row + 1]
    return is_wrong


@routine
def _is_outside(column: int, sizes: Sizes) -> bool:
    return (column | (sizes.columns - 1 - column)) < 0


@routine
def _are_wrong(starts: Pointer, columns: Pointer, top: int, bottom: int, sizes: Sizes) -> bool:
    """The indices of these rows."""
    is_wrong = _are_disordered(starts, top, bottom, sizes)
    for entry in range(starts[top], starts[top] if is_wrong else starts[bottom]):
        is_wrong |= _is_outside(columns[entry], sizes)
    return is_wrong


def product(
    block: int, result: Pointer, starts: Pointer, columns: Pointer, values: Pointer, dense: Pointer, sizes: Sizes,
    each: int, wide: Static,
) -> int:  # fmt: skip
    """A row's even and odd entries have a sum each, so that no addition waits for the last."""
    top, bottom, width = block * each, lesser((block + 1) * each, sizes.rows), sizes.width
    if _are_disordered(starts, top, bottom, sizes):
        return 1
    step, is_far = lanes(dense, wide), address_of(dense + sizes.columns * width) - address_of(dense) > NEAR
    for row in range(top, bottom):
        for i in range(0, width, step):
            even, odd, count, part = splat(0, dense, wide), splat(0, dense, wide), lesser(width - i, step), dense + i
            entry, end = starts[row], starts[row + 1]
            while entry + 1 < end:
                one, other = columns[entry], columns[entry + 1]
                if _is_outside(one, sizes) | _is_outside(other, sizes):
                    return 1
                if is_far and entry + AHEAD + 1 < sizes.entries:
                    _fetch(part + columns[entry + AHEAD] * width, count)
                    _fetch(part + columns[entry + AHEAD + 1] * width, count)
                even = fma(values[entry], load_first(part + one * width, count, 0, wide), even)
                odd = fma(values[entry + 1], load_first(part + other * width, count, 0, wide), odd)
                entry += 2
            if entry < end:
                if _is_outside(columns[entry], sizes):
                    return 1
                even = fma(values[entry], load_first(part + columns[entry] * width, count, 0, wide), even)
            store_first(result + (row * width + i), count, even + odd)
    return 0


@routine
def _add_rows(
    result: Pointer, columns: Pointer, values: Pointer, dense: Pointer, picked: Pointer, count: int, width: int,
    wide: Static,
) -> None:  # fmt: skip
    for n in range(count):
        _fetch(result + columns[picked[2 * lesser(n + AHEAD, count - 1)]] * width, width)
        entry, source = picked[2 * n], dense + picked[2 * n + 1] * width
        to = result + columns[entry] * width
        for i in range(0, width, lanes(dense, wide)):
            before = load_first(to + i, width - i, 0, wide)
            store_first(to + i, width - i, fma(values[entry], load_first(source + i, width - i, 0, wide), before))


def transposed(
    block: int, result: Pointer, starts: Pointer, columns: Pointer, values: Pointer, dense: Pointer, picked: Pointer,
    sizes: Sizes, each: int, wide: Static,
) -> int:  # fmt: skip
    """Every block reads all entries, and picks those of its own columns, with no branch that could be mispredicted."""
    left, right, width, count = block * each, lesser((block + 1) * each, sizes.columns), sizes.width, 0
    if _are_wrong(starts, columns, 0, sizes.rows, sizes):
        return 1
    for i in range(left * width, right * width, lanes(dense)):
        store_first(result + i, right * width - i, splat(0, dense))
    for row in range(sizes.rows):
        for entry in range(starts[row], starts[row + 1]):
            picked[2 * count], picked[2 * count + 1] = entry, row
            count += (columns[entry] >= left) & (columns[entry] < right)
            if count == PICKED:
                _add_rows(result, columns, values, dense, picked, count, width, wide)
                count = 0
    _add_rows(result, columns, values, dense, picked, count, width, wide)
    return 0


def sampled(
    block: int, result: Pointer, starts: Pointer, columns: Pointer, left: Pointer, right: Pointer, sizes: Sizes,
    each: int,
) -> int:  # fmt: skip
    top, bottom, width = block * each, lesser((block + 1) * each, sizes.rows), sizes.width
    if _are_wrong(starts, columns, top, bottom, sizes):
        return 1
    for entry in range(0 if top else starts[0]):
        result[entry] = 0
    for entry in range(starts[bottom], sizes.entries if bottom == sizes.rows else 0):
        result[entry] = 0
    for row in range(top, bottom):
        for entry in range(starts[row], starts[row + 1]):
            _fetch(right + columns[lesser(entry + AHEAD, sizes.entries - 1)] * width, width)
            total, other = splat(0, left), right + columns[entry] * width
            for i in range(0, width, lanes(left)):
                total = fma(
                    load_first(left + (row * width + i), width - i, 0), load_first(other + i, width - i, 0), total
                )
            result[entry] = first(fold(add, total))
    return 0


def _width(dtype: DType, width: int) -> Static:
    """A row's sums stay in up to four registers."""
    one = target.host().lanes(dtype)
    return exactly(4 * one if width >= 4 * one else 2 * one if width >= 2 * one else one)


def _work(sizes: Sizes) -> int:
    return (sizes.entries + sizes.rows) * (sizes.width + 16) // 2


def _by_rows(kernel: object, dtype: DType, sizes: Sizes, *settings: Static) -> Launch:
    real, each = pointer(dtype), ceil_div(sizes.rows, walk.even_blocks(min(_work(sizes) // walk.BLOCK_WORK, 256)))
    arguments = BLOCK, real, _WORDS, _WORDS, real, real, sizes, each, *settings
    return prepare(kernel, *arguments, blocks=ceil_div(sizes.rows, each), work=_work(sizes), writes=(0,))  # type: ignore[arg-type]


def plan_csr_matmul(dtype: DType, rows: int, columns: int, width: int, entries: int) -> Launch:
    """Launched with the result, the starts, columns and values, and the dense matrix. All are contiguous."""
    return _by_rows(product, dtype, Sizes(rows, columns, width, entries), _width(dtype, width))


def plan_sampled(dtype: DType, rows: int, columns: int, width: int, entries: int) -> Launch:
    """Launched with the result, the starts and columns, and the two dense matrices."""
    return _by_rows(sampled, dtype, Sizes(rows, columns, width, entries))


def plan_transposed(dtype: DType, rows: int, columns: int, width: int, entries: int) -> Launch:
    """Launched as `plan_csr_matmul` is."""
    real, sizes = pointer(dtype), Sizes(rows, columns, width, entries)
    work = _work(sizes) + columns * width
    each = ceil_div(columns, max(min(work // walk.BLOCK_WORK, pool.get_num_threads()), 1))
    arguments = BLOCK, real, _WORDS, _WORDS, real, real, Scratch(dtypes.int64, 2 * PICKED), sizes, each
    return prepare(transposed, *arguments, _width(dtype, width), blocks=ceil_div(columns, each), work=work, writes=(0,))
