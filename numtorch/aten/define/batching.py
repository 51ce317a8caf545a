"""The rules for `vmap` that many ops share. An op names one as `batching=`, unless its tags bring one.

A rule is given a `Call` and the op's arguments by name: see `core/batching.py`. Where it leaves out a case, the op runs
a sample at a time, and that also raises the op's own error for arguments that it does not take.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.core import Tag, Tensor, levels, wrap_dim
from numtorch.core.batching import RULES_BY_TAG, BatchingRule, BatchLevel, Call
from numtorch.core.formats import contiguous_format, in_format, preserve_format
from numtorch.core.iterator import common_dtype
from numtorch.core.levels import map_results


def batching_rule(*ops: Any) -> Callable[[BatchingRule], BatchingRule]:
    """For a rule that only these ops have. It stands after them, in their file."""

    def register(rule: BatchingRule) -> BatchingRule:
        for op in ops:
            op._op.batching_rule = rule
        return rule

    return register


def _tensors(arguments: dict[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in arguments.items() if isinstance(value, Tensor)}


def shifted(call: Call, dim: Any, rank: int) -> Any:
    """A dimension of samples of this rank, or several, as one of the batch."""
    if isinstance(dim, int):
        return wrap_dim(call.op.base_name, dim, rank) + 1
    return tuple([wrap_dim(call.op.base_name, each, rank) + 1 for each in dim])


def pointwise(call: Call, **arguments: Any) -> Any:
    tensors, changes, specs, rank, is_mixed = {}, {}, [], 0, False
    for name, each in arguments.items():  # in plain loops, as half of all calls come here
        if isinstance(each, Tensor):
            tensors[name] = each
            specs.append(spec := each._spec)
            rank, is_mixed = rank if rank > spec.ndim else spec.ndim, is_mixed or spec.dtype is not specs[0].dtype
    for name, each in tensors.items():
        changes[name] = call.aligned(each, rank)
    if is_mixed and call.op.name != "copy_":
        common = common_dtype(specs)  # a 0-dim tensor has less say in it than its batch would have
        for name, each in tensors.items():
            if not each.ndim and call.has(each) and each.dtype is not dtypes.bool and name not in call.op.writes:
                changes[name] = changes[name].to(common)
    if (memory_format := arguments.get("memory_format")) in (None, preserve_format, contiguous_format):
        return call.run(**changes)
    in_format(specs[0], memory_format)  # for its checks
    last = {name: call.all(each).movedim(2, -1) for name, each in tensors.items()}
    return call.run(**last, memory_format=contiguous_format).movedim(-1, 2)


def along_dim(call: Call, *, shared: tuple[str, ...] = (), **arguments: Any) -> Any:
    """For an op that works along `dim` or `dims` of tensors of one rank. It takes those in `shared` for all samples."""
    name, tensors = "dims" if "dims" in arguments else "dim", _tensors(arguments)
    if name not in arguments:
        return NotImplemented
    if call.has(*(tensors.pop(each) for each in shared)):
        return NotImplemented
    dim, rank = arguments[name], next(iter(tensors.values())).ndim
    changes = {name: call.all(each) for name, each in tensors.items()}
    if not rank and len(tensors) == 1 and Tag.reduction in call.op.tags and not (shared or call.op.writes):
        along = (
            (1,) if dim is None and "Dims" in call.op.argument_types else 1 if dim is None else shifted(call, dim, 1)
        )
        result = call.run(**{name: along or (1,)}, **{name: each.unsqueeze(1) for name, each in changes.items()})
        return map_results(lambda each: each.reshape(call.size), result)
    if (
        not rank
        or dim == ()
        or (dim is None and Tag.reduction not in call.op.tags)
        or any(not each.ndim for each in tensors.values())
    ):
        return NotImplemented
    if dim is not None:
        return call.run(**changes, **{name: shifted(call, dim, rank)})
    if "Dims" in call.op.argument_types:
        return call.run(**changes, **{name: tuple(range(1, rank + 1))})
    result = call.run(**{name: each.flatten(1) for name, each in changes.items()}, dim=1)
    return result.reshape(call.size, *[1] * rank * arguments["keepdim"])


def at_indices(call: Call, **arguments: Any) -> Any:
    """`along_dim`, with one vector `index` for all samples."""
    return along_dim(call, shared=("index",), **arguments)


def over_leading_dims(core_rank: int) -> BatchingRule:
    """For an op that works on the last dimensions of its tensors, and broadcasts the others."""

    def rule(call: Call, **arguments: Any) -> Any:
        tensors = _tensors(arguments)
        ranks = [each.ndim for each in tensors.values()]
        if min(ranks) < core_rank:
            return NotImplemented
        changes = {}
        for name, each in tensors.items():
            changes[name] = call.all(each).view(call.size, *[1] * (max(ranks) - each.ndim), *each.shape)
        # A result that was not asked for is an empty vector.
        return map_results(
            lambda x: x.expand(call.size, 0) if x.shape == (0,) and call.size else x, call.run(**changes)
        )

    return rule


matrices = over_leading_dims(2)


def folded(call: Call, tensor: Tensor) -> Tensor:
    """The samples' own batches, as one."""
    return call.all(tensor).flatten(0, 1)


def unfolded(call: Call, result: Any, count: int) -> Any:
    return map_results(lambda each: each.view(call.size, count, *each.shape[1:]), result)


def into_first_dim(call: Call, **arguments: Any) -> Any:
    """For an op that treats each slice along the first dimension alone, as pooling does."""
    tensors = _tensors(arguments)
    first = next(iter(tensors.values()))
    if any(each.ndim < 3 or len(each) != len(first) for each in tensors.values()):
        return NotImplemented
    changes: dict[str, Any] = {name: folded(call, each) for name, each in tensors.items()}
    if size := arguments.get("input_size"):
        changes["input_size"] = (call.size * size[0], *size[1:])
    return unfolded(call, call.run(**changes), len(first))


def in_a_loop(call: Call, **_: Any) -> Any:
    """For an op that the rule of its tags does not fit."""
    return NotImplemented


def for_draws(result: Tensor) -> Tensor:
    """A new tensor to draw into, batched by each `vmap` that wants different numbers for its samples."""
    wanting = [each for each in levels.current() if isinstance(each, BatchLevel) and each.randomness == "different"]
    if not wanting:
        return result
    carrier = levels.carrier_of([result, *(each.carrier(result.device) for each in wanting)])
    return carrier.new_empty_strided(result.shape, result.stride(), dtype=result.dtype)


def _factory(call: Call, **arguments: Any) -> Any:
    """A tensor that a batched one makes is batched too, so that samples can be written to it."""
    if "size" not in arguments:
        return of_each_element(call, **arguments) if Tag.elementwise in call.op.tags else NotImplemented
    size = arguments["size"]
    changes = {"size": (call.size, *size)}
    if (stride := arguments.get("stride")) is not None:
        reach = sum((length - 1) * step for length, step in zip(size, stride, strict=True))
        changes["stride"] = (reach + 1 if math.prod(size) else 1, *stride)
    return call.run(**changes)


def of_each_element(call: Call, **arguments: Any) -> Any:
    """`pointwise`, for an op that gives each sample a result of its own even if they share all its operands."""
    if not call.has(*arguments.values()):
        name, first = next(iter(_tensors(arguments).items()))
        call.arguments[name] = call.level.wrap(call.all(first).contiguous())
    return pointwise(call, **call.arguments)


RULES_BY_TAG.update(
    {
        Tag.factory: _factory,
        Tag.pointwise: pointwise,
        Tag.elementwise: pointwise,
        Tag.reduction: along_dim,
        Tag.nondeterministic_seeded: of_each_element,
        Tag.host: matrices,
    }
)
