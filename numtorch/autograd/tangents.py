"""The tangents of an op's results. No op needs a forward formula of its own.

| The op | Its tangent |
| --- | --- |
| has a `jvp` rule | by that. `linear` and `bilinear` call the op on tangents. |
| is a view | the same view of the tangent |
| is pointwise, and real | its derivative's formulas, since a diagonal Jacobian is its own transpose |
| any other | its derivative, which is linear in the gradient, differentiated by the gradient |
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numtorch.autograd import grad_mode, saved_hooks
from numtorch.autograd.grad_level import linearized
from numtorch.autograd.recording import AutogradKernel
from numtorch.core import DispatchKey, Tag, Tensor
from numtorch.core.dispatcher import BUILT_IN, OperatorEntry
from numtorch.core.levels import Arguments, batched_like, carrier_of, current, dispatch, map_arguments, tensors_of

# `rule(op, arguments, tangents, results)` gives the tangent of each result. Both dicts go by the arguments' names.
JvpRule = Callable[[OperatorEntry, dict[str, Any], dict[str, Any], Sequence[Any]], Sequence[Any]]


def _derivative_of(op: OperatorEntry) -> Any:
    kernel = op.handler(DispatchKey.Autograd)[1]
    while hasattr(kernel, "inner"):
        kernel = kernel.inner
    return kernel


def _as_results(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else (result,)


def _on_a_copy(op: OperatorEntry, *arguments: Any) -> Any:
    if op.is_in_place:
        tensors = tensors_of(op, arguments)
        arguments = (
            batched_like(carrier_of(tensors), arguments[0]) if current() else arguments[0].clone(),
            *arguments[1:],
        )
    return dispatch(op, *arguments)


def with_copies_of_written(op: OperatorEntry, arguments: Arguments) -> Arguments:
    """For running an op again that has side effects, as batch norm has."""
    if not op.writes:
        return arguments
    named = zip(op.argument_names, arguments, strict=True)
    return [each.clone() if name in op.writes and isinstance(each, Tensor) else each for name, each in named]


def _or_zeros(primal: Any, tangent: Any) -> Any:
    if isinstance(primal, tuple | list):
        return tuple(map(_or_zeros, primal, tangent))
    if not isinstance(primal, Tensor):
        return None if primal is None else 0
    return primal.new_zeros(()).expand(primal.shape) if tangent is None else tangent


def linear(op: OperatorEntry, arguments: dict[str, Any], tangents: dict[str, Any], results: Sequence[Any]) -> Any:
    """For an op that is linear in all its differentiable arguments together. A `value` that it fills in is constant."""
    changes = {name: _or_zeros(arguments[name], tangents[name]) for name in _derivative_of(op).inputs}
    if "value" in arguments and "value" not in changes:
        changes["value"] = 0
    return _as_results(_on_a_copy(op, *(arguments | changes).values()))


def bilinear(first: str, second: str, addend: str | None = None) -> JvpRule:
    """For a product of two arguments. The addend is a bias, which may be None."""

    def rule(op: OperatorEntry, arguments: dict[str, Any], tangents: dict[str, Any], results: Sequence[Any]) -> Any:
        terms = [{name: tangents[name]} for name in (first, second) if tangents[name] is not None]
        if addend is not None:
            terms = [term | {addend: None} for term in terms or [{first: _or_zeros(arguments[first], None)}]]
            terms[0][addend] = tangents[addend]
        values = [dispatch(op, *(arguments | term).values()) for term in terms]
        return [values[0] + values[1] if len(values) == 2 else values[0] if values else None]

    return rule


def from_base(op: OperatorEntry, arguments: dict[str, Any], tangents: dict[str, Any], results: Sequence[Any]) -> Any:
    """For a view that depends on strides. The level derives its tangent from its base's, when that is needed."""
    return [None] * len(results)


def reshaped(op: OperatorEntry, arguments: dict[str, Any], tangents: dict[str, Any], results: Sequence[Any]) -> Any:
    """A tangent may have other strides than its tensor."""
    return [tangents["input"].reshape(results[0].shape)]


def _by_formulas(
    derivative: AutogradKernel, arguments: dict[str, Any], tangents: dict[str, Any], result: Tensor
) -> Any:
    spec, total = result._spec, None
    for name in derivative.inputs:
        if isinstance(tangent := tangents[name], Tensor):
            if tangent._spec.dtype is not spec.dtype or tangent._spec.device is not spec.device:
                tangent = tangent.to(spec.device, spec.dtype)
            if (term := derivative.gradient(name, tangent, arguments, result)) is not None:
                total = term if total is None else total + term
    if total is None:
        return None
    total = total if total._spec.dtype is spec.dtype else total.to(spec.dtype)
    return total if total._spec.shape == spec.shape else total.expand(spec.shape)


def transposed(
    function: Callable[..., Sequence[Any]],
    primals: Sequence[Tensor],
    tangents: Sequence[Tensor],
    user: str | None,
    probe: int = 1,
) -> list[Any]:
    """The tangents of a function's results, by two backward passes. `user` names code that may not allow that."""
    with saved_hooks.suspended():
        results, first = linearized(function, primals)
        live = [number for number, root in enumerate(first.roots) if root and root[2].is_differentiable]
        carrier = carrier_of([*primals, *(results[number] for number in live)])

        def pull_back(*probes: Tensor) -> list[Any]:
            seeds = dict(zip(live, probes, strict=True))
            return first.pull_back(list(map(seeds.get, range(len(results)))), False, True)

        probes = [
            carrier.new_full(x.shape, probe, dtype=x.dtype, device=x.device) for x in map(results.__getitem__, live)
        ]
        gradients, second = linearized(pull_back, probes)
        if user and any(each is not None and not root for each, root in zip(gradients, second.roots, strict=True)):
            raise NotImplementedError(f"{user} has no forward derivative, and its backward cannot be differentiated")
        found = dict(zip(live, second.pull_back(tangents, False, grad_mode.is_grad_enabled()), strict=True))
    return list(map(found.get, range(len(results))))


def _by_transposing(op: OperatorEntry, arguments: Arguments, given: Arguments) -> list[Any]:
    flat, seeds = tensors_of(op, arguments), list[Any]()
    for place in op.tensor_places:
        primal, tangent = arguments[place], given[place]
        pairs = zip(primal, tangent, strict=True) if isinstance(primal, tuple | list) else [(primal, tangent)]
        seeds += [seed for each, seed in pairs if isinstance(each, Tensor)]
    places = [place for place, seed in enumerate(seeds) if seed is not None]

    def function(*primals: Tensor) -> Sequence[Any]:
        tracked = dict(zip(places, primals, strict=True))
        replacements = (tracked.get(place, each) for place, each in enumerate(flat))
        return _as_results(_on_a_copy(op, *map_arguments(lambda _: next(replacements), op, arguments)))

    user = None if op.namespace == BUILT_IN else f"{op.full_name}()"
    # At zero a formula may have a kink that cancels only in its value. But a factorisation refuses most others.
    probe = int(Tag.host not in op.tags)
    return transposed(function, [flat[place] for place in places], [seeds[place] for place in places], user, probe)


def of_results(op: OperatorEntry, arguments: Arguments, given: Arguments, results: Sequence[Any]) -> Sequence[Any]:
    """`given` is like `arguments`, with a tangent or None for each tensor."""
    derivative = _derivative_of(op)
    if derivative is None and op.namespace != BUILT_IN:
        raise NotImplementedError(f"{op.full_name}() has no derivative, so it cannot be given a tangent")
    is_generated = isinstance(derivative, AutogradKernel)
    if Tag.nondeterministic_seeded in op.tags and op.jvp_rule is None and not op.name.startswith("_s"):
        return [None] * len(results)
    if is_generated and not derivative.inputs:
        return [None] * len(results)
    named, tangents = dict(zip(op.argument_names, arguments)), dict(zip(op.argument_names, given))  # noqa: B905
    if rule := op.jvp_rule or (linear if Tag.view in op.tags else None):
        return rule(op, named, tangents, results)
    is_real = not any(each._spec.dtype.is_complex for each in (*tensors_of(op, arguments), *results[:1]))
    if Tag.pointwise in op.tags and is_generated and is_real and len(results) == 1 and not op.writes:
        return [_by_formulas(derivative, named, tangents, results[0])]
    return _by_transposing(op, arguments, given)


def of_write(op: OperatorEntry, arguments: Arguments, given: Arguments) -> Any:
    """The tangent that an in-place op will leave its first argument with."""
    return of_results(op, arguments, given, arguments[:1])[0] if arguments[0]._spec.is_differentiable else None
