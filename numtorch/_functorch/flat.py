"""The transforms on flat lists of tensors. Each calls its function once, and `compile` makes each one node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numtorch.autograd.forward_level import ForwardLevel
from numtorch.autograd.grad_level import Linearization
from numtorch.core import Tensor, levels
from numtorch.core.batching import BatchLevel
from numtorch.core.frames import with_room
from numtorch.core.functionalization import FunctionalLevel

# It gives two lists of leaves: the outputs, and those that the transform only passes on.
Function = Callable[..., tuple[Sequence[Any], Sequence[Any]]]


def _each(function: Callable[[Tensor], Any], leaves: Sequence[Any]) -> list[Any]:
    return [function(each) if isinstance(each, Tensor) else each for each in leaves]


def _deep(function: Callable[..., Any], *arguments: Any) -> Any:
    return with_room(function, *arguments) if len(levels.current()) == 1 else function(*arguments)


def batched(function: Callable[[int], Any], size: int, randomness: str) -> Any:
    """The function is given the number of its level, for the next two."""
    with BatchLevel(size, randomness):
        return _deep(function, len(levels.current()))


def _add_batch_dim(tensor: Tensor, dim: int, number: int) -> Tensor:
    level: Any = levels.current()[number - 1]
    return level.wrap(levels.alive(tensor.movedim(dim, 0) if dim else tensor))


def _remove_batch_dim(tensor: Tensor, number: int, size: int, dim: int | None) -> Tensor:
    level: Any = levels.current()[number - 1]
    if dim is None and level.owns(tensor):
        raise ValueError("vmap: a result is batched, so its out_dims cannot be None")
    return tensor if dim is None else level.unwrap(tensor).movedim(0, dim) if dim else level.unwrap(tensor)


def linearize(function: Function, primals: Sequence[Tensor]) -> tuple[list[Any], list[Any], Linearization]:
    run = Linearization()
    try:
        outputs, others = run.call(function, *map(run.track, primals))
        return list(map(run.output, outputs)), _each(run.release, others), run
    finally:
        run.close()


def pull_back(run: Linearization, cotangents: Sequence[Tensor], retain_graph: bool, create_graph: bool) -> list[Any]:
    return run.pull_back(cotangents, retain_graph, create_graph)


def push_forward(function: Function, primals: Sequence[Tensor], tangents: Sequence[Tensor]) -> tuple[list[Any], ...]:
    """The outputs, their tangents or None, and the other results."""
    level = ForwardLevel()
    try:
        duals = list(map(level.dual, primals, tangents))
        with level:
            outputs, others = _deep(function, *duals)
        return list(outputs), [level.unpack(each)[1] for each in outputs], list(others)
    finally:
        level.close()


def without_writes(function: Function, inputs: Sequence[Tensor], copies_views: bool) -> tuple[list[Any], list[Any]]:
    level = FunctionalLevel(copies_views)
    try:
        with level:
            outputs, others = function(*map(level.lift, inputs))
        results = _each(level.value_of, outputs), _each(level.value_of, others)
        level.write_back()
        return results
    finally:
        level.close()
