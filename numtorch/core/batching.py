"""The level of `vmap`. A batched tensor shows one sample's spec, and its value has the batch as its first dimension.

An op is run for all samples by the first of these that it has: its `batching_rule`, a rule for its tags, its formula or
decomposition in other ops, and a loop. See Note [Levels], and `aten/define/batching.py` for the rules that ops share.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from numtorch import dtypes
from numtorch.core.device import Device
from numtorch.core.dispatch_keys import DispatchKeySet
from numtorch.core.dispatcher import OPERATORS, OperatorEntry
from numtorch.core.levels import (
    Arguments,
    Level,
    LevelTensor,
    UnsafeWrite,
    dispatch,
    in_steps,
    map_arguments,
    map_results,
    mark_views,
    tensors_of,
)
from numtorch.core.spec import Spec, contiguous_spec, planned
from numtorch.core.tags import Tag
from numtorch.core.tensor import Tensor, allocate

# `rule(call, **arguments)` gives results that have the batch first, or NotImplemented for a case that it leaves out.
BatchingRule = Callable[..., Any]
RULES_BY_TAG: dict[Tag, BatchingRule] = {}  # the first that an op has counts
LOOPED: set[str] = set()  # the ops that have run a sample at a time


def _refuse_values(what: str) -> NoReturn:
    raise RuntimeError(
        f"vmap: {what} asks for the values of a batched tensor, which differ between samples. "
        "In the place of a branch on them, use where() or cond()."
    )


class BatchedTensor(LevelTensor):
    __slots__ = ()
    _kind = "a tensor that vmap batches"

    def _after_its_level(self) -> NoReturn:
        raise RuntimeError("a tensor has escaped from a function that vmap ran. Return it from that function.")

    def item(self) -> NoReturn:
        _refuse_values("item()")

    def tolist(self) -> NoReturn:
        _refuse_values("tolist()")

    def __bool__(self) -> NoReturn:
        _refuse_values("data-dependent control flow, by bool(),")

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad:
            raise RuntimeError(
                "vmap: requires_grad_() cannot be called on a batched tensor. Use func.grad or func.vjp."
            )
        return self

    requires_grad = property(lambda self: False, requires_grad_)  # type: ignore[arg-type]


@planned
def _of_one_sample(spec: Spec) -> Spec:
    return spec.restrided(spec.shape[1:], spec.strides[1:])


class Call:
    """One call of an op, as its rule sees it. The arguments are the samples' own, and the level is off the stack."""

    __slots__ = ("level", "size", "op", "arguments")

    def __init__(self, level: BatchLevel, op: OperatorEntry, arguments: Arguments) -> None:
        self.level, self.size, self.op = level, level.size, op
        self.arguments = dict(zip(op.argument_names, arguments))  # noqa: B905 (the keyword doubles its time)

    def has(self, *values: Any) -> bool:
        """Whether one of these is batched."""
        return any(type(each) is BatchedTensor and each._level is self.level for each in values)

    def all(self, value: Any) -> Any:
        """All samples of a tensor. One that they share is expanded."""
        return self.level.unwrap(value) if isinstance(value, Tensor) else value

    def aligned(self, value: Any, rank: int) -> Any:
        """For broadcasting with samples of this rank. What they share stays as it is."""
        if type(value) is not BatchedTensor or value._level is not self.level:
            return value
        samples = value._value
        for _ in range(rank - value._spec.ndim):
            samples = samples.unsqueeze(1)
        return samples

    def run(self, **changes: Any) -> Any:
        """The op, with these arguments changed, and with their values in the places of other batched tensors."""
        return dispatch(self.op, *map_arguments(self.level.value_of, self.op, (self.arguments | changes).values()))

    def per_sample(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The results of a function that is written for one sample."""
        with self.level:
            result = function(*arguments)
        return map_results(self.level.unwrap, result)


def rule_for(op: OperatorEntry) -> BatchingRule | None:
    return op.batching_rule or next((rule for tag, rule in RULES_BY_TAG.items() if tag in op.tags), None)


@functools.cache
def _facts(op: OperatorEntry, own_rule: BatchingRule | None) -> tuple[bool, bool, BatchingRule | None]:
    return Tag.nondeterministic_seeded in op.tags, Tag.view in op.tags and not op.hides_base, own_rule or rule_for(op)


def _stacked(op: OperatorEntry, results: list[Any]) -> Any:
    first = results[0]
    if isinstance(first, Tensor):
        if any(each.shape != first.shape for each in results):
            raise RuntimeError(f"vmap: {op.base_name}() gives results of different shapes for different samples")
        return OPERATORS["stack"].entry(results)
    if isinstance(first, tuple | list):
        return type(first)(_stacked(op, list(column)) for column in zip(*results, strict=True))
    if first is not None:
        _refuse_values(f"{op.base_name}()")
    return None


class BatchLevel(Level):
    def __init__(self, size: int, randomness: str = "error") -> None:
        super().__init__()
        self.size, self.randomness = size, randomness

    @property
    def batch_size(self) -> int:
        """Its name in the `info` that users' rules get."""
        return self.size

    def wrap(self, samples: Tensor) -> Tensor:
        return BatchedTensor._of(samples, self, _of_one_sample(samples._spec))

    def value_of(self, tensor: Any) -> Any:
        return tensor._value if type(tensor) is BatchedTensor and tensor._level is self else tensor

    def unwrap(self, tensor: Tensor) -> Tensor:
        if type(tensor) is BatchedTensor and tensor._level is self:
            return tensor._value
        return tensor.expand(self.size, *tensor._spec.shape)

    def carrier(self, device: Device) -> Tensor:
        """See `levels.carrier_of`."""
        return self.wrap(allocate(contiguous_spec((self.size,), dtypes.bool, device)))

    def refuse_write(self, op: OperatorEntry, target: Tensor) -> NoReturn:
        error = UnsafeWrite(
            f"vmap: {op.base_name}() cannot write values that differ between samples, in place, to a tensor that is "
            "not batched. Use an op that gives a new tensor, or make the target with new_zeros() of a batched one."
        )
        error.target, error.level = target, self
        raise error

    def process(self, op: OperatorEntry, keys: DispatchKeySet, arguments: Arguments) -> Any:
        is_batched = False
        for each in tensors_of(op, arguments):
            if is_batched := type(each) is BatchedTensor and each._level is self:
                break
        is_random, is_view, rule = _facts(op, op.batching_rule)
        if is_random:
            if self.randomness != "different":
                return self._drawn_once(op, arguments)
        elif not is_batched:
            return self.below(dispatch, op, *arguments)
        call = Call(self, op, arguments)
        for name in op.writes if op.is_in_place or not op.batching_rule else ():
            if isinstance(target := call.arguments[name], Tensor) and not self.owns(target):
                self.refuse_write(op, target)
        result = self.below(lambda: rule(call, **call.arguments)) if rule else NotImplemented
        if result is NotImplemented:
            steps = op.implicit_kernel or op.decomposition
            if steps and (result := in_steps(steps, op, arguments)) is not NotImplemented:
                return result
            result = self.below(self._looped, op, arguments)
        if op.is_in_place:
            return arguments[0]
        result = self.wrap(result) if isinstance(result, Tensor) else map_results(self.wrap, result)
        if is_view:
            mark_views(result, arguments[0])
        return result

    def _looped(self, op: OperatorEntry, arguments: Arguments) -> Any:
        if Tag.dynamic_output_shape in op.tags and op.batching_rule is None:
            raise RuntimeError(
                f"vmap: {op.base_name}() cannot be batched, as the shape of its result depends on values"
            )
        if not self.size:
            raise RuntimeError(f"vmap: {op.base_name}() runs a sample at a time, so the batch cannot be empty")
        LOOPED.add(op.full_name)
        batched = [each for each in tensors_of(op, arguments) if self.owns(each)]
        samples = {id(each): self.unwrap(each).unbind() for each in batched}

        def run(number: int) -> Any:
            given = map_arguments(lambda x: samples[id(x)][number] if id(x) in samples else x, op, arguments)
            return dispatch(op, *given)

        results = list(map(run, range(self.size)))
        return results[0] if op.is_in_place else _stacked(op, results)

    def _drawn_once(self, op: OperatorEntry, arguments: Arguments) -> Any:
        """Only a tensor that lends its spec, or is overwritten, may be batched."""
        if self.randomness == "error":
            raise RuntimeError(
                f"vmap: {op.base_name}() draws random numbers, so say randomness='different' or randomness='same'"
            )
        first = arguments[0]
        is_model = self.owns(first) and bool(op.writes or Tag.factory in op.tags)
        if any(self.owns(each) for each in tensors_of(op, arguments)[is_model:]):
            raise RuntimeError(f"vmap: with randomness='same', the parameters of {op.base_name}() cannot be batched")
        if not is_model:
            return self.below(dispatch, op, *arguments)
        drawn = self.below(lambda: dispatch(op, first._value.new_empty(first.shape), *arguments[1:]))
        return first.copy_(drawn) if op.writes else drawn
