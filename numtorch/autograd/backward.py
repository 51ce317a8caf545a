"""`backward` and `grad`: check the arguments, then start the engine."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from numtorch.autograd import engine, grad_mode
from numtorch.autograd.hooks import RETAINS_GRAD
from numtorch.autograd.node import AccumulateGrad, Edge, Node, accumulate
from numtorch.autograd.views import edge_of
from numtorch.core import Tensor, allocate
from numtorch.core.batching import BatchLevel
from numtorch.errors import not_supported

Tensors = Tensor | Iterable[Tensor]
OptionalTensors = Tensor | Iterable[Tensor | None] | None


class GradientEdge(NamedTuple):
    """A place in the graph. Only one from `get_gradient_edge` has a spec, and so can stand for an output."""

    node: Node
    output_nr: int
    spec: Any = None


def retains_grad(tensor: Tensor) -> bool:
    """Whether `retain_grad` has been called on this computed tensor."""
    edge = edge_of(tensor)
    return edge is not None and RETAINS_GRAD in (edge[0]._hooks or {}).get(edge[1], ())


def _as_list(tensors: Any) -> list[Any]:
    if type(tensors) is list:
        return tensors
    if isinstance(tensors, (Tensor, GradientEdge)):
        return [tensors]
    return list(tensors.values() if type(tensors) is not tuple and isinstance(tensors, Mapping) else tensors)


def edges_of(op: str, what: str, tensors: list[Any]) -> list[Edge]:
    if not tensors:
        raise RuntimeError(f"{op}(): '{what}' cannot be empty")
    edges: list[Any] = []
    for tensor in tensors:
        if isinstance(tensor, Tensor):
            edges.append(edge_of(tensor))
        elif isinstance(tensor, GradientEdge):
            edges.append(tensor)
        else:
            raise TypeError(f"{op}(): element {len(edges)} of {what} must be a Tensor, not {type(tensor).__name__}")
        if edges[-1] is None:
            number = len(edges) - 1
            raise RuntimeError(f"{op}(): element {number} of {what} does not require grad and does not have a grad_fn")
    return edges


def _seeds(op: str, outputs: list[Edge], given: OptionalTensors) -> list[Tensor]:
    seeds = [None] * len(outputs) if given is None else _as_list(given)
    if len(seeds) != len(outputs):
        raise RuntimeError(f"{op}(): got {len(outputs)} tensors and {len(seeds)} gradients")
    return list(map(_seed, itertools.repeat(op), outputs, seeds))


def _seed(op: str, output: Edge, seed: Any) -> Tensor:
    if (spec := output[2]) is None:
        raise RuntimeError(f"{op}(): an edge that stands for an output must come from get_gradient_edge()")
    if seed is None:
        if spec.numel != 1 or spec.dtype.is_complex:
            raise RuntimeError(
                f"{op}(): grad can be implicitly created only for real scalar outputs, "
                f"but got {spec.dtype} of shape {list(spec.shape)}"
            )
        return allocate(spec).fill_(1.0)
    if not isinstance(seed, Tensor):
        raise TypeError(f"{op}(): a gradient must be a Tensor or None, not {type(seed).__name__}")
    if type(seed) is Tensor and seed._spec is spec:
        return seed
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
    roots = edges_of("backward", "tensors", _as_list(tensors))
    seeds = _seeds("backward", roots, grad_tensors)
    retain = create_graph if retain_graph is None else retain_graph
    if inputs is None:
        engine.execute(roots, seeds, retain, create_graph)
        return
    wanted = list(dict.fromkeys(_as_list(inputs)))
    targets = edges_of("backward", "inputs", wanted)
    gradients = engine.execute(roots, seeds, retain, create_graph, targets, accumulates=True)

    def deliver() -> None:
        for number, (tensor, (node, _, _)) in enumerate(zip(wanted, targets, strict=True)):
            is_done = gradients[number] is None or type(node) is AccumulateGrad
            if not is_done and isinstance(tensor, Tensor) and not retains_grad(tensor):
                accumulate(tensor, gradients, number)

    grad_mode.call_with(create_graph, deliver)


def _for_each_row(roots: list[Edge], given: Any, retain: bool, create_graph: bool, targets: list[Edge]) -> list[Any]:
    batches = [] if given is None else _as_list(given)
    sizes = {len(each) if isinstance(each, Tensor) and each.ndim else 0 for each in batches}
    if len(sizes) != 1 or 0 in sizes:
        raise RuntimeError(
            "grad(): with is_grads_batched=True, all gradients need one first dimension that is not empty"
        )
    with BatchLevel(sizes.pop()) as level:
        seeds = _seeds("grad", roots, list(map(level.wrap, batches)))
        found = engine.execute(roots, seeds, retain, create_graph, targets)
    return [each if each is None else level.unwrap(each) for each in found]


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
) -> Any:
    """The gradient of `outputs` with respect to each of `inputs`: a tuple, or a dict for a dict. No `grad` changes."""
    if not only_inputs:
        raise not_supported("grad(): only_inputs=False")
    if materialize_grads and allow_unused is False:
        raise ValueError("grad(): materialize_grads=True needs allow_unused to be True or unset")
    roots, targets = edges_of("grad", "outputs", _as_list(outputs)), edges_of("grad", "inputs", _as_list(inputs))
    retain = create_graph if retain_graph is None else retain_graph
    if is_grads_batched:
        gradients = _for_each_row(roots, grad_outputs, retain, create_graph, targets)
    else:
        gradients = engine.execute(roots, _seeds("grad", roots, grad_outputs), retain, create_graph, targets)
    for number, gradient in enumerate(gradients):
        if gradient is None and materialize_grads:
            if (spec := targets[number][2]) is None:
                raise RuntimeError(f"grad(): materialize_grads needs a shape, and input {number} is a bare edge")
            gradients[number] = allocate(spec.like()).zero_().requires_grad_(create_graph)
        elif gradient is None and not allow_unused:
            raise RuntimeError(
                f"grad(): input {number} appears to not have been used in the graph. For None, pass allow_unused=True."
            )
    is_named = not isinstance(inputs, (Tensor, list, tuple)) and isinstance(inputs, Mapping)
    return dict(zip(inputs, gradients, strict=True)) if is_named else tuple(gradients)
