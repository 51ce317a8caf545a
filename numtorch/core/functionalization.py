"""The level of `functionalize`, below which no op writes to a tensor. See Note [Levels].

Views of one tensor share a `_Memory`, which holds that tensor's latest value. A write gives it a new one, and each
view then repeats the ops that made it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch.core.dispatch_keys import DispatchKeySet
from numtorch.core.dispatcher import OPERATORS, OperatorEntry
from numtorch.core.levels import Arguments, Level, LevelTensor, dispatch, map_arguments, map_results
from numtorch.core.tags import Tag
from numtorch.core.tensor import Tensor

# A view's op, its other arguments, and which of its results the view is, if it has several.
Step = tuple[OperatorEntry, Arguments, int | None]
_SCATTERS = {"select": "select_scatter", "slice.Tensor": "slice_scatter", "diagonal": "diagonal_scatter"}
_SELF_INVERSE = "alias", "detach", "t", "transpose", "_conj", "_neg_view"
_RESHAPES = "view.default", "squeeze", "unsqueeze", "reshape", "flatten", "unflatten", "contiguous"


class _Memory:
    def __init__(self, value: Tensor) -> None:
        self.value = self.original = value


class FunctionalTensor(LevelTensor):
    __slots__ = ("_memory", "_steps", "_seen")
    _kind = "a tensor of functionalize"
    _memory: _Memory
    _steps: tuple[Step, ...]
    _seen: Tensor  # the memory's value when its own was made

    def _shallow_copy(self) -> Any:
        return self._level.wrap(self._value, self._memory, self._steps, self._seen)

    def _become(self, view: Any) -> None:
        super()._become(view)
        self._steps, self._seen = view._steps, view._seen

    def tolist(self) -> Any:
        return self.clone()._value.tolist()


def _by_writing(whole: Tensor, part: Tensor, step: Step) -> Tensor:
    (op, rest, number), twin = step, whole.new_empty_strided(whole.shape, whole.stride()).copy_(whole)
    view = dispatch(op, twin, *rest)
    (view if number is None else view[number]).copy_(part)
    return twin


def written_into(whole: Tensor, part: Tensor, step: Step, otherwise: Callable[..., Tensor] = _by_writing) -> Tensor:
    """What the whole would be, had the view of this step been given the part's values."""
    op, rest, _ = step
    if op.name == "slice.Tensor":
        rest = (*rest[:3], rest[3] or 1)  # its other forms want a step
    if op.name in _SCATTERS:
        return OPERATORS[_SCATTERS[op.name]].entry(whole, part, *rest)
    if op.name in _SELF_INVERSE:
        return dispatch(op, part, *rest)
    if op.name in _RESHAPES:
        return part.reshape(whole.shape)
    return otherwise(whole, part, step)


class FunctionalLevel(Level):
    def __init__(self, copies_views: bool) -> None:
        super().__init__()
        self._copies_views = copies_views

    def wrap(self, value: Tensor, memory: _Memory | None = None, steps: tuple[Step, ...] = (), seen: Any = None) -> Any:
        tensor = FunctionalTensor._of(value, self, value._spec)
        tensor._memory, tensor._steps = memory or _Memory(value), steps
        tensor._seen = tensor._memory.value if seen is None else seen
        return tensor

    def lift(self, tensor: Tensor) -> Any:
        """A tensor from outside keeps one wrapper. What is written to that reaches it at the end."""
        if self.owns(tensor):
            return tensor
        if id(tensor) not in self.notes:
            self.notes[id(tensor)] = self.wrap(tensor)
        return self.notes[id(tensor)]

    def _view(self, source: Tensor, op: OperatorEntry, rest: Arguments) -> Any:
        copying = OPERATORS.get(f"{op.base_name}_copy") if self._copies_views else None
        return copying.entry(source, *rest) if copying else dispatch(op, source, *rest)

    def value_of(self, tensor: Any) -> Tensor:
        """This level must be off the stack."""
        tensor = self.lift(tensor)
        if tensor._seen is not (value := tensor._memory.value):
            tensor._seen = value
            for op, rest, number in tensor._steps:
                value = self._view(value, op, rest) if number is None else self._view(value, op, rest)[number]
            tensor._value = value
        return tensor._value

    def _store(self, target: Any, value: Tensor) -> None:
        memory = target._memory
        wholes = [memory.value]
        for op, rest, number in target._steps[:-1]:
            wholes.append(
                dispatch(op, wholes[-1], *rest) if number is None else dispatch(op, wholes[-1], *rest)[number]
            )
        for whole, step in zip(wholes[::-1], target._steps[::-1], strict=False):
            value = written_into(whole, value, step)
        spec = memory.original._spec
        if spec.is_dense and value._spec.strides != spec.strides:  # its views may depend on them
            value = OPERATORS["copy"].entry(value.new_empty_strided(spec.shape, spec.strides), value)
        memory.value = value

    def write_back(self) -> None:
        for each in self.notes.values():
            if each._memory.value is not each._memory.original:
                each._memory.original.copy_(each._memory.value)

    def process(self, op: OperatorEntry, keys: DispatchKeySet, arguments: Arguments) -> Any:
        return self.below(self._without_writes, op, arguments)

    def _without_writes(self, op: OperatorEntry, arguments: Arguments) -> Any:
        values = map_arguments(self.value_of, op, arguments)
        if Tag.view in op.tags:
            values[4:] = [values[4] or 1] if op.name == "slice.Tensor" else values[4:]  # its other forms want a step
            source, rest = self.lift(arguments[0]), values[1:]
            if isinstance(result := self._view(values[0], op, rest), Tensor):
                return self.wrap(result, source._memory, (*source._steps, (op, rest, None)))
            return tuple(self.wrap(x, source._memory, (*source._steps, (op, rest, n))) for n, x in enumerate(result))
        written = [place for place, name in enumerate(op.argument_names) if name in op.writes]
        if op.is_in_place and len(written) == 1 and (functional := op.out_of_place):
            result = dispatch(functional, *values)
            if result.shape == values[0].shape and result.dtype._category <= values[0].dtype._category:
                self._store(self.lift(arguments[0]), result.to(values[0].dtype))
                return arguments[0]
        written = [place for place in written if isinstance(values[place], Tensor)]
        for place in written:  # an op with no other form writes to copies
            values[place] = values[place].clone()
        result = dispatch(op, *values)
        for place in written:
            self._store(self.lift(arguments[place]), values[place])
        return arguments[0] if op.is_in_place else map_results(self.wrap, result)
