"""What this machine can do at best, measured by two bare loops: its multiply-adds, and its loads."""

import functools

from harness import race

import numtorch
from numtorch import dtypes
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, pointer
from numtorch.kernels.jit.lang import FOUR, TWO, fma, lanes, load, splat, store
from numtorch.kernels.jit.lang import Pointer as P

STEPS = 100_000
BYTES_PER_CALL = 1 << 24
ROUNDS = 5


def multiply_add(block: int, results: P, x: P) -> None:
    """Twelve independent chains, which is more than any processor needs to hide their latency."""
    a, b, c = load(x, TWO), load(x + 1, TWO), load(x + 2, TWO)
    d, e, f, factor = load(x + 3, TWO), load(x + 4, TWO), load(x + 5, TWO), load(x + 6, TWO)
    for _ in range(STEPS):
        a, b, c = fma(a, factor, factor), fma(b, factor, factor), fma(c, factor, factor)
        d, e, f = fma(d, factor, factor), fma(e, factor, factor), fma(f, factor, factor)
    store(results + block * lanes(x, TWO), a + b + c + d + e + f)


def read(block: int, results: P, x: P, length: int, repeats: int) -> None:
    """Four streams at once, so that memory is kept busy."""
    a = b = c = d = splat(0, x, TWO)
    quarter, x = length // 4, x + block * length
    for _ in range(repeats):
        for i in range(0, quarter, lanes(x, TWO)):
            a, b = a + load(x + i, TWO), b + load(x + (quarter + i), TWO)
            c, d = c + load(x + (2 * quarter + i), TWO), d + load(x + (3 * quarter + i), TWO)
    store(results + block * lanes(x, FOUR), a + b + c + d)


def _seconds(kernel, x, *arguments) -> float:
    threads, real = numtorch.get_num_threads(), pointer(dtypes.float32)
    results = numtorch.empty(threads * 64)
    launch = prepare(kernel, BLOCK, real, real, *arguments, blocks=threads, work=1 << 30)
    return min(race({"": lambda: launch(results.data_ptr(), x.data_ptr())}, 1)[""] for _ in range(ROUNDS))


@functools.cache
def peak_flops() -> float:
    """In float32."""
    flops = 2 * 12 * target.host().lanes(dtypes.float32) * STEPS * numtorch.get_num_threads()
    return flops / _seconds(multiply_add, numtorch.full((64,), 0.5))


@functools.cache
def _bandwidth(footprint: int) -> float:
    threads, repeats = numtorch.get_num_threads(), max(1, BYTES_PER_CALL // footprint)
    length = footprint // 4 // threads // 128 * 128 or 128
    return 4 * length * threads * repeats / _seconds(read, numtorch.ones(length * threads), length, repeats)


def bandwidth(footprint: float) -> float:
    """Bytes a second, when all threads together read this many, rounded down to a power of two, again and again."""
    return _bandwidth(1 << min(int(footprint).bit_length() - 1, 28))
