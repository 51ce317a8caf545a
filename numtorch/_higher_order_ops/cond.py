"""A branch on a tensor that `vmap`, `compile` and `export` can follow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numtorch.core import Tensor, levels
from numtorch.core.batching import BatchedTensor
from numtorch.utils._pytree import tree_flatten, tree_unflatten

Branch = Callable[..., Sequence[Any]]


def check_alike(first: Sequence[Any], second: Sequence[Any]) -> None:
    forms = [[(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in each] for each in (first, second)]
    if forms[0] != forms[1]:
        raise RuntimeError(f"cond(): both branches must return alike, got {forms[0]} and {forms[1]}")


def choose(pred: Tensor, if_true: Branch, if_false: Branch, operands: Sequence[Any]) -> list[Any]:
    """`cond` on flat lists. Where samples differ, both branches run, and each gives its own samples their gradients."""
    if (stack := levels.current()) and stack[-1].is_tracer:
        return stack[-1].branch(pred, (if_true, if_false), operands)  # type: ignore[attr-defined]
    if not any(isinstance(each, BatchedTensor) for each in levels.layers(pred)):
        return list((if_true if pred else if_false)(*operands))
    flag, sides = pred.reshape(()).bool(), []
    for branch, is_taken in (if_true, flag), (if_false, ~flag):
        has_slope = [isinstance(each, Tensor) and each._spec.is_differentiable for each in operands]
        sides.append(
            branch(*[x.where(is_taken, x.detach()) if has else x for x, has in zip(operands, has_slope, strict=True)])
        )
    check_alike(*sides)
    return [a.where(flag, b) if isinstance(a, Tensor) else a for a, b in zip(*sides, strict=True)]


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`. The two must return alike, and write to no operand."""
    if not (callable(true_fn) and callable(false_fn)) or not isinstance(operands, tuple | list):
        raise RuntimeError("cond(): expected two functions, and a tuple or list of operands")
    if not isinstance(pred, Tensor):
        return true_fn(*operands) if pred else false_fn(*operands)
    if pred.numel() != 1:
        raise RuntimeError(f"cond(): the predicate must have one element, got shape {list(pred.shape)}")
    (leaves, structure), returned = tree_flatten(operands), []

    def flat(function: Callable[..., Any]) -> Branch:
        def branch(*given: Any) -> list[Any]:
            results, own = tree_flatten(function(*tree_unflatten(list(given), structure)))
            returned.append(own)
            return results

        return branch

    results = choose(pred, flat(true_fn), flat(false_fn), leaves)
    if returned[0] != returned[-1]:
        raise RuntimeError(f"cond(): both branches must return alike, got {returned[0]} and {returned[-1]}")
    return tree_unflatten(results, returned[0])
