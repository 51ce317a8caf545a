"""The gradients of `resample`'s weighted sums of rows. Bag j has the taps from starts[j] to starts[j + 1]."""

from __future__ import annotations

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu import pool, walk
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.jit.arguments import BLOCK, pointer
from numtorch.kernels.jit.lang import Pointer, add, first, fma, fold, lanes, lesser, load_first, splat, store_first
from numtorch.kernels.space import Launch, ceil_div

_WORDS = pointer(dtypes.int64)


def spread(
    block: int, rows: Pointer, bags: Pointer, starts: Pointer, sources: Pointer, scales: Pointer, count: int,
    width: int, each: int,
) -> None:  # fmt: skip
    """Every block reads all the taps, and adds to its own rows. So each sum is in the order of the taps."""
    for bag in range(count):
        for tap in range(starts[bag], starts[bag + 1]):
            if 0 <= sources[tap] - block * each < each:
                for i in range(0, width, lanes(rows)):
                    at, values = rows + (sources[tap] * width + i), load_first(bags + (bag * width + i), width - i, 0)
                    store_first(at, width - i, fma(scales[tap], values, load_first(at, width - i, 0)))


def dots(
    block: int, result: Pointer, bags: Pointer, starts: Pointer, sources: Pointer, rows: Pointer, count: int,
    width: int, each: int,
) -> None:  # fmt: skip
    for bag in range(block * each, lesser((block + 1) * each, count)):
        for tap in range(starts[bag], starts[bag + 1]):
            total = splat(0, rows)
            for i in range(0, width, lanes(rows)):
                values = load_first(bags + (bag * width + i), width - i, 0)
                total = fma(values, load_first(rows + (sources[tap] * width + i), width - i, 0), total)
            result[tap] = first(fold(add, total))


def plan_spread(dtype: DType, count: int, width: int, taps: int, rows: int) -> Launch:
    """Launched with the rows, which it adds to, and the bags, starts, sources and scales."""
    real, work = pointer(dtype), taps * (width + 8) // 2
    each = ceil_div(rows, max(min(work // walk.BLOCK_WORK, pool.get_num_threads()), 1))
    operands = real, real, _WORDS, _WORDS, real
    return prepare(spread, BLOCK, *operands, count, width, each, blocks=ceil_div(rows, each), work=work, writes=(0,))


def plan_dots(dtype: DType, count: int, width: int, taps: int) -> Launch:
    """Launched with the result, and the bags, starts, sources and rows."""
    real, work = pointer(dtype), taps * (width + 16) // 2
    each = ceil_div(count, walk.even_blocks(min(work // walk.BLOCK_WORK, 256)))
    operands = real, real, _WORDS, _WORDS, real
    return prepare(dots, BLOCK, *operands, count, width, each, blocks=ceil_div(count, each), work=work, writes=(0,))
