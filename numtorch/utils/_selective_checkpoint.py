"""Checkpoints that keep the results of some ops, and run only the others again."""

from __future__ import annotations

import collections
import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from numtorch.core.generator import default_generator, gpu_generators
from numtorch.core.overloads import OpOverload
from numtorch.core.pytree import map_tensors, tensors_in
from numtorch.core.tags import Tag
from numtorch.ops import aten
from numtorch.utils._python_dispatch import TorchDispatchMode

# The two runs detach different tensors.
SAC_IGNORED_OPS = {aten.detach.default}


class CheckpointPolicy(enum.Enum):
    """What becomes of an op's result. MUST and PREFER differ only for PyTorch's compiler."""

    MUST_SAVE, PREFER_SAVE, MUST_RECOMPUTE, PREFER_RECOMPUTE, MUST_CPU_OFFLOAD, PREFER_CPU_OFFLOAD = range(6)


@dataclasses.dataclass(kw_only=True)
class SelectiveCheckpointContext:
    """The first argument of a policy, which is asked in the first run only."""

    is_recompute: bool
    op_output: Any = None


_SAVED = True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE


class _Kept(NamedTuple):
    result: Any
    versions: list[int]
    random_states: dict[Any, Any]  # after an op that draws, so that the ops after it draw the same again


_Results = dict[Any, list[_Kept | None]]  # for each op, and each of its calls
_SPENT = _Kept(None, [], {})


def _versions(result: Any) -> list[int]:
    return [each._version for each in tensors_in(result)]


def _keep(op: OpOverload, result: Any) -> _Kept:
    generators = []
    if Tag.nondeterministic_seeded in op.tags:
        generators = [gpu_generators[x.device] if x.is_cuda else default_generator for x in tensors_in(result)]
    states = {generator: generator.__getstate__() for generator in generators}
    return _Kept(map_tensors(lambda each: each.detach(), result), _versions(result), states)


class _CachingTorchDispatchMode(TorchDispatchMode):
    def __init__(self, policy_fn: Callable[..., Any], storage: _Results) -> None:
        self.policy_fn, self.storage = policy_fn, storage

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs)
        if func not in SAC_IGNORED_OPS:
            context = SelectiveCheckpointContext(is_recompute=False, op_output=result)
            # A write has to happen again, and a view has to be one of the second run's tensor.
            is_saved = self.policy_fn(context, func, *args, **kwargs) in _SAVED
            is_saved = is_saved and not func.is_view and not func._schema.is_mutable
            self.storage.setdefault(func, []).append(_keep(func, result) if is_saved else None)
        return result


class _CachedTorchDispatchMode(TorchDispatchMode):
    def __init__(self, storage: _Results, allow_cache_entry_mutation: bool) -> None:
        self.storage, self.allow_cache_entry_mutation = storage, allow_cache_entry_mutation
        self._calls: collections.Counter[Any] = collections.Counter()

    def __enter__(self) -> Self:
        self._calls.clear()
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results, number = self.storage.get(func, []), self._calls[func]
        self._calls[func] += 1
        if number >= len(results) or (kept := results[number]) is None:
            return func(*args, **kwargs)
        results[number] = _SPENT
        if kept is _SPENT:
            raise RuntimeError("Trying to backward an extra time: a selective checkpoint gives up what it kept")
        if kept.versions != _versions(kept.result) and not self.allow_cache_entry_mutation:
            raise RuntimeError(f"The result of {func}, cached by a selective checkpoint, has been mutated")
        for generator, state in kept.random_states.items():
            generator.__setstate__(state)
        return kept.result


def create_selective_checkpoint_contexts(
    policy_fn_or_list: Any, allow_cache_entry_mutation: bool = False
) -> tuple[TorchDispatchMode, TorchDispatchMode]:
    """For the `context_fn` of `checkpoint`. It takes the ops to keep, or `policy(context, op, *args, **kwargs)`."""
    if isinstance(policy_fn_or_list, list):
        for op in policy_fn_or_list:
            if not isinstance(op, OpOverload):
                raise ValueError(f"Expected an OpOverload, such as ops.aten.mm.default, but got {op}")
    elif not callable(policy_fn_or_list):
        raise TypeError("policy_fn_or_list must be either a function or a list of ops.")
    policy = policy_fn_or_list if callable(policy_fn_or_list) else lambda _, op, /, *a, **k: op in policy_fn_or_list
    storage: _Results = {}
    return _CachingTorchDispatchMode(policy, storage), _CachedTorchDispatchMode(storage, allow_cache_entry_mutation)
