"""Custom Functions under function transforms. Each level turns `apply` into an `apply` on the levels below it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numtorch.autograd import grad_mode
from numtorch.autograd.forward_level import ForwardLevel
from numtorch.autograd.function import APPLY_UNDER, Function, FunctionCtx, run_recorded
from numtorch.autograd.grad_level import GradLevel
from numtorch.core import Tensor, levels
from numtorch.core.batching import BatchLevel
from numtorch.core.dispatch_keys import AUTOGRAD, local
from numtorch.core.levels import Level, map_results
from numtorch.core.pytree import map_tensors, tensors_in

Args = tuple[Any, ...]


def _has_setup(kind: type[Function]) -> bool:
    return kind.setup_context is not Function.setup_context


def _need_setup(kind: type[Function]) -> RuntimeError:
    return RuntimeError(
        f"{kind.__name__} must define setup_context(), and a forward() that takes no ctx, to be used under these "
        "function transforms"
    )


def _as_tuple(value: Any) -> Args:
    return value if isinstance(value, tuple) else (value,)


def _under_grad(level: GradLevel, kind: type[Function], args: Args, kwargs: dict[str, Any]) -> Any:
    lifted, mode = map_tensors(level.lift, args), local.keys.allowed & AUTOGRAD
    values = map_tensors(lambda each: each._value if level.owns(each) else each, lifted)
    if not _has_setup(
        kind
    ):  # its forward runs on this level's tensors, so no outer derivative would see it as one step
        if level.on_values(mode, grad_mode.may_be_differentiated, *tensors_in(values)):
            raise _need_setup(kind)
        return run_recorded(kind, lifted, kwargs)[1]

    def forward(*_: Any, **__: Any) -> Any:
        given = {id(value): each for value, each in zip(tensors_in(values), tensors_in(lifted), strict=True)}
        results = level.on_values(mode, lambda: kind.apply(*values, **kwargs))
        return map_results(lambda each: given[id(each)] if id(each) in given else level.wrap(each), results)

    return run_recorded(kind, lifted, kwargs, forward)[1]


def _under_jvp(level: ForwardLevel, kind: type[Function], args: Args, kwargs: dict[str, Any]) -> Any:
    def run() -> Any:
        if not any(isinstance(each, Tensor) and level.follows(each) for each in args):
            return kind.apply(*args, **kwargs)
        given = [level.tangent(each) if isinstance(each, Tensor) else None for each in args]
        if _has_setup(kind):
            ctx, output = FunctionCtx(()), kind.apply(*args, **kwargs)
            ctx.needs_input_grad = tuple(isinstance(each, Tensor) and each.requires_grad for each in args)
            kind.setup_context(ctx, args, output)
            marks = [ctx.dirty_tensors, ctx.non_differentiable]
        elif any(not isinstance(each, BatchLevel) for each in levels.current()) or any(
            isinstance(each, levels.LevelTensor) for each in args
        ):
            raise _need_setup(kind)
        else:
            ctx, output, (*marks, ctx.saved_for_forward) = run_recorded(kind, args, kwargs)
        if ctx.materialize_grads:
            pairs = zip(args, given, strict=True)
            given = [
                x.new_zeros(x.shape) if isinstance(x, Tensor) and tangent is None else tangent for x, tangent in pairs
            ]
        ctx._in_jvp, results = True, _as_tuple(output)
        found = _as_tuple(kind.jvp(ctx, *given))
        ctx._in_jvp, ctx.saved_for_forward = False, ()
        if len(found) != len(results):
            raise RuntimeError(f"{kind.__name__}.jvp() returned {len(found)} tangents for {len(results)} results")
        for number, (result, tangent) in enumerate(zip(results, found, strict=True)):
            if not isinstance(result, Tensor) or not result._spec.is_differentiable:
                continue
            if tangent is not None and any(result is each for each in marks[1]):
                raise RuntimeError(f"{kind.__name__}.jvp() gave a tangent for result {number}, which has no derivative")
            tangent = None if tangent is None else level.fitted(result, tangent)
            (level.overwrite if any(result is each for each in marks[0]) else level.attach)(result, tangent)
        node = next((each._edge[0] for each in results if isinstance(each, Tensor) and each._edge), None)
        if isinstance(node, FunctionCtx):
            node._saved = level.with_tangents(list(node._saved), [*args, *results])
        return output

    return level.below(run)


def _moved_first(level: BatchLevel, name: str, results: Any, dims: Any) -> Any:
    """From what a user's rule returned to batched tensors."""
    if isinstance(results, tuple | list):
        dims = dims if isinstance(dims, tuple | list) else [dims] * len(results)
        if len(dims) != len(results):
            raise RuntimeError(f"the vmap rule of {name} returned {len(results)} results and {len(dims)} out_dims")
        return type(results)(_moved_first(level, name, *pair) for pair in zip(results, dims, strict=True))
    return level.wrap(results.movedim(dims, 0)) if isinstance(results, Tensor) and dims is not None else results


def by_users_rule(level: BatchLevel, name: str, rule: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`rule(info, in_dims, *args)` gives the results and the dimension of the batch in each. The level is off."""
    in_dims = tuple(map_dims(level, each) for each in args)
    returned = rule(level, in_dims, *map_tensors(level.value_of, tuple(args)), **kwargs)
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise RuntimeError(f"the vmap rule of {name} must return (output, out_dims)")
    return _moved_first(level, name, *returned)


def map_dims(level: BatchLevel, value: Any) -> Any:
    if isinstance(value, tuple | list) and tensors_in(value):
        return type(value)(map_dims(level, each) for each in value)
    return 0 if level.owns(value) else None


def _batched_function(level: BatchLevel, kind: type[Function], args: Args, kwargs: dict[str, Any]) -> Any:
    """A Function of whole batches, whose steps are those of `kind` under the level."""
    are_batched = list(map(level.owns, args))

    def wrapped(values: Sequence[Any], flags: Sequence[bool] | None = None) -> Args:
        pairs = zip(values, flags or [True] * len(values), strict=True)
        return tuple(level.wrap(x) if is_batched and isinstance(x, Tensor) else x for x, is_batched in pairs)

    def for_each_sample(function: Any, *given: Any) -> Any:
        with level:
            return function(*given)

    def forward(*values: Any) -> Any:
        return map_results(level.unwrap, for_each_sample(lambda: kind.forward(*wrapped(values, are_batched), **kwargs)))

    def setup_context(ctx: Any, values: Args, output: Any) -> None:
        ctx.own = own = FunctionCtx(())
        own.needs_input_grad, results = ctx.needs_input_grad, wrapped(_as_tuple(output))
        given = results if isinstance(output, tuple) else results[0]
        for_each_sample(kind.setup_context, own, wrapped(values, are_batched), given)
        for name in ("to_save", "saved_for_forward", "dirty_tensors", "non_differentiable"):
            setattr(ctx, name, tuple(map(level.value_of, getattr(own, name))))
        ctx.flags = list(map(level.owns, own.to_save)), list(map(level.owns, own.saved_for_forward))
        ctx.materialize_grads, own.to_save, own.saved_for_forward = own.materialize_grads, (), ()
        own.dirty_tensors = own.non_differentiable = ()

    def step(ctx: Any, function: Any, flags: Sequence[bool], given: Args) -> Args:
        ctx.own._in_jvp, ctx.own.saved_for_forward = True, wrapped(ctx.saved_tensors, flags)
        try:
            return _as_tuple(map_results(level.unwrap, for_each_sample(function, ctx.own, *given)))
        finally:
            ctx.own.saved_for_forward = ()

    def backward(ctx: Any, *gradients: Any) -> Any:  # the engine sums over the batch for what the samples share
        return step(ctx, kind.backward if kind.vjp is Function.vjp else kind.vjp, ctx.flags[0], wrapped(gradients))

    def jvp(ctx: Any, *tangents: Any) -> Any:
        return step(ctx, kind.jvp, ctx.flags[1], wrapped(tangents, are_batched))

    functions: tuple[Any, ...] = forward, setup_context, backward, jvp
    steps = {each.__name__: staticmethod(each) for each in functions}
    return type(kind.__name__, (Function,), steps | {"generate_vmap_rule": True})


def _under_vmap(level: BatchLevel, kind: type[Function], args: Args, kwargs: dict[str, Any]) -> Any:
    has_rule = kind.vmap is not Function.vmap
    if not any(map(level.owns, tensors_in(args))) and (level.randomness == "error" or not kind.generate_vmap_rule):
        return level.below(lambda: kind.apply(*args, **kwargs))
    if not _has_setup(kind):
        raise _need_setup(kind)
    if has_rule == kind.generate_vmap_rule:
        raise RuntimeError(f"vmap: {kind.__name__} must either define vmap(), or set generate_vmap_rule = True")
    if has_rule:
        return level.below(by_users_rule, level, kind.__name__, kind.vmap, args, kwargs)
    whole = _batched_function(level, kind, args, kwargs)
    return map_results(level.wrap, level.below(whole.apply, *map(level.value_of, args)))


def _under_any_other(level: Level, kind: type[Function], args: Args, kwargs: dict[str, Any]) -> Any:
    raise NotImplementedError(f"functionalize() cannot look into the custom Function {kind.__name__}")


APPLY_UNDER.update({GradLevel: _under_grad, ForwardLevel: _under_jvp, BatchLevel: _under_vmap, Level: _under_any_other})
