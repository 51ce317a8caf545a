"""From a `score_mod` and a `mask_mod` to scalar programs for the attention kernel.

The two run under four `vmap`s, for the sample, head, query and key, and under one more level that puts off each
pointwise op and keeps the programs of its launches. What is not pointwise, such as a lookup in a captured tensor, runs
at once, and its result becomes an operand of the kernel.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.factories.constants import full
from numtorch.aten.factories.ranges import arange
from numtorch.core import CPU, Device, DType, Shape, Storage, Tag, Tensor, levels, wrap
from numtorch.core.batching import BatchLevel
from numtorch.core.dispatch_keys import TRANSFORM, DispatchKeySet, local_keys
from numtorch.core.dispatcher import OperatorEntry
from numtorch.core.levels import Arguments, Level, LevelTensor, dispatch, map_arguments, tensors_of
from numtorch.core.spec import contiguous_spec
from numtorch.kernels.cpu import heap
from numtorch.kernels.recording import Map, NeedsValues
from numtorch.kernels.scalar import Program, Scalar, constant, trace, where

_FIRST_ADDRESS = 0x6678 << 48  # no processor maps it


class CannotFuse(Exception):
    pass


class Grid:
    """The indices of the sample, the head, the query and the key, each batched by a level of its own."""

    def __init__(self, ranges: Sequence[range], device: Device) -> None:
        self._levels = [BatchLevel(len(each)) for each in ranges]
        numbers = (arange(each.start, each.stop, device=device) for each in ranges)
        self.indices = [level.wrap(each) for level, each in zip(self._levels, numbers, strict=True)]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for level in self._levels:
                stack.enter_context(level)
            yield

    def elements(self, whole: Tensor) -> Tensor:
        return functools.reduce(lambda tensor, level: level.wrap(tensor), self._levels, whole)

    def whole(self, element: Tensor) -> Tensor:
        """Call it outside `entered`. What does not vary along a dimension is expanded."""
        if element.ndim:
            raise ValueError(f"a score_mod or mask_mod must give one value, got shape {list(element.shape)}")
        stack = levels.current()
        try:
            for count in range(len(self._levels) - 1, -1, -1):
                levels.switch((*stack, *self._levels[:count]))
                element = self._levels[count].unwrap(element)
        finally:
            levels.switch(stack)
        return element


class _Pending(LevelTensor):
    """An element that has not been computed. `_value` has only its spec. The score itself has no `_call`."""

    __slots__ = ("_call", "_launches", "_address")
    _kind = "a score of flex_attention"
    _call: tuple[OperatorEntry, Arguments] | None
    _launches: list[tuple[Map, Sequence[Any]]]
    _address: int


class _Fusing(Level):
    """It is also the recorder of the ops that it puts off."""

    def __init__(self) -> None:
        super().__init__()
        self._end = _FIRST_ADDRESS
        self._launches: list[tuple[Map, Sequence[Any]]] = []
        self.at: dict[int, Any] = {}  # by their addresses: pending elements, and the tensors that those read

    def allocate(self, nbytes: int, device: Any = None) -> int:
        self._end += 64
        return self._end

    def constant(self, data: bytes) -> int:
        raise NeedsValues("a table")

    def launch(self, kernel: Any, arguments: Sequence[Any]) -> None:
        is_map = isinstance(kernel.meaning, Map) and kernel.meaning.space.outputs == 1
        if not is_map or any(each.source not in ("memory", "number") for each in kernel.meaning.space.operands):
            raise NeedsValues("no plain map")
        self._launches.append((kernel.meaning, arguments))

    def stand_in(self, tensor: Any) -> Tensor:
        if type(tensor) is _Pending:
            return tensor._value
        self.at[address := self.allocate(0)] = tensor
        return wrap(tensor._spec.reshaped(()), Storage(None, address, 64, CPU), address)

    def pending(self, stand_in: Tensor, call: Any) -> _Pending:
        element = self.at[stand_in._ptr] = _Pending._of(stand_in, self, stand_in._spec)
        element._call, element._launches, element._address = call, self._launches, stand_in._ptr
        return element

    def score(self, dtype: DType) -> _Pending:
        spec, address = contiguous_spec((), dtype, CPU), self.allocate(0)
        return self.pending(wrap(spec, Storage(None, address, 64, CPU), address), None)

    def _computed(self, tensor: Any) -> Tensor:
        if type(tensor) is not _Pending:
            return tensor
        if tensor._call is None:
            raise CannotFuse
        if id(tensor) not in self.notes:
            op, arguments = tensor._call
            self.notes[id(tensor)] = dispatch(op, *map_arguments(self._computed, op, arguments))
        return self.notes[id(tensor)]

    def process(self, op: OperatorEntry, keys: DispatchKeySet, arguments: Arguments) -> Any:
        tensors = tensors_of(op, arguments)
        if op.writes and any(type(each) is _Pending for each in tensors):
            raise CannotFuse
        varies = any(isinstance(each, LevelTensor) for each in tensors) and not any(each.ndim for each in tensors)
        if varies and not op.writes and (Tag.pointwise in op.tags or op.name == "_to_copy"):
            self._launches, stand_ins = [], map_arguments(self.stand_in, op, arguments)
            with contextlib.suppress(NeedsValues), heap.recorded_by(self), local_keys(exclude=TRANSFORM):
                if isinstance(result := dispatch(op, *stand_ins), Tensor) and self._launches:
                    return self.pending(result, (op, arguments))
        return self.below(lambda: dispatch(op, *map_arguments(self._computed, op, arguments)))


class _Program:
    """The launches that lead to some elements, in order, and the tensors that they read."""

    def __init__(self, level: _Fusing) -> None:
        self._level, self._seen = level, set[int]()
        self.launches: list[tuple[Program, int, list[int]]] = []  # with the addresses of the result and the inputs
        self.operands: list[Tensor] = []
        self.places: dict[int, int] = {}  # among the operands, by address

    def add(self, address: int) -> int:
        if address not in self._seen and (element := self._level.at.get(address)) is not None:
            self._seen.add(address)
            if type(element) is not _Pending:
                known = [place for place, each in enumerate(self.operands) if each is element]
                self.places[address] = known[0] if known else len(self.operands)
                self.operands += [] if known else [element]
            for (program, space), (result, *given) in getattr(element, "_launches", ()):
                inputs = [self.add(self._address(*pair)) for pair in zip(space.operands[1:], given, strict=True)]
                self.launches.append((program, result, inputs))
        return address

    def _address(self, operand: Any, value: Any) -> int:
        """A number is an operand too, so that another value needs no other kernel."""
        if operand.source == "memory":
            return value
        return self._level.stand_in(full((), value, dtype=operand.dtype, device=CPU))._ptr

    def values(self, score: int, given: Sequence[Scalar]) -> dict[int, Scalar]:
        found = {score: given[0]} | {address: given[1 + place] for address, place in self.places.items()}
        for program, result, inputs in self.launches:
            (found[result],) = program.apply(*map(found.__getitem__, inputs))
        return found


def fused(
    shape: Shape, dtype: DType, score_mod: Callable[..., Any], mask_mod: Callable[..., Any]
) -> tuple[Any, list[Tensor]]:
    """The three programs of `kernels/cpu/flex_attention.py` for scores of this shape and dtype, and their operands."""
    grid, level = Grid(list(map(range, shape)), CPU), _Fusing()
    score, steps = level.score(dtype), _Program(level)
    with grid.entered(), level:
        results = score_mod(score, *grid.indices).to(dtype), mask_mod(*grid.indices)
    if any(each.ndim for each in results) or results[1].dtype is not dtypes.bool:
        raise CannotFuse
    modified, is_seen = (steps.add(level.stand_in(each)._ptr) for each in results)

    def body(is_masked: bool, is_modified: bool, *given: Scalar) -> Scalar:
        found = steps.values(score._address, given)
        value = found[modified] if is_modified else constant(0, dtype)
        return where(found[is_seen], value, -math.inf) if is_masked else value

    types = [dtype, *(each.dtype for each in steps.operands)]
    programs = tuple(
        trace(functools.partial(body, *flags), types) for flags in ((True, False), (True, True), (False, True))
    )
    level.at.clear()
    return programs, list(map(grid.whole, steps.operands))
