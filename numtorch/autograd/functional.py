"""Derivatives of whole functions, from tensors or tuples of tensors to the same.

A Jacobian is made a row at a time, or with `vectorize` under `vmap`. With `strict`, a result that does not depend on an
input raises.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numtorch.autograd.backward import grad
from numtorch.autograd.forward_level import ForwardLevel
from numtorch.autograd.grad_mode import enable_grad
from numtorch.core import Tensor
from numtorch.core.batching import BatchLevel
from numtorch.core.dispatcher import OPERATORS

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]
Tensors = tuple[Tensor, ...]
Function = Callable[..., Any]


def _as_tuple(op: str, what: str, value: Any) -> Tensors:
    values = value if isinstance(value, tuple) else (value,)
    for each in values:
        if not isinstance(each, Tensor):
            raise TypeError(f"{op}(): {what} must be a Tensor or a tuple of them, but has a {type(each).__name__}")
    return values


def _like(model: Any, values: Sequence[Any]) -> Any:
    return tuple(values) if isinstance(model, tuple) else values[0]


def _finished(model: Any, values: Sequence[Tensor], create_graph: bool) -> Any:
    return _like(model, [each if create_graph else each.detach() for each in values])


def _evaluate(op: str, func: Function, inputs: Any, create_graph: bool) -> tuple[Tensors, Any, Tensors]:
    """Inputs that are tensors of their own, even if one was given twice; the result; and that as a tuple."""
    own = tuple(
        x.view_as(x) if create_graph and x.requires_grad else x.detach().requires_grad_()
        for x in _as_tuple(op, "the input", inputs)
    )
    result = func(*own)
    return own, result, _as_tuple(op, "the function's result", result)


def _vectors(op: str, v: Any, models: Tensors) -> Tensors:
    if v is None:
        if len(models) != 1 or models[0].numel() != 1:
            raise RuntimeError(f"{op}(): v may be left out only where it would be a single number")
        return (models[0].new_ones(models[0].shape),)
    vectors = _as_tuple(op, "v", v)
    if (got := [list(each.shape) for each in vectors]) != (want := [list(each.shape) for each in models]):
        raise RuntimeError(f"{op}(): v must have the shapes {want}, got {got}")
    return vectors


def _pull_back(op: str, outputs: Tensors, inputs: Tensors, v: Tensors, create_graph: bool, strict: bool) -> Tensors:
    live = [pair for pair in zip(outputs, v, strict=True) if pair[0].requires_grad]
    found: Sequence[Any] = [None] * len(inputs)
    if live:
        found = grad([y for y, _ in live], inputs, [w for _, w in live], True, create_graph, allow_unused=True)
    if strict and (len(live) < len(outputs) or any(each is None for each in found)):
        raise RuntimeError(f"{op}(): a result is independent of an input, which strict=True does not allow")
    if strict and create_graph and not all(each.requires_grad for each in found):
        raise RuntimeError(f"{op}(): a derivative is independent of the inputs, which strict=True does not allow")
    return tuple(x.new_zeros(x.shape) if each is None else each for x, each in zip(inputs, found, strict=True))


def _push_forward(op: str, outputs: Tensors, inputs: Tensors, v: Tensors, create_graph: bool, strict: bool) -> Tensors:
    """A pull-back is linear in its vector, so pulling back through it gives the transpose."""
    probes = tuple(y.new_ones(y.shape).requires_grad_() for y in outputs)
    return _pull_back(op, _pull_back(op, outputs, inputs, probes, True, strict), probes, v, create_graph, strict)


def _gradient_of(op: str, result: Any, inputs: Tensors, strict: bool) -> Tensors:
    if not isinstance(result, Tensor) or result.numel() != 1:
        raise RuntimeError(f"{op}(): the function must return one tensor with one element")
    return _pull_back(op, (result,), inputs, (result.new_ones(result.shape),), True, strict)


@enable_grad()
def vjp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """The function's result, and `v` times its Jacobian."""
    own, result, outputs = _evaluate("vjp", func, inputs, create_graph)
    products = _pull_back("vjp", outputs, own, _vectors("vjp", v, outputs), create_graph, strict)
    return _finished(result, outputs, create_graph), _finished(inputs, products, create_graph)


@enable_grad()
def jvp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """The function's result, and its Jacobian times `v`."""
    own, result, outputs = _evaluate("jvp", func, inputs, create_graph)
    products = _push_forward("jvp", outputs, own, _vectors("jvp", v, own), create_graph, strict)
    return _finished(result, outputs, create_graph), _finished(result, products, create_graph)


@enable_grad()
def _with_hessian(
    op: str, multiply: Callable[..., Tensors], func: Function, inputs: Any, v: Any, create_graph: bool, strict: bool
) -> tuple[Any, Any]:
    own, result, outputs = _evaluate(op, func, inputs, create_graph)
    products = multiply(op, _gradient_of(op, result, own, strict), own, _vectors(op, v, own), create_graph, strict)
    return _finished(result, outputs, create_graph), _finished(inputs, products, create_graph)


def vhp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """A scalar function's result, and `v` times its Hessian."""
    return _with_hessian("vhp", _pull_back, func, inputs, v, create_graph, strict)


def hvp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """A scalar function's result, and its Hessian times `v`. Where the Hessian is symmetric, `vhp` is faster."""
    return _with_hessian("hvp", _push_forward, func, inputs, v, create_graph, strict)


def _units(model: Tensor) -> Tensor:
    count = model.numel()
    return OPERATORS["eye"].entry(count, dtype=model.dtype, device=model.device).view(count, *model.shape)


def _blocks(
    op: str, output: Tensor, inputs: Tensors, create_graph: bool, strict: bool, vectorize: bool
) -> list[Tensor]:
    if not output.numel():
        return [x.new_zeros(output.shape + x.shape) for x in inputs]
    if vectorize:
        with BatchLevel(output.numel()) as level:
            found = _pull_back(op, (output,), inputs, (level.wrap(_units(output)),), create_graph, strict)
        blocks = map(level.unwrap, found)
    else:
        rows = []
        for place in range(output.numel()):
            unit = output.new_zeros(output.shape)
            unit.view(-1)[place] = 1
            rows.append(_pull_back(op, (output,), inputs, (unit,), create_graph, strict))
        blocks = map(OPERATORS["stack"].entry, zip(*rows, strict=True))
    return [block.reshape(output.shape + x.shape) for block, x in zip(blocks, inputs, strict=True)]


def _in_forward_mode(op: str, func: Function, inputs: Any) -> Any:
    """The function runs once for each input."""
    primals, columns = _as_tuple(op, "the input", inputs), []
    for place, x in enumerate(primals):
        level = ForwardLevel()
        with BatchLevel(x.numel()) as batch:
            dual = level.dual(x.detach(), batch.wrap(_units(x)))
            with level:
                result = func(*primals[:place], dual, *primals[place + 1 :])
            found = [(y, level.tangent(y)) for y in _as_tuple(op, "the function's result", result)]
        level.close()
        blocks = ((y, y.new_zeros(x.numel(), *y.shape) if each is None else batch.unwrap(each)) for y, each in found)
        columns.append([block.movedim(0, -1).reshape(y.shape + x.shape) for y, block in blocks])
    return _like(result, [_finished(inputs, row, False) for row in zip(*columns, strict=True)])


def _is_forward(op: str, strategy: str, vectorize: bool, strict: bool, create_graph: bool) -> bool:
    if strategy not in ("reverse-mode", "forward-mode"):
        raise ValueError(f"{op}(): the strategy must be 'reverse-mode' or 'forward-mode', got {strategy!r}")
    if vectorize and strict:
        raise RuntimeError(f"{op}(): vectorize=True and strict=True cannot be used together")
    return strategy == "forward-mode" and vectorize and not create_graph  # the values are the same either way


@enable_grad()
def jacobian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """Block `[i][j]` has the shape of result i, then that of input j. A lone tensor has no level of tuples."""
    if _is_forward("jacobian", strategy, vectorize, strict, create_graph):
        return _in_forward_mode("jacobian", func, inputs)
    own, result, outputs = _evaluate("jacobian", func, inputs, create_graph)
    return _like(
        result,
        [
            _finished(inputs, _blocks("jacobian", y, own, create_graph, strict, vectorize), create_graph)
            for y in outputs
        ],
    )


@enable_grad()
def hessian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The Jacobian of a scalar function's gradient."""
    if _is_forward("hessian", outer_jacobian_strategy, vectorize, strict, create_graph):

        def gradient(*given: Tensor) -> Any:
            own, result, _ = _evaluate("hessian", func, tuple(x.clone().requires_grad_() for x in given), True)
            return _like(inputs, _gradient_of("hessian", result, own, strict))

        return _in_forward_mode("hessian", gradient, inputs)
    own, result, _ = _evaluate("hessian", func, inputs, create_graph)
    slopes = _gradient_of("hessian", result, own, strict)
    return _like(
        inputs,
        [_finished(inputs, _blocks("hessian", y, own, create_graph, strict, vectorize), create_graph) for y in slopes],
    )
