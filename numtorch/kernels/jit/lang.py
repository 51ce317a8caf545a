"""What kernels are written with, on top of the Python that Numba compiles.

Nothing here imports Numba, so a kernel and the code that launches it can share a file. The functions below are
declarations; `intrinsics` gives them their meaning when a kernel is compiled.

- A `Pointer` is indexed like an array, and `pointer + n` moves it by n elements.
- A `Vector` holds several lanes of one dtype. It has the operators of a `Scalar`. Plain numbers and one-lane vectors
  are converted and repeated to match it, so `vector * 0.5` never widens to float64.
- A `width` is a `Static` number of vector registers, by default one, or `exactly` so many lanes.
  LLVM takes a vector apart unless that is a power of two.
- Halves exist only in memory. A pointer to them loads, stores and counts the lanes of float32 vectors, and an
  element that is read from it acts as a float32.
- A tuple of vectors is a set of registers, as long as only `unrolled` and constants index it.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from numtorch import dtypes
from numtorch.kernels import scalar
from numtorch.kernels.jit.body import Body

Pointer = Any
Vector = Any
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Static:
    """A value that is known when the kernel is compiled. Its `repr` is part of the cache key."""

    value: Hashable


@dataclass(frozen=True, eq=False)
class Native:
    """A function that only compiled code can call."""

    function: Callable[..., Any]
    kind: str

    def __call__(self, *args: Any) -> Any:
        raise TypeError(f"{self.function.__name__} can be called only inside a kernel")


def routine(function: F) -> F:
    """Numba compiles this function for the types of each call, and inlines it."""
    return cast(F, Native(function, "routine"))


def outlined(function: F) -> F:
    """A `routine` that stays a call, because it is large and has several callers."""
    return cast(F, Native(function, "outlined"))


def elementwise(function: Callable[..., scalar.Scalar]) -> Callable[..., Vector]:
    """A scalar body that kernels apply to vectors."""
    return Native(function, "elementwise")


def foreign(function: F) -> F:
    """Declares the C function of this name. `CInt` is C's 32-bit `int`; an `Address` is a pointer or an integer."""
    return cast(F, Native(function, "foreign"))


def _primitive(function: F) -> F:
    return cast(F, Native(function, "primitive"))


def exactly(lanes: int) -> Static:
    """A width that does not depend on the target."""
    return Static(("lanes", lanes))


CInt = int
Address = Any
ONE, TWO, FOUR = Static(1), Static(2), Static(4)
SINGLE = exactly(1)
WORDS, BYTES = Static(dtypes.int64), Static(dtypes.uint8)

fma, where, at_least = elementwise(scalar.fma), elementwise(scalar.where), elementwise(scalar.at_least)
at_most, sqrt, log = elementwise(scalar.at_most), elementwise(scalar.sqrt), elementwise(scalar.log)
add = elementwise(lambda a, b: a + b)


@routine
def lesser(a: int, b: int) -> int:
    """Numba's own `min` would be compiled apart, by its whole pipeline, in every process."""
    return a if a < b else b


@routine
def greater(a: int, b: int) -> int:
    return a if a > b else b


# Vectors


@_primitive
def lanes(pointer: Pointer, width: Static = ONE) -> int:
    """How many of this pointer's elements make a vector of that width."""


@_primitive
def splat(value: float, like: Pointer, width: Static = ONE) -> Vector:
    """A vector of the pointer's dtype with `value` in every lane."""


@_primitive
def lane_numbers(like: Pointer, width: Static = ONE) -> Vector:
    """0, 1, 2, ... in the pointer's dtype."""


@_primitive
def load(pointer: Pointer, width: Static = ONE) -> Vector:
    """The vector that starts at `pointer`, at any alignment."""


@_primitive
def load_first(pointer: Pointer, count: int, fill: float, width: Static = ONE) -> Vector:
    """Like `load`, but lanes from `count` on are `fill` and their memory is not touched.

    A whole vector costs only a branch more than `load`, so one loop can serve a row and its ragged end.
    """


@_primitive
def load_masked(pointer: Pointer, count: int, fill: float, width: Static = ONE) -> Vector:
    """`load_first` with no branch, for a count below 2**31 that is seldom a whole vector."""


@_primitive
def store_masked(pointer: Pointer, count: int, vector: Vector) -> None:
    """Likewise for `store_first`."""


@_primitive
def store(pointer: Pointer, vector: Vector) -> None:
    """Write all lanes."""


@_primitive
def store_first(pointer: Pointer, count: int, vector: Vector) -> None:
    """Write only the lanes before `count`."""


@_primitive
def fold(combine: Any, vector: Vector | tuple) -> Vector:
    """Combine the lanes into one, or the vectors of a tuple, in a fixed order. `combine` is `elementwise`."""


@_primitive
def first(vector: Vector) -> Any:
    """Lane 0 as a plain number."""


@_primitive
def mask_bits(mask: Vector) -> int:
    """A bit for each of up to 64 lanes, lane 0's lowest."""


@_primitive
def lowest_bit(bits: int) -> int:
    """The number of the lowest bit that is set. There must be one."""


@_primitive
def multiply_add(a: Any, b: Vector, total: Vector) -> Vector:
    """total + a * b, in one register. An int32 `a` or `b` is two bfloat16s, and both products are added."""


@_primitive
def dot_bytes(unsigned: Any, signed: Any, total: Vector) -> Vector:
    """total + the four products of each int32's bytes. `Target.byte_bias` is first taken from the unsigned ones."""


@_primitive
def dot_nibbles(unsigned: Any, signed: Any, total: Vector) -> Vector:
    """`dot_bytes` for unsigned bytes below 16, from which nothing is taken."""


@_primitive
def transposed(rows: tuple) -> tuple:
    """The columns of a square of vectors."""


@_primitive
def interleaved(evens: Vector, odds: Vector) -> tuple:
    """Two vectors whose lanes, end to end, are taken from these in turn."""


@_primitive
def deinterleaved(low: Vector, high: Vector) -> tuple:
    """The reverse of `interleaved`."""


@_primitive
def combinations(matrix: Static, vectors: tuple) -> tuple:
    """For each row of a matrix of constants, the sum of its products with the vectors. Zeros and ones cost nothing."""


@_primitive
def prefetch(pointer: Pointer) -> None:
    """Start fetching a cache line. Harmless at any address."""


# Code that is repeated when it is compiled


@_primitive
def numbers(count: Static | tuple) -> tuple:
    """(0, 1, ..., count - 1). Of a tuple, the numbers of its members; of a matrix, those of its columns."""


@_primitive
def zipped(tuples: tuple) -> tuple:
    """`tuple(zip(*tuples))`"""


@_primitive
def lane_indices(like: Pointer) -> tuple:
    """The `numbers` of one register's lanes."""


@_primitive
def unrolled(function: Any, *arguments: Any) -> Any:
    """Like `map`, over those arguments that are plain tuples. All calls share the others."""


@_primitive
def fitted(function: Any, choices: Static, needed: int, *arguments: Any) -> None:
    """`function(Static(n), *arguments)` for the least of the `choices` that reaches `needed`, or else the last.

    A number stands for the choices from 1 to it.
    """


# Generated loops. `at` and `steps` are tuples with one byte address, and one byte stride, per operand.


@_primitive
def run(body: Body, at: tuple, steps: tuple, index: int, stop: int = 0) -> int:
    """Apply a loop body to the elements that start at `index`. Returns 1 if a `require` failed.

    A masked body leaves out those from `stop` on.
    """


@_primitive
def lane_count(body: Body) -> int:
    """The number of elements that one `run` handles."""


@_primitive
def advance(at: tuple, strides: Any, count: int) -> tuple:
    """`at[i] + strides[i] * count` for each operand. `strides` is a tuple or a pointer."""


# Memory and threads


@_primitive
def as_pointer(address: int, dtype: Static) -> Pointer:
    """A pointer to elements of `dtype`."""


@_primitive
def address_of(pointer: Pointer) -> int:
    """The pointer as an integer."""


@_primitive
def stack_words(count: Static) -> Pointer:
    """Uninitialised int64s on the caller's stack."""


@_primitive
def as_int(value: Any) -> int:
    """What `int` stands for."""


@_primitive
def as_float(value: Any) -> float:
    """What `float` stands for: a float64."""


@_primitive
def float_bits(value: float) -> int:
    """The 64 bits of a float."""


@_primitive
def call_address(function: int, *arguments: int) -> int:
    """Call a C function that takes and returns 64-bit integers."""


@_primitive
def atomic_load(pointer: Pointer) -> int:
    """All atomic operations are sequentially consistent."""


@_primitive
def atomic_add(pointer: Pointer, value: int) -> int:
    """Returns the old value."""


@_primitive
def atomic_swap(pointer: Pointer, value: int) -> int:
    """Returns the old value."""


@_primitive
def pause() -> None:
    """Tell the processor that this is a spin loop."""
