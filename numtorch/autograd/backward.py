"""`backward` and `grad`: check the arguments, then start the engine."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from numtorch.autograd import engine, grad_mode
from numtorch.autograd.node import Edge, accumulate
from numtorch.autograd.views import RETAINS_GRAD, edge_of
from numtorch.core.tensor import Tensor, allocate

Tensors = Tensor | Iterable[Tensor]
OptionalTensors = Tensor | Iterable[Tensor | None] | None


def _as_list(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _edges(op: str, what: str, tensors: list[Tensor]) -> list[Edge]:
    if not tensors:
        raise RuntimeError(f"{op}(): '{what}' cannot be empty")
    edges = []
    for number, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}(): element {number} of {what} must be a Tensor, not {type(tensor).__name__}")
        if (edge := edge_of(tensor)) is None:
            raise RuntimeError(f"{op}(): element {number} of {what} does not require grad and does not have a grad_fn")
        edges.append(edge)
    return edges


def _seeds(op: str, outputs: list[Tensor], given: OptionalTensors) -> list[Tensor]:
    seeds = [None] * len(outputs) if given is None else _as_list(given)
    if len(seeds) != len(outputs):
        raise RuntimeError(f"{op}(): got {len(outputs)} tensors and {len(seeds)} gradients")
    return [_seed(op, output, seed) for output, seed in zip(outputs, seeds, strict=True)]


def _seed(op: str, output: Tensor, seed: Any) -> Tensor:
    spec = output._spec
    if seed is None:
        if spec.numel != 1 or spec.dtype.is_complex:
            raise RuntimeError(
                f"{op}(): grad can be implicitly created only for real scalar outputs, "
                f"but got {spec.dtype} of shape {list(spec.shape)}"
            )
        return allocate(spec).fill_(1.0)
    if not isinstance(seed, Tensor):
        raise TypeError(f"{op}(): a gradient must be a Tensor or None, not {type(seed).__name__}")
    if (seed.shape, seed.is_complex(), seed.device) != (spec.shape, spec.dtype.is_complex, spec.device):
        raise RuntimeError(f"{op}(): a gradient of {seed._spec} does not match its output, {spec}")
    return seed


def backward(
    tensors: Tensors,
    grad_tensors: OptionalTensors = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradient of `tensors` to the `grad` of each leaf that they depend on, or only to that of `inputs`."""
    outputs = _as_list(tensors)
    roots, seeds = _edges("backward", "tensors", outputs), _seeds("backward", outputs, grad_tensors)
    retain = create_graph if retain_graph is None else retain_graph
    if inputs is None:
        engine.execute(roots, seeds, retain, create_graph)
        return
    wanted = list(dict.fromkeys(_as_list(inputs)))
    targets = _edges("backward", "inputs", wanted)
    gradients = engine.execute(roots, seeds, retain, create_graph, targets)
    with grad_mode.set_grad_enabled(create_graph):
        for number, (tensor, (node, index, _)) in enumerate(zip(wanted, targets, strict=True)):
            if gradients[number] is not None and RETAINS_GRAD not in (node._hooks or {}).get(index, ()):
                accumulate(tensor, gradients, number)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: OptionalTensors = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` with respect to each of `inputs`. No `grad` attribute changes."""
    if is_grads_batched or not only_inputs:
        raise NotImplementedError("grad(): is_grads_batched=True and only_inputs=False are not supported")
    if materialize_grads and allow_unused is False:
        raise ValueError("grad(): materialize_grads=True needs allow_unused to be True or unset")
    tensors, wanted = _as_list(outputs), _as_list(inputs)
    roots, seeds = _edges("grad", "outputs", tensors), _seeds("grad", tensors, grad_outputs)
    retain = create_graph if retain_graph is None else retain_graph
    gradients = engine.execute(roots, seeds, retain, create_graph, _edges("grad", "inputs", wanted))
    for number, tensor in enumerate(wanted):
        if gradients[number] is None and materialize_grads:
            gradients[number] = allocate(tensor._spec.like()).zero_().requires_grad_(create_graph)
        elif gradients[number] is None and not allow_unused:
            raise RuntimeError(
                f"grad(): input {number} appears to not have been used in the graph. For None, pass allow_unused=True."
            )
    return tuple(gradients)
