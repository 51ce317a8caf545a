"""What a graph is lowered to: steps that read and write buffers, in an order.

Views and in-place ops need no nodes here. A view is an offset and strides, and a write is a write.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

from numtorch.core import Device, DType, Spec, Tensor, shapes
from numtorch.core.pytree import leaves, map_leaves
from numtorch.kernels.jit.forking import cached_property
from numtorch.kernels.recording import Kernel
from numtorch.kernels.scalar import Program
from numtorch.kernels.space import Fold


@dataclasses.dataclass(eq=False)
class Buffer:
    nbytes: int
    device: Device
    constant: Tensor | None = None  # its memory, if its content is known when it is compiled
    is_adopted: bool = False  # its memory is that of a callback's result

    def like(self) -> Buffer:
        return Buffer(self.nbytes, self.device)


Renaming = Callable[[Buffer], Buffer]


class At(NamedTuple):
    """An address."""

    buffer: Buffer
    offset: int


class Placed(NamedTuple):
    """A tensor."""

    buffer: Buffer
    offset: int
    spec: Spec


class View(NamedTuple):
    """An operand of a loop: elements of a buffer, a number, or with neither, each element's position."""

    buffer: Any
    offset: int
    dtype: DType
    strides: tuple[int, ...]  # in bytes, one for each dimension of the loop
    number: Any = None

    def extent(self, sizes: Iterable[int]) -> tuple[int, int]:
        """The first byte that it touches, and the one after the last."""
        reaches = [(size - 1) * stride for size, stride in zip(sizes, self.strides, strict=True)]
        low, high = sum(each for each in reaches if each < 0), sum(each for each in reaches if each > 0)
        return self.offset + low, self.offset + high + self.dtype.itemsize

    def nbytes(self, sizes: Iterable[int]) -> int:
        """How much memory it moves, counting a repeated element once."""
        count = math.prod(size for size, stride in zip(sizes, self.strides, strict=True) if stride)
        return 0 if self.buffer is None else count * self.dtype.itemsize

    def lies_like(self, other: View) -> bool:
        return (self.offset, self.strides, self.dtype.itemsize) == (other.offset, other.strides, other.dtype.itemsize)


def _is_place(value: Any) -> bool:
    return isinstance(value, Tensor | At | Placed | View)


map_places = functools.partial(map_leaves, is_leaf=_is_place)
places_in = functools.partial(leaves, is_leaf=_is_place)


def moved(tree: Any, rename: Renaming) -> Any:
    return map_places(lambda each: each if each.buffer is None else each._replace(buffer=rename(each.buffer)), tree)


def _buffers(places: Iterable[Any]) -> dict[Buffer, None]:
    """A set that keeps its order, so that the same graph always gives the same kernels."""
    return {each.buffer: None for each in places if each.buffer is not None}


@dataclasses.dataclass(eq=False)
class Step:
    name: str

    def places(self) -> tuple[Iterable[Any], Iterable[Any]]:
        """Those that it may read, and those that it may write."""
        raise NotImplementedError

    def renamed(self, rename: Renaming) -> Self:
        raise NotImplementedError

    @cached_property
    def reads(self) -> dict[Buffer, None]:
        return _buffers(self.places()[0])

    @cached_property
    def writes(self) -> dict[Buffer, None]:
        return _buffers(self.places()[1])

    @cached_property
    def touches(self) -> dict[Buffer, None]:
        return self.reads | self.writes

    @property
    def sure_writes(self) -> dict[Buffer, None]:
        """Those that it says it writes to. Some do so unseen by version counters."""
        return self.writes

    @property
    def may_fail(self) -> bool:
        """Whether it may check the values that it meets."""
        return False

    def conflicts_with(self, other: Step) -> bool:
        return any(each in other.touches for each in self.writes) or any(each in other.writes for each in self.reads)


@dataclasses.dataclass(eq=False)
class Loop(Step):
    """outputs = program(inputs), for each element. It cannot fail, and no size is below 2.

    With a fold it is a reduction: the program gives the terms, and the one output has stride 0 where they add up.
    """

    sizes: tuple[int, ...]
    outputs: tuple[View, ...]
    inputs: tuple[View, ...]
    program: Program
    fold: Fold | None = None
    finish_numbers: tuple[View, ...] = ()

    def places(self) -> tuple[Iterable[Any], Iterable[Any]]:
        return self.inputs, self.outputs

    def renamed(self, rename: Renaming) -> Self:
        return dataclasses.replace(self, outputs=moved(self.outputs, rename), inputs=moved(self.inputs, rename))

    @property
    def views(self) -> Iterator[View]:
        yield from self.outputs
        yield from self.inputs

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @property
    def device(self) -> Device:
        return self.outputs[0].buffer.device

    def fills(self, view: View) -> bool:
        """Whether it covers the whole of its buffer."""
        extent = (0, view.buffer.nbytes)
        return view.nbytes(self.sizes) == extent[1] and view.extent(self.sizes) == extent and self._is_dense(view)

    def _is_dense(self, view: View) -> bool:
        strides = [abs(stride) // view.dtype.itemsize for stride in view.strides]
        moving = sorted((dim for dim, stride in enumerate(strides) if stride), key=strides.__getitem__)
        return shapes.fills_in_order(self.sizes, strides, moving)


@dataclasses.dataclass(eq=False)
class Opaque(Step):
    """A launch that is run as it is: a tuned kernel, an indexed loop, or one that can fail."""

    kernel: Kernel
    arguments: tuple[Any, ...]  # an `At` or a number each
    has_checks: bool = False

    @property
    def sure_writes(self) -> dict[Buffer, None]:
        return self.writes if self.kernel.writes else {}

    @property
    def may_fail(self) -> bool:
        return self.has_checks

    def places(self) -> tuple[Iterable[Any], Iterable[Any]]:
        writes = self.kernel.writes
        return places_in(self.arguments), places_in(
            [self.arguments[n] for n in writes or ()] if writes is not None else self.arguments
        )

    def renamed(self, rename: Renaming) -> Self:
        return dataclasses.replace(self, arguments=moved(self.arguments, rename))


@dataclasses.dataclass(eq=False)
class Finished(Step):
    """A matrix product with an epilogue, whose sizes are the product's columns and rows."""

    product: Opaque
    epilogue: Loop
    is_private: bool = False  # whether the product's own result is of no other use

    def places(self) -> tuple[Iterable[Any], Iterable[Any]]:
        reads, writes = self.product.places()
        return (*reads, *self.epilogue.inputs), (*writes, *self.epilogue.outputs)

    def renamed(self, rename: Renaming) -> Self:
        return dataclasses.replace(self, product=self.product.renamed(rename), epilogue=self.epilogue.renamed(rename))


@dataclasses.dataclass(eq=False)
class Slabs(Step):
    """Loops whose last dimension is the same number of slabs. Each slab goes through all of them, on one thread."""

    loops: tuple[Loop, ...]
    private: dict[Buffer, None]  # what no other step sees, so that a thread needs one slab of it

    def places(self) -> tuple[Iterable[Any], Iterable[Any]]:
        views = [(view, view in loop.outputs) for loop in self.loops for view in loop.views]
        shared = [(view, is_written) for view, is_written in views if view.buffer not in self.private]
        return [view for view, _ in shared], [view for view, is_written in shared if is_written]


@dataclasses.dataclass(eq=False)
class Callback(Step):
    """An op that runs in Python on each call, because it looks at values, or is a user's."""

    function: Callable[..., Any]
    arguments: Any  # (args, kwargs), with a `Placed` for each tensor
    written: tuple[Placed, ...]
    results: tuple[Placed | None, ...]  # for each tensor that it returns; None for one of its arguments
    stays_on_device: bool
    declared: tuple[Placed, ...]  # of those that are `written`, which for a user's op are all of its arguments

    @property
    def sure_writes(self) -> dict[Buffer, None]:
        return _buffers(self.declared)

    @property
    def may_fail(self) -> bool:
        return True

    def places(self) -> tuple[Iterable[Any], Iterable[Any]]:
        return places_in(self.arguments), places_in((self.written, self.results))

    def renamed(self, rename: Renaming) -> Self:
        arguments, written, declared = moved((self.arguments, self.written, self.declared), rename)
        return dataclasses.replace(self, arguments=arguments, written=written, declared=declared)
