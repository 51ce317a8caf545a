"""Function transforms in a trace. Each is one node, which calls the transform on a graph of the function.

The transform itself runs on the fake tensors, so the function is traced on what it would really be given. Its nodes
are then cut out of the graph. Sizes that a transform sees are constants.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from numtorch._functorch import flat
from numtorch._higher_order_ops.cond import check_alike, choose
from numtorch.compiler._capture import containers
from numtorch.compiler._capture.errors import CannotTrace
from numtorch.compiler._symbolic import hint_of
from numtorch.core import Tensor, levels
from numtorch.core.batching import BatchedTensor
from numtorch.core.pytree import map_leaves, map_tensors
from numtorch.nn.attention.flex_attention import create_block_mask, flex_attention

if TYPE_CHECKING:
    from numtorch.compiler._capture.tracer import Tracer


def _calling(transform: Callable[..., Any], body: Callable[..., Any]) -> Callable[..., Any]:
    def transformed(captured: Sequence[Any], *arguments: Any) -> Any:
        return transform(functools.partial(body, *captured), *arguments)

    transformed.__name__ = transformed.__qualname__ = transform.__name__
    return transformed


def _natively(tracer: Tracer, function: Callable[..., Any], *arguments: Any) -> Any:
    stack = levels.current()
    try:
        return function(*arguments)
    except Exception as error:
        raise CannotTrace(f"a function transform raises {type(error).__name__}: {error}") from None
    finally:
        levels.switch(stack)


def _constants(tracer: Tracer, arguments: Sequence[Any]) -> Any:
    arguments = tracer.op_arguments(tuple(arguments))
    tracer.tensors.shapes.specialise(arguments)
    return map_leaves(hint_of, arguments)


def _transform(transform: Callable[..., Any], tracer: Tracer, function: Any, *arguments: Any) -> Any:
    tensors, arguments = tracer.tensors, _constants(tracer, arguments)
    traced: list[Any] = []

    def interpreted(*given: Any) -> Any:
        with tensors.subgraph(given) as finish:
            results = tuple(containers.construct(tracer, list, each) for each in tracer.result_of(function, *given))
            traced.extend(finish(tracer.op_arguments(results)))
        return results

    result = _natively(tracer, transform, interpreted, *arguments)
    body, captured = traced
    tensors.record(_calling(transform, body), ((captured, *arguments), {}), result)
    tracer.note_op()
    return result


def _as_op(function: Any, tracer: Tracer, *arguments: Any) -> Any:
    return tracer.apply_op(function.__name__, function, function, arguments, {})


def _pull_back(tracer: Tracer, run: Any, *rest: Any) -> Any:
    arguments = run, *_constants(tracer, rest)
    if not tracer.tensors.has_node(run):
        raise CannotTrace("the function of a vjp() from before the graph is called")
    result = _natively(tracer, flat.pull_back, *arguments)
    tracer.tensors.record(flat.pull_back, (arguments, {}), result)
    return result


def _branching(if_true: Any, if_false: Any) -> Callable[..., Any]:
    def cond(pred: Any, first: Sequence[Any], second: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        results = choose(pred, functools.partial(if_true, *first), functools.partial(if_false, *second), operands)
        return map_tensors(Tensor.contiguous, results)  # type: ignore[attr-defined]

    return cond


def _cond(tracer: Tracer, pred: Tensor, if_true: Any, if_false: Any, operands: Any) -> Any:
    """A break lets both branches be fused, so this node is made only where none is allowed."""
    if not (tracer.is_whole or levels.current()):
        raise CannotTrace("cond() branches on a tensor")
    tensors, (pred, operands), bodies, sides = tracer.tensors, _constants(tracer, (pred, operands)), [], []
    for branch in if_true, if_false:
        given = map_tensors(lambda each: each.view_as(each), list(operands))
        with tensors.subgraph(given) as finish:
            sides.append(tracer.op_arguments(containers.construct(tracer, list, tracer.result_of(branch, *given))))
            bodies.append(finish(sides[-1]))
    _natively(tracer, check_alike, *sides)
    pairs = zip(*sides, strict=True)
    results = [a.where(pred.reshape(()).bool(), b).contiguous() if isinstance(a, Tensor) else a for a, b in pairs]
    tensors.record(_branching(bodies[0][0], bodies[1][0]), ((pred, bodies[0][1], bodies[1][1], operands), {}), results)
    tensors.runs_as_it_is |= not any(isinstance(each, BatchedTensor) for each in levels.layers(pred))
    return results


def _fusing_itself(name: str, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    raise CannotTrace(f"{name}() traces its own functions", is_fused=True)


HANDLERS: dict[Any, Callable[..., Any]] = {
    **{
        each: functools.partial(_transform, each)
        for each in (flat.batched, flat.linearize, flat.push_forward, flat.without_writes)
    },
    **{each: functools.partial(_as_op, each) for each in (flat._add_batch_dim, flat._remove_batch_dim)},
    flat.pull_back: _pull_back,
    levels.current: lambda tracer: levels.current(),
    choose: _cond,
    **{each: functools.partial(_fusing_itself, each.__name__) for each in (flex_attention, create_block_mask)},
}
