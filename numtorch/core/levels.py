"""The stack of function transforms that a thread is in.

Note [Levels]
Each `vmap`, `grad`, `jvp` or `functionalize` that is running is a *level*, and the innermost is on top. While there is
one, the thread includes the Transform key, whose fallback hands each op to the top level. That level takes itself off
the stack, and calls ops on its tensors' values, which the next level then sees. Under the last lies plain autograd.
A composite runs with the level left in place, so only primitives need rules.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from numtorch import dtypes
from numtorch.core import dispatcher
from numtorch.core.dispatch_keys import TRANSFORM, DispatchKey, DispatchKeySet, local
from numtorch.core.dispatcher import OperatorEntry
from numtorch.core.spec import Spec
from numtorch.core.storage import Storage
from numtorch.core.tensor import Tensor
from numtorch.core.wrappers import ValueStorage, Wrapper

Arguments = Sequence[Any]


def current() -> tuple[Level, ...]:
    return local.keys.levels


def is_tracing() -> bool:
    """Whether `export` is running the program on tensors that have no values."""
    return any(level.is_tracer for level in local.keys.levels)


def switch(stack: tuple[Level, ...]) -> None:
    state = local.keys
    state.levels, state.included = stack, state.included | TRANSFORM if stack else state.included & ~TRANSFORM


class UnsafeWrite(RuntimeError):
    """Values that differ between the samples of a batch were to be written to a tensor that all of them share."""

    target: Tensor
    level: Any


class Level:
    has_tangents = is_tracer = False

    def __init__(self) -> None:
        self.notes: dict[int, Any] = {}  # by the ids of tensors that are not its own, until it is closed

    def __enter__(self) -> Self:
        switch((*current(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        switch(current()[:-1])

    def close(self) -> None:
        self.notes.clear()

    def owns(self, value: Any) -> bool:
        return isinstance(value, LevelTensor) and value._level is self

    def follows(self, tensor: Tensor) -> bool:
        """Whether it keeps a derivative of a tensor that does not show that by `requires_grad`."""
        return False

    def process(self, op: OperatorEntry, keys: DispatchKeySet, arguments: Arguments) -> Any:
        """Run a primitive. This level is on top."""
        raise NotImplementedError

    def process_composite(self, op: OperatorEntry, keys: DispatchKeySet, arguments: Arguments) -> Any:
        return op.lookup(keys)(*arguments)

    def below(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function with this level, which is on top, off the stack."""
        state = local.keys
        stack = state.levels
        try:
            state.levels = rest = stack[:-1]
            if not rest:
                state.included &= ~TRANSFORM
            return function(*arguments)
        finally:
            state.levels = stack
            state.included |= TRANSFORM


class LevelTensor(Wrapper):
    """What a transformed function sees in the place of `_value`, which is a tensor of the levels below."""

    __slots__ = ("_value", "_level")
    _value: Tensor
    _level: Any

    @classmethod
    def _of(cls, value: Tensor, level: Level, spec: Spec) -> Self:
        tensor = object.__new__(cls)
        tensor._value, tensor._level, tensor._spec, tensor._keys = value, level, spec, spec.keys | TRANSFORM
        tensor._edge = tensor._grad = tensor._base = None
        return tensor

    @property
    def _storage(self) -> Storage:  # type: ignore[override]
        return ValueStorage(self._kind, innermost(self)._storage)

    @property
    def _offset(self) -> int:  # type: ignore[override]
        return self._value._offset

    def _shallow_copy(self) -> Self:
        return self._of(self._value, self._level, self._spec)

    def _become(self, view: Any) -> None:
        """For an in-place view op."""
        self._spec, self._value = view._spec, view._value

    def _after_its_level(self) -> Tensor:
        """What it stands for when its transform has returned."""
        return self._value

    def tolist(self) -> Any:
        return self._value.tolist()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._value!r})"


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, its value, that one's value, and so on."""
    yield tensor
    while isinstance(tensor, LevelTensor):
        yield (tensor := tensor._value)


def innermost(tensor: Tensor) -> Tensor:
    while isinstance(tensor, LevelTensor):
        tensor = tensor._value
    return tensor


def tensors_of(op: OperatorEntry, arguments: Arguments) -> list[Tensor]:
    """Faster than a walk of the tree, as the schema says where they are."""
    found = []
    for place in op.tensor_places:
        value = arguments[place]
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (tuple, list):
            found += [each for each in value if each is not None]
    return found


def map_arguments(function: Callable[[Any], Any], op: OperatorEntry, arguments: Iterable[Any]) -> list[Any]:
    mapped = list(arguments)
    for place in op.tensor_places:
        value = mapped[place]
        if isinstance(value, Tensor):
            mapped[place] = function(value)
        elif type(value) in (tuple, list):
            mapped[place] = type(value)([each if each is None else function(each) for each in value])
    return mapped


def map_results(function: Callable[[Any], Any], result: Any) -> Any:
    if isinstance(result, Tensor):
        return function(result)
    if isinstance(result, tuple | list):
        return getattr(result, "_make", type(result))([map_results(function, each) for each in result])
    return result


def dispatch(op: OperatorEntry, *arguments: Any) -> Any:
    """Call an op with its kernel's arguments, past its entry point."""
    state = local.keys
    keys = state.included
    for place in op.tensor_places:  # `tensors_of`, inlined, since each level comes here for each op
        if isinstance(value := arguments[place], Tensor):
            keys |= value._keys
        elif type(value) in (tuple, list):
            for each in value:
                keys |= 0 if each is None else each._keys
    keys &= state.allowed
    return (op.table.get(keys) or op.lookup(keys))(*arguments)


def mark_views(result: Any, source: Tensor) -> None:
    base = source if source._base is None else source._base
    for view in (result,) if isinstance(result, Tensor) else result:
        view._base, view._base_edge = base, base._edge
        view._keys |= view._spec.view_keys


def carrier_of(tensors: Iterable[Tensor]) -> Tensor:
    """A tensor whose `new_empty` is batched by each `vmap` that batches one of these."""
    return functools.reduce(operator.or_, (each.new_zeros((), dtype=dtypes.bool) for each in tensors))


def batched_like(carrier: Tensor, tensor: Tensor) -> Tensor:
    """A copy of the tensor, to which whatever is batched as the carrier is may be written."""
    return carrier.new_empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def in_steps(steps: Callable[..., Any], op: OperatorEntry, arguments: Arguments) -> Any:
    """Run an op that is written in others. If it writes a batch into a copy of an argument, that has to be batched."""
    try:
        return steps(*arguments)
    except UnsafeWrite as error:
        tensors, memory = tensors_of(op, arguments), innermost(error.target)._storage._root()
        if op.writes or not tensors or any(innermost(each)._storage._root() is memory for each in tensors):
            raise
        carrier = carrier_of([*tensors, error.level.carrier(tensors[0].device)])
    return steps(*map_arguments(functools.partial(batched_like, carrier), op, arguments))


def alive(tensor: Tensor) -> Tensor:
    while isinstance(tensor, LevelTensor) and tensor._level not in local.keys.levels:
        tensor = tensor._after_its_level()
    return tensor


def _for_transform_key(op: OperatorEntry, keys: DispatchKeySet, *arguments: Any) -> Any:
    stack = local.keys.levels
    for each in tensors_of(op, arguments):
        if isinstance(each, LevelTensor) and each._level not in stack:
            return dispatch(op, *map_arguments(alive, op, arguments))
    if op.is_composite:
        return in_steps(lambda *given: stack[-1].process_composite(op, keys, given), op, arguments)
    return stack[-1].process(op, keys, arguments)


dispatcher.register_fallback(DispatchKey.Transform, _for_transform_key)
