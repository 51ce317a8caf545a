"""Custom autograd Functions, and the derivatives of users' ops.

A `forward` is traced like any other code, and one more node gives its results their history. A `backward` runs at
another time, so it gets a trace of its own, which shows that it only computes, and gives guards for that time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numtorch.autograd.function import Function, FunctionCtx
from numtorch.autograd.grad_mode import no_grad
from numtorch.compiler._capture import attributes, containers
from numtorch.compiler._capture.errors import CannotTrace
from numtorch.compiler._capture.shapes import leaves
from numtorch.core import Tensor, levels

if TYPE_CHECKING:
    from numtorch.compiler._capture.tracer import Tracer

_MOST_CHANGES = 2  # of what a `backward` reads. After that it is taken for a setting that never rests.
_SET_BY_APPLY = frozenset({"_tensor_places", "_argument_count", "needs_input_grad"})


class _Forward:
    """A Function whose `forward` and `setup_context` are interpreted, and what they left."""

    args: tuple[Any, ...]
    output: Any
    state: dict[str, Any]

    def __init__(self, tracer: Tracer, kind: type[Function]) -> None:
        self._tracer = tracer
        forward, setup = (attributes.read(tracer, kind, name) for name in ("forward", "setup_context"))
        steps = {"forward": self._interpreted(forward, int(setup is Function.setup_context))}
        if setup is not Function.setup_context:
            steps["setup_context"] = self._interpreted(setup, None)
            for name in "__defaults__", "__kwdefaults__":  # `apply` fills them in
                containers.plain(tracer, attributes.read(tracer, forward, name))
        self.apply = type(kind.__name__, (Function,), steps).apply  # type: ignore[attr-defined]

    def _interpreted(self, function: Any, first_argument: int | None) -> Any:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            result = self._tracer.finished(self._tracer.call(function, args, kwargs))
            if first_argument is not None:
                self.args, self.output = args[first_argument:], result
            if first_argument != 0:
                self.state = {name: each for name, each in vars(args[0]).items() if name not in _SET_BY_APPLY}
            return result

        return staticmethod(run)


def _attaching(kind: type[Function]) -> Callable[..., Any]:
    """`kind.apply`, for results that have been computed already."""

    def forward(ctx: Any, *args: Any, output: Any, state: dict[str, Any]) -> Any:
        vars(ctx).update(state)
        return output

    def backward(ctx: Any, *gradients: Any) -> Any:
        return (kind.backward if kind.vjp is Function.vjp else kind.vjp)(ctx, *gradients)

    steps = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(kind.__name__, (Function,), steps).apply  # type: ignore[attr-defined]


def _mutable_parts(value: Any) -> list[Any]:
    if not isinstance(value, tuple | list | dict | set):
        return []
    inner = [part for each in (value.values() if isinstance(value, dict) else value) for part in _mutable_parts(each)]
    return inner if isinstance(value, tuple) else [value, *inner]


def _identities(state: dict[str, Any]) -> list[Any]:
    return [(id(part), *map(id, part), *map(id, leaves(part))) for part in _mutable_parts(state)]


def _node_of(result: Any) -> FunctionCtx | None:
    nodes = (each._edge[0] for each in leaves(result) if isinstance(each, Tensor) and each._edge)
    return next((node for node in nodes if isinstance(node, FunctionCtx)), None)


def _only_computing(inner: Tracer, kind: type[Function], ctx: FunctionCtx | None, step: Callable[[], Any]) -> None:
    """Interpret a step that the back end will run again, and refuse one that does more than give its results."""
    recorder, kept = inner.tensors.recorder, vars(ctx) if ctx else {}
    state = _identities(kept)
    with inner.tensors.unrecorded() as known, no_grad():
        first = len(recorder.steps)
        inner.finished(step())
        if recorder.draws:
            raise CannotTrace(f"the derivative of {kind.__name__} draws random numbers")
        if any(buffer in known for each in recorder.steps[first:] for buffer in each.sure_writes):
            raise CannotTrace(f"the derivative of {kind.__name__} writes to a tensor that it was given")
    if inner.heap.changed() or state != _identities(kept):
        raise CannotTrace(f"the derivative of {kind.__name__} has side effects")


def _trace_backward(tracer: Tracer, kind: type[Function], ctx: FunctionCtx) -> Tracer:
    is_of_one = sum(bool(spec and spec.is_differentiable) for spec in ctx._result_specs) == 1
    if tracer.history.changes_of(kind) >= _MOST_CHANGES or not (ctx.materialize_grads or is_of_one):
        if not tracer.is_whole:
            raise CannotTrace(f"what the derivative of {kind.__name__} does differs from call to call")
        tracer.unsteady.add(kind)
    inner = tracer.for_derivative(kind)

    def step() -> Any:
        given = [spec and inner.tensors.recorder.empty(spec.like()) for spec in ctx._result_specs]
        vjp = attributes.read(inner, kind, "vjp")
        return inner.call(attributes.read(inner, kind, "backward") if vjp is Function.vjp else vjp, (ctx, *given), {})

    _only_computing(inner, kind, ctx, step)
    return inner


def _as_break(kind: type[Function], error: Exception) -> CannotTrace:
    return CannotTrace(f"{kind.__name__} raises {type(error).__name__}: {error}", is_error=True)


def apply(tracer: Tracer, kind: type[Function], *args: Any, **kwargs: Any) -> Any:
    if levels.current():
        raise CannotTrace(f"{kind.__name__} is applied inside a function transform")
    tensors, forward = tracer.tensors, _Forward(tracer, kind)
    try:
        result = forward.apply(*args, **kwargs)
        output, ctx = tracer.op_arguments(forward.output), _node_of(result)
        if _mutable_parts(output):
            raise CannotTrace(f"{kind.__name__} returns a container")
        if ctx is None:
            state = {name: each for name, each in forward.state.items() if name == "dirty_tensors"}
        else:
            state = tracer.op_arguments(forward.state)
            for part in _mutable_parts(forward.state)[1:]:
                if id(part) in tracer.heap.foreign:
                    raise CannotTrace(f"{kind.__name__} keeps a {type(part).__name__} that may change before backward")
                tracer.kept_for_backward.append((part, _identities(part)))
            _trace_backward(tracer, kind, ctx)
    except Exception as error:
        raise _as_break(kind, error) from None
    for given, made in zip(leaves(output), leaves(result), strict=True):  # it may have got another object
        if id(given) in tensors.shapes.specs:
            tensors.shapes.specs[id(made)] = tensors.shapes.specs[id(given)]
    inputs = tuple(each if isinstance(each, Tensor) else None for each in forward.args)
    tensors.record(_attaching(kind), (inputs, {"output": output, "state": state}), result)
    return result


def after_users_op(tracer: Tracer, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """`library.register_autograd` made a Function of the user's steps, and it has run as it is."""
    ctx, given = _node_of(result), {id(each) for each in leaves((args, kwargs))}
    if ctx is None or "_users_setup" not in vars(kind := ctx._function) or given & {*map(id, leaves(result))}:
        return
    try:
        inner, (schema, setup) = _trace_backward(tracer, kind, ctx), vars(kind)["_users_setup"]
        if setup is not None:
            inputs, named = schema.split(schema.bind(args, kwargs))
            options = {"ctx": FunctionCtx(()), "inputs": inputs, "output": result}
            options["ctx"].needs_input_grad = ctx.needs_input_grad
            options |= {"keyword_only_inputs": named} if named else {}
            _only_computing(inner, kind, None, lambda: inner.call(setup, (), options))
            tracer.op_arguments(vars(options["ctx"]))  # so that no tensor is hidden in an object
            tracer.unsteady.discard(kind)  # the forward pass needs the guards too
            if any(id(known.value) in inner.heap.foreign for known in tracer.heap.changed()):
                raise CannotTrace(f"{kind.__name__} may read what the graph has changed")
    except Exception as error:
        raise _as_break(kind, error) from None


def _always_fails() -> str:
    return "it differs from call to call"


def backward_guards(tracer: Tracer, has_escaped: Callable[[Any], bool]) -> list[Callable[[], str | None]]:
    """Each gives the text of a guard that fails. Plans are traced in the forward pass, so that checks them too."""
    if any(has_escaped(part) or _identities(part) != then for part, then in tracer.kept_for_backward):
        raise CannotTrace("a custom Function keeps a container that may change before backward", is_final=True)
    checks = []
    for kind, inner in tracer.derivatives.items():
        checks.append(_always_fails if kind in tracer.unsteady else inner.guards.generate("derivative", [], []))
        if kind not in tracer.unsteady:
            meaning = f"the derivative of {kind.__name__} reads the same"
            tracer.guards.require("not {}()", checks[-1], meaning=meaning)
            tracer.history.derivative_guards[kind] = checks[-1]
    return checks
