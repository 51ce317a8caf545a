"""`Function`: an op whose forward and backward steps a user writes."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from numtorch.autograd import grad_mode, saved, saved_hooks, views
from numtorch.autograd.node import AccumulateGrad, Edge, Gradients, Node
from numtorch.core import Spec
from numtorch.core.dispatch_keys import AUTOGRAD, WRAPPERS, local
from numtorch.core.levels import Level, LevelTensor, alive, mark_views
from numtorch.core.tensor import Tensor, allocate, view_of, wrap_at


class _SavedLeaf(saved.Deferred):
    """The very object, because code looks for its class and attributes. No node holds a leaf's edge strongly."""

    __slots__ = ("tensor", "_version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._version = tensor, tensor._storage._version

    def restore(self, node: Node) -> Tensor:
        saved.check_version(node, self.tensor._spec, self.tensor._storage, self._version)
        return self.tensor


def _zeros(spec: Spec, others: Gradients) -> Tensor:
    """Batched, if the other gradients are."""
    batched = [each for each in others if isinstance(each, LevelTensor)]
    return (
        batched[0].new_zeros(spec.shape, dtype=spec.dtype, device=spec.device)
        if batched
        else allocate(spec.like()).zero_()
    )


class FunctionCtx(Node):
    """The `ctx` of `forward` and `backward`, which is also the results' `grad_fn`. It takes any attribute."""

    _holds_tensors = _is_opaque = True
    _function: type[Function]
    needs_input_grad: tuple[bool, ...]
    to_save: Sequence[Tensor | None] = ()
    saved_for_forward: Sequence[Tensor | None] = ()
    dirty_tensors: Sequence[Tensor] = ()
    non_differentiable: Sequence[Tensor] = ()
    materialize_grads = True
    _argument_count: int
    _tensor_places: list[int]  # which of the arguments are tensors
    _result_specs: list[Spec | None]
    _has_saved = _in_jvp = False

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `saved_tensors`: with a check against in-place writes, through hooks, and with no cycle."""
        self.to_save = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Say which inputs `forward` has written to. It must return them."""
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Say which results have no gradient."""
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None, and not zeros, for a result that was not used."""
        self.materialize_grads = value

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `saved_tensors` in `jvp`."""
        self.saved_for_forward = tensors

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        if self._in_jvp:
            return tuple(self.saved_for_forward)
        if self._saved is None and self._has_saved:
            raise saved.already_freed(self)
        return tuple([saved.restore(self, each) for each in self._saved or ()])

    @property
    def saved_variables(self) -> tuple[Any, ...]:
        warnings.warn("saved_variables is deprecated: use saved_tensors", DeprecationWarning, stacklevel=2)
        return self.saved_tensors

    @property
    def _raw_saved_tensors(self) -> tuple[saved_hooks.SavedTensor, ...]:
        if self._saved is None and self._has_saved:
            raise saved.already_freed(self)
        return tuple(saved_hooks.SavedTensor(self, self._saved, place) for place in range(len(self._saved or ())))

    def _apply(self, gradients: Gradients, edges: Sequence[Edge | None]) -> Sequence[Tensor | None]:
        if self._saved is None and self._has_saved:
            raise saved.already_freed(self)
        given = [
            _zeros(spec, gradients) if gradient is None and spec and self.materialize_grads else gradient
            for gradient, spec in zip(gradients, self._result_specs, strict=True)
        ]
        function = self._function
        returned = (function.backward if function.vjp is Function.vjp else function.vjp)(self, *given)
        found, count = list(returned) if isinstance(returned, tuple) else [returned], self._argument_count
        if len(found) < count or any(extra is not None for extra in found[count:]):
            raise RuntimeError(f"{type(self).__name__} returned {len(found)} gradients for {count} arguments")
        for place, gradient in enumerate(found):
            if gradient is not None and place not in self._tensor_places:
                raise RuntimeError(
                    f"{type(self).__name__} returned a gradient for argument {place}, which is no tensor"
                )
            if not isinstance(gradient, Tensor | None):
                raise RuntimeError(f"{type(self).__name__} returned a {type(gradient).__name__} for a gradient")
        return [found[place] for place in self._tensor_places]


def _is_among(tensor: Any, others: Sequence[Any]) -> bool:
    return any(tensor is other for other in others)


def _record_write(ctx: FunctionCtx, tensor: Tensor, number: int, inputs: list[Tensor]) -> None:
    views.check_in_place(ctx._function.__name__, tensor)
    if tensor._base is not None and (ctx._result_count > 1 or tensor is not inputs[0]):
        raise RuntimeError(
            f"{ctx._function.__name__} may write to a view only if that is its first tensor and only result"
        )
    views.record_in_place(tensor, ctx, number)


def _with_history(ctx: FunctionCtx, result: Tensor, number: int, inputs: list[Tensor]) -> Tensor:
    is_differentiable = result._spec.is_differentiable and not _is_among(result, ctx.non_differentiable)
    if _is_among(result, ctx.dirty_tensors) and _is_among(result, inputs):
        if is_differentiable:
            _record_write(ctx, result, number, inputs)
        return result
    if not is_differentiable:
        return result.detach() if result.requires_grad else result
    is_shared = any(result._storage == each._storage and each._edge is not None for each in inputs)
    if result._keys & WRAPPERS:
        source, result = result, result._shallow_copy()
        if is_shared:
            mark_views(result, source)
    elif is_shared:
        result = view_of(result, result._spec)
    elif (result._edge and result._edge[0] is not ctx) or result._base is not None or _is_among(result, inputs):
        result = wrap_at(result._spec, result._storage, result._offset, type(result))
    result._edge = (ctx, number, result._spec)
    result._keys |= AUTOGRAD
    return result


def _save(ctx: FunctionCtx, tensor: Any, results: Sequence[Any], inputs: list[Tensor]) -> Any:
    if not isinstance(tensor, Tensor):
        if tensor is None:
            return None
        raise TypeError(f"save_for_backward() takes tensors and None, not {type(tensor).__name__}")
    history: Any = views.edge_of(tensor)
    if not _is_among(tensor, inputs) or _is_among(tensor, ctx.dirty_tensors):
        numbers = (kept.output_nr for given, kept in results if given is tensor and kept.requires_grad)
        history = next(numbers, history)
    if hooks := saved_hooks.current():
        return saved_hooks.Packed(hooks, tensor.detach() if type(history) is int else tensor, history)
    if tensor._keys & WRAPPERS:
        return saved.Whole(tensor, history)
    is_leaf = history is None or (type(history) is not int and type(history[0]) is AccumulateGrad)
    return _SavedLeaf(tensor) if is_leaf else saved.save(tensor, history, type(history) is not int)


def _finish(ctx: FunctionCtx, returned: tuple[Any, ...], inputs: list[Tensor], is_recorded: bool) -> list[Any]:
    for tensor in ctx.dirty_tensors:
        if not _is_among(tensor, returned):
            raise RuntimeError(f"{ctx._function.__name__} must return the tensors that it marks as dirty")
        if not _is_among(tensor, inputs):
            message = f"{ctx._function.__name__} marked a tensor as dirty that is no input"
            if tensor._base is not None:  # the write may have reached an input
                raise RuntimeError(message)
            warnings.warn(message, stacklevel=3)
        tensor._storage._version += 1
    if not is_recorded:
        needs_alias = [isinstance(r, Tensor) and r._edge and not _is_among(r, ctx.dirty_tensors) for r in returned]
        return [result.detach() if needs else result for result, needs in zip(returned, needs_alias, strict=True)]
    ctx._result_count = len(returned)
    ctx._result_specs = [result._spec if isinstance(result, Tensor) else None for result in returned]
    results = list(returned)
    for number, result in enumerate(returned):
        if isinstance(result, Tensor):
            results[number] = _with_history(ctx, result, number, inputs)
    pairs = list(zip(returned, results, strict=True))
    ctx._saved, ctx._has_saved = [_save(ctx, tensor, pairs, inputs) for tensor in ctx.to_save], bool(ctx.to_save)
    return results


class Function:
    """Subclass this with static methods, and call `apply`.

    Define `forward(ctx, *args)`, or else `forward(*args)` and `setup_context(ctx, inputs, output)`. Then
    `backward(ctx, *gradients)` takes a gradient for each result, and returns one, or None, for each argument.
    """

    generate_vmap_rule = False
    _node_class: type[FunctionCtx]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._node_class = type(cls.__name__ + "Backward", (FunctionCtx,), {"_function": cls})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"{type(self).__name__} is not to be instantiated: call {type(self).__name__}.apply(...)")

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a Function must define forward()")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        raise NotImplementedError("this Function's forward() takes ctx itself")

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError(f"{type(ctx).__name__}: a Function must define backward() to be differentiated")

    vjp = backward

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError("a Function must define jvp() for forward-mode derivatives")

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
        raise NotImplementedError("a Function must define vmap(), or set generate_vmap_rule, to be batched")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        has_setup = cls.setup_context is not Function.setup_context
        if has_setup or kwargs:
            bound = inspect.signature(cls.forward).bind(*[None] * (not has_setup), *args, **kwargs)
            if has_setup:
                bound.apply_defaults()
            args, kwargs = bound.args[not has_setup :], bound.kwargs
        if stack := local.keys.levels:
            args = tuple(alive(each) if isinstance(each, Tensor) else each for each in args)
            return APPLY_UNDER.get(type(stack[-1]), APPLY_UNDER[Level])(stack[-1], cls, args, kwargs)
        return run_recorded(cls, args, kwargs)[1]


APPLY_UNDER: dict[type[Level], Callable[..., Any]] = {}  # for each kind of level: see `function_rules`


def run_recorded(cls: type[Function], args: Any, kwargs: Any, forward: Any = None) -> tuple[FunctionCtx, Any, Any]:
    """The node; the output; and the tensors that are dirty, not differentiable, and saved for `jvp`."""
    places = [place for place, value in enumerate(args) if isinstance(value, Tensor)]
    inputs = [args[place] for place in places]
    ctx = cls._node_class(tuple(map(views.edge_of, inputs)))
    ctx._tensor_places, ctx._argument_count = places, len(args)
    ctx.needs_input_grad = tuple([isinstance(value, Tensor) and value._edge is not None for value in args])
    state = local.keys
    was_enabled = state.allowed & AUTOGRAD
    try:
        state.allowed &= ~AUTOGRAD
        if cls.setup_context is Function.setup_context:
            output = cls.forward(ctx, *args, **kwargs)
        else:
            cls.setup_context(ctx, args, output := (forward or cls.forward)(*args, **kwargs))
        is_tuple, marks = isinstance(output, tuple), (ctx.dirty_tensors, ctx.non_differentiable, ctx.saved_for_forward)
        results = _finish(ctx, output if is_tuple else (output,), inputs, bool(was_enabled) and any(ctx._edges))
    finally:
        state.allowed = state.allowed & ~AUTOGRAD | was_enabled  # no call, which Ctrl-C could cut short
        ctx.to_save = ctx.dirty_tensors = ctx.non_differentiable = ctx.saved_for_forward = ()
    return ctx, getattr(output, "_make", tuple)(results) if is_tuple else results[0], marks


class InplaceFunction(Function):
    """An older base class, for a function that may write to its input."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


BackwardCFunction = _ContextMethodMixin = FunctionCtx  # PyTorch splits the class of `ctx` in parts


class Refusal(Node):
    """Stands where a gradient is not to be had. `_saved` says why."""

    __slots__ = ()

    def name(self) -> str:
        return "torch::autograd::Error"

    def _apply(self, gradients: Gradients, edges: Sequence[Edge | None]) -> Sequence[Tensor | None]:
        raise RuntimeError(self._saved)


def refusing(results: Sequence[Any], inputs: Sequence[Any], message: str) -> list[Any]:
    """The results; but differentiating one that has no history, by one of the inputs, raises the message."""
    edges = tuple(views.edge_of(each) for each in inputs if isinstance(each, Tensor))
    node, marked = Refusal(edges, message, len(results)), list(results)
    for number, result in enumerate(results if any(edges) else ()):
        if isinstance(result, Tensor) and result._spec.is_differentiable and result._edge is None:
            marked[number] = saved.attach_history(result._shallow_copy(), number, node)
    return marked


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a `backward` that autograd cannot follow: a second derivative then raises, and is not silently wrong."""

    @functools.wraps(backward)
    def guarded(ctx: Any, *gradients: Any) -> Any:
        with grad_mode.no_grad():
            returned = backward(ctx, *gradients)
        if not grad_mode.is_grad_enabled():
            return returned
        results = [
            r.detach() if isinstance(r, Tensor) else r for r in (returned if type(returned) is tuple else [returned])
        ]
        message = "trying to differentiate twice a function that was marked with @once_differentiable"
        return tuple(refusing(results, gradients, message))

    return guarded
